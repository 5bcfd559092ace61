//! The agents' TCP ports.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use prun_integration::{Running, eventually, head, node, sh, write};

use super::on_slurm;

/// The agent of n2 is held back until the file `go` exists, so that of n1 listens, at this address,
/// while the head waits.
fn job_with_uncalled_agent() -> (Running, String) {
    write(
        "prefix/bin/prun",
        "#!/bin/sh\n[ $SLURMD_NODENAME = n1 ] || until [ -e \"$SLURM_SUBMIT_DIR/go\" ]; do sleep 0.05; done\nexec prun \"$@\"\n",
    );
    sh("chmod -R a+rx prefix").as_root().ok();
    let job = sh("salloc -Q -N2 prun --prefix $PWD/prefix hostname").spawn();
    let address = || {
        let sockets = node(1).administer("ss -Hltnp");
        let agent = sockets.lines().find(|line| line.contains("prun-agent"))?;
        Some(agent.split_whitespace().nth(3)?.to_owned())
    };
    eventually("the agent listens", || address().is_some());
    (job, address().unwrap())
}

#[test]
fn an_uncalled_agent_that_slurm_kills_with_its_keeper_leaves_no_file() {
    on_slurm(2, || {
        let (job, _) = job_with_uncalled_agent();
        sh("scancel --signal=KILL $(squeue -hs -o %i | grep '[.]0$')").ok();
        job.wait().exits(125);
        assert_eq!(node(1).administer("find /dev/shm -name 'prun.*'"), "");
    });
}

#[test]
fn strangers_and_silent_connections_neither_join_nor_delay() {
    on_slurm(2, || {
        let (job, address) = job_with_uncalled_agent();
        let _silent: Vec<_> = (0..600)
            .map(|_| TcpStream::connect(&address).unwrap())
            .collect();
        let mut guesser = TcpStream::connect(&address).unwrap();
        guesser
            .set_read_timeout(Some(Duration::from_secs(30)))
            .unwrap();
        guesser.write_all(&[7; 48]).unwrap();
        let mut answer = Vec::new();
        guesser
            .read_to_end(&mut answer)
            .expect("the agent hangs up");
        assert!(answer.len() <= 48, "it was sent more than a challenge");
        let arguments = head()
            .processes()
            .into_iter()
            .map(|process| process.command)
            .collect::<String>();
        assert!(
            arguments.contains("srun") && !arguments.contains("SECRET"),
            "{arguments}"
        );
        write("go", "");
        job.wait().exits(0).prints(["n1", "n2"]);
    });
}

#[test]
fn nodes_that_cannot_call_each_other_are_called_by_the_head() {
    on_slurm(3, || {
        node(2).filter("ip saddr 10.77.0.1 tcp dport != 6818 tcp flags syn reject with tcp reset");
        sh("salloc -Q -N3 prun -v --fanout 1 hostname")
            .ok()
            .prints(["n1", "n2", "n3"])
            .says("head to n2: calling");
    });
}

#[test]
fn agents_behind_a_firewall_listen_on_the_ports_that_it_leaves_open() {
    on_slurm(2, || {
        // Slurm's own daemon keeps its port, and sshd's is the one that is always taken.
        let slurmd = sh("scontrol show config | sed -n 's/^SlurmdPort *= //p'").ok();
        let open = format!("{{ 22, {}, 7001 }}", slurmd.stdout.trim());
        node(2).filter(&format!(
            "iif != lo tcp dport != {open} tcp flags == syn reject with tcp reset"
        ));
        let job = |line: &str| sh(format!("salloc -Q -N2 sh -c '{line}'"));
        job("prun hostname")
            .exits(125)
            .says("n2: cannot reach its daemon")
            .says("--port-range");
        job("prun --port-range 22 hostname")
            .exits(125)
            .says("none of the ports 22 can be used");
        // A port is free again as soon as its agent has been called.
        job("prun --port-range 22,7001 hostname && MPIEXEC_PORT_RANGE=7001:7001 prun hostname")
            .ok()
            .prints(["n1", "n1", "n2", "n2"]);
        job("prunctl pool start --port-range 7001 >&2 && prun --pool hostname && prunctl pool stop >&2")
            .ok()
            .prints(["n1", "n2"]);
    });
}
