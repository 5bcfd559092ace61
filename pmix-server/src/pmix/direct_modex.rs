//! Serves direct modex, in which another node fetches the data that a rank here has committed.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, mpsc};

use serde::{Deserialize, Serialize};

use super::Command;
use super::ffi::{self, Opaque, Pmix, Proc, Status, slice};
use super::globals::post;
use super::libpmix_server::server_process;
use crate::context::Context;
use crate::job::Job;
use crate::{NamespaceId, Process, Reply};

/// A request for the data that a rank committed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Fetch {
    namespace: String,
    rank: u32,
}

impl Fetch {
    /// In place of a rank, this asks for the states of all of the node's ranks.
    pub(crate) const RANK_STATES: u32 = ffi::RANK_WILDCARD;

    /// Returns the job and the rank that a request is for.
    pub(crate) fn read(context: &Context, request: &[u8]) -> Option<(Arc<Job>, u32)> {
        let Self { namespace, rank } = postcard::from_bytes(request).ok()?;
        Some((context.jobs.named(namespace.as_bytes())?, rank))
    }

    pub(crate) fn request(job: &Job, rank: u32) -> Vec<u8> {
        let namespace = job.spec.name.clone();
        let fetch = Self { namespace, rank };
        postcard::to_stdvec(&fetch).expect("a string and a number always serialise")
    }
}

pub(crate) struct DirectModex {
    pmix: &'static Pmix,
    /// The fetches that libpmix holds until the rank commits, by number.
    fetches: HashMap<u64, (Process, Reply)>,
    last_fetch: u64,
    /// The data that each deregistered rank had committed.
    saved: HashMap<Process, Option<Vec<u8>>>,
}

impl DirectModex {
    pub(crate) fn new(pmix: &'static Pmix) -> Self {
        Self {
            pmix,
            fetches: HashMap::new(),
            last_fetch: 0,
            saved: HashMap::new(),
        }
    }

    pub(crate) fn serve(&mut self, context: &Context, request: &[u8], reply: Reply) {
        let wanted = Fetch::read(context, request);
        let Some((job, rank)) = wanted.filter(|(job, rank)| job.local_rank(*rank).is_some()) else {
            return;
        };
        match self.saved.get(&job.id.rank(rank)) {
            Some(Some(data)) => return reply.send(data.clone()),
            Some(None) => return,
            None => self.last_fetch += 1,
        }
        let number = self.last_fetch;
        self.fetches.insert(number, (job.id.rank(rank), reply));
        let reply = Reply::new(move |data| post(Command::Fetched(number, data)));
        self.request(&Proc::new(job.spec.name.as_bytes(), rank), reply);
        if job.has_exited(rank) {
            self.fail_unless_ready(number);
        }
    }

    pub(crate) fn finish(&mut self, number: u64, data: Option<Vec<u8>>) {
        if let (Some((_, reply)), Some(data)) = (self.fetches.remove(&number), data) {
            reply.send(data);
        }
    }

    pub(crate) fn handle_exit(&self, process: Process) {
        let waiting = self.fetches.iter().filter(|(_, it)| it.0 == process);
        waiting.for_each(|(&number, _)| self.fail_unless_ready(number));
    }

    pub(crate) fn remove_job(&mut self, id: NamespaceId) {
        self.fetches.retain(|_, it| it.0.namespace != id);
        self.saved.retain(|process, _| process.namespace != id);
    }

    /// Deregisters a rank. If `saves` is set, other nodes can still fetch what it had committed.
    pub(crate) fn deregister_client(&mut self, job: &Job, rank: u32, saves: bool) {
        let process = Proc::new(job.spec.name.as_bytes(), rank);
        let (sender, committed) = mpsc::channel();
        if saves {
            self.request(&process, Reply::new(move |data| drop(sender.send(data))));
        }
        // SAFETY: without a callback, it returns when it is done.
        unsafe { (self.pmix.deregister_client)(&process, None, ptr::null_mut()) };
        // libpmix works in order, so it has answered by now if the rank ever committed.
        let data = committed.try_recv().ok().flatten();
        self.saved.insert(job.id.rank(rank), data);
    }

    /// Fails a fetch unless libpmix can answer it now: for a rank that exited without committing,
    /// it would wait for ever. It works in order, and answers for its own namespace at once.
    fn fail_unless_ready(&self, number: u64) {
        let reply = Reply::new(move |_| post(Command::Fetched(number, None)));
        self.request(&server_process(ffi::RANK_WILDCARD), reply);
    }

    fn request(&self, process: &Proc, reply: Reply) {
        unsafe extern "C" fn answered(status: Status, data: *mut u8, length: usize, reply: Opaque) {
            // SAFETY: `reply` is the box made below, and the data is valid during this one call.
            let (reply, data) =
                unsafe { (Box::<Reply>::from_raw(reply.cast()), slice(data, length)) };
            if status == ffi::SUCCESS {
                reply.send(data.to_vec());
            }
        }
        let reply = Box::into_raw(Box::new(reply));
        // SAFETY: libpmix copies the name, and calls back exactly if it reports success.
        unsafe {
            if (self.pmix.dmodex_request)(process, answered, reply.cast()) != ffi::SUCCESS {
                drop(Box::from_raw(reply));
            }
        }
    }
}
