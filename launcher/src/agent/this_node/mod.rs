//! This node's own part of a job, which the relay sees as one more port.

mod containers;
mod crashes;
mod exits;
mod launch;
mod tools;
mod unjoined;

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use self::launch::Work;
use self::tools::Tools;
use super::crash::backtraces::Backtraces;
use super::crash::watch::Watch;
use super::oom::OomKills;
use super::output::{self, Outputs};
use super::pmix_host::WireUp;
use super::rank_launch::{self, NodeContext};
use super::rank_probe::{ProbedRank, RankProbe};
use super::rank_processes::{self, Ranks};
use super::session_dirs::SessionDirs;
use super::signal_dedup::Cancellation;
use super::slurm_tasks::SlurmTasks;
use super::stack_walk::StackTools;
use super::stdin::Inputs;
use super::worker_thread::Worker;
use super::{check_request, host_inventory, preload, singletons};
use crate::Exit;
use crate::api::rank::rank_ranges;
use crate::sys::cannot;
use crate::sys::poll::Wait;
use crate::sys::processes;
use crate::sys::reap::Remains;
use crate::variables::Table;
use crate::wire::launch::InputRoute;
use crate::wire::node_event::{NodeEvent, Step};
use crate::wire::query::{Answer, Findings, Question};
use crate::wire::{Down, FIRST, Feed, JobEvent, Node, Settings, Start, Up, is_among};

/// How long an ending job waits for a rank's `exec` that is under way.
const EXEC_TIMEOUT: Duration = Duration::from_secs(1);
/// After this long, the user is told which processes keep the ended ranks' output open.
const QUIET_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub(super) enum Source {
    SlurmTasks,
    /// The exec of the task with this index.
    TaskExec(usize),
    Output,
    Input,
    WireUp,
    Worker,
    Tools(tools::Source),
}

/// How far the wait for the processes that hold the ended ranks' output has come.
#[derive(Clone, Copy)]
enum Writers {
    NotAwaited,
    NamedAt(Instant),
    Named,
}

pub(super) struct Local {
    site: Arc<NodeContext>,
    /// Until the host has been surveyed.
    settings: Option<Arc<Settings>>,
    /// The launching process's standard input, until the first launch.
    input: Option<OwnedFd>,
    grace: Duration,
    /// Whether the user wants to read what the MPIs skip.
    verbose: bool,
    spare_port: Option<OwnedFd>,
    wire_up: Option<WireUp>,
    worker: Option<Worker<Work>>,
    /// How many launches the worker has yet to finish, and when an ending job gives them up.
    starting: usize,
    abandon_at: Option<Instant>,
    /// The signals that wait for those launches, since every rank is to get them.
    signals: Vec<Down>,
    /// The children that have ended before the worker said which ranks they are.
    early_exits: HashMap<Pid, (Exit, Remains)>,
    ranks: Ranks,
    /// Whether a child has ended since the last look for orphans.
    may_have_orphans: bool,
    inputs: Inputs,
    outputs: Outputs,
    probe: RankProbe,
    tools: Tools,
    stack_tools: StackTools,
    crash_watch: Watch,
    backtraces: Backtraces,
    /// This lasts until a rank has joined, in a job of several ranks.
    singletons: Option<singletons::Watch>,
    events: Vec<NodeEvent>,
    messages: VecDeque<Up>,
    launches: u32,
    /// How many launches the parent knows to have ended, and to have no more output.
    ended: u32,
    done: u32,
    writers: Writers,
    /// Whether the job has succeeded, once the ranks of all nodes have ended.
    succeeded: Option<bool>,
    /// Whether what the ranks started can outlive the job here. In a Slurm step or a pool it cannot.
    may_leave_processes: bool,
    oom_kills: Option<OomKills>,
    most_ranks: usize,
    cancellation: Cancellation,
    /// Whether the root sends this node files or input, and so waits for its answers.
    is_fed: bool,
    /// Whether the root counts on it for spawned jobs.
    stays: bool,
    /// Whether a rank has ended without the time to tidy up.
    any_cut_short: bool,
    /// Whether a signal may have ended a rank, or the program of its wrapper.
    any_killed: bool,
    /// This is set while the worker stops Docker's containers.
    stopping_containers: Option<containers::KillTime>,
    /// Under the srun plugin these are the first job's ranks.
    tasks: Option<SlurmTasks>,
    /// Whether the parent has what the ranks committed, and answers for this node.
    modex_kept: bool,
    hung_up: bool,
}

