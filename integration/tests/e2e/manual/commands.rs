//! Running the manual's commands, as a user on the head of a cluster.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, fs};

use prun_integration::{
    Cmd, Mpi, Site, built, checkout, have_command, profile_dir, read, sh, write,
};

use super::blocks::{self, Block, program};
use super::pages;
use crate::install::make;

/// Commands that build or install, which `install.rs` and CI itself run.
const ELSEWHERE: [&str; 5] = ["apt", "cargo", "git", "make", "sudo"];

/// The pages that start with nothing but the release archive.
const FROM_ARCHIVE: [&str; 2] = ["docs/tutorial.md", "docs/guides/site.md"];

type Verdict = Result<(), String>;

/// Whether a line stands for many, as one with `[OPTIONS]` or `PROGRAM` does.
fn is_synopsis(command: &str) -> bool {
    let is_signal = |word: &str| ["CONT", "HUP", "INT", "KILL", "STOP", "TERM"].contains(&word);
    let placeholder = |word: &str| {
        word.len() > 2 && word.bytes().all(|c| c.is_ascii_uppercase()) && !is_signal(word)
    };
    let mut words = command.split_whitespace().take_while(|&word| word != "#");
    words.any(|word| {
        word == "..." || word.starts_with("[-") || placeholder(word.trim_matches(['[', ']']))
    })
}

fn is_run(block: &Block, command: &str) -> bool {
    let is_synopsis = is_synopsis(command) && !block.is_transcript();
    !(block.not_run || is_synopsis || ELSEWHERE.contains(&program(command)))
}

fn is_guide(path: &str) -> bool {
    path.starts_with("docs/guides/")
        || path == "docs/troubleshooting.md"
        || FROM_ARCHIVE.contains(&path)
}

/// Whether a line is as shown, where `...` stands for any text.
fn matches_line(shown: &str, got: &str) -> bool {
    let Some((start, rest)) = shown.split_once("...") else {
        return shown == got;
    };
    got.strip_prefix(start).is_some_and(|got| {
        (0..=got.len()).any(|at| got.get(at..).is_some_and(|got| matches_line(rest, got)))
    })
}

