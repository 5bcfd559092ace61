//! Python's frames in `prunctl stacks` and in backtraces.

use prun_integration::*;

use crate::inside::path_with;
use crate::wire_up::{home, with};

/// The Python of one of the peers' environments.
fn python(environment: &str) -> Option<String> {
    let path = || format!("{}/../{environment}/bin/python", home(Mpi::Ompi5));
    (Mpi::Ompi5.have() && have_command("eu-stack"))
        .then(path)
        .filter(|path| have_file(path))
}

/// Waits until the stacks have each of these pieces, and gives them.
#[track_caller]
fn await_stacks(options: &str, pieces: &[&str]) -> String {
    let mut text = String::new();
    let arrived = within(60, || {
        text = sh(format!("prunctl stacks {options}")).ok().stdout;
        pieces.iter().all(|piece| text.contains(piece))
    });
    assert!(arrived, "{text}");
    text
}

#[test]
fn a_rank_that_waits_in_mpi4py_shows_its_line_and_its_call() {
    Site::cluster(2).as_user().run(|| {
        let Some(python) = python("mpi4py").filter(|_| Mpi::Ompi4.have()) else {
            return;
        };
        let script = "import threading, time
from mpi4py import MPI
def load():
    time.sleep(600)
def main():
    threading.Thread(target=load, daemon=True).start()
    print('up')
    if MPI.COMM_WORLD.rank == 2:
        load()
    MPI.COMM_WORLD.Barrier()
main()
";
        write("my job.py", script);
        let waiting = "\n    MPI_Barrier\n    main  my job.py:10\n    <module>  my job.py:11\n1 rank: 2 on n2";
        let late = "nanosleep\n    load  my job.py:4\n    main  my job.py:9\n";
        for option in ["", "--backtrace"] {
            let line = format!("exec prun {option} -H n1:2,n2 {python} 'my job.py'");
            let mut job = with(Mpi::Ompi4, line).deadline(120).spawn();
            job.await_lines(3);
            assert!(await_stacks("", &[waiting, late]).starts_with("2 ranks: 0 on n1"));
            if option.is_empty() {
                await_stacks("--full", &["load  my job.py:4\n    Thread.run  threading.py:"]);
            }
            job.signal("TERM");
            job.wait().exits(143);
        }
    });
}

#[test]
fn a_rank_that_waits_in_torch_shows_its_line_and_its_call() {
    Site::isolated().deadline(240).run(|| {
        let Some(python) = python("torch") else {
            return;
        };
        let script = "import time, torch, torch.distributed as dist
dist.init_process_group('gloo')
print('joined')
if dist.get_rank() == 1:
    time.sleep(600)
dist.all_reduce(torch.ones(3))
";
        write("train.py", script);
        let line = format!("exec prun --torch -n 2 {python} train.py");
        let mut job = sh(line)
            .env("GLOO_SOCKET_IFNAME", "lo")
            .deadline(200)
            .spawn();
        job.until("both have joined", |now| {
            now.stdout.matches("joined").count() == 2
        });
        let waiting = [
            "\n    c10d::",
            "\n    all_reduce  distributed_c10d.py:",
            "<module>  train.py:6\n",
        ];
        let text = await_stacks("", &[&waiting[..], &["<module>  train.py:5\n"]].concat());
        assert!(
            !text.contains("PyEval") && !text.contains("pybind11"),
            "{text}"
        );
        job.signal("TERM");
        job.wait().exits(143);
    });
}

#[test]
fn a_crash_in_a_python_thread_shows_the_script_beside_the_native_frames() {
    Site::isolated().as_user().run(|| {
        let Some(newer) = python("torch") else {
            return;
        };
        let script = "import ctypes, threading
def peek():
    ctypes.string_at(0)
threading.Thread(target=peek).start()
";
        write("peek.py", script);
        // faulthandler has a handler of its own, which raises the signal again.
        for python in [
            "/usr/bin/python3".into(),
            format!("{newer} -X faulthandler"),
        ] {
            let outcome = sh(format!(
                "ulimit -c 0; prun --backtrace -n 1 {python} peek.py"
            ))
            .exits(139)
            .says("got SIGSEGV in thread")
            .says("      ffi_call")
            .says("      peek  peek.py:3\n      Thread.run  threading.py:")
            .never_says("PyEval");
            assert_eq!(
                outcome.stderr.contains("Fatal Python error"),
                python.contains("-X")
            );
        }
        sh(format!(
            "ulimit -c 0; {} --backtrace -n 1 /usr/bin/python3 peek.py",
            path_with("sh")
        ))
        .exits(139)
        .says("peek  peek.py:3")
        .says("(no native frames: the host has neither eu-stack nor gdb");
        sh(format!(
            "ulimit -c 0; cp {} .; PATH=/usr/bin ./prun --backtrace -n 1 python3 peek.py",
            built("prun")
        ))
        .exits(139)
        .says("PyEval_EvalFrame")
        .says("(no Python frames: the host has no prunctl)");
    });
}
