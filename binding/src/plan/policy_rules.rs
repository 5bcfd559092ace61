//! Makes one consistent set of rules from a request's options and its dialect's defaults.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::host_table::SlotCount;
use crate::policy::{BindTarget, Target, agree};
use crate::{
    BindTo, CpuList, CpuSet, DefaultSlots, Dialect, Error, Level, MapBy, MemoryPolicy, RankBy,
    Request, Result, limits,
};

/// The objects of one level, taken `group` at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ObjectGroup {
    pub(crate) level: Level,
    pub(crate) group: usize,
}

impl ObjectGroup {
    fn new(level: Level, group: Option<u32>) -> Self {
        let group = group.unwrap_or(1) as usize;
        Self { level, group }
    }
}

/// The CPUs that a process is bound to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Bind {
    None,
    /// The object around the CPU that the process claims.
    Object(ObjectGroup),
    /// The CPUs near the GPUs that the process is mapped to.
    NearGpus,
    /// An equal share of the host.
    Share,
    /// All of [`Rules::cpu_list`], or the entry at the process's own position.
    List {
        ordered: bool,
    },
    /// The CPUs on the rank's line of the rankfile.
    Rankfile,
    /// Hydra's binding, which goes round the `map` objects whatever is in use.
    Hydra {
        map: ObjectGroup,
        bind: ObjectGroup,
    },
    /// So many threads for each local rank, in the order of the kernel's numbers.
    KernelOrder(usize),
    User(Vec<CpuSet>),
}

#[derive(Clone, Debug)]
pub(crate) struct Rules {
    pub(crate) dialect: Dialect,
    pub(crate) target: Target,
    /// Whether the user named the target.
    pub(crate) target_named: bool,
    /// The number of objects of the target that count as one.
    pub(crate) group: usize,
    pub(crate) per_object: Option<u32>,
    pub(crate) per_host: Option<u32>,
    /// Whether `per_host` has the meaning of hydra's `-ppn`.
    pub(crate) hosts_take_turns: bool,
    /// Whether the job has more ranks than one such turn of each host holds.
    pub(crate) goes_round_again: bool,
    /// Whether the slots are a pool's or a running job's, which no count per host replaces.
    slots_are_shared: bool,
    pub(crate) span: bool,
    /// The objects that a host's ranks are spread over, where the target is no object.
    pub(crate) spread: Option<ObjectGroup>,
    /// Whether hosts are taken as hydra takes them, line by line and then from the start again.
    pub(crate) hydra_order: bool,
    pub(crate) file: Option<PathBuf>,
    pub(crate) rank_by: Option<RankBy>,
    pub(crate) bind: Bind,
    /// Whether the user asked for the binding, so that it may not be dropped.
    pub(crate) bind_named: bool,
    /// The kind of object that counts as a CPU: a core or a thread.
    pub(crate) cpu: Level,
    /// The kind of object that gives a slot to a host without stated slots.
    pub(crate) slot: Level,
    pub(crate) cpus_per_rank: usize,
    /// Whether `--bind-to none` made a count of CPUs void.
    count_dropped: bool,
    /// Whether the binding has no use for the `--depth` that was given.
    depth_dropped: bool,
    pub(crate) excluded_cpus: CpuSet,
    pub(crate) cpu_list: Option<CpuList>,
    /// Whether the list came from `--cpu-list` rather than from `pe-list`.
    list_is_option: bool,
    pub(crate) cross_packages: bool,
    pub(crate) overload: bool,

    pub(crate) oversubscribe: Option<bool>,
    pub(crate) no_local: bool,
    pub(crate) memory: Option<MemoryPolicy>,
    pub(crate) gpus_per_rank: Option<usize>,
    pub(crate) nearest_nic: bool,
    pub(crate) fixed_variables: Arc<BTreeSet<String>>,
    pub(crate) option_prefix: &'static str,
    /// The policies as given, for the defaults that depend on the job's size.
    asked: (MapBy, BindTo),
}

fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(message.into()))
}

