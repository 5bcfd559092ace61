//! Finds a program as a shell does, and then in the working directory as other launchers do.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Debug)]
pub(crate) enum Missing {
    NotInPath,
    NoFile,
    Folder(PathBuf),
    Denied(PathBuf),
}

/// Looks in the folders `first`, in those of `path`, and in `directory`, which relative paths start from.
pub(crate) fn search(
    name: &Path,
    first: &[PathBuf],
    path: Option<&OsString>,
    directory: &Path,
) -> Result<PathBuf, Missing> {
    let check = |file: PathBuf| match file.metadata() {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            Err(Missing::Denied(file))
        }
        Err(_) => Err(Missing::NoFile),
        Ok(kind) if kind.is_dir() => Err(Missing::Folder(file)),
        Ok(_) if access(&file, AccessFlags::X_OK).is_err() => Err(Missing::Denied(file)),
        Ok(_) => Ok(file),
    };
    if name.as_os_str().as_bytes().contains(&b'/') {
        return check(directory.join(name.strip_prefix(".").unwrap_or(name)));
    }
    let path = std::env::split_paths(path.map_or(DEFAULT_PATH.as_ref(), OsString::as_os_str));
    let mut missing = Missing::NotInPath;
    for folder in first.iter().cloned().chain(path).chain([PathBuf::new()]) {
        match check(directory.join(folder).join(name)) {
            Ok(file) => return Ok(file),
            // A folder on the path that cannot be entered says nothing about the program.
            Err(Missing::Denied(file)) if file.exists() => missing = Missing::Denied(file),
            Err(_) => {}
        }
    }
    Err(missing)
}
