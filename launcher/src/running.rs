//! The handles on a job that has been started.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, SigmaskHow};

use crate::inspect::Inspector;
use crate::root::driver::{Driver, Order};
use crate::spec::Spec;
use crate::wire::{WINDOW, chunk_cost};
use crate::{Event, Failure, Outcome};

/// A job that has been started. Dropping it kills the job, and waits until nothing of it is left.
#[derive(Debug)]
pub struct Running {
    events: Receiver<Event>,
    control: Control,
    inspector: Inspector,
    thread: Option<JoinHandle<Outcome>>,
    /// The cost of the output that was taken since the driver was last told.
    taken: usize,
}

/// Why [`Running::next_event_within`] has no event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoEvent {
    /// None came in time.
    Yet,
    /// The job is over; [`Running::wait`] says how it ended.
    Ended,
}

impl Running {
    pub(crate) fn start(spec: Spec) -> Result<Self, Failure> {
        let failed = |error: std::io::Error| {
            Failure::host(format!(
                "cannot start the job's thread: {}",
                crate::sys::reason(&error)
            ))
        };
        let bell = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        let bell = Arc::new(bell.map_err(|errno| failed(errno.into()))?);
        let ((orders, their_orders), (their_events, events)) = (mpsc::channel(), mpsc::channel());
        let driver = Driver::start(spec, their_orders, bell.clone(), their_events)?;
        let inspector = driver.inspector();
        // The thread takes no signal that is meant for the host process, and no SIGPIPE.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
        let thread = thread::Builder::new()
            .name("prun-job".into())
            .spawn(|| driver.run());
        let _ = mask.and_then(|mask| mask.thread_set_mask());
        Ok(Self {
            events,
            control: Control { orders, bell },
            inspector,
            thread: Some(thread.map_err(failed)?),
            taken: 0,
        })
    }

    /// Waits for the next event; `None` once the job is over. Ranks that write are held back while
    /// their output is not taken.
    pub fn next_event(&mut self) -> Option<Event> {
        let event = self.events.recv().ok()?;
        Some(self.count(event))
    }

    /// Like [`next_event`](Self::next_event), but waits no longer than `limit`, which may be zero.
    pub fn next_event_within(&mut self, limit: Duration) -> Result<Event, NoEvent> {
        match self.events.recv_timeout(limit) {
            Ok(event) => Ok(self.count(event)),
            Err(RecvTimeoutError::Timeout) => Err(NoEvent::Yet),
            Err(RecvTimeoutError::Disconnected) => Err(NoEvent::Ended),
        }
    }

    fn count(&mut self, event: Event) -> Event {
        if let Event::Output { bytes, .. } = &event {
            self.taken += chunk_cost(bytes.len());
            if self.taken >= WINDOW / 4 {
                self.control
                    .order(Order::Taken(std::mem::take(&mut self.taken)));
            }
        }
        event
    }

    /// A handle through which any thread can signal or stop the job.
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// A handle through which any thread can look at the ranks, and signal some of them.
    pub fn inspector(&self) -> Inspector {
        self.inspector.clone()
    }

    /// Waits for the job to end, and discards the events that were not taken.
    pub fn wait(mut self) -> Outcome {
        self.join()
    }

    fn join(&mut self) -> Outcome {
        while self.next_event().is_some() {}
        let broken = || Outcome {
            failure: Some(Failure::host("prun's own thread failed")),
            ranks: Vec::new(),
        };
        self.thread
            .take()
            .and_then(|thread| thread.join().ok())
            .unwrap_or_else(broken)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.thread.is_some() {
            self.control.stop(libc::SIGKILL);
            self.join();
        }
    }
}

/// Signals or stops a job. Each call returns once the order has left this process, and does
/// nothing if the job is over.
#[derive(Clone, Debug)]
pub struct Control {
    orders: Sender<Order>,
    bell: Arc<EventFd>,
}

impl Control {
    /// Sends a signal to every rank's process group. SIGTSTP and SIGCONT suspend and resume the job.
    pub fn signal(&self, signal: i32) {
        self.order_and_wait(|sent| Order::Signal(signal, sent));
    }

    /// Ends the job with status 128 + `signal`: ranks get that signal, and SIGKILL after the grace
    /// period. SIGKILL itself ends them at once, also after an earlier call.
    pub fn stop(&self, signal: i32) {
        self.order_and_wait(|sent| Order::Stop(signal, sent));
    }

    fn order(&self, order: Order) {
        if self.orders.send(order).is_ok() {
            let _ = self.bell.write(1);
        }
    }

    fn order_and_wait(&self, order: impl FnOnce(Sender<()>) -> Order) {
        let (sent, gone_out) = mpsc::channel();
        self.order(order(sent));
        let _ = gone_out.recv();
    }
}
