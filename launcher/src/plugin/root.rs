//! The process beside srun: the sockets around a [`Hub`].

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::ops::RangeInclusive;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getppid};
use prun_pmix_server::Namespace;

use super::bind;
use super::hub::{Action, Hub};
use super::messages::{BAD_REQUEST, Options};
use super::record::{self, Kind, OWN_FAILURE};
use crate::agent::cannot;
use crate::sys::{self, poll::Wait};
use crate::tree::PortId;
use crate::wire::frame;
use crate::wire::gate::Gate;
use crate::wire::link::{Link, READ_SIZE};
use crate::wire::secret::Secret;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Gate,
    Alarm,
    Link(PortId),
    /// Last, so that all that was said before srun's end is heard.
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
        crate::words::last_lines(text, 1).pop()
    }
}

struct Root {
    srun: UnixStream,
    srun_pid: Pid,
    gate: Gate,
    alarm: Alarm,
    ticket: String,
    links: BTreeMap<PortId, Link>,
    next_port: PortId,
    hub: Hub,
}

/// Listens on all this host's addresses, since only the nodes know by which they reach srun.
fn listen(ports: RangeInclusive<u16>, secret: &Secret) -> io::Result<(Gate, UdpSocket)> {
    let both =
        std::fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|only| only.starts_with(b"0"));
    let open = |any: IpAddr, port| {
        io::Result::Ok((
            Gate::open_at((any, port).into(), secret)?,
            UdpSocket::bind((any, port))?,
        ))
    };
    let mut last_error = io::ErrorKind::InvalidInput.into();
    for port in ports.clone() {
        let opened = both
            .then(|| open(Ipv6Addr::UNSPECIFIED.into(), port).ok())
            .flatten();
        match opened.map_or_else(|| open(Ipv4Addr::UNSPECIFIED.into(), port), Ok) {
            Ok(sockets) => return Ok(sockets),
            Err(error) => last_error = error,
        }
    }
    Err(match ports.into_inner() {
        (0, _) => cannot("open a port", last_error),
        (first, last) => cannot(
            &format!("open any of plugstack.conf's ports={first}-{last}"),
            last_error,
        ),
    })
}

/// Serves until srun says that the step is over, or is gone.
pub(super) fn run(timeout: u64, ports: RangeInclusive<u16>) -> io::Result<()> {
    let _ = prctl::set_name(c"prun-root");
    let (mut srun, secret) = (UnixStream::from(sys::inherited(0)?), Secret::new()?);
    let (gate, socket) = match listen(ports, &secret) {
        Ok(sockets) => sockets,
        Err(error) => {
            let _ = writeln!(io::stderr(), "prun: {error}");
            return srun.write_all(&record::encode(Kind::EXIT, [OWN_FAILURE.to_string()]));
        }
    };
    socket.set_nonblocking(true)?;
    let word = Secret::new()?.to_text();
    let ticket = format!(
        "{} {word} {} {}",
        socket.local_addr()?.port(),
        gate.address()?.port(),
        secret.to_text()
    );
    let root = Root {
        srun,
        srun_pid: getppid(),
        gate,
        alarm: Alarm { socket, word },
        ticket,
        links: BTreeMap::new(),
        next_port: 0,
        hub: Hub::new(
            Namespace::unique_name().map_err(io::Error::other)?,
            Duration::from_secs(timeout),
        ),
    };
    root.serve();
    Ok(())
}

impl Root {
    fn serve(mut self) {
        let mut buffer = vec![0; READ_SIZE];
        loop {
            self.act();
            let mut wait = Wait::new();
            wait.readable(&self.srun, Source::Srun);
            wait.readable(&self.alarm.socket, Source::Alarm);
            self.gate.watch(&mut wait, Source::Gate);
            for (&port, link) in &mut self.links {
                link.flush();
                link.watch(&mut wait, Source::Link(port));
            }
            wait.until(self.hub.deadline());
            for source in wait.run().collect::<std::collections::BTreeSet<_>>() {
                let now = Instant::now();
                match source {
                    Source::Gate => {
                        for link in self.gate.admit() {
                            self.next_port += 1;
                            self.links.insert(self.next_port, link);
                            self.hub.handle_link(self.next_port);
                        }
                    }
                    Source::Alarm => self
                        .alarm
                        .hear()
                        .into_iter()
                        .for_each(|text| self.hub.handle_alarm(now, text)),
                    Source::Link(port) => self.read_link(now, port, &mut buffer),
                    Source::Srun if self.read_srun(now) => {}
                    Source::Srun => return,
                }
            }
        }
    }

    fn act(&mut self) {
        while let Some(action) = self.hub.poll(Instant::now()) {
            match action {
                Action::Send(ports, order) => {
                    let frame = Arc::new(frame::encode(&order));
                    for port in ports {
                        self.links
                            .entry(port)
                            .and_modify(|link| link.send_bytes(frame.clone()));
                    }
                }
                Action::Say(text) => drop(io::stderr().write_all(&text)),
                // srun answers SIGTERM with SIGKILL for all its tasks.
                Action::KillStep if getppid() == self.srun_pid => {
                    let _ = kill(self.srun_pid, Signal::SIGTERM);
                }
                Action::KillStep => {}
            }
        }
    }

    fn read_link(&mut self, now: Instant, port: PortId, buffer: &mut [u8]) {
        let Some(link) = self.links.get_mut(&port) else {
            return;
        };
        let reports = link.read(buffer).ok().map(|bytes| link.decode(bytes));
        let pass_on = |report: Result<_, _>| {
            report
                .map(|report| self.hub.handle_report(now, port, report))
                .is_ok()
        };
        if !reports.is_some_and(|reports| reports.into_iter().all(pass_on)) {
            self.links.remove(&port);
            self.hub.handle_lost(now, port);
        }
    }

    /// Whether to go on.
    fn read_srun(&mut self, now: Instant) -> bool {
        let Ok((kind, fields)) = record::read(&self.srun) else {
            return false;
        };
        let (answer, field) = match (kind.as_str(), &fields[..]) {
            (Kind::OPTIONS, [map_by, bind_to, report, accelerate]) => {
                let text = |field: &OsString| field.to_string_lossy().into_owned();
                let mode = text(accelerate).parse();
                let options = Options {
                    map_by: text(map_by),
                    bind_to: text(bind_to),
                    report: report == "true",
                    accelerate: mode.clone().unwrap_or_default(),
                };
                // Here, so that a mistake shows before the wait in the queue.
                let mode =
                    mode.map_err(|why| format!("--prun-accelerate={}: {why}", text(accelerate)));
                if let Err(error) = mode.and(bind::plan(&options, 1)) {
                    let _ = writeln!(io::stderr(), "prun: {error}");
                    (Kind::EXIT, BAD_REQUEST.to_string())
                } else {
                    self.hub.handle_options(options);
                    (Kind::TICKET, self.ticket.clone())
                }
            }
            (Kind::LAUNCH, _) => {
                self.hub.handle_launch(now);
                return true;
            }
            _ => {
                let own = fields.first().and_then(|own| record::number(own));
                let status = self.hub.handle_over(now, own.unwrap_or(0));
                self.act();
                status.map_or((Kind::GO, String::new()), |status| {
                    (Kind::EXIT, status.to_string())
                })
            }
        };
        self.srun
            .write_all(&record::encode(answer, [field]))
            .is_ok()
            && answer == Kind::TICKET
    }
}
