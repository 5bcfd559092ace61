//! Draws `--display-map`: each host's packages, NUMA nodes and cores, with the ranks on them.
//!
//! ```text
//! n[1-2]: 2 hosts with the same layout, each with 2 ranks on 8 cores
//!   ranks: n1 (drawn) has 0-1; n2 has 2-3
//!   package 0
//!     NUMA 0 cores 0-7  [0 ###] [1 ###] ..
//! ```

use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::text::counted;
use crate::{Binding, CpuSet, Level, PlacedHost, Placement};

/// The number of kinds of host that are drawn before the rest are only named.
const KINDS_DRAWN: usize = 32;
/// The number of items that are shown of a list of hosts or ranks.
const ITEMS_SHOWN: usize = 6;
const MIN_WIDTH: usize = 40;
const COLOURS: [u8; 6] = [36, 33, 32, 35, 34, 31];

/// A piece of text, with the colour that it has on a terminal.
struct Word(String, Option<u8>);

struct TextBuffer {
    text: String,
    width: usize,
    colour: bool,
}

impl TextBuffer {
    const BOLD: u8 = 1;
    const FAINT: u8 = 2;

    fn indent(&self, heading: &str) -> usize {
        heading.len().min(self.width * 3 / 4)
    }

    /// Writes words after a heading, wrapping them under the first.
    fn line(&mut self, heading: &str, words: impl IntoIterator<Item = Word>) {
        let indent = self.indent(heading);
        self.text += heading;
        let (mut column, mut first) = (heading.len(), true);
        for Word(word, colour) in words {
            if column + usize::from(!first) + word.len() > self.width && column > indent {
                self.text.truncate(self.text.trim_end().len());
                let _ = write!(self.text, "\n{:indent$}", "");
                (column, first) = (indent, true);
            }
            let gap = if first { "" } else { " " };
            let _ = match colour.filter(|_| self.colour) {
                Some(colour) => write!(self.text, "{gap}\x1b[{colour}m{word}\x1b[0m"),
                None => write!(self.text, "{gap}{word}"),
            };
            (column, first) = (column + gap.len() + word.len(), false);
        }
        self.text.push('\n');
    }

    fn sentence(&mut self, indent: &str, text: &str, colour: Option<u8>) {
        let words = text.split(' ').map(|word| Word(word.to_owned(), colour));
        self.line(indent, words);
    }
}

/// Joins items with commas, leaving out the middle of a long list.
fn abridged(mut items: Vec<String>, separator: &str) -> String {
    if items.len() > ITEMS_SHOWN {
        items.splice(ITEMS_SHOWN - 2..items.len() - 1, ["...".to_owned()]);
    }
    items.join(separator)
}

/// Writes rising numbers as `0-3,8`.
fn numbers(ranks: &[u32]) -> String {
    let runs = CpuSet::from_iter(ranks.iter().copied()).to_string();
    abridged(runs.split(',').map(str::to_owned).collect(), ",")
}

/// Writes host names as `n[01-16], login`.
fn names(hosts: &[&PlacedHost]) -> String {
    fn split(host: &PlacedHost) -> (&str, &str) {
        let name = &host.host.name;
        name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len())
    }
    let follows = |a: &&PlacedHost, b: &&PlacedHost| {
        let ((stem, digits), (next_stem, next_digits)) = (split(a), split(b));
        let next = |n: u32| format!("{:01$}", u64::from(n) + 1, digits.len());
        stem == next_stem && digits.parse().is_ok_and(|n| next(n) == next_digits)
    };
    let runs = hosts.chunk_by(follows).map(|run| match run {
        [first, .., last] => format!("{}[{}-{}]", split(first).0, split(first).1, split(last).1),
        _ => run[0].host.name.clone(),
    });
    abridged(runs.collect(), ", ")
}

