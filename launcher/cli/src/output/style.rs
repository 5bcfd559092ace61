//! What the output options add up to. Each flag keeps the format of the launcher that it is from.

use super::pattern::{Pattern, Piece};
use crate::error::Result;
use crate::given::Given;
use crate::options::{Id, abbreviated, no_effect};
use crate::settings::Settings;
use prun::Stream;
use prun::options::Value;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// Where one stream of every rank goes.
#[derive(Clone, Debug, Default)]
pub(super) struct Route {
    pub(super) files: Vec<Pattern>,
    /// The stream goes only to the files.
    pub(super) diverted: bool,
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
}

/// The parts of a tag that Open MPI's options ask for.
#[derive(Default)]
struct Marks {
    tag: bool,
    host: bool,
    time: bool,
    rank: bool,
    /// They were asked for in Open MPI 5's way, whose format differs a little.
    newer: bool,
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
            ..Self::default()
        };
        let mut marks = Marks {
            tag: settings.is_on(Id::TagOutput)?,
            time: settings.is_on(Id::TimestampOutput)?,
            rank: settings.is_on(Id::PrependRank)?,
            ..Marks::default()
        };
        if let Some(given) = settings.get(Id::OutputFolder) {
            // Open MPI 4 takes `FOLDER:nocopy` too.
            let value = given.value.as_bytes();
            let bare = value.strip_suffix(b":nocopy");
            style.add_folder(given, OsStr::from_bytes(bare.unwrap_or(value)))?;
            style.divert_if(bare.is_some());
        }
        for given in settings.all(Id::Output) {
            style.add_list(given, &mut marks, notes)?;
        }
        let ids = [Id::OutfilePattern, Id::ErrfilePattern];
        for (id, route) in ids.into_iter().zip(&mut style.routes) {
            if let Some(given) = settings.get(id) {
                route.files.push(pattern(given, given.path()?.as_os_str())?);
                route.diverted = true;
            }
        }
        if let Some(given) = settings.get(Id::ErrfilePattern).filter(|_| style.merge) {
            notes.push(no_effect(&given.origin, "stderr is merged into stdout"));
        }

        let mut tag = Pattern::default();
        if settings.is_on(Id::PrependTimestamp)? {
            tag = tag.then("%D : ");
        }
        tag = tag.then(marks.pattern());
        if let Some(given) = settings.get(Id::PrependPattern) {
            tag.0.extend(pattern(given, &given.value)?.0);
        }
        Ok(Self { tag, ..style })
    }

    /// Says whether any of the ranks' stdout reaches prun's.
    pub(crate) fn shows_stdout(&self) -> bool {
        !self.route(Stream::Stdout).diverted
    }

    pub(super) fn route(&self, stream: Stream) -> &Route {
        &self.routes[usize::from(stream == Stream::Stderr)]
    }

    /// Reads Open MPI 5's `--output tag,dir=out:nocopy`.
    fn add_list(
        &mut self,
        given: &Given,
        marks: &mut Marks,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let mut copy = true;
        let items = Value(&given.value).list(b',');
        for item in items.flat_map(|item| item.list(b':')) {
            let (name, value) = item.assignment().unwrap_or((item.0, "".as_ref()));
            match given.read(|_| abbreviated(Value(name), &ITEMS))? {
                Item::Folder => self.add_folder(given, value)?,
                Item::File => {
                    let stem = literal_path(given, value)?.then(".%J.%R");
                    for (route, end) in self.routes.iter_mut().zip([".out", ".err"]) {
                        route.files.push(stem.clone().then(end));
                    }
                }
                _ if !value.is_empty() => {
                    return Err(given.error(format!("{} takes no value", name.display())));
                }
                Item::Tag => (marks.tag, marks.newer) = (true, true),
                Item::Detailed => (marks.tag, marks.host, marks.newer) = (true, true, true),
                Item::Time => (marks.time, marks.newer) = (true, true),
                Item::Rank => marks.rank = true,
                Item::Merge => self.merge = true,
                Item::Copy(wanted) => copy = wanted,
                Item::Raw => {
                    let why = "a part of a line is always passed on after a moment";
                    notes.push(no_effect(format!("{} raw", given.origin), why));
                }
            }
        }
        if !copy && self.routes[0].files.is_empty() {
            return Err(given.error("nocopy needs dir=FOLDER or file=NAME"));
        }
        self.divert_if(!copy);
        Ok(())
    }

    fn divert_if(&mut self, wanted: bool) {
        (self.routes.iter_mut()).for_each(|route| route.diverted |= wanted);
    }

    fn add_folder(&mut self, given: &Given, folder: &OsStr) -> Result<()> {
        let name = literal_path(given, folder)?.then("/%J/rank.%R/%S");
        for route in &mut self.routes {
            if !route.files.contains(&name) {
                route.files.push(name.clone());
            }
            route.eager = true;
        }
        Ok(())
    }
}

impl Marks {
    fn pattern(&self) -> String {
        let parts = [
            (self.time, if self.newer { "[%C]" } else { "%C" }),
            (self.tag, "[%J,%r]"),
            (self.host, "[%h]"),
            (self.time || self.tag, "<%S>:"),
            (self.newer, " "),
            (self.rank, "[%r] "),
        ];
        let wanted = parts.into_iter().filter(|(wanted, _)| *wanted);
        wanted.map(|(_, part)| part).collect()
    }
}

fn pattern(given: &Given, text: &OsStr) -> Result<Pattern> {
    given.read(|_| Pattern::parse(text.as_bytes()))
}

/// Starts a pattern with a path in which `%` means nothing.
fn literal_path(given: &Given, path: &OsStr) -> Result<Pattern> {
    let path = given.read(|_| Value(path).path())?.into_os_string();
    Ok(Pattern(vec![Piece::Text(path.into_vec())]))
}
