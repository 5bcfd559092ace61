//! Cuts one stream into whole lines, and decides how long an unfinished one may wait.

use std::time::{Duration, Instant};

/// Longer lines are passed on in pieces.
const LONGEST: usize = 1 << 20;
/// An unfinished line that rests this long is a prompt, and a `\r` bar is drawn this often.
const PAUSE: Duration = Duration::from_millis(100);
/// An unfinished line that keeps growing, such as a row of dots, is shown this often.
const GROWING: Duration = Duration::from_secs(1);
/// The C library writes to a pipe in blocks of this size, wherever in a line that falls.
const BLOCK: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Lines {
    unfinished: Vec<u8>,
    since: Option<Instant>,
    due: Option<Instant>,
}

impl Lines {
    /// Takes one read's bytes, and gives the lines that they finish. `buffered` says that the writer
    /// is likely to use a block buffer.
    pub(super) fn push(&mut self, now: Instant, bytes: &[u8], buffered: bool) -> Vec<u8> {
        let end = bytes
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |last| last + 1);
        let (whole, rest) = bytes.split_at(end);
        let mut lines = Vec::new();
        if !whole.is_empty() {
            lines = self.take();
            lines.extend_from_slice(whole);
        }
        if rest.is_empty() {
            return lines;
        }
        self.unfinished.extend_from_slice(rest);
        if self.unfinished.len() >= LONGEST {
            return self.take();
        }
        let since = *self.since.get_or_insert(now);
        self.due = if buffered && bytes.len().is_multiple_of(BLOCK) && !rest.contains(&0) {
            // The rest of this line is in the writer's buffer, however long that takes to fill.
            None
        } else if rest.contains(&b'\r') {
            Some(since + PAUSE)
        } else {
            Some((now + PAUSE).min(since + GROWING))
        };
        lines
    }

    /// When the unfinished line is to be shown as it is.
    pub(super) fn due(&self) -> Option<Instant> {
        self.due
    }

    pub(super) fn take(&mut self) -> Vec<u8> {
        std::mem::take(self).unfinished
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cutting_gives_the_same_bytes_in_whole_lines() {
        let mut random = fastrand::Rng::with_seed(1);
        let text: Vec<u8> = (0..100_000)
            .map(|_| b"ab\r\0\n"[random.usize(..5)])
            .collect();
        let (mut lines, mut got, mut rest) = (Lines::default(), Vec::new(), &text[..]);
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(random.usize(1..20).min(rest.len()));
            let out = lines.push(Instant::now(), piece, true);
            assert!(out.is_empty() || out.ends_with(b"\n"));
            got.extend(out);
        }
        got.extend(lines.take());
        assert_eq!(got, text);
    }

    #[test]
    fn a_prompt_is_due_soon_and_the_end_of_a_block_never() {
        let (mut lines, now) = (Lines::default(), Instant::now());
        assert_eq!(lines.push(now, b"one\nname? ", true), b"one\n");
        assert_eq!(lines.due(), Some(now + PAUSE));
        assert_eq!(lines.push(now, &[b'x'; BLOCK], true), b"");
        assert_eq!(lines.due(), None);
    }

    #[test]
    fn a_bar_that_never_rests_is_still_drawn() {
        let (mut lines, start) = (Lines::default(), Instant::now());
        for step in 0..9 {
            lines.push(start + PAUSE / 10 * step, b"\r10%", true);
        }
        assert_eq!(lines.due(), Some(start + PAUSE));
    }
}
