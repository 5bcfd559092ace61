//! Who logs in to whom.

use prun_integration::{Inventory, Site, head, node, pmix_program, sh, write};

use super::{as_root_and_user, on_cluster};
use crate::jobs::{prun, ranks};

/// The host from which each node was last logged in to.
fn parents(nodes: usize) -> Vec<String> {
    (1..=nodes)
        .map(|number| node(number).logins().pop().expect("a login"))
        .collect()
}

#[test]
fn ranks_run_where_the_hostfile_says() {
    as_root_and_user(3, || {
        let before = Inventory::take();
        write("hosts", "n1 slots=2\nhead:1\nn3:1\n");
        let script = "echo $PRUN_RANK/$PRUN_SIZE $PRUN_LOCAL_RANK/$PRUN_LOCAL_SIZE $(hostname)";
        ranks("--hostfile hosts", script)
            .ok()
            .prints(["0/4 0/2 n1", "1/4 1/2 n1", "2/4 0/1 head", "3/4 0/1 n3"])
            .quiet();
        let logins = [head(), node(1), node(2), node(3)].map(|host| host.logins().len());
        assert_eq!(
            logins,
            [0, 1, 0, 1],
            "one login for each other host of the job"
        );
        before.restored();
    });
}

#[test]
fn the_fanout_shapes_the_tree() {
    on_cluster(9, || {
        let Some(exchange) = pmix_program("pmix_exchange") else {
            return;
        };
        for (option, widest, depth) in [
            ("--fanout 2", 2, 3),
            ("--fanout 1", 1, 9),
            ("--no-tree", 9, 1),
        ] {
            prun(&format!("-H n[1-9] -N 2 {option}"))
                .arg(&exchange)
                .ok()
                .prints(["exchanged among 18"]);
            let parents = parents(9);
            let children = |host| parents.iter().filter(|parent| *parent == host).count();
            assert_eq!(
                parents.iter().map(children).max(),
                Some(widest),
                "{parents:?}"
            );
            let above =
                |host: &&String| Some(&parents[host.strip_prefix('n')?.parse::<usize>().ok()? - 1]);
            let level = |parent| std::iter::successors(Some(parent), above).count();
            assert_eq!(parents.iter().map(level).max(), Some(depth), "{parents:?}");
        }
    });
}

#[test]
fn nodes_that_cannot_reach_each_other_are_started_directly() {
    for verdict in ["reject with tcp reset", "drop"] {
        on_cluster(4, || {
            let Some(exchange) = pmix_program("pmix_exchange") else {
                return;
            };
            for number in 1..=4 {
                node(number).filter(&format!("ip saddr != 10.77.0.254 tcp dport 22 {verdict}"));
            }
            let before = Inventory::take();
            prun("-H n[1-4] --fanout 1")
                .arg(exchange)
                .deadline(30)
                .ok()
                .prints(["exchanged among 4"]);
            assert_eq!(parents(4), ["head"; 4]);
            before.restored();
        });
    }
}

#[test]
fn nodes_without_the_users_key_leave_the_logins_to_the_head() {
    on_cluster(4, || {
        (1..=4).for_each(|number| node(number).hide(super::HOME));
        prun("-H n[1-4] --fanout 2 hostname")
            .ok()
            .prints(["n1", "n2", "n3", "n4"]);
        assert_eq!(parents(4), ["head"; 4]);
    });
}

#[test]
fn firewalls_and_a_host_name_that_means_loopback_do_not_matter() {
    Site::cluster(3).run(|| {
        let Some(exchange) = pmix_program("pmix_exchange") else {
            return;
        };
        sh("sed 's/^10.77.0.254 head/127.0.1.1 head/' /etc/hosts >hosts; cat hosts >/etc/hosts")
            .ok();
        for host in [head(), node(1), node(2), node(3)] {
            host.allow_only_ssh("drop");
        }
        prun("-H head,n1,n2,n3 --fanout 1")
            .arg(exchange)
            .ok()
            .prints(["exchanged among 4"]);
    });
}
