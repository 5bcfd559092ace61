//! Damaged input is refused or used, and never causes a panic.

use std::sync::Arc;

use fastrand::Rng;

use super::{SMALL, SMT, hostfile, inventory, place, saved, text};
use crate::rankfile::Rankfile;
use crate::{BindTo, CpuSet, HostList, Inventory, MapBy, MemoryPolicy, RankBy};

fn damaged(rng: &mut Rng, samples: &[&str]) -> Vec<u8> {
    const PIECES: &[&str] = &[
        "[",
        "]",
        ":",
        ",",
        "-",
        "=",
        "@",
        "#",
        ";",
        "*",
        "^",
        "+n",
        " ",
        "\n",
        "\r",
        "0",
        "4294967296",
        "é",
        "\u{a0}",
        "\u{feff}",
        "–",
        "'",
        "::",
        "%",
        "\0",
    ];
    let mut bytes = rng.choice(samples).unwrap().as_bytes().to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=bytes.len());
        let end = (at + rng.usize(..3)).min(bytes.len());
        match rng.u8(..8) {
            0 => drop(bytes.splice(at..end, [rng.u8(..)])),
            1 => bytes.truncate(at),
            2 => drop(bytes.drain(at..end)),
            _ => drop(bytes.splice(at..end, rng.choice(PIECES).unwrap().bytes())),
        }
    }
    bytes
}

#[test]
fn host_lists() {
    let samples = [
        "a slots=2 max_slots=4 # x\nb:3:mlx5_0:1\n^c",
        "me@r[8-9]n[1,3]:2,[::1]:4,::2,+n0",
        "a, b : 2 user=me binding=user:0,1",
    ];
    let (mut rng, mut accepted) = (Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let bytes = damaged(&mut rng, &samples);
        for list in [
            hostfile(&bytes),
            String::from_utf8_lossy(&bytes).parse::<HostList>(),
        ] {
            let Ok(list) = list.map_err(|error| error.to_string()) else {
                continue;
            };
            let safe = |c: char| c.is_ascii_alphanumeric() || "_-.:%+".contains(c);
            assert!(
                list.names()
                    .all(|name| !name.starts_with('-') && name.chars().all(safe)),
                "{list:?}"
            );
            accepted += 1;
        }
    }
    assert!(accepted > 1000, "only {accepted} were accepted");
}

#[test]
fn rankfiles() {
    let samples = [
        "rank 0=a slot=0-1,3\nrank 1=me@a slot=1:*",
        "rank 1 = +n0 slot=0:1;1:2-3 # x\nrank 0=a",
    ];
    let (mut rng, hardware, mut placed) = (Rng::with_seed(2), inventory(SMALL), 0);
    for _ in 0..10_000 {
        let Ok(file) = text(damaged(&mut rng, &samples)) else {
            continue;
        };
        if Rankfile::parse(file.clone())
            .map_err(|error| error.to_string())
            .is_ok()
        {
            let file = saved(file.text());
            let outcome = place(
                &hardware,
                &format!("H=a rankfile={}", file.path().display()),
            );
            placed += usize::from(outcome.is_ok());
        }
    }
    assert!(placed > 100, "only {placed} were placed");
}

#[test]
fn policies() {
    let samples = [
        "ppr:2:numa:PE=4,span",
        "pe-list=0,2-3:ordered",
        "seq:file=x",
        "core:2:overload-allowed",
        "user:0+1,2",
        "bind:0-1",
    ];
    let mut rng = Rng::with_seed(3);
    for _ in 0..2000 {
        let bytes = damaged(&mut rng, &samples);
        let value = String::from_utf8_lossy(&bytes);
        let _ = (
            value.parse::<MapBy>(),
            value.parse::<BindTo>(),
            value.parse::<RankBy>(),
        );
        let _ = value.parse::<MemoryPolicy>();
        if let Ok(set) = value.trim_start_matches("bind:").parse::<CpuSet>() {
            assert_eq!(set.to_string().parse(), Ok(set));
        }
    }
}

#[test]
fn inventories_from_a_peer() {
    let originals = [inventory(SMT), super::devices::server()];
    let jobs = [
        "n=5 memory=local",
        "map=l3:PE=2 rank=numa",
        "map=numa dialect=ompi4",
        "n=2 gpus=1 nic",
        "n=9 bind=l3:2 dialect=hydra",
    ];
    let (mut rng, mut accepted) = (Rng::with_seed(4), 0);
    for original in originals.iter().cycle().take(6000) {
        let mut bytes = postcard::to_stdvec(original).unwrap();
        assert_eq!(
            postcard::from_bytes::<Inventory>(&bytes).as_ref(),
            Ok(original)
        );
        for _ in 0..rng.usize(1..3) {
            let at = rng.usize(..bytes.len());
            bytes[at] = if rng.bool() {
                rng.u8(..)
            } else {
                bytes[at].wrapping_add(1)
            };
        }
        let Ok(received) = postcard::from_bytes::<Inventory>(&bytes) else {
            continue;
        };
        accepted += 1;
        if let Ok(placement) = place(&received, rng.choice(jobs).unwrap()) {
            assert!(Arc::ptr_eq(
                &placement.hosts[0].topology,
                &received.topology
            ));
            placement.draw(80, false);
        }
    }
    assert!(accepted > 100, "only {accepted} were accepted");
}
