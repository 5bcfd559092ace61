//! This node's own part of a job, which the relay sees as one more port.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use prun_pmix_server::Stage;

use super::echoes::Cancellation;
use super::folders::Folders;
use super::input::Inputs;
use super::output::{Outputs, PipeId};
use super::program::Snag;
use super::ranks::Ranks;
use super::starter::{self, Site, Starter};
use super::wire_up::{Demand, WireUp};
use super::{cannot, preload, survey};
use crate::inspect::lookout::{Lookout, Subject};
use crate::inspect::messages::Answer;
use crate::sys::poll::Wait;
use crate::variables::Table;
use crate::wire::launch::{InputRoute, Introduction, JobInfo, Launch};
use crate::wire::news::{Cause, News, RankFailure, Step};
use crate::wire::{Down, FIRST, Feed, Node, Proc, Settings, Start, Tidings, Up};
use crate::{Exit, Usage};

/// How long ranks are started for before the agent looks at its links again.
const SLICE: Duration = Duration::from_millis(5);
/// How long what the ranks left in the background (a `tee`, say) may go on writing after them.
const AFTERMATH: Duration = Duration::from_secs(1);
/// Until it has written this much, that time starts again whenever a slow reader holds it back.
const AFTERMATH_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Output,
    Input,
    WireUp,
}

pub(super) struct Local {
    site: Site,
    /// Until the host has been surveyed.
    settings: Option<Arc<Settings>>,
    spare_port: Option<OwnedFd>,
    wire_up: Option<WireUp>,
    starters: VecDeque<Starter>,
    ranks: Ranks,
    inputs: Inputs,
    outputs: Outputs,
    lookout: Lookout,
    news: Vec<News>,
    messages: VecDeque<Up>,
    launches: u32,
    /// How many launches the parent knows to have ended, and to have no more output.
    ended: u32,
    done: u32,
    aftermath: Option<Instant>,
    output_at_end: u64,
    out_of_memory_kills: Option<u64>,
    cancellation: Cancellation,
    /// Whether the root sends this node files or input, and so waits for its answers.
    is_fed: bool,
    /// Whether the root counts on it for spawned jobs.
    stays: bool,
    /// Whether a rank has ended without the time to tidy up.
    any_cut_short: bool,
}

impl Local {
    pub(super) fn new(
        start: &Start,
        folders: Folders,
        input: Option<OwnedFd>,
        in_step: bool,
    ) -> io::Result<Self> {
        let site = Site {
            node: start.node,
            head: start.head,
            inherits: start.head || in_step,
            folders,
            environment: survey::own_environment(),
            prefix: start.settings.remote.prefix.clone(),
            input,
            null: File::open("/dev/null").map_err(|error| cannot("open /dev/null", error))?,
            open_files: starter::raise_open_files(),
        };
        // An agent keeps these settings for its libraries. Its ranks start from the table above.
        std::mem::forget(survey::prepare_process(start.settings.devices));
        Ok(Self {
            site,
            settings: (!start.surveyed).then(|| start.settings.clone()),
            spare_port: None,
            wire_up: None,
            starters: VecDeque::new(),
            ranks: Ranks::new(in_step),
            inputs: Inputs::default(),
            outputs: Outputs::new()?,
            lookout: Lookout::default(),
            news: Vec::new(),
            messages: VecDeque::new(),
            launches: 0,
            ended: 0,
            done: 0,
            aftermath: None,
            output_at_end: 0,
            out_of_memory_kills: None,
            cancellation: Cancellation::default(),
            is_fed: false,
            stays: false,
            any_cut_short: false,
        })
    }

    pub(super) fn node(&self) -> Node {
        self.site.node
    }

    pub(super) fn environment(&self) -> &Table {
        &self.site.environment
    }

    pub(super) fn report(&mut self, news: News) {
        self.news.push(news);
    }

    /// Whether no other node can need this one once its ranks have ended. They may need its PMIx
    /// data, the files that it put in a shared directory, or its word that it has taken input.
    pub(super) fn is_spent(&self) -> bool {
        !self.is_fed && !self.stays && !self.wire_up.as_ref().is_some_and(WireUp::was_used)
    }

