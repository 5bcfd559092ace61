//! libpmix while it runs as a server: every call into it, behind a safe type.

use std::collections::{HashMap, HashSet};
use std::ffi::{CString, OsStr, OsString, c_char};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::callbacks::{self, Pending};
use super::ffi::{self, Opaque, Proc, Status, key};
use super::finish::Errand;
use super::info::{InfoList, take_string, variable};
use super::library::Library;
use super::{describe, events, gate, segments, topology};
use crate::context::{self, Context};
use crate::job::Job;
use crate::{Error, Notice, Process, Reply};

/// The server's own name; its rank is always 0.
pub(super) const SERVER_NAMESPACE: &str = "prun-server";
/// The standard does not say who frees a fence's data. On untested releases it is left alone.
pub(super) static HOST_FREES_FENCE_DATA: OnceLock<bool> = OnceLock::new();

/// A request for the data that a rank committed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Fetch {
    namespace: String,
    rank: u32,
}

impl Fetch {
    /// In place of a rank, asks how far each of the node's ranks has come.
    pub(super) const CONDITIONS: u32 = ffi::RANK_WILDCARD;

    /// The job and the rank that a request is for.
    pub(super) fn read(context: &Context, request: &[u8]) -> Option<(Arc<Job>, u32)> {
        let Self { namespace, rank } = postcard::from_bytes(request).ok()?;
        Some((context.jobs.named(namespace.as_bytes())?, rank))
    }

    pub(crate) fn request(job: &Job, rank: u32) -> Vec<u8> {
        let fetch = Self {
            namespace: job.spec.name.clone(),
            rank,
        };
        postcard::to_stdvec(&fetch).expect("a string and a number always serialise")
    }
}

/// PMIx work for the server's thread.
pub(crate) enum Command {
    /// The host answered a fence or a fetch.
    Answer(Pending, Status, Vec<u8>),
    Run(Errand),
    Announce(Notice),
    /// Another node wants a rank's data.
    Fetch(Vec<u8>, Reply),
    /// libpmix has, or does not have, the data for the fetch with this number.
    Fetched(u64, Option<Vec<u8>>),
    Deliver(Vec<u8>),
    Exited(Process),
}

pub(super) struct Running {
    library: &'static Library,
    context: Arc<Context>,
    /// `None` only while libpmix starts.
    listener: Option<gate::Listener>,
    /// Other nodes' fetches that libpmix holds until the rank commits.
    fetches: HashMap<u64, (Process, Reply)>,
    next_fetch: u64,
    /// What the ranks that libpmix has been made to forget had committed, for other nodes.
    forgotten: HashMap<Process, Option<Vec<u8>>>,
    /// The shared store's files that have been tidied; `None` where they are left alone.
    segments: Option<HashSet<PathBuf>>,
}

pub(super) fn server_dir(context: &Context) -> PathBuf {
    context.config.temp_dir.join("pmix")
}

fn create_dir(path: &Path) -> Result<(), Error> {
    let created = std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path);
    created.map_err(|error| {
        Error::Pmix(format!(
            "cannot create the folder {}: {error}; make room there, or set another TMPDIR",
            path.display()
        ))
    })
}

