//! What a rank has printed arrives however it ends, and tools that write data are not disturbed.

use prun_integration::{Mpi, Site, c_program, sh, write};

#[test]
fn an_mpi_job_that_crashes_loses_no_line() {
    Site::isolated().run(|| {
        // This wrapper hides the program's name from prun.
        write("wrapper", "#!/bin/sh\nulimit -c 0; $APP crash\n");
        for mpi in Mpi::installed() {
            let program = mpi.program_with("early_end", &["-DWITH_MPI"]);
            for command in ["$APP crash", "./wrapper"] {
                let job = sh(format!("ulimit -c 0; prun -n 2 {command}"));
                let outcome = job.env("APP", &program).envs(mpi.env()).run();
                assert_ne!(outcome.status, 0, "{mpi}: {outcome}");
                assert_eq!(
                    outcome.stdout.matches("step ").count(),
                    40,
                    "{mpi}: {outcome}"
                );
            }
        }
    });
}

#[test]
fn a_plain_program_that_ends_early_loses_no_line() {
    Site::isolated().run(|| {
        let program = c_program("early_end", &[]);
        let fixed = c_program("early_end", &["-static"]);
        write("wrapper", format!("#!/bin/sh\ncd /\n{program} \"$@\"\n"));
        let python = "python3 -c 'import os; [print(\"step\") for _ in range(20)]; os._exit(3)'";
        for (command, status) in [
            (format!("{program} crash"), 139),
            (format!("{fixed} exit"), 3),
            (format!("--timeout 2 {program} hang"), 124),
            (format!("nice sh -c '{program} exit; exit $?'"), 3),
            ("./wrapper exit".into(), 3),
            (python.into(), 3),
        ] {
            let outcome = sh(format!("ulimit -c 0; prun -n 1 {command}")).exits(status);
            assert_eq!(outcome.lines().len(), 20, "{outcome}");
        }
    });
}

#[test]
fn data_passes_unchanged_and_tools_see_no_terminal() {
    Site::isolated().run(|| {
        let program = c_program("early_end", &[]);
        sh("head -c 3000000 /dev/urandom >data").ok();
        write("pack", format!("#!/bin/sh\ntest -x {program} && gzip\n"));
        for command in ["gzip", "sh -c gzip", "./pack"] {
            sh(format!("prun -n 1 {command} <data | gunzip | cmp - data")).ok();
        }
        sh(format!(
            "prun -n 1 gzip -c {program} | gunzip | cmp - {program}"
        ))
        .ok();
        // Naming the program brings a terminal, which must change no byte either.
        let script = format!("test -t 1 && cat data || echo {program}");
        sh(format!("prun -n 1 sh -c '{script}' | cmp - data")).ok();
        sh("PYTHONUNBUFFERED= prun -n 1 printenv PYTHONUNBUFFERED")
            .ok()
            .prints([""]);
    });
}
