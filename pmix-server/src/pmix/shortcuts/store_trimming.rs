//! Gives back the memory that libpmix 4's shared store has only zeroed.
//!
//! The store keeps its data in mapped files of 4 MiB and clears each when it makes it, though the
//! data of 512 ranks fills a small part of the first. The size of the files is also that of the
//! largest value, so they are not made smaller.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};

/// This is a multiple of every page size.
const STEP: usize = 64 << 10;

/// Returns the data files of the store in the server's `folder` that are not yet in `seen`.
pub(crate) fn new_files(folder: &Path, seen: &mut HashSet<PathBuf>) -> Vec<PathBuf> {
    let store = folder.join(format!("pmix_dstor_ds21_{}", std::process::id()));
    let entries = std::fs::read_dir(store).into_iter().flatten().flatten();
    let now: HashSet<_> = entries
        .filter(|it| it.file_name().as_encoded_bytes().starts_with(b"smdataseg-"))
        .map(|it| it.path())
        .collect();
    let new = now.difference(seen).cloned().collect();
    *seen = now;
    new
}

/// Frees the pages of zeroes at a file's end. It reads the same afterwards and keeps its room on
/// the disk, so a later write cannot fail; a file system that cannot do that, such as tmpfs,
/// refuses. Nothing may write to the file meanwhile, so this runs on libpmix's thread.
pub(crate) fn free_zeroes(path: &Path) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let size = file.metadata()?.len();
    let (mut start, mut part, zeroes) = (size, vec![0; STEP], vec![0; STEP]);
    while let Some(before) = start.checked_sub(STEP as u64) {
        file.read_exact_at(&mut part, before)?;
        if part != zeroes {
            break;
        }
        start = before;
    }
    if start == size {
        return Ok(());
    }
    let (offset, length) = (start as libc::off_t, (size - start) as libc::off_t);
    let mode = FallocateFlags::FALLOC_FL_ZERO_RANGE;
    Ok(fallocate(&file, mode, offset, length)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_afterwards() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for last in [0, STEP - 1, STEP, 2 * STEP + 1, 4 * STEP - 1] {
            let mut bytes = vec![0; 4 * STEP];
            bytes[last] = 1;
            std::fs::write(&file, &bytes).unwrap();
            if let Err(error) = free_zeroes(file.path()) {
                assert_eq!(error.raw_os_error(), Some(libc::EOPNOTSUPP));
            }
            assert!(std::fs::read(&file).unwrap() == bytes, "{last}");
        }
    }
}
