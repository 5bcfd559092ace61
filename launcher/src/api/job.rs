//! What to run, and how. Plain data: start from `Default` and set the fields that matter.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use prun_binding::Request;
use serde::{Deserialize, Serialize};

use super::limit::Limit;
use super::pool_name::Pool;
use super::port_range::PortRange;

/// As long as Slurm and torchrun give a rank to write its checkpoint.
/// The nanosecond tells it from 30 s that a user has asked for.
pub(crate) const DEFAULT_GRACE: Duration = Duration::new(30, 1);

pub(crate) const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(60);

/// A parallel job, not yet started.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The programs, in the order of their ranks.
    pub programs: Vec<Program>,
    /// Hosts, counts and policies. Its programs match `programs` one to one.
    pub placement: Request,
    /// Takes no hosts from the Slurm, PBS, LSF or Grid Engine job that this process runs in.
    pub ignore_allocation: bool,
    /// What every rank finds in its environment.
    pub environment: Environment,
    /// Folders searched for the programs before `PATH`.
    pub search_path: Vec<PathBuf>,
    /// The ranks' standard input.
    pub input: Input,
    /// The ranks' standard output and error.
    pub output: Output,
    /// Ends the job, with status 124, this long after its start.
    pub timeout: Option<Duration>,
    /// Time between the signal that asks ranks to end and SIGKILL. With the default of 30 s, ranks
    /// that ignore the signal get only 2 s.
    pub grace: Duration,
    /// Lets the other ranks run on when one exits with an error.
    pub keep_going: bool,
    /// Takes a rank that exits with 0 for one that has finalised, however long the others run on.
    pub allow_no_finalize: bool,
    /// `MPI_UNIVERSE_SIZE`; by default the number of slots.
    pub universe_size: Option<u32>,
    /// Asks for [`Event::Bound`](crate::Event::Bound).
    pub report_bindings: bool,
    /// Asks for each rank's [`Usage`](crate::Usage).
    pub report_usage: bool,
    /// Adds the ranks' stacks to the report of a timeout, which may delay the end by a minute.
    pub stacks_on_timeout: bool,
    /// Leaves every rank stopped before its first instruction, until it gets SIGCONT.
    pub stop_on_exec: bool,
    /// Stops the ranks in the same way, for a debugger that this process serves and that takes
    /// [`Event::Started`](crate::Event::Started) as its cue. Spawned ranks are not stopped.
    pub hold_for_debugger: bool,
    /// Asks for [`Event::Started`](crate::Event::Started).
    pub report_processes: bool,
    /// Adds a backtrace to the report of a crash. The agents then trace the ranks, so no debugger
    /// can attach to them. It has no effect with `stop_on_exec` or `hold_for_debugger`.
    pub backtrace: bool,
    /// Runs this rank under gdb, which then reads the job's input alone. If that is a terminal, gdb
    /// gets one of the same size, and the caller should put its own in raw mode.
    pub gdb: Option<u32>,
    /// The TCP interfaces to use: names or CIDR subnets, separated by commas.
    pub interface: Option<String>,
    /// Sets the variables that `torch.distributed` reads.
    pub torch: bool,
    /// For the `prun` command alone: the rest of torchrun's command line.
    #[doc(hidden)]
    pub torch_options: crate::TorchOptions,
    /// Lets each MPI look for all the hardware that it knows. By default it is spared the search for
    /// what no host of the job has.
    pub probe_all: bool,
    /// Runs MPI programs' collectives on prun's, through the `libprun_mpi.so` that belongs
    /// to the [agent](Self::agent).
    pub accelerate: crate::Accelerate,
    /// Times each rank's MPI calls through the same library. In `MPI_Finalize`, rank 0 then writes to
    /// its standard error how long the ranks were in MPI, and which ones the others waited for.
    pub mpi_profile: bool,
    /// Copies each program from this host to the others.
    pub preload_binary: bool,
    /// Files to put in the ranks' working directory for as long as the job runs.
    pub preload_files: Vec<PathBuf>,
    /// The running pool whose hosts the job runs on, once it has room. The wait does not count
    /// towards `timeout`. SIGHUP, SIGINT, SIGQUIT, SIGKILL and SIGTERM end a job that waits, and
    /// other signals are dropped. Of `remote`, only the prefix, the liveness and the limits apply.
    pub pool: Option<Pool>,
    /// How other hosts are reached.
    pub remote: Remote,
    /// The `prun` binary that serves as agent. By default this process's own executable if it
    /// called [`run_agent_if_asked`](crate::run_agent_if_asked), else the `prun` beside it.
    pub agent: Option<PathBuf>,
    /// For the `prun` command alone: says that this process is small and exists only to run the job.
    /// If it has one thread, the library then starts sooner: it forks this host's agent from it,
    /// reads the topology in it meanwhile, and changes its allocator's settings and its variables.
    #[doc(hidden)]
    pub owns_process: bool,
}

impl Job {
    /// A job of these programs, placed as `placement` asks.
    pub fn new(programs: Vec<Program>, placement: Request) -> Self {
        Self {
            programs,
            placement,
            ignore_allocation: false,
            environment: Environment::default(),
            search_path: Vec::new(),
            input: Input::default(),
            output: Output::default(),
            timeout: None,
            grace: DEFAULT_GRACE,
            keep_going: false,
            allow_no_finalize: false,
            universe_size: None,
            report_bindings: false,
            report_usage: false,
            stacks_on_timeout: false,
            stop_on_exec: false,
            hold_for_debugger: false,
            report_processes: false,
            backtrace: false,
            gdb: None,
            interface: None,
            torch: false,
            torch_options: crate::TorchOptions::default(),
            probe_all: false,
            accelerate: crate::Accelerate::No,
            mpi_profile: false,
            preload_binary: false,
            preload_files: Vec::new(),
            pool: None,
            remote: Remote::default(),
            agent: None,
            owns_process: false,
        }
    }

