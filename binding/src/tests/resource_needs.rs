//! Tests jobs on a part of their hosts.

use super::{SMT, inventory, request};
use crate::{Inventory, Level};

#[test]
fn a_part_of_a_host_keeps_its_objects_and_their_numbers() {
    let cpus = "3-4,12,19-20,28".parse().unwrap();
    let part = inventory(SMT).topology.restrict(&cpus).unwrap();
    let counts = [Level::Thread, Level::Core, Level::Numa, Level::Package].map(|it| part.count(it));
    assert_eq!((counts, part.cpus()), ([6, 3, 3, 2], cpus));
    assert_eq!(
        part.describe(&"12,28".parse().unwrap()),
        "package 1, NUMA node 3, core 2"
    );
    assert!(part.restrict(&"0".parse().unwrap()).is_err());
}

#[test]
fn only_a_policy_that_speaks_of_hardware_needs_whole_hosts() {
    for (words, whole, any_split) in [
        ("n=2", false, true),
        ("n=2 bind=core", false, true),
        ("n=2 map=slot:PE=2", false, true),
        ("n=2 gpus=1", false, true),
        ("N=1", false, false),
        ("n=2 map=node", false, false),
        ("n=1 H=a : n=1 H=b", false, false),
        ("n=2 bind=numa", true, false),
        ("map=ppr:1:core", true, false),
        ("n=2 cpus=1,2", true, false),
        ("n=2 nic", true, false),
    ] {
        let needs = request(words)
            .unwrap()
            .plan_on_all_hosts()
            .unwrap()
            .resource_needs();
        assert_eq!(
            (needs.whole_hosts, needs.any_split),
            (whole, any_split),
            "{words}"
        );
    }
}

#[test]
fn a_confined_job_keeps_its_ranks_and_its_policy() {
    let model = inventory(SMT);
    let plan = request("granted=a:16,b:16,c:16 n=3 map=slot:PE=2 gpus=1")
        .unwrap()
        .plan_on_all_hosts()
        .unwrap();
    let mut host = model.clone();
    host.gpus.cuda_visible = Some("4,5,6,7".into());
    let idle = plan.place(&vec![host.clone(); 3]).unwrap();
    let share = |at: usize, slots| Some((plan.hosts()[at].clone(), slots));
    let part = |cpus: &str, gpus: &[u32]| {
        let topology = model
            .topology
            .restrict(&cpus.parse().unwrap())
            .unwrap()
            .into();
        let mut part = Inventory {
            topology,
            ..host.clone()
        };
        part.keep_gpus(gpus);
        part
    };
    let confined = plan.confined(&idle, &[None, share(1, 1), share(2, 2)]);
    let placement = confined
        .place(&[part("6-7", &[3]), part("0-1,8-9", &[0, 2])])
        .unwrap();
    let ranks = placement.ranks.iter().map(|rank| {
        let (host, binding) = (&placement.hosts[rank.host as usize].host, &rank.binding);
        format!(
            "{} {} {}",
            host.name,
            binding.cpus.as_ref().unwrap(),
            binding.variables[0].1
        )
    });
    assert_eq!(ranks.collect::<Vec<_>>(), ["b 6-7 7", "c 0-1 4", "c 8-9 6"]);
    assert_eq!(placement.total_slots, 3);
}
