//! Parses rankfiles, which have lines such as `rank 1=n1 slot=1:0-3`.

use std::ops::RangeInclusive;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::cpuset::parse_runs;
use crate::hostlist::{Entry, parse_single};
use crate::parse::{ParseError, Parsed, first_word, number};
use crate::text::{FileError, TextFile};
use crate::{Error, HostList, Result, limits};

/// Some CPUs of a `slot=` list.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    /// The packages that the CPUs are counted within. Without any, they count across the host.
    pub(crate) packages: Option<RangeInclusive<u32>>,
    /// The CPUs, or `None` for all of them.
    pub(crate) cpus: Option<RangeInclusive<u32>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Line {
    rank: u32,
    /// A position in [`Rankfile::hosts`].
    pub(crate) host: u32,
    /// A position in [`Rankfile::slots`].
    pub(crate) slot: u32,
    /// The offsets in the text at which the line's rank number, host and CPUs start.
    starts: [u32; 3],
}

/// The part of a line that an error points at.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Rank,
    Host,
    Slot,
}

/// A parsed rankfile. Equal hosts and lists are stored once.
#[derive(Clone, Debug)]
pub(crate) struct Rankfile {
    file: TextFile,
    /// The lines in rank order, without repeats.
    pub(crate) lines: Vec<Line>,
    pub(crate) hosts: Vec<Entry>,
    /// The distinct `slot=` lists. An empty list leaves its rank unbound.
    pub(crate) slots: Vec<Vec<Group>>,
}

impl Rankfile {
    pub(crate) fn parse(file: TextFile) -> Result<Self> {
        let file = file.with_plain_spaces();
        let mut lines = Vec::new();
        let (mut hosts, mut slots) = (IndexMap::default(), IndexMap::default());
        for statement in file.statements() {
            let parsed = split_line(statement).and_then(|parts @ [rank, host, slot]| {
                Ok(Line {
                    rank: number(rank, "a rank number", limits::RANKS - 1)?,
                    host: intern(&mut hosts, host, parse_single)?,
                    slot: intern(&mut slots, slot, parse_groups)?,
                    starts: parts.map(|part| file.span_of(part).map_or(0, |at| at.start as u32)),
                })
            });
            lines.push(parsed.map_err(|error| error.in_file(&file))?);
        }
        lines.sort_by_key(|line| line.rank);
        let rankfile = Self {
            lines,
            hosts: hosts.into_values().collect(),
            slots: slots.into_values().collect(),
            file,
        };
        let mut pairs = rankfile.lines.windows(2);
        if let Some([_, again]) = pairs.find(|pair| pair[0].rank == pair[1].rank) {
            let message = format!("rank {} already has a line", again.rank);
            return Err(rankfile.error(again, Field::Rank, message));
        }
        Ok(rankfile)
    }

    /// Keeps the lines of the first `count` ranks, all of which must be there.
    pub(crate) fn keep(&mut self, count: usize) -> Result<()> {
        let listed = self.lines.len();
        self.lines.truncate(count);
        let mut numbered = self.lines.iter().zip(0..);
        if let Some((line, missing)) = numbered.find(|(line, rank)| line.rank != *rank) {
            let message =
                format!("rank {missing} has no line; number the ranks from 0, without gaps");
            return Err(self.error(line, Field::Rank, message));
        }
        let message = match listed {
            0 => "places no rank; write lines such as: rank 0=n1 slot=0-3".to_owned(),
            _ if listed >= count => return Ok(()),
            _ => format!("places only {listed} of the {count} ranks; add lines or lower -n"),
        };
        Err(FileError::new(self.file.path(), message).into())
    }

    /// Returns each line's host, in rank order and without repeats.
    pub(crate) fn own_hosts(&self) -> HostList {
        let mut seen = vec![false; self.hosts.len()];
        let hosts = self.lines.iter().map(|line| line.host as usize);
        let firsts = hosts.filter(|&host| !std::mem::replace(&mut seen[host], true));
        let entries = firsts.map(|host| self.hosts[host].clone()).collect();
        HostList { entries }
    }

    pub(crate) fn error(&self, line: &Line, field: Field, message: String) -> Error {
        let start = line.starts[field as usize] as usize;
        let rest = &self.file.text()[start..];
        let end = rest.find(|c: char| c.is_whitespace() || c == '=');
        let span = start..start + end.unwrap_or(rest.len());
        self.file.error_at(span, message).into()
    }
}

/// Returns the position of `text` among the `values`, and parses it if it is new.
fn intern<'a, T>(
    values: &mut IndexMap<&'a str, T, FxBuildHasher>,
    text: &'a str,
    parse: fn(&'a str) -> Parsed<'a, T>,
) -> Parsed<'a, u32> {
    Ok(match values.get_index_of(text) {
        Some(position) => position as u32,
        None => values.insert_full(text, parse(text)?).0 as u32,
    })
}

/// Returns a line's rank number, host and CPUs.
fn split_line(line: &str) -> Parsed<'_, [&str; 3]> {
    let rest = match line.split_at_checked(4) {
        Some((keyword, rest)) if keyword.eq_ignore_ascii_case("rank") => rest,
        _ => {
            let what = "a line such as 'rank 0=n1 slot=0-3'";
            return Err(ParseError::expected(what, first_word(line, None).0));
        }
    };
    let (rank, rest) = first_word(rest, Some(b'='));
    let Some(rest) = rest.strip_prefix('=') else {
        return Err(ParseError::expected("'=' and a host", rest));
    };
    let (host, rest) = first_word(rest, None);
    if rest.is_empty() {
        return Ok([rank, host, rest]);
    }
    let (keyword, after) = first_word(rest, Some(b'='));
    if !keyword.eq_ignore_ascii_case("slot") && !keyword.eq_ignore_ascii_case("slots") {
        return Err(ParseError::unknown("rankfile keyword", keyword, &["slot"]));
    }
    match after.strip_prefix('=').map(str::trim) {
        Some(cpus) if !cpus.is_empty() => Ok([rank, host, cpus]),
        _ => Err(ParseError::expected("slot= and a list of CPUs", rest)),
    }
}

fn parse_groups(text: &str) -> Parsed<'_, Vec<Group>> {
    let mut groups = Vec::new();
    for part in text.split(';').filter(|part| !part.trim().is_empty()) {
        let mut packages = None;
        for mut item in part.split(',') {
            if let Some((package, rest)) = item.split_once(':') {
                packages = parse_runs(package.trim().trim_start_matches(['S', 's']))?.pop();
                item = rest.trim().trim_start_matches(['C', 'c']);
            }
            let cpus = match item.trim() {
                "*" => None,
                item => parse_runs(item)?.pop(),
            };
            let packages = packages.clone();
            groups.push(Group { packages, cpus });
        }
    }
    if groups.len() > limits::CPUS as usize || groups.is_empty() != text.is_empty() {
        return Err(ParseError::expected("a list of one host's CPUs", text));
    }
    Ok(groups)
}
