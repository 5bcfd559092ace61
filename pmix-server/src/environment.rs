//! The variables by which each MPI library finds the server and learns about its job.

use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::path::Path;

use crate::job::{Job, digest};
use crate::{Config, joined};

/// Variables that only inform are left out beyond this, lest they crowd out the rank's arguments.
const MAX_INFORMATIVE: usize = 4096;

/// An environment variable for a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// Its name.
    pub name: String,
    /// Its value.
    pub value: OsString,
    /// Whether wire-up depends on it. If not, it is a default that the user's own value overrides.
    pub forced: bool,
}

impl Variable {
    pub(crate) fn forced(name: impl Into<String>, value: impl Into<OsString>) -> Self {
        Self {
            name: name.into(),
            value: value.into(),
            forced: true,
        }
    }

    fn number(name: &str, value: impl ToString) -> Self {
        Self::forced(name, value.to_string())
    }

    fn default(name: &str, value: impl Into<OsString>) -> Self {
        Self {
            forced: false,
            ..Self::forced(name, value)
        }
    }

    fn informative(name: &str, value: impl Into<OsString>) -> Option<Self> {
        Some(Self::forced(name, value)).filter(|variable| variable.value.len() <= MAX_INFORMATIVE)
    }
}

/// What a node's ranks need to reach a running server, but for libpmix's own variables.
pub(crate) fn for_server(job: &Job, config: &Config, pmi: SocketAddr) -> Vec<Variable> {
    let fabric_key = digest(crate::namespace::family(&job.spec.name).bytes()) as u64;
    let mut variables = vec![
        // A port and not `PMI_FD`, which a wrapper such as Python's `subprocess` would close.
        Variable::number("PMI_PORT", pmi),
        Variable::forced("OMPI_FILE_LOCATION", &config.temp_dir),
        // PSM2 and libfabric keep jobs apart by this key, so spawned jobs share their parent's.
        Variable::default(
            "OMPI_MCA_orte_precondition_transports",
            format!("{fabric_key:016x}-{:016x}", !fabric_key),
        ),
    ];
    variables.extend(SHARED_MEMORY_FOLDERS.map(|name| Variable::default(name, &config.shm_dir)));
    variables
}

/// Intel MPI cannot resolve `PMI_PORT` on a host whose only IPv4 address is 127.0.0.1, since it
/// passes `AI_ADDRCONFIG`. There it is pointed to PMIx, unless the user chose a library.
pub(crate) fn without_a_network(job: &Job, config: &Config) -> Vec<Variable> {
    if job.spec.setting("I_MPI_PMI_LIBRARY").is_some() {
        return Vec::new();
    }
    let library = config
        .libpmix
        .as_deref()
        .unwrap_or(Path::new(crate::pmix::SONAME));
    vec![
        Variable::default("I_MPI_PMI", "pmix"),
        Variable::default("I_MPI_PMI_LIBRARY", library),
    ]
}

/// What all of a node's ranks are told about their job.
pub(crate) fn for_node(job: &Job) -> Vec<Variable> {
    let spec = &job.spec;
    let mut variables = vec![
        Variable::number("PMI_SIZE", job.size()),
        Variable::number("MPI_LOCALNRANKS", job.local.len()),
        Variable::forced("PMI_HOSTNAME", job.hostname()),
        // MPICH 5 refuses to choose when it is offered both PMI and PMIx.
        Variable::default("MPIR_CVAR_PMI_VERSION", "1"),
        // In a Slurm job Intel MPI would guess the ranks' nodes from Slurm's variables. It misreads
        // a process mapping that repeats, so with one of those its ranks compare host names.
        Variable::default(
            "I_MPI_NODEMAP_ALGORITHM",
            if spec.ranks.is_few_runs() {
                "pmi_process_mapping"
            } else {
                "pmi_alltoall"
            },
        ),
        // Otherwise Open MPI 4 takes each rank for a job of one.
        Variable::forced("OMPI_MCA_schizo", "^orte"),
        Variable::number("OMPI_MCA_orte_bound_at_launch", 1),
        Variable::number("OMPI_COMM_WORLD_SIZE", job.size()),
        Variable::number("OMPI_COMM_WORLD_LOCAL_SIZE", job.local.len()),
        Variable::number("OMPI_UNIVERSE_SIZE", spec.universe_size),
        Variable::number("OMPI_NUM_APP_CTX", spec.apps.len()),
    ];
    variables.extend(Variable::informative(
        "OMPI_FIRST_RANKS",
        joined(&job.app_starts, " "),
    ));
    variables.extend(Variable::informative(
        "OMPI_APP_CTX_NUM_PROCS",
        joined(spec.apps.iter().map(|app| app.ranks), " "),
    ));
    // With this, MPI_Init looks in the store for the way to its parent.
    if !spec.inherited.is_empty() {
        variables.push(Variable::number("PMI_SPAWNED", 1));
    }
    if spec.crowded {
        variables.extend(WHEN_CROWDED.map(|(name, value)| Variable::default(name, value)));
    }
    variables
}

