//! Gives torchrun's options their effect on a job.
//!
//! torchrun is started once on each node, so by default its line describes only this node's ranks,
//! and the launchers meet as [`endpoint`] says. If the line names hosts or has `--torch`, one prun
//! starts all nodes, as in any other job.

pub(crate) mod endpoint;
pub(crate) mod launchers;
pub(crate) mod python;

use crate::error::{Error, Result};
use crate::options::{Id, no_effect};
use crate::sources::Settings;
use prun::binding::HostList;
use prun::options::{Value, ValueError};
use prun::{Failure, FailureKind, Job, Plan};
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};

const HOST_OPTIONS: [Id; 6] = [
    Id::Host,
    Id::Hosts,
    Id::Hostfile,
    Id::Rankfile,
    Id::Pool,
    Id::PoolName,
];
const COUNT_OPTIONS: [Id; 4] = [Id::Ranks, Id::PerNode, Id::Ppn, Id::PerSocket];
const RANK_PER_GPU: &str = "ppr:1:gpu";
const RANK_PER_CPU: &str = "ppr:1:hwthread";

fn is_any_typed(settings: &Settings, ids: &[Id]) -> bool {
    ids.iter().any(|&id| settings.is_typed(id))
}

/// Whether srun has started this prun as one of several tasks.
fn is_slurm_task(settings: &Settings) -> bool {
    let tasks = settings.environment.get("SLURM_STEP_NUM_TASKS");
    tasks.is_some_and(|tasks| Value(tasks).count().is_ok_and(|count| count > 1))
}

/// Returns the fewest and the most nodes.
fn nodes(settings: &Settings) -> Result<(u32, u32)> {
    Ok(settings
        .read(Id::Nnodes, Value::count_range)?
        .map_or((1, 1), |it| it.into_inner()))
}

/// Says whether this prun starts the ranks of every node, and not only those of its own.
fn starts_every_node(settings: &Settings) -> Result<bool> {
    if !settings.is_torchrun || is_any_typed(settings, &HOST_OPTIONS) {
        return Ok(true);
    }
    let has = |id| settings.get(id).is_some_and(|it| !it.value.is_empty());
    if settings.is_on(Id::Standalone)? || has(Id::RdzvEndpoint) || has(Id::NodeRank) {
        return Ok(false);
    }
    // In a batch script, torchrun would wait in vain for launchers that nobody starts.
    let is_alone = settings.environment.is_in_allocation() && !is_slurm_task(settings);
    Ok(settings.is_typed(Id::Torch)
        || !has(Id::MasterAddr)
            && (is_any_typed(settings, &COUNT_OPTIONS) || is_alone && nodes(settings)?.0 > 1))
}

/// Changes a job as torchrun's options ask. Variables that `-x` sets afterwards win.
pub(crate) fn apply(job: &mut Job, settings: &Settings, notes: &mut Vec<String>) -> Result<()> {
    if !settings.is_torchrun {
        return Ok(());
    }
    job.torch = true;
    job.torch_options.expands_local_rank = true;
    job.torch_options.virtual_local_rank = settings.is_on(Id::VirtualLocalRank)?;
    if !starts_every_node(settings)? {
        let request = &mut job.placement;
        (request.hosts, request.hostfile) = (HostList::default(), HostList::default());
        (request.host_count, request.no_local) = (None, false);
        (job.ignore_allocation, job.pool) = (true, None);
    }
    count_ranks(job, settings, notes)?;
    bind_near_gpus(job, settings)?;
    let value = |id| settings.get(id).map(|setting| setting.value.clone());
    let run_id = settings.is_on(Id::Standalone)?.then(random_id);
    let variables = [
        ("ROLE_NAME", value(Id::Role)),
        (
            "TORCHELASTIC_RUN_ID",
            run_id.or(value(Id::RdzvName)).filter(|id| !id.is_empty()),
        ),
        ("TORCHELASTIC_SIGNALS_TO_HANDLE", value(Id::SignalsToHandle)),
    ];
    for (name, value) in variables
        .into_iter()
        .chain(endpoint::store(settings, notes)?)
    {
        (job.environment.set).extend(value.map(|value| (name.into(), value)));
    }
    note_unused(settings, notes)
}

/// Has the form of a UUID, as torchrun's names for standalone jobs do.
fn random_id() -> OsString {
    let [high, low] = [0, 1].map(|half| RandomState::new().hash_one(half));
    let mut id = format!("{high:016x}{low:016x}");
    [20, 16, 12, 8]
        .into_iter()
        .for_each(|at| id.insert(at, '-'));
    id.into()
}