/// Returns the `--map-by` value, with the options that have a spelling there folded in.
fn merged_map(request: &Request) -> Result<MapBy> {
    let mut map = request.map_by.clone();
    let counts = [
        ("ranks per host", request.ranks_per_host, limits::RANKS),
        ("CPUs per rank", request.cpus_per_rank, limits::CPUS),
        ("depth", request.depth, limits::CPUS),
        ("GPUs per rank", request.gpus_per_rank, limits::CPUS),
    ];
    for (what, count, limit) in counts {
        if let Some(count) = count.filter(|count| !(1..=limit).contains(count)) {
            let range = format!("from 1 to the limit of {limit}");
            return invalid(format!("the {what} must be {range}, not {count}"));
        }
    }
    if let Some(path) = &request.rankfile {
        let prefix = request.option_prefix;
        let clash = &format!("a rankfile and --{prefix}map-by both say where ranks go");
        if map.target == Some(Target::Slot) {
            map.target = None;
        }
        agree(&mut map.target, Target::Rankfile, clash)?;
        agree(&mut map.file, path.clone(), clash)?;
    }
    if let Some(count) = request.cpus_per_rank {
        let clash = "--cpus-per-rank and PE= differ";
        agree(&mut map.cpus_per_rank, count, clash)?;
    }
    if let Some(list) = &request.cpu_list {
        let clash = "--cpu-list and PE-LIST= differ";
        agree(&mut map.cpu_list, list.clone(), clash)?;
    }
    if let Some(allowed) = request.oversubscribe {
        let clash = "oversubscribing is both allowed and forbidden";
        agree(&mut map.oversubscribe, allowed, clash)?;
    }
    if request.hwthreads {
        let clash = "--use-hwthread-cpus and CORECPUS contradict each other";
        agree(&mut map.hwthreads, true, clash)?;
    }
    Ok(map)
}

/// Folds PALS's `--depth` into the policies, and returns false if the binding has no use for it.
fn apply_depth(depth: u32, map: &mut MapBy, bind: &mut BindTo) -> Result<bool> {
    let chooses_cpus = matches!(map.target, Some(Target::Object(_) | Target::Gpu))
        || map.cpus_per_rank.is_some()
        || map.cpu_list.is_some();
    let count = match bind.target {
        _ if map.target == Some(Target::Rankfile) => return Ok(false),
        BindTarget::Default if chooses_cpus => &mut map.cpus_per_rank,
        BindTarget::Default | BindTarget::KernelOrder => {
            bind.target = BindTarget::KernelOrder;
            &mut bind.group
        }
        BindTarget::Object(Level::Thread | Level::Core) => &mut bind.group,
        _ => return Ok(false),
    };
    agree(count, depth, "--depth and the CPUs per rank differ").map(|()| true)
}

/// Refuses options that make no sense together.
fn check_combination(request: &Request, map: &MapBy, bind: &BindTo) -> Result<()> {
    let from_file = matches!(map.target, Some(Target::Sequence | Target::Rankfile));
    let wide = map.cpus_per_rank.is_some_and(|count| count > 1);
    let names_cpus = map.cpus_per_rank.is_some() || map.cpu_list.is_some();
    let narrow = matches!(
        bind.target,
        BindTarget::Default | BindTarget::List | BindTarget::Object(Level::Thread | Level::Core)
    );
    let prefix = request.option_prefix;
    invalid(match map.target {
        Some(Target::Rankfile) if map.file.is_none() => {
            format!(
                "--{prefix}map-by rankfile needs a file; write --{prefix}map-by rankfile:FILE=PATH"
            )
        }
        Some(Target::Rankfile) if wide || map.cpu_list.is_some() => {
            "a rankfile names each rank's CPUs itself; drop the CPU count or list".into()
        }
        _ if map.file.is_some() && !from_file => {
            format!("FILE= goes only with --{prefix}map-by seq or rankfile")
        }
        _ if from_file && request.ranks_per_host.is_some() => {
            format!(
                "--{prefix}map-by seq and rankfiles name each rank's host; drop the ranks per host"
            )
        }
        _ if (map.ordered || bind.target == BindTarget::List) && map.cpu_list.is_none() => {
            format!(
                "ORDERED and binding to a list need a list of CPUs; write --{prefix}map-by pe-list=0,2,4:ORDERED"
            )
        }
        _ if !narrow && (wide || (names_cpus && request.dialect == Dialect::Prrte)) => {
            format!(
                "a count or list of CPUs needs --{prefix}bind-to core or hwthread; drop --{prefix}bind-to"
            )
        }
        _ => return Ok(()),
    })
}

