//! Asks a pool for a job's share, and confines the job's spec to the grant.

use std::collections::HashMap;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use prun_binding::{Host, HostList, Inventory, PlacedHost, Placement, Request};

use super::Pool;
use super::allocator::{Demand, HostRequest};
use super::messages::{Answer, Ask, Grant, Offer};
use super::socket::MasterConnection;
use crate::remote::{self, Connection};
use crate::spec::{Goal, Spec};
use crate::text::{counted, list};
use crate::wire::pool::{Hello, HostFacts, MASTER_TIMEOUT, Route, Ticket};
use crate::{Exit, Failure, Job, Launcher, Outcome, Plan};

/// Agents are gone well within this once their links have closed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(15);
/// The wait after a job that was killed or has left a host behind, which may be slow to report.
const SHORT_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Lease {
    pub(super) master: MasterConnection,
    offer: Offer,
}

impl Lease {
    /// Calls the pool, and resolves the job with the pool's hosts for its allocation.
    pub(crate) fn open(pool: &Pool, job: &Job, goal: Goal) -> Result<(Spec, Self), Failure> {
        let mut master = pool.call(Hello::Job)?;
        let Answer::Offer(offer) = master.answer(MASTER_TIMEOUT)? else {
            return Err(master.unexpected());
        };
        let mut job = job.clone();
        (job.placement.allocation, job.remote.launcher) = (HostList::default(), Launcher::Auto);
        for host in offer.hosts.iter().filter(|host| !host.lost) {
            let pushed = job.placement.allocation.push(&host.name, Some(host.slots));
            pushed.map_err(|_| master.unexpected())?;
        }
        let lease = Self { master, offer };
        let plan = |it: &Request| it.plan_on_all_hosts().map_err(|why| lease.refusal(why));
        let mut spec = Spec::resolve_with(&job, goal, plan)?;
        spec.in_slurm = lease.offer.in_slurm;
        Ok((spec, lease))
    }

    fn refusal(&self, why: impl std::fmt::Display) -> Failure {
        let (lost, left): (Vec<_>, Vec<_>) = self.offer.hosts.iter().partition(|host| host.lost);
        let slots = left.iter().map(|host| host.slots as usize).sum();
        let lost = match lost.is_empty() {
            true => String::new(),
            false => format!(", having lost {}", list(lost.iter().map(|host| &host.name))),
        };
        Failure::request(format!(
            "{why}\n  the job can never run in the pool {}, which has {} on {}{lost}",
            self.master.pool.name,
            counted(slots, "slot"),
            counted(left.len(), "host"),
        ))
    }

    /// Which of the pool's hosts each of the job's is.
    fn members(&self, spec: &Spec) -> Result<Vec<u32>, Failure> {
        let hosts = self.offer.hosts.iter().zip(0..);
        let by_name: HashMap<_, _> = hosts.map(|(host, at)| (&host.name, at)).collect();
        let member = |host: &Host| by_name.get(&host.name).copied();
        let members: Option<_> = spec.hosts().iter().map(member).collect();
        members.ok_or_else(|| self.master.unexpected())
    }

    fn inventory(&self, member: u32) -> Result<Inventory, Failure> {
        self.offer
            .inventory(member)
            .ok_or_else(|| self.master.unexpected())
    }

    fn inventories(&self, members: &[u32]) -> Result<Vec<Inventory>, Failure> {
        members.iter().map(|&at| self.inventory(at)).collect()
    }

    /// Plans the job as it would run were the pool idle, but with all its hosts' cores.
    pub(super) fn dry_run(&self, spec: &Spec) -> Result<Plan, Failure> {
        let inventories = self.inventories(&self.members(spec)?)?;
        Plan::new(spec, &inventories, None).map_err(|why| self.refusal(why))
    }

