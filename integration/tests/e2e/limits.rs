//! The soft resource limits that ranks on other hosts get.

use prun_integration::*;

use crate::doctor::change_sshd;

/// One value for each limit that srun passes on, but for locked memory.
const SET: &str =
    "ulimit -S -c 1000 -s 4096 -n 777 -t 5000 -v 900000000 -f 900000 -d 800000000 -u 5000 -m 77777";
const SHOW: &str = "bash -c 'echo $(for it in c s n t v f d u m; do ulimit -S$it; done)'";
const SHOWN: &str = "1000 4096 777 5000 900000000 900000 800000000 5000 77777";

fn with_limits(line: String) -> Cmd {
    cmd("bash").arg("-ec").arg(format!("{SET}; {line}"))
}

#[test]
fn they_reach_other_hosts_and_pools_up_to_the_hard_limits() {
    Site::cluster(2).as_user().run(|| {
        with_limits(format!("prun -H n1,n2 {SHOW}"))
            .ok()
            .quiet()
            .prints([SHOWN; 2]);
        let some = |options: &str| {
            let show = "bash -c 'echo $(ulimit -Ss; ulimit -St; ulimit -Sl)'";
            with_limits(format!("ulimit -Sl 32; prun -H n1 {options} {show}"))
        };
        let own = sh("ssh n1 'ulimit -Ss; ulimit -St; ulimit -Sl'")
            .ok()
            .stdout;
        let [stack, cpu, locked] = own.lines().collect::<Vec<_>>()[..] else {
            panic!("{own}")
        };
        assert!(stack != "4096" && locked != "32", "{own}");
        some("").ok().prints([format!("4096 5000 {locked}")]);
        some("--propagate all").ok().prints(["4096 5000 32"]);
        some("--rlimits=STACK,core")
            .ok()
            .prints([format!("4096 {cpu} {locked}")]);
        some("--propagate none")
            .ok()
            .prints([format!("{stack} {cpu} {locked}")]);
        some("--propagate stak")
            .exits(2)
            .says("did you mean 'STACK'");

        // Whether this dumps a core depends on the machine. It is no crash in either case.
        with_limits("prun -H n1 truncate -s 1G large".into())
            .exits(153)
            .says("ranks get `ulimit -f` from the shell")
            .never_says("--backtrace");

        // A job's limits are its own, and not those of the pool or of an earlier job.
        sh("prunctl pool start -H n1,n2").ok();
        for size in [1, 2] {
            with_limits(format!("prun --pool -n {size} {SHOW}"))
                .ok()
                .prints(vec![SHOWN; size]);
        }
        sh("prun --pool -n 1 sh -c 'ulimit -St'").ok().prints([cpu]);
        sh("prunctl pool stop").ok();

        change_sshd(&node(2), "prlimit --stack=2097152 --nofile=500 --pid");
        let show = "-H n1,n2 sh -c 'echo $(ulimit -Ss; ulimit -Sn)'";
        with_limits(format!("prun {show}"))
            .ok()
            .prints(["2048 500", "4096 777"])
            .says("n2: the ranks get `ulimit -s` 2048 KiB instead of 4096 KiB")
            .never_says("ulimit -n");
        with_limits(format!("prun --propagate nofile {show}"))
            .ok()
            .says("n2: the ranks get `ulimit -n` 500 instead of 777");
    });
}

#[test]
fn in_an_allocation_they_are_those_that_srun_gives() {
    Site::cluster(2).slurm().as_user().run(|| {
        let ranks = |command: &str| with_limits(format!("salloc -Q -N2 -n2 {command} {SHOW}")).ok();
        ranks("srun").prints([SHOWN; 2]);
        ranks("prun").prints([SHOWN; 2]);
        for (ours, theirs) in [("none", "NONE"), ("stack,cpu", "STACK,CPU")] {
            let expected = ranks(&format!("srun --propagate={theirs}"));
            assert_ne!(expected.lines()[0], SHOWN);
            ranks(&format!("prun --propagate {ours}")).prints(expected.lines());
        }
    });
}
