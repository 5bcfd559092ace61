//! Every option of a job: its name, its syntax, its help, and what it does to the job.

use std::ffi::OsString;

use prun_binding::{HostList, limits};

use super::value::{Value, ValueError};
use crate::api::pool_name::Pool;
use crate::{Environment, Job, Launcher, Limit, Remote};
use Syntax::{Flag, Optional, Required};

/// What follows an option on a command line. Help texts call the value by the name held here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// The value is `yes` or `no`, and the option alone means `yes`.
    Flag,
    /// The option needs a value.
    Required(&'static str),
    /// The option may have a value, and alone it means `yes`.
    Optional(&'static str),
}

/// One row of [`OPTIONS`].
#[derive(Debug)]
pub struct JobOption {
    /// The name, without dashes.
    pub name: &'static str,
    /// The kind of value that it takes.
    pub syntax: Syntax,
    /// One line of help.
    pub help: &'static str,
    /// The row is for [`Job::set_for_program`], and not for [`Job::set`].
    pub per_program: bool,
    /// Takes the job, the program's number and the value. A failure changes nothing.
    pub(super) apply: fn(&mut Job, usize, Value) -> Result<(), ValueError>,
}

macro_rules! options {
    ($job:ident, $index:tt, $value:ident; $(per_program: $per_program:literal {
        $($name:literal, $syntax:expr, $help:literal => $apply:expr;)*
    })*) => {
        &[$($(JobOption {
            name: $name, syntax: $syntax, help: $help, per_program: $per_program,
            apply: |$job, #[allow(unused_variables)] $index, $value| { $apply; Ok(()) },
        },)*)*]
    };
}

/// Every option that can be set by name. One that suits both a job and a program has two rows.
pub static OPTIONS: &[JobOption] = options! { job, index, value;
per_program: false {
    "host", Required("LIST"), "Run on these hosts, such as a:4,b:4 or n[01-08]"
        => add_hosts(&mut job.placement.hosts, value)?;
    "hosts", Required("LIST"), "Like --host, for every program that has no hosts of its own"
        => job.placement.hosts = value.policy()?;
    "hostfile", Required("FILE"), "Read hosts from a file: a, a:4 or a slots=4"
        => job.placement.hostfile = value.hostfile()?;
    "npernode", Required("N"), "Start N ranks per host"
        => (job.placement.ranks_per_host, job.placement.hosts_take_turns) =
            (Some(value.count()?), false);
    "ppn", Required("N"), "Start N ranks per host, ignoring slots; extra ranks wrap around"
        => (job.placement.ranks_per_host, job.placement.hosts_take_turns) =
            (Some(value.count()?), true);
    "nnodes", Required("MIN[:MAX]"), "Use this many of the hosts, and keep the others as spares"
        => job.placement.host_count = Some(value.count_range()?);
    "npersocket", Required("N"), "Start N ranks per socket"
        => job.placement.map_by = job.placement.map_by.with_ranks_per_package(value.count()?)?;
    "default-slots", Required("N|OBJECT"),
        "Slots of a host that is listed without a count [default: cores]"
        => job.placement.default_slots = Some(value.policy()?);
    "no-allocation", Flag, "Ignore the Slurm, PBS, LSF or Grid Engine job that prun runs in"
        => job.ignore_allocation = value.flag()?;
    "nolocal", Flag, "Place no rank on this host" => job.placement.no_local = value.flag()?;
    "oversubscribe", Flag, "Allow more ranks than there are slots"
        => job.placement.oversubscribe = Some(value.flag()?);

    "map-by", Required("POLICY"), "Map by slot, node, core, numa, gpu, ppr:N:OBJECT"
        => job.placement.map_by = value.policy()?;
    "bind-to", Required("OBJECT"), "Bind to none, hwthread, core, numa, socket, ..."
        => job.placement.bind_to = Some(value.policy()?);
    "rank-by", Required("POLICY"), "Number ranks by slot, node, fill or span"
        => job.placement.rank_by = Some(value.policy()?);
    "rankfile", Required("FILE"), "Place ranks by hand, with lines such as: rank 0=a slot=0-3"
        => job.placement.rankfile = Some(value.path()?);
    "cpus-per-rank", Required("N"), "Give each rank N cores"
        => job.placement.cpus_per_rank = Some(value.count()?);
    "depth", Required("N"), "Give each rank the next N hardware threads, by OS CPU number"
        => job.placement.depth = Some(value.count()?);
    "exclude-cpus", Required("LIST"), "Keep ranks off these hardware threads (OS CPU numbers)"
        => job.placement.excluded_cpus = value.policy()?;
    "cpu-list", Required("LIST"), "Use only these cores of each host (logical numbers)"
        => job.placement.cpu_list = Some(value.policy()?);
    "use-hwthread-cpus", Flag, "Count hardware threads as CPUs"
        => job.placement.hwthreads = value.flag()?;
    "membind", Required("POLICY"), "Bind memory: none, local, interleave, preferred"
        => job.placement.memory = Some(value.policy()?);
    // hydra's default is `auto`, which assigns no GPU.
    "gpus-per-rank", Required("N"), "Give each rank its nearest N GPUs"
        => job.placement.gpus_per_rank = (!value.is("auto")).then(|| value.count()).transpose()?;
    "nearest-nic", Flag, "Give each rank its nearest RDMA device"
        => job.placement.nearest_nic = value.flag()?;
    "dialect", Required("NAME"), "Place ranks as another launcher does: prrte, ompi4 or hydra"
        => job.placement.dialect = value.policy()?;

    "env", Required("NAME[=VALUE]"), "Set or forward a variable; NAME may contain *"
        => export(&mut job.environment, value)?;
    "forward-env", Required("WHICH"),
        "Variables that ranks inherit: all, none or a list [default: all]"
        => job.environment.only = forwarded(value);
    "unset-env", Required("NAMES"), "Variables that ranks do not inherit"
        => withhold(&mut job.environment, value);
    "path", Required("DIRS"), "Look for programs here before PATH"
        => job.search_path.extend(value.list(b':').flat_map(Value::path));
    "iface", Required("NAME|CIDR"),
        "Use this TCP interface for MPI, NCCL, Gloo and prun's transport"
        => job.interface = Some(interface(value)?);
    "torch", Flag, "Set RANK, WORLD_SIZE, MASTER_ADDR and the rest for PyTorch"
        => job.torch = value.flag()?;
    "probe-all", Flag, "Let the MPI probe for all hardware, even what no host has"
        => job.probe_all = value.flag()?;

    "timeout", Required("TIME"), "End the job after TIME, such as 90, 10m or 1:30:00"
        => job.timeout = value.time_limit()?;
    "grace", Required("TIME"), "Wait this long between SIGTERM and SIGKILL [default: 30s]"
        => job.grace = value.duration()?;
    "keep-going", Flag, "Keep the other ranks running when one fails"
        => job.keep_going = value.flag()?;
    "allow-no-finalize", Flag, "Let a rank exit with 0 without calling MPI_Finalize"
        => job.allow_no_finalize = value.flag()?;
    "accelerate", Optional("MODE"),
        "Replace MPI's collectives with prun's; MODE is tune, report or verify"
        => job.accelerate = value.accelerate()?;
    "stdin", Required("RANKS"),
        "Send stdin to these ranks: all, none or a list such as 1,4-7 [default: 0]"
        => job.input.readers = value.readers()?;
    "usize", Required("N"), "Set MPI_UNIVERSE_SIZE to a number, system or infinite"
        => job.universe_size = universe_size(value)?;

    "pool", Flag, "Run on the daemons that `prunctl pool start` started"
        => job.pool = value.flag()?.then(|| job.pool.take().unwrap_or_default());
    "pool-name", Required("NAME"),
        "Run in the pool of this name [default: this allocation's, or `default`]"
        => job.pool = Some(Pool::named(value.text()?)?);
    "launcher", Required("HOW"),
        "Start daemons with auto, ssh, builtin-ssh, rsh, slurm or fork (all local)"
        => set_launcher(&mut job.remote, value)?;
    "ssh", Required("COMMAND"), "The command that logs in to a host [default: ssh]"
        => replace_ssh_program(&mut job.remote, value.command()?);
    "ssh-args", Required("ARGS"), "Pass these extra arguments to the ssh command"
        => job.remote.ssh.extend(value.words()?);
    "ssh-arg", Required("ARG"), "Pass one extra argument to the ssh command"
        => job.remote.ssh.push(value.0.into());
    // Intel MPI writes "no tree" as 0 or -1.
    "fanout", Required("N"), "Let each daemon start up to N other daemons [default: 32]"
        => job.remote.fanout = match value.text()? { "0" | "-1" => u32::MAX, _ => value.count()? };
    "no-tree", Flag, "Log in to every host from this one"
        => if value.flag()? { job.remote.fanout = u32::MAX };
    "concurrent-logins", Required("N"),
        "Limit the ssh logins that one host opens at once [default: 128]"
        => job.remote.concurrent_logins = value.count()?;
    "prefix", Required("DIR"),
        "Look for prun in DIR/bin; add DIR/bin and DIR/lib to the ranks' paths"
        => job.remote.prefix = value.path().ok();
    "propagate", Required("LIMITS"),
        "Soft limits that other hosts get: all, none or a list such as core,stack"
        => job.remote.propagate = Some(limits_named(value)?);
    "preload-binary", Flag, "Copy the program to every host" => job.preload_binary = value.flag()?;
    "preload-files", Required("FILES"), "Copy these files to every host"
        => job.preload_files.extend(value.list(b',').flat_map(Value::path));
    "preload-file", Required("FILE"), "Copy one file to every host"
        => job.preload_files.push(value.path()?);
    "start-timeout", Required("TIME"),
        "Wait this long for a host to start [default: 60s; 300s with srun]"
        => job.remote.start_timeout = value.positive_duration()?;
    "liveness-timeout", Required("TIME"),
        "Give up on a host that does not answer for this long [default: 300s]"
        => job.remote.liveness = value.positive_duration()?;
    "allow-unencrypted", Flag, "Connect over plain TCP if the remote shell does not forward stdin"
        => job.remote.allow_unencrypted = value.flag()?;
    "port-range", Required("PORTS"), "Ports for daemons under Slurm or --allow-unencrypted, such as 60001-60100"
        => job.remote.ports = value.text()?.parse()?;
    "agent", Required("FILE"), "Run this prun binary as the daemon"
        => job.agent = Some(value.path()?);

    "merge-stderr-to-stdout", Flag, "Send the ranks' stderr to stdout"
        => job.output.merge = value.flag()?;
    "terminal", Flag, "Make each rank's stdout a terminal" => job.output.terminal = value.flag()?;
    "report-bindings", Flag, "Show the CPUs that each rank was bound to"
        => job.report_bindings = value.flag()?;
    "report-usage", Flag, "Measure each rank's CPU time and memory"
        => job.report_usage = value.flag()?;
    "gdb", Optional("RANK"), "Run one rank under gdb [default: 0]"
        => job.gdb = Some(match value.is("yes") {
            true => 0,
            false => value.number("one rank, as in --gdb=3")?,
        });
    "mpi-profile", Flag, "At the end, show the time spent in MPI and which ranks the others waited for"
        => job.mpi_profile = value.flag()?;
    "backtrace", Flag, "Show where a rank has crashed" => job.backtrace = value.flag()?;
    "stop-on-exec", Flag, "Stop every rank at its start, for a debugger"
        => job.stop_on_exec = value.flag()?;
    "get-stack-traces", Flag, "Print the ranks' stack traces when --timeout expires"
        => job.stacks_on_timeout = value.flag()?;
}
per_program: true {
    "np", Required("N"), "Start N ranks [default: one per slot]"
        => job.placement.programs[index].count = Some(rank_count(value)?);
    "host", Required("LIST"), "Add hosts for this program"
        => add_hosts(&mut job.placement.programs[index].hosts, value)?;
    "hosts", Required("LIST"), "The program's hosts"
        => job.placement.programs[index].hosts = value.policy()?;
    "hostfile", Required("FILE"), "The program's hostfile"
        => job.placement.programs[index].hostfile = value.hostfile()?;
    "env", Required("NAME[=VALUE]"), "Set or forward a variable for the program"
        => export(&mut job.programs[index].environment, value)?;
    // `None` would leave the job's list in force.
    "forward-env", Required("WHICH"), "Variables that the program inherits"
        => job.programs[index].environment.only = forwarded(value).or(Some(vec!["*".into()]));
    "unset-env", Required("NAMES"), "Variables that the program does not inherit"
        => withhold(&mut job.programs[index].environment, value);
    "wdir", Required("DIR"), "Start the ranks in this directory [default: the current one]"
        => job.programs[index].directory = Some(value.path()?);
    "pset", Required("NAME"), "Name the program's process set, for MPI sessions"
        => job.programs[index].process_set = Some(value.text()?.into());
}};

fn add_hosts(hosts: &mut HostList, value: Value) -> Result<(), ValueError> {
    let more: HostList = value.policy()?;
    if hosts.names().len() + more.names().len() > limits::HOSTS as usize {
        return Err(ValueError::TooManyHosts);
    }
    hosts.extend(more);
    Ok(())
}

fn rank_count(value: Value) -> Result<u32, ValueError> {
    const NONE: &str = "a job needs at least one rank; leave the count out to fill the slots";
    match value.is("0") {
        true => Err(ValueError::Invalid(NONE)),
        false => value.count(),
    }
}

fn universe_size(value: Value) -> Result<Option<u32>, ValueError> {
    match value.count() {
        _ if value.is("system") => Ok(None),
        // The attribute is a C int, and prun's limit is as near to infinite as a job can get.
        _ if value.is("infinite") => Ok(Some(limits::RANKS)),
        Err(ValueError::Expected(_)) => Err(ValueError::Expected(
            "a whole number above zero, system or infinite",
        )),
        count => count.map(Some),
    }
}

fn limits_named(value: Value) -> Result<Vec<Limit>, ValueError> {
    let choices = Limit::all().map(|limit| (limit.name(), limit));
    match value.text()? {
        "" => Err(ValueError::Expected(
            "all, none or a list such as core,stack",
        )),
        _ if value.is("all") => Ok(Limit::all().into()),
        _ if value.is("none") => Ok(Vec::new()),
        _ => value.list(b',').map(|name| name.choice(&choices)).collect(),
    }
}

fn interface(value: Value) -> Result<String, ValueError> {
    const EXPECTED: &str = "an interface such as eth0, or a subnet such as 10.1.0.0/16";
    match value.text()? {
        "" => Err(ValueError::Expected(EXPECTED)),
        name => Ok(name.into()),
    }
}

fn export(environment: &mut Environment, value: Value) -> Result<(), ValueError> {
    let assignment = value.assignment();
    let name = assignment.map_or(value.0, |(name, _)| name);
    let bytes = name.as_encoded_bytes();
    let refuse = |why| Err(ValueError::Invalid(why));
    match assignment {
        _ if bytes.is_empty() || bytes.iter().any(u8::is_ascii_whitespace) => {
            return refuse("a variable's name cannot be empty or hold a space");
        }
        Some(_) if Value(name).is_pattern() => return refuse("a pattern takes no value"),
        None if bytes.contains(&b',') => return refuse("each variable needs its own -x"),
        Some((_, value)) => environment.set.push((name.into(), value.into())),
        None => environment.export.push(name.into()),
    }
    Ok(())
}

fn forwarded(value: Value) -> Option<Vec<OsString>> {
    let names = value.list(b',').filter(|_| !value.is("none"));
    (!value.is("all")).then(|| names.map(|name| name.0.into()).collect())
}

fn withhold(environment: &mut Environment, names: Value) {
    let only = environment.only.get_or_insert_with(|| vec!["*".into()]);
    only.extend(
        names
            .list(b',')
            .map(|name| OsString::from_iter(["^".as_ref(), name.0])),
    );
}

fn set_launcher(remote: &mut Remote, value: Value) -> Result<(), ValueError> {
    remote.launcher = value.choice(&[
        ("auto", Launcher::Auto),
        ("ssh", Launcher::Ssh),
        ("builtin-ssh", Launcher::BuiltinSsh),
        ("rsh", Launcher::Ssh),
        ("fork", Launcher::Local),
        ("isolated", Launcher::Local),
        ("slurm", Launcher::Slurm),
        ("srun", Launcher::Slurm),
    ])?;
    if value.is("rsh") {
        replace_ssh_program(remote, vec!["rsh".into()]);
    }
    Ok(())
}

/// The arguments stay, so that they may be set before the program.
fn replace_ssh_program(remote: &mut Remote, command: Vec<OsString>) {
    remote.ssh.splice(..remote.ssh.len().min(1), command);
}
