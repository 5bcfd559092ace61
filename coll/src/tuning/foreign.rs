//! Open MPI's and UCG's ways to choose an algorithm. Where we lack the very same algorithm, a
//! number leads to the nearest.

use std::ops::RangeInclusive;

use prun_transport::settings::parse_size;

use crate::Kind;

/// In Open MPI's order, from 1: its name for the algorithm, and ours.
fn open_mpi(kind: Kind) -> &'static [(&'static str, &'static str)] {
    match kind {
        Kind::Barrier => &[
            ("linear", "linear"),
            ("double_ring", "chain"),
            ("recursive_doubling", "recursive-doubling"),
            ("bruck", "bruck"),
            ("two_proc", "recursive-doubling"),
            ("tree", "knomial"),
        ],
        Kind::Bcast => &[
            ("basic_linear", "linear"),
            ("chain", "pipeline"),
            ("pipeline", "pipeline"),
            ("split_binary_tree", "binary"),
            ("binary_tree", "binary"),
            ("binomial", "binomial"),
            ("knomial", "knomial"),
            ("scatter_allgather", "scatter-allgather"),
            ("scatter_allgather_ring", "scatter-ring"),
        ],
        Kind::Reduce => &[
            ("linear", "linear"),
            ("chain", "pipeline"),
            ("pipeline", "pipeline"),
            ("binary", "binary"),
            ("binomial", "binomial"),
            ("in-order_binary", "binary"),
            ("rabenseifner", "rabenseifner"),
            ("knomial", "knomial"),
        ],
        Kind::Allreduce => &[
            ("basic_linear", "linear"),
            ("nonoverlapping", "binomial"),
            ("recursive_doubling", "recursive-doubling"),
            ("ring", "ring"),
            ("segmented_ring", "segmented-ring"),
            ("rabenseifner", "rabenseifner"),
            ("allgather_reduce", "allgather-reduce"),
        ],
        Kind::Gather => &[
            ("basic_linear", "linear"),
            ("binomial", "binomial"),
            ("linear_sync", "linear"),
        ],
        Kind::Scatter => &[
            ("basic_linear", "linear"),
            ("binomial", "binomial"),
            ("linear_nb", "linear"),
        ],
        Kind::Allgather => &[
            ("linear", "linear"),
            ("bruck", "bruck"),
            ("recursive_doubling", "recursive-doubling"),
            ("ring", "ring"),
            ("neighbor", "neighbour"),
            ("two_proc", "direct"),
            ("sparbit", "bruck"),
            ("direct_messaging", "direct"),
        ],
        Kind::Allgatherv => &[
            ("default", "linear"),
            ("bruck", "bruck"),
            ("ring", "ring"),
            ("neighbor", "neighbour"),
            ("two_proc", "direct"),
            ("sparbit", "bruck"),
        ],
        Kind::Alltoall => &[
            ("linear", "linear"),
            ("pairwise", "pairwise"),
            ("modified_bruck", "bruck"),
            ("linear_sync", "windowed"),
            ("two_proc", "pairwise"),
        ],
        Kind::Alltoallv => &[("basic_linear", "linear"), ("pairwise", "pairwise")],
        Kind::ReduceScatter => &[
            ("basic_linear", "reduce-then-scatter"),
            ("recursive_doubling", "recursive-doubling"),
            ("recursive_halving", "recursive-halving"),
            ("butterfly", "recursive-halving"),
        ],
        Kind::ReduceScatterv => &[
            ("non-overlapping", "reduce-then-scatter"),
            ("recursive_halving", "recursive-halving"),
            ("ring", "ring"),
            ("butterfly", "recursive-halving"),
        ],
        Kind::Scan | Kind::Exscan => &[
            ("linear", "linear"),
            ("recursive_doubling", "recursive-doubling"),
        ],
        Kind::Gatherv | Kind::Scatterv => &[],
    }
}

