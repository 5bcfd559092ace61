//! Runs the server's thread, and gives the launcher its methods.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use mio::{Events, Poll, Waker};

use crate::collectives::{Collective, Collectives, FenceId};
use crate::context::Context;
use crate::job::Job;
use crate::loopback::{self, TokenKind};
use crate::queue::{self, Sender};
use crate::util::lock;
use crate::{
    Client, Config, Error, Fence, Host, LaunchDirectives, Namespace, NamespaceId, Notice, Process,
    Reply, Stage, Variable, environment, pmi, pmix,
};

/// After this long without traffic, wire-up is taken to be over for now.
const IDLE_TIMEOUT: Duration = Duration::from_millis(50);

/// Serves one node's ranks from a thread of its own, until it is dropped.
///
/// Ranks connect over loopback and need inherit no descriptor. libpmix is process-wide, so only one
/// server in a process's life can serve PMIx: use one server for many jobs. libpmix does not mark
/// its sockets close-on-exec, so start ranks with all other descriptors closed.
pub struct Server {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    next_id: AtomicU32,
}

/// Work for the server's thread.
enum Command {
    /// All of this node's members have entered a collective.
    Enter(Collective),
    /// The host has answered a fence.
    FenceDone(FenceId, Option<Vec<u8>>),
    Announce(Notice),
    Pmi(pmi::Command),
    Pmix(pmix::Command),
    Stop,
}

/// No code holds both locks at once.
struct Shared {
    context: Arc<Context>,
    commands: Sender<Command>,
    pmi: Mutex<pmi::Sockets>,
    pmix: Mutex<pmix::Service>,
}

impl Server {
    /// Starts a server with no namespaces. Its threads inherit the caller's signal mask and CPUs.
    pub fn start(config: Config, host: Arc<dyn Host>) -> Result<Self, Error> {
        let poll = Poll::new().map_err(Error::io("create a poll set"))?;
        let registry = poll.registry().try_clone().map(Arc::new);
        let registry = registry.map_err(Error::io("share a poll set"))?;
        let waker = Waker::new(&registry, TokenKind::Waker.token(0));
        let waker = Arc::new(waker.map_err(Error::io("create an eventfd"))?);
        let (commands, inbox) = queue::new(&waker);
        let context = Arc::new(Context::new(config, host, commands.map(Command::Enter)));
        let pmi = pmi::Sockets::new(
            context.clone(),
            registry.clone(),
            commands.map(Command::Pmi),
        );
        let pmix = pmix::Service::new(context.clone(), registry, commands.map(Command::Pmix))?;
        let shared = Arc::new(Shared {
            context,
            commands,
            pmi: Mutex::new(pmi),
            pmix: Mutex::new(pmix),
        });
        let served = shared.clone();
        let thread = std::thread::Builder::new().name("wire-up".into());
        let thread = thread.spawn(move || served.serve(poll, waker, inbox));
        let thread = thread.map_err(Error::io("start the wire-up thread"))?;
        Ok(Self {
            shared,
            thread: Some(thread),
            next_id: AtomicU32::new(0),
        })
    }

    /// Adds a job. Call it before this node's ranks start, and before passing on any
    /// [fetch](Self::serve_fetch) or [event](Self::deliver) of that job. A node needs a job in which
    /// it has no ranks, if ranks of its other jobs are to connect to that one.
    pub fn register(&self, namespace: Namespace) -> Result<NamespaceId, Error> {
        namespace.validate()?;
        let context = &self.shared.context;
        if context.jobs.named(namespace.name.as_bytes()).is_some() {
            return Err(Error::Invalid("its name is already registered".into()));
        }
        let id = NamespaceId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let job = Arc::new(Job::new(id, namespace));
        if !job.local.is_empty() {
            lock(&self.shared.pmi).add(job.clone())?;
        }
        // This is done under the lock, so that a starting libpmix does not register the job too.
        let mut pmix = lock(&self.shared.pmix);
        context.jobs.insert(job.clone());
        pmix.add(&job);
        let is_early = !pmix.starts_late(&job);
        job.starts_libpmix.store(is_early, Ordering::Relaxed);
        Ok(id)
    }

    /// Forgets a job whose ranks have all exited, on every node.
    pub fn deregister(&self, namespace: NamespaceId) {
        lock(&self.shared.pmi).remove(namespace);
        let mut pmix = lock(&self.shared.pmix);
        if let Some(job) = self.shared.context.jobs.remove(namespace) {
            pmix.remove(&job);
            job.remove_stray_files();
        }
    }

