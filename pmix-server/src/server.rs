//! The server's public face.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use mio::{Events, Poll, Waker};

use crate::collectives::{Collectives, Ticket};
use crate::context::{Command, Context};
use crate::job::Job;
use crate::loopback::{self, Source};
use crate::{
    Error, Fence, Host, Namespace, NamespaceId, Notice, Process, Reply, Stage, Variable,
    environment, lock, pmi, pmix,
};

/// After this long without traffic, wire-up is taken to be over for now.
const LULL: Duration = Duration::from_millis(50);

/// How a [`Server`] is set up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// A folder for session files that only this user can enter. If it is missing, the server makes
    /// it when the first rank needs it, so nobody else must know its name. The caller removes it
    /// once the server is dropped.
    pub temp_dir: PathBuf,
    /// A folder as private for shared-memory files, best under `/dev/shm`. The caller makes and removes it.
    pub shm_dir: PathBuf,
    /// The libpmix to load, in place of the system's.
    pub libpmix: Option<PathBuf>,
}

impl Config {
    /// A set-up with these two private folders and the system's libpmix.
    pub fn new(temp_dir: impl Into<PathBuf>, shm_dir: impl Into<PathBuf>) -> Self {
        Self {
            temp_dir: temp_dir.into(),
            shm_dir: shm_dir.into(),
            libpmix: None,
        }
    }
}

/// Serves one node's ranks from a thread of its own, until it is dropped.
///
/// Ranks connect over loopback and inherit no descriptor. libpmix is process-wide, so only one
/// server in a process's life can serve PMIx: use one server for many jobs. libpmix does not mark
/// its sockets close-on-exec, so start ranks with all other descriptors closed.
pub struct Server {
    parts: Arc<Parts>,
    thread: Option<JoinHandle<()>>,
    next_id: AtomicU32,
}

/// No code holds both locks at once.
struct Parts {
    context: Arc<Context>,
    pmi: Mutex<pmi::Sockets>,
    pmix: Mutex<pmix::Service>,
}

impl Server {
    /// Starts a server with no namespaces. Its threads inherit the caller's signal mask and CPUs.
    pub fn start(config: Config, host: Arc<dyn Host>) -> Result<Self, Error> {
        let poll = Poll::new().map_err(Error::io("create a poll set"))?;
        let registry = || {
            poll.registry()
                .try_clone()
                .map_err(Error::io("share a poll set"))
        };
        let waker = Waker::new(poll.registry(), Source::Waker.token(0))
            .map_err(Error::io("create an eventfd"))?;
        let context = Arc::new(Context::new(config, host, waker));
        let pmix = pmix::Service::new(context.clone(), registry()?)?;
        let parts = Arc::new(Parts {
            pmi: Mutex::new(pmi::Sockets::new(context.clone(), registry()?)),
            pmix: Mutex::new(pmix),
            context,
        });
        let served = parts.clone();
        let thread = std::thread::Builder::new()
            .name("wire-up".into())
            .spawn(move || served.serve(poll));
        let thread = thread.map_err(Error::io("start the wire-up thread"))?;
        Ok(Self {
            parts,
            thread: Some(thread),
            next_id: AtomicU32::new(0),
        })
    }

    /// Adds a job. Call it before this node's ranks start, and before passing on any
    /// [fetch](Self::serve_fetch) or [event](Self::deliver) of that job. A node needs a job in which
    /// it has no ranks, if ranks of its other jobs are to connect to that one.
    pub fn register(&self, namespace: Namespace) -> Result<NamespaceId, Error> {
        namespace.validate()?;
        let Parts { context, pmi, pmix } = &*self.parts;
        if context.jobs.named(namespace.name.as_bytes()).is_some() {
            return Err(Error::Invalid("its name is already registered".into()));
        }
        let id = NamespaceId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let job = Arc::new(Job::new(id, namespace));
        if !job.local.is_empty() {
            lock(pmi).add(job.clone())?;
        }
        // Under this lock, so that a libpmix that is starting does not register the job as well.
        let mut pmix = lock(pmix);
        context.jobs.insert(job.clone());
        pmix.add(&job);
        job.needs_libpmix_variables
            .store(!pmix.is_lazy(&job), Ordering::Relaxed);
        Ok(id)
    }

