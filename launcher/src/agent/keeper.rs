//! How a process becomes an agent, and the keeper that stays above it.
//!
//! Each of the two cleans up after the other. The keeper does nothing else, so that it outlives an
//! agent that crashes, is killed or is stopped.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{self, ForkResult, Pid};

use super::folders::Folders;
use super::{Inheritance, cannot};
use crate::Exit;
use crate::sys::poll::Wait;
use crate::sys::reap::{self, Reaped};
use crate::sys::{self};
use crate::wire::PROTOCOL;
use crate::wire::link::Link;

/// The first argument of an agent; the protocol and a [`Mode`] follow.
pub(crate) const AGENT_FLAG: &str = "--prun-agent";
/// The line after which a login's output is frames.
pub(crate) const GREETING: &str = "@prun agent";
/// What the agent gets when its keeper is gone.
pub(super) const KEEPER_GONE: Signal = Signal::SIGPWR;
/// How long an agent may outlive its link. It needs [`PARTING`](super::PARTING) at most.
const PATIENCE: Duration = Duration::from_secs(2);

static SERVES_AS_AGENT: AtomicBool = AtomicBool::new(false);

/// The ways in which the agent's binary is run.
pub(crate) struct Mode;

impl Mode {
    /// As the root's child, with the link on descriptors 0 and 1 and the job's input on 3.
    pub(crate) const HEAD: &str = "head";
    /// At the far end of a login: it greets first.
    pub(crate) const LOGIN: &str = "login";
    /// Only to see that it runs.
    pub(crate) const PROBE: &str = "probe";
    /// As the built-in ssh client.
    pub(crate) const SSH: &str = "ssh";
}

/// Turns this process into an agent, never to return, if that is what it was started as.
///
/// Call it first in `main`, before any thread starts, to let a program serve as its own agent.
pub fn run_agent_if_asked() {
    let mut args = std::env::args_os().skip(1);
    if args.next().is_none_or(|first| first != AGENT_FLAG) {
        SERVES_AS_AGENT.store(true, Ordering::Relaxed);
        return;
    }
    let status = match run(&args.collect::<Vec<_>>()) {
        Ok(status) => status,
        Err(error) => {
            say(&error.to_string());
            125
        }
    };
    // SAFETY: `_exit` is always sound. It skips the exit handlers of libpmix, whose threads may run.
    unsafe { libc::_exit(status) }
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
        Some(Mode::SSH) => crate::remote::builtin_ssh(rest),
        Some(mode @ (Mode::HEAD | Mode::LOGIN)) => keep(mode == Mode::HEAD),
        _ => Err(io::Error::other(format!(
            "no such kind of agent: {}",
            mode.display()
        ))),
    }
}

fn keep(head: bool) -> io::Result<i32> {
    SigSet::all().thread_set_mask()?;
    sys::reset_signal_handlers();
    // A login's shell may have made us a group leader, and then its session does as well.
    let _ = unistd::setsid();
    prctl::set_child_subreaper(true)?;
    let folders = Folders::create()?;
    let keeper = unistd::getpid();
    // SAFETY: no other thread exists yet, as `run_agent_if_asked` demands.
    match unsafe { unistd::fork() } {
        Ok(ForkResult::Child) => {
            super::serve(become_agent(head, keeper, folders)?).map_err(io::Error::other)?;
            Ok(0)
        }
        Ok(ForkResult::Parent { child }) => {
            let _ = prctl::set_name(c"prun-keeper");
            let exit = watch(child);
            folders.note_shared_memory();
            reap::kill_descendants();
            folders.remove();
            match exit {
                Some(Exit::Code(_)) => {}
                Some(exit) => say(&format!("its agent {exit}")),
                None => say("its agent was stuck"),
            }
            // Any other status makes the login's script look for another prun.
            Ok(0)
        }
        Err(errno) => {
            folders.remove();
            Err(cannot("start a process", errno))
        }
    }
}

fn signal_fd(signals: &[Signal]) -> io::Result<SignalFd> {
    let set = signals.iter().copied().collect();
    Ok(SignalFd::with_flags(
        &set,
        SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
    )?)
}

/// Waits for the agent's end, or until it has outlived its link for too long.
fn watch(agent: Pid) -> Option<Exit> {
    let signals = signal_fd(&[Signal::SIGCHLD]).ok()?;
    let mut deadline = None;
    loop {
        while let Reaped::Child(pid, exit) = reap::reap() {
            if pid == agent {
                return Some(exit);
            }
        }
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return None;
        }
        let mut wait = Wait::new();
        wait.readable(&signals, false);
        wait.until(deadline);
        if deadline.is_none() {
            wait.hung_up(io::stdin(), true);
        }
        if wait.run().any(|hung_up| hung_up) {
            deadline = Some(Instant::now() + PATIENCE);
        }
        let _ = signals.read_signal();
    }
}

fn become_agent(head: bool, keeper: Pid, folders: Folders) -> io::Result<Inheritance> {
    let input = head.then(|| sys::inherited(3).ok()).flatten();
    let _ = prctl::set_name(c"prun-agent");
    prctl::set_child_subreaper(true)?;
    prctl::set_pdeathsig(KEEPER_GONE)?;
    if unistd::getppid() != keeper {
        nix::sys::signal::raise(KEEPER_GONE)?;
    }
    // Whatever a library prints must not get into the link.
    let (reader, writer): (OwnedFd, _) = (sys::inherited(0)?, sys::inherited(1)?);
    unistd::dup2_stdin(File::open("/dev/null")?)?;
    unistd::dup2_stdout(io::stderr())?;
    let mut parent = Link::new(reader, Some(writer))?;
    if !head {
        parent.send_bytes(format!("\n{GREETING}\n").into_bytes().into());
        parent.flush();
    }
    let signals = signal_fd(&[
        Signal::SIGCHLD,
        Signal::SIGTERM,
        Signal::SIGINT,
        Signal::SIGHUP,
        KEEPER_GONE,
    ])?;
    Ok(Inheritance {
        parent,
        signals,
        folders,
        input,
    })
}
