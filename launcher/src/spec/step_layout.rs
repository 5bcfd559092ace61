//! Where Slurm has put the tasks of a step under the srun plugin, and how they are to be bound.
//!
//! Slurm's variables do not give the layout of a cyclic or arbitrary step, so its nodes report it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use prun_binding::{Binding, Host, HostList, Inventory, Placement, Request};

use crate::text::list;
use crate::wire::launch::LayerMode;
use crate::wire::step::NodeTasks;
use crate::{Failure, Job, Program};

/// Stands for each node in turn, so that the same note from many nodes is shown once.
const HOST: &str = "this-node";

/// The `--prun-*` options of srun.
#[derive(Clone, Debug, Default)]
pub(crate) struct StepPolicy {
    /// The mapping and binding for each node, unless Slurm's binding is to stay.
    request: Option<Request>,
    pub(crate) report: bool,
    pub(crate) layer: LayerMode,
    pub(crate) backtrace: bool,
}

impl StepPolicy {
    /// Reads the options' values, which are empty where they were not given.
    pub(crate) fn new(
        map_by: &str,
        bind_to: &str,
        report: bool,
        accelerate: &str,
        profile: &str,
        backtrace: &str,
    ) -> Result<Self, Failure> {
        fn parse<T: std::str::FromStr<Err: std::fmt::Display>>(
            option: &str,
            text: &str,
        ) -> Result<Option<T>, Failure> {
            let value = (!text.is_empty()).then(|| text.parse()).transpose();
            value.map_err(|why| Failure::request(format!("--prun-{option}: {why}")))
        }
        let mut request = Request::default();
        request.map_by = parse("map-by", map_by)?.unwrap_or_default();
        request.bind_to = parse("bind-to", bind_to)?;
        let target = map_by
            .split(':')
            .next()
            .unwrap_or_default()
            .trim()
            .to_ascii_lowercase();
        if ["node", "host", "board", "seq", "sequential", "rankfile"].contains(&target.as_str()) {
            return Err(Failure::request(format!(
                "--prun-map-by {target} cannot be used, because srun assigns the tasks to nodes; use srun's --distribution"
            )));
        }
        let mut job = Job::new(Vec::new(), Request::default());
        (job.set("mpi-profile", profile))
            .map_err(|error| Failure::request(format!("PRUN_MPI_PROFILE: {error}")))?;
        (job.set("backtrace", backtrace))
            .map_err(|error| Failure::request(format!("PRUN_BACKTRACE: {error}")))?;
        let policy = Self {
            backtrace: job.backtrace,
            request: (!map_by.is_empty() || !bind_to.is_empty()).then_some(request),
            report,
            layer: LayerMode {
                accelerate: parse(&format!("accelerate={accelerate}"), accelerate)?
                    .unwrap_or_default(),
                profile: job.mpi_profile,
            },
        };
        policy.plan(1).map_err(Failure::request)?;
        Ok(policy)
    }

    pub(crate) fn binds(&self) -> bool {
        self.request.is_some()
    }

    pub(crate) fn needs_devices(&self) -> bool {
        self.plan(1).is_ok_and(|plan| plan.needs_devices())
    }

    /// The plan for one node with this many tasks.
    fn plan(&self, tasks: usize) -> prun_binding::Result<prun_binding::Plan> {
        let mut request = self.request.clone().unwrap_or_default();
        if !self.binds() {
            (request.bind_to, request.oversubscribe) = (Some("none".parse()?), Some(true));
        }
        request.programs = vec![prun_binding::Program::with_count(tasks as u32)];
        (request.local_host, request.option_prefix) = (HOST.into(), "prun-");
        request.plan()
    }
}

#[derive(Debug)]
pub(crate) struct StepLayout {
    /// Each node's name and tasks, in the order of their first ranks.
    nodes: Vec<(String, NodeTasks)>,
    /// The first rank of each component, with a node of it.
    components: BTreeMap<u32, usize>,
    pub(crate) policy: StepPolicy,
}

