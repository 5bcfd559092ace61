//! Dynamic jobs: spawn, names, sessions, groups, job control, and going on without a rank.

use prun_integration::*;

use crate::jobs::installed;
use crate::wire_up::with;

fn play(mpi: Mpi, options: &str) -> Cmd {
    script(mpi, &format!("prun {options}"))
}

/// A script in which `@` stands for the MPI's scenes. The nodes share this machine's CPUs.
pub(crate) fn script(mpi: Mpi, line: &str) -> Cmd {
    with(mpi, line.replace('@', &mpi.program("mpi_dynamic")))
        .env("OMPI_MCA_mpi_yield_when_idle", "1")
        .env("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1")
        .env("I_MPI_THREAD_YIELD", "2")
        .env("I_MPI_SPIN_COUNT", "1")
        // With more transports, MPICH 5's port names outgrow MPI_MAX_PORT_NAME.
        .envs((mpi == Mpi::Mpich5).then_some(("UCX_TLS", "tcp")))
        .env("UCX_LOG_LEVEL", "error")
}

/// Debian's MPICH 4 has no dynamic processes under its own launcher either.
const SPAWNERS: [Mpi; 4] = [Mpi::Ompi5, Mpi::Mpich5, Mpi::Ompi4, Mpi::Impi];
pub(crate) const NEWEST: [Mpi; 2] = [Mpi::Ompi5, Mpi::Mpich5];

#[test]
fn every_mpi_spawns_onto_a_host_that_had_no_agent() {
    Site::cluster(2).run(|| {
        let before = Inventory::take();
        for mpi in installed(SPAWNERS) {
            play(mpi, "-H n1:2,n2:2 -n 1 --tag-output @ multiple")
                .ok()
                .prints([
                    "[1,0]<stdout>:multiple: 4 in all",
                    "[2,0]<stdout>:first 0 of 3, app 0, on n1 in work",
                    "[2,1]<stdout>:second 1 of 3, app 1, on n2 in work",
                    "[2,2]<stdout>:second 2 of 3, app 1, on n2 in work",
                ])
                .quiet();
        }
        before.restored();
    });
}

#[test]
fn a_spawn_follows_its_info_keys_and_children_spawn_too() {
    Site::cluster(2).run(|| {
        sh("mkdir elsewhere").ok();
        for mpi in installed(NEWEST) {
            play(mpi, "-H n1:2 -n 1 @ spawn 1 host=n2 wdir=elsewhere")
                .ok()
                .prints(["child 0 of 1, app 0, on n2 in elsewhere", "spawn: 2 in all"]);
            play(mpi, "-H n1:1,n2:2 -n 1 @ nested").ok().prints([
                "leaf 0 of 1, app 0, on n2 in work",
                "middle 0 of 1, app 0, on n2 in work",
                "nested: 2 in all",
            ]);
        }
    });
}

#[test]
fn a_child_that_fails_ends_the_job_and_one_that_cannot_start_does_not() {
    Site::isolated().run(|| {
        let before = Inventory::take();
        for mpi in installed(NEWEST) {
            play(mpi, "-n 1 @ crash")
                .exits(7)
                .says("rank 0 of spawned job 1 on");
            play(mpi, "-n 1 @ missing")
                .ok()
                .says("rank 0 cannot spawn ./no-such-program")
                .says("no such file")
                .prints(["missing: 0 in all"]);
        }
        before.restored();
    });
}

#[test]
fn ranks_meet_through_published_ports_and_process_sets() {
    Site::cluster(2).run(|| {
        for mpi in installed(SPAWNERS) {
            play(mpi, "-H n1:1,n2:1 @ names")
                .ok()
                .prints(["names: 2 in all"]);
        }
        for mpi in installed([Mpi::Ompi5, Mpi::Mpich5, Mpi::Mpich4, Mpi::Impi]) {
            let hosts = match mpi.finalizes_across_nodes() {
                true => "n1:2,n2:1",
                false => "n1:3",
            };
            let shared = ["mpix://SHARED has 1", "mpix://SHARED has 2"];
            let sets = ["mpi://WORLD has 3"]
                .into_iter()
                .chain(["mpi://SELF has 1"; 3]);
            play(mpi, &format!("-H {hosts} @ sessions"))
                .ok()
                .prints(sets.chain(shared.into_iter().filter(|_| mpi == Mpi::Ompi5)));
        }
    });
}

#[test]
fn open_mpi_shrinks_its_world_when_a_rank_is_killed() {
    Site::cluster(2).run(|| {
        for mpi in installed([Mpi::Ompi5]) {
            play(mpi, "-H n1:2,n2:1 --with-ft ulfm @ survive")
                .exits(137)
                .prints(["survive: 2 in all"]);
        }
    });
}

/// The PMIx client, once with each release of libpmix, which then serves it too.
fn clients() -> Vec<String> {
    let Some(client) = pmix_program("pmix_dynamic") else {
        return Vec::new();
    };
    let five = crate::wire_up::libpmix_5().map(|five| format!("env LD_PRELOAD={five} {client}"));
    [client].into_iter().chain(five).collect()
}

#[test]
fn pmix_requests_are_served_or_refused_on_one_host_and_on_several() {
    Site::cluster(3).run(|| {
        for (client, hosts) in clients()
            .iter()
            .flat_map(|it| [(it, "n1:5"), (it, "n1:2,n2:1,n3:2")])
        {
            let scenes = "names groups queries signals unsupported sets spawn";
            let job = sh(format!(
                "prun -q -H {hosts} -n 3 --pset all {client} {scenes}"
            ));
            let host = if hosts.contains("n3") { "n3" } else { "n1" };
            let sets = (0..3).map(|rank| format!("rank {rank} is in all, of 3, among all"));
            let children = (0..2).map(|rank| format!("child {rank} on {host}"));
            job.deadline(20).ok().prints(sets.chain(children)).quiet();
        }
    });
}

