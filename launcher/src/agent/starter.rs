//! Starts one job's ranks on this node, a few at a time so that the agent stays responsive.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use prun_binding::CpuSet;
use prun_pmix_server::Variable;

use super::folders::Folders;
use super::input::Inputs;
use super::output::{Kind, Outputs, PipeId};
use super::program::{self, Program, Snag};
use super::wire_up::WireUp;
use super::{debugger, preload};
use crate::sys::spawn::{Mask, Role, Setup, Spawn, SpawnError, Stage, c_environment};
use crate::variables::{self, Table};
use crate::wire::launch::{App, InputRoute, JobInfo, Launch, Layout};
use crate::wire::news::{News, Step};
use crate::wire::{FIRST, JobId, Node, Proc};
use crate::{Readers, Stream};

/// What all ranks of this node start from.
pub(super) struct Site {
    pub(super) node: Node,
    pub(super) head: bool,
    /// Whether `environment` came from the launching process, and not from a login.
    pub(super) inherits: bool,
    pub(super) folders: Folders,
    pub(super) environment: Table,
    pub(super) prefix: Option<PathBuf>,
    /// The launching process's standard input, until a rank has it.
    pub(super) input: Option<OwnedFd>,
    pub(super) null: File,
    pub(super) open_files: Option<libc::rlimit>,
}

/// Lets the agent open as many files as it may, and gives the limit that ranks are to keep.
pub(crate) fn raise_open_files() -> Option<libc::rlimit> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)
        .ok()
        .filter(|(soft, hard)| soft < hard)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).ok()?;
    Some(libc::rlimit {
        rlim_cur: soft,
        rlim_max: hard,
    })
}

/// A rank that has just started.
pub(super) struct Started {
    pub(super) proc: Proc,
    pub(super) pid: Pid,
    /// Where its error messages go.
    pub(super) stderr: PipeId,
    /// When it started, if its usage is to be reported.
    pub(super) measured_since: Option<Instant>,
}

pub(super) struct Starter {
    id: JobId,
    job: Arc<JobInfo>,
    layout: Arc<Layout>,
    programs: BTreeMap<usize, Program>,
    /// Local rank, rank and program of those still to start.
    queue: VecDeque<(usize, u32, usize)>,
    applied: Vec<CpuSet>,
}

impl Starter {
    /// Registers the job and finds its programs. No rank starts unless all of them are there.
    pub(super) fn new(
        launch: Launch,
        site: &Site,
        wire_up: &mut WireUp,
        news: &mut Vec<News>,
    ) -> Result<Self, Snag> {
        let Launch {
            id, job, layouts, ..
        } = launch;
        let confused = || {
            (
                Step::Agent,
                "the job's description contradicts itself".to_owned(),
            )
        };
        let layout = layouts.into_iter().next().ok_or_else(confused)?;
        let ranks = job
            .ranks
            .ranks_on(site.node)
            .take(layout.bindings.len() + 1)
            .enumerate();
        let queue: Option<VecDeque<_>> = ranks
            .map(|(local, rank)| Some((local, rank, job.app_of(rank)?)))
            .collect();
        let queue = queue
            .filter(|queue| queue.len() == layout.bindings.len())
            .ok_or_else(confused)?;

        let mut namespace = job.namespace(site.node, &layout);
        let mut directories = BTreeMap::new();
        for &(_, _, app) in &queue {
            if directories.contains_key(&app) {
                continue;
            }
            let (directory, note) = program::directory(&job.apps[app], &site.environment)?;
            news.extend(note.map(|note| News::Note(site.node, note)));
            namespace.apps[app].wdir.clone_from(&directory);
            directories.insert(app, directory);
        }
        let common = wire_up
            .register(id, namespace)
            .map_err(|error| (Step::WireUp, error.to_string()))?;
        let mut starter = Self {
            id,
            job,
            layout,
            programs: BTreeMap::new(),
            queue,
            applied: Vec::new(),
        };
        for (index, directory) in directories {
            let app = &starter.job.apps[index];
            let file = starter.preload(app, site, &directory)?;
            let mut variables = starter.variables(app, site, common.clone());
            let layer = preload::layer(&site.folders, app, &starter.job.files)
                .map_err(|why| (Step::Preload, why))?;
            variables.extend(crate::accelerate::variables(layer.as_ref(), &variables));
            let program =
                Program::new(app, &file, &starter.job.search_path, &directory, variables)?;
            starter.programs.insert(index, program);
        }
        Ok(starter)
    }

    /// Puts the preloaded files in place, and gives the file that the program runs from.
    fn preload(&self, app: &App, site: &Site, directory: &Path) -> Result<PathBuf, Snag> {
        let mut program = app.program.clone();
        for (index, file) in (0..).zip(&self.job.files) {
            let done = if self.id != FIRST {
                // Only the hosts of the first job were sent anything, and they have put it in place.
                let copy = preload::kept_program(&site.folders, index, file);
                program = copy.filter(|_| app.copy == Some(index)).unwrap_or(program);
                Ok(())
            } else if !file.is_program {
                preload::install(&site.folders, index, file, directory)
            } else if app.copy == Some(index) && !site.head {
                preload::program(&site.folders, index, file).map(|copy| program = copy)
            } else {
                Ok(())
            };
            let path = directory.join(&file.name);
            done.map_err(|error| {
                (
                    Step::Preload,
                    format!("{}: {}", path.display(), crate::sys::reason(&error)),
                )
            })?;
        }
        Ok(program)
    }

