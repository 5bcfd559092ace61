//! Sums a vector over all ranks.

fn main() {}
