//! The live view of `prunctl top`.
//!
//! Another thread asks the job, so keys and signals act at once even while a host is silent.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::EventFd;
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::SignalFd;

use super::screen::Screen;
use super::table::{self, Order};
use super::{Sample, Sampler};
use crate::{Error, say};

const KEYS: &str = "q quits; sort by (o)dd, (r)ank, (c)pu, (m)emory; arrows scroll";

/// What is shown.
struct View {
    id: String,
    sample: Option<Sample>,
    /// Why the last look failed. The sample before it stays on the screen.
    problem: Option<String>,
    order: Order,
    most_rows: usize,
    /// The place of the first rank on the screen, and how many fit there.
    first: usize,
    page: usize,
}

/// Why the view ends.
enum End {
    Quit,
    JobEnded,
    Signal(Signal),
}

pub(super) fn run(sampler: Sampler, order: Order, most_rows: usize) -> Result<(), Error> {
    let mut view = View {
        id: sampler.job.id().into(),
        sample: None,
        problem: None,
        order,
        most_rows,
        first: 0,
        page: 1,
    };
    let end = view.show(sampler);
    match end.map_err(|error| Error::own(format!("cannot use the terminal: {error}")))? {
        End::Quit => {}
        End::JobEnded => say(&format!("job {} has ended", view.id)),
        End::Signal(signal) => take_default_action(signal),
    }
    Ok(())
}

/// Lets a signal that is blocked end or stop this process.
fn take_default_action(signal: Signal) {
    let set = SigSet::from(signal);
    // None of these fails for a signal that exists.
    let _ = raise(signal)
        .and(set.thread_unblock())
        .and(set.thread_block());
}

impl View {
    fn show(&mut self, mut sampler: Sampler) -> io::Result<End> {
        use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
        let handled = SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH]);
        handled.thread_block()?;
        let signals = SignalFd::new(&handled)?;
        let (wakeup, (sender, samples)) = (Arc::new(EventFd::new()?), mpsc::sync_channel(1));
        let its_wakeup = wakeup.clone();
        std::thread::Builder::new().spawn(move || {
            while sender.send(sampler.sample()).is_ok() && its_wakeup.write(1).is_ok() {
                sampler.pause();
            }
        })?;

        let (stdin, mut screen) = (io::stdin(), Screen::enter()?);
        loop {
            screen.draw(&self.text(screen.size().0))?;
            let fds = [stdin.as_fd(), signals.as_fd(), wakeup.as_fd()];
            let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut fds, PollTimeout::NONE) {
                Err(Errno::EINTR) => continue,
                result => result?,
            };
            let [has_keys, has_signal, has_sample] = fds.map(|fd| fd.any() != Some(false));
            if has_signal && let Some(info) = signals.read_signal()? {
                match Signal::try_from(info.ssi_signo as i32)? {
                    SIGWINCH => {}
                    SIGTSTP => {
                        drop(screen);
                        take_default_action(SIGTSTP);
                        screen = Screen::enter()?;
                        // The shell has had the keys that were waiting.
                        continue;
                    }
                    signal => return Ok(End::Signal(signal)),
                }
            }
            if has_keys {
                let mut keys = [0; 64];
                let count = nix::unistd::read(&stdin, &mut keys)?;
                if count == 0 || !self.handle_keys(&keys[..count]) {
                    return Ok(End::Quit);
                }
            }
            if has_sample {
                wakeup.read()?;
            }
            for sample in samples.try_iter() {
                match sample {
                    Ok(sample) => (self.sample, self.problem) = (Some(sample), None),
                    Err(error) if error.kind() == ErrorKind::NotFound => return Ok(End::JobEnded),
                    Err(error) => self.problem = Some(error.to_string()),
                }
            }
        }
    }

    /// Says whether the view goes on.
    fn handle_keys(&mut self, mut keys: &[u8]) -> bool {
        while !keys.is_empty() {
            // A cursor key sends ESC, `[` or `O`, any digits, and one further byte.
            let length = match keys {
                [0x1b, b'[' | b'O', rest @ ..] => {
                    3 + rest.iter().take_while(|&&byte| byte < b'@').count()
                }
                _ => 1,
            };
            let key;
            (key, keys) = keys.split_at(length.min(keys.len()));
            self.first = match key {
                b"q" | b"Q" => return false,
                b"j" | [0x1b, _, b'B'] => self.first.saturating_add(1),
                b"k" | [0x1b, _, b'A'] => self.first.saturating_sub(1),
                b" " | b"\x1b[6~" => self.first.saturating_add(self.page),
                b"b" | b"\x1b[5~" => self.first.saturating_sub(self.page),
                b"g" | [0x1b, _, b'H'] | b"\x1b[1~" => 0,
                b"G" | [0x1b, _, b'F'] | b"\x1b[4~" => usize::MAX,
                _ => match Order::ALL
                    .iter()
                    .find(|it| it.name().as_bytes()[..1] == *key)
                {
                    Some(&order) => {
                        self.order = order;
                        0
                    }
                    None => self.first,
                },
            };
        }
        true
    }

    /// Lays out a screen of this many rows.
    fn text(&mut self, height: usize) -> String {
        let problem = (self.problem.as_ref()).map(|why| format!("job {}: {why}", self.id));
        let Some(sample) = &mut self.sample else {
            return problem.unwrap_or(format!("job {}: waiting for an answer", self.id));
        };
        self.order.apply(&mut sample.activity.ranks);
        let overview = table::overview(&self.id, sample);
        let count = sample.activity.ranks.len().min(self.most_rows);
        // The heading and the last line take one row each.
        self.page = height.saturating_sub(overview.lines().count() + 2).max(1);
        self.first = self.first.min(count.saturating_sub(self.page));
        let end = count.min(self.first + self.page);
        let rows = table::rows(sample, self.first, end - self.first);
        let place = format!("{}-{end} of {count}; {KEYS}", end.min(self.first + 1));
        overview + &rows + &problem.unwrap_or(place)
    }
}
