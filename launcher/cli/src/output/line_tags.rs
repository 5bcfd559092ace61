//! Puts tags at the starts of lines, and only there.

use prun::{RankId, Stream};

/// A rank, and one of its streams.
pub(super) type RankStream = (RankId, Stream);

/// The state of the last line in one terminal, pipe or file.
#[derive(Debug, Default)]
pub(super) struct LineTagger {
    /// The stream that wrote the line, if it has no end yet.
    open: Option<RankStream>,
}

impl LineTagger {
    /// Records bytes that are passed on as they are.
    pub(super) fn pass(&mut self, source: RankStream, bytes: &[u8]) {
        if let Some(&last) = bytes.last() {
            self.open = (last != b'\n').then_some(source);
        }
    }

    /// Appends `bytes` with `tag` before each line. Another stream's open line is ended first.
    pub(super) fn tag(&mut self, source: RankStream, tag: &[u8], bytes: &[u8], out: &mut Vec<u8>) {
        if bytes.is_empty() {
            return;
        }
        if self.open != Some(source) {
            self.close(out);
            out.extend_from_slice(tag);
        }
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &bytes[..bytes.len() - 1]) {
            out.extend_from_slice(&bytes[start..=end]);
            out.extend_from_slice(tag);
            start = end + 1;
        }
        out.extend_from_slice(&bytes[start..]);
        self.pass(source, bytes);
    }

    /// Ends an open line.
    pub(super) fn close(&mut self, out: &mut Vec<u8>) {
        if self.open.take().is_some() {
            out.push(b'\n');
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tagged(chunks: &[(u32, &[u8])]) -> Vec<u8> {
        let (mut lines, mut out) = (LineTagger::default(), Vec::new());
        for &(rank, bytes) in chunks {
            lines.tag(
                (RankId { job: 0, rank }, Stream::Stdout),
                format!("[{rank}]").as_bytes(),
                bytes,
                &mut out,
            );
        }
        out
    }

    #[test]
    fn a_line_is_continued_by_its_rank_and_ended_for_another() {
        let chunks: [(u32, &[u8]); 5] = [
            (0, b"a\n\nb"),
            (0, b"\rc"),
            (1, b"d\n"),
            (1, b""),
            (0, b"e"),
        ];
        assert_eq!(tagged(&chunks), b"[0]a\n[0]\n[0]b\rc\n[1]d\n[0]e");
    }

    #[test]
    fn every_line_has_one_tag_and_one_rank_however_it_is_cut() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let chunk = |_| {
                let rank = random.u8(0..3);
                let bytes = (0..random.usize(0..6))
                    .map(|_| if random.bool() { b'\n' } else { b'a' + rank });
                (u32::from(rank), bytes.collect::<Vec<_>>())
            };
            let chunks: Vec<_> = (0..12).map(chunk).collect();
            let out = tagged(
                &chunks
                    .iter()
                    .map(|(rank, bytes)| (*rank, &bytes[..]))
                    .collect::<Vec<_>>(),
            );
            let mut letters = 0;
            for line in String::from_utf8(out).unwrap().lines() {
                let [b'[', rank, b']', text @ ..] = line.as_bytes() else {
                    panic!("{line}")
                };
                assert!(
                    text.iter().all(|&letter| letter - b'a' == rank - b'0'),
                    "{line}"
                );
                letters += text.len();
            }
            assert_eq!(
                letters,
                chunks
                    .iter()
                    .flat_map(|(_, bytes)| bytes)
                    .filter(|&&b| b != b'\n')
                    .count()
            );
        }
    }
}
