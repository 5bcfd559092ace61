//! Wire-up on one host: every MPI, and plain clients of each protocol.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::jobs::{hello_lines, installed};
use prun_integration::*;
use prun_pmix_server::{App, Config, Host, Namespace, Reply, Server};

/// A script run with an MPI's variables.
pub(crate) fn with(mpi: Mpi, script: impl AsRef<str>) -> Cmd {
    // Open MPI 5 sleeps for a second when it closes its libfabric component.
    sh(script.as_ref())
        .envs(mpi.env())
        .env("OMPI_MCA_btl", "^ofi,openib")
        .deadline(30)
}

pub(crate) fn scenes(mpi: Mpi) -> String {
    mpi.program_with("mpi_scenes", &["-rdynamic"])
}

/// The folder of a conda-forge build.
pub(crate) fn home(mpi: Mpi) -> String {
    let launcher = mpi.launcher();
    Path::new(&launcher)
        .ancestors()
        .nth(2)
        .unwrap()
        .display()
        .to_string()
}

/// The libpmix 5 that comes with Open MPI 5.
pub(crate) fn libpmix_5() -> Option<String> {
    Mpi::Ompi5
        .have()
        .then(|| format!("{}/lib/libpmix.so.2", home(Mpi::Ompi5)))
}

pub(crate) fn libpmi2_program() -> Option<String> {
    have_file("/usr/include/slurm/pmi2.h").then(|| c_program("pmi2_exchange", &["-lpmi2"]))
}

/// A problem that HPC Challenge solves in a moment, on a grid of `rows` by `columns` ranks.
pub(crate) fn hpcc_succeeds(placement: &str, rows: u32, columns: u32) {
    if !have_command("hpcc") {
        return;
    }
    // hpcc reads values by line number: sizes, block sizes, the grid, and then choices of algorithm.
    let values = format!(
        "- - - 8 1 200 1 40 0 1 {rows} {columns} 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 0 0 0 "
    );
    write("hpccinf.txt", values.replace(' ', "\n"));
    with(Mpi::Ompi4, format!("prun {placement} hpcc")).ok();
    let results = read("hpccoutf.txt");
    let ranks = format!("CommWorldProcs={}", rows * columns);
    for line in ["Success=1", &ranks] {
        assert!(
            results.lines().any(|found| found == line),
            "no {line} in\n{results}"
        );
    }
}

fn assert_no_files_left() {
    sh("find /dev/shm \"$TMPDIR\" -mindepth 1")
        .ok()
        .prints([""; 0]);
}

#[test]
fn every_mpi_runs_twice_in_a_script_and_behind_subprocess() {
    Site::isolated().run(|| {
        write("twice", "#!/bin/sh -e\n\"$1\"\npython3 -Sc 'import subprocess, sys; subprocess.run(sys.argv[1:], check=True)' \"$1\"\n");
        for mpi in Mpi::installed() {
            let job = with(mpi, format!("prun -n 2 ./twice {}", mpi.program("hello"))).ok();
            job.prints([hello_lines(&[2, 2]), hello_lines(&[2, 2])].concat()).quiet();
        }
        assert_no_files_left();
    });
}

#[test]
fn crowded_ranks_share_memory_and_yield() {
    Site::isolated().run(|| {
        let cpu = "$(taskset -cp $$ | grep -o '[0-9]*$')";
        for mpi in Mpi::installed() {
            let job = with(
                mpi,
                format!("taskset -c {cpu} prun -n 2 {} neighbours", scenes(mpi)),
            )
            .ok();
            // MPICH 4 cannot be told to yield.
            job.prints([
                "shared memory",
                if mpi == Mpi::Mpich4 {
                    "spun"
                } else {
                    "yielded"
                },
            ]);
        }
    });
}

#[test]
fn an_abort_sets_the_status_and_leaves_no_files() {
    Site::isolated().run(|| {
        for mpi in Mpi::installed() {
            with(mpi, format!("prun -n 2 {} abort", scenes(mpi)))
                .exits(42)
                .says("rank 1")
                .says("MPI_A");
            assert_no_files_left();
        }
    });
}

