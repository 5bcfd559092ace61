//! Which libraries the ranks have loaded. They may sit behind any wrapper, so `/proc` is asked.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::context::Context;

/// The first file whose name starts with `name` that a process of one of our jobs has mapped.
pub(super) fn mapped(context: &Context, name: &str) -> Option<PathBuf> {
    let jobs = context.jobs.all();
    let marks: Vec<_> = jobs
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
        variables.find(|variable| marks.iter().any(|mark| mark == variable))?;
        let maps = std::fs::read(folder.join("maps")).ok()?;
        maps.split(|&byte| byte == b'\n').find_map(|line| {
            let path = &line[line.iter().position(|&byte| byte == b'/')?..];
            let file = path.rsplit(|&byte| byte == b'/').next()?;
            file.starts_with(name.as_bytes())
                .then(|| OsStr::from_bytes(path).into())
        })
    })
}

/// The nearest to this process's own come first, since ranks start at about the time that it does.
fn all_pids() -> Vec<u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut pids: Vec<u32> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    let own = std::process::id();
    pids.sort_unstable_by_key(|pid| pid.abs_diff(own));
    pids
}
