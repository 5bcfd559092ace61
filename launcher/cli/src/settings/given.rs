//! One value of one setting, and where it came from.

use super::values;
use crate::error::{Error, Result};
use crate::options::Id;
use crate::words::quote;
use prun::binding::{self, text::TextFile};
use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::str::FromStr;

#[derive(Clone, Debug)]
pub(crate) struct Given {
    pub(crate) id: Id,
    /// `yes` for a flag, and `NAME=VALUE` for a pair.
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
    /// Far above any file of settings, and small enough to parse at once.
    const MOST_BYTES: usize = 8 << 20;

    pub(crate) fn read(path: &Path) -> Result<Rc<Self>> {
        let contents = TextFile::read(path)?;
        if contents.text().len() > Self::MOST_BYTES {
            let (path, limit) = (path.display(), Self::MOST_BYTES >> 20);
            return Err(Error::usage(format!(
                "{path}: is larger than the limit of {limit} MiB"
            )));
        }
        Ok(Rc::new(Self {
            path: path.to_owned(),
            contents,
        }))
    }

    pub(crate) fn error(&self, span: Range<usize>, message: impl Into<String>) -> Error {
        self.contents.error_at(span, message).into()
    }

    /// A value that was parsed from this part of the file, with the bytes that the file has.
    pub(crate) fn exact(&self, span: Range<usize>, value: &str) -> Result<OsString> {
        Ok(self.contents.exact(span, value)?)
    }

    /// Each line, and the byte at which it starts. Where files were joined, a line may follow a
    /// byte-order mark.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (usize, &str)> {
        self.contents.text().split('\n').scan(0, |next, line| {
            let bare = line.trim_start_matches('\u{feff}');
            *next += line.len() + 1;
            Some((*next - 1 - bare.len(), bare))
        })
    }
}

impl Origin {
    pub(crate) fn gives(&self, id: Id, value: impl Into<OsString>) -> Given {
        Given {
            id,
            value: value.into(),
            origin: self.clone(),
        }
    }

    /// The same place, under the name of an MCA key or a variable that is set there.
    pub(crate) fn renamed(&self, name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            place: self.place.clone(),
        }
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
    /// Whether it stands on the command line.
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

    pub(crate) fn text(&self) -> Result<&str> {
        self.value
            .to_str()
            .ok_or_else(|| self.error("this is not UTF-8 text"))
    }

    /// Reads the value with one of the functions in [`values`].
    pub(crate) fn read<T>(&self, read: impl FnOnce(&str) -> values::Parsed<T>) -> Result<T> {
        read(self.text()?.trim()).map_err(|why| self.error(why))
    }

    /// Reads a policy or a host list.
    pub(crate) fn parse<T: FromStr<Err = binding::Error>>(&self) -> Result<T> {
        self.text()?.parse().map_err(|why| self.error(why))
    }

    /// The value as a file on this host.
    pub(crate) fn path(&self) -> Result<PathBuf> {
        if self.value.is_empty() {
            return Err(self.error("expected a path"));
        }
        Ok(values::path(&self.value))
    }
}
