//! Jobs on the host where prun runs.

mod cleanup;
mod failures;
mod input;
mod starting;
mod surroundings;
