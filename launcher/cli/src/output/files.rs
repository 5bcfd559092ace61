//! The files that ranks' output goes to. Several ranks may share one, and there may be more files
//! than descriptors.

use super::blocking_writer::BlockingWriter;
use super::line_tags::{LineTagger, RankStream};
use crate::error::{Error, Result};
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const MAX_OPEN: usize = 128;

#[derive(Default)]
pub(super) struct Files {
    /// The last line of each file that this job has begun.
    lines: HashMap<PathBuf, LineTagger>,
    open: HashMap<PathBuf, File>,
    /// FIFOs stay open, since closing one would end its reader's input.
    fifos: HashSet<PathBuf>,
    deadline: Option<Instant>,
    tagged: Vec<u8>,
}

impl Files {
    pub(super) fn new(limit: Option<Duration>) -> Self {
        Self {
            deadline: limit.and_then(|limit| Instant::now().checked_add(limit)),
            ..Self::default()
        }
    }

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
        source: RankStream,
        tag: &[u8],
        bytes: &[u8],
    ) -> Result<()> {
        self.append(path, source, tag, bytes)
            .map_err(|error| Error::writing(path.display(), &error))
    }

    fn begin(&mut self, path: &Path) -> io::Result<()> {
        if !self.lines.contains_key(path) {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let file = self.open(path)?;
            if file.metadata()?.file_type().is_fifo() {
                self.fifos.insert(path.into());
            }
            // Devices and pipes cannot be truncated, and what /dev/stdout leads to must not be.
            let descriptors = ["/dev/stdout", "/dev/stderr", "/dev/fd"];
            let is_descriptor = descriptors.iter().any(|name| path.starts_with(name));
            if file.metadata()?.is_file() && !is_descriptor {
                file.set_len(0)?;
            }
            self.keep_open(path, file);
            self.lines.insert(path.into(), LineTagger::default());
        }
        Ok(())
    }

    /// Waits for a FIFO's reader, but only until a signal or the time limit ends the job.
    fn open(&self, path: &Path) -> io::Result<File> {
        let mut options = File::options();
        options.append(true).create(true);
        options.custom_flags(libc::O_NONBLOCK);
        loop {
            let is_fifo = || path.metadata().is_ok_and(|it| it.file_type().is_fifo());
            match options.open(path) {
                Err(error) if error.raw_os_error() == Some(libc::ENXIO) && is_fifo() => {}
                opened => return opened,
            }
            if crate::signals::stop_requested()
                || self.deadline.is_some_and(|it| it <= Instant::now())
            {
                let why = "nobody opened the FIFO to read it in time";
                return Err(io::Error::new(io::ErrorKind::TimedOut, why));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn keep_open(&mut self, path: &Path, file: File) {
        if self.open.len() >= MAX_OPEN + self.fifos.len() {
            self.open.retain(|path, _| self.fifos.contains(path));
        }
        self.open.insert(path.into(), file);
    }

    fn append(
        &mut self,
        path: &Path,
        source: RankStream,
        tag: &[u8],
        bytes: &[u8],
    ) -> io::Result<()> {
        self.begin(path)?;
        if !self.open.contains_key(path) {
            self.keep_open(path, self.open(path)?);
        }
        let mut file = BlockingWriter(&self.open[path]);
        match self.lines.get_mut(path).filter(|_| !tag.is_empty()) {
            Some(lines) => {
                self.tagged.clear();
                lines.tag(source, tag, bytes, &mut self.tagged);
                file.write_all(&self.tagged)
            }
            None => file.write_all(bytes),
        }
    }
}
