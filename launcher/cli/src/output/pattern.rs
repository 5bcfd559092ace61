//! Patterns such as `out.%r`, for the tag before a line and for the name of a file.

use prun::Stream;
use prun::options::ValueError;
use std::ffi::CStr;
use std::io::Write;
use std::time::Duration;

/// The values that fill in a pattern for one stream of one rank.
#[derive(Clone, Copy)]
pub(super) struct RankInfo<'a> {
    pub(super) job: u32,
    pub(super) rank: u32,
    pub(super) stream: Stream,
    pub(super) host: &'a str,
    pub(super) host_index: u32,
    pub(super) ranks: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Field {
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
pub(super) struct Pattern(pub(super) Vec<Field>);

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
            let field = match (byte == b'%').then(|| bytes.next()).flatten() {
                Some(b'r') => Field::Rank,
                Some(b'h') => Field::Host,
                Some(b'p') => Field::HostIndex,
                Some(b't') => Field::Seconds,
                Some(b'g') => Field::Job(0),
                Some(b'J') => Field::Job(1),
                Some(b'R') => Field::PaddedRank,
                Some(b'S') => Field::Stream,
                Some(b'C') => Field::Date(c"%a %b %e %H:%M:%S %Y"),
                Some(b'D') => Field::Date(c"%Y-%m-%d %H:%M:%S"),
                _ => Field::Text(vec![byte]),
            };
            match (self.0.last_mut(), field) {
                (Some(Field::Text(last)), Field::Text(text)) => last.extend(text),
                (_, field) => self.0.push(field),
            }
        }
        self
    }

    pub(super) fn render(&self, info: RankInfo<'_>, elapsed: Duration, out: &mut Vec<u8>) {
        for field in &self.0 {
            // Writing to a vector cannot fail.
            let _ = match field {
                Field::Text(text) => out.write_all(text),
                Field::Job(first) => write!(out, "{}", first + info.job),
                Field::Rank => write!(out, "{}", info.rank),
                Field::PaddedRank => {
                    let digits = info.ranks.max(1).ilog10() as usize + 1;
                    write!(out, "{:0digits$}", info.rank)
                }
                Field::Host => out.write_all(info.host.as_bytes()),
                Field::HostIndex => write!(out, "{}", info.host_index),
                Field::Stream if info.stream == Stream::Stdout => out.write_all(b"stdout"),
                Field::Stream => out.write_all(b"stderr"),
                Field::Seconds => write!(out, "{}", elapsed.as_secs()),
                Field::Date(format) => out.write_all(local_time(format, &mut [0; 64])),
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
