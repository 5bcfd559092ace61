//! Who drives a group's engine.
//!
//! A thread that waits for a call drives the engine itself, so a blocking call involves no other
//! thread. Whatever is left in flight falls to the group's progress thread. Whoever holds the
//! engine advances everybody's calls, lets go of it when another thread asks, and never sleeps
//! with it. None of them needs the GIL.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::call::{Call, Receipt, Status};
use super::engine::Engine;

/// A call of up to so many bytes is started by the thread that posts it. For a longer one, that
/// would take time from the work that it is meant to overlap with.
const STARTED_AT_ONCE: usize = 64 << 10;
/// How long a caller spins with nothing moving before it leaves its call to the progress thread.
const CALLER_SPIN: Duration = Duration::from_millis(10);
/// How long a thread spins that shares its core with computation. It then sleeps, and does not
/// yield: a thread that is woken runs soon, but one that has yielded waits for a whole time slice.
const SHORT_SPIN: Duration = Duration::from_micros(150);
/// A caller that loses its core for so long takes it to be shared, for `SHARED_FOR`.
const LONG_PAUSE: Duration = Duration::from_micros(700);
const SHARED_FOR: Duration = Duration::from_millis(50);
/// While calls keep being left in flight, the progress thread looks for them this often. Waking it
/// for each would cost more than a short collective, which is mostly waited for at once.
const TICK: Duration = Duration::from_millis(2);
/// How long it goes on looking after the last such call.
const TICKING: Duration = Duration::from_millis(50);
/// Its longest sleep while a collective is blocked, since a neighbour's wake-up may be missed.
const COLLECTIVE_NAP: Duration = Duration::from_millis(5);

type Turn<'a> = MutexGuard<'a, Option<Engine>>;

