//! Receives preloaded files, and puts them where the ranks look.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::folders::Folders;
use crate::wire::launch::Preloaded;

fn received(folders: &Folders, index: u32) -> PathBuf {
    folders.temp.join(format!("preload.{index}"))
}

pub(super) fn append(folders: &Folders, index: u32, block: &[u8]) -> io::Result<()> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .open(received(folders, index))?
        .write_all(block)
}

/// The copy of a program, under its own name.
pub(super) fn program(folders: &Folders, index: u32, file: &Preloaded) -> io::Result<PathBuf> {
    let folder = folders.temp.join(format!("program.{index}"));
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

/// Makes a file appear in a working directory. One that is already there is never touched.
pub(super) fn install(
    folders: &Folders,
    index: u32,
    file: &Preloaded,
    directory: &Path,
) -> io::Result<()> {
    let (source, path) = (received(folders, index), directory.join(&file.name));
    if !path.exists() {
        let missing: Vec<_> = path
            .ancestors()
            .skip(1)
            .take_while(|folder| !folder.exists())
            .collect();
        for folder in missing.into_iter().rev() {
            if fs::create_dir(folder).is_ok() {
                folders.note(folder, false);
            }
        }
        // Hosts that share the directory race to make the file, so it must appear whole or not at all.
        let mut part = path.clone().into_os_string();
        part.extend([".".as_ref(), folders.temp.file_name().unwrap_or_default()]);
        folders.note(part.as_ref(), false);
        fs::copy(&source, &part)?;
        fs::set_permissions(&part, fs::Permissions::from_mode(file.mode & 0o777))?;
        let linked = fs::hard_link(&part, &path);
        fs::remove_file(&part)?;
        match linked {
            Ok(()) => {
                folders.note(&path, true);
                return Ok(());
            }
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
    let (mut one, mut other) = (
        BufReader::new(File::open(one)?),
        BufReader::new(File::open(other)?),
    );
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
