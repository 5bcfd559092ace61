//! Hosts that lack prun, its libraries or the user's files.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use prun_integration::{Cmd, Inventory, Node, built, cmd, node, read, sh, write};

use super::{HOME, as_root_and_user, on_cluster};
use crate::jobs::{IDLE, await_file, prun, ranks};

/// Prints the host and the file that its agent runs.
const AGENT: &str = "echo $(hostname) $(readlink /proc/$PPID/exe)";

/// Installs prun in a folder that these nodes cannot see.
fn install_but_on(nodes: &[Node]) {
    fs::create_dir("installed").unwrap();
    fs::copy(built("prun"), "installed/prun").unwrap();
    nodes.iter().for_each(|node| node.hide("installed"));
}

fn installed(options: &str, script: &str) -> Cmd {
    cmd("installed/prun")
        .args(options.split(' '))
        .args(["sh", "-c", script])
}

/// The file that the agent of a job on one host runs.
#[track_caller]
fn agent_file(host: &str) -> String {
    let outcome = installed(&format!("-H {host}"), "readlink /proc/$PPID/exe").ok();
    outcome.stdout.trim_end().to_owned()
}

#[test]
fn prun_copies_itself_once_into_a_private_cache() {
    as_root_and_user(2, || {
        install_but_on(&[node(2)]);
        assert!(agent_file("n1").ends_with("installed/prun"));
        let copy = agent_file("n2");
        assert!(!copy.ends_with("installed/prun"), "{copy}");
        assert_eq!(
            node(2).logins().len(),
            1,
            "the copy travels over the same connection"
        );

        let uid: u32 = sh("id -u").ok().stdout.trim().parse().unwrap();
        let folder = fs::metadata(Path::new(&copy).parent().unwrap()).unwrap();
        assert_eq!((folder.uid(), folder.mode() & 0o077), (uid, 0), "{copy}");

        let stamp = || {
            fs::metadata(&copy)
                .map(|file| (file.ino(), file.mtime_nsec()))
                .unwrap()
        };
        let first = stamp();
        assert_eq!(agent_file("n2"), copy);
        assert_eq!(stamp(), first, "copied again");
    });
}

#[test]
fn a_damaged_copy_is_replaced() {
    on_cluster(1, || {
        install_but_on(&[node(1)]);
        let before = Inventory::take();
        let copy = agent_file("n1");
        let good = fs::read(&copy).unwrap();
        // Cut short, and changed where it would still run.
        for damaged in [
            good[..good.len() / 2].to_vec(),
            [&good[..good.len() - 1], b"!"].concat(),
        ] {
            before.restored();
            fs::write(&copy, damaged).unwrap();
            assert!(fs::read(agent_file("n1")).unwrap() == good);
        }
    });
}

#[test]
fn a_tree_of_hosts_without_prun_or_libhwloc_runs() {
    on_cluster(4, || {
        install_but_on(&[node(1), node(2), node(3)]);
        // n4 has prun but not the library. Each host has a home of its own, with the key.
        for host in (1..=4).map(node) {
            host.remove_library("libhwloc.so");
            host.administer(&format!(
                "cp -a {HOME} /run/home.$$; mount --bind /run/home.$$ {HOME}"
            ));
        }
        installed(
            "-H n1,n2,n3,n4 --fanout 1 --bind-to core",
            "echo $(hostname) $(nproc) $LD_LIBRARY_PATH",
        )
        .ok()
        .prints(["n1 1", "n2 1", "n3 1", "n4 1"]);
        assert_eq!(node(4).logins(), ["n3"]);
    });
}

#[test]
fn hosts_that_share_a_home_may_all_copy_at_once() {
    on_cluster(6, || {
        install_but_on(&(1..=6).map(node).collect::<Vec<_>>());
        let jobs = [(); 2].map(|()| installed("-H n[1-6]", AGENT).spawn());
        for job in jobs {
            assert_eq!(job.wait().exits(0).lines().len(), 6);
        }
        let size = fs::metadata("installed/prun").unwrap().len();
        let copies = sh(format!("find {HOME} $TMPDIR -type f -size +{}c", size / 2)).ok();
        assert_eq!(copies.lines().len(), 1, "{copies}");
    });
}

#[test]
fn another_version_or_another_program_of_the_name_is_not_used() {
    on_cluster(1, || {
        install_but_on(&[node(1)]);
        for other in [
            "echo 'prun: unknown option' >&2; exit 2",
            "echo 'prun (PRRTE) 3.0.5'",
        ] {
            write("other", format!("#!/bin/sh\n{other}\n"));
            node(1).administer("cp other \"$(realpath installed)/prun\"");
            installed("-H n1", "hostname").ok().prints(["n1"]).quiet();
        }
    });
}

#[test]
fn a_home_that_cannot_hold_the_copy_is_passed_over() {
    on_cluster(3, || {
        install_but_on(&[node(1), node(2), node(3)]);
        for (number, options) in [(1, "ro"), (2, "noexec"), (3, "size=64k")] {
            node(number).administer(&format!(
                "mount -t tmpfs -o uid=7700,mode=700,{options} tmpfs {HOME}"
            ));
            installed(&format!("-H n{number}"), "hostname")
                .ok()
                .prints([format!("n{number}")]);
        }
    });
}

