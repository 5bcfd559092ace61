//! Which hosts a list means: repeats merged, and names picked out of an enclosing list.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use crate::hosts::{Entry, Slots, relative_index};
use crate::text::{counted, nearest};
use crate::{Error, Host, HostList, Result};

/// A number of slots that may depend on the host's CPUs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Capacity {
    pub(crate) fixed: u32,
    pub(crate) per_cpu: u32,
    /// Whether someone stated it, which makes it a limit.
    pub(crate) stated: bool,
}

impl Capacity {
    const ONE_PER_CPU: Self = Self {
        fixed: 0,
        per_cpu: 1,
        stated: false,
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

impl From<Slots> for Capacity {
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
        }
    }
}

/// What holds for a host whichever program runs on it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Site {
    pub(crate) host: Host,
    /// `max_slots`, which nothing lifts.
    pub(crate) max_slots: Option<u32>,
    /// The slots that an enclosing list stated, which all programs share.
    pub(crate) ceiling: Option<u32>,
    /// The network card and port that its hostfile line names.
    pub(crate) nic: Option<(String, Option<u8>)>,
}

impl Site {
    /// Returns the most slots that all programs together may have here.
    pub(crate) fn slot_limit(&self) -> u32 {
        let limits = self.ceiling.into_iter().chain(self.max_slots);
        limits.min().unwrap_or(u32::MAX)
    }

    /// Takes over what a further mention adds.
    pub(crate) fn absorb(&mut self, other: &Self) {
        let lower = |a: Option<u32>, b: Option<u32>| a.into_iter().chain(b).min();
        self.max_slots = lower(self.max_slots, other.max_slots);
        self.ceiling = lower(self.ceiling, other.ceiling);
        self.host.user = self.host.user.take().or_else(|| other.host.user.clone());
        self.host.port = self.host.port.or(other.host.port);
        self.nic = self.nic.take().or_else(|| other.nic.clone());
    }
}

/// Where a list comes from, which decides what a bare name means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Allocation,
    Hostfile,
    Option,
    /// This machine, or the hosts of a rankfile.
    Implied,
}

fn unknown_host(name: &str, found: impl Into<String>, remedy: impl Into<String>) -> Error {
    Error::unmet(format!("the host {name} was asked for"), found, remedy)
}

/// Distinct hosts in the order of first mention.
#[derive(Clone, Debug)]
pub(crate) struct Roster<'a> {
    source: Source,
    local_host: &'a str,
    pub(crate) members: Vec<(Site, Capacity)>,
    /// Each mention, as a position in `members` and the slots that it gave.
    pub(crate) mentions: Vec<(u32, Slots)>,
    positions: HashMap<String, u32>,
    /// Names without their domain, where that leaves no doubt.
    short_positions: HashMap<String, Option<u32>>,
}

const LOCAL_KEY: &str = "localhost";

fn short_name(name: &str) -> Option<&str> {
    let (short, _) = name.split_once('.')?;
    name.parse::<IpAddr>().is_err().then_some(short)
}

/// One spelling for all that mean the same host. No name is looked up.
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

impl<'a> Roster<'a> {
    /// Merges a list. Within an `outer` one, it may only pick that one's hosts.
    pub(crate) fn new(
        list: &HostList,
        source: Source,
        outer: Option<&Self>,
        local_host: &'a str,
    ) -> Result<Self> {
        let mut roster = Self::empty(source, local_host);
        let is_excluded = |entry: &&Entry| entry.extras().excluded;
        let (excluded, included): (Vec<_>, Vec<_>) = list.entries.iter().partition(is_excluded);
        // What each member would have if its name stood alone.
        let mut defaults = Vec::new();
        for entry in &included {
            let (site, default) = roster.resolve(entry, outer)?;
            let at = roster.enrol(site) as usize;
            if at == defaults.len() {
                defaults.push(default);
            }
            roster.members[at].1.add(entry.slots.into());
            roster.mentions.push((at as u32, entry.slots));
        }
        for ((site, slots), default) in roster.members.iter_mut().zip(defaults) {
            if !slots.stated && slots.fixed == 1 {
                let most = site.max_slots.filter(|_| source == Source::Hostfile);
                *slots = most.map_or(default, |most| Slots::Stated(most).into());
            }
            slots.stated |= default.stated;
        }
        let whole = outer.filter(|_| included.is_empty()).unwrap_or(&roster);
        if excluded.is_empty() {
            return Ok(roster);
        }
        let found = excluded.iter().flat_map(|entry| whole.find(&entry.name));
        let unwanted: HashSet<u32> = found.collect();
        Ok(whole.retain(|at, _| !unwanted.contains(&(at as u32))))
    }

