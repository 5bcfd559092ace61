//! `prunctl info`.

use prun_coll::tuning::{algorithms, instruction_set};
use prun_transport::settings::{self, Setting, Settings};
use prun_transport::{Interface, LaneInfo, Result};
use serde_json::{Value, json};

use crate::columns::lined_up;

pub(crate) struct Report {
    settings: Settings,
    /// An error if the settings would keep a rank from starting.
    pub(crate) lanes: Result<Vec<LaneInfo>>,
    interfaces: Vec<Interface>,
}

fn all_settings() -> impl Iterator<Item = &'static Setting> {
    settings::SETTINGS.iter().chain(prun_coll::SETTINGS)
}

fn addresses(interface: &Interface) -> Vec<String> {
    interface
        .addresses
        .iter()
        .map(|(address, prefix)| format!("{address}/{prefix}"))
        .collect()
}

/// A heading, and rows whose cells line up.
fn section<const N: usize>(heading: &str, rows: impl Iterator<Item = [String; N]>) -> String {
    format!("\n{heading}\n{}", lined_up("  ", rows))
}

impl Report {
    pub(crate) fn gather() -> Result<Report> {
        let settings = Settings::load()?;
        Ok(Report {
            lanes: prun_transport::lanes(&settings),
            interfaces: prun_transport::interfaces()?,
            settings,
        })
    }

    fn is_used(&self, interface: &Interface) -> bool {
        self.lanes
            .iter()
            .flatten()
            .any(|lane| lane.usable && lane.devices.contains(&interface.name))
    }

    pub(crate) fn to_json(&self) -> Value {
        let lane = |lane: &LaneInfo| json!({"name": lane.lane.to_string(), "usable": lane.usable, "detail": lane.detail});
        let device = |device: &Interface| json!({"name": device.name, "addresses": addresses(device), "mbit_per_s": device.speed, "used": self.is_used(device)});
        let setting = |setting: &Setting| {
            let Setting {
                name,
                aliases,
                default,
                help,
            } = setting;
            let value = self.settings.get(setting);
            let source = value.source.to_string();
            json!({"name": name, "value": value.text, "source": source, "default": default, "aliases": aliases, "help": help})
        };
        json!({
            "schema": 1,
            "version": env!("CARGO_PKG_VERSION"),
            "lanes": self.lanes.iter().flatten().map(lane).collect::<Value>(),
            "devices": self.interfaces.iter().map(device).collect::<Value>(),
            "settings": all_settings().map(setting).collect::<Value>(),
            "instruction_set": instruction_set(),
            "algorithms": algorithms(),
            "notes": self.settings.notes(),
            "error": self.lanes.as_ref().err().map(ToString::to_string),
        })
    }

    pub(crate) fn to_text(&self) -> String {
        let mut text = format!(
            "prun {}, reducing with {}\n",
            env!("CARGO_PKG_VERSION"),
            instruction_set()
        );
        if let Ok(lanes) = &self.lanes {
            let state = |lane: &LaneInfo| if lane.usable { "usable" } else { "not usable" }.into();
            text += &section(
                "Lanes",
                lanes
                    .iter()
                    .map(|lane| [lane.lane.to_string(), state(lane), lane.detail.clone()]),
            );
        }
        let device = |device: &Interface| {
            let speed = device
                .speed
                .map_or(String::new(), |speed| format!("{speed} Mbit/s"));
            [
                device.name.clone(),
                if self.is_used(device) {
                    "used"
                } else {
                    "not used"
                }
                .into(),
                speed,
                addresses(device).join(" "),
            ]
        };
        text += &section("Devices", self.interfaces.iter().map(device));
        text += "\nSettings\n";
        for setting in all_settings() {
            let value = self.settings.get(setting);
            text += &format!(
                "  {}={} ({})\n      {}\n",
                setting.name, value.text, value.source, setting.help
            );
            if !setting.aliases.is_empty() {
                text += &format!("      Also {}.\n", setting.aliases.join(", "));
            }
        }
        text += &algorithm_table();
        let notes = self.settings.notes();
        if !notes.is_empty() {
            text += &section("Notes", notes.into_iter().map(|note| [note]));
        }
        text
    }
}

fn algorithm_table() -> String {
    let numbers = |numbers: &[u8]| {
        numbers
            .iter()
            .map(u8::to_string)
            .collect::<Vec<_>>()
            .join(",")
    };
    let mut previous = "";
    let rows = algorithms().into_iter().map(|algorithm| {
        let is_first =
            std::mem::replace(&mut previous, algorithm.collective) != algorithm.collective;
        [
            if is_first { algorithm.collective } else { "" }.into(),
            algorithm.name.into(),
            numbers(&algorithm.open_mpi),
            numbers(&algorithm.ucg),
            if algorithm.strict { "yes" } else { "no" }.into(),
        ]
    });
    let heading = ["collective", "algorithm", "Open MPI", "UCG", "strict"].map(String::from);
    section("Algorithms", [heading].into_iter().chain(rows))
}
