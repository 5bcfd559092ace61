//! What users call.

pub(crate) mod collective;
mod device;
pub mod raw;
pub(crate) mod request;
pub(crate) mod team;