pub(super) struct Progress {
    /// None once the group is closed.
    engine: Mutex<Option<Engine>>,
    /// How many threads are waiting for their turn with the engine.
    contenders: AtomicUsize,
    /// When a caller last lost its core while it spun, if that was lately.
    paused_at: Mutex<Option<Instant>>,
    /// Calls that the engine has not accepted yet. None once the group takes no more.
    inbox: Mutex<Option<VecDeque<(Call, Receipt)>>>,
    has_mail: AtomicBool,
    /// How many threads sleep until a call has ended.
    sleepers: Mutex<usize>,
    ended: Condvar,
    /// Wakes the progress thread.
    wakeup: EventFd,
    /// Whether calls were left in flight since the progress thread last looked.
    is_needed: AtomicBool,
    /// Whether the progress thread will look at `is_needed` within a tick.
    is_ticking: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Progress {
    /// Starts the progress thread, which ends when the group is closed.
    pub(super) fn start(engine: Engine) -> io::Result<Arc<Self>> {
        let descriptor = engine.worker().descriptor().map_err(io::Error::other)?;
        let descriptor = descriptor.try_clone_to_owned()?;
        let progress = Arc::new(Self {
            engine: Mutex::new(Some(engine)),
            contenders: AtomicUsize::new(0),
            paused_at: Mutex::new(None),
            inbox: Mutex::new(Some(VecDeque::new())),
            has_mail: AtomicBool::new(false),
            sleepers: Mutex::new(0),
            ended: Condvar::new(),
            wakeup: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            is_needed: AtomicBool::new(false),
            is_ticking: AtomicBool::new(false),
        });
        let shared = Arc::clone(&progress);
        let thread = std::thread::Builder::new().name("prun-progress".into());
        thread.spawn(move || shared.serve(&descriptor))?;
        Ok(progress)
    }

    /// Queues a call, unless the group is closed. The caller then waits for it, or calls `leave`.
    ///
    /// # Safety
    /// The call's buffers are valid while the receipt lives, and nothing else touches them.
    pub(super) unsafe fn post(&self, call: Call, receipt: Receipt) -> bool {
        let mut inbox = lock(&self.inbox);
        let Some(inbox) = &mut *inbox else {
            return false;
        };
        inbox.push_back((call, receipt));
        self.has_mail.store(true, SeqCst);
        true
    }

    /// Leaves a call of `len` bytes to go on by itself.
    pub(super) fn leave(&self, len: usize) {
        match self.engine.try_lock() {
            Ok(mut turn) if len <= STARTED_AT_ONCE => {
                turn.iter_mut().for_each(|it| _ = self.advance(it, false));
                self.end_turn(turn);
            }
            _ => self.summon(false),
        }
    }

    /// Drives the engine until the call has ended, it stands still, or the deadline has come.
    pub(super) fn drive(&self, status: &Status, deadline: Option<Instant>) {
        let mut turn = self.take_turn();
        if let Some(engine) = &mut *turn {
            let is_late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
            let is_over = |_: &Engine| status.is_done() || is_late();
            let mut paused_at = lock(&self.paused_at);
            *paused_at = paused_at.filter(|at| at.elapsed() < SHARED_FOR);
            match *paused_at {
                Some(_) => self.spin_briefly(engine, is_over),
                None => *paused_at = self.spin(engine, is_over),
            }
        }
        self.end_turn(turn);
    }

    /// Has the progress thread take over at once.
    pub(super) fn hand_over(&self) {
        self.summon(true);
    }

    /// Sleeps until the call has ended, or for so long.
    pub(super) fn sleep(&self, status: &Status, longest: Duration) {
        let mut sleepers = lock(&self.sleepers);
        *sleepers += 1;
        let slept = (self.ended).wait_timeout_while(sleepers, longest, |_| !status.is_done());
        *slept.unwrap_or_else(PoisonError::into_inner).0 -= 1;
    }

    /// Whether a thread has panicked during its turn, so that calls may never end.
    pub(super) fn is_broken(&self) -> bool {
        self.engine.is_poisoned()
    }

    /// Gives collectives and sends so long to end, fails all that is left, and leaves the group.
    pub(super) fn close(&self, grace: Duration) {
        let (mut turn, begun) = (self.take_turn(), Instant::now());
        let Some(mut engine) = turn.take() else {
            return;
        };
        for (call, receipt) in lock(&self.inbox).take().into_iter().flatten() {
            // SAFETY: `post`'s promise.
            unsafe { engine.accept(call, receipt) };
        }
        let worker = engine.worker().clone();
        let mut waiter = worker.waiter();
        while engine.owes_progress() && begun.elapsed() < grace {
            if self.advance(&mut engine, false) {
                waiter.reset();
            }
            let _ = waiter.pause(&[]);
        }
        drop(waiter);
        drop(worker);
        engine.close();
        drop(turn);
        self.announce();
        self.summon(true);
    }

    fn take_turn(&self) -> Turn<'_> {
        self.engine.try_lock().unwrap_or_else(|_| {
            self.contenders.fetch_add(1, Relaxed);
            let turn = lock(&self.engine);
            self.contenders.fetch_sub(1, Relaxed);
            turn
        })
    }

    fn end_turn(&self, turn: Turn<'_>) {
        let is_busy = turn.as_ref().is_some_and(Engine::is_busy);
        drop(turn);
        if is_busy || self.has_mail.load(SeqCst) {
            self.summon(false);
        }
    }

    /// Has the progress thread look within a tick, or at once.
    fn summon(&self, at_once: bool) {
        // `serve` clears `is_ticking` before it reads `is_needed`, so one of the two sees the other.
        self.is_needed.store(true, SeqCst);
        if at_once || !self.is_ticking.load(SeqCst) {
            let _ = self.wakeup.write(1);
        }
    }

    /// Wakes the threads that sleep until a call has ended.
    fn announce(&self) {
        if *lock(&self.sleepers) > 0 {
            self.ended.notify_all();
        }
    }

    /// One round. Says whether anything has moved.
    fn advance(&self, engine: &mut Engine, request_wake: bool) -> bool {
        let has_mail = self.has_mail.load(Relaxed) && self.has_mail.swap(false, SeqCst);
        let next = || lock(&self.inbox).as_mut()?.pop_front();
        while let Some((call, receipt)) = has_mail.then(next).flatten() {
            // SAFETY: `post`'s promise.
            unsafe { engine.accept(call, receipt) };
        }
        let moved = engine.advance(request_wake);
        if engine.take_news() {
            self.announce();
        }
        moved || has_mail
    }

