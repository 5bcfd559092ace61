//! Forwards the signals that prun gets to the job.
//!
//! Handlers only write to a pipe. A thread of its own reads it, so that signals act even while the
//! main thread is stuck in a write.

use crate::debuggers::AttachFifo;
use crate::forwarded_signals::ENDING;
use crate::{start_deadline, terminal};
use libc::{
    SIG_DFL, SIG_IGN, SIGABRT, SIGALRM, SIGCONT, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGSYS,
    SIGTRAP, SIGTSTP, SIGURG, SIGWINCH, SIGXCPU, SIGXFSZ, c_int, sighandler_t,
};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use prun::Control;
use std::io;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// This signal interrupts an abandoned write. It is not forwarded from then on.
const WAKE_SIGNAL: c_int = SIGURG;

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

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let errno = Errno::last_raw();
    // SAFETY: the kernel passes a valid `info` under SA_SIGINFO, which has a sender unless the
    // code says that the kernel raised the signal.
    let (code, sender) = unsafe { ((*info).si_code, (*info).si_pid()) };
    let is_own = code > 0 || sender == nix::unistd::getpid().as_raw();
    match signal {
        // What prun brings upon itself says nothing to the ranks.
        SIGABRT | SIGSYS | SIGTRAP | SIGXCPU if is_own => die_of(signal),
        SIGURG | SIGXFSZ if is_own => {}
        SIGALRM if is_own && start_deadline::was_set() => start_deadline::on_alarm(signal),
        _ => {
            TYPED_INTERRUPT.fetch_or(signal == SIGINT && code == libc::SI_KERNEL, SeqCst);
            // SAFETY: write is async-signal-safe, and the pipe is never closed.
            unsafe { libc::write(PIPE.load(SeqCst), [signal as u8].as_ptr().cast(), 1) };
        }
    }
    if ENDING.contains(&signal) {
        start_deadline::handle_signal(signal);
    }
    Errno::set_raw(errno);
}

extern "C" fn do_nothing(_: c_int) {}

/// Sets a signal's action, and returns the former one. nix's wrapper has no real-time signals.
fn handle(signal: c_int, handler: sighandler_t, flags: c_int) -> nix::Result<sighandler_t> {
    // SAFETY: zeroes are a valid action, and the handlers of this module do only what is
    // async-signal-safe.
    unsafe {
        let (mut action, mut former): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler, flags);
        Errno::result(libc::sigaction(signal, &action, &mut former))?;
        Ok(former.sa_sigaction)
    }
}

fn catch(signal: c_int) -> nix::Result<sighandler_t> {
    let flags = libc::SA_SIGINFO | libc::SA_RESTART;
    handle(signal, on_signal as *const () as sighandler_t, flags)
}

fn raise(signal: c_int) {
    // SAFETY: raise touches no memory.
    unsafe { libc::raise(signal) };
}

fn die_of(signal: c_int) {
    let _ = handle(signal, SIG_DFL, 0);
    raise(signal);
}

/// Signals that were caught and not yet acted on.
pub(crate) struct Signals {
    /// The signals' thread watches this too, which spares every job a thread.
    attach_fifo: AttachFifo,
    pipe: OwnedFd,
    forwarded: Vec<c_int>,
    ending: Vec<c_int>,
}

