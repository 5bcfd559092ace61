//! Gathers the settings from every source. Each comes from the first of these that has it:
//! options, `--mca` and variables set by options, `PRUN_*`, other launchers' variables, tune files,
//! `~/.openmpi/mca-params.conf`, the user's TOML and the site's TOML.

mod config;
mod given;
pub(crate) mod intel;
mod mca;
pub(crate) mod values;
mod variables;

pub(crate) use given::{File, Given, Origin, Place};

use crate::error::Result;
use crate::line::{Line, Program, split_assignment};
use crate::options::Id;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use values::Parsed;
use variables::Variable;

/// Settings that answer the same question, so that one of them hides weaker sources' others.
const RIVALS: [&[Id]; 5] = [
    &[Id::Host, Id::Hosts, Id::Hostfile],
    &[Id::MapBy, Id::Rankfile, Id::PerSocket],
    &[Id::PerNode, Id::PerSocket, Id::Rankfile],
    &[Id::TagOutput, Id::PrependRank, Id::PrependPattern],
    &[Id::Fanout, Id::NoTree],
];

/// Settings that a `--map-by` policy can also hold.
const MODIFIERS: [(Id, &str); 6] = [
    (Id::Oversubscribe, "oversubscribe"),
    (Id::CpusPerRank, "pe="),
    (Id::CpuList, "pe-list="),
    (Id::HwthreadCpus, "hwtcpus"),
    (Id::HwthreadCpus, "corecpus"),
    (Id::PerNode, "ppr:"),
];

const PINNING: [Id; 6] = [
    Id::MapBy,
    Id::BindTo,
    Id::Rankfile,
    Id::PerSocket,
    Id::CpusPerRank,
    Id::CpuList,
];

/// Everything that prun was told.
#[derive(Debug, Default)]
pub(crate) struct Settings {
    /// For the whole job. Values of one setting all come from one source.
    job: Vec<Given>,
    /// By setting, its positions in `job`. Each of thousands of programs looks some up.
    positions: BTreeMap<usize, Vec<usize>>,
    /// Variables for every rank, as `-x` takes them. The last of a name stands.
    pub(crate) exports: Vec<Given>,
    pub(crate) programs: Vec<Program>,
    pub(crate) notes: Vec<String>,
}

/// The environment that settings are read from.
pub(crate) struct Surroundings(pub(crate) BTreeMap<OsString, OsString>);

impl Surroundings {
    /// A variable, which may be empty.
    pub(crate) fn raw(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.0.get(name.as_ref()).map(|value| &**value)
    }

    fn folder(&self, name: &str) -> Option<&Path> {
        self.raw(name)
            .map(Path::new)
            .filter(|path| path.is_absolute())
    }

    /// The file that `variable` names (none if it is empty), else `usual` if that exists.
    fn file(&self, variable: &str, usual: Option<PathBuf>) -> Option<PathBuf> {
        match self.raw(variable) {
            Some(path) => (!path.is_empty()).then(|| path.into()),
            None => usual.filter(|path| path.exists()),
        }
    }

    fn variables(&self) -> Vec<Variable> {
        let variable = |(name, value): (&OsString, &OsString)| {
            let name = name
                .to_str()
                .filter(|name| variables::may_matter(name) && !value.is_empty())?;
            Some((
                Origin {
                    name: name.into(),
                    place: Place::Environment,
                },
                value.clone(),
            ))
        };
        self.0.iter().filter_map(variable).collect()
    }
}

/// What one source holds.
#[derive(Default)]
struct Source {
    settings: Vec<Given>,
    /// What its MCA parameters tell the launcher.
    steering: Vec<Given>,
    exports: Vec<Given>,
}

impl Settings {
    pub(crate) fn gather(line: Line, around: &Surroundings) -> Result<Self> {
        let mut all = Self {
            notes: line.notes,
            ..Self::default()
        };
        let mut flags = all.sort(line.job)?;
        for mut program in line.programs {
            let own = all.sort(std::mem::take(&mut program.settings))?;
            flags.steering.extend(own.steering);
            all.programs.push(Program {
                settings: own.settings,
                exports: own.exports,
                ..program
            });
        }
        let mut exported = assigned(&flags.exports);
        exported.extend(all.assigned_by_every_program());
        all.extend(flags.settings);
        all.add(flags.steering);
        all.add(variables::foreign(&exported)?);
        all.exports.extend(flags.exports);

        let mut inherited = around.variables();
        let own = variables::own(&inherited, &mut all.notes);
        let foreign = variables::foreign(&inherited)?;
        let is_typed = exported.iter().any(is_pinning);
        inherited.extend(exported);
        if is_typed {
            all.add_pinning(&inherited);
        }
        all.add(own);
        all.add(foreign);
        if !is_typed {
            all.add_pinning(&inherited);
        }
        all.add_files(around)?;
        Ok(all)
    }