    /// Returns the variables that all of a job's ranks on this node need.
    pub fn node_variables(&self, namespace: NamespaceId) -> Vec<Variable> {
        let context = &self.shared.context;
        let port = lock(&self.shared.pmi).address(namespace);
        let (Some(job), Some(port)) = (context.jobs.get(namespace), port) else {
            return Vec::new();
        };
        let mut variables = environment::for_node(&job);
        variables.extend(environment::for_server(&job, &context.config, port));
        if loopback::is_only_address() {
            variables.extend(environment::for_loopback_only(&job, &context.config));
        }
        variables.extend(lock(&self.shared.pmix).node_variables(&job));
        variables
    }

    /// Returns the variables that one rank needs besides, or none if it is not on this node.
    pub fn rank_variables(&self, process: Process) -> Vec<Variable> {
        let Some(job) = self.shared.context.jobs.get(process.namespace) else {
            return Vec::new();
        };
        let mut variables = environment::for_rank(&job, process.rank);

        // A late start holds the lock for milliseconds, while ranks are still being started.
        if !variables.is_empty() && job.starts_libpmix.load(Ordering::Relaxed) {
            variables.extend(lock(&self.shared.pmix).rank_variables(&job, process.rank));
        }
        variables
    }

    /// Serves the [attached tool](crate::Tool::Attached) on this connection, with the tool's own
    /// libpmix if that can serve. Register a job first.
    pub fn serve_tool(&self, connection: TcpStream) -> Result<(), Error> {
        lock(&self.shared.pmix).serve_tool(connection)
    }

    /// Calls the [tool that has started the launcher](crate::Tool::Launching), and waits until it
    /// lets the launch begin. `pid` is the tool's process, whose libpmix is preferred.
    pub fn await_launching_tool(&self, pid: Option<u32>) -> Result<LaunchDirectives, Error> {
        lock(&self.shared.pmix).await_launching_tool(pid)
    }

    /// Records a rank's process id, which other ranks may ask for.
    pub fn rank_started(&self, process: Process, pid: u32) {
        if let Some(job) = self.shared.context.jobs.get(process.namespace) {
            job.start(process.rank, pid);
        }
    }

    /// Records that a rank's process has exited, and says how far it had come. Whatever the rank
    /// sent before it exited, an abort included, has reached the [`Host`] when this returns.
    pub fn rank_exited(&self, process: Process) -> Stage {
        let context = &self.shared.context;
        let Some(job) = context.jobs.get(process.namespace) else {
            return Stage::NeverJoined;
        };
        lock(&self.shared.pmi).drain(process);
        let stage = job.exit(process.rank);
        if context.jobs.span_nodes() {
            self.post_pmix(pmix::Command::Exited(process));
        }
        stage
    }

    /// Returns the kind of library that a rank has not finalised, if it exited at [`Stage::Joined`].
    pub fn unfinalized_client(&self, process: Process) -> Client {
        lock(&self.shared.pmi).unfinalized_client(process)
    }

    /// Serves PMI on one end of a socket pair, for a rank that cannot reach the loopback port, as in
    /// a container with a network of its own. Give the rank the other end, with its number in
    /// `PMI_FD`, and leave `PMI_PORT` out. PMIx has no such way.
    pub fn serve_pmi_on(&self, process: Process, socket: UnixStream) {
        lock(&self.shared.pmi).adopt(process, socket);
    }

    /// Returns this node's ranks that wait in a fence, or another collective of PMIx or PMI. It is
    /// meant for people who ask why a job hangs, and may miss a client of an unknown PMIx release.
    pub fn in_fence(&self) -> Vec<Process> {
        let mut waiting = lock(&self.shared.pmi).in_barrier();
        waiting.extend(lock(&self.shared.pmix).in_fence());
        waiting
    }

    /// Returns this node's ranks that have a connection open. A program's connection closes when it
    /// dies, even if a script around it runs on. Clients of an unknown PMIx release are missed.
    pub fn connected(&self) -> Vec<Process> {
        let mut connected = lock(&self.shared.pmi).connected();
        connected.extend(lock(&self.shared.pmix).connected());
        connected
    }

    /// Returns whether a rank has called `PMIx_Abort`, and so will exit by itself once that returns.
    /// A rank that aborts through PMI may wait until it is ended.
    pub fn holds_abort(&self) -> bool {
        self.shared.context.abort_pause.has_begun()
    }

    /// Lets `PMIx_Abort` return at once from now on, in place of after
    /// [`ABORT_PAUSE`](crate::ABORT_PAUSE). Call it when no rank's death can have caused the abort.
    pub fn release_aborts(&self) {
        self.shared.context.abort_pause.end();
    }

