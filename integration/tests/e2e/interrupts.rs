//! Signals sent to the prun command.

use prun_integration::*;

/// Two ranks that print their pids, name the signals that they get, and outlive them.
const STUBBORN: &str = "-q -n 2 sh -c 'for s in INT TERM HUP QUIT USR1 USR2; do trap \"echo $s\" $s; done; \
                        ulimit -c 0; echo $$; while :; do sleep 0.05; done 2> /dev/null'";

fn start(line: &str) -> (Running, Vec<i32>) {
    let mut job = sh(line).spawn();
    let pids = job
        .await_lines(2)
        .iter()
        .map(|pid| pid.parse().unwrap())
        .collect();
    (job, pids)
}

fn await_both(job: &mut Running, signal: &str) {
    job.until(&format!("both ranks got {signal}"), |now| {
        now.stdout.matches(signal).count() == 2
    });
}

#[test]
fn ranks_get_the_signal_that_ends_the_job() {
    Site::isolated().run(|| {
        for (signal, status) in [("INT", 130), ("TERM", 143), ("HUP", 129), ("QUIT", 131)] {
            let script = format!("trap \"echo {signal}; exit\" {signal}; ulimit -c 0; echo $$; while :; do sleep 0.05; done");
            let (job, _) = start(&format!("exec prun -n 2 --grace 600 sh -c '{script}'"));
            job.signal(signal);
            let run = job.wait().exits(status);
            assert_eq!(run.stdout.matches(signal).count(), 2, "{run}");
        }
    });
}

#[test]
fn only_a_second_interrupt_cuts_the_grace_period_short() {
    Site::isolated().run(|| {
        let (mut job, _) = start(&format!("exec prun --grace 600 {STUBBORN}"));
        job.signal("INT");
        await_both(&mut job, "INT");
        job.signal("TERM");
        job.signal("USR2");
        await_both(&mut job, "USR2");
        eventually("prun ended", || {
            job.signal("INT");
            !job.is_running()
        });
        job.wait().exits(130);
    });
}

#[test]
fn a_signal_that_was_ignored_stays_ignored() {
    Site::isolated().run(|| {
        let (mut job, _) = start(&format!("exec nohup prun --grace 0 {STUBBORN}"));
        job.signal("HUP");
        job.signal("USR1");
        await_both(&mut job, "USR1");
        job.signal("TERM");
        job.wait().exits(143);
    });
}

#[test]
fn a_suspended_job_stops_and_continues_as_one() {
    Site::isolated().run(|| {
        let (job, mut pids) = start("exec prun -n 2 sh -c 'echo $$; exec sleep 600'");
        pids.push(job.pid());
        let stopped = || {
            pids.iter()
                .filter(|&&pid| Process::get(pid).unwrap().state == 'T')
                .count()
        };
        for _ in 0..2 {
            job.signal("TSTP");
            eventually("all stopped", || stopped() == 3);
            job.signal("CONT");
            eventually("all continued", || stopped() == 0);
        }
        job.signal("TERM");
        job.wait().exits(143);
    });
}

#[test]
fn signals_act_while_nobody_reads_the_output() {
    Site::isolated().run(|| {
        sh("mkfifo pipe").ok();
        let script = "trap \"touch got$PRUN_RANK\" USR1; (trap \"\" USR1; exec yes) & touch up$PRUN_RANK; while :; do wait; done";
        let job = sh(format!("exec prun -vvv --grace 1 -n 2 sh -c '{script}' 1<> pipe 2>&1")).spawn();
        let exist = |names: [&str; 2]| names.iter().all(|name| std::path::Path::new(name).exists());
        let is_blocked = || read(format!("/proc/{}/wchan", job.pid())).contains("pipe_write");
        eventually("the pipe filled", || exist(["up0", "up1"]) && is_blocked());
        job.signal("USR1");
        eventually("the ranks got it", || exist(["got0", "got1"]));
        job.signal("TERM");
        job.wait().exits(143);
        assert!(Process::all().iter().all(|process| process.name != "yes"));
    });
}

#[test]
fn a_reader_that_pauses_loses_nothing_to_a_signal() {
    Site::isolated().run(|| {
        sh("mkfifo pipe").ok();
        let reader =
            sh("exec <pipe; until [ -e signalled ]; do sleep 0.02; done; sleep 4; wc -l").spawn();
        let job =
            sh("exec prun -n 1 sh -c 'seq 50000; touch written; exec sleep 600' >pipe").spawn();
        eventually("all is written", || {
            std::path::Path::new("written").exists()
        });
        job.signal("TERM");
        write("signalled", "");
        job.wait().exits(143);
        reader.wait().prints(["50000"]);
    });
}
