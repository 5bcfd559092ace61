//! Gives each program its hosts, and where a list dictates it, each of its ranks.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::roster::{Capacity, Roster, Site, Source, key};
use super::rules::Rules;
use crate::hosts::Slots;
use crate::policy::Target;
use crate::rankfile::{Field, Rankfile};
use crate::text::counted;
use crate::{Dialect, Error, HostList, Program, Request, Result, limits};

/// A host of a [`Pool`], with the slots that the pool has there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Member {
    pub(crate) site: u32,
    pub(crate) slots: Capacity,
}

/// The hosts of one or more programs, which share its slots.
pub(crate) type Pool = Vec<Member>;

/// One program's part of a plan.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub(crate) count: Option<u32>,
    pub(crate) pool: usize,
    /// Each rank's position in the pool, when the rules are scripted.
    pub(crate) script: Vec<u32>,
}

/// All hosts and programs of a job.
#[derive(Clone, Debug, Default)]
pub(crate) struct Job {
    pub(crate) sites: Vec<Site>,
    pub(crate) pools: Vec<Pool>,
    pub(crate) tasks: Vec<Task>,
}

pub(crate) fn check_rank_limit(ranks: u64) -> Result<()> {
    let limit = limits::RANKS;
    if ranks > u64::from(limit) {
        let message = format!("{ranks} ranks are beyond the limit of {limit}; lower -n");
        return Err(Error::Invalid(message));
    }
    Ok(())
}

/// Turns the programs' lists into pools.
struct Lists<'a> {
    request: &'a Request,
    local_host: &'a str,
    allocation: Option<Rc<Roster<'a>>>,
    hostfiles: FxHashMap<&'a HostList, Rc<Roster<'a>>>,
    /// The same again, so that a list which thousands of programs inherit is hashed once.
    by_address: FxHashMap<*const HostList, Rc<Roster<'a>>>,
    /// The hosts when none is named.
    implied: (&'a HostList, Source),
}

