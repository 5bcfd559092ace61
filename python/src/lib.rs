//! `prun._native`, the part of the Python package that is written in Rust.

mod buffer;
mod launch;
mod process_group;
mod team;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    process_group::register(module)?;
    launch::register(module)?;
    team::register(module)?;
    // PyO3 lists every name there, but the public ones are those that the package passes on.
    module.delattr("__all__")
}
