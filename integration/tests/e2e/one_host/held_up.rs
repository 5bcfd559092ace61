//! Jobs that a file system or a library holds up: they wait, and signals and time limits still act.

use std::fs::File;
use std::os::fd::AsRawFd;

use prun_integration::{Inventory, Process, Site, eventually, sh};

/// Linux's `F_SETSIG`.
const SET_SIGNAL: i32 = 10;

/// A copy of `echo` whose `exec` waits, as on a slow file system, until the result is dropped.
fn slow_program(name: &str) -> File {
    sh(format!("cp /bin/echo {name}")).ok();
    let file = File::open(name).unwrap();
    // SAFETY: these calls take numbers alone. The signal that tells of a waiter is one that is ignored.
    unsafe {
        assert_eq!(libc::fcntl(file.as_raw_fd(), SET_SIGNAL, libc::SIGURG), 0);
        assert_eq!(
            libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK),
            0
        );
    }
    file
}

fn await_waiter(lease: &File) {
    // SAFETY: the call takes numbers alone. It tells what the lease is being reduced to.
    let state = || unsafe { libc::fcntl(lease.as_raw_fd(), libc::F_GETLEASE) };
    eventually("the program is being opened", || state() != libc::F_WRLCK);
}

#[test]
fn a_slow_exec_is_waited_for() {
    Site::cluster(1).run(|| {
        let lease = slow_program("slow");
        let job = sh("prun --liveness-timeout 3 -H head,n1 ./slow ran").spawn();
        await_waiter(&lease);
        sh("sleep 5").ok();
        drop(lease);
        job.wait().exits(0).prints(["ran", "ran"]);
    });
}

#[test]
fn signals_and_the_time_limit_act_at_every_moment() {
    Site::isolated().run(|| {
        sh("mkfifo fifo; echo \"#!$PWD/slow\" >script; chmod +x script").ok();
        let before = Inventory::take();
        let _lease = slow_program("slow");
        let cases = [
            ("", "./slow"),
            // Only the `exec` itself opens a script's interpreter.
            ("", "./script"),
            // hwloc waits for the FIFO's writer, in prun itself or in its agent.
            ("HWLOC_XMLFILE=fifo", "true"),
            ("HWLOC_XMLFILE=fifo", "--max-restarts 1 true < <(:)"),
            ("", "-outfile-pattern fifo sh -c 'echo; exec sleep 600'"),
            ("", "--report fifo true"),
            ("", "--hostfile fifo true"),
        ];
        for (variable, rest) in cases {
            let start =
                |option| sh(format!("{variable} exec prun -n 1 {option} {rest}")).deadline(30);
            let (limited, signalled) = (start("--timeout 1").spawn(), start("").spawn());
            limited.wait().exits(124);
            assert_eq!(Process::get(signalled.pid()).unwrap().name, "prun");
            signalled.signal("TERM");
            signalled.wait().exits(143);
        }
        before.restored();
    });
}
