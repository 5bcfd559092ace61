//! torchrun's logs: `--log-dir`, `--redirects`, `--tee` and the filters, in its layout of
//! `RUN-ID_RANDOM/attempt_N/LOCAL-RANK/stdout.log`.

use super::files::Files;
use super::line_tags::RankStream;
use crate::error::{Error, Result};
use crate::options::{Id, no_effect};
use crate::sources::Settings;
use prun::binding::{Placement, Rank};
use prun::options::{Value, ValueError};
use prun::{Job, RankId, Stream};
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
const NAMES: [&str; 2] = ["stdout", "stderr"];
const DEFAULT_PREFIX: &str = "[${role_name}${local_rank}]:";
/// A longer line is filtered in pieces.
const LONGEST_LINE: usize = 1 << 20;

/// The streams that an option chooses: 1 is stdout, 2 stderr and 3 both.
#[derive(Debug, Default)]
struct StreamChoice {
    all: u8,
    by_local_rank: BTreeMap<u32, u8>,
}

impl StreamChoice {
    /// Reads `3`, or `0:1,1:2`.
    fn parse(value: Value) -> Result<Self, ValueError> {
        const FORMS: &str =
            "1 (stdout), 2 (stderr) or 3 (both), or a list by local rank such as 0:1,1:3";
        let streams = |text: &str| text.parse().ok().filter(|&it| it <= 3);
        let pair = |item: &str| {
            let (rank, choice) = item.split_once(':')?;
            Some((rank.parse().ok()?, streams(choice)?))
        };
        let text = value.text()?;
        let (all, by_local_rank) = match streams(text) {
            Some(all) => (all, Some(BTreeMap::new())),
            None => (0, text.split(',').map(pair).collect()),
        };
        let by_local_rank = by_local_rank.ok_or(ValueError::Expected(FORMS))?;
        Ok(Self { all, by_local_rank })
    }

    fn has(&self, local_rank: u32, stream: Stream) -> bool {
        self.by_local_rank.get(&local_rank).unwrap_or(&self.all) >> index(stream) & 1 == 1
    }

    fn has_any(&self, stream: Stream) -> bool {
        let mut choices = self.by_local_rank.values().chain([&self.all]);
        choices.any(|choice| choice >> index(stream) & 1 == 1)
    }
}

/// The start of a line that is yet to be filtered, with the file and the prefix that it would get.
#[derive(Debug)]
struct OpenLine {
    file: PathBuf,
    prefix: String,
    bytes: Vec<u8>,
}

/// The default changes nothing.
#[derive(Debug, Default)]
pub(super) struct TorchLogs {
    root: Option<PathBuf>,
    redirects: StreamChoice,
    tee: StreamChoice,
    /// The local ranks that the console shows. If there are none, it shows all.
    shown: Vec<u32>,
    /// For each stream, the texts whose lines are copied.
    needles: [Vec<String>; 2],
    /// What stands before the lines of `--tee`, with `${rank}` and the like in it.
    prefix: String,
    role: String,
    /// This run's folders, once they are made.
    folders: Option<prun::TorchLogs>,
    open_lines: BTreeMap<(u32, usize), OpenLine>,
}

