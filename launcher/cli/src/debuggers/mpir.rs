//! The symbols of the MPIR process acquisition interface, version 1.1.
//!
//! A debugger reads and writes them while this process is stopped. They belong to the command and
//! not to the library, which must not make its host process look like a launcher.

#![allow(non_upper_case_globals, reason = "the interface fixes the names")]

use std::collections::HashMap;
use std::ffi::{CString, OsString, c_char, c_int};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU8};
use std::sync::{Mutex, PoisonError};

use prun::RankProcess;

const DEBUG_NULL: c_int = 0;
const DEBUG_SPAWNED: c_int = 1;
const DEBUG_ABORTING: c_int = 2;

/// `MPIR_PROCDESC`, with the addresses of its two strings.
#[repr(C)]
struct Description {
    host_name: usize,
    executable_name: usize,
    pid: c_int,
}

/// `#[used]` keeps the compiler from taking a variable that prun never writes for a constant.
macro_rules! symbols {
    ($($(#[$doc:meta])* $name:ident: $kind:ty = $value:expr;)*) => {
        $($(#[$doc])* #[used] #[unsafe(no_mangle)] static $name: $kind = $value;)*
    };
}

symbols! {
    /// The debugger sets this to 1.
    MPIR_being_debugged: AtomicI32 = AtomicI32::new(0);
    MPIR_proctable: AtomicPtr<Description> = AtomicPtr::new(std::ptr::null_mut());
    MPIR_proctable_size: AtomicI32 = AtomicI32::new(0);
    MPIR_debug_state: AtomicI32 = AtomicI32::new(DEBUG_NULL);
    MPIR_debug_abort_string: AtomicPtr<c_char> = AtomicPtr::new(std::ptr::null_mut());
    /// This process is no rank. Of this symbol and the next two, only the presence counts.
    MPIR_i_am_starter: AtomicI32 = AtomicI32::new(1);
    /// prun releases the ranks, so the debugger need attach to only some of them.
    MPIR_partial_attach_ok: AtomicI32 = AtomicI32::new(1);
    /// The ranks are held before their first instruction.
    MPIR_acquired_pre_main: AtomicI32 = AtomicI32::new(1);
    /// The debugger names its daemon here. Each argument ends with a NUL, and an empty one is the end.
    MPIR_executable_path: [AtomicU8; 256] = [const { AtomicU8::new(0) }; 256];
    MPIR_server_arguments: [AtomicU8; 1024] = [const { AtomicU8::new(0) }; 1024];
    /// A debugger that has attached writes a byte to this file to have its daemons started.
    MPIR_attach_fifo: [AtomicU8; 256] = [const { AtomicU8::new(0) }; 256];
}

/// What the table's addresses lead to.
static TABLE: Mutex<(Vec<Description>, Vec<CString>)> = Mutex::new((Vec::new(), Vec::new()));

/// The debugger has a breakpoint here.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn MPIR_Breakpoint() {
    // An empty function could be merged with others, and its calls dropped.
    std::hint::black_box(MPIR_debug_state.load(SeqCst));
}

pub(super) fn is_being_debugged() -> bool {
    MPIR_being_debugged.load(SeqCst) != 0
}

/// Lists these processes in place of any earlier ones.
pub(super) fn set_table(processes: &[RankProcess]) {
    // Debuggers fetch a string only once if its rows share one address.
    let mut strings = HashMap::<&[u8], CString>::new();
    let mut address = |text| {
        let string = strings.entry(text).or_insert_with(|| c_string(text));
        string.as_ptr().expose_provenance()
    };
    let mut rows = Vec::with_capacity(processes.len());
    for process in processes {
        rows.push(Description {
            host_name: address(process.host.as_bytes()),
            executable_name: address(process.executable.as_bytes()),
            pid: process.pid as c_int,
        });
    }
    // A debugger may attach between any two of these steps.
    MPIR_debug_state.store(DEBUG_NULL, SeqCst);
    MPIR_proctable_size.store(0, SeqCst);
    let first = rows
        .first_mut()
        .map_or(std::ptr::null_mut(), std::ptr::from_mut);
    MPIR_proctable.store(first, SeqCst);
    MPIR_proctable_size.store(rows.len() as c_int, SeqCst);
    *TABLE.lock().unwrap_or_else(PoisonError::into_inner) = (rows, strings.into_values().collect());
}

fn c_string(text: &[u8]) -> CString {
    CString::new(text.split(|&byte| byte == 0).next().unwrap_or_default()).unwrap_or_default()
}

/// Says that the table is whole. It returns once a debugger has let this process go on.
pub(super) fn announce_spawned() {
    MPIR_debug_state.store(DEBUG_SPAWNED, SeqCst);
    MPIR_Breakpoint();
}

/// Says that the job has failed, and why. It returns as [`announce_spawned`] does.
pub(super) fn announce_abort(reason: &str) {
    MPIR_debug_abort_string.store(c_string(reason.as_bytes()).into_raw(), SeqCst);
    MPIR_debug_state.store(DEBUG_ABORTING, SeqCst);
    MPIR_Breakpoint();
}

/// Returns the program and the arguments of the debugger's daemon, if it has named one.
pub(super) fn daemon() -> Option<(OsString, Vec<OsString>)> {
    let strings = |array: &[AtomicU8]| {
        let bytes: Vec<_> = array.iter().map(|byte| byte.load(SeqCst)).collect();
        let words = bytes
            .split(|&byte| byte == 0)
            .take_while(|it| !it.is_empty());
        Vec::from_iter(words.map(|word| OsString::from_vec(word.into())))
    };
    let program = strings(&MPIR_executable_path).into_iter().next()?;
    Some((program, strings(&MPIR_server_arguments)))
}

pub(super) fn set_attach_fifo(path: &str) {
    let slots = MPIR_attach_fifo.iter().zip(path.bytes());
    slots.for_each(|(slot, byte)| slot.store(byte, SeqCst));
}
