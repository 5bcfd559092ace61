//! Seeing inside a job: `prunctl ps`, `stacks` and `signal`, and debuggers.

use prun_integration::*;
use serde_json::{Value, json};

use crate::wire_up::with;

const SLEEPERS: &str = "sh -c 'echo $PRUN_RANK $$; exec sleep 600'";

fn stuck(mpi: Mpi) -> String {
    mpi.program_with("mpi_stuck", &["-g", "-O0"])
}

#[track_caller]
pub(crate) fn ask(words: &str) -> Value {
    serde_json::from_str(&sh(format!("prunctl {words} --json")).ok().stdout).unwrap()
}

pub(crate) fn column(key: &str) -> Vec<Value> {
    let ranks = ask("ps")["jobs"][0]["ranks"].take();
    let ranks = ranks.as_array().into_iter().flatten();
    ranks.map(|rank| rank[key].clone()).collect()
}

/// A folder for `PATH` with just this tool.
pub(crate) fn path_with(tool: &str) -> String {
    sh(format!(
        "mkdir only-{tool}; ln -s $(which {tool}) only-{tool}"
    ))
    .ok();
    format!("PATH=$PWD/only-{tool} {}", built("prun"))
}

#[test]
fn ps_lists_every_rank_and_signal_reaches_the_chosen() {
    Site::cluster(3).as_user().run(|| {
        sh("prunctl ps").ok().prints([""; 0]).says("you have no job");
        let script = "trap 'echo got $PRUN_RANK' USR1; echo $PRUN_RANK $$; [ $PRUN_RANK != 3 ] || exit 0; \
            exec 3<>fifo; while :; do read -u 3 || :; done";
        write("rank", script);
        let mut job = sh("mkfifo fifo; exec prun --fanout 1 -H n1:2,n2,n3 --bind-to core bash rank").spawn();
        let lines = job.await_lines(4);
        let states = ["sleeping", "sleeping", "sleeping", "ended"];
        eventually("the last rank has ended", || column("state") == states);
        assert_eq!(column("host"), ["n1", "n1", "n2", "n3"]);
        assert_eq!(column("cpus")[..3], ["0", "1", "0"]);
        assert_eq!(column("status")[2..], [Value::Null, json!(0)]);
        for (rank, pid) in column("pid")[..3].iter().enumerate() {
            assert_eq!(lines[rank], format!("{rank} {pid}"));
        }
        assert!(column("memory_bytes")[0].as_u64().unwrap() > 100_000);
        let text = sh("prunctl ps").ok().stdout;
        let headline = format!("job {}: running, 4 ranks on 3 hosts", job.pid());
        assert!(text.starts_with(&headline) && text.ends_with("exited with status 0\n"), "{text}");

        sh("prunctl signal USR1 0,9").exits(2).says("no rank 9, only 0-3");
        sh("prunctl signal USR3").exits(2).says("no such signal");
        sh("prunctl signal USR1 2-1").exits(2).says("such as 0,4-7");
        sh("prunctl signal USR1 3").exits(1).says("rank 3 has ended");
        sh("prunctl signal sigusr1 1-2").ok().quiet();
        assert_eq!(job.await_lines(6)[4..], ["got 1", "got 2"]);
        sh("prunctl signal STOP 2").ok();
        eventually("it is stopped", || column("state")[1..3] == ["sleeping", "stopped"]);

        // The others are still shown when one host is silent.
        let agents = node(2).processes();
        let agent = agents.iter().find(|it| it.name == "prun-agent").unwrap();
        agent.signal("STOP");
        assert_eq!(column("state")[..3], ["sleeping", "sleeping", "unknown"]);
        agent.signal("CONT");
        sh("prunctl signal KILL 0").ok();
        job.wait().exits(137).says("rank 0 on n1");
    });
}

#[test]
fn jobs_are_told_apart_and_hidden_from_other_users() {
    Site::isolated().run(|| {
        let mut jobs = [1, 2].map(|n| sh(format!("exec prun -n {n} {SLEEPERS}")).spawn());
        jobs.iter_mut().for_each(|job| drop(job.await_lines(1)));
        assert_eq!(sh("prunctl ps --brief").ok().lines().len(), 2);
        sh("prunctl signal TERM")
            .exits(2)
            .says("choose a job with --job");
        sh("prunctl stacks -j 1").exits(2).says("no job 1");
        sh("prunctl ps").as_user().ok().says("you have no job");
        let call = "import socket
name = next(l.split()[-1] for l in open('/proc/net/unix') if '@prun/0/job/' in l)
s = socket.socket(socket.AF_UNIX); s.connect('\\0' + name[1:])
try: s.sendall(bytes([0xa7, 1, 0, 0, 0, 0])); print(b'sleep' in s.recv(999))
except ConnectionError: print(False)";
        let python = || cmd("/usr/bin/python3").args(["-c", call]);
        python().ok().prints(["True"]);
        python().as_user().ok().prints(["False"]);

        let [first, mut second] = jobs;
        first.signal("TSTP");
        eventually("it is suspended", || {
            sh("prunctl ps").ok().stdout.contains("it is suspended")
        });
        first.signal("KILL");
        first.wait();
        assert_eq!(ask("ps")["jobs"][0]["id"], second.pid().to_string());
        assert!(second.is_running());
    });
}

