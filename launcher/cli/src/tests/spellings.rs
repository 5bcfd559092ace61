//! Every name of a setting, ours or another launcher's, means the same.

use super::*;

/// Returns a value that the option takes and that is not its default. `hosts` is a hostfile.
pub(super) fn sample(id: Id, hosts: &str) -> &str {
    match id {
        Id::Hostfile | Id::DefaultHostfile => hosts,
        Id::MapBy | Id::BindTo | Id::RankBy => "numa",
        Id::Membind => "local",
        Id::Dialect => "hydra",
        Id::Launcher => "ssh",
        Id::Output => "tag",
        Id::Color => "never",
        Id::Propagate => "core",
        Id::Redirects | Id::Tee => "3",
        Id::NumaBinding => "socket",
        Id::LogsSpecs => "default",
        Id::NodeRank => "0",
        Id::Export => "A=1",
        _ if id.spec().pair => "A=1",
        _ if !id.spec().needs_value() => "yes",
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
        NoConf,
        ForwardSignals,
        // Every such job has a name of its own.
        Standalone,
    ];
    let (_hosts, hosts) = file("a\nb\n");
    let plain = build("app").whole;
    for row in OPTIONS.iter().filter(|row| !elsewhere.contains(&row.id)) {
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
        let spaced = if !row.needs_value() { "" } else { value };
        for name in row.names() {
            same(&format!("-{name} {spaced} app"), &[]);
            same(&format!("--{name} {spaced} app"), &[]);
            same(&format!("-{name}={value} app"), &[]);
        }
        // On the command line a hostfile belongs to its program, and elsewhere to the job.
        // Only there does a pool's name also ask for a pool.
        if row.line_only || [Hostfile, PoolName].contains(&row.id) {
            continue;
        }
        // torchrun's variables count only on its own lines.
        let others = row.variables.iter().filter(|_| !row.is_torchruns());
        for variable in others.copied().chain([&*row.variable()]) {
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
        ("--timeout -1", "--timeout none"),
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
        (
            "-binding domain=4",
            "--cpus-per-rank 4 --use-hwthread-cpus --map-by :SPREAD",
        ),
        (
            "-binding domain=4:compact",
            "--cpus-per-rank 4 --use-hwthread-cpus",
        ),
        ("-binding order=scatter", "--rank-by package"),
        ("-d 4 --cpu-bind depth", "--depth 4 --bind-to rr"),
        ("-d4", "--depth 4"),
        (
            "--cpu-bind=verbose,list:1-2:5",
            "--report-bindings --bind-to user:1-2,5",
        ),
        ("--cpu-bind=verbose", "--report-bindings"),
        ("--cpu-bind mask:0x6,0x20", "--bind-to user:1+2,5"),
        ("--cpu-bind=cores", "--bind-to core"),
        ("--mem-bind list:2:3", "--membind bind:2:3"),
        ("--mem-bind mask:0x3,0x4", "--membind bind:0,1:2"),
        ("--mem-bind local", "--membind local"),
        ("-e err.%r", "--errfile-pattern err.%r"),
        ("-e A=1", "-x A=1"),
        ("--no-transfer --no-abort-on-failure", "--keep-going"),
        ("--with-ft ulfm", "--keep-going --mca mpi_ft_enable 1"),
        ("--with-ft no", ""),
        (
            "--rtos error-nonzero=0,timeout=1:00",
            "--keep-going --timeout 60",
        ),
        (
            "--display bind:parseable,topo=a",
            "--report-bindings --display-map",
        ),
        ("-r ssh", ""),
        ("--rsh=/bin/rsh", "--ssh /bin/rsh"),
        ("-export-all", ""),
        (
            "-mca rmaps_base_pernode 1 -mca rmaps_base_n_persocket 0",
            "-N 1",
        ),
        ("-mca rmaps_ppr_pattern 2:socket", "--map-by ppr:2:socket"),
        (
            "-mca rmaps_base_bynode 1 -mca hwloc_base_bind_to_core 0",
            "--map-by node",
        ),
        (
            "-genv PALS_CPU_BIND depth -genv PALS_DEPTH 2",
            "-d 2 -bind-to rr -genv PALS_CPU_BIND depth -genv PALS_DEPTH 2",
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
fn pals_variables_stand_for_its_options() {
    let variables = [
        ("PALS_NRANKS", "8"),
        ("PALS_PPN", "4"),
        ("PALS_DEPTH", "2"),
        ("PALS_CPU_BIND", "depth"),
    ];
    let built = |line| try_build(line, &variables).unwrap().whole;
    assert_eq!(
        built("app"),
        build("-n 8 -ppn 4 -d 2 --cpu-bind depth app").whole
    );
    let line = "-n 2 -N 1 --cpus-per-rank 3 app";
    assert_eq!(built(line), build(line).whole);
}

#[test]
fn a_variable_s_list_is_extended() {
    let variables = [("LD_PRELOAD", "mine.so"), ("A", "1")];
    let set = |line| assignments(&try_build(line, &variables).unwrap().job.environment);
    assert_eq!(set("-ilp64 app"), ["LD_PRELOAD=libmpi_ilp64.so:mine.so"]);
    assert_eq!(
        set("--append-env 'A[;]' 2 --append-env A 3 app"),
        ["A=1;2", "A=1;2:3"]
    );
    assert_eq!(set("--prepend-env B 2 app"), ["B=2"]);
}

#[test]
fn a_default_hostfile_gives_way_to_a_scheduler() {
    let (_hosts, hosts) = file("a\n");
    let is_used = |options: &str| {
        let line = format!("--default-hostfile {hosts} {options} app");
        let job = try_build(&line, &[("PBS_NODEFILE", "nodes")]).unwrap().job;
        !job.placement.hostfile.is_empty()
    };
    assert_eq!([is_used(""), is_used("--no-allocation")], [false, true]);
}
