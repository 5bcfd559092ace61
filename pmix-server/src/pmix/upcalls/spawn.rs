//! Translates `PMIx_Spawn` into a request to the host.

use std::ffi::CString;
use std::path::Path;

use super::completion::{ask_host, status_of};
use crate::pmix::ffi::{self, App, Envar, Info, Opaque, Proc, SpawnFn, Status, key, slice, string};
use crate::pmix::globals::context;
use crate::pmix::info::{is_set, strings, variable};
use crate::{Answer, Request, Spawn, SpawnProgram, belongs_to_enclosing_job};

/// This gives the name by which `MPI_Comm_spawn` knows each directive.
const HINTS: [(&str, &str); 10] = [
    (key::HOST, "host"),
    (key::HOSTFILE, "hostfile"),
    (key::ADD_HOST, "add-host"),
    (key::ADD_HOSTFILE, "add-hostfile"),
    (key::WDIR, "wdir"),
    (key::PREFIX, "path"),
    (key::MAPBY, "map_by"),
    (key::RANKBY, "rank_by"),
    (key::BINDTO, "bind_to"),
    (key::PSET_NAME, "pset"),
];
/// These directives hold of any job, or are read elsewhere.
const IGNORED: [&str; 11] = [
    key::FWD_STDOUT,
    key::FWD_STDERR,
    key::FWD_STDDIAG,
    key::PERSONALITY,
    key::NOTIFY_COMPLETION,
    key::USERID,
    key::GRPID,
    key::SPAWNED,
    key::PARENT_ID,
    key::REQUESTOR_IS_CLIENT,
    key::REQUESTOR_IS_TOOL,
];
/// Open MPI tells a child in this variable how to reach its waiting parent.
const PARENT_PORT: &str = "OMPI_PARENT_PORT";

pub(super) unsafe extern "C" fn spawn(
    process: *const Proc,
    infos: *const Info,
    info_count: usize,
    apps: *const App,
    app_count: usize,
    callback: SpawnFn,
    state: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    unsafe {
        let request = describe(slice(infos, info_count), slice(apps, app_count));
        ask_host(process, request, (callback, state), |completion, answer| {
            let status = status_of(answer.as_ref());
            let name = match answer {
                Some(Answer::Spawned(name)) => CString::new(name).unwrap_or_default(),
                _ => CString::default(),
            };
            // The callback is called once with its own state, and copies the name.
            completion.with(move |_, callback, state| callback(status, name.as_ptr(), state));
        })
    }
}

/// # Safety
/// libpmix made the arguments.
unsafe fn describe(infos: &[Info], apps: &[App]) -> Result<Request, Status> {
    // SAFETY: this function's contract requires it.
    let programs = apps.iter().map(|app| unsafe { program(app, infos) });
    let programs = programs.collect::<Result<Vec<_>, _>>()?;
    let first = programs.first().ok_or(ffi::ERR_BAD_PARAM)?;
    Ok(Request::Spawn(Spawn {
        awaited: first.variables.iter().any(|(name, _)| name == PARENT_PORT),
        notify: is_set(infos, key::NOTIFY_COMPLETION),
        inherited: Vec::new(),
        programs,
    }))
}

/// # Safety
/// libpmix made the arguments.
unsafe fn program(app: &App, of_job: &[Info]) -> Result<SpawnProgram, Status> {
    // SAFETY: this function's contract requires it.
    let (command, argv, environment, directory, own) = unsafe {
        (
            string(app.cmd),
            strings(app.argv),
            strings(app.env),
            string(app.cwd),
            slice(app.info, app.ninfo),
        )
    };
    let command = command
        .or(argv.first().copied())
        .filter(|command| !command.is_empty());
    let count = u32::try_from(app.maxprocs).map_err(|_| ffi::ERR_BAD_PARAM)?;
    let mut program = SpawnProgram {
        program: command.ok_or(ffi::ERR_BAD_PARAM)?.into(),
        args: argv.iter().skip(1).map(Into::into).collect(),
        ranks: Some(count).filter(|&count| count > 0),
        variables: environment.into_iter().filter_map(variable).collect(),
        hints: Vec::from_iter(directory.map(|directory| ("wdir".into(), directory.into()))),
    };
    for info in of_job.iter().chain(own) {
        // SAFETY: this function's contract requires it.
        unsafe { apply_directive(info, &mut program) }?;
    }
    // libpmix passes on the parent's `OMPI_*`, among which are those that we gave it.
    let shm_dir = context().map(|context| context.config.shm_dir.clone().into_os_string());
    program.variables.retain(|(name, value)| {
        name == PARENT_PORT || !(belongs_to_enclosing_job(name) || Some(value) == shm_dir.as_ref())
    });
    Ok(program)
}

/// # Safety
/// libpmix made the directive.
unsafe fn apply_directive(info: &Info, program: &mut SpawnProgram) -> Result<(), Status> {
    // SAFETY: this function's contract requires it.
    let text = unsafe { info.value.text() };
    match (HINTS.iter().find(|(key, _)| info.is(key)), text) {
        (Some(&(key::PREFIX, hint)), Some(prefix)) => {
            let folder = Path::new(prefix).join("bin");
            program.hints.push((hint.into(), folder.into()));
        }
        (Some(&(_, hint)), Some(text)) => program.hints.push((hint.into(), text.into())),
        (Some(_), None) => return Err(ffi::ERR_BAD_PARAM),
        _ if info.is(key::SET_ENVAR) && info.value.kind == ffi::ENVAR => {
            // SAFETY: the kind says which member is set, and libpmix made its strings.
            let (name, value) = unsafe {
                let Envar { name, value, .. } = info.value.data.envar;
                (string(name).ok_or(ffi::ERR_BAD_PARAM)?, string(value))
            };
            let variable = (name.into(), value.unwrap_or_default().into());
            program.variables.push(variable);
        }
        _ if IGNORED.iter().any(|key| info.is(key)) => {}
        _ if info.flags & ffi::INFO_REQD != 0 => return Err(ffi::ERR_NOT_SUPPORTED),
        (None, text) => program
            .hints
            .push((info.name(), text.unwrap_or_default().into())),
    }
    Ok(())
}
