//! From words, variables and files to the library's job.

use crate::error::Result;
use crate::line::Words;
use crate::options::{self, Id, SETTINGS, Takes};
use crate::output::Style;
use crate::report::Reports;
use crate::settings::{Settings, Surroundings};
use crate::{job, words};
use prun::Job;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

struct Built {
    job: Job,
    notes: Vec<String>,
    /// All that the settings decide.
    whole: String,
}

fn build_words(words: Vec<OsString>, variables: &[(&str, &str)]) -> Result<Built> {
    let variables = variables.iter().chain(&[("PRUN_SITE_CONFIG", "")]);
    let around = Surroundings(
        variables
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
    );
    let words = Words::of_command("prun".into(), words);
    words.explain_missing_program();
    let mut settings = Settings::gather(words.read()?, &around)?;
    let mut notes = std::mem::take(&mut settings.notes);
    let job = job::build(&settings, &around, &mut notes)?;
    let (style, reports) = (Style::new(&settings, &mut notes)?, Reports::new(&settings)?);
    Ok(Built {
        whole: format!("{job:?} {style:?} {reports:?}"),
        job,
        notes,
    })
}

fn try_build(line: &str, variables: &[(&str, &str)]) -> Result<Built> {
    let words = words::split(line)
        .unwrap()
        .into_iter()
        .map(|(word, _)| word.into());
    build_words(words.collect(), variables)
}

#[track_caller]
fn build(line: &str) -> Built {
    try_build(line, &[]).unwrap()
}

#[track_caller]
fn refusal(line: &str) -> String {
    let error = try_build(line, &[]).err().expect("it was accepted");
    assert_eq!(error.status, 2);
    error.report
}

fn file(text: impl AsRef<[u8]>) -> (tempfile::NamedTempFile, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let path = file.path().to_str().unwrap().to_owned();
    (file, path)
}

fn assignments(environment: &prun::Environment) -> Vec<String> {
    let assignment =
        |(name, value): &(OsString, OsString)| format!("{}={}", name.display(), value.display());
    environment.set.iter().map(assignment).collect()
}

/// A value that the setting takes and that is not its default. `hosts` is a hostfile.
fn sample(id: Id, hosts: &str) -> &str {
    match id {
        Id::Hostfile | Id::DefaultHostfile => hosts,
        Id::MapBy | Id::BindTo | Id::RankBy => "numa",
        Id::Membind => "local",
        Id::Dialect => "hydra",
        Id::Launcher => "ssh",
        Id::Output => "tag",
        Id::Color => "never",
        Id::Export => "A=1",
        _ if id.setting().takes == Takes::Pair => "A=1",
        _ if matches!(id.setting().takes, Takes::Nothing | Takes::Optional(_)) => "yes",
        _ => "7",
    }
}

#[test]
fn every_setting_acts_under_every_name_and_from_every_source() {
    // These act before or after the job is built, and have end-to-end tests.
    use Id::*;
    let elsewhere = [
        App,
        Tune,
        Config,
        Help,
        HelpAll,
        Version,
        DryRun,
        Json,
        Topology,
        ReportPid,
        Verbose,
        MaxRestarts,
    ];
    let (_hosts, hosts) = file("a\nb\n");
    let plain = build("app").whole;
    for row in SETTINGS.iter().filter(|row| !elsewhere.contains(&row.id)) {
        let (name, value) = (row.name, sample(row.id, &hosts));
        let wanted = build(&format!("--{name}={value} app")).whole;
        assert_ne!(wanted, plain, "--{name} does nothing");
        let same = |line: &str, variables: &[(&str, &str)]| {
            assert_eq!(
                try_build(line, variables).unwrap().whole,
                wanted,
                "{line} {variables:?}"
            );
        };
        let spaced = if matches!(row.takes, Takes::Nothing | Takes::Optional(_)) {
            ""
        } else {
            value
        };
        for name in row.names() {
            same(&format!("-{name} {spaced} app"), &[]);
            same(&format!("--{name} {spaced} app"), &[]);
            same(&format!("-{name}={value} app"), &[]);
        }
        // On the command line a hostfile belongs to its program, and elsewhere to the job.
        if !row.stored || row.id == Hostfile {
            continue;
        }
        for variable in row.variables.iter().copied().chain([&*row.variable()]) {
            same("app", &[(variable, value)]);
        }
        for key in row.mca {
            same(&format!("--mca {key} {value} app"), &[]);
            same(&format!("--prtemca {key} {value} app"), &[]);
            same("app", &[(&format!("OMPI_MCA_{key}"), value)]);
            same("app", &[(&format!("PRTE_MCA_{key}"), value)]);
        }
        let (_config, path) = file(format!("{name} = '{value}'"));
        same("app", &[("PRUN_CONFIG", &path)]);
    }
}

