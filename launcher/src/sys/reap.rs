//! Waiting for children and ending them, for a process that adopts its orphaned descendants.
//!
//! Only children and groups with a child in them are ever signalled. Their ids cannot pass to
//! another process until we reap them, so no unrelated process is hit.

use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpid};

use super::processes::ProcessTree;
use crate::Exit;

/// A process stuck in the kernel, or one that became root, may outlive SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// What [`reap`] found.
pub(crate) enum Reaped {
    Child(Pid, Exit),
    NoneYet,
    NoChildren,
}

/// Collects one child that has ended, without waiting.
pub(crate) fn reap() -> Reaped {
    reap_and_measure().0
}

/// Like [`reap`], and also gives what the child and those that it waited for have used.
pub(crate) fn reap_and_measure() -> (Reaped, libc::rusage) {
    // SAFETY: the structure holds only numbers.
    let (mut status, mut used) = (0, unsafe { std::mem::zeroed() });
    // SAFETY: both are valid places. nix's wrapper loses children killed by real-time signals.
    let pid = unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut used) };
    let ended = |exit| Reaped::Child(Pid::from_raw(pid), exit);
    let reaped = match pid {
        0 => Reaped::NoneYet,
        ..0 => Reaped::NoChildren,
        // A child that another thread traces is reported when it stops, unasked.
        _ if libc::WIFSTOPPED(status) => return reap_and_measure(),
        _ if libc::WIFSIGNALED(status) => ended(Exit::Signal(libc::WTERMSIG(status) as u8)),
        _ => ended(Exit::Code(libc::WEXITSTATUS(status) as u8)),
    };
    (reaped, used)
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
        for child in ProcessTree::read().children(me) {
            signal_group(child, libc::SIGKILL);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
