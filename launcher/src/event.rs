//! What a running job tells its owner.

use std::sync::Arc;
use std::time::Duration;

use prun_binding::CpuSet;

use crate::{Plan, RankProcess, Stream};

/// Something that happened in a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// Some hosts' agents are not up yet. Comes a few times a second during a slow start.
    #[non_exhaustive]
    Awaiting {
        /// How many hosts the job has.
        hosts: usize,
        /// Those still awaited.
        awaited: Vec<String>,
    },
    /// The ranks were placed. Comes once, before any output.
    Placed(Arc<Plan>),
    /// Where the kernel let each rank run as it started, by rank. Comes once, if
    /// [`Job::report_bindings`](crate::Job::report_bindings) is set, and before any output.
    Bound(Vec<Arc<CpuSet>>),
    /// Every rank has started, and these are their processes, by rank. Comes once, if
    /// [`Job::report_processes`](crate::Job::report_processes) is set.
    Started(Vec<RankProcess>),
    /// A phase of the job ended.
    #[non_exhaustive]
    Phase {
        /// Which.
        phase: Phase,
        /// How long it took.
        took: Duration,
    },
    /// A rank wrote something: whole lines, but for prompts, progress bars, lines above 1 MiB and a
    /// last line without an end. A job of one rank passes on all that it writes at once.
    #[non_exhaustive]
    Output {
        /// 0 for the job that was started, and else that of a [`Spawned`](Self::Spawned).
        job: u32,
        /// Who wrote it.
        rank: u32,
        /// Where to.
        stream: Stream,
        /// The bytes, unchanged.
        bytes: Vec<u8>,
    },
    /// Ranks started another job, as with `MPI_Comm_spawn`. Comes before that job's output.
    #[non_exhaustive]
    Spawned {
        /// Its number, counted from 1.
        job: u32,
        /// Where its ranks run.
        plan: Arc<Plan>,
    },
    /// One line that the user should read.
    Note(String),
}

/// The phases of a job, in order. `Display` names one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Until every host's agent is up.
    Agents,
    /// Until every rank has a place.
    Placement,
    /// Until preloaded files are on every host; only if there are any.
    Preload,
    /// Until every rank has started.
    Spawn,
    /// Until every rank has ended.
    Run,
    /// Until every agent has ended.
    Cleanup,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Agents => "start agents",
            Self::Placement => "place ranks",
            Self::Preload => "copy files",
            Self::Spawn => "start ranks",
            Self::Run => "run",
            Self::Cleanup => "clean up",
        })
    }
}
