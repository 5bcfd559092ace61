//! `prun-perftest`: measures the transport and the collectives, and tunes the collectives.

mod collectives;
mod measure;
mod options;
mod report;
mod tune;

use std::process::ExitCode;

use prun_coll::{Kind, Team};

use options::Options;
use report::{Report, Row};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Something that `-t` names.
#[derive(Clone, Copy)]
enum Test {
    Collective(Kind),
}

impl Test {
    fn all() -> impl Iterator<Item = Test> {
        Kind::all().map(Test::Collective)
    }

    fn name(self) -> &'static str {
        match self {
            Test::Collective(kind) => kind.name(),
        }
    }

    fn sizes(self, options: &Options) -> &[usize] {
        match self {
            Test::Collective(Kind::Barrier) => &[0],
            _ => &options.sizes,
        }
    }

    /// All ranks call this; rank 0's row is the one that is shown.
    fn run(self, team: &Team, options: &Options, bytes: usize) -> Result<Row> {
        match self {
            Test::Collective(kind) => collectives::run(team, options, kind, bytes),
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let team = Team::world()?;
    if options.tune {
        return tune::run(&team, options);
    }
    let mut report = Report::new(options.json, team.rank() == 0);
    for test in &options.tests {
        for &bytes in test.sizes(options) {
            report.show(&test.run(&team, options, bytes)?)?;
        }
    }
    Ok(team.barrier()?)
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("prun-perftest: {error}");
            ExitCode::FAILURE
        }
    }
}
