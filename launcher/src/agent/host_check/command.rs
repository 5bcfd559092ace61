//! Finds and runs the host's tools, such as `srun` or `gdb`, for what they print.

use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::sys::path_search::search;
use crate::sys::poll::{after, await_readable};
use crate::sys::spawn::{Role, Setup, Spawn, c_environment, c_string};
use crate::sys::{self, reap};
use crate::variables::Table;
use crate::wire::host_check::{COMMAND_TIMEOUT, CommandError};

const MOST_OUTPUT: usize = 1 << 20;

/// Looks for a tool on `PATH`.
pub(crate) fn find(name: &str, variables: &Table) -> Option<PathBuf> {
    let path = variables.get(OsStr::new("PATH"));
    search(name.as_ref(), &[], path, "/".as_ref()).ok()
}

/// Starts a tool without input and in the C locale. Both its outputs go to `output`.
pub(crate) fn start(
    path: &Path,
    argv: &[CString],
    directory: Option<&Path>,
    variables: &Table,
    output: impl AsFd,
) -> io::Result<Pid> {
    let entries = c_environment(variables.iter().filter(|(name, _)| *name != "LC_ALL"));
    let entries = entries.iter().map(AsRef::as_ref).chain([c"LC_ALL=C"]);
    let directory = directory.map(c_string).transpose()?;
    let null = File::open("/dev/null")?;
    let spawn = Spawn {
        path: &c_string(path)?,
        argv,
        environment: &entries.collect::<Vec<&CStr>>(),
        fds: &[null.as_fd(), output.as_fd(), output.as_fd()],
        role: Role::Dependent,
        setup: Setup {
            directory: directory.as_deref(),
            ..Setup::default()
        },
    };
    Ok(spawn.run()?)
}

/// Gives both outputs of a tool that may hang, whatever its status.
pub(crate) fn output(
    path: &Path,
    args: &[&OsStr],
    variables: &Table,
) -> Result<String, CommandError> {
    output_within(COMMAND_TIMEOUT, path, args, None, variables).map_err(|error| {
        match error.kind() {
            io::ErrorKind::TimedOut => CommandError::TimedOut(path.into()),
            _ => CommandError::Unstarted(path.into(), sys::reason(&error)),
        }
    })
}

/// Does the same for a tool that may need longer, or a directory of its own.
pub(crate) fn output_within(
    limit: Duration,
    path: &Path,
    args: &[&OsStr],
    directory: Option<&Path>,
    variables: &Table,
) -> io::Result<String> {
    let argv = [path.as_os_str()].into_iter().chain(args.iter().copied());
    let argv = argv.map(c_string).collect::<io::Result<Vec<_>>>()?;
    let (mut reader, writer) = io::pipe()?;
    let child = start(path, &argv, directory, variables, writer)?;

    let deadline = after(Instant::now(), limit);
    let (mut bytes, mut buffer) = (Vec::new(), [0; 8192]);
    let result = loop {
        if !await_readable(&reader, Some(deadline)) {
            break Err(io::ErrorKind::TimedOut.into());
        }
        match reader.read(&mut buffer) {
            Ok(count @ 1..) if bytes.len() < MOST_OUTPUT => bytes.extend(&buffer[..count]),
            _ => break Ok(String::from_utf8_lossy(&bytes).into_owned()),
        }
    };
    // The agent reaps it.
    reap::signal_group(child, libc::SIGKILL);
    result
}

/// The first line that has any text, harmless to a terminal.
pub(crate) fn first_line(text: &str) -> String {
    let mut lines = text.lines();
    let first = lines.find_map(|line| crate::text::last_lines(line.trim().as_bytes(), 1).pop());
    first.unwrap_or_default()
}
