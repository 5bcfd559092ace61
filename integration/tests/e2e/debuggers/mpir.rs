//! The MPIR interface, driven by gdb as DDT, TotalView and STAT drive it.

use prun_integration::*;

use super::{Row, await_rows, check_processes, rows};
use crate::wire_up::with;

/// The launcher has no debugging information, so these commands know the table's layout.
const PRINT_TABLE: &str = r#"
set $rank = 0
while $rank < *(int *)&MPIR_proctable_size
    set $row = *(char ***)&MPIR_proctable + 3 * $rank
    printf "row %d %s %d %s\n", $rank++, $row[0], *(int *)($row + 2), $row[1]
end
"#;
const PRINT_STATE: &str = "printf \"state %d\\n\", *(int *)&MPIR_debug_state\n";
const START: &str = "set language c
set breakpoint pending on
tbreak __libc_start_main
run
set var *(int *)&MPIR_being_debugged = 1
break MPIR_Breakpoint
";

/// Writes gdb's commands, and returns the line that runs them.
fn gdb(commands: &str, target: &str) -> String {
    write("commands", commands);
    format!("exec gdb -q -nx -batch -x commands {target}")
}

/// The commands that store these bytes in one of the interface's arrays.
fn store(symbol: &str, text: &str) -> String {
    write(symbol, text);
    format!("restore {symbol} binary &{symbol}\n")
}

/// Runs a launcher under gdb, and requires that its ranks are held while the debugger has the table.
#[track_caller]
pub(crate) fn launch(
    command: impl Fn(String) -> Cmd,
    line: &str,
    size: usize,
) -> (Vec<Row>, Outcome) {
    let pause = "shell read word < go\ndelete\ncontinue\n";
    let commands = format!("{START}continue\n{PRINT_STATE}{PRINT_TABLE}{pause}");
    sh("rm -f go; mkfifo go").ok();
    let mut debugger = command(gdb(&commands, &format!("--args {line}"))).spawn();
    let rows = await_rows(&mut debugger, size);
    check_processes(&rows, "T");
    sh("echo > go").ok();
    let outcome = debugger.wait();
    for text in ["state 1\n", "exited normally"] {
        assert!(outcome.stdout.contains(text), "{outcome}");
    }
    (rows, outcome)
}

#[test]
fn a_stripped_prun_holds_the_ranks_of_every_mpi_for_the_debugger() {
    Site::cluster(2).as_user().run(|| {
        if !(have_command("gdb") && have_command("strip")) {
            return;
        }
        sh(format!("strip -o prun {}", built("prun"))).ok();
        let before = Inventory::take();
        let hosts = "./prun -H n1:2,n2:2 --map-by node";
        let line = format!("{hosts} -n 1 echo plain : -n 2 printenv PRUN_RANK");
        let (rows, outcome) = launch(sh, &line, 3);
        let places = Vec::from_iter(rows.iter().map(|row| (&*row.host, &*row.program)));
        let (echo, printenv) = ("/usr/bin/echo", "/usr/bin/printenv");
        assert_eq!(places[0], ("n1", echo));
        assert!(places[1..].contains(&("n1", printenv)) && places.contains(&("n2", printenv)));
        assert!(outcome.stdout.contains("plain\n"), "{outcome}");

        for mpi in Mpi::installed() {
            let hosts = match mpi.finalizes_across_nodes() {
                true => hosts,
                false => "./prun -H n1:2",
            };
            let line = format!("{hosts} -n 2 {}", mpi.program("hello"));
            let (_, outcome) = launch(|line| with(mpi, line).deadline(60), &line, 2);
            assert!(outcome.stdout.contains("rank 1 of 2, sum 1"), "{outcome}");
        }
        before.restored();
    });
}

#[test]
fn a_debugger_launches_a_job_in_an_allocation() {
    Site::cluster(2).slurm().as_user().run(|| {
        if have_command("gdb") {
            let in_allocation = |line: String| sh(line.replace("exec", "exec salloc -N2 -n2"));
            let (rows, _) = launch(in_allocation, "prun true", 2);
            assert_eq!([&rows[0].host, &rows[1].host], ["n1", "n2"]);
        }
    });
}

