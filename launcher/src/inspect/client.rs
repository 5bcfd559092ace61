//! Finds this user's jobs, and asks them.

use std::io;
use std::sync::Weak;
use std::time::{Duration, Instant};

use super::{Snapshot, Stacks, Summary};
use crate::RankId;
use crate::sys::processes::Stat;
use crate::sys::{self, abstract_socket};
use crate::wire::link::{Link, READ_SIZE};
use crate::wire::query::{Question, Reply};
use crate::wire::{PROTOCOL, frame};

pub(super) const KIND: &str = "job";
/// How long the root may take over what needs no other host.
const ROOT_TIMEOUT: Duration = Duration::from_secs(3);

/// The way to one running job. Each call blocks until the job has answered: 8 seconds at most, and
/// a minute more for stacks. Once the job is over, calls fail with [`io::ErrorKind::NotFound`];
/// while it waits for room in a pool, with [`io::ErrorKind::WouldBlock`].
#[derive(Clone, Debug)]
pub struct Inspector {
    /// The name of the job's socket, which is `ID/PROTOCOL/SALT`.
    pub(super) name: String,
    /// This is alive while a job of this process has yet to open its socket.
    unopened: Weak<()>,
}

impl Inspector {
    pub(super) fn new(id: String, salt: u64, unopened: Weak<()>) -> Self {
        let name = format!("{id}/{PROTOCOL}/{salt:x}");
        Self { name, unopened }
    }

    fn parse(name: String) -> Option<Self> {
        let unopened = Weak::new();
        (name.split('/').count() == 3).then_some(Self { name, unopened })
    }

    /// The jobs that this user started on this host.
    pub fn all() -> io::Result<Vec<Self>> {
        let is_ours = |name: &String| match abstract_socket::call(KIND, name) {
            Ok(_) => true,
            // A job that is suspended takes no calls, and they pile up.
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        };
        let found = abstract_socket::names(KIND)?.into_iter().filter(is_ours);
        let mut all: Vec<_> = found.filter_map(Self::parse).collect();
        all.sort_by_key(|job| (job.id().len(), job.id().to_owned()));
        Ok(all)
    }

    /// The id of the process that started the job; for that process's later jobs, `PID.2` and so on.
    pub fn id(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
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
        let mut ranks = ranks.map(<[_]>::to_vec);
        ranks.iter_mut().for_each(|ranks| ranks.sort_unstable());
        match self.ask(&Question::Signal(signal, ranks))? {
            Reply::Signalled(ranks) => Ok(ranks),
            _ => Err(unexpected()),
        }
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
        let pid = self.id().split('.').next().unwrap_or_default();
        if Stat::of(pid).is_some_and(|stat| matches!(stat.state(), Some('T' | 't'))) {
            let text = format!("it is suspended; resume it with `fg` or `kill -CONT {pid}`");
            return Err(io::Error::new(io::ErrorKind::TimedOut, text));
        }
        let stream =
            abstract_socket::call(KIND, &self.name).map_err(|error| match error.kind() {
                io::ErrorKind::ConnectionRefused => ended(),
                // The job's calls have piled up.
                io::ErrorKind::WouldBlock => silent(),
                _ => error,
            })?;
        let deadline = Instant::now() + ROOT_TIMEOUT;
        let sent = abstract_socket::send_all(&stream, &frame::encode(question), deadline);
        sent.map_err(|error| match sys::is_transient(&error) {
            true => silent(),
            false => ended(),
        })?;
        let deadline = Instant::now() + ROOT_TIMEOUT + question.patience();
        let mut link = Link::new(stream.into(), None)?;
        let replies = link.receive(&mut vec![0; READ_SIZE], Some(deadline));
        match replies.map_err(|_| ended())?.pop().ok_or_else(silent)? {
            Reply::Refused(why) => Err(io::Error::new(io::ErrorKind::InvalidInput, why)),
            reply => Ok(reply),
        }
    }
}

fn silent() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "it does not answer")
}

fn unexpected() -> io::Error {
    io::Error::other("it answered another question")
}
