//! Tests jobs in the slots of an allocation.

use super::devices::server_xml;
use super::{SMT, inventory, request, summary, text};
use crate::{Hardware, Inventory, SlotPlacement, Task, TaskGpus, TaskSlots};

/// Places a job on one host. `allocation` has words such as `tasks=4 c=2 taken=0,1`.
fn place(inventory: &Inventory, allocation: &str, words: &str) -> SlotPlacement {
    let (mut slots, mut task) = (TaskSlots::default(), Task::default());
    for word in allocation.split_whitespace() {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        let numbers = || value.split(',').map(|number| number.parse().unwrap());
        let count = value.parse().ok();
        match key {
            "tasks" => slots.count = count.unwrap(),
            "granted" => slots.cpus = count,
            "taken" => slots.taken = numbers().collect(),
            "c" => task.cpus = count,
            "threads" => task.threads_per_core = count,
            "per-core" => task.tasks_per_core = count,
            "per-gpu" => task.cpus_per_gpu = count,
            "own" => task.gpus = count.map(TaskGpus::Own),
            "shared" => task.gpus = count.map(TaskGpus::Shared),
            "map" => task.gpus = Some(TaskGpus::Listed(numbers().map(|it| vec![it]).collect())),
            "nearest" => task.gpus = Some(TaskGpus::Nearest),
            _ => panic!("no such word: {word}"),
        }
    }
    slots.task = task.into();
    let request = request(&format!("granted=a:{} {words}", slots.count)).unwrap();
    let plan = request.plan().unwrap();
    let inventories = std::slice::from_ref(inventory);
    plan.place_in_slots(inventories, &[slots]).unwrap()
}

/// Has four GPUs, two near each package of four cores.
fn server() -> Inventory {
    let hardware = Hardware::from_xml(&text(server_xml("10de")).unwrap()).unwrap();
    let mut inventory = hardware.inventory().unwrap();
    inventory.gpus.cuda_visible = Some("3,2,1,0".into());
    inventory
}

/// Returns each rank's CPUs and GPUs.
fn with_gpus(placed: &SlotPlacement) -> String {
    let ranks = placed.placement.ranks.iter().map(|rank| {
        let mut variables = rank.binding.variables.iter();
        let gpus = variables.find(|(name, _)| name == "CUDA_VISIBLE_DEVICES");
        let cpus = rank.binding.cpus.as_ref().unwrap();
        format!("{cpus}/{}", gpus.map_or("all", |(_, list)| list))
    });
    ranks.collect::<Vec<_>>().join(" ")
}

/// The CPUs are those that Slurm 24.11's srun gave its tasks on such a node.
#[test]
fn a_rank_gets_the_threads_of_a_task() {
    let node = inventory("core:4 pu:2");
    for (allocation, wanted) in [
        ("tasks=8", "a:0 1 2 3 4 5 6 7"),
        ("tasks=4", "a:0-1 2-3 4-5 6-7"),
        ("tasks=2 c=1", "a:0 1"),
        ("tasks=2 c=2", "a:0-1 2-3"),
        ("tasks=2 c=3", "a:0-2 3-5"),
        ("tasks=1 c=3", "a:0-3"),
        ("tasks=2 threads=1 granted=4", "a:0 2"),
        ("tasks=2 c=2 threads=1 granted=4", "a:0,2 4,6"),
        ("tasks=2 threads=2", "a:0 1"),
        ("tasks=2 per-core=1", "a:0-1 2-3"),
        ("tasks=2 per-core=1 c=3", "a:0-3 4-7"),
        ("tasks=4 per-core=2", "a:0 1 2 3"),
        // These nodes are configured with a CPU for each core.
        ("tasks=2 c=2 granted=4", "a:0-3 4-7"),
        ("tasks=2 c=2 per-core=65535 granted=4", "a:0,2 4,6"),
    ] {
        let placement = place(&node, allocation, "").placement;
        assert_eq!(summary(&placement), wanted, "{allocation}");
        assert!(!placement.hosts[0].crowded && placement.notes.is_empty());
    }
}

