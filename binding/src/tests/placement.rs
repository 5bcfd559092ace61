//! Tests the rules that the recorded PRRTE cases do not reach.

use super::{SMALL, SMT, check, inventory, place, request, saved, summary};
use crate::topology::{Span, TopologyParts};
use crate::{Hardware, Level, Request, Topology};

#[test]
fn ranks_share_out_all_cores_by_default() {
    check(
        &inventory(SMALL),
        &[
            ("n=1", "here:0-7"),
            ("n=3", "here:0-1 2-3 4-7"),
            ("n=5", "here:0-1 2 3 4-5 6-7"),
            ("n=9", "here:- - - - - - - - -"),
            ("n=1 : n=1", "here:0-3 4-7"),
            ("n=4 H=a:2,b:2 map=node", "a:0-3 b:0-3 a:4-7 b:4-7"),
            ("n=4 rank=package", "here:0-1 4-5 2-3 6-7"),
        ],
    );
    check(
        &inventory(SMT),
        &[
            ("n=3", "here:0-7,16-23 8-11,24-27 12-15,28-31"),
            ("n=2 map=:HWTCPUS", "here:0-7,16-23 8-15,24-31"),
        ],
    );
}

#[test]
fn only_stated_slots_are_a_limit() {
    check(
        &inventory(SMALL),
        &[
            ("n=5 H=a,b bind=none", "a:- - - b:- -"),
            ("n=5 H=a:2,b bind=none", "a:- - b:- - -"),
            ("H=a,b n=3 bind=none : n=1", "a:- - b:- -"),
            ("n=3 H=a:2", "!add --oversubscribe"),
            ("n=3 H=a:2 over", "a:0-1 2-3 4-7"),
            ("n=9 over=no", "!only 8 slots"),
            ("n=3 H=a,b dialect=prrte", "!only 2 slots"),
            ("n=5 file=a~slots=2~max_slots=4 over", "!raise max_slots"),
            ("N=2 H=a,b n=2 : n=2", "a:0-3 4-7 b:0-3 4-7"),
            ("n=1 H=a : n=1 H=b : n=1 H=a", "a:0-3 b:0-7 a:4-7"),
            ("H=a:2 : H=b", "a:0-3 4-7 b:0-7"),
            ("H=a:2 : n=1", "!program 1 of 2 has no count"),
        ],
    );
}

#[test]
fn what_other_launchers_take_is_accepted() {
    check(
        &inventory(SMALL),
        &[
            ("n=2 map=core bind=package", "here:0-3 0-3"),
            ("n=1 map=slot:PE=6", "here:0-5"),
            (
                "n=1 map=slot:PE=6 dialect=prrte",
                "!no package of here has more than 4",
            ),
            ("H=a:5 map=slot:PE=2 bind=none", "a:- - - - -"),
            ("map=slot:PE=2 bind=none dialect=prrte", "!drop --bind-to"),
            ("n=2 bind=threads", "here:0 1"),
            ("n=3 bind=core:2", "here:0-1 2-3 4-5"),
            ("n=3 map=core:2 bind=core", "here:0 2 4"),
            ("n=3 bind=user:0+2,5", "here:0,2 5 -"),
            ("n=1 bind=user:9", "!may use only 0-7"),
            ("n=9 map=core", "here:- - - - - - - - -"),
            (
                "n=9 map=slot bind=package",
                "here:0-3 0-3 0-3 0-3 4-7 4-7 4-7 4-7 0-3",
            ),
            ("n=9 bind=core", "!--bind-to core:overload-allowed"),
            ("n=2 bind=l1cache:if-supported", "here:- -"),
            ("n=3 cpus=1,2,6 map=package", "here:1-2 1-2 6"),
            ("cpus=1-4 map=slot:PE=2", "here:1-2"),
            ("n=2 map=package:PE=2,span", "here:0-1 4-5"),
        ],
    );
}

#[test]
fn a_refusal_names_a_way_out_that_works() {
    check(
        &inventory(SMALL),
        &[
            ("n=1 map=core:PE=2", "!--map-by package:PE=2"),
            ("n=1 map=package:PE=2", "here:0-1"),
            ("n=1 map=package:PE=6", "!--map-by slot:PE=6"),
            ("n=1 map=slot:PE=6 dialect=prrte", "!drop --dialect prrte"),
            ("n=2 map=node:PE=6", "!8 cores for it, and only 1 can"),
            ("n=4 N=1 H=a,b", "!with -ppn the extra ranks wrap around"),
            ("n=4 ppn=1 H=a,b bind=none", "a:- b:- a:- b:-"),
            (
                "n=1 map=slot:PE=9 bind=:overload-allowed",
                "!lower the CPUs per rank to 8",
            ),
            ("n=4 N=1 H=a,b dialect=hydra", "a:- b:- a:- b:-"),
        ],
    );
}

