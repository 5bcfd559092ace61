//! How the `prun` binary is run as an agent, and what it prints before its link is up.

/// The first argument of an agent; the protocol and a [`Mode`] follow.
pub(crate) const AGENT_FLAG: &str = "--prun-agent";
/// The line after which a login's output is frames.
pub(crate) const GREETING: &str = "@prun agent";
/// The status with which a login's agent ends. No other program is likely to.
pub(crate) const SERVED: i32 = 86;
/// What an agent prints ahead of its node's name and its address.
pub(crate) const LISTENING: &str = "@prun listening";
/// What an agent in [`Mode::LISTEN`] prints ahead of each of its addresses, and then of its secret.
pub(crate) const ADDRESS: &str = "@prun address ";
pub(crate) const SECRET: &str = "@prun secret ";
/// Where `install.sh` keeps the `LD_LIBRARY_PATH` that ranks are to have.
pub(crate) const SAVED_LIBRARY_PATH: &str = "PRUN_AGENT_LIBRARY_PATH";

/// The ways in which the agent's binary is run.
pub(crate) struct Mode;

impl Mode {
    /// It runs as the root's child, with the link on descriptors 0 and 1 and the job's input on 3.
    pub(crate) const HEAD: &str = "head";
    /// It is forked as the head of a step under the srun plugin, which has no input.
    pub(crate) const STEP_HEAD: &str = "step-head";
    /// It runs at the far end of a login, and greets first. The milliseconds that it waits for an
    /// answer follow.
    pub(crate) const LOGIN: &str = "login";
    /// It runs at the far end of a login that passes no input, and waits for its parent's call. The
    /// milliseconds that it waits follow, and then the ports that it may listen on.
    pub(crate) const LISTEN: &str = "listen";
    /// It runs as a task of a Slurm step, and waits for its parent's call. The ports that it may
    /// listen on follow.
    pub(crate) const STEP: &str = "step";
    /// It runs as a pool's master, with the link to the process that starts the pool on descriptors
    /// 0 and 1. After one of the last three, it makes a pool's daemon in place of an agent.
    pub(crate) const POOL: &str = "pool";
    /// It only shows that it can run.
    pub(crate) const PROBE: &str = "probe";
    /// It asks an MPI library for its version.
    pub(crate) const MPI_VERSION: &str = "mpi-version";
    /// It serves the PMIx tool whose connection is descriptor 3.
    pub(crate) const ATTACHED_TOOL: &str = "attached-tool";
    /// It serves the PMIx tool that has started the job's launcher.
    pub(crate) const LAUNCHING_TOOL: &str = "launching-tool";
    /// It runs as the built-in ssh client.
    pub(crate) const SSH: &str = "ssh";
}
