//! Which libpmix serves a job, and what each release gives to its clients.

use prun_integration::*;

use crate::jobs::{hello_lines, installed};
use crate::wire_up::{home, libpmix_5, with};

const SESSIONS: [&str; 6] = [
    "mpi://WORLD has 3",
    "mpi://SELF has 1",
    "mpi://SELF has 1",
    "mpi://SELF has 1",
    "mpix://SHARED has 1",
    "mpix://SHARED has 2",
];

/// The libpmix of one of conda-forge's packages that `setup` installs.
fn conda_libpmix(name: &str) -> Option<String> {
    let beside = Mpi::Ompi5.have().then(|| home(Mpi::Ompi5))?;
    Some(format!("{beside}/../{name}/lib/libpmix.so.2")).filter(|path| have_file(path))
}

/// The plain clients. They run on any release, since all have one ABI. Their checks need a cluster
/// of two nodes.
struct Clients {
    keys: String,
    scenes: String,
    dynamic: String,
}

impl Clients {
    fn compile() -> Option<Self> {
        Some(Self {
            keys: pmix_program("pmix_keys")?,
            scenes: pmix_program("pmix_scenes")?,
            dynamic: pmix_program("pmix_dynamic")?,
        })
    }

    /// Runs `prun` with ranks that bring this libpmix, or have the host's if it is empty.
    fn prun(libpmix: &str, arguments: String) -> Cmd {
        sh(format!("prun -q -x LD_PRELOAD={libpmix} {arguments}")).deadline(30)
    }

    fn get_every_key(&self, libpmix: &str) {
        let keys = &self.keys;
        let two_programs = format!("-H n1:1,n2:3 -n 1 {keys} spawn : -n 2 {keys} spawn");
        Self::prun(libpmix, two_programs).ok().quiet().prints([
            "rank 0: global 0, 0 of 1 on its node, run 0",
            "rank 1: global 1, 0 of 2 on its node, run 0",
            "rank 2: global 2, 1 of 2 on its node, run 0",
            "rank 0: global 3, 2 of 3 on its node, run 0",
        ]);
        let twice = format!("sh -c '{keys} && [ $PRUN_RESTART_COUNT = 1 ]'");
        let unbound = format!("-H localhost --bind-to none --max-restarts 1 {twice}");
        let line = |run| format!("rank 0: global 0, 0 of 1 on its node, run {run}");
        Self::prun(libpmix, unbound).ok().prints([0, 1].map(line));
    }

    fn are_served(&self, libpmix: &str, more_scenes: &str) {
        self.get_every_key(libpmix);
        let (scenes, dynamic) = (&self.scenes, &self.dynamic);
        let run = |arguments| Self::prun(libpmix, format!("-H n1:2,n2:3 -n 3 {arguments}"));
        run(format!("{scenes} collect fetch subsets large absent"))
            .ok()
            .quiet();
        run(format!("{scenes} abort"))
            .exits(42)
            .says("out of ideas");
        let requests = format!("names groups {more_scenes} queries signals spawn");
        let job = run(format!("{dynamic} {requests}")).ok();
        job.quiet().prints(["child 0 on n2", "child 1 on n2"]);
    }

    /// libpmix 4.0 can do neither.
    fn hear_events_and_outlive_a_rank(&self, libpmix: &str) {
        let (scenes, dynamic) = (&self.scenes, &self.dynamic);
        let run = |arguments| Self::prun(libpmix, format!("-H n1:2,n2:3 -n 3 {arguments}"));
        let job = run(format!("{scenes} event")).ok();
        job.quiet()
            .prints([1, 2].map(|rank| format!("rank {rank} heard hello from rank 0")));
        run(format!("{scenes} depart")).ok();
        let heard = |rank| format!("rank {rank} heard that rank 2 ended with 137 (-402)");
        let job = run(format!("--keep-going {dynamic} survive")).exits(137);
        job.prints([0, 1].map(heard));
    }
}