impl Running {
    /// Starts libpmix on the node that `job` calls this one. `shares` says whether a job is to
    /// use a shared store.
    pub(super) fn start(
        context: &Arc<Context>,
        library: &'static Library,
        tested: bool,
        shares: bool,
        job: &Job,
    ) -> Result<Self, Error> {
        if !callbacks::claim(context, &library.pmix) {
            return Err(Error::Pmix(
                "libpmix has already been started in this process".into(),
            ));
        }
        HOST_FREES_FENCE_DATA.get_or_init(|| tested);
        let folder = server_dir(context);
        create_dir(&folder)?;
        let mut settings = InfoList::default();
        settings
            .text(key::SERVER_NSPACE, SERVER_NAMESPACE)
            .rank(key::SERVER_RANK, 0)
            .text(key::HOSTNAME, job.hostname())
            .text(key::SERVER_TMPDIR, folder.as_os_str().as_bytes())
            .text(key::SYSTEM_TMPDIR, folder.as_os_str().as_bytes())
            .flag(key::SERVER_REMOTE_CONNECTIONS, false)
            .flag(key::TCP_DISABLE_IPV6, true)
            .flag(key::SERVER_SHARE_TOPOLOGY, true);
        // libpmix 4 makes files for its shared stores even so, which costs less in memory than on disk.
        if !shares {
            settings.text(key::DSTPATH, context.config.shm_dir.as_os_str().as_bytes());
        }
        // Without one from the host, libpmix discovers the topology itself, I/O devices and all.
        let given = library
            .hwloc
            .as_ref()
            .and_then(|hwloc| topology::from_xml(hwloc, context.topology()?));
        if let Some(topology) = given {
            settings.topology(key::TOPOLOGY2, topology);
        }
        // SAFETY: the module is static, and libpmix copies the settings.
        library.check("start", unsafe {
            (library.pmix.init)(&callbacks::MODULE, settings.as_ptr(), settings.len())
        })?;

        let mut running = Self {
            library,
            context: context.clone(),
            listener: None,
            fetches: HashMap::new(),
            next_fetch: 0,
            forgotten: HashMap::new(),
            segments: (tested && shares).then(HashSet::new),
        };
        // The temporary folder may be on a file system that has no sockets.
        let listener = gate::Listener::take_over(running.address()?, &context.config.shm_dir)
            .map_err(Error::io("close libpmix's port to other users"))?;
        running.listener = Some(listener);
        running.withdraw_topology(key::LOCAL_TOPO);
        running.withdraw_topology(key::HWLOC_XML_V1);
        Ok(running)
    }

    /// Leaves a copy of the topology's XML out of later jobs, if ranks can map the topology from a
    /// file. libpmix leaks a job's whole information whenever a rank of another job asks about it.
    fn withdraw_topology(&self, key: &'static str) {
        if server_dir(&self.context).join("hwloc.sm").exists() {
            let mut keys = InfoList::default();
            keys.flag(key, true);
            // SAFETY: without a callback, it returns when it has read the keys.
            unsafe {
                (self.library.pmix.deregister_resources)(
                    keys.as_ptr(),
                    keys.len(),
                    None,
                    ptr::null_mut(),
                )
            };
        }
    }

    /// Where libpmix listens at first, from a URI such as `prun-server.0;tcp4://127.0.0.1:4242`.
    fn address(&self) -> Result<SocketAddr, Error> {
        let uri = self.own_string(key::SERVER_URI).unwrap_or_default();
        let address = uri
            .split_once(";tcp4://")
            .and_then(|(_, address)| address.parse().ok());
        let local = address.filter(|address: &SocketAddr| address.ip().is_loopback());
        local.ok_or_else(|| {
            Error::Pmix(
                "libpmix does not listen on 127.0.0.1; check the PMIX_MCA_ptl settings".into(),
            )
        })
    }

    fn own_string(&self, key: &str) -> Option<String> {
        let (pmix, key) = (&self.library.pmix, CString::new(key).ok()?);
        let mut value = ptr::null_mut();
        // SAFETY: on success the value is ours and from `malloc`; its kind says what it holds.
        unsafe {
            let status = (pmix.get)(
                &Proc::new(SERVER_NAMESPACE.as_bytes(), 0),
                key.as_ptr(),
                ptr::null(),
                0,
                &mut value,
            );
            let found = value.as_mut().filter(|_| status == ffi::SUCCESS)?;
            let text = found.text().map(|text| text.to_string_lossy().into_owned());
            (pmix.value_destruct)(value);
            libc::free(value.cast());
            text
        }
    }

    /// The variables that libpmix wants a process to have.
    pub(super) fn variables(&self, namespace: &str, rank: u32) -> Vec<(String, OsString)> {
        let mut array: *mut *mut c_char = ptr::null_mut();
        let mut variables = Vec::new();
        // SAFETY: libpmix leaves null, or a null-terminated array of strings, all from `malloc`.
        // What it has set by then is right even if it goes on to fail.
        unsafe {
            (self.library.pmix.setup_fork)(&Proc::new(namespace.as_bytes(), rank), &mut array);
            let mut next = array;
            while let Some(entry) = next.as_ref().and_then(|&entry| take_string(entry)) {
                variables.push(entry.into_bytes());
                next = next.add(1);
            }
            libc::free(array.cast());
        }
        let split = |entry: &Vec<u8>| {
            let (name, value) = variable(OsStr::from_bytes(entry))?;
            Some((name.to_string_lossy().into(), value))
        };
        variables.iter().filter_map(split).collect()
    }

