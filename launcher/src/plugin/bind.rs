//! Binds one node's waiting tasks, within the CPUs that Slurm has granted the step there.

use std::sync::Arc;

use nix::unistd::{Pid, SysconfVar, sysconf};
use prun_binding::{Binding, CpuSet, Hardware, Inventory, Level, Plan, Program, Request};

use super::messages::Options;
use crate::agent::survey;
use crate::sys::spawn::Mask;
use crate::wire::launch::Layout;

/// Stands for the node, so that the same note from many nodes is shown once.
const HOST: &str = "this-host";
const THIS_THREAD: Pid = Pid::from_raw(0);

/// The placement of one node's tasks, or `None` where Slurm's is to stay.
pub(super) fn plan(options: &Options, tasks: usize) -> Result<Option<Plan>, String> {
    let Options {
        map_by, bind_to, ..
    } = options;
    if map_by.is_empty() && bind_to.is_empty() {
        return Ok(None);
    }
    let mut request = Request::default();
    request.programs.push(Program::with_count(tasks as u32));
    request.local_host = HOST.into();
    if !map_by.is_empty() {
        request.map_by = map_by
            .parse()
            .map_err(|error| format!("--prun-map-by: {error}"))?;
        let target = map_by
            .split(':')
            .next()
            .unwrap_or_default()
            .trim()
            .to_ascii_lowercase();
        if ["node", "host", "board", "seq", "sequential", "rankfile"].contains(&target.as_str()) {
            return Err(format!(
                "--prun-map-by {target} chooses among nodes, which srun does; use its --distribution"
            ));
        }
    }
    if !bind_to.is_empty() {
        request.bind_to = Some(
            bind_to
                .parse()
                .map_err(|error| format!("--prun-bind-to: {error}"))?,
        );
    }
    request.plan().map(Some).map_err(respell)
}

/// Placement's advice, with the options as srun knows them.
fn respell(text: impl ToString) -> String {
    text.to_string()
        .replace(HOST, "the node")
        .replace("--map-by", "--prun-map-by")
        .replace("--bind-to", "--prun-bind-to")
}

#[derive(Default)]
pub(super) struct Bound {
    pub(super) layout: Layout,
    /// Where the kernel lets each task run, in words, if that was asked.
    pub(super) report: Vec<String>,
    pub(super) notes: Vec<String>,
}

/// `cores` is Slurm's list of the step's cores here. No other thread may exist yet.
pub(super) fn bind(options: &Options, cores: &str, tasks: &[Pid]) -> Result<Bound, String> {
    let plan = plan(options, tasks.len())?;
    let devices = plan.as_ref().is_some_and(Plan::needs_devices);
    std::mem::forget(survey::prepare_process(devices));
    let mut masks = tasks
        .iter()
        .map(|&task| cpus_of(task))
        .collect::<Result<Vec<_>, _>>()?;
    let mut granted: CpuSet = masks.iter().flat_map(CpuSet::iter).collect();
    // The agent has the CPUs of the one task that started it, and hwloc reports no others.
    confine(THIS_THREAD, &granted)?;
    let mut bound = Bound::default();
    bound.layout.crowded = tasks.len() > granted.len();
    let inventory = (plan.is_some() || options.report)
        .then(|| discover(devices))
        .transpose()?;

    if let (Some(plan), Some(whole)) = (&plan, &inventory) {
        let mut inventory = whole.clone();
        // Where Slurm confines no task, only its list tells the step's share from other jobs'.
        if let Some(share) = listed_cores(whole, cores)
            .filter(|share| granted.len() == online() && *share != granted)
        {
            confine(THIS_THREAD, &share)?;
            (granted, inventory) = (share, discover(devices)?);
        }
        let placement = plan.place(&[inventory]).map_err(respell)?;
        for ((rank, &task), mask) in placement.ranks.iter().zip(tasks).zip(&mut masks) {
            confine(task, rank.binding.cpus.as_ref().unwrap_or(&granted))?;
            *mask = cpus_of(task)?;
            bound.layout.bindings.push(rank.binding.clone());
        }
        bound.layout.crowded = placement.hosts.iter().any(|host| host.crowded);
        bound.notes = placement.notes.into_iter().map(respell).collect();
    } else {
        let as_found = |mask: &CpuSet| {
            let mut binding = Binding::default();
            binding.cpus = (mask.len() < online()).then(|| mask.clone());
            Arc::new(binding)
        };
        bound.layout.bindings = masks.iter().map(as_found).collect();
    }

    if let Some(Inventory { topology, .. }) = inventory.filter(|_| options.report) {
        let describe = |(binding, cpus): (&Arc<Binding>, &CpuSet)| match binding.cpus {
            Some(_) => format!("is bound to cpus {cpus} ({})", topology.describe(cpus)),
            None => format!("is not bound: cpus {cpus}"),
        };
        bound.report = bound
            .layout
            .bindings
            .iter()
            .zip(&masks)
            .map(describe)
            .collect();
    }
    Ok(bound)
}

/// The threads of the cores with these logical numbers, if the machine has them all.
pub(super) fn listed_cores(machine: &Inventory, cores: &str) -> Option<CpuSet> {
    let (topology, cores) = (&machine.topology, cores.parse::<CpuSet>().ok()?);
    let is_listed = |&cpu: &u32| {
        topology
            .touched(Level::Core, &[cpu].into_iter().collect())
            .iter()
            .any(|&core| cores.contains(core))
    };
    let exist = cores
        .iter()
        .last()
        .is_some_and(|last| (last as usize) < topology.count(Level::Core));
    exist.then(|| topology.cpus().iter().filter(is_listed).collect())
}

fn online() -> usize {
    sysconf(SysconfVar::_NPROCESSORS_ONLN)
        .ok()
        .flatten()
        .unwrap_or(0) as usize
}

fn discover(devices: bool) -> Result<Inventory, String> {
    Hardware::discover(devices)
        .and_then(|hardware| hardware.inventory())
        .map_err(|error| error.to_string())
}

fn cpus_of(task: Pid) -> Result<CpuSet, String> {
    let mask =
        Mask::of(task).map_err(|errno| format!("cannot read a task's CPUs: {}", errno.desc()))?;
    Ok(mask.iter().collect())
}

fn confine(task: Pid, cpus: &CpuSet) -> Result<(), String> {
    let done = cpus.iter().collect::<Mask>().apply(task);
    done.map_err(|errno| format!("cannot bind a task to cpus {cpus}: {}", errno.desc()))
}
