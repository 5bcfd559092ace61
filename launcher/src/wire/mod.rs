//! What the root and the agents say to each other.
//!
//! [`Down`] travels away from the root and [`Up`] towards it. Any change to these types, or to
//! those of other crates inside them, needs a new [`PROTOCOL`].

pub(crate) mod devices;
pub(crate) mod frame;
pub(crate) mod host_check;
pub(crate) mod invocation;
pub(crate) mod launch;
pub(crate) mod limits;
pub(crate) mod link;
pub(crate) mod node_event;
pub(crate) mod pool;
pub(crate) mod query;
pub(crate) mod secret;
#[allow(dead_code, reason = "the plugin uses the rest")]
pub(crate) mod spank_record;
pub(crate) mod step;
pub(crate) mod tcp_listener;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use prun_binding::Host;
use prun_pmix_server::{Answer, Fence, Loss};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Remote, Stream};
use launch::{Launch, RemoteJob};
use node_event::NodeEvent;
use pool::{PoolSetup, Route};
use query::{Caller, Origin, Question};

/// Only agents that agree on this work together.
pub(crate) const PROTOCOL: &str = concat!(env!("CARGO_PKG_VERSION"), "+8");

/// How much output may be under way on one link.
pub(crate) const WINDOW: usize = 512 << 10;

/// A host's index among those that were contacted. The head takes the next one if it has no ranks.
pub(crate) type Node = u32;

/// A job's index among the first job and those that were spawned from it.
pub(crate) type JobId = u32;
/// The job that was started. All fences go under its id: their keys tell the jobs apart.
pub(crate) const FIRST: JobId = 0;

pub(crate) use crate::RankId as Proc;

/// A host that needs an agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Target {
    pub(crate) node: Node,
    pub(crate) host: Host,
    /// Where its agent listens, if Slurm has started that.
    pub(crate) address: Option<SocketAddr>,
}

impl Target {
    /// A host whose agent has yet to be started.
    pub(crate) fn new(node: Node, host: Host) -> Self {
        Self {
            node,
            host,
            address: None,
        }
    }
}

/// The nodes of one component of a Slurm job that need an agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Component {
    pub(crate) het_group: Option<u32>,
    /// Each node comes with Slurm's name for it.
    pub(crate) nodes: Vec<(Node, String)>,
    /// Whether these are all its nodes.
    pub(crate) whole: bool,
}

/// What all agents of a tree are told at their start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) remote: Remote,
    pub(crate) route: Route,
    /// The agent's path on the head, where other hosts may have it too.
    pub(crate) agent: PathBuf,
    /// Whether topologies must include GPUs and network cards.
    pub(crate) devices: bool,
    /// Whether the root needs each host's interfaces.
    pub(crate) interfaces: bool,
    /// Whether each host is to keep a TCP port free.
    pub(crate) spare_port: bool,
    /// The time that ranks get to end when their agent has lost its parent.
    pub(crate) grace: Duration,
    /// Whether a policy replaces the binding that Slurm has given a step's tasks.
    pub(crate) binds_tasks: bool,
    /// Whether those tasks get the MPI layer, which each node then takes from its own installation.
    pub(crate) task_layer: launch::LayerMode,
    /// Whether the root logs what agents do.
    pub(crate) verbose: bool,
    /// Where the job was started, if the tree is one that runs ranks.
    pub(crate) origin: Option<Origin>,
}

impl Settings {
    /// Where `--prefix` says that other hosts have prun.
    pub(crate) fn installed(&self) -> Option<PathBuf> {
        Some(self.remote.prefix.as_ref()?.join("bin/prun"))
    }
}

