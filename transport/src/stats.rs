//! Counters, and their report under `PRUN_STATS_DEST`.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::settings::{STATS_DEST, parse_duration};
use crate::wireup::job::Job;
use crate::{Error, Lane, Result};

/// Tagged and active messages, and their payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Traffic {
    pub messages_sent: u64,
    pub bytes_sent: u64,
    pub messages_received: u64,
    pub bytes_received: u64,
}

impl Traffic {
    #[inline]
    pub(crate) fn count_sent(&mut self, len: usize) {
        self.messages_sent += 1;
        self.bytes_sent += len as u64;
    }

    #[inline]
    pub(crate) fn count_received(&mut self, len: usize) {
        self.messages_received += 1;
        self.bytes_received += len as u64;
    }
}

/// What a worker has done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The traffic of each lane that leads to some rank.
    pub lanes: Vec<(Lane, Traffic)>,
    /// Messages sent by rendezvous.
    pub rendezvous: u64,
    /// Messages that came before their receive.
    pub unexpected: u64,
    /// Messages read straight from the sender's process.
    pub single_copy: u64,
    /// Times that the worker went to sleep.
    pub sleeps: u64,
    /// Connections that could not prove that they belong to the job.
    pub rejected: u64,
    /// Sends, reads, writes and atomics posted to RDMA adapters.
    pub posts: u64,
    /// Bytes that the CPU copied into and out of the RDMA lanes' buffers, headers included.
    pub copied: u64,
    /// Registrations of the caller's memory with RDMA adapters.
    pub registrations: u64,
    /// Datagrams sent again.
    pub resent: u64,
}

