//! Gathers the settings from every source. Each comes from the first of these that has it:
//! options, `--mca` and variables set by options, `PRUN_*`, other launchers' variables, tune files,
//! `~/.openmpi/mca-params.conf`, the user's TOML and the site's TOML.

mod config;
mod mca;
mod variables;

pub(crate) use variables::Surroundings;

use crate::error::Result;
use crate::given::{File, Given, Place};
use crate::line::{Line, Program};
use crate::options::{Id, no_effect};
use prun::binding::{BindTo, MapBy, MapModifier};
use prun::options::{Value, ValueError};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use variables::Variable;

/// Options that answer the same question, so that any of them hides the others in weaker sources.
const RIVALS: [&[Id]; 5] = [
    &[Id::Host, Id::Hosts, Id::Hostfile],
    &[Id::MapBy, Id::Rankfile, Id::PerSocket],
    &[Id::PerNode, Id::PerSocket, Id::Rankfile],
    &[Id::TagOutput, Id::PrependRank, Id::PrependPattern],
    &[Id::Fanout, Id::NoTree],
];

/// Options that a `--map-by` policy can also hold.
const MODIFIERS: [(Id, MapModifier); 5] = [
    (Id::Oversubscribe, MapModifier::Oversubscribe),
    (Id::CpusPerRank, MapModifier::CpusPerRank),
    (Id::CpuList, MapModifier::CpuList),
    (Id::HwthreadCpus, MapModifier::Hwthreads),
    (Id::PerNode, MapModifier::RanksPerObject),
];

/// Options that hide Intel MPI's pinning variables.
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
    /// The whole job's settings. The values of one option all come from one source.
    job: BTreeMap<Id, Vec<Given>>,
    /// The `--map-by` policy, less the modifiers that stronger sources decide.
    pub(crate) map_by: MapBy,
    /// Variables for every rank, as `-x` takes them. The last of a name stands.
    pub(crate) exports: Vec<Given>,
    pub(crate) programs: Vec<Program>,
    pub(crate) notes: Vec<String>,
    pub(crate) environment: Surroundings,
}

/// What one source holds.
#[derive(Default)]
struct Source {
    settings: Vec<Given>,
    /// The launcher's settings that its MCA parameters stand for.
    steering: Vec<Given>,
    exports: Vec<Given>,
}

