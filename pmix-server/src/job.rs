//! A registered namespace: what follows from its description, and how far its ranks have come.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::{App, Host, Loss, Namespace, NamespaceId, Stage, lock};

/// How far a rank has come. Its script may run several programs, in turn or side by side.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Condition {
    /// 0 where the host has not said.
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
    /// Set during registration if libpmix is started before the ranks.
    pub(crate) needs_libpmix_variables: AtomicBool,
    progress: Mutex<Vec<Condition>>,
    /// On all nodes, by rank.
    lost: Mutex<BTreeMap<u32, Loss>>,
}

impl Job {
    /// `spec` has been validated.
    pub(crate) fn new(id: NamespaceId, spec: Namespace) -> Self {
        let local: Vec<u32> = spec.ranks.ranks_on(spec.node).collect();
        let starts = spec.apps.iter().scan(0, |next, app| {
            Some(std::mem::replace(next, *next + app.ranks))
        });
        Self {
            id,
            progress: Mutex::new(vec![Condition::default(); local.len()]),
            local,
            lost: Mutex::default(),
            nodes: spec.ranks.nodes(),
            app_starts: starts.collect(),
            needs_libpmix_variables: AtomicBool::new(false),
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

    /// The number and the description of the program that `rank` runs.
    pub(crate) fn app_of(&self, rank: u32) -> (usize, &App) {
        let number = self.app_starts.partition_point(|&start| start <= rank) - 1;
        (number, &self.spec.apps[number])
    }

    /// Whether this is news.
    pub(crate) fn lose(&self, rank: u32, loss: Loss) -> bool {
        rank < self.size() && lock(&self.lost).insert(rank, loss).is_none()
    }

    pub(crate) fn loss(&self, rank: u32) -> Option<Loss> {
        lock(&self.lost).get(&rank).copied()
    }

    pub(crate) fn losses(&self) -> usize {
        lock(&self.lost).len()
    }

    /// The nodes with a rank that is not lost.
    pub(crate) fn living_nodes(&self) -> Vec<u32> {
        let lost = lock(&self.lost);
        let mut nodes = self.nodes.clone();
        if !lost.is_empty() {
            nodes.retain(|&node| {
                self.spec
                    .ranks
                    .ranks_on(node)
                    .any(|rank| !lost.contains_key(&rank))
            });
        }
        nodes
    }

    /// The ranks that have failed, as MPICH reads them.
    pub(crate) fn lost_list(&self) -> String {
        let lost = lock(&self.lost);
        let failed = lost.iter().filter(|(_, loss)| !loss.is_orderly());
        crate::joined(failed.map(|(rank, _)| rank), ",")
    }

    /// Why the program that `rank` is starting can never wire up, if it is a later one of its script
    /// and another rank's script has ended. Open MPI and MPICH 5 would ignore an error, and hang.
    pub(crate) fn unmatched_program(&self, rank: u32) -> Option<String> {
        self.condition(rank)
            .filter(|condition| condition.rejoined)?;
        let lost = lock(&self.lost);
        let (gone, _) = lost
            .iter()
            .find(|(_, loss)| loss.stage == Stage::Finalized)?;
        Some(format!(
            "rank {rank} has started another program, which waits for rank {gone}, but that has ended; \
             every rank's script must run the same MPI programs"
        ))
    }

    pub(crate) fn start(&self, rank: u32, pid: u32) {
        self.update(rank, |progress| progress.pid = pid);
    }

    pub(crate) fn join(&self, rank: u32, host: &dyn Host) {
        // What a rank has left behind, or what stands in for it, is not waited for.
        if self.has_exited(rank) {
            return;
        }
        let joined = self.update(rank, |progress| {
            progress.rejoined |= progress.joined && progress.unfinalized == 0;
            progress.joined = true;
            progress.unfinalized = progress.unfinalized.saturating_add(1);
        });
        if joined.is_some() {
            host.joined(self.id.rank(rank));
        }
    }

    pub(crate) fn finalize(&self, rank: u32, host: &dyn Host) {
        let now = self.update(rank, |progress| {
            progress.unfinalized = progress.unfinalized.saturating_sub(1)
        });
        if now.is_some_and(|progress| progress.unfinalized == 0) {
            host.finalized(self.id.rank(rank));
        }
    }

    pub(crate) fn abort(&self, rank: u32, code: i32, message: &str, host: &dyn Host) {
        // What Open MPI 4 and MPICH 5 send where they have nothing to say.
        let message = if matches!(message, "N/A" | "abort") {
            ""
        } else {
            message
        };
        host.abort(self.id.rank(rank), code, message.trim().into());
    }

    pub(crate) fn exit(&self, rank: u32) -> Stage {
        match self.update(rank, |progress| progress.exited = true) {
            Some(Condition {
                unfinalized: 1.., ..
            }) => Stage::Joined,
            Some(Condition { joined: true, .. }) => Stage::Finalized,
            _ => Stage::NeverJoined,
        }
    }

    /// `None` for a rank of another node.
    pub(crate) fn condition(&self, rank: u32) -> Option<Condition> {
        self.update(rank, |_| {})
    }

    /// This node's ranks with their conditions, for another node.
    pub(crate) fn conditions(&self) -> Vec<u8> {
        let progress = lock(&self.progress);
        let rows: Vec<_> = self.local.iter().zip(&*progress).collect();
        postcard::to_stdvec(&rows).expect("numbers always serialise")
    }

    /// The process ids of this node's ranks that have not exited, as far as the host has said.
    pub(crate) fn running_pids(&self) -> Vec<u32> {
        let progress = lock(&self.progress);
        let running = progress.iter().filter(|it| it.pid != 0 && !it.exited);
        running.map(|it| it.pid).collect()
    }

    pub(crate) fn has_exited(&self, rank: u32) -> bool {
        self.condition(rank).is_some_and(|progress| progress.exited)
    }

    pub(crate) fn remove_stray_files(&self) {
        if lock(&self.progress)
            .iter()
            .any(|progress| progress.unfinalized > 0)
        {
            for path in self.spec.stray_files() {
                let _ = std::fs::remove_file(path);
            }
        }
    }

    fn update(&self, rank: u32, change: impl FnOnce(&mut Condition)) -> Option<Condition> {
        let progress = &mut lock(&self.progress)[self.local_rank(rank)?];
        change(progress);
        Some(*progress)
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
        lock(&self.0)
            .values()
            .find(|job| job.spec.name.as_bytes() == name)
            .cloned()
    }

    /// Whether there may be other nodes. Later jobs know at least the hosts that earlier ones do.
    pub(crate) fn span_nodes(&self) -> bool {
        let jobs = lock(&self.0);
        jobs.values().any(|job| job.spec.hosts.len() > 1)
    }

    pub(crate) fn all(&self) -> Vec<Arc<Job>> {
        lock(&self.0).values().cloned().collect()
    }
}

/// FNV-1a in 128 bits: short names that every node derives alike.
pub(crate) fn digest(bytes: impl IntoIterator<Item = u8>) -> u128 {
    const BASIS: u128 = 0x6c62272e07bb014262b821756295c58d;
    const PRIME: u128 = 0x0000000001000000000000000000013b;
    bytes.into_iter().fold(BASIS, |hash, byte| {
        (hash ^ u128::from(byte)).wrapping_mul(PRIME)
    })
}

#[cfg(test)]
pub(crate) fn sample(nodes: &[u32], node: u32) -> Arc<Job> {
    let ranks: crate::RankMap = nodes.iter().copied().collect();
    let hosts: Vec<_> = (0..ranks.node_count())
        .map(|node| format!("n{node}"))
        .collect();
    let app = App {
        ranks: ranks.size(),
        argv: vec!["app".into()],
        ..App::default()
    };
    let spec = Namespace::new("job@1".into(), hosts, ranks, node, vec![app]);
    spec.validate().unwrap();
    Arc::new(Job::new(NamespaceId(0), spec))
}
