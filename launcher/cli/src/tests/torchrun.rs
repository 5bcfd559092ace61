//! torchrun's command line: when a line is one, what it runs, and whom it meets.

use super::*;

fn command(built: &Built) -> String {
    let program = &built.job.programs[0];
    let words =
        std::iter::once(program.path.as_os_str()).chain(program.args.iter().map(|it| &**it));
    Vec::from_iter(words.map(|word| word.to_string_lossy())).join(" ")
}

#[test]
fn the_script_runs_through_python_unless_it_is_to_run_by_itself() {
    for (line, wanted) in [
        (
            "--nproc-per-node 2 t.py -n 3 : x",
            "python3 -u t.py -n 3 : x",
        ),
        ("--standalone train", "python3 -u train"),
        ("-m pkg.train --tee 3", "python3 -u -m pkg.train --tee 3"),
        ("--no_python ./run.sh", "./run.sh"),
        ("--run-path --no-python /t.py", "python3 -u /t.py"),
        ("--nnodes 1 t.py", "python3 -u t.py"),
        ("--nnode=1 --nproc=2 t.py", "python3 -u t.py"),
        ("--torch -H a,b t.py", "python3 -u t.py"),
        ("--torch -H a,b python t.py", "python t.py"),
        ("--torch -H a,b --tee 3 python t.py", "python t.py"),
        ("--nnodes 2 -H a,b ./t.py", "./t.py"),
        ("--nnodes 1 ./app", "./app"),
        ("-r ssh ./app", "./app"),
        ("--torch --exec-agent pypy t.py", "pypy t.py"),
    ] {
        assert_eq!(command(&build(line)), wanted, "{line}");
    }
    let built = try_build(
        "t.py",
        &[("PET_NPROC_PER_NODE", "3"), ("PYTHON_EXEC", "/py")],
    )
    .unwrap();
    assert_eq!(command(&built), "/py -u t.py");
    assert_eq!(built.job.placement.ranks_per_host, Some(3));
    for (value, wanted) in [("0", "app"), ("1", "python3 -u -m app")] {
        let built = try_build("app", &[("PET_MODULE", value)]).unwrap();
        assert_eq!(command(&built), wanted);
    }
    let inherited = [("PET_NNODES", "4"), ("PET_MAX_RESTARTS", "x")];
    assert_eq!(
        try_build("-n 2 t.py", &inherited).unwrap().whole,
        build("-n 2 t.py").whole
    );
    let linked = build_as("torchrun", words("--nn 1 train"), &[]).unwrap();
    assert_eq!(command(&linked), "python3 -u train");
    assert_eq!(
        build("-r3 -t0:1 t.py").whole,
        build("--redirects 3 --tee=0:1 t.py").whole
    );
}

#[test]
fn every_variable_of_torchruns_means_its_option() {
    for row in OPTIONS
        .iter()
        .filter(|row| row.is_torchruns() && row.id != Id::Standalone)
    {
        let value = if row.id == Id::Nnodes {
            "1"
        } else {
            spellings::sample(row.id, "")
        };
        let typed = build(&format!("--nnodes 1 --{}={value} t.py", row.name));
        for &name in row.variables {
            assert_eq!(
                try_build("t.py", &[(name, value)]).unwrap().whole,
                typed.whole,
                "{name}"
            );
        }
    }
}

