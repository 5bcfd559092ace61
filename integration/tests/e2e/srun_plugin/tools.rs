//! Debuggers, PMIx tools and `prunctl` on a step.

use prun_integration::*;

use super::{Allocation, with_plugin};
use crate::debuggers::{mpir, pmix_tools};

#[test]
fn srun_serves_mpir_and_its_tasks_still_find_each_other() {
    with_plugin(2, || {
        if have_command("gdb") && Mpi::Mpich5.have() {
            let allocation = Allocation::new(2);
            let line = format!("srun --prun -N2 {}", Mpi::Mpich5.program("hello"));
            let (_, outcome) = mpir::launch(|line| allocation.sh(line), &line, 2);
            assert!(outcome.stdout.contains("rank 1 of 2, sum 1"), "{outcome}");
        }
    });
}

#[test]
fn a_pmix_tool_finds_the_step_by_sruns_id_and_prunctl_from_a_node() {
    with_plugin(2, || {
        let Some(tool) = pmix_program("pmix_tool") else {
            return;
        };
        let allocation = Allocation::new(2);
        let step = allocation.sh("exec srun --prun -N2 sleep 600").spawn();
        let table = pmix_tools::attach(&tool, step.pid());
        assert_eq!([&table[0].host, &table[1].host], ["n1", "n2"]);
        let on_node = |words| {
            allocation
                .sh(format!("srun -N1 -w n2 prunctl {words}"))
                .ok()
        };
        let text = on_node("top --interval 0.1").stdout;
        assert!(
            text.contains("@head: running, 2 ranks on 2 hosts"),
            "{text}"
        );
        on_node("signal TERM");
        step.wait().exits(143);
    });
}
