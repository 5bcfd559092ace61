//! Messages between the ranks of a parallel job.
//!
//! A rank joins its job with [`Worker::join`]. The worker then offers tagged messages, active
//! messages and one-sided access, and picks a [`Lane`] for each peer.
//!
//! ```
//! use prun_transport::{Pattern, Worker};
//!
//! let worker = Worker::join()?;
//! let right = (worker.rank() + 1) % worker.size();
//! let left = (worker.rank() + worker.size() - 1) % worker.size();
//! let mut greeting = [0; 5];
//! worker.scope(|scope| {
//!     scope.recv(Pattern::new(left, 7), &mut greeting)?;
//!     scope.send(right, 7, b"hello")?;
//!     Ok(())
//! })?;
//! assert_eq!(&greeting, b"hello");
//! # Ok::<(), prun_transport::Error>(())
//! ```
//!
//! The crate has four layers. `protocol` is a state machine without I/O, which turns operations
//! into frames. `lane` moves frames. `engine` joins the two, and `worker` is the safe face on it.

mod engine;
mod error;
mod lane;
mod memory;
mod protocol;
mod stats;
mod tag;
mod wireup;
mod worker;

pub use error::{Error, Result};
pub use lane::Lane;
pub use memory::heap::{Symmetric, SymmetricHeap};
pub use memory::region::{Region, RegionKey};
pub use memory::remote::{Remote, Word};
pub use stats::{Stats, Traffic};
pub use tag::{Pattern, Rank, Status, Tag};
pub use wireup::Builder;
pub use worker::Worker;
pub use worker::active::ActiveMessage;
pub use worker::pending::{Pending, Request, Scope};
pub use worker::tagged::Operation;
pub use worker::wait::Waiter;

// What is hidden, here and on `Worker`, serves prun's own crates, and may change in any release.
// The collectives declare their settings in the same way, and `prunctl info` lists them all.
#[doc(hidden)]
pub mod settings;
// For `prunctl info`.
#[doc(hidden)]
pub use lane::{
    LaneInfo, lanes,
    tcp::interfaces::{Interface, interfaces},
};
// For the collectives, which keep rings of their own.
#[doc(hidden)]
pub use memory::segment::{Segment, SegmentKey};