/// Whether the output is as shown, where a line of `...` stands for any lines.
fn matches(shown: &[&str], got: &[&str]) -> bool {
    match shown.split_first() {
        None => got.is_empty(),
        Some((first, rest)) if first.trim() == "..." => {
            (0..=got.len()).any(|skipped| matches(rest, &got[skipped..]))
        }
        Some((first, rest)) => {
            got.first().is_some_and(|line| matches_line(first, line)) && matches(rest, &got[1..])
        }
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

/// Makes a script fail if any of its commands does, also in a pipe or in the background.
fn strict(script: &str) -> String {
    // sbatch reads its options only ahead of the first command.
    let header = script.lines().take_while(|line| line.starts_with('#'));
    let (header, body) = script.split_at(header.map(|line| line.len() + 1).sum());
    let each = "while wait -n; ended=$?; ((ended != 127)); do ((ended == 0)) || exit $ended; done";
    let body = body.replace("\nwait\n", &format!("\n{each}\n"));
    format!("{header}set -eo pipefail\n{body}")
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

/// Follows one page from top to bottom, as a reader does in one terminal.
#[derive(Clone, Default)]
pub(crate) struct Reader {
    /// The program that stands in for a missing `./NAME`.
    pub(crate) app: Option<String>,
    /// The shell's state: lines that run before each command. The page's `export` and `module`
    /// commands are added to them.
    pub(crate) prelude: String,
    /// The program whose `needs:` blocks are run. With one, no other block is.
    pub(crate) provides: Option<String>,
}

impl Reader {
    fn shell(&self, command: &str) -> Cmd {
        sh(format!("{}{command}", self.prelude))
    }

    fn remember(&mut self, command: &str) {
        if ["export", "module"].contains(&program(command)) {
            self.prelude += &format!("{command}\n");
        }
    }

    /// Returns how many commands it ran.
    fn run(&mut self, block: &Block) -> Result<usize, String> {
        if let Some(name) = &block.file {
            // An earlier page may have left a link of this name, which a write would follow.
            let _ = fs::remove_file(name);
            write(name, block.lines.join("\n") + "\n");
            return Ok(0);
        }
        let (commands, inspected): (Vec<_>, Vec<_>) = (block.commands().into_iter())
            .partition(|(command, _)| block.needs == self.provides && is_run(block, command));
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
        let words: Vec<_> = script.split_whitespace().collect();
        for name in words.iter().filter_map(|word| word.strip_prefix("./")) {
            let is_missing = !words.contains(&name) && !Path::new(name).exists();
            if let Some(app) = self.app.as_ref().filter(|_| is_missing) {
                symlink(app, name).unwrap();
            }
        }
        let _meanwhile = block.meanwhile.as_ref().map(|job| {
            let mut job = self.shell(&format!("exec {job}")).spawn();
            job.until("its ranks run", |_| {
                sh("prunctl ps").run().stdout.contains("running")
            });
            job
        });
        if script.starts_with("#!") {
            write("job.sbatch", strict(&script));
            expect(self.shell("sbatch --wait job.sbatch"), Some(0), &[])?;
        } else if block.is_transcript() || block.status.is_some() {
            for (command, shown) in &commands {
                let status = block.status.or(shown.is_empty().then_some(0));
                expect(self.shell(&format!("exec 2>&1; {command}")), status, shown)?;
                self.remember(command);
            }
        } else {
            expect(self.shell(&strict(&script)), Some(0), &[])?;
            (commands.iter()).for_each(|(command, _)| self.remember(command));
        }
        Ok(commands.len())
    }

    /// Follows each chosen page afresh, and checks that at least so many commands ran.
    pub(crate) fn follow(&self, is_chosen: impl Fn(&str) -> bool, at_least: usize) {
        let (mut ran, mut faults) = (0, String::new());
        for (path, text) in pages_to_run(is_chosen) {
            let mut reader = self.clone();
            for block in blocks::find(&text) {
                match reader.run(&block) {
                    Ok(count) => ran += count,
                    Err(fault) => faults += &format!("\n{path}:{}: {fault}", block.line),
                }
            }
        }
        assert!(faults.is_empty(), "{faults}");
        let is_filtered = env::var_os("TEST_PAGE").is_some();
        assert!(ran >= at_least || is_filtered, "only {ran} commands ran");
    }
}

/// The chosen pages. `TEST_PAGE=slurm.md` narrows them to those with that text in their path.
fn pages_to_run(is_chosen: impl Fn(&str) -> bool) -> Vec<(String, String)> {
    let only = env::var("TEST_PAGE").unwrap_or_default();
    let mut pages = pages();
    pages.retain(|(path, _)| path.contains(&only) && is_chosen(path));
    pages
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

/// Follows the chosen pages in a built checkout, on a cluster with the srun plugin.
#[track_caller]
fn follow_in_a_checkout(name: &str, is_chosen: impl Fn(&str) -> bool) {
    if pages_to_run(&is_chosen).is_empty() {
        return;
    }
    let plugstack = format!("{}/manual-{name}-plugstack.conf", profile_dir());
    write(
        &plugstack,
        format!("required {}\n", built("libprun_spank.so")),
    );
    let site = Site::cluster(4)
        .slurm()
        .options(["--plugstack", &plugstack]);
    site.as_user().deadline(600).run(|| {
        if !Mpi::Ompi4.have() {
            return;
        }
        let reader = Reader {
            app: Some(Mpi::Ompi4.program("hello")),
            ..Reader::default()
        };
        furnish();
        reader.follow(is_chosen, 30);
    });
}

#[test]
fn every_command_of_the_reference_runs() {
    follow_in_a_checkout("reference", |path| !is_guide(path));
}

#[test]
fn every_command_of_the_guides_runs() {
    follow_in_a_checkout("guides", |path| {
        is_guide(path) && !FROM_ARCHIVE.contains(&path)
    });
}

/// `TEST_ARCHIVE` may name an archive from `make dist`. Without it, the build under test is packed.
#[test]
fn the_tutorial_and_the_site_guide_work_from_the_archive_without_root() {
    let is_chosen = |path: &str| FROM_ARCHIVE.contains(&path);
    if pages_to_run(is_chosen).is_empty() || !Mpi::Ompi4.have() || !have_command("modulecmd") {
        return;
    }
    // Only this needs cargo, which the site may hide.
    if !Site::is_entered() {
        make(&format!("{}/THIRD-PARTY-NOTICES", profile_dir())).ok();
    }
    Site::cluster(2).slurm().as_user().deadline(600).run(|| {
        let name = concat!("prun-", env!("CARGO_PKG_VERSION"), "-x86_64");
        if let Ok(archive) = env::var("TEST_ARCHIVE") {
            symlink(archive, format!("{name}.tar.gz")).unwrap();
        } else {
            make(&format!("install PREFIX=$PWD/{name}")).ok();
            // tar recognises the format by the contents, so the time to compress can be saved.
            sh(format!(
                "tar -cf {name}.tar.gz --exclude=libprun_spank.so {name}; rm -r {name}"
            ))
            .ok();
        }
        let path = env::var("PATH").unwrap();
        let path = path.replace(&format!("{}:", profile_dir()), "");
        let reader = Reader {
            prelude: format!("PATH='{path}'; module() {{ eval \"$(modulecmd bash \"$@\")\"; }}\n"),
            ..Reader::default()
        };
        reader.follow(is_chosen, 25);
    });
}

#[test]
fn the_tutorial_and_the_guides_have_no_command_that_is_left_out() {
    let mut left_out = Vec::new();
    for (path, text) in pages().iter().filter(|(path, _)| is_guide(path)) {
        // A block marked `text` is never run.
        left_out.extend(
            text.contains("```text\n$ ")
                .then(|| format!("{path}: a text block")),
        );
        for block in blocks::find(text).iter().filter(|it| it.file.is_none()) {
            let commands = block.commands().into_iter().map(|(command, _)| command);
            let commands = commands.filter(|command| !is_run(block, command));
            left_out.extend(commands.map(|command| format!("{path}:{}: {command}", block.line)));
        }
    }
    assert!(left_out.is_empty(), "{left_out:#?}");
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
            "    $ prun --version\n    prun ... another text",
            "    make nothing",
            "    prun --no-such-option | cat",
            "    prun --no-such-option\n    prun --version",
            "    prun --version >/dev/null && sleep 1 && false &\n    wait",
        ] {
            let verdict = Reader::default().run(&blocks::find(page)[0]);
            assert!(verdict.is_err(), "{page}");
        }
    });
}
