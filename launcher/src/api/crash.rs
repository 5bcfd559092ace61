//! What is known of a process that has crashed.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use super::snapshot::Frame;
use crate::text::signal_name;

/// The signals by which a program's own error ends it.
pub(crate) const SIGNALS: [i32; 7] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
];
/// A stack is cut off after this many frames.
pub(crate) const MOST_FRAMES: usize = 256;
/// Calls that repeat with at most this period are shown once.
const LONGEST_CYCLE: usize = 16;

/// The end of a process by a signal such as SIGSEGV or SIGABRT.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Crash {
    /// The signal. A handler of the program's may have turned it into another end.
    pub signal: u8,
    /// Only with [`Job::backtrace`](crate::Job::backtrace).
    pub backtrace: Option<Backtrace>,
    /// Whether a core was dumped, and where.
    pub core: CoreDump,
}

/// Where a thread was when it got its signal.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Backtrace {
    /// The name of the process, which is the rank's own or one that it has started.
    pub program: String,
    /// The process, on the rank's host.
    pub pid: u32,
    /// The kernel's id of the thread. That of the main thread is `pid`.
    pub thread: u32,
    /// What caused the signal, such as `invalid address 0x0`.
    pub cause: String,
    /// The frames, innermost first.
    pub frames: Vec<Frame>,
    /// Why some or all of the frames are missing.
    pub note: Option<String>,
}

/// What became of a crashed process's core. `Display` says it in a line.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CoreDump {
    /// Whether the kernel dumped a core. Unknown if a wrapper script has passed the crash on as its
    /// exit status.
    pub dumped: Option<bool>,
    /// The file on the rank's host, if one was found.
    pub path: Option<String>,
    pub(crate) text: String,
}

impl Display for CoreDump {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Crash {
    /// The lines of a report.
    pub(crate) fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(it) = &self.backtrace {
            let thread = match it.thread == it.pid {
                true => String::new(),
                false => format!(" in thread {}", it.thread),
            };
            let (program, pid, signal) = (&it.program, it.pid, signal_name(self.signal.into()));
            lines.push(format!(
                "{program} (pid {pid}) got {signal}{thread}: {}",
                it.cause
            ));
            let note = it.note.iter().map(|note| format!("({note})"));
            let stack = fold_recursion(&it.frames).into_iter().chain(note);
            lines.extend(stack.map(|line| format!("    {line}")));
        }
        lines.push(self.core.to_string());
        lines
    }
}

/// A line for each frame, but one for all the further turns of a recursion.
fn fold_recursion(mut frames: &[Frame]) -> Vec<String> {
    let mut lines = Vec::new();
    while !frames.is_empty() {
        let turns = |period: usize| {
            let same = |turn: &&[Frame]| *turn == &frames[..period];
            frames.chunks_exact(period).take_while(same).count()
        };
        let cycles = (1..=LONGEST_CYCLE).map(|period| (period, turns(period)));
        let (period, turns) = { cycles }.find(|&(_, turns)| turns > 3).unwrap_or((1, 1));
        lines.extend(frames[..period].iter().map(Frame::to_string));
        if turns > 1 {
            let what = match period {
                1 => "frame".into(),
                _ => format!("{period} frames"),
            };
            lines.push(format!("... the {what} above, {} more times", turns - 1));
        }
        frames = &frames[period * turns..];
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recursion_is_shown_once() {
        let fold = |names: &str| {
            let frames: Vec<_> = names.chars().map(|it| Frame::new(it.into())).collect();
            fold_recursion(&frames).join("|")
        };
        assert_eq!(fold("abbbc"), "a|b|b|b|c");
        assert_eq!(
            fold("xababababac"),
            "x|a|b|... the 2 frames above, 3 more times|a|c"
        );
        assert_eq!(fold("aaaaa"), "a|... the frame above, 4 more times");
        assert_eq!(fold(""), "");
    }
}
