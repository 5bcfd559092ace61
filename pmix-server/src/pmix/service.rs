//! When libpmix starts, and how ranks find it.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use mio::Registry;

use super::library::{self, Library};
use super::relay::Relay;
use super::running::{self, Command, Running, SERVER_NAMESPACE};
use super::store;
use crate::Error;
use crate::NamespaceId;
use crate::context::Context;
use crate::job::Job;
use crate::loopback::connection_problem;

/// Clients of each era look for the server under another name.
const URI_VARIABLES: [&str; 5] = [
    "PMIX_SERVER_URI41",
    "PMIX_SERVER_URI4",
    "PMIX_SERVER_URI3",
    "PMIX_SERVER_URI21",
    "PMIX_SERVER_URI2",
];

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
        })
    }

    /// `job` is already among the context's jobs. A failure matters only to ranks that use PMIx,
    /// so it is reported when one does.
    pub(crate) fn add(&mut self, job: &Job) {
        if store::is_shared(job) {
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
        let start = || {
            let library = Library::load(
                self.tested
                    .as_deref()
                    .or(self.context.config.libpmix.as_deref()),
            )?;
            let running = Running::start(&self.context, library, self.tested.is_some(), first)?;
            jobs.iter().try_for_each(|job| running.register(job))?;
            Ok(running)
        };
        self.state = start().map_or_else(
            |error: Error| State::Failed(Some(error.to_string())),
            State::Running,
        );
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

    pub(crate) fn in_fence(&self) -> Vec<crate::Process> {
        let jobs = self.context.jobs.all();
        self.relay
            .watches()
            .filter_map(|watch| watch.waiter(&jobs))
            .collect()
    }

    pub(crate) fn accept(&mut self) {
        self.relay.accept(&*self.context.host);
    }

    pub(crate) fn pump(&mut self, link: usize) {
        if self.relay.needs_libpmix(link) {
            match self.running().map(Running::connect) {
                Some(stream) => {
                    if let Err(error) = stream.and_then(|stream| self.relay.attach(link, stream)) {
                        self.context.host.problem(connection_problem(&error));
                    }
                }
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
        self.relay.pump(link);
    }

    pub(crate) fn handle(&mut self, command: Command) {
        // libpmix keeps fetches and events for ranks that have yet to connect.
        let needed = matches!(command, Command::Fetch(..) | Command::Deliver(_));
        if (needed || self.is_running())
            && let Some(running) = self.running()
        {
            running.handle(command);
        }
    }

    pub(crate) fn stop(&mut self) {
        // First, since libpmix's thread may be waiting for the rest of a handshake.
        self.relay.close_links();
        self.state = State::Failed(None);
    }
}
