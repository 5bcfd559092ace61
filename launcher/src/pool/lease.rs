//! A job's dealings with its pool: what it asks for, and what its spec becomes with a grant.

use std::collections::HashMap;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use prun_binding::{HostList, Inventory, Placement, Request};

use super::address::{Line, PATIENCE};
use super::ledger::{Demand, Wish};
use super::messages::{Answer, Ask, Grant, Hello, Offer};
use super::ticket::{Known, Ticket};
use super::{Pool, Route};
use crate::spec::Spec;
use crate::words::{counted, list};
use crate::{Exit, Failure, Launcher, Outcome, Plan};

/// Agents are gone well within this once their links have closed.
const PARTING: Duration = Duration::from_secs(15);
/// The wait after a job that was killed or has left a host behind, whose word may be long in coming.
const SHORT_PARTING: Duration = Duration::from_secs(2);
/// The time for which a job in a Slurm step bears silence. Its pool knows a suspended host from a
/// lost one, and the job does not.
const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 86_400);

#[derive(Debug)]
pub(crate) struct Lease {
    pub(super) line: Line,
    offer: Offer,
}

impl Lease {
    /// Calls the pool, and makes its hosts the request's allocation.
    pub(crate) fn open(pool: &Pool, request: &mut Request) -> Result<Self, Failure> {
        let mut line = pool.call(Hello::Job)?;
        let Answer::Offer(offer) = line.answer(PATIENCE)? else {
            return Err(line.confused());
        };
        request.allocation = HostList::default();
        for host in offer.hosts.iter().filter(|host| !host.lost) {
            let pushed = request.allocation.push(&host.name, Some(host.slots));
            pushed.map_err(|_| line.confused())?;
        }
        Ok(Self { line, offer })
    }

    pub(crate) fn in_slurm(&self) -> bool {
        self.offer.in_slurm
    }

