use std::time::Duration;

use super::*;
use crate::{Program, Readers};

fn job() -> Job {
    Job::of(Program::new("app"), 8)
}

#[test]
fn times_in_every_form() {
    for (text, seconds) in [
        ("90", 90.0),
        ("0.5", 0.5),
        ("250ms", 0.25),
        ("10 MIN", 600.0),
        ("1h30m", 5400.0),
        ("1:30:00", 5400.0),
        ("2:05", 125.0),
    ] {
        let time = Value::new(text).duration().unwrap();
        assert_eq!(time, Duration::from_secs_f64(seconds), "{text}");
    }
    for text in ",-3,nan,inf,1e3,1h30,m,1:2:3:4,1..2,99999999999".split(',') {
        assert!(Value::new(text).duration().is_err(), "{text}");
    }
    assert_eq!(Value::new("0").time_limit().unwrap(), None);
}

#[test]
fn readers_are_sorted_and_single() {
    let readers = |text| Value::new(text).readers().ok();
    assert_eq!(readers("6,2-4,3"), Some(Readers::Ranks(vec![2, 3, 4, 6])));
    assert_eq!(readers("None"), Some(Readers::Ranks(Vec::new())));
    assert_eq!(readers("0-4000000000").or(readers("3-1")), None);
}

#[test]
fn a_refused_value_changes_nothing() {
    let mut refused = 0;
    for row in OPTIONS {
        for value in ["", "'", "-2", "a b=c"] {
            let mut job = job();
            let before = format!("{job:?}");
            if set(
                &mut job,
                row.per_program.then_some(0),
                row.name,
                value.as_ref(),
            )
            .is_err()
            {
                assert_eq!(format!("{job:?}"), before, "{} {value:?}", row.name);
                refused += 1;
            }
        }
    }
    assert!(refused > OPTIONS.len());
}

#[test]
fn a_wrong_name_or_program_is_refused() {
    let mut job = job();
    let results = [
        job.set("bindto", "core"),
        job.set("wdir", "/"),
        job.set_for_program(0, "grace", "1"),
        job.set_for_program(1, "wdir", "/"),
    ];
    assert_eq!(
        results.map(|result| result.unwrap_err().to_string()),
        [
            "there is no option 'bindto'; did you mean 'bind-to'?",
            "wdir is for one program",
            "grace is for the whole job",
            "there is no program 1"
        ]
    );
}

#[test]
fn arguments_for_ssh_may_come_before_its_program() {
    let mut job = job();
    job.set("ssh-arg", "a b").unwrap();
    job.set("ssh", "login -p 22").unwrap();
    job.set("ssh-args", "-o 'c d'").unwrap();
    assert_eq!(job.remote.ssh, ["login", "-p", "22", "a b", "-o", "c d"]);
}
