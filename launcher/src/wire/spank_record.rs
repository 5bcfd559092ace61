//! What the plugin and the `prun` binary say to each other. Both compile this file, so it uses
//! nothing but the standard library.
//!
//! A record is its length in four bytes, then fields that each end in NUL. The first is its kind.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;

/// `prun` is run with this flag, [`VERSION`] and a [`Role`].
pub(crate) const FLAG: &str = "--prun-spank";
/// Any change to this file needs a new one.
pub(crate) const VERSION: &str = "3";
/// Names the variables that a task got from us. Its prefix carries it past `--export=NONE`.
pub(crate) const ADDED: &str = "SLURM_PRUN_ADDED";
/// The address from which srun launched the step, as Slurm tells each task.
pub(crate) const SRUN_HOST: &str = "SLURM_SRUN_COMM_HOST";
/// Where the agent has the file in which it names its folders until it has removed them.
pub(crate) const NOTE_FD: RawFd = 3;
/// The status for a failure of prun itself.
pub(crate) const OWN_FAILURE: u8 = 125;
/// The byte by which the agent lets slurmstepd go on after a task's end.
pub(crate) const RELEASE: u8 = 0;
/// The byte that it sends first if it needs longer, since Slurm ends it with the
/// node's last task and spawned ranks may still be running.
pub(crate) const STILL_BUSY: u8 = 1;
/// Well above what the kernel allows a program's arguments and environment.
const MAX_RECORD: usize = 64 << 20;

pub(crate) struct Role;

impl Role {
    /// Beside srun, with a socket to it as standard input. The seconds to wait for nodes follow,
    /// and the first and the last port that it may take.
    pub(crate) const ROOT: &str = "root";
    /// On a node, with the step's socket as standard input. A task sends a socket of its own through it;
    /// slurmstepd says that one has ended (its local id and wait status), and waits for [`RELEASE`].
    pub(crate) const NODE: &str = "node";
    /// After an agent that was killed, with its note as standard input.
    pub(crate) const SWEEP: &str = "sweep";
}

pub(crate) struct Kind;

impl Kind {
    /// srun to the root: the `--prun-map-by` and `--prun-bind-to` values, whether to report, the
    /// mode of `--prun-accelerate`, and whether `--prun-mpi-profile` and `--prun-backtrace` are on.
    pub(crate) const OPTIONS: &str = "options";
    /// The answer: how to reach the root, as the words `ALARM-PORT ALARM-WORD PORT SECRET`. A task
    /// that gets no agent sends that word and its error to that UDP port, and is answered.
    pub(crate) const TICKET: &str = "ticket";
    /// srun to the root: the tasks are about to start.
    pub(crate) const LAUNCH: &str = "launch";
    /// srun to the root: the step is over, and srun is about to exit with this status.
    pub(crate) const OVER: &str = "over";
    /// A task to its agent: the ticket, the seconds to wait for nodes, its pid, local id and rank
    /// within its component, the node's count of tasks, the step's cores, the count of its
    /// arguments, those, and its environment.
    pub(crate) const TASK: &str = "task";
    /// Go on. For a task, the agent's pid follows, and then changes to its environment: `NAME=VALUE`,
    /// or a `NAME` to remove.
    pub(crate) const GO: &str = "go";
    /// Exit with this status. The user has been told why.
    pub(crate) const EXIT: &str = "exit";
    /// An agent to a task: it cannot reach the root, for this reason.
    pub(crate) const CUT_OFF: &str = "cut off";
}

pub(crate) fn encode<T: AsRef<OsStr>>(kind: &str, fields: impl IntoIterator<Item = T>) -> Vec<u8> {
    let mut record = [&[0; 4], kind.as_bytes(), b"\0"].concat();
    for field in fields {
        record.extend_from_slice(field.as_ref().as_bytes());
        record.push(0);
    }
    let length = u32::try_from(record.len() - 4).unwrap_or(u32::MAX);
    record[..4].copy_from_slice(&length.to_le_bytes());
    record
}

/// Waits for a record, and gives its kind and the other fields.
pub(crate) fn read(mut from: impl Read) -> io::Result<(String, Vec<OsString>)> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_RECORD {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; length];
    from.read_exact(&mut body)?;
    let body = body.strip_suffix(b"\0").ok_or(io::ErrorKind::InvalidData)?;
    let mut fields = body.split(|&byte| byte == 0).map(OsStr::from_bytes);
    let kind = fields.next().unwrap_or_default().to_string_lossy().into();
    Ok((kind, fields.map(Into::into).collect()))
}

pub(crate) fn number<T: std::str::FromStr>(field: &OsStr) -> Option<T> {
    field.to_str()?.parse().ok()
}

/// An entry of an environment as its name, and its value if it has one.
pub(crate) fn split_entry(entry: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut parts = entry
        .as_bytes()
        .splitn(2, |&byte| byte == b'=')
        .map(OsStr::from_bytes);
    (parts.next().unwrap_or_default(), parts.next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_read_whole_or_not_at_all() {
        let bytes = encode("kind", ["", "a=b\n"]);
        assert_eq!(
            read(&bytes[..]).unwrap(),
            ("kind".into(), vec!["".into(), "a=b\n".into()])
        );
        assert!((0..bytes.len()).all(|cut| read(&bytes[..cut]).is_err()));
        assert!(read(&[255; 8][..]).is_err() && read(&[0; 4][..]).is_err());
    }
}
