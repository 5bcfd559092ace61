//! The ranks that slurmstepd starts under the srun plugin, which are not the agent's children.
//!
//! Each task waits before its `exec` until the agent has its variables. slurmstepd waits for the
//! agent after each task's end, so the agent can finish before Slurm kills it.

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{self, Pid, SysconfVar};
use prun_binding::{CpuSet, Hardware, Level, Topology};

use super::session_dirs::SessionDirs;
use super::stepd_socket::{Message, StepInfo, StepdSocket, Task};
use crate::Exit;
use crate::accelerate::{self, LayerError};
use crate::sys::reap::Remains;
use crate::sys::spawn::Mask;
use crate::sys::{self, cannot, poll::Wait};
use crate::variables::Table;
use crate::wire::launch::Layer;
use crate::wire::launch::LayerMode;
use crate::wire::link::{Link, READ_SIZE};
use crate::wire::spank_record::{self, Kind, NOTE_FD, OWN_FAILURE, RELEASE, STILL_BUSY};
use crate::wire::step::{EarlyExit, NodeTasks, StepHello};
use crate::wire::{Down, tcp_listener};

/// How long the root gets to answer the call, unless the site allows the whole start less.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long killed processes get to let go of their shared memory.
const KILL_WAIT: Duration = Duration::from_millis(500);
/// The variables from which the root learns of an allocation that srun has made itself.
const ALLOCATION: [&str; 4] = [
    "SLURM_JOB_ID",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_NUM_NODES",
    "SLURM_JOB_CPUS_PER_NODE",
];

pub(super) struct SlurmTasks {
    socket: StepdSocket,
    /// It names the agent's folders until they are removed, for the case that Slurm kills the agent.
    note: File,
    step: Box<StepInfo>,
    /// They are in rank order once all have come.
    tasks: Vec<Task>,
    /// How many tasks have yet to end.
    left: usize,
    /// Why the root cannot be reached, which tasks that have not started then report.
    unreachable: Option<String>,
    /// The CPUs of the step on this node, if a policy binds the tasks within them.
    share: Option<CpuSet>,
    /// The process group that Slurm made for the tasks. With `--pty` there is none.
    group: Option<Pid>,
    holds_step: bool,
    layer: Option<Layer>,
}

impl SlurmTasks {
    /// Waits for the first task, which is the one that has started this process.
    pub(super) fn open(folders: &SessionDirs) -> io::Result<Self> {
        let mut note = File::from(sys::inherited(NOTE_FD)?);
        let socket = StepdSocket(sys::inherited(0)?.into());
        let Message::Task(Some((first, step))) = socket.receive() else {
            return Err(io::Error::other(
                "Slurm's description of a task is malformed",
            ));
        };
        let _ = note.write_all(&spank_record::encode(
            "folders",
            [&folders.temp, &folders.shm],
        ));
        // Standard error is that task's, and srun waits until it is closed.
        let _ = File::open("/dev/null").map(unistd::dup2_stderr);
        Ok(Self {
            socket,
            note,
            left: step.local_size,
            step,
            tasks: vec![first],
            unreachable: None,
            share: None,
            group: None,
            holds_step: false,
            layer: None,
        })
    }

    /// Calls the root and reports the tasks. Gives the link and its first orders, unless the step fails.
    pub(super) fn join_root(&mut self) -> Option<(Link, Vec<Down>)> {
        self.unreachable = Some(format!(
            "cannot reach prun on srun's host, at {}; if a firewall is in the way, name open ports with ports= in plugstack.conf",
            self.step.root
        ));
        let (mut link, mut proving) = tcp_listener::call(self.step.root, &self.step.secret).ok()?;
        let deadline = Instant::now() + CALL_TIMEOUT.min(self.step.timeout);
        let (mut buffer, mut early_exit, mut reported) = (vec![0; READ_SIZE], None, false);
        while self.left > 0 && (proving.wanted() == 0 || Instant::now() < deadline) {
            let mut wait = Wait::new();
            link.flush();
            link.watch(&mut wait, true);
            self.watch(&mut wait, false);
            wait.until((proving.wanted() > 0).then_some(deadline));
            for is_link in wait.run() {
                if !is_link {
                    early_exit = early_exit.or(self.receive());
                    continue;
                }
                let mut bytes = link.read(&mut buffer).ok()?;
                if proving.wanted() > 0 {
                    link.send_bytes(proving.feed(&mut bytes).ok()?.into());
                }
                let orders: Vec<_> = link
                    .decode(bytes)
                    .into_iter()
                    .collect::<Result<_, _>>()
                    .ok()?;
                if !orders.is_empty() {
                    return Some((link, orders));
                }
            }
            if proving.wanted() > 0 {
                continue;
            }
            self.unreachable = None;
            let report = match early_exit.take() {
                Some((local_id, exit, _)) => Err(EarlyExit { local_id, exit }),
                None if !reported && self.tasks.len() == self.step.local_size => {
                    Ok(self.describe())
                }
                None => continue,
            };
            link.send(&StepHello::new(self.step.host.clone(), &report));
            reported = true;
        }
        link.flush();
        None
    }

