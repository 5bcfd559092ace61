//! Docker, whose containers are no children of their ranks.

use std::path::Path;

use prun_integration::{Mpi, Site, eventually, have_command, read, sh, write};

use crate::jobs::{hello_lines, installed, prun};

/// Notes its arguments. It has two containers until they are killed, which takes a while.
const STAND_IN: &str = r#"#!/bin/bash
# This is not podman.
echo "$DOCKER_HOST $*" >>asked
case " $* " in
*" run "*" fail ") exit 3 ;;
*" run "*" stubborn ") trap '' TERM; rm -f stopped; echo up; exec sleep 600 ;;
*" run "*" stay ") trap 'exit 1' TERM; rm -f stopped; echo up; sleep 600 & wait ;;
*" ps "*) [ ! -e refuse ] || { echo permission denied >&2; exit 1; }
    echo WARNING: something >&2; [ -e stopped ] || printf '%012d\n' 0 1 ;;
*" KILL "*) sleep "$(cat pause)"; touch stopped ;;
esac
"#;
const DOCKER: &str = "env DOCKER_HOST=here nice ./docker -l warn run";

/// Takes the commands that the stand-in has got: those that start a container, and the others.
fn take_asked() -> (Vec<String>, Vec<String>) {
    let text = read("asked");
    write("asked", "");
    (text.lines().map(String::from)).partition(|line| line.contains(" run "))
}

/// Checks that the job's containers were killed, and gives the signals that they were sent.
#[track_caller]
fn signals_of_stopped() -> Vec<String> {
    let (runs, mut others) = take_asked();
    let mut words = runs[0].split(' ');
    let label = words.find_map(|it| it.strip_prefix("--label=")).unwrap();
    others.retain(|it| *it != format!("here -l warn ps --quiet --filter label={label}"));
    assert!(Path::new("stopped").exists());
    let signal = |line: &String| {
        let rest = line.strip_prefix("here -l warn kill --signal ")?;
        Some(rest.strip_suffix(" 000000000000 000000000001")?.to_owned())
    };
    others.iter().map(|it| signal(it).expect(it)).collect()
}

#[test]
fn the_containers_of_killed_ranks_are_stopped_before_the_job_ends() {
    Site::cluster(1).run(|| {
        write("docker", STAND_IN);
        let interrupt = |options: &str, program: &str, signal: &str| {
            let line = format!("exec prun {options} -n 1 {DOCKER} image {program}");
            let mut job = sh(line).spawn();
            job.await_lines(1);
            job.signal(signal);
            job.wait()
        };
        // This is longer than any daemon may take to leave.
        write("pause", "4");
        sh("prunctl pool start -H n1").ok();
        for options in ["-H n1 --grace 0", "--pool --grace 0"] {
            interrupt(options, "stubborn", "TERM").never_says("may still run");
            assert_eq!(signals_of_stopped(), ["KILL"]);
        }
        sh("prunctl pool stop").ok();
        write("pause", "0");
        // A client that dies at once has passed nothing on, so its container keeps the grace period.
        let mut job = sh(format!("exec prun --grace 500 -n 1 {DOCKER} image stay")).spawn();
        job.await_lines(1);
        job.signal("TERM");
        eventually("it is asked to end", || read("asked").contains("TERM"));
        assert!(!Path::new("stopped").exists());
        job.signal("INT");
        job.wait().never_says("may still");
        assert_eq!(signals_of_stopped(), ["TERM", "KILL"]);
        interrupt("-H n1 --grace 0", "stubborn", "KILL");
        eventually("the agent stops them", || {
            read("asked").matches(" ps ").count() == 2
        });
        assert_eq!(signals_of_stopped(), ["KILL"]);

        write("refuse", "");
        interrupt("", "stay", "TERM").says("may still run: permission denied");
    });
}

