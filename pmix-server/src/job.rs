//! A registered namespace: what follows from its description, and how far its ranks have come.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use crate::{App, Host, Namespace, NamespaceId, Nodes, Stage, lock};

/// A rank's script may run several programs, one after another or side by side.
#[derive(Clone, Copy, Default)]
struct Progress {
    joined: bool,
    unfinalized: u32,
    exited: bool,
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
    progress: Mutex<Vec<Progress>>,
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
            progress: Mutex::new(vec![Progress::default(); local.len()]),
            local,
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

    /// Names a sorted set of nodes for the host; `None` if there is no other node in it.
    pub(crate) fn participants(&self, nodes: Vec<u32>) -> Option<Nodes> {
        if nodes.iter().all(|&node| node == self.spec.node) {
            None
        } else if self.id == NamespaceId(0) && nodes == self.nodes {
            Some(Nodes::All)
        } else {
            Some(Nodes::Only(nodes))
        }
    }

    pub(crate) fn join(&self, rank: u32, host: &dyn Host) {
        let joined = self.update(rank, |progress| {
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
            Some(Progress {
                unfinalized: 1.., ..
            }) => Stage::Joined,
            Some(Progress { joined: true, .. }) => Stage::Finalized,
            _ => Stage::NeverJoined,
        }
    }

    pub(crate) fn has_exited(&self, rank: u32) -> bool {
        self.update(rank, |_| {})
            .is_some_and(|progress| progress.exited)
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

    fn update(&self, rank: u32, change: impl FnOnce(&mut Progress)) -> Option<Progress> {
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
