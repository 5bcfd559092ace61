//! A PMIx tool that has started the `prun` command itself, as mpir-shim does.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::sys::wait::waitpid;

use super::server_process::ServerProcess;
use crate::agent::session_dirs::SessionDirs;
use crate::inspect::Inspector;
use crate::variables::Table;
use crate::wire::invocation::Mode;

/// The address at which the tool waits for the launcher's call.
const ADDRESS: &str = "PMIX_LAUNCHER_RNDZ_URI";
/// The number of an inherited pipe whose other end the tool holds, unless the job is to outlive it.
const KEEPALIVE: &str = "PMIX_KEEPALIVE_PIPE";

/// The tool that has started this process. Its job must be started with
/// [`hold_for_debugger`](crate::Job::hold_for_debugger), and is released when the tool allows.
pub struct LaunchingTool {
    /// This process's variables as the tool gave them. Starting a job removes those of PMIx.
    environment: Table,
    keepalive: Option<OwnedFd>,
    server: Option<(ServerProcess, SessionDirs)>,
}

impl LaunchingTool {
    /// Returns `None` unless a tool has started this process. Call it before any file is opened.
    pub fn find() -> Option<Self> {
        std::env::var_os(ADDRESS)?;
        let mut environment: Table = std::env::vars_os().collect();
        let number = environment.remove(OsStr::new(KEEPALIVE));
        let number = number.and_then(|it| it.to_str()?.parse().ok());
        let keepalive = number.filter(|&number| number > libc::STDERR_FILENO);
        Some(Self {
            environment,
            keepalive: keepalive.and_then(|number| crate::sys::inherited(number).ok()),
            server: None,
        })
    }

    /// Whether the tool has yet to be given a job.
    pub fn awaits_job(&self) -> bool {
        self.server.is_none()
    }

    /// Starts the child that serves the tool. It sends this process SIGTERM if it cannot, or if
    /// the tool ends before the job.
    pub fn serve(&mut self, job: &Inspector) -> io::Result<()> {
        let (folders, stderr) = (SessionDirs::choose()?, io::stderr());
        let server = ServerProcess::start(
            Mode::LAUNCHING_TOOL,
            job.socket(),
            &folders,
            &self.environment,
            stderr.as_fd(),
            self.keepalive.as_ref().map(AsFd::as_fd),
        );
        self.server = Some((server.inspect_err(|_| folders.remove())?, folders));
        Ok(())
    }

    /// Tells the tool the status with which this process is about to exit.
    pub fn finish(self, status: u8) {
        if let Some((mut server, folders)) = self.server {
            server.close(Some(status));
            let _ = waitpid(server.pid, None);
            folders.remove();
        }
    }
}
