//! Patterns such as `out.%r`, for the tag before a line and for the name of a file.

use prun::Stream;
use prun::options::ValueError;
use std::ffi::CStr;
use std::io::Write;
use std::time::Duration;

/// The values that fill in a pattern for one stream of one rank.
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
    /// The rank, as wide as the number of ranks, as in the names of Open MPI's files.
    PaddedRank,
    Host,
    HostIndex,
    /// The word `stdout` or `stderr`.
    Stream,
    /// Whole seconds since the job began.
    Seconds,
    /// The local time, in a format of `strftime`.
    Date(&'static CStr),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Pattern(pub(super) Vec<Piece>);

/// The fields that users may write, which are hydra's.
const USER_FIELDS: &[u8] = b"rhptg%";

impl Pattern {
    /// Reads a pattern of the user's.
    pub(super) fn parse(pattern: &[u8]) -> Result<Self, ValueError> {
        let mut bytes = pattern.iter();
        while bytes.any(|&byte| byte == b'%') {
            if !bytes.next().is_some_and(|it| USER_FIELDS.contains(it)) {
                return Err(ValueError::Expected(
                    "%r (rank), %h (host), %p, %g, %t or %%",
                ));
            }
        }
        Ok(Self::default().then(pattern))
    }

    /// Appends a pattern. Upper-case fields are for other launchers' fixed formats.
    pub(super) fn then(mut self, pattern: impl AsRef<[u8]>) -> Self {
        let mut bytes = pattern.as_ref().iter();
        while let Some(&byte) = bytes.next() {
            let piece = match (byte == b'%').then(|| bytes.next()).flatten() {
                Some(b'r') => Piece::Rank,
                Some(b'h') => Piece::Host,
                Some(b'p') => Piece::HostIndex,
                Some(b't') => Piece::Seconds,
                Some(b'g') => Piece::Job(0),
                Some(b'J') => Piece::Job(1),
                Some(b'R') => Piece::PaddedRank,
                Some(b'S') => Piece::Stream,
                Some(b'C') => Piece::Date(c"%a %b %e %H:%M:%S %Y"),
                Some(b'D') => Piece::Date(c"%Y-%m-%d %H:%M:%S"),
                _ => Piece::Text(vec![byte]),
            };
            match (self.0.last_mut(), piece) {
                (Some(Piece::Text(last)), Piece::Text(text)) => last.extend(text),
                (_, piece) => self.0.push(piece),
            }
        }
        self
    }

    pub(super) fn render(&self, info: Writer<'_>, elapsed: Duration, out: &mut Vec<u8>) {
        for piece in &self.0 {
            // Writing to a vector cannot fail.
            let _ = match piece {
                Piece::Text(text) => out.write_all(text),
                Piece::Job(first) => write!(out, "{}", first + info.job),
                Piece::Rank => write!(out, "{}", info.rank),
                Piece::PaddedRank => {
                    let digits = info.ranks.max(1).ilog10() as usize + 1;
                    write!(out, "{:0digits$}", info.rank)
                }
                Piece::Host => out.write_all(info.host.as_bytes()),
                Piece::HostIndex => write!(out, "{}", info.host_index),
                Piece::Stream if info.stream == Stream::Stdout => out.write_all(b"stdout"),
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
