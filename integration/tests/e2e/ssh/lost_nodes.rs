//! A node is lost: in each way, at each level of the tree and in each phase of the job.

use std::path::Path;

use prun_integration::{Inventory, Node, Running, Site, eventually, node, pmix_program, sh, write};

use super::{agent_on, on_cluster};
use crate::jobs::{IDLE, await_file, prun, ranks};

#[derive(Clone, Copy)]
enum Fault {
    Crash,
    Unplugged,
    AgentKilled,
    AgentStopped,
}

#[derive(Clone, Copy)]
enum Phase {
    StartUp,
    Fence,
    Run,
}

impl Fault {
    /// A fault that closes the connection must be noticed at once, however long the setting.
    fn liveness(self) -> u32 {
        match self {
            Self::Crash | Self::AgentKilled => 600,
            Self::Unplugged | Self::AgentStopped => 4,
        }
    }

    fn strike(self, victim: &Node) {
        match self {
            Self::Crash => victim.crash(),
            Self::Unplugged => victim.plug(false),
            Self::AgentKilled => agent_on(victim).signal("KILL"),
            Self::AgentStopped => agent_on(victim).signal("STOP"),
        }
    }
}

impl Phase {
    /// Starts a job on a chain of nodes, and returns once it is held in this phase.
    fn hold(self, chain: &[Node], options: &str, fence: &str) -> Running {
        let hosts = chain
            .iter()
            .map(|host| &*host.name)
            .collect::<Vec<_>>()
            .join(",");
        let options = format!("{options} --fanout 1 --start-timeout 600 -H {hosts}");
        let script = match self {
            Self::StartUp => {
                // The chain's last node waits for a login that never ends.
                let held = format!(
                    "{}/held.{hosts}",
                    std::env::current_dir().unwrap().display()
                );
                let agent = format!("{held}.ssh");
                let wait = format!("[ $1 != slow ] || {{ touch {held}; exec sleep 600; }}");
                write(&agent, format!("#!/bin/sh\n{wait}\nexec ssh \"$@\"\n"));
                let mut job = ranks(&format!("{options},slow --ssh {agent}"), IDLE).spawn();
                job.until("the chain is up", |_| Path::new(&held).exists());
                return job;
            }
            Self::Fence => format!("[ $PRUN_RANK = 1 ] || exec {fence}; {IDLE}"),
            Self::Run => IDLE.to_owned(),
        };
        let mut job = ranks(&format!("{options} -N 2"), &script).spawn();
        job.await_lines(2 * chain.len());
        job
    }
}

/// Three jobs run side by side, each on a chain of three nodes, and each loses another level.
fn lose(fault: Fault, phase: Phase) {
    on_cluster(9, || {
        let Some(fence) = pmix_program("pmix_fence") else {
            return;
        };
        let before = Inventory::take();
        let options = format!("--liveness-timeout {}", fault.liveness());
        let jobs = [0, 1, 2].map(|level| {
            let chain = [1, 2, 3].map(|number| node(3 * level + number));
            let job = phase.hold(&chain, &options, &fence);
            fault.strike(&chain[level]);
            (job, chain[level].clone())
        });
        for (job, victim) in jobs {
            let outcome = job.wait().exits(125);
            let headline = outcome
                .stderr
                .lines()
                .find(|line| line.starts_with("prun:"));
            assert!(
                headline.is_some_and(|line| line.contains(&victim.name)),
                "{victim:?}\n{outcome}"
            );
        }
        // A crashed node cannot tidy up, and its temporary folder is the one that all share.
        if matches!(fault, Fault::Crash) {
            before.processes_ended();
        } else {
            before.restored();
        }
    });
}

macro_rules! cases {
    ($($name:ident: $fault:ident, $phase:ident;)*) => {$(
        #[test]
        fn $name() {
            lose(Fault::$fault, Phase::$phase);
        }
    )*};
}

cases! {
    crash_during_start_up: Crash, StartUp;
    crash_during_a_fence: Crash, Fence;
    crash_during_the_run: Crash, Run;
    unplugged_during_start_up: Unplugged, StartUp;
    unplugged_during_a_fence: Unplugged, Fence;
    unplugged_during_the_run: Unplugged, Run;
    agent_killed_during_start_up: AgentKilled, StartUp;
    agent_killed_during_a_fence: AgentKilled, Fence;
    agent_killed_during_the_run: AgentKilled, Run;
    agent_stopped_during_start_up: AgentStopped, StartUp;
    agent_stopped_during_a_fence: AgentStopped, Fence;
    agent_stopped_during_the_run: AgentStopped, Run;
}

