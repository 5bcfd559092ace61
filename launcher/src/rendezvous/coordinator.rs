//! Decides which launchers run the job, and when: a state machine without I/O.
//!
//! A round starts once enough launchers have joined. It ends when all its nodes have succeeded, when
//! one fails or is lost, or when further nodes are to come in. The next starts only after the ranks
//! of the last are gone, so that two rounds never write the same checkpoint.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use prun_binding::limits;

use super::Options;
use super::messages::{End, Fault, Join, Round, ToCoordinator, ToMember, harmless};
use crate::TorchShare;
use crate::sys::poll::after;
use crate::text::{counted, seconds};

/// A link, numbered in the order of arrival.
pub(super) type Caller = u64;
/// The launcher that runs the coordinator. It has rank 0, and the job does not outlive it.
pub(super) const OWN: Caller = 0;
/// How long launchers wait before they are told what for.
pub(super) const SLOW_START: Duration = Duration::from_secs(10);
const HOST_STATUS: u8 = 125;

pub(super) struct Terms {
    pub(super) options: Options,
    pub(super) master_port: u16,
    /// How long the ranks of a lost launcher may live on.
    pub(super) orphan_pause: Duration,
}

struct Member {
    join: Join,
    /// Its place in the current round, if it has one.
    share: Option<TorchShare>,
    is_running: bool,
}

enum Stage {
    Gathering {
        give_up: Instant,
        note: Option<Instant>,
    },
    /// Once a node has finished, the job no longer grows.
    Running {
        may_grow: bool,
    },
    /// Without a fault, the round was ended for further nodes.
    Ending {
        fault: Option<Fault>,
        all_succeeded: bool,
    },
    Over,
}

pub(super) struct Coordinator {
    terms: Terms,
    members: BTreeMap<Caller, Member>,
    stage: Stage,
    restarts: u32,
    /// When the job stops waiting for more than its fewest nodes.
    last_call: Option<Instant>,
    /// When the ranks of every lost launcher have ended.
    orphans_gone: Option<Instant>,
    outbox: VecDeque<(Caller, ToMember)>,
}

impl Coordinator {
    pub(super) fn new(now: Instant, terms: Terms) -> Self {
        Self {
            stage: gathering(now, &terms),
            terms,
            members: BTreeMap::new(),
            restarts: 0,
            last_call: None,
            orphans_gone: None,
            outbox: VecDeque::new(),
        }
    }

