//! Looks inside running jobs: this process's own, and any other of this user that was started on
//! this host or has ranks here.
//!
//! ```no_run
//! for job in prun::inspect::Inspector::all()? {
//!     println!("{}", job.stacks(false)?);
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

// A query goes from `client` to the job's `server`, and from its root down the tree to each agent.
// On another host the server is an agent's, which passes the query up the tree to the root.
mod client;
pub(crate) mod server;

pub use crate::api::activity::{Activity, Oddity, RankActivity, Spread};
pub use crate::api::snapshot::{
    Frame, PYTHON_FRAMES_FLAG, Process, RankView, Snapshot, StackGroup, Stacks, State, Summary,
};
pub use client::Inspector;