    /// Answers another node's [`Host::fetch`].
    pub fn serve_fetch(&self, request: Vec<u8>, reply: Reply) {
        self.post_pmix(pmix::Command::Fetch(request, reply));
    }

    /// Returns the requests by which other nodes would fetch the data of this node's ranks, byte for
    /// byte as their [`Host::fetch`] gets them. There are none if libpmix never started here. A host
    /// whose node leaves before the job ends [serves](Self::serve_fetch) each, and keeps the answers
    /// elsewhere.
    pub fn fetch_requests(&self, namespace: NamespaceId) -> Vec<Vec<u8>> {
        let job = self.shared.context.jobs.get(namespace);
        let Some(job) = job.filter(|_| lock(&self.shared.pmix).is_running()) else {
            return Vec::new();
        };
        let request = |&rank| pmix::Fetch::request(&job, rank);
        job.local.iter().map(request).collect()
    }

    /// Tells this node's ranks. A lost rank of this node must [have exited](Self::rank_exited).
    pub fn announce(&self, notice: Notice) {
        self.shared.commands.post(Command::Announce(notice));
    }

    /// Takes in another node's [`Host::notify`].
    pub fn deliver(&self, event: Vec<u8>) {
        self.post_pmix(pmix::Command::Deliver(event));
    }

    fn post_pmix(&self, command: pmix::Command) {
        self.shared.commands.post(Command::Pmix(command));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.commands.post(Command::Stop);
        if let Some(thread) = self.thread.take() {
            // A panic there has been printed, and there is nobody else to tell.
            let _ = thread.join();
        }
        lock(&self.shared.pmix).stop();
        for job in self.shared.context.jobs.all() {
            job.remove_stray_files();
        }
    }
}

impl Shared {
    /// Runs the server's thread. The waker and the queue end with it, so later commands are dropped.
    fn serve(&self, mut poll: Poll, _waker: Arc<Waker>, inbox: mpsc::Receiver<Command>) {
        let mut events = Events::with_capacity(256);
        let mut pmix_was_busy = false;
        let mut collectives = Collectives::default();
        loop {
            match poll.poll(&mut events, pmix_was_busy.then_some(IDLE_TIMEOUT)) {
                Ok(()) if events.is_empty() => {
                    pmix_was_busy = lock(&self.pmix).handle_idle();
                    release_free_memory();
                }
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => {
                    let message = format!("cannot wait for the ranks: {error}");
                    return self.context.host.problem(message);
                }
            }
            for event in &events {
                match TokenKind::of(event.token()) {
                    (TokenKind::Waker, _) => {}
                    (TokenKind::PmiPort, id) => lock(&self.pmi).accept(NamespaceId(id as u32)),
                    (TokenKind::PmiClient, client) => lock(&self.pmi).handle_ready(client),
                    (TokenKind::ProxyPort, _) => lock(&self.pmix).accept(),
                    (TokenKind::ProxyLink, link) => {
                        lock(&self.pmix).handle_ready(link);
                        pmix_was_busy = true;
                    }
                }
            }
            for command in Vec::from_iter(inbox.try_iter()) {
                match command {
                    Command::Enter(collective) => self.send_fences(collectives.enter(collective)),
                    Command::FenceDone(fence_id, data) => collectives.handle_answer(fence_id, data),
                    Command::Announce(notice) => self.announce(notice, &mut collectives),
                    Command::Pmi(command) => lock(&self.pmi).handle(command),
                    Command::Pmix(command) => lock(&self.pmix).handle(command),
                    Command::Stop => return,
                }
            }
        }
    }

    fn send_fences(&self, fences: impl IntoIterator<Item = (FenceId, Fence)>) {
        for (fence_id, fence) in fences {
            let done = move |data| Command::FenceDone(fence_id, data);
            self.context.host.fence(fence, self.commands.reply(done));
        }
    }

    fn announce(&self, notice: Notice, collectives: &mut Collectives) {
        if let Notice::RankLost(process, loss) = notice {
            let job = self.context.jobs.get(process.namespace);
            if !job.is_some_and(|job| job.record_loss(process.rank, loss)) {
                return;
            }
            self.send_fences(collectives.handle_loss());
            lock(&self.pmi).record_loss(process, loss);
        }
        lock(&self.pmix).handle(pmix::Command::Announce(notice));
    }
}

/// Wire-up frees megabytes, which glibc would keep from the ranks for the rest of the job.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
