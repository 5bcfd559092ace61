//! Lets ranks start before libpmix is loaded, so that jobs which never speak PMIx do not pay for it.
//!
//! The ranks' variables are written here, as `PMIx_server_setup_fork` would write them. They are
//! those of libpmix 4.2, which the clients of every later release still read.

use std::path::Path;

use crate::Variable;
use crate::job::Job;

/// Clients and tools are told this version before the true one is known.
pub(crate) const OLDEST_VERSION: &str = "4.0.0";
/// Clients of each era look for the server under another name.
const URI_SUFFIXES: [&str; 5] = ["41", "4", "3", "21", "2"];
/// libpmix sets these itself if it starts before the ranks. The version is the oldest that may
/// serve. Without one, a client of PMIx 3 assumes 3.0, and then misses the data of other jobs.
pub(crate) const IN_LIBPMIX_STEAD: [(&str, &str); 2] = [
    ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC"),
    ("PMIX_VERSION", OLDEST_VERSION),
];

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