impl Stats {
    pub(crate) fn add(&mut self, lane: Lane, traffic: Traffic) {
        let Some((_, total)) = self.lanes.iter_mut().find(|(known, _)| *known == lane) else {
            return self.lanes.push((lane, traffic));
        };
        total.messages_sent += traffic.messages_sent;
        total.bytes_sent += traffic.bytes_sent;
        total.messages_received += traffic.messages_received;
        total.bytes_received += traffic.bytes_received;
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Destination {
    Stdout,
    Stderr,
    File(String),
}

impl Destination {
    /// None for no report. `udp:` is UCX's own format, and gets a note elsewhere.
    pub(crate) fn parse(text: &str) -> Result<Option<Self>, String> {
        match text.strip_prefix("file:") {
            Some(path) if !path.is_empty() => Ok(Some(Destination::File(
                path.strip_suffix(":bin").unwrap_or(path).into(),
            ))),
            _ if text.is_empty() || text.starts_with("udp:") => Ok(None),
            _ if text == "stdout" => Ok(Some(Destination::Stdout)),
            _ if text == "stderr" => Ok(Some(Destination::Stderr)),
            _ => Err("expected stdout, stderr or file:PATH".into()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    Exit,
    Timer(Duration),
    Signal(Signal),
}

impl Trigger {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            None if text == "exit" => Ok(Trigger::Exit),
            Some(("timer", period)) => parse_duration(period).map(Trigger::Timer),
            Some(("signal", name)) => {
                let name = name.trim().to_ascii_uppercase();
                let by_name = || format!("SIG{}", name.trim_start_matches("SIG")).parse();
                let signal = name
                    .parse()
                    .map_or_else(|_| by_name(), |number: i32| Signal::try_from(number));
                let signal = signal
                    .ok()
                    .filter(|signal| ![Signal::SIGKILL, Signal::SIGSTOP].contains(signal));
                signal
                    .map(Trigger::Signal)
                    .ok_or_else(|| format!("{name} is not a signal that can be caught"))
            }
            _ => Err("expected exit, timer:SECONDS or signal:NAME".into()),
        }
    }
}

static SIGNALS: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_signal(_: libc::c_int) {
    SIGNALS.fetch_add(1, Ordering::Relaxed);
}

pub(crate) struct Reporter {
    output: Option<Box<dyn Write + Send>>,
    trigger: Trigger,
    last: Instant,
    signals: u32,
}

impl Reporter {
    pub(crate) fn new(job: &Job) -> Result<Self> {
        let output: Option<Box<dyn Write + Send>> = match &job.config.stats {
            None => None,
            Some(Destination::Stdout) => Some(Box::new(io::stdout())),
            Some(Destination::Stderr) => Some(Box::new(io::stderr())),
            Some(Destination::File(pattern)) => {
                let path = expand(pattern, job);
                // Appending lets several ranks and workers share a file.
                let file = File::options().append(true).create(true).open(&path);
                Some(Box::new(file.map_err(|error| {
                    job.settings
                        .error(&STATS_DEST, format!("cannot write {path}: {error}"))
                })?))
            }
        };
        let trigger = job.config.stats_trigger;
        if let (Trigger::Signal(signal), Some(_)) = (trigger, &output) {
            let action = SigAction::new(
                SigHandler::Handler(count_signal),
                SaFlags::SA_RESTART,
                SigSet::empty(),
            );
            // SAFETY: the handler only adds to an atomic.
            unsafe { sigaction(signal, &action) }
                .map_err(|error| Error::system(format!("catch {signal}"), error))?;
        }
        Ok(Reporter {
            output,
            trigger,
            last: Instant::now(),
            signals: SIGNALS.load(Ordering::Relaxed),
        })
    }

    pub(crate) fn is_due(&self) -> bool {
        match self.trigger {
            Trigger::Exit => false,
            Trigger::Timer(period) => self.last.elapsed() >= period,
            Trigger::Signal(_) => self.signals != SIGNALS.load(Ordering::Relaxed),
        }
    }

    pub(crate) fn write_at_exit(&mut self, job: &Job, stats: &Stats) {
        if self.trigger == Trigger::Exit || self.is_due() {
            self.write(job, stats);
        }
    }

    pub(crate) fn write(&mut self, job: &Job, stats: &Stats) {
        (self.last, self.signals) = (Instant::now(), SIGNALS.load(Ordering::Relaxed));
        let Some(output) = &mut self.output else {
            return;
        };
        let label = format!("prun-stats rank={} host={}", job.rank, job.card().host);
        let mut text = String::new();
        for (
            lane,
            Traffic {
                messages_sent,
                bytes_sent,
                messages_received,
                bytes_received,
            },
        ) in &stats.lanes
        {
            let _ = writeln!(
                text,
                "{label} lane={lane} messages_sent={messages_sent} bytes_sent={bytes_sent} \
                 messages_received={messages_received} bytes_received={bytes_received}"
            );
        }
        let Stats {
            rendezvous,
            unexpected,
            single_copy,
            sleeps,
            rejected,
            posts,
            copied,
            registrations,
            resent,
            ..
        } = stats;
        let _ = writeln!(
            text,
            "{label} rendezvous={rendezvous} unexpected={unexpected} single_copy={single_copy} sleeps={sleeps} rejected={rejected}"
        );
        if stats.lanes.iter().any(|(lane, _)| lane.is_rdma()) {
            let _ = writeln!(
                text,
                "{label} posts={posts} copied={copied} registrations={registrations} resent={resent}"
            );
        }
        if let Err(error) = output
            .write_all(text.as_bytes())
            .and_then(|()| output.flush())
        {
            job.warn_once(format_args!("cannot write the statistics: {error}"));
        }
    }
}

/// Fills in UCX's fields (host, process, CPU, time, executable) and `%r`, the rank.
fn expand(pattern: &str, job: &Job) -> String {
    let mut path = String::new();
    let mut rest = pattern.chars();
    while let Some(character) = rest.next() {
        path += &match (character, if character == '%' { rest.next() } else { None }) {
            (_, Some('h')) => job.card().host.clone(),
            (_, Some('p')) => job.pid.to_string(),
            (_, Some('c')) => nix::sched::sched_getcpu().unwrap_or(0).to_string(),
            (_, Some('t')) => SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_secs()
                .to_string(),
            (_, Some('e')) => std::env::current_exe()
                .unwrap_or_default()
                .file_name()
                .unwrap_or_default()
                .display()
                .to_string(),
            (_, Some('r')) => job.rank.to_string(),
            (_, Some(other)) if other != '%' => format!("%{other}"),
            (character, _) => character.to_string(),
        };
    }
    path
}
