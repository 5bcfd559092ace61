//! Decides when libpmix starts, and hands it the ranks' connections and the server's commands.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::net::TcpStream;
use std::sync::Arc;

use mio::Registry;

use super::ffi::{self, ModexFn, Status};
use super::libpmix_server::{self, LibpmixServer, server_dir};
use super::library::Library;
use super::proxy::{Pause, Proxy, close_and_wait};
use super::shortcuts::lost_ranks::{LostRanks, Trigger};
use super::shortcuts::shared_store::{self, HASH_STORE, Wish};
use super::shortcuts::{Shortcut, late_start};
use super::upcalls::completion::{Completion, Task};
use super::{Fetch, ranks_libpmix};
use crate::context::Context;
use crate::job::Job;
use crate::linkage::Libraries;
use crate::loopback::connection_problem;
use crate::queue::Sender;
use crate::{
    Error, LaunchDirectives, LibpmixError, Loss, NamespaceId, Notice, Process, Reply, Variable,
};

/// libpmix itself keeps this many events for ranks that have yet to connect.
const KEPT_EVENTS: usize = 512;
/// If libpmix leaves a connection unaccepted for this many idle periods, it never will accept it.
const MAX_IDLE_PERIODS: u32 = 40;

/// PMIx work for the server's thread.
pub(crate) enum Command {
    /// The host answered a fence or a fetch.
    Answer(Completion<ModexFn>, Status, Vec<u8>),
    Run(Task),
    Announce(Notice),
    /// Another node wants a rank's data.
    Fetch(Vec<u8>, Reply),
    /// libpmix has, or does not have, the data for the fetch with this number.
    Fetched(u64, Option<Vec<u8>>),
    Deliver(Vec<u8>),
    Exited(Process),
}

enum State {
    NotStarted,
    Running(Box<LibpmixServer>),
    /// libpmix is of no use. The reason is kept until a rank needs it and the host is told.
    Failed(Option<Error>),
}

pub(crate) struct Service {
    context: Arc<Context>,
    proxy: Proxy,
    commands: Sender<Command>,
    /// The libpmix that is to serve, once that is decided.
    library: Option<&'static Library>,
    /// The jobs that use libpmix's shared stores.
    shared: HashSet<NamespaceId>,
    state: State,
    /// The fetches and events that came before libpmix was started.
    early_fetches: Vec<(Vec<u8>, Reply)>,
    early_events: VecDeque<Command>,
    lost_ranks: LostRanks,
    /// The number of idle periods in a row in which libpmix has left a connection unaccepted.
    stalled_periods: u32,
}

impl Service {
    pub(crate) fn new(
        context: Arc<Context>,
        registry: Arc<Registry>,
        commands: Sender<Command>,
    ) -> Result<Self, Error> {
        Ok(Self {
            proxy: Proxy::open(registry)?,
            context,
            commands,
            library: None,
            shared: HashSet::new(),
            state: State::NotStarted,
            early_fetches: Vec::new(),
            early_events: VecDeque::new(),
            lost_ranks: LostRanks::default(),
            stalled_periods: 0,
        })
    }

    /// `job` is already among the context's jobs. A failure matters only to ranks that use PMIx,
    /// so it is reported when one does.
    pub(crate) fn add(&mut self, job: &Job) {
        // When jobs connect, libpmix looks for each in the store of the other.
        let inherits =
            job.spec.parent.is_some() && !job.local.is_empty() && !self.shared.is_empty();
        if self.context.config.tool.is_none() && (inherits || self.gets_shared_store(job)) {
            self.shared.insert(job.id);
        }
        match &self.state {
            State::NotStarted if !self.starts_late(job) => self.start(),
            State::Running(libpmix) => {
                if let Err(error) = libpmix.register(job) {
                    self.context.host.problem(error.to_string());
                }
            }
            _ => {}
        }
    }

