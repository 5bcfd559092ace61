//! PMIx tools that attach to a job, or start it.

use std::io::Write;

use prun_integration::*;

use super::{Row, await_rows, check_processes, rows};
use crate::wire_up::with;

/// Waits until a job has its rendezvous file, and returns the file's path.
fn rendezvous_file(pid: i32) -> String {
    let find = format!("find $TMPDIR -name 'pmix.*.tool.{pid}'");
    let mut found = String::new();
    eventually("the rendezvous file is there", || {
        found = sh(&find).run().stdout;
        !found.is_empty()
    });
    found.lines().next().unwrap().into()
}

/// Requires that a tool finds the running ranks of the launcher with this id, and returns them.
#[track_caller]
pub(crate) fn attach(tool: &str, pid: i32) -> Vec<Row> {
    rendezvous_file(pid);
    let table = rows(&sh(format!("{tool} pid {pid}")).ok());
    check_processes(&table, "S");
    table
}

/// Starts a tool that takes its commands from the pipe that is returned.
fn interactive(command: Cmd) -> (Running, std::io::PipeWriter) {
    let (reader, writer) = std::io::pipe().unwrap();
    (command.with(|it| _ = it.stdin(reader)).spawn(), writer)
}

/// The variables that give a tool the system's libpmix, and each of conda-forge's.
fn libpmixes() -> Vec<String> {
    let peers = prun_integration::peers();
    let folders = ["ompi5", "pmix61"].map(|name| format!("{peers}/{name}/lib"));
    let found = (folders.iter()).filter(|it| have_file(&format!("{it}/libpmix.so.2")));
    let others = found.map(|folder| format!("LD_PRELOAD={folder}/libpmix.so.2"));
    [String::new()].into_iter().chain(others).collect()
}

#[test]
fn a_tool_of_any_release_reads_the_table_of_a_job_on_other_hosts() {
    Site::cluster(2).as_user().run(|| {
        let Some(tool) = pmix_program("pmix_tool") else {
            return;
        };
        let before = Inventory::take();
        let job = sh("exec prun -H n1:2,n2:2 -n 3 sleep 600 : -n 1 true").spawn();
        rendezvous_file(job.pid());
        eventually("the last rank has ended", || {
            let table = sh(format!("{tool} find")).ok().stdout;
            table.ends_with(" ended 0 /usr/bin/true\n")
        });
        for libpmix in libpmixes() {
            let line = format!("{libpmix} {tool} pid {}", job.pid());
            let table = rows(&sh(line).ok());
            let hosts = Vec::from_iter(table.iter().map(|row| &row.host));
            assert_eq!(hosts, ["n1", "n1", "n2", "n2"]);
            check_processes(&table[..3], "S");
        }
        let outcome = sh(format!("{tool} find")).stdin("kill 2\nwait\n").ok();
        assert!(outcome.stdout.ends_with("status 137\n"), "{outcome}");
        job.wait()
            .exits(137)
            .says("rank 2 on n2")
            .never_says("PMIx");
        before.restored();
    });
}

#[test]
fn only_the_owner_connects_and_a_killed_job_leaves_no_rendezvous_file() {
    Site::isolated().run(|| {
        let Some(tool) = pmix_program("pmix_tool") else {
            return;
        };
        let before = Inventory::take();
        let mut job = sh("exec prun -n 2 sleep 600").as_user().spawn();
        let file = rendezvous_file(job.pid());
        sh(format!("stat -c %a $(dirname {file})"))
            .ok()
            .prints(["700"]);
        let line = format!("{tool} uri '{}'", read(&file).lines().next().unwrap());
        assert_eq!(rows(&sh(&line).as_user().ok()).len(), 2);
        // Even root is another user.
        let refused = sh(&line).run();
        assert!(
            refused.status != 0 && refused.stdout.is_empty(),
            "{refused}"
        );

        // A tool that is still attached holds up nothing.
        let (mut attached, _input) = interactive(sh(format!("exec {line}")).as_user());
        await_rows(&mut attached, 2);
        assert!(job.is_running());
        job.signal("KILL");
        job.wait().quiet();
        drop(attached);
        before.restored();

        let mut job = sh("PRUN_LIBPMIX=/missing exec prun -n 1 sleep 600").spawn();
        rendezvous_file(job.pid());
        assert_ne!(sh(format!("{tool} find")).run().status, 0);
        let note = "cannot serve a PMIx tool: libpmix cannot be loaded";
        job.until("the note", |now| now.stderr.contains(note));
        assert!(job.is_running());
    });
}

#[test]
fn a_tool_starts_prun_and_releases_the_ranks() {
    Site::cluster(2).as_user().run(|| {
        let (Some(tool), true) = (pmix_program("pmix_tool"), Mpi::Ompi5.have()) else {
            return;
        };
        let before = Inventory::take();
        let hello = Mpi::Ompi5.program("hello");
        write(
            "rank",
            format!("#!/bin/sh\n{hello} > out.$PRUN_RANK && exit 7\n"),
        );
        for libpmix in libpmixes() {
            let prun = "env -u LD_PRELOAD prun --keep-going -H n1,n2 /bin/sh rank";
            let line = format!("{libpmix} exec {tool} launch {prun}");
            let (mut debugger, mut input) = interactive(with(Mpi::Ompi5, line).deadline(60));
            check_processes(&await_rows(&mut debugger, 2), "T");
            input.write_all(b"release\nwait\n").unwrap();
            let outcome = debugger.wait().exits(0).says("have no effect: test.wish");
            assert!(outcome.stdout.contains("status 7\n"), "{outcome}");
            assert!(read("out.1").starts_with("rank 1 of 2, sum 1"));
            sh("rm out.*").ok();
        }

        // The tool hears of a launch that fails before it has begun to listen.
        let outcome = sh(format!("{tool} launch prun -n 1 ./missing")).exits(1);
        outcome
            .says("no such file")
            .says("the launcher has ended with status 127");

        // Nobody would release the ranks of a tool that has died.
        let line = format!("exec {tool} launch prun -H n1,n2 sleep 600");
        let (mut debugger, _input) = interactive(sh(line));
        await_rows(&mut debugger, 2);
        debugger.signal("KILL");
        debugger.wait();
        before.processes_ended();
    });
}

#[test]
fn a_batch_job_has_one_rendezvous_on_its_first_node() {
    Site::cluster(2).slurm().as_user().run(|| {
        let Some(tool) = pmix_program("pmix_tool") else {
            return;
        };
        let before = Inventory::take();
        // Slurm kills prun and its head agent at once when this script ends.
        let wait = format!("until {tool} find > table; do sleep 0.05; done");
        write("job", format!("#!/bin/sh\nprun sleep 600 &\n{wait}\n"));
        sh("sbatch --wait -N2 -n2 -o out job").ok();
        assert!(read("table").contains("row 1 n2 "), "{}", read("out"));
        before.restored();
    });
}
