//! Lets parallel debuggers start a job or attach to one, through MPIR or as PMIx tools.
//!
//! Under a debugger that has started prun, every rank is stopped at its `exec`, which works for any
//! MPI and for plain programs. The ranks get SIGCONT once the debugger has seen them.

mod mpir;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::fcntl::OFlag;
use prun::inspect::Inspector;
use prun::{Failure, Job, LaunchingTool, RankProcess, Running};

/// There is one of these in the process, as there is one set of MPIR symbols.
struct State {
    /// The PMIx tool that has started prun.
    tool: Option<LaunchingTool>,
    /// Whether this run's ranks are to be released after `MPIR_Breakpoint`.
    releases_ranks: bool,
    /// The job that the MPIR table lists.
    job: Option<Inspector>,
}

static STATE: Mutex<State> = Mutex::new(State {
    tool: None,
    releases_ranks: false,
    job: None,
});

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the command's `main`, and tells a PMIx tool that has started prun its exit status.
pub(crate) fn around(main: impl FnOnce() -> u8) -> u8 {
    state().tool = LaunchingTool::find();
    let status = main();
    let tool = state().tool.take();
    tool.into_iter().for_each(|tool| tool.finish(status));
    status
}

/// Starts one run of the job, with its ranks held if a debugger is waiting for them.
pub(crate) fn start(job: &mut Job) -> Result<Running, Failure> {
    mpir::set_table(&[]);
    let is_debugged = mpir::is_being_debugged();
    let tool_waits = state().tool.as_ref().is_some_and(LaunchingTool::awaits_job);
    job.report_processes = true;
    job.hold_for_debugger = is_debugged || tool_waits;
    // A forked agent would keep the breakpoints of a debugger that does not follow forks.
    job.owns_process &= !is_debugged;
    let running = job.start()?;
    let mut state = state();
    state.releases_ranks = is_debugged && !tool_waits && !job.stop_on_exec;
    state.job = None;
    if let Some(tool) = state.tool.as_mut().filter(|_| tool_waits)
        && let Err(error) = tool.serve(&running.inspector())
    {
        crate::say(&format!(
            "cannot serve the PMIx tool that started prun: {error}"
        ));
        running.control().stop(libc::SIGTERM);
    }
    Ok(running)
}

/// Every rank has started. A debugger that attaches later finds the table too.
pub(crate) fn handle_started(processes: &[RankProcess], running: &Running) {
    mpir::set_table(processes);
    state().job = Some(running.inspector());
    announce_spawned(&running.inspector());
    if std::mem::take(&mut state().releases_ranks) {
        running.control().signal(libc::SIGCONT);
    }
}

fn announce_spawned(job: &Inspector) {
    if let Some((program, args)) = mpir::is_being_debugged().then(mpir::daemon).flatten()
        && let Err(error) = job.start_daemons(&program, &args)
    {
        crate::say(&format!("cannot start the debugger's daemons: {error}"));
    }
    mpir::announce_spawned();
}

/// The job has failed for good, with this report.
pub(crate) fn handle_failure(report: &str) {
    if mpir::is_being_debugged() {
        mpir::announce_abort(report);
    }
}

/// The pipe through which an attached debugger asks for its daemons. Its name is under `/proc`, so
/// no file is left behind however prun ends.
pub(crate) struct AttachFifo {
    reader: OwnedFd,
    /// Without a writer the pipe would be readable for ever.
    _writer: OwnedFd,
}

impl AttachFifo {
    pub(crate) fn open() -> io::Result<Self> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let (pid, number) = (std::process::id(), writer.as_raw_fd());
        mpir::set_attach_fifo(&format!("/proc/{pid}/fd/{number}"));
        Ok(Self {
            reader,
            _writer: writer,
        })
    }

    /// Serves a request if one has come, without waiting for the hosts.
    pub(crate) fn serve(&self) {
        let is_asked = nix::unistd::read(&self.reader, &mut [0; 64]).is_ok();
        // Ranks that have yet to start are announced when they have.
        if let Some(job) = is_asked.then(|| state().job.clone()).flatten()
            && let Err(error) = std::thread::Builder::new().spawn(move || announce_spawned(&job))
        {
            crate::say(&format!("cannot start the debugger's daemons: {error}"));
        }
    }
}

impl AsFd for AttachFifo {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
