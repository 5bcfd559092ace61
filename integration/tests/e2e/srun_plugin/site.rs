//! The plugin among a site's other steps and users.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

use prun_integration::{
    Mpi, Process, built, checkout, cmd, have_command, node, pmix_program, read, sh, write,
};

use super::{Allocation, named, plug_in, with_plugin};
use crate::jobs::hello_lines;

#[test]
fn as_the_default_it_serves_all_steps_but_those_that_opt_out() {
    with_plugin(2, || {
        let job = Allocation::new(2);
        write(
            "served",
            "#!/bin/sh\necho ${PRUN_SIZE:-no}${PMI_PORT:+ served} $(pgrep -x prun-root | wc -l)\n",
        );
        let check = |srun: &str, expected: &str| {
            drop(
                job.sh(format!("{srun} -N1 -n1 ./served --mpi=x"))
                    .ok()
                    .prints([expected]),
            )
        };
        check("srun", "no 0");
        plug_in("default");
        check("srun", "1 served 1");
        for srun in [
            "srun --no-prun",
            "srun --mpi=pmi2",
            "srun --mpi none",
            "SLURM_MPI_TYPE=pmi2 srun",
        ] {
            check(srun, "no 0");
        }
        check("srun --mpi=pmi2 --prun", "1 served 1");

        // A task's own srun is a new job, or none; never a part of the old.
        check("srun -N1 -n1 srun --no-prun", "no 1");
        let Some(exchange) = pmix_program("pmix_exchange") else {
            return;
        };
        for inner in ["srun", "srun --mpi=pmix"] {
            job.sh(format!(
                "srun -N2 -n2 sh -c '[ $PRUN_RANK = 1 ] || {inner} -N2 -n3 {exchange}'"
            ))
            .ok()
            .prints(["exchanged among 3"]);
        }
        drop(job);

        // Launchers whose daemons are a step.
        write(
            "batch",
            format!("#!/bin/sh -e\nsrun -n2 {exchange}\nprun -n 3 {exchange}\n"),
        );
        sh("salloc -N2 -n4 --ntasks-per-node=2 ./batch")
            .ok()
            .prints(["exchanged among 2", "exchanged among 3"]);
        let mpi = Mpi::Mpich5;
        if mpi.have() {
            sh(format!(
                "salloc -N2 -n2 {} {}",
                mpi.launcher(),
                mpi.program("hello")
            ))
            .ok()
            .prints(hello_lines(&[1, 1]));
        }
    });
}

#[test]
fn strangers_cannot_join_delay_or_end_a_step_and_no_secret_shows() {
    with_plugin(2, || {
        let job = Allocation::new(2);
        // srun's prolog runs when the root listens and no agent has called.
        write(
            "prolog",
            "#!/bin/sh\necho $SLURM_PRUN_TICKET >t; mv t ticket; until [ -e go ]; do sleep 0.02; done\n",
        );
        write(
            "task",
            format!(
                "#!/bin/sh\nenv; until [ -e end ]; do sleep 0.02; done; exec {}\n",
                built("examples/allreduce")
            ),
        );
        // Later releases of Slurm let only root ask for slurmd's messages.
        let debug = "$(srun --version | grep -q ' 22\\.' && echo --slurmd-debug=verbose)";
        let mut step = job
            .sh(format!(
                "srun -vvvvv {debug} --prun --prolog=$PWD/prolog -N2 -n2 ./task"
            ))
            .spawn();
        step.until("the prolog runs", |_| {
            std::path::Path::new("ticket").exists()
        });
        let ticket = read("ticket");
        let [alarm_port, word, port, secret] = ticket.split_whitespace().collect::<Vec<_>>()[..]
        else {
            panic!("not a ticket: {ticket}");
        };
        let connect = || TcpStream::connect(format!("head:{port}")).unwrap();
        let _silent: Vec<_> = (0..20).map(|_| connect()).collect();
        let (mut guesser, mut answer) = (connect(), Vec::new());
        guesser
            .set_read_timeout(Some(Duration::from_secs(30)))
            .unwrap();
        guesser.write_all(&[7; 48]).unwrap();
        guesser.read_to_end(&mut answer).expect("the root hangs up");
        assert!(answer.len() <= 48, "it was sent more than a challenge");
        let false_alarm = format!("{}n1: all is lost", "0".repeat(word.len()));
        UdpSocket::bind("head:0")
            .unwrap()
            .send_to(false_alarm.as_bytes(), format!("head:{alarm_port}"))
            .unwrap();

        write("go", "");
        step.until("both tasks run", |so_far| {
            so_far.stdout.matches("PRUN_SIZE=2").count() == 2
        });
        let agents = named("prun-agent", Process::all());
        assert_eq!(agents.len(), 2);
        for agent in agents {
            let status = read(format!("/proc/{}/status", agent.pid));
            assert!(
                status.contains("Uid:\t7700\t7700\t7700\t7700")
                    && status.contains("CapPrm:\t0000000000000000"),
                "{status}"
            );
        }
        for number in [1, 2] {
            let folder = node(number).administer("stat -c '%a %U' /dev/shm/prun.*");
            assert_eq!(folder, "700 user\n");
        }
        let arguments: String = Process::all()
            .into_iter()
            .map(|process| process.command)
            .collect();
        write("end", "");
        let ended = step.wait().exits(0);
        assert!(ended.stdout.contains("Hello from 2 ranks"), "{ended}");
        let logs = sh("cat /run/cluster/log/*; find /run/cluster/state -type f -exec cat {} +")
            .as_root()
            .ok()
            .stdout;
        for shown in [arguments, logs, ended.stdout, ended.stderr] {
            assert!(!shown.contains(secret) && !shown.contains(word), "{shown}");
        }
    });
}

#[test]
fn the_build_follows_the_installed_headers() {
    if !have_command("rustc") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("build");
    cmd("rustc")
        .arg("--edition=2024")
        .arg(format!("{}/launcher/spank/build.rs", checkout()))
        .arg("-o")
        .arg(&script)
        .ok();
    let build = || {
        cmd(&script)
            .env("SLURM_INCLUDE_DIR", folder.path())
            .env("OUT_DIR", folder.path())
            .ok()
            .stdout
    };
    let without = build();
    assert!(
        without.contains("warning=the srun plugin is left out") && !without.contains("cfg=slurm"),
        "{without}"
    );
    write(
        folder.path().join("slurm/slurm_version.h"),
        "#define SLURM_VERSION_NUMBER\t0x180b05\n",
    );
    assert!(build().contains(&format!("SLURM_VERSION_NUMBER={}\n", 0x18_0b05)));
}