#[test]
fn a_program_may_have_two_sessions_in_turn() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Mpich5, Mpi::Ompi5]) {
            // Open MPI's UCX components crash in the second session, under mpirun too.
            with(mpi, format!("prun -n 2 {}", mpi.program("mpi_sessions")))
                .env("OMPI_MCA_pml", "ob1")
                .env("OMPI_MCA_osc", "^ucx")
                .ok()
                .prints(["ok", "ok"]);
        }
    });
}

#[test]
fn programs_know_their_number_whatever_tmpdir_is_with_only_loopback() {
    Site::isolated().options(["--loopback"]).run(|| {
        let odd = std::env::current_dir()
            .unwrap()
            .join("a b,c;d:e=é%s'")
            .join("x".repeat(200));
        std::fs::create_dir_all(&odd).unwrap();
        for mpi in Mpi::installed() {
            let job = with(
                mpi,
                format!("prun -n 1 {0} apps : -n 1 {0} apps", scenes(mpi)),
            );
            // Here Intel MPI speaks PMIx, in which it does not ask for the number.
            let second = format!("rank 1 runs program {}", u8::from(mpi != Mpi::Impi));
            job.env("TMPDIR", &odd)
                .ok()
                .prints(["rank 0 runs program 0", &second]);
        }
        assert_eq!(odd.read_dir().unwrap().count(), 0);
    });
}

#[test]
fn open_mpi_runs_where_dev_shm_is_read_only() {
    Site::isolated().run(|| {
        sh("mount -o remount,ro /dev/shm").ok();
        let long = std::env::current_dir().unwrap().join("x".repeat(120));
        std::fs::create_dir(&long).unwrap();
        for (mpi, folder) in
            installed([Mpi::Ompi4, Mpi::Ompi5]).zip([long.parent().unwrap(), &long])
        {
            with(mpi, format!("prun -n 2 {}", mpi.program("hello")))
                .env("TMPDIR", folder)
                .ok()
                .prints(hello_lines(&[2, 2]));
        }
    });
}

#[test]
fn a_rank_can_start_a_job_of_its_own() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Mpich4]) {
            let job = with(mpi, format!("prun -n 2 prun -n 1 {}", mpi.program("hello"))).ok();
            job.prints([hello_lines(&[1]), hello_lines(&[1])].concat());
        }
    });
}

#[test]
fn mpi4py_finds_the_launcher_that_it_expects() {
    Site::isolated().run(|| {
        write(
            "sum.py",
            "from mpi4py import MPI\nprint(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1))\n",
        );
        for mpi in installed([Mpi::Ompi5, Mpi::Mpich5]) {
            let python = format!("{}/../mpi4py/bin/python", home(mpi));
            if have_file(&python) {
                // It only warns of a launcher that seems to be another MPI's.
                let job = with(mpi, format!("prun -n 2 {python} -W error -m mpi4py sum.py"));
                job.env("MPI4PY_LIBMPI", format!("{}/lib/libmpi.so", home(mpi)))
                    .ok()
                    .prints(["3", "3"])
                    .quiet();
            }
        }
    });
}

#[test]
fn openshmem_runs() {
    Site::isolated().run(|| {
        if Mpi::Ompi5.have() {
            let ring = Mpi::Ompi5.program_with("shmem_ring", &["-loshmem"]);
            with(Mpi::Ompi5, format!("prun -n 2 {ring}"))
                .ok()
                .prints(["PE 0 of 2 got 1", "PE 1 of 2 got 0"]);
        }
    });
}

#[test]
fn hpcc_runs() {
    Site::isolated().run(|| hpcc_succeeds("-n 2", 1, 2));
}

