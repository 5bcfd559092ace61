//! Messages between the ranks of a parallel job.