#[test]
fn a_binding_that_cannot_act_is_noted() {
    let file = saved("rank 0=a slot=0");
    let ranks = format!("rankfile={}", file.path().display());
    let notes = |words: &str| place(&inventory(SMALL), words).unwrap().notes.concat();
    assert!(notes("map=slot:PE=2 bind=none").contains("no effect with --bind-to none"));
    assert!(notes(&format!("{ranks} bind=package")).contains("--bind-to has no effect"));
    assert_eq!(notes(&format!("{ranks} bind=core")), "");
}

#[test]
fn an_allocation_bounds_every_list() {
    check(
        &inventory(SMALL),
        &[
            ("granted=a:1,b:2 bind=core", "a:0 b:0 1"),
            ("granted=a:1,b:2 H=b bind=core", "b:0 1"),
            ("granted=a:1,b:2 file=B.example bind=core", "b:0 1"),
            ("granted=a:1,b:2 H=b:5 bind=core", "b:0 1"),
            ("granted=a:1,b:2 H=+n1:1 bind=core", "b:0"),
            ("granted=a:1,b:2 H=^a bind=core", "b:0 1"),
            ("granted=here:1,b:2 H=localhost bind=core", "here:0"),
            ("granted=here:1,b:2 nolocal bind=core", "b:0 1"),
            ("granted=a:1,b:2 n=2 H=b : n=1 H=b", "!--oversubscribe"),
            ("granted=a:1,b:2 n=4", "!only 3 slots"),
            (
                "granted=a:1,b:2 H=c",
                "!the host c was asked for, but the allocation has only a, b",
            ),
            ("granted=a:1,b:2 file=c", "!the host c"),
            ("nolocal", "!--nolocal"),
        ],
    );
    let rankfile = saved("rank 0=c slot=0\n");
    let words = format!("granted=a:1 rankfile={}", rankfile.path().display());
    check(&inventory(SMALL), &[(&words, "!:1:8: the host c")]);
}

#[test]
fn spellings_of_one_host_are_merged() {
    let plan = request("H=localhost,me@A,HERE,a,127.0.0.1")
        .unwrap()
        .plan()
        .unwrap();
    let hosts: Vec<_> = plan
        .hosts()
        .iter()
        .map(|host| (&*host.name, host.user.as_deref(), host.local))
        .collect();
    assert_eq!(hosts, [("localhost", None, true), ("A", Some("me"), false)]);
}

#[test]
fn hosts_that_can_get_no_rank_are_not_contacted() {
    for (words, contacted) in [
        ("n=5 H=n[1-100]:4", 2),
        ("n=5 H=n[1-100]:4 map=node", 5),
        ("n=4 N=2 H=n[1-100]", 2),
        ("n=3 file=n[1-100]", 3),
        ("n=3 H=n[1-100]:2 dialect=hydra", 2),
        ("H=a:0,b", 1),
        ("n=1 H=n[1-100]:4 map=slot:PE=8", 100),
    ] {
        assert_eq!(
            request(words).unwrap().plan().unwrap().hosts().len(),
            contacted,
            "{words}"
        );
    }
    assert_eq!(
        place(&inventory(SMALL), "n=5 H=n[1-100]:4")
            .unwrap()
            .total_slots,
        400
    );
}

#[test]
fn hosts_may_differ() {
    let hardware = [inventory("package:1 core:2"), inventory(SMALL)];
    for (words, expected) in [
        ("file=a|b bind=core", "a:0 1 b:0 1 2 3 4 5 6 7"),
        ("file=a|b map=ppr:1:package", "a:0-1 b:0-3 4-7"),
        ("file=a|b n=2 map=slot:PE=3", "b:0-2 4-6"),
        ("H=a:3,b:2", "a:- - - b:0-3 4-7"),
    ] {
        let placement = request(words)
            .unwrap()
            .plan()
            .unwrap()
            .place(&hardware)
            .unwrap();
        assert_eq!(summary(&placement), expected, "{words}");
    }
}

