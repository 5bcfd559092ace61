//! The kinds of value that settings have. An error says what was expected.

use prun::Readers;
use prun::binding::limits;
pub(crate) use prun::binding::text::nearest;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(crate) type Parsed<T> = Result<T, String>;

pub(crate) fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "yes" | "y" | "true" | "t" | "on" | "enable" | "enabled" => Ok(true),
        "no" | "n" | "false" | "f" | "off" | "disable" | "disabled" => Ok(false),
        number => number
            .parse()
            .map(|n: u32| n != 0)
            .map_err(|_| "expected yes or no".into()),
    }
}

/// A whole number above zero.
pub(crate) fn count(text: &str) -> Parsed<u32> {
    let digits = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    match text.parse() {
        Ok(0) => Err("expected a number above zero".into()),
        Ok(count) if count <= limits::RANKS => Ok(count),
        _ if digits => Err(format!("this is above the limit of {}", limits::RANKS)),
        _ => Err("expected a whole number above zero".into()),
    }
}

/// Seconds, a number with a unit, several of those (`1h30m`), or `[HOURS:]MINUTES:SECONDS`.
pub(crate) fn duration(text: &str) -> Parsed<Duration> {
    const TEN_YEARS: f64 = 10.0 * 365.0 * 86_400.0;
    match seconds(&text.to_ascii_lowercase()) {
        Some(seconds) if seconds <= TEN_YEARS => Ok(Duration::from_secs_f64(seconds)),
        Some(_) => Err("this is above the limit of ten years".into()),
        None => Err("expected a time such as 90 (seconds), 500ms, 10m, 2h or 1:30:00".into()),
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

/// A time limit. Open MPI writes none as 0, and hydra as -1.
pub(crate) fn limit(text: &str) -> Parsed<Option<Duration>> {
    if text == "-1" || text.eq_ignore_ascii_case("none") {
        return Ok(None);
    }
    duration(text).map(|time| (!time.is_zero()).then_some(time))
}

/// `all`, `none`, or ranks such as `1,4-7`.
pub(crate) fn readers(text: &str) -> Parsed<Readers> {
    match text.to_ascii_lowercase().as_str() {
        "all" => return Ok(Readers::All),
        "none" => return Ok(Readers::Ranks(Vec::new())),
        _ => {}
    }
    let span = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (u32, u32) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last < limits::RANKS).then_some((first, last))
    };
    let spans: Option<Vec<_>> = text.split(',').map(span).collect();
    let mut spans = spans.ok_or("expected all, none, or ranks such as 0 or 1,4-7")?;
    spans.sort_unstable();
    let mut ranks: Vec<u32> = Vec::new();
    for (first, last) in spans {
        ranks.extend(ranks.last().map_or(first, |&taken| first.max(taken + 1))..=last);
    }
    Ok(Readers::Ranks(ranks))
}

/// One of `choices`, in any case.
pub(crate) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    if let Some((_, value)) = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text))
    {
        return Ok(*value);
    }
    let names = || choices.iter().map(|(name, _)| *name);
    Err(match nearest(text, names()) {
        Some(near) => format!("did you mean '{near}'?"),
        None => format!("choose from {}", names().collect::<Vec<_>>().join(", ")),
    })
}

/// As [`choice`], but the start of a name will do, as in Open MPI 5's lists.
pub(crate) fn abbreviated<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let start = text.trim().to_ascii_lowercase();
    match choices
        .iter()
        .find(|(name, _)| !start.is_empty() && name.starts_with(&start))
    {
        Some((_, value)) => Ok(*value),
        None => choice(text, choices),
    }
}

/// The items of a list, without empty ones.
pub(crate) fn list(value: &OsStr, separator: u8) -> impl Iterator<Item = &OsStr> {
    let items = value
        .as_bytes()
        .split(move |&byte| byte == separator)
        .map(<[u8]>::trim_ascii);
    items.filter(|item| !item.is_empty()).map(OsStr::from_bytes)
}

/// A path with `~/` expanded, since no shell does so in a file or after `--name=`.
pub(crate) fn path(value: &OsStr) -> PathBuf {
    match (Path::new(value).strip_prefix("~"), std::env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ => value.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_in_every_form() {
        let forms = [
            ("90", 90.0),
            ("0.5", 0.5),
            ("250ms", 0.25),
            ("10 MIN", 600.0),
            ("1h30m", 5400.0),
        ];
        for (text, seconds) in forms
            .into_iter()
            .chain([("1:30:00", 5400.0), ("2:05", 125.0)])
        {
            assert_eq!(
                duration(text),
                Ok(Duration::from_secs_f64(seconds)),
                "{text}"
            );
        }
        for text in [
            "",
            "-3",
            "nan",
            "inf",
            "1e3",
            "1h30",
            "m",
            "1:2:3:4",
            "1..2",
            "99999999999",
        ] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert_eq!([limit("0"), limit("-1")], [Ok(None), Ok(None)]);
    }

    #[test]
    fn readers_are_sorted_and_single() {
        assert_eq!(readers("6,2-4,3"), Ok(Readers::Ranks(vec![2, 3, 4, 6])));
        assert!(readers("0-4000000000").is_err() && readers("3-1").is_err());
    }
}
