//! `prun-perftest`: measures the transport and the collectives, and tunes the collectives.

mod collectives;
mod measure;
mod meeting;
mod options;
mod pairs;
mod report;
mod tune;

use std::process::ExitCode;

use prun_coll::{Kind, Team};

use options::Options;
use pairs::Pair;
use report::{Report, Row};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Something that `-t` names.
#[derive(Clone, Copy)]
enum Test {
    Pair(Pair),
    Collective(Kind),
}

impl Test {
    fn all() -> impl Iterator<Item = Test> {
        Pair::all()
            .map(Test::Pair)
            .chain(Kind::all().map(Test::Collective))
    }

    fn name(self) -> &'static str {
        match self {
            Test::Pair(test) => test.name(),
            Test::Collective(kind) => kind.name(),
        }
    }

    fn sizes(self, options: &Options) -> &[usize] {
        match self {
            Test::Collective(Kind::Barrier) => &[0],
            Test::Pair(test) if test.is_atomic() => &[8],
            _ => &options.sizes,
        }
    }

    /// All ranks call this; rank 0's row is the one that is shown.
    fn run(self, team: &Team, options: &Options, bytes: usize) -> Result<Row> {
        match self {
            Test::Pair(test) => pairs::run(team, options, test, bytes),
            Test::Collective(kind) => collectives::run(team, options, kind, bytes),
        }
    }
}

fn run(options: &mut Options) -> Result<()> {
    let team = Team::new(meeting::join(options)?)?;
    let options = &*options;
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
    match run(&mut Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("prun-perftest: {error}");
            ExitCode::FAILURE
        }
    }
}
