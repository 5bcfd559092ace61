//! What a rank has printed arrives however it ends, and tools that write data are not disturbed.

use prun_integration::{Mpi, Site, c_program, have_command, sh, write};

#[test]
fn an_mpi_job_that_crashes_loses_no_line() {
    Site::isolated().run(|| {
        // The packer leaves this wrapper with a pipe.
        write(
            "wrapper",
            "#!/bin/sh\n$APP crash || exit; gzip -c wrapper\n",
        );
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
        let perl = r#"perl -e 'print "step\n" for 1..20; kill 9, $$'"#;
        for (command, status) in [
            (format!("{program} crash"), 139),
            (format!("{fixed} exit"), 3),
            (format!("--timeout 2 {program} hang"), 124),
            (format!("nice sh -c '{program} exit; exit $?'"), 3),
            ("./wrapper exit".into(), 3),
            (python.into(), 3),
            (perl.into(), 137),
        ] {
            let outcome = sh(format!("ulimit -c 0; prun -n 1 {command}")).exits(status);
            assert_eq!(outcome.lines().len(), 20, "{outcome}");
        }
    });
}

#[test]
fn no_line_is_lost_behind_any_wrapper() {
    Site::isolated().run(|| {
        let program = c_program("early_end", &[]);
        let body = r#"for (int i = 0; i < 20; i++) fprintf(stdout, "%d\n", i); _Exit(3);"#;
        write(
            "other.c",
            format!("#include <stdio.h>\n#include <stdlib.h>\nint main() {{ {body} }}"),
        );
        sh(format!(
            "mkdir sub; cp {program} sub/app; cp {program} perf; cc -o other other.c"
        ))
        .ok();
        write("inner", "#!/bin/sh\nsub/app exit\n");
        write("any", "#!/bin/sh\nshift; exec \"$@\"\n");
        write(
            "run.py",
            "import subprocess\nexit(subprocess.call(['app', 'exit']))\n",
        );
        let keeps_lines = |command: &str| {
            let outcome = sh(format!("PATH=$PWD/sub:$PATH prun -n 1 {command}")).exits(3);
            assert_eq!(outcome.lines().len(), 20, "{command}: {outcome}");
        };
        for command in [
            "./other exit",
            "./perf exit",
            "bash inner",
            "bash <inner",
            "env A=1 app exit",
            "timeout -s KILL 60 nice app exit",
            "./any 1 app exit",
            "python3 run.py",
        ] {
            keeps_lines(command);
        }
        for script in [
            "cd sub && ./app exit",
            "$(dirname $0)/sub/app exit",
            "$PWD/sub/app exit 2>>errors",
            "APP=app; nice $APP exit",
            "./inner",
            "THREADS=$(nproc) ZIP=/bin/gzip app exit",
            "test 'step #1'; app exit",
            "app $(echo exit | cat)",
            "# Unpack with tar; gzip\napp exit # or; gzip",
            "tar cf x.tar inner; tar xf - <x.tar; gzip -f x.tar; app exit",
            "tar c inner | gzip >x.tgz; ls x.tgz | xargs gzip -t; app exit",
            "n=$(gzip -c inner | wc -c); n=$(echo 1 | jq .); app exit",
        ] {
            write("wrapper", format!("#!/bin/bash\n{script}\n"));
            keeps_lines("./wrapper");
        }
    });
}

#[test]
fn other_tools_print_what_they_would_to_a_file() {
    Site::isolated().run(|| {
        let program = c_program("early_end", &[]);
        sh(format!("cp {program} a; cp a b")).ok();
        write("quiet", "#!/bin/sh\n$NOTHING\n");
        write("jq", "#!/bin/sh\ntest -t 1 || echo plain\n");
        for command in ["ls ./a ./b", "nice ls ./a ./b", "sh -c 'cd .; ls ./a ./b'"] {
            sh(format!("prun -n 1 {command}"))
                .ok()
                .prints(["./a", "./b"]);
        }
        sh("PATH=$PWD:$PATH prun -n 1 sh -c './quiet; jq .'")
            .ok()
            .prints(["plain"]);
        // The documented way to a pipe for bulk data.
        sh("prun -n 1 sh -c './quiet | cat; test ! -t 1'").ok();

        let show = "prun -n 1 sh -c './quiet; echo $NO_COLOR $PAGER $GIT_PAGER'";
        sh(format!("unset NO_COLOR GIT_PAGER; PAGER=mine {show}"))
            .ok()
            .prints(["1 mine cat"]);
        if have_command("git") {
            sh("git init -q && git -c user.name=a -c user.email=a@b commit --allow-empty -m one")
                .ok();
            let job = "TERM=xterm prun -n 1 sh -c './quiet; git -c core.pager=false log --oneline'";
            let log = sh(format!(
                "unset NO_COLOR GIT_PAGER GIT_CONFIG_PARAMETERS; {job}"
            ))
            .ok();
            assert_eq!(log.stdout, sh("git log --oneline").ok().stdout);
        }
    });
}

#[test]
fn data_passes_unchanged_and_tools_see_no_terminal() {
    Site::isolated().run(|| {
        let program = c_program("early_end", &[]);
        sh("head -c 3000000 /dev/urandom >data").ok();
        write("pack", "#!/bin/sh\n$NOTHING; gzip -9 2>>errors\n");
        write("any", "#!/bin/sh\nshift; exec \"$@\"\n");
        for command in ["gzip", "sh -c gzip", "./pack", "sh pack", "./any 1 gzip"] {
            sh(format!("prun -n 1 {command} <data | gunzip | cmp - data")).ok();
        }
        sh(format!(
            "prun -n 1 gzip -c {program} | gunzip | cmp - {program}"
        ))
        .ok();
        for script in ["$NOTHING; tar cf - data", "(cd . && tar c data)"] {
            sh(format!("prun -n 1 sh -c '{script}' | tar xO | cmp - data")).ok();
        }
        // A command that prun cannot follow brings a terminal, which must change no byte either.
        sh("prun -n 1 sh -c '$NOTHING; test -t 1 && cat data' | cmp - data").ok();
        sh("PYTHONUNBUFFERED= prun -n 1 printenv PYTHONUNBUFFERED")
            .ok()
            .prints([""]);
    });
}
