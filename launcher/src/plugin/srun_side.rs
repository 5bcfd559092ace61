//! The process beside srun. It takes the agents' calls, runs the step as a job and reports its end.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{self, Pid, getppid};

use super::rendezvous::{CallerId, Rendezvous};
use crate::agent::{self, keeper};
use crate::remote::{Connection, Fork};
use crate::root::may_be_slurms;
use crate::spec::{Spec, StepLayout, StepPolicy};
use crate::sys::poll::{Wait, await_writable};
use crate::sys::{self, cannot};
use crate::wire::invocation::Mode;
use crate::wire::link::{Link, READ_SIZE};
use crate::wire::secret::Secret;
use crate::wire::spank_record::{self as record, Kind};
use crate::wire::tcp_listener::SecretListener;
use crate::{
    Event, Exit, Failure, FailureKind, NoEvent, Outcome, Plan, PortRange, Running, Stream,
};

/// How long tasks that no agent can end get to exit by themselves, before srun is told to kill them.
const KILL_DELAY: Duration = Duration::from_secs(3);
/// How long the agents' last reports may take once srun has seen all tasks end.
const LAST_REPORTS: Duration = Duration::from_secs(2);

/// These describe an allocation to the processes in it.
const ALLOCATION_VARIABLES: [&str; 4] = ["SLURM_JOB*", "SLURM_*HET_*", "SLURM_*_PER_*", "SLURM_N*"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    SecretListener,
    Alarm,
    Link(CallerId),
    Job,
    /// It comes last, so that all that was said before srun's end is heard.
    Srun,
}

/// Where a task that has no agent reports that. The word is not the job's secret: it travels in
/// the clear, and only once the step is lost.
struct Alarm {
    socket: UdpSocket,
    word: String,
}

impl Alarm {
    fn hear(&self) -> Option<String> {
        let mut buffer = [0; 4096];
        let (length, sender) = self.socket.recv_from(&mut buffer).ok()?;
        let (word, text) = buffer[..length].split_at_checked(self.word.len())?;
        // In constant time.
        if word
            .iter()
            .zip(self.word.bytes())
            .fold(0, |differ, (a, b)| differ | (a ^ b))
            != 0
        {
            return None;
        }
        let _ = self.socket.send_to(&[0], sender);
        crate::text::last_lines(text, 1).pop()
    }
}

/// The sockets at which the nodes call.
struct Listener {
    gate: SecretListener,
    alarm: Alarm,
}

/// The plugin in srun, which is this process's parent.
struct Srun {
    socket: UnixStream,
    pid: Pid,
    /// The status with which srun is about to exit, once it has said so.
    status: Option<u8>,
    /// The first write of output that failed, which ends the job.
    write_error: Option<io::Error>,
}

/// Listens on all this host's addresses, since only the nodes know by which they reach srun.
fn listen(ports: &PortRange, secret: &Secret) -> io::Result<(SecretListener, UdpSocket)> {
    let both =
        std::fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|only| only.starts_with(b"0"));
    let open = |any: IpAddr, port| {
        io::Result::Ok((
            SecretListener::open_at((any, port).into(), secret)?,
            UdpSocket::bind((any, port))?,
        ))
    };
    let opened = ports.open_first(|port| {
        let opened = both.then(|| open(Ipv6Addr::UNSPECIFIED.into(), port).ok());
        (opened.flatten()).map_or_else(|| open(Ipv4Addr::UNSPECIFIED.into(), port), Ok)
    });
    let what = match *ports == PortRange::default() {
        true => "open a port",
        false => "listen as plugstack.conf asks",
    };
    opened.map_err(|error| cannot(what, error))
}

fn say(text: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("prun: {text}\n").as_bytes());
}

/// Serves until srun says that the step is over. It is no error if srun is gone before.
pub(super) fn run(timeout: u64, ports: &PortRange) -> io::Result<()> {
    let _ = prctl::set_name(c"prun-root");
    let mut srun = Srun {
        socket: sys::inherited(0)?.into(),
        pid: getppid(),
        status: None,
        write_error: None,
    };
    let ended = serve(&mut srun, Duration::from_secs(timeout), ports);
    let answer = match ended {
        Ok(Some(status)) => record::encode(Kind::EXIT, [status.to_string()]),
        Ok(None) => record::encode(Kind::GO, [""]),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
        Err(error) => {
            say(error);
            record::encode(Kind::EXIT, [record::OWN_FAILURE.to_string()])
        }
    };
    let _ = srun.socket.write_all(&answer);
    Ok(())
}

