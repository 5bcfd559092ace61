//! Chooses the signals that prun passes on to the ranks without ending the job.

use crate::options::Id;
use crate::sources::Settings;
use libc::{
    SIGABRT, SIGALRM, SIGBUS, SIGCHLD, SIGCONT, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGKILL, SIGPIPE,
    SIGPROF, SIGPWR, SIGQUIT, SIGRTMIN, SIGSEGV, SIGSTOP, SIGSYS, SIGTERM, SIGTRAP, SIGTSTP,
    SIGTTIN, SIGTTOU, SIGURG, SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU, SIGXFSZ,
};
use prun::options::{Value, ValueError};

/// Open MPI 5 forwards these, and Open MPI 4 the first six.
const USUAL: [i32; 14] = [
    SIGTSTP, SIGCONT, SIGUSR1, SIGUSR2, SIGABRT, SIGALRM, SIGTRAP, SIGSYS, SIGXCPU, SIGXFSZ,
    SIGVTALRM, SIGPROF, SIGPWR, SIGURG,
];

/// The signals that end the job. The ranks get them too.
pub(crate) const ENDING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// Returns the signals to forward under these settings.
pub(crate) fn chosen(settings: &Settings) -> crate::error::Result<Vec<i32>> {
    let listed = settings.read(Id::ForwardSignals, parse)?;
    Ok(listed.unwrap_or_else(|| USUAL.into()))
}

/// Returns the signals that end the job: the usual ones, and those of torchrun's `--signals-to-handle`.
pub(crate) fn ending(settings: &Settings) -> crate::error::Result<Vec<i32>> {
    let parse = |list: Value| {
        let names = list
            .text()?
            .split(',')
            .map(str::trim)
            .filter(|it| !it.is_empty());
        let check = |signal| match refusal(signal) {
            _ if [SIGTSTP, SIGCONT].contains(&signal) => Err(ValueError::Invalid(
                "SIGTSTP and SIGCONT suspend and resume the job",
            )),
            Some(why) if !ENDING.contains(&signal) => Err(ValueError::Invalid(why)),
            _ => Ok(signal),
        };
        names
            .map(|name| check(Value::new(name).signal()?))
            .collect()
    };
    let listed: Option<Vec<_>> = settings.read(Id::SignalsToHandle, parse)?;
    Ok([&ENDING[..], &listed.unwrap_or_default()].concat())
}

fn parse(list: Value) -> Result<Vec<i32>, ValueError> {
    if list.is("none") {
        return Ok(Vec::new());
    }
    let mut signals = USUAL.to_vec();
    for item in list.list(b',').filter(|item| !item.is("all")) {
        let signal = item.signal()?;
        if let Some(why) = refusal(signal) {
            return Err(ValueError::Invalid(why));
        }
        signals.push(signal);
    }
    signals.sort_unstable();
    signals.dedup();
    Ok(signals)
}

fn refusal(signal: i32) -> Option<&'static str> {
    const OWN: &str =
        "prun cannot forward this signal, which acts on prun itself; `prunctl signal` can send it";
    match signal {
        _ if ENDING.contains(&signal) => {
            Some("SIGINT, SIGTERM, SIGHUP and SIGQUIT always reach the ranks, and end the job")
        }
        SIGKILL | SIGSTOP | SIGCHLD | SIGPIPE | SIGTTIN | SIGTTOU => Some(OWN),
        SIGSEGV | SIGBUS | SIGFPE | SIGILL => Some(OWN),
        // The C library keeps the numbers between the named signals and the real-time ones.
        _ => (SIGSYS + 1..SIGRTMIN()).contains(&signal).then_some(OWN),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_adds_to_the_usual_signals() {
        let parsed = |text| parse(Value::new(text)).ok();
        assert_eq!(parsed("all"), parsed("sigalrm,USR1,12"));
        assert_eq!(parsed("None"), Some(Vec::new()));
        let added = parsed("SIGIO, 40").unwrap();
        assert!(
            [libc::SIGIO, 40, SIGALRM]
                .iter()
                .all(|it| added.contains(it))
        );
        for text in [
            "TERM",
            "9",
            "SEGV",
            "32",
            "0",
            "999",
            "SIGNOPE",
            "none,USR1",
        ] {
            assert_eq!(parsed(text), None, "{text}");
        }
    }
}
