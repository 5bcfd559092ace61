//! A placed job, and the order that launches it.

mod gpu_choice;
mod host_fit;
mod probe_answers;
mod torch;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use prun_binding::{Inventory, Placement};

use self::gpu_choice::GpuChoice;
use crate::network::{self, Choices};
use crate::spec::Spec;
use crate::startup::{Command, Skips};
use crate::text::counted;
use crate::variables::{self, Table};
use crate::wire::launch::{InputRoute, JobInfo, Launch, Layout};
use crate::wire::node_event::Network;
use crate::wire::{JobId, Node};
use crate::{Failure, Readers};

/// Where each rank runs, and what it is given.
#[derive(Clone)]
pub struct Plan {
    placement: Placement,
    cpus_per_rank: u32,
    job: Arc<JobInfo>,
    network: Choices,
    gpus: Arc<GpuChoice>,
    slurm: bool,
}

impl Plan {
    /// Without `networks` the hosts are imaginary, and no interface is chosen.
    pub(crate) fn new(
        spec: &Spec,
        inventories: &[Inventory],
        networks: Option<&[Network]>,
    ) -> Result<Self, Failure> {
        let mut cpus_per_rank = spec.request.resource_needs().cores_per_rank;
        let (mut placement, gpus) = match &spec.tasks {
            Some(tasks) => (tasks.place(inventories)?, GpuChoice::default()),
            None => {
                let mut inventories = Cow::Borrowed(inventories);
                let (mut gpus, notes) = GpuChoice::apply(spec, &mut inventories);
                let placement = match &spec.slots {
                    Some(slots) => slots.place(&spec.request, &inventories).map(|placed| {
                        cpus_per_rank = placed.cpus_per_rank;
                        placed.placement
                    }),
                    None => spec.request.place(&inventories),
                };
                let mut placement = placement.map_err(Failure::request)?;
                host_fit::check(&spec.job.placement, &placement)?;
                placement.notes.extend(notes);
                gpus.follow(&placement);
                (placement, gpus)
            }
        };
        let mut network = match (networks, &spec.tasks) {
            (Some(networks), Some(tasks)) => network::choose_for_step(&tasks.names(), networks),
            (Some(networks), None) => network::choose(spec, &placement, networks)?,
            (None, _) => Choices::default(),
        };
        if let Some(networks) = networks.filter(|_| spec.job.torch) {
            let store = torch::store_variables(spec, &mut placement, networks)?;
            (network.iter_mut()).for_each(|variables| variables.extend(store.clone()));
        }
        let is_wanted = |name: &OsString| !variables::is_host_specific(name) && spec.forwards(name);
        let forwarded = spec.environment.iter().filter(|(name, _)| is_wanted(name));
        let job = JobInfo {
            name: spec.name.clone(),
            universe_size: spec.job.universe_size.unwrap_or(placement.total_slots),
            forwarded: forwarded
                .map(|(name, value)| (name.clone(), value.clone()))
                .collect(),
            apps: spec.apps.clone(),
            set: spec.set.clone(),
            probe_answers: probe_answers::choose(spec, &placement, networks.unwrap_or_default()),
            search_path: spec.job.search_path.clone(),
            input: route_input(spec, &placement)?,
            output: spec.job.output,
            report_bindings: spec.job.report_bindings,
            devices: (networks.filter(|_| !spec.job.probe_all))
                .map(|networks| networks.iter().map(|it| it.devices).collect()),
            debug_options: spec.debug_options,
            limits: spec.limits(),
            files: spec.files.clone(),
            torch: (spec.job.torch).then(|| torch::describe(spec, &placement)),
            ..JobInfo::default()
        };
        Ok(Self {
            job: with_placement(job, &placement),
            placement,
            cpus_per_rank,
            network,
            gpus: Arc::new(gpus),
            slurm: spec.in_slurm,
        })
    }

