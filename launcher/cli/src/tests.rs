//! Tests of the way from arguments, variables and files to the library's job.

mod diagnostics;
mod files;
mod links;
mod precedence;
mod spellings;
mod torchrun;

use crate::command_line::Arguments;
use crate::error::Result;
use crate::job;
use crate::options::{self, Id, OPTIONS};
use crate::output::Style;
use crate::replaced_launcher::ReplacedLauncher;
use crate::report::Reports;
use crate::sources::{Environment, Settings};
use prun::Job;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

struct Built {
    job: Job,
    rendezvous: Option<prun::rendezvous::Options>,
    notes: Vec<String>,
    /// All that the settings decide.
    whole: String,
}

fn build_words(words: Vec<OsString>, variables: &[(&str, &str)]) -> Result<Built> {
    build_as("prun", words, variables)
}

/// Builds the job as if prun were called by this name.
fn build_as(name: &str, words: Vec<OsString>, variables: &[(&str, &str)]) -> Result<Built> {
    let variables = [("PRUN_SITE_CONFIG", "")].iter().chain(variables);
    let environment = Environment(
        variables
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
    );
    let words = Arguments::of_command(name.into(), words);
    let replaced = ReplacedLauncher::find(name, environment.get("PATH"));
    words.explain_missing_program();
    let mut settings = Settings::gather(words.read()?, environment, replaced)?;
    let mut notes = std::mem::take(&mut settings.notes);
    let job = job::build(&settings, &mut notes)?;
    let rendezvous = crate::torchrun::endpoint::rendezvous(&job, &settings, &mut notes)?;
    let (style, reports) = (Style::new(&settings, &mut notes)?, Reports::new(&settings)?);
    Ok(Built {
        whole: format!("{job:?} {style:?} {reports:?}"),
        job,
        rendezvous,
        notes,
    })
}

fn try_build(line: &str, variables: &[(&str, &str)]) -> Result<Built> {
    build_words(words(line), variables)
}

fn words(line: &str) -> Vec<OsString> {
    let words = prun::options::split_words(line)
        .unwrap()
        .into_iter()
        .map(|(word, _)| word.into());
    words.collect()
}

#[track_caller]
fn build(line: &str) -> Built {
    try_build(line, &[]).unwrap()
}

#[track_caller]
fn refusal(line: &str) -> String {
    let error = try_build(line, &[]).err().expect("it was accepted");
    assert_eq!(error.status, 2);
    error.report
}

fn file(text: impl AsRef<[u8]>) -> (tempfile::NamedTempFile, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let path = file.path().to_str().unwrap().to_owned();
    (file, path)
}

fn assignments(environment: &prun::Environment) -> Vec<String> {
    let assignment =
        |(name, value): &(OsString, OsString)| format!("{}={}", name.display(), value.display());
    environment.set.iter().map(assignment).collect()
}
