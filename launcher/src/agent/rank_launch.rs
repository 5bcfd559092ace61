//! Starts one job's ranks on this node. All but [`Starter::new`] runs on the agent's worker thread.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use prun_binding::CpuSet;
use prun_pmix_server::Variable;

use super::container::{Container, Containers, Passage};
use super::output::Kind;
use super::pmix_host::WireUp;
use super::program::{self, LaunchError, Program};
use super::session_dirs::SessionDirs;
use super::skipped_probes::SkippedProbes;
use super::slurm_tasks::SlurmTasks;
use super::{buffering, gdb, preload, torch_ranks};
use crate::sys::path_search::search;
use crate::sys::spawn::{Mask, Role, Setup, Spawn, SpawnError, Stage, c_environment};
use crate::variables::{self, Table};
use crate::wire::launch::{App, InputRoute, JobInfo, Launch, Layout};
use crate::wire::limits::Limits;
use crate::wire::node_event::{StartedRanks, Step};
use crate::wire::{FIRST, JobId, Node, Proc};
use crate::{Limit, Readers, Stream};

/// What all ranks of this node start from.
pub(super) struct NodeContext {
    pub(super) node: Node,
    pub(super) head: bool,
    /// Whether `environment` came from the launching process, and not from a login.
    pub(super) inherits: bool,
    pub(super) folders: SessionDirs,
    pub(super) environment: Table,
    pub(super) prefix: Option<PathBuf>,
    pub(super) containers: Arc<Containers>,
    pub(super) null: File,
    pub(super) open_files: Option<libc::rlimit>,
    /// This is set when the job is ending, so that no further rank starts.
    pub(super) stopping: AtomicBool,
    pub(super) skipped: SkippedProbes,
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

/// The limits that the ranks need set, and the user's notes on those that this host cannot give.
fn limits_to_set(
    wanted: &Limits,
    open_files: Option<libc::rlimit>,
) -> (Vec<(Resource, libc::rlimit)>, Vec<String>) {
    let (mut changes, mut notes) = (Vec::new(), Vec::new());
    for limit in Limit::all() {
        let Ok((own, rlim_max)) = getrlimit(limit.resource()) else {
            continue;
        };
        let raised = open_files.filter(|_| limit == Limit::OpenFiles);
        let rlim_cur = wanted.on_host(limit, (raised.map_or(own, |it| it.rlim_cur), rlim_max));
        if rlim_cur != own {
            changes.push((limit.resource(), libc::rlimit { rlim_cur, rlim_max }));
        }
        notes.extend(wanted.note(limit, rlim_max));
    }
    (changes, notes)
}

/// A rank that has just started.
pub(super) struct Started {
    pub(super) proc: Proc,
    pub(super) pid: Pid,
    pub(super) job: Arc<JobInfo>,
    /// Whether it is stopped until the agent traces it.
    pub(super) watched: bool,
    /// When it started, if its usage is to be reported.
    pub(super) measured_since: Option<Instant>,
    pub(super) streams: AgentEnds,
    /// The other end of its `PMI_FD`, if it has one.
    pub(super) pmi: Option<UnixStream>,
    pub(super) error_file: Option<PathBuf>,
}

/// The agent's ends of a rank's standard streams.
pub(super) struct AgentEnds {
    pub(super) stdin: Option<OwnedFd>,
    pub(super) stdout: (Kind, OwnedFd),
    pub(super) stderr: Option<(Kind, OwnedFd)>,
}

/// The rank's own ends of those streams.
pub(super) struct RankEnds {
    pub(super) stdin: Option<OwnedFd>,
    pub(super) stdout: OwnedFd,
    pub(super) stderr: Option<OwnedFd>,
}

/// A rank that is still to start.
struct Pending {
    local: usize,
    rank: u32,
    app: usize,
    wire_up: Vec<Variable>,
}

/// What the ranks of one program have in common.
struct Prepared {
    program: Program,
    /// Whether their standard output is to be a terminal.
    terminal: bool,
    /// Their container, with those of the program's variables that must get into it.
    container: Option<(Container, Table)>,
}

pub(super) struct Starter {
    context: Arc<NodeContext>,
    id: JobId,
    job: Arc<JobInfo>,
    layout: Arc<Layout>,
    /// The PMIx server's variables for all ranks.
    common: Vec<Variable>,
    /// The launching process's standard input, until a rank has it.
    input: Option<OwnedFd>,
    queue: Vec<Pending>,
    limits: Vec<(Resource, libc::rlimit)>,
    pub(super) notes: Vec<String>,
}

impl Starter {
    /// Registers the job with the PMIx server.
    pub(super) fn new(
        launch: Launch,
        context: Arc<NodeContext>,
        input: Option<OwnedFd>,
        wire_up: &mut WireUp,
    ) -> Result<Self, LaunchError> {
        let (id, job) = (launch.id, launch.job);
        let inconsistent = || {
            (
                Step::Agent,
                "the job's description contradicts itself".to_owned(),
            )
        };
        let layout = launch.layouts.into_iter().next().ok_or_else(inconsistent)?;
        let ranks = job
            .ranks
            .ranks_on(context.node)
            .take(layout.bindings.len() + 1);
        let ranks: Option<Vec<_>> = ranks.map(|rank| Some((rank, job.app_of(rank)?))).collect();
        let ranks = ranks.filter(|ranks| ranks.len() == layout.bindings.len());
        let ranks = ranks.ok_or_else(inconsistent)?;
        let mut common = wire_up
            .register(id, job.namespace(context.node, &layout))
            .map_err(|error| (Step::WireUp, error.to_string()))?;
        common.retain(|_| !job.is_share());
        let pending = |(local, (rank, app))| Pending {
            local,
            rank,
            app,
            wire_up: match job.is_share() {
                true => Vec::new(),
                false => wire_up.rank_variables(Proc { job: id, rank }),
            },
        };
        let (limits, mut notes) = limits_to_set(&job.limits, context.open_files);
        notes.retain(|_| id == FIRST);
        Ok(Self {
            limits,
            notes,
            queue: ranks.into_iter().enumerate().map(pending).collect(),
            context,
            id,
            job,
            layout,
            common,
            input,
        })
    }

