//! Which interface the ranks use, and where PyTorch's ranks meet.

use prun_integration::{Mpi, Node, built, cmd, eventually, node, read, sh, write};

use super::on_cluster;
use crate::jobs::{hello_lines, prun, ranks};
use crate::wire_up::scenes;

/// Gives nodes 1 and 2 a second network, and lets only ssh use the first.
fn second_network(names: [&str; 2]) {
    let [one, two] = names;
    sh(format!(
        "ip link add {one} netns n1 type veth peer name {two} netns n2"
    ))
    .as_root()
    .ok();
    for (number, name) in (1..).zip(names) {
        let host = node(number);
        host.administer(&format!(
            "ip addr add 10.88.0.{number}/24 dev {name}; ip link set {name} up"
        ));
        host.allow_only_ssh("reject with tcp reset");
    }
    // The kernel may take a second to mark a new link as running, and UCX uses no other.
    for (number, name) in (1..).zip(names) {
        eventually("the link is up", || {
            let link = node(number).administer(&format!("ip link show {name}"));
            link.contains("state UP")
        });
    }
}

/// Gives a node the bridge that Docker makes, with the address that it has on every host.
fn container_bridge(host: &Node) {
    host.administer(
        "ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0
        ip link add port type veth peer name container; ip link set port master docker0
        for link in docker0 port container; do ip link set $link up; done",
    );
}

#[track_caller]
fn everything_communicates(options: &str) {
    for mpi in Mpi::installed() {
        let job =
            prun(&format!("-H n1,n2 {options}")).args([&scenes(mpi), "greet", &mpi.to_string()]);
        job.envs(mpi.env()).ok().prints(hello_lines(&[1, 1]));
    }
    prun(&format!("-H n1,n2 {options}"))
        .arg(built("examples/allreduce"))
        .ok();
}

#[test]
fn iface_by_name_steers_every_library() {
    on_cluster(2, || {
        second_network(["fast0", "fast0"]);
        everything_communicates("--iface fast0");
        prun("-H n1 --iface ib9 true")
            .exits(2)
            .says("ib9")
            .says("n1")
            .says("fast0");
    });
}

#[test]
fn iface_by_subnet_finds_each_hosts_own_name() {
    on_cluster(2, || {
        second_network(["fast0", "quick1"]);
        everything_communicates("--iface 10.88.0.0/24");
        ranks(
            "-H n1,n2 --iface 10.88.0.0/24",
            "echo ${NCCL_SOCKET_IFNAME#=} $GLOO_SOCKET_IFNAME",
        )
        .ok()
        .prints(["fast0 fast0", "quick1 quick1"]);
    });
}

#[test]
fn a_job_on_this_host_spawns_elsewhere_with_the_users_ssh_agent_and_iface() {
    on_cluster(2, || {
        if !Mpi::Ompi5.have() {
            return;
        }
        second_network(["fast0", "quick1"]);
        // On n1, with a key that only the agent has.
        let job = format!(
            "cd {} && mv ~/.ssh/id_ed25519 key && ssh-agent sh -c 'ssh-add -q key && {} -n 1 -H n1,n2 --iface 10.88.0.0/24 {} spawn 1'",
            std::env::current_dir().unwrap().display(),
            built("prun"),
            Mpi::Ompi5.program("mpi_dynamic"),
        );
        let outcome = cmd("ssh").args(["n1", &job]).ok();
        assert!(outcome.stdout.contains("on n2 in"), "{outcome}");
        assert!(outcome.stdout.contains("spawn: 2 in all"), "{outcome}");
    });
}

#[test]
fn iface_chooses_no_transport() {
    on_cluster(2, || {
        let variables = prun("-H n1,n2 --iface eth0 env").ok();
        for name in [
            "OMPI_MCA_btl",
            "OMPI_MCA_pml",
            "UCX_TLS",
            "FI_PROVIDER",
            "I_MPI_FABRICS",
            "NCCL_IB_DISABLE",
        ] {
            let set = |line: &&str| line.starts_with(&format!("{name}="));
            assert!(!variables.lines().iter().any(set), "{name} is set");
        }
    });
}

#[test]
fn an_address_that_hosts_share_is_kept_out_of_the_job() {
    on_cluster(2, || {
        (1..=2).for_each(|number| container_bridge(&node(number)));
        everything_communicates("");

        // Open MPI refuses a list to include beside a list to exclude.
        if Mpi::Ompi4.have() {
            let hello = Mpi::Ompi4.program("hello");
            write("tuned", "btl_tcp_if_include = eth0\n");
            for choice in [
                "prun --mca btl_tcp_if_include eth0",
                "OMPI_MCA_btl_tcp_if_include=10.77.0.0/24 prun",
                "mkdir ~/.openmpi; cp tuned ~/.openmpi/mca-params.conf; prun",
            ] {
                sh(format!("{choice} -H n1,n2 {hello}"))
                    .ok()
                    .prints(hello_lines(&[1, 1]))
                    .quiet();
            }
        }
        prun("-H n1,n2 -x NCCL_SOCKET_IFNAME=docker0 printenv NCCL_SOCKET_IFNAME")
            .ok()
            .prints(["docker0"; 2]);
    });
}

#[test]
fn a_spawn_from_a_job_on_one_host_keeps_off_a_shared_address() {
    on_cluster(2, || {
        if Mpi::Ompi5.have() {
            (1..=2).for_each(|number| container_bridge(&node(number)));
            let program = Mpi::Ompi5.program("mpi_dynamic");
            let outcome = prun(&format!("-n 1 -H n1,n2 {program} spawn 1")).ok();
            assert!(outcome.stdout.contains("spawn: 2 in all"), "{outcome}");
        }
    });
}

#[test]
fn torch_ranks_meet_at_a_free_port_of_rank_0() {
    on_cluster(2, || {
        write(
            "meet.py",
            r#"import os, socket, time
place = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if place[0] == "0":
    server = socket.create_server(("", master[1]))
    for _ in range(int(place[1]) - 1):
        server.accept()
else:
    while socket.socket().connect_ex(master):
        time.sleep(0.02)
print(*place)
"#,
        );
        // Debian's own name for a host, which other hosts cannot use.
        write("hosts", format!("127.0.1.1 n2\n{}", read("/etc/hosts")));
        node(2).administer("mount --bind hosts /etc/hosts");
        let jobs = [(); 2].map(|()| prun("-H n2:2,n1:1 --torch /usr/bin/python3 meet.py").spawn());
        for job in jobs {
            job.wait()
                .exits(0)
                .prints(["0 3 0 2", "1 3 1 2", "2 3 0 1"]);
        }
    });
}
