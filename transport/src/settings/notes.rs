//! Says what becomes of settings that users bring from other libraries and that do nothing here.

use super::config::Transports;
use super::{NET_DEVICES, SETTINGS, STATS_DEST, Settings, TLS, file_key};

const NO_RDMA: &str = "this transport has no RDMA lane";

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
            "UCX_RC_MAX_NUM_EPS",
            "OMPI_MCA_btl_openib_if_include",
            "OMPI_MCA_btl_openib_if_exclude",
        ],
        NO_RDMA,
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
    let absent = settings
        .parse(&TLS, Transports::parse)
        .map(|transports| transports.absent)
        .unwrap_or_default();
    if !absent.is_empty() {
        blame(
            &TLS,
            format!(
                "{} left out, since the lanes here are self, sm and tcp",
                absent.join(", ")
            ),
        );
    }
    let devices = settings.get(&NET_DEVICES).text;
    if !devices.starts_with('^')
        && devices
            .split(',')
            .any(|name| crate::lane::tcp::interfaces::is_rdma(name.trim()))
    {
        blame(
            &NET_DEVICES,
            format!("{NO_RDMA}, so it uses TCP between hosts"),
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
    let (distance, nearest) = known
        .iter()
        .map(|&known| (strsim::damerau_levenshtein(name, known), known))
        .min()?;
    (distance == 1).then_some(nearest)
}
