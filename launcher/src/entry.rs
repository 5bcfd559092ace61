//! Turns a process into the agent, daemon or helper that its arguments ask for.

use std::ffi::OsString;
use std::io;
use std::sync::atomic::Ordering;

use nix::unistd::{self, ForkResult, Pid};

use crate::agent::keeper::{self, AgentSetup};
use crate::agent::session_dirs::SessionDirs;
use crate::wire::invocation::{AGENT_FLAG, Mode};
use crate::wire::link::Link;
use crate::wire::{PROTOCOL, spank_record};
use crate::{agent, plugin, pool, remote, spec, sys};

/// Turns this process into an agent, never to return, if that is what it was started as.
///
/// Call it first in `main`, before any thread starts, to let a program serve as its own agent.
pub fn run_agent_if_asked() {
    let mut args = std::env::args_os().skip(1);
    let run = match args.next() {
        Some(flag) if flag == AGENT_FLAG => run,
        Some(flag) if flag == spank_record::FLAG => plugin::run,
        _ => return spec::SERVES_AS_AGENT.store(true, Ordering::Relaxed),
    };
    sys::tune_allocator();
    keeper::exit_with(run(&args.collect::<Vec<_>>()))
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
        Some(Mode::MPI_VERSION) => agent::print_mpi_version(rest),
        Some(mode @ (Mode::ATTACHED_TOOL | Mode::LAUNCHING_TOOL)) => {
            agent::pmix_tools::serve(mode, rest)
        }
        Some(Mode::SSH) => remote::builtin_ssh(rest),
        Some(mode @ (Mode::LOGIN | Mode::LISTEN | Mode::STEP)) if keeper::is_for_daemon(rest) => {
            keeper::keep(mode, rest, run_daemon)
        }
        Some(mode @ (Mode::HEAD | Mode::LOGIN | Mode::LISTEN | Mode::STEP)) => {
            keeper::keep(mode, rest, agent::serve)
        }
        // SAFETY: no other thread exists yet, as `run_agent_if_asked` demands.
        Some(Mode::POOL) => match unsafe { unistd::fork() }? {
            ForkResult::Child => keeper::keep(Mode::POOL, &[], |own, _| {
                pool::master::serve(own.parent, own.signals).map(|()| 0)
            }),
            // The pool outlives the process that starts it, and is no child of that.
            ForkResult::Parent { .. } => Ok(0),
        },
        _ => Err(io::Error::other(format!(
            "no such kind of daemon: {}",
            mode.display()
        ))),
    }
}

/// Runs a pool's daemon, and goes on as an agent in each process that the daemon forks.
fn run_daemon(own: AgentSetup, folders: SessionDirs) -> io::Result<i32> {
    let daemon = unistd::getpid();
    folders.make().and_then(|()| folders.make_temp())?;
    let Some(forked) = pool::daemon::serve(own.parent, own.signals, own.task_signals, &folders)
    else {
        return Ok(0);
    };
    unistd::dup2_stdout(&forked.stderr)?;
    unistd::dup2_stderr(forked.stderr)?;
    // A session would cost a scheduling group of its own.
    unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    keeper::serve_under(daemon)?;
    let mut own = AgentSetup::new(Some(daemon), Link::new(forked.link, None)?)?;
    own.task_signals = forked.task_signals;
    // A job may be long in coming.
    sys::poll::await_readable(&own.parent, None);
    agent::serve(own, forked.folders)
}
