//! Records which node each rank runs on, in a few bytes for regular layouts of any size.

use serde::{Deserialize, Serialize};

use crate::Error;

/// MPI's ranks are C `int`s.
const MAX_SIZE: u32 = i32::MAX as u32;
const MAX_NODES: u32 = 1 << 24;

/// A run of `each` ranks on each of `nodes` consecutive nodes, repeated `rounds` times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Block {
    pub(crate) first_node: u32,
    pub(crate) nodes: u32,
    pub(crate) each: u32,
    rounds: u32,
}

impl Block {
    fn round_size(&self) -> u32 {
        self.nodes * self.each
    }

    fn end_node(&self) -> u32 {
        self.first_node + self.nodes
    }
}

/// Groups the nodes of consecutive ranks into blocks of one round each.
pub(crate) fn blocks(nodes: impl IntoIterator<Item = u32>) -> Vec<Block> {
    let mut nodes = nodes.into_iter().peekable();
    let mut blocks: Vec<Block> = Vec::new();
    while let Some(node) = nodes.next() {
        let mut each = 1;
        while nodes.next_if_eq(&node).is_some() {
            each += 1;
        }
        match blocks.last_mut() {
            Some(last) if last.each == each && last.end_node() == node => last.nodes += 1,
            _ => blocks.push(Block {
                first_node: node,
                nodes: 1,
                each,
                rounds: 1,
            }),
        }
    }
    blocks
}

/// A map from rank to node index.
///
/// ```
/// use prun_pmix_server::RankMap;
///
/// let by_node: RankMap = (0..6).map(|rank| rank % 2).collect();
/// assert_eq!(by_node.node_of(3), Some(1));
/// assert_eq!(by_node.ranks_on(0).collect::<Vec<_>>(), [0, 2, 4]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Block>", into = "Vec<Block>")]
pub struct RankMap {
    /// Each block with its first rank.
    blocks: Vec<(u32, Block)>,
    size: u32,
}

impl RankMap {
    /// Returns the number of ranks.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Returns one more than the highest node index that has a rank.
    pub(crate) fn node_count(&self) -> u32 {
        let ends = self.blocks.iter().map(|(_, block)| block.end_node());
        ends.max().unwrap_or(0)
    }

    /// Returns the node of `rank`, or `None` if there is no such rank.
    pub fn node_of(&self, rank: u32) -> Option<u32> {
        if rank >= self.size {
            return None;
        }
        let (first, block) =
            self.blocks[self.blocks.partition_point(|&(first, _)| first <= rank) - 1];
        Some(block.first_node + (rank - first) % block.round_size() / block.each)
    }

    /// Returns the ranks on `node`, in ascending order.
    pub fn ranks_on(&self, node: u32) -> impl Iterator<Item = u32> + '_ {
        self.blocks
            .iter()
            .filter(move |(_, block)| (block.first_node..block.end_node()).contains(&node))
            .flat_map(move |&(first, block)| {
                (0..block.rounds).flat_map(move |round| {
                    let start =
                        first + round * block.round_size() + (node - block.first_node) * block.each;
                    start..start + block.each
                })
            })
    }

    /// Returns whether each node's ranks are consecutive, in a pattern that is short to write out.
    pub(crate) fn is_blockwise(&self) -> bool {
        let runs = |(_, block): &(_, Block)| u64::from(block.nodes) * u64::from(block.rounds);
        let runs: u64 = self.blocks.iter().map(runs).sum();
        self.blocks.len() <= 40 && runs == self.nodes().len() as u64
    }

    /// Returns the nodes that have ranks, in ascending order.
    pub fn nodes(&self) -> Vec<u32> {
        let span = |(_, block): &(_, Block)| (block.first_node, block.end_node());
        let mut spans: Vec<_> = self.blocks.iter().map(span).collect();
        spans.sort_unstable();
        let mut nodes = Vec::new();
        for (start, end) in spans {
            nodes.extend(start.max(nodes.last().map_or(0, |last| last + 1))..end);
        }
        nodes
    }
}

/// Collects each rank's node index, in rank order.
///
/// # Panics
/// It panics with more than 2^31 - 1 ranks, or a node index of 2^24 or more.
impl FromIterator<u32> for RankMap {
    fn from_iter<I: IntoIterator<Item = u32>>(nodes: I) -> Self {
        let mut blocks = blocks(nodes);
        blocks.dedup_by(|next, kept| {
            let same = Block { rounds: 1, ..*kept } == *next;
            kept.rounds += u32::from(same);
            same
        });
        Self::try_from(blocks).expect("a rank map within the documented limits")
    }
}

impl TryFrom<Vec<Block>> for RankMap {
    type Error = Error;

    fn try_from(blocks: Vec<Block>) -> Result<Self, Error> {
        let mut map = Self::default();
        for block in blocks {
            let ranks = u128::from(block.nodes) * u128::from(block.each) * u128::from(block.rounds);
            let size = u128::from(map.size) + ranks;
            if ranks == 0
                || size > MAX_SIZE.into()
                || block.first_node.saturating_add(block.nodes) > MAX_NODES
            {
                return Err(Error::Invalid(format!(
                    "a rank map has an empty block, over {MAX_SIZE} ranks or over {MAX_NODES} nodes"
                )));
            }
            map.blocks.push((map.size, block));
            map.size = size as u32;
        }
        Ok(map)
    }
}

impl From<RankMap> for Vec<Block> {
    fn from(map: RankMap) -> Self {
        map.blocks.into_iter().map(|(_, block)| block).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_list_that_it_was_made_from() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let (count, each) = (random.u32(1..6), random.u32(1..4));
            let irregular = |rank| {
                if random.u8(..10) == 0 {
                    random.u32(..9)
                } else {
                    rank / each % count
                }
            };
            let nodes: Vec<u32> = (0..40).map(irregular).collect();
            let sent = postcard::to_stdvec(&nodes.iter().copied().collect::<RankMap>()).unwrap();
            let map: RankMap = postcard::from_bytes(&sent).unwrap();
            let found: Vec<_> = (0..=40).map_while(|rank| map.node_of(rank)).collect();
            assert_eq!(found, nodes);
            for node in 0..10 {
                let ranks: Vec<u32> = (0..40)
                    .filter(|&rank| nodes[rank as usize] == node)
                    .collect();
                assert_eq!(map.ranks_on(node).collect::<Vec<_>>(), ranks);
                assert_eq!(map.nodes().contains(&node), !ranks.is_empty());
            }
            assert!(map.nodes().is_sorted_by(|a, b| a < b));
        }
    }

    #[test]
    fn regular_layouts_of_a_million_ranks_take_a_few_bytes() {
        let block: RankMap = (0..1_280_000).map(|rank| rank / 128).collect();
        let by_node: RankMap = (0..1_280_000).map(|rank| rank % 10_000).collect();
        for map in [block, by_node] {
            assert!(postcard::to_stdvec(&map).unwrap().len() < 10);
            assert_eq!(map.ranks_on(9_999).count(), 128);
        }
    }

    #[test]
    fn impossible_blocks_are_refused() {
        let max = u32::MAX;
        for block in [
            (0u32, 0u32, 1, 1),
            (0, 1, 0, 1),
            (0, 1, 1, 0),
            (max, 1, 1, 1),
            (0, 2, max, max),
            (0, 2, 1 << 30, 1),
        ] {
            let bytes = postcard::to_stdvec(&vec![block]).unwrap();
            assert!(
                postcard::from_bytes::<RankMap>(&bytes).is_err(),
                "{block:?}"
            );
        }
    }
}
