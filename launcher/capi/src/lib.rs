//! `libprun.so`: starting jobs from C. `include/prun/launch.h` is the reference, and states what
//! each function asks of its pointers.
//!
//! No name here may also be one of `libprun_comm.so`, since a program may link both.

mod agent_path;
mod arguments;
mod event;
mod job;
mod outcome;
mod plan;
mod running;
mod status;