/// Gives the status that is to replace srun's own, if any.
fn serve(srun: &mut Srun, timeout: Duration, ports: &PortRange) -> io::Result<Option<u8>> {
    let (secret, word) = (Secret::new()?, Secret::new()?.to_text());
    let (gate, socket) = listen(ports, &secret)?;
    socket.set_nonblocking(true)?;
    let (alarm_port, port) = (socket.local_addr()?.port(), gate.address()?.port());
    let ticket = format!("{alarm_port} {word} {port} {}", secret.to_text());
    let mut listener = Listener {
        gate,
        alarm: Alarm { socket, word },
    };

    let (outcome, listener) = match listener.gather(srun, &ticket, Rendezvous::new(timeout))? {
        None => return Ok(None),
        Some(Err(failure)) => (Outcome::of(Some(failure)), Some(listener)),
        Some(Ok((layout, links))) => {
            drop(listener);
            match start(layout, links, srun) {
                Ok(running) => (srun.supervise(running)?, None),
                Err(failure) => (Outcome::of(Some(failure)), None),
            }
        }
    };
    let spawned = || outcome.ranks.iter().filter(|rank| rank.id.job > 0);
    // The agents of a job that spawns hold the step open, so only Slurm's SIGKILL ends it before them.
    let was_killed = spawned().next().is_some() && srun.status.is_some_and(may_be_slurms);
    let failure = outcome.failure.as_ref();
    let is_ours = |failure: &&Failure| match failure.kind() {
        FailureKind::Stopped => false,
        FailureKind::Host => !outcome.tolerated && !was_killed,
        _ => true,
    };
    let status = failure.filter(is_ours).map(report_failure);
    let write_status = srun.write_error.take().map(|error| {
        say(error);
        record::OWN_FAILURE
    });
    let status = status.or(write_status);
    let has_strays = status.is_some() && (outcome.ranks.is_empty() || outcome.has_lost_ranks());
    let own = srun.await_end(listener, has_strays.then(|| Instant::now() + KILL_DELAY))?;
    let is_hidden = match own {
        // srun knows nothing of spawned ranks.
        0 => spawned().any(|rank| rank.exit != Some(Exit::Code(0))),
        // Tasks that lose their server may crash of it, and only their agent could have told us.
        _ => outcome.tolerated && !may_be_slurms(own),
    };
    Ok(status.or_else(|| failure.filter(|_| is_hidden).map(report_failure)))
}

/// Reads the `--prun-*` options, which srun sends anew for each component of a step.
fn policy(options: &[OsString]) -> Result<StepPolicy, Failure> {
    let option = |index: usize| {
        options
            .get(index)
            .map(|it| it.to_string_lossy())
            .unwrap_or_default()
    };
    StepPolicy::new(
        &option(0),
        &option(1),
        option(2) == "true",
        &option(3),
        &option(4),
        &option(5),
    )
}

fn report_failure(failure: &Failure) -> u8 {
    say(failure);
    failure.status()
}

/// A step whose nodes have all reported, with a link to each in order.
type Gathered = Result<(StepLayout, Vec<Link>), Failure>;

impl Listener {
    fn watch(&self, wait: &mut Wait<Source>) {
        wait.readable(&self.alarm.socket, Source::Alarm);
        self.gate.watch(wait, Source::SecretListener);
    }

