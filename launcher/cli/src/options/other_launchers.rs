//! Other launchers' options, variables and MCA keys that are more than another name for one of our
//! settings.

use super::Id::{self, *};
use super::{Translation, abbreviated, intel_pinning, no_effect, pals_binding};
use Effect::*;
use Rewrite::*;
use prun::options::{Value, ValueError};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

type Translate = fn(Value) -> Result<Translation, ValueError>;

/// Rows of the names that mean the same, and their meaning.
type Table<T> = &'static [(&'static [&'static str], T)];

pub(crate) fn find<T: Copy>(table: Table<T>, name: &str) -> Option<T> {
    let row = table.iter().find(|(names, _)| names.contains(&name));
    row.map(|&(_, meaning)| meaning)
}

/// What becomes of a foreign option.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rewrite {
    /// It takes no value, and gives the setting this one.
    Set(Id, &'static str),
    /// It takes a value, which the setting gets after this prefix.
    Prefixed(Id, &'static str),
    /// It takes a value, which this function turns into settings.
    Translated(Translate),
    /// Two launchers disagree on it. If the next word passes the test, it is the value of this
    /// setting. Otherwise the option has the other meaning.
    Either(fn(&OsStr) -> bool, Id, &'static Rewrite),
    /// It takes this many values and the job is as good without it: a note says why.
    Ignored(usize, &'static str),
    /// It is refused, since the job would not be the one that was asked for.
    Refused(&'static str),
}

/// What becomes of a foreign variable or MCA key.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Effect {
    /// If it is on, the setting gets this value.
    IfOn(Id, &'static str),
    /// If it is off, the setting gets this value.
    IfOff(Id, &'static str),
    /// This function turns its value into settings.
    ByValue(Translate),
    /// It would change the job and prun cannot follow it, so unless it is off, a note says why.
    Noted(&'static str),
}

const ANY_PMI: &str = "prun serves every PMI at once";
const NO_DAEMONS: &str = "prun does not start Open MPI's daemons (-v shows what its own do)";
const NO_TOOLS: &str = "see --gdb and --stop-on-exec, or run: prun -n 2 TOOL ./app";

#[rustfmt::skip]
pub(crate) static OPTIONS: Table<Rewrite> = &[
    (&["pernode"], Set(PerNode, "1")),
    (&["rr", "bynode", "loadbalance"], Set(MapBy, "node")),
    (&["byslot"], Set(MapBy, "slot")),
    (&["bycore"], Set(MapBy, "core")),
    (&["bysocket"], Set(MapBy, "socket")),
    (&["ppr"], Prefixed(MapBy, "ppr:")),
    (&["bind-to-core"], Set(BindTo, "core")),
    (&["bind-to-socket"], Set(BindTo, "socket")),
    (&["bind-to-none"], Set(BindTo, "none")),
    (&["binding", "cpu-bind"], Translated(intel_pinning::binding)),
    (&["mem-bind"], Translated(pals_binding::memory)),
    (&["nooversubscribe"], Set(Oversubscribe, "no")),
    (&["genvall", "export-all", "fwd-environment"], Set(Forward, "all")),
    (&["genvnone"], Set(Forward, "none")),
    (&["set-env"], Prefixed(Export, "")),
    (&["envall"], Set(ProgramForward, "all")),
    (&["envnone"], Set(ProgramForward, "none")),
    (&["enable-x"], Set(SshArgs, "-X")),
    (&["disable-x"], Set(SshArgs, "-x")),
    (&["noprefix"], Set(Prefix, "")),
    (&["continuous", "enable-recovery", "no-abort-on-failure"], Set(KeepGoing, "yes")),
    (&["disable-recovery", "enable-auto-cleanup", "abort-on-failure"], Set(KeepGoing, "no")),
    (&["with-ft"], Translated(fault_tolerance)),
    (&["runtime-options", "rtos"], Translated(runtime_options)),
    (&["initial-errhandler"], Prefixed(GlobalMca, "mpi_initial_errhandler=")),
    (&["memory-alloc-kinds"], Prefixed(GlobalMca, "mpi_memory_alloc_kinds=")),
    (&["display-comm"], Set(GlobalMca, "ompi_display_comm=mpi_init")),
    (&["display-comm-finalize"], Set(GlobalMca, "ompi_display_comm=mpi_finalize")),
    (&["ilp64"], Set(PrependEnv, "LD_PRELOAD=libmpi_ilp64.so")),
    (&["trace"], Set(PrependEnv, "LD_PRELOAD=libVT.so")),
    (&["check_mpi", "check-mpi", "check"], Set(PrependEnv, "LD_PRELOAD=libVTmc.so")),
    (&["e"], Translated(error_file)),
    (&["stream-buffering"], Prefixed(GlobalMca, "ompi_stream_buffering=")),
    (&["rmk"], Translated(scheduler)),
    (&["display"], Translated(display)),
    (&["s"], Either(names_ranks, Stdin, &Set(PreloadBinary, "yes"))),
    (&["r"], Either(names_streams, Redirects, &Prefixed(Ssh, ""))),
    (&["d"], Either(is_number, Depth, &Ignored(0, NO_DAEMONS))),
    (&["debug-devel", "debug-daemons", "debug-daemons-file"], Ignored(0, NO_DAEMONS)),
    (&["enable-instant-on-support", "no-app-prefix", "parseable", "parsable"],
        Ignored(0, NO_DAEMONS)),
    (&["leave-session-attached", "novm", "fwd-mpirun-port", "use-regexp"], Ignored(0, NO_DAEMONS)),
    (&["launch-agent", "max-vm-size", "report-uri", "report-events"], Ignored(1, NO_DAEMONS)),
    (&["pmix-prefix", "app-pmix-prefix"], Ignored(1, "PRUN_LIBPMIX names the libpmix to use")),
    (&["hetero-nodes", "hetero-apps", "hybrid-hosts"], Ignored(0, "prun always allows hosts to differ")),
    (&["cartofile", "cf", "use-app-topology"], Ignored(1, "ranks follow --map-by")),
    (&["no-aggregate-help"], Ignored(0, "each rank's messages are always shown")),
    (&["report-child-jobs-separately"], Ignored(0, "a spawned job that fails ends the whole job")),
    (&["output-proctable"], Ignored(0, "`prunctl ps` lists the ranks")),
    (&["procinfo-file"], Ignored(1, "`prunctl ps` lists the ranks")),
    (&["gpu-support"], Ignored(1, "the MPI library looks for GPUs itself")),
    (&["soft"], Ignored(1, "the job always gets all the ranks that -n asks for")),
    (&["arch", "file"], Ignored(1, "the MPI standard reserves this option but gives it no meaning")),
    (&["line-buffer", "no-line-buffer"], Ignored(0, "lines always arrive whole")),
    (&["umask", "gumask"], Ignored(1, "each rank keeps the umask of its host's login")),
    (&["no-vni", "single-node-vni"], Ignored(0, "prun allocates no Slingshot VNI")),
    (&["exclusive", "shared"], Ignored(0, "jobs share hosts unless they run in a pool")),
    (&["sstartup", "no-sstartup", "prefork", "pmi-aggregate", "pmi-noaggregate"],
        Ignored(0, "prun has no start-up modes to choose from")),
    (&["rdma", "RDMA", "dapl", "DAPL", "ib", "IB", "ofi", "OFI", "tmi", "TMI", "psm", "PSM", "psm2",
        "PSM2"], Ignored(0, "I_MPI_FABRICS and FI_PROVIDER choose Intel MPI's network")),
    (&["do-not-resolve"], Ignored(0, "with --topology, a dry run looks up no name")),
    (&["show-progress"], Ignored(0, "a slow start always shows its progress on a terminal")),
    (&["display-topo", "display-diffable-map"],
        Ignored(0, "see --display-map and --dry-run --json")),
    (&["personality"], Ignored(1, "prun serves every MPI at once (--dialect chooses defaults)")),
    (&["tmpdir"], Ignored(1, "each host's TMPDIR holds the job's files")),
    (&["pmi-port"], Ignored(0, ANY_PMI)),
    (&["pmi", "pmi-connect"], Ignored(1, ANY_PMI)),
    (&["demux", "topolib"], Ignored(1, "prun has no alternatives to choose from")),
    (&["localhost"], Ignored(1, "the daemons answer over their ssh connection, and need no address")),
    (&["disable-hostname-propagation"], Ignored(0, "each MPI finds its host's name itself")),
    (&["order-nodes"], Ignored(1, "hosts keep the order in which they were given")),
    (&["ordered-output"], Ignored(0, "lines always arrive whole")),
    (&["silent-abort"], Ignored(0, "a failure is always reported")),
    (&["profile", "prot"], Ignored(0, "see --timing and --report-bindings")),
    (&["debug", "tv", "debugger", "gtool", "gtoolfile", "aps", "mps"], Refused(NO_TOOLS)),
    (&["tva", "gdba", "gdb-args", "idb", "stop-in-init", "stop-in-app"], Refused(NO_TOOLS)),
    (&["trace-pt2pt", "trace-collectives", "trace-imbalance"],
        Refused("use -trace, with the tool's settings in VT_CONFIG")),
    (&["rankmap"], Refused("list each rank's host in a file, and use --map-by seq:FILE=PATH")),
    (&["gpu-bind"], Refused("--gpus-per-rank N gives each rank its nearest GPUs")),
    (&["add-host", "add-hostfile"], Refused("name all hosts with -H or --hostfile")),
    (&["index-argv-by-rank"], Refused("each rank finds its number in PRUN_RANK")),
    (&["set-cwd-to-session-dir"], Refused("name a directory with --wdir")),
    (&["include-tasks", "exclude-tasks"], Refused("prun runs no ATOM tasks")),
    (&["xterm"], Refused("start it as the program instead: prun -n 2 xterm -e ./app")),
    (&["xml", "xml-file"], Refused("prun writes no XML; see --tag-output and --output-filename")),
    (&["dvm", "hnp", "ompi-server", "nameserver"],
        Refused("prun joins no other launcher's server")),
    // These are srun's, and their values mean something else than those of the nearest option here.
    (&["mpi"], Refused("prun serves every MPI at once, so leave it out")),
    (&["export"], Refused("use -x NAME=VALUE for each variable, or --forward-env none")),
    (&["distribution"], Refused("use --map-by slot for block, and --map-by node for cyclic")),
    (&["multi-prog"], Refused("join the programs with a lone :, or list them in an --app file")),
    (&["nodes"], Refused("name the hosts with -H, or count them with --nnodes; -N is the ranks on each")),
    (&["time"], Refused("use --timeout with a unit, such as 10m; a bare number is seconds")),
];

/// The options of MVAPICH's `mpirun_rsh`. They hold only under that name, where they come first.
#[rustfmt::skip]
pub(crate) static MPIRUN_RSH: Table<Rewrite> = &[
    (&["export"], Set(Forward, "all")),
    (&["ssh"], Set(Launcher, "ssh")),
    (&["rsh"], Set(Launcher, "rsh")),
    (&["show"], Set(DryRun, "yes")),
    (&["v"], Set(Version, "yes")),
    (&["config"], Prefixed(App, "")),
    (&["legacy", "fastssh"], Ignored(0, "prun has no start-up modes to choose from")),
    (&["sg"], Refused("start the program through sg: sg GROUP -c ./app")),
    (&["paramfile"], Refused("write each NAME=VALUE before the program")),
    (&["sparehosts"], Refused("--max-restarts runs a job again on the hosts that are left")),
];

/// Variables and MCA keys. Those that only give an option its value stand in that option's row.
#[rustfmt::skip]
pub(crate) static SETTINGS: Table<Effect> = &[
    (&["rmaps_base_pernode", "rmaps_ppr_pernode"], IfOn(PerNode, "1")),
    (&["rmaps_base_bynode"], IfOn(MapBy, "node")),
    (&["rmaps_base_byslot"], IfOn(MapBy, "slot")),
    (&["rmaps_base_bycore"], IfOn(MapBy, "core")),
    (&["rmaps_base_pattern", "rmaps_ppr_pattern"],
        ByValue(|pattern| Ok(Translation::of(MapBy, format!("ppr:{}", pattern.text()?))))),
    (&["mpi_paffinity_alone", "opal_paffinity_alone", "hwloc_base_bind_to_core"],
        IfOn(BindTo, "core")),
    (&["hwloc_base_bind_to_socket"], IfOn(BindTo, "socket")),
    (&["rmaps_base_no_oversubscribe"], IfOn(Oversubscribe, "no")),
    (&["orte_abort_on_non_zero_status", "state_base_error_non_zero_exit", "PALS_ABORT_ON_FAILURE"],
        IfOff(KeepGoing, "yes")),
    (&["PALS_ENVALL"], IfOff(Forward, "none")),
    (&["PALS_CPU_BIND"], ByValue(pals_binding::cpus)),
    (&["PALS_MEM_BIND"], ByValue(pals_binding::memory)),
    (&["HYDRA_RMK", "I_MPI_HYDRA_RMK"], ByValue(scheduler)),
    (&["rmaps_rank_file_physical"],
        Noted("a rankfile uses logical CPU numbers; --bind-to user:LIST takes OS numbers")),
    (&["rmaps_dist_device"], Noted("--nearest-nic gives each rank its nearest card")),
    (&["prte_set_default_slots_override", "ras_slurm_use_entire_allocation", "ras_base_multiplier"],
        Noted("prun keeps the slot counts that you give; -ppn N overrides them")),
    (&["orte_soft_locations"], Noted("ranks run only on the hosts that are named")),
    (&["hwloc_base_topo_file", "hwloc_use_topo_file"],
        Noted("each host reads its own topology; a dry run takes --topology")),
    (&["mca_base_env_list_delimiter"], Noted("mca_base_env_list is always split at ;")),
];

fn is_number(word: &OsStr) -> bool {
    !word.is_empty() && word.as_bytes().iter().all(u8::is_ascii_digit)
}

/// Tells torchrun's `-r 3` or `-r 0:1,1:2` from Intel MPI's `-r ssh`.
pub(crate) fn names_streams(word: &OsStr) -> bool {
    let mut numbers = word.as_bytes().split(|byte| b",:".contains(byte));
    numbers.all(|number| is_number(OsStr::from_bytes(number)))
}

fn names_ranks(word: &OsStr) -> bool {
    let mut ranks = word.as_bytes().split(|byte| b",-".contains(byte));
    word == "all" || word == "none" || ranks.all(|rank| is_number(OsStr::from_bytes(rank)))
}

/// Translates PALS's `-e FILE`. To older launchers, `-e NAME=VALUE` sets a variable.
fn error_file(value: Value) -> Result<Translation, ValueError> {
    Ok(match value.assignment() {
        Some(_) => Translation::of(Export, value.text()?),
        None => Translation::of(ErrfilePattern, value.text()?),
    })
}

/// Translates Open MPI 5's `--with-ft ulfm`.
fn fault_tolerance(value: Value) -> Result<Translation, ValueError> {
    let is_on = (value.flag()).or_else(|_| value.choice(&[("ulfm", true), ("mpi", true)]))?;
    let settings = [
        (KeepGoing, "yes".into()),
        (GlobalMca, "mpi_ft_enable=1".into()),
    ];
    Ok(settings.into_iter().filter(|_| is_on).collect())
}

/// Translates Open MPI 5's `--runtime-options recoverable,timeout=60`.
fn runtime_options(list: Value) -> Result<Translation, ValueError> {
    const ITEMS: [(&str, Option<Id>); 18] = [
        ("error-nonzero-status", Some(KeepGoing)),
        ("abort-nonzero-status", Some(KeepGoing)),
        ("recoverable", Some(KeepGoing)),
        ("continuous", Some(KeepGoing)),
        ("donotlaunch", Some(DryRun)),
        ("max-restarts", Some(MaxRestarts)),
        ("exec-agent", Some(ExecAgent)),
        ("stop-on-exec", Some(StopOnExec)),
        ("timeout", Some(Timeout)),
        ("spawn-timeout", Some(StartTimeout)),
        ("report-state-on-timeout", Some(StackTraces)),
        ("get-stack-traces", Some(StackTraces)),
        ("aggregate-help", None),
        ("autorestart", None),
        ("notifyerrors", None),
        ("output-proctable", None),
        ("report-child-jobs-separately", None),
        ("show-progress", None),
    ];
    let mut translation = Translation::default();
    for item in list.text()?.split(',') {
        let (name, value) = item.split_once('=').unwrap_or((item, "yes"));
        // The first two say whether a failure ends the job, which is the opposite of our setting.
        let is_reversed = abbreviated(Value::new(name), &ITEMS[..2]).is_ok();
        let value = match is_reversed {
            true => (!Value::new(value).flag()?).to_string(),
            false => value.to_owned(),
        };
        match abbreviated(Value::new(name), &ITEMS)? {
            Some(id) => translation.settings.push((id, value)),
            None => (translation.notes).push(no_effect(name, "prun has no such run-time option")),
        }
    }
    Ok(translation)
}

/// Translates Open MPI 5's `--display map,bind`.
fn display(list: Value) -> Result<Translation, ValueError> {
    const ITEMS: [(&str, Id); 6] = [
        ("map", DisplayMap),
        ("map-devel", DisplayMap),
        ("bindings", ReportBindings),
        ("allocation", DisplayAllocation),
        ("topo", DisplayMap),
        ("cpus", DisplayMap),
    ];
    let setting = |item: &str| {
        let name = item.split([':', '=']).next().unwrap_or(item);
        Ok((abbreviated(Value::new(name), &ITEMS)?, "yes".into()))
    };
    list.text()?.split(',').map(setting).collect()
}

/// Translates hydra's `-rmk`. prun finds the scheduler itself, so only `user`, for none, differs.
fn scheduler(name: Value) -> Result<Translation, ValueError> {
    if let name @ ("cobalt" | "ll") = name.text()? {
        let note = no_effect(format!("-rmk {name}"), "give its node file to --hostfile");
        let (settings, notes) = (Vec::new(), vec![note]);
        return Ok(Translation { settings, notes });
    }
    let ignored = [
        ("user", "yes"),
        ("slurm", "no"),
        ("pbs", "no"),
        ("lsf", "no"),
        ("sge", "no"),
    ];
    Ok(Translation::of(NoAllocation, name.choice(&ignored)?))
}
