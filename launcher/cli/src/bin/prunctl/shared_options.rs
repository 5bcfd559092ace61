//! The options of `prun` that subcommands take too, such as `--host` and `--ssh`.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, value_parser};

/// Returns prun's options of these names.
pub(crate) fn arguments(names: &[&str]) -> Vec<Arg> {
    let prun = prun_cli::command();
    let options = prun.get_arguments();
    let options = options.filter(|option| names.contains(&option.get_id().as_str()));
    let adapt = |option: &Arg| match option.get_action() {
        ArgAction::Append => {
            (option.clone().allow_hyphen_values(true)).value_parser(value_parser!(OsString))
        }
        _ => option.clone(),
    };
    options.map(adapt).collect()
}

/// Returns what was typed for these options, as arguments for prun.
pub(crate) fn words(matches: &ArgMatches, names: &[&str]) -> Vec<OsString> {
    let mut words = Vec::new();
    for name in names {
        let option = OsString::from(format!("--{name}"));
        match matches.try_get_many::<OsString>(name) {
            Ok(values) => {
                let values = values.into_iter().flatten();
                words.extend(values.flat_map(|value| [option.clone(), value.clone()]))
            }
            Err(_) if matches!(matches.try_get_one(name), Ok(Some(true))) => words.push(option),
            Err(_) => {}
        }
    }
    words
}