    fn describe(&mut self) -> NodeTasks {
        self.tasks.sort_by_key(|task| task.rank);
        let online = online_cpus();
        let bound = |task: &Task| {
            (
                task.rank,
                Some(cpus_of(task.pid)).filter(|it| it.len() < online),
            )
        };
        let names = ALLOCATION.iter().filter(|_| self.tasks[0].rank == 0);
        let allocation = names.filter_map(|&name| Some((name.into(), std::env::var_os(name)?)));
        NodeTasks {
            size: self.step.size,
            tasks: self.tasks.iter().map(bound).collect(),
            crowded: self.tasks.len() > self.granted().len(),
            first: self.step.first,
            argv: self.step.argv.clone(),
            directory: std::env::current_dir().unwrap_or_default(),
            allocation: allocation.collect(),
        }
    }

    fn granted(&self) -> CpuSet {
        let masks: Vec<_> = self.tasks.iter().map(|task| cpus_of(task.pid)).collect();
        masks.iter().flat_map(CpuSet::iter).collect()
    }

    /// Gives this process the step's CPUs. It has had those of one task, and hwloc reports no others.
    pub(super) fn adopt_cpus(&mut self, binds_tasks: bool) -> io::Result<()> {
        let (me, mut cpus) = (Pid::from_raw(0), self.granted());
        bind(me, &cpus)?;
        // Where Slurm confines no task, only its list of cores tells the step's share from other jobs'.
        if binds_tasks && cpus.len() == online_cpus() {
            let machine = Hardware::discover(false).and_then(|hardware| hardware.inventory());
            let machine = machine.map_err(io::Error::other)?;
            cpus = listed_cores(&machine.topology, &self.step.cores).unwrap_or(cpus);
            bind(me, &cpus)?;
        }
        self.share = binds_tasks.then_some(cpus);
        Ok(())
    }

    /// Finds the MPI layer before any node starts a task, since a job hangs if only some have it.
    pub(super) fn find_layer(&mut self, mode: LayerMode) -> Result<(), LayerError> {
        let found = Layer::find(mode, &std::env::current_exe().unwrap_or_default())?;
        self.layer = found.map(|it| it.at(it.path.clone())).transpose()?;
        Ok(())
    }

    /// Each task's rank and process, in rank order.
    pub(super) fn ranks(&self) -> Vec<(u32, Pid)> {
        self.tasks
            .iter()
            .map(|task| (task.rank, task.pid))
            .collect()
    }

    /// Finds the tasks' process group. Call it while they wait.
    pub(super) fn find_group(&mut self) -> Option<Pid> {
        let mut groups = self
            .tasks
            .iter()
            .filter_map(|task| unistd::getpgid(Some(task.pid)).ok());
        self.group = groups.find(|&group| self.tasks.iter().any(|task| task.pid == group));
        self.group
    }

    /// Lets a task go on with the variables that `ours` gives for its own, and says where it may run.
    pub(super) fn release(
        &mut self,
        local_rank: usize,
        cpus: Option<&CpuSet>,
        ours: impl FnOnce(&Table) -> Table,
    ) -> io::Result<CpuSet> {
        let task = &mut self.tasks[local_rank];
        if let Some(share) = &self.share {
            bind(task.pid, cpus.unwrap_or(share))?;
        }
        let applied = cpus_of(task.pid);
        // If it has died meanwhile, slurmstepd tells us.
        let _ = task.start(|own| {
            let mut ours = ours(own);
            ours.extend(accelerate::variables(self.layer.as_ref(), own));
            ours
        });
        Ok(applied)
    }

    /// Makes each task stop at its exec, until it is [taken](Self::take_stopped) and continued.
    pub(super) fn stop_at_exec(&mut self) -> io::Result<()> {
        self.tasks.iter_mut().try_for_each(Task::stop_at_exec)
    }

    pub(super) fn watch_execs<T>(&self, wait: &mut Wait<T>, tag: impl Fn(usize) -> T) {
        for (index, task) in self.tasks.iter().enumerate() {
            (task.until_exec.iter()).for_each(|socket| wait.readable(socket, tag(index)));
        }
    }

