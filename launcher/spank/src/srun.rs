//! The plugin's part in srun: the options, and the root process that runs beside it.
//!
//! srun has one thread until it has read its options, so the environment may be changed till then.

use std::ffi::{CStr, OsString, c_char, c_int, c_void};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, io};

use crate::config::Config;
use crate::error::Error;
use crate::record::{self, ADDED, FLAG, Kind, OWN_FAILURE, Role, VERSION};
use crate::slurm::{OPTIONAL_MODE, Spank};
use crate::{TICKET, sys};

/// Each option's name, the name of its value and its help, in the order that `take_option` knows.
const OPTIONS: [[&CStr; 3]; 8] = [
    [
        c"prun",
        c"",
        c"Serve PMIx, PMI-1 and PMI-2 to the tasks, for any MPI",
    ],
    [
        c"no-prun",
        c"",
        c"Do not use prun for this step, if --prun is the default",
    ],
    [
        c"prun-map-by",
        c"POLICY",
        c"Map each node's tasks to its cores, NUMA nodes, ...; implies --prun",
    ],
    [
        c"prun-bind-to",
        c"OBJECT",
        c"Bind each task to a core, a NUMA node, ...; implies --prun",
    ],
    [
        c"prun-report-bindings",
        c"",
        c"Print each task's CPUs; implies --prun",
    ],
    [
        c"prun-accelerate",
        OPTIONAL_MODE,
        c"Replace MPI's collectives with prun's; MODE is tune, report or verify; implies --prun",
    ],
    [
        c"prun-mpi-profile",
        c"",
        c"At the end, show the time spent in MPI and which tasks the others waited for; implies --prun",
    ],
    [
        c"prun-backtrace",
        c"",
        c"Show where a task has crashed; implies --prun",
    ],
];
/// How long the root gets for an answer. It may have to be loaded from a busy file server.
const TIMEOUT: Duration = Duration::from_secs(60);

struct State {
    /// The last word of the options on whether the step is to be served.
    asked: Option<bool>,
    /// Whether a site's default may apply. `None` until the first component has been read.
    may_default: Option<bool>,
    mpi_variable: bool,
    map_by: Option<OsString>,
    bind_to: Option<OsString>,
    report: bool,
    accelerate: Option<OsString>,
    backtrace: Option<OsString>,
    profile: Option<OsString>,
    root: Option<Root>,
}

static STATE: Mutex<State> = Mutex::new(State {
    asked: None,
    may_default: None,
    mpi_variable: false,
    map_by: None,
    bind_to: None,
    report: false,
    accelerate: None,
    backtrace: None,
    profile: None,
    root: None,
});
/// What srun exits with by itself, once it does; and what it is to exit with instead.
static OWN_STATUS: AtomicU8 = AtomicU8::new(0);
static STATUS: AtomicU8 = AtomicU8::new(0);

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Root {
    process: Child,
    socket: UnixStream,
    /// srun forks helpers, which must not end the step when they exit.
    owner: u32,
}

impl Root {
    fn start(config: &Config) -> Result<Self, Error> {
        let agent = config.agent()?;
        let start = || {
            let (socket, theirs) = UnixStream::pair()?;
            socket.set_read_timeout(Some(TIMEOUT))?;
            let mut command = Command::new(&agent);
            command.args([FLAG, VERSION, Role::ROOT, &config.timeout.to_string()]);
            command.args(config.ports.map(|port| port.to_string()));
            // Spawned ranks' output goes to srun's own.
            command.stdin(OwnedFd::from(theirs));
            // SAFETY: `detach` makes only system calls.
            let process = unsafe { command.pre_exec(|| sys::detach(3)) }.spawn()?;
            Ok(Self {
                process,
                socket,
                owner: process::id(),
            })
        };
        start().map_err(|error| Error::Io(format!("run {}", agent.display()), error))
    }

