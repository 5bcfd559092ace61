//! The shared memory that libraries make outside the job's folders, and leave if they are killed.
//!
//! A library holds a segment open or mapped from making it until it unlinks it. So one that nobody
//! holds has lost its maker, at whatever moment that died.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::session_dirs::SHM;
use crate::sys::entries;
use crate::variables::matches_any;

/// What libraries call their segments. Other files in /dev/shm may be the user's data.
const NAMES: &[&str] = &[
    "Intel_MPI_*",
    "ib_pool-*",
    "ib_shmem-*",
    "mpich_sh*",
    "nccl-??????",
    "nccl-shm-*",
    "open_mpi.*",
    "osc_sm.*",
    "psm2_shm*",
    "psm3_shm*",
    "sm_segment.*",
    "ucx_shm_posix_*",
    "vader_segment.*",
];
/// The time between two looks, in case a living job has just closed a segment to open it again.
const SECOND_LOOK: Duration = Duration::from_millis(20);

/// Removes the segments that nobody holds, if they are younger than `folder` and have its owner.
pub(super) fn remove_abandoned(folder: &Path) {
    let Ok(folder) = folder.metadata() else {
        return;
    };
    // Before Linux 5.18, /dev/shm keeps no time of birth.
    let times = [folder.created(), folder.accessed(), folder.modified()];
    let since = times.into_iter().flatten().min();
    let may_be_ours = |segment: fs::Metadata| {
        segment.is_file() && segment.uid() == folder.uid() && segment.modified().ok() >= since
    };
    let mut abandoned: Vec<PathBuf> = entries(SHM)
        .filter(|entry| matches_any(NAMES, &entry.file_name()))
        .filter(|entry| entry.metadata().is_ok_and(may_be_ours))
        .map(|entry| entry.path())
        .collect();
    abandoned.retain(|path| is_unheld(path));
    if !abandoned.is_empty() {
        std::thread::sleep(SECOND_LOOK);
    }
    for path in abandoned.iter().filter(|path| is_unheld(path)) {
        let _ = fs::remove_file(path);
    }
}

/// The kernel gives a write lease only to a file's sole user, in whichever namespace others are.
fn is_unheld(path: &Path) -> bool {
    // SAFETY: fcntl touches no memory. The lease ends with the file, and the SIGIO that it may bring
    // meanwhile is blocked, like every signal in an agent.
    let lease =
        |file: File| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) };
    File::open(path).is_ok_and(|file| lease(file) == 0)
}
