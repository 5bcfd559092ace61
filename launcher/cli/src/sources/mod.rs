//! Gathers the settings from every source. Each comes from the first of these that has it:
//! options, `--mca` and variables set by options, `PRUN_*`, other launchers' variables, tune files,
//! the user's files of other launchers, the user's TOML, the site's TOML, the site's files of the MPI
//! in use, and the name that prun was called by.

mod config_file;
mod environment;
mod launcher_files;
mod mca;
pub(crate) mod torchrun_line;

pub(crate) use environment::Environment;

use crate::command_line::{CommandLine, Program};
use crate::error::Result;
use crate::options::other_launchers::{self, Effect};
use crate::options::{Id, intel_pinning, no_effect};
use crate::replaced_launcher::ReplacedLauncher;
use crate::setting::{Location, Origin, Setting, SettingsFile};
use environment::Variable;
use launcher_files::Format;
use prun::binding::{BindTo, MapBy, MapModifier};
use prun::options::{Value, ValueError, is_mca_name};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// Options that answer the same question, so that any of them hides the others in weaker sources.
const ALTERNATIVES: [&[Id]; 6] = [
    &[Id::Host, Id::Hosts, Id::Hostfile],
    &[Id::MapBy, Id::Rankfile, Id::PerSocket],
    &[Id::PerNode, Id::Ppn, Id::PerSocket, Id::Rankfile],
    &[Id::CpusPerRank, Id::Depth],
    &[Id::TagOutput, Id::PrependRank, Id::PrependPattern],
    &[Id::Fanout, Id::NoTree],
];

/// Options that a `--map-by` policy can also hold.
const MODIFIERS: [(Id, MapModifier); 7] = [
    (Id::Oversubscribe, MapModifier::Oversubscribe),
    (Id::CpusPerRank, MapModifier::CpusPerRank),
    (Id::CpuList, MapModifier::CpuList),
    (Id::HwthreadCpus, MapModifier::Hwthreads),
    (Id::PerNode, MapModifier::RanksPerObject),
    (Id::Ppn, MapModifier::RanksPerObject),
    (Id::Depth, MapModifier::CpusPerRank),
];

/// Options that hide Intel MPI's pinning variables.
const PINNING: [Id; 7] = [
    Id::MapBy,
    Id::BindTo,
    Id::Rankfile,
    Id::PerSocket,
    Id::CpusPerRank,
    Id::Depth,
    Id::CpuList,
];

/// Everything that prun was told.
#[derive(Debug, Default)]
pub(crate) struct Settings {
    /// The whole job's settings. The values of one option all come from one source.
    job: BTreeMap<Id, Vec<Setting>>,
    /// The `--map-by` policy, less the modifiers that stronger sources decide.
    pub(crate) map_by: MapBy,
    /// Variables for every rank, as `-x` takes them. The last of a name stands.
    pub(crate) exports: Vec<Setting>,
    pub(crate) programs: Vec<Program>,
    pub(crate) notes: Vec<String>,
    pub(crate) environment: Environment,
    pub(crate) replaced: ReplacedLauncher,
    /// Whether the command line is one for torchrun, and so has its defaults.
    pub(crate) is_torchrun: bool,
}

/// What one source holds.
#[derive(Default)]
struct Source {
    settings: Vec<Setting>,
    /// The launcher's settings that its MCA parameters stand for.
    from_mca: Vec<Setting>,
    exports: Vec<Setting>,
}

impl Settings {
    pub(crate) fn gather(
        line: CommandLine,
        environment: Environment,
        replaced: ReplacedLauncher,
    ) -> Result<Self> {
        let mut all = Self {
            is_torchrun: replaced.name == "torchrun" || torchrun_line::is_one(&line, &environment),
            notes: line.notes,
            environment,
            replaced,
            ..Self::default()
        };
        let mut flags = all.classify(line.job)?;
        for mut program in line.programs {
            let own = all.classify(std::mem::take(&mut program.settings))?;
            flags.from_mca.extend(own.from_mca);
            all.programs.push(Program {
                settings: own.settings,
                exports: own.exports,
                ..program
            });
        }
        let mut exported = assigned(&flags.exports);
        exported.extend(all.assigned_by_every_program());
        all.extend(flags.settings)?;
        all.add(flags.from_mca)?;
        let foreign = environment::foreign(&exported, &mut all.notes)?;
        all.add(foreign)?;
        all.exports.extend(flags.exports);
        if all.is_torchrun {
            all.add(torchrun_line::variables(&all.environment))?;
        }

        let mut inherited = all.environment.variables();
        let own = environment::own(&inherited, &mut all.notes);
        let foreign = environment::foreign(&inherited, &mut all.notes)?;
        let is_on_command_line = exported.iter().any(is_pinning);
        inherited.extend(exported);
        if is_on_command_line {
            all.add_pinning(&inherited)?;
        }
        all.add(own)?;
        all.add(foreign)?;
        if !is_on_command_line {
            all.add_pinning(&inherited)?;
        }
        all.add_files()?;
        if let Some(dialect) = all.replaced.dialect() {
            let origin = Origin::new(
                format!("the name {}", all.replaced.name),
                Location::Environment,
            );
            all.add(vec![origin.with_value(Id::Dialect, dialect)])?;
        }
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
        let pinning = environment::pinning(variables, &mut self.notes);
        self.add(pinning)
    }

