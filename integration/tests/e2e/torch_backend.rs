//! `init_process_group("prun")`, with the real PyTorch. The checks are in `programs/torch_backend`.

use prun_integration::{Site, checkout, have_file, python_path, sh};

/// Runs a script in which `$RANKS` is the ranks' program, and requires each of `parts` to pass.
#[track_caller]
fn passes(script: &str, interface: &str, parts: &str) {
    let torch = format!("{}/torch/bin", prun_integration::peers());
    if !have_file(&format!("{torch}/torchrun")) {
        return;
    }
    let job = sh(format!(
        "PATH={torch}:$PATH XDG_CONFIG_HOME=$PWD/config {script} {parts}"
    ))
    .env(
        "RANKS",
        format!("{}/integration/programs/torch_backend", checkout()),
    )
    .env("PYTHONPATH", python_path())
    .env("GLOO_SOCKET_IFNAME", interface)
    .deadline(280)
    .ok();
    for part in parts.split(' ') {
        assert!(job.stdout.contains(&format!("{part} ok\n")), "{job}");
    }
}

#[test]
fn on_one_host_under_torchrun_it_computes_what_gloo_does() {
    Site::isolated().run(|| {
        let torchrun = "python -m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2";
        let script = format!("{torchrun} $RANKS/__main__.py");
        passes(&script, "lo", "behaviour differential training");
    });
}

#[test]
fn on_two_hosts_that_share_no_key_file_it_computes_what_gloo_does() {
    Site::cluster(2).as_user().run(|| {
        let rank = r#"sh -c 'XDG_CONFIG_HOME=$PWD/$(hostname) exec python $RANKS "$@"' -"#;
        let script = format!("SEED=2 prun --torch -H n1:2,n2:1 {rank}");
        passes(&script, "eth0", "behaviour differential training");
    });
}

#[test]
fn it_works_under_srun_with_no_pmi() {
    Site::cluster(2).slurm().as_user().run(|| {
        let script = "MASTER_ADDR=n1 MASTER_PORT=29500 srun -N 2 --mpi=none python $RANKS";
        passes(script, "eth0", "behaviour");
    });
}

#[test]
fn faults_raise_errors_strangers_are_refused_and_other_devices_keep_their_backends() {
    Site::isolated().run(|| {
        passes(
            "python $RANKS/forked.py",
            "lo",
            "faults joining devices cut",
        )
    });
}

#[test]
fn a_rank_may_exit_with_calls_in_flight() {
    let script = "prun --torch -n 2 --oversubscribe python $RANKS/careless.py";
    Site::isolated().run(|| passes(script, "lo", "careless"));
}
