//! What this node does for `prunctl`, PMIx tools and debuggers that run on it.
//!
//! The agent has a query socket like the root's, and passes its questions up the tree. Only one of a
//! job's agents on a host can bind that socket's name. On the launching host, the agent that has
//! done so also takes the PMIx tools' calls.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::resource::Resource;
use nix::unistd::Pid;

use super::Local;
use crate::Exit;
use crate::agent::pmix_tools::Rendezvous;
use crate::agent::program::Program;
use crate::agent::rank_launch::NodeContext;
use crate::agent::slurm_tasks::SlurmTasks;
use crate::inspect::Inspector;
use crate::inspect::server::QueryServer;
use crate::sys::cannot;
use crate::sys::poll::Wait;
use crate::sys::spawn::{Role, Setup, Spawn};
use crate::variables::{self, Table};
use crate::wire::Start;
use crate::wire::launch::{App, JobInfo};
use crate::wire::node_event::NodeEvent;
use crate::wire::query::{Caller, Origin};

/// A job that is over sooner than this after its launch never pays for the rendezvous files.
const RENDEZVOUS_DELAY: Duration = Duration::from_millis(100);
/// How often an agent checks whether the one that takes the PMIx tools' calls has left.
const TAKEOVER_CHECK: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub(in crate::agent) enum Source {
    /// A caller at the query socket, or the socket itself.
    Query(Option<Caller>),
    PmixPort,
}

pub(super) struct Tools {
    /// This is `None` where no ranks are to run, and once the parent is gone.
    origin: Option<Origin>,
    /// Whether the root is on this host for certain, so that `prunctl` needs no other socket.
    is_beside_root: bool,
    queries: Option<QueryServer>,
    /// How many questions have gone up the tree, and have no reply yet.
    unanswered: usize,
    is_launched: bool,
    rendezvous_at: Option<Instant>,
    pub(super) pmix: Rendezvous,
    /// The first job with ranks here, whose directory and variables a debugger's daemons get.
    job: Option<Arc<JobInfo>>,
    daemons: Vec<Pid>,
}

impl Tools {
    pub(super) fn new(start: &Start) -> Self {
        Self {
            origin: start.settings.origin.clone(),
            is_beside_root: start.head && !start.settings.route.is_direct(),
            queries: None,
            unanswered: 0,
            is_launched: false,
            rendezvous_at: None,
            pmix: Rendezvous::default(),
            job: None,
            daemons: Vec::new(),
        }
    }

    /// This node is to start ranks of a job.
    pub(super) fn handle_launch(&mut self, job: &Arc<JobInfo>) {
        self.job.get_or_insert_with(|| job.clone());
        if !self.is_beside_root {
            self.listen();
        }
    }

    /// Opens the query socket if need be, and says whether this agent has it.
    fn listen(&mut self) -> bool {
        if self.queries.is_none() {
            self.queries = self.origin.as_ref().and_then(QueryServer::of_agent);
        }
        self.queries.is_some()
    }

    pub(super) fn watch<T: Copy>(&self, wait: &mut Wait<T>, tag: impl Fn(Source) -> T) {
        if let Some(queries) = &self.queries {
            queries.watch(wait, |caller| tag(Source::Query(caller)));
        }
        self.pmix.watch(wait, tag(Source::PmixPort));
        wait.until(self.rendezvous_at);
    }

    /// Whether a caller still waits, as one does whose signal has just ended this node's ranks.
    pub(super) fn owes_reply(&self) -> bool {
        self.unanswered > 0
    }

    pub(super) fn reply(&mut self, caller: Caller, frame: Vec<u8>) {
        self.unanswered = self.unanswered.saturating_sub(1);
        if let Some(queries) = &mut self.queries {
            queries.send_frame(caller, frame);
        }
    }

    /// The agent's children that serve tools, and are no part of the job.
    pub(super) fn processes(&self) -> Vec<Pid> {
        [self.pmix.servers(), self.daemons.clone()].concat()
    }

    /// A child of the agent has ended. Gives a note for the user if it failed to serve a tool.
    pub(super) fn handle_exit(&mut self, pid: Pid, exit: Exit) -> Option<String> {
        self.daemons.retain(|&daemon| daemon != pid);
        self.pmix.handle_exit(pid, exit != Exit::Code(0))
    }

    pub(super) fn close(&mut self) {
        (self.origin, self.queries, self.rendezvous_at) = (None, None, None);
        self.pmix.close(None);
    }

