//! The Python package and its wheel. The checks themselves are in `integration/programs/python`.

mod collectives;
mod launching;
mod platforms;
mod wheel;

use prun_integration::{Cmd, checkout, peers, python_path, sh};

/// The system's Python, which has no other package than the standard library.
const PYTHON: &str = "/usr/bin/python3";

/// A Python with NumPy, PyTorch and JAX.
fn python_with_frameworks() -> String {
    format!("{}/torch/bin/python", peers())
}

fn program(name: &str) -> String {
    format!("{}/integration/programs/python/{name}.py", checkout())
}

/// A shell script whose Python finds the package under test.
fn with_package(script: impl AsRef<str>) -> Cmd {
    sh(script).env("PYTHONPATH", python_path())
}