/// A call to a listener whose queue is full fails before the kernel says whose that is.
#[test]
fn a_socket_that_takes_no_calls_is_a_job_only_if_it_is_the_users_own() {
    Site::isolated().run(|| {
        let fill = "import signal, socket, sys
def fill(name):
    while True:
        with socket.socket(socket.AF_UNIX) as s:
            s.setblocking(False)
            try: s.connect(name)
            except BlockingIOError: return
start = f'@prun/{sys.argv[1]}/job/'
own = next('\\0' + l.split()[-1][1:] for l in open('/proc/net/unix') if start in l)
other = own.replace(f'/job/{sys.argv[2]}/', '/job/0/')
listener = socket.socket(socket.AF_UNIX); listener.bind(other); listener.listen(0)
fill(own); fill(other); print(flush=True); signal.pause()";
        let mut job = sh(format!("exec prun -n 1 {SLEEPERS}")).as_user().spawn();
        job.await_lines(1);
        job.signal("STOP");
        let (user, pid) = (sh("id -u").as_user().ok().stdout, job.pid().to_string());
        let python = cmd("/usr/bin/python3").args(["-c", fill, user.trim(), &pid]);
        let mut other_user = python.spawn();
        other_user.await_lines(1);
        let jobs = sh("prunctl ps").as_user().ok().stdout;
        let is_own = jobs.starts_with(&format!("job {pid}: it is suspended"));
        assert!(is_own && jobs.lines().count() == 1, "{jobs}");
        job.signal("CONT");
    });
}

#[test]
fn the_rank_that_a_fence_waits_for_is_named() {
    Site::cluster(2).run(|| {
        let mut programs: Vec<_> = Mpi::installed()
            .into_iter()
            .map(|mpi| (mpi, String::new()))
            .collect();
        let newer = crate::wire_up::libpmix_5();
        programs.extend(newer.map(|path| (Mpi::Ompi5, format!("-x PRUN_LIBPMIX={path}"))));
        for (mpi, options) in programs {
            let line = format!("exec prun {options} -H n1:2,n2 {} init 1", stuck(mpi));
            let mut job = with(mpi, line).spawn();
            job.await_lines(3);
            // The MPICH family's rank 0 may wait for its node's other rank in shared memory instead.
            let by_pmix = matches!(mpi, Mpi::Ompi4 | Mpi::Ompi5);
            let mut text = String::new();
            let named = within(30, || {
                text = sh("prunctl ps").ok().stdout;
                let both = text.contains("for 2 ranks: 0 on n1 (pid")
                    && text.matches("not in MPI").count() == 1;
                text.contains("a fence waits for 1 rank: 1 on n1 (pid") || (both && !by_pmix)
            });
            assert!(named, "{mpi}: {text}");
            let missing = ask("ps")["jobs"][0]["missing_from_fence"].take();
            assert_eq!(
                missing.as_array().unwrap().last(),
                Some(&json!({"job": 0, "rank": 1}))
            );
            assert_eq!(column("joined"), [true, false, true]);
            job.signal("TERM");
            job.wait().exits(143);
        }
    });
}

#[test]
fn the_odd_rank_stands_out_under_either_tool() {
    Site::cluster(2).as_user().run(|| {
        if !(Mpi::Ompi4.have() && have_command("gdb") && have_command("eu-stack")) {
            return;
        }
        let program = stuck(Mpi::Ompi4);
        let here = format!("{} -n 3 {program} barrier 1", path_with("gdb"));
        let wrapped = format!("prun -H n1:3,n2:3 sh -c '{program} barrier 4; :'");
        // The tools cannot attach to a rank that its agent traces, and read a copy of its stack.
        let traced = |line: &String| line.replace("prun -", "prun --backtrace -");
        let lines = [
            (traced(&here), 3, 1),
            (traced(&wrapped), 6, 4),
            (here, 3, 1),
            (wrapped, 6, 4),
        ];
        for (line, size, odd) in lines {
            let mut job = with(Mpi::Ompi4, format!("exec env {line}")).spawn();
            job.await_lines(size);
            let mut groups = Value::Null;
            eventually("all have arrived", || {
                groups = ask("stacks")["groups"].take();
                groups.as_array().unwrap().len() == 2
            });
            assert_eq!(groups[0]["ranks"].as_array().unwrap().len(), size - 1);
            let barrier = json!([[
                {"function": "MPI_Barrier", "source": null, "library": null},
                {"function": "main", "source": "mpi_stuck.c:30", "library": null},
            ]]);
            assert_eq!(groups[0]["threads"], barrier);
            assert_eq!(groups[1]["ranks"], json!([{"job": 0, "rank": odd}]));
            // The C library's own frames above it differ from release to release.
            let mut frames = groups[1]["threads"][0].as_array().unwrap().iter();
            assert!(frames.any(|it| it["function"] == "wander_off"), "{groups}");
            assert_eq!(column("in_fence"), vec![false; size]);
            if size == 6 {
                let full = sh("prunctl stacks --full").ok().stdout;
                assert!(
                    full.contains("  thread 2\n") && full.contains("1 rank: 4 on n2 (pid"),
                    "{full}"
                );
            }
            job.signal("TERM");
            job.wait().exits(143);
        }
    });
}

