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
    /// Variables for every rank, as `-x` takes them. The last of a name stands.
    pub(crate) exports: Vec<Given>,
    pub(crate) programs: Vec<Program>,
    pub(crate) notes: Vec<String>,
}

/// The environment that settings are read from.
pub(crate) struct Surroundings(pub(crate) Vec<(OsString, OsString)>);

impl Surroundings {
    /// A variable, which may be empty.
    pub(crate) fn raw(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.0
            .iter()
            .find(|(known, _)| known == name.as_ref())
            .map(|(_, value)| &**value)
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
        let variable = |(name, value): &(OsString, OsString)| {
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
        let exported = assigned(&flags.exports);
        all.job = flags.settings;
        all.add(flags.steering);
        all.add(variables::foreign(&exported)?);
        all.exports.extend(flags.exports);

        let mut inherited = around.variables();
        let own = variables::own(&inherited, &mut all.notes);
        all.add(own);
        all.add(variables::foreign(&inherited)?);
        if !PINNING.iter().any(|&id| all.get(id).is_some()) {
            inherited.extend(exported);
            let pinning = variables::pinning(&inherited, &mut all.notes);
            all.add(pinning);
        }
        all.add_files(around)?;
        Ok(all)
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
                .filter_map(|(start, line)| mca::parameter(&file, start, line));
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
            self.add_file(config::read(&File::read(path)?)?, around)?;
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
        let names_hosts = |id: Id| self.programs.iter().any(|own| own.get(id).is_some());
        let is_set = |id: Id| {
            self.get(id).is_some() || in_map_by(id) || RIVALS[0].contains(&id) && names_hosts(id)
        };
        source.retain(|given| {
            let rivals = RIVALS.iter().filter(|rivals| rivals.contains(&given.id));
            !is_set(given.id)
                && !rivals
                    .flat_map(|rivals| rivals.iter())
                    .any(|&id| is_set(id))
        });
        let (exports, settings): (Vec<_>, _) =
            source.into_iter().partition(|given| given.id == Id::Export);
        self.exports.splice(0..0, exports);
        self.job.extend(settings);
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
        self.iter().filter(move |given| given.id == id)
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
