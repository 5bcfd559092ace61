//! The pool's queue, the jobs that run and their channels, as a state machine without I/O.
//!
//! A job keeps its cores until its launcher has hung up and every agent of it is gone.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::allocator::{Allocator, HostResources, cores_of};
use super::clients::{CallerId, Role};
use super::messages::{Answer, Ask, ChannelId, Grant, HostShare, Offer, ToNode};
use super::{PoolHost, PoolJob, PoolShare, PoolStatus};
use crate::text::{counted, list};
use crate::wire::link::Shared;
use crate::wire::node_event::Network;
use crate::wire::pool::JobNumber;
use crate::wire::{Node, Up, frame};

/// What the master is to do with its connections.
pub(super) enum Action {
    Send(CallerId, Shared),
    SetRole(CallerId, Role),
    /// The caller waits in the queue, and has nothing to say.
    Park(CallerId),
    Close(CallerId),
    ToDaemon(Node, ToNode),
}

#[derive(Default)]
pub(super) struct Actions(pub(super) Vec<Action>);

impl Actions {
    fn push(&mut self, action: Action) {
        self.0.push(action);
    }

    fn send(&mut self, caller: CallerId, message: &impl serde::Serialize) {
        self.push(Action::Send(caller, frame::encode(message).into()));
    }

    /// Sends a last message, and closes the connection.
    fn dismiss(&mut self, caller: CallerId, message: &impl serde::Serialize) {
        self.send(caller, message);
        self.push(Action::Close(caller));
    }
}

struct Job {
    /// The launcher's connection, unless that has become a channel.
    lease: Option<CallerId>,
    pid: i32,
    ask: Ask,
    since: Instant,
    shares: Vec<HostShare>,
    /// How many of the job's lease, hold and channels are open.
    users: usize,
}

struct Channel {
    job: JobNumber,
    host: Node,
    /// Whether the caller has sent anything, and so expects an agent's messages.
    started: bool,
    hung_up: bool,
}

pub(super) struct Jobs {
    offer: Offer,
    offer_frame: Shared,
    networks: Vec<Network>,
    losses: HashMap<Node, String>,
    allocator: Allocator,
    waiting: BTreeMap<JobNumber, Job>,
    running: BTreeMap<JobNumber, Job>,
    channels: HashMap<ChannelId, Channel>,
    last: JobNumber,
    /// This is mixed into the job numbers that heads send, so that none from an earlier pool fits.
    salt: u64,
    ended: u64,
    since: Instant,
    most_waiting: usize,
    pub(super) actions: Actions,
}

impl Jobs {
    pub(super) fn new(offer: Offer, networks: Vec<Network>, most_waiting: usize) -> Self {
        let cores: Vec<_> = offer.topologies.iter().map(|it| cores_of(it)).collect();
        let hosts = (0..).zip(&offer.hosts).map(|(node, host)| {
            let inventory = offer.inventory(node);
            let gpus = inventory.map(|it| it.gpu_nodes()).unwrap_or_default();
            HostResources::new(cores[host.topology as usize].clone(), host.slots, &gpus)
        });
        Self {
            allocator: Allocator {
                hosts: hosts.collect(),
            },
            offer_frame: Arc::new(frame::encode(&Answer::Offer(offer.clone()))),
            offer,
            networks,
            losses: HashMap::new(),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            channels: HashMap::new(),
            last: 0,
            salt: getrandom::u64().unwrap_or_default(),
            ended: 0,
            most_waiting,
            actions: Actions::default(),
            since: Instant::now(),
        }
    }

    pub(super) fn any_host_left(&self) -> bool {
        self.losses.len() < self.offer.hosts.len()
    }

    /// The longest time that a running job's ranks may take to end.
    pub(super) fn longest_grace(&self) -> Duration {
        let periods = self.running.values().map(|job| job.ask.grace);
        periods.max().unwrap_or_default()
    }

    pub(super) fn offer(&mut self, caller: CallerId) {
        self.actions.push(Action::SetRole(caller, Role::Asking));
        self.actions
            .push(Action::Send(caller, self.offer_frame.clone()));
    }

