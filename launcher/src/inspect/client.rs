//! Finds this user's jobs, and asks them.

use std::ffi::{OsStr, OsString};
use std::io;
use std::sync::Weak;
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::{Snapshot, Stacks, Summary};
use crate::RankId;
use crate::sys::processes::Stat;
use crate::sys::{self, abstract_socket};
use crate::wire::link::{Link, READ_SIZE};
use crate::wire::query::{Origin, Question, Reply};
use crate::wire::{PROTOCOL, frame};

pub(super) const KIND: &str = "job";
/// A socket's whole name has at most 107 bytes.
const LONGEST_HOST: usize = 40;
/// How long the root may take over what needs no other host.
const ROOT_TIMEOUT: Duration = Duration::from_secs(3);

/// The way to one running job. Each call blocks until the job has answered: 8 seconds at most, and
/// a minute more for stacks. Once the job is over, calls fail with [`io::ErrorKind::NotFound`];
/// while it waits for room in a pool, with [`io::ErrorKind::WouldBlock`].
#[derive(Clone, Debug)]
pub struct Inspector {
    /// The name of the job's socket, which is `ID/PROTOCOL/SALT`. That of an agent on another host
    /// has `@HOST` after the id.
    pub(super) name: String,
    /// This is alive while a job of this process has yet to open its socket.
    unopened: Weak<()>,
}

impl Inspector {
    pub(super) fn new(id: String, salt: u64, unopened: Weak<()>) -> Self {
        let name = format!("{id}/{PROTOCOL}/{salt:x}");
        Self { name, unopened }
    }

    pub(crate) fn parse(name: String) -> Option<Self> {
        let unopened = Weak::new();
        (name.split('/').count() == 3).then_some(Self { name, unopened })
    }

    /// The socket at which an agent on another host takes questions about this job.
    pub(super) fn through_agent(origin: &Origin) -> Option<Self> {
        let (id, rest) = origin.socket.split_once('/')?;
        let is_plain = |c: &char| c.is_ascii_alphanumeric() || "-_".contains(*c);
        let host = origin.host.chars().take_while(is_plain).take(LONGEST_HOST);
        Self::parse(format!("{id}@{}/{rest}", String::from_iter(host)))
    }

    pub(crate) fn socket(&self) -> &str {
        &self.name
    }

