//! Having the host call a function of ours whenever it makes progress.
//!
//! MPI has a started collective advance while its rank is blocked in any other call. So non-blocking
//! and persistent calls are taken only where the host has such a hook, as it does for its own.

use std::ffi::c_int;
use std::io;
use std::mem::transmute;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::host::{Abi, Host, checked};

/// The releases whose progress engine this was tried with.
const TRIED_OPEN_MPI: [&str; 2] = ["Open MPI v4.", "Open MPI v5."];
const TRIED_MPICH: [&str; 3] = [
    "MPICH Version: 4.3",
    "MPICH Version: 5.",
    "MVAPICH Version: 4.",
];

/// MPICH's `MPIX_STREAM_NULL`, `MPIX_ASYNC_NOPROGRESS` and `MPIX_ASYNC_DONE`.
const STREAM_NULL: c_int = 0x3c00_0000;
const ASYNC_NOPROGRESS: c_int = 0;
const ASYNC_DONE: c_int = 1;

/// Advances what is pending, and gives how many requests it has completed.
type Hook = extern "C" fn() -> c_int;
type Poll = extern "C" fn(usize) -> c_int;
type Register = unsafe extern "C" fn(Hook) -> c_int;
type AsyncStart = unsafe extern "C" fn(Poll, usize, c_int) -> c_int;
type AsyncSpawn = unsafe extern "C" fn(usize, Poll, usize, c_int) -> c_int;
/// Says whether the hook has anything left to do.
type IsNeeded = fn() -> bool;

/// How the host is made to call our hook.
#[derive(Clone, Copy)]
pub(crate) enum Progress {
    /// Open MPI calls a registered function for the rest of the job.
    Registered(Register),
    /// MPICH polls an asynchronous task until that says that it is done.
    Polled(AsyncStart, AsyncSpawn),
}

/// Whether the host has our hook, or a task that calls it.
static IS_HOOKED: AtomicBool = AtomicBool::new(false);
static POLLED: OnceLock<(Hook, IsNeeded, AsyncSpawn)> = OnceLock::new();

/// MPICH's task. It ends when nothing is pending, so that other calls pay nothing for it.
extern "C" fn poll(task: usize) -> c_int {
    let Some((hook, is_needed, spawn)) = POLLED.get() else {
        return ASYNC_DONE;
    };
    match (hook(), is_needed()) {
        (0, true) => return ASYNC_NOPROGRESS,
        // Only by ending can a task tell MPICH of progress, so another takes over.
        // SAFETY: MPICH is polling this task.
        (_, true) => _ = unsafe { spawn(task, poll, 0, STREAM_NULL) },
        (_, false) => IS_HOOKED.store(false, Relaxed),
    }
    ASYNC_DONE
}

impl Progress {
    pub(crate) fn find(host: &Host, version: &str) -> Option<Self> {
        let is_among = |tried: &[&str]| tried.iter().any(|it| version.starts_with(it));
        #[allow(
            clippy::missing_transmute_annotations,
            reason = "the fields have the types"
        )]
        // SAFETY: those releases give the functions these parameters.
        unsafe {
            match host.abi {
                Abi::OpenMpi if is_among(&TRIED_OPEN_MPI) => Some(Self::Registered(transmute(
                    host.reaches(c"opal_progress_register")?,
                ))),
                // The older device, ch3, may sleep in its progress although it has tasks.
                Abi::Mpich if is_among(&TRIED_MPICH) && host.is_ch4() => Some(Self::Polled(
                    transmute(host.reaches(c"PMPIX_Async_start")?),
                    transmute(host.reaches(c"PMPIX_Async_spawn")?),
                )),
                _ => None,
            }
        }
    }

    /// Whether calls across nodes may be taken. After one of those a rank may still owe a message,
    /// and MPICH does not promise to poll its tasks while it waits for one-sided access.
    pub(crate) fn can_span_nodes(self) -> bool {
        matches!(self, Self::Registered(_))
    }

    /// Has the host's progress call `hook`, at least for as long as it is needed.
    pub(crate) fn attach(self, hook: Hook, is_needed: IsNeeded) -> io::Result<()> {
        if IS_HOOKED.load(Relaxed) {
            return Ok(());
        }
        // SAFETY: the library stays loaded for as long as the host may call it.
        checked(unsafe {
            match self {
                Self::Registered(register) => register(hook),
                Self::Polled(start, spawn) => {
                    POLLED.get_or_init(|| (hook, is_needed, spawn));
                    start(poll, 0, STREAM_NULL)
                }
            }
        })?;
        IS_HOOKED.store(true, Relaxed);
        Ok(())
    }
}
