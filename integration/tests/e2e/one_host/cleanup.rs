//! However a job fails or is killed, no process, temporary file or shared memory is left.

use prun_integration::{Inventory, Mpi, Process, Running, Site, built, cmd, script, sh, write};

use crate::jobs::{IDLE, await_file, parent_of, printed_processes, prun, ranks};

/// Starts a child in its own session, an orphan and a child that ignores signals, and prints four
/// process ids.
const SPRAWL: &str = "setsid sleep 600 & echo $!
    (setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $!)
    (trap '' TERM INT HUP; exec sleep 600) & echo $!
    echo $$";

#[derive(Clone, Copy, Debug)]
enum Victim {
    Prun,
    PrunsGroup,
    Keeper,
    Agent,
    Rank,
}

impl Victim {
    #[track_caller]
    fn kill(self, job: Running, rank: &Process) {
        let agent = parent_of(rank);
        let keeper = parent_of(&agent);
        assert_eq!(
            keeper.parent,
            job.pid(),
            "the tree is prun, keeper, agent, rank"
        );
        let (pid, status) = match self {
            Self::Prun => (job.pid(), 137),
            Self::PrunsGroup => (-job.pid(), 137),
            Self::Keeper => (keeper.pid, 125),
            Self::Agent => (agent.pid, 125),
            Self::Rank => (rank.pid, 137),
        };
        Process {
            pid,
            ..rank.clone()
        }
        .signal("KILL");
        let outcome = job.wait().exits(status);
        assert!(
            status != 125 || !outcome.stderr.is_empty(),
            "{self:?}: no report"
        );
    }
}

#[test]
fn the_sixteen_fault_scenarios_hold() {
    Site::isolated().run(|| {
        let outcome = cmd(script("faults")).arg(built("prun")).deadline(280).ok();
        assert!(outcome.stdout.ends_with("16 of 16 held\n"), "{outcome}");
    });
}

#[test]
fn killing_any_part_of_a_job_leaves_no_descendant() {
    Site::isolated().as_user().run(|| {
        use Victim::*;
        for victim in [Prun, PrunsGroup, Keeper, Agent, Rank] {
            println!("killing {victim:?}");
            let before = Inventory::take();
            let mut job = ranks("-n 2 --grace 0.2", &format!("{SPRAWL}; exec sleep 600")).spawn();
            let family = printed_processes(&mut job, 8);
            let is_rank = |one: &&Process| family.iter().any(|other| other.parent == one.pid);
            victim.kill(job, family.iter().find(is_rank).unwrap());
            before.restored();
        }
    });
}

#[test]
fn killing_any_part_of_an_mpi_job_leaves_no_files_or_shared_memory() {
    Site::isolated().run(|| {
        use Victim::*;
        for mpi in Mpi::installed() {
            let program = mpi.program("mpi_idle");
            for victim in [Prun, Keeper, Agent, Rank] {
                println!("killing {victim:?} under {mpi}");
                let before = Inventory::take();
                let mut job = prun("-n 2").arg(&program).envs(mpi.env()).spawn();
                let rank = printed_processes(&mut job, 2).remove(0);
                victim.kill(job, &rank);
                before.restored();
            }
        }
    });
}

#[test]
fn ranks_that_keep_forking_are_ended() {
    Site::isolated().run(|| {
        let before = Inventory::take();
        let forker = "trap '' TERM; echo $$; while :; do setsid sleep 600 & sleep 0.005; done";
        let mut job = ranks("-n 2 --grace 0.2", forker).spawn();
        job.await_lines(2);
        job.signal("TERM");
        job.wait().exits(143);
        before.restored_within(0);
    });
}

#[test]
fn killing_prun_while_ranks_start_leaves_nothing() {
    Site::isolated().run(|| {
        let before = Inventory::take();
        let mut job = ranks("-n 300", IDLE).spawn();
        job.until("a rank exists", |_| {
            Process::all().iter().any(|one| one.name == "sleep")
        });
        job.signal("KILL");
        before.restored();
    });
}

#[test]
fn stopped_ranks_are_ended_too() {
    Site::isolated().run(|| {
        let before = Inventory::take();
        let script = format!(
            "[ $PRUN_RANK = 0 ] || {{ {IDLE}; }}; {}; exit 9",
            await_file("go")
        );
        let mut job = ranks("-n 3 --grace 0.2", &script).spawn();
        printed_processes(&mut job, 2)
            .iter()
            .for_each(|rank| rank.signal("STOP"));
        write("go", "");
        job.wait().exits(9);
        before.restored_within(0);
    });
}

#[test]
fn a_segment_that_a_dead_rank_abandoned_goes_and_others_stay() {
    Site::isolated().run(|| {
        let segment = |name: &str| format!("/dev/shm/mpich_shar_tmp{name}");
        let [old, held, abandoned] = ["old", "held", "abandoned"].map(segment);
        sh(format!("touch -d yesterday {old}")).ok();
        let script = format!(
            "[ $PRUN_RANK = 0 ] || {{ {IDLE}; }}; {}; : >{abandoned}; kill -9 $$",
            await_file("go")
        );
        let mut job = ranks("-n 2", &script).spawn();
        job.await_lines(1);
        let _holder = std::fs::File::create(&held).unwrap();
        write("go", "");
        job.wait().exits(137);
        let exists = |path| std::fs::exists(path).unwrap();
        assert_eq!([old, held, abandoned].map(exists), [true, true, false]);
    });
}

#[test]
fn a_killed_job_spares_another_jobs_files() {
    Site::isolated().run(|| {
        if !Mpi::Ompi4.have() {
            return;
        }
        let program = Mpi::Ompi4.program("mpi_idle");
        let start = || {
            let mut job = prun("-n 2").arg(&program).spawn();
            job.await_lines(2);
            job
        };
        let empty = Inventory::take();
        let mut spared = start();
        let (with_one, its_own) = (Inventory::take(), empty.additions());
        start().signal("KILL");
        with_one.restored();
        assert!(spared.is_running());
        assert_eq!(empty.additions(), its_own);
    });
}
