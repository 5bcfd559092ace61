//! When libpmix starts, and how ranks find it.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use mio::Registry;

use super::library::{self, Library};
use super::losses::{Losses, Occasion};
use super::relay::{Pause, Relay, hang_up};
use super::running::{self, Command, Fetch, Running, SERVER_NAMESPACE};
use super::{clients, ffi, store};
use crate::context::Context;
use crate::job::Job;
use crate::loopback::connection_problem;
use crate::{Error, NamespaceId, Notice, Process, Reply};

/// Clients of each era look for the server under another name.
const URI_VARIABLES: [&str; 5] = [
    "PMIX_SERVER_URI41",
    "PMIX_SERVER_URI4",
    "PMIX_SERVER_URI3",
    "PMIX_SERVER_URI21",
    "PMIX_SERVER_URI2",
];

/// As many events as libpmix itself keeps for ranks that have yet to connect.
const KEPT_EVENTS: usize = 512;
/// After this many lulls in a row with a connection that libpmix has not accepted, it never will.
const LULLS_UNTIL_STUCK: u32 = 40;

enum State {
    NotStarted,
    Running(Running),
    /// Why libpmix is of no use, until a rank has needed it and the host has been told.
    Failed(Option<String>),
}

pub(crate) struct Service {
    context: Arc<Context>,
    relay: Relay,
    /// A tested libpmix: we can write its variables ourselves, and load it when a rank first speaks.
    tested: Option<PathBuf>,
    /// The jobs that use libpmix's shared stores.
    shared: HashSet<NamespaceId>,
    state: State,
    /// What has come before libpmix was started.
    early_fetches: Vec<(Vec<u8>, Reply)>,
    early_events: VecDeque<Command>,
    losses: Losses,
    /// For how many lulls in a row libpmix has left a connection unaccepted.
    unaccepted: u32,
}

impl Service {
    pub(crate) fn new(context: Arc<Context>, registry: Registry) -> Result<Self, Error> {
        let tested = library::find_tested(context.config.libpmix.as_deref());
        Ok(Self {
            relay: Relay::open(registry)?,
            context,
            tested,
            shared: HashSet::new(),
            state: State::NotStarted,
            early_fetches: Vec::new(),
            early_events: VecDeque::new(),
            losses: Losses::default(),
            unaccepted: 0,
        })
    }

    /// `job` is already among the context's jobs. A failure matters only to ranks that use PMIx,
    /// so it is reported when one does.
    pub(crate) fn add(&mut self, job: &Job) {
        let ours = self
            .tested
            .as_deref()
            .filter(|_| self.context.config.libpmix.is_none());
        // When jobs connect, libpmix looks for each in the store of the other.
        let follows = job.spec.parent.is_some() && !job.local.is_empty() && !self.shared.is_empty();
        if follows || store::is_shared(job, ours) {
            self.shared.insert(job.id);
        }
        match &self.state {
            State::NotStarted if !self.is_lazy(job) => self.start(),
            State::Running(running) => {
                if let Err(error) = running.register(job) {
                    self.context.host.problem(error.to_string());
                }
            }
            _ => {}
        }
    }

    pub(crate) fn remove(&mut self, job: &Job) {
        self.losses.remove_job(job.id);
        while let Some(link) = self.relay.take_last(|client| client.rank_in(job).is_some()) {
            hang_up(link);
        }
        if let State::Running(running) = &mut self.state {
            running.deregister(job);
        }
        self.shared.remove(&job.id);
        if self.context.jobs.all().is_empty() {
            self.relay.close_links();
        }
    }