#[test]
fn a_job_that_ends_while_a_host_is_silent_names_it_and_does_not_wait_it_out() {
    on_cluster(2, || {
        let script = format!("echo; {}; exit 7", await_file("go.$PRUN_RANK"));
        let mut failing = ranks("-H n1,n2", &script).spawn();
        let mut interrupted = ranks("-H n1,n2", IDLE).spawn();
        failing.await_lines(2);
        interrupted.await_lines(2);
        node(2).plug(false);
        write("go.0", "");
        interrupted.signal("INT");
        (failing.wait().exits(7))
            .says("prun: n2: not responding when a rank failed")
            .says("rank 0 on n1");
        interrupted.wait().exits(130).says("n2");
    });
}

#[test]
fn a_restart_waits_for_the_ranks_that_were_cut_off() {
    on_cluster(2, || {
        // Those of n2 outlast SIGTERM, and prun has no way to them but through n1.
        let script = "[ $PRUN_RESTART_COUNT = 0 ] || exec flock -n lock.$PRUN_RANK true
            trap '' TERM; exec flock lock.$PRUN_RANK sh -c 'echo; exec sleep 600'";
        let mut job = ranks("-H n1,n2 --fanout 1 --max-restarts 1 --grace 0.9", script).spawn();
        job.await_lines(2);
        agent_on(&node(1)).signal("KILL");
        job.wait()
            .exits(0)
            .says("restart 1 of 1 without n1, in 5 s");
    });
}

#[test]
fn a_node_cut_off_while_its_ranks_flood_it_ends_them() {
    on_cluster(2, || {
        let before = Inventory::take();
        let options = "-H n1,n2 --liveness-timeout 4 --outfile-pattern /dev/null";
        let mut job = ranks(options, "echo >&2; exec yes").spawn();
        job.until("both run", |now| now.stderr.lines().count() == 2);
        node(2).plug(false);
        job.wait().exits(125).says("n2");
        before.restored();
    });
}

#[test]
fn a_garbled_link_ends_the_job_with_a_message() {
    // Something else on n2 writes into the agent's output, as a job left by a start-up file may.
    for garbage in [
        r"printf '\377%.0s' $(seq 64)",
        "echo Your quota is nearly used up.",
        r"printf '\4\0\0\0\376\376\376\376'",
    ] {
        on_cluster(2, || {
            let before = Inventory::take();
            let fifo = format!("{}/speak", std::env::current_dir().unwrap().display());
            let chatter = format!(
                "[ $(hostname) != n2 ] || {{ mkfifo {fifo}; (read <{fifo}; {garbage}) & }}"
            );
            write(format!("{}/.bashrc", super::HOME), chatter);
            let mut job = ranks("-H n1,n2 --fanout 1 --liveness-timeout 4", IDLE).spawn();
            job.await_lines(2);
            write(fifo, "\n");
            job.wait().exits(125).says("n2").never_says("panicked");
            before.restored();
        });
    }
}

#[test]
fn an_agent_that_is_cut_off_before_its_start_leaves_by_itself() {
    on_cluster(1, || {
        // prun never hears the agent's greeting, and so sends no start.
        write("deaf", "#!/bin/sh\nssh \"$@\" >/dev/null\n");
        let has_agent = || {
            let mut all = node(1).processes().into_iter();
            all.any(|process| process.command.contains("--prun-agent"))
        };
        let job = prun("--ssh ./deaf --start-timeout 4 -H n1 true").spawn();
        eventually("the agent runs", has_agent);
        node(1).plug(false);
        job.wait().exits(125).says("n1");
        eventually("the agent has left", || !has_agent());
        node(1).plug(true);
    });
}

#[test]
fn slurms_word_that_a_node_has_failed_ends_the_wait_for_it() {
    Site::cluster(1).slurm().as_user().run(|| {
        // salloc itself sometimes spins for ever once its node has failed, so its end is not awaited.
        // From 23.11 on, Slurm tells only an ordinary step of failed nodes, which prun makes without these.
        let script = r#"unset HYDRA_LAUNCHER_EXTRA_ARGS OMPI_MCA_plm_slurm_args PRTE_MCA_plm_slurm_args
            prun sh -c "echo up; exec sleep 600"; echo status $?"#;
        let mut job = sh(format!("salloc -Q sh -c '{script}'")).spawn();
        job.await_lines(1);
        node(1).plug(false);
        let down = sh("scontrol update node=n1 state=down reason=test");
        down.as_root().ok();
        assert_eq!(job.await_lines(2), ["status 125", "up"]);
        (job.so_far()).says("n1: lost: Slurm says that the node has failed");
    });
}
