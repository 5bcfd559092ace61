//! What a [`Job`] means in this process: its directory, its environment and its files.
//!
//! All that the root needs from the file system is found here, so that the root does no I/O.
//! The one exception is the claim on slots of an allocation, which is renewed as the job is placed.

mod step_layout;

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use itertools::Itertools;
use prun_binding::{Host, Request};

use crate::scheduler::{self, Allocation, JobSlots, Slurm};
use crate::sys::{path_search::search, reason};
use crate::variables::{self, Table};
use crate::wire::launch::{App, DebugOptions, Layer, LayerMode, Preloaded, Variables};
use crate::wire::limits::Limits;
use crate::wire::pool::{PoolSetup, Route};
use crate::wire::{Component, Node, Settings, Start, Target};
use crate::{Accelerate, Environment, Failure, FailureKind, Job, Launcher, Program};

pub(crate) use step_layout::{StepLayout, StepPolicy};

/// Whether this process's own executable can serve as an agent.
pub(crate) static SERVES_AS_AGENT: AtomicBool = AtomicBool::new(false);

/// What a tree of agents is brought up for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// It ends once the job is placed.
    Plan,
    Run,
    /// Its head becomes the master of the job's pool, with a daemon on each host.
    Pool,
    /// It answers the doctor's questions, on whichever hosts come up.
    Check,
}

#[derive(Clone, Debug)]
pub(crate) struct Spec {
    pub(crate) job: Job,
    pub(crate) goal: Goal,
    pub(crate) hosts: Vec<Host>,
    pub(crate) request: prun_binding::Plan,
    /// The job's part in a Slurm allocation. Other jobs there avoid it until this is dropped.
    pub(crate) slots: Option<Arc<JobSlots>>,
    pub(crate) in_slurm: bool,
    /// Spawned jobs need the request with all its hosts, and Slurm if that starts their agents.
    pub(crate) asked: Request,
    pub(crate) srun: Option<Slurm>,
    /// The step that starts the agents, if Slurm does.
    pub(crate) step: Vec<Component>,
    pub(crate) local_host: String,
    /// This process's variables, less those of a job that it may itself run in.
    pub(crate) environment: Table,
    /// The programs, not yet with their ranks.
    pub(crate) apps: Vec<App>,
    pub(crate) set: Variables,
    /// The files to preload.
    pub(crate) files: Vec<Preloaded>,
    pub(crate) name: String,
    /// Whether a rank may be handed the input's descriptor.
    pub(crate) may_share_input: bool,
    pub(crate) debug_options: DebugOptions,
    own_limits: Limits,
    pub(crate) route: Route,
    /// Where the ranks are, if they are the tasks of a step under the srun plugin.
    pub(crate) tasks: Option<Arc<StepLayout>>,
}

impl Spec {
    pub(crate) fn resolve(job: &Job, goal: Goal) -> Result<Self, Failure> {
        Self::resolve_with(job, goal, |request| {
            request.plan().map_err(Failure::request)
        })
    }

