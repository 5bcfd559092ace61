//! The process that serves one PMIx tool.
//!
//! One thread starts libpmix, which may wait for the tool for any time, and then follows the job.
//! The main thread only waits for the end of the job or of the tool. All signals are blocked.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getppid};
use prun_pmix_server::{
    Answer, Config, Error, Host, LaunchDirectives, NamespaceId, Notice, Peer, Process, ProcessInfo,
    Refusal, Reply, Request, Server, Tool,
};

use crate::agent::{host_inventory, keeper};
use crate::inspect::Inspector;
use crate::sys::{self, poll::Wait, processes::Stat};
use crate::wire::invocation::Mode;
use crate::wire::launch::{Layout, RemoteJob};
use crate::wire::query::{self, Question};
use crate::wire::{FIRST, JobId};
use crate::{Exit, RankId, RankProcess};

/// How often the root is asked whether the ranks have started, and then for spawned jobs.
const START_CHECK: Duration = Duration::from_millis(20);
const SPAWN_CHECK: Duration = Duration::from_secs(1);
/// mpir-shim registers for the end of the launch only after it has released the launcher, and
/// counts on a launch that takes longer than that.
const SHORTEST_LAUNCH: Duration = Duration::from_millis(200);
/// How long a launcher that has failed at once waits for its tool to listen. mpir-shim would hang
/// if it missed the launcher's end.
const FIRST_CONTACT: Duration = Duration::from_secs(15);
/// How long the tool gets to hear of the job's end, unless it leaves sooner.
const LAST_EVENT: Duration = Duration::from_millis(300);

struct KnownJob {
    id: JobId,
    namespace: NamespaceId,
    name: String,
    size: u32,
}

/// Answers the PMIx server's requests by asking the root.
#[derive(Clone)]
struct Root {
    inspector: Inspector,
    jobs: Arc<Mutex<Vec<KnownJob>>>,
}

impl Root {
    fn jobs(&self) -> MutexGuard<'_, Vec<KnownJob>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Registers the jobs that have started since the last call. A root that is stopped has none.
    fn add_jobs(&self, server: &Server) -> io::Result<()> {
        let next = self.jobs().last().map_or(FIRST, |job| job.id + 1);
        let Ok(query::Reply::Jobs(jobs, here)) = self.inspector.ask(&Question::Jobs(next)) else {
            return Ok(());
        };
        for RemoteJob { id, job, hosts, .. } in jobs {
            let mut namespace = job.namespace(here, &Layout::default());
            namespace.hosts = hosts;
            let namespace = server.register(namespace).map_err(io::Error::other)?;
            self.jobs().push(KnownJob {
                id,
                namespace,
                name: job.name.clone(),
                size: job.ranks.size(),
            });
        }
        Ok(())
    }

    fn await_first_job(&self, server: &Server) -> io::Result<NamespaceId> {
        loop {
            self.add_jobs(server)?;
            if let Some(job) = self.jobs().first() {
                return Ok(job.namespace);
            }
            thread::sleep(START_CHECK);
        }
    }

    fn ranks(&self, targets: &[Peer]) -> Vec<RankId> {
        let jobs = self.jobs();
        let of_peer = |peer: &Peer| {
            let job = jobs.iter().find(|job| job.name == peer.job)?;
            let ranks = peer.rank.map_or(0..job.size, |rank| rank..rank + 1);
            Some(ranks.map(|rank| RankId { job: job.id, rank }))
        };
        targets.iter().filter_map(of_peer).flatten().collect()
    }

    /// The server's threads must not wait for the root. Without a thread, the reply is dropped.
    fn answer<T: 'static>(
        &self,
        reply: Reply<T>,
        work: impl FnOnce(&Self) -> Option<T> + Send + 'static,
    ) {
        let root = self.clone();
        let _ = thread::Builder::new().spawn(move || work(&root).map(|it| reply.send(it)));
    }
}

impl Host for Root {
    /// No rank connects to this server.
    fn abort(&self, _: Process, _: i32, _: String) {}

    fn problem(&self, message: String) {
        keeper::exit_with(Err(io::Error::other(message)))
    }

    fn ask(&self, _: Process, request: Request, reply: Reply<Answer>) {
        let Request::Signal {
            targets, signal, ..
        } = request
        else {
            return reply.send(Answer::Refused(Refusal::Unsupported));
        };
        self.answer(reply, move |root| {
            match root.inspector.signal(signal, Some(&root.ranks(&targets))) {
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    Some(Answer::Refused(Refusal::NotFound))
                }
                sent => sent.ok().map(|_| Answer::Done),
            }
        });
    }

    fn processes(&self, namespace: NamespaceId, reply: Reply<Vec<ProcessInfo>>) {
        let describe = |process: RankProcess| ProcessInfo {
            rank: process.rank,
            pid: process.pid,
            executable: process.executable,
            status: process.exit.map(|exit| exit.status().into()),
            signalled: matches!(process.exit, Some(Exit::Signal(_))),
        };
        self.answer(reply, move |root| {
            let id = root.jobs().iter().find(|it| it.namespace == namespace)?.id;
            match root.inspector.ask(&Question::Processes(id)) {
                Ok(query::Reply::Processes(all)) => Some(all.into_iter().map(describe).collect()),
                _ => None,
            }
        });
    }

    fn topology_xml(&self) -> Option<String> {
        host_inventory::topology_to_share()
    }

    fn ranks_see(&self, _: &Path) -> bool {
        false
    }
}

