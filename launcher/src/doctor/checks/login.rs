//! Checks whether each host was reached.

use super::{Cluster, Findings, Level};
use crate::Launcher;
use crate::root::explain;
use crate::wire::node_event::Step;

/// What ssh says, and the way out.
const CAUSES: &[(&[&str], &str)] = &[
    (
        &["Could not resolve", "failed to lookup"],
        "check the name's spelling, or add it to DNS, /etc/hosts or ~/.ssh/config",
    ),
    (
        &["HAS CHANGED", "has changed"],
        "if the host was reinstalled, forget its old key with `ssh-keygen -R HOST`",
    ),
    (
        &["Host key verification failed", "known_hosts"],
        "run `ssh HOST true` once, and accept its key if the fingerprint is right",
    ),
    (
        &["pam_slurm", "no active jobs"],
        "this site admits you only to nodes of your own job; run inside salloc or sbatch",
    ),
    (
        &["Permission denied"],
        "add your public key there with `ssh-copy-id HOST`, and unlock it here with `ssh-add`",
    ),
    (
        &["Connection refused"],
        "start sshd there, or give its port with port= in the hostfile",
    ),
    (
        &["timed out", "No route", "unreachable", "no answer in"],
        "see that the host is up and that no firewall hides it; --start-timeout waits longer",
    ),
];

fn remedy(step: Step, detail: &str) -> &'static str {
    let is_mentioned = |(words, _): &&(&[&str], _)| words.iter().any(|word| detail.contains(word));
    let cause = CAUSES
        .iter()
        .find(is_mentioned)
        .filter(|_| step == Step::Login);
    let general = || match step {
        Step::Srun => {
            "the nodes need prun at the path that it has here, or under --prefix; `sinfo -R` lists nodes that are down"
        }
        Step::Lost => "see that the host is up, and run this again",
        _ => "run `prun -v -H HOST true` to see each step",
    };
    (cause.map(|cause| cause.1).or(explain(step).1)).unwrap_or_else(general)
}

pub(super) fn login(cluster: &Cluster, findings: &mut Findings) {
    let spec = cluster.spec;
    let in_step = !spec.step.is_empty();
    for (node, report) in (0..).zip(cluster.reports) {
        if let Some((step, detail)) = &report.host_error {
            // Without the names, hosts with the same error share a line.
            let detail = without_name(detail, &report.name);
            let text = format!("{}: {detail}", explain(*step).0);
            findings.add(Level::Problem, report, text, remedy(*step, &detail));
        } else if let Some(Err(step)) = &report.facts {
            let remedy = "look there for a network file system or a name server that hangs";
            let text = format!("it got stuck {step}");
            findings.add(Level::Problem, report, text, remedy);
        } else if report.has_ranks {
            let text = match spec.job.remote.launcher {
                _ if node == spec.head() => "this host, so none is needed",
                _ if in_step => "reached by srun",
                launcher if report.is_local || launcher == Launcher::Local => {
                    "started on this host"
                }
                _ => "reached by ssh",
            };
            findings.ok(report, text);
        }
    }
}

/// Puts `HOST` where the name stands as a word.
fn without_name(text: &str, name: &str) -> String {
    let in_name = |c: char| c.is_alphanumeric() || "-_./".contains(c);
    let parts = text.split_inclusive(|c| !in_name(c));
    let replace = |part: &str| match part.strip_prefix(name) {
        Some(rest) if !rest.starts_with(in_name) => format!("HOST{rest}"),
        _ => part.into(),
    };
    parts.map(replace).collect()
}

#[test]
fn only_whole_names_are_replaced() {
    assert_eq!(
        without_name("me@a: cannot reach a port via a2 or /a", "a"),
        "me@HOST: cannot reach HOST port via a2 or /a"
    );
}
