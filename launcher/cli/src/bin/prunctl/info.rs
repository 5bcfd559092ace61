//! `prunctl info`: the lanes, devices, settings and algorithms that a rank would have here.

use clap::{ArgMatches, Command};
use prun_cli::Error;
use prun_coll::tuning::{algorithms, instruction_set};
use prun_transport::settings::{self, Setting, Settings};
use prun_transport::{Interface, LaneInfo};
use serde_json::{Value, json};

use crate::columns::align_columns;

pub(crate) fn command() -> Command {
    Command::new("info")
        .about("List the transports, devices, settings and collective algorithms of this host")
}

pub(crate) fn run(matches: &ArgMatches) -> Result<(), Error> {
    let settings = Settings::load().map_err(Error::usage)?;
    let report = Report {
        lanes: prun_transport::lanes(&settings),
        interfaces: prun_transport::interfaces().map_err(Error::usage)?,
        settings,
    };
    // The listing comes even after a bad setting, since it shows which settings there are.
    crate::print(matches, &report.to_text(), report.to_json())?;
    report.lanes.map(drop).map_err(Error::usage)
}

struct Report {
    settings: Settings,
    /// The lanes, or the error with which these settings would keep a rank from starting.
    lanes: prun_transport::Result<Vec<LaneInfo>>,
    interfaces: Vec<Interface>,
}

fn all_settings() -> impl Iterator<Item = &'static Setting> {
    settings::SETTINGS.iter().chain(prun_coll::SETTINGS)
}

fn addresses(interface: &Interface) -> Vec<String> {
    let cidr = |(address, prefix): &(_, _)| format!("{address}/{prefix}");
    interface.addresses.iter().map(cidr).collect()
}

/// Writes a heading, and rows whose cells line up.
fn section<const N: usize>(heading: &str, rows: impl Iterator<Item = [String; N]>) -> String {
    format!("\n{heading}\n{}", align_columns("  ", rows))
}

impl Report {
    fn is_used(&self, interface: &Interface) -> bool {
        let mut lanes = self.lanes.iter().flatten();
        lanes.any(|lane| lane.usable && lane.devices.contains(&interface.name))
    }

    fn to_json(&self) -> Value {
        let lane = |lane: &LaneInfo| {
            let name = lane.lane.to_string();
            json!({"name": name, "usable": lane.usable, "detail": lane.detail})
        };
        let device = |device: &Interface| {
            json!({
                "name": device.name, "addresses": addresses(device),
                "mbit_per_s": device.speed, "used": self.is_used(device),
            })
        };
        let setting = |setting: &Setting| {
            let value = self.settings.get(setting);
            json!({
                "name": setting.name, "value": value.text, "source": value.source.to_string(),
                "default": setting.default, "aliases": setting.aliases, "help": setting.help,
            })
        };
        json!({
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

    fn to_text(&self) -> String {
        let version = env!("CARGO_PKG_VERSION");
        let mut text = format!("prun {version}, reducing with {}\n", instruction_set());
        if let Ok(lanes) = &self.lanes {
            let state = |lane: &LaneInfo| if lane.usable { "usable" } else { "not usable" }.into();
            let row = |lane: &LaneInfo| [lane.lane.to_string(), state(lane), lane.detail.clone()];
            text += &section("Lanes", lanes.iter().map(row));
        }
        let device = |device: &Interface| {
            let is_used = self.is_used(device);
            [
                device.name.clone(),
                if is_used { "used" } else { "not used" }.into(),
                (device.speed).map_or(String::new(), |speed| format!("{speed} Mbit/s")),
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
    let numbers = |numbers: &[u8]| Vec::from_iter(numbers.iter().map(u8::to_string)).join(",");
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
