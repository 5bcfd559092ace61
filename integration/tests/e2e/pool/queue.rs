//! Jobs side by side, and those that wait.

use std::fs;

use prun_binding::CpuSet;
use prun_integration::{Mpi, eventually, head, node, read, sh, write};

use super::{await_states, in_pool, named, status, stay};

#[test]
fn jobs_get_disjoint_cores_and_wait_in_order() {
    in_pool(1, "-H n1:2,head:2", || {
        let mut places = Vec::new();
        let options = ["", "--bind-to none", "--bind-to none", "--bind-to core"];
        let jobs = [0, 1, 2, 3].map(|number| {
            let mut job = stay(&format!("-n 1 {}", options[number]), &format!("go{number}"));
            let line = job.await_lines(1).remove(0);
            let (host, cpus) = line.split_once(' ').unwrap();
            places.push((host.to_owned(), cpus.parse::<CpuSet>().unwrap()));
            job
        });
        for (pair, host) in places.chunks(2).zip(["n1", "head"]) {
            assert!(pair.iter().all(|(name, _)| name == host), "{places:?}");
            assert!(
                pair[0].1.iter().all(|cpu| !pair[1].1.contains(cpu)),
                "{places:?}"
            );
        }

        let mut states = vec!["running"; 4];
        let [large, given_up, small] = ["-n 4", "-n 1", "-n 1"].map(|size| {
            let job = sh(format!(
                "exec prun --pool {size} sh -c 'echo $PRUN_SIZE >>order'"
            ))
            .spawn();
            states.push("waiting");
            await_states(&states);
            job
        });
        given_up.signal("INT");
        given_up.wait().exits(130).says("while it waited");
        // There is room for the small job now, but it is not its turn.
        write("go0", "");
        await_states(&["running", "running", "running", "waiting", "waiting"]);
        (1..4).for_each(|number| write(format!("go{number}"), ""));
        for job in jobs.into_iter().chain([large, small]) {
            job.wait().exits(0);
        }
        assert_eq!(read("order"), "4\n4\n4\n4\n1\n");
    });
}

#[test]
fn policies_hold_on_the_free_part_and_what_can_never_fit_is_refused_at_once() {
    in_pool(3, "-H n1:2,n2:2,n3:2", || {
        let mut whole = stay("-n 1 --bind-to package", "go");
        whole.await_lines(1);
        assert_eq!(status()["hosts"][0]["free_slots"], 0);
        let hosts = |options| {
            sh(format!(
                "prun --pool {options} sh -c 'echo $PRUN_RANK $(hostname)'"
            ))
        };
        hosts("-N 1 -n 2").ok().prints(["0 n2", "1 n3"]);
        hosts("-H n3,n2 -n 3").ok().prints(["0 n3", "1 n3", "2 n2"]);
        hosts("-H n2 -n 3 --oversubscribe")
            .ok()
            .prints(["0 n2", "1 n2", "2 n2"]);
        sh("prun --pool -n 1 --usize 3 printenv OMPI_UNIVERSE_SIZE")
            .ok()
            .prints(["3"]);
        sh("prun --pool -n 1 printenv OMPI_UNIVERSE_SIZE")
            .ok()
            .prints(["1"]);
        assert!(
            hosts("--dry-run")
                .ok()
                .stdout
                .contains("6 ranks on 3 hosts")
        );
        for options in [
            "-n 7",
            "-H n9",
            "-n 1 --cpus-per-rank 4000",
            "-n 1 --gpus-per-rank 99",
        ] {
            hosts(options)
                .exits(2)
                .says("can never run in the pool default, which has 6 slots on 3 hosts");
        }
    });
}

#[test]
fn a_crowd_of_launchers_leaves_the_daemons_as_they_were() {
    in_pool(2, "-H n1:2,n2:2", || {
        let daemons = [
            named(&head(), "prun-pool"),
            named(&node(1), "prun-pool-node"),
        ];
        let count = |pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
        let descriptors = || daemons.each_ref().map(|daemon| count(daemon.pid));
        // The agent that is forked ahead is part of the rest.
        eventually("an agent is ready", || {
            node(1).processes().iter().any(|it| it.name == "prun-agent")
        });
        let before = descriptors();
        let jobs =
            sh("seq 40 | xargs -P 40 -I % sh -c 'prun --pool -n $((% / 14 + 1)) echo %'").ok();
        assert_eq!(
            jobs.lines().len(),
            (1..=40).map(|job| job / 14 + 1).sum::<usize>()
        );
        eventually("the descriptors are closed", || descriptors() == before);
        assert_eq!(status()["jobs_ended"], 40);
    });
}

#[test]
fn a_pool_that_is_out_of_descriptors_refuses_jobs_and_runs_those_that_it_has() {
    in_pool(1, "--name beside", || {
        sh("ulimit -n 44; prunctl pool start -H n1:1").ok();
        let mut states = vec!["running"];
        let jobs = [(); 6].map(|()| {
            let job = stay("", "go");
            await_states(&states);
            states.push("waiting");
            job
        });
        sh("prun --pool true")
            .exits(125)
            .says("with 5 jobs waiting")
            .says("ulimit -Hn");
        write("go", "");
        jobs.into_iter().for_each(|job| drop(job.wait().exits(0)));
    });
}

#[test]
fn spawned_ranks_stay_on_the_cores_of_their_job() {
    in_pool(2, "-H n1:2,n2:2", || {
        if !Mpi::Ompi5.have() {
            return;
        }
        let program = Mpi::Ompi5.program("mpi_dynamic");
        let place =
            "echo at $(hostname) $(awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status)";
        write(
            "placed",
            format!("#!/bin/bash\n{place}\nexec -a $0 {program} \"$@\"\n"),
        );
        let mut other = stay("-n 1", "go");
        let taken = format!("at {}", other.await_lines(1)[0]);
        let run = |options, children| {
            let job = sh(format!(
                "prun --pool -n 1 {options} $PWD/placed spawn {children}"
            ));
            let job = job.envs(Mpi::Ompi5.env()).ok();
            let places = job
                .lines()
                .into_iter()
                .filter(|line| line.starts_with("at "));
            places.map(str::to_owned).collect::<Vec<_>>()
        };
        let crowded = run("--oversubscribe", 1);
        assert!(
            crowded.len() == 2 && crowded[0] == crowded[1] && crowded[0] != taken,
            "{crowded:?}"
        );
        let roomy = run("--usize 3", 2);
        assert!(
            roomy.len() == 3 && roomy.is_sorted_by(|a, b| a < b),
            "{roomy:?}"
        );
        assert!(!roomy.contains(&taken), "{roomy:?}");
    });
}
