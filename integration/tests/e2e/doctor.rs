//! `prunctl doctor`, with each fault made on a node of the test cluster.

use std::collections::BTreeSet;

use prun_integration::{
    Cmd, Inventory, Mpi, Node, Site, built, c_program, have_file, node, profile_dir, read, sh,
    write,
};
use serde_json::Value;

struct Report(Value);

#[track_caller]
fn examine(command: Cmd, status: i32) -> Report {
    let report: Value = serde_json::from_str(&command.exits(status).quiet().stdout).unwrap();
    for finding in report["findings"].as_array().unwrap() {
        let has_remedy = finding["remedy"].as_str().is_some_and(|it| !it.is_empty());
        assert_eq!(has_remedy, finding["level"] != "ok", "{finding}");
    }
    Report(report)
}

#[track_caller]
fn doctor(arguments: &str, status: i32) -> Report {
    examine(sh(format!("prunctl doctor --json {arguments}")), status)
}

impl Report {
    /// Each finding as `LEVEL CHECK HOST,HOST: TEXT -> REMEDY`.
    fn lines(&self) -> Vec<String> {
        let line = |finding: &Value| {
            let field = |name: &str| finding[name].as_str().unwrap_or_default().to_owned();
            let hosts = finding["hosts"].as_array().unwrap().iter();
            let hosts: Vec<_> = hosts.filter_map(Value::as_str).collect();
            let [level, check, text, remedy] = ["level", "check", "text", "remedy"].map(field);
            format!("{level} {check} {}: {text} -> {remedy}", hosts.join(","))
        };
        let findings = self.0["findings"].as_array().unwrap();
        findings.iter().map(line).collect()
    }

    /// Requires a finding of this level, check and hosts that has these words.
    #[track_caller]
    fn has(&self, start: &str, words: &[&str]) -> &Self {
        let fits = |line: &String| {
            line.starts_with(&format!("{start}: ")) && words.iter().all(|word| line.contains(word))
        };
        let lines = self.lines();
        assert!(lines.iter().any(fits), "{start} {words:?}: {lines:#?}");
        self
    }

    #[track_caller]
    fn counts(&self, problems: u64, warnings: u64) {
        let found = (self.0["problems"].as_u64(), self.0["warnings"].as_u64());
        let lines = self.lines();
        assert_eq!(found, (Some(problems), Some(warnings)), "{lines:#?}");
    }
}

/// Gives a node's logins these variables.
fn set_variables(node: &Node, variables: &str) {
    let usual = read("/run/cluster/sshd_config");
    let line = usual.lines().find(|line| line.starts_with("SetEnv"));
    node.configure_sshd(&format!("{} {variables}", line.unwrap()));
}

/// Runs a command that ends with the id of a node's sshd, whose logins inherit the change.
pub(crate) fn change_sshd(node: &Node, command: &str) {
    let all = node.processes();
    let sshd = all.iter().find(|it| it.command.contains("[listener]"));
    node.administer(&format!("{command} {}", sshd.unwrap().pid));
}

fn here(name: &str) -> String {
    format!("{}/{name}", std::env::current_dir().unwrap().display())
}

#[test]
fn a_healthy_cluster_passes_every_check_and_each_mpi_is_named() {
    Site::cluster(3).slurm().as_user().run(|| {
        let before = Inventory::take();
        write("hosts", "n1 slots=2\nn2\nn3:4\n");
        // A system with Open MPI 5 has PRRTE's `prun` on the usual PATH.
        (1..=3)
            .for_each(|it| set_variables(&node(it), &format!("PATH={}:/usr/bin", profile_dir())));
        let report = doctor("--hostfile hosts true", 0);
        report.has("ok login n1,n2,n3", &["ssh"]);
        report.has("ok libpmix n1,n2,n3", &["OpenPMIx "]);
        report.has("note mpi n1,n2,n3", &["true is linked with no MPI"]);
        report.has("ok network n1,n2,n3", &["can connect to it on eth0"]);
        report.has("ok clock n1,n2,n3", &[]);
        report.has("note slurm n1,n2,n3,head", &["lacks the plugin"]);
        report
            .has("ok path n1,n2,n3,head", &[&built("prun")])
            .counts(0, 0);
        let checks = report.0["findings"].as_array().unwrap().iter();
        let checks: BTreeSet<_> = checks.map(|it| it["check"].as_str()).collect();
        assert_eq!(checks.len(), 11);

        let text = sh("prunctl doctor -f hosts").ok().stdout;
        assert!(text.starts_with("ok      login     all 3 hosts: reached by ssh\n"));
        assert!(text.ends_with("\n3 hosts: 0 problems, 0 warnings\n"));
        let chosen = sh("PRUN_LIBPMIX=/no/libpmix.so.2 prunctl doctor -H n1").ok();
        assert!(chosen.stdout.contains("cannot be loaded (/no/libpmix.so.2"));
        sh("prunctl doctor -f absent").exits(2).says("absent");

        for mpi in Mpi::installed() {
            let name = match mpi.real_release() {
                Mpi::Mvapich => "MVAPICH 4.",
                Mpi::Ompi4 | Mpi::Ompi416 => "Open MPI v4.",
                Mpi::Ompi5 => "Open MPI v5.",
                Mpi::Mpich4 => "MPICH 4.",
                Mpi::Mpich5 => "MPICH 5.",
                Mpi::Impi => "Intel(R) MPI Library 20",
            };
            let command = sh(format!("prunctl doctor --json {}", mpi.program("hello")));
            examine(command.envs(mpi.env()), 0).has("ok mpi head", &[name, "/libmpi"]);
            if mpi == Mpi::Ompi4 {
                // As Python's modules are installed.
                sh(format!("install -m 644 {} MPI.so", mpi.program("hello"))).ok();
                doctor("./MPI.so", 0).has("ok mpi head", &[name]);
            }
        }
        before.processes_ended();
    });
}

