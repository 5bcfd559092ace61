//! The socket by which a node's agent hears of its tasks, and the tasks that wait at it.

use std::ffi::{OsStr, OsString};
use std::io::{self, IoSliceMut, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::Pid;

use crate::Exit;
use crate::sys::reap::Remains;
use crate::variables::{self, Table};
use crate::wire::secret::Secret;
use crate::wire::spank_record::{self as record, ADDED, Kind, SRUN_HOST, number, split_entry};

/// A task describes itself as soon as it has sent its socket.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Only slurmstepd and the tasks, until they exec, hold its other end.
pub(super) struct StepdSocket(pub(super) UnixStream);

pub(super) enum Message {
    /// `None` if it died while it spoke.
    Task(Option<(Task, Box<StepInfo>)>),
    /// The task with this local id has ended. slurmstepd waits until it is [answered](StepdSocket::answer).
    Ended(u32, Exit, Remains),
    Closed,
}

/// What all tasks of a node say alike.
pub(super) struct StepInfo {
    pub(super) root: SocketAddr,
    pub(super) secret: Secret,
    pub(super) timeout: Duration,
    pub(super) host: String,
    pub(super) size: u32,
    pub(super) local_size: usize,
    /// The first rank of this component.
    pub(super) first: u32,
    /// In Slurm's numbering.
    pub(super) cores: String,
    pub(super) argv: Vec<OsString>,
}

pub(super) struct Task {
    pub(super) pid: Pid,
    pub(super) local_id: u32,
    pub(super) rank: u32,
    /// Its socket and its environment, until it has been answered.
    waiting: Option<(UnixStream, Table)>,
    /// Its socket from then until its exec, if it is to stop there.
    pub(super) until_exec: Option<UnixStream>,
}

impl StepdSocket {
    pub(super) fn receive(&self) -> Message {
        let (mut notice, mut space) = ([[0; 4]; 2], nix::cmsg_space!(RawFd));
        let mut data = [IoSliceMut::new(notice.as_flattened_mut())];
        let Ok(message) = recvmsg::<()>(
            self.0.as_raw_fd(),
            &mut data,
            Some(&mut space),
            MsgFlags::MSG_CMSG_CLOEXEC,
        ) else {
            return Message::Closed;
        };
        match (
            message.bytes,
            message.cmsgs().ok().and_then(|mut all| all.next()),
        ) {
            (0, _) => Message::Closed,
            (_, Some(ControlMessageOwned::ScmRights(fds))) => {
                // SAFETY: the kernel has just made this descriptor.
                Message::Task(
                    fds.first()
                        .and_then(|&fd| read_task(unsafe { UnixStream::from_raw_fd(fd) })),
                )
            }
            (8, _) => {
                let status = ExitStatus::from_raw(i32::from_le_bytes(notice[1]));
                let exit = status
                    .signal()
                    .map_or(Exit::Code(status.code().unwrap_or(1) as u8), |signal| {
                        Exit::Signal(signal as u8)
                    });
                let remains = Remains {
                    used: None,
                    dumped_core: status.core_dumped(),
                };
                Message::Ended(u32::from_le_bytes(notice[0]), exit, remains)
            }
            _ => Message::Task(None),
        }
    }

    pub(super) fn answer(&self, byte: u8) {
        let _ = (&self.0).write(&[byte]);
    }
}

impl AsFd for StepdSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn read_task(socket: UnixStream) -> Option<(Task, Box<StepInfo>)> {
    socket.set_read_timeout(Some(TIMEOUT)).ok()?;
    socket.set_write_timeout(Some(TIMEOUT)).ok()?;
    let (_, fields) = record::read(&socket).ok()?;
    let [
        ticket,
        timeout,
        pid,
        local_id,
        own_rank,
        local_size,
        cores,
        argc,
        rest @ ..,
    ] = &fields[..]
    else {
        return None;
    };
    let (argv, entries) = rest.split_at_checked(number(argc)?)?;
    let pairs = entries.iter().map(|entry| split_entry(entry));
    let environment: Table = pairs
        .filter_map(|(name, value)| Some((name.into(), value?.into())))
        .collect();
    let given = |name: &str| environment.get(OsStr::new(name));
    let [_, _, port, secret] = ticket.to_str()?.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    // These variables count across the components of a step, which SPANK's own items do not.
    let rank: u32 = number(given("SLURM_PROCID")?)?;
    let step = StepInfo {
        root: SocketAddr::new(number(given(SRUN_HOST)?)?, port.parse().ok()?),
        secret: Secret::from_text(secret)?,
        timeout: Duration::from_secs(number(timeout)?),
        host: given("SLURMD_NODENAME")?.to_str()?.into(),
        size: number(given("SLURM_STEP_NUM_TASKS")?)?,
        local_size: number(local_size)?,
        first: rank.checked_sub(number(own_rank)?)?,
        cores: cores.to_str()?.into(),
        argv: argv.into(),
    };
    let pid = Pid::from_raw(number(pid).filter(|&pid| pid > 1)?);
    let task = Task {
        pid,
        local_id: number(local_id)?,
        rank,
        waiting: Some((socket, environment)),
        until_exec: None,
    };
    Some((task, Box::new(step)))
}

impl Task {
    /// Keeps it from starting.
    pub(super) fn refuse(&mut self, kind: &str, field: &str) {
        if let Some((mut socket, _)) = self.waiting.take() {
            let _ = socket.write_all(&record::encode(kind, [field]));
        }
    }

    /// Makes it stop before its program's first instruction, when the exec closes its socket. It
    /// cannot be traced sooner, since it is a copy of slurmstepd.
    pub(super) fn stop_at_exec(&mut self) -> io::Result<()> {
        if let Some((socket, _)) = &self.waiting {
            self.until_exec = Some(socket.try_clone()?);
            crate::sys::stop_on_hang_up(socket, self.pid)?;
        }
        Ok(())
    }

    /// Lets it start, with the variables that `ours` gives for an environment of the user's own.
    pub(super) fn start(&mut self, ours: impl FnOnce(&Table) -> Table) -> io::Result<()> {
        let Some((mut socket, environment)) = self.waiting.take() else {
            return Ok(());
        };
        // Slurm's own PMI service sets some of these, if it was asked for as well.
        let (stale, own): (Table, Table) = environment
            .into_iter()
            .partition(|(name, _)| variables::is_of_enclosing_job(name));
        let mut ours = ours(&own);
        let added: Vec<_> = ours
            .keys()
            .filter(|name| !own.contains_key(*name))
            .map(OsString::as_os_str)
            .collect();
        let added = added.join(OsStr::new(","));
        ours.insert(ADDED.into(), added);
        let set = ours
            .into_iter()
            .map(|(name, value)| [name, value].join(OsStr::new("=")));
        let agent = OsString::from(std::process::id().to_string());
        let fields = [agent].into_iter().chain(stale.into_keys()).chain(set);
        socket.write_all(&record::encode(Kind::GO, fields))
    }
}
