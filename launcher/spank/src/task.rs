//! The plugin's part in a task that is about to exec. It has one thread, and is wholly the user's.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::Duration;

use crate::config::Config;
use crate::error::Error;
use crate::record::{self, FLAG, Kind, NOTE_FD, OWN_FAILURE, Role, VERSION, split_entry};
use crate::slurm::{Number, Spank};
use crate::stepd::{Ends, STEP, Step};
use crate::sys;

/// The root's deadline comes first by this much, since it can say which nodes are late.
const MARGIN: Duration = Duration::from_secs(30);

/// Returns once the task may start. Without its variables it would run as a job of one.
pub(crate) fn join(spank: Spank, config: &dyn Fn() -> Config) {
    let Some(step) = STEP.get() else { return };
    let outcome = catch_unwind(AssertUnwindSafe(|| enter(spank, step, &config())));
    if let Err(why) = outcome.unwrap_or(Err(Error::Panic)) {
        let message = format!(
            "{}: {why}",
            spank.variable("SLURMD_NODENAME").unwrap_or_default()
        );
        if raise_alarm(spank, &step.ticket, &message).is_none() {
            sys::say(&message);
        }
        sys::exit(OWN_FAILURE);
    }
}

fn enter(spank: Spank, step: &Step, config: &Config) -> Result<(), Error> {
    let ends = step.ends.as_ref().map_err(|error| {
        Error::Io(
            "prepare the step".into(),
            io::Error::other(sys::reason(error)),
        )
    })?;
    let (agent, environment) = (config.agent()?, spank.environment());
    if let Some(inside) = sys::take_fd(&ends.agents_end) {
        start_agent(&agent, inside, ends, &environment)
            .map_err(|error| Error::Io("start the daemon".into(), error))?;
    }
    let arguments = spank.arguments();
    let number = |item| spank.number(item).unwrap_or(0);
    let numbers = [
        config.timeout,
        process::id(),
        number(Number::LocalId),
        number(Number::Rank),
        number(Number::LocalTasks),
    ];
    let fields = [step.ticket.clone().into()]
        .into_iter()
        .chain(numbers.map(|number| number.to_string().into()))
        .chain([spank.cores(), arguments.len().to_string().into()])
        .chain(arguments)
        .chain(environment);
    let ask = || {
        let (socket, theirs) = UnixStream::pair()?;
        let patience = Some(Duration::from_secs(config.timeout.into()) + MARGIN);
        socket.set_read_timeout(patience)?;
        socket.set_write_timeout(patience)?;
        ends.socket_to_agent.set_write_timeout(patience)?;
        sys::send_fd(&ends.socket_to_agent, theirs.into())?;
        sys::send(&socket, &record::encode(Kind::TASK, fields))?;
        let answer = record::read(&socket);
        // The socket stays open until the exec, so that the agent can tell when that is done.
        std::mem::forget(socket);
        answer
    };
    let (kind, fields) = ask().map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => Error::AgentSilent(agent),
        _ => Error::AgentEnded(agent),
    })?;
    match (kind.as_str(), &fields[..]) {
        (Kind::GO, [agent, changes @ ..]) => {
            let agent: libc::c_ulong = record::number(agent).unwrap_or(0);
            // SAFETY: prctl takes numbers alone. Under Yama, this lets the agent take the task's stack.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, agent) };
            let mut changes = changes.iter().map(|change| split_entry(change));
            changes.try_for_each(|(name, value)| {
                let done = spank.set_variable(name, value);
                done.then_some(())
                    .ok_or_else(|| Error::VariableRefused(name.into()))
            })
        }
        (Kind::EXIT, [status]) => sys::exit(record::number(status).unwrap_or(OWN_FAILURE)),
        (_, why) => Err(Error::CutOff(why.first().cloned().unwrap_or_default())),
    }
}

/// The agent becomes slurmstepd's child, so Slurm tracks it and the program has no strange child.
fn start_agent(
    agent: &Path,
    inside: OwnedFd,
    ends: &Ends,
    environment: &[OsString],
) -> io::Result<()> {
    let become_agent = || {
        let variables = environment.iter().map(|entry| split_entry(entry));
        // What is preloaded, a profiler or a sanitiser, is meant for the program.
        let variables = variables
            .filter_map(|(name, value)| Some((name, value?)))
            .filter(|(name, _)| *name != "LD_PRELOAD");
        let mut command = Command::new(agent);
        command
            .args([FLAG, VERSION, Role::NODE])
            .env_clear()
            .envs(variables)
            .stdin(inside)
            .stdout(Stdio::null());
        let note = ends.note.as_raw_fd();
        let ready = move || sys::detach(NOTE_FD).and_then(|()| sys::pass_on(note, NOTE_FD));
        // SAFETY: this process has one thread, and is about to exec.
        let error = unsafe { command.pre_exec(ready) }.exec();
        sys::say(&format!(
            "cannot run {}: {}",
            agent.display(),
            sys::reason(&error)
        ));
        OWN_FAILURE
    };
    // SAFETY: a task has one thread until it execs.
    unsafe { sys::fork_sibling(become_agent) }
}

/// Tells the root, which ends the step on the other nodes. `Some` if it has heard.
fn raise_alarm(spank: Spank, ticket: &str, message: &str) -> Option<()> {
    let mut words = ticket.split(' ');
    let (port, word): (u16, _) = (words.next()?.parse().ok()?, words.next()?);
    let srun: IpAddr = spank.variable(record::SRUN_HOST)?.parse().ok()?;
    let any: IpAddr = if srun.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket
        .set_read_timeout(Some(Duration::from_millis(500)))
        .ok()?;
    let alarm = format!("{word}{message}");
    // Not connected, since a host with several addresses may answer from another.
    (0..4).find_map(|_| {
        socket
            .send_to(alarm.as_bytes(), (srun, port))
            .and_then(|_| socket.recv(&mut [0]))
            .ok()
            .map(drop)
    })
}
