//! The port at which PMIx tools call a running job, and the files below `$TMPDIR` that name it.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;
use prun_pmix_server::ToolPort;

use super::server_process::ServerProcess;
use crate::agent::session_dirs::SessionDirs;
use crate::sys::{self, poll::Wait};
use crate::text::last_lines;
use crate::variables::Table;
use crate::wire::invocation::Mode;
use crate::wire::query::Origin;

/// Further tools wait their turn.
const MOST_TOOLS: usize = 16;

#[derive(Default)]
pub(in crate::agent) struct Rendezvous {
    /// The port, with the name of the root's query socket.
    port: Option<(ToolPort, String)>,
    /// Another thread writes the files, since `$TMPDIR` may be slow.
    files: Arc<Mutex<Files>>,
    /// Each comes with the file in memory that takes its error messages.
    servers: Vec<(ServerProcess, File)>,
}

#[derive(Default)]
struct Files {
    written: Vec<PathBuf>,
    is_withdrawn: bool,
}

impl Rendezvous {
    /// Opens the port, and gives the work of writing the files. A job runs all the same where
    /// either fails.
    pub(in crate::agent) fn open(
        &mut self,
        origin: &Origin,
        folders: &SessionDirs,
    ) -> Option<impl FnOnce() + Send + use<>> {
        let port = ToolPort::open().ok()?;
        let wanted = port.rendezvous_files(origin.pid).ok()?;
        self.port = Some((port, origin.socket.clone()));
        let (files, folders) = (self.files.clone(), folders.clone());
        Some(move || {
            let mut files = files.lock().unwrap_or_else(PoisonError::into_inner);
            if files.is_withdrawn || folders.make_temp().is_err() {
                return;
            }
            // A tool gives up its whole search at a file that is not whole.
            let draft = folders.temp.join("rendezvous");
            for (name, text) in wanted {
                let path = folders.temp.join(name);
                let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path));
                files.written.extend(written.ok().and(Some(path)));
            }
        })
    }

    pub(in crate::agent) fn watch<T>(&self, wait: &mut Wait<T>, tag: T) {
        if let Some((port, _)) = &self.port
            && self.servers.len() < MOST_TOOLS
        {
            wait.readable(port, tag);
        }
    }

    /// Starts a server for the tool that has called. Gives a note for the user if that fails.
    pub(in crate::agent) fn accept(
        &mut self,
        folders: &SessionDirs,
        environment: &Table,
    ) -> Option<String> {
        let (port, socket) = self.port.as_ref()?;
        let start = |tool: std::net::TcpStream| {
            let errors = File::from(memfd_create(c"errors", MFdFlags::MFD_CLOEXEC)?);
            let (mode, stderr, tool) = (Mode::ATTACHED_TOOL, errors.as_fd(), Some(tool.as_fd()));
            let server = ServerProcess::start(mode, socket, folders, environment, stderr, tool)?;
            io::Result::Ok((server, errors))
        };
        match port.accept().map(|tool| tool.map(start)) {
            Ok(None) => None,
            Ok(Some(Ok(server))) => {
                self.servers.push(server);
                None
            }
            Ok(Some(Err(error))) => Some(cannot_serve(&sys::reason(&error))),
            // The call stays in the queue, and would wake this process for ever.
            Err(error) => {
                self.withdraw();
                Some(cannot_serve(&sys::reason(&error)))
            }
        }
    }

    pub(in crate::agent) fn servers(&self) -> Vec<Pid> {
        self.servers.iter().map(|(server, _)| server.pid).collect()
    }

    /// A child of the agent has ended. Gives a note for the user if it was a server that failed.
    pub(in crate::agent) fn handle_exit(&mut self, pid: Pid, has_failed: bool) -> Option<String> {
        let index = self.servers.iter().position(|it| it.0.pid == pid)?;
        let (server, mut errors) = self.servers.swap_remove(index);
        server.folders.remove();
        let mut said = Vec::new();
        let _ = errors.rewind().and_then(|()| errors.read_to_end(&mut said));
        let why = last_lines(&said, 1).pop();
        has_failed.then(|| cannot_serve(why.as_deref().unwrap_or("its server was killed")))
    }

    /// Takes no further calls.
    pub(in crate::agent) fn withdraw(&mut self) {
        self.port = None;
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        files.is_withdrawn = true;
        for path in files.written.drain(..) {
            let _ = fs::remove_file(path);
        }
    }

    /// Also ends the servers, which tell their tools the job's status if that is known.
    pub(in crate::agent) fn close(&mut self, status: Option<u8>) {
        self.withdraw();
        (self.servers.iter_mut()).for_each(|(server, _)| server.close(status));
    }
}

fn cannot_serve(why: &str) -> String {
    format!("cannot serve a PMIx tool: {why}")
}