impl Settings {
    pub(crate) fn gather(line: Line, environment: Surroundings) -> Result<Self> {
        let mut all = Self {
            notes: line.notes,
            environment,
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
        all.extend(flags.settings)?;
        all.add(flags.steering)?;
        all.add(variables::foreign(&exported)?)?;
        all.exports.extend(flags.exports);

        let mut inherited = all.environment.variables();
        let own = variables::own(&inherited, &mut all.notes);
        let foreign = variables::foreign(&inherited)?;
        let is_typed = exported.iter().any(is_pinning);
        inherited.extend(exported);
        if is_typed {
            all.add_pinning(&inherited)?;
        }
        all.add(own)?;
        all.add(foreign)?;
        if !is_typed {
            all.add_pinning(&inherited)?;
        }
        all.add_files()?;
        Ok(all)
    }

    /// Lists the launcher variables to which `-env` gives one value throughout the job.
    fn assigned_by_every_program(&mut self) -> Vec<Variable> {
        // This holds the latest value of each name, and how many programs in a row have given it.
        let mut by_name = BTreeMap::<String, (Variable, usize)>::new();
        for program in &self.programs {
            let own = assigned(&program.exports).into_iter();
            let own: BTreeMap<_, _> = own.map(|it| (it.0.name.clone(), it)).collect();
            for (name, variable) in own {
                let known = by_name.get(&name);
                let same = known.filter(|(known, _)| known.1 == variable.1);
                let programs = same.map_or(0, |&(_, programs)| programs) + 1;
                by_name.insert(name, (variable, programs));
            }
        }
        let mut shared = Vec::new();
        for (name, (variable, programs)) in by_name {
            if programs == self.programs.len() {
                shared.push(variable);
            } else if is_pinning(&variable) {
                let note = format!("{name} has no effect unless all programs have the same value");
                self.notes.push(note);
            }
        }
        shared
    }

    fn add_pinning(&mut self, variables: &[Variable]) -> Result<()> {
        if PINNING.iter().any(|&id| self.get(id).is_some()) {
            return Ok(());
        }
        let pinning = variables::pinning(variables, &mut self.notes);
        self.add(pinning)
    }

    fn add_files(&mut self) -> Result<()> {
        let mut tuned = Vec::new();
        for given in self.all(Id::Tune) {
            for path in Value(&given.value).list(b',').flat_map(Value::path) {
                tuned.extend(mca::tune_file(&File::read(&path)?)?);
            }
        }
        self.add_file(tuned)?;

        let home = self.environment.folder("HOME").map(Path::to_owned);
        // The ranks' library reads this file too, and is the one to report its errors.
        let parameters = home
            .as_ref()
            .map(|home| home.join(".openmpi/mca-params.conf"));
        if let Some(Ok(file)) = parameters.map(|path| File::read(&path)) {
            let parameter = |(start, line)| mca::parameter(&file, start, line)?.ok();
            let source = Self::default().sort(file.lines().filter_map(parameter).collect())?;
            self.add(source.steering)?;
        }

        let environment = &self.environment;
        let folder = environment.folder("XDG_CONFIG_HOME").map(Path::to_owned);
        let folder = folder.or_else(|| Some(home?.join(".config")));
        let usual = folder.map(|folder| folder.join("prun/config.toml"));
        let user = self.read(Id::Config, Value::path)?;
        let user = user.or_else(|| environment.file("PRUN_CONFIG", usual));
        let site = environment.file("PRUN_SITE_CONFIG", Some("/etc/prun/config.toml".into()));
        for path in user.iter().chain(&site) {
            self.add_file(config::read(&*File::read(path)?)?)?;
        }
        Ok(())
    }

    /// A file's variables give way to the environment, but for a tune file's `-x`.
    fn add_file(&mut self, found: Vec<Given>) -> Result<()> {
        let mut source = self.sort(found)?;
        source.exports.retain(|given| {
            let name = Value(&given.value).assignment().map(|(name, _)| name);
            given.id == Id::Export || name.is_none_or(|name| self.environment.get(name).is_none())
        });
        self.add(source.settings)?;
        self.add(source.steering)?;
        self.exports.splice(0..0, source.exports);
        Ok(())
    }

    /// Adds a source that is weaker than all those before it.
    fn add(&mut self, mut source: Vec<Given>) -> Result<()> {
        if source.is_empty() {
            return Ok(());
        }
        let in_map_by =
            |id| (MODIFIERS.iter()).any(|&(same, part)| same == id && self.map_by.has(part));
        let mut own_lists = RIVALS[0].to_vec();
        own_lists.retain(|&id| self.programs.iter().any(|own| own.get(id).is_some()));
        let is_set = |id: Id| self.get(id).is_some() || in_map_by(id) || own_lists.contains(&id);
        // Ranks' own CPUs and a binding to anything else rule each other out.
        let names_cpus = is_set(Id::Rankfile) || is_set(Id::CpusPerRank);
        let voids_count = is_set(Id::Rankfile) || self.get(Id::BindTo).is_some_and(is_wide);
        let is_decided = |id| self.get(id).is_some() || id == Id::CpusPerRank && voids_count;
        source.retain(|given| {
            let rivals = RIVALS.into_iter().filter(|ids| ids.contains(&given.id));
            let is_ruled_out = match given.id {
                Id::BindTo => names_cpus && is_wide(given),
                id => is_decided(id),
            };
            !is_ruled_out && !is_set(given.id) && !rivals.flatten().any(|&id| is_set(id))
        });
        let brings_map_by = source.iter().any(|given| given.id == Id::MapBy);
        let mut overridden = MODIFIERS.to_vec();
        overridden.retain(|&(id, _)| brings_map_by && is_decided(id));

        let (exports, settings): (Vec<_>, _) =
            source.into_iter().partition(|given| given.id == Id::Export);
        self.exports.splice(0..0, exports);
        self.extend(settings)?;
        for (_, modifier) in overridden {
            self.map_by = self.map_by.without(modifier);
        }
        Ok(())
    }

    fn extend(&mut self, settings: Vec<Given>) -> Result<()> {
        if let Some(given) = settings.iter().rfind(|given| given.id == Id::MapBy) {
            self.map_by = given.read(Value::policy)?;
        }
        for mut given in settings {
            // hydra writes "no limit" as -1.
            if given.id == Id::Timeout && Value(&given.value).is("-1") {
                given.value = "none".into();
            }
            let values = self.job.entry(given.id).or_default();
            if !given.id.setting().repeats {
                values.clear();
            }
            values.push(given);
        }
        Ok(())
    }

    /// Separates a source's own settings from its variables and MCA parameters.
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
            let (key, value) = Value(&given.value).assignment().unwrap_or_default();
            let Some(key) = key.to_str().filter(|key| mca::is_key(key)) else {
                return Err(given.error("a parameter's name has only letters, digits and _"));
            };
            let origin = match given.origin.place {
                Place::CommandLine => given.origin.renamed(format!("{} {key}", given.origin.name)),
                _ => given.origin.renamed(key),
            };
            if let Some(steering) = mca::settings(key, value, &origin)? {
                source.steering.extend(steering);
                continue;
            }
            if let Some(why) = mca::why_idle(given.id, key) {
                self.notes.push(no_effect(&origin, &why));
            }
            let mut pair = OsString::from(prefix);
            pair.push(&given.value);
            let earlier = parameters.insert((prefix, key.to_owned()), value.to_owned());
            if earlier.is_some_and(|earlier| earlier != value) {
                let note = format!("the last {origin} overrides an earlier one");
                self.notes.push(note);
            }
            source.exports.push(origin.gives(Id::GlobalEnv, pair));
        }
        Ok(source)
    }

    /// Lists the whole job's settings, in the order of the table.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Given> {
        self.job.values().flatten()
    }

    pub(crate) fn all(&self, id: Id) -> &[Given] {
        self.job.get(&id).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn get(&self, id: Id) -> Option<&Given> {
        self.all(id).last()
    }

    /// Returns the option's first setting if the command line has it.
    pub(crate) fn typed(&self, id: Id) -> Option<&Given> {
        self.all(id).iter().find(|given| given.is_typed())
    }

    pub(crate) fn read<'a, T>(
        &'a self,
        id: Id,
        parse: fn(Value<'a>) -> Result<T, ValueError>,
    ) -> Result<Option<T>> {
        self.get(id).map(|given| given.read(parse)).transpose()
    }

    pub(crate) fn is_on(&self, id: Id) -> Result<bool> {
        Ok(self.read(id, Value::flag)?.unwrap_or(false))
    }
}

/// Says whether a `--bind-to` setting binds to something else than a rank's own CPUs.
fn is_wide(given: &Given) -> bool {
    (Value(&given.value).policy::<BindTo>()).is_ok_and(|policy| !policy.follows_assigned_cpus())
}

fn is_pinning((origin, _): &Variable) -> bool {
    origin.name.starts_with("I_MPI_PIN")
}

/// Lists the launcher variables that options set, as in `-genv I_MPI_PIN_DOMAIN socket`.
fn assigned(exports: &[Given]) -> Vec<Variable> {
    let variable = |given: &Given| {
        let (name, value) = Value(&given.value).assignment()?;
        let name = variables::relevant_name(name, value)?;
        Some((given.origin.renamed(name), value.to_owned()))
    };
    exports.iter().filter_map(variable).collect()
}
