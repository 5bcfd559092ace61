//! The native half of the `torch.distributed` backend, which only `prun.torch` uses.
//!
//! It knows nothing of PyTorch. Buffers come as addresses, each call with the objects that own
//! them, so a caller that gives a wrong address crashes the process, as it would through ctypes.

mod call;
mod engine;
mod progress;
mod sealing;

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use prun_coll::Team;
use prun_transport::Worker;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};

use call::{Call, CollectiveCall, Peer, Receipt, Span, Status};
use engine::Engine;
use progress::Progress;

/// How often a thread that waits lets Python's signal handlers run.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<GroupEngine>()?;
    module.add_class::<GroupCall>()?;
    module.add_function(wrap_pyfunction!(sealing::seal, module)?)?;
    module.add_function(wrap_pyfunction!(sealing::unseal, module)?)
}

/// How many forks have led to this process since the first call. Unlike its id, this takes no
/// system call.
fn forks() -> u32 {
    static FORKS: AtomicU32 = AtomicU32::new(0);
    static HOOK: Once = Once::new();
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only counts, which is safe after a fork.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    FORKS.load(Ordering::Relaxed)
}

/// Times that are out of range stand for none and for ever.
fn seconds(seconds: f64) -> Duration {
    const CENTURY: f64 = 100.0 * 365.0 * 86400.0;
    Duration::try_from_secs_f64(seconds.min(CENTURY)).unwrap_or_default()
}

fn unknown(name: &str) -> PyErr {
    PyValueError::new_err(format!("{name:?} names no collective, dtype or reduction"))
}

/// One process group's connections, its calls in flight and its progress thread.
#[pyclass(frozen, module = "prun._native")]
struct GroupEngine {
    progress: Arc<Progress>,
    /// The class of the exceptions that failures raise.
    failure: Py<PyType>,
    /// `forks()` when it was made. A child has no progress thread, and must keep off the memory
    /// that it shares.
    forks: u32,
}

#[pymethods]
impl GroupEngine {
    /// Joins the group. `allgather(own)` gives all ranks' bytes, in rank order.
    #[new]
    fn new(
        py: Python<'_>,
        rank: usize,
        size: usize,
        allgather: Py<PyAny>,
        settings: Vec<(String, String)>,
        failure: Py<PyType>,
    ) -> PyResult<Self> {
        let mut raised = None;
        let gather = |own: &[u8], all: &mut [u8]| {
            let gathered = Python::attach(|py| {
                let bytes = allgather.bind(py).call1((PyBytes::new(py, own),))?;
                let bytes: &[u8] = bytes.extract()?;
                if bytes.len() != all.len() {
                    return Err(PyValueError::new_err(
                        "the ranks run different versions of prun",
                    ));
                }
                all.copy_from_slice(bytes);
                Ok(())
            });
            raised = gathered.err();
            raised
                .as_ref()
                .map_or(Ok(()), |_| Err(io::ErrorKind::Other.into()))
        };
        let started = py.detach(|| {
            let builder =
                (settings.iter()).fold(Worker::builder(), |it, (name, value)| it.set(name, value));
            let worker = builder
                .join_with(rank, size, gather)
                .map_err(|it| it.to_string())?;
            let team = Team::new(worker).map_err(|it| it.to_string())?;
            Progress::start(Engine::new(team))
                .map_err(|it| format!("cannot start the group's progress thread: {it}"))
        });
        match started {
            Ok(progress) => Ok(Self {
                progress,
                failure,
                forks: forks(),
            }),
            Err(error) => {
                Err(raised.unwrap_or_else(|| PyErr::from_type(failure.bind(py).clone(), error)))
            }
        }
    }

    /// Starts a collective. With `blocks` it waits for the end, and gives None.
    #[allow(clippy::too_many_arguments)]
    #[pyo3(signature = (kind, dtype, op, root, input, output, owners, timeout, blocks, sent=Vec::new(), received=Vec::new(), /))]
    fn collective(
        this: &Bound<'_, Self>,
        kind: &str,
        dtype: &str,
        op: &str,
        root: usize,
        input: Option<Span>,
        output: Span,
        owners: Py<PyAny>,
        timeout: f64,
        blocks: bool,
        sent: Vec<Span>,
        received: Vec<Span>,
    ) -> PyResult<Option<GroupCall>> {
        let call = Call::Collective(CollectiveCall {
            kind: call::kind_named(kind).ok_or_else(|| unknown(kind))?,
            datatype: call::datatype_named(dtype).ok_or_else(|| unknown(dtype))?,
            reduction: call::reduction_named(op).ok_or_else(|| unknown(op))?,
            root,
            input,
            output,
            blocks: [sent, received],
            timeout: seconds(timeout),
        });
        if blocks {
            let status = this.get().post(this.py(), call, owners)?;
            this.get()
                .wait(this.py(), &status, None, true)
                .map(|_| None)
        } else {
            Self::start(this, call, owners, None).map(Some)
        }
    }