fn count_ranks(job: &mut Job, settings: &Settings, notes: &mut Vec<String>) -> Result<()> {
    let Some(setting) = settings.get(Id::NprocPerNode) else {
        let fills_slots = settings.is_typed(Id::Torch) || is_any_typed(settings, &HOST_OPTIONS);
        if !fills_slots && !is_any_typed(settings, &COUNT_OPTIONS) {
            (job.placement.ranks_per_host, job.placement.hosts_take_turns) = (Some(1), true);
            if settings.replaced.name != "torchrun"
                && !settings.iter().any(|it| it.id.spec().is_torchruns())
            {
                let script = settings.programs[0].command[0].display();
                notes.push(format!(
                    "{script} is not executable, so prun starts one Python process on each node, as torchrun does; add --torch for one on each slot"
                ));
            }
        }
        return Ok(());
    };
    let value = Value(&setting.value);
    let policy = match () {
        () if value.is("cpu") => Some(RANK_PER_CPU),
        () if value.is("gpu") || value.is("auto") => Some(RANK_PER_GPU),
        () => None,
    };
    let rivals = [Id::PerNode, Id::Ppn, Id::PerSocket].into_iter();
    let mut rivals = rivals.chain(policy.and(Some(Id::MapBy)));
    if let Some(rival) = rivals.find_map(|id| settings.on_command_line(id)) {
        return Err(setting.error(format!(
            "{} also sets the ranks per node; give only one of them",
            rival.origin
        )));
    }
    job.placement.ranks_per_host = None;
    let Some(policy) = policy else {
        let expected = ValueError::Expected("a number above zero, gpu, cpu or auto");
        let count = setting.read(|value| value.count().map_err(|_| expected))?;
        (job.placement.ranks_per_host, job.placement.hosts_take_turns) = (Some(count), true);
        return Ok(());
    };
    job.set("map-by", policy).map_err(|why| setting.error(why))
}

/// Decides `--nproc-per-node auto`: a rank for each GPU if the hosts have any, or else for each CPU.
pub(crate) fn settle_auto(
    job: &mut Job,
    settings: &Settings,
    plan: impl FnOnce(&Job) -> Result<Result<Plan, Failure>>,
) -> Result<()> {
    let is_auto = |setting: &&crate::setting::Setting| Value(&setting.value).is("auto");
    let Some(setting) = settings.get(Id::NprocPerNode).filter(is_auto) else {
        return Ok(());
    };
    // Any other obstacle would stop this job too, and must not pass for a lack of GPUs.
    let mut probe = job.clone();
    probe.set("map-by", "node").map_err(Error::usage)?;
    (probe.placement.gpus_per_rank, probe.placement.bind_to) = (Some(1), None);
    (
        probe.placement.ranks_per_host,
        probe.placement.cpus_per_rank,
    ) = (Some(1), None);
    probe
        .placement
        .programs
        .iter_mut()
        .for_each(|it| it.count = None);
    match plan(&probe)? {
        Err(failure) if failure.kind() == FailureKind::Request => job
            .set("map-by", RANK_PER_CPU)
            .map_err(|why| setting.error(why)),
        planned => Ok(planned.map(drop)?),
    }
}

fn bind_near_gpus(job: &mut Job, settings: &Settings) -> Result<()> {
    const MODES: [(&str, Option<&str>); 4] = [
        ("node", Some("numa")),
        ("socket", Some("package")),
        ("core-complex", Some("l3cache")),
        ("exclusive", None),
    ];
    let Some(setting) = settings.get(Id::NumaBinding) else {
        return Ok(());
    };
    let object = setting.read(|value| value.choice(&MODES))?;
    let rivals = [Id::MapBy, Id::BindTo, Id::Rankfile];
    if let Some(rival) = rivals
        .into_iter()
        .find_map(|id| settings.on_command_line(id))
    {
        return Err(setting.error(format!(
            "{} places the ranks too; drop one of them",
            rival.origin
        )));
    }
    job.placement.bind_to = None;
    let count = settings
        .get(Id::NprocPerNode)
        .map(|it| Value(&it.value).count());
    let policy = if matches!(count, Some(Err(_))) {
        RANK_PER_GPU
    } else {
        "gpu"
    };
    let options = [("map-by", Some(policy)), ("bind-to", object)];
    let mut options = options
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    options.try_for_each(|(name, value)| job.set(name, value).map_err(|why| setting.error(why)))
}

/// Notes what configures torchrun's own Python process, of which prun has none.
fn note_unused(settings: &Settings, notes: &mut Vec<String>) -> Result<()> {
    let differing = |id, default| settings.get(id).filter(|it| !Value(&it.value).is(default));
    if let Some(setting) = differing(Id::LogsSpecs, "default") {
        return Err(
            setting.error("prun runs no Python plugins; see --log-dir and --outfile-pattern")
        );
    }
    let unused = [
        (
            settings.get(Id::MonitorInterval),
            "prun hears of a rank's end at once",
        ),
        (
            differing(Id::StartMethod, "spawn"),
            "every rank is a new process",
        ),
        (
            differing(Id::EventLogHandler, "null"),
            "--report FILE records how the job ended",
        ),
    ];
    for (setting, why) in unused {
        notes.extend(setting.map(|setting| no_effect(&setting.origin, why)));
    }
    for (name, why) in [
        (
            "TORCHELASTIC_ENABLE_FILE_TIMER",
            "prun does not support torchrun's watchdog timers; --timeout limits the whole job",
        ),
        (
            "TORCHELASTIC_HEALTH_CHECK_PORT",
            "`prunctl ps` shows a job's state",
        ),
        (
            "TORCHELASTIC_ERROR_FILE",
            "--report FILE records how the job ended",
        ),
    ] {
        let value = settings
            .environment
            .get(name)
            .filter(|it| !it.is_empty() && *it != "0");
        notes.extend(value.map(|_| no_effect(name, why)));
    }
    Ok(())
}