    /// `plan` chooses the hosts for the job's request, once that has its allocation.
    pub(crate) fn resolve_with(
        job: &Job,
        goal: Goal,
        plan: impl FnOnce(&Request) -> Result<prun_binding::Plan, Failure>,
    ) -> Result<Self, Failure> {
        let (programs, placed) = (job.programs.len(), job.placement.programs.len().max(1));
        if programs != placed && matches!(goal, Goal::Plan | Goal::Run) {
            return Err(Failure::request(format!(
                "the job has {programs} programs, and its placement {placed}"
            )));
        }
        check_summary_can_end(job)?;
        let environment = variables::of_this_process();
        let set = explicit(&job.environment, &environment)?;
        let wanted = job.preload_files.iter().filter(|_| goal == Goal::Run);
        let mut files: Vec<_> = wanted.map(|path| preloaded(path, false)).try_collect()?;
        let (mut apps, mut binaries) = (Vec::new(), HashMap::new());
        for program in &job.programs {
            let mut app = app(program, job, &environment)?;
            if job.preload_binary && goal == Goal::Run {
                let path = find_binary(&app, job, &environment)?;
                let index = *binaries.entry(path.clone()).or_insert(files.len());
                if index == files.len() {
                    files.push(preloaded(&path, true)?);
                }
                app.copy = Some(index as u32);
            }
            apps.push(app);
        }
        let mut request = job.placement.clone();
        if request.local_host.is_empty() {
            let name = nix::unistd::gethostname().unwrap_or_default();
            request.local_host = name.to_string_lossy().into();
        }
        let names = set_names(&set, &apps).map(|name| name.to_string_lossy().into_owned());
        request.fixed_variables.extend(names);
        let slurm = allocate(job, &mut request, &environment)?;
        check_size_is_kept(&request)?;
        let plan = plan(&request)?;
        if job.remote.launcher == Launcher::Slurm && slurm.is_none() {
            return Err(Failure::request(
                "srun can start daemons only inside a Slurm allocation; use sbatch or salloc, or --launcher ssh",
            ));
        }
        let (slots, plan) = match &slurm {
            Some(slurm) => {
                let (slots, plan) = JobSlots::new(slurm, &request, plan, goal == Goal::Run);
                (Some(slots.into()), plan)
            }
            None => (None, plan),
        };
        let (in_slurm, hosts) = (slurm.is_some(), plan.hosts());
        let srun =
            slurm.filter(|_| matches!(job.remote.launcher, Launcher::Auto | Launcher::Slurm));
        let step = srun.as_ref().map(|it| it.step(hosts, &environment));
        let input = job.input.source.as_ref();
        let debug_options = DebugOptions {
            usage: job.report_usage,
            stop_on_exec: job.stop_on_exec,
            hold_for_debugger: job.hold_for_debugger,
            backtrace: job.backtrace && !job.stop_on_exec && !job.hold_for_debugger,
            gdb: job.gdb,
            terminal: job.gdb.and(input).and_then(crate::sys::terminal_size),
        };
        let mut spec = Self {
            slots,
            hosts: hosts.into(),
            request: plan,
            in_slurm,
            route: match goal {
                Goal::Pool => Route::Daemons,
                _ => Route::Agents,
            },
            tasks: None,
            step: step.unwrap_or_default(),
            srun,
            local_host: request.local_host.clone(),
            asked: for_spawns(request),
            name: prun_pmix_server::Namespace::unique_name()
                .map_err(|error| Failure::host(error.to_string()))?,
            debug_options,
            own_limits: Limits::of_this_process(job.remote.propagate.as_deref()),
            // Job control does not reach a rank, which would take the shell's keys after `bg`.
            may_share_input: input.is_some_and(|it| !it.is_terminal()),
            job: settled(job),
            goal,
            environment,
            apps,
            set,
            files,
        };
        if goal == Goal::Run && LayerMode::of(job) != LayerMode::default() {
            spec.add_layer()?;
        }
        Ok(spec)
    }

    /// The job of a step's tasks. Ranks that they spawn may go anywhere in the allocation.
    pub(crate) fn for_step(layout: StepLayout) -> Result<Self, Failure> {
        let allocation = Allocation::detect(&variables::of_this_process()).unwrap_or_default();
        let mut job = Job::new(layout.programs(), Request::default());
        job.placement.programs = vec![prun_binding::Program::with_count(1); job.programs.len()];
        job.placement.oversubscribe = Some(true);
        job.placement.allocation = match allocation.slurm {
            Some(_) => allocation.hosts,
            None => layout.slots(),
        };
        // Slurm ends each agent with its node's last task, so none can relay for another. Slurm also
        // decides when a silent node is down.
        (job.remote.fanout, job.remote.liveness) = (u32::MAX, Duration::MAX);
        job.agent = std::env::current_exe().ok();
        job.backtrace = layout.policy.backtrace;
        let LayerMode {
            accelerate,
            profile,
        } = layout.policy.layer;
        (job.accelerate, job.mpi_profile) = (accelerate, profile);
        job.report_bindings = layout.policy.report;
        if let Some(value) = std::env::var_os("PRUN_PROBE_ALL").filter(|it| !it.is_empty()) {
            (job.set("probe-all", value))
                .map_err(|error| Failure::request(format!("PRUN_PROBE_ALL: {error}")))?;
        }
        let mut spec = Self::resolve(&job, Goal::Run)?;
        (spec.asked.programs, spec.asked.oversubscribe) = (Vec::new(), None);
        // Every node has the plugin's own installation.
        spec.files.clear();
        let layers = spec.apps.iter_mut().flat_map(|app| &mut app.layer);
        layers.for_each(|layer| layer.copy = None);
        (spec.hosts, spec.srun, spec.in_slurm) = (layout.hosts(), allocation.slurm, true);
        spec.tasks = Some(layout.into());
        Ok(spec)
    }

