//! The files that `--report` and `--report-pid` write.

use crate::error::{Error, Result};
use crate::output::BlockingWriter;
use crate::setting::Setting;
use prun::inspect::Frame;
use prun::{Backtrace, Crash, Exit, Failure, FailureKind, Outcome, RankId, RankResult};
use serde_json::{Value, json};
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

pub(crate) struct ReportFile {
    path: PathBuf,
    file: File,
    started: Duration,
    began: Instant,
    /// The failures of the runs that were followed by a restart.
    restarts: Vec<Value>,
}

impl ReportFile {
    /// Makes the file at once, so that a bad path is refused before the job and not after it, and
    /// an earlier job's report is not taken for this one's.
    pub(crate) fn create(setting: &Setting) -> Result<Self> {
        Ok(Self {
            file: open(setting)?,
            path: setting.path()?,
            started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            began: Instant::now(),
            restarts: Vec::new(),
        })
    }

    pub(crate) fn add_restart(&mut self, cause: &Failure) {
        self.restarts.push(describe_failure(cause));
    }

    /// Writes the report. `outcome` is that of the last run, or says why there was none.
    pub(crate) fn write(self, status: u8, outcome: Result<&Outcome, &Failure>) -> Result<()> {
        let (failure, ranks) = match outcome {
            Ok(outcome) => (outcome.failure.as_ref(), &outcome.ranks[..]),
            Err(failure) => (Some(failure), &[][..]),
        };
        let head = json!({
            "schema": 1,
            "status": status,
            "failure": failure.map(describe_failure),
            "restarts": self.restarts,
            "started": self.started.as_secs_f64(),
            "elapsed_seconds": self.began.elapsed().as_secs_f64(),
        })
        .to_string();
        // Ranks are streamed, one a line, since there may be a million.
        let mut file = BufWriter::new(BlockingWriter(&self.file));
        let mut write = || {
            write!(file, "{},\"ranks\":[", &head[..head.len() - 1])?;
            for (index, rank) in ranks.iter().enumerate() {
                let comma = if index == 0 { "" } else { "," };
                write!(file, "{comma}\n{}", describe_rank(rank))?;
            }
            writeln!(file, "\n]}}")?;
            file.flush()
        };
        write().map_err(|error| Error::writing(self.path.display(), &error))
    }
}

pub(crate) fn write_pid(setting: &Setting) -> Result<()> {
    let line = format!("{}\n", std::process::id());
    let written = BlockingWriter(open(setting)?).write_all(line.as_bytes());
    written.map_err(|error| Error::writing(setting.value.display(), &error))
}

/// Opens and empties the file that an option names. prun's own stdout and stderr are not emptied.
fn open(setting: &Setting) -> Result<File> {
    let path = setting.path()?;
    let opened = match path.to_str().unwrap_or_default() {
        "-" | "/dev/stdout" | "/dev/fd/1" => io::stdout().as_fd().try_clone_to_owned(),
        "+" | "/dev/stderr" | "/dev/fd/2" => io::stderr().as_fd().try_clone_to_owned(),
        // Without its value, the option takes the program's name.
        _ if is_program(&path) => {
            return Err(setting.error(
                "this is a program, and would be overwritten; name a file for the report before it",
            ));
        }
        _ if path.starts_with("/dev/fd") => {
            (File::options().append(true).open(&path)).map(Into::into)
        }
        _ => File::create(&path).map(Into::into),
    };
    let refuse = |error| setting.error(Error::writing(path.display(), &error).report);
    opened.map(File::from).map_err(refuse)
}

/// Decides by the content, since some file systems call every file executable.
fn is_program(path: &Path) -> bool {
    let mut start = [0; 4];
    // Opening a FIFO would wait.
    path.is_file()
        && File::open(path).is_ok_and(|mut file| file.read_exact(&mut start).is_ok())
        && matches!(start, [0x7f, b'E', b'L', b'F'] | [b'#', b'!', ..])
}

fn describe_failure(failure: &Failure) -> Value {
    let (kind, rank) = match failure.kind() {
        FailureKind::Request => ("request", None),
        FailureKind::Program => ("program", None),
        FailureKind::Rank(id) => ("rank", Some(id)),
        FailureKind::Timeout => ("timeout", None),
        FailureKind::Stopped => ("stopped", None),
        _ => ("host", None),
    };
    let (job, rank) = rank.map(|id| (id.job, id.rank)).unzip();
    let (status, message) = (failure.status(), failure.to_string());
    let crash = failure.crash().map(describe_crash);
    json!({
        "kind": kind, "job": job, "rank": rank, "status": status, "message": message, "crash": crash,
    })
}

fn describe_crash((id, crash): (RankId, &Crash)) -> Value {
    let backtrace = |it: &Backtrace| {
        json!({
            "program": it.program,
            "pid": it.pid,
            "thread": it.thread,
            "cause": it.cause,
            "frames": it.frames.iter().map(describe_frame).collect::<Value>(),
            "note": it.note,
        })
    };
    json!({
        "job": id.job,
        "rank": id.rank,
        "signal": crash.signal,
        "core_dumped": crash.core.dumped,
        "core_file": crash.core.path,
        "backtrace": crash.backtrace.as_ref().map(backtrace),
    })
}

/// A frame of a stack, as `--report` and `prunctl stacks --json` give it.
pub fn describe_frame(frame: &Frame) -> Value {
    json!({"function": frame.function, "source": frame.source, "library": frame.library})
}

fn describe_rank(rank: &RankResult) -> Value {
    let usage = rank.usage.as_deref();
    json!({
        "job": rank.id.job,
        "rank": rank.id.rank,
        "host": &*rank.host,
        "status": rank.exit.map(Exit::status),
        "signal": match rank.exit {
            Some(Exit::Signal(signal)) => Some(signal),
            _ => None,
        },
        "started": usage.map(|usage| usage.started.as_secs_f64()),
        "elapsed_seconds": usage.map(|usage| usage.elapsed.as_secs_f64()),
        "user_seconds": usage.map(|usage| usage.user.as_secs_f64()),
        "system_seconds": usage.map(|usage| usage.system.as_secs_f64()),
        "peak_memory_bytes": usage.map(|usage| usage.peak_memory),
    })
}