impl Rules {
    pub(crate) fn new(request: &Request) -> Result<Self> {
        let mut map = merged_map(request)?;
        let mut bind = request.bind_to.clone().unwrap_or_default();
        let prefix = request.option_prefix;
        if bind.target == BindTarget::Gpu {
            let clash = format!("--{prefix}bind-to gpu and --{prefix}map-by both place ranks");
            agree(&mut map.target, Target::Gpu, &clash)?;
            bind.target = BindTarget::Default;
        }
        let depth_dropped = match request.depth {
            Some(depth) => !apply_depth(depth, &mut map, &mut bind)?,
            None => false,
        };
        let hydra_order = request.dialect == Dialect::Hydra
            && matches!(map.target, None | Some(Target::Object(_)))
            && (map.per_target, map.cpus_per_rank, request.gpus_per_rank) == (None, None, None)
            && (map.span, &map.cpu_list, request.rank_by) == (false, &None, None);
        if let BindTarget::Object(level @ (Level::Thread | Level::Core)) = bind.target
            && !hydra_order
            && let Some(count) = bind.group.take()
        {
            let clash = format!("--{prefix}bind-to and PE= give two CPU counts");
            agree(&mut map.cpus_per_rank, count, &clash)?;
            map.target = map.target.filter(|&target| target != Target::Object(level));
        }
        // Open MPI 4 takes `PE=n --bind-to none`, and runs a rank in every slot.
        let is_void =
            |_: &mut u32| bind.target == BindTarget::None && request.dialect != Dialect::Prrte;
        let count_dropped = map.cpus_per_rank.take_if(is_void).is_some();
        check_combination(request, &map, &bind)?;

        let mut per_host = request.ranks_per_host;
        if map.target == Some(Target::Node)
            && let Some(count) = map.per_target.take()
        {
            agree(&mut per_host, count, "-N and ppr:N:node differ")?;
            map.target = Some(Target::Slot);
        }
        let by_thread = map.target == Some(Target::Object(Level::Thread));
        let to_thread = bind.target == BindTarget::Object(Level::Thread)
            && map.target != Some(Target::Rankfile);
        let cpus_per_rank = map.cpus_per_rank.unwrap_or(1) as usize;
        let whole_cores = cpus_per_rank > 1 && bind.target == BindTarget::Object(Level::Core);
        let thread_slots =
            by_thread || map.hwthreads == Some(true) || (to_thread && map.target.is_none());
        let unit = |threads| if threads { Level::Thread } else { Level::Core };
        let mut rules = Self {
            dialect: request.dialect,
            target: Target::Slot,
            target_named: map.target.is_some(),
            group: map.group.unwrap_or(1) as usize,
            per_object: map.per_target,
            per_host,
            hosts_take_turns: request.hosts_take_turns && per_host.is_some(),
            goes_round_again: false,
            slots_are_shared: (request.allocation.entries.first())
                .is_some_and(|entry| entry.extras().granted_cpus.is_none()),
            span: map.span,
            spread: None,
            hydra_order,
            file: map.file.clone(),
            rank_by: request.rank_by,
            bind: Bind::None,
            bind_named: bind.target != BindTarget::Default
                || cpus_per_rank > 1
                || map.cpu_list.is_some(),
            cpu: unit((thread_slots || to_thread) && !whole_cores),
            slot: match request.default_slots {
                Some(DefaultSlots::Per(level)) => level,
                _ => unit(thread_slots),
            },
            cpus_per_rank,
            count_dropped,
            depth_dropped,
            excluded_cpus: request.excluded_cpus.clone(),
            cpu_list: map.cpu_list.clone(),
            list_is_option: request.cpu_list.is_some(),
            cross_packages: request.dialect == Dialect::Ompi4,
            overload: bind.overload == Some(true),

            oversubscribe: map.oversubscribe,
            no_local: map.no_local || request.no_local,
            memory: request.memory.clone(),
            gpus_per_rank: request.gpus_per_rank.map(|count| count as usize),
            nearest_nic: request.nearest_nic,
            fixed_variables: Arc::new(request.fixed_variables.iter().cloned().collect()),
            option_prefix: request.option_prefix,
            asked: (map, bind),
        };

        rules.apply_defaults(false);
        rules.check_ranking()?;
        Ok(rules)
    }

