//! Defines what the server asks of the launcher that embeds it.

use std::fmt;
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Answer, NamespaceId, Process, ProcessInfo, Refusal, Request};

/// `PMIx_Abort` waits this long before it returns, and so before the rank exits. Its peers cannot
/// fail of its exit meanwhile, so a [`Host`] that hears of a death has found the abort's cause.
/// [`Server::release_aborts`](crate::Server::release_aborts) ends the wait sooner.
pub const ABORT_PAUSE: std::time::Duration = std::time::Duration::from_millis(500);

/// The launcher's side of a [`Server`](crate::Server).
///
/// Methods are called from the server's threads, and from inside the server's own methods. They
/// must neither block nor call the server: queue the work for another thread. A host that runs
/// on one node only needs [`abort`](Self::abort) and [`problem`](Self::problem).
pub trait Host: Send + Sync + 'static {
    /// A rank asked for the job to end with `code`. The host ends the ranks. `message` may be empty.
    fn abort(&self, process: Process, code: i32, message: String);

    /// Wire-up cannot go on, for the reason in `message`. The host ends the job.
    fn problem(&self, message: String);

    /// A program in this rank connected. A rank's script may run several, one after another.
    fn joined(&self, _process: Process) {}

    /// Every program in this rank that connected has finalised.
    fn finalized(&self, _process: Process) {}

    /// A rank logged `text` through PMIx, as Open MPI 5 does with its error messages. The host
    /// shows it as that rank's standard error; by default it goes to this process's.
    fn log(&self, _process: Process, text: Vec<u8>) {
        let _ = std::io::stderr().write_all(&text);
    }

    /// All of this node's participants have entered a collective that spans several nodes.
    ///
    /// Once every node in `fence.nodes` has made this call with the same key, each is answered
    /// with all their data, its own included, concatenated in any order. Successive fences with
    /// one key are matched, and answered, in order. After a [loss](crate::Notice::RankLost), some
    /// may never be entered by all their nodes.
    fn fence(&self, _fence: Fence, _reply: Reply) {}

    /// Carries `request` to [`Server::serve_fetch`](crate::Server::serve_fetch) on `node`, and
    /// its answer back. The answer waits for a rank there, so it may take any time.
    fn fetch(&self, _node: u32, _request: Vec<u8>, _reply: Reply) {}

    /// Carries `event` to [`Server::deliver`](crate::Server::deliver) on every other node.
    fn notify(&self, _event: Vec<u8>) {}

    /// A rank wants to start a job, to use the name service, or to signal ranks.
    fn ask(&self, _process: Process, _request: Request, reply: Reply<Answer>) {
        reply.send(Answer::Refused(Refusal::Unsupported));
    }

    /// A [tool](crate::Config::tool) wants a job's process table. Answer with all ranks in order.
    fn processes(&self, _namespace: NamespaceId, _reply: Reply<Vec<ProcessInfo>>) {}

    /// Returns this node's topology as hwloc XML, which spares each rank its own discovery.
    ///
    /// The server asks at most once, when a rank first needs it; it may take a few milliseconds.
    /// Return `None` if the XML would lack I/O devices that the ranks need to see (RDMA devices,
    /// GPUs).
    fn topology_xml(&self) -> Option<String> {
        None
    }

    /// Returns whether this node's ranks can open files in `folder`, which ranks in a container may
    /// not. If they cannot, they are told of no file there, on which Open MPI would fail.
    ///
    /// The server asks when a rank first needs such a file; it may take a few milliseconds.
    fn ranks_see(&self, _folder: &Path) -> bool {
        true
    }
}

/// One node's entry into a collective.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    /// The collective's key, which is equal on all nodes and has at most 64 bytes.
    pub key: Vec<u8>,
    /// The nodes that take part: this one and at least one other.
    pub nodes: Nodes,
    /// This node's contribution, which may be empty.
    pub data: Vec<u8>,
}

/// A set of nodes, by their index in [`Namespace::hosts`](crate::Namespace::hosts).
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Nodes {
    /// Every node that has a rank of the first namespace that the server was given, unless that
    /// has a [parent](crate::Namespace::parent).
    All,
    /// These nodes, in ascending order.
    Only(Vec<u32>),
}

type Callback<T> = Box<dyn FnOnce(Option<T>) + Send>;

/// The answer to one request. Dropping it unsent fails the request, so nobody waits for ever.
pub struct Reply<T = Vec<u8>>(Option<Callback<T>>);

impl<T> Reply<T> {
    /// Makes a reply that calls `answer` once, with what is sent or with `None` for a failure.
    /// `answer` runs on the thread that sends or drops the reply, and must not block.
    pub fn new(answer: impl FnOnce(Option<T>) + Send + 'static) -> Self {
        Self(Some(Box::new(answer)))
    }

    /// Answers the request. It does not block, and is harmless after the server has gone.
    pub fn send(mut self, data: T) {
        if let Some(answer) = self.0.take() {
            answer(Some(data));
        }
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        if let Some(answer) = self.0.take() {
            answer(None);
        }
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Reply")
    }
}