    pub(super) fn ask(&mut self, caller: CallerId, pid: i32, ask: Ask) {
        if !self.allocator.can_ever_fit(&ask.demand) {
            return self.actions.dismiss(caller, &self.too_small());
        }
        if self.waiting.len() >= self.most_waiting {
            let waiting = counted(self.waiting.len(), "job");
            let what = format!(
                "can take no more jobs now, with {waiting} waiting\n  \
                 launch fewer at once, or start the pool with a higher `ulimit -Hn`"
            );
            return self.actions.dismiss(caller, &Answer::Refused(what));
        }
        self.last += 1;
        let job = Job {
            lease: Some(caller),
            pid,
            ask,
            since: Instant::now(),
            shares: Vec::new(),
            users: 1,
        };
        self.actions
            .push(Action::SetRole(caller, Role::Lease(self.last)));
        self.waiting.insert(self.last, job);
        self.admit();
        if let Some(ahead) = self.waiting.len().checked_sub(1) {
            self.actions.send(caller, &Answer::Queued(ahead as u32));
            self.actions.push(Action::Park(caller));
        }
    }

    fn too_small(&self) -> Answer {
        let lost = self.offer.hosts.iter().filter(|host| host.lost);
        let lost = list(lost.map(|host| &host.name));
        Answer::Refused(format!(
            "has lost {lost}, and the job does not fit the rest"
        ))
    }

    /// Starts the jobs at the front of the queue for which there is room.
    fn admit(&mut self) {
        while let Some(first) = self.waiting.first_entry()
            && let Some(shares) = self.allocator.grant(&first.get().ask.demand)
        {
            let (number, mut job) = first.remove_entry();
            let is_home = |share: &&HostShare| self.offer.hosts[share.host as usize].home;
            let home = shares.iter().find(is_home);
            let direct = job.ask.may_go_direct && shares.len() == 1 && home.is_none();
            let grant = Grant {
                job: number ^ self.salt,
                network: self.networks[home.unwrap_or(&shares[0]).host as usize].clone(),
                shares: shares.clone(),
                direct,
            };
            (job.shares, job.since) = (shares, Instant::now());
            if let Some(lease) = job.lease {
                self.actions.send(lease, &Answer::Granted(grant));
            }
            if let Some(lease) = job.lease.take_if(|_| direct) {
                self.open(lease, number, &job.shares[0]);
            }
            self.running.insert(number, job);
        }
    }

    /// A job's head calls for one of its nodes.
    pub(super) fn attach(&mut self, caller: CallerId, number: JobNumber, node: Node) {
        let number = number ^ self.salt;
        let job = self.running.get_mut(&number);
        let Some((share, job)) =
            job.and_then(|job| Some((job.shares.get(node as usize)?.clone(), job)))
        else {
            return self.actions.push(Action::Close(caller));
        };
        if let Some(why) = self.losses.get(&share.host) {
            return self.actions.dismiss(caller, &Up::Closed(why.clone()));
        }
        job.users += 1;
        match self.offer.hosts[share.host as usize].home {
            true => self
                .actions
                .push(Action::SetRole(caller, Role::Hold(number))),
            false => self.open(caller, number, &share),
        }
    }

    fn open(&mut self, id: CallerId, job: JobNumber, share: &HostShare) {
        self.actions.push(Action::SetRole(id, Role::Channel));
        let open = ToNode::Open(id, share.cpus.clone());
        self.actions.push(Action::ToDaemon(share.host, open));
        let channel = Channel {
            job,
            host: share.host,
            started: false,
            hung_up: false,
        };
        self.channels.insert(id, channel);
    }

    pub(super) fn pass_down(&mut self, id: ChannelId, bytes: &[u8]) {
        if let Some(channel) = self.channels.get_mut(&id) {
            channel.started = true;
            let data = ToNode::Data(id, bytes.to_vec().into());
            self.actions.push(Action::ToDaemon(channel.host, data));
        }
    }

    pub(super) fn pass_up(&mut self, id: ChannelId, bytes: Vec<u8>) {
        if self.channels.get(&id).is_some_and(|it| !it.hung_up) {
            self.actions.push(Action::Send(id, bytes.into()));
        }
    }

    /// The jobs on a host share its link, and none must take another's data for silence.
    pub(super) fn tell_busy(&mut self, host: Node) {
        let there =
            (self.channels.iter()).filter(|(_, it)| it.host == host && it.started && !it.hung_up);
        there.for_each(|(&id, _)| self.actions.send(id, &Up::Congested));
    }

