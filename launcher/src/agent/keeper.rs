//! The keeper, a process that stays above an agent and cleans up after it.
//!
//! The keeper does nothing else, so that it outlives an agent that crashes, is killed or is stopped.
//! The agent in turn cleans up when its keeper is killed.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{self, ForkResult, Pid};

use super::session_dirs::SessionDirs;
use super::signal_dedup::Cancellation;
use super::{listening_login, slurm_kill_wait, slurm_step};
use crate::Exit;
use crate::PortRange;
use crate::sys::poll::{Wait, after, await_readable};
use crate::sys::reap::{self, Reaped};
use crate::sys::{self, cannot};
use crate::wire::invocation::{GREETING, Mode, SERVED};
use crate::wire::link::Link;
use crate::wire::secret::Secret;

/// The status by which an agent tells its keeper to spare the processes that are left.
pub(super) const LEFT_PROCESSES: i32 = 87;
/// What the keeper gets each second from an agent that has lost its link and waits for its ranks.
pub(crate) const STILL_ENDING: Signal = Signal::SIGPROF;
/// What the agent gets when its keeper is gone.
pub(crate) const KEEPER_GONE: Signal = Signal::SIGPWR;
/// How long an agent may outlive its link without a sign, if it is stopped or has no children.
const TIMEOUT: Duration = Duration::from_secs(2);
/// How long any other agent may.
const LONGEST_SHUTDOWN: Duration = super::SRUN_SHUTDOWN_TIMEOUT.saturating_add(TIMEOUT);

/// What an agent starts from.
pub(crate) struct AgentSetup {
    /// An agent under the srun plugin has none, since slurmstepd cleans up after it.
    pub(super) keeper: Option<Pid>,
    pub(crate) parent: Link,
    pub(crate) signals: SignalFd,
    /// An agent that is a Slurm task reads here the signals that its keeper gets.
    pub(crate) task_signals: Option<PipeReader>,
    pub(super) secret: Option<Secret>,
    /// The head has the standard input of the process that launched the job.
    pub(super) input: Option<OwnedFd>,
    /// The head of a step under the srun plugin has a link to each node, in order.
    pub(crate) callers: Vec<Link>,
}

impl AgentSetup {
    pub(crate) fn new(keeper: Option<Pid>, parent: Link) -> io::Result<Self> {
        Ok(Self {
            keeper,
            parent,
            signals: signal_fd(
                slurm_step::signals_handled() | Signal::SIGCHLD | KEEPER_GONE | STILL_ENDING,
            )?,
            task_signals: None,
            secret: None,
            input: None,
            callers: Vec::new(),
        })
    }
}

/// Runs a head that is a copy of the launching process.
pub(crate) fn run_forked_head() -> i32 {
    for (name, _) in std::env::vars_os().filter(|(name, _)| {
        crate::variables::is_of_enclosing_job(name) && !name.as_encoded_bytes().contains(&b'=')
    }) {
        // SAFETY: a forked process has one thread.
        unsafe { std::env::remove_var(name) };
    }
    exit_with(keep(Mode::HEAD, &[], super::serve))
}

/// Ends this process without the exit handlers of libpmix, whose threads may still run.
pub(crate) fn exit_with(result: io::Result<i32>) -> ! {
    let status = result.unwrap_or_else(|error| {
        say(&error.to_string());
        125
    });
    // SAFETY: `_exit` is always sound.
    unsafe { libc::_exit(status) }
}

