//! Small pieces of the reports that people read.

use std::time::Duration;

use itertools::Itertools;
use nix::sys::signal::Signal;

const MOST_NAMES: usize = 200;
const LONGEST_LINE: usize = 300;

pub(crate) fn signal_name(signal: i32) -> String {
    Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |known| known.to_string())
}

pub(crate) fn seconds(time: Duration) -> String {
    format!("{} s", (time.as_secs_f64() * 1000.0).round() / 1000.0)
}

pub(crate) fn counted(count: usize, noun: &str) -> String {
    prun_binding::text::counted(count, noun)
}

pub(crate) fn list<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let names: Vec<_> = names.into_iter().collect();
    let shown = names.iter().take(MOST_NAMES).map(T::as_ref).join(", ");
    match names.len().saturating_sub(MOST_NAMES) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// The last lines that have any text, cut to length, and harmless to a terminal.
pub(crate) fn last_lines(bytes: &[u8], count: usize) -> Vec<String> {
    let clean = |line: &str| {
        // Of a progress bar, only its last state was ever seen.
        let line = line.trim_end().rsplit('\r').next().unwrap_or_default();
        let mut kept = String::new();
        let mut characters = line.chars();
        while let Some(character) = characters.next() {
            if character == '\x1b' {
                characters.find(char::is_ascii_alphabetic);
            } else if character == '\t' || !character.is_control() {
                kept.push(character);
            }
        }
        if let Some((cut, _)) = kept.char_indices().nth(LONGEST_LINE) {
            kept.replace_range(cut.., "...");
        }
        kept
    };
    let text = String::from_utf8_lossy(bytes);
    let lines = text.lines().rev().map(clean).filter(|it| !it.is_empty());
    let mut lines: Vec<_> = lines.take(count).collect();
    lines.reverse();
    lines
}

/// The last bytes of a stream.
#[derive(Debug, Default)]
pub(crate) struct Tail(Vec<u8>);

impl Tail {
    const SIZE: usize = 2048;

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        let bytes = &bytes[bytes.len().saturating_sub(Self::SIZE)..];
        self.0
            .drain(..(self.0.len() + bytes.len()).saturating_sub(Self::SIZE));
        self.0.extend_from_slice(bytes);
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_lines_are_plain_text() {
        let said = b"old\n\n10%\r99%\r\n\x1b[31mred\x1b[0m\x07\nbad \xff\n";
        assert_eq!(last_lines(said, 3), ["99%", "red", "bad \u{fffd}"]);
    }
}
