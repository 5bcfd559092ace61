//! Receives preloaded files, and puts them where the ranks look.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::preload_refcount::Claim;
use super::session_dirs::{self, SessionDirs};
use crate::accelerate::{LayerError, is_nameable};
use crate::wire::launch::{App, Layer, Preloaded};

fn received(folders: &SessionDirs, index: u32) -> PathBuf {
    folders.temp.join(format!("preload.{index}"))
}

fn program_folder(folders: &SessionDirs, index: u32) -> PathBuf {
    folders.temp.join(format!("program.{index}"))
}

pub(super) fn append(folders: &SessionDirs, index: u32, block: &[u8]) -> io::Result<()> {
    folders.make_temp()?;
    OpenOptions::new()
        .append(true)
        .create(true)
        .open(received(folders, index))?
        .write_all(block)
}

/// Gives the copy of a program, which has the program's own name.
pub(super) fn program(folders: &SessionDirs, index: u32, file: &Preloaded) -> io::Result<PathBuf> {
    let folder = program_folder(folders, index);
    let path = folder.join(&file.name);
    if !path.exists() {
        fs::create_dir(folder)?;
        fs::rename(received(folders, index), &path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
    }
    if nix::unistd::access(&path, nix::unistd::AccessFlags::X_OK).is_err() {
        return Err(io::Error::other(format!(
            "{} is mounted noexec; set another TMPDIR on that host",
            folders.temp.display()
        )));
    }
    Ok(path)
}

/// Gives that copy, if this host has made one.
pub(super) fn kept_program(folders: &SessionDirs, index: u32, file: &Preloaded) -> Option<PathBuf> {
    Some(program_folder(folders, index).join(&file.name)).filter(|path| path.exists())
}

/// A program's layer as this host can load it: its own file if that equals the one that was sent.
pub(super) fn layer(
    folders: &SessionDirs,
    app: &App,
    files: &[Preloaded],
) -> Result<Option<Layer>, LayerError> {
    let Some(layer) = &app.layer else {
        return Ok(None);
    };
    let place = || {
        let sent = layer
            .copy
            .and_then(|index| Some((index, files.get(index as usize)?)));
        let is_own = |index| {
            // The head is sent nothing, and a copy that is in use has left this place.
            let copy = received(folders, index);
            match copy.exists() {
                true => same_contents(&copy, &layer.path).unwrap_or(false),
                false => !program_folder(folders, index).exists(),
            }
        };
        let path = match sent {
            Some((index, file)) if !is_own(index) => program(folders, index, file)?,
            _ => layer.path.clone(),
        };
        if is_nameable(&path) {
            return Ok(path);
        }
        let link = folders.temp.join(path.file_name().unwrap_or_default());
        if !link.exists() {
            folders.make_temp()?;
            std::os::unix::fs::symlink(path, &link)?;
        }
        io::Result::Ok(link)
    };
    let path = place().map_err(|error| LayerError::Unreadable(layer.path.clone(), error))?;
    layer.at(path).map(Some)
}

/// Makes a file appear in a working directory. One that is already there is never touched.
pub(super) fn install(
    folders: &SessionDirs,
    index: u32,
    file: &Preloaded,
    directory: &Path,
) -> io::Result<()> {
    let (source, path) = (received(folders, index), directory.join(&file.name));
    let name = session_dirs::random_name()?;
    let claim = Claim {
        path: &path,
        name: name.as_ref(),
    };
    if !claim.is_users_file() {
        folders.note_claim(&claim);
        claim.make()?;
    }
    if !path.exists() {
        // Hosts that share the directory race to make the file, so it must appear whole or not at all.
        let draft = claim.draft();
        fs::copy(&source, &draft)?;
        fs::set_permissions(&draft, fs::Permissions::from_mode(file.mode & 0o777))?;
        let linked = fs::hard_link(&draft, &path);
        fs::remove_file(&draft)?;
        match linked {
            Ok(()) => return claim.record(),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
    }
    if same_contents(&source, &path)? {
        return Ok(());
    }
    Err(io::Error::other(
        "a different file of that name is there; remove it, or choose another --wdir",
    ))
}

fn same_contents(one: &Path, other: &Path) -> io::Result<bool> {
    let mut one = BufReader::new(File::open(one)?);
    let mut other = BufReader::new(File::open(other)?);
    loop {
        let (a, b) = (one.fill_buf()?, other.fill_buf()?);
        let common = a.len().min(b.len());
        if common == 0 || a[..common] != b[..common] {
            return Ok(a.is_empty() && b.is_empty());
        }
        one.consume(common);
        other.consume(common);
    }
}