    /// Takes calls until all nodes have reported, the step has failed, or srun is done.
    fn gather(
        &mut self,
        srun: &mut Srun,
        ticket: &str,
        mut rendezvous: Rendezvous,
    ) -> io::Result<Option<Gathered>> {
        let (mut links, mut calls, mut buffer) =
            (BTreeMap::<_, Link>::new(), 0, vec![0; READ_SIZE]);
        while srun.status.is_none() {
            if let Some(result) = rendezvous.poll(Instant::now()) {
                let mut take =
                    |callers: Vec<_>| callers.iter().filter_map(|id| links.remove(id)).collect();
                return Ok(Some(
                    result.map(|(layout, callers)| (layout, take(callers))),
                ));
            }
            let mut wait = Wait::new();
            self.watch(&mut wait);
            wait.readable(&srun.socket, Source::Srun);
            (links.iter()).for_each(|(&id, link)| link.watch(&mut wait, Source::Link(id)));
            wait.until(rendezvous.deadline());
            for source in wait.run().collect::<BTreeSet<_>>() {
                let now = Instant::now();
                match source {
                    Source::SecretListener => {
                        for link in self.gate.admit() {
                            calls += 1;
                            links.insert(calls, link);
                        }
                    }
                    Source::Alarm => (self.alarm.hear().into_iter())
                        .for_each(|text| rendezvous.fail(now, Failure::host(text))),
                    Source::Link(id) => match links
                        .get_mut(&id)
                        .map(|link| link.receive(&mut buffer, Some(now)))
                    {
                        Some(Ok(hellos)) => hellos
                            .into_iter()
                            .for_each(|hello| rendezvous.handle_hello(now, id, hello)),
                        _ => {
                            links.remove(&id);
                            rendezvous.handle_lost(now, id);
                        }
                    },
                    Source::Srun | Source::Job => match srun.read()? {
                        // They are checked now, so that a mistake shows before the wait in the queue.
                        (kind, options) if kind == Kind::OPTIONS => match policy(&options) {
                            Ok(policy) => {
                                rendezvous.policy = policy;
                                srun.socket
                                    .write_all(&record::encode(Kind::TICKET, [ticket]))?;
                            }
                            Err(failure) => {
                                srun.status = Some(failure.status());
                                return Ok(Some(Err(failure)));
                            }
                        },
                        (kind, _) if kind == Kind::LAUNCH => rendezvous.handle_launch(now),
                        _ => {}
                    },
                }
            }
        }
        let failure = rendezvous.take_failure(Instant::now());
        if failure.is_none() && calls == 0 && rendezvous.deadline().is_some() {
            say("no task contacted prun; if tasks ran, check plugstack.conf on their nodes");
        }
        Ok(failure.map(Err))
    }
}

/// Forks a head agent that takes over the links, and runs the job's root in this process.
fn start(layout: StepLayout, links: Vec<Link>, srun: &Srun) -> Result<Running, Failure> {
    // srun may have made its allocation itself, or have been given another than the one it runs in.
    let is_known = |(name, value): &(OsString, OsString)| {
        name != "SLURM_JOB_ID" || std::env::var_os(name).as_ref() == Some(value)
    };
    if !layout.allocation().iter().all(is_known) || std::env::var_os("SLURM_JOB_NODELIST").is_none()
    {
        let is_stale = |name: &OsString| crate::variables::matches_any(&ALLOCATION_VARIABLES, name);
        // SAFETY: this process has one thread until the job runs.
        unsafe {
            std::env::vars_os()
                .map(|(name, _)| name)
                .filter(is_stale)
                .for_each(|name| std::env::remove_var(name));
            layout
                .allocation()
                .iter()
                .for_each(|(name, value)| std::env::set_var(name, value));
        }
    }
    let spec = Spec::for_step(layout)?;
    // SAFETY: the same.
    match unsafe { Connection::fork() }.map_err(crate::running::cannot_start)? {
        Fork::Parent(head) => {
            drop(links);
            Running::drive(spec, Some(head))
        }
        Fork::Child { link, stderr } => {
            let become_head = || {
                // srun must see this socket close when the root ends.
                nix::unistd::close(std::os::fd::AsRawFd::as_raw_fd(&srun.socket))?;
                unistd::dup2_stdin(&link)?;
                unistd::dup2_stdout(link)?;
                unistd::dup2_stderr(stderr)?;
                keeper::keep(Mode::STEP_HEAD, &[], |mut own, folders| {
                    let _ = prctl::set_name(c"prun-head");
                    own.callers = links;
                    agent::serve(own, folders)
                })
            };
            keeper::exit_with(become_head())
        }
    }
}