#[test]
fn foreign_spellings_mean_ours() {
    for (theirs, ours) in [
        ("-np4", "-n 4"),
        ("-rmk user", "--no-allocation"),
        ("-mca ras ^slurm", "--no-allocation"),
        ("-pernode", "-N 1"),
        ("-perhost allcores", "--map-by ppr:1:core"),
        ("-perhost all", "--map-by ppr:1:hwthread"),
        ("-mca rmaps seq", "--map-by seq"),
        (
            "-mca hwloc_base_mem_alloc_policy local_only",
            "--membind local",
        ),
        (
            "-npersocket 2 -map-by socket:PE=2",
            "--map-by ppr:2:package:PE=2",
        ),
        ("-bynode -bind-to-socket", "--map-by node --bind-to socket"),
        ("-s all", "--stdin all"),
        ("-s 1,3-4", "--stdin 1,3,4"),
        ("-s", "--preload-binary"),
        ("-genv A 1 -genv B=2 -genv C -v", "-x A=1 -x B=2 -x C=-v"),
        ("-genvnone", "--forward-env none"),
        ("--display map,bind", "--display-map --report-bindings"),
        ("-mca mpi_paffinity_alone 1", "--bind-to core"),
        ("-mca mca_base_env_list 'A=1;B=2'", "-x A=1 -x B=2"),
        (
            "-mca plm_rsh_agent 'ssh : rsh' -mca plm_rsh_args '-p 22'",
            "--ssh 'ssh -p 22'",
        ),
        ("-mca plm rsh", "--launcher ssh"),
        ("-mca plm_rsh_args -x", "-disable-x"),
        (
            "-binding 'pin=1;domain=socket;order=compact'",
            "--map-by socket",
        ),
        ("-binding 'domain=[0x3,c0]'", "--bind-to user:0+1,6+7"),
        ("-binding map=4,0-1", "--bind-to user:4,0,1"),
        ("-cpu-bind list:0-3:4,6", "--bind-to user:0-3,4+6"),
        ("-nooversubscribe", "--no-oversubscribe"),
    ] {
        assert_eq!(
            build(&format!("{theirs} app")).whole,
            build(&format!("{ours} app")).whole,
            "{theirs}"
        );
    }
}

#[test]
fn intel_pinning_gives_way_to_options() {
    let variables = [("I_MPI_PIN_DOMAIN", "omp"), ("OMP_NUM_THREADS", "4")];
    let placement = |line| try_build(line, &variables).unwrap().job.placement;
    assert_eq!(placement("app").cpus_per_rank, Some(4));
    assert_eq!(
        placement("-genv OMP_NUM_THREADS 2 app").cpus_per_rank,
        Some(2)
    );
    assert_eq!(placement("--bind-to numa app").cpus_per_rank, None);
    assert_eq!(
        placement("-genv I_MPI_PIN off app").bind_to,
        Some("none".parse().unwrap())
    );
}

#[test]
fn intel_pinning_acts_however_it_is_typed() {
    for line in [
        "-env I_MPI_PIN_DOMAIN omp -env OMP_NUM_THREADS 2 a",
        "-binding domain=omp -genv OMP_NUM_THREADS 2 a",
        "-env I_MPI_PIN_DOMAIN 2 a : -env I_MPI_PIN_DOMAIN 2 b",
    ] {
        let job = try_build(line, &[("PRUN_BIND_TO", "numa")]).unwrap().job;
        assert_eq!(job.placement.cpus_per_rank, Some(2), "{line}");
        assert_eq!(job.placement.bind_to, None, "{line}");
    }
    let unequal = build("-env I_MPI_PIN_DOMAIN 2 a : b");
    assert_eq!(unequal.job.placement.cpus_per_rank, None);
    assert!(unequal.notes[0].contains("unless all programs"));
}