    /// A silent host keeps its jobs, and is given no new one.
    pub(super) fn set_silent(&mut self, host: Node, silent: bool) {
        self.allocator.hosts[host as usize].silent = silent;
        self.admit();
    }

    /// A caller has hung up.
    pub(super) fn hung_up(&mut self, id: CallerId, role: Role) {
        if let Some(channel) = self.channels.get_mut(&id) {
            channel.hung_up = true;
            let close = Action::ToDaemon(channel.host, ToNode::Close(id));
            return self.actions.push(close);
        }
        match role {
            Role::Lease(number) if self.running.contains_key(&number) => return self.leave(number),
            Role::Lease(number) => drop(self.waiting.remove(&number)),
            Role::Hold(number) => self.leave(number),
            _ => {}
        }
        self.actions.push(Action::Close(id));
        self.admit();
    }

    /// A channel's agent is gone.
    pub(super) fn closed(&mut self, id: ChannelId, why: Option<&str>) {
        let Some(channel) = self.channels.remove(&id) else {
            return;
        };
        if let Some(why) = why {
            self.actions.send(id, &Up::Closed(why.into()));
        }
        self.actions.push(Action::Close(id));
        self.leave(channel.job);
    }

    fn leave(&mut self, number: JobNumber) {
        let Some(job) = self.running.get_mut(&number) else {
            return;
        };
        job.users -= 1;
        if job.users == 0 {
            self.allocator.release(&job.shares);
            self.actions.0.extend(job.lease.map(Action::Close));
            self.running.remove(&number);
            self.ended += 1;
            self.admit();
        }
    }

    pub(super) fn lose(&mut self, host: Node, why: String) {
        self.offer.hosts[host as usize].lost = true;
        self.allocator.hosts[host as usize].lost = true;
        self.offer_frame = Arc::new(frame::encode(&Answer::Offer(self.offer.clone())));
        let refusal = self.too_small();
        self.waiting.retain(|_, job| {
            let fits = self.allocator.can_ever_fit(&job.ask.demand);
            if let (false, Some(lease)) = (fits, job.lease) {
                self.actions.dismiss(lease, &refusal);
            }
            fits
        });
        let there = self.channels.iter().filter(|(_, it)| it.host == host);
        for id in there.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.closed(id, Some(&why));
        }
        self.losses.insert(host, why);
        self.admit();
    }

    /// Ends every job. `what` follows "the pool".
    pub(super) fn end(&mut self, what: &str) {
        let leases = std::mem::take(&mut self.waiting).into_values();
        for lease in leases.filter_map(|job| job.lease) {
            self.actions.dismiss(lease, &Answer::Refused(what.into()));
        }
        for id in self.channels.keys().copied().collect::<Vec<_>>() {
            self.closed(id, Some(&format!("its pool {what}")));
        }
    }

    pub(super) fn status(&self) -> PoolStatus {
        let hosts = (0..).zip(&self.offer.hosts).zip(&self.allocator.hosts);
        let hosts = hosts.map(|((node, host), resources)| PoolHost {
            name: host.name.clone(),
            slots: resources.slots,
            free_slots: if host.lost { 0 } else { resources.free.slots },
            cores: resources.cores.len() as u32,
            free_cores: if host.lost { 0 } else { resources.free.cores },
            gpus: resources.all().gpus,
            free_gpus: if host.lost { 0 } else { resources.free.gpus },
            silent: resources.silent && !host.lost,
            lost: self.losses.get(&node).cloned(),
        });
        let describe = |share: &HostShare| PoolShare {
            host: self.offer.hosts[share.host as usize].name.clone(),
            slots: share.slots,
            cpus: share.cpus.clone(),
            gpus: share.gpus.len() as u32,
        };
        let jobs = self.running.iter().chain(&self.waiting);
        let jobs = jobs.map(|(&id, job)| PoolJob {
            id,
            pid: job.pid,
            program: job.ask.program.clone(),
            ranks: job.ask.ranks,
            age: job.since.elapsed(),
            shares: job.shares.iter().map(describe).collect(),
        });
        PoolStatus {
            pid: nix::unistd::getpid().as_raw(),
            age: self.since.elapsed(),
            jobs_ended: self.ended,
            hosts: hosts.collect(),
            jobs: jobs.collect(),
        }
    }
}
