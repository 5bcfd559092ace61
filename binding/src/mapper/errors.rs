//! Says why a program does not fit: what was asked, what there is, and what would help.

use super::MapState;
use super::host_layout::HostLayout;
use super::map::Mapper;
use crate::plan::policy_rules::{Bind, Rules};
use crate::policy::Target;
use crate::text::counted;
use crate::topology::Span;
use crate::{Dialect, Error, Level};

/// Returns the ways to get more ranks bound.
fn cpu_remedy(rules: &Rules, layout: &HostLayout) -> String {
    let bind_to = format!("--{}bind-to", rules.option_prefix);
    let cpus = layout.allowed_count;
    match &rules.bind {
        // Overloading lets ranks share CPUs, but gives no rank the same CPU twice.
        _ if rules.cpus_per_rank > cpus => {
            let has_threads = rules.cpu_list.is_none()
                && rules.cpus_per_rank <= layout.topology.count(Level::Thread);
            let mut remedy = format!("lower the CPUs per rank to {cpus}");
            if has_threads {
                let prefix = rules.option_prefix;
                remedy += &format!(", or count hardware threads with --{prefix}map-by :HWTCPUS");
            }
            remedy
        }
        _ if rules.overload => "lower -n or the CPUs per rank".to_owned(),
        _ if rules.cpus_per_rank > 1 => {
            format!("lower -n or the CPUs per rank, or add {bind_to} :overload-allowed")
        }
        Bind::Object(unit) => {
            let level = unit.level.word();
            format!("lower -n, or use {bind_to} {level}:overload-allowed or {bind_to} none")
        }
        _ => format!("lower -n, list more CPUs, or add {bind_to} :overload-allowed"),
    }
}

impl MapState<'_> {
    /// Returns the error for a host on which bound ranks would share a CPU.
    pub(super) fn overload(&self, host: u32) -> Error {
        let (name, cpu) = (self.host_name(host), self.rules.cpu.noun());
        let ranks = counted(self.hosts[host as usize].ranks, "bound rank");
        let each = counted(self.rules.cpus_per_rank, cpu);
        let cpus = counted(self.layout(host).allowed_count, cpu);
        let asked = format!("{name} is to run {ranks} of {each} each");
        let found = format!("some would share one of its {cpus}");
        Error::unmet(asked, found, cpu_remedy(self.rules, self.layout(host)))
    }
}

impl Mapper<'_, '_> {
    pub(super) fn mapping_error(&self) -> Error {
        let (rules, count) = (self.rules, self.count);
        let placed = count - self.left;
        let ranks = counted(count + self.earlier(), "rank");
        let (asked, hosts) = (format!("the job asks for {ranks}"), self.describe_hosts());
        let pattern: Option<u64> = self.all().map(|at| self.pattern(at)).sum();
        let is_short = |at| {
            self.pattern(at)
                .is_none_or(|most| most > self.pattern_ranks(at).into())
        };
        let open = (self.all()).find(|&at| self.has_slot(at, true) && is_short(at));
        let free = self.all().map(|at| u64::from(self.free_slots(at)));
        let slots = placed + free.sum::<u64>();
        let bounded = !self.usages.iter().any(|usage| usage.may_exceed);
        let patterned = |most| {
            let found = format!("the ranks per host or object come to {most} on {hosts}");
            let mut remedy = "lower -n, add hosts, or raise the N of -N, -ppn or ppr:N".to_owned();
            if !rules.hosts_take_turns && !rules.target_named {
                remedy += "; with -ppn the extra ranks wrap around to the first host";
            }
            Error::unmet(&asked, found, remedy)
        };
        match (pattern, open) {
            (Some(most), _) if most < count => patterned(most),
            (_, Some(at)) if slots >= count || !bounded || self.free_slots(at) == 0 => {
                match self.has_gpus(at) {
                    true => self.too_few_cpus(at),
                    false => {
                        let gpus: usize = self.all().map(|at| self.layout(at).gpus.len()).sum();
                        let each = counted(rules.gpus_per_rank.unwrap_or(1), "GPU");
                        Error::unmet(
                            format!("{asked} of {each} each"),
                            format!("it has {} on {hosts}", counted(gpus, "GPU")),
                            "lower -n or --gpus-per-rank, or add --oversubscribe to share them",
                        )
                    }
                }
            }
            (Some(most), None) if self.all().all(|at| self.has_slot(at, true)) => patterned(most),
            _ => {
                let usable = if pattern.is_some() { placed } else { slots } + self.earlier();
                let remedy = match bounded {
                    true => "lower -n, give the hosts more slots, or add --oversubscribe",
                    false => "lower -n, or raise max_slots in the hostfile",
                };
                let found = format!("it can use only {} on {hosts}", counted(usable, "slot"));
                Error::unmet(asked, found, remedy)
            }
        }
    }

    /// Returns the error for a host that has a free slot but took no further rank.
    pub(super) fn too_few_cpus(&self, at: usize) -> Error {
        let (rules, layout) = (self.rules, self.layout(at));
        let (name, prefix) = (self.host_name(at), rules.option_prefix);
        let (each, cpu) = (rules.cpus_per_rank, rules.cpu.noun());
        let ranks = counted(self.count + self.earlier(), "bound rank");
        let asked = format!("the job asks for {ranks} of {} each", counted(each, cpu));
        let largest = layout.domain_sizes(rules).max().unwrap_or(0);
        // The noun names what a rank's CPUs must lie within, unless that is the whole host.
        let (limit, by_package) = match rules.target {
            Target::Object(level) => (Some(level.noun()), level == Level::Package),
            Target::Gpu => (Some("GPU's neighbourhood"), false),
            _ if each > 1 && !rules.cross_packages => (Some("package"), true),
            _ => (None, false),
        };
        let domain = limit.unwrap_or("host");
        if largest < each && layout.allowed_count >= each {
            let found = format!("no {domain} of {name} has more than {largest}");
            let topology = &layout.topology;
            let holds = |&package: &Span| topology.within(rules.cpu, package).len() >= each;
            let fits_package = topology.objects(Level::Package).iter().any(holds);
            let remedy = match rules.dialect {
                _ if fits_package && !by_package => {
                    format!("map by a larger object, as in --{prefix}map-by package:PE={each}")
                }
                Dialect::Prrte => "lower the CPUs per rank, or drop --dialect prrte".to_owned(),
                _ => format!("let ranks cross packages with --{prefix}map-by slot:PE={each}"),
            };
            return Error::unmet(asked, found, remedy);
        }
        let mut found = format!("{name} has {} for it", counted(layout.allowed_count, cpu));
        if limit.is_some() && largest > 1 && (each > 1 || rules.per_object.is_some()) {
            found += &format!(", at most {largest} in one {domain}");
        }
        if let placed @ 1.. = self.state.processes.len() {
            found += &format!(", and only {placed} can be placed");
        }
        Error::unmet(asked, found, cpu_remedy(rules, layout))
    }

    /// Returns the ranks that earlier programs have on these hosts.
    fn earlier(&self) -> u64 {
        let used: u64 = self.usages.iter().map(|usage| u64::from(usage.used)).sum();
        used - (self.count - self.left)
    }

    fn describe_hosts(&self) -> String {
        match &*self.usages {
            [only] => self.state.host_name(only.host).to_owned(),
            all => counted(all.len(), "host"),
        }
    }
}
