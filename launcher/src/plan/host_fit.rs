//! Checks a placement against the number of hosts that was asked for, and those that were lost.

use prun_binding::{PlacedHost, Placement, Request};

use crate::Failure;
use crate::text::counted;

/// Refuses too few hosts, and a job that makes up for a lost host by overloading another.
pub(super) fn check(request: &Request, placement: &Placement) -> Result<(), Failure> {
    let used = || placement.hosts.iter().filter(|it| !it.ranks.is_empty());
    let fewest = (request.host_count.as_ref()).map_or(0, |count| *count.start() as usize);
    if used().count() < fewest {
        return Err(Failure::request(format!(
            "--nnodes asks for at least {}, but the ranks fill only {}\n  \
             spread them with --map-by node, or give -N in place of -n",
            counted(fewest, "host"),
            used().count()
        )));
    }
    if request.lost_hosts.is_empty() || request.oversubscribe == Some(true) {
        return Ok(());
    }
    let is_overloaded = |host: &&PlacedHost| {
        let ranks = host.ranks.len() as u32;
        host.crowded && ranks > host.slots || request.ranks_per_host.is_some_and(|it| ranks > it)
    };
    used().find(is_overloaded).map_or(Ok(()), |host| {
        let (name, ranks) = (&host.host.name, counted(host.ranks.len(), "rank"));
        Err(Failure::request(format!(
            "{name} has no room for {ranks}; --oversubscribe would allow them"
        )))
    })
}