    /// Gives every program the MPI layer, and has it carried to other hosts.
    fn add_layer(&mut self) -> Result<(), Failure> {
        let agent = self.agent().unwrap_or_default();
        let mut layer = Layer::find(LayerMode::of(&self.job), &agent)
            .map_err(|why| Failure::host(why.to_string()))?;
        if let Some(layer) = &mut layer
            && (self.hosts().len() > 1 || self.head() != 0)
        {
            layer.copy = Some(self.files.len() as u32);
            self.files.push(preloaded(&layer.path, true)?);
        }
        for app in &mut self.apps {
            app.layer = layer.clone();
        }
        Ok(())
    }

    /// The soft limits that the agents are to give the ranks. srun passes them on by itself.
    pub(crate) fn limits(&self) -> Limits {
        match self.srun.is_some() && self.job.pool.is_none() || self.tasks.is_some() {
            true => Limits::default(),
            false => self.own_limits.clone(),
        }
    }

    /// Whether any program takes a forwarded variable of this name.
    pub(crate) fn forwards(&self, name: &OsStr) -> bool {
        let takes = |only: &Vec<_>| variables::is_listed(only, name);
        let mut filters = self.apps.iter().map(|app| app.only.as_ref());
        filters.any(|only| only.is_none_or(takes))
    }

    /// The variables that the user has set, for the job or for any program.
    pub(crate) fn set_names(&self) -> impl Iterator<Item = &OsString> {
        set_names(&self.set, &self.apps)
    }

    pub(crate) fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// The head's node: this host's index, or one past the last if the head is to have no ranks.
    /// A pool's job on one other host has its head there.
    pub(crate) fn head(&self) -> Node {
        if self.route.is_direct() {
            return 0;
        }
        let step_nodes = || self.step.iter().flat_map(|component| &component.nodes);
        let in_step = |node| step_nodes().any(|&(other, _)| other == node);
        let local = (0..)
            .zip(self.hosts())
            .find(|&(node, host)| host.local && !in_step(node));
        local.map_or(self.hosts().len() as Node, |(node, _)| node)
    }

    /// This host's node, if it is one of the job's hosts.
    pub(crate) fn launching_node(&self) -> Option<Node> {
        let is_here = |host: &Host| host.local || host.name == self.local_host;
        Some(self.hosts().iter().position(is_here)? as Node)
    }

    pub(crate) fn host_name(&self, node: Node) -> &str {
        self.hosts()
            .get(node as usize)
            .map_or(&self.local_host, |host| &host.name)
    }

    /// The binary that serves as agent.
    pub(crate) fn agent(&self) -> io::Result<PathBuf> {
        match &self.job.agent {
            Some(path) => path::absolute(path),
            None if SERVES_AS_AGENT.load(Ordering::Relaxed) => std::env::current_exe(),
            None => Ok(std::env::current_exe()?.with_file_name("prun")),
        }
    }

    /// What the head is told first.
    pub(crate) fn start(&self, agent: PathBuf) -> Start {
        let node = self.head();
        let others = (0..).zip(self.hosts()).filter(|&(other, _)| other != node);
        let policy = self.tasks.as_ref().map(|tasks| &tasks.policy);
        let wants_all = matches!(self.goal, Goal::Pool | Goal::Check);
        let settings = Settings {
            remote: self.job.remote.clone(),
            route: self.route.clone(),
            agent,
            devices: wants_all
                || self.request.needs_devices()
                || self.slots.as_deref().is_some_and(JobSlots::needs_devices)
                || policy.is_some_and(StepPolicy::needs_devices),
            interfaces: wants_all
                || self.hosts().len() > 1
                || self.job.interface.is_some()
                || self.job.torch
                || (self.asked.plan_on_all_hosts()).is_ok_and(|room| room.hosts().len() > 1),
            task_layer: policy.map(|it| it.layer).unwrap_or_default(),
            binds_tasks: policy.is_some_and(StepPolicy::binds),
            spare_port: self.job.torch,
            grace: self.job.grace,
            verbose: tracing::event_enabled!(tracing::Level::INFO),
            origin: None,
        };
        let below = others.map(|(node, host)| Target::new(node, host.clone()));
        let pool = self.job.pool.as_ref().filter(|_| self.goal == Goal::Pool);
        Start {
            node,
            head: true,
            surveyed: false,
            below: below.collect(),
            step: self.step.clone(),
            pool: pool.map(|pool| PoolSetup {
                name: pool.name().into(),
                hosts: self.hosts.iter().map(|host| host.name.clone()).collect(),
                in_slurm: self.in_slurm,
            }),
            settings: Arc::new(settings),
        }
    }
}