/// The first message on every link.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Start {
    pub(crate) node: Node,
    /// Whether the receiver is the root's own child.
    pub(crate) head: bool,
    /// Whether the root describes the receiver's host itself.
    pub(crate) surveyed: bool,
    /// The hosts whose agents the receiver starts, directly or through others.
    pub(crate) below: Vec<Target>,
    /// The step in which the head starts those agents, if Slurm is to start them.
    pub(crate) step: Vec<Component>,
    /// What the receiver needs if it is to be a pool's master.
    pub(crate) pool: Option<PoolSetup>,
    pub(crate) settings: Arc<Settings>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Down {
    Start(Start),
    /// Each node answers with [`NodeEvent::Taken`] before it is sent more.
    Feed {
        nodes: Vec<Node>,
        feed: Feed,
    },
    Launch(Launch),
    /// Each node is to stay for spawned jobs, and answers with [`NodeEvent::Present`]. For those that
    /// have gone, their parent answers with [`NodeEvent::Left`].
    StayForSpawns,
    /// The head is to start agents on these further hosts, in this step if Slurm starts them.
    AddHosts {
        targets: Vec<Target>,
        step: Vec<Component>,
    },
    /// Each of these nodes answers with [`NodeEvent::Introduced`].
    Introduce(Vec<Node>, RemoteJob),
    JobEvent(JobEvent),
    Signal(i32),
    /// Sends the signal, and SIGKILL after the grace period.
    Stop {
        signal: i32,
        grace: Duration,
    },
    /// Each node with ranks, or each node before a launch, answers with [`NodeEvent::Answer`] and this number.
    Ask(u32, Question),
    /// The answer to a [`NodeEvent::Question`], as the frame that the caller is to get.
    Reply(Node, Caller, ByteBuf),
    /// A new pool's hosts are all up, and have these slots. Its master answers with [`Up::Bye`].
    OpenPool(Vec<u32>),
    /// The answer to [`Up::Modex`].
    ModexKept,
    FenceDone {
        job: JobId,
        key: Vec<u8>,
        data: ByteBuf,
    },
    PmixMessage(PmixMessage),
    /// This much more output may be sent.
    Credit(u32),
    Ping,
}

/// What every node that has had ranks hears of the jobs. All nodes hear it in one order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum JobEvent {
    /// A rank wants this signal sent to these ranks, or whole jobs.
    Signal(i32, Vec<(JobId, Option<u32>)>),
    /// The ranks' terminals are to have these rows and columns.
    Resize((u16, u16)),
    /// A rank has failed, and the others go on without it.
    Lost(Proc, Loss),
    /// A job has ended with this status, and its parent has asked to hear of that.
    Ended(JobId, u8),
    /// No rank's death has caused an abort, so the ranks that have aborted may exit.
    AbortStands,
    /// A job ended a while ago.
    Forget(JobId),
    /// Every rank has ended, so the processes that they left behind are to be released or ended.
    /// The head hears this even if it has no ranks. `status` is the ranks' first other than 0.
    AllEnded { succeeded: bool, status: u8 },
}

/// Whether a rank is one of the targets of a [`JobEvent::Signal`].
pub(crate) fn is_among(proc: Proc, targets: &[(JobId, Option<u32>)]) -> bool {
    [None, Some(proc.rank)]
        .iter()
        .any(|&rank| targets.contains(&(proc.job, rank)))
}

/// A block of the bulk data that goes from the root to nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Feed {
    /// Standard input; an empty block ends it.
    Input(ByteBuf),
    /// The next part of the preloaded file with this index.
    File(u32, ByteBuf),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Up {
    Events(Vec<NodeEvent>),
    Output(Chunk),
    /// The data of all participants below the sender.
    Fence(JobId, Fence),
    PmixMessage(PmixMessage),
    /// Below the sender, the ranks of this many launches have ended and their output is sent.
    Done(u32),
    /// What the sender's ranks have committed, by the request that fetches it. The receiver answers
    /// those requests from now on, since Slurm ends a node's agent with its last task.
    Modex(Vec<(ByteBuf, ByteBuf)>),
    /// Nobody can need the sender any more, so it exits.
    Bye,
    /// A pool's master, which carries the link, says that the agent is gone for this reason.
    Closed(String),
    /// The master says that other jobs' data is holding this link up.
    Congested,
    Ping,
}

/// Some of a rank's output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Chunk {
    pub(crate) proc: Proc,
    pub(crate) stream: Stream,
    pub(crate) bytes: ByteBuf,
}

/// What a chunk of this length takes of a window. Tiny chunks cost memory beyond their bytes.
pub(crate) fn chunk_cost(length: usize) -> usize {
    length + 64
}

/// A message for a node's PMIx server, from another's or from the root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum PmixMessage {
    Fetch {
        from: Node,
        to: Node,
        id: u64,
        request: ByteBuf,
    },
    Answer {
        to: Node,
        id: u64,
        data: Option<ByteBuf>,
    },
    /// The answer to a [`NodeEvent::Asked`].
    Reply { to: Node, id: u64, answer: Answer },
    /// A PMIx event, which goes to every other node.
    Event(ByteBuf),
}
