//! A job in a pool runs as it would without one.

use prun_integration::{Mpi, built, eventually, node, pmix_program, read, sh, write};

use super::{in_pool, status};
use crate::jobs::{hello_lines, installed};

/// A job on one other host, on this host, and on both.
const PLACES: [&str; 3] = ["-H n1 -n 2", "-H head -n 2", "-H n1:1,head:1"];

#[test]
fn a_job_has_its_launchers_directory_variables_input_signals_and_status() {
    in_pool(1, "-H n1:2,head:2", || {
        sh("mkdir sub").ok();
        for place in PLACES {
            let prun = format!("prun --pool {place}");
            let script = r#"sh -c 'echo "${PWD##*/} $WORD $PRUN_RANK/$PRUN_SIZE $(cat)"'"#;
            sh(format!("cd sub; echo fed | WORD='a b' {prun} {script}"))
                .ok()
                .prints(["sub a b 0/2 fed", "sub a b 1/2 "])
                .quiet();
            sh(format!("{prun} sh -c 'exit $((PRUN_RANK * 7))'"))
                .exits(7)
                .says("rank 1 on");
            sh(format!("{prun} no-such-program")).exits(127);
            sh(format!("{prun} --timeout 0.1 sleep 600")).exits(124);

            let script = "trap 'echo usr1' USR1; trap 'echo term; exit' TERM; echo; while :; do sleep 0.02; done";
            let mut job = sh(format!("exec {prun} sh -c \"{script}\"")).spawn();
            job.await_lines(2);
            job.signal("USR1");
            job.await_lines(4);
            job.signal("TERM");
            job.wait()
                .exits(143)
                .prints(["", "", "usr1", "usr1", "term", "term"]);
        }
        write("lines", "one\ntwo\n");
        sh("{ prun --pool -H head -n 1 sh -c 'read line'; cat; } <lines")
            .ok()
            .prints(["two"]);
        assert_eq!(node(1).logins(), ["head"]);
        assert_eq!(status()["jobs_ended"], 16);
    });
}

#[test]
fn bulk_data_passes_unchanged_and_a_stalled_reader_holds_up_no_other_job() {
    in_pool(2, "-H n1:2,n2:2", || {
        let _stalled =
            sh("prun --pool -H n1 -n 1 sh -c 'touch began; exec yes' | sleep 600").spawn();
        eventually("the writer runs", || std::fs::exists("began").unwrap());
        sh("head -c 3000000 /dev/urandom >data
            prun --pool -H n1 -n 1 cat <data | cmp - data
            prun --pool -H n1:1,n2:1 cat <data | cmp - data
            cp /bin/echo program
            prun --pool -H n2 -n 1 --preload-binary ./program copied")
        .ok()
        .prints(["copied"]);
        let torch = sh("prun --pool -n 1 --torch printenv MASTER_PORT").ok();
        assert!(torch.stdout.trim().parse::<u16>().is_ok());
    });
}

#[test]
fn preloading_spares_the_files_beside_its_own() {
    in_pool(1, "-H n1:2", || {
        // A daemon numbers its agents' folders, and these names must not follow from that.
        sh(
            "echo new >data; mkdir sub; echo one >sub/data.1; echo two >sub/data.2
            prun --pool -n 1 --wdir sub --preload-files data cat data; ls sub; cat sub/*",
        )
        .ok()
        .prints(["new", "data.1", "data.2", "one", "two"]);
    });
}

#[test]
fn mpi_and_pmix_jobs_wire_up_one_after_another() {
    in_pool(2, "-H n1:2,n2:2", || {
        if let Some(exchange) = pmix_program("pmix_exchange") {
            for ranks in [2, 4, 2] {
                let job = sh(format!("prun --pool -n {ranks} {exchange}")).ok();
                job.prints([format!("exchanged among {ranks}")]);
            }
        }
        for mpi in installed([Mpi::Ompi5, Mpi::Mpich5]) {
            let hello = mpi.program("hello");
            let job = sh(format!("prun --pool -N 1 {hello}")).envs(mpi.env()).ok();
            job.prints(hello_lines(&[1, 1]));
        }
    });
}

#[test]
fn pools_are_told_apart_by_name_allocation_host_and_owner() {
    in_pool(2, "-H n1:2", || {
        write("nodes", "n2\n");
        let pbs = "export PBS_JOBID=7.server PBS_NODEFILE=$PWD/nodes";
        sh(format!("{pbs}; prunctl pool start; prun --pool hostname"))
            .ok()
            .prints(["the pool pbs-7.server is up, with 1 slot on 1 host", "n2"]);
        sh("prun --pool -n 1 hostname; prun --pool-name pbs-7.server hostname")
            .ok()
            .prints(["n1", "n2"]);
        sh("prun --pool-name other true")
            .exits(125)
            .says("the pool other is not running")
            .says("default, pbs-7.server");
        sh("prunctl pool start -H n2")
            .exits(125)
            .says("prunctl: the pool")
            .says("running already")
            .never_says("waiting");
        sh("prunctl pool start --name a/b")
            .exits(2)
            .says("cannot be the name");
        sh("prun --pool --fanout 2 -n 1 true")
            .ok()
            .says("--fanout has no effect");

        // The nodes share the home folder and $TMPDIR with the head.
        sh(format!("ssh n2 {} pool status", built("prunctl"))).exits(1);
        sh("prun --pool true")
            .as_root()
            .exits(125)
            .says("is not running");
        // Another user who calls the socket by its name is hung up on.
        use std::os::{linux::net::SocketAddrExt, unix::net};
        let sockets = read("/proc/net/unix");
        let mut names = sockets.lines().filter_map(|line| line.split(" @").nth(1));
        let name = names.find(|name| name.ends_with("/pool/default")).unwrap();
        let address = net::SocketAddr::from_abstract_name(name).unwrap();
        let mut stream = net::UnixStream::connect_addr(&address).unwrap();
        stream
            .set_read_timeout(Some(std::time::Duration::from_secs(30)))
            .unwrap();
        assert_eq!(std::io::Read::read(&mut stream, &mut [0]).unwrap(), 0);
    });
}

#[test]
fn the_library_starts_a_pool_and_keeps_it_busy() {
    in_pool(2, "--name beside", || {
        let example = built("examples/pool");
        sh(format!(
            "{example} n1:2,n2:2 20 sh -c 'exit $((TASK == 13))'"
        ))
        .exits(1)
        .prints(["task 13: status 1", "19 of 20 tasks succeeded"]);
        assert!(!sh("prunctl pool status --all").ok().stdout.contains("n1"));
    });
}
