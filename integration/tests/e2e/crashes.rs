//! What the report says of a crash: the backtrace, and the core.

use prun_integration::*;
use serde_json::{Value, json};

use crate::inside::{column, path_with};
use crate::wire_up::with;

const SOURCE: &str = include_str!("../../programs/crashes.c");
const FLAGS: [&str; 3] = ["-g", "-O0", "-pthread"];
/// The frames of the scene `store`.
pub(crate) const STORE: &str = "store:store play:play main:main";

pub(crate) fn program() -> String {
    c_program("crashes", &FLAGS)
}

pub(crate) fn mpi_program(mpi: Mpi) -> String {
    mpi.program_with("crashes", &[&FLAGS[..], &["-DWITH_MPI"]].concat())
}

/// The place of the line that has this mark.
fn place(mark: &str) -> String {
    let mark = format!("/* at: {mark} */");
    let index = SOURCE.lines().position(|line| line.ends_with(&mark));
    format!("crashes.c:{}", index.unwrap() + 1)
}

/// The report's lines for frames that are given as `FUNCTION:MARK`.
pub(crate) fn frames(calls: &str) -> String {
    let calls = calls.split(' ').map(|call| call.split_once(':').unwrap());
    let lines = calls.map(|(function, mark)| format!("      {function}  {}\n", place(mark)));
    lines.collect()
}

fn traced(line: impl std::fmt::Display) -> Cmd {
    sh(format!("ulimit -c 0; exec prun -q --backtrace {line}"))
}

fn with_tool(site: Site, body: impl FnOnce()) {
    site.as_user().run(|| {
        if have_command("eu-stack") {
            let before = Inventory::take();
            body();
            before.restored();
        }
    });
}

#[test]
fn the_backtrace_starts_where_the_program_went_wrong() {
    with_tool(Site::isolated(), || {
        let null = ": invalid address 0x0\n";
        let overflow = "stack overflow; `ulimit -s` is 8192 KiB\n";
        let thread = frames("store:store in_thread:thread");
        for (scene, status, said) in [
            ("store", 139, format!("got SIGSEGV{null}{}", frames(STORE))),
            ("thread", 139, format!("{null}{thread}")),
            (
                "jump",
                139,
                format!("{null}      ??\n{}", frames("play:jump main:main")),
            ),
            (
                "array",
                139,
                format!(
                    "{overflow}{}",
                    frames("fill_array:array play:fill main:main")
                ),
            ),
            (
                "recurse",
                139,
                format!("{}      ... the frame above, 25", frames("recurse:recurse")),
            ),
            // The program's handlers run, and are left out of the backtrace.
            (
                "leave-store",
                8,
                format!("got SIGSEGV{null}{}", frames(STORE)),
            ),
            (
                "give-up-store",
                134,
                format!("got SIGSEGV{null}{}", frames(STORE)),
            ),
            ("pass-on-thread", 139, format!("{null}{thread}")),
            // This handler has no stack to run on.
            ("leave-recurse", 139, overflow.into()),
            // A fault that the program has got over is no cause.
            ("probe-assert", 134, frames("fail_later:assert")),
        ] {
            let line = format!(
                "ulimit -c 0; ulimit -s 8192; prun --backtrace -n 2 {} {scene} 1",
                program()
            );
            let outcome = sh(line).exits(status).says("prun: rank 1 on ").says(&said);
            assert_eq!(outcome.stdout.contains("handled"), status == 8, "{outcome}");
            assert_eq!(
                outcome.stderr.contains(" in thread "),
                scene.contains("thread")
            );
        }
        traced(format!("-n 2 {} probe", program()))
            .ok()
            .quiet()
            .prints(["recovered"; 2]);
        traced(format!("-n 1 {} probe-exit", program()))
            .exits(3)
            .never_says("SIGSEGV");
    });
}

