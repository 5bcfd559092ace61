//! The description of one job, and the names of its processes.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::job::Job;
use crate::{Error, Peer, RankMap, Variable, environment};

/// PMIx counts the ranks of a node in 16 bits.
const MAX_LOCAL_RANKS: usize = u16::MAX as usize;
const MAX_NAME: usize = 200;
const SETTINGS: [&str; 4] = [
    "PATH",
    "LD_LIBRARY_PATH",
    "PMIX_MCA_gds",
    "I_MPI_PMI_LIBRARY",
];

/// One job: what an MPI program sees as `MPI_COMM_WORLD`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Namespace {
    /// The same on all nodes, and unguessable: see [`Namespace::unique_name`].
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
    /// How many ranks the job's resources could hold. At first, the job's size.
    pub universe_size: u32,
    /// For each of this node's ranks in ascending order, the OS indexes of the CPUs that it is
    /// bound to (`0-3,8`), or `None` if it is unbound. Empty if none is bound.
    pub cpus: Vec<Option<String>>,
    /// Whether this node's ranks outnumber its cores, and so should yield when idle.
    pub crowded: bool,
    /// The name of each program's process set, without commas. Empty if there are none.
    pub process_sets: Vec<String>,
    /// The rank that spawned this job.
    pub parent: Option<Peer>,
    /// The keys and values that the parent has put in the job's PMI store.
    pub inherited: Vec<(Vec<u8>, Vec<u8>)>,
    settings: Vec<(OsString, OsString)>,
}

/// One program of a job, run by consecutive ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct App {
    /// How many ranks run it. They follow those of the program before.
    pub ranks: u32,
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// The directory that its ranks start in.
    pub wdir: PathBuf,
}