    /// The plan of a job that a rank of this one, or of its descendants, has spawned.
    pub(crate) fn spawned(&self, placement: Placement, mut job: JobInfo, network: Choices) -> Self {
        job.torch = None;
        Self {
            job: with_placement(job, &placement),
            placement,
            cpus_per_rank: self.cpus_per_rank,
            network,
            gpus: self.gpus.clone(),
            slurm: self.slurm,
        }
    }

    /// Each rank's host and binding.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The variables that prun sets for a rank, by name. Left out are those that are only
    /// forwarded, and those that exist only once the job runs (ports, folders, its name).
    pub fn environment(&self, rank: u32) -> Vec<(OsString, OsString)> {
        if rank as usize >= self.placement.ranks.len() {
            return Vec::new();
        }
        let mut table = self.common_environment();
        let own = self.own_environments(&table)(rank);
        table.extend(own);
        table.into_iter().collect()
    }

    /// The variables that the user set for the whole job.
    #[doc(hidden)] // For the dry run.
    pub fn common_environment(&self) -> BTreeMap<OsString, OsString> {
        self.job.set.iter().cloned().collect()
    }

    /// For each rank, the part of its [`environment`](Self::environment) that adds to the
    /// [`common`](Self::common_environment) one or overrides it. Ranks of one host are quick in a row.
    #[doc(hidden)] // For the dry run.
    pub fn own_environments(
        &self,
        common: &BTreeMap<OsString, OsString>,
    ) -> impl FnMut(u32) -> BTreeMap<OsString, OsString> {
        let mut last: Option<(Node, Layout, _)> = None;
        move |rank| {
            let Some(placed) = self.placement.ranks.get(rank as usize) else {
                return Table::new();
            };
            last.take_if(|(host, ..)| *host != placed.host);
            let (_, layout, wire_up) = last.get_or_insert_with(|| {
                let layout = self.layout(placed.host);
                let wire_up = self.job.namespace(placed.host, &layout).variables();
                (placed.host, layout, wire_up)
            });
            let app = &self.job.apps[placed.app as usize];
            let is_unset = |name: &String| !common.contains_key(OsStr::new(name));
            let chosen = layout.variables.iter().filter(|(name, _)| is_unset(name));
            let mut table = chosen
                .map(|(name, value)| (name.into(), value.into()))
                .collect();
            variables::add_above_job(&mut table, &self.job, app, layout);
            let local_rank = placed.local_rank as usize;
            table.extend(variables::for_rank(layout, rank, local_rank));
            let mut known: Table = variables::forwarded(&self.job, app).collect();
            if !self.job.is_share() {
                let mut wire_up = wire_up(rank);
                wire_up.retain(|variable| variable.forced || is_unset(&variable.name));
                variables::add_wire_up(&mut table, &known, wire_up);
            }
            if self.job.torch.is_some() {
                known.extend(common.clone().into_iter().chain(table.clone()));
                let (node, mut own) = ((placed.host, &*layout), Table::new());
                let rank = (rank, local_rank);
                // A rank that lacks a GPU is refused by its host, which knows its own list.
                let _ = variables::torch::add_for_rank(&mut own, &known, &self.job, node, rank);
                table.extend(own);
            }
            table
        }
    }

    /// What the MPI of this program would skip at its start and why, and the variables that do it.
    /// This reads the files of this host, where the ranks' agents read their own.
    #[doc(hidden)] // For the dry run.
    pub fn skipped_probes(&self, program: usize) -> (Vec<String>, BTreeMap<OsString, OsString>) {
        let (Some(app), Some(devices)) = (self.job.apps.get(program), self.job.devices) else {
            return Default::default();
        };
        let mut table = variables::of_this_process();
        table.retain(|name, _| name == "PATH" || variables::is_host_specific(name));
        table.extend(variables::forwarded(&self.job, app));
        table.extend(self.job.set.iter().chain(&app.set).cloned());
        let command = Command::of(&self.job, app, &app.program, &table);
        let skips = Skips::choose(&command, || devices, None);
        (skips.explanation, skips.variables)
    }

