//! Running the manual's commands, as a user on the head of a cluster.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, fs};

use prun_integration::{Cmd, Mpi, Site, built, checkout, profile_dir, read, sh, write};

use super::blocks::{self, Block, program};
use super::pages;

/// Commands that build or install, which `install.rs` and CI itself run.
const ELSEWHERE: [&str; 6] = ["apt", "cargo", "git", "make", "module", "sudo"];

type Verdict = Result<(), String>;

/// Whether a line stands for many, as one with `[OPTIONS]` or `PROGRAM` does.
fn is_synopsis(command: &str) -> bool {
    let placeholder = |word: &str| word.len() > 2 && word.bytes().all(|c| c.is_ascii_uppercase());
    let mut words = command.split_whitespace().take_while(|&word| word != "#");
    words.any(|word| {
        word == "..." || word.starts_with("[-") || placeholder(word.trim_matches(['[', ']']))
    })
}

/// Whether the output is as shown, where `...` stands for any lines.
fn matches(shown: &[&str], got: &[&str]) -> bool {
    match shown.split_first() {
        None => got.is_empty(),
        Some((first, rest)) if first.trim() == "..." => {
            (0..=got.len()).any(|skipped| matches(rest, &got[skipped..]))
        }
        Some((first, rest)) => got.first() == Some(first) && matches(rest, &got[1..]),
    }
}

fn expect(command: Cmd, status: Option<i32>, shown: &[&str]) -> Verdict {
    let outcome = command.run();
    let lines = outcome.stdout.lines().map(str::trim_end);
    let got: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    if status.is_some_and(|status| status != outcome.status) {
        return Err(format!("the wrong status\n{outcome}"));
    }
    if !shown.is_empty() && !matches(shown, &got) {
        return Err(format!("other output than is shown\n{outcome}"));
    }
    Ok(())
}

/// What can be checked of a command without running it.
fn inspect(command: &str) -> Verdict {
    let command = command.split(['|', '&', ';', '<', '>', '#', '$']).next();
    let command = command.unwrap_or_default().trim_start_matches("sudo ");
    let words: Vec<_> = command.split_whitespace().collect();
    match words[..] {
        _ if is_synopsis(command) => Ok(()),
        // prun reads the whole line before it prints its help.
        ["prun", ..] => expect(sh(command.replacen("prun", "prun --help", 1)), Some(0), &[]),
        ["prunctl", ..] => expect(
            sh(command.replace(" -- ", " --help ") + " --help"),
            Some(0),
            &[],
        ),
        ["make", target, ..] if !target.contains('=') => {
            let rules = read(format!("{}/Makefile", checkout()));
            let exists = rules.contains(&format!("\n{target}:"));
            exists.then_some(()).ok_or(format!("no target {target}"))
        }
        _ => Ok(()),
    }
}

/// Returns how many commands it ran.
fn run(block: &Block, app: &str) -> Result<usize, String> {
    let (inspected, commands): (Vec<_>, Vec<_>) =
        block.commands().into_iter().partition(|(command, _)| {
            block.not_run || is_synopsis(command) || ELSEWHERE.contains(&program(command))
        });
    inspected
        .iter()
        .try_for_each(|(command, _)| inspect(command))?;
    if commands.is_empty() {
        return Ok(0);
    }
    let script: String = commands
        .iter()
        .map(|(line, _)| format!("{line}\n"))
        .collect();
    // A program that the block names and does not make is an MPI hello world.
    let words: Vec<_> = script.split_whitespace().collect();
    for name in words.iter().filter_map(|word| word.strip_prefix("./")) {
        if !words.contains(&name) && !Path::new(name).exists() {
            symlink(app, name).unwrap();
        }
    }
    let _meanwhile = block.meanwhile.as_ref().map(|job| {
        let mut job = sh(format!("exec {job}")).spawn();
        job.until("its ranks run", |_| {
            sh("prunctl ps").run().stdout.contains("running")
        });
        job
    });
    if script.starts_with("#!") {
        write("job.sbatch", &script);
        expect(sh("sbatch --wait job.sbatch"), Some(0), &[])?;
    } else if block.is_transcript() || block.status.is_some() {
        for (command, shown) in &commands {
            let status = block.status.or(shown.is_empty().then_some(0));
            expect(sh(format!("exec 2>&1; {command}")), status, shown)?;
        }
    } else {
        expect(sh(&script), Some(0), &[])?;
    }
    Ok(commands.len())
}

/// Makes the working folder look like a built checkout, with the hosts that the manual names.
fn furnish() {
    for entry in fs::read_dir(checkout()).unwrap().flatten() {
        if entry.path().join("Cargo.toml").exists() {
            sh(format!("cp -rs {} .", entry.path().display())).ok();
        }
    }
    fs::create_dir("target").unwrap();
    for profile in ["target/release", "target/debug"] {
        symlink(profile_dir(), profile).unwrap();
    }
    sh("cp examples/sample_sort.c program.c").ok();
    write("hosts", "n1\nn2\n");
    write(
        "/etc/hosts",
        read("/etc/hosts") + "10.77.0.1 a\n10.77.0.2 b\n",
    );
}

#[test]
fn every_command_runs() {
    let plugstack = format!("{}/manual-plugstack.conf", profile_dir());
    write(
        &plugstack,
        format!("required {}\n", built("libprun_spank.so")),
    );
    let site = Site::cluster(4)
        .slurm()
        .options(["--plugstack", &plugstack]);
    site.as_user().run(|| {
        if !Mpi::Ompi4.have() {
            return;
        }
        let app = Mpi::Ompi4.program("hello");
        furnish();
        // TEST_PAGE=docs/slurm.md runs one page.
        let only = env::var("TEST_PAGE").unwrap_or_default();
        let (mut ran, mut faults) = (0, String::new());
        for (path, text) in pages().iter().filter(|(path, _)| path.contains(&only)) {
            for block in blocks::find(text) {
                match run(&block, &app) {
                    Ok(count) => ran += count,
                    Err(fault) => faults += &format!("\n{path}:{}: {fault}", block.line),
                }
            }
        }
        assert!(faults.is_empty(), "{faults}");
        assert!(ran >= 30 || !only.is_empty(), "only {ran} commands ran");
    });
}

#[test]
fn a_wrong_command_is_caught() {
    Site::host().run(|| {
        for page in [
            "    prun --no-such-option true",
            "<!-- not run: a reason -->\n    prun --no-such-option true",
            "<!-- not run: a reason -->\n    prunctl no-such-command",
            "<!-- status 2 -->\n    prun --version",
            "    $ prun --version\n    another text",
            "    make nothing",
        ] {
            assert!(run(&blocks::find(page)[0], "").is_err(), "{page}");
        }
    });
}
