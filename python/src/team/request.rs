//! A collective that has been started.

use std::sync::{Mutex, MutexGuard, PoisonError};

use prun_coll::raw;
use pyo3::prelude::*;

use super::arguments::Arrays;
use super::membership::{self, Id, exception};

/// A collective that has been started. Leave its arrays alone until `wait` or `test` has seen it
/// end. It advances while the thread that started it is in any call on a team or a request.
#[pyclass(module = "prun", frozen)]
pub(super) struct Request {
    id: Id,
    progress: Mutex<Progress>,
}

struct Progress {
    arrays: Option<Arrays>,
    result: Option<prun_coll::Result<()>>,
}

impl Request {
    pub(super) fn new(id: Id, arrays: Option<Arrays>) -> Self {
        let result = None;
        let progress = Mutex::new(Progress { arrays, result });
        Self { id, progress }
    }

    /// The lock is never held while Python's code runs or the GIL is released.
    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a step unless the collective has ended, and says whether it has.
    fn advance(
        &self,
        py: Python<'_>,
        step: impl FnOnce(&mut raw::Request) -> prun_coll::Result<()>,
    ) -> PyResult<bool> {
        if self.progress().result.is_none() {
            let mut result = None;
            let called = membership::with_job(py, |job| {
                result = job.advance(self.id, step);
                Ok(())
            });
            if let Some(result) = result {
                self.progress().result.get_or_insert(result);
                let arrays = self.progress().arrays.take();
                drop(arrays);
            }
            called?;
        }
        let result = self.progress().result.clone().transpose();
        Ok(result.map_err(exception)?.is_some())
    }
}

#[pymethods]
impl Request {
    /// Blocks until the collective has ended.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.advance(py, raw::Request::wait).map(drop)
    }

    /// Makes progress, and says whether the collective has ended.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        self.advance(py, |request| request.test().map(drop))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let mut progress = self.progress();
        if progress.result.is_none() {
            membership::free_later(self.id, progress.arrays.take());
        }
    }
}
