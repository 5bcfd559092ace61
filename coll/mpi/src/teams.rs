//! Giving communicators their teams.
//!
//! Each communicator has a team to itself, so its collectives are as independent of others' as the
//! host's are. Forming one maps memory, so a freed communicator's team is kept for the next that has
//! the same members. Ranks free communicators at different moments, and so they vote.

use std::collections::VecDeque;

use prun_coll::Team;

use crate::host::{Handle, Host};
use crate::turns::{self, Guarded, Turn};

/// So many teams are given to whoever asks first. More go only to communicators that have shown
/// `EARNED` calls, so that thousands that are hardly used leave room for a busy one.
const GIVEN_FREELY: usize = 64;
const EARNED: u32 = 64;
const MOST_TEAMS: usize = 512;
/// How many calls later a communicator that got none asks again.
const RETRY: u32 = 1024;
const MOST_IDLE: usize = 16;

static POOL: Guarded<Option<Pool>> = Guarded::new(None);

struct Pool {
    world: Team,
    hook: fn(),
    /// The latest first.
    idle: VecDeque<Lease>,
    in_use: usize,
    /// Names that this rank has handed out.
    names: i64,
}

pub(crate) struct Lease {
    pub(crate) team: Team,
    /// The same on all members, and unlike that of any other team of theirs. 0 once it has failed.
    name: i64,
}

impl Lease {
    pub(crate) fn spoil(&mut self) {
        self.name = 0;
    }

    pub(crate) fn give_back(self, turn: &mut Turn) {
        if let Some(pool) = POOL.get(turn) {
            pool.in_use -= 1;
            if self.name != 0 {
                pool.idle.push_front(self);
                pool.idle.truncate(MOST_IDLE);
            }
        }
    }
}

/// Takes the team of all ranks, which is the first to be lent. Waits call `hook`.
pub(crate) fn open(turn: &mut Turn, world: Team, hook: fn()) {
    world.set_idle_hook(Some(hook));
    let team = world.clone();
    *POOL.get(turn) = Some(Pool {
        world,
        hook,
        idle: [Lease { team, name: 1 }].into(),
        in_use: 0,
        names: 1,
    });
}

/// Gives back the team of all ranks, and drops the idle ones.
pub(crate) fn close(turn: &mut Turn) -> Option<Team> {
    POOL.get(turn).take().map(|pool| pool.world)
}

/// Whether a communicator asks for a team at this call, counted from 0.
pub(crate) fn is_time_to_ask(calls: u32) -> bool {
    calls == EARNED || calls.is_multiple_of(RETRY)
}

/// A team for a communicator, on all its members or on none.
pub(crate) fn lease(
    turn: &mut Turn,
    host: &Host,
    comm: Handle,
    members: &[usize],
    calls: u32,
) -> Option<Lease> {
    let pool = POOL.get(turn).as_mut()?;
    let (world, hook) = (pool.world.clone(), pool.hook);
    let place = (pool.idle.iter()).position(|idle| idle.team.job_ranks() == members);
    let offer = place.and_then(|place| pool.idle.remove(place));
    let full = pool.in_use >= if calls == 0 { GIVEN_FREELY } else { MOST_TEAMS };
    pool.names += 1;
    let offered = offer.as_ref().map_or(0, |lease| lease.name);
    let name = pool.names * i64::from(members[0] == world.rank());
    let vote = [full.into(), offered, -offered, name];
    // SAFETY: the caller has the turn, and the pool is not borrowed.
    let lease = match unsafe { turns::aside(|| host.greatest_on(comm, vote)) }.ok()? {
        [0, most, least, _] if most == -least && most != 0 => offer?,
        [0, _, _, name] => {
            let formed = world.subset_over(members, |own, all| {
                // SAFETY: as above; a team that is being formed borrows nothing of the worker's.
                unsafe { turns::aside(|| host.gather_on(comm, own, all)) }
            });
            let team = formed.ok()?;
            team.set_idle_hook(Some(hook));
            Lease { team, name }
        }
        _ => {
            POOL.get(turn).as_mut()?.idle.extend(offer);
            return None;
        }
    };
    POOL.get(turn).as_mut()?.in_use += 1;
    Some(lease)
}
