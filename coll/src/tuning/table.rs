//! Measured choices, stored as TOML. One rank reads the file and gives it to the others.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use prun_transport::Worker;
use prun_transport::settings::Level;
use serde::{Deserialize, Serialize};

use super::Candidate;
use super::settings::{Config, algorithm_named, collective_named};
use crate::engine::Members;
use crate::plan::catalog::{Algorithm, RADIX};
use crate::{Error, Kind, Result};

const VERSION: u32 = 1;
/// The lanes that join the ranks of one node, and those that join nodes.
const LANES: [&[&str]; 2] = [&["sm", "self"], &["tcp", "rc", "ud"]];
const LARGEST_FILE: u64 = 4 << 20;

/// What makes two teams alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShapeKey {
    ranks: usize,
    nodes: usize,
    most_per_node: usize,
    crowded: bool,
    /// What joins the nodes, or the ranks if there is one node.
    lane: String,
}

impl ShapeKey {
    /// Why no team can have this shape, so that its rules would never count.
    fn fault(&self) -> Option<String> {
        let Self {
            ranks,
            nodes,
            most_per_node: most,
            ref lane,
            ..
        } = *self;
        let lanes = LANES[usize::from(nodes > 1)];
        if !(1..=ranks).contains(&nodes)
            || !(ranks.div_ceil(nodes)..=ranks - nodes + 1).contains(&most)
        {
            return Some(format!(
                "no team has ranks = {ranks}, nodes = {nodes} and most_per_node = {most}"
            ));
        }
        (!lanes.contains(&lane.as_str())).then(|| {
            let lanes = lanes.join(", ");
            format!("with nodes = {nodes} the lane is one of {lanes}, and not {lane:?}")
        })
    }

    pub(super) fn of(team: &Members) -> Self {
        let shape = &team.shape;
        Self {
            ranks: shape.size(),
            nodes: shape.nodes,
            most_per_node: shape.populations().into_iter().max().unwrap_or(0),
            crowded: shape.crowded,
            lane: team.lane.clone(),
        }
    }
}

/// An algorithm for a collective over a range of sizes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    collective: String,
    #[serde(default)]
    from_bytes: usize,
    below_bytes: Option<usize>,
    algorithm: String,
    radix: Option<usize>,
}

impl Rule {
    /// For calls of at least `from_bytes`, and fewer than `below_bytes` if given.
    pub fn new(
        kind: Kind,
        from_bytes: usize,
        below_bytes: Option<usize>,
        choice: &Candidate,
    ) -> Self {
        Self {
            collective: kind.name().into(),
            from_bytes,
            below_bytes,
            algorithm: choice.algorithm.into(),
            radix: choice.radix,
        }
    }

    fn meaning(&self) -> Result<(Kind, &'static Algorithm), String> {
        let kind = collective_named(&self.collective)?;
        match (self.radix, self.below_bytes) {
            (Some(0 | 1), _) => Err("a radix is a whole number from 2".into()),
            (_, Some(below)) if below <= self.from_bytes => {
                Err("below_bytes must exceed from_bytes".into())
            }
            _ => Ok((kind, algorithm_named(kind, &self.algorithm)?)),
        }
    }

