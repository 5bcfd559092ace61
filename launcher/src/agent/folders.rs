//! The files that an agent and its ranks make, and their removal.
//!
//! The keeper names the folders before it forks, so either process can remove them. Files that lie
//! elsewhere are listed in a ledger inside, for the same reason. The agent makes them only once it
//! has a job: until then it may not notice that the job is over, and Slurm may kill both processes.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;

pub(super) const SHM: &str = "/dev/shm";
const LEDGER: &str = "ledger";

/// Two folders that only this user can enter. They are one where /dev/shm is missing.
#[derive(Debug)]
pub(crate) struct Folders {
    pub(crate) temp: PathBuf,
    pub(crate) shm: PathBuf,
}

/// The names of folders that may be made later. They differ, so that one gives the other away to nobody.
pub(crate) struct Names {
    /// In order of preference.
    temp: Vec<PathBuf>,
    shm: PathBuf,
}

impl Names {
    pub(crate) fn draw() -> io::Result<Self> {
        let tmpdir = std::env::var_os("TMPDIR").and_then(|dir| std::path::absolute(dir).ok());
        let (name, parents) = (random_name()?, tmpdir.into_iter().chain(["/tmp".into()]));
        Ok(Self {
            temp: parents.map(|parent| parent.join(&name)).collect(),
            shm: Path::new(SHM).join(random_name()?),
        })
    }

    pub(crate) fn make(&self) -> io::Result<Folders> {
        self.choose(make_private)
            .map_err(|error| super::cannot("make a folder in $TMPDIR, /tmp or /dev/shm", error))
    }

    /// The folders, if they were made and are still there.
    pub(crate) fn find(&self) -> Option<Folders> {
        let is_ours = |path: &Path| match fs::symlink_metadata(path)? {
            folder if folder.is_dir() && folder.uid() == geteuid().as_raw() => Ok(()),
            _ => Err(io::ErrorKind::NotFound.into()),
        };
        self.choose(is_ours).ok()
    }

    fn choose(&self, take: impl Fn(&Path) -> io::Result<()>) -> io::Result<Folders> {
        let temp = self.temp.iter().find(|path| take(path).is_ok());
        let (temp, shm) = match (temp, take(&self.shm)) {
            (temp, Ok(())) => (temp.unwrap_or(&self.shm), &self.shm),
            (Some(temp), Err(_)) => (temp, temp),
            (None, Err(error)) => return Err(error),
        };
        Ok(Folders {
            temp: temp.clone(),
            shm: shm.clone(),
        })
    }
}

impl Folders {
    pub(crate) fn create() -> io::Result<Self> {
        Names::draw()?.make()
    }

    /// A pair inside these, yet to be made.
    pub(crate) fn within(&self, name: impl AsRef<Path>) -> Self {
        Self {
            temp: self.temp.join(&name),
            shm: self.shm.join(&name),
        }
    }

    pub(crate) fn make(&self) -> io::Result<()> {
        let made = make_private(&self.temp).and_then(|()| match self.shm == self.temp {
            true => Ok(()),
            false => make_private(&self.shm),
        });
        made.map_err(|error| super::cannot(&format!("make {}", self.temp.display()), error))
    }

    /// Removes the pairs inside these, and what is noted in them.
    pub(crate) fn remove_inner(&self) {
        let inner = super::survey::entries(&self.temp).filter(|entry| entry.path().is_dir());
        inner.for_each(|entry| self.within(entry.file_name()).remove());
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

    /// Removes what killed ranks have left elsewhere in /dev/shm. Call it before [`Self::remove`].
    pub(crate) fn remove_segments(&self) {
        super::segments::remove_abandoned(&self.shm);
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

/// A name that no other file has.
pub(super) fn random_name() -> io::Result<String> {
    let number = getrandom::u64()?;
    Ok(format!("prun.{number:016x}"))
}

fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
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
