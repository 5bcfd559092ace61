//! The allocation that a batch scheduler granted, from its variables and node files.

use std::collections::HashMap;
use std::ffi::OsStr;

use itertools::Itertools;
use prun_binding::Error::Invalid;
use prun_binding::text::TextFile;
use prun_binding::{Host, HostList, Request};

use crate::Failure;
use crate::variables::Table;
use crate::wire::Component;

#[derive(Debug, Default)]
pub(crate) struct Allocation {
    /// The hosts with their slots; empty outside a scheduler's job.
    pub(crate) hosts: HostList,
    pub(crate) slurm: Option<Slurm>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Slurm {
    /// The nodes of each component. Only a heterogeneous job has several.
    pub(crate) components: Vec<Vec<String>>,
    /// These two are set only if all components agree.
    pub(crate) cpus_per_task: Option<u32>,
    pub(crate) gpus_per_task: Option<TaskGpus>,
}

/// The GPUs that srun would show to each task.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TaskGpus {
    pub(crate) count: u32,
    /// Whether several tasks share one GPU.
    shared: bool,
}

impl TaskGpus {
    /// `suffix` names the component of a heterogeneous job.
    fn read(environment: &Table, suffix: &str) -> Option<Self> {
        let get = |name| get(environment, &format!("SLURM_{name}{suffix}"));
        let items = |name, separator| get(name).unwrap_or_default().split(separator);
        let of_gpus = |item: &&str| item.split(['/', ':', '=']).take(2).eq(["gres", "gpu"]);
        let bindings = items("TRES_BIND", '+').filter(of_gpus);
        let is_unbound = |binding: &str| binding.split([':', ',']).contains("none");
        if bindings.chain(get("GPU_BIND")).any(is_unbound) {
            return None;
        }
        // An item ends with its count, and may name a type of GPU first: `gres/gpu:a100=2`.
        let total = |items: &mut dyn Iterator<Item = &str>| {
            let counts = items.filter_map(|item| item.rsplit([':', '=']).next()?.parse().ok());
            Some(counts.fold(0, u32::saturating_add)).filter(|&count| count > 0)
        };
        let per_task = total(&mut items("GPUS_PER_TASK", ','))
            .or_else(|| total(&mut items("TRES_PER_TASK", ',').filter(of_gpus)));
        let (count, shared) = match per_task {
            Some(count) => (count, false),
            None => (1, total(&mut items("NTASKS_PER_GPU", ','))? > 1),
        };
        Some(Self { count, shared })
    }
}

impl Slurm {
    /// The step that puts an agent on each of these hosts.
    pub(crate) fn step(&self, hosts: &[Host], environment: &Table) -> Vec<Component> {
        let mut wanted: HashMap<_, _> = (0..)
            .zip(hosts)
            .map(|(node, host)| (host.name.to_lowercase(), node))
            .collect();
        if let Some((node, host)) = (0..).zip(hosts).find(|(_, host)| host.local)
            && let Some(name) = get(environment, "SLURMD_NODENAME")
        {
            wanted.remove(&host.name.to_lowercase());
            wanted.insert(name.to_lowercase(), node);
        }
        let mut step = Vec::new();
        for (group, names) in (0..).zip(&self.components) {
            let nodes: Vec<_> = names
                .iter()
                .filter_map(|name| Some((wanted.remove(&name.to_lowercase())?, name.clone())))
                .collect();
            if !nodes.is_empty() {
                step.push(Component {
                    het_group: (self.components.len() > 1).then_some(group),
                    whole: nodes.len() == names.len(),
                    nodes,
                });
            }
        }
        step
    }

