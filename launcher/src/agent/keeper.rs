//! How a process becomes an agent, and the keeper that stays above it.
//!
//! Each of the two cleans up after the other. The keeper does nothing else, so that it outlives an
//! agent that crashes, is killed or is stopped.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{self, ForkResult, Pid};

use super::folders::Folders;
use super::{Inheritance, cannot, step};
use crate::sys::poll::Wait;
use crate::sys::reap::{self, Reaped};
use crate::sys::{self};
use crate::wire::PROTOCOL;
use crate::wire::link::Link;
use crate::{Exit, pool};

/// The first argument of an agent; the protocol and a [`Mode`] follow.
pub(crate) const AGENT_FLAG: &str = "--prun-agent";
/// The line after which a login's output is frames.
pub(crate) const GREETING: &str = "@prun agent";
/// The status with which a login's agent ends. No other program is likely to.
pub(crate) const SERVED: i32 = 86;
/// The status by which an agent tells its keeper to spare the processes that are left.
pub(super) const LEFT_PROCESSES: i32 = 87;
/// What the keeper gets each second from an agent that has lost its link and waits for its ranks.
pub(crate) const STILL_ENDING: Signal = Signal::SIGPROF;
/// What the agent gets when its keeper is gone.
pub(crate) const KEEPER_GONE: Signal = Signal::SIGPWR;
/// How long an agent may outlive its link without a sign: one that is stopped or has no children,
/// and any other.
const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_PARTING: Duration = super::SRUN_PARTING.saturating_add(PATIENCE);

static SERVES_AS_AGENT: AtomicBool = AtomicBool::new(false);

/// The ways in which the agent's binary is run.
pub(crate) struct Mode;

impl Mode {
    /// As the root's child, with the link on descriptors 0 and 1 and the job's input on 3.
    pub(crate) const HEAD: &str = "head";
    /// At the far end of a login: it greets first. The milliseconds that it waits for an answer follow.
    pub(crate) const LOGIN: &str = "login";
    /// As a task of a Slurm step: it waits for its parent's call.
    pub(crate) const STEP: &str = "step";
    /// As a pool's master, with the link to its founder on descriptors 0 and 1. After `LOGIN` or
    /// `STEP`, it makes a pool's daemon in place of an agent.
    pub(crate) const POOL: &str = "pool";
    /// Only to see that it runs.
    pub(crate) const PROBE: &str = "probe";
    /// To ask an MPI library for its version.
    pub(crate) const MPI_VERSION: &str = "mpi-version";
    /// As the built-in ssh client.
    pub(crate) const SSH: &str = "ssh";
}

/// Turns this process into an agent, never to return, if that is what it was started as.
///
/// Call it first in `main`, before any thread starts, to let a program serve as its own agent.
pub fn run_agent_if_asked() {
    let mut args = std::env::args_os().skip(1);
    let run = match args.next() {
        Some(flag) if flag == AGENT_FLAG => run,
        Some(flag) if flag == crate::plugin::FLAG => crate::plugin::run,
        _ => return SERVES_AS_AGENT.store(true, Ordering::Relaxed),
    };
    sys::tune_allocator();
    let status = status_of(run(&args.collect::<Vec<_>>()));
    // SAFETY: `_exit` is always sound. It skips the exit handlers of libpmix, whose threads may run.
    unsafe { libc::_exit(status) }
}

/// The life of a head that is a copy of the launching process. It gives the exit status.
pub(crate) fn run_forked_head() -> i32 {
    for (name, _) in std::env::vars_os().filter(|(name, _)| {
        crate::variables::is_of_enclosing_job(name) && !name.as_encoded_bytes().contains(&b'=')
    }) {
        // SAFETY: a forked process has one thread.
        unsafe { std::env::remove_var(name) };
    }
    status_of(keep(Mode::HEAD, &[]))
}

fn status_of(result: io::Result<i32>) -> i32 {
    result.unwrap_or_else(|error| {
        say(&error.to_string());
        125
    })
}

pub(crate) fn serves_as_agent() -> bool {
    SERVES_AS_AGENT.load(Ordering::Relaxed)
}