    pub(crate) fn remove(&mut self, job: &Job) {
        self.lost_ranks.remove_job(job.id);
        while let Some(link) = self.proxy.take_last(|client| client.rank_in(job).is_some()) {
            close_and_wait(link);
        }
        if let State::Running(libpmix) = &mut self.state {
            libpmix.deregister(job);
        }
        self.shared.remove(&job.id);
        if self.context.jobs.all().is_empty() {
            self.proxy.close_links();
        }
    }

    /// A shared store needs libpmix before the ranks run, so this chooses one by their files.
    fn gets_shared_store(&mut self, job: &Job) -> bool {
        let Some(wish) = shared_store::wish(job) else {
            return false;
        };
        let theirs = ranks_libpmix::of_programs(job);
        if wish == Wish::User {
            return self.load_library(|_| theirs).is_ok();
        }
        theirs.is_some_and(|theirs| {
            let library = self.load_library(|_| Some(theirs.clone()));
            library.is_ok_and(|it| it.version.allows(Shortcut::SharedStore) && it.is_among(&theirs))
        })
    }

    /// Returns the libpmix that serves. The first call that succeeds chooses it.
    fn load_library(
        &mut self,
        of_ranks: impl FnOnce(&Context) -> Option<Libraries>,
    ) -> Result<&'static Library, Error> {
        let named = self.context.config.libpmix.as_deref();
        let library = match self.library {
            Some(library) => library,
            None => Library::choose(named, || of_ranks(&self.context))?,
        };
        Ok(*self.library.insert(library))
    }

    /// Starts libpmix for the jobs that are known. `of_callers` finds the one that they bring.
    fn start_libpmix(
        &mut self,
        hostname: &str,
        of_callers: impl FnOnce(&Context) -> Option<Libraries>,
    ) -> Result<Box<LibpmixServer>, Error> {
        let (jobs, library) = (self.context.jobs.all(), self.load_library(of_callers)?);
        let (commands, shares) = (self.commands.clone(), !self.shared.is_empty());
        let libpmix = LibpmixServer::start(&self.context, library, commands, shares, hostname)?;
        jobs.iter().try_for_each(|job| libpmix.register(job))?;
        self.proxy.parses = libpmix.allows(Shortcut::RequestParser);
        Ok(Box::new(libpmix))
    }

    pub(crate) fn serve_tool(&mut self, connection: TcpStream) -> Result<(), Error> {
        let first = self.context.jobs.all().into_iter().next();
        let first = first.ok_or_else(|| Error::Invalid("no job is registered".into()))?;
        if let Ok(address) = connection.local_addr() {
            (self.context.tool_uri).get_or_init(|| libpmix_server::uri(address));
        }
        let of_tool = |_: &Context| ranks_libpmix::of_caller(&connection);
        self.state = State::Running(self.start_libpmix(first.hostname(), of_tool)?);
        let adopted = connection.set_nonblocking(true).and_then(|()| {
            connection.set_nodelay(true)?;
            self.proxy
                .add_link(mio::net::TcpStream::from_std(connection))
        });
        adopted.map_err(Error::io("take the tool's connection"))
    }

    pub(crate) fn await_launching_tool(
        &mut self,
        pid: Option<u32>,
    ) -> Result<LaunchDirectives, Error> {
        let hostname = nix::unistd::gethostname().unwrap_or_default();
        let of_tool = |_: &Context| Libraries::of_process(pid?).ok();
        let libpmix = self.start_libpmix(&hostname.to_string_lossy(), of_tool)?;
        let directives = libpmix.launch_directives();
        self.state = State::Running(libpmix);
        Ok(directives)
    }

    fn start(&mut self) {
        let jobs = self.context.jobs.all();
        let Some(first) = jobs.first() else { return };
        let started = self.start_libpmix(first.hostname(), ranks_libpmix::of_processes);
        self.state = started.map_or_else(|error| State::Failed(Some(error)), State::Running);
        let fetches = std::mem::take(&mut self.early_fetches).into_iter();
        let early = fetches.map(|(request, reply)| Command::Fetch(request, reply));
        for command in early.chain(std::mem::take(&mut self.early_events)) {
            if let State::Running(libpmix) = &mut self.state {
                libpmix.handle(command);
            }
        }
    }

    fn uri(&self) -> String {
        libpmix_server::uri(self.proxy.address())
    }

    /// Returns the variables that all of a job's ranks on this node need.
    pub(crate) fn node_variables(&self, job: &Job) -> Vec<Variable> {
        let mut variables = late_start::variables(job, &server_dir(&self.context), &self.uri());
        let is_early = !self.starts_late(job) && self.is_running();
        if is_early {
            let (name, _) = shared_store::INDEX_SIZE;
            variables.extend(std::env::var_os(name).map(|size| Variable::forced(name, size)));
        } else {
            variables.push(Variable::forced("PMIX_GDS_MODULE", HASH_STORE));
        }
        if !is_early {
            let given = late_start::IN_LIBPMIX_STEAD;
            variables.extend(given.map(|(name, value)| Variable::forced(name, value)));
        }
        variables
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.state, State::Running(_))
    }

    /// Returns whether the job's ranks can start before libpmix has.
    pub(crate) fn starts_late(&self, job: &Job) -> bool {
        !self.shared.contains(&job.id)
    }

    /// Returns what a libpmix that was started up front wants a rank to have besides.
    pub(crate) fn rank_variables(&self, job: &Job, rank: u32) -> Vec<Variable> {
        let State::Running(libpmix) = &self.state else {
            return Vec::new();
        };
        let common = self.node_variables(job);
        let mut variables = libpmix.variables(&job.spec.name, rank);
        variables
            .retain(|it| it.name != "PMIX_RANK" && common.iter().all(|ours| ours.name != it.name));
        let is_uri = |it: &&mut Variable| it.name.starts_with("PMIX_SERVER_URI");
        for uri in variables.iter_mut().filter(is_uri) {
            uri.value = self.uri().into();
        }
        variables
    }

    pub(crate) fn in_fence(&self) -> Vec<Process> {
        let jobs = self.context.jobs.all();
        let clients = self.proxy.parsers();
        clients.filter_map(|client| client.waiter(&jobs)).collect()
    }

    pub(crate) fn connected(&self) -> Vec<Process> {
        let jobs = self.context.jobs.all();
        let clients = self.proxy.live_clients();
        clients.filter_map(|client| client.process(&jobs)).collect()
    }

    pub(crate) fn accept(&mut self) {
        self.proxy.accept(&*self.context.host);
    }

    fn report_no_descriptors(&self) {
        let error = io::Error::from_raw_os_error(libc::EMFILE);
        self.context.host.problem(connection_problem(&error));
    }

    /// Connects a rank's link to libpmix, which is started if need be.
    fn attach(&mut self, link: usize) {
        if let State::NotStarted = self.state {
            self.start();
        }
        let lacks_v41 = self.library.is_some_and(|it| it.version.0[..2] == [4, 0]);
        match &mut self.state {
            // libpmix would close the link, and Open MPI would go on as a job of one.
            State::Running(_) if lacks_v41 && self.proxy.will_speak(link, "v41") => {
                let cause = "4.0 cannot serve a rank that uses a newer libpmix".into();
                let error = Error::from(LibpmixError::TooOld(cause));
                self.context.host.problem(error.to_string());
            }
            State::Running(libpmix) => {
                match libpmix.connect().and_then(|it| self.proxy.attach(link, it)) {
                    Ok(()) => {}
                    Err(_) if self.proxy.was_short_of_descriptors() => self.report_no_descriptors(),
                    Err(error) => self.context.host.problem(connection_problem(&error)),
                }
            }
            // The rank is left waiting, so that the job ends with this message and not its own.
            State::Failed(reason) => {
                if let Some(reason) = reason.take() {
                    self.context.host.problem(reason.to_string());
                }
            }
            State::NotStarted => {}
        }
    }

    pub(crate) fn handle_ready(&mut self, link: usize) {
        if self.proxy.needs_libpmix(link) {
            self.attach(link);
        }
        while let Some(pause) = self.proxy.handle_ready(link) {
            match pause {
                Pause::Collective => self.check_collectives(Trigger::Request(link)),
                // libpmix 5 closes its listener when it has no descriptor for a connection.
                Pause::Refused => return self.report_no_descriptors(),
            }
        }
        self.remove_lost_ranks();
    }

    pub(crate) fn handle(&mut self, command: Command) {
        let command = match command {
            Command::Fetch(request, reply) => match Fetch::read(&self.context, &request) {
                Some((job, Fetch::RANK_STATES)) => return reply.send(job.rank_states()),
                _ => Command::Fetch(request, reply),
            },
            other => other,
        };
        match command {
            Command::Announce(Notice::RankLost(process, loss)) => self.handle_loss(process, loss),
            Command::Answer(_, ffi::ERR_PARTIAL_SUCCESS, _) => {
                self.check_collectives(Trigger::PartialAnswer)
            }
            _ => {}
        }
        match &mut self.state {
            State::Running(libpmix) => libpmix.handle(command),
            State::NotStarted => self.queue_until_start(command),
            State::Failed(_) => {}
        }
    }

    fn handle_loss(&mut self, process: Process, loss: Loss) {
        let job = self.context.jobs.get(process.namespace);
        if job.is_some_and(|job| job.local_rank(process.rank).is_some()) {
            self.lost_ranks.add(process, loss);
            self.check_collectives(Trigger::Loss(process));
        }
    }

    /// Only a rank starts libpmix, since it may bring its own.
    fn queue_until_start(&mut self, command: Command) {
        match command {
            Command::Fetch(request, reply) => self.early_fetches.push((request, reply)),
            Command::Announce(Notice::RankLost(_, loss)) if loss.is_orderly() => {}
            Command::Deliver(_) | Command::Announce(_) => {
                self.early_events
                    .drain(..self.early_events.len().saturating_sub(KEPT_EVENTS - 1));
                return self.early_events.push_back(command);
            }
            _ => {}
        }
        self.early_fetches.retain(|(request, _)| {
            Fetch::read(&self.context, request).is_some_and(|(job, rank)| !job.has_exited(rank))
        });
    }

    fn check_collectives(&mut self, trigger: Trigger) {
        self.lost_ranks
            .check_collectives(&self.context, &mut self.proxy, trigger);
        self.remove_lost_ranks();
    }

    fn remove_lost_ranks(&mut self) {
        if let State::Running(libpmix) = &mut self.state {
            self.lost_ranks
                .remove_marked(&self.context, &mut self.proxy, libpmix);
        }
    }

    /// Handles a pause in the traffic, and returns whether to call this again after the next.
    pub(crate) fn handle_idle(&mut self) -> bool {
        let State::Running(libpmix) = &mut self.state else {
            return false;
        };
        libpmix.trim_store();
        // libpmix 4 stops accepting for good once it has had no descriptor for a connection.
        let is_stuck = self.proxy.was_short_of_descriptors()
            && self.proxy.awaits_handshake()
            && libpmix.has_backlog();
        self.stalled_periods = (self.stalled_periods + 1) * u32::from(is_stuck);
        if self.stalled_periods == MAX_IDLE_PERIODS {
            self.report_no_descriptors();
        }
        (1..MAX_IDLE_PERIODS).contains(&self.stalled_periods)
    }

    pub(crate) fn stop(&mut self) {
        // This comes first, since libpmix's thread may be waiting for the rest of a handshake.
        self.proxy.close_links();
        self.state = State::Failed(None);
    }
}
