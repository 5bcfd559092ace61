//! The files that ranks' output goes to. Several ranks may share one, and there may be more files
//! than descriptors.

use super::lines::{Author, Lines};
use super::patient::Patient;
use crate::error::{Error, Result};
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

const MOST_OPEN: usize = 128;

#[derive(Default)]
pub(super) struct Files {
    /// Those that this job has begun.
    lines: HashMap<PathBuf, Lines>,
    open: HashMap<PathBuf, File>,
    tagged: Vec<u8>,
}

impl Files {
    /// Empties what an earlier job left under this name. Makes the file only if `create` is set.
    pub(super) fn clear(&mut self, path: &Path, create: bool) -> Result<()> {
        if create || path.is_file() {
            self.begin(path)
                .map_err(|error| Error::writing(path.display(), &error))?;
        }
        Ok(())
    }

    pub(super) fn write(
        &mut self,
        path: &Path,
        author: Author,
        tag: &[u8],
        bytes: &[u8],
    ) -> Result<()> {
        self.append(path, author, tag, bytes)
            .map_err(|error| Error::writing(path.display(), &error))
    }

    fn begin(&mut self, path: &Path) -> io::Result<()> {
        if !self.lines.contains_key(path) {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let file = File::options().append(true).create(true).open(path)?;
            // Devices and pipes cannot be cut, and what /dev/stdout leads to is not ours to cut.
            let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd"]
                .iter()
                .any(|name| path.starts_with(name));
            if file.metadata()?.is_file() && !is_descriptor {
                file.set_len(0)?;
            }
            self.keep_open(path, file);
            self.lines.insert(path.into(), Lines::default());
        }
        Ok(())
    }

    fn keep_open(&mut self, path: &Path, file: File) {
        if self.open.len() >= MOST_OPEN {
            self.open.clear();
        }
        self.open.insert(path.into(), file);
    }

    fn append(&mut self, path: &Path, author: Author, tag: &[u8], bytes: &[u8]) -> io::Result<()> {
        self.begin(path)?;
        if !self.open.contains_key(path) {
            self.keep_open(path, File::options().append(true).create(true).open(path)?);
        }
        let mut file = Patient(self.open[path].as_fd());
        match self.lines.get_mut(path).filter(|_| !tag.is_empty()) {
            Some(lines) => {
                self.tagged.clear();
                lines.tag(author, tag, bytes, &mut self.tagged);
                file.write_all(&self.tagged)
            }
            None => file.write_all(bytes),
        }
    }
}