/// In UCG's order, from 1. An empty name is an algorithm that runs in the network's switches, or
/// a number that UCG does not use.
fn ucg(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Barrier => &[
            "recursive-doubling",
            "node-doubling",
            "socket-doubling",
            "node-doubling",
            "socket-doubling",
            "node-knomial",
            "socket-knomial",
            "",
            "",
            "node-doubling",
        ],
        Kind::Bcast => &[
            "binomial",
            "node-binomial",
            "node-knomial",
            "node-knomial",
            "",
            "pipeline",
            "",
            "scatter-ring",
            "binary",
            "knomial",
            "scatter-ring",
            "pipeline",
            "pipeline",
            "scatter-ring",
        ],
        Kind::Reduce => &["knomial"],
        Kind::Allreduce => &[
            "recursive-doubling",
            "node-doubling",
            "socket-doubling",
            "ring",
            "node-doubling",
            "socket-doubling",
            "node-knomial",
            "socket-knomial",
            "",
            "",
            "node-doubling",
            "rabenseifner",
            "node-rabenseifner",
            "socket-rabenseifner",
        ],
        Kind::Gather | Kind::Gatherv => &["linear", "node-linear", "knomial", "node-knomial"],
        Kind::Scatterv => &["linear", "knomial", "node-knomial"],
        Kind::Allgatherv => &["neighbour", "ring", "ring", "direct", "bruck", "node-ring"],
        Kind::Alltoallv => &["windowed", "windowed", "linear", "pairwise", "windowed"],
        Kind::ReduceScatter | Kind::ReduceScatterv => &["reduce-then-scatter", "ring"],
        _ => &[],
    }
}

fn numbers(names: impl Iterator<Item = &'static str>, name: &str) -> Vec<u8> {
    (1..)
        .zip(names)
        .filter(|row| row.1 == name)
        .map(|row| row.0)
        .collect()
}

pub(super) fn open_mpi_numbers(kind: Kind, name: &str) -> Vec<u8> {
    numbers(open_mpi(kind).iter().map(|row| row.1), name)
}

pub(super) fn ucg_numbers(kind: Kind, name: &str) -> Vec<u8> {
    numbers(ucg(kind).iter().copied(), name)
}

/// Our name for a value of `coll_tuned_*_algorithm`; `None` leaves the choice open.
pub(super) fn parse_open_mpi(kind: Kind, text: &str) -> Result<Option<&'static str>, String> {
    let (known, text) = (open_mpi(kind), text.trim());
    let by_number = || known.get(text.parse::<usize>().ok()?.checked_sub(1)?);
    match known
        .iter()
        .find(|row| row.0.eq_ignore_ascii_case(text))
        .or_else(by_number)
    {
        Some(row) => Ok(Some(row.1)),
        None if matches!(text, "" | "0" | "ignore") => Ok(None),
        None if known.is_empty() => Err(format!(
            "Open MPI numbers no algorithms for {kind}; use PRUN_COLL_ALGORITHM"
        )),
        None => {
            let rows: Vec<_> = (1..)
                .zip(known)
                .map(|(number, row)| format!("{number} {}", row.0))
                .collect();
            Err(format!(
                "the choices are 0 (automatic), {}",
                rows.join(", ")
            ))
        }
    }
}

/// One `I:` clause of a UCG attribute.
#[derive(Debug, PartialEq)]
pub(super) struct UcgClause {
    /// Empty if we have no such algorithm.
    pub(super) name: &'static str,
    pub(super) number: usize,
    pub(super) score: usize,
    pub(super) bytes: RangeInclusive<usize>,
    pub(super) ranks: RangeInclusive<usize>,
}

/// `start-end` without the end, `start-` or `start`.
fn parse_range(text: &str) -> Result<RangeInclusive<usize>, String> {
    let (start, end) = text.split_once('-').unwrap_or((text, ""));
    let (start, end) = (
        parse_size(start)?,
        if end.is_empty() {
            usize::MAX
        } else {
            parse_size(end)?
        },
    );
    if start < end {
        Ok(start..=end - 1)
    } else {
        Err(format!("the range {text} is empty"))
    }
}

