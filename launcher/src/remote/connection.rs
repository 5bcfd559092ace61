//! A link to an agent, with the child process whose standard input and output it may be.

use std::ffi::{CStr, CString, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use itertools::chain;
use nix::fcntl::OFlag;
use nix::unistd::{ForkResult, Pid};

use crate::sys::poll::Wait;
use crate::sys::spawn::{Role, Setup, Spawn, c_string};
use crate::sys::{self, reap};
use crate::text::Tail;
use crate::wire::link::Link;

const LINES_KEPT: usize = 4;

/// An agent, or the login that leads to one.
#[derive(Debug)]
pub(crate) struct Connection {
    /// A link over TCP or through a pool has no process.
    pub(crate) pid: Option<Pid>,
    pub(crate) link: Link,
    /// The process's own input and output, once a TCP link has taken their place.
    replaced: Option<Box<Link>>,
    stderr: Option<File>,
    said: Tail,
}

pub(crate) enum Fork {
    Parent(Connection),
    Child { link: OwnedFd, stderr: OwnedFd },
}

impl Connection {
    /// `extra` becomes the child's descriptor 3.
    pub(crate) fn start(
        path: &Path,
        args: &[OsString],
        environment: &[CString],
        role: Role,
        extra: Option<BorrowedFd<'_>>,
        setup: Setup<'_>,
    ) -> io::Result<Self> {
        let argv = chain([path.as_os_str()], args.iter().map(OsString::as_os_str));
        let argv = argv.map(c_string).collect::<io::Result<Vec<_>>>()?;
        let environment: Vec<&CStr> = environment.iter().map(AsRef::as_ref).collect();
        Self::with_child(extra, |fds| {
            Ok(Spawn {
                path: &argv[0],
                argv: &argv,
                environment: &environment,
                fds,
                role,
                setup,
            }
            .run()?)
        })
    }

    /// `start` makes the child, and gives it these descriptors.
    pub(crate) fn with_child(
        extra: Option<BorrowedFd<'_>>,
        start: impl FnOnce(&[BorrowedFd<'_>]) -> io::Result<Pid>,
    ) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (stderr, their_stderr) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        sys::set_nonblocking(&stderr)?;
        let link = Link::new(ours.into(), None)?;
        let mut fds = vec![theirs.as_fd(), theirs.as_fd(), their_stderr.as_fd()];
        fds.extend(extra);
        Ok(Self {
            pid: Some(start(&fds)?),
            stderr: Some(stderr.into()),
            ..Self::without_process(link)
        })
    }

    /// Forks a child that goes on from this call with its ends of the link and of standard error.
    ///
    /// # Safety
    /// This process must have one thread.
    pub(crate) unsafe fn fork() -> io::Result<Fork> {
        let mut own = None;
        let connection = Self::with_child(None, |fds| {
            // SAFETY: the caller vouches for it.
            match unsafe { nix::unistd::fork() }? {
                ForkResult::Parent { child } => Ok(child),
                ForkResult::Child => {
                    own = Some([fds[0], fds[2]].map(|fd| fd.try_clone_to_owned()));
                    Ok(Pid::from_raw(0))
                }
            }
        });
        match own {
            Some([Ok(link), Ok(stderr)]) => Ok(Fork::Child { link, stderr }),
            // SAFETY: `_exit` is always sound. This copy must not act as its parent.
            Some(_) => unsafe { libc::_exit(125) },
            None => connection.map(Fork::Parent),
        }
    }

    pub(crate) fn without_process(link: Link) -> Self {
        Self {
            pid: None,
            link,
            replaced: None,
            stderr: None,
            said: Tail::default(),
        }
    }

    /// Goes on over another link. The process keeps its own, since it may end when that closes.
    pub(crate) fn replace_link(&mut self, link: Link) {
        let former = std::mem::replace(&mut self.link, link);
        self.replaced.get_or_insert_with(|| former.into());
    }

    pub(crate) fn watch<T: Copy>(&self, wait: &mut Wait<T>, tag: T) {
        self.link.watch(wait, tag);
        if let Some(stderr) = &self.stderr {
            wait.readable(stderr, tag);
        }
    }

    pub(crate) fn read_stderr(&mut self) {
        let mut buffer = [0; 4096];
        // As much as a pipe holds; a process that floods it must not keep us here.
        for _ in 0..16 {
            match self.stderr.as_mut().map(|stderr| stderr.read(&mut buffer)) {
                Some(Ok(count @ 1..)) => self.said.push(&buffer[..count]),
                Some(Err(error)) if sys::is_transient(&error) => return,
                _ => return self.stderr = None,
            }
        }
    }

    /// Adds to what it has said.
    pub(crate) fn note(&mut self, text: &[u8]) {
        self.said.push(text);
    }

    pub(crate) fn forget_stderr(&mut self) {
        self.said = Tail::default();
    }

    /// The last lines of its standard error.
    pub(crate) fn said(&mut self) -> Option<String> {
        self.read_stderr();
        let mut lines = crate::text::last_lines(self.said.bytes(), usize::MAX);
        // ssh_config may ask ssh to be verbose.
        lines.retain(|line| !line.starts_with("debug"));
        (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(LINES_KEPT)..].join("\n"))
    }

    pub(crate) fn kill(self) {
        if let Some(pid) = self.pid {
            reap::signal_group(pid, libc::SIGKILL);
        }
    }
}
