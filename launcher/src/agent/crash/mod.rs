//! Finds out where a rank has crashed, and what became of its core.
//!
//! Under `--backtrace` the agent traces its ranks, which needs nothing inside them. `watch` records
//! each `fault` and passes the signal on, so a program's own handlers run as ever. A thread that
//! then ends without having got over its fault is held at its exit, while its memory is still there.
//! A thread can have only one tracer, so `core_image` copies its stack for the tools to read, and
//! `backtraces` runs those. Its peers see nothing of the crash until then.

pub(super) mod backtraces;
pub(super) mod core_dump;
pub(super) mod core_image;
mod fault;
mod programs;
pub(super) mod watch;

use crate::api::crash::SIGNALS;