/// Settings that move an MPI's shared-memory files into the job's folder.
const SHARED_MEMORY_FOLDERS: [&str; 4] = [
    "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory",
    "OMPI_MCA_osc_rdma_backing_directory",
    "I_MPI_SHM_FILE_PREFIX_4K",
];

/// Settings that make a waiting rank give up its core. Open MPI 5 learns it through PMIx instead,
/// and MPICH 4 has no such setting.
const WHEN_CROWDED: [(&str, &str); 4] = [
    ("OMPI_MCA_mpi_oversubscribe", "1"),
    ("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"),
    ("I_MPI_THREAD_YIELD", "2"),
    ("I_MPI_SPIN_COUNT", "1"),
];

/// What `rank` is told about itself.
pub(crate) fn for_rank(job: &Job, rank: u32, local_rank: usize) -> Vec<Variable> {
    let ranks = ["PMI_ID", "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"]
        .map(|name| Variable::number(name, rank));
    let local_ranks = [
        "MPI_LOCALRANKID",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_NODE_RANK",
    ];
    let mut variables = Vec::from(ranks);
    variables.extend(local_ranks.map(|name| Variable::number(name, local_rank)));
    // Open MPI fills `MPI_INFO_ENV` from these.
    let (_, app) = job.app_of(rank);
    if let [program, arguments @ ..] = &app.argv[..] {
        variables.extend(Variable::informative(
            "OMPI_COMMAND",
            Path::new(program).file_name().unwrap_or(program),
        ));
        if !arguments.is_empty() {
            variables.extend(Variable::informative(
                "OMPI_ARGV",
                arguments.join(OsStr::new(" ")),
            ));
        }
    }
    variables.extend(Variable::informative("OMPI_MCA_initial_wdir", &app.wdir));
    variables
}

/// What launchers set to describe a job; a `*` stands for any ending.
const OF_A_JOB: &str = "\
    PMI_* PMIX_* MPI_LOCALNRANKS MPI_LOCALRANKID MPI_UNIVERSE_SIZE HYDI_CONTROL_FD I_MPI_INFO_* \
    I_MPI_PIN_INFO I_MPI_PIN_MAPPING SLURM_PMIX_* SLURM_PMIXP_* SLURM_PMI2_* SLURM_MPI_TYPE \
    PRTE_LAUNCHED OMPI_COMM_WORLD_* OMPI_WORLD_* OMPI_UNIVERSE_SIZE OMPI_NUM_APP_CTX OMPI_FIRST_RANKS \
    OMPI_APP_CTX_NUM_PROCS OMPI_COMMAND OMPI_ARGV OMPI_FILE_LOCATION OMPI_PARENT_PORT \
    OMPI_MCA_ess OMPI_MCA_ess_* OMPI_MCA_pmix OMPI_MCA_schizo OMPI_MCA_initial_wdir OMPI_MCA_num_procs \
    OMPI_MCA_mpi_oversubscribe OMPI_MCA_shmem_RUNTIME_QUERY_hint OMPI_MCA_orte_app_num \
    OMPI_MCA_orte_bound_at_launch OMPI_MCA_orte_ess_* OMPI_MCA_orte_hnp_uri OMPI_MCA_orte_local_daemon_uri \
    OMPI_MCA_orte_launch OMPI_MCA_orte_num_nodes OMPI_MCA_orte_precondition_transports \
    OMPI_MCA_orte_jobfam_session_dir OMPI_MCA_orte_top_session_dir";
