//! Forwards the signals that prun gets to the job.
//!
//! Handlers only write to a pipe. A thread of its own reads it, so that signals act even while the
//! main thread is stuck in a write.

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, raise, sigaction};
use prun::Control;
use std::io;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const HANDLED: [Signal; 7] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGUSR1, SIGUSR2];

/// This signal interrupts an abandoned write. Nothing else sends it, and by default it is ignored.
const WAKE_SIGNAL: Signal = SIGURG;

/// Once the job was told to end, a write is abandoned if it makes no progress for the grace period.
/// After a second signal, and at the least, it has this long.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

/// `timeout` signals its child and then the child's group, which is not a second Ctrl-C.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(10);

static PIPE: AtomicI32 = AtomicI32::new(-1);
/// The signal that asked for the job's end, or 0.
static STOP_SIGNAL: AtomicI32 = AtomicI32::new(0);
static TYPED_INTERRUPT: AtomicBool = AtomicBool::new(false);
/// The number of writes that were begun.
static WRITES: AtomicU64 = AtomicU64::new(0);
/// Writes up to this number have waited too long, if they are still under way.
static ABANDONED: AtomicU64 = AtomicU64::new(0);

extern "C" fn on_signal(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let errno = nix::errno::Errno::last_raw();
    // SAFETY: the kernel passes a valid `info` under SA_SIGINFO, and write is async-signal-safe.
    // The pipe is never closed.
    unsafe {
        if signal == libc::SIGINT && (*info).si_code == libc::SI_KERNEL {
            TYPED_INTERRUPT.store(true, SeqCst);
        }
        libc::write(PIPE.load(SeqCst), [signal as u8].as_ptr().cast(), 1);
    }
    if [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT].contains(&signal) {
        crate::start_deadline::handle_signal(signal);
    }
    nix::errno::Errno::set_raw(errno);
}

extern "C" fn do_nothing(_: libc::c_int) {}

/// Sets a signal's action, and returns the former one.
fn handle(signal: Signal, handler: SigHandler, flags: SaFlags) -> nix::Result<SigHandler> {
    // SAFETY: the handlers of this module do only what is async-signal-safe.
    let former = unsafe { sigaction(signal, &SigAction::new(handler, flags, SigSet::empty())) };
    former.map(|action| action.handler())
}

fn catch(signal: Signal) -> nix::Result<SigHandler> {
    handle(
        signal,
        SigHandler::SigAction(on_signal),
        SaFlags::SA_RESTART,
    )
}

/// Signals that were caught and not yet acted on.
pub(crate) struct Signals(OwnedFd);

