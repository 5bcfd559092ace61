//! Lets libpmix's collectives end without this node's ranks that have gone.
//!
//! libpmix calls its host only when all local members have entered, and stops counting a rank only
//! when it sees its link end before it has finalised. For a rank that has no such link, the server
//! connects in its name, with a copy of another client's handshake, and disconnects.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use super::request_parser::{PendingCollective, RequestParser};
use crate::context::Context;
use crate::job::Job;
use crate::pmix::ffi::RANK_WILDCARD;
use crate::pmix::globals::GROUPS;
use crate::pmix::libpmix_server::LibpmixServer;
use crate::pmix::proxy::{Proxy, close_and_wait};
use crate::util::lock;
use crate::{Loss, NamespaceId, Process};

/// The event that decides which collectives [`LostRanks::check_collectives`] looks at.
#[derive(Clone, Copy)]
pub(crate) enum Trigger {
    /// This link's client asks for one, of which libpmix does not know yet.
    Request(usize),
    /// This rank of this node is lost.
    Loss(Process),
    /// The host has ended one without a member. The loss of a remote rank is no trigger, since that
    /// rank may have left a fence that is complete and still to end here.
    PartialAnswer,
}

#[derive(Default)]
pub(crate) struct LostRanks {
    /// The ranks that libpmix is to stop counting, each with the requests to send in its name first.
    to_remove: BTreeMap<Process, Vec<u8>>,
    /// The ranks that ended well. They stay counted until a collective names one, as few jobs do.
    finalized: BTreeSet<Process>,
}

impl LostRanks {
    pub(crate) fn add(&mut self, process: Process, loss: Loss) {
        if loss.is_orderly() {
            self.finalized.insert(process);
        } else {
            self.to_remove.entry(process).or_default();
        }
    }

    pub(crate) fn remove_job(&mut self, id: NamespaceId) {
        self.to_remove.retain(|process, _| process.namespace != id);
        self.finalized.retain(|process| process.namespace != id);
    }

    /// Marks the collectives that name a lost rank as partial, and marks that rank for removal.
    pub(crate) fn check_collectives(
        &mut self,
        context: &Context,
        proxy: &mut Proxy,
        trigger: Trigger,
    ) {
        let (link, lost) = match trigger {
            Trigger::Request(link) => (Some(link), None),
            Trigger::Loss(process) => (None, Some(process)),
            Trigger::PartialAnswer => (None, None),
        };
        let mut jobs = context.jobs.all();
        jobs.retain(|job| job.losses() > 0 && lost.is_none_or(|it| it.namespace == job.id));
        let mut groups = BTreeMap::new();
        for job in jobs {
            let is_lost = |rank: u32| {
                rank == RANK_WILDCARD
                    || lost.map_or_else(|| job.loss(rank).is_some(), |it| it.rank == rank)
            };
            for parser in proxy.parsers_mut(link) {
                let client = parser.rank_in(&job);
                for pending in &mut parser.pending {
                    let mut missing = named_ranks(pending, &job);
                    missing.retain(|&rank| is_lost(rank));
                    if missing.is_empty() {
                        continue;
                    }
                    for rank in missing {
                        self.mark_for_removal(job.id, rank);
                    }
                    let is_new = !std::mem::replace(&mut pending.is_partial, true);
                    let first_time = client.filter(|_| is_new && pending.is_first);
                    if let Some(problem) = first_time.and_then(|rank| job.unmatched_program(rank)) {
                        context.host.problem(problem);
                    }
                    if let Some(group) = pending.group() {
                        groups.insert(group.to_vec(), pending.message());
                    }
                }
            }
        }
        // A group's collective that waits only for the lost rank ends only if that enters it.
        if let Some(requests) = lost.and_then(|process| self.to_remove.get_mut(&process)) {
            requests.extend(groups.into_values().flatten());
        }
    }

    fn mark_for_removal(&mut self, job: NamespaceId, rank: u32) {
        let first = job.rank(if rank == RANK_WILDCARD { 0 } else { rank });
        while let Some(&process) = self.finalized.range(first..=job.rank(rank)).next() {
            self.finalized.remove(&process);
            self.to_remove.entry(process).or_default();
        }
    }

    /// Removes the marked ranks. One stays marked while no client has a handshake to copy.
    pub(crate) fn remove_marked(
        &mut self,
        context: &Context,
        proxy: &mut Proxy,
        libpmix: &mut LibpmixServer,
    ) {
        if !proxy.parses {
            // Nothing shows when a collective names a rank, so each is deregistered at once.
            let finalized = std::mem::take(&mut self.finalized).into_iter();
            self.to_remove.extend(finalized.map(|it| (it, Vec::new())));
        }
        self.to_remove.retain(|process, requests| {
            let Some(job) = context.jobs.get(process.namespace) else {
                return false;
            };
            let is_ready = !proxy.parses
                || disconnect(context, proxy, libpmix, (&job, process.rank), requests).is_some();
            if is_ready {
                libpmix.deregister_client(&job, process.rank);
            }
            !is_ready
        });
    }
}

/// Has libpmix see a connection of this rank send `requests` and end, if that can be done yet.
fn disconnect(
    context: &Context,
    proxy: &mut Proxy,
    libpmix: &LibpmixServer,
    (job, rank): (&Job, u32),
    requests: &mut Vec<u8>,
) -> Option<()> {
    let is_its = |client: &RequestParser| client.rank_in(job) == Some(rank);
    let is_unfinalized = job.rank_state(rank).is_some_and(|it| it.unfinalized > 0);
    let (link, handshake) = if is_unfinalized && proxy.clients().any(is_its) {
        if proxy
            .clients()
            .any(|it| is_its(it) && !it.pending.is_empty())
        {
            requests.clear();
        }
        (proxy.take_last(is_its), Vec::new())
    } else {
        let jobs = context.jobs.all();
        let copy = |it: &RequestParser| jobs.iter().find_map(|own| it.handshake_as(own, job, rank));
        let handshake = proxy.clients().find_map(copy)?;
        (libpmix.connect().ok(), handshake)
    };
    if let Some(mut link) = link {
        let _ = link.set_nonblocking(false);
        let _ = link.write_all(&[&handshake[..], requests].concat());
        close_and_wait(link);
    }
    Some(())
}

/// Returns the ranks of `job` that a collective names, by themselves or through a group.
fn named_ranks(pending: &PendingCollective, job: &Job) -> Vec<u32> {
    let name = job.spec.name.as_bytes();
    let mut ranks = pending.ranks_of(name);
    for (group, members) in &*lock(&GROUPS) {
        let indexes = match pending.is_about(group) {
            true => vec![RANK_WILDCARD],
            false => pending.ranks_of(group),
        };
        for index in indexes {
            let named = match index {
                RANK_WILDCARD => Some(&members[..]),
                _ => members.get(index as usize..=index as usize),
            };
            let named = named.into_iter().flatten();
            ranks.extend(named.filter(|it| it.namespace() == name).map(|it| it.rank));
        }
    }
    ranks
}