    /// Starts the ranks. No rank starts unless all the programs are there.
    pub(super) fn run(mut self, started: impl Fn(Started)) -> Result<StartedRanks, LaunchError> {
        let mut programs = BTreeMap::new();
        for pending in &self.queue {
            if let Entry::Vacant(entry) = programs.entry(pending.app) {
                entry.insert(self.find_program(&self.job.apps[pending.app])?);
            }
        }
        let executable =
            |(&app, prepared): (&usize, &Prepared)| self.executable(app, &prepared.program.file);
        let mut ranks = StartedRanks {
            executables: programs.iter().map(executable).collect(),
            ..StartedRanks::default()
        };
        for pending in std::mem::take(&mut self.queue) {
            // The flag publishes no other data.
            if self.context.stopping.load(Ordering::Relaxed) {
                return Ok(StartedRanks::default());
            }
            if let Some(prepared) = programs.get_mut(&pending.app) {
                let rank = self.start(pending, prepared, &mut ranks.cpus)?;
                ranks.pids.push(rank.pid.as_raw() as u32);
                started(rank);
            }
        }
        Ok(ranks)
    }

    /// A program's index with the path of its file, which debuggers need to be absolute.
    fn executable(&self, app: usize, file: &Path) -> (u32, Arc<OsStr>) {
        let path = PathBuf::from_iter(self.job.apps[app].directory.join(file).components());
        (app as u32, path.as_os_str().into())
    }