#[test]
fn hosts_that_cannot_be_reached_keep_no_other_from_its_checks() {
    Site::cluster(5).as_user().run(|| {
        node(1).crash();
        node(2).configure_sshd("DenyUsers user");
        node(4).filter("reject with icmp host-unreachable");
        // In a chain, so that good hosts lie behind bad ones. The settings are those of jobs.
        let command = sh("prunctl doctor --json -H n1,n2,n3,n4,nowhere,n5");
        examine(command.env("PRUN_FANOUT", "1"), 1)
            .has("problem login n1", &["refused", "start sshd"])
            .has("problem login n2", &["denied", "ssh-copy-id"])
            .has("problem login n4", &["the host is up"])
            .has("problem login nowhere", &["resolve", "/etc/hosts"])
            .has("ok network n3,n5", &["can connect"]);
        doctor("-H n3,n5 --ssh-args -oGlobalKnownHostsFile=/dev/null", 1)
            .has("problem login n3,n5", &["Host key", "accept its key"]);
    });
}

#[test]
fn missing_and_differing_software_is_found() {
    if !Mpi::Ompi4.have() || !Mpi::Mpich4.have() {
        return;
    }
    Site::cluster(4).as_user().run(|| {
        sh(format!("mkdir app; cp {} app", Mpi::Ompi4.program("hello"))).ok();
        write("old/prun", "#!/bin/sh\necho prun 0.0.1; exit 1\n");
        write("other/prun", "#!/bin/sh\necho 'prun (PRRTE) 3.0.14'\n");
        write("os-release", "PRETTY_NAME=\"Other Linux 9\"\n");
        node(2).administer("mount --bind os-release /etc/os-release");
        node(2).administer(&format!(
            "mount --bind {} app/hello",
            Mpi::Mpich4.program("hello")
        ));
        node(2).hide(&profile_dir());
        node(3).administer(&format!("mount --bind old/prun {}", built("prun")));
        node(3).remove_library("libpmix.so");
        node(4).remove_library("libmpi.so");
        set_variables(&node(4), &format!("PATH={}:/usr/bin", here("other")));
        // Open MPI 4 loads libpmix as it runs, and Open MPI 5 is linked with it.
        let (lack, words) = match Mpi::debians_open_mpi_is_4() {
            true => ("problem libpmix n3", ["this program needs it", "libpmix2"]),
            false => ("problem mpi n3", ["needs libpmix.so.2", "LD_LIBRARY_PATH"]),
        };
        doctor("-H n1,n2,n3,n4 app/hello", 1)
            .has("note versions n2", &["not installed", "--prefix"])
            .has("warning versions n2", &["Other Linux 9", "where n1 has"])
            .has("warning versions n3", &["prun 0.0.1"])
            .has(lack, &words)
            .has("problem mpi n2", &["MPICH 4.", "where n1 has Open MPI"])
            .has("problem mpi n4", &["libmpi.so.40", "LD_LIBRARY_PATH"])
            .has("warning path n4", &["PRRTE", &profile_dir()]);

        node(1).hide("app");
        let mut settings = String::new();
        if Mpi::Ompi5.have() {
            let library = crate::wire_up::home(Mpi::Ompi5) + "/lib";
            settings = format!("LD_LIBRARY_PATH={library}");
            set_variables(&node(4), &settings);
        }
        let report = doctor("-H n1,n4 app/hello", 1);
        report.has("problem mpi n1", &["no such file", "--preload-binary"]);
        if !settings.is_empty() {
            report.has("warning libpmix n4", &["PMIx 5.", "where n1 has"]);
        }
        doctor("old/prun", 0).has("note mpi head", &["script"]);
    });
}

