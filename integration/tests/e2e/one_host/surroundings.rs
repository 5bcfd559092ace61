//! Jobs among other jobs, and on hosts that are set up oddly.

use std::net::UdpSocket;

use prun_integration::{Inventory, Mpi, Site, built, cmd, pmix_program, sh, write};

use crate::jobs::{IDLE, hello_lines, installed, prun, ranks};

#[test]
fn a_prun_started_by_a_rank_is_a_new_job() {
    Site::isolated().run(|| {
        let before = Inventory::take();
        for mpi in Mpi::installed() {
            let inner = format!("[ $PRUN_RANK != 2 ] || prun -n 2 {}", mpi.program("hello"));
            prun("-n 3 sh -c")
                .arg(inner)
                .envs(mpi.env())
                .ok()
                .prints(hello_lines(&[2; 2]));
        }
        prun("-n 2 prun -n 3 printenv PRUN_SIZE")
            .ok()
            .prints(["3"; 6]);
        prun("-n 1 prun -n 1 prun -n 2 sh -c")
            .arg("exit 5")
            .exits(5);
        before.restored();

        let mut job = prun("-n 2 prun -n 2 sh -c").arg(IDLE).spawn();
        job.await_lines(4);
        job.signal("KILL");
        before.restored();
    });
}

#[test]
fn jobs_that_start_together_stay_apart() {
    Site::isolated().run(|| {
        let Some(exchange) = pmix_program("pmix_exchange") else {
            return;
        };
        let before = Inventory::take();
        let mut jobs = Vec::new();
        for size in (1..=4).cycle().take(16) {
            let job = prun(&format!("-n {size}")).arg(&exchange);
            jobs.push((job, vec![format!("exchanged among {size}")]));
        }
        for mpi in Mpi::installed() {
            for size in [1, 2] {
                let job = prun(&format!("-n {size}"))
                    .arg(mpi.program("hello"))
                    .envs(mpi.env());
                jobs.push((job, hello_lines(&vec![size; size])));
            }
        }
        let started: Vec<_> = jobs
            .into_iter()
            .map(|(job, lines)| (job.spawn(), lines))
            .collect();
        for (job, lines) in started {
            job.wait().exits(0).prints(lines);
        }
        before.restored();
    });
}

/// As in containers that share a temporary folder and `/dev/shm`.
#[test]
fn jobs_with_the_same_process_ids_stay_apart() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Ompi5]) {
            let contained = |program| {
                let unshare = ["--pid", "--fork", "--kill-child", "--mount-proc"];
                cmd("unshare")
                    .args(unshare)
                    .args(["prun", "-n", "2"])
                    .arg(mpi.program(program))
            };
            let empty = Inventory::take();
            let mut first = contained("mpi_idle").spawn();
            first.await_lines(2);
            let its_own = empty.additions();
            contained("hello").ok().prints(hello_lines(&[2; 2]));
            assert_eq!(empty.additions(), its_own);
        }
    });
}

#[test]
fn any_tmpdir_will_do() {
    Site::isolated().as_user().run(|| {
        let Some(exchange) = pmix_program("pmix_exchange") else {
            return;
        };
        let here = std::env::current_dir().unwrap().display().to_string();
        let long = format!("{here}/{}", ["a-long-folder-name"; 12].join("/"));
        let odd = format!("{here}/it's a, \"b\":c;$x é");
        cmd("mkdir").args(["-p", &long, &odd, "relative"]).ok();
        write("read-only/file", "");
        let hello = Mpi::Ompi4.have().then(|| Mpi::Ompi4.program("hello"));
        for tmpdir in [
            &long,
            &odd,
            "relative",
            "",
            "/no/such/folder",
            "read-only",
            "read-only/file",
        ] {
            println!("TMPDIR={tmpdir}");
            let job = |program| {
                prun("-n 2 --wdir /")
                    .arg(program)
                    .env("TMPDIR", tmpdir)
                    .ok()
            };
            job(&exchange).prints(["exchanged among 2"]);
            if let Some(hello) = &hello {
                job(hello).prints(hello_lines(&[2; 2]));
            }
        }
        cmd("find")
            .args([&long, &odd, "relative", "-mindepth", "1"])
            .ok()
            .prints([""; 0]);
    });
}

#[test]
fn tmpdir_is_used_only_for_libpmix_and_privately() {
    Site::isolated().run(|| {
        let modes = "find $TMPDIR -maxdepth 1 -name 'prun.*' -printf '%m\\n'";
        ranks("-n 1", modes).ok().prints([""; 0]);
        if let Some(exchange) = pmix_program("pmix_exchange") {
            ranks("-n 1", &format!("{exchange}; {modes}"))
                .ok()
                .prints(["exchanged among 1", "700"]);
        }
    });
}

#[test]
fn a_job_needs_only_loopback_and_looks_up_no_name() {
    Site::isolated().options(["--loopback"]).run(|| {
        // A name server that never answers, and a host name that only it could know.
        let name_server = UdpSocket::bind("127.0.0.1:53").unwrap();
        name_server.set_nonblocking(true).unwrap();
        write(
            "resolv.conf",
            "nameserver 127.0.0.1\noptions timeout:1 attempts:1\n",
        );
        sh("mount --bind resolv.conf /etc/resolv.conf; hostname unlisted").ok();

        prun("-n 2 true").ok().quiet();
        prun("-H localhost:1,unlisted:1 true").ok().quiet();
        if let Some(exchange) = pmix_program("pmix_exchange") {
            prun("-n 2")
                .arg(exchange)
                .ok()
                .prints(["exchanged among 2"]);
        }
        assert!(
            name_server.recv(&mut [0; 512]).is_err(),
            "a name was looked up"
        );

        // The MPI libraries make look-ups of their own, which now fail at once.
        drop(name_server);
        for mpi in Mpi::installed() {
            prun("-n 2")
                .arg(mpi.program("hello"))
                .envs(mpi.env())
                .ok()
                .prints(hello_lines(&[2; 2]));
        }
    });
}

#[test]
fn a_job_needs_no_variables_home_or_account() {
    Site::isolated().run(|| {
        let Some(exchange) = pmix_program("pmix_exchange") else {
            return;
        };
        let job = format!("{} -n 2 {exchange}", built("prun"));
        for start in [
            "env -i",
            "HOME=/no/such/folder setpriv --reuid 54321 --regid 54321 --clear-groups",
        ] {
            sh(format!("{start} {job}"))
                .ok()
                .prints(["exchanged among 2"]);
        }
    });
}

#[test]
fn a_deleted_working_folder_is_refused() {
    Site::isolated().run(|| {
        sh("mkdir gone; cd gone; rmdir ../gone; prun -n 1 true")
            .exits(2)
            .says("working directory");
    });
}
