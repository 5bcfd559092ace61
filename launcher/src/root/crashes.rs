//! The crashes that the nodes have reported, of which only the first cause is shown.

use std::collections::HashMap;

use super::Root;
use super::failure_report::title;
use crate::Event;
use crate::api::crash::{Crash, SIGNALS};
use crate::spec::Spec;
use crate::wire::Proc;

#[derive(Default)]
pub(super) struct Crashes {
    by_rank: HashMap<Proc, Crash>,
    /// The first rank in which a process crashed before anything else had gone wrong. That need not
    /// end the rank, since a script may go on after its program.
    earliest: Option<Proc>,
    /// Whether the user has had a note of that one.
    is_told: bool,
}

impl Crashes {
    pub(super) fn add(&mut self, proc: Proc, crash: Crash, has_job_failed: bool) {
        if crash.backtrace.is_some() && !has_job_failed {
            self.earliest.get_or_insert(proc);
        }
        self.by_rank.insert(proc, crash);
    }

    /// The crash that belongs in the report of a failure, and its lines there.
    pub(super) fn explain<'a>(
        &mut self,
        culprit: Option<Proc>,
        spec: &Spec,
        host_of: impl Fn(Proc) -> &'a str,
    ) -> Option<((Proc, Crash), Vec<String>)> {
        let earliest = self.earliest.filter(|_| !self.is_told);
        let own = culprit.filter(|proc| self.by_rank.contains_key(proc));
        let is_traced = |proc: &Proc| self.by_rank[proc].backtrace.is_some();
        let proc = own.filter(is_traced).or(earliest).or(own)?;
        let crash = self.by_rank.remove(&proc)?;
        let mut lines = crash.lines();
        if Some(proc) != culprit {
            lines[0] = format!(
                "before that, in {} on {}, {}",
                title(proc),
                host_of(proc),
                lines[0]
            );
        }
        // Other signals, such as SIGQUIT, dump a core too, but never get a backtrace.
        if crash.backtrace.is_none() && SIGNALS.contains(&crash.signal.into()) {
            lines.push(advice(spec).into());
        }
        Some(((proc, crash), lines))
    }
}

fn advice(spec: &Spec) -> &'static str {
    match (spec.debug_options.backtrace, &spec.tasks) {
        (true, _) => {
            "no backtrace: the process that crashed was not traced, as under a debugger, a sanitizer or Docker"
        }
        (false, Some(_)) => "run it again with --prun-backtrace to see where it crashed",
        (false, None) => "run it again with --backtrace to see where it crashed",
    }
}

impl Root {
    /// Shows the earliest crash as a note, for a job that will have no report to put it in. With
    /// `rank`, it is shown only if it is that rank's.
    pub(super) fn tell_crash(&mut self, rank: Option<Proc>) {
        let crashes = &mut self.report.crashes;
        let is_due = |proc: &Proc| !crashes.is_told && rank.is_none_or(|it| it == *proc);
        let Some(proc) = crashes.earliest.filter(is_due) else {
            return;
        };
        crashes.is_told = true;
        let lines = crashes.by_rank[&proc].lines().join("\n  ");
        let node = self.progress.node_of(proc).unwrap_or(self.spec.head());
        let host = self.spawns.host_name(&self.spec, node);
        let note = format!("in {} on {host}, {lines}", title(proc));
        self.tell(Event::Note(note));
    }
}
