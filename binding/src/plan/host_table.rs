//! Turns a list into distinct hosts: it merges repeats, and picks names out of an enclosing list.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use crate::hostlist::{Entry, Slots, relative_index};
use crate::text::{counted, nearest};
use crate::{Error, Host, HostList, Result};

/// A number of slots that may depend on the host's CPUs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SlotCount {
    pub(crate) fixed: u32,
    pub(crate) per_cpu: u32,
    /// Whether someone stated the number, which makes it a limit.
    pub(crate) stated: bool,
    /// Whether that was only a batch scheduler, and not the user.
    pub(crate) by_scheduler: bool,
}

impl SlotCount {
    const ONE_PER_CPU: Self = Self {
        fixed: 0,
        per_cpu: 1,
        stated: false,
        by_scheduler: false,
    };

    pub(crate) fn on(self, cpus: usize) -> u32 {
        self.per_cpu
            .saturating_mul(cpus as u32)
            .saturating_add(self.fixed)
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.fixed = self.fixed.saturating_add(other.fixed);
        self.per_cpu = self.per_cpu.saturating_add(other.per_cpu);
        self.stated |= other.stated;
    }
}

impl From<Slots> for SlotCount {
    fn from(slots: Slots) -> Self {
        let (fixed, per_cpu) = match slots {
            Slots::Unstated => (1, 0),
            Slots::Stated(count) => (count, 0),
            Slots::PerCpu => (0, 1),
        };
        let stated = slots != Slots::Unstated;
        Self {
            fixed,
            per_cpu,
            stated,
            by_scheduler: false,
        }
    }
}

/// The login, limits and network card of a host, which hold for every program on it.
#[derive(Clone, Debug, Default)]
pub(crate) struct HostSpec {
    pub(crate) host: Host,
    /// The hostfile's `max_slots`, which no option lifts.
    pub(crate) max_slots: Option<u32>,
    /// The slots that an enclosing list stated, which all programs share.
    pub(crate) outer_slots: Option<u32>,
    /// The CPUs that a batch scheduler granted, or 0 if it does not say.
    pub(crate) granted_cpus: Option<u32>,
    /// The network card and port that the host's line in the hostfile names.
    pub(crate) nic: Option<(String, Option<u8>)>,
}

impl HostSpec {
    /// Returns the most slots that all programs together may have here.
    pub(crate) fn slot_limit(&self) -> u32 {
        let limits = self.outer_slots.into_iter().chain(self.max_slots);
        limits.min().unwrap_or(u32::MAX)
    }

    /// Takes over what a further mention adds.
    pub(crate) fn merge(&mut self, other: &Self) {
        let lower = |a: Option<u32>, b: Option<u32>| a.into_iter().chain(b).min();
        self.max_slots = lower(self.max_slots, other.max_slots);
        self.outer_slots = lower(self.outer_slots, other.outer_slots);
        self.granted_cpus = self.granted_cpus.max(other.granted_cpus);
        self.host.user = self.host.user.take().or_else(|| other.host.user.clone());
        self.host.port = self.host.port.or(other.host.port);
        self.nic = self.nic.take().or_else(|| other.nic.clone());
    }
}

/// The origin of a list, which decides what a bare name means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ListKind {
    Allocation,
    Hostfile,
    Option,
    /// This machine, or the hosts of a rankfile.
    Implied,
}

fn unknown_host(name: &str, found: impl Into<String>, remedy: impl Into<String>) -> Error {
    Error::unmet(format!("the host {name} was asked for"), found, remedy)
}

/// The distinct hosts of a list, in the order of first mention.
#[derive(Clone, Debug)]
pub(crate) struct HostTable<'a> {
    kind: ListKind,
    local_host: &'a str,
    pub(crate) members: Vec<(HostSpec, SlotCount)>,
    /// Each mention, as a position in `members` and the slots that it gave.
    pub(crate) mentions: Vec<(u32, Slots)>,
    positions: HashMap<String, u32>,
    /// The positions by name without the domain, where that leaves no doubt.
    short_positions: HashMap<String, Option<u32>>,
}

const LOCAL_KEY: &str = "localhost";

fn short_name(name: &str) -> Option<&str> {
    let (short, _) = name.split_once('.')?;
    name.parse::<IpAddr>().is_err().then_some(short)
}

/// Returns one spelling for all names that mean the same host. No name is looked up.
pub(crate) fn key(name: &str, local_host: &str) -> String {
    let same = |a: &str, b: &str| a.eq_ignore_ascii_case(b);
    let aliases = [local_host, "127.0.0.1", "::1"];
    let is_local = aliases.iter().any(|alias| same(name, alias))
        || short_name(name).is_some_and(|short| same(short, local_host))
        || short_name(local_host).is_some_and(|short| same(short, name));
    match is_local {
        true => LOCAL_KEY.to_owned(),
        false => name.to_ascii_lowercase(),
    }
}