#[test]
fn a_policy_or_a_lack_of_cpus_sets_the_task_s_count_aside() {
    let node = inventory("core:4 pu:2");
    for (allocation, words, wanted) in [
        ("tasks=2 c=2", "bind=hwthread", "a:0 1"),
        ("tasks=2 c=2", "map=node", "a:0-3 4-7"),
        ("tasks=2 c=2", "bind=none", "a:- -"),
        ("tasks=2 c=8", "", "a:0-3 4-7"),
        ("tasks=9", "", "a:- - - - - - - - -"),
    ] {
        let placement = place(&node, allocation, words).placement;
        assert_eq!(summary(&placement), wanted, "{allocation} {words}");
    }
    let within_packages = place(&inventory(SMT), "tasks=2 c=10", "");
    assert_eq!(
        summary(&within_packages.placement),
        "a:0-4,16-20 8-12,24-28"
    );
    assert_eq!(within_packages.cpus_per_rank, 5);
}

#[test]
fn a_rank_gets_the_gpus_of_a_task_and_cpus_near_them() {
    for (allocation, words, wanted) in [
        ("tasks=4 own=1", "", "4-5/3 6-7/2 0-1/1 2-3/0"),
        ("tasks=2 own=2 c=1", "", "4/3,2 0/1,0"),
        ("tasks=2 own=1 per-gpu=2", "", "4-5/3 6-7/2"),
        ("tasks=4 shared=2 c=1", "", "4/3 5/3 6/2 7/2"),
        ("tasks=3 map=0,3 c=1", "", "0/0 4/3 1/0"),
        ("tasks=2 nearest", "", "0-3/1,0 4-7/3,2"),
        ("tasks=2 own=2", "bind=core", "4/3,2 0/1,0"),
        ("tasks=2 own=2 c=1", "n=3 over", "4/3,2 0/1,0 5/3,2"),
        ("tasks=2 c=2", "gpus=1", "4-5/3 6-7/2"),
        ("tasks=4 own=1 taken=0,1", "n=1", "0-1/1"),
        ("tasks=4 own=1 taken=0,1", "n=1 bind=core", "0/1"),
        ("tasks=8 taken=0", "n=1 gpus=1", "5/2"),
    ] {
        let placed = place(&server(), allocation, words);
        assert_eq!(with_gpus(&placed), wanted, "{allocation} {words}");
    }
    let too_few = place(&server(), "tasks=2 own=3", "");
    assert!(!with_gpus(&too_few).contains(','));
    assert!(too_few.placement.notes[0].contains("too few GPUs"));
}

#[test]
fn a_job_takes_free_slots_and_says_which() {
    let node = inventory("core:4 pu:2");
    for (allocation, words, wanted, slots) in [
        // Alone, a rank is bound widely and holds only the first slot under its CPUs.
        ("tasks=4", "n=2", "a:0-3 4-7", &[0, 2][..]),
        ("tasks=4 taken=0,2", "n=2", "a:2-3 6-7", &[1, 3]),
        ("tasks=8 taken=0", "n=1", "a:2", &[2]),
        ("tasks=4 taken=0", "n=1 map=slot:PE=2", "a:2-5", &[1, 2]),
        ("tasks=4 taken=0", "n=2 dialect=ompi4", "a:2-3 4-5", &[1, 2]),
        ("tasks=4 taken=0", "n=1 cpus=3", "a:6-7", &[3]),
        ("tasks=2 taken=0,1", "n=1", "a:0-7", &[]),
    ] {
        let placed = place(&node, allocation, words);
        let found = (summary(&placed.placement), &placed.slots[0][..]);
        assert_eq!(found, (wanted.into(), slots), "{allocation} {words}");
    }
}