    /// Lets the tasks that slurmstepd has started go on, in place of [`run`](Self::run). They have
    /// their environment from srun, and get only what prun adds.
    pub(super) fn release(mut self, tasks: &mut SlurmTasks) -> Result<StartedRanks, LaunchError> {
        let layout = Layout {
            bindings: self.layout.bindings.clone(),
            crowded: self.layout.crowded,
            variables: self.layout.variables.clone(),
            ..Layout::default()
        };
        let (mut ranks, mut skips) = (StartedRanks::default(), BTreeMap::new());
        let mut containers = BTreeMap::new();
        for pending in std::mem::take(&mut self.queue) {
            let (local, app) = (pending.local, &self.job.apps[pending.app]);
            let ours = |own: &Table| {
                let mut ours = variables::for_rank(&layout, pending.rank, local);
                variables::add_for_app(&mut ours, &self.job, app, &layout);
                variables::add_wire_up(&mut ours, own, self.common.clone());
                variables::add_wire_up(&mut ours, own, pending.wire_up);
                variables::add_probe_answers(&mut ours, own, &self.job);
                let find = || Container::find(&self.job, app, &app.program, own);
                if let Some(container) = containers.entry(pending.app).or_insert_with(find) {
                    (self.context.containers).add(container, &self.job, layout.bindings.len());
                    ours.extend(container.for_slurm_task(&ours, own));
                }
                let choose = || self.skips(app, &app.program, own);
                ours.extend(skips.entry(pending.app).or_insert_with(choose).clone());
                ours
            };
            let cpus = tasks.release(local, layout.bindings[local].cpus.as_ref(), ours);
            let cpus = cpus.map_err(|error| (Step::Spawn, error.to_string()))?;
            ranks.cpus.extend(self.job.report_bindings.then_some(cpus));
        }
        // This process has the variables of the node's first task.
        let path = self.context.environment.get(OsStr::new("PATH"));
        let executable = |&index: &usize| {
            let app = &self.job.apps[index];
            let found = search(&app.program, &[], path, &app.directory);
            self.executable(index, found.as_ref().unwrap_or(&app.program))
        };
        ranks.executables = skips.keys().map(executable).collect();
        ranks.pids = Vec::from_iter(tasks.ranks().iter().map(|(_, pid)| pid.as_raw() as u32));
        Ok(ranks)
    }

    fn find_program(&self, app: &App) -> Result<Prepared, LaunchError> {
        program::check_directory(&app.directory)?;
        let file = self.preload(app)?;
        let mut variables = self.variables(app, &self.common);
        let container = Container::find(&self.job, app, &file, &variables).map(|container| {
            let ours;
            (variables, ours) = self.variables_for(&container, app);
            (self.context.containers).add(&container, &self.job, self.layout.bindings.len());
            (container, ours)
        });
        let layer = preload::layer(&self.context.folders, app, &self.job.files)
            .map_err(|why| (Step::Preload, why.to_string()))?;
        variables.extend(crate::accelerate::variables(layer.as_ref(), &variables));
        variables.extend(self.skips(app, &file, &variables));
        let terminal = self.job.output.terminal
            || buffering::prepare(app, &file, &self.job.search_path, &mut variables);
        let program = Program::new(app, &file, &self.job.search_path, variables)?;
        Ok(Prepared {
            program,
            terminal,
            container,
        })
    }

    /// The variables that spare the program's MPI its search for hardware that no host has.
    fn skips(&self, app: &App, file: &Path, given: &Table) -> Table {
        let NodeContext {
            skipped, folders, ..
        } = &*self.context;
        skipped.variables(&self.job, app, file, given, &folders.shm)
    }

    /// Puts the preloaded files in place, and gives the file that the program runs from.
    fn preload(&self, app: &App) -> Result<PathBuf, LaunchError> {
        let (context, directory) = (&self.context, &app.directory);
        let mut program = app.program.clone();
        for (index, file) in (0..).zip(&self.job.files) {
            let done = if self.id != FIRST {
                // Only the hosts of the first job were sent anything, and they have put it in place.
                let copy = preload::kept_program(&context.folders, index, file);
                program = copy.filter(|_| app.copy == Some(index)).unwrap_or(program);
                Ok(())
            } else if !file.is_program {
                preload::install(&context.folders, index, file, directory)
            } else if app.copy != Some(index) {
                Ok(())
            } else if context.head {
                program.clone_from(&file.source);
                Ok(())
            } else {
                preload::program(&context.folders, index, file).map(|copy| program = copy)
            };
            let path = directory.join(&file.name);
            let explain = |error| format!("{}: {}", path.display(), crate::sys::reason(&error));
            done.map_err(|error| (Step::Preload, explain(error)))?;
        }
        Ok(program)
    }

