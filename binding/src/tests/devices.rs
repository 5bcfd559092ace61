//! Tests GPUs and network cards on a made-up server.

use super::{SMALL, check, inventory, place, text};
use crate::{Hardware, Inventory, Placement};

/// Describes 2 packages of 4 cores. Each has two PCI switches, with a GPU and an InfiniBand card on
/// each, and an Ethernet card.
pub(super) fn server_xml(gpu_vendor: &str) -> String {
    let pci = |bus: u32, kind: &str, inside: String| {
        format!(
            r#"<object type="PCIDev" pci_busid="0000:{bus:02x}:00.0" pci_type="{kind} [0000:0000] 00">{inside}</object>"#
        )
    };
    let card = |bus, class: &str, name: String| {
        pci(
            bus,
            &format!("{class} [15b3:1021]"),
            format!(r#"<object type="OSDev" name="{name}" osdev_type="3"/>"#),
        )
    };
    let switch = |at: u32| {
        let uuid = format!(r#"<info name="NVIDIAUUID" value="GPU-{at}{at}"/>"#);
        let driver =
            format!(r#"<object type="OSDev" name="nvml{at}" osdev_type="1">{uuid}</object>"#);
        let gpu = pci(at * 16 + 1, &format!("0302 [{gpu_vendor}:0001]"), driver);
        let card = card(
            at * 16 + 2,
            "0207",
            format!("mlx5_{}", [1, 10, 2, 3][at as usize]),
        );
        let buses = format!("0000:[{:02x}-{:02x}]", at * 16, at * 16 + 15);
        format!(
            r#"<object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="{buses}">{gpu}{card}</object>"#
        )
    };
    let object = |kind: &str, at: u32, cpus: u32, nodes: u32, inside: String| {
        let sets = format!(
            r#"cpuset="{cpus:#x}" complete_cpuset="{cpus:#x}" nodeset="{nodes:#x}" complete_nodeset="{nodes:#x}""#
        );
        format!(r#"<object type="{kind}" os_index="{at}" {sets}>{inside}</object>"#)
    };
    let package = |at: u32| {
        let (cpus, node) = (0xf << (4 * at), 1 << at);
        let core = |cpu| {
            object(
                "Core",
                cpu,
                1 << cpu,
                node,
                object("PU", cpu, 1 << cpu, node, String::new()),
            )
        };
        let cores: String = (4 * at..4 * at + 4).map(core).collect();
        let devices =
            switch(2 * at) + &switch(2 * at + 1) + &card(0x80 + at, "0200", format!("roce{at}"));
        object(
            "Package",
            at,
            cpus,
            node,
            object("NUMANode", at, cpus, node, String::new()) + &cores + &devices,
        )
    };
    let machine = object("Machine", 0, 0xff, 3, package(0) + &package(1));
    format!("<?xml version=\"1.0\"?>\n<topology version=\"2.0\">{machine}</topology>\n")
}

fn server_of(gpu_vendor: &str) -> Inventory {
    Hardware::from_xml(&text(server_xml(gpu_vendor)).unwrap())
        .unwrap()
        .inventory()
        .unwrap()
}

pub(super) fn server() -> Inventory {
    server_of("10de")
}

fn values(placement: &Placement, name: &str) -> String {
    let all = placement
        .ranks
        .iter()
        .flat_map(|rank| &rank.binding.variables);
    let values: Vec<_> = all
        .filter(|(key, _)| key == name)
        .map(|(_, value)| value.as_str())
        .collect();
    values.join(" ")
}

fn gpus(inventory: &Inventory, words: &str) -> String {
    values(&place(inventory, words).unwrap(), "CUDA_VISIBLE_DEVICES")
}

#[test]
fn ranks_sit_near_their_gpus() {
    check(
        &server(),
        &[
            ("map=gpu", "here:0-3 0-3 4-7 4-7"),
            ("map=gpu n=5 bind=core", "here:0 1 4 5 2"),
            ("map=gpu:PE=2", "here:0-1 2-3 4-5 6-7"),
            ("map=gpu n=6 H=a:8,b:8", "a:0-3 0-3 4-7 4-7 b:0-3 0-3"),
            ("gpus=1 n=2 H=a,b", "a:0-3 b:0-3"),
            ("gpus=2", "here:0-3 4-7"),
            ("gpus=3", "here:0-7"),
            ("gpus=1 n=5", "!add --oversubscribe"),
            ("gpus=5", "!lower --gpus-per-rank"),
        ],
    );
    check(&inventory(SMALL), &[("map=gpu", "!has 0 GPUs")]);
}

#[test]
fn each_rank_gets_gpus_of_its_own() {
    let server = server();
    assert_eq!(gpus(&server, "gpus=2"), "GPU-00,GPU-11 GPU-22,GPU-33");
    assert_eq!(gpus(&server, "gpus=1 n=2 map=package"), "GPU-00 GPU-22");
    assert_eq!(gpus(&server, "gpus=1 n=3 map=core"), "GPU-00 GPU-11 GPU-22");
    assert_eq!(
        gpus(&server, "gpus=2 n=3 over"),
        "GPU-00,GPU-11 GPU-22,GPU-33 GPU-00,GPU-11"
    );
    assert_eq!(gpus(&server, "map=gpu"), "");
    assert_eq!(gpus(&server, "gpus=1 x=CUDA_VISIBLE_DEVICES"), "");
}

#[test]
fn without_uuids_gpus_go_by_pci_order() {
    let (mut nvidia, mut amd) = (server(), server_of("1002"));
    (nvidia.gpus.uuids[2], amd.gpus.uuids) = (None, Vec::new());
    let placement = place(&nvidia, "gpus=2").unwrap();
    assert_eq!(values(&placement, "CUDA_VISIBLE_DEVICES"), "0,1 2,3");
    assert_eq!(
        values(&placement, "CUDA_DEVICE_ORDER"),
        "PCI_BUS_ID PCI_BUS_ID"
    );
    assert_eq!(
        values(&place(&amd, "gpus=2").unwrap(), "ROCR_VISIBLE_DEVICES"),
        "0,1 2,3"
    );
}

#[test]
fn an_inherited_grant_is_divided() {
    let granted = |mut inventory: Inventory, list: &str| {
        inventory.gpus.cuda_visible = Some(list.to_owned());
        inventory
    };
    assert_eq!(gpus(&granted(server(), "3,1"), "gpus=1"), "3 1");
    assert_eq!(
        gpus(&granted(server(), "MIG-a,MIG-b"), "gpus=1"),
        "MIG-a MIG-b"
    );
    assert_eq!(gpus(&granted(inventory(SMALL), "0,1"), "gpus=1"), "0 1");
    check(
        &granted(server(), "GPU-33,1"),
        &[("gpus=1", "here:4-7 0-3")],
    );
    check(&granted(server(), ""), &[("gpus=1", "!has 0 GPUs")]);
    check(&granted(server(), "7"), &[("gpus=1", "!only 4 GPUs")]);
}

#[test]
fn the_nearest_card_is_on_the_gpus_switch() {
    let cards = |words, name| values(&place(&server(), words).unwrap(), name);
    assert_eq!(
        cards("map=gpu nic", "UCX_NET_DEVICES"),
        "mlx5_1:1 mlx5_10:1 mlx5_2:1 mlx5_3:1"
    );
    assert_eq!(
        cards("gpus=2 nic", "NCCL_IB_HCA"),
        "=mlx5_1:1,mlx5_10:1 mlx5_2:1,mlx5_3:1"
    );
    assert_eq!(
        cards("n=3 nic", "UCX_NET_DEVICES"),
        "mlx5_1:1 mlx5_10:1 mlx5_2:1"
    );
    assert_eq!(cards("file=a:1:roce1:2,b:1", "UCX_NET_DEVICES"), "roce1:2");
}

#[test]
fn a_card_that_is_down_is_passed_over() {
    let mut server = server();
    std::sync::Arc::make_mut(&mut server.topology).0.nics[0].port = None;
    let placement = place(&server, "n=1 gpus=1 nic").unwrap();
    assert_eq!(values(&placement, "UCX_NET_DEVICES"), "mlx5_10:1");
}

#[test]
fn a_missing_card_is_noted() {
    for words in ["nic n=2", "file=a:2:mlx5_0|b:2:mlx5_0"] {
        let placement = place(&inventory(SMALL), words).unwrap();
        assert_eq!(
            (placement.notes.len(), values(&placement, "UCX_NET_DEVICES")),
            (1, String::new())
        );
    }
}

#[test]
fn gpus_of_unknown_make_are_divided_for_every_vendor() {
    let mut host = inventory(SMALL);
    host.gpus.cuda_visible = Some("2,3".into());
    host.gpus.rocr_visible = Some("2,3".into());
    let placement = place(&host, "gpus=1").unwrap();
    for name in [
        "CUDA_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "ZE_AFFINITY_MASK",
    ] {
        assert_eq!(values(&placement, name), "2 3");
    }
}
