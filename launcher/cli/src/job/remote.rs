//! How other hosts are reached.

use crate::error::Result;
use crate::options::Id;
use crate::settings::{Given, Settings, Surroundings, values};
use crate::words;
use prun::{Launcher, Remote};
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

#[derive(Clone, Copy)]
enum Method {
    Own(Launcher),
    Rsh,
    /// A scheduler's own means, which hydra can use and prun cannot.
    Scheduler,
}

const METHODS: [(&str, Method); 17] = [
    ("auto", Method::Own(Launcher::Auto)),
    ("ssh", Method::Own(Launcher::Ssh)),
    ("builtin-ssh", Method::Own(Launcher::BuiltinSsh)),
    ("rsh", Method::Rsh),
    ("fork", Method::Own(Launcher::Local)),
    ("isolated", Method::Own(Launcher::Local)),
    ("slurm", Method::Own(Launcher::Slurm)),
    ("srun", Method::Own(Launcher::Slurm)),
    ("lsf", Method::Scheduler),
    ("blaunch", Method::Scheduler),
    ("pbs", Method::Scheduler),
    ("pbsdsh", Method::Scheduler),
    ("pdsh", Method::Scheduler),
    ("ll", Method::Scheduler),
    ("tm", Method::Scheduler),
    ("sge", Method::Scheduler),
    ("qrsh", Method::Scheduler),
];

pub(super) fn build(settings: &Settings, notes: &mut Vec<String>) -> Result<Remote> {
    let mut remote = Remote::default();
    if let Some(given) = settings.get(Id::Launcher) {
        match given.read(|text| values::choice(text, &METHODS))? {
            Method::Own(Launcher::BuiltinSsh) if !cfg!(feature = "builtin-ssh") => {
                return Err(
                    given.error("this prun was built without the cargo feature builtin-ssh")
                );
            }
            Method::Own(launcher) => remote.launcher = launcher,
            Method::Rsh => {
                remote.launcher = Launcher::Ssh;
                // Open MPI 4's component of this name runs ssh.
                if !given.origin.name.ends_with("plm") {
                    remote.ssh = vec!["rsh".into()];
                }
            }
            Method::Scheduler => {
                remote.launcher = Launcher::Ssh;
                let (origin, name) = (&given.origin, given.text()?);
                notes.push(format!(
                    "{origin} {name} has no effect: other hosts are reached by ssh"
                ));
            }
        }
    }
    if let Some(given) = settings.get(Id::Ssh) {
        // A path with a space in it needs no quotes.
        let is_file =
            given.value.as_encoded_bytes().contains(&b'/') && Path::new(&given.value).is_file();
        remote.ssh = if is_file {
            vec![given.value.clone()]
        } else {
            command(given)?
        };
        let program = remote
            .ssh
            .first_mut()
            .ok_or_else(|| given.error("expected a command"))?;
        *program = values::path(program).into();
    }
    for given in settings.all(Id::SshArgs) {
        remote.ssh.extend(command(given)?);
    }
    remote.fanout = settings.read(Id::Fanout, fanout)?.unwrap_or(remote.fanout);
    if settings.is_on(Id::NoTree)? {
        if let Some(given) = settings.get(Id::Fanout) {
            notes.push(format!("{} has no effect without a tree", given.origin));
        }
        remote.fanout = u32::MAX;
    }
    let logins = settings.read(Id::ConcurrentLogins, values::count)?;
    remote.concurrent_logins = logins.unwrap_or(remote.concurrent_logins);
    let prefix = settings
        .get(Id::Prefix)
        .filter(|given| !given.value.is_empty());
    remote.prefix = prefix.map(Given::path).transpose()?;
    remote.start_timeout = settings
        .read(Id::StartTimeout, deadline)?
        .unwrap_or(remote.start_timeout);
    remote.liveness = settings
        .read(Id::LivenessTimeout, deadline)?
        .unwrap_or(remote.liveness);
    Ok(remote)
}

/// Notes for typed ssh options where no ssh will run. Variables and files serve other jobs too.
pub(super) fn idle_options(
    settings: &Settings,
    around: &Surroundings,
    launcher: Launcher,
) -> Result<Option<String>> {
    let in_slurm = !settings.is_on(Id::NoAllocation)? && around.raw("SLURM_JOB_NODELIST").is_some();
    let instead = match launcher {
        Launcher::Auto if in_slurm => "inside Slurm, srun starts the agents",
        Launcher::Slurm => "srun starts the agents",
        Launcher::BuiltinSsh => "the built-in client runs no command",
        Launcher::Local => "every agent runs on this host",
        _ => return Ok(None),
    };
    let mut given = settings.all(Id::Ssh).chain(settings.all(Id::SshArgs));
    Ok(given.find(|given| given.is_typed()).map(|typed| {
        let origin = &typed.origin;
        format!("{origin} has no effect: {instead} (--launcher ssh overrides that)")
    }))
}

fn command(given: &Given) -> Result<Vec<OsString>> {
    let words =
        given.read(|text| words::split(text).map_err(|_| "a quote is never closed".into()))?;
    Ok(words.into_iter().map(|(word, _)| word.into()).collect())
}

/// Intel MPI writes no tree as 0 or -1.
fn fanout(text: &str) -> values::Parsed<u32> {
    if text == "0" || text == "-1" {
        Ok(u32::MAX)
    } else {
        values::count(text)
    }
}

fn deadline(text: &str) -> values::Parsed<Duration> {
    values::limit(text)?.ok_or_else(|| "expected a time above zero".into())
}