impl TorchLogs {
    pub(super) fn new(settings: &Settings, notes: &mut Vec<String>) -> Result<Self> {
        let ranks = |list: Value| {
            let number = |item: &str| Value::new(item.trim()).number("local ranks such as 0,1");
            list.text()?.split_terminator(',').map(number).collect()
        };
        let prefix = settings
            .environment
            .get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
        let root = settings.get(Id::LogDir).filter(|it| !it.value.is_empty());
        let mut logs = Self {
            root: root.map(|setting| setting.path()).transpose()?,
            redirects: settings
                .read(Id::Redirects, StreamChoice::parse)?
                .unwrap_or_default(),
            tee: settings
                .read(Id::Tee, StreamChoice::parse)?
                .unwrap_or_default(),
            shown: settings
                .read(Id::LocalRanksFilter, ranks)?
                .unwrap_or_default(),
            prefix: (prefix.filter(|it| !it.is_empty()))
                .map_or(DEFAULT_PREFIX.into(), |it| it.to_string_lossy().into()),
            ..Self::default()
        };
        if logs
            .root
            .take_if(|root| root == Path::new("/dev/null"))
            .is_some()
        {
            let unused = [Id::Redirects, Id::Tee]
                .into_iter()
                .filter_map(|id| settings.get(id));
            notes.extend(unused.map(|it| no_effect(&it.origin, "the log directory is /dev/null")));
            (logs.redirects, logs.tee) = Default::default();
        }
        for (stream, id) in STREAMS
            .into_iter()
            .zip([Id::StdoutFilters, Id::StderrFilters])
        {
            match settings.get(id).filter(|it| !it.value.is_empty()) {
                Some(setting) if logs.tee.has_any(stream) => {
                    logs.needles[index(stream)] = split_needles(setting.read(Value::text)?);
                }
                Some(setting) => notes.push(no_effect(
                    &setting.origin,
                    "it filters only what --tee shows",
                )),
                None => {}
            }
        }
        Ok(logs)
    }

    /// Says whether a file gets stdout, which then should not be a terminal.
    pub(super) fn keeps_stdout(&self) -> bool {
        self.keeps(Stream::Stdout)
    }

    fn keeps(&self, stream: Stream) -> bool {
        self.redirects.has_any(stream) || self.tee.has_any(stream)
    }

    pub(super) fn begin_run(&mut self, job: &mut Job, attempt: u32) -> Result<Option<String>> {
        if self.root.is_none() && !STREAMS.into_iter().any(|stream| self.keeps(stream)) {
            return Ok(None);
        }
        let variable = |name: &str, default: &str| {
            let found = job.environment.set.iter().rfind(|(set, _)| set == name);
            found.map_or(default.into(), |(_, value)| {
                value.to_string_lossy().into_owned()
            })
        };
        self.role = variable("ROLE_NAME", "default");
        let (folder, note) = match self.folders.take() {
            Some(folders) => (folders.folder, None),
            None => {
                let root = self.root.clone().unwrap_or_else(std::env::temp_dir);
                let made = self.make_folder(&root, &variable("TORCHELASTIC_RUN_ID", "none"));
                let folder = made.map_err(|error| Error::writing(root.display(), &error))?;
                let note = format!(
                    "the logs are in {}; --log-dir chooses the place",
                    folder.display()
                );
                (folder, self.root.is_none().then_some(note))
            }
        };
        self.folders = Some(prun::TorchLogs { folder, attempt });
        job.torch_options.logs = self.folders.clone();
        Ok(note)
    }

    fn make_folder(&self, root: &Path, run_id: &str) -> io::Result<PathBuf> {
        let private = |parent: &Path, prefix: &str| {
            let mut builder = tempfile::Builder::new();
            builder
                .prefix(prefix)
                .rand_bytes(8)
                .permissions(PermissionsExt::from_mode(0o700));
            Ok::<_, io::Error>(builder.tempdir_in(parent)?.keep())
        };
        fs::create_dir_all(root)?;
        let root = match self.root {
            Some(_) => std::path::absolute(root)?,
            None => private(root, "torchelastic_")?,
        };
        private(&root, &format!("{}_", run_id.replace('/', "_")))
    }

