//! Asks a running pool for its status, and stops it.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::master::SHUTDOWN_TIMEOUT;
use super::messages::Answer;
use super::socket;
use super::{Pool, PoolStatus};
use crate::Failure;
use crate::wire::pool::Hello;

/// How long a master has to take an order to stop, before it gets signals.
const STOP_ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

impl Pool {
    /// The pool's hosts and jobs. It is a failure if the pool is not running.
    pub fn status(&self) -> Result<PoolStatus, Failure> {
        let mut master = self.call(Hello::Status)?;
        match master.answer(STATUS_TIMEOUT)? {
            Answer::Status(status) => Ok(status),
            _ => Err(master.unexpected()),
        }
    }

    /// Ends the pool and its jobs, and waits until they are gone. Says whether it was running.
    pub fn stop(&self) -> Result<bool, Failure> {
        let Some(mut master) = self.find(Hello::Stop)? else {
            return Ok(false);
        };
        // A master that is stopped, stuck or of another version takes no order.
        let (taken, grace) = match master.receive(Some(Instant::now() + STOP_ANSWER_TIMEOUT), None)
        {
            Ok(Some(Answer::Stopping(grace))) => (true, grace),
            _ => (false, Duration::ZERO),
        };
        let pid = socket::peer(&master.stream);
        let mut signal_and_wait = |signals: &[Signal]| {
            // While the connection is open, the id is the master's.
            if master.closes_within(Duration::from_millis(1)) {
                return true;
            }
            for &signal in signals.iter().filter(|_| pid > 0) {
                let _ = kill(Pid::from_raw(pid), signal);
            }
            master.closes_within(grace.saturating_add(SHUTDOWN_TIMEOUT + STOP_ANSWER_TIMEOUT))
        };
        let first_signals: &[_] = match taken {
            true => &[],
            false => &[Signal::SIGTERM, Signal::SIGCONT],
        };
        if !signal_and_wait(first_signals) && !signal_and_wait(&[Signal::SIGKILL]) {
            return Err(self.failure("does not end, even by SIGKILL"));
        }
        Ok(true)
    }
}
