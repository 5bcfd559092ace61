//! Remote shells that pass output but no input, as `kubectl exec` does without `-i`.

use prun_integration::{Mpi, built, head, node, read, sh, write};

use super::on_cluster;
use crate::jobs::{hello_lines, installed, prun, ranks};

/// Writes a remote shell that keeps its arguments and its output in files.
fn write_remote_shell() -> String {
    let here = std::env::current_dir().unwrap().display().to_string();
    let script = format!("echo \"$@\" >>{here}/arguments\nssh -n \"$@\" | tee -a {here}/output");
    write(
        "exec-in",
        format!("#!/bin/bash\nset -o pipefail\n{script}\n"),
    );
    format!("--allow-unencrypted --ssh {here}/exec-in")
}

#[test]
fn a_job_runs_and_its_secrets_stay_out_of_argument_lists() {
    on_cluster(3, || {
        let shell = write_remote_shell();
        let options = format!("{shell} --fanout 2 -H n1,n2,n3 -x TOKEN=hunter2 --stdin 2");
        let job = ranks(&options, "echo $(hostname) $TOKEN $(cat)").stdin("input");
        job.ok()
            .prints(["n1 hunter2", "n2 hunter2", "n3 hunter2 input"]);
        let (arguments, output) = (read("arguments"), read("output"));
        let secrets = output
            .lines()
            .filter_map(|it| it.strip_prefix("@prun secret "));
        let secrets: Vec<_> = secrets.chain(["hunter2"]).collect();
        assert_eq!(secrets.len(), 4, "{output}");
        assert!(
            !secrets.iter().any(|it| arguments.contains(it)),
            "{arguments}"
        );

        for mpi in installed([Mpi::Mpich5]) {
            let job = prun(&format!("{shell} -H n1,n2 {}", mpi.program("hello")));
            job.ok().prints(hello_lines(&[1, 1]));
        }
        let pool =
            format!("prunctl pool start {shell} -H n1:1,n2:1 >&2; prun --pool -n 2 hostname");
        sh(format!("{pool}; prunctl pool stop >&2"))
            .ok()
            .prints(["n1", "n2"]);

        // The user may count on the shell's encryption, so nothing goes round it unasked.
        let listeners = || read("output").matches("@prun secret").count();
        let before = listeners();
        prun("--ssh ./exec-in -H n1 hostname")
            .exits(125)
            .says("n1: the remote shell does not forward stdin")
            .says("--allow-unencrypted");
        assert_eq!(listeners(), before);

        // Real ssh need not be told to leave the input alone, and keeps its encryption.
        for ssh in ["ssh -n", "ssh -o StdinNull=yes"] {
            let job = prun("-H n1,n2 --ssh").args([ssh, "hostname"]);
            job.ok().prints(["n1", "n2"]).quiet();
        }
    });
}

#[test]
fn an_address_that_does_not_lead_to_the_host_is_passed_over() {
    on_cluster(1, || {
        // Without sshd's word, the agent lists its addresses in the order of their interfaces.
        let script = "#!/bin/sh\nhost=$1; shift; exec ssh -n $host env -u SSH_CONNECTION \"$@\"\n";
        write("exec-in", script);
        head().administer("ip addr add 10.77.1.1/32 dev lo; ip route add unreachable 10.77.2.1");
        node(1).administer("ip addr add 10.77.1.1/32 dev lo; ip addr add 10.77.2.1/32 dev lo");
        prun("--allow-unencrypted --ssh ./exec-in -H n1 hostname")
            .ok()
            .prints(["n1"]);
    });
}

#[test]
fn the_agent_listens_on_a_port_that_the_firewall_leaves_open() {
    on_cluster(1, || {
        let shell = write_remote_shell();
        node(1).filter("iif != lo tcp dport != { 22, 7001 } tcp flags == syn reject");
        prun(&format!("{shell} --port-range 22,7001 -H n1 hostname"))
            .ok()
            .prints(["n1"]);
    });
}

#[test]
fn a_host_that_cannot_be_served_so_is_named_with_the_cause() {
    on_cluster(2, || {
        let shell = write_remote_shell();
        sh(format!("mkdir installed; cp {} installed", built("prun"))).ok();
        node(1).hide("installed");
        node(2).allow_only_ssh("reject with tcp reset");
        sh(format!("installed/prun {shell} -H n1,n2 hostname"))
            .exits(125)
            .says("n1: the remote shell does not forward stdin")
            .says("n2: the remote shell does not forward stdin")
            .says("Connection refused")
            .says("kubectl exec -i");
    });
}
