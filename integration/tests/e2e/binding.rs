//! What ranks really get: CPUs, memory policies and GPUs.

use prun_integration::{Site, sh, write};

/// Prints a rank's CPUs and its memory policy.
const PROBE: &str = r#"#!/bin/sh
while read -r key value; do [ "$key" = Cpus_allowed_list: ] && cpus=$value; done </proc/self/status
read -r _ policy _ </proc/self/numa_maps
echo "$PRUN_RANK $cpus $policy"
"#;

/// The emulated machine has 2 packages of 2 nodes of 2 cores, and core k has the threads 2k and 2k+1.
#[test]
fn cpus_and_memory_are_bound_on_four_numa_nodes() {
    Site::guest().options(["--cpus", "numa"]).run(|| {
        write("probe", PROBE);
        let jobs: [(&str, &[&str]); 6] = [
            (
                "prun -n 3",
                &["0 0-7 default", "1 8-11 default", "2 12-15 default"],
            ),
            (
                "prun -n 4 --map-by numa --membind local",
                &[
                    "0 0-3 bind:0",
                    "1 4-7 bind:1",
                    "2 8-11 bind:2",
                    "3 12-15 bind:3",
                ],
            ),
            (
                "prun -n 2 --map-by package --bind-to core --membind preferred",
                &["0 0-1 prefer:0", "1 8-9 prefer:2"],
            ),
            (
                "prun -n 2 --bind-to hwthread --membind interleave",
                &["0 0 interleave:0-3", "1 1 interleave:0-3"],
            ),
            // Logical numbers count within the grant, and nothing goes outside it.
            (
                "taskset -c 5-7,12-13 prun --map-by core --membind local",
                &["0 5 bind:1", "1 6-7 bind:1", "2 12-13 bind:3"],
            ),
            (
                "taskset -c 2-3 prun -n 2",
                &["0 2-3 default", "1 2-3 default"],
            ),
        ];
        for (job, expected) in jobs {
            sh(format!("{job} ./probe")).ok().prints(expected);
        }
        sh("prun -n 2 --map-by package --report-bindings true")
            .ok()
            .says("package 1, NUMA nodes 2-3, cores 4-7");
    });
}

#[test]
fn ranks_divide_an_inherited_grant_of_gpus() {
    Site::isolated().run(|| {
        let job = |options| {
            let show = "sh -c 'echo $PRUN_RANK $CUDA_VISIBLE_DEVICES'";
            let job = sh(format!("prun -n 2 --gpus-per-rank 2 {options} {show}"));
            job.env("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b,MIG-c,MIG-d")
                .ok()
        };
        job("--bind-to none").prints(["0 MIG-a,MIG-b", "1 MIG-c,MIG-d"]);
        job("-x CUDA_VISIBLE_DEVICES=7")
            .prints(["0 7", "1 7"])
            .says("keeps the value");
    });
}
