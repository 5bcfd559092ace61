//! The plain data of the public API, which every other layer may use.

pub(crate) mod accelerate;
pub(crate) mod activity;
pub(crate) mod crash;
pub(crate) mod job;
pub(crate) mod limit;
pub(crate) mod outcome;
pub(crate) mod pool_name;
pub(crate) mod port_range;
pub(crate) mod process_table;
pub(crate) mod rank;
pub(crate) mod snapshot;
mod snapshot_text;
pub(crate) mod torch;
