//! How ranks and their output streams are named.

use serde::{Deserialize, Serialize};

use crate::text::list;

/// One rank of the job that was started, or of one that it spawned. `Display` gives `3` for the
/// first kind, and `1:3` for the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RankId {
    /// 0 for the job that was started; those that are spawned count from 1.
    pub job: u32,
    /// Its rank in that job.
    pub rank: u32,
}

impl std::fmt::Display for RankId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.job {
            0 => write!(f, "{}", self.rank),
            job => write!(f, "{job}:{}", self.rank),
        }
    }
}

/// One of a rank's two outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// Ranks that are in order, as `0-3,7,1:0-1`.
pub(crate) fn rank_ranges(ranks: &[RankId]) -> String {
    let runs = ranks.chunk_by(|a, b| a.job == b.job && a.rank.checked_add(1) == Some(b.rank));
    let show = |run: &[RankId]| match run {
        [first, .., last] => format!("{first}-{}", last.rank),
        _ => run[0].to_string(),
    };
    list(runs.map(show)).replace(", ", ",")
}
