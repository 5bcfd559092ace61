//! The texts of prun's own reports: the map, bindings, exit codes, timing and the progress bar.

use crate::error::Result;
use crate::options::Id;
use crate::sources::Settings;
use crate::terminal;
use prun::binding::text::counted;
use prun::binding::{CpuSet, Placement};
use prun::{Phase, RankResult};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

/// Which reports were asked for.
#[derive(Debug)]
pub(crate) struct Reports {
    pub(crate) map: bool,
    pub(crate) allocation: bool,
    pub(crate) exit_codes: bool,
    pub(crate) timing: bool,
    pub(crate) quiet: bool,
    /// Whether drawings have colour. `None` leaves that to the terminal.
    colour: Option<bool>,
}

impl Reports {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        const WHEN: [(&str, Option<bool>); 3] = [
            ("auto", None),
            ("always", Some(true)),
            ("never", Some(false)),
        ];
        Ok(Self {
            map: settings.is_on(Id::DisplayMap)?,
            allocation: settings.is_on(Id::DisplayAllocation)?,
            exit_codes: settings.is_on(Id::ExitCodes)?,
            timing: settings.is_on(Id::Timing)?,
            quiet: settings.is_on(Id::Quiet)?,
            colour: settings.read(Id::Color, |it| it.choice(&WHEN))?.flatten(),
        })
    }

    /// Lists the hosts if they were asked for, and draws the map if `map` is set, to suit `to`.
    pub(crate) fn placement(&self, placement: &Placement, map: bool, to: &impl AsFd) -> String {
        let mut text = String::new();
        if self.allocation {
            text = allocation(placement);
        }
        if map {
            let wanted = || std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
            let by_default = || terminal::is_capable(to) && wanted();
            text += &placement.draw(terminal::width(to), self.colour.unwrap_or_else(by_default));
            if !text.ends_with('\n') {
                text.push('\n');
            }
        }
        text
    }
}

fn allocation(placement: &Placement) -> String {
    let hosts = &placement.hosts;
    let slots: usize = hosts.iter().map(|placed| placed.slots as usize).sum();
    let widths = hosts.iter().map(|placed| placed.host.name.len());
    let widest = widths.max().unwrap_or(0);
    let (count, slots) = (counted(hosts.len(), "host"), counted(slots, "slot"));
    let mut text = format!("{count} with {slots}\n");
    for placed in hosts {
        let (name, slots, ranks) = (&placed.host.name, placed.slots, placed.ranks.len());
        text += &format!("  {name:widest$}  slots={slots} ranks={ranks}\n");
    }
    text
}

pub(crate) fn bindings(placement: &Placement, applied: &[Arc<CpuSet>]) -> String {
    let ranks = applied.iter().enumerate().take(placement.ranks.len());
    ranks
        .map(|(rank, cpus)| format!("prun: {}\n", placement.describe_binding(rank, Some(cpus))))
        .collect()
}

/// Writes a line for each host, with `?` for a rank whose end is not known.
pub(crate) fn exit_codes(placement: &Placement, ranks: &[RankResult]) -> String {
    let code = |&rank: &u32| match ranks.get(rank as usize).and_then(|rank| rank.exit) {
        Some(exit) => format!(" {rank}:{}", exit.status()),
        _ => format!(" {rank}:?"),
    };
    let mut text = String::new();
    for placed in placement.hosts.iter().filter(|it| !it.ranks.is_empty()) {
        let (host, codes) = (&placed.host.name, placed.ranks.iter().map(code));
        let codes: String = codes.collect();
        text += &format!("prun: exit codes on {host} (rank:status):{codes}\n");
    }
    text
}

pub(crate) fn timing(phases: &[(Phase, Duration)], total: Duration) -> String {
    let line = |name: &dyn std::fmt::Display, took: Duration| {
        format!("prun: {name:<12} {:>10.2} ms\n", took.as_secs_f64() * 1e3)
    };
    let phases = phases.iter().map(|(phase, took)| line(phase, *took));
    phases.chain([line(&"total", total)]).collect()
}

/// Draws the progress bar: one line, narrower than `width`, with as many awaited hosts as fit.
pub(crate) fn progress(hosts: usize, awaited: &[String], width: usize) -> String {
    const BAR: usize = 16;
    let up = hosts.saturating_sub(awaited.len());
    let filled = "#".repeat(BAR * up / hosts.max(1));
    let mut line = format!("prun: [{filled:-<BAR$}] {up}/{hosts} hosts, waiting for");
    for (index, name) in awaited.iter().enumerate() {
        let rest = format!(" +{}", awaited.len() - index);
        if index > 0 && line.len() + 1 + name.len() + rest.len() >= width {
            line += &rest;
            break;
        }
        line = format!("{line} {name}");
    }
    line.chars().take(width.saturating_sub(1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_names_the_hosts_that_fit() {
        let awaited: Vec<_> = (1..=50).map(|n| format!("node{n}")).collect();
        let expected =
            "prun: [########--------] 50/100 hosts, waiting for node1 node2 node3 node4 +46";
        assert_eq!(progress(100, &awaited, 80), expected);
        assert!((0..100).all(|width| progress(100, &awaited, width).len() < width.max(1)));
    }
}