    pub(super) fn pick(&self, kind: Kind, bytes: usize) -> Option<(&'static Algorithm, usize)> {
        let covers = bytes >= self.from_bytes && self.below_bytes.is_none_or(|below| bytes < below);
        let (own, algorithm) = covers.then(|| self.meaning().ok())??;
        (own == kind).then_some((algorithm, self.radix.unwrap_or(RADIX)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry<R, S = ShapeKey> {
    /// The processor that it was measured on; without one it holds on any.
    cpu: Option<String>,
    shape: S,
    #[serde(default = "Vec::new")]
    rule: Vec<R>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File<R, S = ShapeKey> {
    version: u32,
    #[serde(default = "Vec::new")]
    team: Vec<Entry<R, S>>,
}

/// Rules for any number of machines and team shapes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table(Vec<Entry<Rule>>);

/// The first processor's model; Arm gives only its part number.
fn cpu_model() -> String {
    let mut text = String::new();
    // The kernel writes the file as it is read, which is slow on a large machine.
    let _ =
        fs::File::open("/proc/cpuinfo").and_then(|file| file.take(2048).read_to_string(&mut text));
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let model = fields.find(|(key, _)| matches!(key.trim(), "model name" | "CPU part" | "cpu"));
    model
        .map_or(std::env::consts::ARCH, |(_, value)| value.trim())
        .into()
}

impl Table {
    /// Reads a table. A file that does not exist is an empty one.
    pub fn read(path: &Path) -> Result<Table> {
        let text = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Table::default()),
            Ok(found) if !found.is_file() => Err("it is not a file".into()),
            Ok(found) if found.len() > LARGEST_FILE => Err("it is larger than 4 MiB".into()),
            _ => fs::read_to_string(path).map_err(|error| error.to_string()),
        };
        text.and_then(|text| Table::parse(&text))
            .map_err(|problem| Error::setting(format!("{}: {problem}", path.display())))
    }

    fn parse(text: &str) -> Result<Table, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let at = |offset: usize, problem: &str| {
            let line = text
                .bytes()
                .take(offset)
                .filter(|&byte| byte == b'\n')
                .count()
                + 1;
            format!("line {line}: {}", problem.trim().replace('\n', "; "))
        };
        let located =
            |error: toml::de::Error| at(error.span().map_or(0, |span| span.start), error.message());
        let Versioned { version } = toml::from_str(text).map_err(located)?;
        if version != VERSION {
            return Err(format!(
                "it has version {version}, and this prun reads version {VERSION}"
            ));
        }
        let file: File<toml::Spanned<Rule>, toml::Spanned<ShapeKey>> =
            toml::from_str(text).map_err(located)?;
        let checked = |rule: toml::Spanned<Rule>| match rule.get_ref().meaning() {
            Ok(_) => Ok(rule.into_inner()),
            Err(problem) => Err(at(rule.span().start, &problem)),
        };
        let entry = |Entry { cpu, shape, rule }: Entry<_, toml::Spanned<ShapeKey>>| {
            if let Some(problem) = shape.get_ref().fault() {
                return Err(at(shape.span().start, &problem));
            }
            Ok(Entry {
                cpu,
                shape: shape.into_inner(),
                rule: rule
                    .into_iter()
                    .map(checked)
                    .collect::<Result<_, String>>()?,
            })
        };
        file.team
            .into_iter()
            .map(entry)
            .collect::<Result<_, String>>()
            .map(Table)
    }

    /// Replaces this machine's rules for some collectives on one shape, and keeps all others.
    pub fn set(&mut self, shape: ShapeKey, kinds: &[Kind], rules: Vec<Rule>) {
        let cpu = Some(cpu_model());
        let known = self
            .0
            .iter()
            .position(|entry| entry.cpu == cpu && entry.shape == shape);
        let mut rule = known.map_or(Vec::new(), |place| self.0.remove(place).rule);
        rule.retain(|rule| rule.meaning().is_ok_and(|(kind, _)| !kinds.contains(&kind)));
        rule.extend(rules);
        self.0.push(Entry { cpu, shape, rule });
    }

    /// Writes the table in one step, so that a job that starts meanwhile sees the old or the new.
    pub fn write(&self, path: &Path) -> Result<()> {
        let text = toml::to_string(&File {
            version: VERSION,
            team: self.0.clone(),
        })
        .map_err(Error::other)?;
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let draft = target.with_extension(format!("{}.new", std::process::id()));
        let written = fs::create_dir_all(target.parent().unwrap_or(Path::new("")))
            .and_then(|()| fs::write(&draft, text))
            .and_then(|()| fs::rename(&draft, &target));
        written.map_err(|error| {
            let _ = fs::remove_file(&draft);
            Error::other(format!("cannot write {}: {error}", path.display()))
        })
    }

    /// The stored entries that hold on this machine, encoded for the other ranks.
    pub(crate) fn for_job(worker: &Worker, config: &Config) -> Vec<u8> {
        let Some((path, named)) = &config.table else {
            return Vec::new();
        };
        let missing = || {
            Err(Error::setting(format!(
                "{}: there is no such file",
                path.display()
            )))
        };
        let read = if *named && !path.exists() {
            missing()
        } else {
            Table::read(path)
        };
        let mut table = read.unwrap_or_else(|error| {
            worker.log(
                Level::Warn,
                format_args!("passing over the tuning table {error}"),
            );
            Table::default()
        });
        if table.0.is_empty() {
            return Vec::new();
        }
        let cpu = cpu_model();
        table
            .0
            .retain(|entry| entry.cpu.as_ref().is_none_or(|own| *own == cpu));
        postcard::to_stdvec(&table).unwrap_or_default()
    }

    pub(super) fn rules_for(&self, team: &Members) -> Vec<Rule> {
        let key = (!self.0.is_empty()).then(|| ShapeKey::of(team));
        let entries = self
            .0
            .iter()
            .filter(|entry| Some(&entry.shape) == key.as_ref());
        entries
            .flat_map(|entry| entry.rule.iter().cloned())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"version = 1
[[team]]
shape = { ranks = 2, nodes = 1, most_per_node = 2, crowded = false, lane = "sm" }
[[team.rule]]
collective = "allreduce"
from_bytes = 1024
below_bytes = 4096
algorithm = "ring"
"#;

    #[test]
    fn a_rule_covers_its_range_however_the_file_was_saved() {
        for text in [
            SAMPLE.into(),
            format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")),
        ] {
            let rule = &Table::parse(&text).unwrap().0[0].rule[0];
            let picks = [1023, 1024, 4095, 4096]
                .map(|bytes| rule.pick(Kind::Allreduce, bytes).map(|pick| pick.0.name));
            assert_eq!(picks, [None, Some("ring"), Some("ring"), None]);
            assert!(rule.pick(Kind::Allgather, 1024).is_none());
        }
    }

    #[test]
    fn a_table_may_name_every_lane() {
        for info in prun_transport::lanes(&Default::default()).unwrap() {
            assert!(LANES.concat().contains(&info.lane.to_string().as_str()));
        }
    }

    #[test]
    fn damage_is_named_with_its_line() {
        for (good, bad, wanted) in [
            (
                "\"ring\"",
                "\"rign\"",
                "line 4: allreduce has no algorithm \"rign\"",
            ),
            ("1024", "-1", "line 6"),
            (
                "\"sm\"",
                "\"shm\"",
                "line 3: with nodes = 1 the lane is one of sm",
            ),
            ("\"sm\"", "\"tcp\"", "and not \"tcp\""),
            ("nodes = 1", "nodes = 0", "line 3: no team has"),
            ("node = 2", "node = 1", "line 3: no team has"),
            ("4096", "9", "line 4: below_bytes must exceed"),
            ("from_bytes", "form_bytes", "line 6: unknown field"),
            ("version = 1", "version = 2\nnew = 1", "it has version 2"),
            ("version = 1", "", "missing field `version`"),
        ] {
            let problem = Table::parse(&SAMPLE.replace(good, bad)).unwrap_err();
            assert!(problem.contains(wanted), "{problem}");
        }
    }
}