    /// The launcher variables to which `-env` gives one value throughout the job.
    fn assigned_by_every_program(&mut self) -> Vec<Variable> {
        // For each name: its latest value, and how many programs in a row have given that.
        let mut by_name = BTreeMap::<String, (Variable, usize)>::new();
        for program in &self.programs {
            let own = assigned(&program.exports).into_iter();
            let own: BTreeMap<_, _> = own.map(|it| (it.0.name.clone(), it)).collect();
            for (name, variable) in own {
                let same = by_name
                    .get(&name)
                    .filter(|(known, _)| known.1 == variable.1);
                let programs = same.map_or(0, |&(_, programs)| programs) + 1;
                by_name.insert(name, (variable, programs));
            }
        }
        let mut shared = Vec::new();
        for (name, (variable, programs)) in by_name {
            if programs == self.programs.len() {
                shared.push(variable);
            } else if is_pinning(&variable) {
                self.notes.push(format!(
                    "{name} has no effect unless all programs have the same value"
                ));
            }
        }
        shared
    }

    fn add_pinning(&mut self, variables: &[Variable]) {
        if !PINNING.iter().any(|&id| self.get(id).is_some()) {
            let pinning = variables::pinning(variables, &mut self.notes);
            self.add(pinning);
        }
    }

    fn add_files(&mut self, around: &Surroundings) -> Result<()> {
        let mut tuned = Vec::new();
        for path in self
            .all(Id::Tune)
            .flat_map(|given| values::list(&given.value, b','))
        {
            tuned.extend(mca::tune_file(&File::read(&values::path(path))?)?);
        }
        self.add_file(tuned, around)?;

        let home = around.folder("HOME");
        // The ranks' library reads this file too, and is the one to judge it.
        let parameters = home.map(|home| home.join(".openmpi/mca-params.conf"));
        if let Some(Ok(file)) = parameters.map(|path| File::read(&path)) {
            let found = file
                .lines()
                .filter_map(|(start, line)| mca::parameter(&file, start, line)?.ok());
            let steering = Self::default().sort(found.collect())?.steering;
            self.add(steering);
        }

        let folder = around.folder("XDG_CONFIG_HOME").map(Path::to_owned);
        let folder = folder.or_else(|| Some(home?.join(".config")));
        let user = match self.get(Id::Config) {
            Some(given) => Some(given.path()?),
            None => around.file(
                "PRUN_CONFIG",
                folder.map(|folder| folder.join("prun/config.toml")),
            ),
        };
        let site = around.file("PRUN_SITE_CONFIG", Some("/etc/prun/config.toml".into()));
        for path in user.iter().chain(&site) {
            self.add_file(config::read(&*File::read(path)?)?, around)?;
        }
        Ok(())
    }

    /// A file's variables give way to the environment, but for a tune file's `-x`.
    fn add_file(&mut self, found: Vec<Given>, around: &Surroundings) -> Result<()> {
        let mut source = self.sort(found)?;
        source.exports.retain(|given| {
            let name = split_assignment(&given.value).map(|(name, _)| name);
            given.id == Id::Export || name.is_none_or(|name| around.raw(name).is_none())
        });
        self.add(source.settings);
        self.add(source.steering);
        self.exports.splice(0..0, source.exports);
        Ok(())
    }

    /// Adds a source that is weaker than all those before it.
    fn add(&mut self, mut source: Vec<Given>) {
        let map_by = self
            .get(Id::MapBy)
            .map(|given| given.value.to_string_lossy().to_lowercase());
        let in_map_by = |id: Id| {
            let spelled = |word: &&str| map_by.as_ref().is_some_and(|policy| policy.contains(word));
            MODIFIERS
                .iter()
                .any(|(same, word)| *same == id && spelled(word))
        };
        let mut own_lists = RIVALS[0].to_vec();
        own_lists.retain(|&id| self.programs.iter().any(|own| own.get(id).is_some()));
        let is_set = |id: Id| self.get(id).is_some() || in_map_by(id) || own_lists.contains(&id);
        // Ranks' own CPUs and a binding to more than those rule each other out.
        let names_cpus = is_set(Id::Rankfile) || is_set(Id::CpusPerRank);
        let voids_count = is_set(Id::Rankfile) || self.get(Id::BindTo).is_some_and(is_wide);
        let decided = |id| self.get(id).is_some() || id == Id::CpusPerRank && voids_count;
        for given in source.iter_mut().filter(|given| given.id == Id::MapBy) {
            if let Some(rest) = given.value.to_str().and_then(|all| without(all, decided)) {
                given.value = rest.into();
            }
        }
        source.retain(|given| {
            let rivals = RIVALS.iter().filter(|rivals| rivals.contains(&given.id));
            let is_ruled_out = match given.id {
                Id::BindTo => names_cpus && is_wide(given),
                id => decided(id),
            };
            !is_ruled_out
                && !is_set(given.id)
                && !rivals
                    .flat_map(|rivals| rivals.iter())
                    .any(|&id| is_set(id))
        });
        let (exports, settings): (Vec<_>, _) =
            source.into_iter().partition(|given| given.id == Id::Export);
        self.exports.splice(0..0, exports);
        self.extend(settings);
    }