    fn add_files(&mut self) -> Result<()> {
        let mut tuned = Vec::new();
        for setting in self.all(Id::Tune) {
            for path in Value(&setting.value).list(b',').flat_map(Value::path) {
                tuned.extend(mca::tune_file(&SettingsFile::read(&path)?)?);
            }
        }
        self.add_file(tuned)?;

        let environment = &self.environment;
        let folder = environment.folder("XDG_CONFIG_HOME").map(Path::to_owned);
        let folder = folder.or_else(|| Some(environment.folder("HOME")?.join(".config")));
        let usual = folder.map(|folder| folder.join("prun/config.toml"));
        let user = self.read(Id::Config, Value::path)?;
        let user = user.or_else(|| environment.file("PRUN_CONFIG", usual));
        let site = environment.file("PRUN_SITE_CONFIG", Some("/etc/prun/config.toml".into()));
        let read = |path: &PathBuf| config_file::read(&*SettingsFile::read(path)?);
        let own = user
            .iter()
            .chain(&site)
            .map(read)
            .collect::<Result<Vec<_>>>()?;

        let in_files = || {
            own.iter()
                .flatten()
                .find(|setting| setting.id == Id::NoConf)
        };
        let noconf = self.get(Id::NoConf).or_else(in_files);
        let (mut users, mut sites) = (Vec::new(), Vec::new());
        if !noconf.map_or(Ok(false), |setting| setting.read(Value::flag))? {
            let listed = self.variable(&[], "OMPI_MCA_mca_base_param_files".as_ref());
            users = launcher_files::of_user(environment, &self.replaced, listed);
            sites = launcher_files::of_site(environment, &self.replaced);
        }
        self.add_launcher_files(users)?;
        own.into_iter().try_for_each(|found| self.add_file(found))?;
        self.add_launcher_files(sites)
    }

    fn add_launcher_files(&mut self, files: Vec<(PathBuf, Format)>) -> Result<()> {
        for (path, format) in files {
            let found = launcher_files::read(&path, format, &mut self.notes)?;
            // A line such as `-genv I_MPI_PIN_DOMAIN socket` is a setting too.
            let mut variables = found.clone();
            variables.retain(|setting| [Id::GlobalEnv, Id::Env].contains(&setting.id));
            let mut variables = assigned(&variables);
            variables.retain(|(origin, _)| self.environment.get(&origin.name).is_none());
            self.add_file(found)?;
            let foreign = environment::foreign(&variables, &mut self.notes)?;
            self.add(foreign)?;
            self.add_pinning(&[self.environment.threads(), variables].concat())?;
        }
        Ok(())
    }

    /// Returns the value that ranks would get for a variable, were `exports` added to the job's.
    fn variable<'a>(&'a self, exports: &'a [Setting], name: &OsStr) -> Option<&'a OsStr> {
        let assignments = self.exports.iter().chain(exports);
        let mut assignments = assignments.filter_map(|it| Value(&it.value).assignment());
        let assigned = assignments.rfind(|(other, _)| *other == name);
        assigned.map_or(self.environment.get(name), |(_, value)| Some(value))
    }

    /// Turns `--prepend-env NAME VALUE` or `--append-env` into an assignment. Open MPI 5 may name
    /// the separator, as in `NAME[;]`.
    fn extended_variable(&self, exports: &[Setting], setting: &Setting) -> Result<Setting> {
        let (name, value) = Value(&setting.value).assignment().unwrap_or_default();
        let name = setting.read(|_| Value(name).text())?;
        let with_separator = name.strip_suffix(']').and_then(|rest| rest.split_once('['));
        let (name, separator) = with_separator.unwrap_or((name, ":"));
        let old = self
            .variable(exports, name.as_ref())
            .filter(|old| !old.is_empty());
        let mut parts = Vec::from_iter(old.into_iter().chain([value]));
        if setting.id == Id::PrependEnv {
            parts.reverse();
        }
        let pair = [name.as_ref(), &*parts.join(OsStr::new(separator))].join(OsStr::new("="));
        Ok(setting.origin.with_value(Id::Export, pair))
    }

