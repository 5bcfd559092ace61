//! Starts and stops libpmix as a server, and registers jobs with it.

use std::collections::HashSet;
use std::ffi::{CString, c_char};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, io, ptr};

use nix::unistd::{getegid, geteuid};

use super::direct_modex::DirectModex;
use super::ffi::{self, Opaque, Proc, Status, Value, key};
use super::globals::{OWNER, Owner};
use super::info::{InfoList, strings, variable};
use super::library::Library;
use super::shortcuts::unix_listener::Listener;
use super::shortcuts::{Shortcut, progress_thread, store_trimming, topology_copies};
use super::{Command, events, job_info, launch_directives, topology, upcalls};
use crate::context::Context;
use crate::job::Job;
use crate::queue::Sender;
use crate::{Error, LaunchDirectives, Tool, Variable};

/// The server has this namespace, unless a tool that has started the launcher has named another.
const SERVER_NAMESPACE: &str = "prun-server";

pub(crate) struct LibpmixServer {
    library: &'static Library,
    context: Arc<Context>,
    /// libpmix's own port, which is known once it has started.
    address: SocketAddr,
    /// The Unix socket that has replaced libpmix's port, on the releases that allow it.
    listener: Option<Listener>,
    /// Where the ranks keep their session files. Open MPI fails if it cannot make this folder, as in
    /// a container that lacks `$TMPDIR`. Every container can write to `/dev/shm`.
    session_dir: PathBuf,
    modex: DirectModex,
    /// The shared store's files that have been trimmed, or `None` if they are left alone.
    segments: Option<HashSet<PathBuf>>,
}

pub(crate) fn server_dir(context: &Context) -> PathBuf {
    context.config.temp_dir.join("pmix")
}

pub(crate) fn server_process(rank: u32) -> Proc {
    Proc::new(server_namespace().as_bytes(), rank)
}

fn server_namespace() -> &'static str {
    OWNER.get().map_or(SERVER_NAMESPACE, |it| &it.namespace)
}

/// Returns the URI by which clients and tools reach a server at this address.
pub(crate) fn uri(address: SocketAddr) -> String {
    format!("{SERVER_NAMESPACE}.0;tcp4://{address}")
}

fn create_dir(path: &Path) -> Result<(), Error> {
    let mut builder = fs::DirBuilder::new();
    let created = builder.recursive(true).mode(0o700).create(path);
    created.map_err(|error| Error::Folder(path.into(), error))
}

impl LibpmixServer {
    /// Starts libpmix on the node of this name. `shares` says whether a job is to use a shared
    /// store. Under a tool that has started the launcher, libpmix calls it and waits for its word.
    pub(crate) fn start(
        context: &Arc<Context>,
        library: &'static Library,
        commands: Sender<Command>,
        shares: bool,
        hostname: &str,
    ) -> Result<Self, Error> {
        let is_launched = context.config.tool == Some(Tool::Launching);
        let given = is_launched.then(|| std::env::var("PMIX_NAMESPACE").ok());
        let owner = Owner {
            context: Arc::downgrade(context),
            library,
            commands,
            namespace: given.flatten().unwrap_or(SERVER_NAMESPACE.into()),
            admits_tools: false.into(),
        };
        OWNER.set(owner).or(Err(Error::PmixStarted))?;
        let folder = server_dir(context);
        create_dir(&folder)?;
        let is_seen = context.host.ranks_see(&folder);
        let mut settings = InfoList::default();
        settings
            .text(key::SERVER_NSPACE, server_namespace())
            .rank(key::SERVER_RANK, 0)
            .text(key::HOSTNAME, hostname)
            .text(key::SERVER_TMPDIR, folder.as_os_str().as_bytes())
            .text(key::SYSTEM_TMPDIR, folder.as_os_str().as_bytes())
            .flag(key::SERVER_REMOTE_CONNECTIONS, false)
            .flag(key::TCP_DISABLE_IPV6, true)
            .flag(key::SERVER_SHARE_TOPOLOGY, is_seen);
        // libpmix 4 makes files for its shared stores even so, which costs less in memory than on disk.
        if !shares {
            settings.text(key::DSTPATH, context.config.shm_dir.as_os_str().as_bytes());
        }
        // Without one from the host, libpmix discovers the topology itself, I/O devices and all.
        let hwloc = library.hwloc.as_ref();
        if let Some(topology) = hwloc.and_then(|it| topology::from_xml(it, context.topology()?)) {
            settings.topology(key::TOPOLOGY2, topology);
        }
        let module = upcalls::module().as_ptr();
        // SAFETY: the module is static, and libpmix copies the settings.
        let status = unsafe { (library.pmix.init)(module, settings.as_ptr(), settings.len()) };
        library.check("start", status)?;

        let mut libpmix = Self {
            library,
            context: context.clone(),
            address: ([0; 4], 0).into(),
            listener: None,
            session_dir: match is_seen {
                true => folder.clone(),
                false => context.config.shm_dir.join("pmix"),
            },
            modex: DirectModex::new(&library.pmix),
            segments: (shares && library.version.allows(Shortcut::StoreTrimming))
                .then(HashSet::new),
        };
        libpmix.address = libpmix.find_address(match is_launched {
            // The usual key may by now hold the tool's address.
            true => key::MYSERVER_URI,
            false => key::SERVER_URI,
        })?;
        if libpmix.allows(Shortcut::UnixListener) {
            // The temporary folder may be on a file system that has no sockets.
            let listener = Listener::replace(libpmix.address, &context.config.shm_dir);
            let listener = listener.map_err(Error::io("close libpmix's port to other users"))?;
            libpmix.listener = Some(listener);
            // libpmix works in order, so it has read every handshake that came to its own port.
            OWNER
                .get()
                .inspect(|it| it.admits_tools.store(true, Ordering::SeqCst));
        }
        topology_copies::withdraw(library, &folder, &[key::LOCAL_TOPO, key::HWLOC_XML_V1]);
        Ok(libpmix)
    }

