//! The variables that torchrun gives its workers.

use std::ffi::{OsStr, OsString};

use super::{RANK, SIZE, Table};
use crate::TorchShare;
use crate::wire::Node;
use crate::wire::launch::{JobInfo, Layout};

/// These replace inherited values, which are an enclosing job's, and give way to those that are set.
pub(crate) const DEFAULTS: [(&str, &str); 5] = [
    ("ROLE_NAME", "default"),
    ("TORCHELASTIC_MAX_RESTARTS", "0"),
    ("TORCHELASTIC_RESTART_COUNT", "0"),
    ("TORCHELASTIC_RUN_ID", "none"),
    // No launcher keeps PyTorch's store, so rank 0 must.
    ("TORCHELASTIC_USE_AGENT_STORE", "False"),
];

pub(crate) const THREADS: &str = "OMP_NUM_THREADS";
const GPUS: &str = "CUDA_VISIBLE_DEVICES";

/// Adds a rank's variables to its `own`, if the job is for PyTorch. `known` are its program's.
/// An error says why the rank cannot have them.
pub(crate) fn add_for_rank(
    own: &mut Table,
    known: &Table,
    job: &JobInfo,
    (node, layout): (Node, &Layout),
    (rank, local_rank): (u32, usize),
) -> Result<(), String> {
    let Some(torch) = &job.torch else {
        return Ok(());
    };
    let share = torch.options.share.unwrap_or_else(|| TorchShare {
        size: job.ranks.size(),
        node_rank: torch.nodes.iter().take_while(|&&it| it != node).count() as u32,
        nodes: torch.nodes.len() as u32,
        role_size: job.ranks.size(),
        ..TorchShare::default()
    });
    let is_virtual = torch.options.virtual_local_rank;
    let numbers = [
        (RANK, share.first_rank.saturating_add(rank)),
        (SIZE, share.size),
        ("RANK", share.first_rank.saturating_add(rank)),
        ("WORLD_SIZE", share.size),
        ("LOCAL_RANK", if is_virtual { 0 } else { local_rank as u32 }),
        ("LOCAL_WORLD_SIZE", layout.bindings.len() as u32),
        ("GROUP_RANK", share.node_rank),
        ("GROUP_WORLD_SIZE", share.nodes),
        ("ROLE_RANK", share.first_role_rank.saturating_add(rank)),
        ("ROLE_WORLD_SIZE", share.role_size),
    ];
    // Left alone, MKL starts one thread in what looks like an MPI job, and PyTorch follows it.
    let threads = layout.cores.get(local_rank).map(|&cores| (THREADS, cores));
    let defaults = [("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1)].into_iter();
    let is_unset = |(name, _): &(&str, u32)| !known.contains_key(OsStr::new(name));
    let all = defaults.chain(threads).filter(is_unset).chain(numbers);
    own.extend(all.map(|(name, number)| (name.into(), number.to_string().into())));
    // With `--gpus-per-rank` it has GPUs of its own already.
    if is_virtual && !own.contains_key(OsStr::new(GPUS)) {
        own.insert(GPUS.into(), own_gpu(known, local_rank)?);
    }
    Ok(())
}

fn own_gpu(known: &Table, local_rank: usize) -> Result<OsString, String> {
    let Some(list) = known.get(OsStr::new(GPUS)) else {
        return Ok(local_rank.to_string().into());
    };
    let list = list.to_string_lossy();
    let gpu = list.split(',').nth(local_rank).map(|it| it.trim().into());
    gpu.ok_or_else(|| {
        format!("--virtual-local-rank: {GPUS}={list} has no GPU for local rank {local_rank}")
    })
}
