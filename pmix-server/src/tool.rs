//! Defines the values that concern PMIx tools, which look at a job and are no part of it.

use std::ffi::OsStr;
use std::sync::Arc;

/// Says how the one tool of a [`Server`](crate::Server) comes to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tool {
    /// It has called at a [`ToolPort`](crate::ToolPort). See [`Server::serve_tool`](crate::Server::serve_tool).
    Attached,
    /// It has started the launcher with `PMIx_Spawn`, and this process has the launcher's
    /// variables. See [`Server::await_launching_tool`](crate::Server::await_launching_tool).
    Launching,
}

/// What a tool that has started the launcher wants of the launch.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LaunchDirectives {
    /// Whether the ranks are to wait until the tool releases them. It then asks for SIGCONT.
    pub holds_ranks: bool,
    /// The keys of its other directives, apart from those for output and events.
    pub ignored: Vec<String>,
}

/// One row of the process table that a tool gets.
#[derive(Clone, Debug)]
pub struct ProcessInfo {
    /// The rank in its job.
    pub rank: u32,
    /// The process id on the rank's host.
    pub pid: u32,
    /// The path of its program there.
    pub executable: Arc<OsStr>,
    /// Its exit status as a shell shows it, once it has ended.
    pub status: Option<i32>,
    /// Whether a signal killed it.
    pub signalled: bool,
}