    fn extend(&mut self, settings: Vec<Given>) {
        for given in settings {
            let positions = self.positions.entry(given.id as usize).or_default();
            positions.push(self.job.len());
            self.job.push(given);
        }
    }

    /// Parts a source's own settings from its variables and MCA parameters.
    fn sort(&mut self, found: Vec<Given>) -> Result<Source> {
        let mut source = Source::default();
        let mut parameters = BTreeMap::new();
        for given in found {
            let prefix = match given.id {
                Id::Mca | Id::GlobalMca => "OMPI_MCA_",
                Id::PrteMca => "PRTE_MCA_",
                Id::PmixMca => "PMIX_MCA_",
                Id::Export | Id::GlobalEnv | Id::Env => {
                    source.exports.push(given);
                    continue;
                }
                _ => {
                    source.settings.push(given);
                    continue;
                }
            };
            let (key, value) = split_assignment(&given.value).unwrap_or_default();
            let is_name = |key: &&str| {
                !key.is_empty() && key.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
            };
            let key = key
                .to_str()
                .filter(is_name)
                .ok_or_else(|| given.error("a parameter's name has only letters, digits and _"))?;
            let origin = match given.origin.place {
                Place::CommandLine => given.origin.renamed(format!("{} {key}", given.origin.name)),
                _ => given.origin.renamed(key),
            };
            if let Some(steering) = mca::settings(key, value, &origin)? {
                source.steering.extend(steering);
                continue;
            }
            if let Some(why) = mca::why_idle(given.id, key) {
                self.notes.push(format!("{origin} has no effect: {why}"));
            }
            let mut pair = OsString::from(prefix);
            pair.push(&given.value);
            let earlier = parameters.insert((prefix, key.to_owned()), value.to_owned());
            if earlier.is_some_and(|earlier| earlier != value) {
                self.notes
                    .push(format!("the last {origin} overrides an earlier one"));
            }
            source.exports.push(origin.gives(Id::GlobalEnv, pair));
        }
        Ok(source)
    }

    /// The settings of the whole job, for `-v`.
    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = &Given> {
        self.job.iter()
    }

    pub(crate) fn all(&self, id: Id) -> impl DoubleEndedIterator<Item = &Given> {
        let positions = self.positions.get(&(id as usize)).into_iter().flatten();
        positions.map(|&at| &self.job[at])
    }

    pub(crate) fn get(&self, id: Id) -> Option<&Given> {
        self.all(id).next_back()
    }

    pub(crate) fn read<T>(&self, id: Id, read: fn(&str) -> Parsed<T>) -> Result<Option<T>> {
        self.get(id).map(|given| given.read(read)).transpose()
    }

    pub(crate) fn is_on(&self, id: Id) -> Result<bool> {
        Ok(self.read(id, values::switch)?.unwrap_or(false))
    }
}

/// Whether a `--bind-to` value binds to more than a rank's own cores, or to nothing.
fn is_wide(given: &Given) -> bool {
    let value = given.value.to_string_lossy().to_lowercase();
    let narrow = [":", "core", "hwt", "thread", "pu", "cpu"];
    !narrow.iter().any(|start| value.trim().starts_with(start))
}

/// A `--map-by` policy less the [`MODIFIERS`] that are `decided` elsewhere, if it has any.
fn without(policy: &str, decided: impl Fn(Id) -> bool) -> Option<String> {
    let mut fields: Vec<_> = policy.split(':').collect();
    let all = fields.len();
    if decided(Id::PerNode) && all > 2 && fields[0].eq_ignore_ascii_case("ppr") {
        fields.drain(..2);
        // `ppr:N:node` fills a host before the next.
        if fields[0].eq_ignore_ascii_case("node") {
            fields[0] = "slot";
        }
    }
    fields.retain(|field| {
        let field = field.to_lowercase();
        let is_decided = |&(id, word): &(Id, &str)| field.contains(word) && decided(id);
        field.starts_with("file=") || !MODIFIERS.iter().any(is_decided)
    });
    // A lone colon is the policy that says nothing.
    (fields.len() < all).then(|| match fields.join(":") {
        rest if rest.is_empty() => ":".to_owned(),
        rest => rest,
    })
}

fn is_pinning((origin, _): &Variable) -> bool {
    origin.name.starts_with("I_MPI_PIN")
}

/// Launcher variables that options set, as in `-genv I_MPI_PIN_DOMAIN socket`.
fn assigned(exports: &[Given]) -> Vec<Variable> {
    let variable = |given: &Given| {
        let (name, value) =
            split_assignment(&given.value).filter(|(_, value)| !value.is_empty())?;
        let name = name.to_str().filter(|name| variables::may_matter(name))?;
        Some((given.origin.renamed(name), value.to_owned()))
    };
    exports.iter().filter_map(variable).collect()
}
