//! Runs a program that may hang, for what it prints.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Instant;

use crate::sys::poll::await_readable;
use crate::sys::spawn::{Role, Setup, Spawn, c_environment, c_string};
use crate::sys::{self, reap};
use crate::variables::Table;
use crate::wire::host_check::{COMMAND_TIMEOUT, CommandError};

const MOST_OUTPUT: usize = 1 << 20;

/// Both its outputs, whatever its status; or why there are none.
pub(super) fn output(
    path: &Path,
    args: &[&OsStr],
    variables: &Table,
) -> Result<String, CommandError> {
    run(path, args, variables).map_err(|error| match error.kind() {
        io::ErrorKind::TimedOut => CommandError::TimedOut(path.into()),
        _ => CommandError::Unstarted(path.into(), sys::reason(&error)),
    })
}

fn run(path: &Path, args: &[&OsStr], variables: &Table) -> io::Result<String> {
    let argv = [path.as_os_str()].into_iter().chain(args.iter().copied());
    let argv = argv.map(c_string).collect::<io::Result<Vec<_>>>()?;
    let entries = variables.iter().filter(|(name, _)| *name != "LC_ALL");
    let mut entries = c_environment(entries);
    entries.push(c"LC_ALL=C".into());
    let (null, (mut reader, writer)) = (File::open("/dev/null")?, io::pipe()?);
    let child = Spawn {
        path: &argv[0],
        argv: &argv,
        environment: &entries.iter().map(AsRef::as_ref).collect::<Vec<&CStr>>(),
        fds: &[null.as_fd(), writer.as_fd(), writer.as_fd()],
        role: Role::Dependent,
        setup: Setup::default(),
    }
    .run()?;
    drop(writer);

    let deadline = Instant::now() + COMMAND_TIMEOUT;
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
pub(super) fn first_line(text: &str) -> String {
    let mut lines = text.lines();
    let first = lines.find_map(|line| crate::text::last_lines(line.trim().as_bytes(), 1).pop());
    first.unwrap_or_default()
}
