//! A setting: one value of one option, and where it was written.

use crate::error::{Error, Result};
use crate::options::{Id, Translation};
use crate::quoting::quote;
use prun::binding::text::TextFile;
use prun::options::{Value, ValueError};
use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

#[derive(Clone, Debug)]
pub(crate) struct Setting {
    pub(crate) id: Id,
    /// The value, which is `yes` for a flag and `NAME=VALUE` for a pair.
    pub(crate) value: OsString,
    pub(crate) origin: Origin,
}

/// Where a value was written.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    /// The option, variable or key, as it was typed.
    pub(crate) name: String,
    pub(crate) location: Location,
}

#[derive(Clone, Debug)]
pub(crate) enum Location {
    CommandLine,
    Environment,
    File(Rc<SettingsFile>, Range<usize>),
}

/// A file of settings.
#[derive(Debug)]
pub(crate) struct SettingsFile {
    pub(crate) path: PathBuf,
    pub(crate) contents: TextFile,
}

impl SettingsFile {
    /// This is far above any file of settings, and small enough to parse at once.
    const MAX_BYTES: usize = 8 << 20;

    pub(crate) fn read(path: &Path) -> Result<Rc<Self>> {
        let contents = TextFile::read(path)?;
        if contents.text().len() > Self::MAX_BYTES {
            let (path, limit) = (path.display(), Self::MAX_BYTES >> 20);
            let message = format!("{path}: is larger than the limit of {limit} MiB");
            return Err(Error::usage(message));
        }
        let path = path.to_owned();
        Ok(Rc::new(Self { path, contents }))
    }

    pub(crate) fn error(&self, span: Range<usize>, message: impl Into<String>) -> Error {
        self.contents.error_at(span, message).into()
    }

    /// Restores the file's own bytes in a value that was parsed from this part of it.
    pub(crate) fn exact(&self, span: Range<usize>, value: &str) -> Result<OsString> {
        Ok(self.contents.exact(span, value)?)
    }

    /// Lists each line with the byte at which it starts. Where files were joined, a line may follow
    /// a byte-order mark.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (usize, &str)> {
        self.contents.text().split('\n').scan(0, |next, line| {
            let bare = line.trim_start_matches('\u{feff}');
            *next += line.len() + 1;
            Some((*next - 1 - bare.len(), bare))
        })
    }
}

impl Origin {
    pub(crate) fn new(name: impl Into<String>, location: Location) -> Self {
        let name = name.into();
        Self { name, location }
    }

    pub(crate) fn with_value(&self, id: Id, value: impl Into<OsString>) -> Setting {
        let (value, origin) = (value.into(), self.clone());
        Setting { id, value, origin }
    }

    pub(crate) fn translated(&self, translation: &Translation) -> Vec<Setting> {
        let settings = translation.settings.iter();
        settings
            .map(|(id, value)| self.with_value(*id, value))
            .collect()
    }

    /// Returns the same location under the name of an MCA key or a variable that is set there.
    pub(crate) fn renamed(&self, name: impl Into<String>) -> Self {
        Self::new(name, self.location.clone())
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.location {
            Location::File(file, _) => write!(f, "{} in {}", self.name, file.path.display()),
            _ => f.write_str(&self.name),
        }
    }
}

impl Setting {
    pub(crate) fn is_on_command_line(&self) -> bool {
        matches!(self.origin.location, Location::CommandLine)
    }

    /// Says what is wrong with the value, and where it stands.
    pub(crate) fn error(&self, message: impl std::fmt::Display) -> Error {
        let (name, value) = (&self.origin.name, quote(&self.value));
        let value = match value.char_indices().nth(60) {
            Some((cut, _)) => format!("{}...", &value[..cut]),
            None => value,
        };
        match &self.origin.location {
            Location::CommandLine => Error::usage(format!("{name} {value}: {message}")),
            Location::Environment => Error::usage(format!("{name}={value}: {message}")),
            Location::File(file, span) => file.error(span.clone(), format!("{name}: {message}")),
        }
    }

    /// Parses the value, and says in an error where it was written.
    pub(crate) fn read<'a, T>(
        &'a self,
        parse: impl FnOnce(Value<'a>) -> Result<T, ValueError>,
    ) -> Result<T> {
        parse(Value(&self.value)).map_err(|why| self.error(why))
    }

    pub(crate) fn path(&self) -> Result<PathBuf> {
        self.read(Value::path)
    }
}