    /// Whether this user's process listens at the job's socket on this host.
    pub(crate) fn is_listening(&self) -> bool {
        match abstract_socket::call(KIND, &self.name) {
            Ok(_) => true,
            // A job that is suspended takes no calls, and they pile up.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                abstract_socket::is_held_by_this_user(KIND, &self.name)
            }
            Err(_) => false,
        }
    }

    /// The jobs that this user started on this host.
    pub fn all() -> io::Result<Vec<Self>> {
        let mut all = Self::reachable()?;
        all.retain(|job| job.started_on().is_none());
        Ok(all)
    }

    /// The jobs that this user started on this host, and then those that were started elsewhere and
    /// have ranks here. Each is asked about all its ranks, on whichever host.
    pub fn reachable() -> io::Result<Vec<Self>> {
        let found = abstract_socket::names(KIND)?.into_iter();
        let mut all = Vec::from_iter(found.filter_map(Self::parse).filter(Self::is_listening));
        let order = |job: &Self| (job.started_on().is_some(), job.id().len(), job.name.clone());
        all.sort_by_cached_key(order);
        // A job's root and one of its agents may both be on this host.
        let salt = |job: &Self| job.name.rsplit('/').next().map(String::from);
        Ok(all.into_iter().unique_by(salt).collect())
    }

    /// The id of the process that started the job; for that process's later jobs, `PID.2` and so on.
    /// For a job that was started on another host, `@HOST` follows.
    pub fn id(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    /// The host where the job was started, unless that is this one.
    pub fn started_on(&self) -> Option<&str> {
        Some(self.id().split_once('@')?.1)
    }

    /// The job as a whole. No other host is asked.
    pub fn summary(&self) -> io::Result<Summary> {
        match self.ask(&Question::Summary)? {
            Reply::Summary(summary) => Ok(summary),
            _ => Err(unexpected()),
        }
    }

    /// What each rank is doing.
    pub fn snapshot(&self) -> io::Result<Snapshot> {
        match self.ask(&Question::Ranks)? {
            Reply::Ranks(snapshot) => Ok(snapshot),
            _ => Err(unexpected()),
        }
    }

    /// Every running rank's stack, through `eu-stack` or `gdb` on its host; each rank stops for a
    /// moment. Without `full`, only the main thread is shown, down to its call of MPI.
    pub fn stacks(&self, full: bool) -> io::Result<Stacks> {
        match self.ask(&Question::Stacks { full })? {
            Reply::Stacks(stacks) => Ok(stacks),
            _ => Err(unexpected()),
        }
    }

    /// Signals the process groups of these ranks, or of all, and gives those that were running.
    /// If the job has no such rank, none is signalled.
    pub fn signal(&self, signal: i32, ranks: Option<&[RankId]>) -> io::Result<Vec<RankId>> {
        // A root that is suspended or cut off would send the signal whenever it is back.
        if self.started_on().is_some() {
            self.summary()?;
        }
        let mut ranks = ranks.map(<[_]>::to_vec);
        ranks.iter_mut().for_each(|ranks| ranks.sort_unstable());
        match self.ask(&Question::Signal(signal, ranks))? {
            Reply::Signalled(ranks) => Ok(ranks),
            _ => Err(unexpected()),
        }
    }

    /// Starts a debugger's daemon once on each host that has running ranks, with the ranks' working
    /// directory and forwarded variables, and without input or output. The daemons are killed when
    /// the job is over. The error names the hosts where none could start.
    pub fn start_daemons(&self, program: &OsStr, args: &[OsString]) -> io::Result<()> {
        let command = [&[program.into()], args].concat();
        match self.ask(&Question::StartDaemons(command))? {
            Reply::DaemonsStarted => Ok(()),
            _ => Err(unexpected()),
        }
    }

    /// Says why the job cannot answer, if it was started here and its process is stopped.
    fn why_stopped(&self) -> Option<String> {
        let pid: u32 = self.id().split('.').next()?.parse().ok()?;
        if self.started_on().is_some() || pid == std::process::id() {
            return None;
        }
        match Stat::of(pid)?.state()? {
            'T' => Some(format!(
                "it is suspended; resume it with `fg` or `kill -CONT {pid}`"
            )),
            't' => Some("a debugger has stopped its launcher; continue it there".into()),
            _ => None,
        }
    }

    fn silent(&self) -> io::Error {
        let text = match self.started_on() {
            Some(host) => format!("its launcher on {host} does not answer, and may be suspended"),
            None => "it does not answer".into(),
        };
        io::Error::new(io::ErrorKind::TimedOut, text)
    }

    pub(crate) fn ask(&self, question: &Question) -> io::Result<Reply> {
        let protocol = self.name.split('/').nth(1).unwrap_or_default();
        if protocol != PROTOCOL {
            let version = protocol.escape_debug();
            let text = format!("it runs under prun {version}; use the prunctl of that version");
            return Err(io::Error::new(io::ErrorKind::Unsupported, text));
        }
        if self.unopened.strong_count() > 0 {
            let text = "it waits for room in its pool";
            return Err(io::Error::new(io::ErrorKind::WouldBlock, text));
        }
        let ended = || io::Error::new(io::ErrorKind::NotFound, "it has ended");
        if let Some(text) = self.why_stopped() {
            return Err(io::Error::new(io::ErrorKind::TimedOut, text));
        }
        let stream =
            abstract_socket::call(KIND, &self.name).map_err(|error| match error.kind() {
                io::ErrorKind::ConnectionRefused => ended(),
                // The job's calls have piled up.
                io::ErrorKind::WouldBlock => self.silent(),
                _ => error,
            })?;
        let deadline = Instant::now() + ROOT_TIMEOUT;
        let sent = abstract_socket::send_all(&stream, &frame::encode(question), deadline);
        sent.map_err(|error| match sys::is_transient(&error) {
            true => self.silent(),
            false => ended(),
        })?;
        let deadline = Instant::now() + ROOT_TIMEOUT + question.patience();
        let mut link = Link::new(stream.into(), None)?;
        let replies = link.receive(&mut vec![0; READ_SIZE], Some(deadline));
        let reply = replies.map_err(|_| ended())?.pop();
        match reply.ok_or_else(|| self.silent())? {
            Reply::Refused(why) => Err(io::Error::new(io::ErrorKind::InvalidInput, why)),
            reply => Ok(reply),
        }
    }
}

fn unexpected() -> io::Error {
    io::Error::other("it answered another question")
}