    /// Starts a debugger's daemon. As the agent's child it may trace the ranks under Yama too.
    pub(super) fn start_daemon(
        &mut self,
        site: &NodeContext,
        command: &[OsString],
    ) -> Result<(), String> {
        let job = self.job.as_ref().ok_or("it has no ranks")?;
        let first = job.apps.first().ok_or("it has no ranks")?;
        let (path, args) = command.split_first().ok_or("the command is empty")?;
        let daemon = App {
            program: path.into(),
            args: args.into(),
            directory: first.directory.clone(),
            ..App::default()
        };
        let mut table = site.environment.clone();
        table.extend(variables::forwarded(job, first).chain(job.set.iter().cloned()));
        let program = Program::new(&daemon, &daemon.program, &job.search_path, table);
        let program = program.map_err(|(_, why)| why)?;
        let null = File::options().read(true).write(true).open("/dev/null");
        let null = null.map_err(|error| cannot("open /dev/null", error).to_string())?;
        let none = Table::new();
        let open_files = site.open_files.map(|it| (Resource::RLIMIT_NOFILE, it));
        let spawn = Spawn {
            path: &program.path,
            argv: &program.argv,
            environment: &Vec::from_iter(program.entries_except(&none)),
            fds: &[null.as_fd(); 3],
            role: Role::Dependent,
            setup: Setup {
                directory: Some(&program.directory),
                limits: open_files.as_slice(),
                ..Setup::default()
            },
        };
        let pid = spawn.run();
        let pid = pid.map_err(|it| format!("{}: {}", path.display(), it.errno.desc()))?;
        self.daemons.push(pid);
        Ok(())
    }
}

impl Local {
    /// A launch has come to this agent, for its own node or only for those below it.
    pub(in crate::agent) fn expect_tools(&mut self, now: Instant, is_for_this_node: bool) {
        let tools = &mut self.tools;
        if !std::mem::replace(&mut tools.is_launched, true) {
            // Slurm may kill a head without warning, and its files would stay. So it leaves the
            // tools to the agent that runs this host's ranks, if there is one.
            let defers = !is_for_this_node && tools.origin.as_ref().is_some_and(|it| it.has_ranks);
            tools.rendezvous_at = Some(
                now + if defers {
                    TAKEOVER_CHECK
                } else {
                    RENDEZVOUS_DELAY
                },
            );
        }
    }

    /// Slurm has sent SIGTERM, and may go on to kill this process together with its keeper.
    pub(super) fn withdraw_from_tools(&mut self) {
        self.tools.rendezvous_at = None;
        self.tools.pmix.withdraw();
        if self.site.head && self.launches == 0 && self.tools.is_launched {
            self.site.folders.remove();
        }
    }

    /// The children that serve PMIx tools, which end by themselves soon after the job.
    pub(in crate::agent) fn tool_servers(&self) -> Vec<Pid> {
        self.tools.pmix.servers()
    }

    pub(in crate::agent) fn tool_processes(&self) -> Vec<Pid> {
        self.tools.processes()
    }

    pub(super) fn advance_tools(&mut self, now: Instant) {
        // Slurm ends this agent with its last task, and it must have no children by then.
        if !self.tasks.as_ref().is_none_or(SlurmTasks::any_left) && !self.stays {
            self.tools.pmix.close(None);
        }
        let tools = &mut self.tools;
        let due = tools.rendezvous_at.take_if(|due| *due <= now);
        let Some(origin) = due.and_then(|_| tools.origin.clone()) else {
            return;
        };
        let root = Inspector::parse(origin.socket.clone());
        if !tools.listen() {
            tools.rendezvous_at = Some(now + TAKEOVER_CHECK);
        } else if root.is_some_and(|root| root.is_listening())
            && let Some(write_files) = tools.pmix.open(&origin, &self.site.folders)
            && let Ok(worker) = self.worker()
        {
            worker.run(|_| write_files());
        }
    }

    pub(super) fn serve_tool(&mut self, source: Source, buffer: &mut [u8]) {
        match (source, &mut self.tools.queries) {
            (Source::PmixPort, _) => {
                let note = (self.tools.pmix).accept(&self.site.folders, &self.site.environment);
                self.note(note);
            }
            (Source::Query(None), Some(queries)) => queries.accept(),
            (Source::Query(Some(caller)), Some(queries)) => {
                if let Some(question) = queries.serve(caller, buffer) {
                    self.tools.unanswered += 1;
                    self.report(NodeEvent::Question(self.node(), caller, question.into()));
                }
            }
            (Source::Query(_), None) => {}
        }
    }
}
