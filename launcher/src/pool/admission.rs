//! Stands before a job's driver: a job for a pool starts only once it has been given its cores.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use nix::sys::eventfd::EventFd;
use prun_binding::Placement;

use super::Lease;
use super::address::PATIENCE;
use super::messages::{Answer, Grant};
use crate::inspect::Inspector;
use crate::inspect::desk::Desk;
use crate::root::driver::{Driver, Order};
use crate::running::EventSender;
use crate::spec::{Goal, Spec};
use crate::words::{counted, signal_name};
use crate::{Event, Exit, Failure, FailureKind, Outcome};

/// A job that waits for longer says so.
const SILENT_WAIT: Duration = Duration::from_secs(5);

/// The signals by which an owner means to end a job.
const ENDING: [i32; 5] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGKILL,
    libc::SIGTERM,
];

pub(crate) enum Admission {
    Admitted(Box<Driver>, Option<Lease>),
    Waiting(Box<Waiting>),
    /// A dry run, which the pool need not know of.
    Planned,
}

pub(crate) struct Waiting {
    spec: Spec,
    lease: Lease,
    placement: Placement,
    /// How many jobs waited ahead of it, until that has been told.
    ahead: Option<u32>,
    orders: Receiver<Order>,
    bell: Arc<EventFd>,
    events: EventSender,
    desk: Desk,
}

impl Admission {
    /// Takes the job's place in the queue, so that jobs run in the order of their starts.
    pub(crate) fn start(
        mut spec: Spec,
        orders: Receiver<Order>,
        bell: Arc<EventFd>,
        events: EventSender,
    ) -> Result<(Self, Inspector), Failure> {
        let desk = Desk::new();
        let inspector = desk.inspector();
        let Some(lease) = spec.lease.take() else {
            let driver = Driver::start(spec, orders, bell, events, desk)?;
            return Ok((Self::Admitted(Box::new(driver), None), inspector));
        };
        if spec.goal == Goal::Plan {
            events.send(Event::Placed(Arc::new(lease.dry_run(&spec)?)));
            return Ok((Self::Planned, inspector));
        }
        let mut waiting = Waiting {
            placement: lease.ask(&spec)?,
            ahead: None,
            spec,
            lease,
            orders,
            bell,
            events,
            desk,
        };
        // A head can be forked only before the job's thread exists.
        if waiting.spec.job.owns_process {
            let answer = waiting.lease.line.answer(PATIENCE)?;
            if let Some(grant) = waiting.take(answer)? {
                return Ok((waiting.admit(grant)?, inspector));
            }
        }
        Ok((Self::Waiting(Box::new(waiting)), inspector))
    }

    /// Runs the job to its end. All signals must be blocked in this thread.
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Admitted(driver, lease) => {
                let outcome = driver.run();
                lease.into_iter().for_each(|lease| lease.end(&outcome));
                outcome
            }
            Self::Waiting(mut waiting) => {
                let admitted = waiting.wait().and_then(|grant| waiting.admit(grant));
                admitted.map_or_else(|failure| unstarted(Some(failure)), Self::run)
            }
            Self::Planned => unstarted(None),
        }
    }
}

fn unstarted(failure: Option<Failure>) -> Outcome {
    Outcome {
        failure,
        ranks: Vec::new(),
        lost_ranks: false,
    }
}

impl Waiting {
    fn take(&mut self, answer: Answer) -> Result<Option<Grant>, Failure> {
        match answer {
            Answer::Granted(grant) => return Ok(Some(grant)),
            Answer::Queued(ahead) => self.ahead = Some(ahead),
            _ => return Err(self.lease.line.confused()),
        }
        Ok(None)
    }

    fn wait(&mut self) -> Result<Grant, Failure> {
        let telling = Instant::now() + SILENT_WAIT;
        loop {
            let heard = (self.lease.line).hear(self.ahead.map(|_| telling), Some(&*self.bell))?;
            let grant = heard.map(|answer| self.take(answer)).transpose()?.flatten();
            if let Some(grant) = grant {
                return Ok(grant);
            }
            let _ = self.bell.read();
            let pool = self.lease.line.pool.name();
            // No rank is there to take any other order.
            let stop = self.orders.try_iter().find_map(|order| match order {
                Order::Stop(signal, _) => Some(signal),
                Order::Signal(signal, _) if ENDING.contains(&signal) => Some(signal),
                _ => None,
            });
            if let Some(signal) = stop {
                let (status, name) = (Exit::Signal(signal as u8).status(), signal_name(signal));
                let report =
                    format!("the job was stopped by {name} while it waited in the pool {pool}");
                return Err(Failure::new(FailureKind::Stopped, status, report));
            }
            if let Some(ahead) = self.ahead.take_if(|_| Instant::now() >= telling) {
                let ahead = counted(ahead as usize, "job");
                let note =
                    format!("waiting for room in the pool {pool}; {ahead} had waited before");
                self.events.send(Event::Note(note));
            }
        }
    }

    fn admit(mut self, grant: Grant) -> Result<Admission, Failure> {
        self.lease.seat(&mut self.spec, &self.placement, grant)?;
        let driver = Driver::start(self.spec, self.orders, self.bell, self.events, self.desk)?;
        Ok(Admission::Admitted(Box::new(driver), Some(self.lease)))
    }
}
