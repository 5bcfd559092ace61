//! What torchrun's command line asks of a job beyond the job's own options.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// These count only if [`Job::torch`](crate::Job::torch) is set.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TorchOptions {
    /// The job's place in a larger one, each of whose nodes has its own launcher.
    pub share: Option<TorchShare>,
    /// Gives every rank `LOCAL_RANK=0`, and shows it only the GPU of its true local rank.
    pub virtual_local_rank: bool,
    /// Replaces `${local_rank}` in the programs' arguments.
    pub expands_local_rank: bool,
    /// Where the ranks' error files are kept. Without it they vanish with the job.
    pub logs: Option<TorchLogs>,
}

impl TorchOptions {
    /// The number that the job's rank 0 has among the ranks of all launchers.
    pub fn first_rank(&self) -> u32 {
        self.share.map_or(0, |share| share.first_rank)
    }
}

/// One node's place in a job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TorchShare {
    /// What is added to a rank's number to give `RANK`.
    pub first_rank: u32,
    /// `WORLD_SIZE`.
    pub size: u32,
    /// `GROUP_RANK`.
    pub node_rank: u32,
    /// `GROUP_WORLD_SIZE`.
    pub nodes: u32,
    /// What is added to a rank's number to give `ROLE_RANK`.
    pub first_role_rank: u32,
    /// `ROLE_WORLD_SIZE`.
    pub role_size: u32,
}

/// The log folders of one run of a job, laid out as torchrun's are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TorchLogs {
    /// The first host's folder, as an absolute path. The others add their number to its name.
    pub folder: PathBuf,
    /// The number of restarts before this run.
    pub attempt: u32,
}

impl TorchLogs {
    /// The folder of this run on the host with this index, which has a folder for each local rank.
    pub fn attempt_folder(&self, host: u32) -> PathBuf {
        let mut folder = self.folder.clone().into_os_string();
        if host > 0 {
            folder.push(format!("_{host}"));
        }
        PathBuf::from(folder).join(format!("attempt_{}", self.attempt))
    }
}
