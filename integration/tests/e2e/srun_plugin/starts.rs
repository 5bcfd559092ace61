//! Programs, layouts and bindings.

use prun_integration::{Mpi, built, eventually, have_command, node, pmix_program, sh, skip, write};

use super::{Allocation, named, with_plugin};
use crate::jobs::hello_lines;
use crate::wire_up;

#[test]
fn one_flag_starts_every_mpi_and_our_own_programs() {
    with_plugin(2, || {
        let job = Allocation::new(2);
        for mpi in Mpi::installed() {
            let scenes = wire_up::scenes(mpi);
            job.sh(format!(
                "srun --prun -N2 -n4 -m cyclic {scenes} greet met-{mpi}"
            ))
            .envs(mpi.env())
            .ok()
            .prints(hello_lines(&[2; 4]));
        }
        let allreduce = built("examples/allreduce");
        for flags in ["--prun", "--prun --export=NONE", "--prun --mpi=pmi2"] {
            let said = job
                .sh(format!("srun {flags} -N2 -n3 {allreduce}"))
                .ok()
                .quiet()
                .stdout;
            assert!(said.starts_with("Hello from 3 ranks"), "{flags}: {said}");
        }

        write("apptainer", crate::containers::APPTAINER);
        job.sh("srun --prun -N2 -n2 ./apptainer exec --cleanenv image printenv PMI_RANK")
            .ok()
            .prints(["0", "1"]);

        // Container hosts all have one address on a bridge, which would lead ranks astray.
        for k in [1, 2] {
            node(k).administer("ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0; ip link set docker0 up");
        }
        job.sh("srun --prun -N2 -n2 printenv UCX_NET_DEVICES")
            .ok()
            .prints(["eth0", "eth0"]);
        job.sh("UCX_NET_DEVICES=all srun --prun -N2 -n2 printenv UCX_NET_DEVICES")
            .ok()
            .prints(["all", "all"]);

        let Some(late) = pmix_program("pmix_latecomer") else {
            return;
        };
        let mut step = job
            .sh(format!("srun --prun -N2 -n4 -m cyclic {late} gone"))
            .spawn();
        step.await_lines(4);
        eventually("n2's agent has ended", || {
            named("prun-agent", node(2).processes()).is_empty()
        });
        write("gone", "");
        let values = (1..4).map(|rank| format!("rank {rank} left {}", 1000 + rank));
        step.wait()
            .exits(0)
            .prints(values.chain((0..4).map(|rank| format!("rank {rank} committed"))));
    });
}

/// What `pmix_scenes describe` prints for ranks on these nodes, with a second program from `split`.
fn description(nodes: &[usize], split: usize) -> Vec<String> {
    let count = nodes.iter().collect::<std::collections::HashSet<_>>().len();
    let describe = |(rank, &own): (usize, &usize)| {
        let peers: Vec<_> = (0..nodes.len())
            .filter(|&peer| nodes[peer] == own)
            .collect();
        let local = peers.iter().position(|&peer| peer == rank).unwrap();
        let peers = peers
            .iter()
            .map(usize::to_string)
            .collect::<Vec<_>>()
            .join(",");
        let next = nodes[(rank + 1) % nodes.len()];
        let next = if next == own {
            "this".into()
        } else {
            format!("n{next}")
        };
        let app = usize::from(rank >= split);
        format!("rank {rank}: app {app}, local {local} of {peers}, {count} nodes, next on {next}")
    };
    nodes.iter().enumerate().map(describe).collect()
}

