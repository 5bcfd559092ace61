//! Gives each program (an app context, in MPI's words) its hosts, and each rank its host if listed.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::host_table::{HostSpec, HostTable, ListKind, SlotCount, key};
use super::policy_rules::Rules;
use crate::hostlist::Slots;
use crate::policy::Target;
use crate::rankfile::{Field, Rankfile};
use crate::text::counted;
use crate::{DefaultSlots, Dialect, Error, HostList, Program, Request, Result, limits};

/// A host of a [`HostSet`], with the slots that the set has there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Member {
    pub(crate) host: u32,
    pub(crate) slots: SlotCount,
}

/// The hosts of one or more programs, which share its slots.
pub(crate) type HostSet = Vec<Member>;

/// One program's part of a plan.
#[derive(Clone, Debug)]
pub(crate) struct AppContext {
    pub(crate) count: Option<u32>,
    pub(crate) host_set: usize,
    /// The position of each rank's host in the host set, where a list names the ranks' hosts.
    pub(crate) rank_hosts: Vec<u32>,
}

/// All hosts and programs of a job.
#[derive(Clone, Debug, Default)]
pub(crate) struct JobHosts {
    pub(crate) specs: Vec<HostSpec>,
    pub(crate) host_sets: Vec<HostSet>,
    pub(crate) apps: Vec<AppContext>,
}

pub(crate) fn check_rank_limit(ranks: u64) -> Result<()> {
    let limit = limits::RANKS;
    if ranks > u64::from(limit) {
        let message = format!("{ranks} ranks are beyond the limit of {limit}; lower -n");
        return Err(Error::Invalid(message));
    }
    Ok(())
}

/// The state of turning the programs' lists into host tables.
struct ListResolver<'a> {
    request: &'a Request,
    local_host: &'a str,
    allocation: Option<Rc<HostTable<'a>>>,
    hostfiles: FxHashMap<&'a HostList, Rc<HostTable<'a>>>,
    /// The same tables by address, so that a list that thousands of programs inherit is hashed
    /// once.
    by_address: FxHashMap<*const HostList, Rc<HostTable<'a>>>,
    /// The hosts to use when none is named.
    implied: (&'a HostList, ListKind),
}

impl<'a> ListResolver<'a> {
    /// Returns the `-H` and the hostfile that apply to a program.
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

