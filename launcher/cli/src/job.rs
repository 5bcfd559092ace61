//! Turns the settings into the library's [`Job`], by way of the library's table of options.

use crate::error::{Error, Result};
use crate::options::{Group, Id, no_effect};
use crate::quoting::quote;
use crate::replaced_launcher::Mpi;
use crate::setting::{Location, Setting};
use crate::sources::Settings;
use crate::torchrun;
use prun::binding::{self, HostList, MapBy, Request};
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
const POOL_START_OPTIONS: [Id; 9] = [
    Id::Launcher,
    Id::Ssh,
    Id::SshArgs,
    Id::Fanout,
    Id::NoTree,
    Id::ConcurrentLogins,
    Id::StartTimeout,
    Id::PortRange,
    Id::NoAllocation,
];

/// The options of a program that the whole job can give it. A later one overrides an earlier one.
const PROGRAM_DEFAULTS: [Id; 5] = [
    Id::Ranks,
    Id::GlobalWdir,
    Id::Wdir,
    Id::Pset,
    Id::ProgramForward,
];

/// Builds the job, less what depends on this process's descriptors, and adds to `notes`.
pub(crate) fn build(settings: &Settings, notes: &mut Vec<String>) -> Result<Job> {
    let mut job = with_options(settings, |_| true, notes)?;
    job.owns_process = true;
    job.report_usage = settings.get(Id::Report).is_some();
    if let Some(setting) = settings.get(Id::Config) {
        // The ranks' transport reads its own table of the same file.
        let path = std::path::absolute(setting.path()?).map_err(|why| setting.error(why))?;
        let variable = ("PRUN_CONFIG".into(), path.into());
        job.environment.set.push(variable);
    }
    if settings.is_on(Id::AllowRoot)? {
        let names = ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"];
        (job.environment.set).extend(names.map(|name| (name.into(), "1".into())));
    }
    // A pool's name in a variable or a file only says which pool `--pool` means.
    let is_named = settings.on_command_line(Id::PoolName).is_some()
        && settings.on_command_line(Id::Pool).is_none();
    if settings.is_on(Id::Pool)? || is_named {
        job.pool = Some(named_pool(settings)?);
    }
    torchrun::apply(&mut job, settings, notes)?;
    for (index, program) in settings.programs.iter().enumerate() {
        export(&mut job, Some(index), &program.exports, settings, notes)?;
    }
    export(&mut job, None, &settings.exports, settings, notes)?;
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
    let matters = |setting: &&Setting| {
        matches!(setting.id.spec().group, Group::Hosts | Group::Placement)
            && !setting.is_on_command_line()
    };
    settings.iter().filter(matters).map(|setting| {
        let (name, value) = (setting.id.spec().name, quote(&setting.value));
        let is_cut = |policy: MapBy| setting.id == Id::MapBy && policy != settings.map_by;
        let is_cut = Value(&setting.value).policy().is_ok_and(is_cut);
        let (partly, origin) = (if is_cut { "partly " } else { "" }, &setting.origin);
        format!("--{name} {value} is {partly}in force, from {origin}")
    })
}

/// Builds a job of the programs, with the settings of the groups that are wanted.
fn with_options(
    settings: &Settings,
    wanted_groups: fn(Group) -> bool,
    notes: &mut Vec<String>,
) -> Result<Job> {
    let is_wanted = |setting: &&Setting| wanted_groups(setting.id.spec().group);
    let mut job = Job::new(Vec::new(), Request::default());
    let exec_agent = settings
        .read(Id::ExecAgent, Value::command)?
        .unwrap_or_default();
    for (index, program) in settings.programs.iter().enumerate() {
        let python = torchrun::python::interpreter(settings, program)?;
        let command = [&exec_agent[..], &python, &program.command].concat();
        job.programs
            .push(Program::new(&command[0]).with_args(&command[1..]));
        job.placement.programs.push(binding::Program::default());
        let defaults = PROGRAM_DEFAULTS.into_iter();
        let defaults = defaults.filter(|&id| program.get(id).is_none());
        let defaults = defaults.filter_map(|id| settings.get(id));
        for setting in defaults.chain(&program.settings).filter(is_wanted) {
            set(&mut job, Some(index), setting)?;
        }
    }
    job.placement.map_by = settings.map_by.clone();
    let names_hosts = |own: &binding::Program| !own.hosts.is_empty() || !own.hostfile.is_empty();
    let shared = [Id::Host, Id::Hosts, Id::Hostfile].map(|id| settings.get(id).is_some());
    let has_hosts = shared.contains(&true)
        || job.placement.programs.iter().any(names_hosts)
        || (settings.environment.is_in_allocation() && !settings.is_on(Id::NoAllocation)?);
    for setting in settings.iter().filter(is_wanted) {
        match setting.id {
            // These were set above.
            id if id == Id::MapBy || PROGRAM_DEFAULTS.contains(&id) => {}
            // These are set later: `--host` adds to `--hosts`, and not every job has a pool.
            Id::Host | Id::Pool | Id::PoolName => {}
            Id::DefaultHostfile if has_hosts => {}
            Id::Launcher => set_launcher(&mut job, setting, notes)?,
            _ => set(&mut job, None, setting)?,
        }
    }
    for setting in settings.all(Id::Host) {
        set(&mut job, None, setting)?;
    }
    follow_intel_machinefile(&mut job.placement, settings);
    Ok(job)
}

