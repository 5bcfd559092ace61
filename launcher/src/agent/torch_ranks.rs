//! What a node does for PyTorch's ranks in torchrun's place: their variables, their arguments and
//! the error file in which `@record` leaves an exception.

use std::ffi::{CString, OsStr};
use std::fs::{self, DirBuilder, File};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::unistd::Pid;

use super::session_dirs::SessionDirs;
use crate::Exit;
use crate::sys::spawn::Mask;
use crate::variables::Table;
use crate::variables::torch::{THREADS, add_for_rank};
use crate::wire::Node;
use crate::wire::launch::{JobInfo, Layout};
use crate::wire::node_event::Cause;

const LOCAL_RANK_MACRO: &[u8] = b"${local_rank}";
/// A larger error file is not read, and the report shows the rank's standard error.
const MOST_ERROR_BYTES: u64 = 1 << 20;
/// The report has room for no more than this of a message or a traceback.
const MOST_TEXT_BYTES: usize = 2048;

/// Adds a rank's variables to its `own`, and gives its error file, if the job is for PyTorch.
pub(super) fn prepare(
    own: &mut Table,
    known: &Table,
    job: &JobInfo,
    (node, layout): (Node, &Layout),
    (rank, local_rank): (u32, usize),
    folders: &SessionDirs,
) -> Result<Option<PathBuf>, String> {
    let Some(torch) = &job.torch else {
        return Ok(None);
    };
    add_for_rank(own, known, job, (node, layout), (rank, local_rank))?;
    if let Some((threads, quota)) = own.get_mut(OsStr::new(THREADS)).zip(cpu_quota()) {
        let share = (quota / layout.bindings.len()).min(layout.cores[local_rank] as usize);
        *threads = share.max(1).to_string().into();
    }
    // This host may be unable to make a folder that the launching host has.
    let kept = torch.options.logs.as_ref().and_then(|logs| {
        let folder = logs.attempt_folder(node).join(local_rank.to_string());
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder);
        made.ok().map(|()| folder.join("error.json"))
    });
    let file = kept.unwrap_or_else(|| folders.shm.join(format!("error.{rank}.json")));
    // A run that was ended to let a node in has had the same folder.
    let _ = fs::remove_file(&file);
    own.insert("TORCHELASTIC_ERROR_FILE".into(), file.clone().into());
    Ok(Some(file))
}

/// How many CPUs' worth of time the cgroup allows, if that is less than the CPUs in sight, as it
/// is in most Kubernetes pods.
fn cpu_quota() -> Option<usize> {
    let usable = std::thread::available_parallelism().ok()?.get();
    (usable < Mask::of(Pid::from_raw(0)).ok()?.iter().count()).then_some(usable)
}

/// The command with the rank's number in place of torchrun's `${local_rank}`, if that is wanted.
pub(super) fn command(job: &JobInfo, argv: &[CString], local_rank: usize) -> Option<Vec<CString>> {
    let expand = |word: &CString| {
        let (word, mut expanded, mut done) = (word.as_bytes(), Vec::new(), 0);
        for at in memchr::memmem::find_iter(word, LOCAL_RANK_MACRO) {
            expanded.extend(
                word[done..at]
                    .iter()
                    .chain(local_rank.to_string().as_bytes()),
            );
            done = at + LOCAL_RANK_MACRO.len();
        }
        CString::new([&expanded, &word[done..]].concat()).ok()
    };
    let is_wanted = job.torch.as_ref()?.options.expands_local_rank;
    is_wanted.then(|| argv.iter().map(expand).collect())?
}

/// Gives the exception that has ended a rank, and the end of its traceback.
///
/// Python may take longer to exit than the peers that notice it, so a rank that the job's end has
/// cut short counts too, with the status that Python would have given.
pub(super) fn recorded_exception(
    file: &Path,
    exit: Exit,
    is_ending: bool,
) -> Option<(Cause, Vec<u8>)> {
    let exit = match exit {
        Exit::Code(0) => return None,
        Exit::Signal(_) if is_ending => Exit::Code(1),
        // Whoever has killed it is the cause.
        _ if exit == Exit::Signal(libc::SIGKILL as u8) => return None,
        _ => exit,
    };
    let (raised, text) = read(file)?;
    let (mut message, traceback) = parse(&text)?;
    let cut = (0..=MOST_TEXT_BYTES).rfind(|&at| message.is_char_boundary(at));
    message.truncate(cut.unwrap_or(0));
    let end = &traceback.as_bytes()[traceback.len().saturating_sub(MOST_TEXT_BYTES)..];
    let cause = Cause::Exception {
        exit,
        raised,
        message,
    };
    Some((cause, end.into()))
}

/// The file's own time is exact, where the one in it has only whole seconds.
fn read(file: &Path) -> Option<(Duration, Vec<u8>)> {
    let mut options = File::options();
    let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(file);
    let (file, mut text) = (file.ok()?, Vec::new());
    let written = file.metadata().ok()?.modified().ok()?;
    file.take(MOST_ERROR_BYTES).read_to_end(&mut text).ok()?;
    Some((written.duration_since(SystemTime::UNIX_EPOCH).ok()?, text))
}

/// Gives the message and the traceback. Other handlers than PyTorch's write only a message.
fn parse(text: &[u8]) -> Option<(String, String)> {
    let json: serde_json::Value = serde_json::from_slice(text).ok()?;
    let record = &json["message"];
    let message = record["message"].as_str().or(record.as_str())?;
    let traceback = record["extraInfo"]["py_callstack"].as_str();
    Some((message.into(), traceback.unwrap_or(message).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exception(text: &str, exit: Exit, is_ending: bool) -> Option<(Exit, String)> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        match recorded_exception(file.path(), exit, is_ending)?.0 {
            Cause::Exception { exit, message, .. } => Some((exit, message)),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn an_error_file_counts_if_it_is_whole_and_the_rank_has_failed() {
        let record = r#"{"message": {"message": "KeyError: 1", "extraInfo": {}}}"#;
        let (failed, term, kill) = (Exit::Code(1), Exit::Signal(15), Exit::Signal(9));
        let found = Some((failed, "KeyError: 1".into()));
        assert_eq!(exception(record, failed, false), found);
        assert_eq!(exception(record, term, true), found);
        assert_eq!(
            exception(r#"{"message": "KeyError: 1"}"#, failed, false),
            found
        );
        assert_eq!(exception(record, kill, false), None);
        assert_eq!(exception(record, Exit::Code(0), false), None);
        for text in ["", &record[..20], "[]", r#"{"message": 7}"#] {
            assert_eq!(exception(text, failed, false), None);
        }
        let long = format!(r#"{{"message": "x{}"}}"#, "é".repeat(5000));
        assert_eq!(exception(&long, failed, false).unwrap().1.len(), 2047);
    }
}
