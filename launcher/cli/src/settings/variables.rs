//! Settings in environment variables: prun's own, and those of hydra, Intel MPI and Open MPI.

use super::given::{Given, Origin};
use super::{intel, mca, values};
use crate::error::Result;
use crate::options::{self, Id, SETTINGS, Setting};
use std::ffi::OsString;

/// A variable that may hold a setting. Its origin has its name.
pub(super) type Variable = (Origin, OsString);

/// Sorts out the few variables that are worth a look.
pub(super) fn may_matter(name: &str) -> bool {
    const STARTS: [&str; 6] = [
        "PRUN_",
        "OMPI_MCA_",
        "PRTE_MCA_",
        "I_MPI_",
        "HYDRA_",
        "MPIEXEC_",
    ];
    STARTS.iter().any(|start| name.starts_with(start)) || name == "OMP_NUM_THREADS"
}

/// The settings in `PRUN_*`. Ranks and their transport have names of their own there, so only one
/// that is very like an option's gets a note.
pub(super) fn own(variables: &[Variable], notes: &mut Vec<String>) -> Vec<Given> {
    let mut found = Vec::new();
    for (origin, value) in variables {
        let Some(name) = origin.name.strip_prefix("PRUN_") else {
            continue;
        };
        let name = name.to_ascii_lowercase().replace('_', "-");
        let is_slip = |row: &&Setting| {
            row.stored && name.len() > 4 && strsim::osa_distance(row.name, &name) == 1
        };
        let named = SETTINGS
            .iter()
            .find(|row| row.names().any(|known| known == name));
        match named.or_else(|| SETTINGS.iter().find(is_slip)) {
            Some(row) if row.stored && row.name == name => found.push(origin.gives(row.id, value)),
            Some(row) if row.stored => notes.push(format!(
                "{origin} has no effect; did you mean {}?",
                row.variable()
            )),
            Some(row) if row.id != Id::Config && row.id != Id::Version => {
                let option = options::dashed(row.name);
                notes.push(format!(
                    "{origin} has no effect: {option} is only for the command line"
                ));
            }
            _ => {}
        }
    }
    found
}

/// The settings in other launchers' variables.
pub(super) fn foreign(variables: &[Variable]) -> Result<Vec<Given>> {
    let mut found = Vec::new();
    for (origin, value) in variables {
        let name = origin.name.as_str();
        if let Some(key) = name
            .strip_prefix("OMPI_MCA_")
            .or(name.strip_prefix("PRTE_MCA_"))
        {
            found.extend(mca::settings(key, value, origin)?.unwrap_or_default());
        } else if name == "HYDRA_RMK" || name == "I_MPI_HYDRA_RMK" {
            let translation = origin
                .gives(Id::NoAllocation, value)
                .read(options::foreign::scheduler)?;
            found.extend(
                translation
                    .settings
                    .into_iter()
                    .map(|(id, value)| origin.gives(id, value)),
            );
        } else if let Some(row) = SETTINGS.iter().find(|row| row.variables.contains(&name)) {
            // Slurm sets these in every job, for hydra's use of srun.
            let from_slurm = value == "--external-launcher" || value == "srun" || value == "slurm";
            let is_default = row.id == Id::PerNode && (value == "all" || value == "allcores");
            if !from_slurm && !is_default {
                found.push(origin.gives(row.id, value));
            }
        }
    }
    Ok(found)
}

/// The placement in `I_MPI_PIN*`, and notes on what has no counterpart.
pub(super) fn pinning(variables: &[Variable], notes: &mut Vec<String>) -> Vec<Given> {
    let find = |name: &str| variables.iter().rfind(|(origin, _)| origin.name == name);
    if let Some((origin, _)) = find("I_MPI_PIN_PROCESSOR_EXCLUDE_LIST") {
        notes.push(format!(
            "{origin} has no effect; --cpu-list names the cores to use"
        ));
    }
    let set: Vec<_> = intel::CONTROLS
        .iter()
        .filter_map(|(_, name)| find(name))
        .collect();
    let is_idle = |(origin, value): &&&Variable| {
        origin.name == "I_MPI_PIN" && values::switch(&value.to_string_lossy()) != Ok(false)
    };
    let Some((origin, _)) = set.iter().find(|variable| !is_idle(variable)) else {
        return Vec::new();
    };
    let text = |value: &OsString| value.to_string_lossy().into_owned();
    let controls: Vec<_> = set
        .iter()
        .map(|(origin, value)| (&*origin.name, text(value)))
        .collect();
    let threads = find("OMP_NUM_THREADS").map(|(_, value)| text(value));
    let translation = intel::pinning(&controls, threads.as_deref());
    notes.extend(translation.notes);
    translation
        .settings
        .into_iter()
        .map(|(id, value)| origin.gives(id, value))
        .collect()
}