    /// The request with each rank given what one task has, or part of that, the fullest first. What
    /// the user has asked for stands.
    pub(crate) fn per_task(&self, request: &Request, hosts: &[Host]) -> Vec<prun_binding::Plan> {
        let plain = Request::default();
        let unmapped = request.map_by == plain.map_by
            && request.dialect == plain.dialect
            && request.rankfile.is_none()
            && request.cpu_list.is_none();
        let cpus = self
            .cpus_per_task
            .filter(|_| unmapped && request.bind_to.is_none() && request.cpus_per_rank.is_none());
        let gpus = self
            .gpus_per_task
            .filter(|_| request.gpus_per_rank.is_none());
        let mut choices = vec![(cpus, gpus), (None, gpus), (cpus, None)];
        choices.retain(|&choice| choice != (None, None));
        choices.dedup();
        let plan = |(cpus, gpus): (Option<u32>, Option<TaskGpus>)| {
            let mut request = request.clone();
            request.cpus_per_rank = request.cpus_per_rank.or(cpus);
            if let Some(TaskGpus { count, shared }) = gpus {
                request.gpus_per_rank = Some(count);
                request.oversubscribe = request.oversubscribe.or(shared.then_some(true));
            }
            request.plan().ok()?.restrict_to_hosts(hosts)
        };
        choices.into_iter().filter_map(plan).collect()
    }
}

const WAY_OUT: &str = "--no-allocation makes prun ignore the scheduler";

fn get<'a>(environment: &'a Table, name: &str) -> Option<&'a str> {
    let value = environment.get(OsStr::new(name))?;
    value.to_str().filter(|value| !value.is_empty())
}

fn bad(name: &str, why: impl std::fmt::Display) -> Failure {
    Failure::request(format!("{name}: {why}\n  {WAY_OUT}"))
}

impl Allocation {
    pub(crate) fn detect(environment: &Table) -> Result<Self, Failure> {
        let mut allocation = Self::default();
        let is_set = |name: &str| get(environment, name).is_some();
        let node_files = ["PBS_NODEFILE", "LSB_DJOB_HOSTFILE", "PE_HOSTFILE"];
        if is_set("SLURM_JOB_NODELIST") || is_set("SLURM_JOB_NODELIST_HET_GROUP_0") {
            allocation.read_slurm(environment)?;
        } else if let Some(name) = node_files.into_iter().find(|name| is_set(name)) {
            let file =
                TextFile::read(&environment[OsStr::new(name)]).map_err(|error| bad(name, error))?;
            allocation
                .read_node_file(&file.with_plain_spaces(), name == "PE_HOSTFILE")
                .map_err(|why| bad(name, why))?;
        } else if let Some(pairs) = get(environment, "LSB_MCPU_HOSTS") {
            let mut words = pairs.split_whitespace();
            while let Some(host) = words.next() {
                allocation
                    .add(host, words.next())
                    .map_err(|why| bad("LSB_MCPU_HOSTS", why))?;
            }
        }
        Ok(allocation)
    }

    fn add(&mut self, host: &str, slots: Option<&str>) -> prun_binding::Result<()> {
        let slots = slots.and_then(|slots| slots.parse().ok());
        let slots =
            slots.ok_or_else(|| Invalid(format!("{host} needs a number of slots after it")))?;
        self.hosts.push(host, Some(slots))
    }

    /// Grid Engine's lines are `HOST SLOTS QUEUE ...`. Those of PBS and LSF are one slot each.
    fn read_node_file(&mut self, file: &TextFile, has_slots: bool) -> prun_binding::Result<()> {
        for line in file.text().lines() {
            let mut words = line.split_whitespace();
            if let Some(host) = words.next().filter(|host| !host.starts_with('#')) {
                let slots = if has_slots { words.next() } else { Some("1") };
                self.add(host, slots)
                    .map_err(|why| file.error(host, why.to_string()))?;
            }
        }
        if self.hosts.is_empty() {
            return Err(Invalid("the file names no host".into()));
        }
        Ok(())
    }

