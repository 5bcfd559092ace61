//! Turns the settings into the library's [`Job`], by way of the library's table of options.

use crate::error::{Error, Result};
use crate::given::{Given, Place};
use crate::options::{Group, Id, no_effect};
use crate::settings::Settings;
use crate::words::quote;
use prun::binding::{self, HostList, Request};
use prun::options::{OptionError, Value, ValueError};
use prun::pool::{Pool, PoolOptions};
use prun::{Job, Launcher, Program};
use std::collections::HashMap;
use std::ffi::OsStr;

/// Schedulers' own launchers, which hydra can use and prun cannot.
const SCHEDULER_LAUNCHERS: [&str; 9] = [
    "lsf", "blaunch", "pbs", "pbsdsh", "pdsh", "ll", "tm", "sge", "qrsh",
];

/// The options that a pool was given at its start, and that its jobs have no use for.
const POOL_START_OPTIONS: [Id; 8] = [
    Id::Launcher,
    Id::Ssh,
    Id::SshArgs,
    Id::Fanout,
    Id::NoTree,
    Id::ConcurrentLogins,
    Id::StartTimeout,
    Id::NoAllocation,
];

/// Builds the job, less what depends on this process's descriptors, and adds to `notes`.
pub(crate) fn build(settings: &Settings, notes: &mut Vec<String>) -> Result<Job> {
    let mut job = with_options(settings, |_| true, notes)?;
    job.owns_process = true;
    job.report_usage = settings.get(Id::Report).is_some();
    if let Some(given) = settings.get(Id::Config) {
        // The ranks' transport reads its own table of the same file.
        let path = std::path::absolute(given.path()?).map_err(|why| given.error(why))?;
        job.environment
            .set
            .push(("PRUN_CONFIG".into(), path.into()));
    }
    if settings.is_on(Id::AllowRoot)? {
        let names = ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"];
        (job.environment.set).extend(names.map(|name| (name.into(), "1".into())));
    }
    for (index, program) in settings.programs.iter().enumerate() {
        export(&mut job, Some(index), &program.exports, settings, notes)?;
    }
    export(&mut job, None, &settings.exports, settings, notes)?;

    // A pool's name in a variable or a file only says which pool `--pool` means.
    let is_named = settings.typed(Id::PoolName).is_some() && settings.typed(Id::Pool).is_none();
    if settings.is_on(Id::Pool)? || is_named {
        job.pool = Some(named_pool(settings)?);
    }
    note_unused_options(settings, &job, notes);
    Ok(job)
}

/// Returns the pool that `--pool` would use, and the options with which to start it.
pub(crate) fn pool(settings: &Settings, notes: &mut Vec<String>) -> Result<(Pool, PoolOptions)> {
    let is_wanted = |group| group == Group::Hosts || group == Group::Remote;
    let mut job = with_options(settings, is_wanted, notes)?;
    note_unused_options(settings, &job, notes);
    let own = job.placement.programs.pop().unwrap_or_default();
    let either = |own: HostList, shared| if own.is_empty() { shared } else { own };
    let mut options = PoolOptions::default();
    options.hosts = either(own.hosts, job.placement.hosts);
    options.hostfile = either(own.hostfile, job.placement.hostfile);
    options.no_local = job.placement.no_local;
    options.ignore_allocation = job.ignore_allocation;
    options.remote = job.remote;
    Ok((named_pool(settings)?, options))
}

/// Lists the placement settings that the command line does not show, for the report of a refusal.
pub(crate) fn inherited_placement(settings: &Settings) -> impl Iterator<Item = String> {
    let matters = |given: &&Given| {
        matches!(given.id.setting().group, Group::Hosts | Group::Placement) && !given.is_typed()
    };
    settings.iter().filter(matters).map(|given| {
        let (name, value) = (given.id.setting().name, quote(&given.value));
        format!("--{name} {value} is in force, from {}", given.origin)
    })
}

/// Builds a job of the programs, with the settings of the groups that are wanted.
fn with_options(
    settings: &Settings,
    is_wanted: fn(Group) -> bool,
    notes: &mut Vec<String>,
) -> Result<Job> {
    let mut job = Job::new(Vec::new(), Request::default());
    for (index, program) in settings.programs.iter().enumerate() {
        let (path, args) = (&program.command[0], &program.command[1..]);
        job.programs.push(Program::new(path).with_args(args));
        job.placement.programs.push(binding::Program::default());
        let defaults = [Id::Ranks, Id::Wdir, Id::Pset, Id::ProgramForward].into_iter();
        let defaults = defaults.filter(|&id| program.get(id).is_none());
        for given in defaults
            .filter_map(|id| settings.get(id))
            .chain(&program.settings)
        {
            if is_wanted(given.id.setting().group) {
                set(&mut job, Some(index), given)?;
            }
        }
    }
    job.placement.map_by = settings.map_by.clone();
    let request = &job.placement;
    let names_hosts = |own: &binding::Program| !own.hosts.is_empty() || !own.hostfile.is_empty();
    let has_hosts = request.programs.iter().any(names_hosts)
        || [Id::Host, Id::Hosts, Id::Hostfile]
            .into_iter()
            .any(|id| settings.get(id).is_some());
    for given in settings
        .iter()
        .filter(|given| is_wanted(given.id.setting().group))
    {
        match given.id {
            Id::Ranks | Id::Wdir | Id::Pset | Id::ProgramForward | Id::MapBy => {}
            // These are set later: `--host` adds to `--hosts`, and not every job has a pool.
            Id::Host | Id::Pool | Id::PoolName => {}
            Id::DefaultHostfile if has_hosts => {}
            Id::Launcher => set_launcher(&mut job, given, notes)?,
            _ => set(&mut job, None, given)?,
        }
    }
    for given in settings.all(Id::Host) {
        set(&mut job, None, given)?;
    }
    Ok(job)
}