#[test]
fn libpmix_4_and_5_get_every_key_that_the_standard_requires() {
    Site::cluster(2).run(|| {
        if let (Some(clients), Some(five)) = (Clients::compile(), libpmix_5()) {
            clients.get_every_key("");
            clients.get_every_key(&five);
        }
    });
}

#[test]
fn libpmix_6_serves_the_ranks_that_bring_it() {
    Site::cluster(2).run(|| {
        if let (Some(clients), Some(six)) = (Clients::compile(), conda_libpmix("pmix61")) {
            clients.are_served(&six, "numbers");
            clients.hear_events_and_outlive_a_rank(&six);
        }
    });
}

#[test]
fn the_ranks_libpmix_serves_on_hosts_that_have_none() {
    Site::cluster(2).run(|| {
        let (Some(client), Some(five)) = (pmix_program("pmix_scenes"), libpmix_5()) else {
            return;
        };
        for number in [1, 2] {
            node(number).remove_library("libpmix.so");
            node(number).remove_library("libevent_");
        }
        crate::dynamic::script(Mpi::Ompi5, "prun -H n1:2,n2:1 @ sessions")
            .ok()
            .prints(SESSIONS);
        let doctor = format!("prunctl doctor -H n1,n2 {}", Mpi::Ompi5.program("hello"));
        let report = sh(doctor).run();
        assert!(report.stdout.contains("OpenPMIx 5."), "{report}");

        // As after `module load` in a rank's script: only that knows where libpmix and its own
        // libraries are. The file's name tells nothing of its release.
        let libraries = format!("{}/lib", home(Mpi::Ompi5));
        sh(format!(
            "mkdir pmix event; cp {five} pmix; cp {libraries}/libevent_*.so.* event"
        ))
        .ok();
        let rank = format!("env LD_LIBRARY_PATH=$PWD/pmix:$PWD/event {client} collect");
        sh(format!("prun -H n1,n2 {rank}")).deadline(30).ok();
    });
}

#[test]
fn each_job_in_a_pool_is_served_by_its_own_libpmix() {
    Site::isolated().run(|| {
        if !Mpi::Ompi4.have() || !Mpi::Ompi5.have() {
            return;
        }
        // The rank's parent is the agent that has served it.
        let serving = |mpi: Mpi| {
            let list = "grep -o \"/.*/libpmix.so.*\" /proc/$PPID/maps | sort -u";
            let rank = format!("sh -c '{} >/dev/null && {list}'", mpi.program("hello"));
            let job = with(mpi, format!("prun --pool -n 1 {rank}"));
            job.deadline(90).ok()
        };
        let conda = std::fs::canonicalize(home(Mpi::Ompi5)).unwrap();
        sh("prunctl pool start -H localhost:2").ok();
        for mpi in [Mpi::Ompi4, Mpi::Ompi5, Mpi::Ompi4] {
            let job = serving(mpi);
            let is_condas = |file: &str| std::path::Path::new(file).starts_with(&conda);
            let loaded = Vec::from_iter(job.lines().into_iter().map(is_condas));
            assert_eq!(loaded, [matches!(mpi, Mpi::Ompi5)], "{job}");
        }
        sh("prunctl pool stop").ok();
    });
}

#[test]
fn a_libpmix_that_is_too_old_is_passed_over_or_named() {
    Site::isolated().run(|| {
        if !Mpi::Ompi4.have() || !Mpi::Ompi5.have() {
            return;
        }
        // This stands in for release 3. Its file has the name of 5.0.8's.
        write(
            "old.c",
            "char *PMIx_Get_version(void) { return \"3.2.3\"; }\n",
        );
        sh("cc -shared -fPIC old.c -o libpmix.so.2.13.8; ln -s libpmix.so.2.13.8 libpmix.so.2")
            .ok();
        let run =
            |mpi: Mpi, setting| with(mpi, format!("{setting} prun -n 2 {}", mpi.program("hello")));
        run(Mpi::Ompi5, "LD_LIBRARY_PATH=$PWD")
            .ok()
            .prints(hello_lines(&[2, 2]));
        run(Mpi::Ompi4, "PRUN_LIBPMIX=$PWD/libpmix.so.2")
            .exits(125)
            .says("too old (3.2.3)");
    });
}

