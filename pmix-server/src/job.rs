//! Tracks each registered namespace and the state of its ranks.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::util::lock;
use crate::{App, Host, Loss, Namespace, NamespaceId, Stage};

/// The state of one rank. Its script may run several programs, in turn or side by side.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct RankState {
    /// The rank's process id, or 0 if the host has not given it.
    pub(crate) pid: u32,
    joined: bool,
    /// Whether it has joined again after it had finalised.
    rejoined: bool,
    pub(crate) unfinalized: u32,
    pub(crate) exited: bool,
}

pub(crate) struct Job {
    pub(crate) id: NamespaceId,
    pub(crate) spec: Namespace,
    /// This node's ranks in ascending order, so indexed by local rank.
    pub(crate) local: Vec<u32>,
    /// The nodes that have ranks, in ascending order.
    pub(crate) nodes: Vec<u32>,
    /// The first rank of each program.
    pub(crate) app_starts: Vec<u32>,
    /// Whether libpmix is started before the ranks, which is decided during registration.
    pub(crate) starts_libpmix: AtomicBool,
    states: Mutex<Vec<RankState>>,
    /// The lost ranks of all nodes.
    lost: Mutex<BTreeMap<u32, Loss>>,
}

impl Job {
    /// The caller has validated `spec`.
    pub(crate) fn new(id: NamespaceId, spec: Namespace) -> Self {
        let local: Vec<u32> = spec.ranks.ranks_on(spec.node).collect();
        let starts = spec.apps.iter().scan(0, |next, app| {
            Some(std::mem::replace(next, *next + app.ranks))
        });
        Self {
            id,
            states: Mutex::new(vec![RankState::default(); local.len()]),
            local,
            lost: Mutex::default(),
            nodes: spec.ranks.nodes(),
            app_starts: starts.collect(),
            starts_libpmix: AtomicBool::new(false),
            spec,
        }
    }

    pub(crate) fn size(&self) -> u32 {
        self.spec.ranks.size()
    }

    pub(crate) fn hostname(&self) -> &str {
        &self.spec.hosts[self.spec.node as usize]
    }

    pub(crate) fn local_rank(&self, rank: u32) -> Option<usize> {
        self.local.binary_search(&rank).ok()
    }

    /// Returns the number and the description of the program that `rank` runs.
    pub(crate) fn app_of(&self, rank: u32) -> (usize, &App) {
        let number = self.app_starts.partition_point(|&start| start <= rank) - 1;
        (number, &self.spec.apps[number])
    }

    /// Records that a rank is lost, and returns whether that was not yet known.
    pub(crate) fn record_loss(&self, rank: u32, loss: Loss) -> bool {
        rank < self.size() && lock(&self.lost).insert(rank, loss).is_none()
    }

    pub(crate) fn loss(&self, rank: u32) -> Option<Loss> {
        lock(&self.lost).get(&rank).copied()
    }

    pub(crate) fn losses(&self) -> usize {
        lock(&self.lost).len()
    }

    /// Returns the nodes with a rank that is not lost.
    pub(crate) fn surviving_nodes(&self) -> Vec<u32> {
        let lost = lock(&self.lost);
        let is_alive = |rank| !lost.contains_key(&rank);
        let mut nodes = self.nodes.clone();
        nodes.retain(|&node| lost.is_empty() || self.spec.ranks.ranks_on(node).any(is_alive));
        nodes
    }

    /// Returns the ranks that have failed, as MPICH reads them.
    pub(crate) fn failed_ranks(&self) -> String {
        let lost = lock(&self.lost);
        let failed = lost.iter().filter(|(_, loss)| !loss.is_orderly());
        crate::util::joined(failed.map(|(rank, _)| rank), ",")
    }

    /// Returns why the program that `rank` is starting can never wire up, if it is a later one of its
    /// script and another rank's script has ended. Open MPI and MPICH 5 would ignore an error, and
    /// hang.
    pub(crate) fn unmatched_program(&self, rank: u32) -> Option<String> {
        self.rank_state(rank).filter(|state| state.rejoined)?;
        let lost = lock(&self.lost);
        let mut ended = lost.iter();
        let (gone, _) = ended.find(|(_, loss)| loss.stage == Stage::Finalized)?;
        Some(format!(
            "rank {rank} has started another program, which waits for rank {gone}, but that rank has ended; \
             every rank's script must run the same MPI programs"
        ))
    }

