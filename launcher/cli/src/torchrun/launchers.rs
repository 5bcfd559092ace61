//! Keeps this node's runs in step with those of the job's other launchers.

use crate::restarts::Restarts;
use crate::signals::stop_signal;
use prun::rendezvous::{Notice, Options, Rendezvous};
use prun::{Control, Failure, FailureKind, Job, Outcome, Plan, TorchShare};
use std::ffi::OsString;

pub(crate) struct Launchers {
    rendezvous: Rendezvous,
    /// The endpoint's host as this launcher knows it, which is also rank 0's.
    host: String,
    max_restarts: u32,
    /// The variables of the command line, which win over those of a round.
    set: Vec<(OsString, OsString)>,
}

impl Launchers {
    /// Places the ranks first, so that the others hear their number and wait for no hopeless job.
    pub(crate) fn join(options: &Options, job: &Job) -> Result<Self, Failure> {
        let ranks = job.plan()?.placement().ranks.len() as u32;
        Ok(Self {
            rendezvous: Rendezvous::join(options, job, ranks)?,
            host: options.endpoint.host.clone(),
            max_restarts: options.max_restarts,
            set: job.environment.set.clone(),
        })
    }

    /// Waits for this node's next run and readies the job for it, or gives the whole job's end.
    pub(crate) fn await_run(
        &mut self,
        job: &mut Job,
        restarts: &mut Restarts,
        say: &mut dyn FnMut(&str),
    ) -> Option<Outcome> {
        let round = loop {
            match self.rendezvous.next(stop_signal) {
                Notice::Note(line) | Notice::Again(line) => say(&line),
                Notice::Start(round) => break round,
                Notice::Over(outcome) => return Some(outcome),
            }
        };
        let most = round.max_restarts;
        if std::mem::replace(&mut self.max_restarts, most) != most {
            say(&format!(
                "the job has --max-restarts {most}, as node 0 was given"
            ));
        }
        let store = [
            (
                "MASTER_ADDR",
                round.master_addr.unwrap_or(self.host.clone()),
            ),
            ("MASTER_PORT", round.master_port.to_string()),
        ];
        let store = store.map(|(name, value)| (name.into(), value.into()));
        job.environment.set = [&store[..], &self.set].concat();
        job.torch_options.share = Some(round.share);
        restarts.follow(round.restarts, most, job);
        None
    }

    pub(crate) fn watch(&self, run: Control) {
        self.rendezvous.watch(run);
    }

    /// Tells the others how the run has ended, and waits for their runs to end. Returns the line
    /// that announces a further one, or else makes the outcome that of the whole job.
    pub(crate) fn conclude_run(&self, outcome: &mut Outcome) -> Option<String> {
        let kind = outcome.failure.as_ref().map(Failure::kind);
        // No further run on this node would fare better.
        if matches!(
            kind,
            Some(FailureKind::Request | FailureKind::Program | FailureKind::Timeout)
        ) {
            return None;
        }
        self.rendezvous.report(outcome);
        // Only the coordinator has stopped it, whose reason is the better report.
        outcome
            .failure
            .take_if(|_| kind == Some(FailureKind::Stopped));
        loop {
            match self.rendezvous.next(stop_signal) {
                Notice::Again(line) => return Some(line),
                Notice::Over(whole) => {
                    outcome.failure = likelier_cause(outcome.failure.take(), whole.failure);
                    return None;
                }
                Notice::Note(_) | Notice::Start(_) => {}
            }
        }
    }
}

/// Numbers the ranks of a dry run as if no other launcher had come, and returns a note on that.
pub(crate) fn imagine_alone(options: &Options, plan: &Plan, job: &mut Job) -> String {
    let size = plan.placement().ranks.len() as u32;
    job.torch_options.share = Some(TorchShare {
        size,
        role_size: size,
        nodes: 1,
        ..TorchShare::default()
    });
    let endpoint = &options.endpoint;
    format!(
        "this shows only this node; its ranks get their final numbers when all launchers have joined at {endpoint}"
    )
}

/// This node's own report says most, unless its rank has failed for the loss of a launcher, or a
/// signal or the time limit has ended the wait for the others.
fn likelier_cause(own: Option<Failure>, whole: Option<Failure>) -> Option<Failure> {
    const HOST_STATUS: u8 = 125;
    match (&own, &whole) {
        (_, Some(end)) if end.kind() != FailureKind::Host => whole,
        (Some(own), Some(end)) if end.status() == HOST_STATUS && own.status() != HOST_STATUS => {
            whole
        }
        _ => own.or(whole),
    }
}
