//! A setting: one value of one option, and where it was written.

use crate::error::{Error, Result};
use crate::options::{Id, Translation};
use crate::words::quote;
use prun::binding::text::TextFile;
use prun::options::{Value, ValueError};
use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

#[derive(Clone, Debug)]
pub(crate) struct Given {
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
    pub(crate) place: Place,
}

#[derive(Clone, Debug)]
pub(crate) enum Place {
    CommandLine,
    Environment,
    File(Rc<File>, Range<usize>),
}

/// A file of settings.
#[derive(Debug)]
pub(crate) struct File {
    pub(crate) path: PathBuf,
    pub(crate) contents: TextFile,
}

impl File {
    /// This is far above any file of settings, and small enough to parse at once.
    const MOST_BYTES: usize = 8 << 20;

    pub(crate) fn read(path: &Path) -> Result<Rc<Self>> {
        let contents = TextFile::read(path)?;
        if contents.text().len() > Self::MOST_BYTES {
            let (path, limit) = (path.display(), Self::MOST_BYTES >> 20);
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
    pub(crate) fn new(name: impl Into<String>, place: Place) -> Self {
        let name = name.into();
        Self { name, place }
    }

    pub(crate) fn gives(&self, id: Id, value: impl Into<OsString>) -> Given {
        let (value, origin) = (value.into(), self.clone());
        Given { id, value, origin }
    }

    pub(crate) fn translated(&self, translation: &Translation) -> Vec<Given> {
        let settings = translation.settings.iter();
        settings.map(|(id, value)| self.gives(*id, value)).collect()
    }

    /// Returns the same location under the name of an MCA key or a variable that is set there.
    pub(crate) fn renamed(&self, name: impl Into<String>) -> Self {
        Self::new(name, self.place.clone())
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.place {
            Place::File(file, _) => write!(f, "{} in {}", self.name, file.path.display()),
            _ => f.write_str(&self.name),
        }
    }
}

impl Given {
    pub(crate) fn is_typed(&self) -> bool {
        matches!(self.origin.place, Place::CommandLine)
    }

    /// Says what is wrong with the value, and where it stands.
    pub(crate) fn error(&self, message: impl std::fmt::Display) -> Error {
        let (name, value) = (&self.origin.name, quote(&self.value));
        let value = match value.char_indices().nth(60) {
            Some((cut, _)) => format!("{}...", &value[..cut]),
            None => value,
        };
        match &self.origin.place {
            Place::CommandLine => Error::usage(format!("{name} {value}: {message}")),
            Place::Environment => Error::usage(format!("{name}={value}: {message}")),
            Place::File(file, span) => file.error(span.clone(), format!("{name}: {message}")),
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
