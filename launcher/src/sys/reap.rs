//! Waiting for children and ending them, for a process that adopts its orphaned descendants.
//!
//! Only children and groups with a child in them are ever signalled. Their ids cannot pass to
//! another process until we reap them, so no unrelated process is hit.

use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpid};

use super::processes::ProcessTree;
use super::ptrace::{self, Stop};
use crate::Exit;

/// A process stuck in the kernel, or one that became root, may outlive SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// What [`reap`] found.
pub(crate) enum Reaped {
    Child(Pid, Exit),
    NoneYet,
    NoChildren,
}

/// What [`next_change`] found.
pub(crate) enum Change {
    Ended(Pid, Exit, Remains),
    /// A thread that this process traces has stopped.
    Stopped(Pid, Stop),
}

/// What the kernel tells a parent besides how its child has ended.
#[derive(Clone, Copy)]
pub(crate) struct Remains {
    /// What the child and those that it waited for have used. Only its parent learns that.
    pub(crate) used: Option<libc::rusage>,
    pub(crate) dumped_core: bool,
}

/// Collects one child that has ended, without waiting. Traced threads that have stopped are let go.
pub(crate) fn reap() -> Reaped {
    loop {
        match next_change() {
            Ok(Some(Change::Ended(pid, exit, _))) => return Reaped::Child(pid, exit),
            Ok(Some(Change::Stopped(thread, stop))) => ptrace::detach(thread, stop),
            Ok(None) => return Reaped::NoneYet,
            Err(_) => return Reaped::NoChildren,
        }
    }
}

/// Takes the next end of a child or stop of a traced thread, without waiting. It fails if there
/// are none of either.
pub(crate) fn next_change() -> nix::Result<Option<Change>> {
    // SAFETY: the structure holds only numbers.
    let (mut status, mut used) = (0, unsafe { std::mem::zeroed() });
    // SAFETY: both are valid places. nix's wrapper loses children killed by real-time signals.
    let pid = unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut used) };
    let pid = Pid::from_raw(Errno::result(pid)?);
    let remains = Remains {
        used: Some(used),
        dumped_core: libc::WCOREDUMP(status),
    };
    let ended = |exit| Some(Change::Ended(pid, exit, remains));
    Ok(match pid.as_raw() {
        0 => None,
        _ if libc::WIFSTOPPED(status) => Some(Change::Stopped(pid, Stop::of(status))),
        _ if libc::WIFSIGNALED(status) => ended(Exit::Signal(libc::WTERMSIG(status) as u8)),
        _ => ended(Exit::Code(libc::WEXITSTATUS(status) as u8)),
    })
}

fn has_child(which: Id<'_>) -> bool {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    waitid(which, flags) != Err(Errno::ECHILD)
}

/// Whether this process has any child, even one that has ended.
pub(crate) fn has_children() -> bool {
    has_child(Id::All)
}

/// Whether a child is stopped by a signal.
pub(crate) fn is_stopped(child: Pid) -> bool {
    let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    matches!(waitid(Id::Pid(child), flags), Ok(WaitStatus::Stopped(..)))
}

/// Whether this process has a child in the group.
pub(crate) fn owns_group(group: Pid) -> bool {
    has_child(Id::PGid(group))
}

/// Signals a child and the group that it was started in, as far as they still exist.
pub(crate) fn signal_group(leader: Pid, signal: i32) {
    let in_group = nix::unistd::getpgid(Some(leader)) == Ok(leader);
    if owns_group(leader) {
        send(-leader.as_raw(), signal);
    }
    if !in_group && has_child(Id::Pid(leader)) {
        send(leader.as_raw(), signal);
    }
}

/// Signals a process, or with a negative id a group. The caller must know that the id is still its own.
pub(crate) fn send(target: libc::pid_t, signal: i32) {
    // SAFETY: kill touches no memory. nix's wrapper has no real-time signals.
    unsafe { libc::kill(target, signal) };
}

/// This process's descendants, to be looked at and not signalled.
pub(crate) fn descendants() -> Vec<Pid> {
    with_descendants(vec![getpid()]).split_off(1)
}

/// These processes, and then their descendants.
pub(crate) fn with_descendants(heads: Vec<Pid>) -> Vec<Pid> {
    ProcessTree::read().with_descendants(heads)
}

/// Kills and reaps every descendant, a generation at a time as each is orphaned.
pub(crate) fn kill_descendants() {
    let deadline = Instant::now() + KILL_TIMEOUT;
    let me = getpid();
    loop {
        match reap() {
            Reaped::Child(..) => continue,
            Reaped::NoChildren => return,
            Reaped::NoneYet if Instant::now() > deadline => return,
            Reaped::NoneYet => {}
        }
        let children: Vec<_> = ProcessTree::read().children(me).collect();
        // What is left is only traced, and another's to end.
        if children.is_empty() {
            return;
        }
        for child in children {
            signal_group(child, libc::SIGKILL);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
