//! The life of a job as its owner sees it, as a state machine without I/O.
//!
//! The root has one link, to the head agent. A job goes through [`Stage`]s in order, and may leave
//! any of them for the last.

mod comm_spawn;
mod crashes;
mod failure_report;
mod finalized_ranks;
mod host_inventory;
mod input_and_files;
mod name_service;
mod pmix_requests;
mod queries;
mod rank_states;
pub(crate) mod root_cause;
mod silent_hosts;
mod slurm_step;
mod termination;
mod unfinalized_ranks;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use prun_pmix_server::Stage::NeverJoined;

use crate::relay::heartbeat::{Heartbeat, LONGEST_TICK, Silence};
use crate::spec::{Goal, Spec};
use crate::text::list;
use crate::wire::node_event::{NodeEvent, RankFailure};
use crate::wire::query::{Caller, Question, Reply};
use crate::wire::{Down, FIRST, Feed, JobEvent, JobId, Start, Up, WINDOW, chunk_cost};
use crate::{Event, Outcome, Phase, Plan, RankProcess, RankResult};
use comm_spawn::Spawns;
pub(crate) use failure_report::explain;
use failure_report::{Reason, Report};
use host_inventory::HostInventory;
use input_and_files::Feeds;
pub(crate) use input_and_files::Want;
use name_service::NameService;
use pmix_requests::Losses;
use queries::{Asker, Queries};
use rank_states::{RankStates, Terms};
use root_cause::RootCause;
pub(crate) use slurm_step::{CANCELLATION_LAG, may_be_slurms};

const PROGRESS: Duration = Duration::from_millis(250);

/// What the driver is to do.
#[derive(Debug)]
pub(crate) enum Action {
    Send(Down),
    Event(Event),
    Reply(Caller, Reply),
    /// The job is over: close the link, which ends every agent.
    HangUp,
}

enum Stage {
    Agents,
    /// The agents answer the doctor's questions, and start no rank.
    Check,
    /// A new pool's master has been told to open.
    Opening,
    Preload,
    Run,
    Over,
}

/// Why the root wakes up.
#[derive(Clone, Copy)]
enum Timer {
    Progress,
    Timeout,
    /// Ends a job that has failed.
    Stop,
    MissingRank,
    Unfinalized,
    GiveUp,
}

const TIMERS: [Timer; 6] = [
    Timer::Progress,
    Timer::Timeout,
    Timer::Stop,
    Timer::MissingRank,
    Timer::Unfinalized,
    Timer::GiveUp,
];

pub(crate) struct Root {
    spec: Spec,
    stage: Stage,
    plan: Option<Arc<Plan>>,
    progress: RankStates,
    feeds: Feeds,
    spawns: Spawns,
    names: NameService,
    losses: Losses,
    /// The ranks that have exited without finalising, and have not been blamed for it.
    unfinalized: Vec<RankFailure>,
    report: Report,
    queries: Queries,
    began: Instant,
    stopping: bool,
    /// Whether the owner has ordered SIGKILL, so that no output is waited for.
    killed: bool,
    /// The cost of the output for which the head has no new credit yet.
    untaken: usize,
    /// Whether that had filled the window at the last output or the last [`Timer::GiveUp`].
    is_held_back: bool,
    /// Whether Slurm is ending the job, and so decides how long that may take.
    cancelled: bool,
    timers: [Option<Instant>; TIMERS.len()],
    phase_start: Instant,
    /// Output that must not overtake the report of the bindings.
    held: Option<Vec<Event>>,
    /// The size of the ranks' terminals, if it has changed since the job was described.
    resized: Option<(u16, u16)>,
    heartbeat: Heartbeat,
    head: Silence,
    /// The length of the head's silence, from its end until the next message.
    head_back: Option<Duration>,
    actions: VecDeque<Action>,
}

