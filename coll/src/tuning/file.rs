//! Reading and writing the TOML files that hold measurements: the tuning table, and that of
//! `--accelerate=tune`.

use std::fs;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::io::Read;
use std::path::{Path, PathBuf};

use prun_transport::settings::{Setting, Settings};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const LARGEST_FILE: u64 = 4 << 20;

/// The file that a setting stands for, and whether the user named it. `auto` is the file `name`
/// among the user's configuration.
pub fn path(settings: &Settings, setting: &Setting, name: &str) -> Option<(PathBuf, bool)> {
    let folder = |name| {
        Some(PathBuf::from(
            settings.variable(name).filter(|it| !it.is_empty())?,
        ))
    };
    match &*settings.get(setting).text {
        "none" => None,
        "auto" | "" => {
            let config =
                folder("XDG_CONFIG_HOME").or_else(|| Some(folder("HOME")?.join(".config")))?;
            Some((config.join("prun").join(name), false))
        }
        path => Some((path.into(), true)),
    }
}

/// A file that the user has named must exist.
pub fn check_named(path: &Path, is_named: bool) -> Result<()> {
    match is_named && !path.exists() {
        true => Err(Error::setting(format!(
            "{}: there is no such file",
            path.display()
        ))),
        false => Ok(()),
    }
}

/// The first processor's model; Arm gives only its part number.
pub fn cpu_model() -> String {
    let mut text = String::new();
    // The kernel writes the file as it is read, which is slow on a large machine.
    let _ =
        fs::File::open("/proc/cpuinfo").and_then(|file| file.take(2048).read_to_string(&mut text));
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let model = fields.find(|(key, _)| matches!(key.trim(), "model name" | "CPU part" | "cpu"));
    model
        .map_or(std::env::consts::ARCH, |(_, value)| value.trim())
        .into()
}

/// The text of a file.
#[derive(Clone, Copy)]
pub struct Text<'a>(pub &'a str);

impl Text<'_> {
    /// A message about the line that holds the byte at `offset`.
    pub fn at(self, offset: usize, problem: &str) -> String {
        let before = self.0.bytes().take(offset);
        let line = before.filter(|&byte| byte == b'\n').count() + 1;
        format!("line {line}: {}", problem.trim().replace('\n', "; "))
    }

    /// The contents, if the file says that it has this version.
    pub fn parse<T: DeserializeOwned>(self, wanted: u32) -> Result<T, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let located = |error: toml::de::Error| {
            self.at(error.span().map_or(0, |span| span.start), error.message())
        };
        let Versioned { version } = toml::from_str(self.0).map_err(located)?;
        if version != wanted {
            return Err(format!(
                "it has version {version}, and this prun reads version {wanted}"
            ));
        }
        toml::from_str(self.0).map_err(located)
    }
}

/// Reads a file of at most 4 MiB, in UTF-8 or UTF-16. One that does not exist gives the default.
pub fn read<T: Default>(path: &Path, parse: impl FnOnce(Text) -> Result<T, String>) -> Result<T> {
    let bytes = match fs::metadata(path) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(T::default()),
        Ok(found) if !found.is_file() => Err("it is not a file".into()),
        Ok(found) if found.len() > LARGEST_FILE => Err("it is larger than 4 MiB".into()),
        _ => fs::read(path).map_err(|error| error.to_string()),
    };
    bytes
        .and_then(|bytes| parse(Text(&encoding_rs::UTF_8.decode(&bytes).0)))
        .map_err(|problem| Error::setting(format!("{}: {problem}", path.display())))
}

/// Writes a file in one step, so that a job that starts meanwhile sees the old or the new.
pub fn write(path: &Path, contents: &impl Serialize) -> Result<()> {
    let text = toml::to_string(contents).map_err(Error::other)?;
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let draft = target.with_extension(format!("{}.new", std::process::id()));
    let written = fs::create_dir_all(target.parent().unwrap_or(Path::new("")))
        .and_then(|()| fs::write(&draft, text))
        .and_then(|()| fs::rename(&draft, &target));
    written.map_err(|error| {
        let _ = fs::remove_file(&draft);
        Error::other(format!("cannot write {}: {error}", path.display()))
    })
}