impl Local {
    pub(super) fn new(
        start: &Start,
        folders: SessionDirs,
        input: Option<OwnedFd>,
        in_step: bool,
        mut tasks: Option<SlurmTasks>,
    ) -> io::Result<Self> {
        let site = NodeContext {
            node: start.node,
            head: start.head,
            inherits: start.head || in_step || tasks.is_some(),
            folders,
            environment: host_inventory::own_environment(),
            prefix: start.settings.remote.prefix.clone(),
            containers: Arc::default(),
            null: File::open("/dev/null").map_err(|error| cannot("open /dev/null", error))?,
            open_files: rank_launch::raise_open_files(),
            stopping: false.into(),
            skipped: Default::default(),
        };
        // An agent keeps these settings for its libraries. Its ranks start from the table above.
        std::mem::forget(host_inventory::prepare_process(start.settings.devices));
        if let Some(tasks) = &mut tasks {
            tasks.adopt_cpus(start.settings.binds_tasks)?;
        }
        Ok(Self {
            stack_tools: StackTools::new(&site.environment, &start.settings.agent),
            crash_watch: Watch::default(),
            backtraces: Backtraces::default(),
            site: site.into(),
            input,
            grace: start.settings.grace,
            verbose: start.settings.verbose,
            settings: (!start.surveyed).then(|| start.settings.clone()),
            spare_port: None,
            wire_up: None,
            worker: None,
            starting: 0,
            abandon_at: None,
            signals: Vec::new(),
            early_exits: HashMap::new(),
            may_have_orphans: false,
            ranks: Ranks::new(in_step),
            inputs: Inputs::default(),
            outputs: Outputs::new()?,
            probe: RankProbe::default(),
            tools: Tools::new(start),
            singletons: None,
            events: Vec::new(),
            messages: VecDeque::new(),
            launches: 0,
            ended: 0,
            done: 0,
            writers: Writers::NotAwaited,
            succeeded: None,
            may_leave_processes: !in_step
                && tasks.is_none()
                && start.settings.route.ticket().is_none(),
            oom_kills: None,
            most_ranks: 0,
            cancellation: Cancellation::default(),
            is_fed: false,
            stays: false,
            any_cut_short: false,
            any_killed: false,
            stopping_containers: None,
            tasks,
            modex_kept: false,
            hung_up: false,
        })
    }

    pub(super) fn node(&self) -> Node {
        self.site.node
    }

    pub(super) fn environment(&self) -> &Table {
        &self.site.environment
    }

    /// The limit on open files that this agent was started with, if it has raised that.
    pub(super) fn open_files(&self) -> Option<libc::rlimit> {
        self.site.open_files
    }

    pub(super) fn report(&mut self, event: NodeEvent) {
        self.events.push(event);
    }

    /// Whether no other node can need this one once its ranks have ended. They may need its PMIx
    /// data, the files that it put in a shared directory, or its word that it has taken input.
    pub(super) fn is_spent(&self) -> bool {
        let is_needed = |wire_up: &WireUp| match self.modex_kept {
            true => wire_up.is_serving(),
            false => wire_up.was_used(),
        };
        !self.is_fed
            && !self.stays
            && !self.tools.owes_reply()
            && !self.wire_up.as_ref().is_some_and(is_needed)
    }