#[test]
fn a_weaker_source_never_undoes_an_option() {
    for (name, value, line, what_is_left) in [
        ("PRUN_BIND_TO", "none", "--rankfile ranks", ""),
        ("PRUN_BIND_TO", "none", "--map-by slot:PE=2", ""),
        ("PRUN_BIND_TO", "numa", "--cpus-per-rank 2", ""),
        (
            "PRUN_BIND_TO",
            "hwthread",
            "--cpus-per-rank 2",
            "--bind-to hwthread",
        ),
        ("PRUN_CPUS_PER_RANK", "2", "--bind-to numa", ""),
        ("PRUN_CPUS_PER_RANK", "2", "--rankfile ranks", ""),
        ("PRUN_MAP_BY", "ppr:1:numa", "-N 4", "--map-by numa"),
        ("PRUN_MAP_BY", "ppr:1:node", "-N 4", "--map-by slot"),
        (
            "PRUN_MAP_BY",
            "numa:PE=2",
            "--cpus-per-rank 4",
            "--map-by numa",
        ),
        (
            "PRUN_MAP_BY",
            "numa:PE=2",
            "--bind-to numa",
            "--map-by numa",
        ),
        ("PRUN_MAP_BY", ":NOOVERSUBSCRIBE", "--oversubscribe", ""),
    ] {
        let built = try_build(&format!("{line} app"), &[(name, value)]).unwrap();
        let wanted = build(&format!("{line} {what_is_left} app"));
        assert_eq!(built.whole, wanted.whole, "{name}={value} {line}");
    }
}

#[test]
fn a_list_in_the_mca_table_is_joined() {
    let (_file, path) = file("[mca]\nbtl = ['self', 'vader']");
    let job = build(&format!("--config {path} app")).job;
    assert!(assignments(&job.environment).contains(&"OMPI_MCA_btl=self,vader".into()));
}

#[test]
fn what_slurm_sets_for_hydra_never_reaches_ssh() {
    let variables = [
        ("HYDRA_BOOTSTRAP", "slurm"),
        ("HYDRA_LAUNCHER_EXTRA_ARGS", "--external-launcher"),
    ];
    let built = try_build("app", &variables).unwrap();
    assert_eq!((built.whole, built.notes), (build("app").whole, vec![]));
}

#[test]
fn each_program_keeps_its_own() {
    let job =
        build("-x A=1 -env B 2 -n 2 -wdir /a one -n 9 : -x C=3 -genv D 4 -mca pml ucx -H b two")
            .job;
    assert_eq!(assignments(&job.environment), ["A=1", "D=4"]);
    let [one, two] = &job.programs[..] else {
        panic!()
    };
    assert_eq!(assignments(&one.environment), ["B=2"]);
    assert_eq!(assignments(&two.environment), ["C=3", "OMPI_MCA_pml=ucx"]);
    assert_eq!(one.args, ["-n", "9"]);
    assert_eq!(
        (one.directory.as_deref(), &two.directory),
        (Some("/a".as_ref()), &None)
    );
    assert_eq!(
        job.placement
            .programs
            .iter()
            .map(|own| own.count)
            .collect::<Vec<_>>(),
        [Some(2), None]
    );
    assert!(refusal("--bind-to core a : --bind-to none b").contains("all programs share"));
}

