//! Answers `PMIx_Query_info` about jobs, process sets, groups and tables of processes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, OnceLock};

use super::completion::Completion;
use crate::context::Context;
use crate::job::{Job, RankState};
use crate::pmix::Fetch;
use crate::pmix::ffi::{self, InfoFn, Opaque, Proc, ProcInfo, Query, Status, key, slice};
use crate::pmix::globals::{GROUPS, context, job_of};
use crate::pmix::info::{InfoList, find, strings};
use crate::util::{joined, lock};
use crate::{ProcessInfo, Reply};

const KEYS: [&str; 13] = [
    key::QUERY_SUPPORTED_KEYS,
    key::JOB_SIZE,
    key::SERVER_URI,
    key::QUERY_NAMESPACES,
    key::QUERY_NAMESPACE_INFO,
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
struct QueryKey {
    key: &'static str,
    job: Option<Arc<Job>>,
    /// The name of the job, the process set, the group or the host that it is about.
    name: Option<Vec<u8>>,
    /// The states that other nodes have reported, by rank.
    remote: Mutex<BTreeMap<u32, RankState>>,
    /// The processes that the host has listed, in a server for a tool.
    listed: OnceLock<Vec<ProcessInfo>>,
}

/// A query, which is answered when the last node that it waits for lets go of it.
struct PendingQuery {
    context: Arc<Context>,
    query_keys: Vec<QueryKey>,
    any_unsupported: bool,
    completion: Mutex<Option<Completion<InfoFn>>>,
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
    let only = || <[_; 1]>::try_from(context.jobs.all()).ok();
    let own = asker.map(|(_, job, _)| job);
    let own = own.or_else(|| only().map(|[job]| job));
    let (mut query_keys, mut any_unsupported) = (Vec::new(), false);
    for query in queries {
        // SAFETY: libpmix's arguments are valid during the call.
        let (keys, qualifiers) =
            unsafe { (strings(query.keys), slice(query.qualifiers, query.nqual)) };
        // SAFETY: libpmix made the value.
        let text = |key| Some(unsafe { find(qualifiers, key)?.text() }?.as_encoded_bytes());
        for name in keys {
            let known = KEYS.into_iter().find(|key| OsStr::new(key) == name);
            any_unsupported |= known.is_none();
            query_keys.extend(known.map(|key| {
                QueryKey {
                    key,
                    job: text(key::NSPACE).map_or(own.clone(), |name| context.jobs.named(name)),
                    name: match key {
                        key::QUERY_NAMESPACE_INFO => text(key::NSPACE),
                        key::SERVER_URI => text(key::HOSTNAME),
                        _ => text(key::PSET_NAME).or(text(key::GROUP_ID)),
                    }
                    .map(Into::into),
                    remote: Mutex::default(),
                    listed: OnceLock::new(),
                }
            }));
        }
    }
    // The refusal comes at once, so that libpmix 5 goes on to resolve peers and nodes by itself.
    if query_keys.is_empty() {
        return ffi::ERR_NOT_SUPPORTED;
    }
    let pending = Arc::new(PendingQuery {
        completion: Mutex::new(Some(Completion::new(callback, state))),
        context,
        query_keys,
        any_unsupported,
    });
    for (index, query) in pending.query_keys.iter().enumerate() {
        match (query.key, &query.job, pending.context.config.tool) {
            (key::QUERY_PROC_TABLE | key::QUERY_LOCAL_PROC_TABLE, Some(job), Some(_)) => {
                let shared = pending.clone();
                let keep = move |rows: Option<_>| {
                    let _ = rows.map(|rows| shared.query_keys[index].listed.set(rows));
                };
                pending.context.host.processes(job.id, Reply::new(keep));
            }
            (key::QUERY_PROC_TABLE, Some(job), None) => ask_other_nodes(&pending, index, job),
            _ => {}
        }
    }
    ffi::SUCCESS
}

fn ask_other_nodes(pending: &Arc<PendingQuery>, index: usize, job: &Job) {
    for &node in job.nodes.iter().filter(|&&node| node != job.spec.node) {
        let shared = pending.clone();
        let reply = Reply::new(move |table: Option<Vec<u8>>| {
            let rows: Vec<(u32, RankState)> =
                postcard::from_bytes(&table.unwrap_or_default()).unwrap_or_default();
            lock(&shared.query_keys[index].remote).extend(rows);
        });
        let request = Fetch::request(job, Fetch::RANK_STATES);
        pending.context.host.fetch(node, request, reply);
    }
}

impl Drop for PendingQuery {
    fn drop(&mut self) {
        let (context, query_keys) = (self.context.clone(), std::mem::take(&mut self.query_keys));
        let any_unsupported = self.any_unsupported;
        let Some(completion) = lock(&self.completion).take() else {
            return;
        };
        completion.infos(move |list| {
            for query in &query_keys {
                answer(&context, query, list);
            }
            match list.len() {
                0 => ffi::ERR_NOT_FOUND,
                count if count < query_keys.len() || any_unsupported => ffi::ERR_PARTIAL_SUCCESS,
                _ => ffi::SUCCESS,
            }
        });
    }
}

/// Adds the answer to `list`, if there is one.
fn answer(context: &Context, query: &QueryKey, list: &mut InfoList) -> Option<()> {
    let (key, jobs, groups) = (query.key, context.jobs.all(), lock(&GROUPS));
    let own = query.job.as_ref();
    let in_scope = own.map_or(&jobs[..], std::slice::from_ref);
    let sets = || BTreeSet::from_iter(in_scope.iter().flat_map(|job| &job.spec.process_sets));
    match key {
        key::QUERY_SUPPORTED_KEYS => list.text(key, KEYS.join(",")),
        key::QUERY_NAMESPACES => list.text(key, joined(jobs.iter().map(|job| &job.spec.name), ",")),
        key::QUERY_NAMESPACE_INFO => {
            let wanted = match query.name {
                Some(_) => std::slice::from_ref(own?),
                None => &jobs[..],
            };
            let mut each = InfoList::default();
            for job in wanted {
                each.list(key::JOB_INFO_ARRAY, name_and_command(job));
            }
            list.list(key, each)
        }
        key::QUERY_NUM_PSETS => list.size(key, sets().len()),
        key::QUERY_PSET_NAMES => list.text(key, joined(sets(), ",")),
        key::QUERY_PSET_MEMBERSHIP => {
            let name = query.name.as_deref()?;
            let members: Vec<_> = jobs.iter().flat_map(|job| members_of(job, name)).collect();
            members.first()?;
            list.array(key, ffi::PROC, members)
        }
        key::QUERY_NUM_GROUPS => list.size(key, groups.len()),
        key::QUERY_GROUP_NAMES => {
            list.text(key, Vec::from_iter(groups.keys().cloned()).join(&b','))
        }
        key::QUERY_GROUP_MEMBERSHIP => {
            list.array(key, ffi::PROC, groups.get(query.name.as_ref()?)?.clone())
        }
        // Only the launching host takes tools.
        key::SERVER_URI => {
            let here = jobs.first()?.hostname().as_bytes();
            let is_here = query.name.as_ref().is_none_or(|name| name == here);
            list.text(key, context.tool_uri.get().filter(|_| is_here)?)
        }
        key::JOB_SIZE => list.u32(key, own?.size()),
        _ => {
            let (job, is_whole) = (own?, key == key::QUERY_PROC_TABLE);
            let is_wanted = |rank| is_whole || job.local_rank(rank).is_some();
            let rows = match context.config.tool {
                Some(_) => {
                    let listed = query.listed.get()?.iter();
                    let wanted = listed.filter(|it| it.rank < job.size() && is_wanted(it.rank));
                    wanted.map(|it| row(list, job, it)).collect()
                }
                None if is_whole => rows_of_states(list, query, job, 0..job.size()),
                None => rows_of_states(list, query, job, job.local.iter().copied()),
            };
            list.array(key, ffi::PROC_INFO, rows)
        }
    };
    Some(())
}

fn name_and_command(job: &Job) -> InfoList {
    let commands = job
        .spec
        .apps
        .iter()
        .map(|app| app.argv.join(OsStr::new(" ")));
    let line = Vec::from_iter(commands).join(OsStr::new(" : "));
    let mut keys = InfoList::default();
    keys.text(key::NSPACE, &job.spec.name)
        .text(key::CMD_LINE, line.as_bytes());
    keys
}

fn members_of(job: &Job, set: &[u8]) -> Vec<Proc> {
    let programs = job.spec.apps.iter().zip(&job.app_starts);
    let sets = job.spec.process_sets.iter().zip(programs);
    sets.filter(|(name, _)| name.as_bytes() == set)
        .flat_map(|(_, (app, &first))| first..first + app.ranks)
        .map(|rank| Proc::new(job.spec.name.as_bytes(), rank))
        .collect()
}

/// Makes the rows from what this node and the others know of their ranks.
fn rows_of_states(
    list: &mut InfoList,
    query: &QueryKey,
    job: &Job,
    ranks: impl Iterator<Item = u32>,
) -> Vec<ProcInfo> {
    let remote = lock(&query.remote);
    let of_rank = |rank| {
        let loss = job.loss(rank).filter(|loss| loss.status != 0);
        let state = job.rank_state(rank).or(remote.get(&rank).copied());
        let program = job.app_of(rank).1.argv.first();
        // A node that does not answer has left, with all its ranks.
        let has_exited = state.is_none_or(|state| state.exited);
        let process = ProcessInfo {
            rank,
            pid: state.map_or(0, |state| state.pid),
            executable: program.map_or(OsStr::new(""), AsRef::as_ref).into(),
            status: loss.map(|loss| loss.status).or(has_exited.then_some(0)),
            signalled: loss.is_some_and(|loss| loss.signalled),
        };
        let mut row = row(list, job, &process);
        if process.status.is_none() && state.is_some_and(|state| state.unfinalized > 0) {
            row.state = ffi::PROC_STATE_CONNECTED;
        }
        row
    };
    ranks.map(of_rank).collect()
}

fn row(list: &mut InfoList, job: &Job, process: &ProcessInfo) -> ProcInfo {
    let node = job.spec.ranks.node_of(process.rank).unwrap_or(0);
    ProcInfo {
        process: Proc::new(job.spec.name.as_bytes(), process.rank),
        hostname: list.keep_text(job.spec.hosts[node as usize].as_bytes()),
        executable: list.keep_text(process.executable.as_bytes()),
        pid: process.pid as libc::pid_t,
        exit_code: process.status.unwrap_or(0),
        state: match process.status {
            None => ffi::PROC_STATE_RUNNING,
            Some(_) if process.signalled => ffi::PROC_STATE_ABORTED_BY_SIG,
            Some(0) => ffi::PROC_STATE_TERMINATED,
            Some(_) => ffi::PROC_STATE_TERM_NON_ZERO,
        },
    }
}
