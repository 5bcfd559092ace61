//! Fences that wait for some of an agent's ports, or for its parent.

use std::collections::{BTreeMap, HashMap, VecDeque};

use prun_pmix_server::Fence;

use super::PortId;
use crate::wire::JobId;

type Key = (JobId, Vec<u8>);

/// Successive fences with one key are matched in order, hence the queues.
#[derive(Debug, Default)]
pub(super) struct Fences {
    entered: HashMap<Key, BTreeMap<PortId, VecDeque<Vec<u8>>>>,
    held: HashMap<Key, VecDeque<Vec<PortId>>>,
}

impl Fences {
    /// Takes one port's data, and gives that of all `ports` once the last has come.
    pub(super) fn enter(
        &mut self,
        job: JobId,
        from: PortId,
        ports: &[PortId],
        fence: Fence,
    ) -> Option<Fence> {
        let key = (job, fence.key);
        let entered = self.entered.entry(key.clone()).or_default();
        entered.entry(from).or_default().push_back(fence.data);
        if entered.len() < ports.len() {
            return None;
        }
        let parts = entered.values_mut().filter_map(VecDeque::pop_front);
        let data = parts.collect::<Vec<_>>().concat();
        entered.retain(|_, queue| !queue.is_empty());
        if entered.is_empty() {
            self.entered.remove(&key);
        }
        let (key, nodes) = (key.1, fence.nodes);
        Some(Fence { key, nodes, data })
    }

    /// Remembers who waits for a fence that went on to the parent.
    pub(super) fn hold(&mut self, job: JobId, key: Vec<u8>, ports: Vec<PortId>) {
        self.held.entry((job, key)).or_default().push_back(ports);
    }

    /// Who waits for the fence that the parent has just ended.
    pub(super) fn release(&mut self, job: JobId, key: &[u8]) -> Option<Vec<PortId>> {
        let key = (job, key.to_vec());
        let queue = self.held.get_mut(&key)?;
        let ports = queue.pop_front();
        if queue.is_empty() {
            self.held.remove(&key);
        }
        ports
    }
}
