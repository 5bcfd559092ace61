//! Lets ranks that run in containers find prun and each other.
//!
//! prun adds only what carries its variables, its PMI socket and the binding into a container. It
//! never opens the container to the host's network, files or processes: that is the user's decision.

pub(super) mod docker;
mod isolation;
mod record;
mod runtimes;
mod scripts;

use std::collections::BTreeSet;
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use itertools::chain;
use nix::sys::memfd::{MFdFlags, memfd_create};
use prun_binding::CpuSet;
use prun_pmix_server::Variable;

use crate::sys::path_search::search;
use crate::sys::spawn::c_string;
use crate::variables::{self, Table};
use crate::wire::launch::{App, JobInfo};
use isolation::Private;
pub(super) use record::Containers;
use runtimes::{Descriptors, Invocation, NO_EVAL, PREFIXES, Variables};

/// The first descriptor after the standard streams.
const FIRST_EXTRA: usize = 3;
/// These are for the runtime itself. The first ones name the host's files, and would displace the
/// image's own.
const KEPT_OUT: [&str; 6] = [
    "*PATH",
    "LD_PRELOAD",
    "HOME",
    "TMPDIR",
    "APPTAINER*",
    "SINGULARITY*",
];

/// The container that each rank of one program starts.
pub(super) struct Container {
    invocation: Invocation,
    private: Private,
    /// How many of the rank's arguments follow the place for further options, if there is one.
    arguments_after: Option<usize>,
    /// The variables that a wrapper may change before the runtime starts.
    named_by_wrappers: BTreeSet<String>,
    /// This is there if a service starts the containers, and the command can be given options.
    client: Option<docker::Client>,
}

/// What one rank's process needs for its container.
#[derive(Default)]
pub(super) struct Passage {
    pub(super) variables: Table,
    /// These become descriptors 3 and up.
    pub(super) descriptors: Vec<OwnedFd>,
    /// The agent's end of the rank's `PMI_FD`.
    pub(super) pmi: Option<UnixStream>,
    options: Vec<CString>,
    arguments_after: usize,
}

impl Container {
    /// Reads the command of `app`, which runs from `file`.
    pub(super) fn find(job: &JobInfo, app: &App, file: &Path, given: &Table) -> Option<Self> {
        let path = given.get(OsStr::new("PATH"));
        let find = |name: &str| {
            let program = search(name.as_ref(), &job.search_path, path, &app.directory);
            let script = || Some(app.directory.join(name)).filter(|file| file.is_file());
            program.ok().or_else(script)
        };
        let words = chain([file.as_os_str()], app.args.iter().map(OsString::as_os_str));
        let words: Vec<_> = words.map(OsStr::to_string_lossy).collect();
        let mut scripts = scripts::Search::new(given, &find);
        let found = scripts.command(&words)?;
        let invocation = found.invocation;
        let is_unprivileged = matches!(invocation.runtime.variables, Variables::Prefixed(_))
            && !find(&found.program).is_some_and(is_setuid_apptainer);
        let client = |at: usize| {
            let words = Vec::from_iter(words.iter().map(AsRef::as_ref));
            docker::Client::new(&words, (at, at + invocation.room - 1), app, given, find)
        };
        Some(Self {
            client: found.at.filter(|_| invocation.is_docker()).and_then(client),
            private: invocation.private(match is_unprivileged {
                true => Private::USERS,
                false => Private::NOTHING,
            }),
            arguments_after: found.at.map(|at| words.len() - at - invocation.room),
            invocation,
            named_by_wrappers: scripts.named,
        })
    }

    /// Returns the further variables of a task that slurmstepd has started, which can be given
    /// nothing else. It has `given` from srun, and `ours` from prun.
    pub(super) fn for_slurm_task(&self, ours: &Table, given: &Table) -> Table {
        let mut more = self.settings(ours, given);
        if let Variables::Prefixed(prefixes) = self.invocation.runtime.variables {
            let all = chain(ours.clone(), more.clone()).filter(|(name, _)| may_enter(name));
            more.extend(self.copies(prefixes, all.collect(), given));
        }
        more
    }

    /// Whether the rank speaks PMI over a descriptor, since it cannot reach the loopback port.
    fn uses_descriptor(&self) -> bool {
        let is_kept = match self.invocation.runtime.descriptors {
            Descriptors::Kept => true,
            Descriptors::KeptWith(option) => {
                self.arguments_after.is_some() || self.invocation.has(option)
            }
            Descriptors::Closed => false,
        };
        is_kept && self.private.has_any(Private::NETWORK)
    }

    /// Returns the PMIx server's variables, less those that lead nowhere from inside.
    pub(super) fn reachable(&self, all: &[Variable], shm: &Path) -> Vec<Variable> {
        let is_astray = |it: &Variable| {
            let needs_port = variables::matches_any(&["PMI_PORT", "I_MPI_PMI*"], it.name.as_ref());
            let needs_folder = !it.forced && Path::new(&it.value).starts_with(shm);
            needs_port && self.uses_descriptor()
                || needs_folder && self.private.has_any(Private::DEV_SHM)
        };
        all.iter().filter(|it| !is_astray(it)).cloned().collect()
    }

    /// Returns the settings with which an MPI works in this container. A rank is `given` its
    /// variables, of which prun or the user has set `ours`.
    pub(super) fn settings(&self, ours: &Table, given: &Table) -> Table {
        let is_cleared = self.private.has_any(Private::VARIABLES);
        isolation::settings(self.private, if is_cleared { ours } else { given })
    }