/// Serves until the job or the tool has ended. The arguments are those of a `ServerProcess`.
pub(crate) fn serve(mode: &str, arguments: &[OsString]) -> io::Result<i32> {
    let _ = nix::sys::prctl::set_name(c"prun-tool");
    let ([socket, folder], parent) = (arguments, getppid()) else {
        return Err(ErrorKind::InvalidInput.into());
    };
    let inspector = socket.to_str().and_then(|it| Inspector::parse(it.into()));
    let root = Root {
        inspector: inspector.ok_or(ErrorKind::InvalidInput)?,
        jobs: Arc::default(),
    };
    let launcher = (mode == Mode::LAUNCHING_TOOL).then_some(parent);
    let tool = sys::inherited(3).ok();
    let mut config = Config::new(folder, folder);
    let libpmix = std::env::var_os("PRUN_LIBPMIX").filter(|path| !path.is_empty());
    config.libpmix = libpmix.map(Into::into);
    config.tool = Some(match launcher {
        Some(_) => Tool::Launching,
        None => Tool::Attached,
    });
    let server = Server::start(config, Arc::new(root.clone())).map_err(io::Error::other);
    let server = Arc::new(server.inspect_err(|error| give_up(launcher, error))?);

    let connection = tool.as_ref().map(OwnedFd::try_clone).transpose()?;
    let (its_root, its_server) = (root.clone(), server.clone());
    let (contact, awaited_contact) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let Err(error) = follow_job(&its_root, &its_server, launcher, connection, contact);
        give_up(launcher, &error);
        keeper::exit_with(launcher.map_or(Err(error), |_| Ok(0)))
    })?;

    let mut status = [0];
    if !await_job_end(tool.as_ref()) {
        give_up(launcher, &io::Error::other("it has ended"));
    } else if io::stdin().read(&mut status).is_ok_and(|count| count == 1) {
        // mpir-shim exits with the launcher's status, at the first of these events.
        if launcher.is_some() {
            let _ = awaited_contact.recv_timeout(FIRST_CONTACT);
            server.announce(Notice::LauncherEnded(status[0].into()));
        }
        if let Some(job) = root.jobs().first() {
            server.announce(Notice::JobEnded(job.namespace, status[0].into()));
        }
        let mut wait = Wait::new();
        wait.until(Some(Instant::now() + LAST_EVENT));
        tool.iter().for_each(|tool| wait.hung_up(tool, ()));
        wait.run().for_each(drop);
    }
    // The parent may have been killed. A launcher's folder holds only ours.
    let folder = Path::new(folder);
    let _ = std::fs::remove_dir_all(folder);
    let _ = launcher.and(folder.parent()).map(std::fs::remove_dir);
    // libpmix cannot be stopped while it waits for the tool.
    keeper::exit_with(Ok(0))
}

/// Waits until the job or the tool has ended, and says whether it is the job.
fn await_job_end(tool: Option<&OwnedFd>) -> bool {
    loop {
        let mut wait = Wait::new();
        wait.readable(io::stdin(), true);
        tool.into_iter().for_each(|tool| wait.hung_up(tool, false));
        if let Some(is_job) = wait.run().next() {
            return is_job;
        }
    }
}

/// A job whose launcher a tool has started is held, and would otherwise wait for ever.
fn give_up(launcher: Option<Pid>, why: &io::Error) {
    if let Some(launcher) = launcher.filter(|&launcher| launcher == getppid()) {
        let text = format!("prun: cannot serve the PMIx tool that started prun: {why}\n");
        let _ = io::stderr().write_all(text.as_bytes());
        let _ = kill(launcher, Signal::SIGTERM);
    }
}

/// The usual message for a missing libpmix speaks of the ranks' program.
fn explain(error: Error) -> io::Error {
    match error {
        Error::Libpmix(cause) => io::Error::other(cause),
        other => io::Error::other(other),
    }
}

/// Gets the tool going, and then keeps the server's list of jobs up to date. `contact` is dropped
/// once a tool that has started the launcher listens for events.
fn follow_job(
    root: &Root,
    server: &Server,
    launcher: Option<Pid>,
    connection: Option<OwnedFd>,
    contact: mpsc::Sender<()>,
) -> io::Result<std::convert::Infallible> {
    if let Some(launcher) = launcher {
        let tool = Stat::of(launcher).and_then(|stat| stat.field(4));
        let directives = server.await_launching_tool(tool).map_err(explain)?;
        drop(contact);
        report_launch(root, server, &directives)?;
    } else {
        root.await_first_job(server)?;
        let stream = TcpStream::from(connection.ok_or(ErrorKind::NotConnected)?);
        server.serve_tool(stream).map_err(explain)?;
    }
    loop {
        thread::sleep(SPAWN_CHECK);
        root.add_jobs(server)?;
    }
}

/// Tells the tool of the ranks, and releases them unless it wants them held.
fn report_launch(root: &Root, server: &Server, directives: &LaunchDirectives) -> io::Result<()> {
    let released = Instant::now();
    if !directives.ignored.is_empty() {
        let keys = directives.ignored.join(", ");
        let note =
            format!("prun: these launch directives of the PMIx tool have no effect: {keys}\n");
        let _ = io::stderr().write_all(note.as_bytes());
    }
    let job = root.await_first_job(server)?;
    thread::sleep(SHORTEST_LAUNCH.saturating_sub(released.elapsed()));
    server.announce(Notice::Launched(job));
    match directives.holds_ranks {
        true => server.announce(Notice::ReadyForDebugger(job)),
        false => drop(root.inspector.signal(libc::SIGCONT, None)?),
    }
    Ok(())
}
