//! How a rank waits: it spins while it owns a core, yields when it does not, and sleeps when
//! nothing has happened for long.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::Worker;
use crate::engine::Engine;
use crate::settings::Waiting;
use crate::{Error, Lane, Rank, Result};

/// Rounds between two looks at the clock while spinning.
const STRETCH: u32 = 256;
/// After this long, a rank that owns its core lets others run too, in case it is wrong about that.
const YIELD_AFTER: Duration = Duration::from_micros(50);
/// The longest sleep while waiting for something that sends no wake-up.
const LONGEST_NAP: Duration = Duration::from_millis(5);
/// The longest sleep between two calls of the idle hook.
const HOOKED_NAP: Duration = Duration::from_micros(200);

pub(super) type Hook = Box<dyn FnMut() + Send>;

/// The worker's waiting policy, for a caller that waits for something of its own, such as a flag in
/// a [`Region`](crate::Region).
///
/// ```
/// # let worker = prun_transport::Worker::alone()?;
/// # let (peer, flag_is_set) = (0, || true);
/// let mut waiter = worker.waiter();
/// while !flag_is_set() {
///     waiter.pause(&[peer])?;
/// }
/// # Ok::<(), prun_transport::Error>(())
/// ```
#[derive(Debug)]
pub struct Waiter<'w> {
    worker: &'w Worker,
    rounds: u32,
    /// When the clock was first read in this wait, and first since anything moved.
    began: Option<Instant>,
    idle_since: Option<Instant>,
    /// Whether the peers have been told that we are waiting.
    is_polling: bool,
    /// Whether the time for mere spinning is over.
    is_yielding: bool,
    asleep: bool,
}

impl Waiter<'_> {
    /// Lets a moment pass and makes progress. Sleeps last at most 5 ms, so nobody needs to wake the
    /// caller, but a rank of the same node may end one early with [`Worker::wake`].
    ///
    /// Fails once one of the `awaited` ranks has died or left, but only after the caller has had
    /// another look, since that rank may have done its part first.
    #[inline]
    pub fn pause(&mut self, awaited: &[Rank]) -> Result<()> {
        if self.began.is_some() && (self.is_yielding || self.rounds % STRETCH < 16) {
            awaited
                .iter()
                .try_for_each(|&rank| self.worker.check(rank))?;
        }
        // With nothing in flight, the caller's flag is the likeliest news: keep the loop short.
        let expects_nothing = || {
            !self.worker.has_callbacks.get()
                && self.worker.engine.borrow().protocol.requests.pending == 0
        };
        if !self.is_yielding && self.rounds % 16 != 15 && expects_nothing() {
            self.rounds += 1;
            self.relax();
        } else {
            self.rest(false);
        }
        Ok(())
    }

    /// How long this wait has lasted, to within some microseconds; 0 while it is young.
    #[inline]
    pub fn elapsed(&self) -> Duration {
        self.began.map_or(Duration::ZERO, |began| began.elapsed())
    }

    /// As [`elapsed`](Self::elapsed), but since the worker last moved anything.
    #[doc(hidden)] // For PyTorch's groups, which sleep without holding the worker.
    #[inline]
    pub fn idle_time(&self) -> Duration {
        self.idle_since
            .map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Whether this wait has begun to sleep, so that a [`Worker::wake`] would shorten it.
    #[inline]
    pub fn is_asleep(&self) -> bool {
        self.asleep
    }

    /// Begins a new wait, since what was awaited has come.
    #[inline]
    pub fn reset(&mut self) {
        self.began = None;
        self.refresh();
    }

    #[inline]
    fn refresh(&mut self) {
        (self.rounds, self.idle_since, self.is_yielding) = (0, None, self.worker.crowded);
        if std::mem::take(&mut self.asleep) {
            self.worker.engine.borrow().wake_up();
        }
    }

    /// Leaves the core to its other hardware thread for a moment. That delays the answer by as
    /// much, so a young wait does without.
    #[inline]
    fn relax(&self) {
        if self.rounds >= STRETCH {
            std::hint::spin_loop();
        }
    }

    /// One round. With `woken`, the caller waits only for what comes through the lanes.
    #[inline]
    pub(crate) fn rest(&mut self, woken: bool) {
        let mut engine = self.worker.engine.borrow_mut();
        if !self.is_polling {
            self.is_polling = true;
            engine.shm.iter().for_each(|shm| shm.set_polling(true));
        }
        let moved = if self.asleep {
            engine.poll_thoroughly()
        } else {
            engine.poll()
        };
        // A round that polls a socket takes as long as many that do not.
        let cost = if engine.protocol.requests.pending_far > 0 {
            16
        } else {
            1
        };
        drop(engine);
        if moved | self.worker.run_handlers() {
            return self.refresh();
        }
        self.relax();
        let before = self.rounds;
        self.rounds = before.wrapping_add(cost);
        if self.is_yielding || before / STRETCH != self.rounds / STRETCH {
            self.idle(woken);
        }
    }

    fn idle(&mut self, woken: bool) {
        let now = Instant::now();
        self.began.get_or_insert(now);
        let idle = now - *self.idle_since.get_or_insert(now);
        let hooked = self.worker.run_hook();
        let config = &self.worker.job.config;
        if idle >= config.sleep_after {
            // Oversleeping by a sixteenth of the wait so far is hardly felt.
            let nap = if woken {
                Duration::MAX
            } else {
                (idle / 16).min(LONGEST_NAP)
            };
            self.sleep(if hooked { nap.min(HOOKED_NAP) } else { nap });
        } else if self.is_yielding {
            std::thread::yield_now();
        }
        self.is_yielding |=
            idle >= YIELD_AFTER.min(config.sleep_after) && config.waiting != Waiting::Spin;
    }

    fn sleep(&mut self, longest: Duration) {
        let Some(safe) = self.worker.engine.borrow_mut().prepare_to_sleep() else {
            return self.refresh();
        };
        self.asleep = true;
        let engine = self.worker.engine.borrow();
        let mut descriptors: Vec<_> = engine
            .descriptors()
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        // A signal or a failure only ends the sleep early.
        let _ = ppoll(&mut descriptors, Some(safe.min(longest).into()), None);
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_polling
            && let Ok(engine) = self.worker.engine.try_borrow()
        {
            engine.shm.iter().for_each(|shm| shm.set_polling(false));
            if self.asleep {
                engine.wake_up();
            }
        }
    }
}

