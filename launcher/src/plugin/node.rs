//! A node's agent under the plugin: it serves the tasks that slurmstepd starts.
//!
//! slurmstepd waits for it after each task's end, so its last words are said before Slurm kills it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{self, Pid};
use prun_pmix_server::Stage;
use serde_bytes::ByteBuf;

use super::bind;
use super::door::{Door, Knock, Step, Task};
use super::messages::{BAD_REQUEST, GRACE, Hello, Options, Order, Report};
use super::record::{self, Kind, NOTE_FD, OWN_FAILURE};
use crate::Exit;
use crate::accelerate::{self, Layer};
use crate::agent::folders::Folders;
use crate::agent::wire_up::{Demand, WireUp};
use crate::agent::{sent_by_slurm, signal_fd, survey};
use crate::sys::{self, poll::Wait, reap};
use crate::variables::{self, Table};
use crate::wire::launch::{JobInfo, Layout};
use crate::wire::link::{Link, READ_SIZE};
use crate::wire::news::{Cause, News, RankFailure};
use crate::wire::secret::Proving;
use crate::wire::{Down, JobId, Mail, Node, PROTOCOL, Proc, Tidings, Up, gate, is_among};

/// How long the root gets to answer the call, unless the site allows the whole start less.
const CALLING: Duration = Duration::from_secs(60);
/// How long the root gets to take the farewell. slurmstepd waits a little longer.
const PARTING: Duration = Duration::from_secs(8);
/// How long killed processes get to let go of their shared memory.
const DYING: Duration = Duration::from_millis(500);
/// Stands for the root in the fetches whose answers it is to keep.
const HEIR: Node = Node::MAX;

#[derive(Clone, Copy)]
enum Source {
    Door,
    Root,
    Signals,
    WireUp,
}

/// The agent's last duty, from its last task's end.
struct Parting {
    deadline: Instant,
    asked: BTreeMap<u64, ByteBuf>,
    /// Until it has been sent.
    legacy: Option<Vec<(ByteBuf, ByteBuf)>>,
}

struct Agent {
    door: Door,
    signals: SignalFd,
    folders: Folders,
    /// As the first task told it.
    step: Box<Step>,
    /// In rank order, once all have come.
    tasks: Vec<Task>,
    ended: usize,
    root: Option<Link>,
    /// Until the root has proved itself.
    calling: Option<(Proving, Instant)>,
    /// From the root's welcome until all tasks have come.
    options: Option<Options>,
    node: Node,
    layout: Layout,
    layer: Option<Layer>,
    wire_up: Option<WireUp>,
    any_joined: bool,
    any_outsider: bool,
    /// What tasks that have not started are told, once the step has failed.
    refusal: Option<(&'static str, String)>,
    /// The process group that Slurm made for the tasks. With `--pty` there is none.
    group: Option<Pid>,
    /// Whether the tasks have been told to end.
    stopped: bool,
    /// Whether a task has left a program in MPI, which may live on and hold srun's output open.
    any_unfinalized: bool,
    kill_deadline: Option<Instant>,
    parting: Option<Parting>,
}

pub(super) fn run() -> io::Result<()> {
    let _ = prctl::set_name(c"prun-agent");
    let mut note = File::from(sys::inherited(NOTE_FD)?);
    let door = Door(sys::inherited(0)?.into());
    let Knock::Task(Some((first, step))) = door.next() else {
        return Err(io::Error::other(
            "Slurm's description of a task makes no sense",
        ));
    };
    let signals = signal_fd(Signal::SIGTERM.into())?;
    let folders = Folders::choose()?;
    let _ = note.write_all(&record::encode("folders", [&folders.temp, &folders.shm]));
    folders.make()?;
    // It is one task's, and srun waits until it is closed.
    let _ = File::open("/dev/null").map(unistd::dup2_stderr);
    let (root, proving) = gate::call(step.root, &step.secret).ok().unzip();
    let mut agent = Agent {
        door,
        signals,
        folders,
        tasks: vec![first],
        ended: 0,
        calling: proving.map(|proving| (proving, Instant::now() + CALLING.min(step.timeout))),
        step,
        root,
        options: None,
        node: 0,
        layout: Layout::default(),
        layer: None,
        wire_up: None,
        any_joined: false,
        any_outsider: false,
        refusal: None,
        group: None,
        stopped: false,
        any_unfinalized: false,
        kill_deadline: None,
        parting: None,
    };
    if agent.root.is_none() {
        agent.lose_root();
    }
    agent.serve();
    if agent.stopped || agent.any_unfinalized {
        agent.kill_stragglers();
        agent.folders.remove_segments();
    }
    drop(agent.wire_up);
    agent.folders.remove();
    note.set_len(0)?;
    agent.door.release();
    Ok(())
}

/// Removes the files of an agent that Slurm has killed.
pub(super) fn sweep() -> io::Result<()> {
    let mut note = File::from(sys::inherited(0)?);
    note.rewind()?;
    if let [temp, shm] = &record::read(note)?.1[..] {
        let folders = Folders {
            temp: temp.into(),
            shm: shm.into(),
        };
        folders.remove_segments();
        folders.remove();
    }
    Ok(())
}

impl Agent {
    fn serve(&mut self) {
        let mut buffer = vec![0; READ_SIZE];
        while self.advance(Instant::now()) {
            let mut wait = Wait::new();
            // First, so that the root knows why the tasks are ending.
            wait.readable(&self.signals, Source::Signals);
            wait.readable(&self.door, Source::Door);
            if let Some(root) = &mut self.root {
                root.flush();
                root.watch(&mut wait, Source::Root);
            }
            if let Some(wire_up) = &self.wire_up {
                wait.readable(wire_up.bell(), Source::WireUp);
            }
            wait.until(self.calling.as_ref().map(|(_, deadline)| *deadline));
            wait.until(self.parting.as_ref().map(|parting| parting.deadline));
            wait.until(self.kill_deadline);
            for source in wait.run() {
                match source {
                    Source::Door => match self.door.next() {
                        Knock::Task(task) => self.tasks.extend(task.map(|(task, _)| task)),
                        Knock::Ended(local_id, exit) => self.task_ended(local_id, exit),
                        Knock::Closed => return,
                    },
                    Source::Root if self.read_root(&mut buffer).is_some() => {}
                    Source::Root => self.lose_root(),
                    Source::Signals => {
                        if let Ok(Some(info)) = self.signals.read_signal()
                            && sent_by_slurm(&info)
                        {
                            self.report(Report::Terminated);
                        }
                    }
                    Source::WireUp => self.wire_up.iter().for_each(WireUp::silence_bell),
                }
            }
        }
    }

