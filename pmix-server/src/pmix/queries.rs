//! `PMIx_Query_info`: jobs, process sets, groups and tables of processes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

use super::callbacks::{context, job_of, slice};
use super::ffi::{self, InfoFn, Opaque, Proc, ProcInfo, Query, Status, key};
use super::finish::Unfinished;
use super::info::{InfoList, find, strings};
use super::running::Fetch;
use crate::context::Context;
use crate::job::{Condition, Job};
use crate::{Reply, joined, lock};

const KEYS: [&str; 10] = [
    key::QUERY_SUPPORTED_KEYS,
    key::QUERY_NAMESPACES,
    key::QUERY_NUM_PSETS,
    key::QUERY_PSET_NAMES,
    key::QUERY_PSET_MEMBERSHIP,
    key::QUERY_NUM_GROUPS,
    key::QUERY_GROUP_NAMES,
    key::QUERY_GROUP_MEMBERSHIP,
    key::QUERY_PROC_TABLE,
    key::QUERY_LOCAL_PROC_TABLE,
];

/// One key of a query, with its qualifiers.
struct Question {
    key: &'static str,
    job: Option<Arc<Job>>,
    /// Of a process set or a group.
    name: Option<Vec<u8>>,
}

/// A query, which is answered when the last node that it waits for lets go of it.
struct Inquiry {
    context: Arc<Context>,
    questions: Vec<Question>,
    any_unsupported: bool,
    /// What other nodes have said of their ranks, by question and rank.
    conditions: Mutex<BTreeMap<(usize, u32), Condition>>,
    unfinished: Mutex<Option<Unfinished<InfoFn>>>,
}

pub(super) unsafe extern "C" fn query(
    asker: *const Proc,
    queries: *const Query,
    count: usize,
    callback: InfoFn,
    state: Opaque,
) -> Status {
    let Some(context) = context() else {
        return ffi::ERR_UNREACH;
    };
    // SAFETY: libpmix's arguments are valid during the call.
    let (asker, queries) = unsafe { (job_of(asker), slice(queries, count)) };
    // libpmix 4.2 and 5.0 name themselves as the asker.
    let only = || {
        Some(context.jobs.all())
            .filter(|jobs| jobs.len() == 1)?
            .pop()
    };
    let own = asker.map(|(_, job, _)| job).or_else(only);
    let (mut questions, mut any_unsupported) = (Vec::new(), false);
    for query in queries {
        // SAFETY: as above.
        let (keys, qualifiers) =
            unsafe { (strings(query.keys), slice(query.qualifiers, query.nqual)) };
        // SAFETY: libpmix made the value.
        let text = |key| Some(unsafe { find(qualifiers, key)?.text() }?.to_bytes());
        for asked in keys {
            let known = KEYS.into_iter().find(|key| OsStr::new(key) == asked);
            any_unsupported |= known.is_none();
            questions.extend(known.map(|key| Question {
                key,
                job: text(key::NSPACE).map_or(own.clone(), |name| context.jobs.named(name)),
                name: text(key::PSET_NAME).or(text(key::GROUP_ID)).map(Into::into),
            }));
        }
    }
    // At once, so that libpmix 5 goes on to resolve peers and nodes by itself.
    if questions.is_empty() {
        return ffi::ERR_NOT_SUPPORTED;
    }
    let inquiry = Arc::new(Inquiry {
        unfinished: Mutex::new(Some(Unfinished::new(&context, callback, state))),
        context,
        questions,
        any_unsupported,
        conditions: Mutex::default(),
    });
    for (index, question) in inquiry.questions.iter().enumerate() {
        if let (key::QUERY_PROC_TABLE, Some(job)) = (question.key, &question.job) {
            ask_other_nodes(&inquiry, index, job);
        }
    }
    ffi::SUCCESS
}

fn ask_other_nodes(inquiry: &Arc<Inquiry>, index: usize, job: &Job) {
    for &node in job.nodes.iter().filter(|&&node| node != job.spec.node) {
        let shared = inquiry.clone();
        let reply = Reply::new(move |table: Option<Vec<u8>>| {
            let rows: Vec<(u32, Condition)> =
                postcard::from_bytes(&table.unwrap_or_default()).unwrap_or_default();
            let rows = rows
                .into_iter()
                .map(|(rank, condition)| ((index, rank), condition));
            lock(&shared.conditions).extend(rows);
        });
        let request = Fetch::request(job, Fetch::CONDITIONS);
        inquiry.context.host.fetch(node, request, reply);
    }
}