#[test]
fn sources_rank_in_order() {
    let (_site, site) = file("grace = 7\n[env]\nA = 'site'\nB = 'site'");
    let (_user, user) =
        file("version = 1\ngrace = '6s'\n[env]\nA = 'user'\n[settings]\ntls = 'sm'");
    let (_tune, tune) = file("odls_base_sigkill_timeout = 5");
    let mut line = vec![
        "--grace 1".into(),
        "--mca odls_base_sigkill_timeout 2".into(),
        format!("--tune {tune}"),
    ];
    let mut variables = vec![
        ("PRUN_GRACE", "3"),
        ("OMPI_MCA_odls_base_sigkill_timeout", "4"),
        ("PRUN_CONFIG", &user),
        ("PRUN_SITE_CONFIG", &site),
    ];
    let job = try_build("app", &[&variables[..], &[("B", "mine")]].concat())
        .unwrap()
        .job;
    assert_eq!(assignments(&job.environment), ["A=site", "A=user"]);
    for seconds in 1..=7 {
        let job = try_build(&format!("{} app", line.join(" ")), &variables)
            .unwrap()
            .job;
        assert_eq!(job.grace, Duration::from_secs(seconds));
        match seconds {
            1 | 2 | 5 => drop(line.remove(0)),
            _ => drop(variables.remove(0)),
        }
    }
}

#[test]
fn an_option_hides_its_rivals_in_weaker_sources() {
    let variables = [
        ("PRUN_HOSTFILE", "/missing"),
        ("PRUN_MAP_BY", "numa"),
        ("PRUN_TAG_OUTPUT", "1"),
    ];
    let line = "-H a --rankfile ranks -l app";
    assert_eq!(
        try_build(line, &variables).unwrap().whole,
        build(line).whole
    );
}

#[test]
fn modifiers_of_map_by_hide_weaker_sources() {
    let variables = [
        ("OMPI_MCA_rmaps_base_oversubscribe", "0"),
        ("PRUN_CPUS_PER_RANK", "2"),
    ];
    let line = "--map-by slot:PE=3:OVERSUBSCRIBE app";
    assert_eq!(
        try_build(line, &variables).unwrap().whole,
        build(line).whole
    );
    let variables = [("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")];
    let job = try_build("--map-by node app", &variables).unwrap().job;
    assert_eq!(job.placement.oversubscribe, Some(true));
}

#[test]
fn the_jobs_hosts_stand_beside_a_programs_own() {
    let request = build("-hosts a,b -host b one : two").job.placement;
    assert!(request.hosts.names().eq(["a", "b"]) && request.programs[0].hosts.names().eq(["b"]));
}

#[test]
fn what_cannot_act_gets_a_note() {
    for (line, note) in [
        ("-demux poll", "-demux has no effect"),
        ("-launcher slurm -enable-x", "-enable-x has no effect: srun"),
        ("-n 2 -n 3", "`-n 3` overrides `-n 2`"),
        ("-mca pml ob1 -mca pml ucx", "overrides"),
        ("-genv I_MPI_PIN_PROCESSOR_EXCLUDE_LIST 0", "--cpu-list"),
        ("-x UNSET", "-x UNSET: no such variable"),
        ("-mca oob_tcp_if_include eth0", "--iface"),
        ("-mca plm_rsh_agnet ssh", "did you mean plm_rsh_agent?"),
        (
            "-genv I_MPI_PIN_ORDER scatter",
            "I_MPI_PIN_ORDER has no effect",
        ),
    ] {
        let notes = build(&format!("{line} app")).notes;
        assert!(
            matches!(&notes[..], [only] if only.contains(note)),
            "{line}: {notes:?}"
        );
    }
}

#[test]
fn a_variable_that_is_nearly_ours_gets_a_note() {
    let notes = |name| try_build("app", &[(name, "1")]).unwrap().notes;
    assert_eq!(
        notes("PRUN_MAPBY"),
        ["PRUN_MAPBY has no effect; did you mean PRUN_MAP_BY?"]
    );
    assert!(notes("PRUN_DRY_RUN")[0].contains("only for the command line"));
    for theirs in [
        "PRUN_RANK",
        "PRUN_SIZE",
        "PRUN_LOCAL_RANK",
        "PRUN_CROWDED",
        "PRUN_TLS",
    ] {
        assert!(notes(theirs).is_empty(), "{theirs}");
    }
}

