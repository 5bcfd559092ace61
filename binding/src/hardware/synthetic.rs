//! Refuses the synthetic descriptions that would cost hwloc minutes or gigabytes.
//!
//! hwloc's time grows with the square of the threads, times the objects within one parent.

use crate::text::quoted;
use crate::{Error, Result, limits};

const THREADS: u64 = 8192;
const ARITY: u64 = 1024;
/// The limit on levels and memory attachments together.
const LEVELS: usize = 16;

pub(super) fn check(description: &str) -> Result<()> {
    let arities = arities(description);
    let threads = arities.iter().copied().fold(1, u64::saturating_mul);
    let limit = if threads > THREADS {
        format!("{THREADS} CPUs in a description; an XML file may have more")
    } else if arities.iter().any(|&arity| arity > ARITY) {
        format!("{ARITY} objects within one; add a level, as in 'package:4 core:512'")
    } else if arities.len() + description.matches('[').count() > LEVELS {
        format!("{LEVELS} levels")
    } else if indexes(description).any(|index| index >= u64::from(limits::CPUS)) {
        format!("{} for an index", limits::CPUS - 1)
    } else {
        return Ok(());
    };
    let shown = quoted(description);
    Err(Error::Invalid(format!(
        "the topology {shown} is beyond the limit of {limit}"
    )))
}

/// Returns each level's objects per parent. A count in any form but decimal is too many.
fn arities(description: &str) -> Vec<u64> {
    let mut depth = 0_usize;
    let mut outer = String::new();
    for c in description.chars() {
        depth += usize::from(matches!(c, '(' | '['));
        outer.push(if depth == 0 { c } else { ' ' });
        depth = depth.saturating_sub(usize::from(matches!(c, ')' | ']')));
    }
    let arity = |word: &str| {
        let mut fields = word.split(':');
        let digits = fields.next_back().unwrap_or(word);
        let is_arity = digits.starts_with(|c: char| c.is_ascii_digit() || "+-".contains(c));
        match fields.count() {
            0 | 1 if !is_arity => 1,
            0 | 1 => digits.parse().unwrap_or(u64::MAX),
            _ => u64::MAX,
        }
    };
    outer.split_whitespace().map(arity).collect()
}

/// Returns the numbers in `indexes=` attributes. hwloc makes each set as long as the highest.
fn indexes(description: &str) -> impl Iterator<Item = u64> {
    let lists = description.split("indexes=").skip(1);
    let lists = lists.filter_map(|rest| rest.split([' ', ')']).next());
    let fields = lists.flat_map(|list| list.split([',', '*', ':']));
    let numbers = fields.filter(|field| !field.starts_with(char::is_alphabetic));
    numbers.map(|number| number.parse().unwrap_or(u64::MAX))
}
