//! Starts jobs for `prun._job`. Nothing here waits for a job: Python does that on its descriptor,
//! and so can handle signals and serve an event loop meanwhile.

use std::ffi::OsString;
use std::io::{Seek, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prun::binding::{self, Request};
use prun::options::{OptionError, Value};
use prun::{
    Control, Event, Exit, FailureKind, Job, NoEvent, Plan, Program, RankResult, Running, Stream,
};
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

pyo3::import_exception!(prun._errors, StartError);

/// The most events that one call takes, so that a job that writes without end starves nothing.
const BATCH: usize = 64;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<RunningJob>()
}

#[derive(FromPyObject)]
enum Input {
    Bytes(PyBackedBytes),
    Descriptor(RawFd),
}

impl Input {
    fn open(self) -> std::io::Result<OwnedFd> {
        match self {
            // A file needs nobody to feed it while the job runs.
            Self::Bytes(bytes) => {
                let mut file = tempfile::tempfile()?;
                file.write_all(&bytes)?;
                file.rewind()?;
                Ok(file.into())
            }
            Self::Descriptor(..0) => Err(std::io::Error::from_raw_os_error(libc::EBADF)),
            Self::Descriptor(number) => {
                // SAFETY: the descriptor is only duplicated, which fails if it is not open.
                unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()
            }
        }
    }
}

#[derive(IntoPyObject)]
enum Taken {
    /// The rank, the stream, the bytes and the job.
    Output(u32, &'static str, Vec<u8>, u32),
    Note(String),
}

/// The fields of `prun.Usage`, of `prun.RankResult` and of `prun.Outcome`, in their order.
type UsageFields = (f64, f64, f64, f64, u64);
type RankFields = (u32, String, Option<i32>, u32, Option<UsageFields>);
type OutcomeFields = (
    u8,
    Option<&'static str>,
    String,
    Option<usize>,
    Vec<RankFields>,
);

/// A job that has been started. Dropping it kills the job.
#[pyclass(module = "prun._native", frozen)]
struct RunningJob {
    /// It is `None` only in the destructor.
    events: Mutex<Option<Events>>,
    control: Control,
    /// Readable while an event waits, and from the job's end on.
    #[pyo3(get)]
    descriptor: RawFd,
    owner: u32,
}

struct Events {
    running: Running,
    plan: Option<Arc<Plan>>,
}

#[pymethods]
impl RunningJob {
    /// Each option comes with the number of its program, or with `None` if it is the whole job's.
    // The GIL is kept, since another thread could change the environment while it is being read.
    #[new]
    fn new(
        commands: Vec<Vec<OsString>>,
        options: Vec<(Option<usize>, String, OsString)>,
        input: Option<Input>,
        agent: PathBuf,
    ) -> PyResult<Self> {
        let mut job = Job::new(Vec::new(), Request::default());
        for command in commands {
            let (path, args) = (command.split_first())
                .ok_or_else(|| PyValueError::new_err("the command is empty"))?;
            job.programs.push(Program::new(path).with_args(args));
            job.placement.programs.push(binding::Program::default());
        }
        job.agent = Some(agent);
        for (program, name, value) in options {
            set(&mut job, program, &name, &value).map_err(refusal)?;
        }
        job.input.source = input.map(Input::open).transpose()?.map(Arc::new);
        let running = (job.start())
            .map_err(|failure| StartError::new_err((failure.to_string(), failure.status())))?;
        Ok(Self {
            control: running.control(),
            descriptor: running.descriptor()?.as_raw_fd(),
            owner: std::process::id(),
            events: Mutex::new(Some(Events {
                running,
                plan: None,
            })),
        })
    }

    /// Adds the output and the notes that wait to a deque, and says whether the job is over. Ctrl-C
    /// could strike between a return and the caller's keeping of the value, which would lose them.
    fn take_into(&self, queue: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Some(taken) = self.take()? else {
            return Ok(true);
        };
        queue.call_method1("extend", (taken,)).map(|_| false)
    }

    /// How the job ended, or `None` while it runs.
    fn outcome(&self) -> PyResult<Option<OutcomeFields>> {
        let mut events = self.events()?;
        let running = &mut events.as_mut().expect("a live object").running;
        Ok(running.wait_within(Duration::ZERO).map(|outcome| {
            let (failure, ranks) = (outcome.failure.as_ref(), &outcome.ranks);
            let kind = failure.map(prun::Failure::kind);
            let failed = (ranks.iter()).position(|rank| kind == Some(FailureKind::Rank(rank.id)));
            let report = failure.map(ToString::to_string).unwrap_or_default();
            let ranks = ranks.iter().map(rank_fields).collect();
            (outcome.status(), kind.map(kind_name), report, failed, ranks)
        }))
    }

