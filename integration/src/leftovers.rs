//! Checking that a job leaves nothing behind.

use std::collections::BTreeSet;
use std::{env, fs};

use crate::process::{PATIENCE, Process, within};

/// The processes, temporary files and shared memory of a private site, on all its nodes.
pub struct Inventory(BTreeSet<String>);

impl Inventory {
    /// Takes stock.
    pub fn take() -> Self {
        let mut items = BTreeSet::new();
        let mut list = |place: &str, folder: &str| {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                items.insert(format!("{place}/{}", entry.file_name().display()));
            }
        };
        list("$TMPDIR", &env::var("TMPDIR").unwrap());
        list("/dev/shm", "/dev/shm");
        // The session of an unplugged node outlives its job by TCP's time limits, whatever prun does.
        let (sshds, others): (Vec<_>, Vec<_>) = Process::all()
            .into_iter()
            .partition(|process| process.name.starts_with("sshd"));
        for sshd in sshds
            .iter()
            .filter(|sshd| sshd.command.contains("[listener]"))
        {
            list(
                "a node's /dev/shm",
                &format!("/proc/{}/root/dev/shm", sshd.pid),
            );
        }
        items.extend(
            others
                .iter()
                .map(|other| format!("process {}: {}", other.pid, other.command)),
        );
        let segments = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
        let ids = segments
            .lines()
            .skip(1)
            .filter_map(|line| line.split_whitespace().nth(1));
        items.extend(ids.map(|id| format!("System V segment {id}")));
        Self(items)
    }

    /// What has appeared since.
    pub fn additions(&self) -> Vec<String> {
        Self::take().0.difference(&self.0).cloned().collect()
    }

    /// Waits until all that has appeared since is gone.
    #[track_caller]
    pub fn restored(&self) {
        self.restored_within(PATIENCE / 3);
    }

    /// Waits until the processes that have appeared since are gone.
    #[track_caller]
    pub fn processes_ended(&self) {
        let ended = || {
            self.additions()
                .iter()
                .all(|item| !item.starts_with("process "))
        };
        assert!(within(PATIENCE / 3, ended), "left: {:#?}", self.additions());
    }

    /// As [`Inventory::restored`], where prun promises a time. With 0 it does not wait.
    #[track_caller]
    pub fn restored_within(&self, seconds: u64) {
        let clean = within(seconds, || self.additions().is_empty());
        assert!(clean, "left after {seconds} s: {:#?}", self.additions());
    }
}
