//! Gets the layer for MPI programs, `libprun_mpi.so`, into every rank.
//!
//! A job hangs if some of its ranks have the layer and others lack it, and the loader only warns of
//! a file that it cannot preload. So each host checks the file before its first rank starts, and
//! hosts that lack this very file use a copy that travels as a preloaded program does.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::variables::Table;
use crate::wire::launch::{Layer, LayerMode};
use crate::{Accelerate, Job};

const LIBRARY: &str = "libprun_mpi.so";
/// These tell the layer its mode. They are also the options' variables, so a job inside a rank does
/// alike.
const MODE: &str = "PRUN_ACCELERATE";
const PROFILE: &str = "PRUN_MPI_PROFILE";
const PRELOAD: &str = "LD_PRELOAD";
/// What parts the entries of `LD_PRELOAD`. There is no way to quote them.
const SEPARATORS: &[u8] = b": ";

/// Why ranks cannot be given the layer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LayerError {
    #[error(
        "cannot load the library for --accelerate and --mpi-profile: {LIBRARY} is neither in {0} nor in {1}; `make install` installs it, and `cargo install` does not"
    )]
    Missing(PathBuf, PathBuf),
    #[error("cannot load {0}, the library for --accelerate and --mpi-profile: {reason}", reason = crate::sys::reason(.1))]
    Unreadable(PathBuf, std::io::Error),
    #[error(
        "cannot load {0}, the library for --accelerate and --mpi-profile: it is not a library; install it again"
    )]
    NotElf(PathBuf),
    #[error(
        "cannot load {0}, the library for --accelerate and --mpi-profile: LD_PRELOAD cannot name a path with a space or a colon"
    )]
    Unnameable(PathBuf),
}

impl Accelerate {
    fn word(self) -> &'static str {
        match self {
            Self::No => "no",
            Self::Yes => "yes",
            Self::Report => "report",
            Self::Verify => "verify",
            Self::Tune => "tune",
        }
    }
}

impl LayerMode {
    pub(crate) fn of(job: &Job) -> Self {
        Self {
            accelerate: job.accelerate,
            profile: job.mpi_profile,
        }
    }
}

impl Layer {
    /// Finds the layer of the binary `prun`: beside it, or in `lib/prun` beside its folder.
    pub(crate) fn find(mode: LayerMode, prun: &Path) -> Result<Option<Self>, LayerError> {
        if mode == LayerMode::default() {
            return Ok(None);
        }
        let prun = prun.canonicalize().unwrap_or_else(|_| prun.into());
        let folder = prun.parent().unwrap_or(&prun);
        let installed = folder.parent().unwrap_or(folder).join("lib/prun");
        let mut places = [folder, &installed].into_iter().map(|it| it.join(LIBRARY));
        let path = places.find(|path| path.is_file());
        let path = path.ok_or_else(|| LayerError::Missing(folder.into(), installed.clone()))?;
        let copy = None;
        Ok(Some(Self { mode, path, copy }))
    }

    /// The same layer from another file, if the loader can take that.
    pub(crate) fn at(&self, path: PathBuf) -> Result<Self, LayerError> {
        let mut magic = [0; 4];
        match std::fs::File::open(&path).and_then(|mut file| file.read_exact(&mut magic)) {
            Err(error) => return Err(LayerError::Unreadable(path, error)),
            Ok(()) if magic != *b"\x7fELF" => return Err(LayerError::NotElf(path)),
            Ok(()) if !is_nameable(&path) => return Err(LayerError::Unnameable(path)),
            Ok(()) => {}
        }
        Ok(Self {
            path,
            ..self.clone()
        })
    }
}

/// Whether `LD_PRELOAD` can hold the path.
pub(crate) fn is_nameable(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    !bytes.iter().any(|byte| SEPARATORS.contains(byte))
}

/// The variables that give a rank this layer or none, given those that it would have otherwise.
///
/// The layer comes after the user's own entries: a sanitiser must be first, and a profiler then
/// still sees every call. An enclosing job's layer is dropped, since other hosts may lack its path.
pub(crate) fn variables(layer: Option<&Layer>, given: &Table) -> Table {
    if layer.is_none() && !given.contains_key(OsStr::new(MODE)) {
        return Table::new();
    }
    let listed = given.get(OsStr::new(PRELOAD));
    let entries = listed
        .map_or(&[][..], |list| list.as_bytes())
        .split(|byte| SEPARATORS.contains(byte))
        .map(OsStr::from_bytes)
        .filter(|entry| !entry.is_empty() && !Path::new(entry).ends_with(LIBRARY));
    let entries: Vec<_> = entries
        .chain(layer.map(|layer| layer.path.as_os_str()))
        .collect();
    let mode = layer.map(|layer| layer.mode).unwrap_or_default();
    let mut table = Table::from([(MODE.into(), OsString::from(mode.accelerate.word()))]);
    if mode.profile || given.contains_key(OsStr::new(PROFILE)) {
        let word = if mode.profile { "yes" } else { "no" };
        table.insert(PROFILE.into(), word.into());
    }
    if listed.is_some() || layer.is_some() {
        table.insert(PRELOAD.into(), entries.join(OsStr::new(":")));
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_libraries_stay_first_and_an_enclosing_jobs_layer_goes() {
        let table = |pairs: &[(&str, &str)]| -> Table {
            pairs.iter().map(|&(a, b)| (a.into(), b.into())).collect()
        };
        let layer = Layer {
            mode: LayerMode {
                accelerate: Accelerate::Report,
                profile: false,
            },
            path: "/new/libprun_mpi.so".into(),
            copy: None,
        };
        let given = table(&[(PRELOAD, "a.so /old/libprun_mpi.so:b.so"), (MODE, "yes")]);
        assert_eq!(
            variables(Some(&layer), &given),
            table(&[(PRELOAD, "a.so:b.so:/new/libprun_mpi.so"), (MODE, "report")])
        );
        assert_eq!(
            variables(None, &given),
            table(&[(PRELOAD, "a.so:b.so"), (MODE, "no")])
        );
        assert!(variables(None, &table(&[(PRELOAD, "a.so")])).is_empty());
    }
}