#[test]
fn only_large_open_mpi_jobs_on_the_serving_libpmix_get_a_shared_store() {
    Site::isolated().run(|| {
        let Some(five) = libpmix_5().filter(|_| Mpi::Ompi4.have() && Mpi::Mpich4.have()) else {
            return;
        };
        let other = format!("PRUN_LIBPMIX={five}");
        for (mpi, flag, setting, ranks, store) in [
            (Mpi::Ompi4, "-O2", "", 16, "ds21"),
            (Mpi::Ompi5, "-O2", "", 16, "shmem"),
            (Mpi::Ompi4, "-O2", "", 15, "hash"),
            (Mpi::Ompi4, "-DSPAWNS", "", 16, "hash"),
            (Mpi::Ompi4, "-O2", &other, 16, "hash"),
            (Mpi::Ompi4, "-O2", "PMIX_MCA_gds=hash", 16, "hash"),
            (Mpi::Mpich4, "-O2", "", 16, "hash"),
            (Mpi::Mpich4, "-O2", "PMIX_MCA_gds=ds21,hash", 1, "ds21"),
        ] {
            // Later releases of Debian have neither Open MPI 4 nor a libpmix with that store.
            if mpi.real_release() != mpi || store == "ds21" && system_has("pmix >= 5") {
                continue;
            }
            let program = mpi.program_with("mpi_store", &[flag]);
            let job = sh(format!("{setting} prun -q -n {ranks} {program}")).ok();
            assert!(job.stdout.starts_with(store), "{job}");
        }
    });
}

#[test]
fn open_mpi_5_runs_on_its_own_libpmix_and_shared_store() {
    Site::cluster(2).run(|| {
        for mpi in installed([Mpi::Ompi5]) {
            sixteen_ranks_run(mpi, &mpi.program("hello"));
        }
    });
}

/// From this size on, a job may get the shared store. Needs a cluster of two nodes.
fn sixteen_ranks_run(mpi: Mpi, hello: &str) {
    let options = "-q -H n1:8,n2:8 --mca mpi_yield_when_idle 1 --mca pml ob1";
    let job = with(mpi, format!("prun {options} {hello}")).deadline(90);
    job.ok().prints(hello_lines(&[8; 16])).quiet();
}

mod platforms {
    use super::*;

    /// Runs `mpi_dynamic` on two nodes.
    fn spawns_and_meets(run: impl Fn(&str, &str) -> Cmd) {
        run("-H n1:2,n2:2 -n 1", "multiple").ok().quiet().prints([
            "multiple: 4 in all",
            "first 0 of 3, app 0, on n1 in work",
            "second 1 of 3, app 1, on n2 in work",
            "second 2 of 3, app 1, on n2 in work",
        ]);
        run("-H n1:1,n2:1", "names")
            .ok()
            .prints(["names: 2 in all"]);
    }

    #[test]
    #[ignore = "needs further builds of libpmix"]
    fn libpmix_5_0_6_and_6_0_serve_the_ranks_that_bring_them() {
        Site::cluster(2).run(|| {
            for (name, more_scenes) in [("pmix506", ""), ("pmix60", "numbers")] {
                if let (Some(clients), Some(libpmix)) = (Clients::compile(), conda_libpmix(name)) {
                    clients.are_served(&libpmix, more_scenes);
                    clients.hear_events_and_outlive_a_rank(&libpmix);
                }
            }
        });
    }

