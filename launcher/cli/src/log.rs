//! Prints the library's `tracing` events for `-v`. Without `-v` nothing is installed.
//!
//! A thread of its own does the writing: the job's thread logs too, and must pass on signals even
//! while nobody reads stderr.

use crate::output::print;
use crate::signals;
use std::fmt::{self, Write as _};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};

struct Log {
    max_level: LevelFilter,
    began: Instant,
    /// The queue of the writing thread, in which `None` ends the log.
    lines: Sender<Option<String>>,
}

/// Dropping the guard waits until the log is written.
pub(crate) struct Guard {
    lines: Sender<Option<String>>,
    written: Receiver<()>,
}

pub(crate) fn install(verbosity: u32) -> Option<Guard> {
    let max_level = match verbosity {
        0 => return None,
        1 => LevelFilter::INFO,
        2 => LevelFilter::DEBUG,
        _ => LevelFilter::TRACE,
    };
    let ((lines, queue), (done, written)) = (mpsc::channel(), mpsc::channel());
    let write = move || {
        while let Ok(Some(line)) = queue.recv() {
            let _ = print(prun::Stream::Stderr, line);
        }
        done.send(())
    };
    let thread = std::thread::Builder::new().name("log".into());
    thread.spawn(write).ok()?;
    let log = Log {
        max_level,
        began: Instant::now(),
        lines: lines.clone(),
    };
    tracing::subscriber::set_global_default(log).ok()?;
    Some(Guard { lines, written })
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.lines.send(None);
        let wait = || self.written.recv_timeout(Duration::from_millis(200));
        while wait() == Err(RecvTimeoutError::Timeout) && !signals::stop_requested() {}
    }
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.max_level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.max_level)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = format!("prun: [{:8.3}]", self.began.elapsed().as_secs_f64());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        line.push('\n');
        let _ = self.lines.send(Some(line));
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
