//! Writes `PMI_process_mapping`, from which MPICH and MPIs built on it learn who shares a node.

use std::collections::HashMap;
use std::fmt::Write;

use crate::rank_map::{RankMap, blocks};

/// Clients read a line of 1,024 bytes, which also holds the response's other words.
const MAX_LENGTH: usize = 960;

/// Returns `(vector,(first node,nodes,ranks on each),...)`, which clients repeat until every rank has
/// a node. If that is too long it returns `None`, and clients compare host names instead.
pub(super) fn process_mapping(map: &RankMap) -> Option<String> {
    // MPICH wants nodes numbered without gaps, in the order of their first ranks.
    let mut numbers = HashMap::new();
    let nodes: Vec<u32> = (0..map.size())
        .map(|rank| {
            let next = numbers.len() as u32;
            *numbers.entry(map.node_of(rank)).or_insert(next)
        })
        .collect();
    let forms = [vector(&nodes), vector(&nodes[..period(&nodes)])];
    let forms = forms.into_iter().flatten();
    forms.min_by_key(|text| text.matches('(').count())
}

fn vector(nodes: &[u32]) -> Option<String> {
    let mut text = String::from("(vector");
    for block in blocks(nodes.iter().copied()) {
        let (first, count, each) = (block.first_node, block.nodes, block.each);
        write!(text, ",({first},{count},{each})").ok()?;
        if text.len() >= MAX_LENGTH {
            return None;
        }
    }
    Some(text + ")")
}

/// Returns the length of the shortest prefix that, repeated, gives `items` (by Knuth, Morris and
/// Pratt).
fn period(items: &[u32]) -> usize {
    let mut borders = vec![0; items.len()];
    let mut border = 0;
    for at in 1..items.len() {
        while border > 0 && items[at] != items[border] {
            border = borders[border - 1];
        }
        border += usize::from(items[at] == items[border]);
        borders[at] = border;
    }
    items.len() - border
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(nodes: impl IntoIterator<Item = u32>) -> Option<String> {
        process_mapping(&nodes.into_iter().collect())
    }

    #[test]
    fn regular_layouts_are_short() {
        assert_eq!(of([0; 4]).unwrap(), "(vector,(0,1,4))");
        assert_eq!(of([0, 0, 0, 1, 2]).unwrap(), "(vector,(0,1,3),(1,2,1))");
        assert_eq!(of([7, 7, 3, 3]).unwrap(), "(vector,(0,2,2))");
        assert_eq!(
            of([0, 1, 2, 0, 2]).unwrap(),
            "(vector,(0,3,1),(0,1,1),(2,1,1))"
        );
        assert_eq!(
            of((0..12_850).map(|rank| rank % 100)).unwrap(),
            "(vector,(0,100,1))"
        );
    }

    #[test]
    fn a_layout_too_long_for_clients_is_withheld() {
        let mut random = fastrand::Rng::with_seed(1);
        assert_eq!(of((0..1000).map(|_| random.u32(..9))), None);
    }
}
