//! Says what becomes of settings that users bring from other libraries and that do nothing here.

use super::config::Transports;
use super::{SETTINGS, STATS_DEST, Settings, TLS, file_key};
use crate::sys::rdma_ports;

/// Variables that do nothing here, and why.
const IDLE: &[(&[&str], &str)] = &[
    (
        &[
            "UCX_DC_MLX5_NUM_DCI",
            "UCX_DC_MLX5_TX_POLICY",
            "UCX_RC_MLX5_TM_ENABLE",
            "UCX_DC_MLX5_TM_ENABLE",
            "UCX_TM_THRESH",
            "UCX_TM_MAX_BB_SIZE",
            "UCX_RC_MLX5_DM_SIZE",
            "UCX_RC_MLX5_DM_COUNT",
            "UCX_DC_MLX5_DM_SIZE",
            "UCX_DC_MLX5_DM_COUNT",
        ],
        "that needs UCX's own mlx5 driver",
    ),
    (
        &[
            "OMPI_MCA_sshmem",
            "OMPI_MCA_memheap",
            "OMPI_MCA_spml",
            "OMPI_MCA_scoll",
            "OMPI_MCA_atomic",
            "OMPI_MCA_shmem",
        ],
        "this transport has one component of each kind",
    ),
];

pub(super) fn collect(settings: &Settings) -> Vec<String> {
    let mut notes = Vec::new();
    for (names, reason) in IDLE {
        let set: Vec<_> = names
            .iter()
            .copied()
            .filter(|name| settings.variable(name).is_some())
            .collect();
        if !set.is_empty() {
            notes.push(format!("{}: no effect, since {reason}", set.join(", ")));
        }
    }
    let mut blame =
        |setting, problem: String| notes.push(settings.error(setting, problem).to_string());
    let Transports { absent, rdma, .. } =
        settings.parse(&TLS, Transports::parse).unwrap_or_default();
    let mut explain = |names: Vec<&str>, fate: &str| {
        if !names.is_empty() {
            blame(&TLS, format!("{} {fate}", names.join(", ")));
        }
    };
    let asked = |has: fn(&str) -> bool| {
        rdma.iter()
            .map(|name| &name[..])
            .filter(|name| has(name))
            .collect()
    };
    explain(
        absent.iter().map(|name| &name[..]).collect(),
        "left out, since the lanes here are self, sm, rc, ud and tcp",
    );
    if !rdma.is_empty() && rdma_ports::names().is_empty() {
        explain(
            asked(|_| true),
            "left out, since this host has no RDMA device",
        );
    } else {
        let is_mlx5 = |name: &str| {
            !name.starts_with("dc") && (name.ends_with("_x") || name.ends_with("_mlx5"))
        };
        explain(
            asked(is_mlx5),
            "taken as plain verbs, without UCX's own mlx5 driver",
        );
        explain(
            asked(|name| name.starts_with("dc")),
            "taken as ud, since DC needs UCX's own mlx5 driver",
        );
    }
    if settings.get(&STATS_DEST).text.starts_with("udp:") {
        blame(
            &STATS_DEST,
            "no report is sent, since that is UCX's own format; use file:PATH".into(),
        );
    }
    let idle = IDLE.iter().flat_map(|(names, _)| names.iter().copied());
    let known: Vec<&str> = SETTINGS
        .iter()
        .flat_map(|setting| {
            [setting.name]
                .into_iter()
                .chain(setting.aliases.iter().copied())
        })
        .chain(idle)
        .collect();
    // Other names may well be meant for the launcher or the real UCX, so only near misses get a note.
    for name in settings.variables().filter(|name| {
        ["UCX", "PRUN", "SHMEM"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
    }) {
        if let Some(meant) = near_miss(name, &known) {
            notes.push(format!("{name} is not a setting; did you mean {meant}?"));
        }
    }
    for (path, values) in &settings.files {
        for (name, meant) in values
            .keys()
            .filter_map(|name| Some((name, near_miss(name, &known)?)))
        {
            notes.push(format!(
                "{}: {} is not a setting; did you mean {}?",
                path.display(),
                file_key(name),
                file_key(meant)
            ));
        }
    }
    notes
}

fn near_miss<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    // Every job waits while rank 0 does this for each of the launcher's variables. One edit leaves
    // the first or the last half of a name as it was, but for a swap in the middle. That rules out
    // most pairs at little cost.
    let (bytes, half) = (name.as_bytes(), name.len().saturating_sub(1) / 2);
    let ends = (&bytes[..half], &bytes[bytes.len() - half..]);
    let (distance, nearest) = known
        .iter()
        .filter(|known| known.as_bytes().starts_with(ends.0) || known.as_bytes().ends_with(ends.1))
        .filter(|known| known.chars().count().abs_diff(name.chars().count()) <= 1)
        .map(|&known| (strsim::osa_distance(name, known), known))
        .min()?;
    (distance == 1).then_some(nearest)
}