    /// The next message for the relay. The end of a launch comes after all its events and output.
    pub(super) fn poll(&mut self) -> Option<Up> {
        if !self.events.is_empty() {
            return Some(Up::Events(std::mem::take(&mut self.events)));
        }
        self.outputs
            .poll()
            .map(Up::Output)
            .or_else(|| self.messages.pop_front())
    }

    pub(super) fn watch(&self, wait: &mut Wait<super::Source>) {
        if let Some(fd) = self.outputs.readiness() {
            wait.readable(fd, super::Source::Local(Source::Output));
        }
        if let Some(wire_up) = &self.wire_up {
            wait.readable(wire_up.bell(), super::Source::Local(Source::WireUp));
        }
        for pipe in self.inputs.full() {
            wait.writable(pipe, super::Source::Local(Source::Input));
        }
        if let Some(worker) = &self.worker {
            wait.readable(worker.readiness(), super::Source::Local(Source::Worker));
        }
        if let Some(tasks) = &self.tasks {
            tasks.watch(wait, super::Source::Local(Source::SlurmTasks));
            tasks.watch_execs(wait, |index| super::Source::Local(Source::TaskExec(index)));
        }
        (self.tools).watch(wait, |it| super::Source::Local(Source::Tools(it)));
        wait.until(self.abandon_at);
        wait.until(self.stopping_containers.as_ref().map(|it| it.deadline()));
        wait.until(self.outputs.deadline());
        wait.until(self.ranks.deadline());
        if let Writers::NamedAt(due) = self.writers {
            wait.until(Some(due));
        }
        wait.until(self.probe.deadline());
        wait.until(self.crash_watch.deadline());
        wait.until(self.backtraces.deadline());
        wait.until(
            self.singletons
                .as_ref()
                .and_then(singletons::Watch::deadline),
        );
    }

    pub(super) fn handle_ready(&mut self, now: Instant, source: Source, buffer: &mut [u8]) {
        match source {
            Source::Output => self.outputs.read_ready(now, buffer),
            Source::WireUp => self.wire_up.iter().for_each(WireUp::silence_bell),
            Source::Worker => self.worker.iter().for_each(Worker::clear_readiness),
            Source::SlurmTasks => {
                if let Some((pid, exit, remains)) =
                    self.tasks.as_mut().and_then(SlurmTasks::next_exit)
                {
                    self.end_rank(now, pid, exit, remains, buffer);
                }
            }
            Source::Tools(source) => self.serve_tool(source, buffer),
            Source::TaskExec(index) => self.trace_task(now, index),
            Source::Input => {}
        }
    }

