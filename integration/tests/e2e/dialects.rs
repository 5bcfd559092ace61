//! `--dialect` against the installed launchers, each shown the same made-up machine.

use std::collections::BTreeMap;
use std::path::Path;

use prun_binding::{CpuSet, Hardware};
use prun_integration::{Mpi, Site, cmd, sh, write};

use crate::placement::{dry_run, ranks, summary, topology};

/// 32 cores in 4 NUMA nodes. Core k has the threads k and k+32.
const SHAPE: &str = "epyc";
const CORES: u32 = 32;

fn write_machine() {
    write(
        "machine.xml",
        Hardware::load(&topology(SHAPE)).unwrap().xml().unwrap(),
    );
}

fn ours(dialect: &str, line: &str) -> String {
    let line = format!("--dialect {dialect} {line}");
    let outcome = dry_run(Path::new("."), SHAPE, line.split(' '));
    ranks(&outcome)
        .as_ref()
        .map_or_else(|| "refused".to_owned(), summary)
}

fn theirs(ranks: BTreeMap<u32, (String, CpuSet)>) -> String {
    let bound = |cpus: CpuSet| (!cpus.is_empty()).then(|| cpus.to_string());
    match ranks.is_empty() {
        true => "refused".to_owned(),
        false => summary(
            &ranks
                .into_values()
                .map(|(host, cpus)| (host, bound(cpus)))
                .collect(),
        ),
    }
}

/// Reads a `--display-map`, given how to read what follows `Bound:`.
fn read_map(text: &str, cpus: fn(&str) -> CpuSet) -> BTreeMap<u32, (String, CpuSet)> {
    let mut host = "";
    let mut ranks = BTreeMap::new();
    for line in text.lines() {
        if let Some((_, rest)) = line.split_once("Data for node: ") {
            host = rest.split_whitespace().next().unwrap();
        } else if let Some((_, rest)) = line.split_once("Process rank: ") {
            let (rank, bound) = rest.split_once(" Bound: ").unwrap();
            ranks.insert(rank.parse().unwrap(), (host.to_owned(), cpus(bound)));
        }
    }
    ranks
}

/// Reads `socket 0[core 1[hwt 0-1]], socket 0[core 2[hwt 0-1]]`.
fn ompi4_cpus(bound: &str) -> CpuSet {
    let cores = bound.split("[core ").skip(1).flat_map(|part| {
        let (core, rest) = part.split_once("[hwt ").unwrap();
        let threads: CpuSet = rest.split(']').next().unwrap().parse().unwrap();
        let core: u32 = core.parse().unwrap();
        threads
            .iter()
            .map(|thread| core + thread * CORES)
            .collect::<Vec<_>>()
    });
    cores.collect()
}

/// Reads `package[0][core:L0-3]`.
fn prrte_cpus(bound: &str) -> CpuSet {
    let lists = bound
        .split("[core:L")
        .skip(1)
        .map(|part| part.split(']').next().unwrap());
    let cores: CpuSet = lists.collect::<Vec<_>>().join(",").parse().unwrap();
    cores.iter().flat_map(|core| [core, core + CORES]).collect()
}

#[test]
fn ompi4_places_as_open_mpi_4_does() {
    Site::isolated().run(|| {
        let mpi = match Mpi::debians_open_mpi_is_4() {
            true => Mpi::Ompi4,
            false => Mpi::Ompi416,
        };
        if !mpi.have() {
            return;
        }
        write_machine();
        // Without launching, it shows bindings for its own host only.
        let name = sh("hostname -s").ok().stdout;
        for options in [
            "-n 2",
            "-n 5",
            "-n 40",
            "-n 2 --bind-to socket",
            "-n 6 --bind-to core",
            "-n 6 --bind-to hwthread",
            "-n 5 --map-by socket",
            "-n 5 --map-by slot --bind-to socket",
            "-n 6 --map-by socket --bind-to l3cache",
            "-n 3 --map-by core --bind-to socket",
            "-n 6 --map-by socket --rank-by core --bind-to core",
            "--map-by ppr:3:socket",
            "-n 6 -N 6 --map-by numa",
            "-n 4 --map-by slot:PE=6",
            "-n 3 --cpus-per-rank 3",
            "-n 3 --oversubscribe",
            "-n 2 --use-hwthread-cpus",
            "-n 3 --map-by l3cache true : -n 2",
            "-n 33 --bind-to core",
            "-n 41",
            "-n 4 -H n2:2,n3:2 --map-by node --bind-to none",
        ] {
            let line = format!("-H {}:40 {options} true", name.trim());
            let peer = cmd(mpi.launcher()).args(["--do-not-launch", "--display-map"]);
            let machine = [("HWLOC_XMLFILE", "machine.xml"), ("HWLOC_THISSYSTEM", "1")];
            let shown = peer.args(line.split(' ')).envs(machine).deadline(20).run();
            assert_eq!(
                ours("ompi4", &line),
                theirs(read_map(&shown.stdout, ompi4_cpus)),
                "{line}: {shown}"
            );
        }
    });
}