    /// Chooses the mapping and the binding. Open MPI has other defaults for up to `two_ranks`.
    fn apply_defaults(&mut self, two_ranks: bool) {
        let (map, bind) = &self.asked;
        self.target = map.target.unwrap_or_else(|| self.default_target(two_ranks));
        // `--cpu-list` beside an object only confines it, while `pe-list` alone is a policy.
        let follows_list = self.cpu_list.is_some()
            && self.cpus_per_rank == 1
            && !matches!(map.target, Some(Target::Object(_) | Target::Gpu))
            && (map.ordered
                || !self.list_is_option
                || !matches!(bind.target, BindTarget::Object(_)));
        self.bind = match &bind.target {
            BindTarget::User(sets) => Bind::User(sets.clone()),
            BindTarget::KernelOrder => Bind::KernelOrder(bind.group.unwrap_or(1) as usize),
            _ if follows_list => Bind::List {
                ordered: map.ordered || bind.ordered,
            },
            BindTarget::None => Bind::None,
            _ if self.target == Target::Rankfile => Bind::Rankfile,
            &BindTarget::Object(level) if self.hydra_order => {
                let bind = ObjectGroup::new(level, bind.group);
                let map = match map.target {
                    Some(Target::Object(level)) => ObjectGroup::new(level, map.group),
                    _ => bind,
                };
                Bind::Hydra { map, bind }
            }
            &BindTarget::Object(level) => Bind::Object(ObjectGroup::new(level, bind.group)),
            BindTarget::Default | BindTarget::List | BindTarget::Gpu => {
                self.default_bind(two_ranks)
            }
        };
        if !self.target_named && self.target != Target::Gpu {
            match self.bind {
                Bind::List { .. } => self.target = Target::Slot,
                Bind::Object(unit) if self.target == Target::Object(unit.level) => {
                    self.group = unit.group;
                }
                _ => {}
            }
        }
        self.spread = self.spread_objects();
    }

    /// Returns the objects to spread a host's ranks over, where the mapping only chooses hosts.
    fn spread_objects(&self) -> Option<ObjectGroup> {
        let map = &self.asked.0;
        // A plain `--map-by slot` fills one object before the next, as in PRRTE.
        let packs =
            !self.is_lenient() || (map.target == Some(Target::Slot) && self.per_host.is_none());
        match self.bind {
            _ if self.maps_to_objects() => None,
            Bind::Object(unit) if unit.level > Level::Core && (map.spread || !packs) => Some(unit),
            Bind::Object(_) if map.spread => Some(ObjectGroup::new(Level::Package, None)),
            _ => None,
        }
    }

    /// Returns whether the dialect is free of the limits of Open MPI's launchers.
    fn is_lenient(&self) -> bool {
        matches!(self.dialect, Dialect::Prun | Dialect::Hydra)
    }

    fn default_target(&self, two_ranks: bool) -> Target {
        let (map, bind) = &self.asked;
        let ompi4 = self.dialect == Dialect::Ompi4;
        match bind.target {
            _ if self.gpus_per_rank.is_some() => Target::Gpu,
            _ if self.per_host.is_some() || self.hydra_order => Target::Slot,
            _ if ompi4 && !two_ranks => Target::Object(Level::Numa),
            _ if self.cpus_per_rank > 1 => Target::Slot,
            _ if ompi4 => Target::Object(self.cpu),
            BindTarget::Object(level) => Target::Object(level),
            BindTarget::Default if self.dialect == Dialect::Prrte || map.span => {
                Target::Object(self.cpu)
            }
            _ => Target::Slot,
        }
    }

