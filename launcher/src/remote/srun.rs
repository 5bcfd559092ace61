//! The one Slurm step that starts every node's agent.
//!
//! Each agent listens on a TCP port and prints its address, which srun brings here. The agents
//! then form the same tree as over ssh, by calling each other.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::sys::resource::Resource;
use nix::unistd::Pid;

use super::{Connection, Parent};
use crate::sys::path_search::search;
use crate::sys::poll::Wait;
use crate::sys::spawn::{Role, Setup, c_environment, c_variable};
use crate::variables::{Table, matches_any};
use crate::wire::invocation::{AGENT_FLAG, LISTENING, Mode};
use crate::wire::node_event::{NodeEvent, Step};
use crate::wire::secret::{SECRET_VARIABLE, Secret};
use crate::wire::{Component, PROTOCOL, Settings, Target};

const LONGEST_LINE: usize = 1024;
/// A job's first step waits for each node's prolog, so by default it gets longer than a login.
const PROLOG_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the other nodes are waited for once one agent has failed to start.
const OTHER_NODES: Duration = Duration::from_secs(2);

/// Variables that srun would take for options. They describe the job's tasks, and would give an
/// agent one task's share of its node. The last ones describe this host.
const CLEARED: &[&str] = &[
    "SLURM_ARBITRARY_NODELIST*",
    "SLURM_CPU_BIND*",
    "SLURM_CPUS_PER_*",
    "SLURM_DIST*",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPU_BIND*",
    "SLURM_GPUS",
    "SLURM_GPUS_HET_*",
    "SLURM_GPUS_PER_SOCKET*",
    "SLURM_GPUS_PER_TASK*",
    "SLURM_HINT*",
    "SLURM_HOSTFILE",
    "SLURM_LABELIO",
    "SLURM_MEM_BIND*",
    "SLURM_NPROCS*",
    "SLURM_NTASKS*",
    "SLURM_STD*MODE",
    "SLURM_TRES_BIND*",
    "SLURM_TRES_PER_TASK*",
    "SRUN_CPUS_PER_TASK",
    "SRUN_ERROR",
    "SRUN_INPUT",
    "SRUN_OUTPUT",
    "*_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "HOSTNAME",
    "ZE_AFFINITY_MASK",
];

/// From 23.11, Slurm puts this option for other launchers into every job's environment.
const EXTERNAL_LAUNCHER: &str = "--external-launcher";

fn arguments(components: &[Component], settings: &Settings, environment: &Table) -> Vec<OsString> {
    let external = [
        "HYDRA_LAUNCHER_EXTRA_ARGS",
        "OMPI_MCA_plm_slurm_args",
        "PRTE_MCA_plm_slurm_args",
    ]
    .iter()
    .filter_map(|name| environment.get(OsStr::new(name)))
    .any(|value| value.to_string_lossy().contains(EXTERNAL_LAUNCHER));
    let agent = settings.installed().unwrap_or(settings.agent.clone());
    let mut args = Vec::<OsString>::new();
    for component in components {
        let count = component.nodes.len();
        let mut options = vec![format!("--nodes={count}"), format!("--ntasks={count}")];
        let mut suffix = String::new();
        if let Some(group) = component.het_group {
            options.push(format!("--het-group={group}"));
            suffix = format!("_HET_GROUP_{group}");
        }
        if !component.whole {
            let names = component.nodes.iter().map(|(_, name)| name).join(",");
            options.push(format!("--nodelist={names}"));
        }
        options.extend(
            settings
                .remote
                .propagate
                .as_deref()
                .map(|limits| match limits {
                    [] => "--propagate=NONE".into(),
                    _ => format!("--propagate={}", limits.iter().join(",")),
                }),
        );
        // A step inherits the job's GPU request, and would get one task's GPUs or another spread of
        // them. Slurm answers a request by socket with all that the job has on the node.
        let is_set = |kind: &&str| {
            environment.contains_key(OsStr::new(&format!("SLURM_GPUS{kind}{suffix}")))
        };
        if !external && ["", "_PER_TASK", "_PER_SOCKET"].iter().any(is_set) {
            options.extend(["--gpus-per-socket=1", "--sockets-per-node=1"].map(String::from));
        }
        // The agent holds all that the job has on its node, beside any other step.
        let share: &[_] = if external {
            &[EXTERNAL_LAUNCHER]
        } else {
            &["--whole", "--overlap"]
        };
        let fixed = [
            "--ntasks-per-node=1",
            "--cpu-bind=none",
            "--mpi=none",
            "--export=ALL",
            "--job-name=prun",
            "--kill-on-bad-exit=0",
            "--wait=0",
            "--chdir=/",
        ];
        args.extend((!args.is_empty()).then(|| ":".into()));
        args.extend(options.into_iter().map(Into::into));
        args.extend(share.iter().chain(&fixed).map(Into::into));
        args.push(agent.clone().into());
        args.extend([AGENT_FLAG, PROTOCOL, Mode::STEP].map(Into::into));
        args.push(settings.remote.ports.to_string().into());
        args.extend(settings.route.argument().map(Into::into));
    }
    args
}

pub(crate) struct Srun {
    connection: Connection,
    /// The nodes that have not said where they listen, by Slurm's name for them.
    awaited: HashMap<String, Target>,
    listening: Vec<Target>,
    line: Vec<u8>,
    deadline: Instant,
    ended: bool,
    /// What the root has heard of srun's messages.
    told: Option<String>,
}

