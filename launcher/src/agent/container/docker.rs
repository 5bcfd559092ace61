//! Docker's containers, which are children of its service and not of the rank that starts them.
//!
//! Killing such a rank ends only Docker's client. So each container gets a label, by which it is
//! found and stopped afterwards.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::scripts::shell_script;
use crate::agent::buffering::{WRAPPERS, has};
use crate::agent::host_check::command;
use crate::sys;
use crate::variables::{Table, matches};
use crate::wire::launch::App;

/// The service needs seconds for a large node's containers, and may also hang. The root waits a
/// little longer than this for ranks that have been killed.
pub(in crate::agent) const TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(200);

/// The command with which one program's ranks reach Docker's service.
#[derive(Clone)]
pub(in crate::agent) struct Client {
    program: PathBuf,
    /// The arguments ahead of `run`.
    arguments: Vec<OsString>,
    directory: PathBuf,
    variables: Table,
}

impl Client {
    /// Reads a rank's command, whose words `docker` and `run` are at these indices. There is no
    /// client if that is Podman under Docker's name.
    pub(super) fn new(
        words: &[&str],
        (docker, run): (usize, usize),
        app: &App,
        variables: &Table,
        find: impl Fn(&str) -> Option<PathBuf>,
    ) -> Option<Self> {
        let locate = |at: usize| Some(app.directory.join(find(words[at])?));
        if is_podman(&locate(docker)?) {
            return None;
        }
        // `env` may choose the service. Other wrappers must not run again, as they may write files.
        let name = |at: usize| words[at].rsplit('/').next().unwrap_or_default();
        let wrapper = (0..docker).rfind(|&at| has(WRAPPERS, name(at)));
        let start = wrapper.filter(|&at| name(at) == "env").unwrap_or(docker);
        let assigned = words[..docker].iter().filter_map(|it| it.split_once('='));
        let assigned = assigned.map(|(name, value)| (name.into(), value.into()));
        Some(Self {
            program: locate(start)?,
            arguments: app.args.get(start..run - 1)?.into(),
            directory: app.directory.clone(),
            variables: variables.clone().into_iter().chain(assigned).collect(),
        })
    }

    /// All that says which service is meant, short of the user's files.
    fn choice_of_service(&self) -> impl Iterator<Item = &OsStr> {
        let variables = self.variables.iter();
        let variables = variables.filter(|(name, _)| matches("DOCKER_*", name));
        (self.arguments.iter())
            .chain(variables.map(|(_, value)| value))
            .map(OsString::as_os_str)
    }

    pub(super) fn has_same_service(&self, other: &Self) -> bool {
        self.program == other.program && self.choice_of_service().eq(other.choice_of_service())
    }

    /// Whether the containers run on another host, which has other CPUs.
    pub(super) fn is_remote(&self) -> bool {
        (self.choice_of_service()).any(|it| matches("*tcp://*", it) || matches("*ssh://*", it))
    }

    fn run(&self, words: &[&str]) -> Result<String, String> {
        let own = self.arguments.iter().map(OsString::as_os_str);
        let arguments = Vec::from_iter(own.chain(words.iter().map(OsStr::new)));
        let directory = Some(&*self.directory);
        command::output_within(
            TIMEOUT,
            &self.program,
            &arguments,
            directory,
            &self.variables,
        )
        .map_err(|error| sys::reason(&error))
    }

    /// Gives the ids of the running containers that have this label.
    fn list(&self, label: &str) -> Result<Vec<String>, String> {
        let said = self.run(&["ps", "--quiet", "--filter", &format!("label={label}")])?;
        let lines = said.lines().filter(|line| !line.starts_with("WARNING"));
        let is_id = |line: &&str| line.len() >= 12 && line.bytes().all(|it| it.is_ascii_hexdigit());
        match lines
            .filter(|line| !line.is_empty())
            .partition::<Vec<_>, _>(is_id)
        {
            (ids, others) if ids.is_empty() && !others.is_empty() => {
                Err(command::first_line(others[0]))
            }
            (ids, _) => Ok(ids.into_iter().map(String::from).collect()),
        }
    }

    /// Signals the containers with this label, and says whether there were any.
    fn signal(&self, label: &str, signal: &str) -> Result<bool, String> {
        let ids = self.list(label)?;
        if !ids.is_empty() {
            let words = ["kill", "--signal", signal].into_iter();
            self.run(&Vec::from_iter(words.chain(ids.iter().map(String::as_str))))?;
        }
        Ok(!ids.is_empty())
    }

    /// Has the containers with this label get SIGTERM, and SIGKILL at the time that `kill_at` gives.
    /// That time may come forward while they end.
    pub(in crate::agent) fn stop(
        &self,
        label: &str,
        kill_at: impl Fn() -> Instant,
    ) -> Result<(), String> {
        let has_time = || Instant::now() < kill_at();
        if has_time() && !self.signal(label, "TERM")? {
            return Ok(());
        }
        while has_time() {
            std::thread::sleep(PAUSE);
            if self.list(label)?.is_empty() {
                return Ok(());
            }
        }
        match self.signal(label, "KILL")? && !self.list(label)?.is_empty() {
            true => Err("`docker kill` did not end them".into()),
            false => Ok(()),
        }
    }
}

/// Some systems have a link or a script named `docker` that runs Podman. That needs no service,
/// and without root it may refuse a list of CPUs.
fn is_podman(program: &Path) -> bool {
    let runs_it = |line: &str| !line.trim_start().starts_with('#') && line.contains("podman");
    (program.canonicalize()).is_ok_and(|file| file.ends_with("podman"))
        || shell_script(program, false).is_some_and(|text| text.lines().any(runs_it))
}