    fn start(&mut self) {
        let jobs = self.context.jobs.all();
        let Some(first) = jobs.first() else { return };
        let chosen = self.context.config.libpmix.as_deref();
        let theirs = self
            .tested
            .as_deref()
            .filter(|_| chosen.is_none() && self.shared.is_empty())
            .and_then(|ours| {
                clients::mapped(&self.context, library::SONAME)
                    .filter(|theirs| library::serves_better(theirs, ours))
            });
        let start = || {
            let (library, tested) = match theirs
                .as_deref()
                .map(|path| (Library::load(Some(path)), path))
            {
                Some((Ok(library), path)) => (library, library::is_tested(path)),
                _ => (
                    Library::load(self.tested.as_deref().or(chosen))?,
                    self.tested.is_some(),
                ),
            };
            let shares = !self.shared.is_empty();
            let running = Running::start(&self.context, library, tested, shares, first)?;
            jobs.iter().try_for_each(|job| running.register(job))?;
            Ok(running)
        };
        self.state = start().map_or_else(
            |error: Error| State::Failed(Some(error.to_string())),
            State::Running,
        );
        let fetches = std::mem::take(&mut self.early_fetches).into_iter();
        let early = fetches.map(|(request, reply)| Command::Fetch(request, reply));
        for command in early.chain(std::mem::take(&mut self.early_events)) {
            if let State::Running(running) = &mut self.state {
                running.handle(command);
            }
        }
    }

    fn running(&mut self) -> Option<&mut Running> {
        if let State::NotStarted = self.state {
            self.start();
        }
        match &mut self.state {
            State::Running(running) => Some(running),
            _ => None,
        }
    }

    fn uri(&self) -> OsString {
        format!("{SERVER_NAMESPACE}.0;tcp4://{}", self.relay.address()).into()
    }

