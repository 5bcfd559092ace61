//! Puts Python before a script, as torchrun does.

use crate::command_line::Program;
use crate::error::Result;
use crate::options::Id;
use crate::sources::Settings;
use crate::sources::torchrun_line::{is_python, runs_by_itself};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Returns the words that go before a program's own, which are none outside PyTorch's jobs.
pub(crate) fn interpreter(settings: &Settings, program: &Program) -> Result<Vec<OsString>> {
    let is_script = settings.is_on(Id::RunPath)?;
    let is_module = settings.is_on(Id::Module)? && !is_script;
    let is_program = settings.is_on(Id::NoPython)? && !is_script;
    if let Some(setting) = settings
        .get(Id::NoPython)
        .filter(|_| is_program && is_module)
    {
        let message = format!("{} and -m contradict each other; drop one", setting.origin);
        return Err(crate::Error::usage(message));
    }
    // With `--torch` the program may be any, whatever further options come from torchrun.
    let is_wanted = match settings.is_torchrun && !settings.is_typed(Id::Torch) {
        _ if is_program => false,
        true => true,
        false => {
            is_script || is_module || settings.is_on(Id::Torch)? && needs_python(settings, program)
        }
    };
    if !is_wanted {
        return Ok(Vec::new());
    }
    if let Some(setting) = settings.get(Id::PreloadBinary)
        && settings.is_on(Id::PreloadBinary)?
    {
        let message = format!(
            "{} would copy the Python interpreter and not your script; use --preload-files",
            setting.origin
        );
        return Err(crate::Error::usage(message));
    }
    let words = [python(settings), "-u".into()].into_iter();
    Ok(words.chain(is_module.then(|| "-m".into())).collect())
}

/// Says whether the program is a Python script that is found nowhere in a form that can run, and
/// has no exec agent, which may be its interpreter.
fn needs_python(settings: &Settings, program: &Program) -> bool {
    if settings.get(Id::ExecAgent).is_some() {
        return false;
    }
    let script = Path::new(&program.command[0]);
    let folder = (program.get(Id::Wdir))
        .or(settings.get(Id::Wdir))
        .or(settings.get(Id::GlobalWdir));
    let folder = folder.map_or(Path::new("."), |setting| setting.value.as_ref());
    let lists = settings.all(Id::Path).iter().map(|setting| &*setting.value);
    let lists = lists.chain(settings.environment.get("PATH"));
    let searched = lists.flat_map(std::env::split_paths);
    let searched = searched.filter(|_| script.components().count() == 1);
    let mut folders = searched.chain([folder.to_owned()]);
    is_python(script) && !folders.any(|folder| runs_by_itself(&folder.join(script)))
}

/// torchrun runs the Python that it was installed for. So does a prun that lies beside torchrun and
/// is called by its path, in an environment that was not activated.
fn python(settings: &Settings) -> OsString {
    let environment = &settings.environment;
    let named = environment
        .get("PYTHON_EXEC")
        .filter(|name| !name.is_empty());
    let beside = || {
        let folder = PathBuf::from(std::env::current_exe().ok()?.parent()?);
        let mut path = environment
            .get("PATH")
            .into_iter()
            .flat_map(std::env::split_paths);
        let python = folder.join("python3");
        let is_meant = folder.join("torchrun").exists() && python.exists();
        (is_meant && !path.any(|it| it.canonicalize().is_ok_and(|it| it == folder)))
            .then(|| python.into())
    };
    named
        .map(Into::into)
        .or_else(beside)
        .unwrap_or("python3".into())
}