#[test]
fn libpmi2_serves_plain_clients_and_intel_mpi() {
    Site::isolated().run(|| {
        let Some(client) = libpmi2_program() else {
            return;
        };
        let line = |rank| format!("rank {rank} of 3, led by 0, in (vector,(0,1,3))");
        sh(format!("prun -n 3 {client}"))
            .ok()
            .prints([0, 1, 2].map(line));
        if Mpi::Impi.have() {
            let script = format!(
                "I_MPI_PMI_LIBRARY=$(cc -print-file-name=libpmi2.so) prun -n 2 {}",
                Mpi::Impi.program("hello")
            );
            with(Mpi::Impi, script)
                .env("I_MPI_PMI", "pmi2")
                .ok()
                .prints(hello_lines(&[2, 2]));
        }
    });
}

#[test]
fn intel_mpi_runs_though_it_is_pointed_to_a_pmi_library_for_srun() {
    for options in [&[][..], &["--loopback"]] {
        Site::isolated().options(options.iter().copied()).run(|| {
            let library = sh("cc -print-file-name=libpmi.so.0").ok().stdout;
            if Mpi::Impi.have() && have_file(library.trim_end()) {
                with(
                    Mpi::Impi,
                    format!("prun -n 2 {}", Mpi::Impi.program("hello")),
                )
                .env("I_MPI_PMI_LIBRARY", library.trim_end())
                .ok()
                .prints(hello_lines(&[2, 2]));
            }
        });
    }
}

#[test]
fn pmix_is_served_by_libpmix_4_and_5_started_late_or_early() {
    Site::isolated().run(|| {
        let (Some(client), Some(five)) = (pmix_program("pmix_scenes"), libpmix_5()) else {
            return;
        };
        let settings = [
            "".into(),
            "PMIX_MCA_gds=^none".into(),
            format!("PRUN_LIBPMIX={five}"),
            format!("PRUN_LIBPMIX={five} PMIX_MCA_gds=^none"),
        ];
        for setting in &settings {
            write("litter", "");
            let scenes = "describe collect fetch subsets event cleanup";
            let job = sh(format!(
                "LITTER=$PWD/litter {setting} prun -n 2 {client} {scenes} : -n 1 {client} {scenes}"
            ));
            job.deadline(20).ok().never_says("PMIX").prints([
                "rank 0: app 0, local 0 of 0,1,2, 1 nodes, next on this",
                "rank 1: app 0, local 1 of 0,1,2, 1 nodes, next on this",
                "rank 2: app 1, local 2 of 0,1,2, 1 nodes, next on this",
                "rank 1 heard hello from rank 0",
                "rank 2 heard hello from rank 0",
            ]);
            assert!(!Path::new("litter").exists(), "{setting}");
            sh(format!("{setting} prun -n 2 {client} abort"))
                .exits(42)
                .says("out of ideas");
        }
        for mpi in installed([Mpi::Ompi4, Mpi::Ompi5]) {
            with(
                mpi,
                format!("PRUN_LIBPMIX={five} prun -n 2 {}", mpi.program("hello")),
            )
            .ok()
            .prints(hello_lines(&[2, 2]));
        }
        assert_no_files_left();
    });
}

#[test]
fn a_user_runs_many_pmix_programs_in_turn_or_one_large_one() {
    Site::isolated().as_user().run(|| {
        let Some(client) = pmix_program("pmix_exchange") else {
            return;
        };
        let job = sh(format!(
            "prun -n 4 sh -ec 'for round in $(seq 25); do {client}; done'"
        ));
        job.deadline(30).ok().prints(["exchanged among 4"; 25]);
        sh(format!("PMIX_MCA_gds=ds21,hash prun -n 16 {client}"))
            .ok()
            .prints(["exchanged among 16"])
            .never_says("PMIX");
    });
}

#[test]
fn closing_the_links_of_finished_programs_breaks_no_fence() {
    Site::isolated().run(|| {
        if let Some(client) = pmix_program("pmix_scenes") {
            let script = format!("for round in $(seq 10); do {client} collect linger; done");
            sh(format!("ulimit -n 80; prun -n 2 sh -ec '{script}'"))
                .deadline(30)
                .ok();
        }
    });
}

