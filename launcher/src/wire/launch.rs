//! The order to start a job's ranks.
//!
//! Its size does not grow with the number of ranks where the layout is regular: the rank map is in
//! run-length blocks, and hosts that bind alike share one [`Layout`].

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use itertools::chain;
use prun_binding::Binding;
use prun_pmix_server::{Loss, Namespace, Peer, RankMap};
use serde::{Deserialize, Serialize};

use super::devices::Devices;
use super::limits::Limits;
use super::{JobId, Node};
use crate::{Accelerate, Output, Readers, TorchOptions};

pub(crate) type Variables = Vec<(OsString, OsString)>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(crate) id: JobId,
    pub(crate) job: Arc<JobInfo>,
    pub(crate) layouts: Vec<Arc<Layout>>,
    /// The receiver's nodes that have ranks, each with its index in `layouts`.
    pub(crate) shares: Vec<(Node, u32)>,
}

impl Launch {
    /// An order that has no nodes yet.
    pub(crate) fn new(id: JobId, job: &Arc<JobInfo>) -> Self {
        Self {
            id,
            job: job.clone(),
            layouts: Vec::new(),
            shares: Vec::new(),
        }
    }

    /// Adds a layout, and gives its index.
    pub(crate) fn add(&mut self, layout: &Arc<Layout>) -> u32 {
        self.layouts.push(layout.clone());
        self.layouts.len() as u32 - 1
    }

    /// The same order for some of its nodes, with only the layouts that they use.
    pub(crate) fn narrow(&self, shares: &[(Node, u32)]) -> Option<Self> {
        let (mut narrow, mut moved) = (Self::new(self.id, &self.job), HashMap::new());
        for &(node, old) in shares {
            let layout = self.layouts.get(old as usize)?;
            let new = *moved.entry(old).or_insert_with(|| narrow.add(layout));
            narrow.shares.push((node, new));
        }
        Some(narrow)
    }
}

/// A job, for nodes that have none of its ranks but whose own may meet them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RemoteJob {
    pub(crate) id: JobId,
    pub(crate) job: Arc<JobInfo>,
    /// This replaces the job's own list, which lacks the nodes that came later.
    pub(crate) hosts: Arc<[String]>,
    pub(crate) losses: BTreeMap<u32, Loss>,
}

/// What every node knows of a job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct JobInfo {
    /// Its PMIx namespace, which is a secret.
    pub(crate) name: String,
    pub(crate) hosts: Arc<[String]>,
    pub(crate) ranks: RankMap,
    pub(crate) universe_size: u32,
    pub(crate) apps: Vec<App>,
    /// The launching process's variables that may be forwarded.
    pub(crate) forwarded: Variables,
    /// The variables that the user set or exported for all programs.
    pub(crate) set: Variables,
    pub(crate) probe_answers: ProbeAnswers,
    pub(crate) search_path: Vec<PathBuf>,
    pub(crate) input: InputRoute,
    pub(crate) output: Output,
    pub(crate) report_bindings: bool,
    /// The hardware that any host has, unless the MPIs are to probe for all.
    pub(crate) devices: Option<Devices>,
    pub(crate) debug_options: DebugOptions,
    pub(crate) limits: Limits,
    /// Preloaded files, by their index.
    pub(crate) files: Vec<Preloaded>,
    /// This is `None` for the first job.
    pub(crate) lineage: Option<SpawnParent>,
    /// This is set if the ranks get torchrun's variables.
    pub(crate) torch: Option<TorchJob>,
}

/// What the nodes need to stand in for torchrun.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TorchJob {
    pub(crate) options: TorchOptions,
    /// The nodes that have ranks, by `GROUP_RANK`.
    pub(crate) nodes: Vec<Node>,
}

/// How the ranks' variables are changed for tools that tell from them which launcher is in use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProbeAnswers {
    /// A rank gets these unless it has a value of its own.
    pub(crate) defaults: Variables,
    pub(crate) withheld: Vec<OsString>,
}

/// Where a spawned job comes from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SpawnParent {
    pub(crate) parent: Peer,
    /// What the parent put in its PMI store.
    pub(crate) inherited: Vec<(Vec<u8>, Vec<u8>)>,
    /// The number of ranks in all earlier jobs.
    pub(crate) first_global_rank: u32,
}

impl JobInfo {
    /// Whether these are only one node's ranks of a job whose other nodes have their own launchers.
    /// They get no PMI or PMIx variables, by which a library would take them for the whole job.
    pub(crate) fn is_share(&self) -> bool {
        (self.torch.as_ref()).is_some_and(|torch| torch.options.share.is_some())
    }