/// The parent keeps our last lines for its report.
fn say(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Whether the arguments after the mode ask for a pool's daemon in place of an agent.
pub(crate) fn is_for_daemon(arguments: &[OsString]) -> bool {
    arguments.last().is_some_and(|last| last == Mode::POOL)
}

/// Forks, and runs `serve` in the child while this process is its keeper. Both return their exit
/// status. No other thread may exist.
pub(crate) fn keep(
    mode: &str,
    arguments: &[OsString],
    serve: impl FnOnce(AgentSetup, SessionDirs) -> io::Result<i32>,
) -> io::Result<i32> {
    SigSet::all().thread_set_mask()?;
    sys::reset_signal_handlers();
    // A login's shell may have made us a group leader, and then its session does as well.
    let _ = unistd::setsid();
    prctl::set_child_subreaper(true)?;
    let (signal_reader, signal_writer) = (mode == Mode::STEP).then(io::pipe).transpose()?.unzip();
    let folders = SessionDirs::choose()?;
    let keeper = unistd::getpid();
    // SAFETY: no other thread exists yet, as `run_agent_if_asked` demands.
    match unsafe { unistd::fork() } {
        Ok(ForkResult::Child) => become_agent(mode, arguments, keeper, signal_reader)?
            .map_or(Ok(0), |own| serve(own, folders)),
        Ok(ForkResult::Parent { child }) => {
            // The closure may own links, which must close when the agent closes them.
            drop(serve);
            let _ = prctl::set_name(c"prun-keeper");
            if mode == Mode::POOL {
                let _ = unistd::chdir("/");
            }
            let has_link = ![Mode::LISTEN, Mode::STEP, Mode::POOL].contains(&mode);
            let is_daemon = is_for_daemon(arguments);
            let remove_files = move || {
                match is_daemon {
                    true => folders.remove_inner(),
                    false => folders.remove_segments(),
                }
                folders.remove();
            };
            let cancelled = || slurm_kill_wait::before_kill(remove_files.clone());
            let exit = watch(child, signal_writer, has_link, cancelled);
            if exit != Some(Exit::Code(LEFT_PROCESSES as u8)) {
                reap::kill_descendants();
            }
            remove_files();
            match exit {
                Some(Exit::Code(_)) => {}
                Some(exit) => say(&format!("its daemon {exit}")),
                None => say("its daemon was stuck"),
            }
            Ok(if mode == Mode::LOGIN { SERVED } else { 0 })
        }
        Err(errno) => Err(cannot("start a process", errno)),
    }
}

pub(crate) fn serve_under(keeper: Pid) -> io::Result<()> {
    let _ = prctl::set_name(c"prun-agent");
    prctl::set_child_subreaper(true)?;
    prctl::set_pdeathsig(KEEPER_GONE)?;
    if unistd::getppid() != keeper {
        nix::sys::signal::raise(KEEPER_GONE)?;
    }
    Ok(())
}

/// Keeps the keeper from taking this agent for stuck.
pub(crate) fn ask_for_time(keeper: Pid) {
    // Once the keeper is gone, its id may be another's.
    if unistd::getppid() == keeper {
        let _ = nix::sys::signal::kill(keeper, STILL_ENDING);
    }
}

fn signal_fd(signals: SigSet) -> io::Result<SignalFd> {
    let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
    Ok(SignalFd::with_flags(&signals, flags)?)
}

/// Waits for the agent's end, or until it has outlived its link for too long. A keeper that is a
/// Slurm task has no link, and instead passes on the signals that the task gets. It calls
/// `cancelled` when those show that Slurm is ending the job.
fn watch(
    agent: Pid,
    mut signal_writer: Option<PipeWriter>,
    has_link: bool,
    cancelled: impl Fn(),
) -> Option<Exit> {
    let handled = signal_writer
        .as_ref()
        .map_or_else(SigSet::empty, |_| slurm_step::signals_handled());
    let signals = signal_fd(handled | Signal::SIGCHLD | STILL_ENDING).ok()?;
    let mut hung_up: Option<Instant> = None;
    let mut cancellation = Cancellation::default();
    loop {
        while let Reaped::Child(pid, exit) = reap::reap() {
            if pid == agent {
                return Some(exit);
            }
        }
        let is_idle = || reap::is_stopped(agent) || reap::with_descendants(vec![agent]).len() == 1;
        let deadline = match hung_up {
            None => None,
            Some(then) if then.elapsed() < TIMEOUT => Some(then + TIMEOUT),
            Some(then) if then.elapsed() >= LONGEST_SHUTDOWN || is_idle() => return None,
            Some(then) => Some(then + LONGEST_SHUTDOWN),
        };
        let mut wait = Wait::new();
        wait.readable(&signals, false);
        wait.until(deadline);
        if deadline.is_none() && has_link {
            wait.hung_up(io::stdin(), true);
        }
        if wait.run().any(|is_link| is_link) {
            hung_up = Some(Instant::now());
        }
        let signal = signals.read_signal().ok().flatten();
        match (signal.map(|info| info.ssi_signo as i32), &mut signal_writer) {
            (None | Some(libc::SIGCHLD), _) => {}
            (Some(signal), _) if signal == STILL_ENDING as i32 => {
                hung_up = hung_up.map(|_| Instant::now())
            }
            (Some(signal), Some(pipe)) => {
                let _ = pipe.write(&[signal as u8]);
                if cancellation.is_shown_by(Instant::now(), signal) {
                    cancelled();
                }
            }
            (Some(_), None) => {}
        }
    }
}

/// Sets the agent up, unless the job was given up before the parent called or answered.
fn become_agent(
    mode: &str,
    arguments: &[OsString],
    keeper: Pid,
    task_signals: Option<PipeReader>,
) -> io::Result<Option<AgentSetup>> {
    let input = (mode == Mode::HEAD)
        .then(|| sys::inherited(3).ok())
        .flatten();
    serve_under(keeper)?;
    let (mut parent, secret) = if mode == Mode::STEP {
        let Some((link, secret)) = slurm_step::await_parent(&ports(arguments.first())?)? else {
            return Ok(None);
        };
        (link, Some(secret))
    } else if mode == Mode::LISTEN {
        let ports = ports(arguments.get(1))?;
        let Some(link) = listening_login::await_parent(deadline(arguments), &ports)? else {
            return Ok(None);
        };
        (link, None)
    } else {
        let link = Link::new(sys::inherited(0)?, Some(sys::inherited(1)?))?;
        (link, None)
    };
    // Whatever a library prints must not get into the link.
    unistd::dup2_stdin(File::open("/dev/null")?)?;
    unistd::dup2_stdout(io::stderr())?;
    if mode == Mode::LOGIN && !greet(&mut parent, arguments) {
        return Ok(None);
    }
    Ok(Some(AgentSetup {
        task_signals,
        secret,
        input,
        ..AgentSetup::new(Some(keeper), parent)?
    }))
}

/// Says whether the parent answers in time, since no heartbeat yet shows one that is cut off.
fn greet(parent: &mut Link, arguments: &[OsString]) -> bool {
    parent.send_bytes(format!("\n{GREETING}\n").into_bytes().into());
    parent.flush();
    await_readable(&*parent, deadline(arguments))
}

/// Returns the time by which the parent must have answered a login's agent.
fn deadline(arguments: &[OsString]) -> Option<Instant> {
    let millis = arguments.first()?.to_str()?.parse().ok()?;
    Some(after(Instant::now(), Duration::from_millis(millis)))
}

fn ports(argument: Option<&OsString>) -> io::Result<PortRange> {
    let text = argument.and_then(|it| it.to_str()).unwrap_or_default();
    text.parse().map_err(io::Error::other)
}
