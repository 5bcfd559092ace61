//! Places and binds the ranks of a parallel job.
