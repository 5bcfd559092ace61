//! Parsers for the values of options.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use prun_binding::{HostList, limits, text::nearest};

use crate::{Accelerate, Failure, Readers};
use ValueError::{Expected, Invalid};

type Result<T> = std::result::Result<T, ValueError>;

/// What is wrong with the value of an option.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ValueError {
    /// The value is not of the form described.
    #[error("expected {0}")]
    Expected(&'static str),
    /// The value cannot be used, for the reason given.
    #[error("{0}")]
    Invalid(&'static str),
    /// A count is too large.
    #[error(
        "this is above the limit; expected a number from 1 to {}",
        limits::RANKS
    )]
    TooLarge,
    /// The job's host lists are too long together.
    #[error("this is above the limit of {} hosts", limits::HOSTS)]
    TooManyHosts,
    /// The value is no choice, but much like this one.
    #[error("did you mean '{0}'?")]
    Misspelt(&'static str),
    /// The value is like none of these choices.
    #[error("choose from {}", .0.join(", "))]
    Unknown(Vec<&'static str>),
    /// The quote that opens at this byte is never closed.
    #[error("a quote is never closed")]
    OpenQuote(usize),
    /// A policy or a host list is wrong.
    #[error(transparent)]
    Policy(#[from] prun_binding::Error),
    /// The hostfile that the value names is wrong.
    #[error(transparent)]
    Hostfile(prun_binding::Error),
    /// No pool can have this name.
    #[error(transparent)]
    Pool(#[from] Failure),
    /// [`Accelerate`] has no such mode.
    #[error("{0}")]
    Accelerate(crate::ParseAccelerateError),
    /// The value names no ports.
    #[error(transparent)]
    PortRange(#[from] crate::ParsePortRangeError),
}

/// The value of an option as the user wrote it. Keywords are matched in any case.
#[derive(Clone, Copy, Debug)]
pub struct Value<'a>(pub &'a OsStr);

impl<'a> Value<'a> {
    /// Wraps text or bytes.
    pub fn new(value: &'a (impl AsRef<OsStr> + ?Sized)) -> Self {
        Self(value.as_ref())
    }

    /// Reads text, and drops the spaces around it.
    pub fn text(self) -> Result<&'a str> {
        let text = self.0.to_str().map(str::trim);
        text.ok_or(Invalid("this is not UTF-8 text"))
    }

    /// Says whether the value is this keyword.
    pub fn is(self, keyword: &str) -> bool {
        (self.text()).is_ok_and(|text| text.eq_ignore_ascii_case(keyword))
    }

    /// Says whether the value has a wildcard, `*` or `?`.
    pub fn is_pattern(self) -> bool {
        self.0.as_bytes().iter().any(|byte| b"*?".contains(byte))
    }

    /// Reads a number, where `expected` describes it for the error.
    pub fn number(self, expected: &'static str) -> Result<u32> {
        self.text()?.parse().map_err(|_| Expected(expected))
    }

    /// Reads `yes` or `no`, in any launcher's spelling.
    pub fn flag(self) -> Result<bool> {
        match self.text()?.to_ascii_lowercase().as_str() {
            "yes" | "y" | "true" | "t" | "on" | "enable" | "enabled" => Ok(true),
            "no" | "n" | "false" | "f" | "off" | "disable" | "disabled" => Ok(false),
            _ => Ok(self.number("yes or no")? != 0),
        }
    }

    /// Reads a signal's number, or its name with or without `SIG`.
    pub fn signal(self) -> Result<i32> {
        let text = self.text()?.to_ascii_uppercase();
        let name = format!("SIG{}", text.strip_prefix("SIG").unwrap_or(&text));
        let named = name.parse::<nix::sys::signal::Signal>().ok();
        let is_valid = |number: &i32| (1..=libc::SIGRTMAX()).contains(number);
        let signal = (named.map(|signal| signal as i32)).or(text.parse().ok().filter(is_valid));
        signal.ok_or(Invalid("no such signal; `kill -l` lists them"))
    }

    /// Reads a whole number above zero.
    pub fn count(self) -> Result<u32> {
        let text = self.text()?;
        let digits = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        match text.parse() {
            Ok(0) => Err(Expected("a number above zero")),
            Ok(count) if count <= limits::RANKS => Ok(count),
            _ if digits => Err(ValueError::TooLarge),
            _ => Err(Expected("a whole number above zero")),
        }
    }

    /// Reads `MIN:MAX`, or one count for both.
    pub fn count_range(self) -> Result<std::ops::RangeInclusive<u32>> {
        let text = self.text()?;
        let (fewest, most) = text.split_once(':').unwrap_or((text, text));
        let counts = Value::new(fewest.trim()).count()?..=Value::new(most.trim()).count()?;
        match counts.is_empty() {
            true => Err(Invalid("MIN must not be above MAX")),
            false => Ok(counts),
        }
    }

    /// Reads seconds, numbers with units (`1h30m`), or `[HOURS:]MINUTES:SECONDS`.
    pub fn duration(self) -> Result<Duration> {
        const TEN_YEARS: f64 = 10.0 * 365.0 * 86_400.0;
        const FORMS: &str = "a time such as 90 (seconds), 500ms, 10m, 2h or 1:30:00";
        match seconds(&self.text()?.to_ascii_lowercase()).ok_or(Expected(FORMS))? {
            seconds @ ..=TEN_YEARS => Ok(Duration::from_secs_f64(seconds)),
            _ => Err(Invalid("this is above the limit of ten years")),
        }
    }

    /// Reads a duration, where 0 and `none` mean that there is no limit.
    pub fn time_limit(self) -> Result<Option<Duration>> {
        let time = (!self.is("none")).then(|| self.duration()).transpose()?;
        Ok(time.filter(|time| !time.is_zero()))
    }

    /// Reads a duration above zero.
    pub fn positive_duration(self) -> Result<Duration> {
        self.time_limit()?.ok_or(Expected("a time above zero"))
    }

    /// Reads `all`, `none`, or ranks such as `1,4-7`.
    pub(super) fn readers(self) -> Result<Readers> {
        if self.is("all") {
            return Ok(Readers::All);
        }
        let span = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last): (u32, u32) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last && last < limits::RANKS).then_some((first, last))
        };
        let parts = self.text()?.split(',').filter(|_| !self.is("none"));
        let spans: Option<Vec<_>> = parts.map(span).collect();
        let mut spans = spans.ok_or(Expected("all, none, or ranks such as 0 or 1,4-7"))?;
        spans.sort_unstable();
        let mut ranks: Vec<u32> = Vec::new();
        for (first, last) in spans {
            ranks.extend(ranks.last().map_or(first, |&taken| first.max(taken + 1))..=last);
        }
        Ok(Readers::Ranks(ranks))
    }

    /// Reads the name of one of `choices`.
    pub fn choice<T: Copy>(self, choices: &[(&'static str, T)]) -> Result<T> {
        if let Some((_, value)) = choices.iter().find(|(name, _)| self.is(name)) {
            return Ok(*value);
        }
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        let near = nearest(self.text()?, names.iter().copied());
        Err(near.map_or(ValueError::Unknown(names), ValueError::Misspelt))
    }

    /// Reads a placement policy or a host list.
    pub fn policy<T: FromStr<Err = prun_binding::Error>>(self) -> Result<T> {
        Ok(self.text()?.parse()?)
    }

    pub(super) fn hostfile(self) -> Result<HostList> {
        HostList::read(self.path()?).map_err(ValueError::Hostfile)
    }

    pub(super) fn accelerate(self) -> Result<Accelerate> {
        Accelerate::from_str(self.text()?).map_err(ValueError::Accelerate)
    }

    /// Splits a list, and leaves out empty items.
    pub fn list(self, separator: u8) -> impl Iterator<Item = Self> {
        let items = self.0.as_bytes().split(move |&byte| byte == separator);
        let items = items.map(|item| Self(OsStr::from_bytes(item.trim_ascii())));
        items.filter(|item| !item.0.is_empty())
    }

    /// Splits `NAME=VALUE` at the first `=`.
    pub fn assignment(self) -> Option<(&'a OsStr, &'a OsStr)> {
        let mut sides = self.0.as_bytes().splitn(2, |&byte| byte == b'=');
        let mut next = || sides.next().map(OsStr::from_bytes);
        next().zip(next())
    }

    /// Reads a path. It expands `~/`, since no shell does so in a file or after `--name=`.
    pub fn path(self) -> Result<PathBuf> {
        match (
            Path::new(self.0).strip_prefix("~"),
            std::env::var_os("HOME"),
        ) {
            _ if self.0.is_empty() => Err(Expected("a path")),
            (Ok(rest), Some(home)) => Ok(Path::new(&home).join(rest)),
            _ => Ok(self.0.into()),
        }
    }

    pub(super) fn words(self) -> Result<Vec<OsString>> {
        let words = split_words(self.text()?)?;
        Ok(words.into_iter().map(|(word, _)| word.into()).collect())
    }

    /// Reads a program with its arguments. A path with a space in it needs no quotes.
    pub fn command(self) -> Result<Vec<OsString>> {
        if self.0.as_bytes().contains(&b'/') && Path::new(self.0).is_file() {
            return Ok(vec![self.0.into()]);
        }
        let mut words = self.words()?;
        let program = words.first_mut().ok_or(Expected("a command"))?;
        *program = Value(program).path()?.into();
        Ok(words)
    }
}

fn seconds(text: &str) -> Option<f64> {
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let number = |text: &str| {
        text.parse::<f64>()
            .ok()
            .filter(|_| text.chars().all(in_number))
    };
    if text.split(':').count() <= 3
        && let Some(total) = text
            .split(':')
            .try_fold(0.0, |sum, part| Some(sum * 60.0 + number(part)?))
    {
        return Some(total);
    }
    let (mut total, mut rest) = (0.0, text);
    loop {
        let (amount, tail) = rest.split_at(rest.find(|c| !in_number(c))?);
        let (unit, tail) = tail.split_at(tail.find(in_number).unwrap_or(tail.len()));
        let scale = match unit.trim() {
            "ms" => 0.001,
            "s" | "sec" | "second" | "seconds" => 1.0,
            "m" | "min" | "minute" | "minutes" => 60.0,
            "h" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86_400.0,
            _ => return None,
        };
        total += number(amount)? * scale;
        rest = tail;
        if rest.is_empty() {
            return Some(total);
        }
    }
}

/// Says whether a character parts words. No-break spaces do, as they come with lines copied from
/// web pages. Other unusual spaces belong to their word, as they do for a shell.
pub fn is_word_separator(c: char) -> bool {
    c.is_ascii_whitespace() || matches!(c, '\u{a0}' | '\u{2007}' | '\u{202f}')
}

/// Splits `text` as a shell would, but with no expansions, up to a `#` that starts a word. Each
/// word comes with the bytes of `text` that it was made from.
pub fn split_words(text: &str) -> Result<Vec<(String, Range<usize>)>> {
    let mut words = Vec::new();
    let mut chars = text.char_indices().peekable();
    loop {
        while chars.next_if(|(_, c)| is_word_separator(*c)).is_some() {}
        let start = match chars.peek() {
            None | Some((_, '#')) => return Ok(words),
            Some(&(at, _)) => at,
        };
        let mut word = String::new();
        let mut quote: Option<(usize, char)> = None;
        while let Some((at, c)) = chars.next_if(|(_, c)| quote.is_some() || !is_word_separator(*c))
        {
            match (c, quote.map(|(_, mark)| mark)) {
                (c, Some(mark)) if c == mark => quote = None,
                ('\'' | '"', None) => quote = Some((at, c)),
                ('\\', None) => word.push(chars.next().map_or('\\', |(_, c)| c)),
                ('\\', Some('"')) => {
                    let escaped = chars.next_if(|(_, c)| matches!(c, '"' | '\\' | '$' | '`'));
                    word.push(escaped.map_or('\\', |(_, c)| c));
                }
                _ => word.push(c),
            }
        }
        if let Some((at, _)) = quote {
            return Err(ValueError::OpenQuote(at));
        }
        words.push((word, start..chars.peek().map_or(text.len(), |&(at, _)| at)));
    }
}

/// Says whether this can be the name of one of Open MPI's MCA parameters.
pub fn is_mca_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    !name.is_empty() && name.bytes().all(is_allowed)
}

/// Splits a `NAME = VALUE` line of an `mca-params.conf` into the name, less the characters that
/// are padding, and all that follows the `=`.
pub fn split_mca_line(line: &str, is_padding: fn(char) -> bool) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let name = name.trim_matches(is_padding);
    is_mca_name(name).then_some((name, value))
}