#[test]
fn a_container_on_this_host_gets_the_ranks_binding() {
    Site::isolated().run(|| {
        write("docker", STAND_IN);
        let own = "sed -n 's/^Cpus_allowed_list:.//p' /proc/self/status";
        let cpus = sh(format!("prun -n 1 --bind-to core {own}")).ok().stdout;
        let options = |line: &str| {
            prun(&format!("-n 1 {line} image fail")).exits(3);
            let (runs, others) = take_asked();
            assert!(others.is_empty(), "{others:?}");
            let binding = format!(" --cpuset-cpus={} ", cpus.trim());
            assert_eq!(runs[0].contains("--cpuset"), runs[0].contains(&binding));
            (runs[0].contains(&binding), runs[0].contains("--label"))
        };
        assert_eq!(options("--bind-to core ./docker run"), (true, true));
        assert_eq!(options("--bind-to none ./docker run -d"), (false, false));
        let remote = "--bind-to core ./docker -H ssh://other run";
        assert_eq!(options(remote), (false, true));
        write("docker", format!("{STAND_IN}exec podman\n"));
        assert_eq!(options("--bind-to core ./docker run"), (false, false));
    });
}

/// Starts Docker's service, and makes the image `app`, which borrows the machine's programs.
const START_SERVICE: &str = r#"set -e
mkdir /run/d; mount -t tmpfs tmpfs /run/d; cd /run/d
# The service gives up if its helpers are slow to start, as they are on a busy emulator.
until DOCKER_RAMDISK=1 dockerd --data-root $PWD/data --exec-root $PWD/exec --storage-driver vfs \
    --iptables=false --bridge=none --ip-masq=false; do sleep 1; done </dev/null >log 2>&1 &
until docker info >/dev/null 2>&1; do sleep 1; done
chmod 666 /run/docker.sock
mkdir -p image/usr image/etc; mkdir -m 1777 image/tmp
for name in bin lib lib64 sbin; do ln -s usr/$name image/$name; done
tar -C image -c . | docker import - app
"#;

const AS_NOBODY: &str = "cd /tmp; HOME=/tmp setpriv --reuid 65534 --regid 65534 --clear-groups";
const JOB: &str = "/run/app/prun -n 2 --bind-to core --grace 1";
const RUN: &str = "docker run --rm --network=host --ipc=host --pid=host \
    -v /usr:/usr -v /etc:/etc:ro -v /run/app:/app";
const ONE_FAILS_AND_ONE_STAYS: &str = r#"sh -c 'trap "" TERM
    [ $PRUN_RANK = 0 ] || { touch /dev/shm/up; sleep 900; }
    until [ -e /dev/shm/up ]; do sleep 1; done; exit 3'"#;

#[test]
#[ignore = "needs `setup platforms`"]
fn platforms_have_docker_run_mpi_on_the_ranks_cpus_and_leave_no_container() {
    if !have_command("dockerd") {
        return;
    }
    let builds = Vec::from_iter(installed([Mpi::Ompi4, Mpi::Mpich4]));
    let programs = Vec::from_iter(builds.iter().map(|mpi| mpi.program("hello")));
    Site::guest().deadline(1500).run(|| {
        sh(START_SERVICE).deadline(300).ok();
        sh("mkdir -m 755 /run/app; cp $(command -v prun) /run/app").ok();
        let run = |options: &str, command: &str| {
            let line = format!("{AS_NOBODY} {JOB} {RUN} {options} app {command}");
            sh(line).deadline(300)
        };
        let own_user = "--user 65534:65534";
        for program in &programs {
            sh(format!("cp {program} /run/app/hello")).ok();
            run(own_user, "/app/hello")
                .ok()
                .prints(hello_lines(&[2, 2]));
            assert_ne!(run("", "/app/hello").run().says("add --user").status, 0);
        }
        let cpus = "sh -c 'echo $PRUN_RANK $(grep Cpus_allowed_list /proc/self/status)'";
        run(own_user, cpus)
            .ok()
            .prints(["0 Cpus_allowed_list: 0", "1 Cpus_allowed_list: 1"]);
        run(own_user, ONE_FAILS_AND_ONE_STAYS)
            .exits(3)
            .never_says("may still run");
        sh("docker ps --quiet").ok().prints([""; 0]);
        // The guide gives this option for scripts.
        let passed = "--env-file <(env | grep -E '^(PMI|OMPI_|MPIR_|I_MPI_|UCX_|FI_|PRUN_)')";
        let script = format!("#!/bin/bash\n{RUN} {own_user} {passed} app /app/hello\n");
        write("/run/app/script", script);
        sh(format!("{AS_NOBODY} {JOB} /run/app/script"))
            .deadline(300)
            .ok()
            .prints(hello_lines(&[2, 2]));
    });
}