/// Among those, what is a user's or a site's setting after all.
const SETTINGS: &str =
    "PMIX_MCA_* PMIX_INSTALL_PREFIX PMIX_PREFIX PMIX_ROOT PMIX_HOME PMIX_DIR PMIX_DEBUG PMI_DEBUG";

/// Whether a variable that a launcher inherited ties a process to the job that the launcher
/// itself runs in. Such variables must not reach the ranks of a new job.
pub fn belongs_to_enclosing_job(name: &OsStr) -> bool {
    let Some(name) = name.to_str() else {
        return false;
    };
    let among = |patterns: &str| {
        let matches = |pattern: &str| {
            pattern
                .strip_suffix('*')
                .map_or(name == pattern, |start| name.starts_with(start))
        };
        patterns.split(' ').any(matches)
    };
    // Every variable is asked about at each launch, and the first test is enough for most.
    name.get(..4).is_some_and(|start| OF_A_JOB.contains(start))
        && among(OF_A_JOB)
        && !among(SETTINGS)
}

/// Removes an enclosing job's `PMIX_*` variables from this process's own environment, where
/// libpmix would find and obey them, and sets one that makes its shared store smaller.
///
/// # Safety
/// No other thread may be using the environment: call it at the start of `main`.
pub unsafe fn prepare_process() {
    let names = std::env::vars_os().map(|(name, _)| name);
    let foreign = names.filter(|name| {
        name.as_encoded_bytes().starts_with(b"PMIX_") && belongs_to_enclosing_job(name)
    });
    // SAFETY: by this function's contract.
    foreign.for_each(|name| unsafe { std::env::remove_var(name) });
    let (name, size) = crate::pmix::INDEX_SIZE;
    if std::env::var_os(name).is_none() {
        // SAFETY: by this function's contract.
        unsafe { std::env::set_var(name, size) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nested_job_inherits_settings_and_nothing_of_the_job() {
        let job = crate::job::sample(&[0, 0], 0);
        let ours = [
            for_server(&job, &Config::new("/t", "/s"), ([127, 0, 0, 1], 1).into()),
            job.spec.variables()(1),
        ];
        for variable in ours.concat().iter().filter(|variable| variable.forced) {
            assert!(
                belongs_to_enclosing_job(variable.name.as_ref()),
                "{variable:?}"
            );
        }
        for name in [
            "PMI_FD",
            "PMIX_SERVER_URI41",
            "OMPI_MCA_orte_hnp_uri",
            "HYDI_CONTROL_FD",
        ] {
            assert!(belongs_to_enclosing_job(name.as_ref()), "{name}");
        }
        for name in [
            "PMIX_MCA_gds",
            "OMPI_MCA_btl",
            "I_MPI_FABRICS",
            "SLURM_JOB_ID",
            "PATH",
            "",
        ] {
            assert!(!belongs_to_enclosing_job(name.as_ref()), "{name}");
        }
    }

    #[test]
    fn long_arguments_are_not_repeated_in_the_environment() {
        let mut spec = crate::job::sample(&[0], 0).spec.clone();
        let argv = |spec: &crate::Namespace| {
            spec.variables()(0)
                .into_iter()
                .find(|v| v.name == "OMPI_ARGV")
        };
        spec.apps[0].argv.extend(["a".into(), "b".into()]);
        assert_eq!(argv(&spec).unwrap().value, "a b");
        spec.apps[0].argv.push("x".repeat(100_000).into());
        assert_eq!(argv(&spec), None);
    }
}