    /// Does what is due, and says whether there is more to wait for.
    fn advance(&mut self, now: Instant) -> bool {
        if self
            .calling
            .as_ref()
            .is_some_and(|(_, deadline)| now >= *deadline)
        {
            self.lose_root();
        }
        if let Some((kind, field)) = &self.refusal {
            self.tasks
                .iter_mut()
                .for_each(|task| task.refuse(kind, field));
        } else if let Some(options) = self
            .options
            .take_if(|_| self.tasks.len() == self.step.local_size)
        {
            self.greet(&options);
        }
        self.serve_demands();
        // Without the root no fence can end. Tasks that do not use us lose nothing by it.
        if self.root.is_none() && self.any_joined && self.parting.is_none() {
            self.stop_tasks();
        }
        if self
            .kill_deadline
            .take_if(|deadline| now >= *deadline)
            .is_some()
        {
            self.signal_tasks(Signal::SIGKILL);
        }
        let Some(parting) = &mut self.parting else {
            return true;
        };
        let in_time = now < parting.deadline;
        if let Some(legacy) = parting.legacy.take_if(|_| parting.asked.is_empty()) {
            self.report(Report::Farewell(legacy));
        }
        in_time && self.root.is_some()
    }

    fn report(&mut self, report: Report) {
        if let Some(root) = self.root.as_mut().filter(|_| self.calling.is_none()) {
            root.send(&report);
        }
    }

    /// Ends the step. The root says why and answers with a stop, unless it has yet to be reached.
    fn trouble(&mut self, status: u8, detail: String) {
        self.options = None;
        if self.calling.is_some() {
            self.refusal.get_or_insert((Kind::CUT_OFF, detail));
        } else {
            self.report(Report::Trouble {
                host: self.step.host.clone(),
                status,
                detail,
            });
        }
    }

    fn lose_root(&mut self) {
        (self.root, self.calling) = (None, None);
        let why = format!(
            "cannot reach prun beside srun, at {}; if a firewall is in the way, name open ports with ports= in plugstack.conf",
            self.step.root
        );
        self.refusal.get_or_insert((Kind::CUT_OFF, why));
    }

