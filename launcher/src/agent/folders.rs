//! The files that an agent and its ranks make, and their removal.
//!
//! The keeper makes the folders before it forks, so either process can remove them. Files that lie
//! elsewhere are listed in a ledger inside, for the same reason.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

use crate::sys::reap;

const SHM: &str = "/dev/shm";
const LEDGER: &str = "ledger";

/// What libraries call the segments that they would have unlinked, had they not been killed.
/// Other files in /dev/shm may be the user's data.
const SEGMENTS: &[&str] = &[
    "Intel_MPI_*",
    "ib_pool-*",
    "ib_shmem-*",
    "mpich_sh*",
    "nccl-*",
    "open_mpi.*",
    "osc_sm.*",
    "psm2_shm*",
    "psm3_shm*",
    "sm_segment.*",
    "ucx_shm_posix_*",
    "vader_segment.*",
];

/// Two folders that only this user can enter. They are one where /dev/shm is missing.
#[derive(Debug)]
pub(crate) struct Folders {
    pub(crate) temp: PathBuf,
    pub(crate) shm: PathBuf,
}

impl Folders {
    pub(crate) fn create() -> io::Result<Self> {
        let tmpdir = std::env::var_os("TMPDIR").and_then(|dir| std::path::absolute(dir).ok());
        let temp = tmpdir
            .and_then(|parent| make_private(&parent).ok())
            .map_or_else(|| make_private("/tmp".as_ref()), Ok);
        let (temp, shm) = match (temp, make_private(SHM.as_ref())) {
            (Ok(temp), Ok(shm)) => (temp, shm),
            (Ok(only), Err(_)) | (Err(_), Ok(only)) => (only.clone(), only),
            (Err(error), Err(_)) => {
                return Err(super::cannot(
                    "make a folder in $TMPDIR, /tmp or /dev/shm",
                    error,
                ));
            }
        };
        Ok(Self { temp, shm })
    }

    /// Has a file or an empty folder removed at the end. With `unless_changed`, a file that the job
    /// has written to since is a result, and stays.
    pub(crate) fn note(&self, path: &Path, unless_changed: bool) {
        let stamp = if unless_changed {
            stamp(path)
        } else {
            String::new()
        };
        let entry = [stamp.as_bytes(), b"\0", path.as_os_str().as_bytes(), b"\0"].concat();
        let ledger = OpenOptions::new()
            .append(true)
            .create(true)
            .open(self.temp.join(LEDGER));
        let _ = ledger.and_then(|mut ledger| ledger.write_all(&entry));
    }

    /// Notes the segments of the processes that are about to be killed.
    pub(crate) fn note_shared_memory(&self) {
        if reap::has_children() {
            self.note_shared_memory_of(reap::descendants);
        }
    }

    /// The same for processes that are not this one's descendants.
    pub(crate) fn note_shared_memory_of(&self, processes: impl FnOnce() -> Vec<Pid>) {
        let is_segment = |name: &OsStr| crate::variables::matches_any(SEGMENTS, name);
        let any_segment = || {
            fs::read_dir(SHM)
                .into_iter()
                .flatten()
                .flatten()
                .any(|entry| is_segment(&entry.file_name()))
        };
        if !any_segment() {
            return;
        }
        let mut paths = std::collections::BTreeSet::new();
        for pid in processes() {
            let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
            let mapped = maps
                .split(|&byte| byte == b'\n')
                .filter_map(|line| line.rsplit(|&byte| byte == b' ').next());
            let mapped = mapped.map(|word| PathBuf::from(OsStr::from_bytes(word)));
            let open = fs::read_dir(format!("/proc/{pid}/fd"))
                .into_iter()
                .flatten()
                .flatten();
            let all = mapped.chain(open.filter_map(|fd| fs::read_link(fd.path()).ok()));
            paths.extend(all.filter(|path| {
                path.parent() == Some(SHM.as_ref()) && path.file_name().is_some_and(is_segment)
            }));
        }
        paths.iter().for_each(|path| self.note(path, false));
    }

    /// Removes all of it. No process of the job may be left.
    pub(crate) fn remove(&self) {
        let ledger = fs::read(self.temp.join(LEDGER)).unwrap_or_default();
        let fields: Vec<_> = ledger.split(|&byte| byte == 0).collect();
        for entry in fields.chunks_exact(2).rev() {
            let path = Path::new(OsStr::from_bytes(entry[1]));
            if entry[0].is_empty() || entry[0] == stamp(path).as_bytes() {
                let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
            }
        }
        for folder in [&self.temp, &self.shm] {
            if fs::remove_dir(folder).is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
                let _ = fs::remove_dir_all(folder);
            }
        }
    }
}

fn make_private(parent: &Path) -> io::Result<PathBuf> {
    let path = parent.join(format!(
        "prun.{:016x}",
        getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?
    ));
    DirBuilder::new().mode(0o700).create(&path)?;
    Ok(path)
}

fn stamp(path: &Path) -> String {
    let describe = |file: fs::Metadata| {
        format!(
            "{} {} {}.{}",
            file.ino(),
            file.len(),
            file.mtime(),
            file.mtime_nsec()
        )
    };
    fs::symlink_metadata(path).map_or_else(|_| "missing".into(), describe)
}
