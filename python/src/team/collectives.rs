//! The collectives as Python's methods.

use std::sync::Arc;

use prun_coll::raw::{self, Buffers};
use prun_coll::{Blocks, Collective, Datatype};
use pyo3::prelude::*;

use super::arguments::{Arrays, Object, at_root, blocks};
use super::membership::{self, TeamHandle, exception};
use super::request::Request;

/// `None` after a blocking call.
type Started = PyResult<Option<Request>>;
type Offsets = Option<Vec<usize>>;

/// A team's collectives. Arrays must be contiguous in C order, and are taken as flat. A call whose
/// output is left out, or is the same object as its data, works in place.
#[pyclass(module = "prun", frozen, subclass, generic)]
pub(super) struct Collectives {
    team: Arc<TeamHandle>,
    blocks: bool,
}

impl Collectives {
    pub(super) fn blocking(team: Arc<TeamHandle>) -> Self {
        Self { team, blocks: true }
    }

    pub(super) fn nonblocking(team: Arc<TeamHandle>) -> Self {
        let blocks = false;
        Self { team, blocks }
    }

    fn start(&self, py: Python<'_>, collective: Collective, arrays: Option<Arrays>) -> Started {
        let posted = membership::with_job(py, |job| {
            let team = job.team(&self.team);
            let buffers = match &arrays {
                Some(arrays) => arrays.buffers(team)?,
                None => Buffers::in_place(Datatype::U8, std::ptr::null_mut(), 0),
            };
            if self.blocks {
                // SAFETY: `arrays` keeps the memory for the whole call. That no other thread
                // touches it is the user's promise, as with any Python function that releases the GIL.
                unsafe { raw::run(team, &collective, &buffers) }.map_err(exception)?;
                return Ok(None);
            }
            let mut request = raw::Request::new(team, &collective, &buffers).map_err(exception)?;
            // SAFETY: the `Request` below keeps the arrays until the collective has ended, and hands
            // them to `free_later` if it is dropped before that.
            unsafe { request.post() }.map_err(exception)?;
            Ok(Some(job.add_request(request)))
        })?;
        Ok(posted.map(|id| Request::new(id, arrays)))
    }

    fn is_root(&self, root: usize) -> bool {
        self.team.rank == root
    }

    fn gathered(&self, data: Object, output: Option<Object>, root: usize) -> PyResult<Arrays> {
        match self.is_root(root) {
            true => Arrays::written(data, Some(at_root(output, "output")?)),
            false => Arrays::read(data),
        }
    }

    fn scattered(&self, data: Option<Object>, output: Object, root: usize) -> PyResult<Arrays> {
        match self.is_root(root) {
            true => Arrays::written(at_root(data, "data")?, Some(output)),
            false => Arrays::received(output),
        }
    }

    fn root_blocks(
        &self,
        counts: Option<Vec<usize>>,
        offsets: Offsets,
        root: usize,
    ) -> PyResult<Blocks> {
        match self.is_root(root) {
            true => blocks(&at_root(counts, "counts")?, offsets),
            false => Ok(Blocks::default()),
        }
    }
}

#[pymethods]
impl Collectives {
    /// No rank goes on before all have come.
    fn barrier(&self, py: Python<'_>) -> Started {
        self.start(py, Collective::Barrier, None)
    }

    /// The root's data replaces that of every other rank.
    #[pyo3(signature = (data, *, root = 0))]
    fn bcast(&self, data: Object, root: usize) -> Started {
        let arrays = match self.is_root(root) {
            true => Arrays::read(data)?,
            false => Arrays::written(data, None)?,
        };
        self.start(data.py(), Collective::Bcast { root }, Some(arrays))
    }

    /// The root gets the ranks' data combined element by element.
    #[pyo3(signature = (data, output = None, *, op = "sum", root = 0))]
    fn reduce(&self, data: Object, output: Option<Object>, op: &str, root: usize) -> Started {
        let arrays = self.gathered(data, output.or(Some(data)), root)?;
        let op = arrays.operation(op)?;
        self.start(data.py(), Collective::Reduce { op, root }, Some(arrays))
    }

    /// Every rank gets the ranks' data combined element by element.
    #[pyo3(signature = (data, output = None, *, op = "sum"))]
    fn allreduce(&self, data: Object, output: Option<Object>, op: &str) -> Started {
        let arrays = Arrays::written(data, output)?;
        let op = arrays.operation(op)?;
        self.start(data.py(), Collective::Allreduce { op }, Some(arrays))
    }

    /// The root's output gets every rank's data, in rank order. Other ranks need no output.
    #[pyo3(signature = (data, output, *, root = 0))]
    fn gather(&self, data: Object, output: Option<Object>, root: usize) -> Started {
        let arrays = self.gathered(data, output, root)?;
        self.start(data.py(), Collective::Gather { root }, Some(arrays))
    }