impl Signals {
    /// Catches all the signals but those that were ignored at entry, as SIGHUP is under nohup.
    pub(crate) fn catch() -> io::Result<Self> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        PIPE.store(writer.into_raw_fd(), SeqCst);
        let all = SigSet::from_iter(HANDLED);
        all.thread_block()?;
        for signal in HANDLED {
            if catch(signal)? == SigHandler::SigIgn {
                handle(signal, SigHandler::SigIgn, SaFlags::empty())?;
            }
        }
        all.thread_unblock()?;
        // A file size limit is then a failed write, with a report.
        if handle(
            SIGXFSZ,
            SigHandler::Handler(do_nothing),
            SaFlags::SA_RESTART,
        )? == SigHandler::SigIgn
        {
            handle(SIGXFSZ, SigHandler::SigIgn, SaFlags::empty())?;
        }
        Ok(Self(reader))
    }

    /// Forwards the signals from now on. Call this on the main thread, which writes the output.
    pub(crate) fn forward_to(self, control: Control, grace: Duration) -> io::Result<Target> {
        let target = Target(Arc::new(Mutex::new(control)));
        let shared = Target(target.0.clone());
        // SAFETY: pthread_self only names the calling thread.
        let writer = unsafe { libc::pthread_self() };
        let thread = std::thread::Builder::new().name("signals".into());
        (thread.stack_size(256 << 10)).spawn(move || self.serve(&shared, writer, grace))?;
        Ok(target)
    }

    fn serve(&self, target: &Target, writer: libc::pthread_t, grace: Duration) {
        let mut write_timeout = grace.max(WRITE_TIMEOUT);
        let mut stop_requested: Option<Instant> = None;
        loop {
            let writes = WRITES.load(SeqCst);
            let timeout = stop_requested
                .and(write_timeout.try_into().ok())
                .unwrap_or(PollTimeout::NONE);
            let readable = PollFd::new(self.0.as_fd(), PollFlags::POLLIN);
            if poll(&mut [readable], timeout) == Ok(0) {
                ABANDONED.store(writes, SeqCst);
                write_timeout = WRITE_TIMEOUT;
                let _ = handle(
                    WAKE_SIGNAL,
                    SigHandler::Handler(do_nothing),
                    SaFlags::empty(),
                );
                // SAFETY: `writer` is the main thread, which lives as long as the process.
                unsafe { libc::pthread_kill(writer, WAKE_SIGNAL as i32) };
            }
            let mut numbers = [0; 64];
            let count = nix::unistd::read(&self.0, &mut numbers).unwrap_or(0);
            let numbers = numbers[..count].iter().map(|&number| i32::from(number));
            for signal in numbers.flat_map(Signal::try_from) {
                let control = &*target.lock();
                match (signal, stop_requested) {
                    (SIGUSR1 | SIGUSR2, _) => control.signal(signal as i32),
                    (SIGTSTP, _) => suspend(control),
                    (_, None) => {
                        stop_requested = Some(Instant::now());
                        STOP_SIGNAL.store(signal as i32, SeqCst);
                        control.stop(signal as i32);
                    }
                    (SIGINT | SIGQUIT, Some(then)) if then.elapsed() > DUPLICATE_WINDOW => {
                        write_timeout = WRITE_TIMEOUT;
                        control.stop(libc::SIGKILL)
                    }
                    _ => {}
                }
            }
        }
    }
}

/// The run of the job that signals are meant for.
pub(crate) struct Target(Arc<Mutex<Control>>);

impl Target {
    fn lock(&self) -> MutexGuard<'_, Control> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Switches to a new run, and ends it if that was asked between the two.
    pub(crate) fn replace(&self, control: Control) {
        let mut current = self.lock();
        *current = control;
        if let signal @ 1.. = STOP_SIGNAL.load(SeqCst) {
            current.stop(signal);
        }
    }
}

/// Stops the ranks and then prun, and continues them when prun is continued.
fn suspend(control: &Control) {
    control.signal(libc::SIGTSTP);
    // A shell should see the signal that was typed. Away from a terminal the kernel may drop a
    // SIGTSTP, though its sender means to continue the job, so SIGSTOP is used.
    let has_shell =
        nix::unistd::tcgetpgrp(io::stderr()).is_ok() || nix::unistd::tcgetpgrp(io::stdin()).is_ok();
    let _ = handle(SIGTSTP, SigHandler::SigDfl, SaFlags::empty());
    let _ = raise(if has_shell { SIGTSTP } else { SIGSTOP });
    let _ = catch(SIGTSTP);
    control.signal(libc::SIGCONT);
}

/// Says whether a signal has asked for the job's end.
pub(crate) fn stop_requested() -> bool {
    STOP_SIGNAL.load(SeqCst) != 0
}

/// Dies of a typed Ctrl-C, since only then does a shell leave the loop or script that ran prun.
pub(crate) fn reraise_interrupt(status: u8) {
    if status == 128 + libc::SIGINT as u8 && TYPED_INTERRUPT.load(SeqCst) {
        let _ = handle(SIGINT, SigHandler::SigDfl, SaFlags::empty());
        let _ = raise(SIGINT);
    }
}

/// A write that is under way.
pub(crate) struct PendingWrite(u64);

impl PendingWrite {
    pub(crate) fn begin() -> Self {
        Self(WRITES.fetch_add(1, SeqCst) + 1)
    }

    /// Says whether the job was told to end, and this write has waited too long.
    pub(crate) fn is_abandoned(&self) -> bool {
        ABANDONED.load(SeqCst) >= self.0
    }
}