    /// What `PMIx_server_setup_fork` gives all ranks on the tested releases. Without any libpmix
    /// these still bring an Open MPI rank to us, where it would otherwise run as a job of one.
    pub(crate) fn node_variables(&self, job: &Job) -> Vec<(String, OsString)> {
        let folder = running::server_dir(&self.context).into_os_string();
        let mut variables = vec![
            ("PMIX_NAMESPACE", job.spec.name.as_str().into()),
            ("PMIX_HOSTNAME", job.hostname().into()),
            ("PMIX_SERVER_TMPDIR", folder.clone()),
            ("PMIX_SYSTEM_TMPDIR", folder),
            ("PMIX_SECURITY_MODE", "native".into()),
        ];
        variables.extend(URI_VARIABLES.map(|name| (name, self.uri())));
        let asked = !self.is_lazy(job) && self.is_running();
        if asked && self.shared.contains(&job.id) {
            let (name, _) = store::INDEX_SIZE;
            variables.extend(std::env::var_os(name).map(|size| (name, size)));
        } else {
            variables.push(("PMIX_GDS_MODULE", store::PLAIN.into()));
        }
        if !asked {
            variables.push((
                "PMIX_BFROP_BUFFER_TYPE",
                "PMIX_BFROP_BUFFER_NON_DESC".into(),
            ));
        }
        variables
            .into_iter()
            .map(|(name, value)| (name.into(), value))
            .collect()
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.state, State::Running(_))
    }

    /// Whether the job's ranks can start before libpmix has.
    pub(crate) fn is_lazy(&self, job: &Job) -> bool {
        self.tested.is_some() && !self.shared.contains(&job.id)
    }

    /// What a libpmix that was started up front wants a rank to have besides.
    pub(crate) fn rank_variables(&self, job: &Job, rank: u32) -> Vec<(String, OsString)> {
        let State::Running(running) = &self.state else {
            return Vec::new();
        };
        let common = self.node_variables(job);
        let mut variables = running.variables(&job.spec.name, rank);
        variables
            .retain(|(name, _)| name != "PMIX_RANK" && common.iter().all(|(ours, _)| ours != name));
        for (_, uri) in variables
            .iter_mut()
            .filter(|(name, _)| name.starts_with("PMIX_SERVER_URI"))
        {
            *uri = self.uri();
        }
        variables
    }

    pub(crate) fn in_fence(&self) -> Vec<Process> {
        let jobs = self.context.jobs.all();
        self.relay
            .watches()
            .filter_map(|watch| watch.waiter(&jobs))
            .collect()
    }

    pub(crate) fn accept(&mut self) {
        self.relay.accept(&*self.context.host);
    }

    fn report_no_descriptors(&self) {
        let error = io::Error::from_raw_os_error(libc::EMFILE);
        self.context.host.problem(connection_problem(&error));
    }

    pub(crate) fn pump(&mut self, link: usize) {
        if self.relay.needs_libpmix(link) {
            match self.running().map(|running| running.connect()) {
                Some(stream) => match stream.and_then(|stream| self.relay.attach(link, stream)) {
                    Ok(()) => {}
                    Err(_) if self.relay.was_short_of_descriptors() => self.report_no_descriptors(),
                    Err(error) => self.context.host.problem(connection_problem(&error)),
                },
                // The rank is left waiting, so that the job ends with this message and not its own.
                None => {
                    if let State::Failed(reason) = &mut self.state
                        && let Some(reason) = reason.take()
                    {
                        self.context.host.problem(reason);
                    }
                }
            }
        }
        while let Some(pause) = self.relay.pump(link) {
            match pause {
                Pause::Collective => self.review_collectives(Occasion::Request(link)),
                // libpmix 5 closes its listener when it has no descriptor for a connection.
                Pause::Refused => return self.report_no_descriptors(),
            }
        }
        self.count_out_the_lost();
    }

    pub(crate) fn handle(&mut self, command: Command) {
        let command = match command {
            Command::Fetch(request, reply) => match Fetch::read(&self.context, &request) {
                Some((job, Fetch::CONDITIONS)) => return reply.send(job.conditions()),
                _ => Command::Fetch(request, reply),
            },
            other => other,
        };
        let is_local = |process: Process| {
            let job = self.context.jobs.get(process.namespace);
            job.is_some_and(|job| job.local_rank(process.rank).is_some())
        };
        match command {
            Command::Announce(Notice::RankLost(process, loss)) if is_local(process) => {
                self.losses.add(process, loss);
                self.review_collectives(Occasion::Loss(process));
            }
            Command::Answer(_, ffi::ERR_PARTIAL_SUCCESS, _) => {
                self.review_collectives(Occasion::PartialAnswer)
            }
            _ => {}
        }
        match &mut self.state {
            State::Running(running) => running.handle(command),
            State::NotStarted => self.keep_for_the_start(command),
            State::Failed(_) => {}
        }
    }

    /// Only a rank starts libpmix, since it may bring its own.
    fn keep_for_the_start(&mut self, command: Command) {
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

    fn review_collectives(&mut self, occasion: Occasion) {
        self.losses.review(&self.context, &mut self.relay, occasion);
        self.count_out_the_lost();
    }

    fn count_out_the_lost(&mut self) {
        if let State::Running(running) = &mut self.state {
            self.losses
                .count_out(&self.context, &mut self.relay, running);
        }
    }

    /// There is a lull in the traffic. Says whether to call this again after the next.
    pub(crate) fn rest(&mut self) -> bool {
        let State::Running(running) = &mut self.state else {
            return false;
        };
        running.tidy();
        // libpmix 4 stops accepting for good once it has had no descriptor for a connection.
        let is_stuck = self.relay.was_short_of_descriptors()
            && self.relay.awaits_welcome()
            && running.has_backlog();
        self.unaccepted = if is_stuck { self.unaccepted + 1 } else { 0 };
        if self.unaccepted == LULLS_UNTIL_STUCK {
            self.report_no_descriptors();
        }
        (1..LULLS_UNTIL_STUCK).contains(&self.unaccepted)
    }

    pub(crate) fn stop(&mut self) {
        // First, since libpmix's thread may be waiting for the rest of a handshake.
        self.relay.close_links();
        self.state = State::Failed(None);
    }
}
