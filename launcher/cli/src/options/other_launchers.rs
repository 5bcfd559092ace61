//! Other launchers' options that are more than another name for one of our settings.

use super::Id::{self, *};
use super::{Translation, abbreviated, intel_pinning, no_effect};
use Rewrite::*;
use prun::options::{Value, ValueError};

/// What becomes of a foreign option.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rewrite {
    /// It takes no value, and gives the setting this one.
    Set(Id, &'static str),
    /// It takes a value, which the setting gets after this prefix.
    Prefixed(Id, &'static str),
    /// It takes a value, which this function turns into settings.
    Translated(fn(Value) -> Result<Translation, ValueError>),
    /// It is `-s`: Intel's `--stdin` where ranks follow, else Open MPI's `--preload-binary`.
    StdinOrPreload,
    /// It takes this many values and the job is as good without it: a note says why.
    Ignored(usize, &'static str),
    /// It is refused, since the job would not be the one that was asked for.
    Refused(&'static str),
}

const NO_DAEMONS: &str = "prun starts no Open MPI daemons (-v shows what its agents do)";
const NO_TOOLS: &str = "see --gdb and --stop-on-exec, or run: prun -n 2 TOOL ./app";

#[rustfmt::skip]
pub(crate) static OPTIONS: &[(&[&str], Rewrite)] = &[
    (&["pernode"], Set(PerNode, "1")),
    (&["rr", "bynode"], Set(MapBy, "node")),
    (&["byslot"], Set(MapBy, "slot")),
    (&["bycore"], Set(MapBy, "core")),
    (&["bysocket"], Set(MapBy, "socket")),
    (&["ppr"], Prefixed(MapBy, "ppr:")),
    (&["bind-to-core"], Set(BindTo, "core")),
    (&["bind-to-socket"], Set(BindTo, "socket")),
    (&["bind-to-none"], Set(BindTo, "none")),
    (&["binding", "cpu-bind"], Translated(intel_pinning::binding)),
    (&["nooversubscribe"], Set(Oversubscribe, "no")),
    (&["genvall"], Set(Forward, "all")),
    (&["genvnone"], Set(Forward, "none")),
    (&["envall"], Set(ProgramForward, "all")),
    (&["envnone"], Set(ProgramForward, "none")),
    (&["enable-x"], Set(SshArgs, "-X")),
    (&["disable-x"], Set(SshArgs, "-x")),
    (&["noprefix"], Set(Prefix, "")),
    (&["continuous", "enable-recovery"], Set(KeepGoing, "yes")),
    (&["disable-recovery"], Set(KeepGoing, "no")),
    (&["stream-buffering"], Prefixed(GlobalMca, "ompi_stream_buffering=")),
    (&["rmk"], Translated(scheduler)),
    (&["display"], Translated(display)),
    (&["s"], StdinOrPreload),
    (&["d", "debug-devel", "debug-daemons", "debug-daemons-file"], Ignored(0, NO_DAEMONS)),
    (&["leave-session-attached", "novm", "fwd-mpirun-port", "use-regexp"], Ignored(0, NO_DAEMONS)),
    (&["launch-agent", "max-vm-size", "report-uri"], Ignored(1, NO_DAEMONS)),
    (&["do-not-resolve"], Ignored(0, "with --topology, a dry run looks up no name")),
    (&["show-progress"], Ignored(0, "a slow start always shows its progress on a terminal")),
    (&["display-topo", "display-diffable-map"],
        Ignored(0, "see --display-map and --dry-run --json")),
    (&["personality"], Ignored(1, "prun serves every MPI at once (--dialect chooses defaults)")),
    (&["tmpdir"], Ignored(1, "each host's TMPDIR holds the job's files")),
    (&["pmi-port"], Ignored(0, "prun serves every PMI at once")),
    (&["demux", "topolib"], Ignored(1, "prun has only one")),
    (&["localhost"], Ignored(1, "agents answer inside their ssh connection")),
    (&["disable-hostname-propagation"], Ignored(0, "each MPI finds its host's name itself")),
    (&["order-nodes"], Ignored(1, "hosts keep the order in which they were given")),
    (&["ordered-output"], Ignored(0, "lines always arrive whole")),
    (&["silent-abort"], Ignored(0, "a failure is always reported")),
    (&["profile", "prot"], Ignored(0, "see --timing and --report-bindings")),
    (&["debug", "tv", "debugger", "gtool", "gtoolfile", "aps", "mps"], Refused(NO_TOOLS)),
    (&["trace", "check_mpi"], Refused("preload the tool's library instead: -x LD_PRELOAD=FILE")),
    (&["xterm"], Refused("start it as the program instead: prun -n 2 xterm -e ./app")),
    (&["xml", "xml-file"], Refused("prun writes no XML; see --tag-output and --output-filename")),
    (&["dvm", "hnp", "ompi-server", "nameserver"],
        Refused("prun joins no other launcher's server")),
    // These are srun's, and their values mean something else than those of the nearest option here.
    (&["mpi"], Refused("prun serves every MPI at once, so leave it out")),
    (&["export"], Refused("use -x NAME=VALUE for each variable, or --forward-env none")),
    (&["distribution"], Refused("use --map-by slot for block, and --map-by node for cyclic")),
    (&["multi-prog"], Refused("join the programs with a lone :, or list them in an --app file")),
    (&["nodes"], Refused("name the hosts with -H; -N is the number of ranks on each")),
    (&["time"], Refused("use --timeout with a unit, such as 10m; a bare number is seconds")),
];

/// Translates Open MPI 5's `--display map,bind`.
fn display(list: Value) -> Result<Translation, ValueError> {
    const ITEMS: [(&str, Id); 5] = [
        ("map", DisplayMap),
        ("map-devel", DisplayMap),
        ("bindings", ReportBindings),
        ("allocation", DisplayAllocation),
        ("topo", DisplayMap),
    ];
    let setting = |item| Ok((abbreviated(Value::new(item), &ITEMS)?, "yes".into()));
    list.text()?.split(',').map(setting).collect()
}

/// Translates hydra's `-rmk`. prun finds the scheduler itself, so only `user`, for none, differs.
pub(crate) fn scheduler(name: Value) -> Result<Translation, ValueError> {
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