    /// Lines that the user should read. A running job also sends them as events.
    pub fn notes(&self) -> &[String] {
        &self.placement.notes
    }

    /// The CPUs that each rank of the first job has to itself, beside spawned ranks.
    pub(crate) fn cpus_per_rank(&self) -> u32 {
        self.cpus_per_rank
    }

    pub(crate) fn job(&self) -> &Arc<JobInfo> {
        &self.job
    }

    /// The nodes that have ranks.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = Node> {
        (0..)
            .zip(&self.placement.hosts)
            .filter(|(_, host)| !host.ranks.is_empty())
            .map(|(node, _)| node)
    }

    fn layout(&self, node: Node) -> Layout {
        let host = &self.placement.hosts[node as usize];
        let interfaces = self.network.get(node as usize).into_iter().flatten();
        let binding = |&rank: &u32| self.placement.ranks[rank as usize].binding.clone();
        let gpus = self.gpus.variables(node);
        let for_torch = self.job.torch.iter();
        let defaults = for_torch.clone().flat_map(|_| variables::torch::DEFAULTS);
        let defaults = defaults.map(|(name, value)| (name.into(), value.into()));
        Layout {
            bindings: host.ranks.iter().map(binding).collect(),
            crowded: host.crowded,
            variables: interfaces.cloned().chain(gpus).chain(defaults).collect(),
            cores: for_torch
                .flat_map(|_| torch::cores(&self.placement, host))
                .collect(),
            slurm: self.slurm,
        }
    }

    pub(crate) fn launch(&self, id: JobId) -> Launch {
        let (mut launch, mut known) = (Launch::new(id, &self.job), HashMap::new());
        for node in self.nodes() {
            let entry = known.entry(Arc::new(self.layout(node)));
            let index = *entry.or_insert_with_key(|layout| launch.add(layout));
            launch.shares.push((node, index));
        }
        launch
    }
}

/// The job's name and variables are secrets, and stay out of logs.
impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Plan")
            .field("placement", &self.placement)
            .finish_non_exhaustive()
    }
}

/// Adds to a job what its placement says of its hosts and ranks.
fn with_placement(mut job: JobInfo, placement: &Placement) -> Arc<JobInfo> {
    let Placement { hosts, ranks, .. } = placement;
    job.hosts = hosts.iter().map(|it| it.host.name.clone()).collect();
    job.ranks = ranks.iter().map(|rank| rank.host).collect();
    job.universe_size = job.universe_size.max(ranks.len() as u32);
    for (index, app) in (0..).zip(&mut job.apps) {
        app.end = ranks.partition_point(|rank| rank.app <= index) as u32;
    }
    Arc::new(job)
}

fn route_input(spec: &Spec, placement: &Placement) -> Result<InputRoute, Failure> {
    let input = &spec.job.input;
    let size = placement.ranks.len();
    let ranks = match &input.readers {
        Readers::All if size == 1 => &[0][..],
        Readers::All if input.source.is_some() => return Ok(InputRoute::Fed(Readers::All)),
        Readers::All => &[],
        Readers::Ranks(ranks) => ranks,
    };
    if let Some(rank) = ranks.iter().find(|&&rank| rank as usize >= size) {
        let task = match spec.job.gdb {
            Some(_) => "run under gdb",
            None => "read standard input",
        };
        return Err(Failure::request(format!(
            "there is no rank {rank} to {task}: the job has {}, numbered from 0",
            counted(size, "rank")
        )));
    }
    Ok(match *ranks {
        _ if input.source.is_none() || ranks.is_empty() => InputRoute::Nowhere,
        [rank] if spec.may_share_input && placement.ranks[rank as usize].host == spec.head() => {
            InputRoute::Direct(rank)
        }
        _ => InputRoute::Fed(Readers::Ranks(ranks.into())),
    })
}
