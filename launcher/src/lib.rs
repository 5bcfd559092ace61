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
mod api;
pub mod doctor;
mod entry;
mod event;
pub mod inspect;
mod network;
pub mod options;
mod plan;
mod plugin;
pub mod pool;
mod relay;
mod remote;
#[doc(hidden)] // For the command.
pub mod rendezvous;
mod root;
mod running;
mod scheduler;
#[cfg(test)]
mod simulation;
mod spec;
mod start;
mod startup;
mod sys;
mod text;
mod variables;
mod wire;

#[doc(hidden)] // For the `prun` command.
pub use agent::pmix_tools::LaunchingTool;
pub use api::accelerate::{Accelerate, ParseAccelerateError};
pub use api::crash::{Backtrace, CoreDump, Crash};
pub use api::job::{Environment, Input, Job, Launcher, Output, Program, Readers, Remote};
pub use api::limit::Limit;
pub use api::outcome::{Failure, FailureKind, Outcome, RankResult, Usage};
pub use api::port_range::{ParsePortRangeError, PortRange};
pub use api::process_table::RankProcess;
pub use api::rank::{RankId, Stream};
#[doc(hidden)] // For the command.
pub use api::torch::{TorchLogs, TorchOptions, TorchShare};
pub use entry::run_agent_if_asked;
pub use event::{Event, Phase};
pub use plan::Plan;
pub use prun_binding as binding;
pub use running::{Control, InputWriter, NoEvent, Running};
pub use sys::exit::Exit;