    /// A file's variables give way to the environment, but for a tune file's `-x`.
    fn add_file(&mut self, found: Vec<Setting>) -> Result<()> {
        let mut source = self.classify(found)?;
        source.exports.retain(|setting| {
            let name = Value(&setting.value).assignment().map(|(name, _)| name);
            setting.id == Id::Export || name.is_none_or(|name| self.environment.get(name).is_none())
        });
        self.add(source.settings)?;
        self.add(source.from_mca)?;
        self.exports.splice(0..0, source.exports);
        Ok(())
    }

    /// Adds a source that is weaker than all those before it.
    fn add(&mut self, mut source: Vec<Setting>) -> Result<()> {
        if source.is_empty() {
            return Ok(());
        }
        let in_map_by =
            |id| (MODIFIERS.iter()).any(|&(same, part)| same == id && self.map_by.has(part));
        let mut own_lists = ALTERNATIVES[0].to_vec();
        own_lists.retain(|&id| self.programs.iter().any(|own| own.get(id).is_some()));
        let is_set = |id: Id| self.get(id).is_some() || in_map_by(id) || own_lists.contains(&id);
        // Ranks' own CPUs and a binding to anything else rule each other out.
        let assigns_cpus = is_set(Id::Rankfile) || is_set(Id::CpusPerRank);
        let overrides_cpu_count =
            is_set(Id::Rankfile) || self.get(Id::BindTo).is_some_and(ignores_assigned_cpus);
        let is_decided =
            |id| self.get(id).is_some() || id == Id::CpusPerRank && overrides_cpu_count;
        source.retain(|setting| {
            let alternatives = ALTERNATIVES
                .into_iter()
                .filter(|ids| ids.contains(&setting.id));
            let is_ruled_out = match setting.id {
                Id::BindTo => assigns_cpus && ignores_assigned_cpus(setting),
                id => is_decided(id),
            };
            !is_ruled_out && !is_set(setting.id) && !alternatives.flatten().any(|&id| is_set(id))
        });
        let brings_map_by = source.iter().any(|setting| setting.id == Id::MapBy);
        let mut overridden = MODIFIERS.to_vec();
        overridden.retain(|&(id, _)| brings_map_by && is_decided(id));

        let (exports, settings): (Vec<_>, _) = source
            .into_iter()
            .partition(|setting| setting.id == Id::Export);
        self.exports.splice(0..0, exports);
        self.extend(settings)?;
        for (_, modifier) in overridden {
            self.map_by = self.map_by.without(modifier);
        }
        Ok(())
    }

    fn extend(&mut self, settings: Vec<Setting>) -> Result<()> {
        if let Some(setting) = settings.iter().rfind(|setting| setting.id == Id::MapBy) {
            self.map_by = setting.read(Value::policy)?;
        }
        for mut setting in settings {
            // hydra writes "no limit" as -1.
            if setting.id == Id::Timeout && Value(&setting.value).is("-1") {
                setting.value = "none".into();
            }
            let values = self.job.entry(setting.id).or_default();
            if !setting.id.spec().repeats {
                values.clear();
            }
            values.push(setting);
        }
        Ok(())
    }