#[test]
fn a_large_job_may_put_a_huge_value() {
    Site::isolated().run(|| {
        if let Some(client) = pmix_program("pmix_scenes") {
            sh(format!("prun -n 16 {client} huge")).deadline(30).ok();
        }
    });
}

#[test]
fn at_the_limit_on_descriptors_a_job_runs_or_says_so() {
    Site::isolated().run(|| {
        let (Some(client), Some(five)) = (pmix_program("pmix_scenes"), libpmix_5()) else {
            return;
        };
        for setting in ["".into(), format!("PRUN_LIBPMIX={five}")] {
            // Whoever takes the last descriptor, it is libpmix in some of these.
            let runs = (56..100).find(|limit| {
                let job = sh(format!(
                    "ulimit -n {limit}; {setting} prun -q -n 8 {client} collect || echo failed"
                ));
                let job = job.deadline(20).ok();
                job.lines().is_empty() || {
                    job.says("open files");
                    false
                }
            });
            assert!(runs > Some(56), "{runs:?}");
        }
    });
}

#[test]
fn a_bound_rank_is_told_where_it_is() {
    Site::isolated().run(|| {
        let Some(client) = pmix_program("pmix_scenes") else {
            return;
        };
        let script = format!("{client} locality; echo hwloc:$(taskset -cp $$ | cut -d \" \" -f 6)");
        let job = sh(format!("prun -n 1 --bind-to hwthread sh -c '{script}'")).ok();
        assert!(
            matches!(&job.lines()[..], [told, bound] if told == bound),
            "{job}"
        );
    });
}

#[test]
fn without_libpmix_only_pmix_programs_fail() {
    Site::isolated().run(|| {
        let run = |mpi: Mpi| {
            with(
                mpi,
                format!(
                    "PRUN_LIBPMIX=/no/libpmix.so.2 prun -n 2 {}",
                    mpi.program("hello")
                ),
            )
        };
        if Mpi::Mpich4.have() && Mpi::Ompi4.have() {
            run(Mpi::Mpich4).ok().prints(hello_lines(&[2, 2])).quiet();
            run(Mpi::Ompi4)
                .exits(125)
                .says("install libpmix")
                .says("libpmix2");
        }
    });
}

#[test]
fn the_embedding_example_starts_an_mpi_job() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Mpich4]) {
            with(
                mpi,
                format!("{} 2 {}", built("examples/embed"), mpi.program("hello")),
            )
            .ok()
            .prints(hello_lines(&[2, 2]));
        }
    });
}

/// Connects to a port, says a PMI greeting, and prints what came of it.
const KNOCK: &str = r#"#!/usr/bin/python3 -S
import socket, sys
peer = socket.create_connection(("127.0.0.1", int(sys.argv[1])), timeout=20)
try:
    peer.sendall(b"cmd=init pmi_version=1 pmi_subversion=1\n")
    print("answered" if peer.recv(1) else "closed")
except ConnectionError:
    print("closed")
"#;

