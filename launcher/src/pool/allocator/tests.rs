use std::collections::HashSet;

use prun_binding::Hardware;

use super::*;

fn pool(shape: &str, slots: &[u32]) -> Allocator {
    let topology = Hardware::load(shape).unwrap().inventory().unwrap().topology;
    let cores = cores_of(&topology);
    let hosts = slots
        .iter()
        .map(|&slots| HostResources::new(cores.clone(), slots, &[0, 0, 1, 1]));
    Allocator {
        hosts: hosts.collect(),
    }
}

/// A job that would have these ranks on the hosts of an idle pool, and minds the split.
fn parts(allocator: &Allocator, ranks: &[u32]) -> Demand {
    let request = |(host, resources): (usize, &HostResources)| HostRequest {
        host: host as u32,
        slots: resources.slots,
        ranks: ranks.get(host).copied().unwrap_or(0),
    };
    Demand {
        among: allocator.hosts.iter().enumerate().map(request).collect(),
        cores_per_rank: 1,
        may_oversubscribe: true,
        movable: true,
        ..Demand::default()
    }
}

fn plain(allocator: &Allocator, ranks: &[u32]) -> Demand {
    Demand {
        any_split: Some(ranks.iter().sum()),
        ..parts(allocator, ranks)
    }
}

fn grant(allocator: &mut Allocator, demand: impl Fn(&Allocator) -> Demand) -> String {
    let shares = allocator.grant(&demand(allocator)).unwrap_or_default();
    let shares = shares
        .iter()
        .map(|share| format!("{}:{}", share.host, share.cpus));
    shares.collect::<Vec<_>>().join(" ")
}

#[test]
fn a_job_stays_on_one_host_and_one_numa_node_where_it_can() {
    let mut allocator = pool("numa:2 core:4 pu:1", &[8, 8]);
    let mut run = |ranks| grant(&mut allocator, |allocator| plain(allocator, &[ranks]));
    let granted = [3, 2, 1, 5, 4, 2].map(&mut run);
    assert_eq!(
        granted,
        ["0:0-2", "0:4-5", "0:3", "1:0-4", "0:6-7 1:5-6", ""]
    );
}

#[test]
fn a_slot_is_an_equal_share_of_the_cores_with_their_threads() {
    let mut allocator = pool("core:7 pu:2", &[3]);
    let granted = [(); 4].map(|()| grant(&mut allocator, |allocator| plain(allocator, &[1])));
    assert_eq!(granted, ["0:0-3", "0:4-7", "0:8-11", ""]);
}

#[test]
fn slots_beyond_the_cores_are_for_a_job_that_has_the_host_alone() {
    let mut allocator = pool("core:2 pu:1", &[4, 4]);
    let mut run = |ranks| grant(&mut allocator, |allocator| plain(allocator, &[ranks]));
    assert_eq!([1, 3, 2, 1].map(&mut run), ["0:0", "1:0-1", "", "0:1"]);
}

#[test]
fn a_pattern_moves_only_to_like_hosts_and_only_if_it_names_none() {
    let mut allocator = pool("core:4 pu:1", &[4, 4, 3, 4]);
    assert_eq!(
        grant(&mut allocator, |it| parts(it, &[3, 3])),
        "0:0-2 1:0-2"
    );
    let named = |it: &Allocator| Demand {
        movable: false,
        ..parts(it, &[2, 1])
    };
    assert_eq!(grant(&mut allocator, named), "");
    assert_eq!(grant(&mut allocator, |it| parts(it, &[2, 2])), "");
    assert_eq!(grant(&mut allocator, |it| parts(it, &[2, 1])), "3:0-1 0:3");
}

#[test]
fn gpus_come_with_the_cores_beside_them() {
    let mut allocator = pool("numa:2 core:4 pu:1", &[8]);
    let mut run = |ranks| {
        let demand = Demand {
            gpus_per_rank: 1,
            ..plain(&allocator, &[ranks])
        };
        let share = allocator.grant(&demand)?.pop()?;
        Some(format!("{} {:?}", share.cpus, share.gpus))
    };
    let granted = [1, 2, 2, 1].map(|ranks| run(ranks).unwrap_or_default());
    assert_eq!(granted, ["0 [0]", "4-5 [2, 3]", "", "1 [1]"]);
}

#[test]
fn a_lost_host_is_never_given_out() {
    let mut allocator = pool("core:2 pu:1", &[2, 2]);
    allocator.hosts[0].lost = true;
    assert!(!allocator.can_ever_fit(&plain(&allocator, &[2, 1])));
    assert_eq!(grant(&mut allocator, |it| plain(it, &[2])), "1:0-1");
}

#[test]
fn a_silent_host_is_waited_for_only_by_a_job_that_needs_it() {
    let mut allocator = pool("core:2 pu:1", &[2, 2]);
    allocator.hosts[0].silent = true;
    let whole = plain(&allocator, &[2, 2]);
    assert!(allocator.can_ever_fit(&whole) && allocator.grant(&whole).is_none());
    assert_eq!(grant(&mut allocator, |it| plain(it, &[2])), "1:0-1");
}

#[test]
fn jobs_never_share_a_cpu_and_each_fits_once_the_others_have_left() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let slots: Vec<_> = (0..3).map(|_| random.u32(1..9)).collect();
        let mut allocator = pool("numa:2 core:3 pu:2", &slots);
        let mut running: Vec<Vec<HostShare>> = Vec::new();
        for _ in 0..40 {
            let ranks = [random.u32(1..10), random.u32(0..3)];
            let demand = Demand {
                cores_per_rank: random.u32(1..4),
                gpus_per_rank: u32::from(ranks[0] < 3 && random.bool()),
                may_oversubscribe: random.bool(),
                whole_hosts: random.u8(..8) == 0,
                movable: random.bool(),
                any_split: random.bool().then(|| ranks.iter().sum()),
                ..parts(&allocator, &ranks)
            };
            assert!(allocator.can_ever_fit(&demand), "seed {seed}");
            let shares = loop {
                match allocator.grant(&demand) {
                    Some(shares) => break shares,
                    None => allocator.release(&running.swap_remove(random.usize(..running.len()))),
                }
            };
            running.push(shares);
            let (mut seen, mut gpus) = (HashSet::new(), HashSet::new());
            for share in running.iter().flatten() {
                assert!(!share.cpus.is_empty(), "seed {seed}");
                assert!(
                    share.gpus.iter().all(|&gpu| gpus.insert((share.host, gpu))),
                    "seed {seed}"
                );
                assert!(
                    share.cpus.iter().all(|cpu| seen.insert((share.host, cpu))),
                    "seed {seed}"
                );
            }
        }
        running.iter().for_each(|shares| allocator.release(shares));
        assert!(allocator.hosts.iter().all(|host| host.free == host.all()));
    }
}