fn set_names<'a>(set: &'a Variables, apps: &'a [App]) -> impl Iterator<Item = &'a OsString> {
    let all = set.iter().chain(apps.iter().flat_map(|app| &app.set));
    all.map(|(name, _)| name)
}

/// Ranks add up their figures with a collective, so a job would hang in it if a rank had left.
fn check_summary_can_end(job: &Job) -> Result<(), Failure> {
    let summary = match job.accelerate {
        _ if job.mpi_profile => "--mpi-profile",
        Accelerate::Report => "--accelerate=report",
        Accelerate::Verify => "--accelerate=verify",
        Accelerate::Tune => "--accelerate=tune",
        Accelerate::No | Accelerate::Yes => return Ok(()),
    };
    let option = match (job.keep_going, job.allow_no_finalize) {
        (true, _) => "--keep-going",
        (_, true) => "--allow-no-finalize",
        _ => return Ok(()),
    };
    Err(Failure::request(format!(
        "{summary} waits for every rank in MPI_Finalize, but {option} lets ranks leave before that; drop one of the two"
    )))
}

/// Refuses to run a job with fewer ranks for want of a lost host, unless it allows for that.
fn check_size_is_kept(request: &Request) -> Result<(), Failure> {
    let counts = request.programs.iter().map(|program| program.count);
    let is_counted = counts.sum::<Option<u32>>().is_some_and(|ranks| ranks > 0);
    match is_counted || request.lost_hosts.is_empty() || request.host_count.is_some() {
        true => Ok(()),
        false => Err(Failure::request(
            "the remaining hosts would run fewer ranks; give --nnodes MIN:MAX to let the job shrink",
        )),
    }
}

/// Spawned jobs may use the hosts that `--nnodes` leaves over.
fn for_spawns(mut request: Request) -> Request {
    request.host_count = None;
    request
}

/// Gives the request the hosts of the scheduler's job that this process runs in, if any.
fn allocate(
    job: &Job,
    request: &mut Request,
    environment: &Table,
) -> Result<Option<Slurm>, Failure> {
    if job.ignore_allocation || !request.allocation.is_empty() {
        return Ok(None);
    }
    // The step around a rank is that of its job's agents.
    if std::env::var_os("PRUN_RANK").is_none() {
        scheduler::check_alone(environment)?;
    }
    let found = Allocation::detect(environment)?;
    request.allocation = found.hosts.with_granted_cpus(&found.cpus);
    Ok(found.slurm)
}

/// The job with what its fields imply for each other.
fn settled(job: &Job) -> Job {
    let mut job = job.clone();
    if let Some(rank) = job.gdb {
        job.input.readers = crate::Readers::Ranks(vec![rank]);
    }
    // The end of `/dev/null` need not travel to another host, and hold that host's agent back.
    job.input.source.take_if(|source| is_null_device(source));
    // Agents on other hosts run the ssh command too, from another directory.
    if let Some(program) = job.remote.ssh.first_mut()
        && program.as_bytes().contains(&b'/')
        && let Ok(path) = path::absolute(&program)
    {
        *program = path.into();
    }
    job
}

fn is_null_device(fd: &OwnedFd) -> bool {
    nix::sys::stat::fstat(fd).is_ok_and(|file| {
        file.st_mode & libc::S_IFMT == libc::S_IFCHR && file.st_rdev == libc::makedev(1, 3)
    })
}