/// Intel MPI's `-machinefile`, unlike its `-f`, gives bare names one rank each, round and round.
fn follow_intel_machinefile(request: &mut Request, settings: &Settings) {
    let hostfile = settings
        .programs
        .first()
        .and_then(|it| it.get(Id::Hostfile));
    if settings.replaced.meant() == Some(Mpi::Intel)
        && hostfile.is_some_and(|setting| setting.origin.name.contains("machine"))
        && request.programs[0].hostfile.states_no_slots()
        && request.ranks_per_host.is_none()
        && settings.on_command_line(Id::MapBy).is_none()
    {
        (request.ranks_per_host, request.hosts_take_turns) = (Some(1), true);
    }
}

/// Sets the library's option that a setting stands for, if there is one.
fn set(job: &mut Job, program: Option<usize>, setting: &Setting) -> Result<()> {
    let result = match (setting.id.spec().sets, program) {
        (None, _) => Ok(()),
        (Some(name), None) => job.set(name, &setting.value),
        (Some(name), Some(program)) => job.set_for_program(program, name, &setting.value),
    };
    let (name, cause) = match result {
        Err(OptionError::Value(name, _, cause)) => (name, *cause),
        other => return other.map_err(|error| setting.error(error)),
    };
    let origin = &setting.origin;
    Err(match (cause, &origin.location) {
        (ValueError::Hostfile(why), Location::CommandLine) => Error::usage(why),
        (ValueError::Hostfile(why), _) => {
            Error::usage(why).and(format!("the file is named by {origin}"))
        }
        // The message leaves out a variable's value, which may be a secret.
        (why, Location::CommandLine | Location::Environment) if name == "env" => {
            let variable = variable_name(setting);
            origin.with_value(setting.id, variable).error(why)
        }
        (why, _) => setting.error(why),
    })
}

fn set_launcher(job: &mut Job, setting: &Setting, notes: &mut Vec<String>) -> Result<()> {
    let value = Value(&setting.value);
    if value.is("builtin-ssh") && !cfg!(feature = "builtin-ssh") {
        return Err(setting.error("this prun was built without the cargo feature builtin-ssh"));
    }
    let Some(name) = SCHEDULER_LAUNCHERS.iter().find(|name| value.is(name)) else {
        return set(job, None, setting);
    };
    let option = format!("{} {name}", setting.origin);
    notes.push(no_effect(option, "other hosts are reached by ssh"));
    job.remote.launcher = Launcher::Ssh;
    Ok(())
}

fn variable_name(setting: &Setting) -> &OsStr {
    let assignment = Value(&setting.value).assignment();
    assignment.map_or(&setting.value, |(name, _)| name)
}

/// Sets and forwards variables, for one program or for all.
fn export(
    job: &mut Job,
    program: Option<usize>,
    exports: &[Setting],
    settings: &Settings,
    notes: &mut Vec<String>,
) -> Result<()> {
    // By name, this holds the position of the last request for prun's own value of a variable.
    let mut forwarded = HashMap::new();
    for (at, setting) in exports.iter().enumerate() {
        let name = Value(&setting.value);
        if settings.environment.get(name.0).is_some() {
            forwarded.insert(name.0, at);
        } else if name.assignment().is_none() && !name.is_pattern() {
            let (origin, name) = (&setting.origin, quote(name.0));
            notes.push(format!("{origin} {name}: no such variable is set"));
        }
    }
    for (at, setting) in exports.iter().enumerate() {
        // A weaker source's value would otherwise win over the one that was asked for.
        if forwarded
            .get(variable_name(setting))
            .is_none_or(|&last| last <= at)
        {
            set(job, program, setting)?;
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
    let mut note = |setting: Option<&Setting>, why: &str| {
        notes.extend(setting.map(|setting| no_effect(&setting.origin, why)));
    };
    if job.stacks_on_timeout && job.timeout.is_none() {
        let why = "the job has no --timeout; `prunctl stacks` shows them at any time";
        note(settings.on_command_line(Id::StackTraces), why);
    }
    if job.backtrace && job.stop_on_exec {
        let why = "--stop-on-exec leaves the ranks to a debugger";
        note(settings.on_command_line(Id::Backtrace), why);
    }
    if job.gdb.is_some() {
        note(settings.on_command_line(Id::Stdin), "gdb reads the input");
    }
    let in_slurm = settings.environment.get("SLURM_JOB_NODELIST").is_some();
    let without_ssh = match job.remote.launcher {
        Launcher::Auto if in_slurm && !job.ignore_allocation => {
            Some("inside Slurm, srun starts the daemons")
        }
        Launcher::Slurm => Some("srun starts the daemons"),
        Launcher::BuiltinSsh => Some("the built-in ssh client needs no ssh command"),
        Launcher::Local => Some("every daemon runs on this host"),
        _ => None,
    };
    if job.pool.is_some() {
        for id in POOL_START_OPTIONS {
            note(
                settings.on_command_line(id),
                "the pool's daemons are already running",
            );
        }
    } else if let Some(why) = without_ssh {
        let ssh = settings
            .on_command_line(Id::Ssh)
            .or(settings.on_command_line(Id::SshArgs));
        note(ssh, &format!("{why} (--launcher ssh overrides that)"));
    }
    if let (Some(first), Some(last)) = (settings.get(Id::PerNode), settings.get(Id::Ppn)) {
        notes.push(format!("{} overrides {}", last.origin, first.origin));
    }
    if let (Ok(true), Some(setting)) = (settings.is_on(Id::NoTree), settings.get(Id::Fanout)) {
        notes.push(format!("{} has no effect with --no-tree", setting.origin));
    }
}