    fn default_bind(&self, two_ranks: bool) -> Bind {
        let map = &self.asked.0;
        let object = |level| Bind::Object(ObjectGroup::new(level, None));
        let follows_object = match self.dialect {
            Dialect::Ompi4 => self.target_named && self.per_object.is_none(),
            _ => self.target_named || self.dialect == Dialect::Prrte,
        };
        match (self.target, self.dialect) {
            _ if map.cpus_per_rank.is_some() => object(self.cpu),
            (Target::Gpu, _) => Bind::NearGpus,
            (_, Dialect::Hydra) => Bind::None,
            (Target::Object(level), _) if follows_object => {
                Bind::Object(ObjectGroup::new(level, map.group))
            }
            (_, Dialect::Prun) => Bind::Share,
            _ if two_ranks => object(self.cpu),
            _ => object(Level::Numa),
        }
    }

    fn check_ranking(&self) -> Result<()> {
        let needs_object = matches!(self.rank_by, Some(RankBy::Fill | RankBy::Span));
        let has_default_object = !self.target_named && self.bind == Bind::Share;
        if needs_object
            && !self.maps_to_objects()
            && !has_default_object
            && !self.hosts_are_listed()
        {
            let prefix = self.option_prefix;
            return invalid(format!(
                "--rank-by fill and span go through the objects that ranks are mapped to; \
                 add one, as in --{prefix}map-by package"
            ));
        }
        Ok(())
    }

    /// Returns the rules for a job of at most two ranks, where the dialect has others for it.
    pub(crate) fn for_two_ranks(&self) -> Option<Self> {
        let mut rules = self.clone();
        rules.apply_defaults(true);
        (rules.bind != self.bind || rules.target != self.target).then_some(rules)
    }

    /// Returns the rules as if `--gpus-per-rank` had been added to a binding policy of the user's.
    pub(crate) fn with_gpus_per_rank(&self, count: usize) -> Option<Self> {
        let is_open = self.gpus_per_rank.is_none() && !self.hosts_are_listed();
        (is_open && self.bind != Bind::Share).then(|| {
            let mut rules = self.clone();
            rules.gpus_per_rank = Some(count);
            rules.apply_defaults(false);
            rules
        })
    }

    /// Keeps only the rules that choose each rank's host by the hosts' slots.
    pub(crate) fn ignore_hardware(&mut self) {
        if !matches!(self.target, Target::Node | Target::Sequence) {
            self.target = Target::Slot;
        }
        (self.bind, self.cpus_per_rank, self.cpu_list) = (Bind::None, 1, None);
        (self.gpus_per_rank, self.nearest_nic, self.memory) = (None, false, None);
        self.spread = None;
    }

    /// Returns whether the user has chosen the CPUs by their numbers.
    pub(crate) fn names_cpus(&self) -> bool {
        self.cpu_list.is_some() || matches!(self.bind, Bind::Rankfile | Bind::User(_))
    }

    /// Returns the rules to fall back on when these run out of CPUs.
    pub(crate) fn relaxed(&self) -> Option<Self> {
        let lenient = self.is_lenient();
        let oversubscribe = self.oversubscribes();
        let mut rules = self.clone();
        if self.asked.1.if_supported && self.cpus_per_rank == 1 && self.cpu_list.is_none() {
            (rules.bind, rules.spread) = (Bind::None, None);
            if !self.target_named && self.target != Target::Gpu {
                rules.target = Target::Slot;
            }
            return Some(rules);
        }
        if self.cpus_per_rank > 1 {
            (rules.cross_packages, rules.spread) = (true, None);
            return lenient.then_some(rules);
        }
        rules.overload = match self.bind {
            Bind::List { ordered } => oversubscribe && !ordered,
            Bind::KernelOrder(_) => true,
            Bind::Object(_) if !self.bind_named => lenient || oversubscribe || !self.target_named,
            // Ranks that are bound to more than a core share its CPUs in any case.
            Bind::Object(unit) => lenient && unit.level > Level::L2,
            _ => false,
        };
        (rules.overload && !self.overload && !self.refuses_overload()).then_some(rules)
    }

