//! Describes one job, and names its processes.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Error, Peer, RankMap};

/// PMIx counts the ranks of a node in 16 bits.
const MAX_LOCAL_RANKS: usize = u16::MAX as usize;
const MAX_NAME: usize = 200;
const SETTINGS: [&str; 5] = [
    "PATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "PMIX_MCA_gds",
    "I_MPI_PMI_LIBRARY",
];

/// Returns early with an [`Error::Invalid`].
macro_rules! invalid {
    ($text:literal) => {
        return Err(Error::Invalid(format!($text)))
    };
}

/// One job: what an MPI program sees as `MPI_COMM_WORLD`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Namespace {
    /// The job's name, which is the same on all nodes and [unguessable](Namespace::unique_name).
    pub name: String,
    /// The nodes' names, by node index. All namespaces of one server number the nodes alike;
    /// a node need not have ranks.
    pub hosts: Arc<[String]>,
    /// Each rank's node.
    pub ranks: RankMap,
    /// This node's index.
    pub node: u32,
    /// The programs, in rank order. Together they cover every rank.
    pub apps: Vec<App>,
    /// The number of ranks that the job's resources could hold. The default is the job's size.
    pub universe_size: u32,
    /// The OS indexes of the CPUs (`0-3,8`) of each of this node's ranks in ascending order, or
    /// `None` for an unbound rank. The list is empty if no rank is bound.
    pub cpus: Vec<Option<String>>,
    /// Whether this node's ranks outnumber its cores, and so should yield when idle.
    pub oversubscribed: bool,
    /// The name of each program's process set, without commas. The list may be empty.
    pub process_sets: Vec<String>,
    /// The rank that spawned this job.
    pub parent: Option<Peer>,
    /// The keys and values that the parent has put in the job's PMI store.
    pub inherited: Vec<(Vec<u8>, Vec<u8>)>,
    /// The number of ranks in all jobs that were started before this one, among its relatives.
    pub first_global_rank: u32,
    /// How often the job has been started before.
    pub restarts: u32,
    settings: Vec<(OsString, OsString)>,
}

/// One program of a job, run by consecutive ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct App {
    /// The number of its ranks. They follow those of the program before.
    pub ranks: u32,
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// The directory that its ranks start in.
    pub wdir: PathBuf,
}

impl Namespace {
    /// Describes a job of unbound ranks on a node that is not oversubscribed.
    pub fn new(
        name: String,
        hosts: impl Into<Arc<[String]>>,
        ranks: RankMap,
        node: u32,
        apps: Vec<App>,
    ) -> Self {
        Self {
            universe_size: ranks.size(),
            name,
            hosts: hosts.into(),
            ranks,
            node,
            apps,
            cpus: Vec::new(),
            oversubscribed: false,
            process_sets: Vec::new(),
            parent: None,
            inherited: Vec::new(),
            first_global_rank: 0,
            restarts: 0,
            settings: Vec::new(),
        }
    }

    /// Tells the server the variables that the ranks will get, where those differ from this
    /// process's own; later ones win. It keeps the few that bear on wire-up.
    pub fn note_environment<'a>(
        &mut self,
        variables: impl IntoIterator<Item = &'a (OsString, OsString)>,
    ) {
        let is_setting = |(name, _): &&(OsString, _)| SETTINGS.iter().any(|it| name == it);
        let settings = variables.into_iter().filter(is_setting);
        self.settings.extend(settings.cloned());
    }

    /// Returns the ranks' value for one of [`SETTINGS`].
    pub(crate) fn setting(&self, name: &str) -> Option<OsString> {
        debug_assert!(SETTINGS.contains(&name));
        let noted = self.settings.iter().rfind(|(noted, _)| noted == name);
        noted
            .map(|(_, value)| value.clone())
            .or_else(|| std::env::var_os(name))
    }

    /// Returns a name with 128 random bits, to be made once for a job and sent to all its nodes. Keep
    /// it out of argument lists, logs and file names that other users can read.
    pub fn unique_name() -> Result<String, Error> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes)
            .map_err(std::io::Error::from)
            .map_err(Error::io("get random bytes"))?;
        // Open MPI reads the number after the `@` as the job's local job id.
        Ok(format!("prun-{:032x}@1", u128::from_ne_bytes(bytes)))
    }

    /// Returns the name of the `number`-th job, from 1, that descends from the job called `first`.
    /// Open MPI tells up to 65,534 of them apart.
    pub fn spawned_name(first: &str, number: u32) -> String {
        format!("{}@{}", base_name(first), u64::from(number) + 1)
    }

    /// Returns the files that an MPI may create on this node outside the job's folders, and leave
    /// behind if its ranks are killed. The server removes them; a launcher that has a way to clean up
    /// after its own death should too.
    pub fn stray_files(&self) -> Vec<PathBuf> {
        // MPICH 5 names its segments after a 32-bit FNV-1a of the job's name, and the node.
        let fnv = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let world = self.name.bytes().fold(0x811c_9dc5, fnv);
        let first = self.ranks.ranks_on(self.node).next().unwrap_or(0);
        let earlier: HashSet<_> = (0..first).map(|rank| self.ranks.node_of(rank)).collect();
        let path = |kind| format!("/dev/shm/mpich_{kind}_{world:x}_{}", earlier.len()).into();
        ["shm", "vci"].map(path).into()
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.@".contains(&byte);
        if !(1..=MAX_NAME).contains(&self.name.len()) || !self.name.bytes().all(is_plain) {
            invalid!("its name must be 1 to {MAX_NAME} letters, digits or `-_.@`");
        }
        let is_bad = |name: &&String| name.is_empty() || name.contains([',', '\0']);
        if let Some(host) = self.hosts.iter().find(is_bad) {
            invalid!("{host:?} is not a host's name");
        }
        if let Some(set) = self.process_sets.iter().find(is_bad) {
            invalid!("{set:?} cannot name a process set");
        }
        if !self.process_sets.is_empty() && self.process_sets.len() != self.apps.len() {
            invalid!("some of its programs have no process set");
        }
        self.validate_ranks()
    }

    /// Makes the checks whose cost does not grow with the number of hosts.
    pub(crate) fn validate_ranks(&self) -> Result<(), Error> {
        let (size, hosts, lists) = (self.ranks.size(), self.hosts.len(), self.cpus.len());
        let counted: u64 = self.apps.iter().map(|app| u64::from(app.ranks)).sum();
        if size == 0 || counted != u64::from(size) {
            invalid!("its programs have {counted} ranks and its map has {size}");
        }
        let last = self.node.max(self.ranks.node_count() - 1);
        if last as usize >= hosts {
            invalid!("it uses node {last} but names {hosts} hosts");
        }
        let local = self.ranks.ranks_on(self.node);
        let local = local.take(MAX_LOCAL_RANKS + 1).count();
        if local > MAX_LOCAL_RANKS {
            invalid!("one node can have at most {MAX_LOCAL_RANKS} ranks");
        }
        if lists != 0 && lists != local {
            invalid!("it has {lists} CPU lists for {local} ranks");
        }
        Ok(())
    }
}

