//! `srun --prun` on real Slurm, as the unprivileged user.

mod accelerated;
mod crashes;
mod dynamic;
mod endings;
mod site;
mod start_up;
mod starts;
mod tools;

use std::thread;

use prun_integration::{Cmd, Inventory, Process, Site, built, have_file, profile_dir, sh, write};

/// Each test has its own, which srun and slurmstepd read anew for every step.
fn plugstack() -> String {
    let test = thread::current();
    format!(
        "{}/plugstack/{}.conf",
        profile_dir(),
        test.name().unwrap().replace(':', "_")
    )
}

fn plug_in(arguments: &str) {
    write(
        plugstack(),
        format!("required {} {arguments}\n", built("libprun_spank.so")),
    );
}

/// Runs the body with the plugin installed. No node may be drained, and nothing left, after it.
fn with_plugin(nodes: usize, body: impl FnOnce()) {
    if !have_file("/usr/include/slurm/spank.h") {
        return;
    }
    plug_in("");
    Site::cluster(nodes)
        .slurm()
        .options(["--plugstack".into(), plugstack()])
        .as_user()
        .run(|| {
            let before = Inventory::take();
            body();
            sh("sinfo --noheader --list-reasons").ok().prints([""; 0]);
            before.restored();
        });
}

/// All nodes, held so that no step waits for the scheduler.
struct Allocation(String);

impl Allocation {
    fn new(nodes: usize) -> Self {
        sh(format!("salloc --no-shell --exclusive -N{nodes}")).ok();
        Self(
            sh("squeue --noheader --states=running --format=%i")
                .ok()
                .stdout
                .trim()
                .into(),
        )
    }

    fn sh(&self, script: impl AsRef<str>) -> Cmd {
        sh(script)
            .env("SLURM_JOB_ID", &self.0)
            .env("SLURM_OVERLAP", "1")
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        sh(format!("scancel {}", self.0)).run();
    }
}

fn named(name: &str, among: Vec<Process>) -> Vec<Process> {
    among
        .into_iter()
        .filter(|process| process.name == name)
        .collect()
}
