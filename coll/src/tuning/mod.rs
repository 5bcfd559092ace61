//! Which algorithm runs: settings, stored tables, trials at run time, and the built-in rules.

pub(crate) mod chooser;
mod defaults;
mod foreign;
pub(crate) mod settings;
mod table;

use std::path::PathBuf;

pub use table::{Rule, ShapeKey, Table};

use crate::plan::{Problem, catalog};
use crate::{Error, Kind, Result, Team};

/// An algorithm, and the numbers by which other libraries' settings choose it.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct AlgorithmInfo {
    /// The collective's name.
    pub collective: &'static str,
    /// Its name in `PRUN_COLL_ALGORITHM` and in tables.
    pub name: &'static str,
    /// Values of Open MPI's `coll_tuned_*_algorithm`.
    pub open_mpi: Vec<u8>,
    /// Values of `I:` in `UCG_PLANC_UCX_*_ATTR`.
    pub ucg: Vec<u8>,
    /// Whether strict mode may use it.
    pub strict: bool,
}

/// Every algorithm of every collective.
pub fn algorithms() -> Vec<AlgorithmInfo> {
    let of = |kind: Kind| {
        catalog::algorithms(kind)
            .iter()
            .map(move |algorithm| AlgorithmInfo {
                collective: kind.name(),
                name: algorithm.name,
                open_mpi: foreign::open_mpi_numbers(kind, algorithm.name),
                ucg: foreign::ucg_numbers(kind, algorithm.name),
                strict: algorithm.order == crate::plan::Order::Canonical,
            })
    };
    Kind::all().flat_map(of).collect()
}

/// The vector instructions that reductions use on this machine.
pub fn instruction_set() -> &'static str {
    crate::reduce::instruction_set()
}

/// An algorithm, with its radix if it has one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// Its name.
    pub algorithm: &'static str,
    /// The degree of its tree, or the width of its window.
    pub radix: Option<usize>,
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.radix {
            Some(radix) => f.pad(&format!("{}:{radix}", self.algorithm)),
            None => f.pad(self.algorithm),
        }
    }
}

// For `prun-perftest --tune`.
#[doc(hidden)]
impl Team {
    /// The algorithms that can run a collective on this team, with a few radixes each.
    pub fn candidates(&self, kind: Kind) -> Vec<Candidate> {
        let problem = Problem::plain(kind, 0);
        let all = chooser::candidates(&problem, &self.0.members.shape);
        all.map(|(algorithm, radix)| Candidate {
            algorithm: algorithm.name,
            radix,
        })
        .collect()
    }

    /// What the built-in rules choose for `bytes` a rank, with separate buffers and any order.
    pub fn built_in_choice(&self, kind: Kind, bytes: usize) -> Candidate {
        let (algorithm, radix) =
            defaults::choose(&Problem::plain(kind, bytes), &self.0.members.shape);
        Candidate {
            algorithm: algorithm.name,
            radix: algorithm.has_radix().then_some(radix),
        }
    }

    /// Forces an algorithm on this team, ahead of all settings; `None` lifts that. Every member
    /// makes the same call between the same two collectives.
    pub fn force(&self, kind: Kind, candidate: Option<&Candidate>) -> Result<()> {
        let forced = |candidate: &Candidate| {
            let algorithm =
                settings::algorithm_named(kind, candidate.algorithm).map_err(Error::argument)?;
            Ok::<_, Error>(settings::Forced::always(
                kind,
                algorithm,
                candidate.radix,
                "Team::force".into(),
            ))
        };
        let forced = candidate.map(forced).transpose()?;
        self.0.with_chooser(|chooser| chooser.force(kind, forced))
    }

    /// The key under which a table keeps the rules for teams like this one.
    pub fn shape_key(&self) -> ShapeKey {
        ShapeKey::of(&self.0.members)
    }

    /// Where later jobs will look for the table; `None` if nowhere.
    pub fn table_path(&self) -> Option<PathBuf> {
        self.0
            .members
            .config
            .table
            .as_ref()
            .map(|(path, _)| path.clone())
    }
}