    pub(crate) fn allows(&self, shortcut: Shortcut) -> bool {
        self.library.version.allows(shortcut)
    }

    /// Returns where libpmix listens at first, from a URI such as
    /// `prun-server.0;tcp4://127.0.0.1:4242`.
    fn find_address(&self, key: &str) -> Result<SocketAddr, Error> {
        // SAFETY: libpmix made the value.
        let text = |value: &Value| Some(unsafe { value.text() }?.to_string_lossy().into_owned());
        let uri = self.own_value(0, key, text).flatten().unwrap_or_default();
        let address = uri.split_once(";tcp4://").unwrap_or_default().1;
        let is_local = |address: &SocketAddr| address.ip().is_loopback();
        (address.parse().ok().filter(is_local)).ok_or(Error::PmixAddress)
    }

    /// Returns what a tool that has started the launcher wants of the launch.
    pub(crate) fn launch_directives(&self) -> LaunchDirectives {
        // SAFETY: libpmix made the value.
        let read = |value: &Value| launch_directives::read(unsafe { value.items(ffi::INFO) });
        let directives = self.own_value(ffi::RANK_WILDCARD, key::LAUNCH_DIRECTIVES, read);
        directives.unwrap_or_default()
    }

    /// Reads a value that libpmix holds for a rank of the server's own namespace.
    fn own_value<T>(&self, rank: u32, key: &str, read: impl FnOnce(&Value) -> T) -> Option<T> {
        let (pmix, key) = (&self.library.pmix, CString::new(key).ok()?);
        let (own, mut value) = (server_process(rank), ptr::null_mut());
        let mut options = InfoList::default();
        options.flag(key::OPTIONAL, true);
        // SAFETY: on success the value is ours and from `malloc`.
        unsafe {
            let status = (pmix.get)(
                &own,
                key.as_ptr(),
                options.as_ptr(),
                options.len(),
                &mut value,
            );
            let result = read(value.as_ref().filter(|_| status == ffi::SUCCESS)?);
            pmix.value_destruct.inspect(|destruct| destruct(value));
            libc::free(value.cast());
            Some(result)
        }
    }

    /// Returns the variables that libpmix wants a process to have.
    pub(crate) fn variables(&self, namespace: &str, rank: u32) -> Vec<Variable> {
        let mut array: *mut *mut c_char = ptr::null_mut();
        let mut variables = Vec::new();
        // SAFETY: libpmix leaves null, or a null-terminated array of strings, all from `malloc`.
        // What it has set by then is right even if it goes on to fail.
        unsafe {
            (self.library.pmix.setup_fork)(&Proc::new(namespace.as_bytes(), rank), &mut array);
            for entry in strings(array.cast()) {
                let pair = variable(entry);
                variables.extend(pair.map(|it| Variable::forced(it.0.to_string_lossy(), it.1)));
                libc::free(entry.as_bytes().as_ptr().cast_mut().cast());
            }
            libc::free(array.cast());
        }
        variables
    }