impl Placement {
    /// Draws the hosts with the ranks on them, in lines of about `width` characters.
    ///
    /// Hosts with the same hardware and bindings are drawn once.
    pub fn draw(&self, width: usize, colour: bool) -> String {
        let width = width.max(MIN_WIDTH);
        let mut out = TextBuffer {
            text: String::new(),
            width,
            colour,
        };
        let kinds = self.kinds();
        let used: usize = kinds.iter().map(Vec::len).sum();
        let (ranks, hosts) = (counted(self.ranks.len(), "rank"), counted(used, "host"));
        out.sentence("", &format!("{ranks} on {hosts}"), None);
        for kind in kinds.iter().take(KINDS_DRAWN) {
            out.text.push('\n');
            self.draw_kind(&mut out, kind);
        }
        if kinds.len() > KINDS_DRAWN {
            let rest = names(&kinds[KINDS_DRAWN..].concat());
            out.text.push('\n');
            let text = format!("Not drawn, since each has a different layout: {rest}");
            out.sentence("", &text, None);
        }
        out.text
    }

    fn binding(&self, rank: u32) -> &Arc<Binding> {
        &self.ranks[rank as usize].binding
    }

    /// Returns the hosts that have ranks, grouped by what their drawing would show.
    fn kinds(&self) -> Vec<Vec<&PlacedHost>> {
        let mut sets = IndexSet::with_hasher(FxBuildHasher);
        let mut kinds: IndexMap<_, Vec<_>, FxBuildHasher> = IndexMap::default();
        for host in self.hosts.iter().filter(|host| !host.ranks.is_empty()) {
            let ranks = host.ranks.iter().map(|&rank| &self.ranks[rank as usize]);
            let layout =
                ranks.map(|rank| (sets.insert_full(&rank.binding.cpus).0 as u32, rank.app));
            let key = (Arc::as_ptr(&host.topology), layout.collect::<Vec<_>>());
            kinds.entry(key).or_default().push(host);
        }
        kinds.into_values().collect()
    }

    fn draw_kind(&self, out: &mut TextBuffer, hosts: &[&PlacedHost]) {
        let host = hosts[0];
        let ranks = counted(host.ranks.len(), "rank");
        let cores = counted(host.topology.count(Level::Core), "core");
        let alike = match hosts.len() {
            1 => String::new(),
            count => format!("{count} hosts with the same layout, each with "),
        };
        let title = format!("{}: {alike}{ranks} on {cores}", names(hosts));
        out.sentence("", &title, Some(TextBuffer::BOLD));
        if hosts.len() > 1 {
            let has = |host: &PlacedHost, mark| {
                format!("{}{mark} has {}", host.host.name, numbers(&host.ranks))
            };
            let mut parts = vec![has(host, " (drawn)"), has(hosts[1], "")];
            parts.extend((hosts.len() > 3).then(|| "...".to_owned()));
            parts.extend(hosts[2..].last().map(|last| has(last, "")));
            out.sentence("  ", &format!("ranks: {}", parts.join("; ")), None);
        }

        let (on_core, unbound) = self.ranks_by_core(host);
        if !unbound.is_empty() {
            out.sentence("  ", &format!("unbound: {}", numbers(&unbound)), None);
        }
        if unbound.len() < host.ranks.len() {
            draw_cores(out, host, &on_core);
        }
        self.draw_extras(out, host);
    }

    /// Returns the ranks that may run on each core, and those that are unbound.
    fn ranks_by_core(&self, host: &PlacedHost) -> (Vec<Vec<u32>>, Vec<u32>) {
        let mut on_core = vec![Vec::new(); host.topology.count(Level::Core)];
        let mut unbound = Vec::new();
        let mut touched = FxHashMap::default();
        for &rank in &host.ranks {
            let Some(cpus) = &self.binding(rank).cpus else {
                unbound.push(rank);
                continue;
            };
            let find = || host.topology.touched(Level::Core, cpus);
            for &core in &*touched.entry(cpus).or_insert_with(find) {
                on_core[core as usize].push(rank);
            }
        }
        (on_core, unbound)
    }

