//! Recognises a command line that was written for torchrun, and reads its `PET_*` variables.

use super::Environment;
use crate::command_line::CommandLine;
use crate::options::{Group, Id, OPTIONS};
use crate::setting::{Location, Origin, Setting};
use nix::unistd::{AccessFlags, access};
use prun::options::Value;
use std::io::Read;
use std::path::Path;

/// An option that only torchrun has decides it. Without one, the program must be a Python script
/// that no option of prun's places, and there must be some sign that it is not meant to fill the slots.
pub(super) fn is_one(line: &CommandLine, environment: &Environment) -> bool {
    let own = line.programs.iter().flat_map(|program| &program.settings);
    let ids = Vec::from_iter(line.job.iter().chain(own).map(|setting| setting.id));
    if ids.iter().any(|id| id.spec().group == Group::Torchrun) {
        return true;
    }
    let [program] = &line.programs[..] else {
        return false;
    };
    let places = |&id: &Id| {
        id != Id::Nnodes && matches!(id.spec().group, Group::Hosts | Group::Placement)
            || [Id::Pool, Id::PoolName].contains(&id)
    };
    let script = Path::new(&program.command[0]);
    // An exec agent may be the script's interpreter.
    if ids.iter().any(places) || ids.contains(&Id::ExecAgent) {
        return false;
    }
    let variables = variables(environment);
    let names_program = |it: &Setting| {
        [Id::Module, Id::NoPython].contains(&it.id) && matches!(Value(&it.value).flag(), Ok(true))
    };
    let is_plain_file = || script.is_file() && access(script, AccessFlags::X_OK).is_err();
    match is_python(script) {
        true if !variables.is_empty() => true,
        true => !ids.contains(&Id::Torch) && (ids.contains(&Id::Nnodes) || is_plain_file()),
        false => variables.iter().any(names_program),
    }
}

pub(super) fn variables(environment: &Environment) -> Vec<Setting> {
    let rows = OPTIONS.iter().filter(|row| row.is_torchruns());
    let names = rows.flat_map(|row| row.variables.iter().map(|&name| (row.id, name)));
    let setting = |(id, name)| {
        let value = environment.get(name).filter(|value| !value.is_empty())?;
        Some(Origin::new(name, Location::Environment).with_value(id, value))
    };
    names.filter_map(setting).collect()
}

pub(crate) fn is_python(script: &Path) -> bool {
    script.extension().is_some_and(|ending| ending == "py")
}

/// Whether the kernel can run a script, because it may be executed and names its interpreter.
pub(crate) fn runs_by_itself(script: &Path) -> bool {
    let mut start = [0; 2];
    script.is_file()
        && access(script, AccessFlags::X_OK).is_ok()
        && std::fs::File::open(script)
            .and_then(|mut it| it.read_exact(&mut start))
            .is_ok()
        && start == *b"#!"
}