impl<'a> HostTable<'a> {
    /// Merges a list. Within an `outer` one, it may only pick that one's hosts.
    pub(crate) fn new(
        list: &HostList,
        kind: ListKind,
        outer: Option<&Self>,
        local_host: &'a str,
    ) -> Result<Self> {
        let mut table = Self::empty(kind, local_host);
        let is_excluded = |entry: &&Entry| entry.extras().excluded;
        let (excluded, included): (Vec<_>, Vec<_>) = list.entries.iter().partition(is_excluded);
        // These are the slots that each member would have if its name stood alone.
        let mut defaults = Vec::new();
        for entry in &included {
            let (spec, default) = table.resolve(entry, outer)?;
            let at = table.insert(spec) as usize;
            if at == defaults.len() {
                defaults.push(default);
            }
            table.members[at].1.add(entry.slots.into());
            table.mentions.push((at as u32, entry.slots));
        }
        for ((spec, slots), default) in table.members.iter_mut().zip(defaults) {
            let by_scheduler = match kind {
                ListKind::Allocation => spec.granted_cpus.is_some(),
                _ => default.by_scheduler && !slots.stated,
            };
            if !slots.stated && slots.fixed == 1 {
                let most = spec.max_slots.filter(|_| kind == ListKind::Hostfile);
                *slots = most.map_or(default, |most| Slots::Stated(most).into());
            }
            slots.stated |= default.stated;
            slots.by_scheduler = by_scheduler;
        }
        let whole = outer.filter(|_| included.is_empty()).unwrap_or(&table);
        if excluded.is_empty() {
            return Ok(table);
        }
        let found = excluded.iter().flat_map(|entry| whole.find(&entry.name));
        let unwanted: HashSet<u32> = found.collect();
        Ok(whole.retain(|at, _| !unwanted.contains(&(at as u32))))
    }

    fn empty(kind: ListKind, local_host: &'a str) -> Self {
        Self {
            kind,
            local_host,
            members: Vec::new(),
            mentions: Vec::new(),
            positions: HashMap::new(),
            short_positions: HashMap::new(),
        }
    }

    /// Returns a copy with only some members.
    pub(crate) fn retain(&self, keep: impl Fn(usize, &HostSpec) -> bool) -> Self {
        let mut kept = Self::empty(self.kind, self.local_host);
        let mut moved = vec![None; self.members.len()];
        for (at, (spec, slots)) in self.members.iter().enumerate() {
            if keep(at, spec) {
                let to = kept.insert(spec.clone());
                kept.members[to as usize].1 = *slots;
                moved[at] = Some(to);
            }
        }
        let follow = |&(at, slots): &(u32, Slots)| Some((moved[at as usize]?, slots));
        kept.mentions = self.mentions.iter().filter_map(follow).collect();
        kept
    }

    fn resolve(&self, entry: &Entry, outer: Option<&Self>) -> Result<(HostSpec, SlotCount)> {
        let extras = entry.extras();
        let mut spec = HostSpec {
            host: Host {
                name: entry.name.clone(),
                user: extras.user.clone(),
                port: extras.port,
                local: false,
            },
            max_slots: extras.max_slots,
            outer_slots: None,
            granted_cpus: extras.granted_cpus,
            nic: extras.nic.clone(),
        };
        let Some(outer) = outer else {
            if relative_index(&entry.name).is_some() {
                let found = "there is no host list for it to refer to";
                let remedy = "give one with --hostfile, or name the host";
                return Err(unknown_host(&entry.name, found, remedy));
            }
            return Ok(match self.kind {
                ListKind::Option => (spec, Slots::Unstated.into()),
                _ => (spec, SlotCount::ONE_PER_CPU),
            });
        };
        let (enclosing, slots) = &outer.members[outer.find(&entry.name)? as usize];
        spec.host.name.clone_from(&enclosing.host.name);
        spec.outer_slots = (slots.stated && slots.per_cpu == 0).then_some(slots.fixed);
        spec.merge(enclosing);
        Ok((spec, *slots))
    }

    fn insert(&mut self, mut spec: HostSpec) -> u32 {
        let key = key(&spec.host.name, self.local_host);
        if let Some(&at) = self.positions.get(&key) {
            self.members[at as usize].0.merge(&spec);
            return at;
        }
        let at = self.members.len() as u32;
        if let Some(short) = short_name(&key) {
            let entry = self.short_positions.entry(short.to_owned());
            entry.and_modify(|taken| *taken = None).or_insert(Some(at));
        }
        spec.host.local = key == LOCAL_KEY;
        self.positions.insert(key, at);
        self.members.push((spec, SlotCount::default()));
        at
    }

    /// Returns the member that a name means, with or without its domain.
    pub(crate) fn find(&self, name: &str) -> Result<u32> {
        let key = key(name, self.local_host);
        let found = match relative_index(name) {
            Some(at) => (at < self.members.len()).then_some(at as u32),
            None => (self.positions.get(&key).copied())
                .or_else(|| self.positions.get(short_name(&key)?).copied())
                .or_else(|| *self.short_positions.get(&key)?),
        };
        found.ok_or_else(|| self.stranger(name))
    }

    fn stranger(&self, name: &str) -> Error {
        const MAX_SHOWN: usize = 4;
        let (list, remedy) = match self.kind {
            ListKind::Allocation => ("the allocation", "use only the hosts that were granted"),
            ListKind::Hostfile => ("the hostfile", "add it there"),
            ListKind::Option | ListKind::Implied => ("the list of hosts", "add it to -H"),
        };
        let names = || self.members.iter().map(|(spec, _)| spec.host.name.as_str());
        let mut shown = names().take(MAX_SHOWN).collect::<Vec<_>>().join(", ");
        if self.members.len() > MAX_SHOWN {
            shown += &format!(" and {}", counted(self.members.len() - MAX_SHOWN, "other"));
        }
        let remedy = match nearest(name, names().take(10_000)) {
            _ if relative_index(name).is_some() => "the first host is +n0".to_owned(),
            Some(near) if name.len() > 3 => format!("did you mean {near}? If not, {remedy}"),
            _ => remedy.to_owned(),
        };
        unknown_host(name, format!("{list} has only {shown}"), remedy)
    }
}
