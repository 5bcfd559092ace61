//! Looks inside running jobs: this process's own, and any other that this user started on this host.
//!
//! ```no_run
//! for job in prun::inspect::Inspector::all()? {
//!     println!("{}", job.stacks(false)?);
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

// A query goes from `client` to the job's `server`, and from its root down the tree to each agent.
mod client;
pub(crate) mod server;

pub use crate::api::snapshot::{
    Frame, Process, RankView, Snapshot, StackGroup, Stacks, State, Summary,
};
pub use client::Inspector;