#[test]
fn limits_topologies_and_clocks_that_stand_out_are_found() {
    Site::cluster(3).as_user().run(|| {
        let clock = c_program("skewed_clock", &["-shared", "-fPIC"]);
        sh(format!("cp {clock} clock.so")).ok();
        for (number, skew) in [(2, 30), (3, -900)] {
            let variables = format!("LD_PRELOAD={} SKEW={skew}", here("clock.so"));
            set_variables(&node(number), &variables);
        }
        change_sshd(&node(2), "prlimit --nofile=256:256 --pid");
        change_sshd(&node(3), "prlimit --nofile=60:60 --pid");
        let has_cpus = std::thread::available_parallelism().unwrap().get() > 1;
        let first = "$(grep -oP 'Cpus_allowed_list:\\s*\\K\\d+' /proc/self/status)";
        change_sshd(&node(2), &format!("taskset -cp {first}"));
        let report = doctor("-H n1,n2,n3", 1);
        report
            .has("warning limits n2", &["only 256 files", "limits.conf"])
            .has("problem limits n3", &["at most 60 open files"])
            .has("ok clock n1", &[])
            .has("warning clock n2", &[" s ahead of head's", "chrony"])
            .has("problem clock n3", &[" s behind head's"]);
        if has_cpus {
            report.has("warning topology n2", &["1 thread, where n1 has"]);
        }
    });
}

#[test]
fn shared_addresses_and_firewalls_are_found() {
    Site::cluster(3).as_user().run(|| {
        for number in [1, 2] {
            node(number).administer(
                "ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0
                ip link set docker0 up",
            );
        }
        write("hosts.n2", "127.0.1.1 n2\n");
        node(2).administer("mount --bind hosts.n2 /etc/hosts");
        node(3).filter("tcp dport != 22 tcp flags == syn reject");
        doctor("-H n1,n2,n3", 1)
            .has("ok network n1,n2", &["eth0"])
            .has("note network n1,n2", &["same address on docker0"])
            .has("warning network n2", &["loopback", "/etc/hosts"])
            .has("problem network n3", &["n1 cannot connect", "firewall"]);
        doctor("-H n1,n2,n3 --iface docker0", 1)
            .has("problem network n1,n2", &["same address on docker0"])
            .has("problem network n3", &["matches no interface"]);
    });
}

/// The nodes' kernel has no RDMA device, so this writes the files that one would have.
fn pretend_adapter(node: &Node, state: &str, rate: u32, mode: u32) {
    node.administer(&format!(
        "mount -t tmpfs tmpfs /sys/class; mkdir -p /sys/class/infiniband/mlx5_0/ports/1
        cd /sys/class/infiniband/mlx5_0/ports/1
        echo '{state}' >state; echo InfiniBand >link_layer; echo '{rate} Gb/sec' >rate
        new=$(mktemp -d /run/dev.XXXXXX); mount -t tmpfs -o mode=755 tmpfs $new
        for name in null zero urandom; do touch $new/$name; mount --bind /dev/$name $new/$name; done
        mkdir $new/shm $new/infiniband; mount --bind /dev/shm $new/shm
        install -m {mode} /dev/null $new/infiniband/uverbs0; mount --rbind $new /dev"
    ));
}

#[test]
fn rdma_ports_that_are_down_slow_or_closed_are_found() {
    Site::cluster(5).as_user().run(|| {
        pretend_adapter(&node(1), "4: ACTIVE", 100, 666);
        pretend_adapter(&node(2), "4: ACTIVE", 100, 600);
        pretend_adapter(&node(3), "4: ACTIVE", 25, 666);
        pretend_adapter(&node(4), "2: INIT", 100, 666);
        change_sshd(&node(1), "prlimit --memlock=65536 --pid");
        node(3).remove_library("libibverbs.so");
        doctor("-H n[1-5]", 1)
            .has("ok rdma n1,n2", &["mlx5_0:1 (InfiniBand, 100 Gb/sec)"])
            .has("problem limits n1", &["locked memory: 64 KiB", "memlock"])
            .has("problem rdma n2", &["uverbs0: Permission denied"])
            .has("warning rdma n3", &["25 Gb/sec", "cable"])
            .has("problem rdma n3", &["libibverbs"])
            .has("warning rdma n4", &["mlx5_0:1 is INIT", "subnet manager"])
            .has("warning rdma n5", &["no RDMA device"]);
    });
}