/// The parent keeps our last lines for its report.
fn say(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

fn run(args: &[OsString]) -> io::Result<i32> {
    let [protocol, mode, rest @ ..] = args else {
        return Err(io::Error::other(format!(
            "{AGENT_FLAG} is for prun's own use"
        )));
    };
    if protocol != PROTOCOL {
        let wanted = protocol.display();
        return Err(io::Error::other(format!(
            "this is prun {PROTOCOL}, and the job needs {wanted}"
        )));
    }
    match mode.to_str() {
        Some(Mode::PROBE) => Ok(0),
        Some(Mode::MPI_VERSION) => crate::doctor::program::print_mpi_version(rest),
        Some(Mode::SSH) => crate::remote::builtin_ssh(rest),
        Some(mode @ (Mode::HEAD | Mode::LOGIN | Mode::STEP)) => keep(mode, rest),
        // SAFETY: no other thread exists yet, as `run_agent_if_asked` demands.
        Some(Mode::POOL) => match unsafe { unistd::fork() }? {
            ForkResult::Child => keep(Mode::POOL, &[]),
            // The pool outlives its founder, and is no child of it.
            ForkResult::Parent { .. } => Ok(0),
        },
        _ => Err(io::Error::other(format!(
            "no such kind of agent: {}",
            mode.display()
        ))),
    }
}

fn keep(mode: &str, arguments: &[OsString]) -> io::Result<i32> {
    let is_daemon = arguments.last().is_some_and(|last| last == Mode::POOL);
    SigSet::all().thread_set_mask()?;
    sys::reset_signal_handlers();
    // A login's shell may have made us a group leader, and then its session does as well.
    let _ = unistd::setsid();
    prctl::set_child_subreaper(true)?;
    let (heard, passed_on) = (mode == Mode::STEP).then(io::pipe).transpose()?.unzip();
    let folders = Folders::choose()?;
    let keeper = unistd::getpid();
    // SAFETY: no other thread exists yet, as `run_agent_if_asked` demands.
    match unsafe { unistd::fork() } {
        Ok(ForkResult::Child) => match become_agent(mode, arguments, keeper, heard)? {
            Some(own) if mode == Mode::POOL => {
                pool::master::serve(own.parent, own.signals).map(|()| 0)
            }
            Some(own) if is_daemon => be_daemon(own, &folders),
            Some(own) => super::serve(own, folders).map_err(io::Error::other),
            None => Ok(0),
        },
        Ok(ForkResult::Parent { child }) => {
            let _ = prctl::set_name(c"prun-keeper");
            if mode == Mode::POOL {
                let _ = unistd::chdir("/");
            }
            let exit = watch(child, passed_on, ![Mode::STEP, Mode::POOL].contains(&mode));
            if exit != Some(Exit::Code(LEFT_PROCESSES as u8)) {
                reap::kill_descendants();
            }
            match is_daemon {
                true => folders.remove_inner(),
                false => folders.remove_segments(),
            }
            folders.remove();
            match exit {
                Some(Exit::Code(_)) => {}
                Some(exit) => say(&format!("its agent {exit}")),
                None => say("its agent was stuck"),
            }
            Ok(if mode == Mode::LOGIN { SERVED } else { 0 })
        }
        Err(errno) => Err(cannot("start a process", errno)),
    }
}

/// The life of a pool's daemon, and that of each agent that it forks.
fn be_daemon(own: Inheritance, folders: &Folders) -> io::Result<i32> {
    let daemon = unistd::getpid();
    folders.make().and_then(|()| folders.make_temp())?;
    let Some(forked) = pool::node::serve(own.parent, own.signals, own.task_signals, folders) else {
        return Ok(0);
    };
    unistd::dup2_stdout(&forked.stderr)?;
    unistd::dup2_stderr(forked.stderr)?;
    // A session would cost a scheduling group of its own.
    unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    serve_under(daemon)?;

    let own = Inheritance {
        keeper: daemon,
        parent: Link::new(forked.link, None)?,
        signals: agents_signals()?,
        task_signals: forked.task_signals,
        secret: None,
        input: None,
    };
    // A job may be long in coming.
    hears_from(&own.parent, None);
    super::serve(own, forked.folders).map_err(io::Error::other)
}

fn serve_under(keeper: Pid) -> io::Result<()> {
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

fn agents_signals() -> io::Result<SignalFd> {
    signal_fd(step::signals_heeded() | Signal::SIGCHLD | KEEPER_GONE | STILL_ENDING)
}

pub(crate) fn signal_fd(signals: SigSet) -> io::Result<SignalFd> {
    Ok(SignalFd::with_flags(
        &signals,
        SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
    )?)
}

/// Waits for the agent's end, or until it has outlived its link for too long. A keeper that is a
/// Slurm task has no link, and instead passes on the signals that the task gets.
fn watch(agent: Pid, mut passed_on: Option<PipeWriter>, has_link: bool) -> Option<Exit> {
    let heeded = passed_on
        .as_ref()
        .map_or_else(SigSet::empty, |_| step::signals_heeded());
    let signals = signal_fd(heeded | Signal::SIGCHLD | STILL_ENDING).ok()?;
    let mut hung_up: Option<Instant> = None;
    loop {
        while let Reaped::Child(pid, exit) = reap::reap() {
            if pid == agent {
                return Some(exit);
            }
        }
        let patience = || {
            if reap::is_stopped(agent) || reap::families(vec![agent]).len() == 1 {
                PATIENCE
            } else {
                LONGEST_PARTING
            }
        };
        if hung_up.is_some_and(|then| then.elapsed() >= PATIENCE && then.elapsed() >= patience()) {
            return None;
        }
        let deadline = hung_up.map(|then| {
            then + if then.elapsed() < PATIENCE {
                PATIENCE
            } else {
                LONGEST_PARTING
            }
        });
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
        match (signal.map(|info| info.ssi_signo as i32), &mut passed_on) {
            (None | Some(libc::SIGCHLD), _) => {}
            (Some(signal), _) if signal == STILL_ENDING as i32 => {
                hung_up = hung_up.map(|_| Instant::now())
            }
            (Some(signal), Some(pipe)) => drop(pipe.write(&[signal as u8])),
            (Some(_), None) => {}
        }
    }
}

/// There is nothing to inherit if the job was given up before the parent called or answered.
fn become_agent(
    mode: &str,
    arguments: &[OsString],
    keeper: Pid,
    task_signals: Option<PipeReader>,
) -> io::Result<Option<Inheritance>> {
    let input = (mode == Mode::HEAD)
        .then(|| sys::inherited(3).ok())
        .flatten();
    serve_under(keeper)?;
    let (mut parent, secret) = if mode == Mode::STEP {
        let Some((link, secret)) = step::await_parent()? else {
            return Ok(None);
        };
        (link, Some(secret))
    } else {
        (
            Link::new(sys::inherited(0)?, Some(sys::inherited(1)?))?,
            None,
        )
    };
    // Whatever a library prints must not get into the link.
    unistd::dup2_stdin(File::open("/dev/null")?)?;
    unistd::dup2_stdout(io::stderr())?;
    if mode == Mode::LOGIN && !greet(&mut parent, arguments) {
        return Ok(None);
    }
    let signals = agents_signals()?;
    Ok(Some(Inheritance {
        keeper,
        parent,
        signals,
        task_signals,
        secret,
        input,
    }))
}

/// Whether the parent answers in time. One that is cut off now would leave us no way to tell.
fn greet(parent: &mut Link, arguments: &[OsString]) -> bool {
    parent.send_bytes(format!("\n{GREETING}\n").into_bytes().into());
    parent.flush();
    let millis = arguments
        .first()
        .and_then(|text| text.to_str()?.parse().ok());
    let deadline = millis.map(|millis| crate::after(Instant::now(), Duration::from_millis(millis)));
    hears_from(parent, deadline)
}

/// Waits for bytes or the link's end, and reads nothing.
fn hears_from(parent: &Link, deadline: Option<Instant>) -> bool {
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        let mut wait = Wait::new();
        parent.watch(&mut wait, ());
        wait.until(deadline);
        if wait.run().next().is_some() {
            return true;
        }
    }
    false
}
