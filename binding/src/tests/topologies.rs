//! Tests topologies from XML and from descriptions, both sound and damaged.

use super::devices::server_xml;
use super::{SMALL, SMT, check, inventory, place, text};
use crate::{Hardware, Inventory, Level, Result};

fn read(xml: impl AsRef<[u8]>) -> Result<Inventory> {
    Hardware::from_xml(&text(xml)?)?.inventory()
}

fn exported(description: &str) -> String {
    Hardware::load(description).unwrap().xml().unwrap()
}

#[test]
fn xml_gives_what_hwloc_wrote_into_it() {
    for description in [
        SMALL,
        SMT,
        "pu:3",
        "[numa] package:2 [numa] [numa] die:2 l2:2 l1d:1 l1i:1 core:3 pu:2",
    ] {
        assert_eq!(read(exported(description)), Ok(inventory(description)));
    }
}

#[test]
fn xml_needs_no_document_type_and_no_sets() {
    let xml = exported(SMALL);
    for edited in [
        xml.replace(r#" SYSTEM "hwloc2.dtd""#, ""),
        xml.replace(" complete_cpuset=", " a="),
        xml.replace(" complete_nodeset=", " a="),
        xml.replace(" cpuset=", " a="),
    ] {
        assert_ne!(edited, xml);
        assert_eq!(read(edited), Ok(inventory(SMALL)));
    }
}

#[test]
fn hwloc_1_s_format_is_read_within_its_allowed_set() {
    let node = |at: u32| {
        let core =
            |cpu| format!("<object type='Core'><object type='PU' os_index='{cpu}'/></object>");
        format!(
            "<object type='NUMANode' os_index='{at}'><object type='Socket'>\
             <object type='Cache' depth='3' cache_type='0'>{}{}</object></object></object>",
            core(at),
            core(at + 64)
        )
    };
    let nodes = node(0) + &node(1);
    let machine = format!("<object type='Machine' allowed_cpuset='0x2,,0x3'>{nodes}</object>");
    let hardware = read(format!("<topology>{machine}</topology>")).unwrap();
    assert_eq!(hardware.topology.count(Level::L3), 2);
    check(&hardware, &[("n=2 map=numa", "here:0 1,65")]);
}

#[test]
fn damaged_xml_is_refused_with_the_cause() {
    let deep = "<object type='Group'>".repeat(100_000);
    for (inside, cause) in [
        ("<object type='PU'/>", ":2:1: this object has no os_index"),
        (
            "<object type='PU' os_index='4000000000'/>",
            ":2:1: os_index cannot be",
        ),
        ("<object type='Kore'/>", "unknown type of object"),
        ("<object type='Machine'/>", "has no CPU"),
        (&deep, "more than 64 deep"),
    ] {
        let error = read(format!("<topology>\n{inside}</topology>")).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn xml_with_swapped_words_is_refused_or_usable() {
    let xml = server_xml("10de");
    let parts: Vec<&str> = xml.split('"').collect();
    let (mut rng, mut usable) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..400 {
        let mut parts = parts.clone();
        for _ in 0..3 {
            let to = rng.usize(..parts.len() / 2) * 2 + 1;
            let alike = (1..parts.len()).filter(|at| parts[at - 1] == parts[to - 1]);
            parts[to] = parts[rng.choice(alike.collect::<Vec<_>>()).unwrap()];
        }
        if let Ok(hardware) = read(parts.join("\"")) {
            usable += usize::from(place(&hardware, "n=1 map=gpu nic").is_ok());
        }
    }
    assert!((100..400).contains(&usable), "{usable}");
}

#[test]
fn a_description_that_hwloc_would_labour_over_is_refused() {
    for (description, limit) in [
        ("pu:10000", "8192 CPUs"),
        ("pu:5000", "1024 objects"),
        (&("group:1 ".repeat(99) + "pu:2"), "16 levels"),
        ("pu:2(indexes=0,4000000000)", "65535 for an index"),
    ] {
        let error = Hardware::load(description).unwrap_err().to_string();
        assert!(error.contains(limit), "{error}");
    }
}
