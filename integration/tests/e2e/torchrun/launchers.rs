//! One launcher on each node, as torchrun is started.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use prun_integration::*;

use super::{PLACE, path_with_torch};

const C10D: &str = "--rdzv-backend c10d --rdzv-endpoint n1 --rdzv-id job";

/// Starts a launcher on a node, in this folder. Its ranks run the file `worker`.
fn launch(number: usize, options: &str) -> Running {
    let line = format!("cd $PWD; exec $(command -v prun) {options} --no-python sh worker");
    sh(format!("exec ssh n{number} \"{line}\"")).spawn()
}

#[test]
fn static_launchers_give_the_variables_of_the_real_torchrun() {
    Site::cluster(2).as_user().run(|| {
        let Some(path) = path_with_torch() else {
            return;
        };
        // No library may take one node's ranks for the whole job.
        let names = "RANK|LOCAL_|GROUP_|ROLE_|WORLD_|MASTER_|TORCHELASTIC_R|PMI|OMPI_COMM|MPI_|OWN";
        write(
            "worker",
            format!("echo $(env | grep -E '^({names})' | sort)"),
        );
        let [theirs, ours] = ["torchrun", "prun"].map(|launcher| {
            let jobs = [(1, 1, "2 --role a"), (2, 0, "1 --role b")].map(|(node, rank, ranks)| {
                sh(format!(
                    "PATH={path}; ssh n{node} \"cd $PWD; OWN=n{node} $(command -v {launcher}) \
                    --nnodes=2 --node_rank={rank} --master_addr=n2 --master_port=1234 \
                    --nproc_per_node {ranks} --no-python sh worker\""
                ))
                .deadline(120)
                .spawn()
            });
            jobs.map(|job| job.wait().exits(0).lines().join("\n"))
        });
        assert_eq!(ours, theirs);
        assert!(
            ours[0].contains("OWN=n1 RANK=2 ROLE_NAME=a ROLE_RANK=1"),
            "{ours:?}"
        );
    });
}

#[test]
fn a_failure_restarts_every_node_and_ends_each_with_its_status() {
    Site::cluster(2).as_user().run(|| {
        let before = Inventory::take();
        write(
            "worker",
            "run=$TORCHELASTIC_RESTART_COUNT; echo $run; touch up.$RANK.$run
            [ $RANK = 1 ] || exec sleep 600
            until [ -e up.0.$run ]; do sleep 0.02; done; exit 7",
        );
        let options = format!("{C10D} --nnodes 2 --max-restarts 1 -l");
        let [second, first] = [2, 1].map(|node| launch(node, &options));
        (first.wait().exits(7).prints(["[0] 0", "[0] 1"]))
            .says("prun: rank 1 on n2 failed with status 7; restart 1 of 1\n")
            .never_says("SIGTERM");
        (second.wait().exits(7).prints(["[1] 0", "[1] 1"])).says("prun: rank 1 on n2 (pid");
        before.restored();
    });
}

#[test]
fn a_job_grows_when_a_node_comes_and_a_spare_takes_over_when_one_leaves() {
    Site::cluster(3).as_user().run(|| {
        write(
            "worker",
            format!("{PLACE}; [ $PRUN_RESTART_COUNT = 1 ] || exec sleep 600"),
        );
        let options =
            format!("{C10D} --nnodes 1:2 --max-restarts 1 --rdzv-conf last_call_timeout=0");
        let mut first = launch(1, &options);
        first.await_lines(1);
        let mut second = launch(2, &options);
        second.await_lines(1);
        first.await_lines(2);
        let mut spare = launch(3, &options);
        spare.until("it waits", |it| it.stderr.contains("waits for a place"));
        let is_launcher = |it: &Process| it.command.contains("--rdzv-id");
        node(2)
            .processes()
            .into_iter()
            .filter(is_launcher)
            .for_each(|it| it.signal("TERM"));
        second.wait().exits(143);
        (first
            .wait()
            .exits(0)
            .prints(["0/1 0/1 0/1", "0/2 0/2 0/1", "0/2 0/2 0/1"]))
        .says("to take in further nodes")
        .says("the launcher on n2 has left the job; restart 1 of 1\n");
        spare.wait().exits(0).prints(["1/2 1/2 0/1"]);
    });
}

#[test]
fn launchers_that_lose_each_other_end_their_ranks() {
    Site::cluster(2).as_user().run(|| {
        write("worker", "echo; exec sleep 600");
        let options = format!("{C10D} --nnodes 2 --rdzv-conf keep_alive_interval=1");
        let mut jobs = [1, 2].map(|node| launch(node, &options));
        jobs.iter_mut().for_each(|job| drop(job.await_lines(1)));
        node(2).filter("ip saddr 10.77.0.1 drop");
        let [first, second] = jobs.map(|job| job.wait().exits(125));
        first.says("prun: the launcher on n2 is lost");
        second.says("prun: lost the launcher at n1:29400");
        assert!(
            !Process::all()
                .iter()
                .any(|it| it.command.starts_with("sleep 600"))
        );
    });
}