impl Signals {
    /// Catches the `forwarded` signals and those that prun acts on, unless they were ignored at
    /// entry, as SIGHUP is under nohup.
    pub(crate) fn catch(mut forwarded: Vec<c_int>, ending: Vec<c_int>) -> io::Result<Self> {
        forwarded.retain(|signal| !ending.contains(signal));
        let (pipe, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        PIPE.store(writer.into_raw_fd(), SeqCst);
        let mut mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // With SIGXFSZ caught, a file size limit is a failed write, with a report.
        for &signal in forwarded.iter().chain(&ending).chain(&[SIGWINCH, SIGXFSZ]) {
            if catch(signal)? == SIG_IGN {
                handle(signal, SIG_IGN, 0)?;
            }
            (Signal::try_from(signal).into_iter()).for_each(|signal| mask.remove(signal));
        }
        mask.thread_set_mask()?;
        Ok(Self {
            attach_fifo: AttachFifo::open()?,
            pipe,
            forwarded,
            ending,
        })
    }

    /// Forwards the signals from now on. Call this on the main thread, which writes the output.
    /// A launcher that waits for others has no run yet.
    pub(crate) fn forward_to(self, run: Option<Control>, grace: Duration) -> io::Result<Target> {
        let target = Target(Arc::new(Mutex::new(run)));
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
        // Whether the ranks have had the SIGCONT that is still to come through the pipe.
        let mut is_continued = false;
        loop {
            let writes = WRITES.load(SeqCst);
            let timeout = stop_requested
                .and(write_timeout.try_into().ok())
                .unwrap_or(PollTimeout::NONE);
            let fds = [self.pipe.as_fd(), self.attach_fifo.as_fd()];
            if poll(
                &mut fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)),
                timeout,
            ) == Ok(0)
            {
                ABANDONED.store(writes, SeqCst);
                write_timeout = WRITE_TIMEOUT;
                let _ = handle(WAKE_SIGNAL, do_nothing as *const () as sighandler_t, 0);
                // SAFETY: `writer` is the main thread, which lives as long as the process.
                unsafe { libc::pthread_kill(writer, WAKE_SIGNAL) };
            }
            self.attach_fifo.serve();
            let mut numbers = [0; 64];
            let count = nix::unistd::read(&self.pipe, &mut numbers).unwrap_or(0);
            for signal in numbers[..count].iter().map(|&number| c_int::from(number)) {
                let run = &*target.lock();
                // A job in the background does not hear of a resize, and learns the size when it is back.
                if let (SIGWINCH | SIGCONT, Some((rows, columns))) = (signal, terminal::window()) {
                    run.iter().for_each(|it| it.resize(rows, columns));
                }
                match (signal, stop_requested) {
                    (SIGTSTP, _) => {
                        suspend(run.as_ref());
                        is_continued = true;
                    }
                    (SIGCONT, _) if std::mem::take(&mut is_continued) => {}
                    _ if self.forwarded.contains(&signal) => {
                        run.iter().for_each(|it| it.signal(signal))
                    }
                    _ if !self.ending.contains(&signal) => {}
                    (_, None) => {
                        stop_requested = Some(Instant::now());
                        STOP_SIGNAL.store(signal, SeqCst);
                        run.iter().for_each(|it| it.stop(signal));
                    }
                    (SIGINT | SIGQUIT, Some(then)) if then.elapsed() > DUPLICATE_WINDOW => {
                        write_timeout = WRITE_TIMEOUT;
                        run.iter().for_each(|it| it.stop(SIGKILL));
                    }
                    _ => {}
                }
            }
        }
    }
}

/// The run of the job that signals are meant for.
pub(crate) struct Target(Arc<Mutex<Option<Control>>>);

impl Target {
    fn lock(&self) -> MutexGuard<'_, Option<Control>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Switches to a new run, and ends it if that was asked between the two.
    pub(crate) fn replace(&self, control: Control) {
        let mut current = self.lock();
        let current = current.insert(control);
        if let signal @ 1.. = STOP_SIGNAL.load(SeqCst) {
            current.stop(signal);
        }
    }
}

/// Stops the ranks and then prun, and continues them when prun is continued.
fn suspend(run: Option<&Control>) {
    run.iter().for_each(|it| it.signal(SIGTSTP));
    // A shell should see the signal that was typed. Away from a terminal the kernel may drop a
    // SIGTSTP, though its sender means to continue the job, so SIGSTOP is used.
    let has_shell =
        nix::unistd::tcgetpgrp(io::stderr()).is_ok() || nix::unistd::tcgetpgrp(io::stdin()).is_ok();
    let _ = handle(SIGTSTP, SIG_DFL, 0);
    raise(if has_shell { SIGTSTP } else { SIGSTOP });
    let _ = catch(SIGTSTP);
    run.iter().for_each(|it| it.signal(SIGCONT));
}

/// Says whether a signal has asked for the job's end.
pub(crate) fn stop_requested() -> bool {
    stop_signal().is_some()
}

/// Returns that signal.
pub(crate) fn stop_signal() -> Option<i32> {
    Some(STOP_SIGNAL.load(SeqCst)).filter(|&signal| signal != 0)
}

/// Dies of a typed Ctrl-C, since only then does a shell leave the loop or script that ran prun.
pub(crate) fn reraise_interrupt(status: u8) {
    if status == 128 + SIGINT as u8 && TYPED_INTERRUPT.load(SeqCst) {
        die_of(SIGINT);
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
