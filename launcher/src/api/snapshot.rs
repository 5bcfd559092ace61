//! What a look inside a running job finds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Exit, RankId};

/// With this and a thread's id as its arguments, `prunctl` prints that process's Python frames.
#[doc(hidden)]
pub const PYTHON_FRAMES_FLAG: &str = "--prun-python-frames";

/// A job as a whole.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// Each program with its arguments, as text.
    pub commands: Vec<Vec<String>>,
    /// How many hosts it has.
    pub hosts: usize,
    /// How many ranks it has, spawned ones included; 0 until they are placed.
    pub ranks: usize,
    /// How long ago it was started.
    pub age: Duration,
    /// Whether its ranks were told to end.
    pub ending: bool,
}

/// Every rank of a job at one moment. `Display` gives a table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// In order.
    pub ranks: Vec<RankView>,
}

impl Snapshot {
    /// The ranks that are not in a fence, while others of their job are. A fence is a collective
    /// of PMIx or PMI, such as those inside `MPI_Init` and `MPI_Finalize`.
    pub fn missing_from_fence(&self) -> Vec<RankId> {
        let waits = |rank: &RankView| rank.process.as_ref().is_some_and(|it| it.in_fence);
        let jobs = self.ranks.chunk_by(|a, b| a.id.job == b.id.job);
        jobs.filter(|ranks| ranks.iter().any(waits))
            .flatten()
            .filter(|rank| !waits(rank))
            .map(|rank| rank.id)
            .collect()
    }
}

/// One rank. With neither `exit` nor `process`, it has yet to start or its host did not answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankView {
    /// Which.
    pub id: RankId,
    /// Where.
    pub host: String,
    /// How it ended, if it has.
    pub exit: Option<Exit>,
    /// What it is doing, if it runs.
    pub process: Option<Process>,
}

/// The process that does a rank's work: under a wrapper script, the program that the script runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// On the rank's host.
    pub pid: u32,
    /// The OS indexes of the CPUs that it may run on, such as `0-3,8`.
    pub cpus: String,
    /// What the kernel says that it is doing.
    pub state: State,
    /// Whether it is between the init and the finalize of PMIx or PMI.
    pub joined: bool,
    /// Whether it waits in a fence.
    pub in_fence: bool,
    /// The CPU time of the rank and all that it started.
    pub cpu_time: Duration,
    /// Their resident memory, in bytes.
    pub memory: u64,
    /// How many threads they have.
    pub threads: u32,
    /// How long ago the rank started, by its host's clock.
    pub age: Duration,
}

/// What a process is doing. `Display` names it in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum State {
    /// On a CPU, or waiting for one.
    Running,
    /// Waiting for an event.
    Sleeping,
    /// Waiting inside the kernel, as a rule for a file system.
    Blocked,
    /// Stopped by a signal.
    Stopped,
    /// Stopped in a debugger.
    Traced,
    /// About to be gone.
    Ending,
}

/// The stacks of a job's running ranks. `Display` gives a report.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stacks {
    /// The ranks as they were just before.
    pub snapshot: Snapshot,
    /// Ranks with equal stacks, the largest group first.
    pub groups: Vec<StackGroup>,
}

/// Ranks that are at the same place.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StackGroup {
    /// In order.
    pub ranks: Vec<RankId>,
    /// Each thread's frames, innermost first; or why there are none.
    pub threads: Result<Vec<Vec<Frame>>, String>,
    /// Why some of the frames are missing.
    pub note: Option<String>,
}

/// One call on a stack.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Frame {
    /// `??` where it has no known name.
    pub function: String,
    /// `FILE:LINE`, where the program has debugging information.
    pub source: Option<String>,
    /// The name of the program or library that holds a function with no known name.
    pub library: Option<String>,
}

impl Frame {
    pub(crate) fn new(function: String) -> Self {
        Self {
            function,
            source: None,
            library: None,
        }
    }
}
