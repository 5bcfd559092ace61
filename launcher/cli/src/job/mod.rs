//! Turns settings into the library's [`Job`].

mod environment;
mod placement;
mod pool;
mod remote;

use crate::error::Result;
use crate::line;
use crate::options::Id;
use crate::settings::{Settings, Surroundings, values};
use prun::{Job, Program};

pub(crate) use placement::unseen;
pub(crate) use pool::{named_pool, pool_options};

/// The job, less what depends on this process's descriptors. Adds to `notes`.
pub(crate) fn build(
    settings: &Settings,
    around: &Surroundings,
    notes: &mut Vec<String>,
) -> Result<Job> {
    let mut programs = Vec::new();
    for typed in &settings.programs {
        let mut program = Program::new(&typed.command[0]);
        program.args = typed.command[1..].to_vec();
        let folder = own_or_shared(settings, typed, Id::Wdir);
        program.directory = folder.map(|given| given.path()).transpose()?;
        let set = own_or_shared(settings, typed, Id::Pset);
        program.process_set = set.map(|given| given.text().map(Into::into)).transpose()?;
        let forward = own_or_shared(settings, typed, Id::ProgramForward);
        program.environment = environment::build(&typed.exports, forward, around, notes)?;
        // `None` would leave the job's list in force.
        if forward.is_some()
            && program.environment.only.is_none()
            && settings.get(Id::Forward).is_some()
        {
            program.environment.only = Some(vec!["*".into()]);
        }
        programs.push(program);
    }
    let mut job = Job::new(programs, placement::request(settings)?);
    job.owns_process = true;
    job.environment =
        environment::build(&settings.exports, settings.get(Id::Forward), around, notes)?;
    if settings.is_on(Id::AllowRoot)? {
        let names = ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"];
        job.environment
            .set
            .splice(0..0, names.map(|name| (name.into(), "1".into())));
    }
    if let Some(given) = settings.get(Id::Config) {
        // The ranks' transport reads its own table of the same file.
        let path = std::path::absolute(given.path()?).map_err(|why| given.error(why))?;
        job.environment
            .set
            .insert(0, ("PRUN_CONFIG".into(), path.into()));
    }
    let lists = |id, separator| {
        let items = settings
            .all(id)
            .flat_map(move |given| values::list(&given.value, separator));
        items.map(values::path).collect()
    };
    job.search_path = lists(Id::Path, b':');
    job.preload_files = lists(Id::PreloadFiles, b',');
    job.preload_binary = settings.is_on(Id::PreloadBinary)?;
    job.timeout = settings.read(Id::Timeout, values::limit)?.flatten();
    job.grace = settings
        .read(Id::Grace, values::duration)?
        .unwrap_or(job.grace);
    job.keep_going = settings.is_on(Id::KeepGoing)?;
    job.universe_size = settings.read(Id::UniverseSize, universe_size)?.flatten();
    job.input.readers = settings
        .read(Id::Stdin, values::readers)?
        .unwrap_or_default();
    job.report_bindings = settings.is_on(Id::ReportBindings)?;
    job.report_usage = settings.get(Id::Report).is_some();
    job.stacks_on_timeout = settings.is_on(Id::StackTraces)?;
    job.stop_on_exec = settings.is_on(Id::StopOnExec)?;
    job.gdb = settings.read(Id::Gdb, debugged_rank)?;
    notes.extend(idle_debugging(settings, &job));
    job.interface = settings.read(Id::Iface, interface)?;
    job.torch = settings.is_on(Id::Torch)?;
    job.accelerate = settings
        .read(Id::Accelerate, |text| {
            text.parse()
                .map_err(|e: prun::ParseAccelerateError| e.to_string())
        })?
        .unwrap_or_default();
    job.ignore_allocation = settings.is_on(Id::NoAllocation)?;
    job.remote = remote::build(settings, notes)?;
    job.pool = pool::chosen(settings, notes)?;
    if job.pool.is_none() {
        notes.extend(remote::idle_options(settings, around, job.remote.launcher)?);
    }
    Ok(job)
}

fn own_or_shared<'a>(
    settings: &'a Settings,
    program: &'a line::Program,
    id: Id,
) -> Option<&'a crate::settings::Given> {
    program.get(id).or_else(|| settings.get(id))
}

fn debugged_rank(text: &str) -> values::Parsed<u32> {
    match text {
        "yes" => Ok(0),
        _ => text
            .parse()
            .map_err(|_| "expected one rank, as in --gdb=3".into()),
    }
}

fn idle_debugging(settings: &Settings, job: &Job) -> impl Iterator<Item = String> {
    let cases = [
        (
            Id::StackTraces,
            job.stacks_on_timeout && job.timeout.is_none(),
            "the job has no --timeout; `prunctl stacks` shows them at any time",
        ),
        (Id::Stdin, job.gdb.is_some(), "gdb reads the input"),
    ];
    cases.into_iter().filter_map(|(id, idle, why)| {
        // A config file may well ask for stacks whenever there is a timeout.
        let given = settings.get(id).filter(|given| idle && given.is_typed())?;
        Some(format!("{} has no effect: {why}", given.origin))
    })
}

fn universe_size(text: &str) -> values::Parsed<Option<u32>> {
    match text.to_ascii_lowercase().as_str() {
        "system" => Ok(None),
        // The attribute is a C int, and prun's limit is as near to infinite as a job can get.
        "infinite" => Ok(Some(prun::binding::limits::RANKS)),
        _ => values::count(text)
            .map(Some)
            .map_err(|why| format!("{why}, system or infinite")),
    }
}

fn interface(text: &str) -> values::Parsed<String> {
    match text {
        "" => Err("expected an interface such as eth0, or a subnet such as 10.1.0.0/16".into()),
        _ => Ok(text.into()),
    }
}
