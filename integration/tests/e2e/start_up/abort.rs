//! An abort waits only while another rank is dying.

use prun_integration::*;

use crate::jobs::installed;

const AT_ONCE: &str = "no other rank is dying, so the abort is the job's cause of failure";

#[test]
fn an_abort_waits_only_for_a_rank_that_is_dying() {
    Site::cluster(2).deadline(300).run(|| {
        let job = |command: &str| sh(format!("prun -vv -H n1,n2 --grace 0 {command}"));
        // These two stay after their abort, one in PMIx and one in PMI.
        for mpi in installed([Mpi::Ompi5, Mpi::Mpich4]) {
            // On a busy machine the answers may come after the wait has run out.
            let mut runs = (0..50).map(|_| job(&mpi.program("mpi_abort")).exits(42));
            assert!(runs.any(|run| run.stderr.contains(AT_ONCE)), "{mpi}");
        }
        for abort in installed([Mpi::Ompi5]).map(|mpi| mpi.program("mpi_abort")) {
            // The wrapper of the program that has died is still there, so only its connection tells.
            job(&format!("sh -c '{abort} gone; touch gone; exec sleep 600'"))
                .run()
                .says("aborted the job")
                .never_says(AT_ONCE);
        }
    });
}
