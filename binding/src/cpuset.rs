//! Holds sets of CPUs in the kernel's numbers, and lists in the logical ones that users write.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::parse::{ParseError, number};
use crate::text::quoted;
use crate::{Error, limits};

/// A set of hardware threads, by the numbers that the kernel gives them.
///
/// It is written as Linux writes it: `0-3,32-35`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<(u32, u32)>")]
pub struct CpuSet(Vec<(u32, u32)>);

impl CpuSet {
    /// Returns the threads, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().flat_map(|&(first, last)| first..=last)
    }

    /// Returns the number of threads.
    pub fn len(&self) -> usize {
        let lengths = self.0.iter().map(|(first, last)| (last - first) as usize);
        lengths.sum::<usize>() + self.0.len()
    }

    /// Returns whether the set holds no thread.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether the set holds this thread.
    pub fn contains(&self, cpu: u32) -> bool {
        let at = self.0.partition_point(|&(_, last)| last < cpu);
        self.0.get(at).is_some_and(|&(first, _)| first <= cpu)
    }

    /// Sorts and joins runs, so that equal sets have equal forms.
    fn from_runs(mut runs: Vec<(u32, u32)>) -> Self {
        runs.sort_unstable();
        runs.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        runs.shrink_to_fit();
        Self(runs)
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        Self::from_runs(cpus.into_iter().map(|cpu| (cpu, cpu)).collect())
    }
}

impl TryFrom<Vec<(u32, u32)>> for CpuSet {
    type Error = Error;

    /// Takes runs of threads, each as its first and last.
    fn try_from(runs: Vec<(u32, u32)>) -> Result<Self, Error> {
        match runs.iter().find(|(a, b)| a > b || *b >= limits::CPUS) {
            Some((a, b)) => Err(Error::Invalid(format!("{a}-{b} is not a range of CPUs"))),
            None => Ok(Self::from_runs(runs)),
        }
    }
}

impl FromStr for CpuSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let runs = parse_runs(text)?.into_iter().map(|run| run.into_inner());
        Ok(Self::from_runs(runs.collect()))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, &(first, last)) in self.0.iter().enumerate() {
            write!(f, "{}{first}", if at > 0 { "," } else { "" })?;
            if last > first {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

/// A user's list of CPUs, as logical numbers within the job's grant, in the order written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(pub(crate) Vec<u32>);

impl FromStr for CpuList {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let runs = parse_runs(text)?.into_iter();
        let cpus: Vec<u32> = runs.flatten().take(limits::CPUS as usize + 1).collect();
        if cpus.len() > limits::CPUS as usize {
            let message = format!("a list may name at most {} CPUs", limits::CPUS);
            return Err(Error::Invalid(message));
        }
        Ok(Self(cpus))
    }
}

/// Reads a list such as `0,2-4`.
pub(crate) fn parse_runs(text: &str) -> Result<Vec<RangeInclusive<u32>>, ParseError<'_>> {
    text.split(',')
        .map(|part| {
            let (first, last) = part.split_once(['-', '–']).unwrap_or((part, part));
            let first = number(first.trim(), "a CPU or node number", limits::CPUS - 1)?;
            let last = number(last.trim(), "a CPU or node number", limits::CPUS - 1)?;
            if first > last {
                let range = quoted(part.trim());
                let message = format!("the range {range} runs backwards; write {last}-{first}");
                return Err(ParseError::new(part.trim(), message));
            }
            Ok(first..=last)
        })
        .collect()
}
