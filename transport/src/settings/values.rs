//! The kinds of value, as UCX and Open MPI let them be written.

use std::time::Duration;

fn split_unit(text: &str) -> (&str, String) {
    let text = text.trim();
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    (number, unit.trim().to_ascii_lowercase())
}

/// Parses `4096`, `8K`, `1.5MiB` and the like, in powers of 1024; `inf` is the largest size.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let (number, unit) = split_unit(text);
    if number.is_empty() && unit == "inf" {
        return Ok(usize::MAX);
    }
    let prefix = unit
        .strip_suffix("ib")
        .filter(|prefix| !prefix.is_empty())
        .or(unit.strip_suffix('b'))
        .unwrap_or(&unit);
    let scale = ["", "k", "m", "g", "t"]
        .iter()
        .position(|&known| known == prefix)
        .map(|power| 1usize << (10 * power));
    let size = scale.and_then(|scale| match number.parse::<usize>() {
        Ok(whole) => whole.checked_mul(scale),
        Err(_) => number
            .parse()
            .ok()
            .map(|part: f64| part * scale as f64)
            .filter(|&size| size < usize::MAX as f64)
            .map(|size| size as usize),
    });
    size.ok_or_else(|| "expected a size, such as 4096, 64K or 1M".into())
}

/// Parses `1`, `y`, `yes`, `on`, `true` and their opposites.
pub fn parse_bool(text: &str) -> Result<bool, String> {
    match &text.trim().to_ascii_lowercase()[..] {
        "1" | "y" | "yes" | "on" | "t" | "true" | "enabled" => Ok(true),
        "0" | "n" | "no" | "off" | "f" | "false" | "disabled" => Ok(false),
        _ => Err("expected yes or no".into()),
    }
}

/// Parses `30`, `1.5s`, `200ms`, `50us`, `2m` or `1h`. `inf`, and anything longer, is a century.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const CENTURY: f64 = 100.0 * 365.0 * 86400.0;
    let (number, unit) = split_unit(text);
    let units = [
        ("", 1.0),
        ("s", 1.0),
        ("ms", 1e-3),
        ("us", 1e-6),
        ("ns", 1e-9),
        ("m", 60.0),
        ("min", 60.0),
        ("h", 3600.0),
    ];
    let scale = units
        .iter()
        .find(|(name, _)| *name == unit)
        .map(|(_, scale)| scale);
    match (number.parse::<f64>(), scale) {
        (Ok(number), Some(scale)) => Ok(Duration::from_secs_f64((number * scale).min(CENTURY))),
        _ if number.is_empty() && unit == "inf" => Ok(Duration::from_secs_f64(CENTURY)),
        _ => Err("expected a time, such as 30s or 200ms".into()),
    }
}

pub(super) fn parse_list(text: &str) -> Vec<String> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
        .map(String::from)
        .collect()
}

/// A list that a leading `^` turns into one of exclusions.
pub(super) fn parse_filter(text: &str) -> (bool, Vec<String>) {
    (
        text.starts_with('^'),
        parse_list(text.trim_start_matches('^')),
    )
}