    /// Makes every rank's folder and files, so that they exist even if it writes nothing.
    pub(super) fn prepare(&self, placement: &Placement, files: &mut Files) -> Result<()> {
        let Some(folders) = &self.folders else {
            return Ok(());
        };
        for placed in &placement.ranks {
            let folder = folders
                .attempt_folder(placed.host)
                .join(placed.local_rank.to_string());
            let made = DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&folder);
            made.map_err(|error| Error::writing(folder.display(), &error))?;
            for stream in STREAMS {
                let paths = [self.log(placed, stream), self.filtered_log(placed, stream)];
                (paths.iter().flatten()).try_for_each(|path| files.clear(path, true))?;
            }
        }
        Ok(())
    }

    fn is_logged(&self, local_rank: u32, stream: Stream) -> bool {
        self.redirects.has(local_rank, stream) || self.tee.has(local_rank, stream)
    }

    fn log(&self, placed: &Rank, stream: Stream) -> Option<PathBuf> {
        let folders = self
            .folders
            .as_ref()
            .filter(|_| self.is_logged(placed.local_rank, stream))?;
        let name = format!("{}/{}.log", placed.local_rank, NAMES[index(stream)]);
        Some(folders.attempt_folder(placed.host).join(name))
    }

    fn filtered_log(&self, placed: &Rank, stream: Stream) -> Option<PathBuf> {
        let folders = self
            .folders
            .as_ref()
            .filter(|_| !self.needles[index(stream)].is_empty())?;
        let name = format!("filtered_{}.log", NAMES[index(stream)]);
        Some(folders.attempt_folder(placed.host).join(name))
    }

    /// Says whether the console gets this stream.
    pub(super) fn shows(&self, local_rank: u32, stream: Stream) -> bool {
        (self.shown.is_empty() || self.shown.contains(&local_rank))
            && (self.tee.has(local_rank, stream) || !self.is_logged(local_rank, stream))
    }

    /// Writes to the logs, and adds to the console's `tag`. The last part of the source is `RANK`.
    pub(super) fn write(
        &mut self,
        (source, placed, rank): (RankStream, &Rank, u32),
        tag: &mut Vec<u8>,
        bytes: &[u8],
        files: &mut Files,
    ) -> Result<()> {
        let (local_rank, stream) = (placed.local_rank, source.1);
        let Some(log) = self.log(placed, stream) else {
            return Ok(());
        };
        let mut result = files.write(&log, source, b"", bytes);
        if !self.shows(local_rank, stream) {
            return result;
        }
        let prefix = self.prefix(rank, local_rank);
        tag.extend_from_slice(prefix.as_bytes());
        if let Some(file) = self.filtered_log(placed, stream) {
            let key = (source.0.rank, index(stream));
            let line = self.open_lines.entry(key).or_insert_with(|| OpenLine {
                file,
                prefix,
                bytes: Vec::new(),
            });
            for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                line.bytes.extend_from_slice(piece);
                if piece.ends_with(b"\n") || line.bytes.len() >= LONGEST_LINE {
                    result = result.and(line.filter(&self.needles[key.1], source, files));
                }
            }
        }
        result
    }

    fn prefix(&self, rank: u32, local_rank: u32) -> String {
        let fields = [
            ("rank", rank.to_string()),
            ("local_rank", local_rank.to_string()),
            ("role_name", self.role.clone()),
        ];
        fields
            .iter()
            .fold(self.prefix.clone(), |text, (name, value)| {
                (text.replace(&format!("${{{name}}}"), value)).replace(&format!("${name}"), value)
            })
    }

    /// Filters the last lines that had no end.
    pub(super) fn end_run(&mut self, files: &mut Files) -> Result<()> {
        let mut lines = std::mem::take(&mut self.open_lines).into_iter();
        lines.try_for_each(|((rank, stream), mut line)| {
            line.filter(
                &self.needles[stream],
                (RankId { job: 0, rank }, STREAMS[stream]),
                files,
            )
        })
    }
}

impl OpenLine {
    /// Copies the line to its file if it holds one of the texts, and begins the next.
    fn filter(&mut self, needles: &[String], source: RankStream, files: &mut Files) -> Result<()> {
        let line = std::mem::take(&mut self.bytes);
        let is_held = |needle: &String| memchr::memmem::find(&line, needle.as_bytes()).is_some();
        match needles.iter().any(is_held) {
            true => files.write(&self.file, source, self.prefix.as_bytes(), &line),
            false => Ok(()),
        }
    }
}

fn index(stream: Stream) -> usize {
    usize::from(stream == Stream::Stderr)
}

/// Splits a list in which two commas stand for one. No argument can hold a NUL.
fn split_needles(list: &str) -> Vec<String> {
    let list = list.replace(",,", "\0");
    list.split(',').map(|it| it.replace('\0', ",")).collect()
}
