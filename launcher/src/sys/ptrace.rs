//! Tracing another process. The kernel takes these calls only from the thread that began the trace.
//!
//! A traced thread may be killed at any moment, so a call that finds it gone is no error.

use std::ffi::{c_int, c_ulong};

use nix::errno::Errno;
use nix::unistd::Pid;

/// Why a traced thread has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// It is about to get this signal.
    Signal(c_int),
    /// It has started a thread or a process, whose id is the [`event_message`].
    Clone,
    /// It has a new program. Its former thread id is the [`event_message`].
    Exec,
    /// It is about to end, and still has its memory. Its wait status is the [`event_message`].
    Exit,
    /// Its process is stopped, as by SIGSTOP.
    Suspended,
    /// It is new, was [interrupted](interrupt), or has got SIGCONT.
    Trap,
}

impl Stop {
    pub(super) fn of(status: c_int) -> Self {
        match (status >> 16, libc::WSTOPSIG(status)) {
            (0, signal) => Self::Signal(signal),
            (libc::PTRACE_EVENT_EXEC, _) => Self::Exec,
            (libc::PTRACE_EVENT_EXIT, _) => Self::Exit,
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Self::Trap,
            (libc::PTRACE_EVENT_STOP, _) => Self::Suspended,
            _ => Self::Clone,
        }
    }

    /// The signal that the thread would lose unless it is passed on.
    fn signal(self) -> usize {
        match self {
            Self::Signal(signal) => signal as usize,
            _ => 0,
        }
    }
}

macro_rules! command {
    ($request:ident, $thread:expr, $number:expr) => {
        // SAFETY: this request takes a number as its data, and touches no memory.
        Errno::result(unsafe { libc::ptrace(libc::$request, $thread.as_raw(), 0usize, $number) })
    };
}

/// Traces a thread and all that it starts from now on, without stopping it.
pub(crate) fn seize(thread: Pid) -> nix::Result<()> {
    let options = libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_TRACEEXIT;
    command!(PTRACE_SEIZE, thread, options as usize).map(drop)
}

/// Makes a traced thread stop soon, and says whether it will.
pub(crate) fn interrupt(thread: Pid) -> bool {
    command!(PTRACE_INTERRUPT, thread, 0usize).is_ok()
}

/// Lets a thread do what it would have done without a tracer.
pub(crate) fn resume(thread: Pid, stop: Stop) {
    let _ = match stop {
        Stop::Suspended => command!(PTRACE_LISTEN, thread, 0usize),
        _ => command!(PTRACE_CONT, thread, stop.signal()),
    };
}

/// Like [`resume`], and ends the trace.
pub(crate) fn detach(thread: Pid, stop: Stop) {
    let _ = command!(PTRACE_DETACH, thread, stop.signal());
}

pub(crate) fn event_message(thread: Pid) -> Option<c_int> {
    let (id, mut message): (_, c_ulong) = (thread.as_raw(), 0);
    // SAFETY: the kernel writes one unsigned long.
    let status = unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, id, 0usize, &raw mut message) };
    (status == 0).then_some(message as c_int)
}

/// What the kernel says of a signal.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SignalInfo {
    pub(crate) signal: c_int,
    /// Above zero if the kernel has raised the signal, and else a process has sent it.
    pub(crate) code: c_int,
    /// The address that caused a fault.
    pub(crate) address: u64,
    /// The process that has sent it.
    pub(crate) sender: libc::pid_t,
}

pub(crate) fn signal_info(thread: Pid) -> Option<SignalInfo> {
    // SAFETY: the structure holds only numbers, so zeros and any member of its union are valid. The
    // kernel writes one such structure.
    unsafe {
        let (id, mut info): (_, libc::siginfo_t) = (thread.as_raw(), std::mem::zeroed());
        let status = libc::ptrace(libc::PTRACE_GETSIGINFO, id, 0usize, &raw mut info);
        (status == 0).then(|| SignalInfo {
            signal: info.si_signo,
            code: info.si_code,
            address: info.si_addr() as u64,
            sender: info.si_pid(),
        })
    }
}

/// The registers that a core file would have in a note of this type.
pub(crate) fn register_set(thread: Pid, kind: u32) -> Option<Vec<u64>> {
    let mut words = vec![0u64; 64];
    let mut place = libc::iovec {
        iov_base: words.as_mut_ptr().cast(),
        iov_len: size_of_val(&words[..]),
    };
    let (id, kind) = (thread.as_raw(), kind as usize);
    // SAFETY: the kernel writes at most `iov_len` bytes, and then their count.
    let status = unsafe { libc::ptrace(libc::PTRACE_GETREGSET, id, kind, &raw mut place) };
    words.truncate(place.iov_len / size_of::<u64>());
    (status == 0).then_some(words)
}

/// Where a processor has the registers that a stack is found by.
pub(crate) struct Layout {
    /// The processor's number in ELF files.
    pub(crate) machine: u16,
    count: usize,
    pc: usize,
    sp: usize,
    fp: usize,
    /// The register of the return address, unless a call puts that on the stack.
    link: Option<usize>,
}

pub(crate) const LAYOUT: Layout = match cfg!(target_arch = "aarch64") {
    true => Layout {
        machine: libc::EM_AARCH64,
        count: 34,
        pc: 32,
        sp: 31,
        fp: 29,
        link: Some(30),
    },
    false => Layout {
        machine: libc::EM_X86_64,
        count: 27,
        pc: 16,
        sp: 19,
        fp: 4,
        link: None,
    },
};

/// A stopped thread's general registers.
#[derive(Clone, Debug)]
pub(crate) struct Registers(Vec<u64>);

impl Registers {
    /// Gives `None` for any program but one for x86-64 or AArch64, by its count of registers.
    pub(crate) fn of(thread: Pid) -> Option<Self> {
        let words = register_set(thread, libc::NT_PRSTATUS as u32)?;
        (words.len() == LAYOUT.count).then_some(Self(words))
    }

    pub(crate) fn words(&self) -> &[u64] {
        &self.0
    }

    pub(crate) fn pc(&self) -> u64 {
        self.0[LAYOUT.pc]
    }

    pub(crate) fn sp(&self) -> u64 {
        self.0[LAYOUT.sp]
    }

    pub(crate) fn fp(&self) -> u64 {
        self.0[LAYOUT.fp]
    }

    /// The registers of the caller, for a thread that has just made a call. `top_of_stack` is the
    /// word at the stack pointer.
    pub(crate) fn before_call(&self, top_of_stack: u64) -> Self {
        let mut words = self.0.clone();
        let return_address = LAYOUT.link.map_or(top_of_stack, |link| words[link]);
        // An address within the call itself has the call's line.
        words[LAYOUT.pc] = return_address.wrapping_sub(1);
        if LAYOUT.link.is_none() {
            words[LAYOUT.sp] = self.sp().wrapping_add(8);
        }
        Self(words)
    }
}