impl Root {
    pub(crate) fn new(now: Instant, spec: Spec, start: Start) -> Self {
        let mut root = Self {
            stage: Stage::Agents,
            spawns: Spawns::new(HostInventory::new(spec.hosts().len())),
            names: NameService::default(),
            losses: Losses::default(),
            unfinalized: Vec::new(),
            plan: None,
            progress: RankStates::default(),
            feeds: Feeds::default(),
            report: Report::default(),
            queries: Queries::default(),
            began: now,
            stopping: false,
            killed: false,
            untaken: 0,
            is_held_back: false,
            cancelled: false,
            timers: Default::default(),
            phase_start: now,
            held: spec.job.report_bindings.then(Vec::new),
            resized: None,
            heartbeat: Heartbeat::new(now, spec.job.remote.liveness),
            head: Silence::default(),
            head_back: None,
            actions: [Action::Send(Down::Start(start))].into(),
            spec,
        };
        root.set(Timer::Progress, now, PROGRESS);
        if let Some(timeout) = root.spec.job.timeout {
            root.set(Timer::Timeout, now, timeout);
        }
        root
    }

    pub(crate) fn spec(&self) -> &Spec {
        &self.spec
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.report.has_failed()
    }

    /// Starts a timer, unless it is due sooner already.
    fn set(&mut self, timer: Timer, now: Instant, wait: Duration) {
        let slot = &mut self.timers[timer as usize];
        let due = crate::sys::poll::after(now, wait);
        *slot = Some(slot.map_or(due, |earlier| earlier.min(due)));
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.timers
            .into_iter()
            .flatten()
            .chain(self.queries.deadline())
            .chain(self.names.deadline())
            .chain(self.spawns.deadline())
            .chain(self.report.silences.deadline())
            .chain(self.losses.finalized.deadline())
            .fold(self.heartbeat.next(), Instant::min)
    }