    /// Lists the ranks' memory policies and devices, equal ones together.
    fn draw_extras(&self, out: &mut TextBuffer, host: &PlacedHost) {
        let extras = |rank: u32| (&self.binding(rank).memory, &self.binding(rank).variables);
        for ranks in host.ranks.chunk_by(|&a, &b| extras(a) == extras(b)) {
            let (memory, variables) = extras(ranks[0]);
            let mut texts = Vec::from_iter(memory.iter().map(|memory| format!("memory {memory}")));
            texts.extend(
                variables
                    .iter()
                    .map(|(key, value)| format!("{key}={value}")),
            );
            if !texts.is_empty() {
                let words = texts.into_iter().map(|text| Word(text, None));
                let plural = if ranks.len() == 1 { "" } else { "s" };
                out.line(&format!("  rank{plural} {}: ", numbers(ranks)), words);
            }
        }
    }
}

/// Draws a row for each NUMA node of each package.
fn draw_cores(out: &mut TextBuffer, host: &PlacedHost, on_core: &[Vec<u32>]) {
    let topology = &host.topology;
    let mut rows: Vec<(usize, String, Range<usize>)> = Vec::new();
    for (package, &span) in topology.objects(Level::Package).iter().enumerate() {
        let in_package = topology.within(Level::Core, span);
        for node in topology.within(Level::Numa, span) {
            let cores = topology.within(Level::Core, topology.objects(Level::Numa)[node]);
            let cores = cores.start.max(in_package.start)..cores.end.min(in_package.end);
            let range = CpuSet::from_iter(cores.start as u32..cores.end as u32);
            let digits = topology.count(Level::Numa).ilog10() as usize + 1;
            let node = topology.label(Level::Numa, node);
            let heading = format!("    NUMA {node:<digits$} cores {range}");
            rows.push((package, heading, cores));
        }
    }
    let heading_width = rows.iter().map(|row| row.1.len()).max().unwrap_or(0);
    let mut colours = COLOURS.into_iter().cycle();
    for package in rows.chunk_by(|a, b| a.0 == b.0) {
        out.sentence("  ", &format!("package {}", package[0].0), None);
        for (_, heading, cores) in package {
            let cells = cells(on_core.get(cores.clone()).unwrap_or_default(), &mut colours);
            let heading = format!("{heading:heading_width$}  ");
            let columns = out.width - out.indent(&heading);
            let words = cells.into_iter().flat_map(|cell| wrapped(cell, columns));
            out.line(&heading, words);
        }
    }
}

/// Returns a cell for each run of cores with the same ranks: `[0-3 ####]`, `[5]` for a single core,
/// or dots for free ones. Of a long, even row of ranks on a core each, only the ends are shown.
fn cells(on_core: &[Vec<u32>], colours: &mut impl Iterator<Item = u8>) -> Vec<Word> {
    let runs: Vec<&[Vec<u32>]> = on_core.chunk_by(|a, b| a == b).collect();
    let single = |run: &[Vec<u32>]| match run {
        [ranks] if ranks.len() == 1 => Some(i64::from(ranks[0])),
        _ => None,
    };
    let mut cells = Vec::new();
    for row in runs.chunk_by(|a, b| single(a).and(single(b)).is_some()) {
        let ranks: Vec<i64> = row.iter().filter_map(|run| single(run)).collect();
        let is_even = |three: &[i64]| three[1] - three[0] == three[2] - three[1];
        let is_abridged = row.len() > 2 * ITEMS_SHOWN && ranks.windows(3).all(is_even);
        let hidden = if is_abridged { 3..row.len() - 1 } else { 0..0 };
        for (at, run) in row.iter().enumerate() {
            cells.push(match (&run[0][..], run.len()) {
                _ if hidden.contains(&at) && at > hidden.start => continue,
                _ if hidden.contains(&at) => Word("and so on to".to_owned(), None),
                ([], cores) => Word(".".repeat(cores), Some(TextBuffer::FAINT)),
                (ranks, 1) => Word(format!("[{}]", numbers(ranks)), colours.next()),
                (ranks, cores) => Word(
                    format!("[{} {}]", numbers(ranks), "#".repeat(cores)),
                    colours.next(),
                ),
            });
        }
    }
    cells
}

/// Breaks a cell that is too long for a line.
fn wrapped(Word(text, colour): Word, columns: usize) -> Vec<Word> {
    let word = |piece| Word(String::from_utf8_lossy(piece).into_owned(), colour);
    text.as_bytes().chunks(columns).map(word).collect()
}