#[test]
fn faulty_lines_are_corrected() {
    for (line, cause, meant) in [
        (
            "-mca pml ob1 ucx -mca btl self a",
            "ucx would be the program",
            "-mca pml ob1,ucx -mca btl self a",
        ),
        (
            "–mca pml ob1 —bind‑to core a –é",
            "typographic dash",
            "-mca pml ob1 -bind-to core a '–é'",
        ),
        ("'-n\u{a0}4' a", "no-break space", "-n 4 a"),
        ("\u{200b}-n 4 a", "invisible", "-n 4 a"),
        (
            "--map_by=core a",
            "did you mean --map-by?",
            "--map-by core a",
        ),
        ("-hostfle h a", "did you mean --hostfile?", "--hostfile h a"),
        ("--ntasks=4 a", "did you mean --np?", "--np 4 a"),
        ("'-n 4' a", "several words", "-n 4 a"),
        ("-x A = 1 a", "without spaces", "-x A=1 a"),
        ("-xA=1 a", "needs a space", "-x A=1 a"),
        ("-bynode=2 a", "takes no value", "-bynode a"),
    ] {
        let report = refusal(line);
        assert!(
            report.contains(cause) && report.ends_with(&format!("try: prun {meant}")),
            "{report}"
        );
    }
    // It may be a program that only the hosts have, with options like ours.
    assert_eq!(
        build("-H a only-there -n 5").job.programs[0].args,
        ["-n", "5"]
    );
}

#[test]
fn refusals_name_the_option_and_the_cause() {
    for (line, wanted) in [
        ("", "no program"),
        ("--bind-to app", "the last word is the value of --bind-to"),
        ("-z app", "--help-all"),
        ("-n", "-n needs N"),
        ("-n -H a app", "-n needs N, but -H follows"),
        ("-n ./app x", "-n ./app: expected a whole number"),
        ("-n 0 app", "leave the count out"),
        ("-n 99999999999999999999 app", "above the limit"),
        ("-mca pml -x A app", "needs a value for pml"),
        (
            "--map-by sockt app",
            "--map-by sockt: unknown mapping policy 'sockt'; did you mean 'socket'?",
        ),
        ("--timeout soon app", "expected a time"),
        ("--output tga app", "did you mean 'tag'?"),
        ("-prepend-pattern %x app", "%r"),
        ("-x A,B app", "its own -x"),
        ("app :", "each side of `:`"),
        ("app : : app", "each side of `:`"),
        ("''", "name is empty"),
        ("--xterm 0 app", "not supported"),
        ("-trace app", "LD_PRELOAD"),
    ] {
        let report = refusal(line);
        assert!(report.contains(wanted), "{line}: {report}");
    }
    assert!(!refusal("-x 'A B=secret' app").contains("secret"));
}