    pub(super) fn connect(&self) -> std::io::Result<UnixStream> {
        let listener = self.listener.as_ref();
        listener.ok_or(std::io::ErrorKind::NotConnected)?.connect()
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.listener
            .as_ref()
            .is_some_and(gate::Listener::has_backlog)
    }

    pub(super) fn register(&self, job: &Job) -> Result<(), Error> {
        unsafe extern "C" fn ignore(_: Status, _: Opaque) {}

        let Self {
            library, context, ..
        } = self;
        let (name, none) = (job.spec.name.as_bytes(), ptr::null_mut());
        let job_dir = server_dir(context).join(job.id.0.to_string());
        create_dir(&job_dir)?;
        if job.spec.parent.is_some() {
            self.withdraw_topology(key::HWLOC_XML_V2);
        }
        let infos = describe::job(&library.pmix, job, &server_dir(context), &job_dir);
        let whole = Proc::new(name, ffi::RANK_WILDCARD);
        // SAFETY: without a callback, it returns when it has copied the infos.
        let status = unsafe {
            (library.pmix.register_nspace)(
                whole.nspace.as_ptr(),
                job.local.len() as i32,
                infos.as_ptr(),
                infos.len(),
                None,
                none,
            )
        };
        library.check("register the job", status)?;
        for rank in &job.local {
            // libpmix works in order, so waiting for the last is waiting for all.
            let done = (Some(rank) != job.local.last()).then_some(ignore as ffi::OpFn);
            // SAFETY: it copies the name before it returns.
            let status = unsafe {
                (library.pmix.register_client)(
                    &Proc::new(name, *rank),
                    libc::geteuid(),
                    libc::getegid(),
                    none,
                    done,
                    none,
                )
            };
            library.check("register a rank", status)?;
        }
        Ok(())
    }

    /// Also removes the files that the job's ranks asked to have cleaned up.
    pub(super) fn deregister(&mut self, job: &Job) {
        let whole = Proc::new(job.spec.name.as_bytes(), ffi::RANK_WILDCARD);
        // SAFETY: without a callback, it returns when it is done.
        unsafe {
            (self.library.pmix.deregister_nspace)(whole.nspace.as_ptr(), None, ptr::null_mut())
        };
        self.fetches
            .retain(|_, (process, _)| process.namespace != job.id);
        self.forgotten
            .retain(|process, _| process.namespace != job.id);
        let _ = std::fs::remove_dir_all(server_dir(&self.context).join(job.id.0.to_string()));
    }

    pub(super) fn handle(&mut self, command: Command) {
        match command {
            Command::Answer(pending, status, data) => pending.answer(status, data),
            Command::Run(errand) => self.run(errand),
            Command::Announce(notice) => {
                events::announce(&self.library.pmix, &self.context, notice);
            }
            Command::Fetch(request, reply) => self.fetch(&request, reply),
            Command::Fetched(number, data) => {
                if let (Some((_, reply)), Some(data)) = (self.fetches.remove(&number), data) {
                    reply.send(data);
                }
            }
            Command::Deliver(event) => {
                if events::deliver(&self.library.pmix, &event).is_none() {
                    tracing::warn!("dropped a malformed PMIx event from another node");
                }
            }
            Command::Exited(process) => {
                let waiting = self
                    .fetches
                    .iter()
                    .filter(|(_, (wanted, _))| *wanted == process);
                for (&number, _) in waiting {
                    self.give_up(number);
                }
            }
        }
    }

