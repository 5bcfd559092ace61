//! Starts and supervises parallel jobs.
//!
//! Describe a [`Job`], [start](Job::start) it, take its [`Event`]s and read its [`Outcome`]:
//!
//! ```no_run
//! use prun::{Event, Job, Program};
//!
//! prun::run_agent_if_asked();
//! let mut running = Job::of(Program::new("hostname"), 4).start()?;
//! while let Some(event) = running.next_event() {
//!     if let Event::Output { rank, bytes, .. } = event {
//!         print!("{rank}: {}", String::from_utf8_lossy(&bytes));
//!     }
//! }
//! assert_eq!(running.wait().status(), 0);
//! # Ok::<(), prun::Failure>(())
//! ```
//!
//! A job costs this process one thread and one child, the head agent, which starts all the rest.
//! The library installs no signal handler, prints nothing and never loads libpmix.
//!
//! Types that implement serde's traits do so for prun's own links. Their encoding may change in any
//! release.

mod accelerate;
mod agent;
pub mod doctor;
mod event;
pub mod inspect;
mod job;
mod network;
pub mod options;
mod outcome;
mod plan;
mod plugin;
pub mod pool;
mod remote;
mod root;
mod running;
mod scheduler;
#[cfg(test)]
mod simulation;
mod spec;
mod sys;
mod tree;
mod variables;
mod wire;
mod words;

use std::time::{Duration, Instant};

pub use accelerate::Accelerate;
pub use agent::run_agent_if_asked;
pub use event::{Event, Phase, RankId, Stream};
pub use job::{Environment, Input, Job, Launcher, Output, Program, Readers, Remote};
pub use outcome::{Exit, Failure, FailureKind, Outcome, RankResult, Usage};
pub use plan::Plan;
pub use prun_binding as binding;
pub use running::{Control, InputWriter, NoEvent, Running};

/// A deadline. Users may ask for more time than a clock can hold; a century is as good.
fn after(now: Instant, wait: Duration) -> Instant {
    now + wait.min(Duration::from_secs(100 * 365 * 86_400))
}
