//! Answers the tools that tell from a rank's variables which launcher has started it.
//!
//! Every rank gets the variables of both Open MPI's launcher and hydra, since scripts read either.
//! Two tools draw a wrong conclusion from that, and each gets the smallest change that corrects it.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use prun_binding::{Dialect, Placement};

use crate::network;
use crate::spec::Spec;
use crate::wire::launch::ProbeAnswers;
use crate::wire::node_event::Network;

pub(super) fn choose(spec: &Spec, placement: &Placement, networks: &[Network]) -> ProbeAnswers {
    if spec.job.torch_options.share.is_some() {
        return ProbeAnswers::default();
    }
    let dialect = spec.job.placement.dialect;
    let is_open_mpi = matches!(dialect, Dialect::Prrte | Dialect::Ompi4);
    // PETSc's configure runs `-n 1 printenv`, and stops if the mark of one launcher meets the other's
    // MPI. It names its compiler only to itself, so the one answer that always fits has neither mark.
    let is_petsc = placement.ranks.len() == 1
        && matches!(&spec.apps[..], [app] if app.program.as_os_str() == "printenv" && app.args.is_empty());
    let withheld = (is_petsc && !is_open_mpi).then(|| "OMPI_COMM_WORLD_SIZE".into());

    // JAX takes `OMPI_COMM_WORLD_*` alone for Open MPI 5, and then demands mpi4py. Under hydra or
    // srun it is told that there is no Open MPI, and otherwise where Open MPI 4 would have it meet.
    let is_other = dialect == Dialect::Hydra || spec.tasks.is_some();
    let address = (!is_other).then(|| network::first_ranks_address(spec, placement, networks));
    let defaults = match address.flatten().map(|ip| orte_uri(&spec.name, ip)) {
        // With only the first, Open MPI 4 would refuse to connect to any other job, a spawned one too.
        // It does not use the second's value.
        Some(uri) => ["OMPI_MCA_orte_hnp_uri", "OMPI_MCA_pmix_server_uri"]
            .map(|name| (name.into(), uri.clone()))
            .into(),
        None => vec![("OMPI_VERSION".into(), "0".into())],
    };
    ProbeAnswers {
        defaults,
        withheld: withheld.into_iter().collect(),
    }
}

/// Returns the address of Open MPI 4's mpirun in its own form. JAX's first rank listens at that IP,
/// on one of 4,096 ports that it picks by the job's number. Open MPI itself reads only the number.
fn orte_uri(job_name: &str, ip: IpAddr) -> OsString {
    let mut hasher = DefaultHasher::new();
    job_name.hash(&mut hasher);
    let number = (4096 + hasher.finish() % 4096) << 12;
    match ip {
        IpAddr::V4(ip) => format!("{number}.0;tcp://{ip}:0").into(),
        IpAddr::V6(ip) => format!("{number}.0;tcp6://[{ip}]:0").into(),
    }
}
