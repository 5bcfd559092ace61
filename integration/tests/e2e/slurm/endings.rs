//! Slurm's signals, its suspension of a job, and the loss of a node.

use std::time::Duration;

use prun_integration::{Inventory, Running, eventually, node, sh, within, write};

use super::{finished, on_slurm, submit};

/// Records each signal that it gets. After SIGTERM it takes longer than prun's grace to save.
/// At the time limit Slurm itself sends SIGTERM twice, to srun's own tasks too; that counts as once.
const RANK: &str = r#"
import os, signal, sys, time
def record(what):
    with open(f"{sys.argv[1]}.{os.environ['PRUN_RANK']}", "a") as file:
        print(what, file=file)
heeded = [signal.SIGTERM, signal.SIGUSR1]
signal.pthread_sigmask(signal.SIG_BLOCK, heeded)
record("up")
saved_at, last = float("inf"), None
while time.monotonic() < saved_at and not os.path.exists("go"):
    info = signal.sigtimedwait(heeded, 0.05)
    if info and info.si_signo in heeded and (info.si_signo, info.si_pid) != last:
        record(signal.Signals(info.si_signo).name)
        if info.si_signo == signal.SIGTERM:
            saved_at = min(saved_at, time.monotonic() + 2)
            last = info.si_pid != os.getppid() and (info.si_signo, info.si_pid)
if saved_at < float("inf"):
    record("saved")
"#;

fn prun(name: &str) -> String {
    write("rank.py", RANK);
    format!("prun --grace 0.5 --liveness-timeout 3 /usr/bin/python3 rank.py {name}")
}

fn records(name: &str) -> [String; 2] {
    [0, 1].map(|rank| {
        std::fs::read_to_string(format!("{name}.{rank}"))
            .unwrap_or_default()
            .replace('\n', " ")
    })
}

#[track_caller]
fn await_records(name: &str, wanted: &str) {
    assert!(
        within(90, || records(name)
            .iter()
            .all(|got| got.len() >= wanted.len())),
        "{:?}",
        records(name)
    );
    assert_eq!(records(name), [wanted; 2]);
}

fn salloc(name: &str) -> (Running, String) {
    let job = sh(format!("salloc -Q -N2 {}", prun(name))).spawn();
    await_records(name, "up ");
    (job, sh("squeue -h -t R -o %i").ok().stdout.trim().into())
}

#[test]
fn scancel_reaches_each_rank_once_and_lets_it_save() {
    on_slurm(2, || {
        let before = Inventory::take();
        // In the second job the batch script dies at once, and takes prun along.
        for (name, before_prun) in [("exec", "exec"), ("child", "")] {
            let job = submit(&format!("-N2 --wrap '{before_prun} {}; true'", prun(name)));
            await_records(name, "up ");
            sh(format!(
                "scancel {} --signal USR1 {job}",
                if name == "exec" { "--full" } else { "" }
            ))
            .ok();
            await_records(name, "up SIGUSR1 ");
            sh(format!("scancel {job}")).ok();
            let log = finished(&job);
            await_records(name, "up SIGUSR1 SIGTERM saved ");
            assert!(
                name != "exec" || log.contains("prun: Slurm ended the job: scancel"),
                "{log}"
            );
        }
        before.restored();
    });
}

/// With cgroups Slurm signals only a step's tasks. This cluster has none, so the test does that.
#[test]
fn a_signal_for_the_tasks_alone_is_passed_on() {
    on_slurm(2, || {
        let (job, _) = salloc("tasks");
        let mut keepers = [node(1).processes(), node(2).processes()].concat();
        keepers.retain(|process| process.name == "prun-keeper");
        keepers.iter().for_each(|keeper| keeper.signal("USR1"));
        await_records("tasks", "up SIGUSR1 ");
        for keeper in keepers {
            keeper.signal("CONT");
            keeper.signal("TERM");
        }
        await_records("tasks", "up SIGUSR1 SIGTERM saved ");
        job.wait().exits(143).says("Slurm ended the job");
    });
}

#[test]
fn a_sigterm_that_ends_nothing_is_only_a_signal() {
    on_slurm(2, || {
        let (job, id) = salloc("warned");
        sh(format!("scancel --signal TERM {id}")).ok();
        await_records("warned", "up SIGTERM saved ");
        job.wait().exits(0).never_says("Slurm ended");
    });
}

/// Slurm looks at time limits twice a minute.
#[test]
fn the_time_limit_and_its_warning_reach_each_rank_once() {
    on_slurm(4, || {
        let warned = submit(&format!(
            "-N2 -t 1 --signal USR1@60 --wrap '{}'",
            prun("warned")
        ));
        let limited = submit(&format!("-w n3,n4 -t 1 --wrap 'exec {}'", prun("limited")));
        await_records("limited", "up ");
        sh(format!("scontrol update job {limited} EndTime=now+1"))
            .as_root()
            .ok();
        await_records("limited", "up SIGTERM saved ");
        let log = finished(&limited);
        assert!(
            log.contains("prun: Slurm ended the job: time limit"),
            "{log}"
        );
        await_records("warned", "up SIGUSR1 ");
        write("go", "");
        finished(&warned);
        assert_eq!(records("warned"), ["up SIGUSR1 "; 2]);
    });
}

#[test]
fn suspension_ends_nothing() {
    on_slurm(4, || {
        let (outside, first) = salloc("outside");
        let second = submit(&format!(
            "-w n3,n4 --wrap '{} && echo fine'",
            prun("inside")
        ));
        await_records("inside", "up ");
        sh(format!("scontrol suspend {first},{second}"))
            .as_root()
            .ok();
        let stopped = |number| {
            node(number)
                .processes()
                .iter()
                .any(|one| one.name == "prun-agent" && one.state == 'T')
        };
        eventually("the agents stop", || (1..=4).all(stopped));
        // Twice the liveness timeout: its length is what is tested.
        std::thread::sleep(Duration::from_secs(6));
        sh(format!("scontrol resume {first},{second}"))
            .as_root()
            .ok();
        write("go", "");
        outside.wait().exits(0);
        assert!(finished(&second).ends_with("fine\n"));
    });
}

#[test]
fn a_lost_node_is_named() {
    on_slurm(2, || {
        let (job, id) = salloc("unplugged");
        node(2).plug(false);
        let mut job = job;
        job.until("the report", |so_far| {
            so_far.stderr.contains("n2: lost: no answer")
        });
        eventually("the cut-off node ends its ranks", || {
            node(2)
                .processes()
                .iter()
                .all(|one| !one.name.starts_with("p"))
        });
        node(2).plug(true);
        job.wait().exits(125);
        finished(&id);

        let (job, _) = salloc("crashed");
        node(2).crash();
        job.wait().exits(125).says("n2: lost");
    });
}