    /// The next message for the relay. The end of a launch comes after all its news and output.
    pub(super) fn poll(&mut self) -> Option<Up> {
        if !self.news.is_empty() {
            return Some(Up::News(std::mem::take(&mut self.news)));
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
        wait.until((!self.starters.is_empty()).then(Instant::now));
        wait.until(self.outputs.deadline());
        wait.until(self.ranks.deadline());
        wait.until(self.aftermath);
        wait.until(self.lookout.deadline());
    }

    pub(super) fn handle_ready(&mut self, now: Instant, source: Source, buffer: &mut [u8]) {
        match source {
            Source::Output => self.outputs.read_ready(now, buffer),
            Source::WireUp => self.wire_up.iter().for_each(WireUp::silence_bell),
            Source::Input => {}
        }
    }

    pub(super) fn handle_down(&mut self, now: Instant, message: Down) {
        match message {
            Down::Launch(launch) => {
                self.launches += 1;
                self.stays |= launch.id != FIRST;
                self.is_fed |= matches!(launch.job.input, InputRoute::Fed(_));
                self.outputs.set_discarding(false);
                match self.prepare(launch) {
                    Ok(starter) => self.starters.push_back(starter),
                    Err(snag) => self.finish_start(None, Some(snag)),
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
                self.report(match preload::append(&self.site.folders, index, &block) {
                    Ok(()) => News::Taken {
                        nodes: 1,
                        more: true,
                    },
                    Err(error) => {
                        let what = format!("write in {}", self.site.folders.temp.display());
                        News::trouble(self.node(), Step::Preload, cannot(&what, error).to_string())
                    }
                });
            }
            Down::Signal(signal) => {
                // Every rank is to get it.
                while !self.starters.is_empty() {
                    self.start_one();
                }
                self.ranks.signal(now, signal);
            }
            Down::Stop { signal, grace } => {
                while self.starters.pop_front().is_some() {
                    self.finish_start(None, None);
                }
                self.ranks.stop(now, signal, grace);
            }
            Down::Examine(question) => {
                self.report(super::examination::answer(&self.site, question))
            }
            Down::Ask(id, question) => self.lookout.ask(now, id, question, self.subjects()),
            Down::RollCall => {
                self.stays = true;
                self.report(News::Present(self.node()));
            }
            Down::Introduce(_, introduction) => self.introduce(introduction),
            Down::Tidings(Tidings::Signal(signal, targets)) => {
                while !self.starters.is_empty() {
                    self.start_one();
                }
                self.ranks.signal_chosen(signal, &targets);
            }
            Down::FenceDone { .. } | Down::Mail(_) | Down::Tidings(_) => {
                if let Some(wire_up) = &mut self.wire_up {
                    wire_up.handle_down(message);
                }
            }
            Down::Credit(credit) => self.outputs.add_credit(credit),
            Down::Start(_) | Down::Recruit { .. } | Down::Ping => {}
        }
    }

    /// The running ranks, for those who look at them.
    fn subjects(&self) -> Vec<Subject> {
        let wire_up = self.wire_up.as_ref();
        let in_fence = wire_up.map(WireUp::in_fence).unwrap_or_default();
        self.ranks
            .running()
            .map(|rank| Subject {
                proc: rank.proc,
                pid: rank.pid,
                joined: wire_up.is_some_and(|wire_up| wire_up.has_joined(rank.proc)),
                in_fence: in_fence.contains(&rank.proc),
            })
            .collect()
    }

    /// Starts the server, unless it runs.
    fn serve(&mut self, job: &JobInfo) -> Result<(&mut WireUp, &Site, &mut Vec<News>), Snag> {
        // The survey changes the environment, which is unsound once the server's threads run.
        self.settings = None;

        let given = job
            .forwarded
            .iter()
            .chain(&job.set)
            .map(|(name, value)| (name, value));
        let libpmix = self
            .site
            .environment
            .iter()
            .chain(given)
            .rfind(|(name, _)| *name == "PRUN_LIBPMIX");
        let libpmix = libpmix
            .filter(|(_, path)| !path.is_empty())
            .map(|(_, path)| path.into());
        let wire_up = match &mut self.wire_up {
            Some(wire_up) => wire_up,
            none => none.insert(
                WireUp::start(self.site.node, &self.site.folders, libpmix)
                    .map_err(|error| (Step::WireUp, error.to_string()))?,
            ),
        };
        Ok((wire_up, &self.site, &mut self.news))
    }

    fn prepare(&mut self, launch: Launch) -> Result<Starter, Snag> {
        let (wire_up, site, news) = self.serve(&launch.job)?;
        Starter::new(launch, site, wire_up, news)
    }

    fn introduce(&mut self, introduction: Introduction) {
        let (node, id) = (self.node(), introduction.id);
        let known = self.serve(&introduction.job).and_then(|(wire_up, ..)| {
            wire_up
                .introduce(introduction)
                .map_err(|error| (Step::WireUp, error.to_string()))
        });
        self.report(match known {
            Ok(()) => News::Introduced(node, id),
            Err((step, detail)) => News::trouble(node, step, detail),
        });
    }

    fn start_one(&mut self) {
        let (Some(starter), Some(wire_up)) = (self.starters.front_mut(), &self.wire_up) else {
            return;
        };
        let snag = match starter.start_next(
            &mut self.site,
            wire_up,
            &mut self.inputs,
            &mut self.outputs,
        ) {
            Ok(Some(rank)) => return self.ranks.add(rank),
            Ok(None) => None,
            Err(snag) => Some(snag),
        };
        let starter = self.starters.pop_front();
        self.finish_start(starter, snag);
    }

    fn finish_start(&mut self, starter: Option<Starter>, snag: Option<Snag>) {
        let node = self.node();
        self.news
            .extend(snag.map(|(step, detail)| News::trouble(node, step, detail)));
        self.report(News::Started {
            node,
            cpus: starter.map(Starter::into_applied).unwrap_or_default(),
        });
    }

    /// Does what is due.
    pub(super) fn advance(&mut self, buffer: &mut [u8]) {
        if let Some(settings) = self.settings.take() {
            let (news, socket) = survey::survey(self.node(), &settings, &self.site.environment);
            self.spare_port = socket;
            self.report(news);
        }
        let slice = Instant::now() + SLICE;
        while !self.starters.is_empty() && Instant::now() < slice {
            self.start_one();
        }
        // Only now, while the first ranks load.
        if self.out_of_memory_kills.is_none() && self.ranks.any_running() {
            self.out_of_memory_kills = Some(survey::out_of_memory_kills());
        }
        let now = Instant::now();
        if self.starters.is_empty() {
            self.news.extend(self.inputs.advance());
        }
        self.serve_demands(now, buffer);
        self.outputs.advance(now, buffer);
        self.ranks.advance(now);
        while let Some((id, findings)) = self.lookout.poll(now, &self.site.environment) {
            let node = self.node();
            self.report(News::Answer(Box::new(Answer { id, node, findings })));
        }
        if self.done < self.launches && self.starters.is_empty() && !self.ranks.any_running() {
            self.wind_up(now, buffer);
        }
    }

    fn wind_up(&mut self, now: Instant, buffer: &mut [u8]) {
        let aftermath = self.aftermath.take();
        if self.ranks.in_grace() {
            return;
        }
        if std::mem::replace(&mut self.ended, self.launches) < self.launches {
            self.report(News::Ended(self.node()));
            self.output_at_end = self.outputs.passed_on();
        }
        if !self.ranks.is_ending() && !self.outputs.all_closed() {
            if self.outputs.is_held_back()
                && self.outputs.passed_on() - self.output_at_end < AFTERMATH_BYTES
            {
                return;
            }
            self.aftermath = Some(aftermath.unwrap_or(now + AFTERMATH)).filter(|&end| now < end);
            if self.aftermath.is_some() {
                return;
            }
        }
        self.outputs.drain_all(now, buffer);
        self.outputs.set_discarding(true);
        self.done = self.launches;
        self.messages.push_back(Up::Done(self.done));
    }

    fn serve_demands(&mut self, now: Instant, buffer: &mut [u8]) {
        while let Some(demand) = self.wire_up.as_mut().and_then(WireUp::poll) {
            match demand {
                Demand::Send(message) => self.messages.push_back(message),
                Demand::Log(proc, text) => {
                    if let Some(rank) = self.ranks.find(proc) {
                        self.outputs.inject(rank.stderr, text);
                    }
                }
                Demand::Remove(paths) => paths
                    .iter()
                    .for_each(|path| self.site.folders.note(path, false)),
                Demand::Abort {
                    proc,
                    code,
                    message,
                } => {
                    let rank = self.ranks.find(proc).map(|rank| (rank.pid, rank.stderr));
                    self.fail(now, proc, rank, Cause::Abort { code, message }, buffer);
                }
            }
        }
    }

    fn fail(
        &mut self,
        now: Instant,
        proc: Proc,
        rank: Option<(Pid, PipeId)>,
        cause: Cause,
        buffer: &mut [u8],
    ) {
        let last_words = rank
            .map(|(_, pipe)| self.outputs.last_words(now, pipe, buffer))
            .unwrap_or_default()
            .into();
        let pid = rank.map_or(0, |(pid, _)| pid.as_raw());
        self.report(News::Failed(Box::new(RankFailure {
            proc,
            pid,
            cause,
            last_words,
        })));
    }

    /// A child that is no login has ended.
    pub(super) fn handle_exit(
        &mut self,
        now: Instant,
        pid: Pid,
        exit: Exit,
        used: &libc::rusage,
        buffer: &mut [u8],
    ) {
        self.lookout.handle_exit(pid);
        let Some((proc, wire_up)) = self.ranks.proc_of(pid).zip(self.wire_up.as_mut()) else {
            return;
        };
        let stage = wire_up.rank_exited(proc);
        self.any_cut_short |= exit != Exit::Code(0) || stage == Stage::Joined;
        // An abort that it asked for is the cause, and must be heard first.
        self.serve_demands(now, buffer);
        let rank = self.ranks.remove(pid);
        if let Some(since) = rank.as_ref().and_then(|rank| rank.measured_since) {
            self.report(News::Used(proc, Usage::new(since.elapsed(), used).into()));
        }
        let rank = rank.map(|rank| (rank.pid, rank.stderr));
        self.inputs.close(proc);
        let cause = match exit {
            _ if self.ranks.is_ending() => None,
            Exit::Code(0) => (stage == Stage::Joined).then_some(Cause::Unfinalized),
            // A wrapper script passes on the SIGKILL of its program as a status.
            _ if exit.status() == 137
                && self
                    .out_of_memory_kills
                    .is_some_and(|before| survey::out_of_memory_kills() > before) =>
            {
                Some(Cause::OutOfMemory)
            }
            _ => Some(Cause::Exit(exit)),
        };
        if let Some(cause) = cause {
            self.fail(now, proc, rank, cause, buffer);
        }
        self.report(News::Exited { proc, exit, stage });
    }

    /// Slurm sent a signal to this node's task, or to every process here.
    pub(super) fn handle_slurm_signal(&mut self, now: Instant, signal: i32, to_all: bool) {
        if self.cancellation.is_shown_by(now, signal) {
            self.ranks.leave_to_slurm();
            self.report(News::Cancelled);
        }
        self.ranks.handle_slurm_signal(now, signal, to_all);
    }

    /// Whether processes are left that were told to end, and still have time to.
    pub(super) fn in_grace(&mut self) -> bool {
        self.ranks.in_grace()
    }

    pub(super) fn remove_files(self) {
        drop(self.wire_up);
        if self.any_cut_short || self.ranks.any_running() {
            self.site.folders.remove_segments();
        }
        self.site.folders.remove();
    }
}
