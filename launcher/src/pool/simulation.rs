//! The real queue under random arrivals, cancellations and lost hosts, with make-believe connections.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use prun_binding::Hardware;

use super::allocator::{Demand, HostRequest};
use super::clients::{CallerId, Role};
use super::messages::{Answer, Ask, HostShare, Offer, Offered, ToNode};
use super::queue::{Action, Jobs};
use crate::wire::frame::Decoder;

const HOSTS: u32 = 5;
const CORES: u32 = 4;

#[derive(Default)]
struct Callers {
    roles: HashMap<CallerId, Role>,
    waiting: BTreeMap<CallerId, u32>,
    running: BTreeMap<CallerId, Vec<HostShare>>,
    /// The channels whose agents have been told to end, and may take any time to.
    closing: Vec<CallerId>,
    refused: usize,
}

impl Callers {
    fn take_actions(&mut self, jobs: &mut Jobs, lost: &HashSet<u32>) {
        for action in std::mem::take(&mut jobs.actions.0) {
            match action {
                Action::SetRole(id, role) => drop(self.roles.insert(id, role)),
                Action::Send(id, frame) if self.waiting.contains_key(&id) => {
                    match Decoder::default().feed(&frame).remove(0).unwrap() {
                        Answer::Granted(grant) => self.start(id, grant.shares, lost),
                        Answer::Refused(_) => self.refused += 1,
                        _ => {}
                    }
                }
                Action::Close(id) => {
                    self.roles.remove(&id);
                    self.waiting.remove(&id);
                    self.running.remove(&id);
                }
                Action::ToDaemon(_, ToNode::Close(id)) => self.closing.push(id),
                _ => {}
            }
        }
    }

    fn start(&mut self, id: CallerId, shares: Vec<HostShare>, lost: &HashSet<u32>) {
        let (first, ranks) = self.waiting.pop_first().unwrap();
        assert_eq!(first, id, "a job has overtaken another");
        assert_eq!(shares.iter().map(|seat| seat.slots).sum::<u32>(), ranks);
        assert!(shares.iter().all(|seat| !lost.contains(&seat.host)));
        self.running.insert(id, shares);
        let mut taken = HashSet::new();
        for seat in self.running.values().flatten() {
            assert!(
                seat.cpus.iter().all(|cpu| taken.insert((seat.host, cpu))),
                "two jobs share a core"
            );
        }
    }
}

fn ask(ranks: u32, may_go_direct: bool) -> Ask {
    let wish = |host| HostRequest {
        host,
        slots: CORES,
        ranks: ranks.saturating_sub(host * CORES).min(CORES),
    };
    let demand = Demand {
        among: (0..HOSTS).map(wish).collect(),
        cores_per_rank: 1,
        movable: true,
        any_split: Some(ranks),
        ..Demand::default()
    };
    Ask {
        demand,
        program: String::new(),
        ranks,
        grace: Duration::ZERO,
        may_go_direct,
    }
}

#[test]
fn jobs_start_in_order_on_cores_of_their_own_and_leave_all_free() {
    let topology = Hardware::load("package:1 core:4 pu:1")
        .unwrap()
        .inventory()
        .unwrap()
        .topology;
    let (mut started, mut refused) = (0, 0);
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let offer = Offer {
            in_slurm: false,
            in_step: false,
            prefix: None,
            topologies: vec![topology.clone()],
            hosts: vec![
                Offered {
                    slots: CORES,
                    ..Offered::default()
                };
                HOSTS as usize
            ],
        };
        let mut jobs = Jobs::new(offer, vec![Default::default(); HOSTS as usize], 1000);
        let (mut callers, mut lost) = (Callers::default(), HashSet::new());
        for id in 1.. {
            let is_open = id < 300;
            if !is_open && callers.waiting.is_empty() && callers.running.is_empty() {
                break;
            }
            assert!(id < 10_000, "seed {seed}: the queue is stuck");
            match random.u32(..100) {
                0 if lost.len() < 2 && lost.insert(id as u32 % HOSTS) => {
                    jobs.lose(id as u32 % HOSTS, "gone".into())
                }
                1..40 if is_open => {
                    let ranks = random.u32(..HOSTS * CORES) / random.u32(1..5) + 1;
                    callers.waiting.insert(id, ranks);
                    jobs.ask(id, 0, ask(ranks, random.bool()));
                }
                40..80 => {
                    // Now and then a job is given up while it waits.
                    let waiting = callers.waiting.keys().filter(|_| id % 10 == 0);
                    let chosen = random.choice(
                        callers
                            .running
                            .keys()
                            .chain(waiting)
                            .copied()
                            .collect::<Vec<_>>(),
                    );
                    if let Some((id, role)) = chosen.and_then(|id| callers.roles.remove_entry(&id))
                    {
                        jobs.hung_up(id, role);
                    }
                }
                _ => callers
                    .closing
                    .pop()
                    .into_iter()
                    .for_each(|id| jobs.closed(id, None)),
            }
            callers.take_actions(&mut jobs, &lost);
            assert!(
                callers.waiting.is_empty() || !callers.running.is_empty(),
                "seed {seed}: a job waits in an idle pool"
            );
        }
        let status = jobs.status();
        assert!(status.jobs.is_empty());
        assert!(
            status
                .hosts
                .iter()
                .all(|host| host.lost.is_some() || host.free_cores == CORES)
        );
        (started, refused) = (started + status.jobs_ended, refused + callers.refused);
    }
    assert!(
        started > 2000 && refused > 20,
        "{started} ran, {refused} were refused"
    );
}
