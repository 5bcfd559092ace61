//! Stops the containers that Docker still runs for ranks that were killed.

use std::time::Instant;

use super::Local;
use super::launch::Work;
use crate::agent::container::docker::Client;
use crate::sys::poll::after;

impl Local {
    /// Has the worker stop them once no rank is left to pass a signal on.
    pub(super) fn stop_containers(&mut self, now: Instant) {
        if self.containers_due.is_some_and(|due| due <= now) {
            self.handle_containers_stopped(Err("Docker did not answer".into()));
        }
        let are_killed = match self.ranks.any_running() {
            true => self.ranks.are_killed(),
            false => self.any_killed,
        };
        if !are_killed || self.starting > 0 || self.containers_due.is_some() {
            return;
        }
        let clients = self.site.containers.take_docker_clients();
        if clients.is_empty() {
            return;
        }
        let label = self.site.containers.docker_label();
        let grace = self.ranks.grace_left(now).unwrap_or(self.grace);
        let limit = Client::time_to_stop(grace).saturating_mul(clients.len() as u32);
        self.containers_due = Some(after(now, limit));
        let stop = move || {
            let outcomes = clients.iter().map(|client| client.stop(&label, grace));
            Vec::from_iter(outcomes).into_iter().collect()
        };
        match self.worker() {
            Ok(worker) => worker.run(move |give| give(Work::ContainersStopped(stop()))),
            Err(error) => self.handle_containers_stopped(Err(error.to_string())),
        }
    }

    pub(super) fn handle_containers_stopped(&mut self, outcome: Result<(), String>) {
        if let (Some(_), Err(why)) = (self.containers_due.take(), outcome) {
            self.note(Some(format!(
                "the job's containers may still run: {why}; `docker ps --filter label={}` lists them",
                self.site.containers.docker_label()
            )));
        }
    }
}
