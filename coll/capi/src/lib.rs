//! `libprun_comm.so`: the transport and the collectives for C. The headers in `include/prun` are
//! the reference, and state what each function asks of its pointers.

mod access;
mod arguments;
mod coll;
mod messages;
mod status;
mod team;
mod worker;

/// What a `prun_worker *` points to, in a `Box`. Teams keep the worker alive.
type WorkerHandle = std::rc::Rc<prun_transport::Worker>;
