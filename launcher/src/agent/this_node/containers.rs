//! Stops the containers that Docker still runs for ranks that were killed.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use super::Local;
use super::launch::Work;
use crate::agent::container::docker::TIMEOUT;
use crate::sys::poll::after;

/// The time at which the worker is to kill the containers that it is stopping.
#[derive(Clone)]
pub(super) struct KillTime(Arc<Mutex<Instant>>);

impl KillTime {
    fn get(&self) -> Instant {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn bring_forward(&self, to: Instant) {
        let mut time = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *time = to.min(*time);
    }

    /// When to give up on the worker, which an `exec` may hold for ever.
    pub(super) fn deadline(&self) -> Instant {
        after(self.get(), 3 * TIMEOUT)
    }
}

impl Local {
    /// Has the worker stop them once no rank is left to pass a signal on.
    pub(super) fn stop_containers(&mut self, now: Instant) {
        let kill_at = || after(now, self.ranks.grace_left(now).unwrap_or(self.grace));
        if let Some(time) = &self.stopping_containers {
            time.bring_forward(kill_at());
            if time.deadline() <= now {
                self.handle_containers_stopped(Err("Docker did not answer".into()));
            }
            return;
        }
        let are_killed = match self.ranks.any_running() {
            true => self.ranks.are_killed(),
            false => self.any_killed,
        };
        if !are_killed || self.starting > 0 {
            return;
        }
        let clients = self.site.containers.take_docker_clients();
        if clients.is_empty() {
            return;
        }
        let label = self.site.containers.docker_label();
        let time = KillTime(Arc::new(kill_at().into()));
        self.stopping_containers = Some(time.clone());
        let stop = move || {
            let outcomes = clients.iter().map(|it| it.stop(&label, || time.get()));
            Vec::from_iter(outcomes).into_iter().collect()
        };
        match self.worker() {
            Ok(worker) => worker.run(move |give| give(Work::ContainersStopped(stop()))),
            Err(error) => self.handle_containers_stopped(Err(error.to_string())),
        }
    }

    pub(super) fn handle_containers_stopped(&mut self, outcome: Result<(), String>) {
        if let (Some(_), Err(why)) = (self.stopping_containers.take(), outcome) {
            self.note(Some(format!(
                "the job's containers may still run: {why}; `docker ps --filter label={}` lists them",
                self.site.containers.docker_label()
            )));
        }
    }
}