impl Srun {
    /// Reads srun's next record. Its end is an error.
    fn read(&mut self) -> io::Result<(String, Vec<OsString>)> {
        let (kind, fields) =
            record::read(&self.socket).map_err(|_| io::ErrorKind::UnexpectedEof)?;
        if kind == Kind::OVER {
            let own = fields.first().and_then(|own| record::number(own));
            self.status = Some(own.unwrap_or(0));
        }
        Ok((kind, fields))
    }

    /// Shows the job's events until it is over.
    fn supervise(&mut self, mut running: Running) -> io::Result<Outcome> {
        let (mut plan, mut give_up_at) = (None, None);
        loop {
            match running.next_event_within(Duration::ZERO) {
                Ok(event) => {
                    if let Err(error) = show(event, &mut plan)
                        && self.write_error.is_none()
                    {
                        running.control().stop(libc::SIGTERM);
                        self.write_error = Some(error);
                    }
                    continue;
                }
                Err(NoEvent::Ended) => return Ok(running.wait()),
                Err(NoEvent::Yet) => {}
            }
            if give_up_at.is_some_and(|due| Instant::now() >= due) {
                running.control().stop(libc::SIGKILL);
                give_up_at = Some(Instant::now() + LAST_REPORTS);
            }
            let mut wait = Wait::new();
            wait.readable(running.descriptor()?, Source::Job);
            wait.readable(&self.socket, Source::Srun);
            wait.until(give_up_at);
            if wait.run().any(|source| source == Source::Srun) {
                if let Err(gone) = self.read() {
                    // Each agent decides for its own tasks once this process has ended.
                    std::mem::forget(running);
                    return Err(gone);
                }
                give_up_at = self.status.map(|_| Instant::now() + LAST_REPORTS);
            }
        }
    }

    /// Waits until srun is about to exit, and gives its status. Nodes that call late are turned away.
    fn await_end(
        &mut self,
        mut listener: Option<Listener>,
        mut kill_at: Option<Instant>,
    ) -> io::Result<u8> {
        loop {
            if let Some(status) = self.status {
                return Ok(status);
            }
            // srun answers SIGTERM with SIGKILL for all its tasks.
            if kill_at.take_if(|due| Instant::now() >= *due).is_some() && getppid() == self.pid {
                let _ = kill(self.pid, Signal::SIGTERM);
            }
            let mut wait = Wait::new();
            listener
                .iter()
                .for_each(|listener| listener.watch(&mut wait));
            wait.readable(&self.socket, Source::Srun);
            wait.until(kill_at);
            for source in wait.run().collect::<BTreeSet<_>>() {
                match (source, &mut listener) {
                    (Source::SecretListener, Some(listener)) => drop(listener.gate.admit()),
                    (Source::Alarm, Some(listener)) => drop(listener.alarm.hear()),
                    _ => drop(self.read()?),
                }
            }
        }
    }
}

/// Only spawned ranks' output comes this way, and what the tasks log through PMIx.
fn show(event: Event, plan: &mut Option<Arc<Plan>>) -> io::Result<()> {
    match (event, &plan) {
        (Event::Placed(placed), _) => *plan = Some(placed),
        (Event::Note(note), _) => say(note),
        (Event::Bound(bindings), Some(plan)) => {
            for (rank, cpus) in bindings.iter().enumerate() {
                say(plan.placement().describe_binding(rank, Some(cpus)));
            }
        }
        (Event::Output { stream, bytes, .. }, _) => match stream {
            Stream::Stdout => {
                write_all(io::stdout(), &bytes).map_err(|it| cannot("write to stdout", it))?
            }
            Stream::Stderr => {
                write_all(io::stderr(), &bytes).map_err(|it| cannot("write to stderr", it))?
            }
        },
        _ => {}
    }
    Ok(())
}

/// Waits for a slow reader even if srun, which shares the descriptor, has made it non-blocking.
fn write_all(output: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match unistd::write(&output, bytes) {
            Err(Errno::EAGAIN | Errno::EINTR) if await_writable(&output, None) => {}
            count => bytes = &bytes[count?..],
        }
    }
    Ok(())
}