    pub(super) fn handle_down(&mut self, now: Instant, message: Down) {
        match message {
            Down::Launch(launch) => {
                if self.launches == 0 {
                    self.ranks.note_earlier_children();
                }
                self.launches += 1;
                self.stays |= launch.id != FIRST;
                self.is_fed |= matches!(launch.job.input, InputRoute::Fed(_));
                (self.writers, self.succeeded) = (Writers::NotAwaited, None);
                if let Err(error) = self.launch(launch) {
                    self.finish_start(Err(error));
                }
            }
            Down::Feed {
                feed: Feed::Input(block),
                ..
            } => self.inputs.feed(block.into_vec()),
            Down::Feed {
                feed: Feed::File(index, block),
                ..
            } => {
                self.is_fed = true;
                let site = self.site.clone();
                let store = move || preload::append(&site.folders, index, &block);
                match self.worker() {
                    Ok(worker) => worker.run(move |give| give(Work::BlockStored(store()))),
                    Err(error) => self.finish_block(Err(error)),
                }
            }
            Down::Signal(_) | Down::JobEvent(JobEvent::Signal(..)) if self.starting > 0 => {
                self.signals.push(message)
            }
            Down::Signal(signal) => self.ranks.signal(now, signal),
            Down::JobEvent(JobEvent::Signal(signal, targets)) => {
                self.ranks
                    .signal_chosen(signal, |proc| is_among(proc, &targets));
            }
            Down::JobEvent(JobEvent::Resize(window)) => {
                // The kernel signals only the processes that a terminal controls, and ours control none.
                let resized = self.outputs.resize(window);
                (self.ranks).signal_chosen(libc::SIGWINCH, |proc| resized.contains(&proc));
            }
            Down::JobEvent(JobEvent::AllEnded { succeeded, status }) => {
                self.succeeded = Some(succeeded);
                self.tools.pmix.close(Some(status));
            }
            Down::Reply(_, caller, frame) => self.tools.reply(caller, frame.into_vec()),
            Down::Stop { signal, grace } => self.stop(now, signal, grace),
            Down::Ask(id, question) => self.ask(now, id, question),
            Down::ModexKept => self.modex_kept = true,
            Down::StayForSpawns => {
                self.stays = true;
                self.report(NodeEvent::Present(self.node()));
            }
            Down::Introduce(_, introduction) => self.introduce(introduction),
            Down::FenceDone { .. } | Down::PmixMessage(_) | Down::JobEvent(_) => {
                if let Some(wire_up) = &mut self.wire_up {
                    wire_up.handle_down(message);
                }
            }
            Down::Credit(credit) => self.outputs.add_credit(credit),
            Down::Start(_) | Down::AddHosts { .. } | Down::OpenPool(_) | Down::Ping => {}
        }
    }

    fn ask(&mut self, now: Instant, id: u32, question: Question) {
        let (mut findings, site) = (Findings::default(), self.site.clone());
        match question {
            Question::Signal(signal, chosen) => {
                let is_chosen = |proc| {
                    chosen
                        .as_ref()
                        .is_none_or(|it| it.binary_search(&proc).is_ok())
                };
                findings.signalled = self.ranks.signal_chosen(signal, is_chosen);
                self.answer(id, findings);
            }
            Question::StartDaemons(command) => {
                let failure = self.tools.start_daemon(&site, &command).err();
                findings
                    .failed_daemons
                    .extend(failure.map(|why| (site.node, why)));
                self.answer(id, findings);
            }
            Question::Dying => {
                findings.any_dying = self.is_any_rank_dying();
                findings.any_held = self.wire_up.as_ref().is_some_and(WireUp::holds_abort);
                self.answer(id, findings);
            }
            Question::Check(question) => match self.worker() {
                Ok(worker) => worker.run(move |give| {
                    findings
                        .checks
                        .push((site.node, check_request::answer(&site, question)));
                    give(Work::Answered(id, findings))
                }),
                Err(error) => {
                    let why = cannot("start a thread", error).to_string();
                    self.report(NodeEvent::host_error(site.node, Step::Agent, why))
                }
            },
            _ => self.probe.ask(now, id, question, self.probed_ranks()),
        }
    }

    fn answer(&mut self, id: u32, findings: Findings) {
        let node = self.node();
        self.report(NodeEvent::Answer(Box::new(Answer { id, node, findings })));
    }

    fn stop(&mut self, now: Instant, signal: i32, grace: Duration) {
        self.site.stopping.store(true, Ordering::Relaxed);
        if self.starting > 0 {
            self.abandon_at.get_or_insert(now + EXEC_TIMEOUT);
        }
        self.may_have_orphans = true;
        self.backtraces.handle_stop(now, signal);
        self.ranks.stop(now, signal, grace);
    }

    /// Ends what is left now that the parent is gone, unless a job that succeeded has left it.
    pub(super) fn hang_up(&mut self, now: Instant) {
        self.hung_up = true;
        self.tools.close();
        if !self.leaves_processes() && !self.spares_tasks() {
            self.stop(now, libc::SIGTERM, self.grace);
        }
    }

    /// Whether any rank here has used its PMIx server.
    fn has_served_ranks(&self) -> bool {
        self.wire_up.as_ref().is_some_and(WireUp::was_used)
    }

