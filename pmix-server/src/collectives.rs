//! Tracks the fences, barriers and other collectives that this node has entered, as a state machine.
//!
//! A collective goes on without its lost ranks. Every node hears of the losses in one order, so each
//! enters again under a key that counts them, among the nodes that still have a member.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::job::Job;
use crate::{Fence, NamespaceId, Nodes, Reply};

/// The result of a collective.
pub(crate) struct CollectiveResult {
    /// Every node's contribution, in any order.
    pub(crate) data: Vec<u8>,
    /// Whether a member was lost.
    pub(crate) partial: bool,
}

/// One rank of a job, or all of them.
pub(crate) type Member = (Arc<Job>, Option<u32>);

pub(crate) struct Collective {
    /// The collective's key, which is equal on all nodes.
    pub(crate) key: Vec<u8>,
    pub(crate) members: Vec<Member>,
    pub(crate) data: Vec<u8>,
    /// The reply that gets the result. It is dropped if the host fails the collective.
    pub(crate) done: Reply<CollectiveResult>,
}

impl Collective {
    fn losses(&self) -> usize {
        let of_member = |(job, rank): &Member| match rank {
            Some(rank) => usize::from(job.loss(*rank).is_some()),
            None => job.losses(),
        };
        self.members.iter().map(of_member).sum()
    }

    /// Returns the nodes with a member left, or `None` unless those are this one and another.
    fn nodes(&self) -> Option<Nodes> {
        let mut nodes = BTreeSet::new();
        for (job, rank) in &self.members {
            match *rank {
                None => nodes.extend(job.surviving_nodes()),
                Some(rank) if job.loss(rank).is_none() => {
                    nodes.extend(job.spec.ranks.node_of(rank))
                }
                Some(_) => {}
            }
        }
        let (job, _) = self.members.first()?;
        let is_first = job.id == NamespaceId(0) && job.spec.parent.is_none();
        if nodes.len() < 2 || !nodes.contains(&job.spec.node) {
            None
        } else if is_first && nodes.iter().eq(&job.nodes) {
            Some(Nodes::All)
        } else {
            Some(Nodes::Only(nodes.into_iter().collect()))
        }
    }
}

/// Names one entry into a fence of the host's.
pub(crate) type FenceId = u64;

#[derive(Default)]
pub(crate) struct Collectives {
    /// The collectives that wait for the host, oldest first, each with its count of losses at entry.
    open: BTreeMap<FenceId, (Collective, usize)>,
    last: FenceId,
}

impl Collectives {
    /// Returns the fence that the host is to carry, unless this node could finish by itself.
    pub(crate) fn enter(&mut self, collective: Collective) -> Option<(FenceId, Fence)> {
        let losses = collective.losses();
        let Some(nodes) = collective.nodes() else {
            let (data, partial) = (collective.data, losses > 0);
            collective.done.send(CollectiveResult { data, partial });
            return None;
        };
        let mut key = collective.key.clone();
        if losses > 0 {
            key.extend((losses as u64).to_le_bytes());
        }
        let data = collective.data.clone();
        self.last += 1;
        self.open.insert(self.last, (collective, losses));
        Some((self.last, Fence { key, nodes, data }))
    }

    pub(crate) fn handle_answer(&mut self, fence_id: FenceId, data: Option<Vec<u8>>) {
        if let (Some((collective, losses)), Some(data)) = (self.open.remove(&fence_id), data) {
            let partial = losses > 0;
            collective.done.send(CollectiveResult { data, partial });
        }
    }

    /// Returns the fences that replace those in which a member has just been lost.
    pub(crate) fn handle_loss(&mut self) -> Vec<(FenceId, Fence)> {
        let (stale, current): (BTreeMap<_, _>, _) = std::mem::take(&mut self.open)
            .into_iter()
            .partition(|(_, (collective, losses))| collective.losses() != *losses);
        self.open = current;
        stale
            .into_values()
            .filter_map(|(collective, _)| self.enter(collective))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::tests::sample;
    use crate::{Loss, Stage};

    const LOSS: Loss = Loss {
        status: 1,
        signalled: false,
        stage: Stage::Joined,
    };

    #[test]
    fn a_collective_is_entered_again_without_the_lost() {
        let job = sample(&[0, 1, 2, 2], 0);
        let (sender, results) = mpsc::channel();
        let among = |ranks: &[Option<u32>]| {
            let sender = sender.clone();
            Collective {
                key: b"k".into(),
                members: ranks.iter().map(|&rank| (job.clone(), rank)).collect(),
                data: b"mine".into(),
                done: Reply::new(move |all: Option<CollectiveResult>| {
                    sender.send(all.map(|all| (all.data, all.partial))).unwrap()
                }),
            }
        };
        let mut open = Collectives::default();
        let (stale, whole) = open.enter(among(&[None])).unwrap();
        let (pair, _) = open.enter(among(&[Some(0), Some(1)])).unwrap();
        assert_eq!(whole.nodes, Nodes::All);

        let mut keys = vec![whole.key];
        let mut last = stale;
        for (rank, nodes) in [(2, Nodes::All), (3, Nodes::Only(vec![0, 1]))] {
            job.record_loss(rank, LOSS);
            let [(fence_id, fence)] = &open.handle_loss()[..] else {
                panic!("only the whole job's fence has lost a member");
            };
            assert_eq!((&fence.nodes, &fence.data[..]), (&nodes, &b"mine"[..]));
            assert!(!keys.contains(&fence.key));
            keys.push(fence.key.clone());
            last = *fence_id;
        }
        for (fence_id, data) in [(stale, "late"), (last, "rest"), (pair, "pair")] {
            open.handle_answer(fence_id, Some(data.into()));
        }
        job.record_loss(1, LOSS);
        assert!(open.enter(among(&[None])).is_none());
        let expected = [("rest", true), ("pair", false), ("mine", true)];
        assert_eq!(
            results.try_iter().collect::<Vec<_>>(),
            expected.map(|(data, partial)| Some((data.into(), partial)))
        );
    }
}