    /// A job of `count` ranks of one program, placed as `prun -n` places them.
    pub fn of(program: Program, count: u32) -> Self {
        let mut placement = Request::default();
        placement.programs = vec![prun_binding::Program::with_count(count)];
        Self::new(vec![program], placement)
    }
}

/// One program of a job.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Program {
    /// A path, or a name that each host looks up in `PATH` and then in the working directory.
    pub path: PathBuf,
    /// The arguments after the program's name.
    pub args: Vec<OsString>,
    /// The working directory; by default this process's. A host that lacks it fails the job.
    pub directory: Option<PathBuf>,
    /// Applied after the job's.
    pub environment: Environment,
    /// The process set that its ranks are in, for MPI sessions and PMIx. The name has no commas.
    pub process_set: Option<String>,
}

impl Program {
    /// A program with no arguments.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            ..Self::default()
        }
    }

    /// Adds arguments.
    #[must_use]
    pub fn with_args(mut self, args: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }
}

/// Which variables ranks get. In patterns, `*` stands for any text and `?` for one byte.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Environment {
    /// `None` forwards all of this process's variables but those that describe this host or an
    /// enclosing job. `Some` forwards only those that match; a program's list replaces the job's.
    /// A pattern that starts with `^` withholds the variables that match the rest of it.
    pub only: Option<Vec<OsString>>,
    /// Patterns of variables that are forwarded in any case, host-specific ones too.
    pub export: Vec<OsString>,
    /// Variables to set; the last of a name counts.
    pub set: Vec<(OsString, OsString)>,
}

/// Values may be secrets, and stay out of logs.
impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names: Vec<_> = self.set.iter().map(|(name, _)| name).collect();
        f.debug_struct("Environment")
            .field("only", &self.only)
            .field("export", &self.export)
            .field("set", &names)
            .finish()
    }
}

/// The ranks' standard input.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Input {
    /// Where it comes from; without a source every rank reads `/dev/null`. A single reader on this
    /// host gets the descriptor itself, so what it leaves unread stays there. Otherwise it is
    /// copied. A terminal is always copied, and only while this process is in the foreground.
    pub source: Option<Arc<OwnedFd>>,
    /// Who gets it.
    pub readers: Readers,
}

/// The ranks that read the job's input, each all of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Readers {
    /// Every rank.
    All,
    /// These ranks; by default rank 0.
    Ranks(Vec<u32>),
}

impl Default for Readers {
    fn default() -> Self {
        Self::Ranks(vec![0])
    }
}

/// The ranks' standard output and error.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Output {
    /// Makes every rank's standard output a terminal. Without it, only those ranks get one whose
    /// program would otherwise hold its lines back.
    pub terminal: bool,
    /// Makes standard error the same stream as standard output, which keeps their order.
    pub merge: bool,
    /// The rows and columns of the ranks' terminals; by default 24 and 80.
    /// [`Control::resize`](crate::Control::resize) changes them while the job runs.
    pub window: Option<(u16, u16)>,
}

/// How agents are started on other hosts, and how long they are waited for.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Remote {
    /// What starts an agent.
    pub launcher: Launcher,
    /// The ssh program and its first arguments; `HOST /bin/sh` is appended. By default `ssh`.
    pub ssh: Vec<OsString>,
    /// How many agents each agent starts. `u32::MAX` starts all from this host.
    pub fanout: u32,
    /// How many logins an agent has under way at once.
    pub concurrent_logins: u32,
    /// The other hosts have prun at `PREFIX/bin/prun`; ranks get `PREFIX/bin` and `PREFIX/lib` on
    /// their search paths.
    pub prefix: Option<PathBuf>,
    /// How long a host may take from the first login attempt to a running agent.
    pub start_timeout: Duration,
    /// The job ends once a host has been silent for this long; by default five minutes.
    pub liveness: Duration,
    /// Where a remote shell passes no input, the agent may be called over TCP, which is not encrypted.
    pub allow_unencrypted: bool,
    /// The ports on which agents that are called over TCP listen, as those under Slurm are.
    pub ports: PortRange,
    /// The soft limits of this process that ranks on other hosts get, up to each host's hard limits.
    /// By default they get all, but keep a higher limit on locked memory; and where srun starts the
    /// agents, the site's settings for srun decide.
    pub propagate: Option<Vec<Limit>>,
}

impl Default for Remote {
    fn default() -> Self {
        Self {
            launcher: Launcher::Auto,
            ssh: vec!["ssh".into()],
            fanout: 32,
            concurrent_logins: 128,
            prefix: None,
            start_timeout: DEFAULT_START_TIMEOUT,
            liveness: Duration::from_secs(300),
            allow_unencrypted: false,
            ports: PortRange::default(),
            propagate: None,
        }
    }
}

/// What starts the agents of other hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Launcher {
    /// Slurm inside its allocations, and else ssh.
    #[default]
    Auto,
    /// One `srun` step. Refused outside a Slurm allocation.
    Slurm,
    /// The program in [`Remote::ssh`].
    Ssh,
    /// The client built into the agent with the cargo feature `builtin-ssh`.
    BuiltinSsh,
    /// Nothing: every host's agent runs on this one.
    Local,
}
