//! Tests the drawing of `--display-map`.

use super::{SMALL, inventory, place};

#[test]
fn equal_hosts_are_folded() {
    let placement = place(&inventory(SMALL), "H=n[08-11]:3,x:1,y:9 map=package:PE=1").unwrap();
    let expected = "\
22 ranks on 6 hosts

n[08-11]: 4 hosts with the same layout, each with 3 ranks on 8 cores
  ranks: n08 (drawn) has 0-2; n09 has 3-5; ...; n11 has 9-11
  package 0
    NUMA 0 cores 0-3  [0] [1] ..
  package 1
    NUMA 1 cores 4-7  [2] ...

x: 1 rank on 8 cores
  package 0
    NUMA 0 cores 0-3  [12] ...
  package 1
    NUMA 1 cores 4-7  ....

y: 9 ranks on 8 cores
  unbound: 13-21
";
    assert_eq!(placement.draw(80, false), expected);
    assert!(placement.draw(80, true).contains("\x1b[36m[0]\x1b[0m"));
}

#[test]
fn a_large_job_fits_on_a_screen() {
    let hardware = inventory("package:2 group:8 [numa] core:38 pu:1");
    for words in ["H=n[1-1000] N=16 map=numa", "file=n[1-20] map=node", "n=1"] {
        let drawing = place(&hardware, words).unwrap().draw(80, false);
        assert!(drawing.lines().count() < 25, "{drawing}");
        assert!(drawing.lines().all(|line| line.len() <= 80), "{drawing}");
    }
    let narrow = place(&hardware, "n=3").unwrap().draw(40, false);
    assert!(narrow.lines().all(|line| line.len() <= 40), "{narrow}");
}
