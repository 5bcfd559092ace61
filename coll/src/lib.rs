//! Collective operations for the ranks of a parallel job.