    /// `None` if the link is of no more use.
    fn read_root(&mut self, buffer: &mut [u8]) -> Option<()> {
        let root = self.root.as_mut()?;
        let mut bytes = root.read(buffer).ok()?;
        if let Some((proving, _)) = &mut self.calling {
            root.send_bytes(proving.feed(&mut bytes).ok()?.into());
            self.calling.take_if(|(proving, _)| proving.wanted() == 0);
        }
        for order in root.decode(bytes) {
            match order.ok()? {
                Order::Welcome { protocol, options } if protocol == PROTOCOL => {
                    self.options = Some(options)
                }
                Order::Welcome { protocol, .. } => {
                    self.refusal = Some((
                        Kind::CUT_OFF,
                        format!("it has prun {PROTOCOL}, and srun's host has {protocol}"),
                    ));
                    return None;
                }
                Order::Seat { node, variables } => {
                    (self.node, self.layout.variables) = (node, variables)
                }
                Order::Start(job) => {
                    if let Err(error) = self.start(&job) {
                        self.trouble(OWN_FAILURE, format!("cannot connect the ranks: {error}"));
                    }
                }
                Order::WireUp(Down::Tidings(Tidings::Signal(signal, targets))) => {
                    self.signal_chosen(signal, &targets)
                }
                Order::WireUp(message) => {
                    if let Some(wire_up) = &mut self.wire_up {
                        wire_up.handle_down(message);
                    }
                }
                Order::Stop(status) => {
                    self.refusal = Some((Kind::EXIT, status.to_string()));
                    self.stop_tasks();
                }
                Order::Dismissed => return None,
            }
        }
        Some(())
    }

    /// Binds the tasks, which have all come, and tells the root of them.
    fn greet(&mut self, options: &Options) {
        self.tasks.sort_by_key(|task| task.rank);
        let pids: Vec<_> = self.tasks.iter().map(|task| task.pid).collect();
        let bound = match bind::bind(options, &self.step.cores, &pids) {
            Ok(bound) => bound,
            Err(why) => return self.trouble(BAD_REQUEST, why),
        };
        self.layout = bound.layout;
        let prun = std::env::current_exe().unwrap_or_default();
        let found = Layer::find(options.accelerate, &prun);
        match found.and_then(|layer| layer.map(|it| it.at(it.path.clone())).transpose()) {
            Ok(layer) => self.layer = layer,
            Err(why) => return self.trouble(OWN_FAILURE, why),
        }
        let alone = self.step.size as usize == self.tasks.len();
        self.report(Report::Hello(Box::new(Hello {
            host: self.step.host.clone(),
            size: self.step.size,
            ranks: self.tasks.iter().map(|task| task.rank).collect(),
            first: self.step.first,
            argv: self.step.argv.clone(),
            directory: std::env::current_dir().unwrap_or_default(),
            network: if alone {
                Default::default()
            } else {
                survey::network(&survey::own_environment())
            },
            bindings: bound.report,
            notes: bound.notes,
        })));
    }

    fn start(&mut self, job: &Arc<JobInfo>) -> io::Result<()> {
        let mut groups = self
            .tasks
            .iter()
            .filter_map(|task| unistd::getpgid(Some(task.pid)).ok());
        self.group = groups.find(|&group| self.tasks.iter().any(|task| task.pid == group));
        let libpmix = std::env::var_os("PRUN_LIBPMIX").filter(|path| !path.is_empty());
        let wire_up = self.wire_up.insert(WireUp::start(
            self.node,
            &self.folders,
            libpmix.map(Into::into),
        )?);
        let common = wire_up.register(0, job.namespace(self.node, &self.layout))?;
        for (local_rank, task) in self.tasks.iter_mut().enumerate() {
            let rank = task.rank;
            let app = job
                .app_of(rank)
                .ok_or_else(|| io::Error::other("a rank has no program"))?;
            wire_up.rank_started(Proc { job: 0, rank }, task.pid);
            // If it has died meanwhile, slurmstepd tells us.
            let _ = task.start(|own| {
                let mut ours: Table = variables::for_rank(&self.layout, rank, local_rank);
                variables::add_for_app(&mut ours, job, &job.apps[app], &self.layout);
                variables::add_wire_up(&mut ours, own, common.clone());
                variables::add_wire_up(
                    &mut ours,
                    own,
                    wire_up.rank_variables(Proc { job: 0, rank }),
                );
                ours.extend(accelerate::variables(self.layer.as_ref(), own));
                ours
            });
        }
        Ok(())
    }

    fn serve_demands(&mut self) {
        while let Some(demand) = self.wire_up.as_mut().and_then(WireUp::poll) {
            match demand {
                Demand::Send(Up::Mail(Mail::Answer { to: HEIR, id, data })) => {
                    if let Some(Parting {
                        asked,
                        legacy: Some(legacy),
                        ..
                    }) = &mut self.parting
                    {
                        legacy.extend(asked.remove(&id).zip(data));
                    }
                }
                Demand::Send(message) => self.report(Report::WireUp(message)),
                Demand::Log(_, text) => self.report(Report::Log(text.into())),
                Demand::Remove(paths) => {
                    self.any_joined = true;
                    paths.iter().for_each(|path| self.folders.note(path));
                }
                Demand::Abort {
                    proc,
                    code,
                    message,
                } => self.report(Report::Failed(
                    self.failure(proc, Cause::Abort { code, message }),
                )),
            }
        }
    }