#[test]
fn errors_in_files_point_at_the_place() {
    for (option, text, wanted) in [
        (
            "--config",
            "\nmap_bye = 'core'",
            ":2:1: unknown key; did you mean 'map-by'?",
        ),
        (
            "--config",
            "bind-to = 'cor'",
            ":1:11: bind-to: unknown binding policy",
        ),
        ("--config", "bind-to = core", ":1:11: text needs quotes"),
        ("--config", "map-by=numa", ":1:8: text needs quotes"),
        ("--config", "bind-to = “core”", ":1:11: a typographic quote"),
        (
            "--config",
            "future = 1\nversion = 2",
            ":2:11: this prun reads config files of version 1",
        ),
        (
            "--config",
            "dry-run = true",
            "only be given on the command line",
        ),
        (
            "--config",
            "[env]\nmap-by = 'core'",
            ":2:1: this option belongs above",
        ),
        (
            "--config",
            "map-by = 'core'\nMAP_BY = 'numa'",
            ":2:1: this is already set",
        ),
        ("--tune", "-x A=1\n-n 4", ":2:1: expected --mca"),
        ("--tune", "-x A='1", ":1:6: this quote is never closed"),
        (
            "--app",
            "-n 1 a\n-n two b",
            ":2:4: -n: expected a whole number",
        ),
        ("--app", "–n 1 a", ":1:1: '–n' has a typographic dash"),
        ("--app", "--app x", "only the command line"),
    ] {
        let (_file, path) = file(text);
        let report = refusal(&format!(
            "{option} {path} {}",
            if option == "--app" { "" } else { "app" }
        ));
        assert!(
            report.contains(wanted) && report.contains('^'),
            "{text}: {report}"
        );
    }
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    for (option, text, line) in [
        (
            "--config",
            "# узлы\nMap_By = 'numa'\nhosts = ['a:2', 'b']\n\
             ssh = ['ssh', '-o', 'A B']\n[mca]\npml = 'ob1'\n",
            "--map-by numa --hosts a:2,b --ssh \"ssh -o 'A B'\" --mca pml ob1 app",
        ),
        (
            "--tune",
            "# 注\n-x A = 1 --mca pml ob1\nbtl = \"^openib\" # old\n\
             hwloc_base_binding_policy=core\n",
            "-x A=1 --mca pml ob1 --mca btl ^openib --bind-to core app",
        ),
        (
            "--app",
            "# é\n-genv A 1\n\n-n 2 \\\n one 'a b' :\n-n 1 -x B=2 two # last",
            "-genv A 1 -n 2 one 'a b' : -n 1 -x B=2 two",
        ),
    ] {
        let utf16 = format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let forms: [Vec<u8>; 5] = [
            text.into(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
            text.replace(" = ", "\u{a0}=\t")
                .replace("-n ", "-n\u{a0}")
                .into(),
            text.replace('\n', " \r").into(),
            utf16,
        ];
        for form in forms {
            let (_file, path) = file(&form);
            let built = match option {
                "--config" => try_build("app", &[("PRUN_CONFIG", &path)]).unwrap(),
                "--tune" => build(&format!("--tune {path} app")),
                _ => build(&format!("--app {path}")),
            };
            assert_eq!(built.whole, build(line).whole, "{}", form.escape_ascii());
        }
    }
}

#[test]
fn bytes_that_are_not_text_pass_unchanged() {
    let odd = |start: &str| OsString::from_vec([start.as_bytes(), b"\xff\xfe"].concat());
    let words = vec![odd("-x=A="), odd("--wdir=/"), odd("./"), odd("-")];
    let job = build_words(words, &[]).unwrap().job;
    assert_eq!(job.environment.set, [("A".into(), odd(""))]);
    assert_eq!(job.programs[0].directory, Some(odd("/").into()));
    assert_eq!(
        (job.programs[0].path.as_os_str(), &job.programs[0].args[0]),
        (&*odd("./"), &odd("-"))
    );
}

#[test]
fn no_input_panics_or_is_refused_without_a_reason() {
    const PIECES: [&str; 44] = [
        "-",
        "--",
        "–",
        "=",
        ":",
        ",",
        " ",
        "\n",
        "\n",
        " = ",
        "'",
        "\"",
        "\\",
        "#",
        "[",
        "]",
        "%",
        "*",
        "0",
        "1",
        "4",
        "-1",
        "4294967296",
        "1e9",
        ".",
        "a",
        "é",
        "\u{a0}",
        "\u{feff}",
        "\u{1b}",
        "all",
        "core",
        "ppr:",
        "PE=",
        "tag",
        "dir=",
        "pin=",
        "domain=",
        "map=",
        "list:",
        "[env]",
        "[mca]",
        "plm_rsh_agent",
        "I_MPI_PIN_DOMAIN",
    ];
    let names: Vec<_> = options::names().collect();
    let mut random = fastrand::Rng::with_seed(3);
    let mut word = move || match random.u8(0..8) {
        0..3 => format!("-{}", random.choice(&names).unwrap()),
        3 => format!("{} = ", random.choice(&names).unwrap()),
        _ => (0..random.usize(0..4))
            .filter_map(|_| random.choice(PIECES))
            .collect(),
    };
    let (_file, path) = file("");
    let mut accepted = 0;
    for round in 0..6000 {
        let mut words: Vec<String> = (0..round / 4 % 7).map(|_| word()).collect();
        if let Some(option) = ["--config", "--tune", "--app"].get(round % 8) {
            std::fs::write(&path, words.join(if round % 16 < 8 { " " } else { "" })).unwrap();
            words = vec![option.to_string(), path.clone()];
        }
        words.extend((round % 8 != 2).then(|| "app".into()));
        match build_words(words.iter().map(OsString::from).collect(), &[]) {
            Ok(_) => accepted += 1,
            Err(error) => assert!(error.status == 2 && !error.report.is_empty(), "{words:?}"),
        }
    }
    assert!((600..5400).contains(&accepted), "{accepted} were accepted");
}