    fn read_slurm(&mut self, environment: &Table) -> Result<(), Failure> {
        let suffixes = (0..).map(|group| format!("_HET_GROUP_{group}"));
        let mut suffixes: Vec<_> = suffixes
            .take_while(|suffix| get(environment, &format!("SLURM_JOB_NODELIST{suffix}")).is_some())
            .collect();
        if suffixes.is_empty() {
            suffixes.push(String::new());
        }
        let (mut slurm, mut widths, mut gpus) = (Slurm::default(), Vec::new(), Vec::new());
        for suffix in suffixes {
            let name = |stem: &str| format!("SLURM_{stem}{suffix}");
            let value = |stem| get(environment, &name(stem));
            let (list, tasks) = (name("JOB_NODELIST"), name("TASKS_PER_NODE"));
            let nodes = value("JOB_NODELIST").unwrap_or_default().parse();
            let nodes: HostList = nodes.map_err(|error| bad(&list, error))?;
            let nodes: Vec<_> = nodes.names().map(String::from).collect();
            let width = value("CPUS_PER_TASK").and_then(|width| width.parse().ok());
            let width = width.filter(|&width: &u32| width > 0);
            // Inside a step of one task, such as `srun --pty bash`, the tasks are that step's.
            let in_step = get(environment, "SLURM_STEP_NUM_TASKS") == Some("1")
                && value("TASKS_PER_NODE") == Some("1");
            let count = nodes.len();
            let counts = |stem| counts(value(stem)?, count);
            let by_cpus = || {
                let slots = |cpus: u32| (cpus / width.unwrap_or(1)).max(1);
                Some(
                    counts("JOB_CPUS_PER_NODE")?
                        .into_iter()
                        .map(slots)
                        .collect(),
                )
            };
            let by_tasks = counts("TASKS_PER_NODE").filter(|_| !in_step);
            let Some(slots) = by_tasks.or_else(by_cpus) else {
                let why =
                    format!("it must give a count, like 4,2(x3), for each of the {count} nodes");
                return Err(bad(&tasks, why));
            };
            for (node, slots) in nodes.iter().zip(slots) {
                self.hosts
                    .push(node, Some(slots))
                    .map_err(|error| bad(&tasks, error))?;
            }
            slurm.components.push(nodes);
            widths.push(width);
            gpus.push(TaskGpus::read(environment, &suffix));
        }
        (slurm.cpus_per_task, slurm.gpus_per_task) = (common(&widths), common(&gpus));
        self.slurm = Some(slurm);
        Ok(())
    }
}

/// The value that all components of a job agree on.
fn common<T: Copy + PartialEq>(all: &[Option<T>]) -> Option<T> {
    all[0].filter(|_| all.iter().all(|one| *one == all[0]))
}

/// Expands `4,2(x3)`, if that gives one count for each node.
fn counts(text: &str, nodes: usize) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    for item in text.split(',') {
        let repeated = item.strip_suffix(')').and_then(|it| it.split_once("(x"));
        let (count, times) = repeated.unwrap_or((item, "1"));
        let left = nodes - counts.len();
        let times = times.parse().ok().filter(|&times| times <= left)?;
        counts.extend(std::iter::repeat_n(count.parse::<u32>().ok()?, times));
    }
    (counts.len() == nodes).then_some(counts)
}

