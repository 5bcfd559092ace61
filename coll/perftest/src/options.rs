//! The command line.

use clap::{Arg, ArgAction, Command, value_parser};
use prun_transport::settings::parse_size;

use crate::Test;

const SIZES: &str = "8,64,1K,8K,64K,1M,16M";
const TUNING_SIZES: &str = "8,64,512,4K,16K,64K,256K,1M,4M";

pub(crate) struct Options {
    pub(crate) tests: Vec<Test>,
    pub(crate) sizes: Vec<usize>,
    /// Timed calls for each size; without it, as many as fill a fixed time.
    pub(crate) iterations: Option<usize>,
    pub(crate) verify: bool,
    pub(crate) json: bool,
    pub(crate) persistent: bool,
    pub(crate) tune: bool,
}

fn parse_test(name: &str) -> Result<Test, String> {
    Test::all()
        .find(|test| test.name() == name.trim())
        .ok_or_else(|| format!("the tests are {}", test_names()))
}

fn test_names() -> String {
    Test::all().map(Test::name).collect::<Vec<_>>().join(", ")
}

fn command() -> Command {
    let flag = |name: &'static str, help: &'static str| {
        Arg::new(name)
            .long(name)
            .help(help)
            .action(ArgAction::SetTrue)
    };
    let list = |name: &'static str, short, value: &'static str| {
        Arg::new(name)
            .long(name)
            .short(short)
            .value_name(value)
            .value_delimiter(',')
            .action(ArgAction::Append)
    };
    Command::new("prun-perftest")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Measures prun's transport and collectives, and tunes the collectives")
        .after_help(format!(
            "Tests: {}.\n\nExamples:\n  prun -n 4 prun-perftest -t allreduce -s 8,1K,1M\n  prun -n 4 prun-perftest --tune",
            test_names()
        ))
        .arg(list("test", 't', "TEST").value_parser(parse_test).help("What to measure [default: allreduce]"))
        .arg(list("sizes", 's', "BYTES").value_parser(parse_size).help(format!(
            "Bytes in a message, or in one rank's block of a collective [default: {SIZES}]"
        )))
        .arg(
            Arg::new("iterations")
                .long("iterations")
                .short('n')
                .value_name("N")
                .value_parser(value_parser!(u32).range(1..))
                .help("Timed calls for each size [default: enough for about 0.1 s]"),
        )
        .arg(flag("verify", "Check every byte of the results"))
        .arg(flag("json", "Print a line of JSON for each size"))
        .arg(flag("persistent", "Post a persistent collective instead of making blocking calls"))
        .arg(flag("tune", "Measure every algorithm, and store the winners for later jobs of this shape").conflicts_with_all(["iterations", "persistent"]))
}

impl Options {
    pub(crate) fn parse() -> Self {
        let matches = command().get_matches();
        let tune = matches.get_flag("tune");
        let usual = || {
            Test::all()
                .filter(|test| {
                    if tune {
                        crate::tune::covers(*test)
                    } else {
                        test.name() == "allreduce"
                    }
                })
                .collect()
        };
        let sizes = || {
            if tune { TUNING_SIZES } else { SIZES }
                .split(',')
                .flat_map(parse_size)
                .collect()
        };
        Self {
            tests: matches
                .get_many("test")
                .map_or_else(usual, |tests| tests.copied().collect()),
            sizes: matches
                .get_many("sizes")
                .map_or_else(sizes, |sizes| sizes.copied().collect()),
            iterations: matches
                .get_one::<u32>("iterations")
                .map(|&count| count as usize),
            verify: matches.get_flag("verify"),
            json: matches.get_flag("json"),
            persistent: matches.get_flag("persistent"),
            tune,
        }
    }
}