    fn failure(&self, proc: Proc, cause: Cause) -> RankFailure {
        let pid = self
            .tasks
            .iter()
            .find(|task| task.rank == proc.rank)
            .map_or(0, |task| task.pid.as_raw());
        RankFailure {
            proc,
            pid,
            cause,
            last_words: ByteBuf::new(),
        }
    }

    fn task_ended(&mut self, local_id: u32, exit: Exit) {
        let task = self.tasks.iter_mut().find(|task| task.local_id == local_id);
        let started = task.and_then(|task| {
            task.ended = true;
            (!task.is_waiting()).then_some(Proc {
                job: 0,
                rank: task.rank,
            })
        });
        if let Some((proc, wire_up)) = started.zip(self.wire_up.as_mut()) {
            let stage = wire_up.rank_exited(proc);
            self.any_unfinalized |= stage == Stage::Joined;
            // An abort that it asked for is the cause, and must be heard first.
            self.serve_demands();
            // What it has published may go with it.
            if stage != Stage::NeverJoined {
                self.report(Report::WireUp(Up::News(vec![News::Exited {
                    proc,
                    exit,
                    stage,
                }])));
            }
            match (stage, exit) {
                (Stage::Joined, Exit::Code(0)) => {
                    self.report(Report::Failed(self.failure(proc, Cause::Unfinalized)))
                }
                (Stage::Joined, _) => {
                    self.report(Report::Failed(self.failure(proc, Cause::Exit(exit))))
                }
                (Stage::NeverJoined, _) if !std::mem::replace(&mut self.any_outsider, true) => {
                    self.report(Report::Outsider(self.failure(proc, Cause::Exit(exit))));
                }
                _ => {}
            }
        } else if self.refusal.is_none() {
            self.trouble(
                exit.status().max(1),
                format!("its task {local_id} {exit} before the program started"),
            );
        }
        self.ended += 1;
        if self.ended < self.step.local_size {
            return self.door.release();
        }
        let mut asked = BTreeMap::new();
        let others_may_ask = !self.stopped && self.step.size as usize > self.tasks.len();
        if let Some(wire_up) = self.wire_up.as_mut().filter(|_| others_may_ask) {
            for (id, request) in (0..).zip(wire_up.fetch_requests().into_iter().map(ByteBuf::from))
            {
                asked.insert(id, request.clone());
                wire_up.deliver(Mail::Fetch {
                    from: HEIR,
                    to: self.node,
                    id,
                    request,
                });
            }
        }
        self.parting = Some(Parting {
            deadline: Instant::now() + PARTING,
            asked,
            legacy: Some(Vec::new()),
        });
        if self.calling.is_some() {
            self.lose_root();
        }
    }

    fn running(&self) -> Vec<Pid> {
        self.tasks
            .iter()
            .filter(|task| !task.ended)
            .map(|task| task.pid)
            .collect()
    }

    fn stop_tasks(&mut self) {
        if self.stopped || self.wire_up.is_none() {
            return;
        }
        self.stopped = true;
        self.kill_deadline = Some(Instant::now() + GRACE);
        self.signal_tasks(Signal::SIGTERM);
    }

    /// Kills what the tasks have left in their group, and waits a moment until that is gone.
    fn kill_stragglers(&self) {
        self.signal_tasks(Signal::SIGKILL);
        let deadline = Instant::now() + DYING;
        while self.group.is_some_and(|group| killpg(group, None).is_ok())
            && Instant::now() < deadline
        {
            std::thread::sleep(DYING / 100);
        }
    }

    /// Signals some tasks at another's request, each with what a wrapper script has started.
    fn signal_chosen(&self, signal: i32, targets: &[(JobId, Option<u32>)]) {
        let chosen = self.tasks.iter().filter(|task| {
            !task.ended
                && is_among(
                    Proc {
                        job: 0,
                        rank: task.rank,
                    },
                    targets,
                )
        });
        for pid in reap::families(chosen.map(|task| task.pid).collect()) {
            // SAFETY: kill has no preconditions.
            unsafe { libc::kill(pid.as_raw(), signal) };
        }
    }

    /// Signals each task once, and with its group what a wrapper script has started.
    fn signal_tasks(&self, signal: Signal) {
        let group = self.group;
        for pid in self
            .running()
            .into_iter()
            .filter(|&pid| unistd::getpgid(Some(pid)).ok() != group)
        {
            let _ = kill(pid, signal);
        }
        let _ = group.map(|group| killpg(group, signal));
    }
}
