//! What the root of a step and its agents say to each other. Any change needs a new
//! [`PROTOCOL`](crate::wire::PROTOCOL).

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::wire::launch::JobInfo;
use crate::wire::news::{Network, RankFailure};
use crate::wire::{Down, Node, Up};

/// How long tasks have between SIGTERM and SIGKILL.
pub(super) const GRACE: Duration = crate::job::DEFAULT_GRACE;
/// The status for options that cannot be met.
pub(super) const BAD_REQUEST: u8 = 2;

/// The `--prun-*` options as they were typed; empty where not given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Options {
    pub(super) map_by: String,
    pub(super) bind_to: String,
    pub(super) report: bool,
    pub(super) accelerate: crate::Accelerate,
}

/// From the root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Order {
    /// The first message. Its place and its first field stay in all releases.
    Welcome {
        protocol: String,
        options: Options,
    },
    /// The receiver's index, and the interfaces chosen for it. [`Order::Start`] follows.
    Seat {
        node: Node,
        variables: Vec<(String, String)>,
    },
    Start(Arc<JobInfo>),
    WireUp(Down),
    /// End the tasks. Those that have not started exit with this status.
    Stop(u8),
    /// The answer to a farewell.
    Dismissed,
}

/// From an agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Report {
    /// All its tasks wait to start.
    Hello(Box<Hello>),
    /// The step cannot go on.
    Trouble {
        host: String,
        status: u8,
        detail: String,
    },
    WireUp(Up),
    /// For srun's standard error.
    Log(ByteBuf),
    /// A rank aborted, or ended between init and finalize.
    Failed(RankFailure),
    /// A rank ended without ever joining, which matters only if others do.
    Outsider(RankFailure),
    /// Slurm has sent SIGTERM.
    Terminated,
    /// Its tasks have ended. Here is each fetch that it could answer, with the answer.
    Farewell(Vec<(ByteBuf, ByteBuf)>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) host: String,
    /// The whole step's count of tasks.
    pub(super) size: u32,
    /// In ascending order.
    pub(super) ranks: Vec<u32>,
    /// The first rank of its component, where the step is heterogeneous.
    pub(super) first: u32,
    pub(super) argv: Vec<OsString>,
    pub(super) directory: PathBuf,
    pub(super) network: Network,
    /// Where each of `ranks` may run, in words, if that was asked.
    pub(super) bindings: Vec<String>,
    pub(super) notes: Vec<String>,
}