    /// Separates a source's own settings from its variables and MCA parameters.
    fn classify(&mut self, found: Vec<Setting>) -> Result<Source> {
        let mut source = Source::default();
        let mut parameters = BTreeMap::new();
        for setting in found {
            let prefix = match setting.id {
                Id::Mca | Id::GlobalMca => "OMPI_MCA_",
                Id::PrteMca => "PRTE_MCA_",
                Id::PmixMca => "PMIX_MCA_",
                Id::Export | Id::GlobalEnv | Id::Env => {
                    source.exports.push(setting);
                    continue;
                }
                Id::PrependEnv | Id::AppendEnv => {
                    let assignment = self.extended_variable(&source.exports, &setting)?;
                    source.exports.push(assignment);
                    continue;
                }
                _ => {
                    source.settings.push(setting);
                    continue;
                }
            };
            let (key, value) = Value(&setting.value).assignment().unwrap_or_default();
            let Some(key) = key.to_str().filter(|key| is_mca_name(key)) else {
                return Err(setting.error("a parameter's name has only letters, digits and _"));
            };
            let origin = match setting.origin.location {
                Location::CommandLine => setting
                    .origin
                    .renamed(format!("{} {key}", setting.origin.name)),
                _ => setting.origin.renamed(key),
            };
            if let Some(from_mca) = mca::settings(key, value, &origin, &mut self.notes)? {
                source.from_mca.extend(from_mca);
                continue;
            }
            if let Some(why) = mca::why_unused(setting.id, key) {
                self.notes.push(no_effect(&origin, &why));
            }
            let mut pair = OsString::from(prefix);
            pair.push(&setting.value);
            let earlier = parameters.insert((prefix, key.to_owned()), value.to_owned());
            if earlier.is_some_and(|earlier| earlier != value) {
                let note = format!("the last {origin} overrides an earlier one");
                self.notes.push(note);
            }
            source.exports.push(origin.with_value(Id::GlobalEnv, pair));
        }
        Ok(source)
    }

    /// Lists the whole job's settings, in the order of the table.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Setting> {
        self.job.values().flatten()
    }

    pub(crate) fn all(&self, id: Id) -> &[Setting] {
        self.job.get(&id).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn get(&self, id: Id) -> Option<&Setting> {
        self.all(id).last()
    }

    /// Returns the option's first setting if the command line has it.
    pub(crate) fn on_command_line(&self, id: Id) -> Option<&Setting> {
        self.all(id)
            .iter()
            .find(|setting| setting.is_on_command_line())
    }

    /// Says whether the command line has the option, for the job or for a program.
    pub(crate) fn is_typed(&self, id: Id) -> bool {
        self.on_command_line(id).is_some() || self.programs.iter().any(|it| it.get(id).is_some())
    }

    pub(crate) fn read<'a, T>(
        &'a self,
        id: Id,
        parse: fn(Value<'a>) -> Result<T, ValueError>,
    ) -> Result<Option<T>> {
        self.get(id).map(|setting| setting.read(parse)).transpose()
    }

    pub(crate) fn is_on(&self, id: Id) -> Result<bool> {
        Ok(self.read(id, Value::flag)?.unwrap_or(false))
    }
}

/// Returns the settings that a variable or an MCA key of [`other_launchers::SETTINGS`] stands for,
/// or `None` if that table does not have it.
fn with_effect(
    name: &str,
    value: &OsStr,
    origin: &Origin,
    notes: &mut Vec<String>,
) -> Result<Option<Vec<Setting>>> {
    let Some(effect) = other_launchers::find(other_launchers::SETTINGS, name) else {
        return Ok(None);
    };
    // This only gives errors their place, so its option does not matter.
    let setting = origin.with_value(Id::Mca, value);
    Ok(Some(match effect {
        Effect::IfOn(id, value) | Effect::IfOff(id, value) => {
            let applies = setting.read(Value::flag)? == matches!(effect, Effect::IfOn(..));
            Vec::from_iter(applies.then(|| origin.with_value(id, value)))
        }
        Effect::ByValue(translate) => {
            let mut translation = setting.read(translate)?;
            notes.append(&mut translation.notes);
            origin.translated(&translation)
        }
        Effect::Noted(why) => {
            let is_off = matches!(Value(value).flag(), Ok(false));
            notes.extend((!is_off).then(|| no_effect(origin, why)));
            Vec::new()
        }
    }))
}

/// Says whether a `--bind-to` setting binds to something else than a rank's own CPUs. A malformed
/// one counts as such, so that a stronger source can hide it.
fn ignores_assigned_cpus(setting: &Setting) -> bool {
    !(Value(&setting.value).policy::<BindTo>()).is_ok_and(|policy| policy.follows_assigned_cpus())
}

fn is_pinning((origin, _): &Variable) -> bool {
    (intel_pinning::CONTROLS.iter()).any(|(_, name)| origin.name == *name)
}

/// Lists the launcher variables that options set, as in `-genv I_MPI_PIN_DOMAIN socket`.
fn assigned(exports: &[Setting]) -> Vec<Variable> {
    let variable = |setting: &Setting| {
        let (name, value) = Value(&setting.value).assignment()?;
        let name = environment::relevant_name(name, value)?;
        Some((setting.origin.renamed(name), value.to_owned()))
    };
    exports.iter().filter_map(variable).collect()
}
