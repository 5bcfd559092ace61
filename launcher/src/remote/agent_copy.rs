//! This agent's own binary and libraries, for hosts that lack them.

use std::io;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::wire::link::Shared;

/// The C library's parts work only with the host's own loader.
const C_LIBRARY: &[&str] = &[
    "ld-*",
    "ld64.*",
    "libc.*",
    "libdl.*",
    "libm.*",
    "libpthread.*",
    "librt.*",
    "libutil.*",
];

pub(super) struct BundledFile {
    pub(super) name: String,
    pub(super) bytes: Shared,
    pub(super) sha256: String,
}

pub(super) struct Bundle {
    /// The binary comes first.
    pub(super) files: Vec<BundledFile>,
}

impl Bundle {
    pub(super) fn read() -> io::Result<Self> {
        let mut files = vec![read("prun", "/proc/self/exe".as_ref())?];
        for path in crate::sys::loaded_libraries() {
            if let Some(name) = path.file_name().and_then(|name| name.to_str())
                && !crate::variables::matches_any(C_LIBRARY, name.as_ref())
            {
                files.push(read(name, &path)?);
            }
        }
        Ok(Self { files })
    }
}

fn read(name: &str, path: &Path) -> io::Result<BundledFile> {
    let bytes = std::fs::read(path)
        .map_err(|error| io::Error::other(format!("cannot read {}: {error}", path.display())))?;
    Ok(BundledFile {
        name: name.into(),
        sha256: format!("{:x}", Sha256::digest(&bytes)),
        bytes: Arc::new(bytes),
    })
}

/// Refuses a host whose `uname -m` differs from ours.
pub(super) fn check_machine(theirs: &str) -> io::Result<()> {
    let ours = nix::sys::utsname::uname()?;
    if ours.machine() == theirs {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "its architecture is {theirs}, and this prun is built for {}",
        ours.machine().display()
    )))
}
