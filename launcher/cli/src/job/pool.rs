//! Which pool a job runs in, and what a new one is made of.

use super::{placement, remote};
use crate::error::Result;
use crate::options::Id;
use crate::settings::{Given, Settings, Surroundings};
use prun::pool::{Pool, PoolOptions};

/// The options that a pool was given at its start, and that its jobs have no use for.
const OF_THE_POOL: [Id; 8] = [
    Id::Launcher,
    Id::Ssh,
    Id::SshArgs,
    Id::Fanout,
    Id::NoTree,
    Id::ConcurrentLogins,
    Id::StartTimeout,
    Id::NoAllocation,
];

pub(crate) fn named_pool(settings: &Settings) -> Result<Pool> {
    let named = |given: &Given| Pool::named(given.text()?).map_err(|why| given.error(why));
    let given = settings.get(Id::PoolName);
    given.map_or_else(|| Ok(Pool::default()), named)
}

/// The job's pool, if it has one. A name in a variable or a file only says which `--pool` means.
pub(super) fn chosen(settings: &Settings, notes: &mut Vec<String>) -> Result<Option<Pool>> {
    let typed = |id| settings.get(id).filter(|given| given.is_typed());
    if !settings.is_on(Id::Pool)? && (typed(Id::PoolName).is_none() || typed(Id::Pool).is_some()) {
        return Ok(None);
    }
    let idle = OF_THE_POOL.into_iter().filter_map(typed);
    notes.extend(idle.map(|given| {
        format!(
            "{} has no effect: the pool has reached its hosts already",
            given.origin
        )
    }));
    named_pool(settings).map(Some)
}

pub(crate) fn pool_options(
    settings: &Settings,
    around: &Surroundings,
    notes: &mut Vec<String>,
) -> Result<PoolOptions> {
    let mut request = placement::request(settings)?;
    let own = request.programs.pop().unwrap_or_default();
    let mut options = PoolOptions::default();
    let either = |own: prun::binding::HostList, shared| if own.is_empty() { shared } else { own };
    options.hosts = either(own.hosts, request.hosts);
    options.hostfile = either(own.hostfile, request.hostfile);
    options.no_local = request.no_local;
    options.ignore_allocation = settings.is_on(Id::NoAllocation)?;
    options.remote = remote::build(settings, notes)?;
    notes.extend(remote::idle_options(
        settings,
        around,
        options.remote.launcher,
    )?);
    Ok(options)
}