#[test]
fn other_languages_and_odd_programs_have_their_lines_too() {
    with_tool(Site::isolated(), || {
        if !["g++", "gfortran", "gdb"].into_iter().all(have_command) {
            return;
        }
        let grid = "namespace mesh { struct Grid { int cell(int at) {\nthrow at; } }; }
int main() { return mesh::Grid().cell(3); }\n";
        write("grid.cc", grid);
        let heat = "subroutine relax()\nreal, pointer :: cell => null()\ncell = 1\nend
program heat\ncall relax()\nend\n";
        write("heat.f90", heat);
        write("crashes.c", SOURCE);
        sh("g++ -g -O2 -o grid grid.cc; gfortran -g -o heat heat.f90
            cc -g -static -pthread -o static crashes.c; cc -s -pthread -o stripped crashes.c")
        .ok();
        traced("-n 1 ./grid")
            .exits(134)
            .says("got SIGABRT: raised by the program itself")
            .says("      mesh::Grid::cell(int)  grid.cc:2\n      main  grid.cc:3\n");
        traced("-n 1 ./heat")
            .exits(139)
            .says("Program received signal SIGSEGV")
            .says("0x0\n      relax_  heat.f90:3\n");
        traced("-n 1 ./static store")
            .exits(139)
            .says(&frames(STORE));
        traced("-n 1 ./stripped store")
            .exits(139)
            .says("0x0\n      ?? in stripped\n");

        // The program's file may be replaced while it runs, and have any name.
        let odd = r#"cp static 'a "b\ c'; exec 3< 'a "b\ c'"#;
        let only_gdb = path_with("gdb");
        for prun in ["prun", &only_gdb] {
            for run in [r#"'./a "b\ c'"#, "/proc/self/fd/3"] {
                let remove = if run.starts_with('/') {
                    "rm a\\ *"
                } else {
                    ":"
                };
                write(
                    "odd",
                    format!("PATH=/usr/bin; {odd}; {remove}; exec {run} store"),
                );
                sh(format!("ulimit -c 0; {prun} --backtrace -n 1 /bin/sh odd"))
                    .exits(139)
                    .says(&frames(STORE));
            }
        }
        sh(format!(
            "ulimit -c 0; {} --backtrace -n 1 ./static store",
            path_with("sh")
        ))
        .exits(139)
        .says("0x0\n      (no backtrace: the host has neither eu-stack nor gdb");
    });
}

#[test]
fn only_the_first_cause_is_shown_whatever_the_mpi_does_about_it() {
    with_tool(Site::cluster(2), || {
        for mpi in Mpi::installed() {
            let options = "--backtrace --report report.json -H n1,n2";
            // The second handler calls MPI_Abort, as PETSc's does.
            for (scene, status) in [("store", 139), ("give-up-store", 59)] {
                let line = format!("ulimit -c 0; prun {options} {} {scene} 1", mpi_program(mpi));
                let outcome = with(mpi, line).exits(status).says("prun: rank 1 on n2");
                let outcome = outcome.says(&format!("0x0\n{}", frames(STORE)));
                assert_eq!(outcome.stderr.matches(") got SIG").count(), 1, "{outcome}");
                let report: Value = serde_json::from_str(&read("report.json")).unwrap();
                let crash = &report["failure"]["crash"];
                assert_eq!([&crash["rank"], &crash["signal"]], [1, 11]);
                assert_eq!(crash["backtrace"]["cause"], "invalid address 0x0");
                let innermost =
                    json!({"function": "store", "source": place("store"), "library": null});
                assert_eq!(crash["backtrace"]["frames"][0], innermost);
            }
        }
        for options in ["-H n1:8,n2:8", "-H n1:2,n2:2 --keep-going"] {
            let all = traced(format!("{options} {} store", program())).exits(139);
            let all = all.says(&frames(STORE)).never_says("before that");
            assert_eq!(all.stderr.matches(") got SIG").count(), 1, "{all}");
        }
    });
}

#[test]
fn it_works_in_an_allocation_and_in_a_pool() {
    Site::cluster(2).slurm().as_user().run(|| {
        if !have_command("eu-stack") {
            return;
        }
        let ranks = format!("--backtrace -n 2 {} store 1", program());
        for prun in [
            "salloc -Q -N2 -n2 prun",
            "prunctl pool start -H n1:1,n2:1; prun --pool",
        ] {
            sh(format!("ulimit -c 0; {prun} {ranks}"))
                .exits(139)
                .says("rank 1 on n2")
                .says(&frames(STORE));
        }
        sh("prunctl pool stop").ok();
    });
}

#[test]
fn a_program_behind_a_wrapper_is_followed() {
    with_tool(Site::isolated(), || {
        let script = |text: &str| {
            write("run", text.replace("APP", &program()));
            sh("ulimit -c 0; prun --backtrace -n 1 sh run")
        };
        // timeout raises the signal that has ended its child.
        script("timeout 60 APP store; exit $?")
            .exits(139)
            .says(&frames(STORE));
        script("APP assert; APP store; exit 1")
            .exits(1)
            .says(&frames(STORE));
        script("APP store; true")
            .ok()
            .says("prun: in rank 0 on ")
            .says(&frames(STORE));
        // Another rank fails of it, while the script goes on.
        write(
            "run",
            format!(
                "[ $PRUN_RANK = 0 ] && {{ read it < fifo; exit 4; }}
            {} store; echo > fifo; exec sleep 600",
                program()
            ),
        );
        sh("mkfifo fifo; ulimit -c 0; prun --backtrace -n 2 sh run")
            .exits(4)
            .says("before that, in rank 1 on ")
            .says(&frames(STORE));
    });
}

#[test]
fn the_first_process_of_a_container_ends_of_its_fault() {
    Site::isolated().run(|| {
        if !have_command("eu-stack") {
            return;
        }
        for (scene, said) in [("store", STORE), ("thread", "store:store in_thread:thread")] {
            traced(format!("-n 1 unshare --pid --fork {} {scene}", program()))
                .exits(139)
                .says(&frames(said));
        }
    });
}

#[test]
fn a_traced_job_is_stopped_signalled_and_ended_as_any_other() {
    with_tool(Site::isolated(), || {
        let script =
            "trap 'echo got' USR1; echo up; exec 3<>fifo; while :; do read -u 3 || :; done";
        write("rank", script);
        let mut job = sh("mkfifo fifo; exec prun --backtrace -n 2 bash rank").spawn();
        job.await_lines(2);
        sh("prunctl signal STOP 1").ok();
        eventually("it is stopped", || {
            column("state") == ["sleeping", "stopped"]
        });
        let stacks = sh("prunctl stacks").ok().stdout;
        assert!(
            stacks.contains("main") && !stacks.contains("no stack"),
            "{stacks}"
        );
        assert_eq!(column("state")[1], "stopped");
        sh("prunctl signal CONT; prunctl signal USR1").ok();
        assert_eq!(job.await_lines(4)[..2], ["got"; 2]);
        job.signal("TERM");
        job.wait().exits(143).never_says("core");
        traced("-n 4 sh -c 'seq 100 | xargs -P 4 -n 1 true; setsid sleep 600 >&- 2>&- & exit 5'")
            .exits(5);
    });
}

#[test]
fn programs_that_trace_themselves_are_left_alone() {
    with_tool(Site::isolated(), || {
        if !have_command("gdb") {
            return;
        }
        write("crashes.c", SOURCE);
        sh("cc -fsanitize=leak -pthread -o leaks crashes.c").ok();
        for command in ["./leaks none", "sh -c './leaks none; exit $?'"] {
            traced(format!("-n 1 {command}")).ok().quiet();
        }
        let gdb = format!(
            "gdb -nx -batch -ex run -ex backtrace --args {} store",
            program()
        );
        let seen = traced(format!("-n 1 sh -c '{gdb}; true'")).ok().stdout;
        assert!(seen.contains(&place("play")), "{seen}");
        traced("-n 1 sh -c 'exit 139'")
            .exits(139)
            .says("no backtrace: ");
    });
}

/// The runtime is a stand-in, whose helper is setuid as that of a site's Apptainer may be.
#[test]
fn a_setuid_container_runtime_keeps_its_privileges() {
    with_tool(Site::isolated(), || {
        let starter = "./libexec/apptainer/bin/starter-suid";
        sh(format!(
            "install -D /usr/bin/env bin/apptainer; install -D -o 4242 -m 4755 /usr/bin/setpriv {starter}"
        ))
        .as_root()
        .ok();
        let is_privileged = |outcome: &Outcome| outcome.stdout.contains("euid: 4242");
        let direct = sh(format!("prun --backtrace -n 1 env {starter} --dump")).ok();
        assert!(!is_privileged(
            &direct.says("starter-suid runs without its setuid")
        ));
        let runtime = format!("-n 1 bin/apptainer {starter}");
        assert!(is_privileged(&traced(format!("{runtime} --dump")).ok()));
        let wait = "until grep -q 'TracerPid:.[1-9]' /proc/$$/status; do :; done";
        write("run", format!("{wait}; exec {} store", program()));
        traced(format!("{runtime} --euid $(id -u) sh run"))
            .exits(139)
            .says(&frames(STORE));
    });
}

/// Runs a program that crashes, with this limit on cores, and gives the JSON report's `crash` too.
fn crash_with_core_limit(limit: &str, launch: &str, program: &str) -> (Outcome, Value) {
    let line = format!("ulimit -Sc {limit}; prun --report report.json {launch} {program} store");
    let outcome = sh(line).exits(139);
    let report: Value = serde_json::from_str(&read("report.json")).unwrap();
    let outcome = outcome.says("run it again with --backtrace").says("core");
    (outcome, report["failure"]["crash"].clone())
}

#[test]
fn without_the_option_the_report_names_it() {
    Site::cluster(1).as_user().run(|| {
        let (_, json) = crash_with_core_limit("0", "-H n1", &program());
        assert_eq!([&json["backtrace"], &json["core_file"]], [&Value::Null; 2]);
        sh("prun -n 1 false")
            .exits(1)
            .never_says("core")
            .never_says("backtrace");
    });
}

/// Only on an emulated machine may a test choose where the kernel puts cores.
#[test]
fn the_report_names_the_core_file() {
    let program = program();
    Site::guest().deadline(600).run(|| {
        write("/proc/sys/kernel/core_pattern", "core");
        let (none, _) = crash_with_core_limit("0", "-n 1", &program);
        none.says("no core file, because `ulimit -c` is 0");
        for (launch, dumped) in [
            ("-n 1", json!(true)),
            ("-n 1 sh -c '\"$@\"; exit $?' sh", Value::Null),
        ] {
            let (outcome, json) = crash_with_core_limit("unlimited", launch, &program);
            let file = json["core_file"].as_str().unwrap();
            outcome.says(&format!(": {file}\n"));
            assert_eq!(json["core_dumped"], dumped);
            std::fs::remove_file(file).unwrap();
        }
        // Another user's core is not taken for that of a wrapper's program.
        sh("touch core; chown 65534 core; ulimit -c 0; prun -n 1 sh -c 'exit 139'")
            .exits(139)
            .says("no core file, because `ulimit -c` is 0");
    });
}

mod platforms {
    use super::*;

    #[test]
    #[ignore = "changes the kernel's settings, on an emulated machine"]
    fn cores_are_found_by_any_pattern() {
        let program = program();
        Site::guest().deadline(900).run(|| {
            let crash = |pattern: &str, option: &str| {
                write("/proc/sys/kernel/core_pattern", pattern);
                sh(format!(
                    "ulimit -c unlimited; prun {option} -n 1 {program} store"
                ))
                .exits(139)
            };
            let here = std::env::current_dir().unwrap().display().to_string();
            for option in ["", "--backtrace"] {
                let outcome = crash(&format!("{here}/dump-%e-%h-%s-%p-%t"), option);
                let file = sh(format!("ls {here}/dump-*; rm dump-*")).ok().stdout;
                outcome.says(&format!("core file: {file}"));
                crash("/no/such/core", option).says("it would be /no/such/core");
                crash("|/bin/dd of=/dev/null", option).says("the core went to /bin/dd");
            }
        });
    }

    #[test]
    #[ignore = "changes the kernel's settings, on an emulated machine"]
    fn yama_allows_backtraces_or_the_job_runs_without() {
        let program = program();
        Site::guest().deadline(900).run(|| {
            let crash = |scope: &str| {
                write("/proc/sys/kernel/yama/ptrace_scope", scope);
                let user = "setpriv --reuid 65534 --regid 65534 --clear-groups";
                sh(format!(
                    "ulimit -c 0; {user} prun --backtrace -n 1 sh -c '{program} store; exit $?'"
                ))
                .exits(139)
            };
            crash("1").says(&frames(STORE));
            crash("2").says("--backtrace cannot trace the ranks");
        });
    }
}