    /// Signals every rank, and with `stop` also ends the job.
    fn signal(&self, py: Python<'_>, signal: i32, stop: bool) -> PyResult<()> {
        self.refuse_fork()?;
        let checked = Value::new(&signal.to_string()).signal();
        let signal = checked.map_err(|why| PyValueError::new_err(format!("{signal}: {why}")))?;
        py.detach(|| match stop {
            true => self.control.stop(signal),
            false => self.control.signal(signal),
        });
        Ok(())
    }
}

impl RunningJob {
    /// Gives `None` once the job is over.
    fn take(&self) -> PyResult<Option<Vec<Taken>>> {
        let (mut events, mut taken) = (self.events()?, Vec::new());
        let Events { running, plan } = events.as_mut().expect("a live object");
        for _ in 0..BATCH {
            match running.next_event_within(Duration::ZERO) {
                Ok(Event::Output {
                    job,
                    rank,
                    stream,
                    bytes,
                    ..
                }) => {
                    let stream = match stream {
                        Stream::Stdout => "stdout",
                        Stream::Stderr => "stderr",
                    };
                    taken.push(Taken::Output(rank, stream, bytes, job));
                }
                Ok(Event::Note(note)) => taken.push(Taken::Note(note)),
                Ok(Event::Placed(placed)) => *plan = Some(placed),
                Ok(Event::Bound(all)) => {
                    let placement = plan.as_ref().expect("a placed job").placement();
                    let bindings = all.iter().enumerate();
                    let lines =
                        bindings.map(|(rank, it)| placement.describe_binding(rank, Some(it)));
                    taken.extend(lines.map(Taken::Note));
                }
                Ok(_) => {}
                Err(NoEvent::Ended) if taken.is_empty() => return Ok(None),
                Err(_) => break,
            }
        }
        Ok(Some(taken))
    }

    fn refuse_fork(&self) -> PyResult<()> {
        match self.owner == std::process::id() {
            true => Ok(()),
            false => Err(PyRuntimeError::new_err(
                "a forked child cannot use its parent's jobs",
            )),
        }
    }

    fn events(&self) -> PyResult<MutexGuard<'_, Option<Events>>> {
        self.refuse_fork()?;
        Ok(self.events.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for RunningJob {
    /// A job that still runs takes a moment to kill, in which other threads may go on.
    fn drop(&mut self) {
        let events = self
            .events
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner);
        Python::try_attach(|py| py.detach(|| *events = None));
    }
}

/// An option that only programs have is set for each, where it is given for the whole job.
fn set(
    job: &mut Job,
    program: Option<usize>,
    name: &str,
    value: &OsString,
) -> Result<(), OptionError> {
    let Some(program) = program else {
        return match job.set(name, value) {
            Err(OptionError::ForProgram(_)) => (0..job.programs.len())
                .try_for_each(|program| job.set_for_program(program, name, value)),
            result => result,
        };
    };
    job.set_for_program(program, name, value)
}

fn refusal(error: OptionError) -> PyErr {
    let keyword = |name: &str| name.replace('-', "_");
    match error {
        OptionError::Unknown(name) => PyTypeError::new_err(format!(
            "there is no option '{}' for a job that is started from Python",
            keyword(&name)
        )),
        OptionError::Misspelt(name, near) => PyTypeError::new_err(format!(
            "there is no option '{}'; did you mean '{}'?",
            keyword(&name),
            keyword(near)
        )),
        OptionError::ForJob(name) => {
            PyTypeError::new_err(format!("'{}' is for the whole job", keyword(name)))
        }
        OptionError::Value(name, value, why) => {
            PyValueError::new_err(format!("{}={value:?}: {why}", keyword(name)))
        }
        other => PyValueError::new_err(other.to_string()),
    }
}

fn kind_name(kind: FailureKind) -> &'static str {
    match kind {
        FailureKind::Request => "request",
        FailureKind::Program => "program",
        FailureKind::Rank(_) => "rank",
        FailureKind::Timeout => "timeout",
        FailureKind::Stopped => "stopped",
        _ => "host",
    }
}

fn rank_fields(rank: &RankResult) -> RankFields {
    let code = rank.exit.map(|exit| match exit {
        Exit::Code(code) => i32::from(code),
        Exit::Signal(signal) => -i32::from(signal),
    });
    let usage = rank.usage.as_ref().map(|usage| {
        let times = [usage.started, usage.elapsed, usage.user, usage.system];
        let [started, elapsed, user, system] = times.map(|time| time.as_secs_f64());
        (started, elapsed, user, system, usage.peak_memory)
    });
    (
        rank.id.rank,
        rank.host.to_string(),
        code,
        rank.id.job,
        usage,
    )
}