impl<'a> Lists<'a> {
    /// The `-H` and the hostfile that apply to a program.
    fn of(&self, program: &'a Program, first: &'a Program) -> [Option<&'a HostList>; 2] {
        let given = |lists: &[&'a HostList]| lists.iter().copied().find(|list| !list.is_empty());
        let request = self.request;
        if program.hosts.is_empty() && program.hostfile.is_empty() {
            let hosts = given(&[&request.hosts, &first.hosts]);
            return [hosts, given(&[&request.hostfile, &first.hostfile])];
        }
        let inherited = given(&[&request.hosts]).filter(|_| std::ptr::eq(program, first));
        [
            given(&[&program.hosts]).or(inherited),
            given(&[&program.hostfile, &request.hostfile]),
        ]
    }

    fn hostfile(&mut self, list: &'a HostList) -> Result<Rc<Roster<'a>>> {
        if let Some(roster) = self.by_address.get(&std::ptr::from_ref(list)) {
            return Ok(Rc::clone(roster));
        }
        let outer = self.allocation.as_deref();
        let roster = match self.hostfiles.get(list) {
            Some(roster) => Rc::clone(roster),
            None => Rc::new(Roster::new(list, Source::Hostfile, outer, self.local_host)?),
        };
        self.hostfiles.insert(list, Rc::clone(&roster));
        self.by_address.insert(list, Rc::clone(&roster));
        Ok(roster)
    }

    fn roster(&mut self, [hosts, hostfile]: [Option<&'a HostList>; 2]) -> Result<Rc<Roster<'a>>> {
        let outer = match hostfile {
            Some(list) => Some(self.hostfile(list)?),
            None => self.allocation.clone(),
        };
        let (list, source) = match (hosts, &outer) {
            (None, Some(outer)) => return Ok(Rc::clone(outer)),
            (None, None) => self.implied,
            (Some(list), _) => (list, Source::Option),
        };
        Roster::new(list, source, outer.as_deref(), self.local_host).map(Rc::new)
    }
}

impl Job {
    /// `sequence` is the file of `--map-by seq:FILE=`.
    pub(crate) fn new(
        request: &Request,
        rules: &Rules,
        sequence: Option<&HostList>,
        rankfile: Option<&Rankfile>,
    ) -> Result<Self> {
        let local_host = match request.local_host.as_str() {
            "" => "localhost",
            name => name,
        };
        let (implied, source) = match (sequence, rankfile) {
            (Some(sequence), _) => (sequence.clone(), Source::Hostfile),
            (_, Some(rankfile)) => (rankfile.own_hosts(), Source::Implied),
            _ => (HostList::this_machine(local_host), Source::Implied),
        };
        let allocation = Roster::new(&request.allocation, Source::Allocation, None, local_host)?;
        let mut lists = Lists {
            request,
            local_host,
            allocation: (!request.allocation.is_empty()).then(|| Rc::new(allocation)),
            hostfiles: FxHashMap::default(),
            by_address: FxHashMap::default(),
            implied: (&implied, source),
        };

        let filler = [Program::default()];
        let programs = match &request.programs[..] {
            [] => &filler,
            programs => programs,
        };
        let mut job = Self::default();
        let mut sites = FxHashMap::default();
        let mut pools = FxHashMap::default();
        let mut rosters = Vec::new();
        for program in programs {
            // Each `-H` brings slots of its own, while programs that name one hostfile share its.
            let [hosts, hostfile] = lists.of(program, &programs[0]);
            let file = hostfile.map(|list| lists.hostfile(list)).transpose()?;
            let identity = (hosts.map(std::ptr::from_ref), file.as_ref().map(Rc::as_ptr));
            let pool = *pools.entry(identity).or_insert(rosters.len());
            if pool == rosters.len() {
                let roster = usable(lists.roster([hosts, hostfile])?, rules)?;
                job.add_pool(&roster, &mut sites, local_host)?;
                rosters.push(roster);
            }
            let (count, script) = (program.count, Vec::new());
            job.tasks.push(Task {
                count,
                pool,
                script,
            });
        }
        job.check_counts(rules)?;
        match rankfile {
            Some(rankfile) => job.follow_rankfile(rankfile, &rosters)?,
            None if rules.target == Target::Sequence => job.follow_sequence(sequence, &rosters)?,
            None if rules.hydra_order => job.follow_hydra(rules, &rosters)?,
            None => {}
        }
        Ok(job)
    }

    /// Returns the number of ranks, if every program states its own.
    pub(crate) fn rank_count(&self) -> Option<u32> {
        self.tasks.iter().map(|task| task.count).sum()
    }

    fn add_pool(
        &mut self,
        roster: &Roster<'_>,
        sites: &mut FxHashMap<String, u32>,
        local_host: &str,
    ) -> Result<()> {
        let mut pool = Vec::with_capacity(roster.members.len());
        for &(ref site, slots) in &roster.members {
            let known = sites.entry(key(&site.host.name, local_host));
            let at = *known.or_insert(self.sites.len() as u32);
            match self.sites.get_mut(at as usize) {
                Some(known) => known.absorb(site),
                None => self.sites.push(site.clone()),
            }
            pool.push(Member { site: at, slots });
        }
        self.pools.push(pool);
        if self.sites.len() > limits::HOSTS as usize {
            let (count, limit) = (self.sites.len(), limits::HOSTS);
            let message = format!("{count} hosts are beyond the limit of {limit}");
            return Err(Error::Invalid(message));
        }
        Ok(())
    }

    /// Among several programs, only one that has hosts to itself can go without a count.
    fn check_counts(&mut self, rules: &Rules) -> Result<()> {
        let several = self.tasks.len() > 1;
        let mut users = vec![0_usize; self.pools.len()];
        self.tasks.iter().for_each(|task| users[task.pool] += 1);
        let last = self.tasks.len();
        for (task, number) in self.tasks.iter_mut().zip(1..) {
            let alone = users[task.pool] == 1 && rules.dialect != Dialect::Prrte;
            let takes_rest = rules.is_scripted() && number == last;
            match task.count {
                None if several && rules.dialect == Dialect::Hydra => task.count = Some(1),
                None if several && !takes_rest && (!alone || rules.file.is_some()) => {
                    return Err(Error::Invalid(format!(
                        "program {number} of {last} has no count, so it would take every slot; \
                         give each program its own -n"
                    )));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn follow_rankfile(&mut self, rankfile: &Rankfile, rosters: &[Rc<Roster<'_>>]) -> Result<()> {
        let mut lines = rankfile.lines.iter();
        let mut members = vec![FxHashMap::default(); self.pools.len()];
        for task in &mut self.tasks {
            let count = task.count.map_or(usize::MAX, |count| count as usize);
            for line in lines.by_ref().take(count) {
                let known = &mut members[task.pool];
                if let Entry::Vacant(unknown) = known.entry(line.host) {
                    let entry = &rankfile.hosts[line.host as usize];
                    let in_file =
                        |error: Error| rankfile.error(line, Field::Host, error.to_string());
                    let member =
                        *unknown.insert(rosters[task.pool].find(&entry.name).map_err(in_file)?);
                    let site = self.pools[task.pool][member as usize].site;
                    let user = &mut self.sites[site as usize].host.user;
                    *user = user.take().or_else(|| entry.extras().user.clone());
                }
                task.script.push(known[&line.host]);
            }
        }
        Ok(())
    }

    fn follow_sequence(
        &mut self,
        file: Option<&HostList>,
        rosters: &[Rc<Roster<'_>>],
    ) -> Result<()> {
        let mut used = vec![0; self.pools.len()];
        for task in &mut self.tasks {
            let roster = &rosters[task.pool];
            let (used, lines) = match file {
                Some(file) => (&mut used[0], file.entries.len()),
                None => (&mut used[task.pool], roster.mentions.len()),
            };
            let rest = lines.saturating_sub(*used).max(1);
            let end = *used + task.count.map_or(rest, |count| count as usize);
            if end > lines {
                return Err(Error::unmet(
                    format!("{} were asked for in sequence", counted(end, "rank")),
                    format!("the hosts are listed for only {lines}"),
                    "list a host for each rank, or lower -n",
                ));
            }
            for line in std::mem::replace(used, end)..end {
                task.script.push(match file {
                    Some(file) => roster.find(&file.entries[line].name)?,
                    None => roster.mentions[line].0,
                });
            }
        }
        Ok(())
    }

    fn follow_hydra(&mut self, rules: &Rules, rosters: &[Rc<Roster<'_>>]) -> Result<()> {
        let mut turns = Vec::new();
        for roster in rosters {
            let mentions = &roster.mentions;
            if mentions.iter().any(|(_, slots)| *slots == Slots::PerCpu) {
                let message =
                    "hydra has no slot count '*'; write a number, or drop --dialect hydra";
                return Err(Error::Invalid(message.to_owned()));
            }
            let size = |slots: Slots| rules.per_host.unwrap_or(Capacity::from(slots).fixed);
            let lap: u64 = mentions.iter().map(|line| u64::from(size(line.1))).sum();
            // A cycle through lines that have no slots would never end.
            let lines = mentions.iter().take_while(move |_| lap > 0).cycle();
            let ranks = move |&(at, slots): &_| std::iter::repeat_n(at, size(slots) as usize);
            turns.push((lap, lines.flat_map(ranks)));
        }
        for task in &mut self.tasks {
            let (lap, ranks) = &mut turns[task.pool];
            let count = task.count.map_or(*lap, u64::from);
            check_rank_limit(count)?;
            task.script.extend(ranks.take(count as usize));
            if task.script.is_empty() {
                return Err(no_slots());
            }
        }
        Ok(())
    }
}

pub(crate) fn no_slots() -> Error {
    let remedy = "give a host some, as in -H n1:4";
    Error::unmet("ranks were asked for", "no host has a slot", remedy)
}

fn usable<'a>(mut roster: Rc<Roster<'a>>, rules: &Rules) -> Result<Rc<Roster<'a>>> {
    let mut cause = "every host is excluded";
    if rules.no_local && !roster.members.is_empty() {
        roster = Rc::new(roster.retain(|_, site| !site.host.local));
        cause = "--nolocal excludes the only host";
    }
    let error = || Error::unmet("ranks were asked for", cause, "name another with -H");
    (!roster.members.is_empty())
        .then_some(roster)
        .ok_or_else(error)
}
