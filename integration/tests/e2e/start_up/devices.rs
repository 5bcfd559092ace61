//! What stays on when any host has the hardware. The `/sys` trees are made up.

use super::*;

#[test]
fn each_vendors_hardware_keeps_what_it_needs() {
    on_plain_host(|| {
        if installed([Mpi::Ompi5, Mpi::Mpich5, Mpi::Impi]).count() < 3 {
            return;
        }
        let (no_usnic, no_psm2) = ("OMPI_MCA_btl=^usnic", "OMPI_MCA_mtl=^psm2");
        let no_ofi = ["OMPI_MCA_btl=^ofi,usnic", "OMPI_MCA_mtl=^ofi,psm2"];
        // The entry, the variables of Open MPI and MPICH, and the providers that Intel MPI skips.
        type Case<'a> = (&'a str, &'a [&'a str], &'a [&'a str], &'a str);
        let cases: [Case; 7] = [
            ("class/infiniband/mlx5_0", &[no_usnic, no_psm2], &[], "psm2"),
            ("class/infiniband/hfi1_0", &[no_usnic], &[], ""),
            ("class/infiniband/efa_0", &[no_usnic, no_psm2], &[], "psm2"),
            ("class/infiniband/usnic_0", &[no_psm2], &[], "psm2"),
            (
                "class/cxi/cxi0",
                &[no_usnic, no_psm2],
                &[],
                "psm2 verbs efa mlx",
            ),
            ("module/nvidia", &no_ofi, &MPICH5[1..], "psm2 verbs efa mlx"),
            (
                "module/xpmem",
                &no_ofi,
                &MPICH5[1..],
                "psm2 psm3 verbs efa mlx",
            ),
        ];
        for (entry, open_mpi, mpich, providers) in cases {
            println!("with /sys/{entry}");
            sh(format!("mkdir -p /sys/{entry}")).ok();
            variables(Mpi::Ompi5, "prun -n 1").prints(open_mpi);
            variables(Mpi::Mpich5, "prun -n 1").prints(mpich);
            let intel = variables(Mpi::Impi, "prun -v -n 1");
            let all = ["psm2", "psm3", "verbs", "efa", "mlx"].into_iter();
            let skipped = all.filter(|name| intel.stderr.contains(&format!("provider {name},")));
            assert_eq!(Vec::from_iter(skipped).join(" "), providers, "{intel}");
            sh(format!("rmdir /sys/{entry}")).ok();
        }
    });
}

#[test]
fn one_hosts_hardware_counts_for_the_job_its_spawns_and_a_pool() {
    Site::cluster(2).run(|| {
        if !has_no_device_files() || !Mpi::Ompi4.have() {
            return;
        }
        node(1).administer(&hardware(&[]));
        node(2).administer(&hardware(&["infiniband/hfi1_0"]));
        let with_omni_path = debians_open_mpi(true);
        let on_both = with_omni_path.repeat(2);
        variables(Mpi::Ompi4, "prun -H n1").prints(debians_open_mpi(false));
        variables(Mpi::Ompi4, "prun -H n1,n2").prints(&on_both);

        // A child gets the skips of its own job, and not its parent's.
        script(Mpi::Ompi4, "prun -H n1 -n 1 @ spawn n2")
            .ok()
            .prints(&with_omni_path);
        for mpi in installed([Mpi::Ompi5]) {
            script(mpi, "prun -H n1 -n 1 @ spawn n2")
                .ok()
                .prints(["OMPI_MCA_btl=^usnic"]);
        }

        sh("prunctl pool start -H n1:1,n2:1").ok();
        variables(Mpi::Ompi4, "prun --pool -n 2").prints(&on_both);
        // A driver that is loaded while the pool stands counts too.
        for number in [1, 2] {
            node(number).administer("mkdir /sys/module/usnic_verbs");
        }
        variables(Mpi::Ompi4, "prun --pool -n 2").prints(with_omni_path[1..].repeat(2));
        sh("prunctl pool stop").ok();
    });
}