    /// The next thing to do. Call it until it has nothing, after every input and deadline.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.heartbeat.tick(now) && !matches!(self.stage, Stage::Over) {
            self.watch_head(now);
        }
        self.tell_silences(now, false);
        for timer in TIMERS {
            let slot = &mut self.timers[timer as usize];
            if slot.take_if(|due| *due <= now).is_some() {
                self.handle_timer(now, timer);
            }
        }
        self.settle_queries(now);
        self.advance_spawns(now);
        self.announce_finalized(now);
        while let Some((asker, answer)) = self.names.poll(now) {
            self.answer(asker, answer);
        }
        self.actions.pop_front()
    }

    fn handle_timer(&mut self, now: Instant, timer: Timer) {
        match (timer, &self.stage) {
            (_, Stage::Over) => {}
            (Timer::Progress, Stage::Agents) => {
                let nodes = self.spawns.host_inventory.awaited();
                let awaited = nodes.map(|node| self.spec.host_name(node).into()).collect();
                let hosts = self.spec.hosts().len();
                self.tell(Event::Awaiting { hosts, awaited });
                self.set(Timer::Progress, now, PROGRESS);
            }
            (Timer::Progress, Stage::Run) if self.progress.all_started() => self.tell_notes(),
            (Timer::Progress, _) => {}
            (Timer::Timeout, Stage::Agents) if self.spec.goal == Goal::Check => {
                let awaited: Vec<_> = self.spawns.host_inventory.awaited().collect();
                self.give_up_on(now, awaited, self.spec.job.timeout.unwrap_or_default());
            }
            (Timer::Timeout, Stage::Check) => {}
            // With all ranks ended in time, only the reader of their output is slow.
            (Timer::Timeout, Stage::Run)
                if self.progress.all_ended() && !self.report.silences.any_now() =>
            {
                self.set(Timer::Timeout, now, LONGEST_TICK)
            }
            (Timer::Timeout, stage) => {
                let takes_stacks = self.spec.job.stacks_on_timeout && matches!(stage, Stage::Run);
                let running = self.progress.running();
                self.report.set(now, Reason::Timeout { running });
                if takes_stacks && !self.stopping {
                    self.start_query(now, Asker::Timeout, Question::Stacks { full: false });
                } else {
                    self.stop(now, libc::SIGTERM);
                }
            }
            (Timer::Stop, _) => self.stop(now, libc::SIGTERM),
            (Timer::MissingRank, _) if self.lacks_node() => self.stop(now, libc::SIGTERM),
            (Timer::MissingRank, _) => match self.progress.missing_rank() {
                // A parent in `MPI_Comm_spawn` takes no event.
                Some(proc) if proc.job > 0 || !self.spec.job.keep_going => {
                    self.fail(now, Reason::NeverJoined(proc, self.progress.exit_of(proc)))
                }
                Some(_) => {
                    for (proc, exit) in self.progress.take_missing_ranks() {
                        self.lose(proc, exit, NeverJoined);
                    }
                }
                None => {}
            },
            (Timer::Unfinalized, _) => self.handle_unfinalized_delay(now),
            (Timer::GiveUp, _) if !self.killed && (self.progress.all_ended() || self.cancelled) => {
            }
            // What a host has yet to say may be waiting for the reader.
            (Timer::GiveUp, _) if !self.killed && self.is_held_back => {
                self.is_held_back = self.untaken >= WINDOW;
                self.set(Timer::GiveUp, now, LONGEST_TICK)
            }
            (Timer::GiveUp, _) => {
                self.report.unanswered = self.progress.unended().collect();
                self.finish(now);
            }
        }
    }

    fn send(&mut self, message: Down) {
        self.actions.push_back(Action::Send(message));
    }

    fn tell(&mut self, event: Event) {
        self.actions.push_back(Action::Event(event));
    }

    fn end_phase(&mut self, now: Instant, phase: Phase) {
        let took = now.saturating_duration_since(std::mem::replace(&mut self.phase_start, now));

        self.tell(Event::Phase { phase, took });
    }

    /// Bytes came from the head.
    pub(crate) fn handle_heard(&mut self) {
        self.head_back = self.head.heard().or(self.head_back);
    }

    pub(crate) fn handle_up(&mut self, now: Instant, message: Up) {
        if let Some(length) = self.head_back.take() {
            self.handle_event(now, NodeEvent::Back(self.spec.head(), length));
        }
        match message {
            _ if matches!(self.stage, Stage::Over) => {}
            Up::Events(all) => all.into_iter().for_each(|it| self.handle_event(now, it)),
            Up::Output(chunk) if self.progress.has_rank(chunk.proc) => {
                self.untaken += chunk_cost(chunk.bytes.len());
                self.is_held_back = self.untaken >= WINDOW;
                self.postpone_giving_up(now);
                let event = Event::Output {
                    job: chunk.proc.job,
                    rank: chunk.proc.rank,
                    stream: chunk.stream,
                    bytes: chunk.bytes.into_vec(),
                };
                match &mut self.held {
                    Some(held) => held.push(event),
                    None => self.tell(event),
                }
            }
            // A further launch was on its way.
            Up::Done(launches) if launches < self.progress.launches() => {}
            Up::Done(_) if matches!(self.stage, Stage::Run) => self.finish(now),
            Up::Bye if matches!(self.stage, Stage::Opening) => self.finish(now),
            Up::Closed(why) => self.handle_lost(now, why),
            Up::Congested => self.postpone_giving_up(now),
            Up::Ping => {}
            _ => self.handle_lost(now, "a daemon sent an unexpected message".into()),
        }
    }

    fn handle_event(&mut self, now: Instant, event: NodeEvent) {
        match (event, &mut self.stage) {
            (_, Stage::Over) => {}
            (NodeEvent::Ready { topology, nodes }, _) => {
                for host_error in self.spawns.host_inventory.add(&topology, nodes) {
                    self.handle_host_error(now, host_error);
                }
                self.place_if_all_reported(now);
            }
            (NodeEvent::HostError(host_error), _) => self.handle_host_error(now, *host_error),
            (NodeEvent::Taken { nodes, more }, _) => self.feeds.taken(nodes, more),
            (NodeEvent::SrunSaid(said), _) => self.handle_srun_said(now, said),
            (NodeEvent::Silent(node, length), _) => {
                self.report.silences.handle_silent(now, node, length)
            }
            (NodeEvent::Back(node, length), _) => {
                self.report.silences.handle_back(now, node, length)
            }
            (NodeEvent::Busy, _) => self.postpone_giving_up(now),
            (NodeEvent::Cancelled, stage) => {
                let running = matches!(stage, Stage::Run);
                match self.spec.tasks {
                    Some(_) => self.handle_step_cancelled(now),
                    None => self.report.cancelled(now),
                }
                self.cancelled = true;
                if !running {
                    self.finish(now);
                }
            }
            (NodeEvent::Log(node, line), _) => {
                tracing::info!("{} to {line}", self.spawns.host_name(&self.spec, node))
            }
            (NodeEvent::Note(node, note), _) => {
                // Equal notes of other nodes may follow, and are shown with this one.
                self.progress.add_note(node, note);
                self.set(Timer::Progress, now, PROGRESS);
            }
            (NodeEvent::Started(node, ranks), Stage::Run) => {
                let was_last = self.progress.started(node, *ranks);
                if let Some(window) = self.resized.filter(|_| was_last) {
                    self.handle_resize(window);
                }
                if was_last && self.progress.launches() == 1 {
                    self.all_started(now);
                }
            }
            (NodeEvent::Ended(node), Stage::Run) => {
                let was_last = self.progress.ended(node);
                if was_last {
                    self.end_phase(now, Phase::Run);
                    let succeeded = !self.report.has_failed();
                    let status = self.progress.job(FIRST).map_or(0, |job| job.status);
                    self.send(Down::JobEvent(JobEvent::AllEnded { succeeded, status }));
                }
            }
            (NodeEvent::Failed(failure), Stage::Run) if self.progress.has_rank(failure.proc) => {
                if let Some(failure) = self.sift_unfinalized(now, *failure) {
                    self.handle_failure(now, failure);
                }
            }
            (NodeEvent::Crashed(proc, crash), Stage::Run) if self.progress.has_rank(proc) => {
                let has_failed = self.report.has_failed();
                self.report.crashes.add(proc, *crash, has_failed);
            }
            (NodeEvent::Asked(asker, request), Stage::Run) => {
                self.handle_request(now, asker, *request)
            }
            (NodeEvent::Present(node), _) => self.spawns.handle_presence(&[node], true),
            (NodeEvent::Left(nodes), _) => self.spawns.handle_presence(&nodes, false),
            (NodeEvent::Introduced(node, job), _) => self.spawns.handle_introduced(node, job),
            (NodeEvent::Exited { proc, exit, stage }, Stage::Run) => {
                tracing::debug!("rank {proc} {exit}");
                if self.report.root_cause.add_exit(proc) {
                    self.set(Timer::Stop, now, Duration::ZERO);
                }
                // A task that is not in MPI is Slurm's affair, and fails without a report of ours.
                if self.spec.tasks.is_some() && stage != prun_pmix_server::Stage::Joined {
                    self.tell_crash(Some(proc));
                }
                self.handle_exit(proc, exit, stage);
                self.watch_for_missing_rank(now);
            }
            (NodeEvent::Used(proc, usage), _) => self.progress.used(proc, usage),
            (NodeEvent::Answer(answer), _) => self.queries.add_answer(*answer),
            (NodeEvent::Question(node, caller, question), _) => {
                self.take_question(now, Asker::OnNode(node, caller), *question)
            }
            (NodeEvent::Wired(change), Stage::Run) => {
                self.progress.wired(change);
                self.tell_losses(true);
                self.watch_for_missing_rank(now);
            }
            _ => {}
        }
    }

    fn place_if_all_reported(&mut self, now: Instant) {
        let host_inventory = &self.spawns.host_inventory;
        if !matches!(self.stage, Stage::Agents) || !host_inventory.is_complete() {
            return;
        }
        if self.spec.goal == Goal::Check {
            if !host_inventory.has_answer(self.spec.head()) {
                return;
            }
            self.stage = Stage::Check;
            return self.end_phase(now, Phase::Agents);
        }
        let Some((inventories, networks)) =
            host_inventory.all().filter(|_| !self.report.has_failed())
        else {
            return self.finish(now);
        };
        self.end_phase(now, Phase::Agents);
        if self.spec.goal == Goal::Pool {
            self.stage = Stage::Opening;
            return match self.spec.request.place(&inventories) {
                Ok(placement) => self.send(Down::OpenPool(
                    placement.hosts.iter().map(|it| it.slots).collect(),
                )),
                Err(error) => self.handle_error(now, crate::Failure::request(error)),
            };
        }
        // Placing is the root's one slow step. This clock is read only to report the phases.
        let placing = Instant::now();
        let plan = match Plan::new(&self.spec, &inventories, Some(&networks)) {
            Ok(plan) => Arc::new(plan),
            Err(failure) => return self.handle_error(now, failure),
        };
        self.stage = Stage::Preload;
        self.feeds = Feeds::new(&self.spec, &plan);
        self.plan = Some(plan.clone());

        self.end_phase(now + placing.elapsed(), Phase::Placement);
        self.tell(Event::Placed(plan.clone()));
        plan.notes()
            .iter()
            .for_each(|note| self.tell(Event::Note(note.clone())));
        match self.spec.goal {
            Goal::Run if self.spec.files.is_empty() => self.launch(),
            Goal::Run => {}
            _ => self.finish(now),
        }
    }

    fn launch(&mut self) {
        if let Some(plan) = self.plan.clone() {
            self.stage = Stage::Run;
            let terms = Terms {
                awaited: true,
                cpus_per_rank: plan.cpus_per_rank(),
                ..Terms::default()
            };
            self.progress.lists_never_joined = self.spec.job.keep_going;
            self.progress.begin(&plan, terms);
            self.send(Down::Launch(plan.launch(FIRST)));
        }
    }

    fn all_started(&mut self, now: Instant) {
        self.end_phase(now, Phase::Spawn);
        if let Some(plan) = &self.plan
            && let Some(bindings) = self.progress.take_bindings(plan)
        {
            self.tell(Event::Bound(bindings));
        }
        if self.spec.job.report_processes && !self.stopping {
            self.tell(Event::Started(self.processes(FIRST)));
        }
        self.release();
        if self.spec.job.stop_on_exec && !self.stopping {
            let note = "every rank is stopped; `prunctl ps` shows their processes, and `prunctl signal CONT` lets them run";
            self.tell(Event::Note(note.into()));
        }
    }

    /// What the nodes have noted, each line with the hosts that said it.
    fn take_notes(&mut self) -> Vec<String> {
        let notes = self.progress.take_notes().into_iter();
        let name = |node| self.spawns.host_name(&self.spec, node);
        notes
            .map(|(note, nodes)| format!("{}: {note}", list(nodes.into_iter().map(name))))
            .collect()
    }

    fn tell_notes(&mut self) {
        for note in self.take_notes() {
            self.tell(Event::Note(note));
        }
    }

    /// Passes on what waited for all ranks to start.
    fn release(&mut self) {
        self.tell_notes();
        self.actions
            .extend(self.held.take().into_iter().flatten().map(Action::Event));
    }

    /// The bulk data that the driver should read next, if any.
    pub(crate) fn want(&self) -> Option<Want> {
        match self.stage {
            Stage::Preload => self.feeds.next_file(),
            Stage::Run if !self.stopping => self.feeds.next_input(),
            _ => None,
        }
    }

    /// The next block of what is [wanted](Self::want); an empty one is its end.
    pub(crate) fn handle_block(&mut self, now: Instant, want: Want, block: Vec<u8>) {
        let feed = match want {
            Want::Input => Feed::Input(block.into()),
            Want::File(index) => Feed::File(index, block.into()),
            Want::Launch => {
                self.end_phase(now, Phase::Preload);
                return self.launch();
            }
        };
        self.actions.extend(self.feeds.send(feed).map(Action::Send));
    }

    /// The owner has taken output of this cost.
    pub(crate) fn handle_taken(&mut self, cost: usize) {
        self.untaken = self.untaken.saturating_sub(cost);
        self.send(Down::Credit(cost as u32));
    }

    pub(crate) fn handle_signal(&mut self, signal: i32) {
        if matches!(self.stage, Stage::Run) {
            self.send(Down::Signal(signal));
        }
    }

    pub(crate) fn handle_resize(&mut self, window: (u16, u16)) {
        self.resized = Some(window);
        if matches!(self.stage, Stage::Run) && self.progress.all_started() {
            self.send(Down::JobEvent(JobEvent::Resize(window)));
        }
    }

    /// Every rank so far, in order.
    fn results(&self) -> Vec<RankResult> {
        self.progress.results(&self.spawns.host_names(&self.spec))
    }

    /// The processes of one job's ranks, in order.
    fn processes(&self, job: JobId) -> Vec<RankProcess> {
        (self.progress).processes(job, &self.spawns.host_names(&self.spec))
    }

    /// How the job ended, once the head has; and the event for that last phase.
    pub(crate) fn conclude(mut self, now: Instant) -> (Event, Outcome) {
        let tolerated = self.conclude_step();
        let names = self.spawns.host_names(&self.spec);
        let node_of = |proc| self.progress.node_of(proc);
        let outcome = Outcome {
            ranks: self.progress.results(&names),
            lost_hosts: self.report.lost_hosts(&self.spec),
            failure: self.report.write(&self.spec, &names, node_of),
            lost_ranks: !self.progress.all_ended(),
            tolerated,
        };
        let phase = Phase::Cleanup;
        let took = now.saturating_duration_since(self.phase_start);
        (Event::Phase { phase, took }, outcome)
    }
}
