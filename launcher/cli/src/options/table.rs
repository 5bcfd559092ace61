//! Every option of the command, one row each, in the order of the help.

use super::OptionSpec;
use super::Scope::{self, Leading, Program};
use prun::options::Syntax;

/// A row starts from one of the functions below, and then names the fields that differ.
macro_rules! options {
    ($($group:ident $heading:literal {
        $($id:ident = $row:expr $(, $field:ident: $value:expr)*;)*
    })*) => {
        /// An option, which is also its position in [`OPTIONS`].
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
        pub(crate) enum Id { $($($id,)*)* }

        /// The options under one heading of the help.
        #[derive(Clone, Copy, PartialEq, Eq, Debug)]
        pub(crate) enum Group { $($group,)* }

        impl Group {
            pub(crate) fn heading(self) -> &'static str {
                match self { $(Self::$group => $heading,)* }
            }
        }

        pub(crate) static OPTIONS: &[OptionSpec] = &[$($(
            OptionSpec { id: Id::$id, group: Group::$group, $($field: $value,)* ..$row },
        )*)*];
    };
}

const fn flag(name: &'static str, help: &'static str) -> OptionSpec {
    OptionSpec {
        // The macro fills in the first two.
        id: Id::Help,
        group: Group::General,
        name,
        aliases: &[],
        syntax: Syntax::Flag,
        pair: false,
        scope: Scope::Job,
        help,
        sets: None,
        common: false,
        repeats: false,
        line_only: false,
        variables: &[],
        mca: &[],
    }
}

const fn value(name: &'static str, value: &'static str, help: &'static str) -> OptionSpec {
    let mut row = flag(name, help);
    row.syntax = Syntax::Required(value);
    row
}

const fn pair(name: &'static str, help: &'static str) -> OptionSpec {
    let mut row = value(name, "NAME VALUE", help);
    (row.pair, row.repeats, row.line_only) = (true, true, true);
    row
}

/// Starts one of torchrun's options, which has that launcher's variable and none of prun's.
const fn torchrun(mut row: OptionSpec, variables: &'static [&'static str]) -> OptionSpec {
    (row.variables, row.line_only) = (variables, true);
    row
}

/// Starts from the library's option of this name. A name that it lacks does not compile.
const fn job(name: &'static str) -> OptionSpec {
    let mut at = 0;
    while !is_same(prun::options::OPTIONS[at].name.as_bytes(), name.as_bytes()) {
        at += 1;
    }
    let mut row = flag(name, prun::options::OPTIONS[at].help);
    (row.syntax, row.sets) = (prun::options::OPTIONS[at].syntax, Some(name));
    row
}

/// Stands in for `==`, which a constant cannot use on text.
const fn is_same(a: &[u8], b: &[u8]) -> bool {
    match (a, b) {
        ([x, a @ ..], [y, b @ ..]) => *x == *y && is_same(a, b),
        _ => a.is_empty() && b.is_empty(),
    }
}