#[test]
fn a_line_is_for_one_node_unless_it_says_otherwise() {
    let batch = [("SLURM_JOB_NODELIST", "n[1-2]")];
    let task = [
        batch[0],
        ("SLURM_STEP_NUM_TASKS", "2"),
        ("SLURM_STEP_NODELIST", "n[1-2]"),
    ];
    let port = [("MASTER_PORT", "7")];
    let c10d = "--rdzv-backend c10d --rdzv-endpoint";
    for (line, variables, wanted) in [
        ("--nproc-per-node 2", &batch[..], "this node"),
        ("--nproc-per-node 2 --torch", &batch, "every node"),
        ("--nproc-per-node 2 --nnodes 2", &batch, "every node"),
        ("--nproc-per-node 2 -H a,b", &[], "every node"),
        ("--standalone --nnodes 1:4", &[], "this node"),
        ("--nnodes 2", &[], "127.0.0.1:29500 Some(true) Some(29500)"),
        ("--nnodes 2", &task, "n1:29500 None Some(29500)"),
        (
            "--nnodes 2 --node_rank 1 --master_addr a --master_port 5",
            &port,
            "a:5 Some(false) Some(5)",
        ),
        (
            "--nnodes 2 --rdzv-endpoint [::1]:5",
            &port,
            "[::1]:5 Some(true) Some(7)",
        ),
        (
            &format!("--nnodes 2 {c10d} a --rdzv-conf is_host=0"),
            &[],
            "a:29400 Some(false) None",
        ),
        (&format!("--nnodes 2 {c10d} a:7"), &port, "a:7 None Some(7)"),
        (&format!("--nnodes 1:2 {c10d} a:7"), &port, "a:7 None None"),
    ] {
        let built = try_build(&format!("{line} t.py"), variables).unwrap();
        let found = match built.rendezvous {
            Some(it) => format!(
                "{} {:?} {:?}",
                it.endpoint, it.is_coordinator, it.master_port
            ),
            None if built.job.ignore_allocation => "this node".into(),
            None => "every node".into(),
        };
        assert_eq!(found, wanted, "{line}");
    }
}

#[test]
fn what_cannot_be_followed_is_noted_or_refused() {
    for (line, wanted) in [
        ("--monitor-interval 5", "--monitor-interval has no effect"),
        ("--start_method fork", "--start_method has no effect"),
        ("--standalone --rdzv-id 7", "--rdzv-id has no effect"),
        ("-H a --rdzv-endpoint a:1", "this prun starts every node"),
        (
            "--nnodes 2 --rdzv-conf close_timeout=9",
            "close_timeout has no effect",
        ),
        ("--duplicate-stdout-filters loss", "only what --tee shows"),
    ] {
        let notes = build(&format!("{line} t.py")).notes;
        assert!(
            matches!(&notes[..], [note] if note.contains(wanted)),
            "{line}: {notes:?}"
        );
    }
    for (line, wanted) in [
        ("--nnodes 3:2", "MIN must not be above MAX"),
        ("--nnodes 0", "above zero"),
        ("--nproc-per-node xpu", "gpu, cpu or auto"),
        ("--nproc-per-node 2 -N 2", "give only one"),
        ("--standalone --nnodes 2", "only this node"),
        ("--standalone -H a", "names the hosts"),
        ("--node-rank 1", "below 1"),
        ("--nnodes 2 --rdzv-backend etcd", "static and c10d"),
        ("--nnodes 2 --rdzv-endpoint a:0", "cannot know the port"),
        ("--nnodes 2 --rdzv-conf join_timeout", "KEY=VALUE"),
        (
            "--nnodes 2 --rdzv-conf join_timeout=x",
            "join_timeout: expected a time",
        ),
        ("--master-port 70000", "0 to 65535"),
        ("--tee 4", "3 (both)"),
        ("-m --no-python", "contradict"),
        ("--logs-specs mine", "no Python plugins"),
        ("--torch --preload-binary", "--preload-files"),
    ] {
        let report = refusal(&format!("{line} t.py"));
        assert!(report.contains(wanted), "{line}: {report}");
    }
}

#[test]
fn a_rank_gets_a_thread_for_each_of_its_cores() {
    let hardware = prun::binding::Hardware::load("package:2 [numa] core:4 pu:2").unwrap();
    for (options, wanted) in [
        ("-n 1", "8"),
        ("-n 3", "2 2 4"),
        ("-n 2 --cpus-per-rank 3", "3 3"),
        ("-n 2 --bind-to none", "4 4"),
        ("-n 4 --map-by package --bind-to package", "2 2 2 2"),
        ("-n 9", "1 1 1 1 1 1 1 1 1"),
        ("-n 2 -x OMP_NUM_THREADS=7", "7 7"),
    ] {
        let job = build(&format!(
            "--torch --no-allocation --forward-env none {options} app"
        ))
        .job;
        let plan = job.plan_on(&hardware.inventory().unwrap()).unwrap();
        let variables = (0..9).flat_map(|rank| plan.environment(rank));
        let threads = variables.filter(|(name, _)| name == "OMP_NUM_THREADS");
        let threads = Vec::from_iter(threads.map(|(_, value)| value.into_string().unwrap()));
        assert_eq!(threads.join(" "), wanted, "{options}");
    }
}