impl StepLayout {
    /// Takes nodes in the order of their first ranks, and refuses tasks that do not make up one job.
    pub(crate) fn new(
        nodes: Vec<(String, NodeTasks)>,
        policy: StepPolicy,
    ) -> Result<Self, Failure> {
        let size = nodes.first().map_or(0, |(_, node)| node.size);
        let tasks = nodes.iter().flat_map(|(_, node)| &node.tasks);
        let mut ranks: Vec<_> = tasks.map(|&(rank, _)| rank).collect();
        ranks.sort_unstable();
        let components: BTreeMap<_, _> = (nodes.iter().map(|(_, node)| node.first))
            .zip(0..)
            .collect();
        let is_whole = |(_, node): &(_, NodeTasks)| !node.tasks.is_empty() && !node.argv.is_empty();
        if !ranks.into_iter().eq(0..size)
            || !nodes.iter().all(is_whole)
            || !components.contains_key(&0)
        {
            let last = size.saturating_sub(1);
            return Err(Failure::host(format!(
                "the tasks that the nodes report are not ranks 0 to {last}"
            )));
        }
        Ok(Self {
            nodes,
            components,
            policy,
        })
    }

    /// The variables in which rank 0 found its allocation.
    pub(crate) fn allocation(&self) -> &crate::wire::launch::Variables {
        &self.nodes[0].1.allocation
    }

    /// A program for each component.
    pub(super) fn programs(&self) -> Vec<Program> {
        let program = |&index: &usize| {
            let NodeTasks {
                argv, directory, ..
            } = &self.nodes[index].1;
            let mut program = Program::new(&argv[0]).with_args(&argv[1..]);
            program.directory = Some(directory.clone());
            program
        };
        self.components.values().map(program).collect()
    }

    /// Two components may share a node. Each has its own server there, so PMIx needs two names.
    pub(super) fn hosts(&self) -> Vec<Host> {
        let mut seen = HashMap::new();
        let host = |(name, _): &(String, _)| {
            let mut host = Host::default();
            host.name = match *seen
                .entry(name.clone())
                .and_modify(|count| *count += 1)
                .or_insert(0)
            {
                0 => name.clone(),
                count => format!("{name}+{count}"),
            };
            host
        };
        self.nodes.iter().map(host).collect()
    }

    /// The nodes with a slot for each task.
    pub(super) fn slots(&self) -> HostList {
        let mut slots = HostList::default();
        for (name, node) in &self.nodes {
            let _ = slots.push(name, Some(node.tasks.len() as u32));
        }
        slots
    }

    /// Binds each node's tasks within the CPUs that Slurm has granted the step there.
    pub(crate) fn place(&self, inventories: &[Inventory]) -> Result<Placement, Failure> {
        let (mut hosts, mut ranks, mut notes) =
            (Vec::new(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let mut whole = None;
        for (((name, node), host), inventory) in
            self.nodes.iter().zip(self.hosts()).zip(inventories)
        {
            let plan = self.policy.plan(node.tasks.len());
            let own = plan.and_then(|plan| plan.place(std::slice::from_ref(inventory)));
            let mut own = own.map_err(|why| Failure::request(format!("{name}: {why}")))?;
            let app = self.components.range(..node.first).count() as u32;
            for (mut placed, (rank, cpus)) in own.ranks.drain(..).zip(&node.tasks) {
                (placed.app, placed.host) = (app, hosts.len() as u32);
                if !self.policy.binds() {
                    let mut binding = Binding::default();
                    binding.cpus.clone_from(cpus);
                    placed.binding = Arc::new(binding);
                }
                ranks.push((*rank, placed));
            }
            let mut placed = own.hosts.remove(0);
            placed.ranks = node.tasks.iter().map(|&(rank, _)| rank).collect();
            placed.host = host;
            if self.policy.binds() {
                own.notes
                    .drain(..)
                    .for_each(|note| notes.entry(note).or_default().push(name));
            } else {
                placed.crowded = node.crowded;
            }
            hosts.push(placed);
            whole = Some(own);
        }
        let mut whole = whole.ok_or_else(|| Failure::host("the step has no tasks"))?;
        ranks.sort_unstable_by_key(|&(rank, _)| rank);
        (whole.hosts, whole.total_slots) = (hosts, ranks.len() as u32);
        whole.ranks = ranks.into_iter().map(|(_, placed)| placed).collect();
        whole.notes = notes
            .into_iter()
            .map(|(note, hosts)| format!("{}: {note}", list(hosts)))
            .collect();
        Ok(whole)
    }

    /// Each node's name as Slurm has it.
    pub(crate) fn names(&self) -> Vec<&str> {
        self.nodes.iter().map(|(name, _)| name.as_str()).collect()
    }
}