/// One descriptor for the lanes' and for a timer.
pub(super) struct EventDescriptor {
    epoll: Epoll,
    timer: TimerFd,
}

impl Worker {
    /// Moves data and runs the handlers of active messages, without waiting. Returns whether
    /// anything happened.
    pub fn progress(&self) -> bool {
        let moved = self.engine.borrow_mut().poll_once();
        moved | self.run_handlers()
    }

    /// Whether the peers have been sent all that they are owed, so that none waits for this rank to
    /// make progress, other than for its unfinished operations. A caller that is about to block in
    /// another library calls [`progress`](Self::progress) until this holds.
    #[inline]
    pub fn is_settled(&self) -> bool {
        let Engine {
            tcp,
            verbs,
            protocol,
            ..
        } = &*self.engine.borrow();
        !protocol.has_pending()
            && tcp.as_ref().is_none_or(|tcp| tcp.is_settled(protocol))
            && verbs.as_ref().is_none_or(|verbs| verbs.is_settled())
    }

    /// Begins a wait for something that the worker does not know of.
    #[inline]
    pub fn waiter(&self) -> Waiter<'_> {
        Waiter {
            worker: self,
            rounds: 0,
            began: None,
            idle_since: None,
            is_polling: false,
            is_yielding: self.crowded,
            asleep: false,
        }
    }

    /// Ends the sleep of `rank`'s [`Waiter`], after this rank has written the shared memory that it
    /// waits for. If `rank` is awake, that costs one load from its memory. If it is just falling
    /// asleep it may be missed, and then sleeps for at most 1 ms. Ranks of other nodes are left
    /// alone.
    #[inline]
    pub fn wake(&self, rank: Rank) {
        let engine = &mut *self.engine.borrow_mut();
        if self.job.lane(rank) == Some(Lane::SharedMemory)
            && engine.protocol.peers[rank].loss.is_none()
            && let Some(shm) = &mut engine.shm
        {
            shm.wake(rank);
        }
    }

    /// Waits for something that comes through the lanes.
    #[inline]
    pub(crate) fn wait_until(&self, mut done: impl FnMut(&mut Engine) -> bool) {
        let mut waiter = self.waiter();
        while !done(&mut self.engine.borrow_mut()) {
            waiter.rest(true);
        }
    }

    /// As `wait_until`, for a destructor: no handler or hook runs, so none can panic before the end.
    pub(crate) fn wait_undisturbed(&self, done: impl FnMut(&mut Engine) -> bool) {
        let had_callbacks = self.has_callbacks.replace(false);
        self.wait_until(done);
        self.has_callbacks.set(had_callbacks);
    }

    /// Sets a function that waits call every few microseconds, such as the progress call of
    /// another library. While it is set, the worker sleeps only for fractions of a millisecond.
    // The layer under MPI programs keeps their MPI going with it.
    #[doc(hidden)]
    pub fn set_idle_hook(&self, hook: Option<Box<dyn FnMut() + Send>>) {
        self.has_callbacks.set(true);
        self.hook.replace(hook);
    }

    /// Returns whether there is a hook.
    fn run_hook(&self) -> bool {
        let may_run = self.has_callbacks.get() && !std::thread::panicking();
        // Taken out while it runs, so that it may itself wait or set a hook.
        let Some(mut hook) = may_run.then(|| self.hook.take()).flatten() else {
            return false;
        };
        hook();
        self.hook.borrow_mut().get_or_insert(hook);
        true
    }

    /// A descriptor for `poll` or an event loop. After [`arm`](Self::arm) has returned true, it
    /// becomes readable when the worker needs [`progress`](Self::progress): for a message, and a
    /// few times a second to check its peers.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.event_descriptor()?.epoll.0.as_fd())
    }

    fn event_descriptor(&self) -> Result<&EventDescriptor> {
        let create = || -> nix::Result<EventDescriptor> {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let timer = TimerFd::new(
                ClockId::CLOCK_MONOTONIC,
                TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
            )?;
            for descriptor in self.engine.borrow().descriptors().chain([timer.as_fd()]) {
                epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            }
            Ok(EventDescriptor { epoll, timer })
        };
        if let Some(event_descriptor) = self.event_descriptor.get() {
            return Ok(event_descriptor);
        }
        let event_descriptor =
            create().map_err(|error| Error::system("create the worker's descriptor", error))?;
        Ok(self.event_descriptor.get_or_init(|| event_descriptor))
    }

    /// Prepares for a wait on the [`descriptor`](Self::descriptor). Returns false if something has
    /// just happened: check your operations and arm again.
    pub fn arm(&self) -> Result<bool> {
        let event_descriptor = self.event_descriptor()?;
        let safe = self.engine.borrow_mut().prepare_to_sleep();
        let Some(safe) = safe.filter(|_| !self.run_handlers()) else {
            return Ok(false);
        };
        let set = event_descriptor
            .timer
            .set(Expiration::OneShot(safe.into()), TimerSetTimeFlags::empty());
        set.map(|()| true)
            .map_err(|error| Error::system("set the worker's timer", error))
    }
}
