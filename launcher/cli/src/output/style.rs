//! What the output options add up to. Each flag keeps the format of the launcher that it is from.

use super::pattern::{Field, Pattern};
use super::torch_logs::TorchLogs;
use crate::error::Result;
use crate::options::{Id, abbreviated, no_effect};
use crate::setting::Setting;
use crate::sources::Settings;
use prun::Stream;
use prun::options::Value;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// Where one stream of every rank goes.
#[derive(Clone, Debug, Default)]
pub(super) struct Route {
    pub(super) files: Vec<Pattern>,
    /// The stream goes only to the files.
    pub(super) files_only: bool,
    /// Even a rank that writes nothing gets its files.
    pub(super) eager: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Style {
    /// The pattern that stands before each line.
    pub(super) tag: Pattern,
    /// The routes of stdout and of stderr.
    pub(super) routes: [Route; 2],
    pub(crate) merge: bool,
    pub(super) torch_logs: TorchLogs,
}

/// The parts of a tag that Open MPI's options ask for.
#[derive(Default)]
struct TagParts {
    tag: bool,
    host: bool,
    time: bool,
    rank: bool,
    /// The parts were asked for in Open MPI 5's way, whose format differs a little.
    is_ompi5: bool,
}

#[derive(Clone, Copy)]
enum Item {
    Tag,
    Detailed,
    Rank,
    Time,
    Merge,
    Folder,
    File,
    Copy(bool),
    Raw,
}

/// The items of `--output`. An abbreviation means the first that starts with it.
const ITEMS: [(&str, Item); 11] = [
    ("tag", Item::Tag),
    ("tag-detailed", Item::Detailed),
    ("tag-fullname", Item::Tag),
    ("rank", Item::Rank),
    ("timestamp", Item::Time),
    ("merge-stderr-to-stdout", Item::Merge),
    ("directory", Item::Folder),
    ("filename", Item::File),
    ("nocopy", Item::Copy(false)),
    ("copy", Item::Copy(true)),
    ("raw", Item::Raw),
];

impl Style {
    pub(crate) fn new(settings: &Settings, notes: &mut Vec<String>) -> Result<Self> {
        let mut style = Self {
            merge: settings.is_on(Id::MergeStderr)?,
            torch_logs: TorchLogs::new(settings, notes)?,
            ..Self::default()
        };
        let mut parts = TagParts {
            tag: settings.is_on(Id::TagOutput)?,
            time: settings.is_on(Id::TimestampOutput)?,
            rank: settings.is_on(Id::PrependRank)?,
            ..TagParts::default()
        };
        if let Some(setting) = settings.get(Id::OutputFolder) {
            // Open MPI 4 takes `DIR:nocopy` too.
            let value = setting.value.as_bytes();
            let bare = value.strip_suffix(b":nocopy");
            style.add_folder(setting, OsStr::from_bytes(bare.unwrap_or(value)))?;
            style.files_only_if(bare.is_some());
        }
        for setting in settings.all(Id::Output) {
            style.add_list(setting, &mut parts, notes)?;
        }
        let ids = [Id::OutfilePattern, Id::ErrfilePattern];
        for (id, route) in ids.into_iter().zip(&mut style.routes) {
            if let Some(setting) = settings.get(id) {
                route
                    .files
                    .push(pattern(setting, setting.path()?.as_os_str())?);
                route.files_only = true;
            }
        }
        if let Some(setting) = settings.get(Id::ErrfilePattern).filter(|_| style.merge) {
            notes.push(no_effect(&setting.origin, "stderr is merged into stdout"));
        }

        let mut tag = Pattern::default();
        if settings.is_on(Id::PrependTimestamp)? {
            tag = tag.then("%D : ");
        }
        tag = tag.then(parts.pattern());
        if let Some(setting) = settings.get(Id::PrependPattern) {
            tag.0.extend(pattern(setting, &setting.value)?.0);
        }
        Ok(Self { tag, ..style })
    }

    /// Says whether any of the ranks' stdout reaches prun's.
    pub(crate) fn shows_stdout(&self) -> bool {
        !self.route(Stream::Stdout).files_only && !self.torch_logs.keeps_stdout()
    }

    pub(super) fn route(&self, stream: Stream) -> &Route {
        &self.routes[usize::from(stream == Stream::Stderr)]
    }

    /// Reads Open MPI 5's `--output tag,dir=out:nocopy`.
    fn add_list(
        &mut self,
        setting: &Setting,
        parts: &mut TagParts,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let mut copy = true;
        let items = Value(&setting.value).list(b',');
        for item in items.flat_map(|item| item.list(b':')) {
            let (name, value) = item.assignment().unwrap_or((item.0, "".as_ref()));
            match setting.read(|_| abbreviated(Value(name), &ITEMS))? {
                Item::Folder => self.add_folder(setting, value)?,
                Item::File => {
                    let stem = literal_path(setting, value)?.then(".%J.%R");
                    for (route, end) in self.routes.iter_mut().zip([".out", ".err"]) {
                        route.files.push(stem.clone().then(end));
                    }
                }
                _ if !value.is_empty() => {
                    return Err(setting.error(format!("{} takes no value", name.display())));
                }
                Item::Tag => (parts.tag, parts.is_ompi5) = (true, true),
                Item::Detailed => (parts.tag, parts.host, parts.is_ompi5) = (true, true, true),
                Item::Time => (parts.time, parts.is_ompi5) = (true, true),
                Item::Rank => parts.rank = true,
                Item::Merge => self.merge = true,
                Item::Copy(wanted) => copy = wanted,
                Item::Raw => {
                    let why = "an unfinished line is always forwarded after a short delay";
                    notes.push(no_effect(format!("{} raw", setting.origin), why));
                }
            }
        }
        if !copy && self.routes[0].files.is_empty() {
            return Err(setting.error("nocopy needs dir=DIR or file=NAME"));
        }
        self.files_only_if(!copy);
        Ok(())
    }

    fn files_only_if(&mut self, wanted: bool) {
        (self.routes.iter_mut()).for_each(|route| route.files_only |= wanted);
    }

    fn add_folder(&mut self, setting: &Setting, folder: &OsStr) -> Result<()> {
        let name = literal_path(setting, folder)?.then("/%J/rank.%R/%S");
        for route in &mut self.routes {
            if !route.files.contains(&name) {
                route.files.push(name.clone());
            }
            route.eager = true;
        }
        Ok(())
    }
}

impl TagParts {
    fn pattern(&self) -> String {
        let parts = [
            (self.time, if self.is_ompi5 { "[%C]" } else { "%C" }),
            (self.tag, "[%J,%r]"),
            (self.host, "[%h]"),
            (self.time || self.tag, "<%S>:"),
            (self.is_ompi5, " "),
            (self.rank, "[%r] "),
        ];
        let wanted = parts.into_iter().filter(|(wanted, _)| *wanted);
        wanted.map(|(_, part)| part).collect()
    }
}

fn pattern(setting: &Setting, text: &OsStr) -> Result<Pattern> {
    setting.read(|_| Pattern::parse(text.as_bytes()))
}

/// Starts a pattern with a path in which `%` means nothing.
fn literal_path(setting: &Setting, path: &OsStr) -> Result<Pattern> {
    let path = setting.read(|_| Value(path).path())?.into_os_string();
    Ok(Pattern(vec![Field::Text(path.into_vec())]))
}