    /// Joins the queue, and gives the placement on the idle pool from which the demand follows.
    pub(super) fn ask(&self, spec: &Spec) -> Result<Placement, Failure> {
        let members = self.members(spec)?;
        let placement = spec.request.place(&self.inventories(&members)?);
        let placement = placement.map_err(|why| self.refusal(why))?;
        let (needs, job) = (spec.request.resource_needs(), &spec.job);
        let request = |(&host, placed): (&u32, &PlacedHost)| HostRequest {
            host,
            slots: placed.slots,
            ranks: placed.ranks.len() as u32,
        };
        let ranks = placement.ranks.len() as u32;
        // The demand includes room for the ranks that the job will spawn.
        let universe = job
            .universe_size
            .filter(|&size| size <= placement.total_slots);
        let demand = Demand {
            among: members.iter().zip(&placement.hosts).map(request).collect(),
            cores_per_rank: needs.cores_per_rank,
            gpus_per_rank: needs.gpus_per_rank,
            may_oversubscribe: needs.may_oversubscribe,
            whole_hosts: needs.whole_hosts,
            movable: !names_hosts(&job.placement) && !needs.lists_hosts,
            any_split: needs.any_split.then(|| ranks.max(universe.unwrap_or(0))),
        };
        let program = job.programs.first().map(|first| first.path.display());
        self.master.send(&Ask {
            demand,
            program: program
                .map(|path| format!("{path:.200}"))
                .unwrap_or_default(),
            ranks,
            grace: job.grace,
            // Only an agent can find a free port, and a head takes the program for its own.
            may_go_direct: !job.torch && !job.preload_binary,
        });
        Ok(placement)
    }

    /// Confines a job to what it was granted. Gives the link to its head, if that is on another host.
    pub(super) fn confine(
        &self,
        spec: &mut Spec,
        placement: &Placement,
        grant: Grant,
    ) -> Result<Option<Connection>, Failure> {
        let unexpected = || self.master.unexpected();
        let mut confined_to = vec![None; spec.hosts().len()];
        let mut allocation = HostList::default();
        let mut own = grant.shares.first().ok_or_else(unexpected)?;
        for share in &grant.shares {
            let offered = (self.offer.hosts.get(share.host as usize)).ok_or_else(unexpected)?;
            let mut host = Host::default();
            (host.name, host.local) = (offered.name.clone(), offered.home);
            own = if offered.home { share } else { own };
            (allocation.push(&host.name, Some(share.slots))).map_err(|_| unexpected())?;
            *confined_to
                .get_mut(share.entry as usize)
                .ok_or_else(unexpected)? = Some((host, share.slots));
        }
        spec.request = spec.request.confined(placement, &confined_to);
        spec.hosts = spec.request.hosts().into();
        // Spawned jobs go no further either.
        let request = &mut spec.asked;
        (request.allocation, request.hosts, request.hostfile) =
            (allocation, HostList::default(), HostList::default());

        let known = HostFacts {
            inventory: self.inventory(own.host)?,
            network: grant.network,
        };
        let ticket = Ticket {
            pool: self.master.pool.name.clone(),
            job: grant.job,
            gpus: match spec.request.resource_needs().gpus_per_rank {
                0 => Vec::new(),
                _ => grant
                    .shares
                    .iter()
                    .map(|share| share.gpus.clone())
                    .collect(),
            },
            home: self.offer.hosts[own.host as usize].home,
            known: known.only(&own.cpus).ok_or_else(unexpected)?,
            direct: grant.direct,
        };
        spec.may_share_input &= !grant.direct;
        spec.route = Route::Pool(Arc::new(ticket));
        let remote = &mut spec.job.remote;
        remote.fanout = u32::MAX;
        remote.prefix = remote.prefix.take().or_else(|| self.offer.prefix.clone());
        if self.offer.in_step {
            // The pool can tell a host that Slurm has suspended from a lost one, and the job cannot.
            remote.liveness = Duration::MAX;
        }
        let head = || remote::pool::connection(self.master.stream.try_clone()?);
        let head = grant.direct.then(head).transpose();
        head.map_err(|error| self.master.pool.failure(format!("cannot be used: {error}")))
    }

    /// Waits until the job's agents are gone and its cores are free.
    pub(super) fn end(mut self, outcome: &Outcome) {
        let ranks = &outcome.ranks;
        let all_heard = !ranks.is_empty() && ranks.iter().all(|rank| rank.exit.is_some());
        let is_prompt = all_heard && outcome.status() != Exit::Signal(libc::SIGKILL as u8).status();
        let limit = match is_prompt {
            true => SHUTDOWN_TIMEOUT,
            false => SHORT_SHUTDOWN_TIMEOUT,
        };
        let _ = self.master.stream.shutdown(Shutdown::Write);
        self.master.closes_within(limit);
    }
}

fn names_hosts(request: &Request) -> bool {
    let own = request.programs.iter();
    let mut lists = own
        .flat_map(|program| [&program.hosts, &program.hostfile])
        .chain([&request.hosts, &request.hostfile]);
    lists.any(|list| !list.is_empty())
}
