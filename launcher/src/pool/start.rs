//! Starts a pool. Its hosts are brought up as a job's are, so those that fail are reported alike.

use prun_binding::Request;

use super::{Pool, PoolOptions, PoolStatus};
use crate::spec::{Goal, Spec};
use crate::{Failure, Job, Running};

impl Pool {
    /// Starts the pool, and returns once every host is up. The pool outlives this process.
    pub fn start(&self, options: &PoolOptions) -> Result<PoolStatus, Failure> {
        let mut request = Request::default();
        request.no_local = options.no_local;
        // In a hostfile, a bare name has a slot for each core.
        (request.hosts, request.hostfile) = match options.hostfile.is_empty() {
            true => (options.hostfile.clone(), options.hosts.clone()),
            false => (options.hosts.clone(), options.hostfile.clone()),
        };
        let mut job = Job::new(Vec::new(), request);
        (job.pool, job.ignore_allocation) = (Some(self.clone()), options.ignore_allocation);
        (job.remote, job.agent) = (options.remote.clone(), options.agent.clone());
        let outcome = Running::drive(Spec::resolve(&job, Goal::Pool)?, None)?.wait();
        outcome.failure.map_or_else(|| self.status(), Err)
    }
}
