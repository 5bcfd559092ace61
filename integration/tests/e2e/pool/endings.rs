//! What fails in a pool takes no more along than it must, and leaves nothing.

use prun_integration::{
    Inventory, Process, Running, Site, built, eventually, head, node, sh, write,
};

use super::{await_states, in_pool, named, status, stay};

/// Ranks with a child in a session of its own, each of which prints its agent's id.
fn with_strays(options: &str, ranks: usize) -> (Running, Vec<String>) {
    let script = "setsid sleep 600 & echo $PPID; wait";
    let mut job = sh(format!("exec prun --pool {options} sh -c '{script}'")).spawn();
    let agents = job.await_lines(ranks);
    (job, agents)
}

fn sleepers() -> usize {
    Process::all()
        .iter()
        .filter(|it| it.command.starts_with("sleep 600"))
        .count()
}

#[test]
fn a_pool_that_stops_in_order_leaves_the_users_segments_alone() {
    in_pool(1, "-H n1:2", || {
        let segment = "/dev/shm/nccl-Ab3xYz";
        sh(format!(
            "prun --pool -n 1 touch {segment}; prunctl pool stop; ssh n1 rm {segment}"
        ))
        .ok();
    });
}

#[test]
fn a_killed_launcher_or_agent_costs_its_own_job_alone() {
    in_pool(1, "-H n1:2,head:2", || {
        let mut bystander = stay("-H n1 -n 1", "go");
        bystander.await_lines(1);
        for (place, ranks) in [("-H n1 -n 1", 1), ("-H n1:1,head:1", 2)] {
            let (job, _) = with_strays(place, ranks);
            job.signal("KILL");
            await_states(&["running"]);
            assert_eq!(sleepers(), 0);

            let (job, agents) = with_strays(place, ranks);
            let mut there = node(1).processes().into_iter();
            let agent = there.find(|it| agents.contains(&it.pid.to_string()));
            agent.unwrap().signal("KILL");
            job.wait()
                .exits(125)
                .says("n1: lost: its daemon was killed by SIGKILL");
            assert_eq!(sleepers(), 0);
        }
        write("go", "");
        bystander.wait().exits(0);
    });
}

#[test]
fn a_lost_node_costs_the_jobs_that_need_it() {
    in_pool(3, "-H n1:2,n2:2,n3:2 --liveness-timeout 3", || {
        let [bystander, crashed, cut_off] =
            ["n1:1", "n1:1,n2:2 --max-restarts 1", "n3:2"].map(|hosts| {
                let mut job = stay(&format!("-H {hosts}"), "go");
                job.await_lines(1);
                job
            });
        let too_large = stay("-n 5", "go");
        await_states(&["running", "running", "running", "waiting"]);
        node(3).plug(false);
        named(&node(2), "prun-pool-node").signal("KILL");
        crashed
            .wait()
            .exits(125)
            .says("n2: lost")
            .says("cannot restart");
        too_large.wait().exits(125).says("has lost n2");
        cut_off.wait().exits(125).says("n3: lost: no answer");
        assert!(status()["hosts"][2]["lost"].is_string());
        write("go", "");
        bystander.wait().exits(0);
        sh("prun --pool hostname").ok().prints(["n1", "n1"]);
        sh("prun --pool -n 3 true")
            .exits(2)
            .says("having lost n2, n3");
    });
}

#[test]
fn a_silent_node_keeps_its_jobs_and_comes_back() {
    in_pool(2, "-H n1:2,n2:2", || {
        let [patient, interrupted] = ["-H n1:1,n2:1", "-H n1:1"].map(|hosts| {
            let mut job = stay(hosts, "go");
            job.await_lines(hosts.matches(':').count());
            job
        });
        let daemon = named(&node(1), "prun-pool-node");
        daemon.signal("STOP");
        interrupted.signal("INT");
        interrupted.wait().exits(130).says("n1");
        eventually("n1 is silent", || status()["hosts"][0]["silent"] == true);
        write("go", "");
        daemon.signal("CONT");
        patient.wait().exits(0);
        await_states(&[]);
        sh("prun --pool -n 1 hostname").ok().prints(["n1"]);
    });
}

#[test]
fn a_pool_that_is_stopped_or_killed_ends_its_jobs_and_leaves_nothing() {
    Site::cluster(2).as_user().run(|| {
        let before = Inventory::take();
        let stop = || {
            sh("prunctl pool stop")
                .ok()
                .prints(["the pool default has stopped"])
        };
        let signal = |name| named(&head(), "prun-pool").signal(name);
        for ending in ["stop", "KILL", "STOP"] {
            sh("prunctl pool start -H n1:1,n2:1,head:1").ok();
            let running = [with_strays("-H n1", 1).0, with_strays("-H n2,head", 2).0];
            let waiting = stay("", "go");
            await_states(&["running", "running", "waiting"]);
            if ending != "stop" {
                signal(ending);
            }
            if ending != "KILL" {
                stop();
                assert_eq!(sleepers(), 0);
            }
            for job in running.into_iter().chain([waiting]) {
                job.wait().exits(125).says("pool");
            }
            before.restored();
            let status = sh("prunctl pool status --json")
                .exits(1)
                .says("is not running");
            assert!(status.stdout.contains(r#""state":"absent""#));
        }
        sh("prunctl pool stop")
            .ok()
            .prints(["the pool default was not running"]);
    });
}

#[test]
fn a_start_that_fails_or_is_interrupted_leaves_nothing() {
    Site::cluster(1).as_user().run(|| {
        let before = Inventory::take();
        sh("prunctl pool start -H n1,n7")
            .exits(125)
            .says("n7: cannot log in");
        before.restored();

        write("slow", "#!/bin/sh\nexec sleep 600\n");
        let start = sh("exec prunctl pool start -H n1 --ssh ./slow").spawn();
        eventually("the login runs", || sleepers() == 1);
        sh("prun --pool true").exits(125).says("is still starting");
        start.signal("INT");
        start.wait().exits(130);
        before.restored();
    });
}

#[test]
fn another_version_is_refused_and_can_still_stop_the_pool() {
    in_pool(1, "-H n1", || {
        let mut binary = std::fs::read(built("prunctl")).unwrap();
        let protocol = concat!(env!("CARGO_PKG_VERSION"), "+");
        let places = sh(format!("grep -aboF {protocol} {}", built("prunctl"))).ok();
        for place in places.lines() {
            let start: usize = place.split(':').next().unwrap().parse().unwrap();
            binary[start + protocol.len()] = b'0';
        }
        write("other", binary);
        sh("chmod a+rx other").as_root().ok();
        sh("./other pool status")
            .exits(125)
            .says("stop it, and start it again");
        sh("./other pool stop")
            .ok()
            .prints(["the pool default has stopped"]);
        sh("prunctl pool status").exits(1);
    });
}
