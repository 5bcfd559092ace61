//! What is different for an agent that Slurm started as a task.

use std::io::{self, Write};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::siginfo;

use crate::PortRange;
use crate::sys::cannot;
use crate::sys::poll::Wait;
use crate::wire::invocation::LISTENING;
use crate::wire::link::Link;
use crate::wire::secret::{SECRET_VARIABLE, Secret};
use crate::wire::tcp_listener::{SecretListener, address_towards};

/// The signals that `scancel --signal` may mean for the ranks. Slurm does job control itself.
pub(super) fn signals_for_ranks() -> SigSet {
    use Signal::*;
    [
        SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGURG, SIGXCPU,
        SIGVTALRM, SIGWINCH,
    ]
    .into_iter()
    .collect()
}

/// The ranks' signals, and the one by which Slurm shows that it is ending the job.
pub(super) fn signals_handled() -> SigSet {
    signals_for_ranks() | Signal::SIGCONT
}

/// Whether Slurm sent a signal. Where other users' processes are hidden, root is taken for Slurm.
pub(crate) fn sent_by_slurm(info: &siginfo) -> bool {
    let sender = std::fs::read_to_string(format!("/proc/{}/comm", info.ssi_pid));
    sender.map_or(
        info.ssi_uid == 0 && info.ssi_pid != 0 && !nix::unistd::getuid().is_root(),
        |name| name.starts_with("slurmstepd"),
    )
}

/// Says through srun where this agent listens, and waits for its parent to call. There is none if
/// srun's input ends first, as it does when the job is given up.
pub(super) fn await_parent(ports: &PortRange) -> io::Result<Option<(Link, Secret)>> {
    let variable =
        |name| std::env::var(name).map_err(|_| io::Error::other(format!("{name} is not set")));
    let secret = Secret::from_text(&variable(SECRET_VARIABLE)?)
        .ok_or_else(|| io::Error::other("the job's secret is malformed"))?;
    // The network on which srun reached this node is one that the nodes share.
    let srun = variable("SLURM_LAUNCH_NODE_IPADDR")?
        .parse()
        .map_err(io::Error::other)?;
    let mut listener = address_towards(srun)
        .and_then(|ip| SecretListener::open(ip, ports, &secret))
        .map_err(|error| cannot("listen for prun's connection", error))?;
    let line = format!(
        "\n{LISTENING} {} {}\n",
        variable("SLURMD_NODENAME")?,
        listener.address()?
    );
    io::stdout().write_all(line.as_bytes())?;
    loop {
        let mut wait = Wait::new();
        wait.readable(io::stdin(), true);
        listener.watch(&mut wait, false);
        if wait.run().any(|input_ended| input_ended) {
            return Ok(None);
        }
        if let Some(link) = listener.admit().pop() {
            return Ok(Some((link, secret)));
        }
    }
}
