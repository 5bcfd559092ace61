//! Lets ranks start before libpmix is loaded, so that jobs which never speak PMIx do not pay for it.
//!
//! The ranks' variables are written here, as `PMIx_server_setup_fork` would write them.

use std::path::{Path, PathBuf};

use super::{Shortcut, Version};
use crate::Variable;
use crate::job::Job;
use crate::pmix::SONAME;

/// Clients of each era look for the server under another name.
const URI_SUFFIXES: [&str; 5] = ["41", "4", "3", "21", "2"];
/// libpmix sets this itself if it starts before the ranks.
pub(crate) const BUFFER_TYPE: (&str, &str) =
    ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC");

/// Finds the chosen libpmix or the system's, if its file name shows that it can start late. The
/// path is not the link's target, which an upgrade may rename while the job runs.
pub(crate) fn find_library(chosen: Option<&Path>) -> Option<(PathBuf, Version)> {
    let path = chosen.map(PathBuf::from).or_else(|| {
        let search = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let system = [&multiarch, "/usr/lib64", "/usr/lib"].map(PathBuf::from);
        let folders = std::env::split_paths(&search).filter(|folder| folder.is_absolute());
        let mut files = folders.chain(system).map(|folder| folder.join(SONAME));
        files.find(|file| file.exists())
    })?;
    let version = Version::of_file(&path)?;
    Some((path, version)).filter(|_| version.allows(Shortcut::LateStart))
}

/// Returns the variables that lead all of a job's ranks to the server. Without any libpmix these
/// still bring an Open MPI rank to us, where it would otherwise run as a job of one.
pub(crate) fn variables(job: &Job, folder: &Path, uri: &str) -> Vec<Variable> {
    let mut variables = vec![
        Variable::forced("PMIX_NAMESPACE", &job.spec.name),
        Variable::forced("PMIX_HOSTNAME", job.hostname()),
        Variable::forced("PMIX_SERVER_TMPDIR", folder),
        Variable::forced("PMIX_SYSTEM_TMPDIR", folder),
        Variable::forced("PMIX_SECURITY_MODE", "native"),
    ];
    variables
        .extend(URI_SUFFIXES.map(|era| Variable::forced(format!("PMIX_SERVER_URI{era}"), uri)));
    variables
}