    /// `common` are the PMIx server's variables for all ranks.
    fn variables(&self, app: &App, common: &[Variable]) -> Table {
        let context = &self.context;
        let mut table = context.environment.clone();
        if context.inherits && app.only.is_some() {
            table.retain(|name, _| name == "PATH" || variables::is_host_specific(name));
        }
        table.extend(variables::forwarded(&self.job, app));
        let mut table = self.add_own_variables(table, app, common);
        if let Some(prefix) = &context.prefix {
            program::add_prefix(&mut table, prefix);
        }
        table
    }

    /// Returns the variables of a program that runs in a container, and those that must get into it.
    fn variables_for(&self, container: &Container, app: &App) -> (Table, Table) {
        let common = container.reachable(&self.common, &self.context.folders.shm);
        let mut all = self.variables(app, &common);
        // An inherited value that has won over one of prun's defaults goes in too.
        let (named, mut ours) = (
            self.add_own_variables(Table::new(), app, &common),
            all.clone(),
        );
        ours.retain(|name, _| named.contains_key(name));
        let settings = container.settings(&ours, &all);
        all.extend(settings.clone());
        ours.extend(settings);
        (all, ours)
    }

    /// Adds the variables that prun or the user sets, as opposed to those that are inherited.
    fn add_own_variables(&self, mut table: Table, app: &App, common: &[Variable]) -> Table {
        variables::add_for_app(&mut table, &self.job, app, &self.layout);
        table.retain(|name, value| !prun_pmix_server::names_foreign_pmi_library(name, value));
        variables::add_wire_up(&mut table, &Table::new(), common.into());
        variables::add_probe_answers(&mut table, &Table::new(), &self.job);
        let (name, value) = buffering::PYTHON;
        table.entry(name.into()).or_insert(value.into());
        table
    }