    /// Whether Slurm's tasks run on without the root. They lose nothing by it until one joins.
    fn spares_tasks(&self) -> bool {
        self.tasks.as_ref().is_some_and(SlurmTasks::any_left)
            && self.ranks.any_running()
            && !self.has_served_ranks()
    }

    /// Whether what the ranks have started is to run on after this agent.
    pub(super) fn leaves_processes(&mut self) -> bool {
        self.may_leave_processes
            && self.succeeded == Some(true)
            && !self.ranks.is_ending()
            && self.ranks.has_processes()
    }

    /// The running ranks, for those who look at them.
    fn probed_ranks(&self) -> Vec<ProbedRank> {
        let wire_up = self.wire_up.as_ref();
        let in_fence = wire_up.map(WireUp::in_fence).unwrap_or_default();
        self.ranks
            .running()
            .map(|rank| ProbedRank {
                proc: rank.proc,
                pid: rank.pid,
                joined: wire_up.is_some_and(|wire_up| wire_up.has_joined(rank.proc)),
                in_fence: in_fence.contains(&rank.proc),
            })
            .collect()
    }

    /// Does what is due. `logins` gives the agent's children that are no part of the job.
    pub(super) fn advance(&mut self, buffer: &mut [u8], logins: impl Fn() -> Vec<Pid>) {
        if let Some(settings) = self.settings.take() {
            let (ready, socket) =
                host_inventory::survey(self.node(), &settings, &self.site.environment);
            self.spare_port = socket;
            let layer = self
                .tasks
                .as_mut()
                .map(|tasks| tasks.find_layer(settings.task_layer));
            self.report(match layer {
                Some(Err(why)) => NodeEvent::host_error(self.node(), Step::Spawn, why.to_string()),
                _ => ready,
            });
        }
        let now = Instant::now();
        self.advance_tools(now);
        let tools = self.tools.processes();
        let logins = || [logins(), tools.clone()].concat();
        self.collect_work(now, buffer);
        let is_idle = self.starting == 0 && !self.ranks.any_running();
        if self.starting == 0 {
            self.events.extend(self.inputs.advance());
            // While ranks start, a child that is unknown may be one of them.
            let matters = self.launches > 0 && (is_idle || self.ranks.is_ending());
            // So may Docker's client be the worker's.
            let matters = matters && self.stopping_containers.is_none();
            if matters && std::mem::take(&mut self.may_have_orphans) {
                let mut own = logins();
                own.extend(self.backtraces.processes());
                self.ranks.adopt_orphans(&own);
            }
        }
        self.serve_demands(now, buffer);
        self.outputs.advance(now, buffer);
        if let Some(note) = self.ranks.advance(now) {
            self.report(NodeEvent::Note(self.node(), note));
        }
        (self.oom_kills.iter_mut()).for_each(|kills| kills.advance(now));
        self.report_crashes(now);
        while let Some((id, findings)) =
            self.probe
                .poll(now, &mut self.crash_watch, &self.stack_tools)
        {
            self.answer(id, findings);
        }
        self.watch_for_singletons(now, logins);
        self.stop_containers(now);
        let is_busy = self.singletons.is_some() || self.stopping_containers.is_some();
        if self.done < self.launches && is_idle && !is_busy {
            self.wind_up(now, buffer);
        }
        if self.hung_up && !self.ranks.is_ending() {
            self.hang_up(now);
        }
        if let Some(tasks) = self.tasks.as_mut().filter(|_| self.stays) {
            tasks.hold_step();
        }
    }

