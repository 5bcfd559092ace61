//! Which environment variables reach a rank, and which of two values wins.
//!
//! From weakest to strongest: the host's own, forwarded ones, prun's choices for the host, those
//! that the user set, and those that say who the rank is.

pub(crate) mod gpus;
pub(crate) mod skips;
pub(crate) mod torch;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use prun_pmix_server::Variable;

use crate::wire::launch::{App, JobInfo, Layout};
use crate::wire::secret::SECRET_VARIABLE;

pub(crate) type Table = BTreeMap<OsString, OsString>;

/// Variables that describe one host or one login, and would mislead on another.
const HOST_SPECIFIC: &[&str] = &[
    "_",
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "HOME",
    "HOST",
    "HOSTNAME",
    "HOSTTYPE",
    "KRB5CCNAME",
    "LOGNAME",
    "MACHTYPE",
    "MAIL",
    "OLDPWD",
    "PWD",
    "REMOTEHOST",
    "SHELL",
    "SHLVL",
    "SSH_*",
    "STY",
    "TMPDIR",
    "TMUX",
    "TMUX_PANE",
    "USER",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "XDG_RUNTIME_DIR",
    "XDG_SEAT",
    "XDG_SESSION_*",
    "XDG_VTNR",
    // Of a scheduler's node, task or step.
    "LSB_DJOB_HOSTFILE",
    "PBS_NODEFILE",
    "PBS_NODENUM",
    "PBS_TASKNUM",
    "PBS_VNODENUM",
    "PE_HOSTFILE",
    "SLURMD_*",
    "SLURM_*_BIND*",
    "SLURM_*_ON_NODE",
    "SLURM_GTIDS",
    "SLURM_JOB_GPUS",
    "SLURM_LAUNCH_NODE_IPADDR",
    "SLURM_LOCALID",
    "SLURM_NODEID",
    "SLURM_PROCID",
    "SLURM_SRUN_COMM_*",
    "SLURM_STEP*",
    "SLURM_TASK_PID",
    "SLURM_TOPOLOGY_*",
];

const RANK: &str = "PRUN_RANK";
const SIZE: &str = "PRUN_SIZE";
const LOCAL_RANK: &str = "PRUN_LOCAL_RANK";
const LOCAL_SIZE: &str = "PRUN_LOCAL_SIZE";
const CROWDED: &str = "PRUN_CROWDED";

/// Whether `name` fits `pattern`, in which `*` stands for any text and `?` for one byte.
pub(crate) fn matches(pattern: impl AsRef<OsStr>, name: &OsStr) -> bool {
    let (pattern, name) = (pattern.as_ref().as_bytes(), name.as_bytes());
    let (mut p, mut n) = (0, 0);
    // Only the latest star ever needs to take more.
    let mut star = None;
    while n < name.len() {
        match (pattern.get(p), star) {
            (Some(b'*'), _) => (star, p) = (Some((p + 1, n)), p + 1),
            (Some(&byte), _) if byte == b'?' || byte == name[n] => (p, n) = (p + 1, n + 1),
            (_, Some((after, from))) => (star, p, n) = (Some((after, from + 1)), after, from + 1),
            (_, None) => return false,
        }
    }
    pattern[p..].iter().all(|&byte| byte == b'*')
}

pub(crate) fn matches_any(patterns: &[impl AsRef<OsStr>], name: &OsStr) -> bool {
    patterns.iter().any(|pattern| matches(pattern, name))
}

/// Whether a list of the only variables to forward lets `name` pass. `^PATTERN` withholds.
pub(crate) fn is_listed(only: &[OsString], name: &OsStr) -> bool {
    let mut withheld = only
        .iter()
        .filter_map(|it| it.as_bytes().strip_prefix(b"^"));
    matches_any(only, name) && !withheld.any(|pattern| matches(OsStr::from_bytes(pattern), name))
}

/// Lists of GPUs count too: [`gpus`] decides host by host where those hold.
pub(crate) fn is_host_specific(name: &OsStr) -> bool {
    matches_any(HOST_SPECIFIC, name) || matches_any(&gpus::NAMES, name)
}