/// Refuses to be one of several tasks of a step: each would launch the whole job again.
pub(crate) fn check_alone(environment: &Table) -> Result<(), Failure> {
    // Of `srun -n 4 --pty bash`, only the first task has the terminal and runs anything.
    let interactive = get(environment, "SLURM_PTY_PORT").is_some()
        && get(environment, "SLURM_PROCID") == Some("0");
    match get(environment, "SLURM_STEP_NUM_TASKS").and_then(|tasks| tasks.parse().ok()) {
        _ if interactive => Ok(()),
        Some(tasks @ 2u32..) => Err(Failure::request(format!(
            "srun started prun as {tasks} tasks, and each would launch the whole job\n  \
             run prun once, without srun, or use `srun --prun PROGRAM`; for a job in each task, add --no-allocation"
        ))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &[(&str, &str)]) -> Result<Allocation, Failure> {
        Allocation::detect(
            &variables
                .iter()
                .map(|&(name, value)| (name.into(), value.into()))
                .collect(),
        )
    }

    fn hosts(slots: &[(&str, u32)]) -> HostList {
        let mut list = HostList::default();
        slots
            .iter()
            .for_each(|&(name, slots)| list.push(name, Some(slots)).unwrap());
        list
    }

    #[test]
    fn slurm_lists_and_counts_are_expanded() {
        let found = detect(&[
            ("SLURM_JOB_NODELIST", "r[08-09]n[1-2]"),
            ("SLURM_TASKS_PER_NODE", "4,2(x2),1"),
            ("SLURM_CPUS_PER_TASK", "3"),
        ])
        .unwrap();
        assert_eq!(
            found.hosts,
            hosts(&[("r08n1", 4), ("r08n2", 2), ("r09n1", 2), ("r09n2", 1)])
        );
        assert_eq!(found.slurm.unwrap().cpus_per_task, Some(3));
    }

    #[test]
    fn a_task_s_gpus_are_read_in_each_release_s_form() {
        let per_task = "SLURM_TRES_PER_TASK";
        for (variables, wanted) in [
            (&[("SLURM_GPUS_PER_TASK", "a100:2")][..], Some((2, false))),
            (
                &[
                    (per_task, "gres/gpu=1"),
                    ("SLURM_TRES_BIND", "gres/gpu:per_task:1"),
                ],
                Some((1, false)),
            ),
            (&[(per_task, "cpu=4,gres/gpu=2")], Some((2, false))),
            (&[(per_task, "gres/gpu:a100=2,cpu=4")], Some((2, false))),
            (&[(per_task, "cpu:4,gres:gpu:3")], Some((3, false))),
            (&[(per_task, "cpu=4,gres/gpumem=9")], None),
            (
                &[
                    (per_task, "gres/gpu=1"),
                    ("SLURM_TRES_BIND", "gres/gpu:none"),
                ],
                None,
            ),
            (
                &[
                    ("SLURM_GPUS_PER_TASK", "1"),
                    ("SLURM_GPU_BIND", "verbose,none"),
                ],
                None,
            ),
            (&[("SLURM_NTASKS_PER_GPU", "1")], Some((1, false))),
            (&[("SLURM_NTASKS_PER_GPU", "2")], Some((1, true))),
        ] {
            let job = [("SLURM_JOB_NODELIST", "n1"), ("SLURM_TASKS_PER_NODE", "2")];
            let slurm = detect(&[&job, variables].concat()).unwrap().slurm.unwrap();
            let found = slurm.gpus_per_task.map(|gpus| (gpus.count, gpus.shared));
            assert_eq!(found, wanted, "{variables:?}");
        }
    }

    #[test]
    fn an_interactive_step_gives_the_slots_of_its_job() {
        let step = [
            ("SLURM_JOB_NODELIST", "n1"),
            ("SLURM_TASKS_PER_NODE", "1"),
            ("SLURM_STEP_NUM_TASKS", "1"),
            ("SLURM_JOB_CPUS_PER_NODE", "8"),
            ("SLURM_CPUS_PER_TASK", "2"),
        ];
        assert_eq!(detect(&step).unwrap().hosts, hosts(&[("n1", 4)]));
    }

    #[test]
    fn counts_that_do_not_fit_the_nodes_are_refused_at_once() {
        for tasks in ["2", "1(x99999999999)", "1(x3)", "two,1", "1(x", ""] {
            let refusal = detect(&[
                ("SLURM_JOB_NODELIST", "n[1-2]"),
                ("SLURM_TASKS_PER_NODE", tasks),
            ])
            .unwrap_err();
            assert!(
                refusal.status() == 2 && refusal.to_string().starts_with("SLURM_TASKS_PER_NODE: "),
                "{tasks}: {refusal}"
            );
        }
    }

    #[test]
    fn lsf_pairs_are_hosts_and_slots() {
        assert_eq!(
            detect(&[("LSB_MCPU_HOSTS", "a 2 b 1 ")]).unwrap().hosts,
            hosts(&[("a", 2), ("b", 1)])
        );
        assert!(detect(&[("LSB_MCPU_HOSTS", "a 2 b")]).is_err());
    }
}
