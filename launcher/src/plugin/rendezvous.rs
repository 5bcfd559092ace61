//! The wait for all nodes of a step to report their tasks, as a state machine without I/O.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::root::CANCELLATION_LAG;
use crate::spec::{StepLayout, StepPolicy};
use crate::text::{counted, list, seconds};
use crate::wire::PROTOCOL;
use crate::wire::step::{EarlyExit, NodeTasks, StepHello};
use crate::{Failure, FailureKind};

/// Names one connection from an agent.
pub(crate) type CallerId = usize;

pub(crate) struct Rendezvous {
    pub(crate) policy: StepPolicy,
    timeout: Duration,
    due: Option<Instant>,
    nodes: BTreeMap<CallerId, (String, NodeTasks)>,
    tasks: usize,
    /// The first failure, and when it ends the step.
    failure: Option<(Instant, Failure)>,
}

impl Rendezvous {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self {
            policy: StepPolicy::default(),
            timeout,
            due: None,
            nodes: BTreeMap::new(),
            tasks: 0,
            failure: None,
        }
    }

    /// srun is about to start the tasks. Until now it may have waited in the queue.
    pub(crate) fn handle_launch(&mut self, now: Instant) {
        self.due
            .get_or_insert(crate::sys::poll::after(now, self.timeout));
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.failure.as_ref().map(|(due, _)| *due).or(self.due)
    }

    pub(crate) fn fail(&mut self, due: Instant, failure: Failure) {
        self.failure.get_or_insert((due, failure));
    }

    pub(crate) fn handle_hello(&mut self, now: Instant, caller: CallerId, hello: StepHello) {
        let host = &hello.host;
        match hello.report() {
            Some(Ok(node)) => {
                self.tasks += node.tasks.len();
                self.nodes.insert(caller, (hello.host, node));
            }
            Some(Err(EarlyExit { local_id, exit })) => {
                let report =
                    format!("{host}: its task {local_id} {exit} before the program started");
                self.fail(
                    now,
                    Failure::new(FailureKind::Program, exit.status().max(1), report),
                );
            }
            None => {
                let theirs = hello.protocol.escape_debug();
                self.fail(
                    now,
                    Failure::host(format!(
                        "{host}: it has prun {theirs}, and srun's host has {PROTOCOL}"
                    )),
                );
            }
        }
    }

    /// A link has ended. Slurm may be ending the step, and word of that comes later.
    pub(crate) fn handle_lost(&mut self, now: Instant, caller: CallerId) {
        if let Some((host, _)) = self.nodes.get(&caller) {
            let report = format!("{host}: lost: its daemon was killed, or the node is down");
            self.fail(now + CANCELLATION_LAG, Failure::host(report));
        }
    }

    /// The step's layout and each of its nodes' callers, or why there is none, once that is known.
    pub(crate) fn poll(
        &mut self,
        now: Instant,
    ) -> Option<Result<(StepLayout, Vec<CallerId>), Failure>> {
        if self.failure.is_some() {
            return self.take_failure(now).map(Err);
        }
        let size = self
            .nodes
            .values()
            .next()
            .map(|(_, node)| node.size as usize);
        if size.is_some_and(|size| self.tasks >= size) {
            let mut all: Vec<_> = std::mem::take(&mut self.nodes).into_iter().collect();
            all.sort_by_key(|(_, (_, node))| node.tasks.first().map(|&(rank, _)| rank));
            let (callers, nodes) = all.into_iter().unzip();
            return Some(
                StepLayout::new(nodes, self.policy.clone()).map(|layout| (layout, callers)),
            );
        }
        (now >= self.due?).then(|| {
            let missing = size.map_or("no node has reported its tasks".into(), |size| {
                let hosts = list(self.nodes.values().map(|(host, _)| host));
                let missing = counted(size - self.tasks, "task");
                format!("{missing} of {size} did not report; only {hosts} reported")
            });
            let advice = "every node needs the plugin in its plugstack.conf, and must be able to connect to srun's host (see ports= there)";
            Err(Failure::host(format!("after {}, {missing}\n  {advice}", seconds(self.timeout))))
        })
    }

    /// The failure, if it is due.
    pub(crate) fn take_failure(&mut self, now: Instant) -> Option<Failure> {
        self.failure
            .take_if(|(due, _)| *due <= now)
            .map(|(_, failure)| failure)
    }
}
