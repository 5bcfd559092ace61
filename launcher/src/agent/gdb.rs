//! Puts one rank under gdb, with a terminal of its own where the user has one.

use std::ffi::CString;
use std::io;

use super::host_check::command::find;
use super::output::{self, Kind};
use super::program::{LaunchError, Program};
use super::rank_launch::{AgentEnds, RankEnds};
use crate::Stream;
use crate::sys::spawn::c_string;
use crate::wire::Proc;
use crate::wire::node_event::Step;

/// The file and the arguments that run `program` under this host's gdb.
pub(super) fn command(program: &Program) -> Result<(CString, Vec<CString>), LaunchError> {
    let gdb = find("gdb", &program.variables);
    let gdb = gdb.and_then(|gdb| c_string(gdb).ok()).ok_or_else(|| {
        let advice = "gdb: not found in PATH; install it there, or debug a rank of another host";
        (Step::ExecProgram, advice.to_owned())
    })?;
    let own = [c"gdb", c"--quiet", c"--return-child-result", c"--args"].map(Into::into);
    let theirs = [&program.path].into_iter().chain(&program.argv[1..]);
    Ok((gdb, own.into_iter().chain(theirs.cloned()).collect()))
}

/// One terminal of this many rows and columns for all three of the rank's streams.
pub(super) fn streams(proc: Proc, size: (u16, u16)) -> io::Result<(AgentEnds, RankEnds)> {
    let (ours, theirs) = output::terminal(size)?;
    let kind = Kind {
        proc,
        stream: Stream::Stdout,
        terminal: true,
        alone: true,
        keep_tail: false,
    };
    let agent = AgentEnds {
        stdin: Some(ours.try_clone()?),
        stdout: (kind, ours),
        stderr: None,
    };
    let rank = RankEnds {
        stdin: Some(theirs.try_clone()?),
        stdout: theirs,
        stderr: None,
    };
    Ok((agent, rank))
}