    fn variables(&self, app: &App, site: &Site, wire_up: Vec<Variable>) -> Table {
        let mut table = site.environment.clone();
        if site.inherits && app.only.is_some() {
            table.retain(|name, _| name == "PATH" || variables::is_host_specific(name));
        }
        table.extend(variables::forwarded(&self.job, app));
        variables::add_for_app(&mut table, &self.job, app, &self.layout);
        variables::add_wire_up(&mut table, &Table::new(), wire_up);
        if let Some(prefix) = &site.prefix {
            program::add_prefix(&mut table, prefix);
        }
        table
    }

    /// Starts one more rank, if one is left.
    pub(super) fn start_next(
        &mut self,
        site: &mut Site,
        wire_up: &WireUp,
        inputs: &mut Inputs,
        outputs: &mut Outputs,
    ) -> Result<Option<Started>, Snag> {
        let Some((local, rank, app)) = self.queue.pop_front() else {
            return Ok(None);
        };
        let proc = Proc { job: self.id, rank };
        let scrutiny = self.job.scrutiny;
        let debugged = self.id == 0 && scrutiny.gdb == Some(rank);
        let terminal = scrutiny.terminal.filter(|_| debugged);
        let streams = match terminal {
            Some(size) => debugger::streams(proc, size, inputs, outputs),
            None => self.open_streams(proc, debugged, site, inputs, outputs),
        };
        let Some(program) = self.programs.get_mut(&app) else {
            return Ok(None);
        };
        let failed = |error: io::Error| SpawnError {
            stage: Stage::Create,
            errno: error.raw_os_error().map_or(Errno::EINVAL, Errno::from_raw),
        };
        let streams = streams.map_err(|error| program.explain(rank, failed(error)))?;

        let mut own = variables::for_rank(&self.layout, rank, local);
        variables::add_wire_up(&mut own, &program.variables, wire_up.rank_variables(proc));
        let entries = c_environment(&own);
        let binding = &self.layout.bindings[local];
        let cpus: Option<Mask> = binding.cpus.as_ref().map(|cpus| cpus.iter().collect());
        let memory = binding.memory.as_ref().map(|memory| {
            (
                memory.mode.number(),
                memory.nodes.iter().copied().collect::<Mask>(),
            )
        });
        let mut applied = self.job.report_bindings.then(Mask::room);
        let stdout = streams.stdout.as_fd();
        let fds = [
            streams
                .stdin
                .as_ref()
                .map_or(site.null.as_fd(), AsFd::as_fd),
            stdout,
            streams.stderr.as_ref().map_or(stdout, AsFd::as_fd),
        ];
        let gdb = debugged.then(|| debugger::command(program)).transpose()?;
        let measured_since = scrutiny.usage.then(Instant::now);
        let pid = loop {
            let environment: Vec<&CStr> = program
                .entries_except(&own)
                .chain(entries.iter().map(AsRef::as_ref))
                .collect();
            let setup = Setup {
                directory: Some(&program.directory),
                cpus: cpus.as_ref(),
                memory: memory.as_ref().map(|(mode, nodes)| (*mode, nodes)),
                open_files: site.open_files,
                applied: applied.as_mut(),
                takes_terminal: terminal.is_some(),
                held: scrutiny.stop_on_exec && !debugged,
            };
            let (path, argv) = gdb
                .as_ref()
                .map_or((&program.path, &program.argv), |(path, argv)| (path, argv));
            let spawn = Spawn {
                path,
                argv,
                environment: &environment,
                fds: &fds,
                role: Role::Dependent,
                setup,
            };
            match spawn.run() {
                Ok(pid) => break pid,
                Err(error) if error.errno == Errno::ENOEXEC && program.hand_to_shell() => {}
                Err(error) => return Err(program.explain(rank, error)),
            }
        };
        wire_up.rank_started(proc, pid);
        self.applied
            .extend(applied.map(|mask| mask.iter().collect::<CpuSet>()));
        Ok(Some(Started {
            proc,
            pid,
            stderr: streams.last_words,
            measured_since,
        }))
    }

    fn open_streams(
        &self,
        proc: Proc,
        debugged: bool,
        site: &mut Site,
        inputs: &mut Inputs,
        outputs: &mut Outputs,
    ) -> io::Result<Streams> {
        let stdin = match &self.job.input {
            InputRoute::Direct(rank) if *rank == proc.rank => site.input.take(),
            InputRoute::Fed(Readers::All) => Some(inputs.open(proc)?),
            InputRoute::Fed(Readers::Ranks(ranks)) if ranks.contains(&proc.rank) => {
                Some(inputs.open(proc)?)
            }
            _ => None,
        };
        let crate::Output { terminal, merge } = self.job.output;
        let kind = Kind {
            proc,
            stream: Stream::Stdout,
            terminal,
            alone: debugged || (self.id == FIRST && self.job.ranks.size() == 1),
            keep_tail: merge,
        };
        let (out_id, stdout) = outputs.open(kind)?;
        let errors = Kind {
            stream: Stream::Stderr,
            terminal: false,
            keep_tail: true,
            ..kind
        };
        let (err_id, stderr) = (!merge).then(|| outputs.open(errors)).transpose()?.unzip();
        Ok(Streams {
            stdin,
            stdout,
            stderr,
            last_words: err_id.unwrap_or(out_id),
        })
    }

    /// Where the kernel lets each rank run, if that was asked.
    pub(super) fn into_applied(self) -> Vec<CpuSet> {
        self.applied
    }
}

/// The rank's ends of its standard streams.
pub(super) struct Streams {
    pub(super) stdin: Option<OwnedFd>,
    pub(super) stdout: OwnedFd,
    pub(super) stderr: Option<OwnedFd>,
    pub(super) last_words: PipeId,
}
