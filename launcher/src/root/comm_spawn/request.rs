//! What a spawn asks for: its programs, and the request that places them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::PathBuf;

use prun_binding::{self as binding, HostList, Request, SpawnHosts};
use prun_pmix_server::{Spawn, SpawnProgram};

use crate::Failure;
use crate::wire::launch::{App, JobInfo, Variables};

pub(super) struct SpawnRequest {
    pub(super) request: Request,
    /// The programs, which do not have their ranks yet.
    pub(super) apps: Vec<App>,
    pub(super) search_path: Vec<PathBuf>,
    /// The hosts that it names, which no job may have used yet.
    pub(super) hosts: HostList,
    /// The info keys that mean nothing here.
    pub(super) ignored: BTreeSet<String>,
}

/// What a spawned job inherits from.
pub(super) struct Ancestry<'a> {
    /// The first job, and that program of it which the parent descends from.
    pub(super) first: &'a JobInfo,
    pub(super) origin: &'a App,
    pub(super) parent: &'a App,
    /// The variables that prun chose for the parent, which need not suit its children.
    pub(super) chosen: Variables,
}

impl SpawnRequest {
    /// Reads the hostfiles that the spawn names. The error is for the user.
    pub(super) fn new(
        spawn: &Spawn,
        spawn_hosts: &SpawnHosts,
        ancestry: &Ancestry,
    ) -> Result<Self, Failure> {
        let mut spawn_request = Self {
            request: spawn_hosts.request(),
            apps: Vec::new(),
            search_path: Vec::new(),
            hosts: HostList::default(),
            ignored: BTreeSet::new(),
        };
        for program in &spawn.programs {
            let (mut app, mut placed) = (app(program, ancestry)?, binding::Program::default());
            placed.count = program.ranks;
            for (key, value) in &program.hints {
                let followed =
                    spawn_request.follow(key, value, ancestry.parent, &mut app, &mut placed);
                followed.map_err(|why| Failure::request(format!("info key {key}: {why}")))?;
            }
            spawn_request.hosts.extend(placed.hosts.clone());
            spawn_request.hosts.extend(placed.hostfile.clone());
            spawn_request.apps.push(app);
            spawn_request.request.programs.push(placed);
        }
        // A program without hosts of its own would otherwise take those of the first.
        let programs = &mut spawn_request.request.programs;
        let is_free =
            |placed: &binding::Program| placed.hosts.is_empty() && placed.hostfile.is_empty();
        if programs.first().is_some_and(|first| !is_free(first)) {
            for placed in programs.iter_mut().filter(|placed| is_free(placed)) {
                for host in spawn_hosts.hosts() {
                    placed
                        .hostfile
                        .push(&host.name, None)
                        .map_err(Failure::request)?;
                }
            }
        }
        spawn_request
            .search_path
            .extend_from_slice(&ancestry.first.search_path);
        Ok(spawn_request)
    }

    fn follow(
        &mut self,
        key: &str,
        value: &OsStr,
        parent: &App,
        app: &mut App,
        placed: &mut binding::Program,
    ) -> Result<(), binding::Error> {
        let (text, path) = (value.to_string_lossy(), parent.directory.join(value));
        match key.replace('_', "-").as_str() {
            "host" | "hosts" => placed.hosts = text.parse()?,
            "hostfile" | "machinefile" => placed.hostfile = HostList::read(path)?,
            "add-host" => self.hosts.extend(text.parse()?),
            "add-hostfile" => self.hosts.extend(HostList::read(path)?),
            "wdir" => app.directory = path.components().collect(),
            "path" => self
                .search_path
                .extend(std::env::split_paths(value).map(|it| parent.directory.join(it))),
            "map-by" => self.request.map_by = text.parse()?,
            "rank-by" => self.request.rank_by = Some(text.parse()?),
            "bind-to" => self.request.bind_to = Some(text.parse()?),
            "pset" if text.is_empty() || text.contains([',', '\0']) => {
                return Err(binding::Error::Invalid(
                    "give one name, without commas".into(),
                ));
            }
            "pset" => app.process_set = Some(text.into()),
            _ => drop(self.ignored.insert(key.into())),
        }
        Ok(())
    }
}

fn app(program: &SpawnProgram, ancestry: &Ancestry) -> Result<App, Failure> {
    let Ancestry { origin, parent, .. } = *ancestry;
    if let Some((name, _)) = program.variables.iter().find(|(name, _)| name.is_empty()) {
        return Err(Failure::request(format!(
            "{name:?} cannot be the name of a variable"
        )));
    }
    let is_given = |it: &&_| parent.set.contains(it) || !ancestry.chosen.contains(it);
    let given = program.variables.iter().filter(is_given);
    let same = ancestry
        .first
        .apps
        .iter()
        .find(|it| it.program == program.program);
    Ok(App {
        program: program.program.clone().into(),
        args: program.args.clone(),
        copy: same.and_then(|app| app.copy),
        directory: parent.directory.clone(),
        set: origin.set.iter().chain(given).cloned().collect(),
        process_set: None,
        ..App::clone(origin)
    })
}
