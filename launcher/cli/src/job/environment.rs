//! The variables that options give to ranks.

use crate::error::{Error, Result};
use crate::line::split_assignment;
use crate::settings::{Given, Place, Surroundings, values};
use crate::words::quote;
use prun::Environment;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};

pub(super) fn build(
    exports: &[Given],
    forward: Option<&Given>,
    around: &Surroundings,
    notes: &mut Vec<String>,
) -> Result<Environment> {
    let mut environment = Environment::default();
    // For each name whose own value is asked for, how many assignments came before.
    let mut overridden = HashMap::new();
    for given in exports {
        let assignment = split_assignment(&given.value);
        let name = assignment.map_or(&*given.value, |(name, _)| name);
        let bytes = name.as_encoded_bytes();
        let is_pattern = bytes.contains(&b'*') || bytes.contains(&b'?');
        if bytes.is_empty() || bytes.iter().any(u8::is_ascii_whitespace) {
            return Err(bad_name(
                given,
                name,
                "a variable's name cannot be empty or hold a space",
            ));
        }
        match assignment {
            Some(_) if is_pattern => return Err(bad_name(given, name, "a pattern takes no value")),
            Some((_, value)) => environment.set.push((name.into(), value.into())),
            None if bytes.contains(&b',') => {
                return Err(bad_name(given, name, "each variable needs its own -x"));
            }
            None => {
                if around.raw(name).is_some() {
                    // A weaker source's value would otherwise win over the one asked for.
                    overridden.insert(name, environment.set.len());
                } else if !is_pattern {
                    notes.push(format!(
                        "{} {}: no such variable is set",
                        given.origin,
                        quote(name)
                    ));
                }
                environment.export.push(name.into());
            }
        }
    }
    let mut positions = 0..;
    environment.set.retain(|(name, _)| {
        let at = positions.next().unwrap_or_default();
        overridden.get(&**name).is_none_or(|&before| at >= before)
    });
    environment.only = forward.and_then(|given| only(&given.value));
    Ok(environment)
}

/// Leaves out the value, which may be a secret.
fn bad_name(given: &Given, name: &OsStr, message: &str) -> Error {
    match given.origin.place {
        Place::File(..) => given.error(message),
        _ => given.origin.gives(given.id, name).error(message),
    }
}

fn only(value: &OsStr) -> Option<Vec<OsString>> {
    if value.eq_ignore_ascii_case("all") {
        return None;
    }
    let names = values::list(value, b',').filter(|_| !value.eq_ignore_ascii_case("none"));
    Some(names.map(OsStr::to_owned).collect())
}