#[test]
fn a_crowded_host_is_noted_once() {
    let placement = place(&inventory(SMALL), "H=a:9,b:9,c:8").unwrap();
    let crowded: Vec<_> = placement.hosts.iter().map(|host| host.crowded).collect();
    assert_eq!(crowded, [true, true, false]);
    assert_eq!(placement.notes.len(), 1);
    assert!(placement.notes[0].starts_with("a has 9 ranks on 8 cores"));
}

#[test]
fn rankfile_mistakes_point_at_their_place() {
    for (lines, expected) in [
        (
            "RANK 1 = a SLOT = 0:0,1:1\nrank 0=a slot=1:2-3",
            "a:6-7 0,5",
        ),
        ("rank 0=a slot=0:*\nrank 1=a slot=0:*", "a:0-3 0-3"),
        (
            "rank 0=a slot=0\nrank 0=a slot=1",
            "!:2:6: rank 0 already has a line",
        ),
        (
            "rank 0=a slot=0\nrank 2=a slot=1",
            "!:2:6: rank 1 has no line",
        ),
        ("rank 0=a slot=2:0", "!:1:15: there is no package 2"),
        ("rank 0=a slot=7-8", "!:1:15: there is no core 8"),
        ("rank 0=a slot=0,x", "!:1:17: expected a CPU"),
        ("rank 0=a solt=0", "!did you mean 'slot'?"),
        ("rank 0=-a slot=0", "!starts with '-'"),
        ("rank 99999999999=a slot=0", "!limit"),
    ] {
        let file = saved(lines);
        check(
            &inventory(SMALL),
            &[(&format!("rankfile={}", file.path().display()), expected)],
        );
    }
}

#[test]
fn a_rankfile_meets_other_options_as_in_prrte() {
    let file = saved("rank 0=a slot=1\nrank 1=a slot=2\n");
    for (words, expected) in [
        ("bind=hwthread", "a:1,17 2,18"),
        ("H=a:2 over", "a:1,17 2,18"),
        ("H=a:1 over", "a:- -"),
        ("H=a:1 over bind=core", "a:1,17 2,18"),
        ("H=a:1", "!a is to run 2 ranks, but it has only 1 slot"),
        ("n=3", "!places only 2 of the 3 ranks"),
    ] {
        let words = format!("{words} rankfile={}", file.path().display());
        check(&inventory(SMT), &[(&words, expected)]);
    }
}

#[test]
fn memory_follows_the_cpus() {
    let hardware = inventory(SMT);
    for (words, expected) in [
        ("n=2 memory=local", "bind:0-1 bind:2-3"),
        ("n=2 memory=preferred", "prefer:0 prefer:2"),
        ("n=2 memory=interleave", "interleave:0-3 interleave:0-3"),
        ("n=2 memory=bind:1,3", "bind:1,3 bind:1,3"),
        ("n=2 memory=local bind=none", ""),
        ("n=2 memory=none", ""),
    ] {
        let ranks = place(&hardware, words).unwrap().ranks;
        let policies = ranks.iter().filter_map(|rank| rank.binding.memory.as_ref());
        assert_eq!(
            policies
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(" "),
            expected,
            "{words}"
        );
    }
    check(&hardware, &[("memory=preferred:4", "!may use only 0-3")]);
}

#[test]
fn limits_refuse_before_any_work() {
    check(
        &inventory(SMALL),
        &[
            ("n=16000001", "!limit of 16000000"),
            ("n=9000000 : n=9000000", "!limit of 16000000"),
            ("H=n[1-9]:16000000", "!limit of 16000000"),
            ("H=n[1-9]:16000000 dialect=hydra", "!limit of 16000000"),
            ("H=n[1-999999999]", "!limit of 1000000 hosts"),
            ("H=a[1-9999]b[1-9999]", "!limit of 1000000 hosts"),
            ("cpus=0-99999999", "!limit of 65535"),
            (
                "n=16000000",
                "!here would run more than the limit of 65535 ranks",
            ),
            ("n=99999 H=a:99999,b", "!a would run more than the limit"),
            ("n=99999 dialect=hydra", "!limit of 65535 ranks"),
            ("n=0", "!0 ranks"),
            ("N=0", "!from 1"),
        ],
    );
    let error = Hardware::load("package:9999 core:9999 pu:2").unwrap_err();
    assert!(error.to_string().contains("limit"), "{error}");
}

