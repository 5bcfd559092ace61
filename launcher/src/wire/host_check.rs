//! What the doctor asks of all agents, and what each answers.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::wire::Node;
use crate::wire::launch::{App, Variables};

/// What `prun --version` says.
pub(crate) const PRUN: &str = concat!("prun ", env!("CARGO_PKG_VERSION"));
/// Names the libpmix that a job loads in place of the system's.
pub(crate) const LIBPMIX: &str = "PRUN_LIBPMIX";
pub(crate) const COMMAND_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a host may take to gather its facts.
pub(crate) const CHECK_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Question {
    Time,
    /// Each of these nodes is to open a port on its address.
    Listen(Arc<BTreeMap<Node, IpAddr>>),
    Facts(Arc<CheckRequest>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CheckRequest {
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
    /// The host's clock, as the time since 1970.
    Time(Duration),
    Listening(Option<u16>),
    Facts(Result<Box<Facts>, Stuck>),
}

/// What a host was doing when its time ran out, such as "loading libpmix".
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Stuck(pub(crate) String);

/// Why libpmix cannot be loaded.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NoLibpmix(pub(crate) String);

/// Why a program gave no usable answer.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum CommandError {
    #[error("{0} did not end in {limit}", limit = crate::text::seconds(COMMAND_TIMEOUT))]
    TimedOut(PathBuf),
    #[error("cannot run {0}: {1}")]
    Unstarted(PathBuf, String),
    /// It has printed this line instead.
    #[error("{0}")]
    Complaint(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub(crate) agent: PathBuf,
    /// This is set if the agent is a copy that was sent, and holds the installed prun, if any.
    pub(crate) passed_over: Option<Option<OtherPrun>>,
    pub(crate) on_path: OnPath,
    /// The distribution, the C library and the architecture.
    pub(crate) system: String,
    pub(crate) kernel: String,
    pub(crate) pmix: Result<String, NoLibpmix>,
    pub(crate) program: Option<Linkage>,
    /// The soft and the hard limit, as ranks get them.
    pub(crate) open_files: (u64, u64),
    /// The soft limit.
    pub(crate) locked_memory: u64,
    /// Why the call to the next host failed.
    pub(crate) call: Option<String>,
    /// Whether the host's own name leads only to its loopback interface.
    pub(crate) name_is_loopback: bool,
    pub(crate) rdma: Rdma,
    /// This is `None` on a host without srun.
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
    /// The device and the port's number, such as `mlx5_0:1`.
    pub(crate) name: String,
    /// The kernel's word for the state, such as `ACTIVE`.
    pub(crate) state: String,
    /// The link layer and the rate.
    pub(crate) kind: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Slurm {
    /// Slurm's version, or why srun does not work.
    pub(crate) version: Result<String, CommandError>,
    /// Whether srun has our plugin; or its complaint about loading it.
    pub(crate) plugin: Result<bool, CommandError>,
}