    /// Starts to send bytes. The timeout counts from the first wait.
    #[pyo3(signature = (to, tag, bytes, owners, timeout, /))]
    fn send(
        this: &Bound<'_, Self>,
        to: usize,
        tag: u64,
        bytes: Span,
        owners: Py<PyAny>,
        timeout: f64,
    ) -> PyResult<GroupCall> {
        let peer = Peer::To(to);
        Self::start(
            this,
            Call::Message { peer, tag, bytes },
            owners,
            Some(seconds(timeout)),
        )
    }

    /// Starts to receive bytes, from any rank if `source` is None.
    #[pyo3(signature = (source, tag, bytes, owners, timeout, /))]
    fn recv(
        this: &Bound<'_, Self>,
        source: Option<usize>,
        tag: u64,
        bytes: Span,
        owners: Py<PyAny>,
        timeout: f64,
    ) -> PyResult<GroupCall> {
        let peer = Peer::From(source);
        Self::start(
            this,
            Call::Message { peer, tag, bytes },
            owners,
            Some(seconds(timeout)),
        )
    }

    /// Gives collectives and sends `grace` seconds to end, fails all that is left, and leaves.
    fn close(&self, py: Python<'_>, grace: f64) {
        if forks() == self.forks {
            py.detach(|| self.progress.close(seconds(grace)));
        }
    }
}

impl GroupEngine {
    fn error(&self, py: Python<'_>, text: &str) -> PyErr {
        PyErr::from_type(self.failure.bind(py).clone(), text.to_owned())
    }

    fn refuse_child(&self, py: Python<'_>) -> PyResult<()> {
        match forks() == self.forks {
            true => Ok(()),
            false => Err(self.error(py, "a forked process cannot use its parent's process group")),
        }
    }

    fn post(&self, py: Python<'_>, call: Call, owners: Py<PyAny>) -> PyResult<Arc<Status>> {
        self.refuse_child(py)?;
        let status = Arc::new(Status::default());
        let receipt = Receipt {
            status: Arc::clone(&status),
            _owners: owners,
        };
        // SAFETY: `prun.torch` passes the memory of the tensors in `owners`, and PyTorch's users
        // leave a tensor alone while it is in a call.
        match unsafe { self.progress.post(call, receipt) } {
            true => Ok(status),
            false => Err(self.error(py, "the process group has been destroyed")),
        }
    }

    fn start(
        this: &Bound<'_, Self>,
        call: Call,
        owners: Py<PyAny>,
        timeout: Option<Duration>,
    ) -> PyResult<GroupCall> {
        let (py, group, len) = (this.py(), this.get(), call.len());
        let status = group.post(py, call, owners)?;
        py.detach(|| group.progress.leave(len));
        Ok(GroupCall {
            group: this.clone().unbind(),
            status,
            timeout,
        })
    }

    /// Waits until the call has ended or the deadline has come, and says which. Raises its error.
    fn wait(
        &self,
        py: Python<'_>,
        status: &Status,
        deadline: Option<Instant>,
        drives: bool,
    ) -> PyResult<bool> {
        let (progress, mut is_first) = (&self.progress, true);
        if drives && !status.is_done() {
            py.detach(|| progress.drive(status, deadline));
        }
        while !status.is_done() {
            let left = deadline.map_or(Duration::MAX, |it| {
                it.saturating_duration_since(Instant::now())
            });
            if left.is_zero() {
                return Ok(false);
            }
            if progress.is_broken() {
                return Err(self.error(py, "the process group is unusable after a panic"));
            }
            let hands_over = std::mem::take(&mut is_first);
            py.detach(|| {
                if hands_over {
                    progress.hand_over();
                }
                progress.sleep(status, left.min(SIGNAL_PERIOD));
            });
            py.check_signals()?;
        }
        match status.outcome.get() {
            Some(Err(error)) => Err(self.error(py, error)),
            _ => Ok(true),
        }
    }
}

/// A call that was started. It goes on if this is dropped.
#[pyclass(frozen, module = "prun._native")]
struct GroupCall {
    group: Py<GroupEngine>,
    status: Arc<Status>,
    /// How long a message may take once it is waited for.
    timeout: Option<Duration>,
}

#[pymethods]
impl GroupCall {
    /// Whether it has ended, well or not.
    fn is_done(&self) -> bool {
        self.status.is_done()
    }

    /// The sender of a message that has been received.
    fn source(&self) -> Option<usize> {
        *self.status.outcome.get()?.as_ref().ok()?
    }

    /// Waits for its end, and raises its error. Gives False if `limit` seconds pass first, and the
    /// call then goes on. Unless this thread `drives` the call, it only sleeps.
    #[pyo3(signature = (limit=None, drives=true))]
    fn wait(&self, py: Python<'_>, limit: Option<f64>, drives: bool) -> PyResult<bool> {
        let group = self.group.get();
        if !self.status.is_done() {
            group.refuse_child(py)?;
        }
        if let Some(timeout) = self.timeout.filter(|_| limit.is_none()) {
            self.status
                .awaited
                .get_or_init(|| (Instant::now(), timeout));
        }
        let deadline = limit.map(|limit| Instant::now() + seconds(limit));
        group.wait(py, &self.status, deadline, drives)
    }
}