#[test]
fn a_damaged_topology_is_refused() {
    let xml = Hardware::load(SMALL).unwrap().xml().unwrap();
    for end in (0..xml.len() - 40).step_by(1999) {
        let loaded = Hardware::from_xml(&super::text(&xml[..end]).unwrap());
        assert!(
            loaded.and_then(|hardware| hardware.inventory()).is_err(),
            "{end}"
        );
    }
    for description in [
        "",
        "cores",
        "package:0 pu:1",
        "package:-1 pu:1",
        "missing.xml",
    ] {
        assert!(Hardware::load(description).is_err(), "{description}");
    }
}

#[test]
fn a_second_memory_beside_the_same_cpus_is_no_place_for_ranks() {
    let hardware = inventory("package:2 [numa] [numa] core:2 pu:1");
    assert_eq!(hardware.topology.count(Level::Numa), 2);
    check(
        &hardware,
        &[("n=2 map=numa memory=preferred:3", "here:0-1 2-3")],
    );
}

#[test]
fn a_machine_without_cores_or_packages_can_be_used() {
    check(
        &inventory("numa:1 pu:2"),
        &[("map=package bind=core", "here:0 1")],
    );
}

#[test]
fn this_machine_is_read_within_its_grant() {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let allowed = status
        .lines()
        .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let allowed: crate::CpuSet = allowed.unwrap().parse().unwrap();
    let hardware = Hardware::discover(false).unwrap();
    let topology = hardware.inventory().unwrap().topology;
    assert!(topology.cpus().iter().all(|cpu| allowed.contains(cpu)));

    let shared = Hardware::from_xml(&super::text(hardware.xml().unwrap()).unwrap()).unwrap();
    let shared = shared.inventory().unwrap().topology.cpus();
    assert!(topology.cpus().iter().all(|cpu| shared.contains(cpu)));
}

#[test]
fn cpus_are_described_for_people() {
    let topology = inventory(SMT).topology;
    for (cpus, expected) in [
        ("4-5,20-21", "package 0, NUMA node 1, cores 4-5"),
        ("24", "package 1, NUMA node 2, core 8, hardware thread 17"),
        ("0-31", "packages 0-1, NUMA nodes 0-3, cores 0-15"),
        ("99", "none of the job's CPUs"),
    ] {
        assert_eq!(topology.describe(&cpus.parse().unwrap()), expected);
    }
}

#[test]
fn a_core_across_two_nodes_is_refused() {
    let mut parts: TopologyParts = inventory(SMT).topology.0.clone();
    let nodes = &mut parts.levels[Level::Numa as usize];
    (nodes[0], nodes[1].start) = (Span { start: 0, end: 7 }, 7);
    assert!(Topology::try_from(parts).is_err());
}

#[test]
fn messages_spell_options_with_the_request_s_prefix() {
    let model = inventory(SMALL);
    let rankfile = saved("rank 0=here slot=0\nrank 1=here");
    let rankfile = format!("rankfile={}", rankfile.path().display());
    for words in [
        "map=rankfile",
        "map=core:FILE=x",
        "map=seq N=1",
        "map=slot:ORDERED",
        "map=slot:PE=2 bind=numa",
        "map=slot:PE=2 bind=core:3",
        "n=1 map=slot:PE=2 bind=none",
        "map=slot rank=fill",
        "n=9 bind=core",
        "n=5 map=slot:PE=2",
        "n=1 map=l3:PE=5",
        "n=1 map=core:PE=2",
        "n=1 bind=l2",
        "n=1 bind=user:99",
        "n=1 map=core bind=package dialect=prrte",
        "n=1 map=gpu",
        &format!("{rankfile} bind=numa"),
        &format!("{rankfile} map=core"),
    ] {
        let [plain, prefixed] = ["", "prun-"].map(|option_prefix| {
            let request = Request {
                option_prefix,
                ..request(words).unwrap()
            };
            let placed = request
                .plan()
                .and_then(|plan| plan.place(&plan.all_like(&model)));
            placed.map_or_else(|error| error.to_string(), |placed| placed.notes.join("\n"))
        });
        let respelled = plain.replace("--map-by", "--prun-map-by");
        assert_eq!(prefixed, respelled.replace("--bind-to", "--prun-bind-to"));
        assert_ne!(prefixed, plain, "{words}");
    }
}
