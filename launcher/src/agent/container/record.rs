//! Remembers what the containers of a node's ranks mean for the job, until that matters.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::unistd::{Pid, geteuid};

use super::Container;
use super::docker::Client;
use super::isolation::{NO_SHARED_MEMORY, Private};
use crate::sys::processes;
use crate::wire::launch::JobInfo;

/// The thread that starts ranks adds to this, and the agent's loop and the PMIx server read it.
#[derive(Default)]
pub(crate) struct Containers(Mutex<Record>);

#[derive(Default)]
struct Record {
    any: bool,
    /// The ranks that are not this agent's children.
    slurm_tasks: Vec<Pid>,
    note_on_join: Option<String>,
    note_on_failure: Option<String>,
    /// The label of all this agent's containers, once Docker has been given one.
    docker_label: String,
    /// One client for each service that may have such containers.
    docker_clients: Vec<Client>,
}

impl Containers {
    fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records a program's container, before any of this node's `ranks` ranks starts.
    pub(in crate::agent) fn add(&self, container: &Container, job: &JobInfo, ranks: usize) {
        let (runtime, private) = (container.invocation.runtime, container.private);
        let note = |what| {
            Some(format!(
                "{} gives each rank {what}; {}",
                runtime.name, runtime.remedy
            ))
        };
        let mut record = self.record();
        record.any = true;
        if private.has_any(Private::NETWORK) {
            record.note_on_failure = note(match container.uses_descriptor() {
                true => "a network of its own, from which Open MPI cannot reach prun",
                false => "a network of its own, from which no MPI can reach prun",
            });
        } else if container.client.is_some()
            && !container.invocation.has("-u=* --user=*")
            && !geteuid().is_root()
        {
            let note = "if this is an MPI program, it must run as you and not as the image's user; unless Docker is rootless, add --user $(id -u):$(id -g)";
            record.note_on_failure = Some(note.into());
        }
        let size = job.ranks.size() as usize;
        let needs_network = ranks < size || size > 1 && private.has_any(Private::DEV_SHM);
        if private.has_any(Private::NETWORK) && needs_network {
            record.note_on_join = note("a network of its own, in which it may not find the others");
        } else if private.has_any(NO_SHARED_MEMORY) && ranks > 1 {
            record.note_on_join = note("its own /dev/shm or process ids, which slows MPI down");
        }
    }

    /// Records that a client is about to start a container, and gives the label for that.
    pub(super) fn add_docker_client(&self, client: &Client) -> io::Result<String> {
        let mut record = self.record();
        if record.docker_label.is_empty() {
            record.docker_label = format!("prun.job={:016x}", getrandom::u64()?);
        }
        if !(record.docker_clients.iter()).any(|it| it.has_same_service(client)) {
            record.docker_clients.push(client.clone());
        }
        Ok(record.docker_label.clone())
    }

    pub(in crate::agent) fn docker_label(&self) -> String {
        self.record().docker_label.clone()
    }

    /// Takes the clients that have started containers since the last call.
    pub(in crate::agent) fn take_docker_clients(&self) -> Vec<Client> {
        std::mem::take(&mut self.record().docker_clients)
    }

    /// Records a task of slurmstepd's, which a plugin such as pyxis may put into a container.
    pub(in crate::agent) fn add_slurm_task(&self, task: Pid) {
        self.record().slurm_tasks.push(task);
    }

    /// Takes the note for a job whose ranks have turned out to use MPI.
    pub(in crate::agent) fn take_note_on_join(&self) -> Option<String> {
        self.record().note_on_join.take()
    }

    /// Takes the note for a job in which a rank has failed without joining.
    pub(in crate::agent) fn take_note_on_failure(&self) -> Option<String> {
        self.record().note_on_failure.take()
    }

    /// Whether every rank is sure to find this folder. A container that no command shows is running
    /// by the time that a rank asks for a file.
    pub(in crate::agent) fn all_see(&self, folder: &Path) -> bool {
        let is_blind = |pid: Pid| {
            let root = PathBuf::from(format!("/proc/{pid}/root"));
            // In this order, a process that ends in between is not taken for blind.
            !root
                .join(folder.strip_prefix("/").unwrap_or(folder))
                .exists()
                && root.exists()
        };
        let mut heads = match &*self.record() {
            Record { any: true, .. } => return false,
            Record { slurm_tasks, .. } => slurm_tasks.clone(),
        };
        heads.extend(processes::children(Pid::this()));
        !processes::family(heads).any(is_blind)
    }
}