/// Reads `I:2S:200R:0-4096I:4R:4096-`, and gives the clauses with the highest score first.
pub(super) fn parse_ucg(kind: Kind, text: &str) -> Result<Vec<UcgClause>, String> {
    let malformed =
        || "write I:NUMBER, then if wanted S:SCORE, R:BYTES-BYTES and G:RANKS-RANKS".to_string();
    let mut fields = text.trim().split(':').peekable();
    let (mut key, mut clauses) = (fields.next().unwrap_or(""), Vec::<UcgClause>::new());
    if fields.peek().is_none() && !key.is_empty() {
        return Err(malformed());
    }
    while let Some(field) = fields.next() {
        // A field holds one key's value and then the next key.
        let end = field
            .len()
            .saturating_sub(usize::from(fields.peek().is_some()));
        let (value, next) = field.split_at_checked(end).ok_or_else(malformed)?;
        let value = value.trim_matches([' ', ',', ';']);
        match (key.to_ascii_uppercase().as_str(), clauses.last_mut()) {
            ("I", _) => {
                let number: usize = value.parse().map_err(|_| malformed())?;
                let unknown = || {
                    format!(
                        "UCG's {kind} has no algorithm {number} that we know; `prunctl info` lists them"
                    )
                };
                let name = ucg(kind).get(number.wrapping_sub(1)).ok_or_else(unknown)?;
                clauses.push(UcgClause {
                    name,
                    number,
                    score: 0,
                    bytes: 0..=usize::MAX,
                    ranks: 0..=usize::MAX,
                });
            }
            ("S", Some(clause)) => clause.score = value.parse().map_err(|_| malformed())?,
            ("R", Some(clause)) => clause.bytes = parse_range(value)?,
            ("G", Some(clause)) => clause.ranks = parse_range(value)?,
            _ => return Err(malformed()),
        }
        key = next;
    }
    clauses.sort_by_key(|clause| std::cmp::Reverse(clause.score));
    Ok(clauses)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::catalog;

    #[test]
    fn every_number_leads_to_an_algorithm() {
        for kind in Kind::all() {
            let names = open_mpi(kind).iter().map(|row| &row.1).chain(ucg(kind));
            for name in names.filter(|name| !name.is_empty()) {
                assert!(catalog::find(kind, name).is_some(), "{kind} has no {name}");
            }
        }
    }

    #[test]
    fn open_mpi_numbers_and_names() {
        assert_eq!(parse_open_mpi(Kind::Allgather, "4"), Ok(Some("ring")));
        assert_eq!(
            parse_open_mpi(Kind::Alltoall, "modified_bruck"),
            Ok(Some("bruck"))
        );
        assert_eq!(parse_open_mpi(Kind::Bcast, "0"), Ok(None));
        assert!(
            parse_open_mpi(Kind::Scan, "3")
                .unwrap_err()
                .contains("2 recursive_doubling")
        );
    }

    #[test]
    fn ucg_attributes() {
        let clauses = parse_ucg(Kind::Allgatherv, "I:5R:0-4KI:2S:200R:1M-G:4-9").unwrap();
        let ring = UcgClause {
            name: "ring",
            number: 2,
            score: 200,
            bytes: 1 << 20..=usize::MAX - 1,
            ranks: 4..=8,
        };
        assert_eq!(
            (&clauses[0], clauses[1].name, &clauses[1].bytes),
            (&ring, "bruck", &(0..=4095))
        );
        for bad in [
            "2", "I:", "I:0", "I:99", "S:1", "I:1R:9-3", "I:1é:2", "I::", ":",
        ] {
            assert!(parse_ucg(Kind::Allgatherv, bad).is_err(), "{bad}");
        }
    }
}