options! {
    Hosts "Ranks and hosts" {
        Ranks = job("np"), aliases: &["n", "c"], scope: Program, line_only: true, common: true,
            variables: &["PALS_NRANKS"];
        PerNode = job("npernode"), aliases: &["N"], common: true,
            mca: &["rmaps_ppr_n_pernode", "rmaps_base_n_pernode"];
        Ppn = job("ppn"), aliases: &["perhost", "grr"],
            variables: &["HYDRA_PPN", "I_MPI_PERHOST", "PALS_PPN"];
        Nnodes = job("nnodes"), variables: &["PET_NNODES"];
        PerSocket = job("npersocket"), mca: &["rmaps_ppr_n_persocket", "rmaps_base_n_persocket"];
        Host = job("host"), aliases: &["H"], scope: Program, repeats: true, line_only: true,
            common: true;
        Hosts = job("hosts"), sets: Some("host"), aliases: &["hosts-group", "hostlist"],
            repeats: true, variables: &["I_MPI_HYDRA_HOSTS_GROUP", "PALS_HOSTLIST"],
            mca: &["orte_default_dash_host", "prte_default_dash_host"];
        Hostfile = job("hostfile"), aliases: &["f", "machinefile", "machine"], scope: Program,
            common: true, variables: &["HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "PALS_HOSTFILE"];
        DefaultHostfile = value("default-hostfile", "FILE",
            "Use this hostfile if no hosts are given in any other way"), sets: Some("hostfile"),
            mca: &["orte_default_hostfile", "prte_default_hostfile"];
        DefaultSlots = job("default-slots"),
            mca: &["orte_set_default_slots", "prte_set_default_slots"];
        NoAllocation = job("no-allocation");
        NoLocal = job("nolocal"), aliases: &["skip-launch-node"],
            mca: &["rmaps_base_no_schedule_local"];
        Oversubscribe = job("oversubscribe"), mca: &["rmaps_base_oversubscribe"];
        App = value("app", "FILE", "Read programs and their options from a file, one per line"),
            aliases: &["configfile"], line_only: true;
    }
    Placement "Placement" {
        MapBy = job("map-by"), aliases: &["mapby"], common: true, variables: &["HYDRA_MAPPING"],
            mca: &["rmaps_base_mapping_policy", "rmaps_default_mapping_policy",
                "rmaps_base_schedule_policy"];
        BindTo = job("bind-to"), aliases: &["bindto"], common: true, variables: &["HYDRA_BINDING"],
            mca: &["hwloc_base_binding_policy", "hwloc_default_binding_policy"];
        RankBy = job("rank-by"), aliases: &["rankby"],
            mca: &["rmaps_base_ranking_policy", "rmaps_default_ranking_policy"];
        Rankfile = job("rankfile"), aliases: &["rf"],
            mca: &["orte_rankfile", "rmaps_rank_file_path"];
        CpusPerRank = job("cpus-per-rank"), aliases: &["cpus-per-proc"], common: true,
            mca: &["rmaps_base_cpus_per_rank", "rmaps_base_cpus_per_proc"];
        Depth = job("depth"), variables: &["PALS_DEPTH"];
        CpuList = job("cpu-list"), aliases: &["cpu-set", "slot-list"],
            mca: &["hwloc_base_cpu_list", "hwloc_base_cpu_set", "hwloc_base_slot_list",
                "hwloc_default_cpu_list"];
        ExcludeCpus = job("exclude-cpus"), variables: &["I_MPI_PIN_PROCESSOR_EXCLUDE_LIST"];
        HwthreadCpus = job("use-hwthread-cpus"), mca: &["hwloc_base_use_hwthreads_as_cpus"];
        Membind = job("membind"), variables: &["HYDRA_MEMBIND"],
            mca: &["hwloc_base_mem_alloc_policy", "hwloc_default_mem_alloc_policy"];
        GpusPerRank = job("gpus-per-rank"), aliases: &["gpus-per-proc"];
        NearestNic = job("nearest-nic");
        Dialect = job("dialect");
    }
    Environment "Environment" {
        Export = value("x", "NAME[=VALUE]", "Set or forward a variable; NAME may contain *"),
            sets: Some("env"), scope: Leading, repeats: true, line_only: true, common: true;
        GlobalEnv = pair("genv", "Set a variable for every program"), sets: Some("env");
        Env = pair("env", "Set a variable for one program"), sets: Some("env"), scope: Program;
        PrependEnv = pair("prepend-env", "Prepend VALUE to a list variable such as PATH"),
            scope: Leading;
        AppendEnv = pair("append-env",
            "Append VALUE to a list variable such as PATH"), scope: Leading;
        Forward = job("forward-env"), aliases: &["genvlist"],
            variables: &["HYDRA_ENV", "I_MPI_HYDRA_ENV", "PALS_ENVLIST"];
        ProgramForward = value("envlist", "WHICH", "Like --forward-env, for one program"),
            sets: Some("forward-env"), scope: Program, line_only: true;
        Unset = job("unset-env"), aliases: &["genvexcl", "envexcl"], scope: Leading, repeats: true;
        Mca = pair("mca", "Set an Open MPI parameter"), aliases: &["omca"], scope: Leading,
            common: true;
        GlobalMca = pair("gmca", "Like --mca, for every program"), aliases: &["gomca"];
        PrteMca = pair("prtemca", "Set a PRRTE parameter that has a counterpart in prun");
        PmixMca = pair("pmixmca", "Set a PMIx parameter for the ranks"), aliases: &["gpmixmca"];
        Tune = value("tune", "FILES", "Read --mca, -x and NAME = VALUE lines from files"),
            aliases: &["am", "amca"], repeats: true, line_only: true,
            mca: &["mca_base_envar_file_prefix"];
        GlobalWdir = value("gwdir", "DIR",
            "Like --wdir, for every program that has no --wdir of its own"),
            sets: Some("wdir"), variables: &["PALS_WDIR"];
        Wdir = job("wdir"), aliases: &["wd"], scope: Program;
        Pset = job("pset"), scope: Program;
        Path = job("path"), aliases: &["gpath"], repeats: true, variables: &["PALS_PATH"];
        ExecAgent = value("exec-agent", "COMMAND", "Start each rank through this command"),
            mca: &["orte_fork_agent", "odls_base_exec_agent"];
        Iface = job("iface"), variables: &["HYDRA_IFACE", "I_MPI_HYDRA_IFACE"];
        Torch = job("torch");
        ProbeAll = job("probe-all");
        AllowRoot = flag("allow-run-as-root",
            "Allow root in an mpirun that a rank starts; prun itself never needs it"),
            line_only: true;
    }
    Running "Running" {
        Timeout = job("timeout"), common: true,
            variables: &["MPIEXEC_TIMEOUT", "I_MPI_JOB_TIMEOUT", "I_MPI_MPIEXEC_TIMEOUT"];
        Grace = job("grace"), mca: &["odls_base_sigkill_timeout"];
        KeepGoing = job("keep-going"), aliases: &["disable-auto-cleanup", "dac"],
            variables: &["I_MPI_FAULT_CONTINUE"],
            mca: &["orte_enable_recovery", "state_base_recoverable", "state_base_continuous"];
        AllowNoFinalize = job("allow-no-finalize"),
            mca: &["orte_allowed_exit_without_sync", "prte_allowed_exit_without_sync"];
        ForwardSignals = value("forward-signals", "SIGNALS",
            "Also forward these signals; `none` forwards only those that end the job"),
            mca: &["ess_base_forward_signals", "ess_hnp_forward_signals"];
        MaxRestarts = value("max-restarts", "N",
            "Run the job again, up to N times, when a rank or a host fails"),
            aliases: &["max_restarts"], variables: &["PET_MAX_RESTARTS"],
            mca: &["orte_max_restarts", "prte_max_restarts", "state_base_max_restarts"];
        Accelerate = job("accelerate");
        Stdin = job("stdin");
        UniverseSize = job("usize"), variables: &["MPIEXEC_UNIVERSE_SIZE"];
    }
    Remote "Reaching hosts" {
        Pool = job("pool");
        PoolName = job("pool-name");
        Launcher = job("launcher"), aliases: &["bootstrap"], mca: &["plm"],
            variables: &["HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"];
        Ssh = job("ssh"), aliases: &["ssh-agent", "launcher-exec", "bootstrap-exec", "rsh"],
            variables: &["HYDRA_LAUNCHER_EXEC", "HYDRA_BOOTSTRAP_EXEC",
                "I_MPI_HYDRA_BOOTSTRAP_EXEC"],
            mca: &["plm_rsh_agent", "plm_ssh_agent", "orte_rsh_agent"];
        SshArgs = job("ssh-args"), aliases: &["launcher-exec-args", "bootstrap-exec-args"],
            repeats: true, variables: &["HYDRA_LAUNCHER_EXTRA_ARGS", "HYDRA_LAUNCH_EXTRA_ARGS",
                "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"], mca: &["plm_rsh_args", "plm_ssh_args"];
        Fanout = job("fanout"), aliases: &["fan-out", "branch-count", "tree-width"],
            variables: &["I_MPI_HYDRA_BRANCH_COUNT"], mca: &["routed_radix", "rml_base_radix"];
        ConcurrentLogins = job("concurrent-logins"),
            mca: &["plm_rsh_num_concurrent", "plm_ssh_num_concurrent"];
        NoTree = job("no-tree"), mca: &["plm_rsh_no_tree_spawn", "plm_ssh_no_tree_spawn"];
        Prefix = job("prefix");
        Propagate = job("propagate"), aliases: &["rlimits"];
        PreloadBinary = job("preload-binary"), aliases: &["transfer"];
        PreloadFiles = job("preload-files"), repeats: true;
        StartTimeout = job("start-timeout"), aliases: &["spawn-timeout"],
            variables: &["I_MPI_JOB_STARTUP_TIMEOUT"], mca: &["orte_startup_timeout"];
        LivenessTimeout = job("liveness-timeout");
        AllowUnencrypted = job("allow-unencrypted");
        PortRange = job("port-range"),
            variables: &["MPIEXEC_PORT_RANGE", "MPIEXEC_PORTRANGE", "I_MPI_PORT_RANGE"],
            mca: &["oob_tcp_dynamic_ipv4_ports", "prte_dynamic_ipv4_ports"];
    }
    Output "Output" {
        TagOutput = flag("tag-output", "Start each line with [1,RANK]<stdout>:"),
            mca: &["orte_tag_output"];
        PrependRank = flag("prepend-rank", "Start each line with [RANK]"), aliases: &["l", "label"],
            variables: &["MPIEXEC_PREFIX_DEFAULT", "PALS_LABEL"];
        PrependPattern = value("prepend-pattern", "PATTERN",
            "Start each line with this: %r rank, %h host, %t seconds");
        TimestampOutput = flag("timestamp-output", "Start each line with the date and time"),
            mca: &["orte_timestamp_output"];
        PrependTimestamp = flag("prepend-timestamp", "Start each line with YYYY-MM-DD HH:MM:SS");
        OutputFolder = value("output-filename", "DIR",
            "Also write each rank's output to DIR/1/rank.N/stdout and stderr"),
            aliases: &["output-directory"],
            mca: &["orte_output_filename"];
        OutfilePattern = value("outfile-pattern", "PATTERN",
            "Write stdout to these files instead, such as out.%r"), aliases: &["outfile", "o"];
        ErrfilePattern = value("errfile-pattern", "PATTERN", "Write stderr to these files instead"),
            aliases: &["errfile"];
        MergeStderr = job("merge-stderr-to-stdout"),
            mca: &["iof_base_redirect_app_stderr_to_stdout"];
        Output = value("output", "LIST",
            "Format output as Open MPI 5 does: tag, timestamp, merge, dir=DIR, file=NAME"),
            repeats: true;
    }
    Reports "Reports" {
        ReportBindings = job("report-bindings"), common: true, mca: &["hwloc_base_report_bindings"];
        DisplayMap = flag("display-map", "Draw the hosts with their ranks"),
            aliases: &["display-devel-map", "print-rank-map"],
            mca: &["rmaps_base_display_map", "rmaps_base_display_devel_map"];
        DisplayAllocation = flag("display-allocation", "List the hosts and their slots"),
            aliases: &["display-devel-allocation"],
            mca: &["orte_display_alloc", "ras_base_display_alloc"];
        DryRun = flag("dry-run", "Show placement and variables, but start no rank"),
            aliases: &["do-not-launch"], line_only: true, common: true,
            mca: &["orte_do_not_launch"];
        Json = flag("json", "Write the dry run as JSON"), line_only: true;
        Topology = value("topology", "XML|SHAPE",
            "In a dry run, assume this hwloc topology and contact no host"), line_only: true;
        ExitCodes = flag("print-all-exitcodes", "List every rank's exit status");
        Report = value("report", "FILE", "Write each rank's status, times and peak memory as JSON"),
            line_only: true;
        Timing = flag("timing", "Show the time that each phase took");
        ReportPid = value("report-pid", "FILE",
            "Write prun's pid to FILE; - is stdout, + is stderr"),
            line_only: true;
        Color = value("color", "WHEN", "Colour the placement map: auto, always or never");
        Quiet = flag("quiet", "Leave out notes and the progress bar"), aliases: &["q"],
            mca: &["orte_execute_quiet"];
        Verbose = flag("verbose", "Log each step; -vv logs more"), aliases: &["v"],
            repeats: true, common: true, variables: &["HYDRA_DEBUG", "I_MPI_HYDRA_DEBUG"];
    }
    Debugging "Debugging" {
        Gdb = job("gdb"), line_only: true;
        MpiProfile = job("mpi-profile");
        Backtrace = job("backtrace");
        StopOnExec = job("stop-on-exec"), line_only: true;
        StackTraces = job("get-stack-traces"), aliases: &["report-state-on-timeout"];
    }
    Torchrun "In place of torchrun" {
        NprocPerNode = torchrun(value("nproc-per-node", "N",
            "Ranks on each node: a number, gpu, cpu or auto [default: 1]"),
            &["PET_NPROC_PER_NODE"]), aliases: &["nproc_per_node"];
        Standalone = torchrun(flag("standalone",
            "Run on this node alone, and meet no other launcher"),
            &["PET_STANDALONE"]);
        RdzvEndpoint = torchrun(value("rdzv-endpoint", "HOST[:PORT]",
            "Where the launchers of all nodes meet"),
            &["PET_RDZV_ENDPOINT"]), aliases: &["rdzv_endpoint"];
        RdzvBackend = torchrun(value("rdzv-backend", "NAME",
            "How the nodes are numbered: static (by --node-rank) or c10d"),
            &["PET_RDZV_BACKEND"]), aliases: &["rdzv_backend"];
        RdzvName = torchrun(value("rdzv-id", "NAME",
            "The job's name, which must be the same for all its launchers"),
            &["PET_RDZV_ID"]), aliases: &["rdzv_id"];
        RdzvConf = torchrun(value("rdzv-conf", "KEY=VALUE,...",
            "join_timeout, last_call_timeout, is_host and others"),
            &["PET_RDZV_CONF"]), aliases: &["rdzv_conf"];
        NodeRank = torchrun(value("node-rank", "N",
            "This node's number, from 0"),
            &["PET_NODE_RANK"]), aliases: &["node_rank"];
        MasterAddr = torchrun(value("master-addr", "HOST",
            "The address of node 0, where static launchers meet"),
            &["PET_MASTER_ADDR"]), aliases: &["master_addr"];
        MasterPort = torchrun(value("master-port", "PORT",
            "The port of PyTorch's store, where static launchers meet"),
            &["PET_MASTER_PORT"]), aliases: &["master_port"];
        LocalAddr = torchrun(value("local-addr", "HOST",
            "The address by which other nodes' ranks reach this node"),
            &["PET_LOCAL_ADDR"]), aliases: &["local_addr"];
        Module = torchrun(flag("module",
            "Run a Python module, as python -m does"),
            &["PET_MODULE"]), aliases: &["m"];
        NoPython = torchrun(flag("no-python",
            "Run the program itself, and not through Python"),
            &["PET_NO_PYTHON"]), aliases: &["no_python"];
        RunPath = torchrun(flag("run-path",
            "Run the script through Python, in spite of -m or --no-python"),
            &["PET_RUN_PATH"]), aliases: &["run_path"];
        Role = torchrun(value("role", "NAME",
            "The ranks' ROLE_NAME [default: default]"),
            &["PET_ROLE"]);
        LogDir = torchrun(value("log-dir", "DIR",
            "Keep logs and error files here, laid out as torchrun's are"),
            &["PET_LOG_DIR"]), aliases: &["log_dir"];
        Redirects = torchrun(value("redirects", "STREAMS",
            "Send streams only to the logs: 1 stdout, 2 stderr, 3 both, or 0:1,1:3 by local rank"),
            &["PET_REDIRECTS"]);
        Tee = torchrun(value("tee", "STREAMS",
            "Send streams to the logs and the console"),
            &["PET_TEE"]), aliases: &["t"];
        LocalRanksFilter = torchrun(value("local-ranks-filter", "RANKS",
            "Show only the output of these local ranks"),
            &["PET_LOCAL_RANKS_FILTER"]), aliases: &["local_ranks_filter"];
        StdoutFilters = torchrun(value("duplicate-stdout-filters", "TEXTS",
            "Copy lines of --tee that hold one of these to filtered_stdout.log"),
            &["PET_DUPLICATE_STDOUT_FILTERS"]), aliases: &["duplicate_stdout_filters"];
        StderrFilters = torchrun(value("duplicate-stderr-filters", "TEXTS",
            "Copy lines of --tee that hold one of these to filtered_stderr.log"),
            &["PET_DUPLICATE_STDERR_FILTERS"]), aliases: &["duplicate_stderr_filters"];
        NumaBinding = torchrun(value("numa-binding", "MODE",
            "Bind local rank N near GPU N: node, socket, exclusive or core-complex"),
            &[]), aliases: &["numa_binding"];
        VirtualLocalRank = torchrun(flag("virtual-local-rank",
            "Give every rank LOCAL_RANK=0, and show it only its own GPU"),
            &["PET_VIRTUAL_LOCAL_RANK"]), aliases: &["virtual_local_rank"];
        SignalsToHandle = torchrun(value("signals-to-handle", "SIGNALS",
            "Further signals that reach the ranks and end the job"),
            &["PET_SIGNALS_TO_HANDLE"]), aliases: &["signals_to_handle"];
        LogsSpecs = torchrun(value("logs-specs", "NAME",
            "The layout of the logs; prun has only torchrun's default"),
            &[]), aliases: &["logs_specs"];
        MonitorInterval = torchrun(value("monitor-interval", "SECONDS",
            "No effect: prun notices at once when a rank exits"),
            &["PET_MONITOR_INTERVAL"]), aliases: &["monitor_interval"];
        StartMethod = torchrun(value("start-method", "NAME",
            "No effect: every rank is a new process"),
            &["PET_START_METHOD"]), aliases: &["start_method"];
        EventLogHandler = torchrun(value("event-log-handler", "NAME",
            "No effect: see --report"),
            &["PET_EVENT_LOG_HANDLER"]), aliases: &["event_log_handler"];
    }
    General "General" {
        Config = value("config", "FILE", "Read this file instead of ~/.config/prun/config.toml"),
            line_only: true;
        NoConf = flag("noconf", "Ignore the settings files of Open MPI, hydra and Intel MPI");
        Help = flag("help", "Show the common options"), aliases: &["h"], line_only: true;
        HelpAll = flag("help-all", "Show every option"), line_only: true, common: true;
        Version = flag("version", "Show the version"), aliases: &["V", "info"], line_only: true;
    }
}