    /// Takes a node whose ranks have ended towards its end.
    fn wind_up(&mut self, now: Instant, buffer: &mut [u8]) {
        if !self.ranks.is_ending() && self.outputs.still_open().next().is_some() {
            return self.await_writers(now);
        }
        self.writers = Writers::NotAwaited;
        if self.ranks.in_grace() {
            return;
        }
        if std::mem::replace(&mut self.ended, self.launches) < self.launches {
            self.report(NodeEvent::Ended(self.node()));
        }
        if !self.ranks.is_ending() && self.ranks.has_processes() && !self.leaves_processes() {
            // Until the whole job is over, ranks on other nodes may be using them.
            let Some(succeeded) = self.succeeded else {
                return;
            };
            if succeeded {
                let note = format!(
                    "ending {}, which the ranks left running: in a pool or a Slurm step, no process may outlive its job",
                    rank_processes::names(&self.ranks.processes())
                );
                self.report(NodeEvent::Note(self.node(), note));
            }
            return self.stop(now, libc::SIGTERM, self.grace);
        }
        self.outputs.drain_all(now, buffer);
        self.done = self.launches;
        self.messages.push_back(Up::Done(self.done));
        // Slurm ends this agent with its last task, and other nodes may still ask for the ranks' data.
        let hands_over = self.tasks.is_some() && !self.stays;
        if let Some(wire_up) = self
            .wire_up
            .as_mut()
            .filter(|it| hands_over && it.was_used())
        {
            wire_up.collect_modex();
            self.serve_demands(now, buffer);
        }
    }

    /// Lets what the ranks started finish its output, as a `tee` or a compressor does.
    fn await_writers(&mut self, now: Instant) {
        match self.writers {
            Writers::NotAwaited => self.writers = Writers::NamedAt(now + QUIET_WAIT),
            Writers::NamedAt(due) if due <= now => {
                let (mut ranks, files): (Vec<_>, Vec<_>) = self.outputs.still_open().unzip();
                let files: Vec<_> = files.into_iter().flat_map(output::writers_name).collect();
                let mut writers = self.ranks.processes();
                writers.retain(|&pid| processes::open_files(pid).any(|it| files.contains(&it)));
                ranks.dedup();
                let note = format!(
                    "rank {} has ended, and the job waits for {} to close its output",
                    rank_ranges(&ranks),
                    match writers.is_empty() {
                        true => "another process".into(),
                        false => rank_processes::names(&writers),
                    }
                );
                self.report(NodeEvent::Note(self.node(), note));
                self.writers = Writers::Named;
            }
            Writers::NamedAt(_) | Writers::Named => {}
        }
    }

    /// Slurm sent a signal to this node's task, or to every process here.
    pub(super) fn handle_slurm_signal(&mut self, now: Instant, signal: i32, to_all: bool) {
        // Under the srun plugin Slurm signals the ranks itself, and any SIGTERM leaves their end to it.
        let is_cancelled = match self.tasks {
            Some(_) => signal == libc::SIGTERM,
            None => self.cancellation.is_shown_by(now, signal),
        };
        if signal == libc::SIGTERM {
            self.withdraw_from_tools();
        }
        if is_cancelled {
            self.ranks.leave_to_slurm();
            self.report(NodeEvent::Cancelled);
        }
        if self.tasks.is_none() {
            self.ranks.handle_slurm_signal(now, signal, to_all);
        }
    }

    pub(super) fn grace(&self) -> Duration {
        self.grace
    }

    /// Whether processes are left that were told to end, and still have time to.
    pub(super) fn in_grace(&mut self) -> bool {
        self.ranks.in_grace()
            || self.starting > 0
            || self.stopping_containers.is_some()
            || self.spares_tasks()
    }

    pub(super) fn remove_files(self) {
        let is_untidy = self.any_cut_short || self.ranks.any_running();
        let was_in_mpi = self.has_served_ranks();
        let remove = || {
            drop(self.wire_up);
            if is_untidy {
                self.site.folders.remove_segments();
            }
            self.site.folders.remove();
        };
        match self.tasks {
            Some(tasks) => tasks.finish(is_untidy && was_in_mpi, remove),
            None => remove(),
        }
    }
}