impl Srun {
    pub(crate) fn start(
        components: &[Component],
        targets: &[Target],
        settings: &Settings,
        environment: &Table,
        open_files: Option<libc::rlimit>,
        secret: &Secret,
    ) -> io::Result<Self> {
        let path = environment.get(OsStr::new("PATH"));
        let srun = search("srun".as_ref(), &[], path, "/".as_ref())
            .map_err(|_| io::Error::other("srun is not on PATH; add it, or use --launcher ssh"))?;
        let kept = environment
            .iter()
            .filter(|(name, _)| !matches_any(CLEARED, name));
        let mut variables = c_environment(kept);
        variables.push(c_variable(SECRET_VARIABLE, secret.to_text())?);
        let timeout = match settings.remote.start_timeout {
            crate::api::job::DEFAULT_START_TIMEOUT => PROLOG_TIMEOUT,
            chosen => chosen,
        };
        let by_node: HashMap<_, _> = targets.iter().map(|target| (target.node, target)).collect();
        let nodes = components.iter().flat_map(|component| &component.nodes);
        let args = arguments(components, settings, environment);
        // srun passes its limits on to the ranks, which are to have the user's and not this agent's.
        let limits = open_files.map(|limit| (Resource::RLIMIT_NOFILE, limit));
        let setup = Setup {
            limits: limits.as_slice(),
            ..Setup::default()
        };
        Ok(Self {
            connection: Connection::start(&srun, &args, &variables, Role::Dependent, None, setup)?,
            awaited: nodes
                .filter_map(|(node, name)| Some((name.clone(), (*by_node.get(node)?).clone())))
                .collect(),
            listening: Vec::new(),
            line: Vec::new(),
            ended: false,
            told: None,
            deadline: crate::sys::poll::after(Instant::now(), timeout),
        })
    }

    pub(crate) fn watch<T: Copy>(&self, wait: &mut Wait<T>, tag: T) {
        if !self.ended {
            self.connection.watch(wait, tag);
        }
        wait.until((!self.awaited.is_empty()).then_some(self.deadline));
    }

    pub(crate) fn handle_ready(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        parent: &mut impl Parent,
    ) {
        match self.connection.link.read(buffer) {
            Ok(bytes) => self.feed(bytes),
            Err(_) => self.ended = true,
        }
        let said = self.connection.said();
        if self.awaited.is_empty() && said != self.told {
            self.told.clone_from(&said);
            parent.handle_event(now, said.map(NodeEvent::SrunSaid).into_iter().collect());
        }
    }

    fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if byte != b'\n' {
                self.line
                    .extend((self.line.len() < LONGEST_LINE).then_some(byte));
            } else if let Some((name, address)) = parse(&std::mem::take(&mut self.line))
                && let Some(mut target) = self.awaited.remove(&name)
            {
                target.address = Some(address);
                target.host.local = address.ip().is_loopback();
                self.listening.push(target);
            }
        }
    }

    /// Hands the nodes to the tree once all of them listen, or the rest are given up.
    pub(crate) fn advance(&mut self, now: Instant, parent: &mut impl Parent) {
        if !self.awaited.is_empty() {
            // srun stays for the tasks that did start, but says at once that one has ended.
            let said = self.connection.said();
            if said.as_ref().is_some_and(|said| said.contains(": task ")) {
                self.deadline = self.deadline.min(now + OTHER_NODES);
            }
            if !self.ended && now < self.deadline {
                return;
            }
            let detail = said.as_deref().unwrap_or(match self.ended {
                true => "srun ended and said nothing",
                false => "no answer in time (--start-timeout)",
            });
            let failed = |(_, it): (_, Target)| NodeEvent::host_error(it.node, Step::Srun, detail);
            parent.handle_event(now, self.awaited.drain().map(failed).collect());
        }
        if !self.listening.is_empty() {
            self.listening.sort_by_key(|target| target.node);
            parent.add_hosts(std::mem::take(&mut self.listening));
        }
    }

    /// Ends the input of the agents that nobody has called, and gives srun's process.
    pub(crate) fn hang_up(&mut self) -> Option<Pid> {
        self.connection.link.hang_up();
        self.process()
    }

    pub(crate) fn process(&self) -> Option<Pid> {
        self.connection.pid
    }
}

fn parse(line: &[u8]) -> Option<(String, SocketAddr)> {
    let (_, rest) = str::from_utf8(line).ok()?.split_once(LISTENING)?;
    let (name, address) = rest.trim().split_once(' ')?;
    Some((name.into(), address.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_release_of_slurm_is_asked_for_the_whole_node_in_its_own_way() {
        let component = Component {
            het_group: None,
            nodes: vec![(0, "n1".into()), (1, "n3".into())],
            whole: false,
        };
        let line = |external: bool| {
            let environment = external
                .then(|| ("HYDRA_LAUNCHER_EXTRA_ARGS".into(), EXTERNAL_LAUNCHER.into()))
                .into_iter()
                .collect();
            arguments(
                std::slice::from_ref(&component),
                &Settings::default(),
                &environment,
            )
            .join(OsStr::new(" "))
            .into_string()
            .unwrap()
        };
        assert!(line(false).starts_with("--nodes=2 --ntasks=2 --nodelist=n1,n3 --whole --overlap --ntasks-per-node=1 --cpu-bind=none --mpi=none"));
        assert!(line(true).contains(" --external-launcher ") && !line(true).contains("--overlap"));
    }
}
