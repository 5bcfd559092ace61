//! What an agent under the srun plugin tells the root before it joins the tree.

use std::ffi::OsString;
use std::path::PathBuf;

use prun_binding::CpuSet;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::PROTOCOL;
use super::launch::Variables;
use crate::Exit;

/// The first message on the link. Its shape stays in all releases, so that a mismatch can be named.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StepHello {
    pub(crate) protocol: String,
    pub(crate) host: String,
    tasks: ByteBuf,
}

/// The tasks that wait to start on one node, or one that has ended before the others came.
pub(crate) type TaskReport = Result<NodeTasks, EarlyExit>;

impl StepHello {
    pub(crate) fn new(host: String, report: &TaskReport) -> Self {
        Self {
            protocol: PROTOCOL.into(),
            host,
            tasks: postcard::to_stdvec(report).unwrap_or_default().into(),
        }
    }

    /// The report, unless the agent is of another release.
    pub(crate) fn report(&self) -> Option<TaskReport> {
        (self.protocol == PROTOCOL).then(|| postcard::from_bytes(&self.tasks).ok())?
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NodeTasks {
    /// The whole step's count of tasks.
    pub(crate) size: u32,
    /// Each task's rank, in ascending order, with its CPUs if Slurm has bound it.
    pub(crate) tasks: Vec<(u32, Option<CpuSet>)>,
    /// Whether there are more tasks than CPUs.
    pub(crate) crowded: bool,
    /// The first rank of the node's component, where the step is heterogeneous.
    pub(crate) first: u32,
    pub(crate) argv: Vec<OsString>,
    pub(crate) directory: PathBuf,
    /// The variables that describe the allocation. Only rank 0's node sends them.
    pub(crate) allocation: Variables,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct EarlyExit {
    pub(crate) local_id: u32,
    pub(crate) exit: Exit,
}
