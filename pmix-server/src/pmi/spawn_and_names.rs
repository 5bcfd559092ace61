//! Translates PMI's spawn and name service into requests to the host.

#![forbid(unsafe_code)]

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::wire::{self, Response};
use crate::request::TEXT_VALUE;
use crate::{Answer, DataRange, Persistence, Refusal, Request, Spawn, SpawnProgram};

/// The outcome of translating a client's command.
pub(super) enum Translation {
    Ask(Request),
    /// PMI-1 sends a command for each program of a spawn, and expects one answer after the last.
    Incomplete,
    Refuse(Refusal),
}

/// `spawn` holds the programs that the client has sent so far.
pub(super) fn translate(request: &wire::Request, spawn: &mut Spawn) -> Translation {
    let command = request.command();
    let name = request.get("service").or(request.get("name")).map(text);
    let verb = command.strip_suffix(b"_name");
    let verb = verb.or(command.strip_prefix(b"name-")).unwrap_or(command);
    Translation::Ask(match (verb, name, request.get("port")) {
        (b"spawn", ..) => {
            add_programs(request, spawn);
            if request.number::<u32>("spawnssofar") < request.number("totspawns") {
                return Translation::Incomplete;
            }
            let mut spawn = std::mem::take(spawn);
            let is_valid = |one: &SpawnProgram| !one.program.is_empty() && one.ranks > Some(0);
            if spawn.programs.is_empty() || !spawn.programs.iter().all(is_valid) {
                return Translation::Refuse(Refusal::Invalid);
            }
            spawn.awaited = !spawn.inherited.is_empty();
            Request::Spawn(spawn)
        }
        (b"publish", Some(name), Some(port)) => Request::Publish {
            entries: vec![(name, [&[TEXT_VALUE], port].concat())],
            data_range: DataRange::All,
            persistence: Persistence::All,
        },
        (b"lookup", Some(name), _) => Request::Lookup {
            keys: vec![name],
            at_least: 0,
            timeout: None,
        },
        (b"unpublish", Some(name), _) => Request::Unpublish(vec![name]),
        (b"publish" | b"lookup" | b"unpublish", ..) => {
            return Translation::Refuse(Refusal::Invalid);
        }
        _ => return Translation::Refuse(Refusal::Unsupported),
    })
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// Both versions number their lists' fields, and send each list in order.
fn add_programs(request: &wire::Request, spawn: &mut Spawn) {
    let (mut key, mut ranks) = (&[][..], None);
    let mut programs: Vec<SpawnProgram> = Vec::new();
    for (field, value) in request.fields() {
        let digits = field.iter().rev().take_while(|byte| byte.is_ascii_digit());
        let owned = || OsString::from_vec(value.into());
        match (&field[..field.len() - digits.count()], programs.last_mut()) {
            (b"execname" | b"subcmd", _) => programs.push(SpawnProgram {
                program: owned(),
                ranks,
                ..SpawnProgram::default()
            }),
            (b"nprocs" | b"maxprocs", program) => {
                let count = text(value).trim().parse().ok();
                *program.map_or(&mut ranks, |program| &mut program.ranks) = count;
            }
            (b"arg" | b"argv", Some(program)) => program.args.push(owned()),
            (b"preput_key_" | b"ppkey" | b"info_key_" | b"infokey", _) => key = value,
            // Older clients repeat these for each program.
            (b"preput_val_" | b"ppval", _) if spawn.programs.is_empty() => {
                spawn.inherited.push((key.into(), value.into()))
            }
            (b"info_val_" | b"infoval", Some(program)) => program.hints.push((text(key), owned())),
            _ => {}
        }
    }
    spawn.programs.append(&mut programs);
}

pub(super) fn refuse(response: Response, refusal: Refusal) -> Vec<u8> {
    response.failure(match refusal {
        Refusal::Unsupported => "not_supported",
        Refusal::Invalid => "invalid_request",
        Refusal::NotFound => "service_not_found",
        Refusal::Duplicate => "key_already_present",
        Refusal::Timeout => "timed_out",
        Refusal::Full => "no_room",
        Refusal::Failed => "failed",
    })
}

pub(super) fn respond(response: Response, answer: Answer) -> Vec<u8> {
    match answer {
        Answer::Done => response.success(),
        Answer::Spawned(job) => response.field("jobid", job).success(),
        Answer::Found(found) => match found.first().map(|found| &found.value[..]) {
            Some([TEXT_VALUE, port @ ..]) => response.port(port),
            _ => refuse(response, Refusal::NotFound),
        },
        Answer::Refused(refusal) => refuse(response, refusal),
    }
}
