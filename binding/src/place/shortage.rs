//! Says why a program does not fit: what was asked, what there is, and what would help.

use super::map::Mapper;
use crate::plan::rules::{Bind, Rules};
use crate::policy::Target;
use crate::text::counted;
use crate::topology::Span;
use crate::{Dialect, Error, Level};

/// The ways to get more ranks bound.
pub(super) fn cpu_remedy(rules: &Rules) -> String {
    match &rules.bind {
        _ if rules.cpus_per_rank > 1 => {
            "lower -n or the CPUs per rank, or add --bind-to :overload-allowed".to_owned()
        }
        Bind::Object(grain) => {
            format!(
                "lower -n, or use --bind-to {}:overload-allowed or --bind-to none",
                grain.level.word()
            )
        }
        _ => "lower -n, list more CPUs, or add --bind-to :overload-allowed".to_owned(),
    }
}

impl Mapper<'_, '_> {
    pub(super) fn shortage(&self) -> Error {
        let (rules, count) = (self.rules, self.count);
        let placed = count - self.left;
        let asked = format!(
            "the job asks for {}",
            counted(count + self.earlier(), "rank")
        );
        let pattern: Option<u64> = self.all().map(|at| self.pattern(at)).sum();
        let open = self
            .all()
            .find(|&at| self.has_slot(at, true) && self.is_short(at));
        let slots = placed
            + self
                .all()
                .map(|at| u64::from(self.free_slots(at)))
                .sum::<u64>();
        let bounded = !self.berths.iter().any(|berth| berth.may_exceed);
        let patterned = |most| {
            let found = format!(
                "the ranks per host or object come to {most} on {}",
                self.hosts()
            );
            let mut remedy = "lower -n, add hosts, or raise the N of -N, -ppn or ppr:N".to_owned();
            if rules.dialect == Dialect::Prun && rules.bind == Bind::Share && !rules.target_named {
                remedy += "; --dialect hydra goes round the hosts again";
            }
            Error::unmet(&asked, found, remedy)
        };
        match (pattern, open) {
            (Some(most), _) if most < count => patterned(most),
            (_, Some(at)) if slots >= count || !bounded => match self.has_gpus(at) {
                true => self.cpu_shortage(at),
                false => {
                    let gpus: usize = self.all().map(|at| self.shape(at).gpus.len()).sum();
                    let each = counted(rules.gpus_per_rank.unwrap_or(1), "GPU");
                    Error::unmet(
                        format!("{asked} of {each} each"),
                        format!("it has {} on {}", counted(gpus, "GPU"), self.hosts()),
                        "lower -n or --gpus-per-rank, or add --oversubscribe to share them",
                    )
                }
            },
            (Some(most), None) if self.all().all(|at| self.has_slot(at, true)) => patterned(most),
            _ => {
                let usable = if pattern.is_some() { placed } else { slots } + self.earlier();
                let remedy = match bounded {
                    true => "lower -n, give the hosts more slots, or add --oversubscribe",
                    false => "lower -n, or raise max_slots in the hostfile",
                };
                let found = format!(
                    "it can use only {} on {}",
                    counted(usable, "slot"),
                    self.hosts()
                );
                Error::unmet(asked, found, remedy)
            }
        }
    }

    /// Why a host with a free slot took no further rank.
    pub(super) fn cpu_shortage(&self, at: usize) -> Error {
        let (rules, shape) = (self.rules, self.shape(at));
        let name = &self.work.plan.hosts()[self.berths[at].host as usize].name;
        let (each, cpu) = (rules.cpus_per_rank, rules.cpu.noun());
        let ranks = counted(self.count + self.earlier(), "bound rank");
        let asked = format!("the job asks for {ranks} of {} each", counted(each, cpu));
        let largest = shape.pot_sizes(rules).max().unwrap_or(0);
        let pot = match rules.target {
            Target::Object(level) => level.noun(),
            Target::Gpu => "GPU's neighbourhood",
            _ if each > 1 && !rules.cross_packages => "package",
            _ => "host",
        };
        if largest < each && shape.allowed_count >= each {
            let found = format!("no {pot} of {name} has more than {largest}");
            let topology = &shape.topology;
            let holds = |&package: &Span| topology.within(rules.cpu, package).len() >= each;
            let fits_package = topology.objects(Level::Package).iter().any(holds);
            let remedy = match rules.dialect {
                _ if fits_package && pot != "package" => {
                    format!("map by a larger object, as in --map-by package:PE={each}")
                }
                Dialect::Prrte => "lower the CPUs per rank, or drop --dialect prrte".to_owned(),
                _ => format!("let ranks cross packages with --map-by slot:PE={each}"),
            };
            return Error::unmet(asked, found, remedy);
        }
        let mut found = format!("{name} has {} for it", counted(shape.allowed_count, cpu));
        if pot != "host" && largest > 1 && (each > 1 || rules.per_object.is_some()) {
            found += &format!(", at most {largest} in one {pot}");
        }
        if let placed @ 1.. = self.work.processes.len() {
            found += &format!(", and only {placed} can be placed");
        }
        Error::unmet(asked, found, cpu_remedy(rules))
    }

    /// Whether a host got less than its pattern, if there is one.
    fn is_short(&self, at: usize) -> bool {
        let ranks = match self.rules.bind {
            Bind::Share => self.work.hosts[self.berths[at].host as usize].ranks,
            _ => self.berths[at].taken,
        };
        self.pattern(at).is_none_or(|most| u64::from(ranks) < most)
    }

    /// The ranks that earlier programs have on these hosts.
    fn earlier(&self) -> u64 {
        let used: u64 = self.berths.iter().map(|berth| u64::from(berth.used)).sum();
        used - (self.count - self.left)
    }

    fn hosts(&self) -> String {
        match &*self.berths {
            [only] => self.work.plan.hosts()[only.host as usize].name.clone(),
            all => counted(all.len(), "host"),
        }
    }
}
