//! What the output options add up to. Each flag keeps the format of the launcher that it is from.

use super::pattern::{Pattern, Piece};
use crate::error::Result;
use crate::options::Id;
use crate::settings::{Given, Settings, values};
use prun::Stream;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

const CTIME: &CStr = c"%a %b %e %H:%M:%S %Y";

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
    /// Stands before each line.
    pub(super) tag: Pattern,
    /// For stdout and stderr.
    pub(super) routes: [Route; 2],
    pub(crate) merge: bool,
}

/// The marks that Open MPI's options ask for.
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

/// The first that starts with a word is the one meant.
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
            style.add_folder(given, bare.unwrap_or(value))?;
            style
                .routes
                .iter_mut()
                .for_each(|route| route.diverted = bare.is_some());
        }
        for given in settings.all(Id::Output) {
            style.add_list(given, &mut marks, notes)?;
        }
        for (id, route) in [Id::OutfilePattern, Id::ErrfilePattern]
            .into_iter()
            .zip(&mut style.routes)
        {
            if let Some(given) = settings.get(id) {
                route.files.push(pattern(given, given.path()?.as_os_str())?);
                route.diverted = true;
            }
        }
        if let Some(given) = settings.get(Id::ErrfilePattern).filter(|_| style.merge) {
            let origin = &given.origin;
            notes.push(format!(
                "{origin} has no effect: stderr is merged into stdout"
            ));
        }

        let mut tag = Pattern::default();
        if settings.is_on(Id::PrependTimestamp)? {
            tag = tag.with(Piece::Date(c"%Y-%m-%d %H:%M:%S")).text(" : ");
        }
        tag = marks.add_to(tag);
        if let Some(given) = settings.get(Id::PrependPattern) {
            tag.0.extend(pattern(given, &given.value)?.0);
        }
        Ok(Self { tag, ..style })
    }

    /// Whether any of the ranks' stdout reaches prun's.
    pub(crate) fn shows_stdout(&self) -> bool {
        !self.route(Stream::Stdout).diverted
    }

    pub(super) fn route(&self, stream: Stream) -> &Route {
        &self.routes[usize::from(stream == Stream::Stderr)]
    }

    /// Open MPI 5's `--output tag,dir=out:nocopy`.
    fn add_list(
        &mut self,
        given: &Given,
        marks: &mut Marks,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let mut copy = true;
        for item in values::list(&given.value, b',').flat_map(|item| values::list(item, b':')) {
            let (name, value) = crate::line::split_assignment(item).unwrap_or((item, "".as_ref()));
            let name = name.to_string_lossy();
            match values::abbreviated(&name, &ITEMS).map_err(|why| given.error(why))? {
                Item::Folder => self.add_folder(given, value.as_bytes())?,
                Item::File => {
                    let stem = start_of_name(given, value.as_bytes())?
                        .text(".")
                        .with(Piece::Job(1))
                        .text(".")
                        .with(Piece::PaddedRank);
                    for (route, end) in self.routes.iter_mut().zip([".out", ".err"]) {
                        route.files.push(stem.clone().text(end));
                    }
                }
                _ if !value.is_empty() => return Err(given.error(format!("{name} takes no value"))),
                Item::Tag => (marks.tag, marks.newer) = (true, true),
                Item::Detailed => (marks.tag, marks.host, marks.newer) = (true, true, true),
                Item::Time => (marks.time, marks.newer) = (true, true),
                Item::Rank => marks.rank = true,
                Item::Merge => self.merge = true,
                Item::Copy(wanted) => copy = wanted,
                Item::Raw => {
                    let why = "a part of a line is always passed on after a moment";
                    notes.push(format!("{} raw has no effect: {why}", given.origin));
                }
            }
        }
        if !copy && self.routes[0].files.is_empty() {
            return Err(given.error("nocopy needs dir=FOLDER or file=NAME"));
        }
        self.routes
            .iter_mut()
            .for_each(|route| route.diverted |= !copy);
        Ok(())
    }

    fn add_folder(&mut self, given: &Given, folder: &[u8]) -> Result<()> {
        let name = start_of_name(given, folder)?
            .text("/")
            .with(Piece::Job(1))
            .text("/rank.")
            .with(Piece::PaddedRank);
        let name = name.text("/").with(Piece::Stream);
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
    fn add_to(&self, mut tag: Pattern) -> Pattern {
        if self.time && self.newer {
            tag = tag.text("[").with(Piece::Date(CTIME)).text("]");
        } else if self.time {
            tag = tag.with(Piece::Date(CTIME));
        }
        if self.tag {
            tag = tag
                .text("[")
                .with(Piece::Job(1))
                .text(",")
                .with(Piece::Rank)
                .text("]");
        }
        if self.host {
            tag = tag.text("[").with(Piece::Host).text("]");
        }
        if self.time || self.tag {
            tag = tag
                .text("<")
                .with(Piece::Stream)
                .text(if self.newer { ">: " } else { ">:" });
        }
        if self.rank {
            tag = tag.text("[").with(Piece::Rank).text("] ");
        }
        tag
    }
}

fn pattern(given: &Given, text: &OsStr) -> Result<Pattern> {
    Pattern::parse(text.as_bytes()).map_err(|why| given.error(why))
}

fn start_of_name(given: &Given, path: &[u8]) -> Result<Pattern> {
    if path.is_empty() {
        return Err(given.error("expected a path"));
    }
    Ok(Pattern::default().text(values::path(OsStr::from_bytes(path)).as_os_str().as_bytes()))
}