/// Whether a variable ties a process to the job that it runs in.
pub(crate) fn is_of_enclosing_job(name: &OsStr) -> bool {
    [RANK, SIZE, LOCAL_RANK, LOCAL_SIZE, CROWDED, SECRET_VARIABLE]
        .iter()
        .any(|ours| name == *ours)
        || prun_pmix_server::belongs_to_enclosing_job(name)
}

/// This process's variables, less those of a job that it runs in.
pub(crate) fn of_this_process() -> Table {
    let all = std::env::vars_os();
    let mut table = all.filter(|(name, _)| !is_of_enclosing_job(name)).collect();
    skips::undo(&mut table);
    table
}

/// The forwarded variables that a program takes.
pub(crate) fn forwarded<'a>(
    job: &'a JobInfo,
    app: &'a App,
) -> impl Iterator<Item = (OsString, OsString)> + 'a {
    let wanted = |name: &OsStr| app.only.as_ref().is_none_or(|only| is_listed(only, name));
    let all = job.forwarded.iter();
    all.filter(move |(name, _)| wanted(name)).cloned()
}

fn entries(variables: &[(String, String)]) -> impl Iterator<Item = (OsString, OsString)> {
    variables
        .iter()
        .map(|(name, value)| (name.into(), value.into()))
}

/// Adds what all ranks of one program on one host are given.
pub(crate) fn add_for_app(table: &mut Table, job: &JobInfo, app: &App, layout: &Layout) {
    table.extend(entries(&layout.variables));
    table.extend(job.set.iter().cloned());
    add_above_job(table, job, app, layout);
}

/// The part of [`add_for_app`] that wins over what the user set for the whole job.
pub(crate) fn add_above_job(table: &mut Table, job: &JobInfo, app: &App, layout: &Layout) {
    table.extend(app.set.iter().cloned());
    let mut set = |name: &str, value: usize| table.insert(name.into(), value.to_string().into());
    let (size, local_size) = (job.ranks.size() as usize, layout.bindings.len());
    set(SIZE, size);
    set(LOCAL_SIZE, local_size);
    if layout.crowded {
        set(CROWDED, 1);
    }
    if layout.slurm {
        set("SLURM_NTASKS", size);
        set("SLURM_NPROCS", size);
    }
}

/// The variables that differ from rank to rank.
pub(crate) fn for_rank(layout: &Layout, rank: u32, local_rank: usize) -> Table {
    let binding = layout.bindings.get(local_rank);
    let mut table: Table = entries(binding.map_or(&[], |it| &it.variables)).collect();
    let slurm = layout.slurm.then_some(["SLURM_PROCID", "SLURM_LOCALID"]);
    for [global, local] in slurm.into_iter().chain([[RANK, LOCAL_RANK]]) {
        table.insert(global.into(), rank.to_string().into());
        table.insert(local.into(), local_rank.to_string().into());
    }
    table
}

/// Adds the PMIx server's variables. Its defaults give way to a value that is already `known`.
pub(crate) fn add_wire_up(table: &mut Table, known: &Table, variables: Vec<Variable>) {
    for variable in variables {
        let name = OsString::from(variable.name);
        if variable.forced || !(table.contains_key(&name) || known.contains_key(&name)) {
            table.insert(name, variable.value);
        }
    }
}

/// Adds the answers for tools that probe the launcher. They give way to a value that is `known`.
pub(crate) fn add_probe_answers(table: &mut Table, known: &Table, job: &JobInfo) {
    let answers = &job.probe_answers;
    for (name, value) in &answers.defaults {
        if !known.contains_key(name) {
            table.entry(name.clone()).or_insert_with(|| value.clone());
        }
    }
    for name in &answers.withheld {
        table.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_names() {
        let fits = |pattern: &str, name: &str| matches(pattern, name.as_ref());
        assert!(fits("UCX_*", "UCX_TLS") && fits("UCX_*", "UCX_") && fits("*", ""));
        assert!(fits("*_IB_*A", "NCCL_IB_IB_HCA") && fits("A?C", "ABC"));
        assert!(!fits("UCX", "UCX_TLS") && !fits("*_TLS", "UCX_TLS2") && !fits("A?C", "AC"));
    }
}