    /// The job's plan on all that it may use of the pool.
    pub(crate) fn plan(&self, request: &Request) -> Result<prun_binding::Plan, Failure> {
        request.plan_for_sharing().map_err(|why| self.refusal(why))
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
            self.line.pool.name,
            counted(slots, "slot"),
            counted(left.len(), "host"),
        ))
    }

    /// Which of the pool's hosts each of the job's is.
    fn members(&self, spec: &Spec) -> Result<Vec<u32>, Failure> {
        let hosts = self.offer.hosts.iter().zip(0..);
        let by_name: HashMap<_, _> = hosts.map(|(host, at)| (&host.name, at)).collect();
        let members = spec
            .hosts()
            .iter()
            .map(|host| by_name.get(&host.name).copied());
        let members: Option<_> = members.collect();
        members.ok_or_else(|| self.line.confused())
    }

    fn inventory(&self, member: u32) -> Result<Inventory, Failure> {
        self.offer
            .inventory(member)
            .ok_or_else(|| self.line.confused())
    }

    fn inventories(&self, members: &[u32]) -> Result<Vec<Inventory>, Failure> {
        members.iter().map(|&at| self.inventory(at)).collect()
    }

    /// The job as it would run were the pool idle, but with all its hosts' cores.
    pub(super) fn dry_run(&self, spec: &Spec) -> Result<Plan, Failure> {
        let inventories = self.inventories(&self.members(spec)?)?;
        Plan::new(spec, &inventories, None).map_err(|why| self.refusal(why))
    }

    /// Joins the queue, and gives the placement on the idle pool from which the demand follows.
    pub(super) fn ask(&self, spec: &Spec) -> Result<Placement, Failure> {
        let members = self.members(spec)?;
        let placement = spec.request.place(&self.inventories(&members)?);
        let placement = placement.map_err(|why| self.refusal(why))?;
        let (appetite, job) = (spec.request.appetite(), &spec.job);
        let wish = |(&host, placed): (&u32, &prun_binding::PlacedHost)| Wish {
            host,
            slots: placed.slots,
            ranks: placed.ranks.len() as u32,
        };
        let ranks = placement.ranks.len() as u32;
        // Room for the ranks that the job will spawn.
        let universe = job
            .universe_size
            .filter(|&size| size <= placement.total_slots);
        let demand = Demand {
            among: members.iter().zip(&placement.hosts).map(wish).collect(),
            cores_per_rank: appetite.cores_per_rank,
            gpus_per_rank: appetite.gpus_per_rank,
            may_crowd: appetite.may_crowd,
            whole_hosts: appetite.whole_hosts,
            movable: !names_hosts(&job.placement) && !appetite.lists_hosts,
            any_split: appetite.any_split.then(|| ranks.max(universe.unwrap_or(0))),
        };
        let program = job.programs.first().map(|first| first.path.display());
        self.line.send(&Ask {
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

    /// Confines a job to what it was granted.
    pub(super) fn seat(
        &self,
        spec: &mut Spec,
        placement: &Placement,
        grant: Grant,
    ) -> Result<(), Failure> {
        let confused = || self.line.confused();
        let mut shares = vec![None; spec.hosts().len()];
        let mut allocation = HostList::default();
        let mut own = grant.seats.first().ok_or_else(confused)?;
        for seat in &grant.seats {
            let offered = self
                .offer
                .hosts
                .get(seat.host as usize)
                .ok_or_else(confused)?;
            let mut host = prun_binding::Host::default();
            (host.name, host.local) = (offered.name.clone(), offered.home);
            own = if offered.home { seat } else { own };
            (allocation.push(&host.name, Some(seat.slots))).map_err(|_| confused())?;
            *shares.get_mut(seat.wish as usize).ok_or_else(confused)? = Some((host, seat.slots));
        }
        spec.request = spec.request.confined(placement, &shares);
        // Spawned jobs go no further either.
        let request = &mut spec.asked;
        (request.allocation, request.hosts, request.hostfile) =
            (allocation, HostList::default(), HostList::default());

        let known = Known {
            inventory: self.inventory(own.host)?,
            network: grant.network,
        };
        let ticket = Ticket {
            pool: self.line.pool.name.clone(),
            job: grant.job,
            gpus: match spec.request.appetite().gpus_per_rank {
                0 => Vec::new(),
                _ => grant.seats.iter().map(|seat| seat.gpus.clone()).collect(),
            },
            home: self.offer.hosts[own.host as usize].home,
            known: known.only(&own.cpus).ok_or_else(confused)?,
            link: (grant
                .direct
                .then(|| self.line.stream.try_clone())
                .transpose())
            .map_err(|error| self.line.pool.failure(format!("cannot be used: {error}")))?,
        };
        spec.may_share_input &= !grant.direct;
        let remote = &mut spec.job.remote;
        remote.route = Route::Pool(Arc::new(ticket));
        (remote.launcher, remote.fanout) = (Launcher::Auto, u32::MAX);
        remote.prefix = remote.prefix.take().or_else(|| self.offer.prefix.clone());
        if self.offer.in_step {
            remote.liveness = FOR_EVER;
        }
        Ok(())
    }

    /// Waits until the job's agents are gone and its cores are free.
    pub(super) fn end(mut self, outcome: &Outcome) {
        let ranks = &outcome.ranks;
        let all_heard = !ranks.is_empty() && ranks.iter().all(|rank| rank.exit.is_some());
        let is_prompt = all_heard && outcome.status() != Exit::Signal(libc::SIGKILL as u8).status();
        let patience = if is_prompt { PARTING } else { SHORT_PARTING };
        let _ = self.line.stream.shutdown(Shutdown::Write);
        self.line.closes_within(patience);
    }
}

fn names_hosts(request: &Request) -> bool {
    let own = request.programs.iter();
    let mut lists = own
        .flat_map(|program| [&program.hosts, &program.hostfile])
        .chain([&request.hosts, &request.hostfile]);
    lists.any(|list| !list.is_empty())
}