    pub(crate) fn start(&self, rank: u32, pid: u32) {
        self.update_state(rank, |state| state.pid = pid);
    }

    pub(crate) fn join(&self, rank: u32, host: &dyn Host) {
        // Nothing waits for a process that connects in the name of a rank that has exited.
        if self.has_exited(rank) {
            return;
        }
        let joined = self.update_state(rank, |state| {
            state.rejoined |= state.joined && state.unfinalized == 0;
            state.joined = true;
            state.unfinalized = state.unfinalized.saturating_add(1);
        });
        if joined.is_some() {
            host.joined(self.id.rank(rank));
        }
    }

    pub(crate) fn finalize(&self, rank: u32, host: &dyn Host) {
        let now = self.update_state(rank, |state| {
            state.unfinalized = state.unfinalized.saturating_sub(1)
        });
        if now.is_some_and(|state| state.unfinalized == 0) {
            host.finalized(self.id.rank(rank));
        }
    }

    pub(crate) fn abort(&self, rank: u32, code: i32, message: &str, host: &dyn Host) {
        // Open MPI 4 and MPICH 5 send these words where they have no message.
        let message = match message {
            "N/A" | "abort" => "",
            _ => message.trim(),
        };
        host.abort(self.id.rank(rank), code, message.into());
    }

    pub(crate) fn exit(&self, rank: u32) -> Stage {
        match self.update_state(rank, |state| state.exited = true) {
            Some(state) if state.unfinalized > 0 => Stage::Joined,
            Some(state) if state.joined => Stage::Finalized,
            _ => Stage::NeverJoined,
        }
    }

    /// Returns a rank's state, or `None` for a rank of another node.
    pub(crate) fn rank_state(&self, rank: u32) -> Option<RankState> {
        self.update_state(rank, |_| {})
    }

    /// Serialises this node's ranks with their states, for another node.
    pub(crate) fn rank_states(&self) -> Vec<u8> {
        let states = lock(&self.states);
        let rows: Vec<_> = self.local.iter().zip(&*states).collect();
        postcard::to_stdvec(&rows).expect("numbers always serialise")
    }

    /// Returns the process ids of this node's ranks that have not exited, as far as the host has
    /// said.
    pub(crate) fn running_pids(&self) -> Vec<u32> {
        let states = lock(&self.states);
        let running = states.iter().filter(|it| it.pid != 0 && !it.exited);
        running.map(|it| it.pid).collect()
    }

    pub(crate) fn has_exited(&self, rank: u32) -> bool {
        self.rank_state(rank).is_some_and(|state| state.exited)
    }

    pub(crate) fn remove_stray_files(&self) {
        if lock(&self.states).iter().any(|it| it.unfinalized > 0) {
            for path in self.spec.stray_files() {
                let _ = std::fs::remove_file(path);
            }
        }
    }

    fn update_state(&self, rank: u32, change: impl FnOnce(&mut RankState)) -> Option<RankState> {
        let state = &mut lock(&self.states)[self.local_rank(rank)?];
        change(state);
        Some(*state)
    }
}

/// A server's jobs. The lock is never held across a call to anything else.
#[derive(Default)]
pub(crate) struct Jobs(Mutex<BTreeMap<NamespaceId, Arc<Job>>>);

impl Jobs {
    pub(crate) fn insert(&self, job: Arc<Job>) {
        lock(&self.0).insert(job.id, job);
    }

    pub(crate) fn remove(&self, id: NamespaceId) -> Option<Arc<Job>> {
        lock(&self.0).remove(&id)
    }

    pub(crate) fn get(&self, id: NamespaceId) -> Option<Arc<Job>> {
        lock(&self.0).get(&id).cloned()
    }

    pub(crate) fn named(&self, name: &[u8]) -> Option<Arc<Job>> {
        let is_named = |job: &&Arc<Job>| job.spec.name.as_bytes() == name;
        lock(&self.0).values().find(is_named).cloned()
    }

    /// Returns whether there may be other nodes. Later jobs know at least the hosts that earlier ones
    /// do.
    pub(crate) fn span_nodes(&self) -> bool {
        let jobs = lock(&self.0);
        jobs.values().any(|job| job.spec.hosts.len() > 1)
    }

    pub(crate) fn all(&self) -> Vec<Arc<Job>> {
        lock(&self.0).values().cloned().collect()
    }
}
