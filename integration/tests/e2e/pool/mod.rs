//! The standing pool, over ssh and in a Slurm allocation. Each node has two slots.

mod endings;
mod in_slurm;
mod queue;
mod running;

use prun_integration::{Inventory, Node, Process, Running, Site, eventually, sh, skip};
use serde_json::Value;

/// A rank that says where it runs, and stays until the file `$1` exists.
const STAY: &str = r#"sh -c 'echo $(hostname) $(awk "/^Cpus_allowed_list/ { print \$2 }" /proc/self/status)
    until [ -e "$0" ]; do sleep 0.02; done'"#;

/// Runs a body as `user`, with a pool of these options. The pool must leave nothing when it stops.
#[track_caller]
fn in_pool(nodes: usize, options: &str, body: impl FnOnce()) {
    if std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() < 2) {
        return skip("a pool's tests need two CPUs");
    }
    Site::cluster(nodes).as_user().run(|| {
        let before = Inventory::take();
        sh(format!("prunctl pool start {options}")).ok().quiet();
        body();
        sh("prunctl pool stop --all").ok();
        before.restored();
    });
}

fn status() -> Value {
    let all: Value = serde_json::from_str(&sh("prunctl pool status --json").ok().stdout).unwrap();
    assert_eq!(all["schema"], 1);
    all["pools"][0].clone()
}

/// The state of each job, the oldest first.
fn states() -> Vec<String> {
    let state = |job: &Value| job["state"].as_str().unwrap().to_owned();
    let status = status();
    status["jobs"]
        .as_array()
        .unwrap()
        .iter()
        .map(state)
        .collect()
}

#[track_caller]
fn await_states(wanted: &[&str]) {
    eventually(&format!("the jobs are {wanted:?}"), || states() == wanted);
}

/// Launches ranks that stay until a file exists.
fn stay(options: &str, file: &str) -> Running {
    sh(format!("exec prun --pool {options} {STAY} {file}")).spawn()
}

#[track_caller]
fn named(node: &Node, name: &str) -> Process {
    let mut all = node.processes().into_iter();
    all.find(|process| process.name == name).expect(name)
}