/// The variables that the user exported or set by name.
fn explicit(wanted: &Environment, environment: &Table) -> Result<Variables, Failure> {
    let is_bad = |name: &OsStr| name.is_empty() || name.as_bytes().contains(&b'=');
    if let Some((name, _)) = wanted.set.iter().find(|(name, _)| is_bad(name)) {
        return Err(Failure::request(format!(
            "{name:?} cannot be the name of a variable"
        )));
    }
    let is_pattern = |name: &&OsString| name.as_bytes().iter().any(|byte| b"*?".contains(byte));
    let (patterns, mut names): (BTreeSet<_>, BTreeSet<_>) =
        wanted.export.iter().partition(is_pattern);
    // A list of the only variables to forward may name host-specific ones too.
    let listed = wanted.only.iter().flatten();
    names.extend(listed.filter(|name| variables::is_host_specific(name)));
    let is_matched = |name: &&OsString| patterns.iter().any(|it| variables::matches(it, name));
    names.extend(environment.keys().filter(is_matched));
    let exported = names.iter().filter_map(|&it| environment.get_key_value(it));
    // Only the last value of a name is kept, since agents apply the list once for each program.
    let table: Table = exported
        .map(|(name, value)| (name.clone(), value.clone()))
        .chain(wanted.set.iter().cloned())
        .collect();
    Ok(table.into_iter().collect())
}

/// The working directory under the name that the user knows. Other hosts may have that name, a
/// symbolic link or an automount, without having what it leads to here.
fn current_directory(environment: &Table) -> io::Result<PathBuf> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    match environment.get(OsStr::new("PWD")).map(Path::new) {
        Some(named)
            if named.is_absolute()
                && identity(named).is_some_and(|it| Some(it) == identity(".".as_ref())) =>
        {
            Ok(named.into())
        }
        _ => std::env::current_dir(),
    }
}

fn app(program: &Program, job: &Job, environment: &Table) -> Result<App, Failure> {
    let here = || {
        current_directory(environment).map_err(|error| {
            let why = reason(&error);
            Failure::request(format!(
                "cannot tell the working directory: {why}; change to one that exists"
            ))
        })
    };
    if let Some(name) = &program.process_set
        && (name.is_empty() || name.contains([',', '\0']))
    {
        return Err(Failure::request(format!(
            "{name:?} cannot name a process set; give one name, without commas"
        )));
    }
    let directory = match &program.directory {
        Some(named) if named.is_absolute() => named.clone(),
        Some(named) => here()?.join(named).components().collect(),
        None => here()?,
    };
    let only = program.environment.only.as_ref();
    Ok(App {
        program: program.path.clone(),
        args: program.args.clone(),
        directory,
        only: only.or(job.environment.only.as_ref()).cloned(),
        set: explicit(&program.environment, environment)?,
        process_set: program.process_set.clone(),
        ..App::default()
    })
}

/// A file keeps its path if that stays below the working directory, and else only its name.
fn preloaded(path: &Path, is_program: bool) -> Result<Preloaded, Failure> {
    let refuse =
        |why: String| Failure::request(format!("cannot preload {}: {why}", path.display()));
    let file = path.metadata().map_err(|error| refuse(reason(&error)))?;
    let base = path.file_name().filter(|_| file.is_file());
    let base = base.ok_or_else(|| refuse("it is not a plain file".into()))?;
    let goes_down = |part| matches!(part, path::Component::Normal(_) | path::Component::CurDir);
    let keeps_path = !is_program && path.components().all(goes_down);
    let name = if keeps_path { path.into() } else { base.into() };
    Ok(Preloaded {
        source: path::absolute(path).map_err(|error| refuse(reason(&error)))?,
        name,
        mode: file.mode(),
        is_program,
    })
}

/// A program's file on this host, for preloading.
fn find_binary(app: &App, job: &Job, environment: &Table) -> Result<PathBuf, Failure> {
    let path = environment.get(OsStr::new("PATH"));
    let find = |directory: &Path| search(&app.program, &job.search_path, path, directory);
    let found = find(".".as_ref()).or_else(|_| find(&app.directory));
    found.map_err(|_| {
        let name = app.program.display();
        let report = format!("cannot preload {name}: this host has no such program");
        Failure::new(FailureKind::Program, 127, report)
    })
}
