//! Counts the agents that use a preloaded file, so that only the last one removes it.
//!
//! Jobs and hosts may share a working directory, and cluster file systems may have no locks. So a
//! hidden folder beside the file holds `users/`, with an entry for each agent. Removing `users/`
//! succeeds only while it is empty, and nobody can add an entry afterwards.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

/// After this long, the agent that was making or removing the folder is taken for dead.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(5);

/// One agent's claim on the file at `path`.
pub(super) struct Claim<'a> {
    pub(super) path: &'a Path,
    /// A name that no other claim has.
    pub(super) name: &'a OsStr,
}

impl Claim<'_> {
    fn folder(&self) -> PathBuf {
        let digest = Sha256::digest(self.path.file_name().unwrap_or_default().as_bytes());
        self.path.with_file_name(format!(".prun.{digest:.16x}"))
    }

    /// Whether the file is there and no job has put it there, so that it needs no claim.
    pub(super) fn is_users_file(&self) -> bool {
        // The last agent removes the file before the folder, hence the second look.
        self.path.exists() && !self.folder().exists() && self.path.exists()
    }

    /// Makes the claim, and the missing folders above the file.
    pub(super) fn make(&self) -> io::Result<()> {
        let (folder, deadline) = (self.folder(), Instant::now() + TAKEOVER_TIMEOUT);
        let users = folder.join("users");
        loop {
            let missing = self.path.ancestors().skip(1).take_while(|it| !it.exists());
            let new_folders = missing.count();
            self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let is_late = Instant::now() >= deadline;
            match fs::create_dir(&folder) {
                Ok(()) => fs::create_dir_all(&users)?,
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
            if is_late {
                fs::create_dir_all(&users)?;
            }
            match File::create(users.join(self.name)) {
                Err(error) if error.kind() == ErrorKind::NotFound && !is_late => {
                    std::thread::sleep(RETRY)
                }
                Err(error) => return Err(error),
                Ok(_) if new_folders == 0 => return Ok(()),
                Ok(_) => return fs::write(folder.join("folders"), new_folders.to_string()),
            }
        }
    }

    /// Where to write the file before it appears under its name.
    pub(super) fn draft(&self) -> PathBuf {
        self.folder().join(self.name)
    }

    /// Records that the draft has become the file. One that a job changes afterwards is a result.
    pub(super) fn record(&self) -> io::Result<()> {
        fs::write(self.folder().join("stamp"), stamp(self.path)?)
    }

    /// Gives the claim up. The last one takes the file along, unless a job has changed it.
    pub(super) fn release(&self) {
        let folder = self.folder();
        let _ = fs::remove_file(self.draft());
        let _ = fs::remove_file(folder.join("users").join(self.name));
        if fs::remove_dir(folder.join("users")).is_err() {
            return;
        }
        let read = |name| fs::read_to_string(folder.join(name)).unwrap_or_default();
        if stamp(self.path).is_ok_and(|stamp| stamp == read("stamp")) {
            let _ = fs::remove_file(self.path);
        }
        let new_folders = read("folders").parse().unwrap_or(0);
        let _ = fs::remove_dir_all(folder);
        for made in self.path.ancestors().skip(1).take(new_folders) {
            let _ = fs::remove_dir(made);
        }
    }
}

fn stamp(path: &Path) -> io::Result<String> {
    let file = fs::symlink_metadata(path)?;
    let (inode, length) = (file.ino(), file.len());
    Ok(format!("{inode} {length} {:?}", file.modified()?))
}