#[test]
fn an_allocation_is_reached_by_srun_and_the_plugin_is_checked() {
    if !have_file("/usr/include/slurm/spank.h") {
        return;
    }
    let plugstack = format!("{}/plugstack/doctor.conf", profile_dir());
    write(
        &plugstack,
        format!("optional {}\n", built("libprun_spank.so")),
    );
    let site = Site::cluster(3).slurm().as_user();
    site.options(["--plugstack", &plugstack]).run(|| {
        let inside = || sh("salloc -Q -N3 prunctl doctor --json");
        examine(inside(), 0)
            .has("ok login n1,n2,n3", &["srun"])
            .has("ok slurm n1,n2,n3,head", &["Slurm 2"])
            .has("ok slurm n1,n2,n3,head", &["has the plugin"]);
        assert!(node(1).logins().is_empty());

        write("none", "");
        write("broken", "required /absent/libprun_spank.so\n");
        write("newer/srun", "#!/bin/sh\necho slurm 99.05.1; echo --prun\n");
        node(1).administer(&format!("mount --bind none {plugstack}"));
        node(2).administer(&format!("mount --bind broken {plugstack}"));
        set_variables(&node(3), &format!("PATH={}:/usr/bin", here("newer")));
        doctor("-H n1,n2,n3", 1)
            .has("problem slurm n1", &["lacks the plugin", "plugstack.conf"])
            .has("problem slurm n2", &["cannot load", "/absent/"])
            .has("warning slurm n3", &["Slurm 99.05.1, where"]);
    });
}

/// Each job of a speed check as `KIND RANKS/HOSTS LANE`, once its rows are known to be sound.
fn speed_jobs(report: &Report) -> Vec<String> {
    let describe = |job: &Value| {
        let rows = job["rows"].as_array().unwrap();
        let is_sound =
            |row: &Value| row["verified"] == true && row["median_us"].as_f64() > Some(0.0);
        // Every test runs at its least size, however little time there is.
        assert!(
            rows.iter().all(is_sound) && (rows.len() >= 5 || job["lane"].is_null()),
            "{job}"
        );
        let [kind, lane] = ["kind", "lane"].map(|name| job[name].as_str().unwrap_or("none"));
        format!("{kind} {}/{} {lane}", job["ranks"], job["hosts"])
    };
    report.0["speed"]["jobs"]
        .as_array()
        .unwrap()
        .iter()
        .map(describe)
        .collect()
}

#[test]
fn speed_is_verified_within_and_between_hosts() {
    Site::cluster(2).run(|| {
        let report = examine(
            sh("prunctl doctor --json --speed --seconds 1 -H n1,n2").deadline(300),
            0,
        );
        let cores = sh("prun -H n1 --map-by ppr:1:core:oversubscribe echo")
            .ok()
            .lines()
            .len();
        let jobs = speed_jobs(&report);
        let mut wanted = vec![
            "transport 2/2 tcp".to_owned(),
            format!("collectives {}/2 tcp", 2 * cores),
            "cuda 2/2 none".to_owned(),
        ];
        wanted.extend((cores > 1).then(|| format!("transport {cores}/1 sm")));
        assert!(wanted.iter().all(|job| jobs.contains(job)), "{jobs:?}");
        assert!(report.0["speed"].to_string().contains("no GPU can be used"));
    });
}

#[test]
fn speed_takes_cuda_buffers_and_reports_a_job_that_fails() {
    let driver = crate::collectives::mock_driver();
    Site::cluster(2).run(|| {
        sh(format!("ln -s {driver} libcuda.so.1")).ok();
        let job = "LD_LIBRARY_PATH=$PWD prun -H n1,n2 prun-perftest -m cuda -t bcast,alltoall -s 1K -n 3 --verify";
        assert_eq!(sh(job).ok().stdout.matches(", verified").count(), 2);
        // One core makes no job, and so none that could fail.
        if sh("prun -H n1 --map-by ppr:1:core:oversubscribe echo").ok().lines().len() < 2 {
            return;
        }
        let check = "LD_LIBRARY_PATH=$PWD MOCK_BROKEN=1 prunctl doctor --speed --seconds 1 -H n1";
        let text = sh(check).deadline(300).exits(1).stdout;
        for part in ["Transport, 2 ranks on 1 host, by sm", "  allreduce ", "the CUDA driver gave error 700", "  problem: ", "1 host: 1 problem"] {
            assert!(text.contains(part), "no {part:?} in {text}");
        }
    });
}
