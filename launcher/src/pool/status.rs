//! What a pool says of itself.

use std::time::Duration;

use prun_binding::CpuSet;
use serde::{Deserialize, Serialize};

/// A running pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolStatus {
    /// The process id of its master.
    pub pid: i32,
    /// How long it has been running.
    pub age: Duration,
    /// How many jobs have run and ended.
    pub jobs_ended: u64,
    /// Its hosts, in the order in which they are filled.
    pub hosts: Vec<PoolHost>,
    /// The jobs that run or wait, in the order in which they came.
    pub jobs: Vec<PoolJob>,
}

/// One host of a pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolHost {
    /// Its name.
    pub name: String,
    /// How many ranks it takes.
    pub slots: u32,
    /// How many more it takes now.
    pub free_slots: u32,
    /// The cores that the pool has there.
    pub cores: u32,
    /// Those that no job has.
    pub free_cores: u32,
    /// The GPUs that the pool has there.
    pub gpus: u32,
    /// Those that no job has.
    pub free_gpus: u32,
    /// Whether it has stopped answering, and is waited for. No job is started on it meanwhile.
    pub silent: bool,
    /// Why it was given up, if it was. It then has nothing free.
    pub lost: Option<String>,
}

/// A job that runs in a pool, or waits for room.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolJob {
    /// Its number in the pool, counted from 1.
    pub id: u64,
    /// The process that launched it.
    pub pid: i32,
    /// Its first program.
    pub program: String,
    /// How many ranks it starts with.
    pub ranks: u32,
    /// How long it has run, or waited.
    pub age: Duration,
    /// What it has of each of its hosts; nothing while it waits.
    pub shares: Vec<PoolShare>,
}

/// What a job has of one host.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolShare {
    /// The host's name.
    pub host: String,
    /// Its slots there.
    pub slots: u32,
    /// The threads of its cores there.
    pub cpus: CpuSet,
    /// How many GPUs it has there.
    pub gpus: u32,
}
