//! The prun and prunctl commands.