    fn hostfile(&mut self, list: &'a HostList) -> Result<Rc<HostTable<'a>>> {
        if let Some(table) = self.by_address.get(&std::ptr::from_ref(list)) {
            return Ok(Rc::clone(table));
        }
        let outer = self.allocation.as_deref();
        let table = match self.hostfiles.get(list) {
            Some(table) => Rc::clone(table),
            None => Rc::new(HostTable::new(
                list,
                ListKind::Hostfile,
                outer,
                self.local_host,
            )?),
        };
        self.hostfiles.insert(list, Rc::clone(&table));
        self.by_address.insert(list, Rc::clone(&table));
        Ok(table)
    }

    fn table(&mut self, [hosts, hostfile]: [Option<&'a HostList>; 2]) -> Result<Rc<HostTable<'a>>> {
        let outer = match hostfile {
            Some(list) => Some(self.hostfile(list)?),
            None => self.allocation.clone(),
        };
        let (list, kind) = match (hosts, &outer) {
            (None, Some(outer)) => return Ok(Rc::clone(outer)),
            (None, None) => self.implied,
            (Some(list), _) => (list, ListKind::Option),
        };
        HostTable::new(list, kind, outer.as_deref(), self.local_host).map(Rc::new)
    }
}

impl JobHosts {
    /// Gives the programs their hosts. `sequence` is the file of `--map-by seq:FILE=`.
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
        let (implied, kind) = match (sequence, rankfile) {
            (Some(sequence), _) => (sequence.clone(), ListKind::Hostfile),
            (_, Some(rankfile)) => (rankfile.own_hosts(), ListKind::Implied),
            _ => (HostList::this_machine(local_host), ListKind::Implied),
        };
        let allocation =
            HostTable::new(&request.allocation, ListKind::Allocation, None, local_host)?;
        let mut lists = ListResolver {
            request,
            local_host,
            allocation: (!request.allocation.is_empty()).then(|| Rc::new(allocation)),
            hostfiles: FxHashMap::default(),
            by_address: FxHashMap::default(),
            implied: (&implied, kind),
        };

        let filler = [Program::default()];
        let programs = match &request.programs[..] {
            [] => &filler,
            programs => programs,
        };
        let mut job = Self::default();
        let mut positions = FxHashMap::default();
        let mut host_sets = FxHashMap::default();
        let mut tables = Vec::new();
        for program in programs {
            // Each `-H` brings slots of its own, while programs with one hostfile share its slots.
            let [hosts, hostfile] = lists.of(program, &programs[0]);
            let file = hostfile.map(|list| lists.hostfile(list)).transpose()?;
            let identity = (hosts.map(std::ptr::from_ref), file.as_ref().map(Rc::as_ptr));
            let host_set = *host_sets.entry(identity).or_insert(tables.len());
            if host_set == tables.len() {
                let table = usable(lists.table([hosts, hostfile])?, request, rules)?;
                job.add_host_set(&table, &mut positions, local_host)?;
                tables.push(table);
            }
            let (count, rank_hosts) = (program.count, Vec::new());
            job.apps.push(AppContext {
                count,
                host_set,
                rank_hosts,
            });
        }
        if let Some(DefaultSlots::Count(count)) = request.default_slots {
            let all = job.host_sets.iter_mut().flatten();
            for Member { slots, .. } in all.filter(|it| !it.slots.stated && it.slots.per_cpu > 0) {
                (slots.fixed, slots.per_cpu) = (count, 0);
            }
        }
        job.check_counts(rules)?;
        match rankfile {
            Some(rankfile) => job.follow_rankfile(rankfile, &tables)?,
            None if rules.target == Target::Sequence => job.follow_sequence(sequence, &tables)?,
            None if rules.hydra_order => job.follow_hydra(rules, &tables)?,
            None => {}
        }
        Ok(job)
    }

    /// Returns the number of ranks, if every program states its own.
    pub(crate) fn rank_count(&self) -> Option<u32> {
        self.apps.iter().map(|app| app.count).sum()
    }

    /// Lists each rank's host if `turn` ranks on every host are too few, so that the job has to go
    /// round the hosts again. Returns whether it did.
    pub(crate) fn go_round_again(&mut self, turn: u32) -> Result<bool> {
        let with_slots = |host_set: &HostSet| -> Vec<u32> {
            let members = (0..).zip(host_set).filter(|(_, it)| it.slots.on(1) > 0);
            members.map(|(at, _)| at).collect()
        };
        let members: Vec<_> = self.host_sets.iter().map(with_slots).collect();
        let turn = u64::from(turn);
        let round = |host_set: usize| members[host_set].len() as u64 * turn;
        let count = |app: &AppContext| app.count.map_or(round(app.host_set), u64::from);
        let mut ranks = vec![0; members.len()];
        (self.apps.iter()).for_each(|app| ranks[app.host_set] += count(app));
        if (0..ranks.len()).all(|host_set| ranks[host_set] <= round(host_set)) {
            return Ok(false);
        }
        if members.iter().any(Vec::is_empty) {
            return Err(no_slots());
        }
        check_rank_limit(ranks.iter().sum())?;
        ranks.fill(0);
        for app in &mut self.apps {
            let (members, first) = (&members[app.host_set], ranks[app.host_set]);
            ranks[app.host_set] += count(app);
            let member = |rank: u64| members[(rank / turn) as usize % members.len()];
            app.rank_hosts = (first..ranks[app.host_set]).map(member).collect();
        }
        Ok(true)
    }

    fn add_host_set(
        &mut self,
        table: &HostTable<'_>,
        positions: &mut FxHashMap<String, u32>,
        local_host: &str,
    ) -> Result<()> {
        let mut host_set = Vec::with_capacity(table.members.len());
        for &(ref spec, slots) in &table.members {
            let known = positions.entry(key(&spec.host.name, local_host));
            let at = *known.or_insert(self.specs.len() as u32);
            match self.specs.get_mut(at as usize) {
                Some(known) => known.merge(spec),
                None => self.specs.push(spec.clone()),
            }
            host_set.push(Member { host: at, slots });
        }
        self.host_sets.push(host_set);
        if self.specs.len() > limits::HOSTS as usize {
            let (count, limit) = (self.specs.len(), limits::HOSTS);
            let message = format!("{count} hosts are beyond the limit of {limit}");
            return Err(Error::Invalid(message));
        }
        Ok(())
    }

    /// Checks that among several programs, only one that has hosts to itself goes without a count.
    fn check_counts(&mut self, rules: &Rules) -> Result<()> {
        let several = self.apps.len() > 1;
        let mut users = vec![0_usize; self.host_sets.len()];
        self.apps.iter().for_each(|app| users[app.host_set] += 1);
        let last = self.apps.len();
        for (app, number) in self.apps.iter_mut().zip(1..) {
            let alone = users[app.host_set] == 1 && rules.dialect != Dialect::Prrte;
            let takes_rest = rules.hosts_are_listed() && number == last;
            match app.count {
                None if several && rules.dialect == Dialect::Hydra => app.count = Some(1),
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

    fn follow_rankfile(&mut self, rankfile: &Rankfile, tables: &[Rc<HostTable<'_>>]) -> Result<()> {
        let mut lines = rankfile.lines.iter();
        let mut members = vec![FxHashMap::default(); self.host_sets.len()];
        for app in &mut self.apps {
            let count = app.count.map_or(usize::MAX, |count| count as usize);
            for line in lines.by_ref().take(count) {
                let known = &mut members[app.host_set];
                if let Entry::Vacant(unknown) = known.entry(line.host) {
                    let entry = &rankfile.hosts[line.host as usize];
                    let in_file =
                        |error: Error| rankfile.error(line, Field::Host, error.to_string());
                    let member =
                        *unknown.insert(tables[app.host_set].find(&entry.name).map_err(in_file)?);
                    let host = self.host_sets[app.host_set][member as usize].host;
                    let user = &mut self.specs[host as usize].host.user;
                    *user = user.take().or_else(|| entry.extras().user.clone());
                }
                app.rank_hosts.push(known[&line.host]);
            }
        }
        Ok(())
    }

    fn follow_sequence(
        &mut self,
        file: Option<&HostList>,
        tables: &[Rc<HostTable<'_>>],
    ) -> Result<()> {
        let mut used = vec![0; self.host_sets.len()];
        for app in &mut self.apps {
            let table = &tables[app.host_set];
            let (used, lines) = match file {
                Some(file) => (&mut used[0], file.entries.len()),
                None => (&mut used[app.host_set], table.mentions.len()),
            };
            let rest = lines.saturating_sub(*used).max(1);
            let end = *used + app.count.map_or(rest, |count| count as usize);
            if end > lines {
                return Err(Error::unmet(
                    format!("{} were asked for in sequence", counted(end, "rank")),
                    format!("the hosts are listed for only {lines}"),
                    "list a host for each rank, or lower -n",
                ));
            }
            for line in std::mem::replace(used, end)..end {
                app.rank_hosts.push(match file {
                    Some(file) => table.find(&file.entries[line].name)?,
                    None => table.mentions[line].0,
                });
            }
        }
        Ok(())
    }

    fn follow_hydra(&mut self, rules: &Rules, tables: &[Rc<HostTable<'_>>]) -> Result<()> {
        let mut turns = Vec::new();
        for table in tables {
            let mentions = &table.mentions;
            if mentions.iter().any(|(_, slots)| *slots == Slots::PerCpu) {
                let message =
                    "hydra has no slot count '*'; write a number, or drop --dialect hydra";
                return Err(Error::Invalid(message.to_owned()));
            }
            let size = |slots: Slots| rules.per_host.unwrap_or(SlotCount::from(slots).fixed);
            let round: u64 = mentions.iter().map(|line| u64::from(size(line.1))).sum();
            // A cycle through lines that have no slots would never end.
            let lines = mentions.iter().take_while(move |_| round > 0).cycle();
            let ranks = move |&(at, slots): &_| std::iter::repeat_n(at, size(slots) as usize);
            turns.push((round, lines.flat_map(ranks)));
        }
        for app in &mut self.apps {
            let (round, ranks) = &mut turns[app.host_set];
            let count = app.count.map_or(*round, u64::from);
            check_rank_limit(count)?;
            app.rank_hosts.extend(ranks.take(count as usize));
            if app.rank_hosts.is_empty() {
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

/// Returns the hosts of a table that the job may use.
fn usable<'a>(
    mut table: Rc<HostTable<'a>>,
    request: &Request,
    rules: &Rules,
) -> Result<Rc<HostTable<'a>>> {
    let mut cause = "every host is excluded";
    if rules.no_local && !table.members.is_empty() {
        table = Rc::new(table.retain(|_, spec| !spec.host.local));
        cause = "--nolocal excludes the only host";
    }
    if !request.lost_hosts.is_empty() && !table.members.is_empty() {
        let lost = request.lost_hosts.iter().flat_map(|name| table.find(name));
        let lost: rustc_hash::FxHashSet<u32> = lost.collect();
        table = Rc::new(table.retain(|at, _| !lost.contains(&(at as u32))));
        cause = "every host is lost";
    }
    if table.members.is_empty() {
        let remedy = "name another with -H";
        return Err(Error::unmet("ranks were asked for", cause, remedy));
    }
    let Some(count) = &request.host_count else {
        return Ok(table);
    };
    let (fewest, most) = (*count.start() as usize, *count.end() as usize);
    if table.members.len() < fewest {
        return Err(Error::unmet(
            format!("at least {} were asked for", counted(fewest, "host")),
            format!("the job has only {}", table.members.len()),
            "name more with -H, or lower --nnodes",
        ));
    }
    Ok(Rc::new(table.retain(|at, _| at < most)))
}
