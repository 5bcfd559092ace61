//! What the doctor asks of all agents, and what each answers.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::wire::Node;
use crate::wire::launch::{App, Variables};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Question {
    /// The number comes back, so that a late answer is not taken for the next.
    Time(u32),
    /// Each of these nodes is to open a port on its address.
    Listen(Arc<BTreeMap<Node, IpAddr>>),
    Facts(Arc<Brief>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Brief {
    /// Where a host would have prun, in the order in which a login tries.
    pub(crate) installed: Vec<PathBuf>,
    pub(crate) program: Option<App>,
    pub(crate) search_path: Vec<PathBuf>,
    /// What ranks would get on top of their host's variables.
    pub(crate) variables: Variables,
    /// The port that each of these nodes is to call.
    pub(crate) calls: BTreeMap<Node, SocketAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// Since 1970.
    Time(u32, Duration),
    Listening(Option<u16>),
    /// Or what the host was stuck at.
    Facts(Result<Box<Facts>, String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub(crate) agent: PathBuf,
    /// If the agent is a copy that was sent: the prun that is installed, if any.
    pub(crate) passed_over: Option<Option<OtherPrun>>,
    pub(crate) on_path: OnPath,
    /// The distribution, the C library and the architecture.
    pub(crate) system: String,
    pub(crate) kernel: String,
    pub(crate) pmix: Result<String, String>,
    pub(crate) program: Option<Linkage>,
    /// Soft and hard, as ranks get them.
    pub(crate) open_files: (u64, u64),
    /// The soft limit.
    pub(crate) locked_memory: u64,
    /// Why the call to the next host failed.
    pub(crate) call: Option<String>,
    /// Whether the host's own name leads only to its loopback interface.
    pub(crate) name_is_loopback: bool,
    pub(crate) rdma: Rdma,
    /// None without srun.
    pub(crate) slurm: Option<Slurm>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OtherPrun {
    pub(crate) path: PathBuf,
    /// The first line of its `--version`.
    pub(crate) says: String,
}

/// What the name `prun` leads to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum OnPath {
    Nothing,
    Ours(PathBuf),
    Other(OtherPrun),
}

/// What the loader makes of the program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Linkage {
    Missing(String),
    Script,
    /// Why its libraries cannot be listed.
    Opaque(String),
    /// The libraries, or versions of them, that are not found.
    Broken(Vec<String>),
    NoMpi,
    /// Each MPI library with what it says of itself.
    Mpi(Vec<(PathBuf, String)>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Rdma {
    pub(crate) ports: Vec<Port>,
    /// Why no device file can be used.
    pub(crate) closed: Option<String>,
    pub(crate) has_library: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Port {
    /// Such as `mlx5_0:1`.
    pub(crate) name: String,
    /// Such as `ACTIVE`.
    pub(crate) state: String,
    /// The link layer and the rate.
    pub(crate) kind: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Slurm {
    /// Or why srun does not work.
    pub(crate) version: Result<String, String>,
    /// Whether srun has our plugin; or its complaint about loading it.
    pub(crate) plugin: Result<bool, String>,
}