    /// Forgets a job whose ranks have all exited, on every node.
    pub fn deregister(&self, namespace: NamespaceId) {
        lock(&self.parts.pmi).remove(namespace);
        let mut pmix = lock(&self.parts.pmix);
        if let Some(job) = self.parts.context.jobs.remove(namespace) {
            pmix.remove(&job);
            job.remove_stray_files();
        }
    }

    /// The variables that all of a job's ranks on this node need.
    pub fn node_variables(&self, namespace: NamespaceId) -> Vec<Variable> {
        let Parts { context, pmi, pmix } = &*self.parts;
        let (Some(job), Some(port)) = (context.jobs.get(namespace), lock(pmi).address(namespace))
        else {
            return Vec::new();
        };
        let mut variables = environment::for_node(&job);
        variables.extend(environment::for_server(&job, &context.config, port));
        if loopback::is_only_address() {
            variables.extend(environment::without_a_network(&job, &context.config));
        }
        let for_pmix = lock(pmix).node_variables(&job);
        variables.extend(
            for_pmix
                .into_iter()
                .map(|(name, value)| Variable::forced(name, value)),
        );
        variables
    }

    /// The variables that one rank needs besides; none if the rank is not on this node.
    pub fn rank_variables(&self, process: Process) -> Vec<Variable> {
        let Some(job) = self.parts.context.jobs.get(process.namespace) else {
            return Vec::new();
        };
        let Some(local_rank) = job.local_rank(process.rank) else {
            return Vec::new();
        };
        let mut variables = environment::for_rank(&job, process.rank, local_rank);

        // A lazy start holds the lock for milliseconds, while ranks are still being started.
        if job.needs_libpmix_variables.load(Ordering::Relaxed) {
            let for_pmix = lock(&self.parts.pmix).rank_variables(&job, process.rank);
            variables.extend(
                for_pmix
                    .into_iter()
                    .map(|(name, value)| Variable::forced(name, value)),
            );
        }
        variables
    }

    /// Records a rank's process id, which other ranks may ask for.
    pub fn rank_started(&self, process: Process, pid: u32) {
        if let Some(job) = self.parts.context.jobs.get(process.namespace) {
            job.start(process.rank, pid);
        }
    }

    /// Records that a rank's process has exited, and says how far it had come. Whatever the rank
    /// sent before it exited, an abort included, has reached the [`Host`] when this returns.
    pub fn rank_exited(&self, process: Process) -> Stage {
        let context = &self.parts.context;
        let Some(job) = context.jobs.get(process.namespace) else {
            return Stage::NeverJoined;
        };
        lock(&self.parts.pmi).drain(process);
        let stage = job.exit(process.rank);
        if context.jobs.span_nodes() {
            context.post(Command::Pmix(pmix::Command::Exited(process)));
        }
        stage
    }

    /// This node's ranks that wait in a fence, or another collective of PMIx or PMI. It is meant
    /// for people who ask why a job hangs, and may miss a client of an unknown PMIx release.
    #[doc(hidden)] // For prunctl; it rests on libpmix's wire format.
    pub fn in_fence(&self) -> Vec<Process> {
        let mut waiting = lock(&self.parts.pmi).in_barrier();
        waiting.extend(lock(&self.parts.pmix).in_fence());
        waiting
    }

    /// Answers another node's [`Host::fetch`].
    pub fn serve_fetch(&self, request: Vec<u8>, reply: Reply) {
        self.parts
            .context
            .post(Command::Pmix(pmix::Command::Fetch(request, reply)));
    }