    pub(super) fn is_member(&self, caller: Caller) -> bool {
        self.members.contains_key(&caller)
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Over)
    }

    /// Whether the endpoint is to be open. It is not while rank 0 needs its port.
    pub(super) fn takes_calls(&self) -> bool {
        match self.stage {
            Stage::Gathering { .. } => true,
            Stage::Over => false,
            _ => self.terms.master_port != self.terms.options.endpoint.port,
        }
    }

    /// The next time at which [`advance`](Self::advance) may have something to do.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        let own = match self.stage {
            Stage::Gathering { give_up, note } => [Some(give_up), note],
            _ => [None; 2],
        };
        let all = own.into_iter().chain([self.last_call, self.orphans_gone]);
        all.flatten().filter(|&due| due > now).min()
    }

    /// The next message to send.
    pub(super) fn poll(&mut self) -> Option<(Caller, ToMember)> {
        self.outbox.pop_front()
    }

    pub(super) fn handle(&mut self, caller: Caller, message: ToCoordinator) {
        match message {
            _ if self.is_over() => {}
            ToCoordinator::Join(join) if !self.is_member(caller) => self.handle_join(caller, join),
            ToCoordinator::Ended(end) => self.handle_end(caller, end),
            ToCoordinator::Leave => drop(self.remove(caller, "has left the job")),
            ToCoordinator::Join(_) | ToCoordinator::Ping => {}
        }
    }

    /// A link has closed or fallen silent.
    pub(super) fn handle_lost(&mut self, now: Instant, caller: Caller) {
        if self.remove(caller, "is lost") {
            self.orphans_gone = Some(after(now, self.terms.orphan_pause));
        }
    }

    fn handle_join(&mut self, caller: Caller, mut join: Join) {
        if let Some(why) = self.refusal(&join) {
            return self.outbox.push_back((caller, ToMember::Refused(why)));
        }
        self.outbox.push_back((caller, ToMember::Welcome));
        if !matches!(self.stage, Stage::Gathering { .. }) {
            let note = "the job is running; this node waits for a place in it";
            self.outbox.push_back((caller, ToMember::Note(note.into())));
        }
        join.host = harmless(&join.host);
        let member = Member {
            join,
            share: None,
            is_running: false,
        };
        self.members.insert(caller, member);
    }

    /// The answer tells a stranger neither the job's name nor its hosts.
    fn refusal(&self, join: &Join) -> Option<String> {
        let options = &self.terms.options;
        let (fewest, most) = options.nodes;
        let is_taken = |rank| (self.members.values()).any(|it| it.join.node_rank == Some(rank));
        Some(match join.node_rank.filter(|_| options.is_static) {
            _ if join.version != crate::wire::PROTOCOL => {
                format!(
                    "it runs prun {}, and every node needs the same",
                    crate::wire::PROTOCOL
                )
            }
            _ if join.id != options.id => {
                "a job with another --rdzv-id uses that endpoint; give the same --rdzv-id, or another port".into()
            }
            _ if join.nodes != options.nodes => {
                format!("it was given --nnodes {fewest}:{most}, and every node needs the same")
            }
            _ if !(1..=limits::HOST_RANKS).contains(&join.ranks) => {
                format!("a node must have from 1 to {} ranks", limits::HOST_RANKS)
            }
            Some(rank) if is_taken(rank) => {
                format!("another launcher has --node-rank {rank}; give each node its own")
            }
            _ => return None,
        })
    }

    fn handle_end(&mut self, caller: Caller, end: End) {
        let Some(member) = self.members.get_mut(&caller).filter(|it| it.is_running) else {
            return;
        };
        member.is_running = false;
        let (host, first) = (
            &member.join.host,
            member.share.map_or(0, |it| it.first_rank),
        );
        let (status, text) = match (end, &mut self.stage) {
            (End::Succeeded, Stage::Running { may_grow }) => return *may_grow = false,
            (End::Succeeded, _) => return,
            // Ranks fail when their peers are ended, so only the first failure is a cause.
            (_, Stage::Ending { all_succeeded, .. }) => return *all_succeeded = false,
            (End::Failed { rank, status }, _) => {
                let who = rank.map_or("the launcher".into(), |rank| {
                    format!("rank {}", first.saturating_add(rank))
                });
                (
                    status,
                    format!("{who} on {host} failed with status {status}"),
                )
            }
            (End::Stopped, _) => (HOST_STATUS, format!("the ranks on {host} were stopped")),
        };
        self.end_round(Some(Fault { status, text }));
    }

    /// Forgets a member, and says whether it had ranks running.
    fn remove(&mut self, caller: Caller, what: &str) -> bool {
        let Some(member) = self.members.remove(&caller).filter(|_| !self.is_over()) else {
            return false;
        };
        let fault = Fault {
            status: HOST_STATUS,
            text: format!("the launcher on {} {what}", member.join.host),
        };
        if caller == OWN {
            self.finish(Some(fault));
        } else if member.is_running {
            // This is the cause even of a rank's failure that was heard first.
            self.end_round(Some(fault));
        }
        member.is_running
    }

    fn end_round(&mut self, fault: Option<Fault>) {
        if matches!(self.stage, Stage::Running { .. }) {
            let running = self.members.iter().filter(|(_, it)| it.is_running);
            (self.outbox).extend(running.map(|(&caller, _)| (caller, ToMember::Stop)));
        }
        self.stage = Stage::Ending {
            all_succeeded: fault.is_none(),
            fault,
        };
    }

    fn finish(&mut self, fault: Option<Fault>) {
        self.tell_all(ToMember::Over(fault));
        self.stage = Stage::Over;
    }

    fn tell_all(&mut self, message: ToMember) {
        let callers = self.members.keys();
        (self.outbox).extend(callers.map(|&caller| (caller, message.clone())));
    }

    /// Does what is due. Call it after every input and deadline.
    pub(super) fn advance(&mut self, now: Instant) {
        self.orphans_gone.take_if(|due| *due <= now);
        let is_any_running = self.members.values().any(|it| it.is_running);
        match self.stage {
            Stage::Running { .. } if !is_any_running => self.finish(None),
            Stage::Running { may_grow } => self.consider_growing(now, may_grow),
            Stage::Ending { .. } if !is_any_running => self.conclude_round(now),
            _ => {}
        }
        if let Stage::Gathering { give_up, .. } = self.stage {
            self.gather(now, give_up);
        }
    }

    /// Whether it is time to go on without further nodes, given that the job `could` go on.
    fn is_last_call_over(&mut self, now: Instant, could: bool) -> bool {
        let options = &self.terms.options;
        let due = self.last_call.unwrap_or(after(now, options.last_call));
        self.last_call = could.then_some(due);
        could && (due <= now || self.members.len() >= options.nodes.1 as usize)
    }

    fn consider_growing(&mut self, now: Instant, may_grow: bool) {
        let placed = self
            .members
            .values()
            .filter(|it| it.share.is_some())
            .count();
        let wanted = self.members.len().min(self.terms.options.nodes.1 as usize);
        if self.is_last_call_over(now, may_grow && placed < wanted) {
            self.end_round(None);
        }
    }

    fn conclude_round(&mut self, now: Instant) {
        let next = gathering(now, &self.terms);
        let Stage::Ending {
            fault,
            all_succeeded,
        } = std::mem::replace(&mut self.stage, next)
        else {
            return;
        };
        let most = self.terms.options.max_restarts;
        let mut line = match fault {
            None if all_succeeded => return self.finish(None),
            None => "the job starts again, to take in further nodes".into(),
            Some(fault) if self.restarts == most => return self.finish(Some(fault)),
            Some(Fault { text, .. }) => {
                self.restarts += 1;
                format!("{text}; restart {} of {most}", self.restarts)
            }
        };
        if let Some(due) = self.orphans_gone {
            let pause = (due - now).as_secs_f64().ceil();
            line += &format!(" in {pause} s, when the lost ranks have ended");
        }
        self.tell_all(ToMember::Again(line));
        // Those that are left need no last call.
        self.last_call = Some(now);
    }

    fn gather(&mut self, now: Instant, give_up: Instant) {
        let (joined, (fewest, most)) = (self.members.len(), self.terms.options.nodes);
        let has_enough = joined >= fewest as usize && self.is_member(OWN);
        if self.is_last_call_over(now, has_enough) {
            if self.orphans_gone.is_none() {
                self.start_round();
            }
            return;
        }
        let is_slow =
            matches!(&mut self.stage, Stage::Gathering { note: Some(due), .. } if *due <= now);
        let (endpoint, wanted) = (
            &self.terms.options.endpoint,
            if has_enough { most } else { fewest },
        );
        let state = format!(
            "{joined} of {} at {endpoint}",
            counted(wanted as usize, "launcher")
        );
        if !has_enough && give_up <= now && self.is_member(OWN) {
            let limit = seconds(self.terms.options.join_timeout);
            self.finish(Some(Fault {
                status: HOST_STATUS,
                text: format!(
                    "only {state} after {limit}; --rdzv-conf join_timeout=SECONDS sets the wait"
                ),
            }));
        } else if is_slow {
            self.stage = Stage::Gathering {
                give_up,
                note: None,
            };
            self.tell_all(ToMember::Note(format!(
                "{state} so far; run this command on every node, or add --torch or -H so that one prun starts them all"
            )));
        }
    }

    /// The first to have joined run the job, in the order of their node ranks and then their names.
    fn start_round(&mut self) {
        (self.stage, self.last_call) = (Stage::Running { may_grow: true }, None);
        let options = &self.terms.options;
        let mut chosen: Vec<_> = self
            .members
            .iter_mut()
            .take(options.nodes.1 as usize)
            .collect();
        chosen.sort_by_cached_key(|(caller, Member { join, .. })| {
            (
                **caller != OWN,
                join.node_rank,
                join.host.len(),
                join.host.clone(),
            )
        });
        let (mut size, mut roles) = (0, HashMap::<String, u32>::new());
        let take = |total: &mut u32, ranks| std::mem::replace(total, total.saturating_add(ranks));
        let mut firsts = Vec::new();
        for (_, Member { join, .. }) in &chosen {
            let role = roles.entry(join.role.clone()).or_default();
            firsts.push((take(&mut size, join.ranks), take(role, join.ranks)));
        }
        let nodes = chosen.len() as u32;
        for (((&caller, member), firsts), node_rank) in chosen.into_iter().zip(firsts).zip(0..) {
            let share = TorchShare {
                first_rank: firsts.0,
                size,
                node_rank,
                nodes,
                first_role_rank: firsts.1,
                role_size: roles[&member.join.role],
            };
            (member.share, member.is_running) = (Some(share), true);
            let round = Round {
                share,
                restarts: self.restarts,
                max_restarts: options.max_restarts,
                master_addr: options.master_addr.clone(),
                master_port: self.terms.master_port,
            };
            self.outbox.push_back((caller, ToMember::Start(round)));
        }
    }
}

fn gathering(now: Instant, terms: &Terms) -> Stage {
    Stage::Gathering {
        give_up: after(now, terms.options.join_timeout),
        note: Some(now + SLOW_START),
    }
}

#[cfg(test)]
mod tests;
