//! A signal that may be the end of a thread, and whether the thread has got over it.

use std::time::Instant;

use nix::unistd::Pid;

use crate::api::limit::Limit;
use crate::sys::memory::{Memory, MemoryMap};
use crate::sys::processes::{self, Status};
use crate::sys::ptrace::{self, Registers, SignalInfo};

/// How much stack a handler may use and still be recognised.
const HANDLER_STACK: u64 = 256 << 10;
/// A fault this near to the stack pointer is taken for an overflow of the stack.
const NEAR: u64 = 64 << 10;

pub(super) struct Fault {
    pub(super) at: Instant,
    pub(super) info: SignalInfo,
    pub(super) registers: Registers,
    /// The bytes around the stack pointer, which stay as they are while a handler runs.
    stack: Vec<u8>,
}

fn around(sp: u64, memory: &Memory) -> Vec<u8> {
    // A further call puts its return address just below the pointer, if not into the frame above.
    memory.read(sp.wrapping_sub(8), 40)
}

impl Fault {
    /// Records the signal that a stopped thread is about to get.
    pub(super) fn of(now: Instant, thread: Pid) -> Option<Self> {
        let registers = Registers::of(thread)?;
        let stack = Memory::of(thread).map(|memory| around(registers.sp(), &memory));
        Some(Self {
            at: now,
            info: ptrace::signal_info(thread)?,
            registers,
            stack: stack.unwrap_or_default(),
        })
    }

    /// Whether a stopped thread is still where it got the signal, or in the signal's handler.
    ///
    /// Some programs fault on purpose and go on, as a JVM does. Others have a handler that prints a
    /// message and then exits, aborts or raises the signal again.
    pub(super) fn is_pending(&self, thread: Pid) -> bool {
        let Some(now) = Registers::of(thread) else {
            return false;
        };
        let place = [self.registers.sp(), self.registers.pc()];
        if [now.sp(), now.pc()] == place {
            return true;
        }
        // The kernel has saved these two registers side by side, above the frames of a handler.
        let saved = place.map(u64::to_ne_bytes).concat();
        Memory::of(thread).is_ok_and(|memory| {
            around(place[0], &memory) == self.stack
                && memchr::memmem::find(&memory.read(now.sp(), HANDLER_STACK), &saved).is_some()
        })
    }

    /// Whether the next signal of the same thread only follows from this one.
    pub(super) fn explains(&self, next: &Self, thread: Pid) -> bool {
        // An instruction that faults again may do so for another address.
        let is_repeat = next.registers.pc() == self.registers.pc()
            && !next.is_sent()
            && next.info.code != libc::SI_KERNEL;
        !is_repeat && self.is_pending(thread)
    }

    /// Whether a process has sent the signal, as `abort` and `raise` do.
    pub(super) fn is_sent(&self) -> bool {
        self.info.code <= 0
    }

    /// Says what caused the signal.
    pub(super) fn cause(&self, thread: Pid, map: &MemoryMap) -> String {
        let SignalInfo {
            signal,
            code,
            address,
            sender,
        } = self.info;
        if self.is_sent() {
            return match Status::of(thread).innermost_id("NStgid") == Some(sender) {
                true => "raised by the program itself".into(),
                false => format!("sent by process {sender}"),
            };
        }
        let sp = self.registers.sp();
        let is_on_stack = map.at(sp).is_some_and(|it| it.writable);
        let is_near = address.abs_diff(sp) < NEAR && address != self.registers.pc();
        // The codes are those of sigaction(2).
        match (signal, code) {
            (libc::SIGSEGV, _) if !is_on_stack || is_near => {
                let limit = processes::soft_limit(thread, Limit::Stack.resource());
                match limit.filter(|_| Status::of(thread).id("Tgid") == Some(thread)) {
                    Some(limit) => {
                        let limit = Limit::Stack.show(limit);
                        format!("stack overflow; `ulimit -s` is {limit}")
                    }
                    None => "stack overflow; a thread's stack is sized by `ulimit -s`, OMP_STACKSIZE or the program".into(),
                }
            }
            (libc::SIGSEGV, 1) => format!("invalid address {address:#x}"),
            (libc::SIGSEGV, 2) => format!("no permission to access address {address:#x}"),
            (libc::SIGBUS, 2) => format!(
                "no storage behind address {address:#x}; a mapped file was truncated, or its file system is full"
            ),
            (libc::SIGSEGV | libc::SIGBUS, _) => "invalid or misaligned address".into(),
            (libc::SIGFPE, 1) => "integer division by zero".into(),
            (libc::SIGFPE, 3) => "floating-point division by zero".into(),
            (libc::SIGFPE, 4) => "floating-point overflow".into(),
            (libc::SIGFPE, 5) => "floating-point underflow".into(),
            (libc::SIGFPE, 7) => "invalid floating-point operation".into(),
            (libc::SIGFPE, _) => "arithmetic error".into(),
            (libc::SIGILL, _) => {
                "illegal instruction; the program may be built for another processor".into()
            }
            (libc::SIGSYS, _) => "forbidden system call".into(),
            _ => "breakpoint or trap".into(),
        }
    }
}
