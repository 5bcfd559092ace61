//! Lets libpmix's collectives end without this node's ranks that have gone.
//!
//! libpmix calls its host only when all local members have entered, and stops counting a rank only
//! when it sees its link end before it has finalised. For a rank that has no such link, a stand-in
//! greets in its name, with the words of any other client, and hangs up.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use super::ffi::RANK_WILDCARD;
use super::relay::{Relay, hang_up};
use super::running::Running;
use super::watch::{Awaited, Watch};
use crate::context::Context;
use crate::job::Job;
use crate::{Loss, NamespaceId, Process, lock};

/// Which collectives [`Losses::review`] looks at.
#[derive(Clone, Copy)]
pub(super) enum Occasion {
    /// This link's client asks for one, of which libpmix does not know yet.
    Request(usize),
    /// This rank of this node is lost.
    Loss(Process),
    /// The host has ended one without a member. The loss of a remote rank is no occasion, since
    /// that rank may have left a fence that is complete and still to end here.
    PartialAnswer,
}

#[derive(Default)]
pub(super) struct Losses {
    /// The ranks that libpmix is to stop counting, each with the requests to send in its name first.
    due: BTreeMap<Process, Vec<u8>>,
    /// The ranks that ended well. They stay counted until a collective names one, as few jobs do.
    departed: BTreeSet<Process>,
}

impl Losses {
    pub(super) fn add(&mut self, process: Process, loss: Loss) {
        if loss.is_orderly() {
            self.departed.insert(process);
        } else {
            self.due.entry(process).or_default();
        }
    }

    pub(super) fn remove_job(&mut self, id: NamespaceId) {
        self.due.retain(|process, _| process.namespace != id);
        self.departed.retain(|process| process.namespace != id);
    }

    /// Marks the collectives that name a lost rank as partial, and has such ranks counted out.
    pub(super) fn review(&mut self, context: &Context, relay: &mut Relay, occasion: Occasion) {
        let (link, lost) = match occasion {
            Occasion::Request(link) => (Some(link), None),
            Occasion::Loss(process) => (None, Some(process)),
            Occasion::PartialAnswer => (None, None),
        };
        let mut jobs = context.jobs.all();
        jobs.retain(|job| job.losses() > 0 && lost.is_none_or(|it| it.namespace == job.id));
        let mut groups = BTreeMap::new();
        for job in jobs {
            let is_lost = |rank: u32| {
                rank == RANK_WILDCARD
                    || lost.map_or_else(|| job.loss(rank).is_some(), |it| it.rank == rank)
            };
            for watch in relay.watches_mut(link) {
                let client = watch.rank_in(&job);
                for awaited in &mut watch.awaited {
                    let mut missing = named_ranks(context, awaited, &job);
                    missing.retain(|&rank| is_lost(rank));
                    if missing.is_empty() {
                        continue;
                    }
                    missing
                        .into_iter()
                        .for_each(|rank| self.make_due(job.id, rank));
                    let is_news = !std::mem::replace(&mut awaited.is_partial, true);
                    let starting = client.filter(|_| is_news && awaited.is_first);
                    if let Some(problem) = starting.and_then(|rank| job.unmatched_program(rank)) {
                        context.host.problem(problem);
                    }
                    if let Some(group) = awaited.group() {
                        groups.insert(group.to_vec(), awaited.message());
                    }
                }
            }
        }
        // A group's collective that waits only for the lost rank ends only if that enters it.
        if let Some(requests) = lost.and_then(|process| self.due.get_mut(&process)) {
            requests.extend(groups.into_values().flatten());
        }
    }

    fn make_due(&mut self, job: NamespaceId, rank: u32) {
        let first = job.rank(if rank == RANK_WILDCARD { 0 } else { rank });
        while let Some(&process) = self.departed.range(first..=job.rank(rank)).next() {
            self.departed.remove(&process);
            self.due.entry(process).or_default();
        }
    }

    /// A rank stays due while there is no client whose greeting a stand-in could borrow.
    pub(super) fn count_out(
        &mut self,
        context: &Context,
        relay: &mut Relay,
        running: &mut Running,
    ) {
        self.due.retain(|&Process { namespace, rank }, requests| {
            let Some(job) = context.jobs.get(namespace) else {
                return false;
            };
            let is_its = |client: &Watch| client.rank_in(&job) == Some(rank);
            let is_unfinalized = job.condition(rank).is_some_and(|it| it.unfinalized > 0);
            let (link, greeting) = if is_unfinalized && relay.clients().any(is_its) {
                if relay
                    .clients()
                    .any(|it| is_its(it) && !it.awaited.is_empty())
                {
                    requests.clear();
                }
                (relay.take_last(is_its), Vec::new())
            } else {
                let Some(greeting) = relay.clients().find_map(|client| {
                    let jobs = context.jobs.all();
                    jobs.iter()
                        .find_map(|own| client.greeting_as(own, &job, rank))
                }) else {
                    return true;
                };
                (running.connect().ok(), greeting)
            };
            if let Some(mut link) = link {
                let _ = link.set_nonblocking(false);
                let _ = link.write_all(&[&greeting[..], requests].concat());
                hang_up(link);
            }
            running.forget(&job, rank);
            false
        });
    }
}

/// The ranks of `job` that a collective names, by themselves or through a group.
fn named_ranks(context: &Context, awaited: &Awaited, job: &Job) -> Vec<u32> {
    let name = job.spec.name.as_bytes();
    let mut ranks = awaited.ranks_of(name);
    for (group, members) in &*lock(&context.groups) {
        let indexes = match awaited.is_about(group) {
            true => vec![RANK_WILDCARD],
            false => awaited.ranks_of(group),
        };
        for index in indexes {
            let named = match index {
                RANK_WILDCARD => &members[..],
                _ => members
                    .get(index as usize..=index as usize)
                    .unwrap_or_default(),
            };
            let of_job = named.iter().filter(|member| member.namespace() == name);
            ranks.extend(of_job.map(|member| member.rank));
        }
    }
    ranks
}
