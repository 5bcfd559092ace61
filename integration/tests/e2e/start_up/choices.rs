//! What the user or the site has chosen stands.

use super::*;
use crate::wire_up::home;

/// Open MPI 5's usual variables, but for one that is changed or, without a value, not set.
fn but(name: &str, value: Option<&str>) -> Vec<String> {
    let others = OMPI5
        .iter()
        .filter(|it| !it.starts_with(name))
        .map(|it| it.to_string());
    others
        .chain(value.map(|value| format!("{name}={value}")))
        .collect()
}

#[test]
fn open_mpis_variables_stand() {
    on_plain_host(|| {
        if !Mpi::Ompi5.have() {
            return;
        }
        let given = |command: &str| variables(Mpi::Ompi5, &format!("{command} -n 1"));
        let without_ofi = [
            "OMPI_MCA_btl=^uct,usnic",
            "OMPI_MCA_mtl=^psm2",
            "OMPI_MCA_pml=^ucx",
            NO_HOOKS,
        ];
        given("OMPI_MCA_btl=self,tcp prun").prints(but("OMPI_MCA_btl", Some("self,tcp")));
        given("prun --mca btl ^sm").prints(but("OMPI_MCA_btl", Some("^sm,uct,ofi,usnic")));
        given("OMPI_MCA_opal_btl=^sm prun").prints(but("OMPI_MCA_btl", None));
        given("prun --mca pml ucx").prints([OMPI5[0], OMPI5[1], "OMPI_MCA_pml=ucx"]);
        given("prun --mca opal_common_ucx_tls any").prints(&OMPI5[..2]);
        given("prun --mca mtl_ofi_provider_include tcp").prints(without_ofi);
        given("FI_PROVIDER=tcp prun").prints(without_ofi);
        given("prun --mca pml cm").prints(["OMPI_MCA_btl=^uct,usnic", "OMPI_MCA_pml=cm", NO_HOOKS]);
        given("prun -x UCX_MEM_EVENTS=y").prints(&OMPI5[..3]);
        given("OMPI_MCA_mca_base_param_files=/dev/null prun -v")
            .prints(NOTHING)
            .says("changes where Open MPI looks for its files");

        let forced = "--mca opal_common_ucx_tls any --mca opal_common_ucx_devices any";
        let chosen = carriers(
            Mpi::Ompi5,
            &format!("{forced} --mca btl self,sm"),
            "no-windows",
        );
        assert!(
            chosen.contains("select: component ucx selected"),
            "{chosen:?}"
        );
    });
}

#[test]
fn open_mpis_files_stand() {
    on_plain_host(|| {
        if !Mpi::Ompi5.have() {
            return;
        }
        let given = |command: &str| variables(Mpi::Ompi5, &format!("{command} -v -n 1"));
        let (etc, users) = (
            format!("{}/etc", home(Mpi::Ompi5)),
            ".openmpi/mca-params.conf",
        );
        sh(format!(
            "mkdir .openmpi other && mount -t tmpfs tmpfs {etc}"
        ))
        .ok();
        given("prun")
            .prints(NOTHING)
            .says("openmpi-mca-params.conf was not found");

        write(
            format!("{etc}/openmpi-mca-params.conf"),
            "# The site's.\n\nbtl = ^sm\n",
        );
        given("prun").prints(but("OMPI_MCA_btl", Some("^sm,uct,ofi,usnic")));
        let chosen = carriers(Mpi::Ompi5, "", "no-windows");
        assert!(chosen.contains("bml: Using tcp btl"), "{chosen:?}");
        write("other/openmpi-mca-params.conf", "pml = ob1\n");
        given("OPAL_SYSCONFDIR=$PWD/other prun").prints(but("OMPI_MCA_pml", None));

        write(users, "btl=^tcp");
        given("prun").prints(but("OMPI_MCA_btl", Some("^tcp,uct,ofi,usnic")));
        for text in ["btl = self,sm\n", "btl = ^tcp\r\n", "btl = \"^tcp\"\n"] {
            write(users, text);
            given("prun").prints(but("OMPI_MCA_btl", None));
        }
        for text in [
            "\u{feff}btl = ^tcp\n",
            "--mca pml ucx\n",
            "\0b\0t\0l\0=\0^\0t\0c\0p\0\n",
        ] {
            write(users, text);
            given("prun").prints(NOTHING).says("line 1 of");
        }
        write(users, "");
        write(
            format!("{etc}/openmpi-mca-params-override.conf"),
            "btl = ^tcp\n",
        );
        given("prun").prints(but("OMPI_MCA_btl", None));
    });
}

#[test]
fn settings_of_ucx_and_hwloc_stand() {
    on_plain_host(|| {
        if !Mpi::Mpich4.have() || !Mpi::Mpich5.have() {
            return;
        }
        let given = |command: &str| variables(Mpi::Mpich5, &format!("{command} -n 1"));
        given("UCX_MEM_MMAP_HOOK_MODE=bistro UCX_MODULES=all prun")
            .prints(["UCX_MEM_MMAP_HOOK_MODE=bistro", "UCX_MODULES=all"]);
        sh("mkdir site").ok();
        write("site/ucx.conf", "[AMD]\r\nUCX_RCACHE_ENABLE=yes\r\n");
        given("UCX_CONFIG_DIR=$PWD/site prun").prints([MPICH5[1]]);
        write("ucx.conf", "\u{feff}UCX_MODULES=all\n# UCX_MEM_EVENTS=y\n");
        given("prun").prints([NO_HOOKS]);

        variables(Mpi::Mpich4, "HWLOC_HIDE_ERRORS=1 prun -n 1").prints(debians_ucx());
        let user =
            Mpi::Mpich4.program_with("mpi_paths", &["-Wl,-u,hwloc_topology_load", "-lhwloc"]);
        script(Mpi::Mpich4, &format!("prun -n 1 {user} variables"))
            .ok()
            .prints(debians_ucx());
    });
}

#[test]
fn intel_mpi_keeps_the_providers_that_are_asked_for() {
    on_plain_host(|| {
        if !Mpi::Impi.have() {
            return;
        }
        let before = Inventory::take();
        script(Mpi::Impi, "FI_LOG_LEVEL=info prun -n 1 @")
            .ok()
            .says("registering provider: tcp")
            .says("registering provider: ofi_rxm")
            .never_says("registering provider: psm")
            .never_says("registering provider: verbs");
        let chosen = carriers(Mpi::Impi, "-x PSM3_HAL=sockets", "no-windows");
        assert!(chosen.contains("libfabric provider: psm3"), "{chosen:?}");
        variables(Mpi::Impi, "I_MPI_OFI_PROVIDER=verbs prun -v -n 1")
            .says("provider mlx")
            .never_says("provider verbs");
        let ranked = format!("FI_PROVIDER_PATH=+{}/lib/libtcp-fi.so", home(Mpi::Impi));
        variables(Mpi::Impi, &format!("{ranked} prun -n 1")).prints([&ranked]);
        before.restored();
    });
}
