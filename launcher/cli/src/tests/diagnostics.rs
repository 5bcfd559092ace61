//! Notes, corrections and refusals, for whatever is typed.

use super::*;

#[test]
fn what_cannot_act_gets_a_note() {
    for (line, note) in [
        ("-demux poll", "-demux has no effect"),
        ("-launcher slurm -enable-x", "-enable-x has no effect: srun"),
        ("-n 2 -n 3", "`-n 3` overrides `-n 2`"),
        ("-mca pml ob1 -mca pml ucx", "overrides"),
        ("-N 2 -ppn 3", "-ppn overrides -N"),
        ("-d", "-d has no effect"),
        (
            "-x OMPI_MCA_rmaps_rank_file_physical=1",
            "logical CPU numbers",
        ),
        ("--rtos show-progress", "show-progress has no effect"),
        ("-x UNSET", "-x UNSET: no such variable"),
        ("-mca oob_tcp_if_include eth0", "--iface"),
        ("-mca plm_rsh_agnet ssh", "did you mean plm_rsh_agent?"),
        (
            "-genv I_MPI_PIN_ORDER sideways",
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
        assert!(line.contains("hostfle") || follow_advice(line));
    }
    // It may be a program that only the hosts have, with options like ours.
    assert_eq!(
        build("-H a only-there -n 5").job.programs[0].args,
        ["-n", "5"]
    );
}

/// Runs the line that a refusal says to try, and returns whether there was one.
#[track_caller]
fn follow_advice(line: &str) -> bool {
    let report = try_build(line, &[]).err().map(|error| error.report);
    let Some((_, advice)) = report.as_deref().and_then(|it| it.split_once("try: prun ")) else {
        return false;
    };
    if let Err(error) = try_build(advice, &[]) {
        panic!("`{line}` says to try `{advice}`, which is refused: {error}");
    }
    true
}

#[test]
fn every_line_to_try_is_accepted() {
    let (_file, hosts) = file("a\n");
    let mut followed = 0;
    for name in options::names().filter(|name| name.len() > 3) {
        let value = match options::find(name) {
            Some(options::Meaning::Own(id)) if id.spec().needs_value() => {
                match id {
                    // No suggestion can know what these files will hold.
                    Id::App | Id::Tune | Id::Config => continue,
                    id => spellings::sample(id, &hosts),
                }
            }
            Some(options::Meaning::Own(_)) => "",
            _ => &hosts,
        };
        let typos = [
            format!("--{name}z {value}"),
            format!("--{} {value}", name.to_uppercase()),
            format!("--{}_ {value}", name.replace('-', "_")),
            format!("\u{2013}{name} {value}"),
            format!("'--{name} {value}'"),
        ];
        followed += typos
            .iter()
            .filter(|it| follow_advice(&format!("{it} app")))
            .count();
    }
    assert!(followed > 700, "only {followed} lines were followed");
    for line in [
        "--ntasks-per-node=2 app",
        "--map_by core --bind_to core -xA=1 app",
    ] {
        assert!(follow_advice(line), "{line}");
    }
    for line in [
        "--nodes 2 app",
        "--map_by cor app",
        "--wdirr app",
        "--ntasks 2 --nodes 2 app",
    ] {
        assert!(!follow_advice(line), "{line}");
    }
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
        ("--mpi=pmix app", "leave it out"),
        ("--export ALL,A=1 app", "use -x NAME=VALUE"),
        ("--time=10 app", "--timeout with a unit"),
        ("--nodes 2 app", "name the hosts with -H"),
        (
            "--node 2 app",
            "in place of --nodes, name the hosts with -H",
        ),
    ] {
        let report = refusal(line);
        assert!(report.contains(wanted), "{line}: {report}");
    }
    assert!(!refusal("-x 'A B=secret' app").contains("secret"));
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
