//! Jobs of one prun: torchrun's line on one node, and `--torch` on several.

use prun_integration::*;

use super::{PLACE, path_with_torch};
use crate::jobs::{prun, ranks};

/// Prints the variables that torchrun sets alike in every job, and fails once.
const WORKER: &str = r#"
env | grep -E '^(RANK|LOCAL_|GROUP_|ROLE_|WORLD_|MASTER_|TORCH|CUDA_VIS)' |
    grep -v AGENT_STORE | sed -E 's,=.*/job_[^/]*/,=,' | sort
echo "arguments $*"
echo "error a,b of $RANK" >&2
echo "plain" >&2
touch done.$RANK.$TORCHELASTIC_RESTART_COUNT
[ $RANK$TORCHELASTIC_RESTART_COUNT = 00 ] || exit 0
until [ -e done.1.0 ] && [ -e done.2.0 ]; do sleep 0.02; done
exit 1
"#;

#[test]
fn variables_output_and_logs_are_those_of_the_real_torchrun() {
    Site::isolated().run(|| {
        let Some(path) = path_with_torch() else {
            return;
        };
        write("worker", WORKER);
        let line = "--nproc_per_node=3 --max_restarts 1 --rdzv-id job --role trainer \
            --master_addr 127.0.0.1 --master-port 29123 --log-dir logs -r 0:1 -t 1:3,2:2 \
            --local-ranks-filter 0,1 --duplicate-stderr-filters 'a,,b,none' --virtual-local-rank \
            --signals-to-handle SIGTERM,SIGUSR1 --no-python sh ../worker '${local_rank}' : -n";
        let [theirs, ours] = ["torchrun", "prun"].map(|launcher| {
            let job = sh(format!(
                "mkdir {launcher}; cd {launcher}
                PATH={path} CUDA_VISIBLE_DEVICES=5,6,7 {launcher} {line} 2>errors
                grep -E 'plain$|error a,b of .$' errors | grep -v '^  |'
                cd logs/job_*; find . | sed 's/^/file /'; grep -r '' ."
            ));
            job.deadline(120).ok().lines().join("\n")
        });
        assert_eq!(ours, theirs);
        for wanted in [
            "[trainer1]:CUDA_VISIBLE_DEVICES=6",
            "[trainer1]:arguments 1 : -n",
            "./attempt_1/0/stdout.log:TORCHELASTIC_ERROR_FILE=attempt_1/0/error.json",
            "./attempt_0/filtered_stderr.log:[trainer1]:error a,b of 1",
        ] {
            assert!(ours.contains(wanted), "{wanted} is not in {ours}");
        }
    });
}

#[test]
fn scripts_and_modules_run_through_python() {
    Site::isolated().run(|| {
        let before = Inventory::take();
        write(
            "train.py",
            "import os, sys\nprint(os.environ['RANK'], *sys.argv[1:])\n",
        );
        prun("--standalone --nproc-per-node 2 train.py -n 1")
            .ok()
            .prints(["0 -n 1", "1 -n 1"]);
        prun("--nproc_per_node=2 -m train").ok().prints(["0", "1"]);
        prun("train.py")
            .env("PET_NPROC_PER_NODE", "2")
            .ok()
            .prints(["0", "1"]);
        prun("train.py")
            .ok()
            .prints(["0"])
            .says("one Python process on each node");
        prun("--torch -n 1 train.py").ok().prints(["0"]).quiet();
        let slots = prun("hostname").ok().lines().len();
        write("agent.py", "echo $PRUN_SIZE");
        let job = prun("--exec-agent sh agent.py").ok().quiet();
        job.prints(vec![slots.to_string(); slots]);
        // Files on some shares are all executable.
        sh("chmod +x train.py; prun --torch -n 1 train.py")
            .ok()
            .prints(["0"]);
        write("own.py", "#!/bin/sh\necho itself\n");
        sh("chmod +x own.py; prun --torch -n 1 own.py")
            .ok()
            .prints(["itself"]);
        let cpus = sh("nproc").ok().stdout;
        for count in ["cpu", "auto"] {
            let job = prun(&format!("--nproc-per-node {count} train.py")).ok();
            assert_eq!(job.lines().len().to_string(), cpus.trim());
        }
        prun("--nproc-per-node gpu train.py").exits(2).says("GPU");
        for count in ["gpu", "auto"] {
            let options = format!("--nproc-per-node {count} --no-python");
            let job = ranks(&options, "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES");
            let job = job.env("CUDA_VISIBLE_DEVICES", "4,5,6").ok();
            job.prints(["0 4,5,6", "1 4,5,6", "2 4,5,6"]);
        }
        ranks("--standalone --no-python", "exit 3").exits(3);
        before.restored();
    });
}

#[test]
fn a_signal_to_handle_reaches_the_ranks_and_ends_the_job() {
    Site::isolated().run(|| {
        let script = "trap 'echo saved; exit' USR1; echo up; while :; do sleep 0.05; done";
        let options = "--signals-to-handle SIGTERM,SIGUSR1 --max-restarts 3 --no-python";
        let mut job = ranks(options, script).spawn();
        job.await_lines(1);
        job.signal("USR1");
        job.wait().exits(138).prints(["saved", "up"]);
    });
}

#[test]
fn nodes_are_numbered_and_exported_values_stand() {
    Site::cluster(2).as_user().run(|| {
        let places = ["0/3 0/2 0/2", "1/3 0/2 1/2", "2/3 1/2 0/1"];
        ranks("--torch -H n2:2,n1", PLACE).ok().prints(places);
        let places = ["0/4 0/2 0/2", "1/4 0/2 1/2", "2/4 1/2 0/2", "3/4 1/2 1/2"];
        ranks("--nproc-per-node 2 -H n2,n1 --no-python", PLACE)
            .ok()
            .prints(places);
        let store = |address: &str| {
            let job = ranks("--torch -H n2,n1", "echo $MASTER_ADDR:$MASTER_PORT");
            job.envs([("MASTER_ADDR", address), ("MASTER_PORT", "4321")])
        };
        store("n2").ok().prints(["n2:4321"; 2]).quiet();
        for stale in ["localhost", "n1", "n22"] {
            store(stale)
                .ok()
                .prints(["10.77.0.2:4321"; 2])
                .says("is replaced by 10.77.0.2");
        }
        store("n2")
            .env("MASTER_PORT", "http")
            .exits(2)
            .says("MASTER_PORT=http");
        let threads = prun("--torch -H n1 printenv OMP_NUM_THREADS");
        threads.env("OMP_NUM_THREADS", "500").ok().prints(["500"]);
        // The port of an enclosing job is in use.
        let inner = "[ $(prun --torch -n 1 printenv MASTER_PORT) != $MASTER_PORT ]";
        ranks("--torch -n 1", inner).ok();
    });
}

#[test]
fn the_first_recorded_exception_is_blamed_though_its_rank_ends_last() {
    Site::cluster(2).as_user().run(|| {
        let script = r#"record() { echo "{\"message\": \"$1\"}" >$TORCHELASTIC_ERROR_FILE; }
            if [ $RANK = 1 ]; then record 'KeyError: cause'; touch raised; exec sleep 600; fi
            until [ -e raised ]; do sleep 0.02; done
            until touch now; [ now -nt raised ]; do :; done
            record 'RuntimeError: Connection closed by peer'; exit 1"#;
        ranks("--torch -H n1,n2 --log-dir logs", script)
            .exits(1)
            .says("prun: rank 1 on n2")
            .says("raised KeyError: cause")
            .never_says("Connection closed");
        sh("grep -l cause logs/none_*_1/attempt_0/0/error.json").ok();
    });
}
