//! Reads what a tool that has started the launcher wants of the launch.

use super::ffi::{self, Info, key};
use crate::LaunchDirectives;

/// The ranks are held at their `exec` for each of these, which is sooner than the last two ask.
const STOPS: [&str; 3] = [
    key::DEBUG_STOP_ON_EXEC,
    key::DEBUG_STOP_IN_INIT,
    key::DEBUG_STOP_IN_APP,
];
/// The tool always gets the events, and the output through the launcher's own streams.
const ALWAYS_MET: [&str; 6] = [
    key::FWD_STDOUT,
    key::FWD_STDERR,
    key::FWD_STDDIAG,
    key::NOTIFY_COMPLETION,
    key::NOTIFY_JOB_EVENTS,
    key::NOTIFY_LAUNCH,
];

pub(super) fn read(infos: &[Info]) -> LaunchDirectives {
    let mut directives = LaunchDirectives::default();
    for info in infos {
        let is_among = |keys: &[&str]| keys.iter().any(|key| info.is(key));
        let names_all = info.value.number() == Some(ffi::RANK_WILDCARD.into());
        match info.value.kind {
            _ if is_among(&ALWAYS_MET) => {}
            _ if is_among(&STOPS) && (info.value.is_true() || names_all) => {
                directives.holds_ranks = true
            }
            ffi::BOOL if is_among(&STOPS) => {}
            // This includes a stop of only some ranks.
            _ => directives.ignored.push(info.name()),
        }
    }
    directives
}