#[test]
fn another_user_can_neither_join_nor_delay_a_job() {
    Site::isolated().run(|| {
        let Some(client) = pmix_program("pmix_scenes") else {
            return;
        };
        write("knock", KNOCK);
        sh("mkfifo go").ok();
        let rank =
            format!("{client} collect; env | grep ^PMI; echo ready; cat go; {client} collect");
        let mut job = sh(format!("exec prun -n 1 sh -ec '{rank}'")).spawn();
        let printed = job
            .until("the rank is ready", |job| job.stdout.contains("ready\n"))
            .stdout;
        let variables: Vec<_> = printed
            .lines()
            .filter_map(|line| line.split_once('='))
            .collect();
        let port = |name| {
            let (_, address) = variables.iter().find(|(found, _)| *found == name).unwrap();
            address.rsplit(':').next().unwrap().to_owned()
        };
        let (pmi, relay) = (port("PMI_PORT"), port("PMIX_SERVER_URI4"));
        // libpmix, which is running by now, has no port of its own. That for tools opens a moment later.
        let mut ports = Vec::new();
        eventually("the port for tools is open", || {
            let listed = sh("ss -Hltn | awk '{ print $4 }' | cut -d : -f 2").ok();
            ports = listed.lines().into_iter().map(String::from).collect();
            ports.len() >= 3
        });
        assert!(
            ports.len() == 3 && ports.contains(&pmi) && ports.contains(&relay),
            "{ports:?}"
        );
        cmd("./knock").arg(&pmi).ok().prints(["answered"]);
        for port in &ports {
            cmd("./knock").arg(port).as_user().ok().prints(["closed"]);
        }
        let socket = sh("ls /dev/shm/*/pmix.socket").ok().stdout;
        sh(format!("test -S {socket}")).ok();
        sh(format!("test -S {socket}")).as_user().exits(1);

        // libpmix would believe this client, which has the job's variables and claims to be root.
        write(
            "claim.c",
            "int geteuid(void) { return 0; }\nint getegid(void) { return 0; }\n",
        );
        sh(format!(
            "cc -shared -fPIC claim.c -o claim.so; cp {client} client"
        ))
        .ok();
        let impostor = || sh("LD_PRELOAD=./claim.so ./client").envs(variables.iter().copied());
        impostor().ok();
        impostor().as_user().exits(1).says("PMIx_Init");

        // Not even the job's own user stalls it with silent connections.
        let _silent = [pmi, relay]
            .map(|port| std::net::TcpStream::connect(format!("127.0.0.1:{port}")).unwrap());
        write("go", "");
        job.wait().exits(0);
    });
}

#[test]
fn nonsense_from_other_nodes_is_refused() {
    struct Strict;
    impl Host for Strict {
        fn abort(&self, _: prun_pmix_server::Process, _: i32, message: String) {
            panic!("{message}");
        }
        fn problem(&self, message: String) {
            panic!("{message}");
        }
    }
    Site::isolated().run(|| {
        if pmix_program("pmix_scenes").is_none() {
            return;
        }
        let here = std::env::current_dir().unwrap();
        let server = Server::start(Config::new(&here, "/dev/shm"), Arc::new(Strict)).unwrap();
        let app = App {
            ranks: 2,
            ..App::default()
        };
        let mut job = Namespace::new(
            "job".into(),
            ["a".into(), "b".into()],
            [0, 1].into_iter().collect(),
            0,
            vec![app],
        );
        // A choice of store has libpmix started at once.
        job.note_environment(&[("PMIX_MCA_gds".into(), "ds21,hash".into())]);
        let job = server.register(job).unwrap();
        let (sender, answers) = mpsc::channel();
        let fetch = |request| {
            let sender = sender.clone();
            server.serve_fetch(request, Reply::new(move |answer| drop(sender.send(answer))));
            answers.recv_timeout(Duration::from_secs(20)).unwrap()
        };
        assert_eq!(fetch(Vec::new()), None);

        // The one request that makes sense is for a rank that left without committing.
        server.rank_exited(job.rank(0));
        let request = server.fetch_requests(job).remove(0);
        assert_eq!(fetch(request.clone()), None);
        let mut random = fastrand::Rng::with_seed(11);
        for _ in 0..500 {
            let mut damaged = request.clone();
            damaged[random.usize(..request.len())] = random.u8(..);
            damaged.extend((0..random.u8(..9)).map(|_| random.u8(..4)));
            server.deliver([&[random.u8(..)], &damaged[..]].concat());
            assert_eq!(fetch(damaged), None);
        }
    });
}

#[test]
fn mvapich_runs_across_nodes_and_aborts() {
    Site::cluster(2).run(|| {
        for mpi in installed([Mpi::Mvapich]) {
            let run = |scene| with(mpi, format!("prun -H n1:2,n2:1 {} {scene}", scenes(mpi)));
            run("greet met").ok().prints(hello_lines(&[2, 2, 1]));
            run("abort").exits(42).says("MPI_A");
        }
    });
}
