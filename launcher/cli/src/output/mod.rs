//! Takes the ranks' output, and prun's own messages, to where they belong.

mod blocking_writer;
mod console;
mod files;
mod line_tags;
mod pattern;
mod style;
mod torch_logs;

pub(crate) use blocking_writer::{BlockingWriter, print};
pub(crate) use style::Style;

use crate::error::{Error, Result};
use console::Console;
use files::Files;
use nix::unistd::{AccessFlags, access};
use pattern::{Field, Pattern, RankInfo};
use prun::binding::Placement;
use prun::{Job, RankId, Stream, TorchShare};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

pub(crate) struct Output {
    style: Style,
    console: Console,
    files: Files,
    began: Instant,
    tag: Vec<u8>,
    name: Vec<u8>,
    /// The place of these ranks among those of all launchers, if there are several.
    share: Option<TorchShare>,
}

impl Output {
    /// Refuses files that could not be written, before any rank runs. No FIFO's reader is awaited
    /// beyond the job's time `limit`.
    pub(crate) fn new(style: Style, limit: Option<Duration>) -> Result<Self> {
        let mut files = style.routes.iter().flat_map(|route| &route.files);
        files.try_for_each(check_writable)?;
        let (console, files) = (Console::new(), Files::new(limit));
        Ok(Self {
            style,
            console,
            files,
            began: Instant::now(),
            tag: Vec::new(),
            name: Vec::new(),
            share: None,
        })
    }

    /// Tells the job where this run's logs are, and may return a note on that.
    pub(crate) fn begin_run(&mut self, job: &mut Job, restarts: u32) -> Result<Option<String>> {
        self.share = job.torch_options.share;
        self.style.torch_logs.begin_run(job, restarts)
    }

    /// Writes all that still waits.
    pub(crate) fn end_run(&mut self) -> Result<()> {
        let filtered = self.style.torch_logs.end_run(&mut self.files);
        filtered.and(self.flush())
    }

    /// Leaves no file of an earlier job to be taken for a silent rank's.
    pub(crate) fn prepare(&mut self, job: u32, placement: &Placement) -> Result<()> {
        for stream in [Stream::Stdout, Stream::Stderr] {
            let route = self.style.route(stream);
            for pattern in &route.files {
                for rank in 0..placement.ranks.len() as u32 {
                    let info = rank_info(placement, self.share, RankId { job, rank }, stream);
                    let path = name(pattern, info, &mut self.name);
                    self.files.clear(path, route.eager)?;
                }
            }
        }
        match job {
            0 => self.style.torch_logs.prepare(placement, &mut self.files),
            _ => Ok(()),
        }
    }

    /// What goes to the console may wait for [`flush`](Self::flush).
    pub(crate) fn write(
        &mut self,
        placement: &Placement,
        rank: RankId,
        stream: Stream,
        bytes: &[u8],
    ) -> Result<()> {
        let (info, route) = (
            rank_info(placement, self.share, rank, stream),
            self.style.route(stream),
        );
        self.tag.clear();
        let elapsed = self.began.elapsed();
        self.style.tag.render(info, elapsed, &mut self.tag);
        // One full disk does not keep the bytes from the other places.
        let mut result = Ok(());
        for pattern in &route.files {
            let path = name(pattern, info, &mut self.name);
            result = result.and(self.files.write(path, (rank, stream), &self.tag, bytes));
        }
        let (is_wanted, logs) = (!route.files_only, &mut self.style.torch_logs);
        let placed = (placement.ranks.get(rank.rank as usize)).filter(|_| rank.job == 0);
        if let Some(placed) = placed {
            let source = ((rank, stream), placed, info.rank);
            result = result.and(logs.write(source, &mut self.tag, bytes, &mut self.files));
        }
        if is_wanted && placed.is_none_or(|placed| logs.shows(placed.local_rank, stream)) {
            result = result.and(self.console.output((rank, stream), &self.tag, bytes));
        }
        result
    }

    /// Writes prun's own text to stderr.
    pub(crate) fn say(&mut self, text: &str) -> Result<()> {
        self.console.say(text)
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.console.flush()
    }
}

fn rank_info(
    placement: &Placement,
    share: Option<TorchShare>,
    RankId { job, rank }: RankId,
    stream: Stream,
) -> RankInfo<'_> {
    let host_index = (placement.ranks.get(rank as usize)).map_or(0, |placed| placed.host);
    let host = (placement.hosts.get(host_index as usize)).map_or("", |placed| &placed.host.name);
    RankInfo {
        job,
        rank: rank + share.map_or(0, |share| share.first_rank),
        stream,
        host,
        host_index: share.map_or(host_index, |share| share.node_rank),
        ranks: share.map_or(placement.ranks.len(), |share| share.size as usize),
    }
}

/// A rank keeps one file, so `%t` is the time at which the job began.
fn name<'a>(pattern: &Pattern, info: RankInfo<'_>, buffer: &'a mut Vec<u8>) -> &'a Path {
    buffer.clear();
    pattern.render(info, Duration::ZERO, buffer);
    Path::new(OsStr::from_bytes(buffer))
}

/// Checks the nearest thing that exists on the way to the pattern's files.
fn check_writable(pattern: &Pattern) -> Result<()> {
    let fixed = match &pattern.0[..] {
        [Field::Text(whole)] => whole.clone(),
        [Field::Text(start), ..] => [start, &b"*"[..]].concat(),
        _ => b"*".to_vec(),
    };
    let path = Path::new(OsStr::from_bytes(&fixed));
    let existing = path.ancestors().find(|ancestor| ancestor.exists());
    let existing = existing.unwrap_or(Path::new("."));
    let why = match (existing == path, existing.is_dir()) {
        (true, true) => "it is a directory".into(),
        (false, false) => format!("{} is not a directory", existing.display()),
        _ => match access(existing, AccessFlags::W_OK) {
            Ok(()) => return Ok(()),
            Err(errno) => format!("{}: {}", existing.display(), errno.desc()),
        },
    };
    let message = format!("cannot write output to {}: {why}", path.display());
    Err(Error::usage(message))
}
