//! What agents report to the root. Events of one kind are merged on the way up.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use prun_binding::{CpuSet, GpuGrant, HostList};
use prun_pmix_server::{Client, Request, Stage};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::devices::Devices;
use super::query::{Answer, Caller, Question};
use super::{Down, JobId, Node, PmixMessage, Proc, Target};
use crate::{Crash, Exit, Usage};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum NodeEvent {
    /// These agents are up. Only the root decodes the topology that they have in common.
    Ready {
        topology: ByteBuf,
        nodes: Vec<Facts>,
    },
    /// The sender could not log in to the first of these, so the head is to start them all.
    Unreached(Vec<Target>),
    /// A node has dealt with a launch.
    Started(Node, Box<StartedRanks>),
    /// All of a node's ranks have ended, though their output may still be on its way.
    Ended(Node),
    /// This many nodes have taken the last block; `more` says whether any wants another.
    Taken {
        nodes: u32,
        more: bool,
    },
    /// The change in the number of nodes that have ranks between init and finalize.
    Wired(i32),
    /// A rank ended, well or because it was told to.
    Exited {
        proc: Proc,
        exit: Exit,
        stage: Stage,
    },
    /// A rank wants something that only the root can do.
    Asked(Asker, Box<Request>),
    Present(Node),
    Left(Vec<Node>),
    Introduced(Node, JobId),
    /// What a rank that has ended used, if that was asked.
    Used(Proc, Box<Usage>),
    Answer(Box<Answer>),
    /// A caller at a node's query socket has asked this. The root answers with [`Down::Reply`].
    Question(Node, Caller, Box<Question>),
    /// A process of this rank has crashed. The rank's failure follows, if it fails of that.
    Crashed(Proc, Box<Crash>),
    Failed(Box<RankFailure>),
    HostError(Box<HostError>),
    /// A node has been silent for this long, and is still waited for.
    Silent(Node, Duration),
    /// Such a node has been heard again, after this long.
    Back(Node, Duration),
    /// Data is arriving over a link, and other messages may be waiting behind it.
    Busy,
    /// Slurm is ending the job, and will send SIGKILL itself.
    Cancelled,
    /// The last lines of srun's standard error.
    SrunSaid(String),
    /// A note for the user. Equal notes of many nodes are shown once.
    Note(Node, String),
    Log(Node, String),
}

/// The ranks that one node has started for a launch. The lists are empty if the launch failed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StartedRanks {
    /// Each rank's process id, by local rank.
    pub(crate) pids: Vec<u32>,
    /// The file that the node runs for each of its programs, by the program's index in the job.
    pub(crate) executables: Vec<(u32, Arc<OsStr>)>,
    /// Where the kernel lets each rank run, if that was asked.
    pub(crate) cpus: Vec<CpuSet>,
}

/// A rank that waits for an answer, and its node's number for the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Asker {
    pub(crate) node: Node,
    pub(crate) id: u64,
    pub(crate) proc: Proc,
}

impl Asker {
    pub(crate) fn answer(self, answer: prun_pmix_server::Answer) -> Down {
        let Self { node: to, id, .. } = self;
        Down::PmixMessage(PmixMessage::Reply { to, id, answer })
    }
}

/// What tells one host from others of its topology.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub(crate) node: Node,
    pub(crate) gpus: GpuGrant,
    pub(crate) network: Network,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Network {
    /// The addresses of the interfaces that are up, less IPv6's link-local ones.
    pub(crate) addresses: Vec<Address>,
    /// RDMA ports, as UCX names them (`mlx5_0:1`).
    pub(crate) rdma_ports: Vec<String>,
    /// Whether the host's own environment has a variable that chooses an interface.
    pub(crate) chooses_interface: bool,
    pub(crate) spare_port: Option<u16>,
    /// The kinds of hardware that an MPI could send through. This is known even if the rest is not.
    pub(crate) devices: Devices,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) interface: String,
    pub(crate) ip: IpAddr,
    pub(crate) prefix: u8,
}

/// A rank that failed of its own accord.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankFailure {
    pub(crate) proc: Proc,
    pub(crate) pid: i32,
    pub(crate) cause: Cause,
    /// The end of what it wrote to standard error.
    pub(crate) stderr_tail: ByteBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Cause {
    Exit(Exit),
    /// PyTorch's `@record` has written its error file, at this time since 1970 by its host's clock.
    Exception {
        exit: Exit,
        raised: Duration,
        message: String,
    },
    /// It got SIGKILL while the kernel's count of out-of-memory kills rose.
    OutOfMemory,
    /// It exited with 0 between init and finalize of this kind of library.
    Unfinalized(Client),
    /// It asked for the job to end, and may still be running.
    Abort {
        code: i32,
        message: String,
    },
}

/// A host that cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HostError {
    pub(crate) node: Node,
    pub(crate) step: Step,
    pub(crate) detail: String,
}

impl NodeEvent {
    pub(crate) fn host_error(node: Node, step: Step, detail: impl Into<String>) -> Self {
        let detail = detail.into();
        Self::HostError(Box::new(HostError { node, step, detail }))
    }
}

/// What is said of each of the [`failed_nodes`].
pub(crate) const NODE_FAILURE: &str = "Slurm says that the node has failed";

/// The hosts that Slurm has given up, by the messages in a [`NodeEvent::SrunSaid`].
pub(crate) fn failed_nodes(said: &str) -> HashSet<String> {
    let lists = said.lines().filter_map(|line| {
        let (_, list) = line.split_once("srun: error: Node failure on ")?;
        list.trim().parse::<HostList>().ok()
    });
    let mut names = HashSet::new();
    lists.for_each(|list| names.extend(list.names().map(String::from)));
    names
}

/// What a host was doing when it failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Step {
    Login,
    Srun,
    Call,
    /// Its login passes no input, so its agent was to be run by its path and called.
    NoInput,
    Install,
    Agent,
    Preload,
    Directory,
    FindProgram,
    ExecProgram,
    Spawn,
    WireUp,
    Pool,
    /// Its agent was up, and is gone or silent.
    Lost,
    /// Slurm has given the node up.
    NodeFailure,
}

impl Step {
    pub(crate) fn is_loss(self) -> bool {
        matches!(self, Self::Lost | Self::NodeFailure)
    }
}