impl Namespace {
    /// A job of unbound ranks on a node that is not crowded.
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
            crowded: false,
            process_sets: Vec::new(),
            parent: None,
            inherited: Vec::new(),
            settings: Vec::new(),
        }
    }

    /// Tells the server the variables that the ranks will get, where those differ from this
    /// process's own; later ones win. It keeps the few that bear on wire-up.
    pub fn note_environment<'a>(
        &mut self,
        variables: impl IntoIterator<Item = &'a (OsString, OsString)>,
    ) {
        let bears = |name: &OsString| SETTINGS.iter().any(|setting| name == setting);
        self.settings.extend(
            variables
                .into_iter()
                .filter(|(name, _)| bears(name))
                .cloned(),
        );
    }

    /// The ranks' value for one of [`SETTINGS`].
    pub(crate) fn setting(&self, name: &str) -> Option<OsString> {
        debug_assert!(SETTINGS.contains(&name));
        let noted = self.settings.iter().rfind(|(noted, _)| noted == name);
        noted
            .map(|(_, value)| value.clone())
            .or_else(|| std::env::var_os(name))
    }

    /// A name with 128 random bits, to be made once for a job and sent to all its nodes. Keep it
    /// out of argument lists, logs and file names that other users can read.
    pub fn unique_name() -> Result<String, Error> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes)
            .map_err(std::io::Error::from)
            .map_err(Error::io("get random bytes"))?;
        // Open MPI reads the number after the `@` as the job's place in its family.
        Ok(format!("prun-{:032x}@1", u128::from_ne_bytes(bytes)))
    }

    /// The name of the `number`-th job, from 1, that descends from the job called `first`. Open MPI
    /// tells up to 65,534 of them apart.
    pub fn spawned_name(first: &str, number: u32) -> String {
        format!("{}@{}", family(first), u64::from(number) + 1)
    }

    /// For each rank, those of its variables that need no running server, for showing what a launch
    /// would do. Empty if the description is invalid, or the rank is not on [this node](Self::node).
    #[doc(hidden)] // For prun's dry run.
    pub fn variables(&self) -> impl Fn(u32) -> Vec<Variable> + use<> {
        let job = (self.validate_ranks().ok()).map(|()| Job::new(NamespaceId(0), self.clone()));
        let common = job.as_ref().map(environment::for_node).unwrap_or_default();
        move |rank| match job
            .as_ref()
            .and_then(|job| Some((job, job.local_rank(rank)?)))
        {
            Some((job, local)) => {
                [common.clone(), environment::for_rank(job, rank, local)].concat()
            }
            None => Vec::new(),
        }
    }

    /// The files that an MPI may create on this node outside the job's folders, and leave behind
    /// if its ranks are killed. The server removes them; a launcher that has a way to clean up
    /// after its own death should too.
    #[doc(hidden)] // For prun's keeper; it rests on how MPICH names its files.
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
        let invalid = |text: String| Err(Error::Invalid(text));
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.@".contains(&byte);
        if self.name.is_empty() || self.name.len() > MAX_NAME || !self.name.bytes().all(plain) {
            return invalid(format!(
                "its name must be 1 to {MAX_NAME} letters, digits or `-_.@`"
            ));
        }
        if let Some(host) = self
            .hosts
            .iter()
            .find(|host| host.is_empty() || host.contains([',', '\0']))
        {
            return invalid(format!("{host:?} is not a host's name"));
        }
        let sets = &self.process_sets;
        if let Some(set) = sets
            .iter()
            .find(|set| set.is_empty() || set.contains([',', '\0']))
        {
            return invalid(format!("{set:?} cannot name a process set"));
        }
        if !sets.is_empty() && sets.len() != self.apps.len() {
            return invalid("some of its programs have no process set".into());
        }
        self.validate_ranks()
    }

    /// The checks whose cost does not grow with the number of hosts.
    fn validate_ranks(&self) -> Result<(), Error> {
        let invalid = |text: String| Err(Error::Invalid(text));
        let size = self.ranks.size();
        let counted: u64 = self.apps.iter().map(|app| u64::from(app.ranks)).sum();
        if size == 0 || counted != u64::from(size) {
            return invalid(format!(
                "its programs have {counted} ranks and its map has {size}"
            ));
        }
        let last = self.node.max(self.ranks.node_count() - 1);
        if last as usize >= self.hosts.len() {
            return invalid(format!(
                "it uses node {last} but names {} hosts",
                self.hosts.len()
            ));
        }
        let local = self
            .ranks
            .ranks_on(self.node)
            .take(MAX_LOCAL_RANKS + 1)
            .count();
        if local > MAX_LOCAL_RANKS {
            return invalid(format!("one node can have at most {MAX_LOCAL_RANKS} ranks"));
        }
        if !self.cpus.is_empty() && self.cpus.len() != local {
            return invalid(format!(
                "it has {} CPU lists for {local} ranks",
                self.cpus.len()
            ));
        }
        Ok(())
    }
}

/// What a job's name shares with those of its parent and its children.
pub(crate) fn family(name: &str) -> &str {
    name.rsplit_once('@').map_or(name, |(family, _)| family)
}

/// A registered namespace. It has meaning only for the server that returned it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamespaceId(pub(crate) u32);

impl NamespaceId {
    /// The process with this rank.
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
    /// Its job.
    pub namespace: NamespaceId,
    /// Its rank in that job.
    pub rank: u32,
}

/// How far a rank has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// It has not connected. Ranks that have will wait for it.
    NeverJoined,
    /// It has connected and not finalised. Other ranks may be waiting for it.
    Joined,
    /// It has finalised as often as it has connected.
    Finalized,
}

/// What the launcher [tells](crate::Server::announce) a node's ranks, as a PMIx event.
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
}

/// How a rank was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    /// Its exit status, as a shell shows it.
    pub status: i32,
    /// Whether a signal killed it.
    pub signalled: bool,
    /// How far it had come.
    pub stage: Stage,
}

impl Loss {
    /// Whether the rank finalised and exited with 0, and so has not failed.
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
            let mut spec = crate::job::sample(&[0, 0, 1], 0).spec.clone();
            damage(&mut spec);
            let message = spec.validate().unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