    /// The requests by which other nodes would fetch the data of this node's ranks, byte for byte
    /// as their [`Host::fetch`] gets them; none if libpmix never started here. A host whose node
    /// leaves before the job ends [serves](Self::serve_fetch) each, and keeps the answers elsewhere.
    #[doc(hidden)] // For the srun plugin, whose nodes leave with their ranks.
    pub fn fetch_requests(&self, namespace: NamespaceId) -> Vec<Vec<u8>> {
        let job = self.parts.context.jobs.get(namespace);
        let Some(job) = job.filter(|_| lock(&self.parts.pmix).is_running()) else {
            return Vec::new();
        };
        job.local
            .iter()
            .map(|&rank| pmix::Fetch::request(&job, rank))
            .collect()
    }

    /// Tells this node's ranks. A lost rank of this node must [have exited](Self::rank_exited).
    pub fn announce(&self, notice: Notice) {
        self.parts.context.post(Command::Announce(notice));
    }

    /// Takes in another node's [`Host::notify`].
    pub fn deliver(&self, event: Vec<u8>) {
        self.parts
            .context
            .post(Command::Pmix(pmix::Command::Deliver(event)));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.parts.context.post(Command::Stop);
        if let Some(thread) = self.thread.take() {
            // A panic there has been printed, and there is nobody else to tell.
            let _ = thread.join();
        }
        self.parts.context.refuse_commands();
        lock(&self.parts.pmix).stop();
        for job in self.parts.context.jobs.all() {
            job.remove_stray_files();
        }
    }
}

impl Parts {
    fn serve(&self, mut poll: Poll) {
        let mut events = Events::with_capacity(256);
        let mut pmix_was_busy = false;
        let mut collectives = Collectives::default();
        loop {
            match poll.poll(&mut events, pmix_was_busy.then_some(LULL)) {
                Ok(()) if events.is_empty() => {
                    pmix_was_busy = lock(&self.pmix).rest();
                    release_free_memory();
                }
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => {
                    return self
                        .context
                        .host
                        .problem(format!("cannot wait for the ranks: {error}"));
                }
            }
            for event in &events {
                match Source::of(event.token()) {
                    (Source::Waker, _) => {}
                    (Source::PmiPort, namespace) => {
                        lock(&self.pmi).accept(NamespaceId(namespace as u32))
                    }
                    (Source::PmiClient, client) => lock(&self.pmi).pump(client),
                    (Source::RelayPort, _) => lock(&self.pmix).accept(),
                    (Source::RelayLink, link) => {
                        lock(&self.pmix).pump(link);
                        pmix_was_busy = true;
                    }
                }
            }
            for command in self.context.take_commands() {
                match command {
                    Command::Enter(collective) => self.carry(collectives.enter(collective)),
                    Command::Fenced(ticket, data) => collectives.handle_answer(ticket, data),
                    Command::Announce(notice) => self.announce(notice, &mut collectives),
                    Command::PmiBarrier(namespace, gathered) => {
                        lock(&self.pmi).barrier_done(namespace, gathered)
                    }
                    Command::PmiAnswer(namespace, number, answer) => {
                        lock(&self.pmi).answered(namespace, number, answer)
                    }
                    Command::Pmix(command) => lock(&self.pmix).handle(command),
                    Command::Stop => return,
                }
            }
        }
    }

    fn carry(&self, fences: impl IntoIterator<Item = (Ticket, Fence)>) {
        for (ticket, fence) in fences {
            let reply = self
                .context
                .reply(move |data| Command::Fenced(ticket, data));
            self.context.host.fence(fence, reply);
        }
    }

    fn announce(&self, notice: Notice, collectives: &mut Collectives) {
        if let Notice::RankLost(process, loss) = notice {
            let job = self.context.jobs.get(process.namespace);
            if !job.is_some_and(|job| job.lose(process.rank, loss)) {
                return;
            }
            self.carry(collectives.handle_loss());
            lock(&self.pmi).lose(process, loss);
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