#[test]
fn ranks_are_told_every_layout_as_slurm_made_it() {
    with_plugin(3, || {
        let Some(scenes) = pmix_program("pmix_scenes") else {
            return;
        };
        let play = format!("{scenes} describe collect fetch subsets");
        let job = Allocation::new(3);
        write("order", "n3\nn1\nn3\nn2\nn1\n");
        let layouts: [(&str, &[usize]); 5] = [
            ("srun --prun -N3 -n5 -m block", &[1, 1, 2, 2, 3]),
            ("srun --prun -N3 -n5 -m cyclic", &[1, 2, 3, 1, 2]),
            (
                "srun --prun -w n1,n2 -N2 -n6 -m plane=2",
                &[1, 1, 2, 2, 1, 1],
            ),
            (
                "SLURM_HOSTFILE=order srun --prun -n5 -m arbitrary",
                &[3, 1, 3, 2, 1],
            ),
            (
                "srun --prun --mpi=pmix --export=NONE -w n2,n3 -N2 -n2",
                &[2, 3],
            ),
        ];
        for (srun, nodes) in layouts {
            job.sh(format!("{srun} {play}"))
                .ok()
                .quiet()
                .prints(description(nodes, usize::MAX));
        }
        job.sh(format!("srun --prun -N2 -n2 {scenes} event"))
            .ok()
            .prints(["rank 1 heard hello from rank 0"]);

        // Heterogeneous steps: in an ordinary allocation, and as a job of two components.
        job.sh(format!(
            "srun --prun -w n1 -n2 {play} : -w n2,n3 -N2 -n2 {play}"
        ))
        .ok()
        .prints(description(&[1, 1, 2, 3], 2));
        drop(job);
        let mpi = Mpi::Mpich5;
        if mpi.have() {
            let apps = format!("{} apps", wire_up::scenes(mpi));
            sh(format!(
                "srun --export=NONE -w n1 -n1 {apps} : --prun -w n2 -n2 {apps}"
            ))
            .ok()
            .prints([
                "rank 0 runs program 0",
                "rank 1 runs program 1",
                "rank 2 runs program 1",
            ]);
        }
    });
}

#[test]
fn tasks_are_bound_within_what_slurm_granted() {
    with_plugin(2, || {
        if !have_command("hwloc-calc") {
            return;
        }
        let cpus = |core: u32| {
            let list = sh(format!(
                "hwloc-bind core:{core} -- grep Cpus_allowed_list /proc/self/status | cut -f2"
            ))
            .run();
            list.stdout.trim().to_owned()
        };
        let (first, second) = (cpus(0), cpus(1));
        if second.is_empty() || first == second {
            return skip("needs two cores");
        }
        write(
            "show",
            "#!/bin/sh\necho $SLURM_PROCID $(grep Cpus_allowed_list /proc/self/status | cut -f2)\n",
        );
        let job = Allocation::new(2);
        job.sh("srun --prun-bind-to core --prun-report-bindings -N2 -n4 -m cyclic ./show")
            .ok()
            .prints([format!("0 {first}"), format!("1 {first}"), format!("2 {second}"), format!("3 {second}")])
            .says(&format!("prun: rank 1 on n2 is bound to cpus {first} (package 0, NUMA node 0, core 0)\nprun: rank 2 on n1"));
        job.sh("srun --prun-map-by core -N1 -n2 ./show")
            .ok()
            .quiet()
            .prints([format!("0 {first}"), format!("1 {second}")]);

        // Slurm's own binding stays where no option replaces it, and is a limit where one does.
        let cpu = second.split([',', '-']).next().unwrap();
        let held = format!("srun --cpu-bind=map_cpu:{cpu} -N1");
        job.sh(format!("{held} -n1 --prun-report-bindings ./show"))
            .ok()
            .prints([format!("0 {cpu}")])
            .says(&format!("is bound to cpus {cpu} "));
        job.sh(format!("{held} -n1 --prun-bind-to package ./show"))
            .ok()
            .prints([format!("0 {cpu}")]);
        job.sh(format!("{held} -n2 --prun-bind-to core ./show"))
            .exits(2)
            .prints([""; 0])
            .says("--prun-bind-to core:overload-allowed");
        drop(job);

        // A job that Slurm does not confine still keeps off its neighbour's core.
        sh("salloc -w n1 -n1 srun --prun-bind-to package ./show")
            .ok()
            .prints([format!("0 {first}")]);
        sh("salloc -w n2 -n1 env -u SLURM_JOB_ID -u SLURM_JOBID srun -w n2 -n1 --prun-bind-to package ./show").ok().prints([format!("0 {second}")]);

        // Mistakes are refused before a job is queued.
        sh("srun --prun-bind-to cor true")
            .exits(2)
            .says("--prun-bind-to: unknown binding policy 'cor'; did you mean 'core'?");
        assert_ne!(
            sh("srun --prun-bind-to= true")
                .run()
                .says("prun-bind-to")
                .status,
            0
        );
        sh("srun --prun-map-by node true")
            .exits(2)
            .says("use srun's --distribution");
    });
}
