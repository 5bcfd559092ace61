//! The ssh client of the cargo feature `builtin-ssh`.

use std::fs;

use prun_integration::{Cmd, Inventory, head, node, read, sh, skip, write};

use super::{HOME, as_root_and_user, on_cluster};
use crate::jobs::{IDLE, prun};

fn builtin(arguments: &str) -> Cmd {
    prun(&format!("--launcher builtin-ssh {arguments}"))
}

/// Takes the system's ssh away from every host, if prun has a client of its own.
fn without_ssh(nodes: usize) -> bool {
    let outcome = builtin("-H n1 true").run();
    if outcome.status == 2 && outcome.stderr.contains("feature") {
        skip("needs prun built with --all-features");
        return false;
    }
    for host in (1..=nodes).map(node).chain([head()]) {
        host.administer("mount --bind /bin/false /usr/bin/ssh");
    }
    true
}

fn host_key() -> String {
    read("/run/cluster/key.pub")
}

#[test]
fn it_starts_a_tree_and_carries_much_data() {
    as_root_and_user(3, || {
        for account in ["root", "user"] {
            write(
                format!("/run/cluster/{account}/.ssh/known_hosts"),
                format!("n1,n2,n3 {}", host_key()),
            );
        }
        if !without_ssh(3) {
            return;
        }
        let before = Inventory::take();
        builtin("-H n1,n2,n3 --fanout 1 hostname")
            .ok()
            .prints(["n1", "n2", "n3"])
            .quiet();
        assert_eq!(node(3).logins(), ["n2"]);
        let input: Vec<u8> = (0..=250).cycle().take(8_000_000).collect();
        assert!(builtin("-H n1 cat").stdin(&input).ok().bytes == input);

        let mut job = builtin("-H n1,n2,n3 --fanout 1 sh -c").arg(IDLE).spawn();
        job.await_lines(3);
        job.signal("KILL");
        before.restored();
    });
}

#[test]
fn it_logs_in_only_to_hosts_whose_key_it_knows() {
    on_cluster(3, || {
        if !without_ssh(3) {
            return;
        }
        write("/run/cluster/known_hosts", "");
        sh("ssh-keygen -q -t ed25519 -N '' -f other").ok();
        let known = format!("{HOME}/.ssh/known_hosts");
        write(
            &known,
            format!("# a comment\n\nn1 {}n2 {}", host_key(), read("other.pub")),
        );
        for hashed in [false, true] {
            if hashed {
                sh(format!("ssh-keygen -H -f {known}; chmod a+r {known}"))
                    .as_root()
                    .ok();
            }
            builtin("-H n1 hostname").ok().prints(["n1"]);
            for refused in ["n2", "n3"] {
                builtin(&format!("-H {refused} hostname"))
                    .exits(125)
                    .says(refused)
                    .says("known_hosts");
            }
        }
        write(&known, format!("@revoked * {0}n2 {0}", host_key()));
        builtin("-H n2 hostname").exits(125).says("n2");
        assert!(node(2).logins().is_empty() && node(3).logins().is_empty());

        write(&known, format!("n1 {}", host_key()));
        fs::copy("other", format!("{HOME}/.ssh/id_ed25519")).unwrap();
        sh(format!("chown user {HOME}/.ssh/id_ed25519"))
            .as_root()
            .ok();
        builtin("-H n1,nowhere hostname")
            .exits(125)
            .says("n1")
            .says("nowhere");
    });
}