    fn empty(source: Source, local_host: &'a str) -> Self {
        Self {
            source,
            local_host,
            members: Vec::new(),
            mentions: Vec::new(),
            positions: HashMap::new(),
            short_positions: HashMap::new(),
        }
    }

    /// A copy with only some members.
    pub(crate) fn retain(&self, keep: impl Fn(usize, &Site) -> bool) -> Self {
        let mut kept = Self::empty(self.source, self.local_host);
        let mut moved = vec![None; self.members.len()];
        for (at, (site, slots)) in self.members.iter().enumerate() {
            if keep(at, site) {
                let to = kept.enrol(site.clone());
                kept.members[to as usize].1 = *slots;
                moved[at] = Some(to);
            }
        }
        let follow = |&(at, slots): &(u32, Slots)| Some((moved[at as usize]?, slots));
        kept.mentions = self.mentions.iter().filter_map(follow).collect();
        kept
    }

    fn resolve(&self, entry: &Entry, outer: Option<&Self>) -> Result<(Site, Capacity)> {
        let extras = entry.extras();
        let mut site = Site {
            host: Host {
                name: entry.name.clone(),
                user: extras.user.clone(),
                port: extras.port,
                local: false,
            },
            max_slots: extras.max_slots,
            ceiling: None,
            nic: extras.nic.clone(),
        };
        let Some(outer) = outer else {
            if relative_index(&entry.name).is_some() {
                let found = "there is no list of hosts to count in";
                let remedy = "give one with --hostfile, or name the host";
                return Err(unknown_host(&entry.name, found, remedy));
            }
            return Ok(match self.source {
                Source::Option => (site, Slots::Unstated.into()),
                _ => (site, Capacity::ONE_PER_CPU),
            });
        };
        let (enclosing, slots) = &outer.members[outer.find(&entry.name)? as usize];
        site.host.name.clone_from(&enclosing.host.name);
        site.ceiling = (slots.stated && slots.per_cpu == 0).then_some(slots.fixed);
        site.absorb(enclosing);
        Ok((site, *slots))
    }

    fn enrol(&mut self, mut site: Site) -> u32 {
        let key = key(&site.host.name, self.local_host);
        if let Some(&at) = self.positions.get(&key) {
            self.members[at as usize].0.absorb(&site);
            return at;
        }
        let at = self.members.len() as u32;
        if let Some(short) = short_name(&key) {
            let entry = self.short_positions.entry(short.to_owned());
            entry.and_modify(|taken| *taken = None).or_insert(Some(at));
        }
        site.host.local = key == LOCAL_KEY;
        self.positions.insert(key, at);
        self.members.push((site, Capacity::default()));
        at
    }

    /// The member that a name means, with or without its domain.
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
        const SHOWN: usize = 4;
        let (list, remedy) = match self.source {
            Source::Allocation => ("the allocation", "use only the hosts that were granted"),
            Source::Hostfile => ("the hostfile", "add it there"),
            Source::Option | Source::Implied => ("the list of hosts", "add it to -H"),
        };
        let names = || self.members.iter().map(|(site, _)| site.host.name.as_str());
        let mut shown = names().take(SHOWN).collect::<Vec<_>>().join(", ");
        if self.members.len() > SHOWN {
            shown += &format!(" and {}", counted(self.members.len() - SHOWN, "other"));
        }
        let remedy = match nearest(name, names().take(10_000)) {
            _ if relative_index(name).is_some() => "the first host is +n0".to_owned(),
            Some(near) if name.len() > 3 => format!("did you mean {near}? If not, {remedy}"),
            _ => remedy.to_owned(),
        };
        unknown_host(name, format!("{list} has only {shown}"), remedy)
    }
}