#[test]
fn survivors_hear_of_a_failure_and_their_fences_go_on() {
    Site::cluster(2).run(|| {
        for client in clients() {
            let heard = |how: &str| {
                [0, 1].map(|rank| format!("rank {rank} heard that rank 2 ended with {how}"))
            };
            // The lost rank has a node to itself, and then shares one and never joins.
            sh(format!(
                "prun -q --keep-going -H n1:2,n2:1 {client} survive"
            ))
            .deadline(20)
            .exits(137)
            .prints(heard("137 (-402)"));
            let script = format!("[ $PRUN_RANK = 2 ] && exit 3; exec {client} survive");
            sh(format!(
                "prun -q --keep-going -H n1:1,n2:2 sh -c '{script}'"
            ))
            .deadline(20)
            .exits(3)
            .prints(heard("3 (-200)"));
        }
    });
}

/// Has a PMIx client spawn `jobs` jobs of `ranks` ranks that run `command`, and exit.
fn commands(options: &str, jobs: u32, ranks: u32, command: &str) -> Option<Cmd> {
    let job = sh(format!(
        "exec prun {options} -n 1 {} commands",
        pmix_program("pmix_dynamic")?
    ));
    let counts = [("JOBS", jobs.to_string()), ("RANKS", ranks.to_string())];
    Some(job.envs(counts).env("COMMAND", command).deadline(20))
}

#[test]
fn spawned_ranks_outlive_their_parent_and_are_signalled_and_cleaned_up() {
    Site::cluster(2).as_user().run(|| {
        let script =
            "trap 'echo heard' USR1; setsid sleep 600 & echo $PRUN_RANK; while :; do wait; done";
        let Some(job) = commands("-H n1:2,n2:1", 1, 2, script) else {
            return;
        };
        let before = Inventory::take();
        let mut job = job.spawn();
        job.await_lines(2);
        job.signal("USR1");
        job.await_lines(4);
        sh("prunctl signal KILL 1:1").ok();
        job.wait().exits(137).says("rank 1 of spawned job 1 on n2");
        before.restored();
    });
}

#[test]
fn slots_are_a_limit_and_come_free_again() {
    Site::isolated().run(|| {
        let Some(many) = commands("-H localhost:2", 40, 1, "echo") else {
            return;
        };
        // More jobs than the nodes remember, each waiting for the slot of the one before.
        assert_eq!(many.ok().stdout.lines().count(), 40);
        let too_many = |options| commands(options, 1, 2, "echo $PRUN_RANK").unwrap();
        too_many("-H localhost:2")
            .exits(1)
            .says("the spawn needs room for 2 ranks, but the job has 1 free slot");
        too_many("-H localhost:2 --oversubscribe")
            .ok()
            .prints(["0", "1"]);
        sh(format!("prun -n 1 {} dismiss", clients()[0]))
            .deadline(20)
            .ok();
    });
}

#[test]
fn a_spawned_rank_is_bound_beside_its_parent() {
    Site::isolated().run(|| {
        let allowed = "grep Cpus_allowed_list /proc/self/status";
        let Some(job) = commands("--bind-to core", 1, 1, allowed) else {
            return;
        };
        let pair = sh(format!(
            "prun -n 2 --bind-to core sh -c '[ $PRUN_RANK = 0 ] || {allowed}'"
        ))
        .run();
        if pair.status != 0 {
            return skip("two cores");
        }
        job.ok().prints(pair.lines());
    });
}

#[test]
fn a_host_that_cannot_be_reached_is_passed_over() {
    Site::cluster(3).run(|| {
        let Some(job) = commands("-H n1:1,n2:1,n3:1", 1, 1, "hostname") else {
            return;
        };
        node(2).filter("tcp dport 22 reject with tcp reset");
        job.ok().prints(["n3"]).says("n2: cannot log in");
    });
}

#[test]
fn a_job_in_the_shared_store_spawns_and_loses_a_rank() {
    Site::isolated().run(|| {
        let Some(client) = pmix_program("pmix_dynamic") else {
            return;
        };
        let job = |options: &str| {
            sh(format!("PMIX_MCA_gds=ds21,hash prun -q -n 3 {options}")).deadline(30)
        };
        assert_eq!(job(&format!("{client} spawn")).ok().lines().len(), 2);
        assert_eq!(
            job(&format!("--keep-going {client} survive"))
                .exits(137)
                .lines()
                .len(),
            2
        );
    });
}

#[test]
fn no_request_waits_for_a_child_that_never_joins_or_a_name_that_never_comes() {
    Site::cluster(2).run(|| {
        let clients = clients();
        for (client, hosts) in clients
            .iter()
            .flat_map(|it| [(it, "n1:2"), (it, "n1:1,n2:1")])
        {
            for (options, command, status) in [("", "true", 0), ("--keep-going", "exit 3", 3)] {
                sh(format!("prun -H {hosts} -n 1 {options} {client} stranger"))
                    .env("COMMAND", command)
                    .deadline(20)
                    .exits(status)
                    .prints(["went on"]);
            }
        }
        if let Some(client) = clients.first() {
            sh(format!("PATIENT=1 prun -n 2 {client} names legacy"))
                .deadline(20)
                .ok();
            sh(format!("prun -n 1 {client} stubborn"))
                .deadline(20)
                .exits(42);
        }
    });
}