#[test]
fn each_run_is_announced_and_so_is_the_failure() {
    Site::isolated().run(|| {
        if !have_command("gdb") {
            return;
        }
        let symbols = "&MPIR_partial_attach_ok != 0 && &MPIR_i_am_starter != 0";
        let reason = "printf \"reason %s\\n\", *(char **)&MPIR_debug_abort_string\n";
        let stop = format!("continue\n{PRINT_STATE}");
        let run = format!("{stop}{PRINT_TABLE}");
        let commands = format!("{START}print {symbols}\n{run}{run}{stop}{reason}continue\n");
        let outcome = sh(gdb(&commands, "--args prun --max-restarts 1 -n 1 false")).ok();
        let states = outcome.stdout.lines().filter(|it| it.starts_with("state "));
        assert!(states.eq(["state 1", "state 1", "state 2"]), "{outcome}");
        for text in ["$1 = 1\n", "reason rank 0 on ", "exited with code 01"] {
            assert!(outcome.stdout.contains(text), "{outcome}");
        }
        let rows = rows(&outcome);
        assert!(rows.len() == 2 && rows[0].pid != rows[1].pid, "{outcome}");
    });
}

#[test]
fn the_debuggers_daemons_start_once_a_host_at_launch_and_after_an_attach() {
    Site::cluster(2).as_user().run(|| {
        if !have_command("gdb") {
            return;
        }
        let before = Inventory::take();
        write(
            "daemon",
            "#!/bin/sh\necho \"$1|$2|$#|$MARK\" >> daemon.$(hostname); exec sleep 600\n",
        );
        let daemon = |path| {
            store("MPIR_executable_path", path) + &store("MPIR_server_arguments", "a b\0$c\0\0")
        };
        let await_daemons = |mark: &str| {
            for file in ["daemon.n1", "daemon.n2"] {
                let line = format!("a b|$c|2|{mark}\n");
                eventually(file, || {
                    std::fs::read_to_string(file).is_ok_and(|it| it == line)
                });
                std::fs::remove_file(file).unwrap();
            }
        };
        let wait = "sh -c 'until [ -s daemon.n1 -a -s daemon.n2 ]; do sleep 0.02; done'";
        let commands = format!(
            "{START}{}continue\n{PRINT_STATE}continue\n",
            daemon("./daemon")
        );
        let target = format!("--args prun -H n1:2,n2 -x MARK=launch {wait}");
        let outcome = sh(gdb(&commands, &target)).ok().never_says("prun:");
        assert!(outcome.stdout.contains("exited normally"), "{outcome}");
        await_daemons("launch");
        before.restored();

        // STAT reads the table of a running job without letting the launcher take a step.
        let mut job = sh("exec prun -H n1:2,n2 -x MARK=attach sleep 600").spawn();
        let attach = format!("-p {}", job.pid());
        let mut table = Vec::new();
        eventually("the table is there", || {
            let is_prun = Process::get(job.pid()).is_some_and(|it| it.name == "prun");
            if is_prun {
                table = rows(
                    &sh(gdb(&format!("set language c\n{PRINT_TABLE}"), &attach))
                        .as_root()
                        .ok(),
                );
            }
            table.len() == 3
        });
        check_processes(&table, "S");
        for (path, wanted) in [("./missing\0", None), ("./daemon\0", Some("attach"))] {
            let ask = "set var *(int *)&MPIR_being_debugged = 1\nbreak MPIR_Breakpoint
                eval \"shell printf 1 > %s\", (char *)&MPIR_attach_fifo\ncontinue\n";
            let commands = format!("set language c\n{}{ask}{PRINT_STATE}", daemon(path));
            let outcome = sh(gdb(&commands, &attach)).as_root().ok();
            assert!(outcome.stdout.contains("state 1\n"), "{outcome}");
            wanted.into_iter().for_each(await_daemons);
        }
        assert!(job.is_running());
        job.signal("TERM");
        let why = "cannot start the debugger's daemons: n1, n2: ./missing: no such file";
        job.wait().exits(143).says(why);
        before.restored();
    });
}
