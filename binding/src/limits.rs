//! Sets the sizes beyond which input is refused, before any memory is spent on it.

/// The most ranks in one job.
pub const RANKS: u32 = 16_000_000;

/// The most ranks on one host, which PMIx counts in 16 bits.
pub const HOST_RANKS: u32 = 65_535;

/// The most hosts in one job, and the most names that the ranges of one host list expand to.
pub const HOSTS: u32 = 1_000_000;

/// The most bytes in a host's name, as in DNS.
pub const HOST_NAME_BYTES: usize = 253;

/// The most hardware threads on one host, and the bound on any CPU or NUMA node number.
pub const CPUS: u32 = 65_536;

/// The most bytes in a hostfile, rankfile or any other text file.
pub const FILE_BYTES: u64 = 64 << 20;