impl Drop for Inquiry {
    fn drop(&mut self) {
        let (context, questions) = (self.context.clone(), std::mem::take(&mut self.questions));
        let conditions = std::mem::take(&mut *lock(&self.conditions));
        let (any_unsupported, Some(unfinished)) =
            (self.any_unsupported, lock(&self.unfinished).take())
        else {
            return;
        };
        unfinished.infos(move |list| {
            for (index, question) in questions.iter().enumerate() {
                answer(
                    &context,
                    question,
                    &|rank| conditions.get(&(index, rank)).copied(),
                    list,
                );
            }
            match list.len() {
                0 => ffi::ERR_NOT_FOUND,
                count if count < questions.len() || any_unsupported => ffi::ERR_PARTIAL_SUCCESS,
                _ => ffi::SUCCESS,
            }
        });
    }
}

/// Adds the answer to `list`, if there is one.
fn answer(
    context: &Context,
    question: &Question,
    remote: &dyn Fn(u32) -> Option<Condition>,
    list: &mut InfoList,
) -> Option<()> {
    let (key, jobs, groups) = (question.key, context.jobs.all(), lock(&context.groups));
    let in_scope = question
        .job
        .as_ref()
        .map_or(&jobs[..], std::slice::from_ref);
    let sets = || -> BTreeSet<_> {
        in_scope
            .iter()
            .flat_map(|job| &job.spec.process_sets)
            .collect()
    };
    match key {
        key::QUERY_SUPPORTED_KEYS => list.text(key, KEYS.join(",")),
        key::QUERY_NAMESPACES => list.text(key, joined(jobs.iter().map(|job| &job.spec.name), ",")),
        key::QUERY_NUM_PSETS => list.size(key, sets().len()),
        key::QUERY_PSET_NAMES => list.text(key, joined(sets(), ",")),
        key::QUERY_PSET_MEMBERSHIP => {
            let name = question.name.as_deref()?;
            let members: Vec<_> = jobs.iter().flat_map(|job| members_of(job, name)).collect();
            list.array(
                key,
                ffi::PROC,
                Some(members).filter(|members| !members.is_empty())?,
            )
        }
        key::QUERY_NUM_GROUPS => list.size(key, groups.len()),
        key::QUERY_GROUP_NAMES => list.text(
            key,
            joined(groups.keys().map(|name| String::from_utf8_lossy(name)), ","),
        ),
        key::QUERY_GROUP_MEMBERSHIP => {
            list.array(key, ffi::PROC, groups.get(question.name.as_ref()?)?.clone())
        }
        key::QUERY_PROC_TABLE => {
            let job = question.job.as_ref()?;
            table(list, key, job, 0..job.size(), remote)
        }
        _ => {
            let job = question.job.as_ref()?;
            table(list, key, job, job.local.iter().copied(), remote)
        }
    };
    Some(())
}

fn members_of(job: &Job, set: &[u8]) -> Vec<Proc> {
    let programs = job
        .spec
        .process_sets
        .iter()
        .zip(&job.spec.apps)
        .zip(&job.app_starts);
    programs
        .filter(|((name, _), _)| name.as_bytes() == set)
        .flat_map(|((_, app), &first)| first..first + app.ranks)
        .map(|rank| Proc::new(job.spec.name.as_bytes(), rank))
        .collect()
}

fn table<'a>(
    list: &'a mut InfoList,
    key: &str,
    job: &Job,
    ranks: impl Iterator<Item = u32>,
    remote: &dyn Fn(u32) -> Option<Condition>,
) -> &'a mut InfoList {
    let row = |rank| {
        let (condition, loss) = (job.condition(rank).or(remote(rank)), job.loss(rank));
        let node = job.spec.ranks.node_of(rank).unwrap_or(0);
        let program = job.app_of(rank).1.argv.first();
        ProcInfo {
            process: Proc::new(job.spec.name.as_bytes(), rank),
            hostname: list.keep_text(job.spec.hosts[node as usize].as_bytes()),
            executable: list.keep_text(program.map_or(&[], |program| program.as_bytes())),
            pid: condition.map_or(0, |condition| condition.pid as libc::pid_t),
            exit_code: loss.map_or(0, |loss| loss.status),
            state: match (loss, condition) {
                (Some(loss), _) if loss.signalled => ffi::PROC_STATE_ABORTED_BY_SIG,
                (Some(loss), _) if loss.status != 0 => ffi::PROC_STATE_TERM_NON_ZERO,
                // A node that does not answer has left, with all its ranks.
                (_, None | Some(Condition { exited: true, .. })) => ffi::PROC_STATE_TERMINATED,
                (
                    _,
                    Some(Condition {
                        unfinalized: 1.., ..
                    }),
                ) => ffi::PROC_STATE_CONNECTED,
                _ => ffi::PROC_STATE_RUNNING,
            },
        }
    };
    let rows: Vec<_> = ranks.map(row).collect();
    list.array(key, ffi::PROC_INFO, rows)
}