    #[test]
    #[ignore = "needs other Debian releases"]
    fn the_libpmix_of_debian_13_and_of_unstable_serves() {
        let Some(clients) = Clients::compile() else {
            return;
        };
        for (suite, more_scenes) in [("trixie", ""), ("sid", "numbers")] {
            Site::cluster(2).debian(suite).run(|| {
                clients.are_served("", more_scenes);
                clients.hear_events_and_outlive_a_rank("");
            });
        }
    }

    #[test]
    #[ignore = "needs Debian 11 and Open MPI 4.1.6"]
    fn the_libpmix_4_0_of_debian_11_serves() {
        let (Some(root), Some(clients)) = (debian_root("bullseye"), Clients::compile()) else {
            return;
        };
        let (Some(five), true) = (libpmix_5(), Mpi::Ompi416.have()) else {
            return;
        };
        // The built prun needs a newer C library than Debian 11's, so only its libpmix is taken.
        Site::cluster(2).run(|| {
            for number in [1, 2] {
                node(number).administer(&format!(
                    "for file in /usr/lib/*/libpmix.so.2 /usr/lib/*/pmix2/lib/pmix; do
                        mount --bind {root}$file $file
                    done"
                ));
            }
            clients.are_served("", "");
            sixteen_ranks_run(Mpi::Ompi416, &Mpi::Ompi416.program("hello"));
            let newer = format!(
                "-H n1:2 -x PRUN_LIBPMIX=libpmix.so.2 {} collect",
                clients.scenes
            );
            Clients::prun(&five, newer)
                .exits(125)
                .says("4.0 cannot serve");
        });
    }

    #[test]
    #[ignore = "needs Open MPI 4.1.6 and other Debian releases"]
    fn open_mpi_with_pmix_3_inside_runs_on_libpmix_4_5_and_7() {
        let mpi = Mpi::Ompi416;
        if !mpi.have() {
            return;
        }
        let (hello, dynamic) = (mpi.program("hello"), mpi.program("mpi_dynamic"));
        for suite in [None, Some("trixie"), Some("sid")] {
            let site = suite.into_iter().fold(Site::cluster(2), Site::debian);
            site.run(|| {
                sixteen_ranks_run(mpi, &hello);
                spawns_and_meets(|options, scene| {
                    with(mpi, format!("prun {options} {dynamic} {scene}"))
                        .env("OMPI_MCA_mpi_yield_when_idle", "1")
                });
            });
        }
    }

    #[test]
    #[ignore = "needs Debian unstable"]
    fn open_mpi_6_has_sessions_and_spawns_over_ucx() {
        // Open MPI 6 runs the programs of 5.
        let mpi = Mpi::Ompi5;
        if !mpi.have() {
            return;
        }
        let [hello, dynamic] =
            ["hello", "mpi_dynamic"].map(|name| mpi.program_with(name, &["-DNO_RUN_PATH"]));
        Site::cluster(2).debian("sid").run(|| {
            // Its own TCP does not cross these nodes, under mpirun either.
            let over_ucx = |options: &str, command: &str| {
                with(mpi, format!("prun -q {options} {command}"))
                    .deadline(90)
                    .envs([
                        ("OMPI_MCA_pml", "ucx"),
                        ("OMPI_MCA_pml_ucx_tls", "any"),
                        ("OMPI_MCA_pml_ucx_devices", "any"),
                        ("OMPI_MCA_mpi_yield_when_idle", "1"),
                        ("UCX_TLS", "tcp,self"),
                        ("UCX_LOG_LEVEL", "error"),
                    ])
            };
            let run = |options: &str, scene: &str| over_ucx(options, &format!("{dynamic} {scene}"));
            run("-H n1:2,n2:1", "sessions").ok().prints(SESSIONS);
            spawns_and_meets(run);
            let job = over_ucx("-H n1:8,n2:8", &hello).ok();
            job.prints(hello_lines(&[8; 16])).quiet();
        });
    }
}