    pub(crate) fn refuses_overload(&self) -> bool {
        self.asked.1.overload == Some(false)
    }

    /// Returns whether the user let bound ranks share CPUs.
    pub(crate) fn overload_named(&self) -> bool {
        self.asked.1.overload == Some(true)
    }

    /// Returns whether each rank's host follows from a list, whatever the hardware.
    pub(crate) fn hosts_are_listed(&self) -> bool {
        self.hydra_order
            || self.goes_round_again
            || matches!(self.target, Target::Sequence | Target::Rankfile)
    }

    /// Returns the ranks that each host takes in its turn, if `-ppn` lets the job go round again.
    pub(crate) fn turn(&self) -> Option<u32> {
        let fills_hosts = self.target != Target::Node && self.per_object.is_none() && !self.span;
        (self.per_host).filter(|_| self.hosts_take_turns && fills_hosts && !self.hydra_order)
    }

    /// Returns whether `-ppn` takes the place of these slots.
    pub(crate) fn replaces_slots(&self, slots: SlotCount) -> bool {
        let is_open = slots.on(1) > 0 && !self.slots_are_shared;
        self.hosts_take_turns && self.oversubscribe.is_none() && is_open
    }

    /// Returns whether a host may get more ranks than a batch scheduler has tasks there.
    pub(crate) fn may_exceed_tasks(&self) -> bool {
        self.dialect == Dialect::Prun && self.oversubscribe.is_none()
    }

    /// Returns whether a host may get more ranks than it has slots.
    pub(crate) fn may_exceed(&self, stated: bool) -> bool {
        self.oversubscribe.unwrap_or(match self.dialect {
            Dialect::Hydra => true,
            Dialect::Prun => !stated,
            Dialect::Prrte | Dialect::Ompi4 => false,
        })
    }

    /// Returns whether the user asked for oversubscription.
    pub(crate) fn oversubscribes(&self) -> bool {
        self.oversubscribe == Some(true)
    }

    pub(crate) fn maps_to_objects(&self) -> bool {
        matches!(self.target, Target::Object(_) | Target::Gpu)
    }

    pub(crate) fn uses_gpus(&self) -> bool {
        self.target == Target::Gpu || self.gpus_per_rank.is_some()
    }

    /// Returns remarks on options that have no effect under these rules.
    pub(crate) fn notes(&self) -> Vec<String> {
        let ordered = self.asked.0.ordered || self.asked.1.ordered;
        let wide = matches!(self.asked.1.target, BindTarget::Object(level) if level > Level::Core);
        let (prefix, mut notes) = (self.option_prefix, Vec::new());
        if self.count_dropped {
            notes.push(format!(
                "the CPUs per rank have no effect with --{prefix}bind-to none"
            ));
        }
        if self.depth_dropped {
            notes.push("--depth has no effect with this binding".into());
        }
        if wide && self.bind == Bind::Rankfile {
            notes.push(format!(
                "--{prefix}bind-to has no effect: the rankfile names each rank's CPUs"
            ));
        }
        if self.hosts_are_listed() && self.rank_by.is_some() {
            notes.push("--rank-by has no effect: the list of hosts gives the order".into());
        }
        if self.span && !self.maps_to_objects() {
            notes.push("SPAN has no effect on this mapping".into());
        }
        if self.asked.0.spread && self.spread.is_none() && self.bind != Bind::Share {
            notes.push("SPREAD has no effect on this mapping and binding".into());
        }
        if ordered && !matches!(self.bind, Bind::List { .. }) {
            notes.push("ORDERED has no effect together with an object or PE=".into());
        }
        if self.hydra_order && self.target_named && self.bind == Bind::None {
            notes.push("-map-by binds nothing in the hydra dialect; add -bind-to".into());
        }
        notes
    }
}
