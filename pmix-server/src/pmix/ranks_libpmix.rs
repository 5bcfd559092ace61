//! Finds the libpmix that the ranks bring, which serves them in place of the host's.
//!
//! No two major releases understand each other's groups, on which Open MPI builds its sessions, or
//! each other's shared stores. Each function returns a list of libraries that has a libpmix in it.

use std::net::TcpStream;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::App;
use crate::context::Context;
use crate::job::Job;
use crate::linkage::{Environment, Libraries};
use crate::loopback;

pub(crate) const LIBPMIX: &str = "libpmix";

/// Returns the file of a job's program, and what bears on the search for its libraries.
pub(crate) fn program(job: &Job, app: &App) -> Option<(PathBuf, Environment)> {
    let program = Path::new(app.argv.first()?);
    let file = if program.as_os_str().as_bytes().contains(&b'/') {
        app.wdir.join(program)
    } else {
        let search = job.spec.setting("PATH")?;
        let mut files = std::env::split_paths(&search).map(|folder| folder.join(program));
        files.find(|path| path.is_file())?
    };
    Some((
        file,
        Environment::new(&app.wdir, |name| job.spec.setting(name)),
    ))
}

/// Looks at the job's files, before its ranks run. All its programs must lead to one libpmix.
pub(crate) fn of_programs(job: &Job) -> Option<Libraries> {
    let mut each = job.spec.apps.iter().map(|app| {
        let (file, environment) = program(job, app)?;
        let libraries = Libraries::found_for(&file, &environment).ok()?;
        Some(libraries.with_pmix_plugin(&environment))
    });
    let first = each.next()??;
    let libpmix = first.named(LIBPMIX)?;
    let agree = each.all(|other| other.is_some_and(|it| it.named(LIBPMIX) == Some(libpmix)));
    agree.then_some(first)
}

/// Looks at the running processes of all jobs, since a rank's program may sit behind any wrapper.
pub(crate) fn of_processes(context: &Context) -> Option<Libraries> {
    let jobs = context.jobs.all();
    let markers: Vec<_> = jobs
        .iter()
        .filter(|job| !job.local.is_empty())
        .map(|job| format!("PMIX_NAMESPACE={}", job.spec.name).into_bytes())
        .collect();
    let user = std::fs::metadata("/proc/self").ok()?.uid();
    // Without a wrapper the ranks themselves have it, and the host's processes need not be listed.
    let ranks = jobs.iter().flat_map(|job| job.running_pids());
    let mut pids = ranks.chain(std::iter::once_with(all_pids).flatten());
    pids.find_map(|pid| {
        let folder = PathBuf::from(format!("/proc/{pid}"));
        folder.metadata().ok().filter(|it| it.uid() == user)?;
        let environment = std::fs::read(folder.join("environ")).ok()?;
        let mut variables = environment.split(|&byte| byte == 0);
        variables.find(|variable| markers.iter().any(|marker| marker == variable))?;
        let libraries = Libraries::of_process(pid).ok();
        libraries.filter(|it| it.named(LIBPMIX).is_some())
    })
}

/// Looks at the process on this host that holds the other end of a connection.
pub(crate) fn of_caller(connection: &TcpStream) -> Option<Libraries> {
    let owner = loopback::owner(connection.peer_addr().ok()?, connection.local_addr().ok()?);
    let socket = PathBuf::from(format!("socket:[{}]", owner.ok()??.inode));
    let holds_it = |pid: &u32| {
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter();
        let mut targets = descriptors
            .flatten()
            .flatten()
            .map(|it| it.path().read_link());
        targets.any(|target| target.is_ok_and(|target| target == socket))
    };
    let libraries = Libraries::of_process(all_pids().into_iter().find(holds_it)?).ok();
    libraries.filter(|it| it.named(LIBPMIX).is_some())
}

/// Lists all processes, those nearest to this one first, since ranks start soon after it.
fn all_pids() -> Vec<u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut pids: Vec<u32> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    let own = std::process::id();
    pids.sort_unstable_by_key(|pid| pid.abs_diff(own));
    pids
}