    /// Gives the process of a task whose exec is done. No stop can follow a SIGCONT from now on.
    pub(super) fn take_stopped(&mut self, index: usize) -> Option<Pid> {
        let task = &mut self.tasks[index];
        let _ = sys::set_nonblocking(task.until_exec.take()?);
        Some(task.pid)
    }

    pub(super) fn any_left(&self) -> bool {
        self.left > 0
    }

    pub(super) fn watch<T>(&self, wait: &mut Wait<T>, tag: T) {
        if self.any_left() {
            wait.readable(&self.socket, tag);
        }
    }

    /// Reads the socket, and gives the local id and the end of a task that has ended.
    fn receive(&mut self) -> Option<(u32, Exit, Remains)> {
        match self.socket.receive() {
            Message::Task(task) => self.tasks.extend(task.map(|(task, _)| task)),
            Message::Ended(local_id, exit, remains) => {
                self.left = self.left.saturating_sub(1);
                if self.any_left() {
                    self.socket.answer(RELEASE);
                }
                return Some((local_id, exit, remains));
            }
            Message::Closed => self.left = 0,
        }
        None
    }

    /// Like [`receive`](Self::receive), with the task's process in place of its id.
    pub(super) fn next_exit(&mut self) -> Option<(Pid, Exit, Remains)> {
        let (local_id, exit, remains) = self.receive()?;
        let task = self.tasks.iter().find(|task| task.local_id == local_id)?;
        Some((task.pid, exit, remains))
    }

    /// Keeps slurmstepd waiting after the last task's end, until [`finish`](Self::finish).
    pub(super) fn hold_step(&mut self) {
        if !self.any_left() && !std::mem::replace(&mut self.holds_step, true) {
            self.socket.answer(STILL_BUSY);
        }
    }

    /// Refuses the tasks that still wait, and lets slurmstepd end the step once all have ended and
    /// the files are removed. With `kill`, what the tasks have left in their group is killed first,
    /// since it could hold srun's output open.
    pub(super) fn finish(mut self, kill: bool, remove_files: impl FnOnce()) {
        for pid in (0..self.tasks.len()).filter_map(|index| self.take_stopped(index)) {
            sys::reap::send(pid.as_raw(), libc::SIGCONT);
        }
        while self.any_left() {
            for task in &mut self.tasks {
                match &self.unreachable {
                    Some(why) => task.refuse(Kind::CUT_OFF, why),
                    None => task.refuse(Kind::EXIT, &OWN_FAILURE.to_string()),
                }
            }
            self.receive();
        }
        if let Some(group) = self.group.filter(|_| kill) {
            let deadline = Instant::now() + KILL_WAIT;
            while killpg(group, Signal::SIGKILL).is_ok() && Instant::now() < deadline {
                std::thread::sleep(KILL_WAIT / 100);
            }
        }
        remove_files();
        let _ = self.note.set_len(0);
        self.socket.answer(RELEASE);
    }
}

/// The hardware threads of the cores with these logical numbers, if the machine has them all.
fn listed_cores(topology: &Topology, cores: &str) -> Option<CpuSet> {
    let cores = cores.parse::<CpuSet>().ok()?;
    let is_listed = |&cpu: &u32| {
        let own = topology.touched(Level::Core, &[cpu].into_iter().collect());
        own.iter().any(|&core| cores.contains(core))
    };
    let exist = (cores.iter().last()? as usize) < topology.count(Level::Core);
    exist.then(|| topology.cpus().iter().filter(is_listed).collect())
}

fn online_cpus() -> usize {
    let count = unistd::sysconf(SysconfVar::_NPROCESSORS_ONLN);
    count.ok().flatten().unwrap_or(0) as usize
}

/// A task that has died has no CPUs, and slurmstepd reports its end.
fn cpus_of(task: Pid) -> CpuSet {
    Mask::of(task).unwrap_or_default().iter().collect()
}

fn bind(task: Pid, cpus: &CpuSet) -> io::Result<()> {
    let done = cpus.iter().collect::<Mask>().apply(task);
    done.map_err(|errno| cannot(&format!("bind a task to cpus {cpus}"), errno))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_cores_are_logical_ones() {
        let machine = Hardware::load("package:2 core:2 pu:2(indexes=0,4,1,5,2,6,3,7)").unwrap();
        let topology = machine.inventory().unwrap().topology;
        let threads = |cores| listed_cores(&topology, cores).map(|cpus| cpus.to_string());
        assert_eq!(threads("1-2").as_deref(), Some("1-2,5-6"));
        assert_eq!(
            [threads("3-4"), threads(""), threads("x")],
            [None, None, None]
        );
    }
}
