//! The files that an agent and its ranks make, and their removal.
//!
//! The keeper names the folders before it forks, so either process can remove them. Files that lie
//! elsewhere are listed in a file inside, for the same reason. The agent makes them only once it
//! has a job: until then it may not notice that the job is over, and Slurm may kill both processes.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access, geteuid};

use super::preload_refcount::Claim;

pub(super) const SHM: &str = "/dev/shm";
const CLEANUP_LIST: &str = "ledger";

/// Two folders that only this user can enter. They are one where /dev/shm is missing.
#[derive(Clone, Debug)]
pub(crate) struct SessionDirs {
    pub(crate) temp: PathBuf,
    pub(crate) shm: PathBuf,
}

impl SessionDirs {
    /// Names the two folders, and makes neither. The names differ, so that one does not give the other away.
    pub(crate) fn choose() -> io::Result<Self> {
        let usable = |parent: &PathBuf| {
            access(&parent.join("."), AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
        };
        let tmpdir = std::env::var_os("TMPDIR").and_then(|dir| std::path::absolute(dir).ok());
        let temp = tmpdir.into_iter().chain(["/tmp".into()]).find(usable);
        let name = |parent: PathBuf| random_name().map(|name| parent.join(name));
        let (temp, shm) = match (temp, Some(SHM.into()).filter(usable)) {
            (Some(temp), Some(shm)) => (name(temp)?, name(shm)?),
            (Some(only), None) | (None, Some(only)) => name(only).map(|it| (it.clone(), it))?,
            (None, None) => {
                let places = "cannot write in $TMPDIR, /tmp or /dev/shm; set TMPDIR to a directory that you can write to";
                return Err(io::Error::other(places));
            }
        };
        Ok(Self { temp, shm })
    }

    /// Names a pair of folders inside these, without making it.
    pub(crate) fn within(&self, name: impl AsRef<Path>) -> Self {
        Self {
            temp: self.temp.join(&name),
            shm: self.shm.join(&name),
        }
    }

    /// Makes the folder for shared memory.
    pub(crate) fn make(&self) -> io::Result<()> {
        make_private(&self.shm, false)
    }

    /// Makes the temporary folder. This or the PMIx server does so only on demand: many jobs have no
    /// use for it, and $TMPDIR may be a slow or a shared file system.
    pub(crate) fn make_temp(&self) -> io::Result<()> {
        make_private(&self.temp, true)
            .map_err(|error| io::Error::other(format!("{error}; set another TMPDIR on that host")))
    }

    /// Removes the pairs that killed agents have left inside these, and what their ranks have left.
    pub(crate) fn remove_inner(&self) {
        let inner = crate::sys::entries(&self.shm).filter(|entry| entry.path().is_dir());
        for folders in inner.map(|entry| self.within(entry.file_name())) {
            folders.remove_segments();
            folders.remove();
        }
    }

    /// Has a file or an empty folder removed at the end.
    pub(crate) fn note(&self, path: &Path) {
        self.add_to_cleanup_list("".as_ref(), path);
    }

    /// Has a claim on a shared file released at the end.
    pub(super) fn note_claim(&self, claim: &Claim) {
        self.add_to_cleanup_list(claim.name, claim.path);
    }

    fn add_to_cleanup_list(&self, claim: &OsStr, path: &Path) {
        let entry = [claim.as_bytes(), b"\0", path.as_os_str().as_bytes(), b"\0"].concat();
        let list = OpenOptions::new()
            .append(true)
            .create(true)
            .open(self.shm.join(CLEANUP_LIST));
        let _ = list.and_then(|mut list| list.write_all(&entry));
    }

    /// Removes what killed ranks have left elsewhere in /dev/shm. Call it before [`Self::remove`].
    pub(crate) fn remove_segments(&self) {
        if is_ours(&self.shm) {
            super::shm_segments::remove_abandoned(&self.shm);
        }
    }

    /// Removes the folders and the listed files. No process of the job may be left.
    pub(crate) fn remove(&self) {
        let list = is_ours(&self.shm).then(|| fs::read(self.shm.join(CLEANUP_LIST)).ok());
        let list = list.flatten().unwrap_or_default();
        let fields: Vec<_> = list.split(|&byte| byte == 0).collect();
        for entry in fields.chunks_exact(2).rev() {
            let path = Path::new(OsStr::from_bytes(entry[1]));
            match OsStr::from_bytes(entry[0]) {
                name if name.is_empty() => {
                    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
                }
                name => Claim { path, name }.release(),
            }
        }
        for folder in [&self.temp, &self.shm] {
            if is_ours(folder) && fs::remove_dir(folder).is_err() {
                let _ = fs::remove_dir_all(folder);
            }
        }
    }
}

/// Once a folder has been removed, another user may make one of its name.
fn is_ours(folder: &Path) -> bool {
    fs::symlink_metadata(folder).is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw())
}

/// A name that no other file has.
pub(super) fn random_name() -> io::Result<String> {
    let number = getrandom::u64()?;
    Ok(format!("prun.{number:016x}"))
}

fn make_private(path: &Path, may_exist: bool) -> io::Result<()> {
    let made = DirBuilder::new()
        .recursive(may_exist)
        .mode(0o700)
        .create(path);
    made.map_err(|error| crate::sys::cannot(&format!("make {}", path.display()), error))
}