    fn ask(&self, kind: &str, fields: &[OsString]) -> io::Result<(String, OsString)> {
        // A root that has refused has left its answer behind.
        let _ = sys::send(&self.socket, &record::encode(kind, fields));
        let (kind, mut fields) = record::read(&self.socket)?;
        Ok((kind, fields.pop().unwrap_or_default()))
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub(crate) fn begin(spank: Spank) {
    extern "C" fn set_status() {
        if let status @ 1.. = STATUS.load(Ordering::Relaxed) {
            // SAFETY: a null stream means all of them.
            unsafe { libc::fflush(std::ptr::null_mut()) };
            sys::exit(status);
        }
    }
    // SAFETY: the library is never unloaded. Coming before srun's own handler, this runs after it,
    // so that all plugins have had their last word.
    unsafe { libc::atexit(set_status) };
    register_options(spank);
    // Later srun sets it too. An interactive allocation has it as "none" without anyone's choice.
    state().mpi_variable =
        env::var_os("SLURM_MPI_TYPE").is_some_and(|kind| !kind.is_empty() && kind != "none");
    leave_enclosing_step();
}

/// Drops what would tie new tasks to the step that this command runs in.
pub(crate) fn leave_enclosing_step() {
    let Ok(added) = env::var(ADDED) else { return };
    for name in added
        .split(',')
        .filter(|name| !name.is_empty() && !name.contains('='))
        .chain([ADDED])
    {
        // SAFETY: Slurm's commands have one thread while they load their plugins.
        unsafe { env::remove_var(name) };
    }
}

/// slurmstepd is sent the options too, and complains of those that it does not know.
pub(crate) fn register_options(spank: Spank) {
    unsafe extern "C" fn take_option(number: c_int, value: *const c_char, remote: c_int) -> c_int {
        if remote == 0 {
            // SAFETY: Slurm passes a string or null.
            let value = unsafe { sys::strings(&value, 1) }.pop().unwrap_or_default();
            let mut state = state();
            state.asked = Some(number != 1);
            match number {
                2 | 3 if value.is_empty() => return -1,
                2 => state.map_by = Some(value),
                3 => state.bind_to = Some(value),
                4 => state.report = true,
                5 if value.is_empty() => state.accelerate = Some("yes".into()),
                5 => state.accelerate = Some(value),
                6 => state.profile = Some("yes".into()),
                7 => state.backtrace = Some("yes".into()),
                _ => {}
            }
        }
        0
    }
    (0..)
        .zip(OPTIONS)
        .for_each(|(number, option)| spank.register(number, option, take_option));
}

/// Whether srun's own options, in the first component, choose another MPI service or none.
fn options_opt_out() -> bool {
    unsafe extern "C" {
        static mut optind: c_int;
    }
    // SAFETY: no other thread exists. getopt has left it at the program's name, whose own
    // arguments must not count.
    let options = unsafe { optind }.max(0) as usize;
    env::args_os().take(options).any(|word| {
        let (name, _) = record::split_entry(&word);
        matches!(
            name.as_bytes(),
            b"--mpi" | b"--mp" | b"--pty" | b"--interactive" | b"--external-launcher"
        )
    })
}

/// Called once for each component of the step.
pub(crate) fn prepare(config: &Config) {
    let state = &mut *state();
    let may_default = *state
        .may_default
        .get_or_insert_with(|| config.by_default && !state.mpi_variable && !options_opt_out());
    // SAFETY: srun has one thread.
    unsafe { env::remove_var(TICKET) };
    if !state.asked.unwrap_or(may_default) {
        state.root = None;
        return;
    }
    let fail = |why: &str| -> ! {
        let way_out = if state.asked.is_none() {
            "\n  --no-prun runs the step without prun"
        } else {
            ""
        };
        sys::say(&format!("{why}{way_out}"));
        sys::exit(OWN_FAILURE)
    };
    let root = state
        .root
        .take()
        .map_or_else(|| Root::start(config), Ok)
        .unwrap_or_else(|why| fail(&why.to_string()));
    let or_variable = |option: &Option<OsString>, name: &str| {
        (option.clone())
            .or_else(|| env::var_os(name).filter(|value| !value.is_empty()))
            .unwrap_or("no".into())
    };
    let options = [
        state.map_by.clone().unwrap_or_default(),
        state.bind_to.clone().unwrap_or_default(),
        state.report.to_string().into(),
        or_variable(&state.accelerate, "PRUN_ACCELERATE"),
        or_variable(&state.profile, "PRUN_MPI_PROFILE"),
        or_variable(&state.backtrace, "PRUN_BACKTRACE"),
    ];
    let answer = root.ask(Kind::OPTIONS, &options);
    match answer.as_ref().map(|(kind, field)| (kind.as_str(), field)) {
        Ok((Kind::TICKET, ticket)) => {
            // SAFETY: srun has one thread.
            unsafe { env::set_var(TICKET, ticket) };
            state.root = Some(root);
        }
        Ok((Kind::EXIT, status)) => {
            drop(root);
            sys::exit(record::number(status).unwrap_or(OWN_FAILURE))
        }
        _ => {
            drop(root);
            let agent = config.agent().unwrap_or_default();
            fail(&format!(
                "{} did not answer the plugin; it must be the prun that came with it",
                agent.display()
            ))
        }
    }
}

pub(crate) fn launch() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), state: *mut c_void) -> c_int;
    }
    extern "C" fn note_status(status: c_int, _: *mut c_void) {
        OWN_STATUS.store(status as u8, Ordering::Relaxed);
    }
    if let Some(root) = &state().root {
        // SAFETY: the library is never unloaded. Coming after srun's own handler, this runs before
        // it, and so before `end`.
        unsafe { on_exit(note_status, std::ptr::null_mut()) };
        let _ = sys::send(&root.socket, &record::encode(Kind::LAUNCH, [""; 0]));
    }
}

pub(crate) fn end() {
    let Some(root) = state().root.take_if(|root| root.owner == process::id()) else {
        return;
    };
    let own = OWN_STATUS.load(Ordering::Relaxed).to_string();
    // Ranks that the tasks have spawned may run on for any time.
    let _ = root.socket.set_read_timeout(None);
    match root.ask(Kind::OVER, &[own.into()]) {
        Ok((kind, status)) if kind == Kind::EXIT => {
            STATUS.store(
                record::number(&status).unwrap_or(OWN_FAILURE),
                Ordering::Relaxed,
            );
        }
        Ok(_) => {}
        Err(_) => sys::say(
            "prun-root, the helper process of srun, was killed, which ends any tasks that use MPI",
        ),
    }
}