#[test]
fn a_host_that_cannot_run_the_copy_is_refused_by_name() {
    on_cluster(3, || {
        install_but_on(&[node(2), node(3)]);
        write(
            "uname",
            "#!/bin/sh\ncase $1 in -m) echo s390x;; *) echo Linux s390x;; esac\n",
        );
        node(2).administer("mount --bind uname /usr/bin/uname");
        // A part of the C library, which cannot be copied.
        node(3).remove_library("libm.so");
        let outcome = installed("-H n1,n2,n3", "touch ran").exits(125);
        outcome
            .says("n2")
            .says("s390x")
            .says("n3")
            .says(".so")
            .never_says("n1");
        assert!(!Path::new("ran").exists());
    });
}

/// Makes `project` a folder that only the head has files in.
fn unshared_project(nodes: usize) {
    write(
        "project/app",
        "#!/bin/sh\necho $(hostname) $(cat 'in put' data/table)\n",
    );
    write("project/in put", "one\n");
    write("project/data/table", "two");
    (1..=nodes).for_each(|number| node(number).hide("project"));
}

#[test]
fn preloading_serves_hosts_with_no_shared_files() {
    as_root_and_user(3, || {
        unshared_project(3);
        let before = Inventory::take();
        sh("cd project; prun -H n1,n2,n3 ./app").exits(127);
        sh("cd project; prun -H n1:2,n2:1,n3:1 --fanout 1 --preload-binary --preload-files 'in put,data/table' ./app")
            .ok()
            .prints(["n1 one two", "n1 one two", "n2 one two", "n3 one two"]);
        before.restored();
        for number in 1..=3 {
            assert_eq!(node(number).administer("ls -A \"$(realpath project)\""), "");
        }
    });
}

#[test]
fn a_large_binary_is_preloaded_where_its_folder_does_not_exist() {
    on_cluster(2, || {
        write("project/deep/keep", "");
        sh("cp /bin/hostname project/deep/app; head -c 20000000 /dev/urandom >>project/deep/app")
            .as_root()
            .ok();
        (1..=2).for_each(|number| node(number).hide("project"));
        let job = "cd project/deep; prun -q -H head,n1,n2 --fanout 1 --preload-binary";
        sh(format!("{job} ./app"))
            .exits(125)
            .says("n1, n2: cannot start the ranks: cannot enter the working directory")
            .says("--wdir");
        sh(format!("{job} --wdir /tmp ./app"))
            .ok()
            .prints(["head", "n1", "n2"]);
    });
}

#[test]
fn preloading_never_removes_or_changes_a_users_file() {
    on_cluster(2, || {
        // All hosts see the original.
        sh("echo original >shared").ok();
        ranks("-H head,n1,n2 --preload-files shared", "cat shared")
            .ok()
            .prints(["original"; 3]);
        assert_eq!(read("shared"), "original\n");

        // n1 has another file of that name.
        unshared_project(2);
        node(1).administer(
            "cd \"$(realpath project)\"; mkdir data; echo theirs >data/table; chown -R user data",
        );
        sh("cd project; prun -H n1,n2 --preload-files data/table true")
            .exits(125)
            .says("n1")
            .says("data/table");
        assert_eq!(
            node(1).administer("cat \"$(realpath project)/data/table\""),
            "theirs\n"
        );

        prun("-H n1 --preload-files absent true")
            .exits(2)
            .says("absent");
    });
}

#[test]
fn overlapping_jobs_both_keep_a_preloaded_file() {
    on_cluster(2, || {
        sh("mkdir work data; echo input >data/in.dat").ok();
        let start = |hosts: &str, go: &str| {
            let script = format!("echo; {}; cat data/in.dat", await_file(go));
            let options = format!("-H {hosts} --wdir work --preload-files data/in.dat");
            let mut job = ranks(&options, &script).spawn();
            job.await_lines(2);
            job
        };
        let (first, second) = (start("n1,n2", "../first"), start("head,n1", "../second"));
        for (job, go) in [(first, "first"), (second, "second")] {
            write(go, "");
            job.wait().exits(0).prints(["", "", "input", "input"]);
        }
        sh("ls -A work").ok().prints([""; 0]);
    });
}

#[test]
fn preloaded_files_go_when_prun_or_the_agent_is_killed() {
    on_cluster(2, || {
        unshared_project(2);
        let before = Inventory::take();
        let mut job = sh(format!(
            "cd project; exec prun -H n1,n2 --preload-files data/table sh -c '{IDLE}'"
        ))
        .spawn();
        job.await_lines(2);
        super::agent_on(&node(1)).signal("KILL");
        job.signal("KILL");
        before.restored();
        for number in 1..=2 {
            assert_eq!(node(number).administer("ls -A \"$(realpath project)\""), "");
        }
    });
}