#[test]
fn a_timeout_shows_the_stacks_or_why_there_are_none() {
    Site::isolated().run(|| {
        if !have_command("eu-stack") {
            return;
        }
        let before = Inventory::take();
        let ranks = "-q --timeout 2 --get-stack-traces -n 9 /bin/sleep 600 : -n 1 /bin/true";
        sh(format!("prun {ranks}"))
            .exits(124)
            .says("with 9 ranks running\n  9 ranks: 0-8\n      ")
            .says("nanosleep")
            .says("(exited with status 0)\n      ended");
        sh(format!("{} {ranks}", path_with("sh")))
            .exits(124)
            .says("9 ranks: 0-8\n      no stack: the host has neither eu-stack nor gdb");
        sh("prun --get-stack-traces -n 1 true")
            .ok()
            .says("has no effect");
        before.restored();
    });
}

#[test]
fn held_ranks_wait_for_a_debugger() {
    Site::isolated().run(|| {
        if !have_command("gdb") {
            return;
        }
        let before = Inventory::take();
        let start = || {
            let mut job = sh("exec prun --stop-on-exec -n 2 printenv PRUN_RANK").spawn();
            job.until("the note", |now| now.stderr.contains("prunctl signal CONT"));
            eventually("both are stopped", || column("state") == ["stopped"; 2]);
            job
        };
        let mut job = start();
        let attach = format!(
            "gdb -nx -batch -p {} -ex 'info proc mappings'",
            column("pid")[1]
        );
        let seen = sh(attach).ok().stdout;
        // The loader has not begun. Its symbols would show that too, but need a debug package.
        let mapped = ["printenv", "ld-linux", "libc.so"].map(|file| seen.contains(file));
        assert_eq!(mapped, [true, true, false], "{seen}");
        assert_eq!(job.so_far().stdout, "");
        sh("prunctl signal CONT").ok();
        job.wait().exits(0).prints(["0", "1"]);

        let job = start();
        job.signal("INT");
        job.wait().exits(130).prints([""; 0]);
        before.restored();
    });
}

#[test]
fn a_script_drives_gdb_on_another_host() {
    Site::cluster(2).as_user().run(|| {
        if !(Mpi::Mpich5.have() && have_command("gdb")) {
            return;
        }
        let hello = Mpi::Mpich5.program_with("hello", &["-g", "-O0"]);
        let outcome = with(Mpi::Mpich5, format!("prun -H n1,n2 --gdb=1 {hello}"))
            .stdin("break hello.c:15\nrun\nset var sum = 41\ncontinue\n")
            .ok();
        for line in ["rank 0 of 2, sum 1,", "rank 1 of 2, sum 41,"] {
            assert!(outcome.stdout.contains(line), "{outcome}");
        }
        sh("prun -n 2 --gdb=2 true")
            .exits(2)
            .says("no rank 2 to run under gdb: the job has 2");
        sh("prun -n 2 --gdb=all true").exits(2).says("--gdb=3");
        sh(format!("{} -n 1 --gdb /bin/true", path_with("sh")))
            .exits(126)
            .says("gdb: not found in PATH");
    });
}

#[test]
fn a_rank_that_runs_under_gdb_is_said_to() {
    Site::isolated().run(|| {
        if !have_command("gdb") {
            return;
        }
        let line = "exec prun -n 1 --gdb /bin/sh -c 'echo up; exec sleep 600'";
        let mut job = sh(line).stdin("run\n").spawn();
        job.until("it runs", |now| now.stdout.contains("up\n"));
        assert_eq!(ask("stacks")["groups"][0]["error"], "it is in a debugger");
    });
}

#[test]
fn a_batch_job_is_seen_from_its_first_node() {
    Site::cluster(2).slurm().as_user().deadline(240).run(|| {
        write("job", format!("#!/bin/sh\nprun {SLEEPERS}\n"));
        let id = sh("sbatch --parsable -N2 -n2 -o out job").ok().stdout;
        let look = format!("srun --jobid {} --overlap -N1 -n1 -r0 prunctl", id.trim());
        eventually("both ranks run", || {
            std::fs::read_to_string("out").is_ok_and(|out| out.lines().count() == 2)
        });
        let text = sh(format!("{look} ps")).ok().stdout;
        assert!(
            text.contains("2 ranks on 2 hosts") && text.contains("1  n2"),
            "{text}"
        );
        sh(format!("{look} signal KILL 1")).ok();
        eventually("the job has ended", || read("out").contains("rank 1 on n2"));
    });
}
