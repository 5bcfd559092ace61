//! The TCP ports on which agents may wait for their parents.

use std::fmt;
use std::io;
use std::ops::RangeInclusive;
use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::sys;

/// The ports that a firewall leaves open, parsed from text such as `60001-60100` or `7000,7002:7005`.
/// The default, which is also written `any`, lets the kernel choose.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortRange(Vec<RangeInclusive<u16>>);

/// The text is no [`PortRange`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected any, or ports from 1 to 65535 such as 60001-60100 or 7000,7002-7005")]
pub struct ParsePortRangeError;

impl PortRange {
    /// Gives what `open` makes of the first port on which it succeeds.
    pub(crate) fn open_first<T>(&self, open: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
        let any = self.0.is_empty().then_some(0);
        let mut tries = self.0.iter().cloned().flatten().chain(any).map(open);
        let mut last_error = io::ErrorKind::InvalidInput.into();
        let opened = tries.find_map(|tried| tried.map_err(|error| last_error = error).ok());
        opened.ok_or_else(|| match any {
            Some(_) => last_error,
            None => io::Error::other(format!(
                "none of the ports {self} can be used: {}",
                sys::reason(&last_error)
            )),
        })
    }
}

impl FromStr for PortRange {
    type Err = ParsePortRangeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // hydra and Intel MPI write this as a range from 0, and Open MPI as -1.
        let text = text.trim().to_ascii_lowercase();
        if text == "any" || text == "-1" || text.split(['-', ':']).next() == Some("0") {
            return Ok(Self::default());
        }
        let span = |part: &str| {
            let (first, last) = part.split_once(['-', ':']).unwrap_or((part, part));
            let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (0 < first && first <= last).then_some(first..=last)
        };
        let spans: Option<Vec<RangeInclusive<u16>>> = text.split(',').map(span).collect();
        let sorted = spans.ok_or(ParsePortRangeError)?.into_iter();
        let sorted = sorted.sorted_by_key(|span| *span.start());
        // So no port is tried twice, however long the list is.
        let merged = sorted.coalesce(|low, high| match high.start() <= low.end() {
            true => Ok(*low.start()..=*low.end().max(high.end())),
            false => Err((low, high)),
        });
        Ok(Self(merged.collect()))
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut spans = self.0.iter().map(|span| match span.clone().into_inner() {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        });
        match self.0.is_empty() {
            true => f.write_str("any"),
            false => f.write_str(&spans.join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launchers_spelling_is_read() {
        for (text, meant) in [
            ("60001-60100", "60001-60100"),
            (" 10000 : 10100 ", "10000-10100"),
            ("9,1-5,3-4,5-7,65535", "1-7,9,65535"),
            ("0:0", "any"),
            ("0:65535", "any"),
            ("ANY", "any"),
        ] {
            let range: PortRange = text.parse().unwrap();
            assert_eq!(range.to_string(), meant);
            assert_eq!(meant.parse(), Ok(range));
        }
        for text in ["", "5-4", "1,0-9", "1-65536", "1,,2", "1-2-3", "http"] {
            assert_eq!(text.parse::<PortRange>(), Err(ParsePortRangeError));
        }
    }

    #[test]
    fn taken_ports_are_passed_over() {
        let open = |text: &str| {
            let range: PortRange = text.parse().unwrap();
            let opened = range.open_first(|port| match port {
                1..=7 => Err(io::Error::from_raw_os_error(libc::EADDRINUSE)),
                _ => Ok(port),
            });
            opened.map_err(|error| error.to_string())
        };
        assert_eq!([open("any"), open("5-6,9-20")], [Ok(0), Ok(9)]);
        let full = "none of the ports 5-6 can be used: Address already in use";
        assert_eq!(open("5-6"), Err(full.into()));
    }
}