    /// Runs an errand on libpmix's thread, which calls back even when it had nobody to forget.
    fn run(&self, errand: Errand) {
        unsafe extern "C" fn arrived(_: Status, errand: Opaque) {
            // SAFETY: it is the box made below, and libpmix calls back once.
            let (pmix, errand) =
                *unsafe { Box::from_raw(errand.cast::<(&'static ffi::Pmix, Errand)>()) };
            (errand.0)(pmix);
        }
        let pmix = &self.library.pmix;
        let errand = Box::into_raw(Box::new((pmix, errand)));
        // SAFETY: libpmix copies the name.
        unsafe {
            (pmix.deregister_client)(&Proc::new(b"prun nobody", 0), Some(arrived), errand.cast())
        };
    }

    /// Frees what the shared store has taken and not used.
    pub(super) fn tidy(&mut self) {
        let Some(seen) = &mut self.segments else {
            return;
        };
        for path in segments::new_in(&server_dir(&self.context), seen) {
            self.run(Errand(Box::new(move |_| {
                let _ = segments::free_zeroes(&path);
            })));
        }
    }

    /// Has libpmix no longer count a rank among this node's, when a collective names it.
    pub(super) fn forget(&mut self, job: &Job, rank: u32) {
        let process = Proc::new(job.spec.name.as_bytes(), rank);
        let (sender, committed) = mpsc::channel();
        if self.context.jobs.span_nodes() {
            self.request(&process, Reply::new(move |data| drop(sender.send(data))));
        }
        // SAFETY: without a callback, it returns when it is done.
        unsafe { (self.library.pmix.deregister_client)(&process, None, ptr::null_mut()) };
        // libpmix works in order, so it has answered by now if the rank ever committed.
        self.forgotten
            .insert(job.id.rank(rank), committed.try_recv().ok().flatten());
    }

    fn fetch(&mut self, request: &[u8], reply: Reply) {
        let wanted = Fetch::read(&self.context, request);
        let Some((job, rank)) = wanted.filter(|(job, rank)| job.local_rank(*rank).is_some()) else {
            return;
        };
        match self.forgotten.get(&job.id.rank(rank)) {
            Some(Some(data)) => return reply.send(data.clone()),
            Some(None) => return,
            None => {}
        }
        let number = self.next_fetch;
        self.next_fetch += 1;
        self.fetches.insert(number, (job.id.rank(rank), reply));
        self.ask(&Proc::new(job.spec.name.as_bytes(), rank), number, true);
        if job.has_exited(rank) {
            self.give_up(number);
        }
    }

    /// Fails a fetch unless libpmix can answer it now: for a rank that exited without committing,
    /// it would wait for ever. It works in order, and answers for its own namespace at once.
    fn give_up(&self, number: u64) {
        self.ask(
            &Proc::new(SERVER_NAMESPACE.as_bytes(), ffi::RANK_WILDCARD),
            number,
            false,
        );
    }

    /// Asks for a process's data, and posts the outcome as that of fetch `number`.
    fn ask(&self, process: &Proc, number: u64, wanted: bool) {
        let reply = self.context.reply(move |data| {
            context::Command::Pmix(Command::Fetched(number, data.filter(|_| wanted)))
        });
        self.request(process, reply);
    }

    fn request(&self, process: &Proc, reply: Reply) {
        unsafe extern "C" fn answered(status: Status, data: *mut u8, length: usize, reply: Opaque) {
            // SAFETY: `reply` is the box made below, and the data is valid during this one call.
            let (reply, data) = unsafe {
                (
                    Box::from_raw(reply.cast::<Reply>()),
                    callbacks::slice(data, length),
                )
            };
            if status == ffi::SUCCESS {
                reply.send(data.to_vec());
            }
        }
        let reply = Box::into_raw(Box::new(reply));
        // SAFETY: libpmix copies the name, and calls back exactly if it reports success.
        unsafe {
            if (self.library.pmix.dmodex_request)(process, answered, reply.cast()) != ffi::SUCCESS {
                drop(Box::from_raw(reply));
            }
        }
    }
}

impl Drop for Running {
    /// Not for ever: a rank that was killed while it read a shared store has left that locked.
    fn drop(&mut self) {
        let (finalize, (done, finished)) = (self.library.pmix.finalize, mpsc::channel::<()>());
        let _ = std::thread::Builder::new().spawn(move || {
            // SAFETY: libpmix was started, and nothing else calls it from now on.
            unsafe { finalize() };
            drop(done);
        });
        let _ = finished.recv_timeout(Duration::from_secs(1));
    }
}
