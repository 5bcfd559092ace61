//! Questions about a job, and their answers.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::launch::RemoteJob;
use super::node_event::Step;
use super::pool::HostFacts;
use super::{JobId, Node, Proc, host_check};
use crate::api::process_table::RankProcess;
use crate::api::snapshot::{Frame, Process, Snapshot, Stacks, Summary};

/// How long a node may spend on its ranks' stacks.
pub(crate) const TRACE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long an answer may take besides.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// Names one connection to a query socket, which is the root's or a node's.
pub(crate) type Caller = u64;

/// Where a job was started, so that its agents can lead `prunctl` and PMIx tools to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) host: String,
    /// The name of the root's query socket there.
    pub(crate) socket: String,
    /// The process that users know as the launcher. Under the srun plugin it is srun.
    pub(crate) pid: u32,
    /// Whether the job is to have ranks on that host.
    pub(crate) has_ranks: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Question {
    Summary,
    Ranks,
    Stacks {
        full: bool,
    },
    /// The signal goes to these ranks, which are in order, or to all.
    Signal(i32, Option<Vec<Proc>>),
    /// After an abort, the root asks for the ranks whose death it has yet to hear of.
    Dying,
    /// The doctor asks the root what it knows of each host.
    Hosts,
    /// The doctor asks each host that is up.
    Check(host_check::Question),
    /// The server of a PMIx tool asks for the jobs from this one on whose ranks have all started.
    Jobs(JobId),
    /// It asks for the processes of one of those jobs.
    Processes(JobId),
    /// Each node with running ranks is to start a debugger's daemon with this command line.
    StartDaemons(Vec<OsString>),
}

impl Question {
    /// How long the root waits for the nodes.
    pub(crate) fn patience(&self) -> Duration {
        match self {
            Self::Stacks { .. } => TRACE_TIMEOUT + ANSWER_TIMEOUT,
            Self::Check(_) => host_check::CHECK_TIMEOUT + ANSWER_TIMEOUT,
            _ => ANSWER_TIMEOUT,
        }
    }
}

/// The stacks of one process.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Trace {
    /// Each thread's frames, or why they are unknown.
    pub(crate) threads: Result<Vec<Vec<Frame>>, String>,
    /// Why some frames are missing.
    pub(crate) note: Option<String>,
}

impl Trace {
    pub(crate) fn failed(why: impl ToString) -> Self {
        Self {
            threads: Err(why.to_string()),
            note: None,
        }
    }
}

/// What one or more nodes found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    pub(crate) processes: Vec<(Proc, Process)>,
    pub(crate) traces: BTreeMap<Trace, Vec<Proc>>,
    pub(crate) signalled: Vec<Proc>,
    pub(crate) any_dying: bool,
    /// Whether a rank is held in its abort, and will exit when it is let go.
    pub(crate) any_held: bool,
    pub(crate) checks: Vec<(Node, host_check::Answer)>,
    /// The nodes that could not start a debugger's daemon, each with the reason.
    pub(crate) failed_daemons: Vec<(Node, String)>,
}

impl Findings {
    pub(crate) fn add(&mut self, more: Self) {
        self.processes.extend(more.processes);
        self.signalled.extend(more.signalled);
        self.any_held |= more.any_held;
        self.any_dying |= more.any_dying;
        self.checks.extend(more.checks);
        self.failed_daemons.extend(more.failed_daemons);
        for (trace, ranks) in more.traces {
            self.traces.entry(trace).or_default().extend(ranks);
        }
    }
}

/// One node's answer to the question with this number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(crate) id: u32,
    pub(crate) node: Node,
    pub(crate) findings: Findings,
}

/// What the root tells whoever asked.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Summary(Summary),
    Ranks(Snapshot),
    Stacks(Stacks),
    Signalled(Vec<Proc>),
    Hosts(Vec<HostState>),
    Checked(Vec<(Node, host_check::Answer)>),
    /// The node is that of the launching host.
    Jobs(Vec<RemoteJob>, Node),
    Processes(Vec<RankProcess>),
    DaemonsStarted,
    Refused(String),
}

/// What the root knows of one host.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HostState {
    pub(crate) hardware: Option<HostFacts>,
    pub(crate) host_error: Option<(Step, String)>,
}
