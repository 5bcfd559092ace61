//! Expands host ranges such as `r[08-10]n[1,3]`.

use std::ops::RangeInclusive;

use super::check_name;
use crate::limits;
use crate::parse::{ParseError, Parsed, number};
use crate::text::quoted;

/// A range of numbers, and the width to pad them to.
type Run = (RangeInclusive<u32>, usize);

/// Returns the names that a pattern stands for. Its ranges may yield no more than `most`.
pub(super) fn expand(pattern: &str, most: usize) -> Parsed<'_, Vec<String>> {
    if !pattern.contains('[') {
        check_name(pattern)?;
        return Ok(vec![pattern.to_owned()]);
    }
    let mut groups = Vec::new();
    let mut count = 1_usize;
    let mut longest = String::new();
    let mut rest = pattern;
    while let Some(open) = rest.find('[') {
        let Some((inside, after)) = rest[open + 1..].split_once(']') else {
            return Err(ParseError::new(&rest[open..], "this '[' is never closed"));
        };
        let runs: Vec<Run> = inside.split(',').map(parse_run).collect::<Result<_, _>>()?;
        let sizes = runs.iter().map(|(run, _)| run.size_hint().0);
        count = count.saturating_mul(sizes.sum());
        let digits = |(run, width): &Run| run.end().to_string().len().max(*width);
        longest += &rest[..open];
        longest += &"0".repeat(runs.iter().map(digits).max().unwrap_or(0));
        groups.push((&rest[..open], runs));
        rest = after;
    }
    if count > most {
        let (shown, limit) = (quoted(pattern), limits::HOSTS);
        let message = format!("{shown} takes the list beyond the limit of {limit} hosts");
        return Err(ParseError::new(pattern, message));
    }
    check_name(&(longest + rest))
        .map_err(|_| ParseError::expected("a range of host names", pattern))?;

    let mut names = vec![String::new()];
    for (text, runs) in &groups {
        let mut longer = Vec::new();
        for name in &names {
            for (run, width) in runs {
                longer.extend(run.clone().map(|n| format!("{name}{text}{n:0width$}")));
            }
        }
        names = longer;
    }
    names.iter_mut().for_each(|name| name.push_str(rest));
    Ok(names)
}

fn parse_run(text: &str) -> Parsed<'_, Run> {
    let (from, to) = text.split_once('-').unwrap_or((text, text));
    let first = number(from.trim(), "a host number", u32::MAX)?;
    let last = number(to.trim(), "a host number", u32::MAX)?;
    if first > last {
        let message = format!("the range {} runs backwards", quoted(text));
        return Err(ParseError::new(text, message));
    }
    Ok((first..=last, from.trim().len()))
}