    /// Prepares the way in for `ours`, the variables that prun or the user has set for one rank.
    /// `given` are all of its program's, and `cpus` those that it is bound to.
    pub(super) fn passage(
        &self,
        mut ours: Table,
        given: &Table,
        cpus: Option<&CpuSet>,
        record: &Containers,
    ) -> io::Result<Passage> {
        let runtime = self.invocation.runtime;
        let mut passage = Passage {
            arguments_after: self.arguments_after.unwrap_or(0),
            ..Passage::default()
        };
        let mut options: Vec<OsString> = Vec::new();
        if let Some(client) = &self.client {
            // A service's child inherits no binding.
            let cpus = cpus.filter(|_| !client.is_remote());
            options.extend(cpus.map(|cpus| format!("--cpuset-cpus={cpus}").into()));
            // A detached container is meant to stay.
            if !self.invocation.has("-d --detach --detach=true") {
                options.push(format!("--label={}", record.add_docker_client(client)?).into());
            }
        }
        if self.uses_descriptor() {
            let (agents, ranks) = UnixStream::pair()?;
            (passage.pmi, passage.descriptors) = (Some(agents), vec![ranks.into()]);
            (passage.variables).insert("PMI_FD".into(), FIRST_EXTRA.to_string().into());
            ours.extend(passage.variables.clone());
            if let Descriptors::KeptWith(option) = runtime.descriptors {
                options.push(option.into());
            }
        }
        ours.retain(|name, _| may_enter(name));
        let is_cleared = self.private.has_any(Private::VARIABLES);
        match runtime.variables {
            // A site's settings or a script's variable may clear the environment, unseen by prun.
            Variables::Prefixed(prefixes) => {
                passage.variables.extend(self.copies(prefixes, ours, given))
            }
            _ if !is_cleared || self.arguments_after.is_none() => {}
            Variables::Kept => {}
            Variables::Named => {
                // enroot passes them through a file of lines.
                ours.retain(|_, value| {
                    runtime.name != "enroot" || !value.as_bytes().contains(&b'\n')
                });
                options.extend(ours.into_keys().flat_map(|name| ["--env".into(), name]));
            }
            Variables::FromDescriptor => {
                // Open MPI 5 does not start without this, which the other runtimes set themselves.
                let home = given.get(OsStr::new("HOME"));
                ours.extend(home.map(|home| ("HOME".into(), home.clone())));
                let number = FIRST_EXTRA + passage.descriptors.len();
                options.extend(["--args".into(), number.to_string().into()]);
                passage.descriptors.push(setenv_options(&ours)?);
            }
        }
        if self.arguments_after.is_some() {
            passage.options = options.iter().map(c_string).collect::<io::Result<_>>()?;
        }
        Ok(passage)
    }

    /// Returns the copies that Apptainer reads. It expands their values as a shell does within double
    /// quotes, unless told not to. So a value that this could change is copied only where it must be.
    /// The same holds for one that a wrapper changes, since the copy would outrank the new value.
    fn copies(&self, prefixes: &[&str], ours: Table, given: &Table) -> Table {
        let is_special = |byte: &u8| b"$`\\".contains(byte);
        let (is_literal, mut copies) = (self.invocation.has(NO_EVAL), Table::new());
        for (name, value) in ours {
            let bytes = value.as_bytes();
            let may_differ = bytes.iter().any(is_special)
                || self.named_by_wrappers.contains(&*name.to_string_lossy());
            if may_differ && !self.private.has_any(Private::VARIABLES) {
                continue;
            }
            let escape = |byte: &u8| (is_special(byte) && !is_literal).then_some(b'\\');
            let escaped = bytes.iter().flat_map(|byte| chain(escape(byte), [*byte]));
            let value = OsString::from_vec(escaped.collect());
            let copy = |prefix: &str| [prefix.as_ref(), &*name].join(OsStr::new(""));
            // A copy that the user has set stands, and one that an enclosing job has left does not.
            let is_set = PREFIXES.iter().any(|it| given.contains_key(&copy(it)));
            if !is_set || variables::is_of_enclosing_job(&name) {
                copies.extend(prefixes.iter().map(|it| (copy(it), value.clone())));
            }
        }
        copies
    }
}

impl Passage {
    /// Returns the rank's command with the runtime's further options, if it needs any.
    pub(super) fn command(&self, argv: &[CString]) -> Option<Vec<CString>> {
        let (before, after) = argv.split_at(argv.len().saturating_sub(self.arguments_after));
        (!self.options.is_empty()).then(|| [before, &self.options, after].concat())
    }
}

/// Whether a variable is to be passed in. The runtimes take only names that a shell would.
fn may_enter(name: &OsStr) -> bool {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let bytes = name.as_bytes();
    bytes.iter().all(is_allowed)
        && bytes.first().is_some_and(|it| !it.is_ascii_digit())
        && !variables::matches_any(&KEPT_OUT, name)
}

/// Without its setuid helper, Apptainer puts each container into a user namespace.
fn is_setuid_apptainer(program: PathBuf) -> bool {
    let program = program.canonicalize().unwrap_or(program);
    let prefix = program.ancestors().nth(2).unwrap_or(&program);
    let helper = |name| prefix.join(format!("libexec/{name}/bin/starter-suid"));
    helper("apptainer").exists() || helper("singularity").exists()
}

/// Returns a file in memory that has bubblewrap set these variables.
fn setenv_options(variables: &Table) -> io::Result<OwnedFd> {
    let options = variables.iter().flat_map(|(name, value)| {
        [
            b"--setenv\0",
            name.as_bytes(),
            b"\0",
            value.as_bytes(),
            b"\0",
        ]
    });
    let file = File::from(memfd_create(c"prun-variables", MFdFlags::MFD_CLOEXEC)?);
    file.write_all_at(&Vec::from_iter(options).concat(), 0)?;
    Ok(file.into())
}
