//! Text with a rank's particulars filled in: the tag before a line, or the name of a file.

use prun::Stream;
use std::ffi::CStr;
use std::io::Write;
use std::time::Duration;

/// Whose output it is.
#[derive(Clone, Copy)]
pub(super) struct Writer<'a> {
    pub(super) job: u32,
    pub(super) rank: u32,
    pub(super) stream: Stream,
    pub(super) host: &'a str,
    pub(super) host_index: u32,
    pub(super) ranks: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Piece {
    Text(Vec<u8>),
    /// The job's number, counted from this for the one that prun started.
    Job(u32),
    Rank,
    /// As wide as the number of ranks, as in the names of Open MPI's files.
    PaddedRank,
    Host,
    HostIndex,
    /// `stdout` or `stderr`.
    Stream,
    /// Whole seconds since the job began.
    Seconds,
    /// The local time, in a format of `strftime`.
    Date(&'static CStr),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Pattern(pub(super) Vec<Piece>);

impl Pattern {
    /// Reads hydra's form.
    pub(super) fn parse(pattern: &[u8]) -> Result<Self, &'static str> {
        let mut parsed = Self::default();
        let mut bytes = pattern.iter();
        while let Some(&byte) = bytes.next() {
            parsed = match (byte == b'%').then(|| bytes.next()) {
                None | Some(Some(b'%')) => parsed.text([byte]),
                Some(Some(b'r')) => parsed.with(Piece::Rank),
                Some(Some(b'h')) => parsed.with(Piece::Host),
                Some(Some(b'p')) => parsed.with(Piece::HostIndex),
                Some(Some(b't')) => parsed.with(Piece::Seconds),
                Some(Some(b'g')) => parsed.with(Piece::Job(0)),
                Some(_) => return Err("expected %r (rank), %h (host), %p, %g, %t or %%"),
            };
        }
        Ok(parsed)
    }

    pub(super) fn text(mut self, text: impl AsRef<[u8]>) -> Self {
        match self.0.last_mut() {
            Some(Piece::Text(last)) => last.extend_from_slice(text.as_ref()),
            _ => self.0.push(Piece::Text(text.as_ref().to_vec())),
        }
        self
    }

    pub(super) fn with(mut self, piece: Piece) -> Self {
        self.0.push(piece);
        self
    }

    pub(super) fn render(&self, writer: Writer<'_>, elapsed: Duration, out: &mut Vec<u8>) {
        for piece in &self.0 {
            // Writing to a vector cannot fail.
            let _ = match piece {
                Piece::Text(text) => out.write_all(text),
                Piece::Job(first) => write!(out, "{}", first + writer.job),
                Piece::Rank => write!(out, "{}", writer.rank),
                Piece::PaddedRank => {
                    let digits = writer.ranks.max(1).ilog10() as usize + 1;
                    write!(out, "{:0digits$}", writer.rank)
                }
                Piece::Host => out.write_all(writer.host.as_bytes()),
                Piece::HostIndex => write!(out, "{}", writer.host_index),
                Piece::Stream if writer.stream == Stream::Stdout => out.write_all(b"stdout"),
                Piece::Stream => out.write_all(b"stderr"),
                Piece::Seconds => write!(out, "{}", elapsed.as_secs()),
                Piece::Date(format) => out.write_all(local_time(format, &mut [0; 64])),
            };
        }
    }
}

fn local_time<'a>(format: &CStr, buffer: &'a mut [u8]) -> &'a [u8] {
    let mut parts = std::mem::MaybeUninit::<libc::tm>::uninit();
    // SAFETY: `parts` is read only after localtime_r has filled it, `format` ends with a NUL, and
    // strftime writes no more than the length that it is given.
    let length = unsafe {
        let now = libc::time(std::ptr::null_mut());
        if libc::localtime_r(&now, parts.as_mut_ptr()).is_null() {
            return &[];
        }
        libc::strftime(
            buffer.as_mut_ptr().cast(),
            buffer.len(),
            format.as_ptr(),
            parts.as_ptr(),
        )
    };
    &buffer[..length]
}