    /// Connects to libpmix, without blocking on the result's reads and writes.
    pub(crate) fn connect(&self) -> io::Result<UnixStream> {
        let stream = match &self.listener {
            Some(listener) => listener.connect()?,
            None => {
                let stream = TcpStream::connect(self.address)?;
                stream.set_nodelay(true)?;
                // The proxy makes only calls that any stream socket takes.
                OwnedFd::from(stream).into()
            }
        };
        stream.set_nonblocking(true)?;
        Ok(stream)
    }

    pub(crate) fn has_backlog(&self) -> bool {
        self.listener.as_ref().is_some_and(Listener::has_backlog)
    }

    pub(crate) fn register(&self, job: &Job) -> Result<(), Error> {
        unsafe extern "C" fn ignore(_: Status, _: Opaque) {}

        let (library, none) = (self.library, ptr::null_mut());
        let job_dir = self.job_dir(job);
        create_dir(&job_dir)?;
        let folder = server_dir(&self.context);
        if job.spec.parent.is_some() {
            topology_copies::withdraw(library, &folder, &[key::HWLOC_XML_V2]);
        }
        for &rank in &job.local {
            create_dir(&job_info::rank_dir(&job_dir, rank))?;
        }
        let order = |job: &Job| (job.spec.first_global_rank, job.id);
        let mut earlier = self.context.jobs.all();
        earlier.retain(|other| order(other) < order(job));
        let infos = job_info::JobInfo {
            pmix: &library.pmix,
            job,
            earlier: &earlier,
            server: server_namespace(),
            session_dir: &self.session_dir,
            job_dir: &job_dir,
        }
        .describe();
        let mut process = Proc::new(job.spec.name.as_bytes(), ffi::RANK_WILDCARD);
        let (name, local) = (process.nspace.as_ptr(), job.local.len() as i32);
        // SAFETY: without a callback, it returns when it has copied the infos.
        let status = unsafe {
            (library.pmix.register_nspace)(name, local, infos.as_ptr(), infos.len(), None, none)
        };
        library.check("register the job", status)?;
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        for rank in &job.local {
            process.rank = *rank;
            // libpmix works in order, so waiting for the last is waiting for all.
            let done = (Some(rank) != job.local.last()).then_some(ignore as ffi::OpFn);
            // SAFETY: it copies the name before it returns.
            let status =
                unsafe { (library.pmix.register_client)(&process, uid, gid, none, done, none) };
            library.check("register a rank", status)?;
        }
        Ok(())
    }

    /// Deregisters a job, and removes the files that its ranks asked to have cleaned up.
    pub(crate) fn deregister(&mut self, job: &Job) {
        let whole = Proc::new(job.spec.name.as_bytes(), ffi::RANK_WILDCARD);
        // SAFETY: without a callback, it returns when it is done.
        unsafe {
            (self.library.pmix.deregister_nspace)(whole.nspace.as_ptr(), None, ptr::null_mut())
        };
        self.modex.remove_job(job.id);
        let _ = fs::remove_dir_all(self.job_dir(job));
    }

    fn job_dir(&self, job: &Job) -> PathBuf {
        self.session_dir.join(job.id.0.to_string())
    }

    pub(crate) fn handle(&mut self, command: Command) {
        let pmix = &self.library.pmix;
        match command {
            Command::Answer(completion, status, data) => completion.call(status, data),
            Command::Run(task) => progress_thread::run(self.library, task),
            Command::Announce(notice) => _ = events::announce(pmix, &self.context, notice),
            Command::Fetch(request, reply) => self.modex.serve(&self.context, &request, reply),
            Command::Fetched(number, data) => self.modex.finish(number, data),
            Command::Deliver(event) => {
                if events::deliver(pmix, &event).is_none() {
                    tracing::warn!("dropped a malformed PMIx event from another node");
                }
            }
            Command::Exited(process) => self.modex.handle_exit(process),
        }
    }

    /// Frees what the shared store has taken and not used.
    pub(crate) fn trim_store(&mut self) {
        let Some(seen) = &mut self.segments else {
            return;
        };
        for path in store_trimming::new_files(&server_dir(&self.context), seen) {
            let trim = move |_| drop(store_trimming::free_zeroes(&path));
            progress_thread::run(self.library, Box::new(trim));
        }
    }

    /// Has libpmix no longer count a rank among this node's, when a collective names it.
    pub(crate) fn deregister_client(&mut self, job: &Job, rank: u32) {
        self.modex
            .deregister_client(job, rank, self.context.jobs.span_nodes());
    }
}

impl Drop for LibpmixServer {
    /// The wait is limited, since a rank killed while it read a shared store has left that locked.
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