#[test]
fn a_launcher_that_waits_for_others_acts_on_signals_at_once() {
    Site::isolated().run(|| {
        let before = Inventory::take();
        write("worker", PLACE);
        let start = |options: &str| {
            sh(format!(
                "exec prun --nnodes 2 {options} --no-python sh worker"
            ))
            .spawn()
        };
        let await_port = || {
            eventually("it listens", || {
                TcpStream::connect("127.0.0.1:29500").is_ok()
            });
        };
        for (signal, status) in [("TERM", 143), ("USR1", 138)] {
            let job = start("--signals-to-handle SIGUSR1 --report report");
            await_port();
            job.signal(signal);
            job.wait().exits(status).says("waited for the others");
            assert!(read("report").contains(&status.to_string()));
        }
        before.restored();
    });
}

#[test]
fn notes_of_a_coordinator_do_not_pile_up_while_ranks_run() {
    Site::isolated().run(|| {
        let frame = |body: &[u8]| [&[0xA7][..], &(body.len() as u32).to_le_bytes(), body].concat();
        // One message starts rank 1 of 2, and the other is a note of 8 KiB.
        let start = frame(&[3, 1, 2, 1, 2, 1, 2, 0, 0, 0, 99]);
        let note = frame(&[&[2, 0x80, 0x40][..], &[b'x'; 8192]].concat());
        let coordinator = TcpListener::bind("127.0.0.1:29500").unwrap();
        coordinator.set_nonblocking(true).unwrap();
        write("worker", "echo $RANK; exec sleep 600");
        let mut job = sh("exec prun --nnodes 2 --node-rank 1 --no-python sh worker").spawn();
        let mut link = None;
        eventually("it calls", || {
            link = coordinator.accept().ok();
            link.is_some()
        });
        let (mut link, _) = link.unwrap();
        link.write_all(&start).unwrap();
        job.await_lines(1);
        link.set_write_timeout(Some(Duration::from_millis(500)))
            .unwrap();
        let is_held_up = (0..16_384).any(|_| link.write_all(&note).is_err());
        assert!(is_held_up, "the launcher has taken 128 MiB");
        job.signal("TERM");
        job.wait().exits(143).prints(["1"]);
    });
}

#[test]
fn wrong_callers_are_refused_and_hold_nobody_up() {
    Site::cluster(2).as_user().run(|| {
        write("worker", PLACE);
        let base = "--nnodes 2 --master-addr n1";
        let first = launch(1, &format!("{base} --node-rank 0"));
        eventually("it listens", || TcpStream::connect("n1:29500").is_ok());
        // These are silence, another protocol, and a message of a gigabyte.
        let huge = [&[0xA7, 0, 0, 0, 0x40][..], &[0; 40_000]].concat();
        let _open = [&b""[..], b"GET / HTTP/1.1\r\n\r\n", &huge].map(|bytes| {
            let mut stream = TcpStream::connect("n1:29500").unwrap();
            let _ = stream.write_all(bytes);
            stream
        });
        for (node, options, status, why) in [
            (
                2,
                "--node-rank 1 --rdzv-id other",
                2,
                "a job with another --rdzv-id",
            ),
            (2, "--node-rank 1 --nnodes 3", 2, "--nnodes 2:2"),
            (1, "--node-rank 0", 125, "cannot listen at n1:29500"),
            (
                2,
                "--node-rank 1 --master-port 9 --rdzv-conf timeout=0.2",
                125,
                "cannot reach",
            ),
            (
                2,
                "--rdzv-conf timeout=0.2",
                125,
                "only 1 of 2 launchers at n1:29500",
            ),
            (2, "--timeout 0.5", 124, "timeout"),
        ] {
            let job = launch(node, &format!("{base} {options}"));
            job.wait().exits(status).says(why).prints([""; 0]);
        }
        let second = launch(2, &format!("{base} --node-rank 1"));
        first.wait().exits(0).prints(["0/2 0/2 0/1"]);
        second.wait().exits(0).prints(["1/2 1/2 0/1"]).quiet();
    });
}

#[test]
fn under_slurm_srun_starts_a_launcher_on_each_node_or_one_prun_starts_all() {
    Site::cluster(2).slurm().as_user().run(|| {
        write("worker", PLACE);
        let places = ["0/4 0/2 0/2", "1/4 0/2 1/2", "2/4 1/2 0/2", "3/4 1/2 1/2"];
        for line in [
            format!("srun prun --nnodes 2 {C10D}"),
            "srun prun --nnodes 2".into(),
            "prun --nnodes 2".into(),
            "prun --torch".into(),
            "prun --standalone".into(),
        ] {
            let script = format!("{line} --nproc-per-node 2 --no-python sh worker");
            let job = sh(format!("salloc -Q -N 2 --ntasks-per-node 1 -c 2 {script}")).ok();
            match line.contains("standalone") {
                true => job.prints(["0/2 0/1 0/2", "1/2 0/1 1/2"]),
                false => job.prints(places),
            };
        }
    });
}