/// Sets the library's option that a setting stands for, if there is one.
fn set(job: &mut Job, program: Option<usize>, given: &Given) -> Result<()> {
    let result = match (given.id.setting().sets, program) {
        (None, _) => Ok(()),
        (Some(name), None) => job.set(name, &given.value),
        (Some(name), Some(program)) => job.set_for_program(program, name, &given.value),
    };
    result.map_err(|error| match error {
        OptionError::Value(_, _, ValueError::Hostfile(why)) if given.is_typed() => {
            Error::usage(why)
        }
        OptionError::Value(_, _, ValueError::Hostfile(why)) => {
            Error::usage(why).and(format!("the file is named by {}", given.origin))
        }
        // The message leaves out a variable's value, which may be a secret.
        OptionError::Value("env", _, why) if !matches!(given.origin.place, Place::File(..)) => {
            given
                .origin
                .gives(given.id, variable_name(given))
                .error(why)
        }
        OptionError::Value(_, _, why) => given.error(why),
        other => given.error(other),
    })
}

fn set_launcher(job: &mut Job, given: &Given, notes: &mut Vec<String>) -> Result<()> {
    let value = Value(&given.value);
    if value.is("builtin-ssh") && !cfg!(feature = "builtin-ssh") {
        return Err(given.error("this prun was built without the cargo feature builtin-ssh"));
    }
    let Some(name) = SCHEDULER_LAUNCHERS.iter().find(|name| value.is(name)) else {
        return set(job, None, given);
    };
    let option = format!("{} {name}", given.origin);
    notes.push(no_effect(option, "other hosts are reached by ssh"));
    job.remote.launcher = Launcher::Ssh;
    Ok(())
}

fn variable_name(given: &Given) -> &OsStr {
    let assignment = Value(&given.value).assignment();
    assignment.map_or(&given.value, |(name, _)| name)
}

/// Sets and forwards variables, for one program or for all.
fn export(
    job: &mut Job,
    program: Option<usize>,
    exports: &[Given],
    settings: &Settings,
    notes: &mut Vec<String>,
) -> Result<()> {
    // By name, this holds the position of the last request for prun's own value of a variable.
    let mut forwarded = HashMap::new();
    for (at, given) in exports.iter().enumerate() {
        let name = Value(&given.value);
        if settings.environment.get(name.0).is_some() {
            forwarded.insert(name.0, at);
        } else if name.assignment().is_none() && !name.is_pattern() {
            let (origin, name) = (&given.origin, quote(name.0));
            notes.push(format!("{origin} {name}: no such variable is set"));
        }
    }
    for (at, given) in exports.iter().enumerate() {
        // A weaker source's value would otherwise win over the one that was asked for.
        if forwarded
            .get(variable_name(given))
            .is_none_or(|&last| last <= at)
        {
            set(job, program, given)?;
        }
    }
    Ok(())
}

fn named_pool(settings: &Settings) -> Result<Pool> {
    let named = settings.read(Id::PoolName, |name| Ok(Pool::named(name.text()?)?))?;
    Ok(named.unwrap_or_default())
}

/// Notes typed options that this job has no use for. Variables and files serve other jobs too.
fn note_unused_options(settings: &Settings, job: &Job, notes: &mut Vec<String>) {
    let mut note = |given: Option<&Given>, why: &str| {
        notes.extend(given.map(|given| no_effect(&given.origin, why)));
    };
    if job.stacks_on_timeout && job.timeout.is_none() {
        let why = "the job has no --timeout; `prunctl stacks` shows them at any time";
        note(settings.typed(Id::StackTraces), why);
    }
    if job.gdb.is_some() {
        note(settings.typed(Id::Stdin), "gdb reads the input");
    }
    let in_slurm = settings.environment.get("SLURM_JOB_NODELIST").is_some();
    let without_ssh = match job.remote.launcher {
        Launcher::Auto if in_slurm && !job.ignore_allocation => {
            Some("inside Slurm, srun starts the agents")
        }
        Launcher::Slurm => Some("srun starts the agents"),
        Launcher::BuiltinSsh => Some("the built-in client runs no command"),
        Launcher::Local => Some("every agent runs on this host"),
        _ => None,
    };
    if job.pool.is_some() {
        for id in POOL_START_OPTIONS {
            note(settings.typed(id), "the pool has reached its hosts already");
        }
    } else if let Some(why) = without_ssh {
        let ssh = settings.typed(Id::Ssh).or(settings.typed(Id::SshArgs));
        note(ssh, &format!("{why} (--launcher ssh overrides that)"));
    }
    if let (Ok(true), Some(given)) = (settings.is_on(Id::NoTree), settings.get(Id::Fanout)) {
        notes.push(format!("{} has no effect without a tree", given.origin));
    }
}