/// Returns what a job's name shares with those of its parent and its children.
pub(crate) fn base_name(name: &str) -> &str {
    name.rsplit_once('@')
        .map_or(name, |(base_name, _)| base_name)
}

/// A registered namespace. It has meaning only for the server that returned it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamespaceId(pub(crate) u32);

impl NamespaceId {
    /// Returns the process with this rank.
    pub fn rank(self, rank: u32) -> Process {
        Process {
            namespace: self,
            rank,
        }
    }
}

/// One rank of one namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Process {
    /// The process's job.
    pub namespace: NamespaceId,
    /// The process's rank in that job.
    pub rank: u32,
}

/// Says how far a rank has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// It has not connected. Ranks that have will wait for it.
    NeverJoined,
    /// It has connected and not finalised. Other ranks may be waiting for it.
    Joined,
    /// It has finalised as often as it has connected.
    Finalized,
}

/// Says what kind of library has connected for a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Client {
    /// It speaks PMIx, as Open MPI does.
    Pmix,
    /// It speaks PMI-1 or PMI-2, as MPICH and Intel MPI do.
    Pmi,
    /// It is prun's own transport, which needs no MPI.
    Transport,
}

/// Says what the launcher [tells](crate::Server::announce) a node's ranks, as a PMIx event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// A rank has ended, and the others live on. A collective that names it ends among them, with
    /// an error. There is no event for one that [ended well](Loss::is_orderly), or for a spawned
    /// rank that exited with 0 and never joined.
    ///
    /// All nodes must hear of losses in one order, and all nodes of a fence must get its answer on
    /// the same side of a loss. Both hold where the two come down one tree.
    RankLost(Process, Loss),
    /// All ranks of a job have ended, with this status.
    JobEnded(NamespaceId, i32),
    /// All ranks of a job have started. This and the next two are for a
    /// [tool that has started the launcher](crate::Tool::Launching).
    Launched(NamespaceId),
    /// They all wait for the tool to release them.
    ReadyForDebugger(NamespaceId),
    /// The launcher is about to exit with this status.
    LauncherEnded(i32),
}

/// Says how a rank was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    /// The rank's exit status, as a shell shows it.
    pub status: i32,
    /// Whether a signal killed it.
    pub signalled: bool,
    /// The stage that the rank had reached.
    pub stage: Stage,
}

impl Loss {
    /// Returns whether the rank finalised and exited with 0, and so has not failed.
    pub fn is_orderly(&self) -> bool {
        self.status == 0 && self.stage == Stage::Finalized
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contradictory_descriptions_are_refused() {
        type Damage = fn(&mut Namespace);
        let cases: [(Damage, &str); 7] = [
            (|spec| spec.name = "a b".into(), "its name"),
            (
                |spec| spec.hosts = ["a".into(), "a,b".into()].into(),
                "not a host's name",
            ),
            (
                |spec| spec.hosts = spec.hosts[..1].into(),
                "uses node 1 but names 1 hosts",
            ),
            (|spec| spec.node = 2, "uses node 2"),
            (|spec| spec.apps.clear(), "have 0 ranks and its map has 3"),
            (|spec| spec.cpus = vec![None], "1 CPU lists for 2 ranks"),
            (
                |spec| {
                    (spec.ranks, spec.apps[0].ranks) = ([0; 70_000].into_iter().collect(), 70_000)
                },
                "at most 65535",
            ),
        ];
        for (damage, expected) in cases {
            let mut spec = crate::tests::sample(&[0, 0, 1], 0).spec.clone();
            damage(&mut spec);
            let message = spec.validate().unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
