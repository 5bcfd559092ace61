//! Every setting, one row each, in the order of the help.

use super::Scope::{Leading, Program};
use super::Setting;

macro_rules! settings {
    ($($heading:literal { $($id:ident: $row:expr,)* })*) => {
        /// A setting, and its place in [`SETTINGS`].
        #[derive(Clone, Copy, PartialEq, Eq, Debug)]
        pub(crate) enum Id { $($($id,)*)* }

        pub(crate) static SETTINGS: &[Setting] =
            &[$($(Setting { id: Id::$id, heading: $heading, ..$row },)*)*];
    };
}

settings! {
    "Ranks and hosts" {
        Ranks: Setting::value("np", "N", "Ranks to start [default: one a slot]")
            .also(&["n", "c"]).scope(Program).line_only().common(),
        PerNode: Setting::value("npernode", "N", "Ranks on each host")
            .also(&["N", "ppn", "perhost", "grr"]).common()
            .variables(&["I_MPI_PERHOST"]).mca(&["rmaps_ppr_n_pernode", "rmaps_base_n_pernode"]),
        PerSocket: Setting::value("npersocket", "N", "Ranks on each package")
            .mca(&["rmaps_ppr_n_persocket", "rmaps_base_n_persocket"]),
        Host: Setting::value("host", "LIST", "Hosts, such as a:4,b:4 or n[01-08]")
            .also(&["H"]).scope(Program).repeats().line_only().common(),
        Hosts: Setting::value("hosts", "LIST", "As --host, for every program that names none")
            .also(&["hosts-group"]).repeats()
            .mca(&["orte_default_dash_host", "prte_default_dash_host"]),
        Hostfile: Setting::value("hostfile", "FILE", "Hosts, one a line: a, a:4 or a slots=4")
            .also(&["f", "machinefile", "machine"]).scope(Program).common()
            .variables(&["HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE"]),
        DefaultHostfile: Setting::value("default-hostfile", "FILE",
            "The hostfile where nothing else names hosts")
            .mca(&["orte_default_hostfile", "prte_default_hostfile"]),
        NoAllocation: Setting::flag("no-allocation",
            "Ignore the Slurm, PBS, LSF or Grid Engine job that prun runs in"),
        NoLocal: Setting::flag("nolocal", "Place no rank on this host")
            .also(&["skip-launch-node"]).mca(&["rmaps_base_no_schedule_local"]),
        Oversubscribe: Setting::flag("oversubscribe", "Allow more ranks than the stated slots")
            .mca(&["rmaps_base_oversubscribe"]),
        App: Setting::value("app", "FILE", "Programs and their options, one program a line")
            .also(&["configfile"]).line_only(),
    }
    "Placement" {
        MapBy: Setting::value("map-by", "POLICY",
            "slot, node, core, numa, socket, gpu, ppr:N:OBJECT")
            .common().variables(&["HYDRA_MAPPING"])
            .mca(&["rmaps_base_mapping_policy", "rmaps_default_mapping_policy"]),
        BindTo: Setting::value("bind-to", "OBJECT", "none, hwthread, core, l3cache, numa, socket")
            .common().variables(&["HYDRA_BINDING"])
            .mca(&["hwloc_base_binding_policy", "hwloc_default_binding_policy"]),
        RankBy: Setting::value("rank-by", "POLICY", "Number ranks by slot, node, fill or span")
            .mca(&["rmaps_base_ranking_policy", "rmaps_default_ranking_policy"]),
        Rankfile: Setting::value("rankfile", "FILE", "Each rank's place: rank 0=a slot=0-3")
            .also(&["rf"]).mca(&["orte_rankfile", "rmaps_rank_file_path"]),
        CpusPerRank: Setting::value("cpus-per-rank", "N", "Cores for each rank")
            .also(&["cpus-per-proc"]).common()
            .mca(&["rmaps_base_cpus_per_rank", "rmaps_base_cpus_per_proc"]),
        CpuList: Setting::value("cpu-list", "LIST", "Use only these cores of each host")
            .also(&["cpu-set"])
            .mca(&["hwloc_base_cpu_list", "hwloc_base_cpu_set", "hwloc_default_cpu_list"]),
        HwthreadCpus: Setting::flag("use-hwthread-cpus", "Count hardware threads as CPUs")
            .mca(&["hwloc_base_use_hwthreads_as_cpus"]),
        Membind: Setting::value("membind", "POLICY",
            "Bind memory: none, local, interleave, preferred")
            .variables(&["HYDRA_MEMBIND"])
            .mca(&["hwloc_base_mem_alloc_policy", "hwloc_default_mem_alloc_policy"]),
        GpusPerRank: Setting::value("gpus-per-rank", "N", "Give each rank its nearest N GPUs")
            .also(&["gpus-per-proc"]),
        NearestNic: Setting::flag("nearest-nic", "Give each rank its nearest RDMA device"),
        Dialect: Setting::value("dialect", "NAME",
            "Another launcher's order and defaults: prrte, ompi4, hydra"),
    }
    "Environment" {
        Export: Setting::value("x", "NAME[=VALUE]",
            "Set a variable, or forward it (NAME may hold *)")
            .scope(Leading).repeats().line_only().common(),
        GlobalEnv: Setting::pair("genv", "Set a variable for every program"),
        Env: Setting::pair("env", "Set a variable for one program").scope(Program),
        Forward: Setting::value("forward-env", "WHICH",
            "Variables that ranks inherit: all, none or a list [default: all]")
            .also(&["genvlist"]).variables(&["HYDRA_ENV", "I_MPI_HYDRA_ENV"]),
        ProgramForward: Setting::value("envlist", "WHICH", "As --forward-env, for one program")
            .scope(Program).line_only(),
        Mca: Setting::pair("mca", "Set an Open MPI parameter")
            .also(&["omca"]).scope(Leading).common(),
        GlobalMca: Setting::pair("gmca", "As --mca, for every program").also(&["gomca"]),
        PrteMca: Setting::pair("prtemca", "Set a PRRTE parameter that prun knows"),
        PmixMca: Setting::pair("pmixmca", "Set a PMIx parameter for the ranks").also(&["gpmixmca"]),
        Tune: Setting::value("tune", "FILES", "Read --mca, -x and NAME = VALUE lines from files")
            .also(&["am"]).repeats().line_only(),
        Wdir: Setting::value("wdir", "FOLDER", "The ranks' working folder [default: this one]")
            .also(&["wd"]).scope(Program),
        Pset: Setting::value("pset", "NAME", "Name the program's process set, for MPI sessions")
            .scope(Program),
        Path: Setting::value("path", "FOLDERS", "Look for programs here before PATH")
            .also(&["gpath"]).repeats(),
        Iface: Setting::value("iface", "NAME|CIDR",
            "The TCP interface of MPI, NCCL, Gloo and prun's transport")
            .variables(&["HYDRA_IFACE", "I_MPI_HYDRA_IFACE"]),
        Torch: Setting::flag("torch", "Set RANK, WORLD_SIZE, MASTER_ADDR and the rest for PyTorch"),
        AllowRoot: Setting::flag("allow-run-as-root",
            "Let an mpirun that a rank starts run as root; prun always may").line_only(),
    }
    "Running" {
        Timeout: Setting::value("timeout", "TIME",
            "End the job after TIME, such as 90, 10m or 1:30:00")
            .common().variables(&["MPIEXEC_TIMEOUT", "I_MPI_JOB_TIMEOUT", "I_MPI_MPIEXEC_TIMEOUT"]),
        Grace: Setting::value("grace", "TIME", "Time between SIGTERM and SIGKILL [default: 30]")
            .mca(&["odls_base_sigkill_timeout"]),
        KeepGoing: Setting::flag("keep-going", "Let the other ranks run on when one fails")
            .also(&["disable-auto-cleanup"]),
        MaxRestarts: Setting::value("max-restarts", "N",
            "Run the job again, up to N times, when a rank or a host fails")
            .mca(&["orte_max_restarts", "prte_max_restarts"]),
        Accelerate: Setting::optional("accelerate", "MODE",
            "Run MPI's collectives on prun's; =report lists them, =verify checks them"),
        Stdin: Setting::value("stdin", "RANKS", "Who reads input: all, none or 1,4-7 [default: 0]"),
        UniverseSize: Setting::value("usize", "N",
            "MPI_UNIVERSE_SIZE: a number, system or infinite")
            .variables(&["MPIEXEC_UNIVERSE_SIZE"]),
    }
    "Reaching hosts" {
        Pool: Setting::flag("pool", "Run in the pool that `prunctl pool start` started"),
        PoolName: Setting::value("pool-name", "NAME",
            "Run in the pool of this name [default: this allocation's, or `default`]"),
        Launcher: Setting::value("launcher", "HOW",
            "auto, ssh, builtin-ssh, rsh, slurm, or fork (all on this host)")
            .also(&["bootstrap"]).mca(&["plm"])
            .variables(&["HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"]),
        Ssh: Setting::value("ssh", "COMMAND", "The command that logs in to a host [default: ssh]")
            .also(&["ssh-agent", "launcher-exec", "bootstrap-exec"])
            .variables(&["HYDRA_LAUNCHER_EXEC", "HYDRA_BOOTSTRAP_EXEC",
                "I_MPI_HYDRA_BOOTSTRAP_EXEC"])
            .mca(&["plm_rsh_agent", "plm_ssh_agent", "orte_rsh_agent"]),
        SshArgs: Setting::value("ssh-args", "ARGS", "Further arguments for that command")
            .also(&["launcher-exec-args", "bootstrap-exec-args"]).repeats()
            .variables(&["HYDRA_LAUNCHER_EXTRA_ARGS", "HYDRA_LAUNCH_EXTRA_ARGS",
                "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"])
            .mca(&["plm_rsh_args", "plm_ssh_args"]),
        Fanout: Setting::value("fanout", "N", "Hosts that each agent starts [default: 32]")
            .also(&["fan-out", "branch-count"]).variables(&["I_MPI_HYDRA_BRANCH_COUNT"])
            .mca(&["routed_radix", "rml_base_radix"]),
        ConcurrentLogins: Setting::value("concurrent-logins", "N",
            "Logins that one host has under way")
            .mca(&["plm_rsh_num_concurrent", "plm_ssh_num_concurrent"]),
        NoTree: Setting::flag("no-tree", "Log in to every host from this one")
            .mca(&["plm_rsh_no_tree_spawn", "plm_ssh_no_tree_spawn"]),
        Prefix: Setting::value("prefix", "FOLDER",
            "An installation whose bin and lib the hosts use"),
        PreloadBinary: Setting::flag("preload-binary", "Copy the program to every host"),
        PreloadFiles: Setting::value("preload-files", "FILES", "Copy these files to every host")
            .repeats(),
        StartTimeout: Setting::value("start-timeout", "TIME",
            "Time that a host gets to start [default: 60]")
            .variables(&["I_MPI_JOB_STARTUP_TIMEOUT"]).mca(&["orte_startup_timeout"]),
        LivenessTimeout: Setting::value("liveness-timeout", "TIME",
            "Silence after which a host counts as lost [default: 300]"),
    }
    "Output" {
        TagOutput: Setting::flag("tag-output", "Start each line with [1,RANK]<stdout>:")
            .mca(&["orte_tag_output"]),
        PrependRank: Setting::flag("prepend-rank", "Start each line with [RANK]")
            .also(&["l", "label"]).common().variables(&["MPIEXEC_PREFIX_DEFAULT"]),
        PrependPattern: Setting::value("prepend-pattern", "PATTERN",
            "Start each line with this: %r rank, %h host, %t seconds"),
        TimestampOutput: Setting::flag("timestamp-output", "Start each line with the date and time")
            .mca(&["orte_timestamp_output"]),
        PrependTimestamp: Setting::flag("prepend-timestamp", "The same as YYYY-MM-DD HH:MM:SS"),
        OutputFolder: Setting::value("output-filename", "FOLDER",
            "Also write FOLDER/1/rank.N/stdout and stderr").mca(&["orte_output_filename"]),
        OutfilePattern: Setting::value("outfile-pattern", "PATTERN",
            "Write stdout to these files instead, such as out.%r").also(&["outfile"]),
        ErrfilePattern: Setting::value("errfile-pattern", "PATTERN",
            "Write stderr to these files instead").also(&["errfile"]),
        MergeStderr: Setting::flag("merge-stderr-to-stdout", "Send the ranks' stderr to stdout"),
        Output: Setting::value("output", "LIST",
            "Open MPI 5's form: tag, timestamp, merge, dir=FOLDER, file=NAME").repeats(),
    }
    "Reports" {
        ReportBindings: Setting::flag("report-bindings",
            "Show the CPUs that each rank was bound to")
            .common().mca(&["hwloc_base_report_bindings"]),
        DisplayMap: Setting::flag("display-map", "Draw the hosts with their ranks")
            .also(&["display-devel-map", "print-rank-map"]).mca(&["rmaps_base_display_map"]),
        DisplayAllocation: Setting::flag("display-allocation", "List the hosts and their slots")
            .also(&["display-devel-allocation"])
            .mca(&["orte_display_alloc", "ras_base_display_alloc"]),
        DryRun: Setting::flag("dry-run", "Show the placement and environment; start no rank")
            .also(&["do-not-launch"]).line_only().common(),
        Json: Setting::flag("json", "Write the dry run as JSON").line_only(),
        Topology: Setting::value("topology", "XML|SHAPE",
            "In a dry run, give every host this shape and contact none").line_only(),
        ExitCodes: Setting::flag("print-all-exitcodes", "List every rank's exit status"),
        Report: Setting::value("report", "FILE",
            "Write each rank's status, times and peak memory as JSON").line_only(),
        Timing: Setting::flag("timing", "Show the time that each phase took"),
        ReportPid: Setting::value("report-pid", "FILE",
            "Write prun's pid: - is stdout, + is stderr")
            .line_only(),
        Color: Setting::value("color", "WHEN", "Colour in drawings: auto, always or never"),
        Quiet: Setting::flag("quiet", "Leave out notes and the progress bar")
            .also(&["q"]).mca(&["orte_execute_quiet"]),
        Verbose: Setting::flag("verbose", "Say what prun does; twice for more")
            .also(&["v"]).repeats().common().variables(&["HYDRA_DEBUG", "I_MPI_HYDRA_DEBUG"]),
    }
    "Debugging" {
        Gdb: Setting::optional("gdb", "RANK", "Run one rank under gdb [default: 0]").line_only(),
        StopOnExec: Setting::flag("stop-on-exec", "Stop every rank at its start, for a debugger")
            .line_only(),
        StackTraces: Setting::flag("get-stack-traces", "On a timeout, show where the ranks were")
            .also(&["report-state-on-timeout"]),
    }
    "General" {
        Config: Setting::value("config", "FILE", "Read this in place of the user's config file")
            .line_only(),
        Help: Setting::flag("help", "Show the common options").also(&["h"]).line_only(),
        HelpAll: Setting::flag("help-all", "Show every option").line_only().common(),
        Version: Setting::flag("version", "Show the version").also(&["V", "info"]).line_only(),
    }
}