    fn is_wanted(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }

    /// Waits in the transport's way until `is_over`, another thread wants a turn, or nothing has
    /// moved for `CALLER_SPIN`. It also ends after a long pause, and then gives the time.
    fn spin(&self, engine: &mut Engine, is_over: impl Fn(&Engine) -> bool) -> Option<Instant> {
        let worker = engine.worker().clone();
        let mut waiter = worker.waiter();
        loop {
            if self.advance(engine, false) {
                waiter.reset();
            }
            let idle = waiter.idle_time();
            if is_over(engine) || self.is_wanted() || idle > CALLER_SPIN {
                return None;
            }
            // It fails only for ranks that are named to it. The calls find their own faults.
            let _ = waiter.pause(&[]);
            if waiter.idle_time() > idle + LONG_PAUSE {
                self.advance(engine, false);
                return Some(Instant::now());
            }
        }
    }

    /// As `spin`, for `SHORT_SPIN`. It yields only where ranks share cores, to let a peer run.
    fn spin_briefly(&self, engine: &mut Engine, is_over: impl Fn(&Engine) -> bool) {
        let is_crowded = engine.worker().is_crowded(engine.worker().rank());
        let mut moved_at = Instant::now();
        loop {
            if self.advance(engine, false) | engine.worker().progress() {
                moved_at = Instant::now();
            } else if is_crowded {
                std::thread::yield_now();
            }
            if is_over(engine) || self.is_wanted() || moved_at.elapsed() > SHORT_SPIN {
                return;
            }
        }
    }

    /// The progress thread. `descriptor` is the worker's.
    fn serve(&self, descriptor: &OwnedFd) {
        let mut needed_at = None;
        loop {
            self.is_ticking.store(true, SeqCst);
            if self.is_needed.swap(false, SeqCst) {
                needed_at = Some(Instant::now());
            }
            let turn = (!self.is_wanted()).then(|| self.engine.try_lock().ok());
            let (is_armed, mut nap) = match turn.flatten() {
                Some(mut turn) => match &mut *turn {
                    Some(engine) => self.work(engine),
                    None => return,
                },
                None if self.is_broken() => return,
                None => (false, Some(TICK)),
            };
            if needed_at.is_some_and(|at| at.elapsed() < TICKING) {
                nap = Some(nap.map_or(TICK, |nap| nap.min(TICK)));
            } else {
                self.is_ticking.store(false, SeqCst);
                if self.is_needed.load(SeqCst) {
                    continue;
                }
            }
            let watched = [self.wakeup.as_fd(), descriptor.as_fd()];
            let mut watched = watched.map(|it| PollFd::new(it, PollFlags::POLLIN));
            // A signal or a failure only ends the sleep early.
            let _ = ppoll(
                &mut watched[..1 + usize::from(is_armed)],
                nap.map(Into::into),
                None,
            );
            if watched[0].any() == Some(true) {
                let _ = self.wakeup.read();
            }
        }
    }

    /// The progress thread's turn. Gives whether the worker's descriptor will report news, and the
    /// longest sleep that may follow. That descriptor also has a timer, by which messages time out.
    fn work(&self, engine: &mut Engine) -> (bool, Option<Duration>) {
        let mut has_moved = self.advance(engine, false);
        while engine.is_busy() {
            if self.is_wanted() {
                return (false, Some(TICK));
            }
            if has_moved | engine.worker().progress() {
                self.spin_briefly(engine, |engine| !engine.is_busy());
            }
            if !engine.is_busy() {
                break;
            }
            let armed = engine.worker().arm();
            has_moved = self.advance(engine, true) || armed == Ok(false);
            if !has_moved {
                let needs_naps = armed.is_err() || engine.has_collectives();
                return (armed.is_ok(), needs_naps.then_some(COLLECTIVE_NAP));
            }
        }
        (false, None)
    }
}
