//! Starts the process that serves one tool, and tells it when the job is over.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use itertools::Itertools;
use nix::unistd::Pid;

use crate::agent::session_dirs::{SessionDirs, random_name};
use crate::sys::abstract_socket;
use crate::sys::spawn::{Role, Setup, Spawn, c_environment, c_string};
use crate::variables::Table;
use crate::wire::PROTOCOL;
use crate::wire::invocation::AGENT_FLAG;

pub(super) struct ServerProcess {
    pub(super) pid: Pid,
    /// Its private folder, which is both of these.
    pub(super) folders: SessionDirs,
    /// Its standard input. It ends once this has carried the job's status, or is closed.
    input: Option<UnixStream>,
}

impl ServerProcess {
    /// `socket` names the root's query socket. `tool` becomes descriptor 3, and its hang-up is the
    /// tool's end.
    pub(super) fn start(
        mode: &str,
        socket: &str,
        parent_folders: &SessionDirs,
        environment: &Table,
        stderr: BorrowedFd<'_>,
        tool: Option<BorrowedFd<'_>>,
    ) -> io::Result<Self> {
        let folder = parent_folders.shm.join(random_name()?);
        let words = ["prun", AGENT_FLAG, PROTOCOL, mode, socket].map(OsStr::new);
        let words = words.into_iter().chain([folder.as_os_str()]);
        let argv: Vec<_> = words.map(c_string).try_collect()?;
        let folders = SessionDirs {
            temp: folder.clone(),
            shm: folder,
        };
        folders.make_temp()?;
        let (input, its_input) = UnixStream::pair()?;
        let entries = c_environment(environment);
        let spawn = Spawn {
            // The file may have been replaced since this process started.
            path: c"/proc/self/exe",
            argv: &argv,
            environment: &Vec::from_iter(entries.iter().map(AsRef::as_ref)),
            fds: &Vec::from_iter([its_input.as_fd(), stderr, stderr].into_iter().chain(tool)),
            role: Role::Keeper,
            setup: Setup::default(),
        };
        Ok(Self {
            pid: spawn.run()?,
            folders,
            input: Some(input),
        })
    }

    /// Has the process end, after it has told its tool the job's status if that is known.
    pub(super) fn close(&mut self, status: Option<u8>) {
        if let Some(input) = self.input.take() {
            // A process that has ended needs no word.
            let _ = abstract_socket::send_all(&input, status.as_slice(), Instant::now());
        }
    }
}