#[test]
fn prrte_places_as_prrte_does() {
    Site::isolated().run(|| {
        if !Mpi::Ompi5.have() {
            return;
        }
        write_machine();
        write("hosts", "n1 slots=5\nn2 slots=7\n");
        let prterun = Path::new(&Mpi::Ompi5.launcher()).with_file_name("prterun");
        for options in [
            "-n 7",
            "-n 7 --map-by slot",
            "-n 9 --map-by l3cache:SPAN:PE=2",
            "--map-by ppr:2:package:SPAN --bind-to core",
            "--map-by seq",
            "-n 8 --map-by numa --rank-by node --bind-to l3cache",
            "-n 2 --map-by slot:PE=1 --bind-to numa",
        ] {
            let line = format!("--hostfile hosts {options} true");
            let peer = cmd(&prterun).args([
                "--allow-run-as-root",
                "--rtos",
                "donotlaunch",
                "--display",
                "map",
            ]);
            let peer = peer.args(["--prtemca", "hwloc_use_topo_file", "machine.xml"]);
            let shown = peer.args(line.split(' ')).deadline(20).run();
            assert_eq!(
                ours("prrte", &line),
                theirs(read_map(&shown.stdout, prrte_cpus)),
                "{line}: {shown}"
            );
        }
    });
}

#[test]
fn hydra_orders_and_binds_as_hydra_does() {
    Site::isolated().run(|| {
        if !Mpi::Mpich4.have() {
            return;
        }
        write_machine();
        write("repeats", "a\nb\na\n");
        write("counts", "a:2\nb:1\n");
        write(
            "where",
            "#!/bin/sh\necho \"rank $PMI_RANK on $MPIR_CVAR_CH3_INTERFACE_HOSTNAME\"\n",
        );
        for options in [
            "-f repeats",
            "-f repeats -n 7",
            "-f repeats -ppn 2 -n 8",
            "-f counts -n 7",
            "-f counts -ppn 3",
            "-f counts -n 1 ./where : -n 4",
            "-hosts a,b -n 5",
            "-hosts a -n 3 -map-by core",
            "-hosts a -n 34 -bind-to core",
            "-hosts a -n 8 -bind-to core:5",
            "-hosts a -n 5 -bind-to socket",
            "-hosts a -n 5 -bind-to core:2 -map-by numa",
            "-hosts a -n 5 -bind-to l3cache -map-by core:3",
            "-hosts a -n 5 -bind-to hwthread",
            "-hosts a -n 5 -bind-to rr",
            "-hosts a -n 4 -bind-to user:0+2,5,33",
        ] {
            let line = format!("{options} ./where");
            let machine = [("HWLOC_XMLFILE", "machine.xml"), ("HYDRA_TOPO_DEBUG", "1")];
            // hydra dies of SIGPIPE if its input ends just after its ranks, so the input stays open.
            let (input, _writer) = std::io::pipe().unwrap();
            let peer = cmd(Mpi::Mpich4.launcher())
                .args(["-launcher", "fork"])
                .args(line.split(' '))
                .with(|command| _ = command.stdin(input));
            let shown = peer.envs(machine).deadline(20).ok();
            let mut placed = BTreeMap::<u32, (String, CpuSet)>::new();
            for words in shown
                .stdout
                .lines()
                .map(|line| line.split(' ').collect::<Vec<_>>())
            {
                let [_, rank, what, value] = words[..] else {
                    panic!("{shown}")
                };
                let (host, cpus) = placed.entry(rank.parse().unwrap()).or_default();
                match what {
                    "on" => *host = value.to_owned(),
                    _ => {
                        *cpus = value
                            .match_indices('1')
                            .map(|(cpu, _)| cpu as u32)
                            .collect()
                    }
                }
            }
            assert_eq!(ours("hydra", &line), theirs(placed), "{line}: {shown}");
        }
    });
}