    /// `gather` with a count for each rank. Only the root needs the output and the counts.
    #[pyo3(signature = (data, output, counts, *, offsets = None, root = 0))]
    fn gatherv(
        &self,
        data: Object,
        output: Option<Object>,
        counts: Option<Vec<usize>>,
        offsets: Offsets,
        root: usize,
    ) -> Started {
        let arrays = self.gathered(data, output, root)?;
        let blocks = self.root_blocks(counts, offsets, root)?;
        self.start(
            data.py(),
            Collective::Gatherv { root, blocks },
            Some(arrays),
        )
    }

    /// Each rank's output gets its block of the root's data. Other ranks need no data.
    #[pyo3(signature = (data, output, *, root = 0))]
    fn scatter(&self, data: Option<Object>, output: Object, root: usize) -> Started {
        let arrays = self.scattered(data, output, root)?;
        self.start(output.py(), Collective::Scatter { root }, Some(arrays))
    }

    /// `scatter` with a count for each rank. Only the root needs the data and the counts.
    #[pyo3(signature = (data, output, counts, *, offsets = None, root = 0))]
    fn scatterv(
        &self,
        data: Option<Object>,
        output: Object,
        counts: Option<Vec<usize>>,
        offsets: Offsets,
        root: usize,
    ) -> Started {
        let arrays = self.scattered(data, output, root)?;
        let blocks = self.root_blocks(counts, offsets, root)?;
        self.start(
            output.py(),
            Collective::Scatterv { root, blocks },
            Some(arrays),
        )
    }

    /// Every rank's output gets every rank's data, in rank order.
    fn allgather(&self, data: Object, output: Object) -> Started {
        let arrays = Arrays::written(data, Some(output))?;
        self.start(data.py(), Collective::Allgather, Some(arrays))
    }

    /// `allgather` with a count for each rank.
    #[pyo3(signature = (data, output, counts, *, offsets = None))]
    fn allgatherv(
        &self,
        data: Object,
        output: Object,
        counts: Vec<usize>,
        offsets: Offsets,
    ) -> Started {
        let (arrays, blocks) = (
            Arrays::written(data, Some(output))?,
            blocks(&counts, offsets)?,
        );
        self.start(data.py(), Collective::Allgatherv { blocks }, Some(arrays))
    }

    /// Block j of rank i's data becomes block i of rank j's output. It is in place on all ranks or
    /// on none.
    #[pyo3(signature = (data, output = None))]
    fn alltoall(&self, data: Object, output: Option<Object>) -> Started {
        let arrays = Arrays::written(data, output)?;
        self.start(data.py(), Collective::Alltoall, Some(arrays))
    }

    /// `alltoall` with a count for each block that is sent, and for each that is received.
    #[pyo3(signature = (data, output, counts, output_counts, *, offsets = None, output_offsets = None))]
    fn alltoallv(
        &self,
        data: Object,
        output: Object,
        counts: Vec<usize>,
        output_counts: Vec<usize>,
        offsets: Offsets,
        output_offsets: Offsets,
    ) -> Started {
        if output.is(data) && (&counts, &offsets) != (&output_counts, &output_offsets) {
            return Err(pyo3::exceptions::PyValueError::new_err(
                "in place, the counts and offsets must be the same in both directions",
            ));
        }
        let arrays = Arrays::written(data, Some(output))?;
        let sent = blocks(&counts, offsets)?;
        let received = blocks(&output_counts, output_offsets)?;
        self.start(
            data.py(),
            Collective::Alltoallv { sent, received },
            Some(arrays),
        )
    }

    /// Each rank's output gets its block of the ranks' data combined.
    #[pyo3(signature = (data, output, *, op = "sum"))]
    fn reduce_scatter(&self, data: Object, output: Object, op: &str) -> Started {
        let arrays = Arrays::written(data, Some(output))?;
        let op = arrays.operation(op)?;
        self.start(data.py(), Collective::ReduceScatter { op }, Some(arrays))
    }

    /// `reduce_scatter` with a count for each rank.
    #[pyo3(signature = (data, output, counts, *, offsets = None, op = "sum"))]
    fn reduce_scatterv(
        &self,
        data: Object,
        output: Object,
        counts: Vec<usize>,
        offsets: Offsets,
        op: &str,
    ) -> Started {
        let arrays = Arrays::written(data, Some(output))?;
        let (op, blocks) = (arrays.operation(op)?, blocks(&counts, offsets)?);
        self.start(
            data.py(),
            Collective::ReduceScatterv { op, blocks },
            Some(arrays),
        )
    }

    /// Each rank gets the data of the ranks up to and including itself, combined.
    #[pyo3(signature = (data, output = None, *, op = "sum"))]
    fn scan(&self, data: Object, output: Option<Object>, op: &str) -> Started {
        let arrays = Arrays::written(data, output)?;
        let op = arrays.operation(op)?;
        self.start(data.py(), Collective::Scan { op }, Some(arrays))
    }

    /// Each rank gets the data of the ranks before it, combined. Rank 0's output stays as it is.
    #[pyo3(signature = (data, output = None, *, op = "sum"))]
    fn exscan(&self, data: Object, output: Option<Object>, op: &str) -> Started {
        let arrays = Arrays::written(data, output)?;
        let op = arrays.operation(op)?;
        self.start(data.py(), Collective::Exscan { op }, Some(arrays))
    }
}
