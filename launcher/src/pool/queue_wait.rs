//! A job's wait in its pool's queue. Its driver starts only once it has been given its cores.

use std::sync::Arc;
use std::time::{Duration, Instant};

use prun_binding::Placement;

use super::Lease;
use super::messages::{Answer, Grant};
use crate::running::driver::{Channels, Driver, Order, Task};
use crate::spec::{Goal, Spec};
use crate::text::{counted, signal_name};
use crate::wire::pool::MASTER_TIMEOUT;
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

struct Waiting {
    spec: Spec,
    lease: Lease,
    placement: Placement,
    /// How many jobs waited ahead of this one, until its owner has been told.
    ahead: Option<u32>,
    channels: Channels,
}

impl Lease {
    /// Takes the job's place in the queue at once, so that jobs run in the order of their starts.
    pub(crate) fn enqueue(self, spec: Spec, channels: Channels) -> Result<Task, Failure> {
        if spec.goal == Goal::Plan {
            let plan = Arc::new(self.dry_run(&spec)?);
            channels.events.send(Event::Placed(plan));
            return Ok(Box::new(move || {
                drop(channels);
                Outcome::of(None)
            }));
        }
        let mut waiting = Waiting {
            placement: self.ask(&spec)?,
            ahead: None,
            spec,
            lease: self,
            channels,
        };
        // A head can be forked only before the job's thread exists.
        if waiting.spec.job.owns_process {
            let answer = waiting.lease.master.answer(MASTER_TIMEOUT)?;
            if let Some(grant) = waiting.take(answer)? {
                return waiting.admit(grant);
            }
        }
        Ok(Box::new(move || {
            match waiting.wait().and_then(|grant| waiting.admit(grant)) {
                Ok(run) => run(),
                Err(failure) => Outcome::of(Some(failure)),
            }
        }))
    }
}

impl Waiting {
    fn take(&mut self, answer: Answer) -> Result<Option<Grant>, Failure> {
        match answer {
            Answer::Granted(grant) => return Ok(Some(grant)),
            Answer::Queued(ahead) => self.ahead = Some(ahead),
            _ => return Err(self.lease.master.unexpected()),
        }
        Ok(None)
    }

    fn wait(&mut self) -> Result<Grant, Failure> {
        let note_at = Instant::now() + SILENT_WAIT;
        loop {
            let heard = (self.lease.master)
                .receive(self.ahead.map(|_| note_at), Some(&*self.channels.wakeup))?;
            let grant = heard.map(|answer| self.take(answer)).transpose()?.flatten();
            if let Some(grant) = grant {
                return Ok(grant);
            }
            let _ = self.channels.wakeup.read();
            let pool = self.lease.master.pool.name();
            // No rank is there to take any other order.
            let stop = (self.channels.orders.try_iter()).find_map(|order| match order {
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
            if let Some(ahead) = self.ahead.take_if(|_| Instant::now() >= note_at) {
                let ahead = counted(ahead as usize, "job");
                let note =
                    format!("waiting for room in the pool {pool}; it was queued behind {ahead}");
                self.channels.events.send(Event::Note(note));
            }
        }
    }

    fn admit(mut self, grant: Grant) -> Result<Task, Failure> {
        let head = self.lease.confine(&mut self.spec, &self.placement, grant)?;
        let driver = Driver::start(self.spec, head, self.channels)?;
        Ok(Box::new(move || {
            let outcome = driver.run();
            self.lease.end(&outcome);
            outcome
        }))
    }
}