    fn start(
        &mut self,
        pending: Pending,
        prepared: &mut Prepared,
        bindings: &mut Vec<CpuSet>,
    ) -> Result<Started, LaunchError> {
        let Pending { local, rank, .. } = pending;
        let program = &mut prepared.program;
        let proc = Proc { job: self.id, rank };
        let debug_options = self.job.debug_options;
        let debugged = self.id == FIRST && debug_options.gdb == Some(rank);
        let is_held =
            debug_options.stop_on_exec || (self.id == FIRST && debug_options.hold_for_debugger);
        let terminal = debug_options.terminal.filter(|_| debugged);
        let streams = match terminal {
            Some(size) => gdb::streams(proc, size),
            None => self.open_streams(proc, debugged, prepared.terminal),
        };
        let failed = |error: io::Error| SpawnError {
            stage: Stage::Create,
            errno: error.raw_os_error().map_or(Errno::EINVAL, Errno::from_raw),
        };
        let (ours, streams) = streams.map_err(|error| program.explain(rank, failed(error)))?;

        let context = &self.context;
        let mut own = variables::for_rank(&self.layout, rank, local);
        variables::add_wire_up(&mut own, &program.variables, pending.wire_up);
        let error_file = torch_ranks::prepare(
            &mut own,
            &program.variables,
            &self.job,
            (context.node, &self.layout),
            (rank, local),
            &context.folders,
        );
        let error_file = error_file.map_err(|why| (Step::Spawn, why))?;
        for (name, value) in buffering::OPEN_MPI {
            if !ours.stdout.0.terminal && !program.variables.contains_key(OsStr::new(name)) {
                own.insert(name.into(), value.into());
            }
        }
        let passage = match &prepared.container {
            Some((container, common)) => {
                let all = common.clone().into_iter().chain(own.clone());
                let cpus = self.layout.bindings[local].cpus.as_ref();
                container.passage(all.collect(), &program.variables, cpus, &context.containers)
            }
            None => Ok(Passage::default()),
        };
        let passage = passage.map_err(|error| program.explain(rank, failed(error)))?;
        own.extend(passage.variables.clone());
        let entries = c_environment(&own);
        let binding = &self.layout.bindings[local];
        let cpus: Option<Mask> = binding.cpus.as_ref().map(|cpus| cpus.iter().collect());
        let memory = binding.memory.as_ref();
        let memory = memory.map(|it| (it.mode.number(), Mask::from_iter(it.nodes.iter().copied())));
        let mut applied = self.job.report_bindings.then(Mask::room);
        let stdin = streams
            .stdin
            .as_ref()
            .map_or(context.null.as_fd(), AsFd::as_fd);
        let stderr = streams.stderr.as_ref().unwrap_or(&streams.stdout);
        let mut fds = vec![stdin, streams.stdout.as_fd(), stderr.as_fd()];
        fds.extend(passage.descriptors.iter().map(AsFd::as_fd));
        let gdb = debugged.then(|| gdb::command(program)).transpose()?;
        let measured_since = debug_options.usage.then(Instant::now);
        let watched = debug_options.backtrace && !debugged;
        let pid = loop {
            let environment: Vec<&CStr> = program
                .entries_except(&own)
                .chain(entries.iter().map(AsRef::as_ref))
                .collect();
            let setup = Setup {
                directory: Some(&program.directory),
                cpus: cpus.as_ref(),
                memory: memory.as_ref().map(|(mode, nodes)| (*mode, nodes)),
                limits: &self.limits,
                applied: applied.as_mut(),
                takes_terminal: terminal.is_some(),
                held: is_held && !debugged,
                watched,
            };
            let expanded = torch_ranks::command(&self.job, &program.argv, local);
            let argv = expanded.as_ref().unwrap_or(&program.argv);
            let longer = passage.command(argv);
            let plain = (&program.path, longer.as_ref().unwrap_or(argv));
            let (path, argv) = gdb.as_ref().map_or(plain, |(path, argv)| (path, argv));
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
        bindings.extend(applied.map(|mask| mask.iter().collect::<CpuSet>()));
        Ok(Started {
            proc,
            pid,
            job: self.job.clone(),
            watched,
            measured_since,
            streams: ours,
            pmi: passage.pmi,
            error_file,
        })
    }

    fn open_streams(
        &mut self,
        proc: Proc,
        debugged: bool,
        terminal: bool,
    ) -> io::Result<(AgentEnds, RankEnds)> {
        let pipe = || nix::unistd::pipe2(OFlag::O_CLOEXEC).map(Some);
        let (stdin, our_stdin) = match &self.job.input {
            InputRoute::Direct(rank) if *rank == proc.rank => (self.input.take(), None),
            InputRoute::Fed(Readers::All) => pipe()?.unzip(),
            InputRoute::Fed(Readers::Ranks(ranks)) if ranks.contains(&proc.rank) => pipe()?.unzip(),
            _ => (None, None),
        };
        let merge = self.job.output.merge;
        let kind = Kind {
            proc,
            stream: Stream::Stdout,
            terminal,
            alone: debugged || (self.id == FIRST && self.job.ranks.size() == 1),
            keep_tail: merge,
        };
        let errors = Kind {
            stream: Stream::Stderr,
            terminal: false,
            keep_tail: true,
            ..kind
        };
        let (our_stdout, stdout) = kind.open(self.job.output.window)?;
        let (our_stderr, stderr) = (!merge).then(|| errors.open(None)).transpose()?.unzip();
        let agent = AgentEnds {
            stdin: our_stdin,
            stdout: our_stdout,
            stderr: our_stderr,
        };
        let rank = RankEnds {
            stdin,
            stdout,
            stderr,
        };
        Ok((agent, rank))
    }
}