    /// The index of the program that a rank runs.
    pub(crate) fn app_of(&self, rank: u32) -> Option<usize> {
        let index = self.apps.partition_point(|app| app.end <= rank);
        (index < self.apps.len()).then_some(index)
    }

    /// The job as one node's PMIx server knows it.
    pub(crate) fn namespace(&self, node: Node, layout: &Layout) -> Namespace {
        let firsts = chain([0], self.apps.iter().map(|app| app.end));
        let describe = |(app, first): (&App, u32)| prun_pmix_server::App {
            ranks: app.end.saturating_sub(first),
            argv: chain([app.program.clone().into()], app.args.clone()).collect(),
            wdir: app.directory.clone(),
        };
        let apps = self.apps.iter().zip(firsts).map(describe).collect();
        let (name, hosts, ranks) = (self.name.clone(), self.hosts.clone(), self.ranks.clone());
        let mut namespace = Namespace::new(name, hosts, ranks, node, apps);
        namespace.universe_size = self.universe_size;
        namespace.oversubscribed = layout.crowded;
        if let Some(lineage) = self.lineage.clone() {
            (namespace.parent, namespace.inherited) = (Some(lineage.parent), lineage.inherited);
            namespace.first_global_rank = lineage.first_global_rank;
        }
        let restarts = self
            .set
            .iter()
            .rfind(|(name, _)| name == "PRUN_RESTART_COUNT");
        let restarts = restarts.and_then(|(_, count)| count.to_str()?.parse().ok());
        namespace.restarts = restarts.unwrap_or(0);
        // Open MPI fails on a rank that is in no set, once there is one.
        if self.apps.iter().any(|app| app.process_set.is_some()) {
            let sets = self.apps.iter().map(|app| app.process_set.clone());
            let named = (0..)
                .zip(sets)
                .map(|(index, set)| set.unwrap_or(format!("prun://app/{index}")));
            namespace.process_sets = named.collect();
        }
        namespace.note_environment(self.forwarded.iter().chain(&self.set));
        let cpus = layout.bindings.iter().map(|binding| binding.cpus.as_ref());
        namespace.cpus = cpus.map(|cpus| cpus.map(ToString::to_string)).collect();
        namespace
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct App {
    /// One past its last rank; its first follows the previous program's last.
    pub(crate) end: u32,
    pub(crate) program: PathBuf,
    pub(crate) args: Vec<OsString>,
    /// The preloaded file that other hosts run in place of `program`.
    pub(crate) copy: Option<u32>,
    pub(crate) layer: Option<Layer>,
    pub(crate) directory: PathBuf,
    /// Patterns that choose among the forwarded variables.
    pub(crate) only: Option<Vec<OsString>>,
    pub(crate) set: Variables,
    pub(crate) process_set: Option<String>,
}

/// What the MPI layer is to do in a rank. By default nothing, and ranks then do not get it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LayerMode {
    pub(crate) accelerate: Accelerate,
    pub(crate) profile: bool,
}

/// The library that accelerates or times the MPI calls of one program's ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Layer {
    pub(crate) mode: LayerMode,
    pub(crate) path: PathBuf,
    /// The preloaded file, for hosts that have something else at `path`.
    pub(crate) copy: Option<u32>,
}

/// How closely the ranks are watched.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct DebugOptions {
    pub(crate) usage: bool,
    pub(crate) stop_on_exec: bool,
    /// Whether the first job's ranks alone are stopped in that way.
    pub(crate) hold_for_debugger: bool,
    pub(crate) backtrace: bool,
    /// The rank of the first job that runs under gdb.
    pub(crate) gdb: Option<u32>,
    /// The rows and columns of its terminal, if it is to have one.
    pub(crate) terminal: Option<(u16, u16)>,
}

/// How standard input reaches its readers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) enum InputRoute {
    #[default]
    Nowhere,
    /// This rank gets the descriptor that the head inherited.
    Direct(u32),
    /// These ranks get it in [`Feed::Input`](super::Feed::Input).
    Fed(Readers),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Preloaded {
    /// Its path on the launching host.
    pub(crate) source: PathBuf,
    /// Its path below the working directory.
    pub(crate) name: PathBuf,
    pub(crate) mode: u32,
    /// Programs stay in the agent's own folder.
    pub(crate) is_program: bool,
}

/// What differs between hosts.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// Each rank's binding, by local rank.
    pub(crate) bindings: Vec<Arc<Binding>>,
    pub(crate) crowded: bool,
    /// Interface choices and the like, for all its ranks.
    pub(crate) variables: Vec<(String, String)>,
    /// In a job for PyTorch, how many cores each rank has to itself, by local rank.
    pub(crate) cores: Vec<u32>,
    /// Whether ranks get `SLURM_PROCID` and its like, as if srun had started them.
    pub(crate) slurm: bool,
}
