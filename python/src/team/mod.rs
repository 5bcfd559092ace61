//! `prun.world()`, teams and their collectives.

mod arguments;
mod collectives;
mod membership;
mod request;
mod signals;

use std::io;
use std::sync::Arc;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use collectives::Collectives;
use membership::{TeamHandle, exception};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Collectives>()?;
    module.add_class::<Team>()?;
    module.add_class::<request::Request>()?;
    module.add_function(wrap_pyfunction!(world, module)?)?;
    module.add_function(wrap_pyfunction!(join, module)?)?;
    module.add_function(wrap_pyfunction!(leave, module)?)
}

/// Ranks that run collectives together. All members start the same collectives in the same order.
#[pyclass(module = "prun", frozen, extends = Collectives)]
struct Team(Arc<TeamHandle>);

impl Team {
    fn wrap(py: Python<'_>, handle: TeamHandle) -> PyResult<Bound<'_, Self>> {
        let handle = Arc::new(handle);
        let blocking = PyClassInitializer::from(Collectives::blocking(handle.clone()));
        Bound::new(py, blocking.add_subclass(Self(handle)))
    }
}

#[pymethods]
impl Team {
    /// This member's number, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of members.
    #[getter]
    fn size(&self) -> usize {
        self.0.size
    }

    /// The same collectives, each of which only starts, and returns a `Request`.
    #[getter]
    fn nonblocking(&self) -> Collectives {
        Collectives::nonblocking(self.0.clone())
    }

    /// Makes teams of the members that give the same colour, ordered by `key` and then by rank.
    /// All members call this; those that give `None` get `None`.
    #[pyo3(signature = (colour, /, key = 0))]
    fn split<'py>(
        &self,
        py: Python<'py>,
        colour: Option<i64>,
        key: i64,
    ) -> PyResult<Option<Bound<'py, Self>>> {
        let handle = membership::with_job(py, |job| {
            let team = job.team(&self.0).split(colour.map(i64::cast_unsigned), key);
            Ok(team.map_err(exception)?.map(|team| job.add_team(team)))
        })?;
        handle.map(|handle| Self::wrap(py, handle)).transpose()
    }

    /// Makes the team of these members, in this order. Only they call this.
    fn subset<'py>(&self, py: Python<'py>, ranks: Vec<usize>) -> PyResult<Bound<'py, Self>> {
        let handle = membership::with_job(py, |job| {
            let team = job.team(&self.0).subset(&ranks).map_err(exception)?;
            Ok(job.add_team(team))
        })?;
        Self::wrap(py, handle)
    }

    fn __repr__(&self) -> String {
        format!("<prun.Team: rank {} of {}>", self.0.rank, self.0.size)
    }
}

/// Returns the team of all ranks. The first call joins the job that started this process, or makes
/// a job of one, and all ranks must make it.
#[pyfunction]
fn world(py: Python<'_>) -> PyResult<Bound<'_, Team>> {
    // torchrun offers no PMI, so each of its processes would silently be a job of one.
    let stated = std::env::var("WORLD_SIZE").ok();
    let stated = stated.and_then(|size| size.parse::<usize>().ok());
    let is_torchrun = std::env::var_os("TORCHELASTIC_RUN_ID").is_some();
    let handle = membership::join(py, || {
        let team = prun_coll::Team::world().map_err(exception)?;
        match stated {
            Some(size) if is_torchrun && size > 1 && team.size() == 1 => {
                Err(PyRuntimeError::new_err(format!(
                    "WORLD_SIZE is {size}, but torchrun offers no way to meet the other ranks; start the job with prun, or call prun.join"
                )))
            }
            _ => Ok(team),
        }
    })?;
    Team::wrap(py, handle)
}

/// Joins a job through another runtime, and returns the team of all ranks. `allgather` takes this
/// rank's bytes, and returns those of every rank in order.
#[pyfunction]
fn join<'py>(rank: usize, size: usize, allgather: Bound<'py, PyAny>) -> PyResult<Bound<'py, Team>> {
    let (py, allgather) = (allgather.py(), allgather.unbind());
    let (mut raised, mut is_first) = (None, false);
    let handle = membership::join(py, || {
        is_first = true;
        let exchange = |own: &[u8], all: &mut [u8]| {
            let gathered = Python::attach(|py| gather(allgather.bind(py), own, all));
            gathered.map_err(|error| {
                raised = Some(error);
                io::ErrorKind::Other.into()
            })
        };
        let team = prun_coll::Team::over_allgather(rank, size, exchange);
        team.map_err(|error| raised.take().unwrap_or_else(|| exception(error)))
    })?;
    match is_first {
        true => Team::wrap(py, handle),
        false => Err(PyRuntimeError::new_err(
            "this process has joined a job already; prun.world() gives its team",
        )),
    }
}

fn gather(allgather: &Bound<'_, PyAny>, own: &[u8], all: &mut [u8]) -> PyResult<()> {
    let parts = allgather.call1((PyBytes::new(allgather.py(), own),))?;
    let parts: Vec<PyBackedBytes> = parts.extract()?;
    if parts.len() * own.len() != all.len() || parts.iter().any(|part| part.len() != own.len()) {
        return Err(PyValueError::new_err(
            "the allgather must return the bytes of every rank, unchanged",
        ));
    }
    for (place, part) in all.chunks_mut(own.len()).zip(parts) {
        place.copy_from_slice(&part);
    }
    Ok(())
}

/// Waits for the collectives in flight, and leaves the job for good. A process that exits does this
/// by itself, unless it exits through `os._exit`.
#[pyfunction]
fn leave(py: Python<'_>) -> PyResult<()> {
    membership::leave(py)
}
