//! prun in place of torchrun: its command line, its launchers on several nodes, and the frameworks.

mod frameworks;
mod launchers;
mod one_launcher;

use prun_integration::{checkout, have_file, read, write};

/// A rank that prints its place: `RANK/WORLD_SIZE`, then the same of its node and on its node.
const PLACE: &str =
    "echo $RANK/$WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE";

/// Gives a value for `PATH` that starts with PyTorch's Python and torchrun, if they are installed.
fn path_with_torch() -> Option<String> {
    let bin = format!("{}/torch/bin", prun_integration::peers());
    have_file(&format!("{bin}/torchrun")).then(|| format!("{bin}:$PATH"))
}

/// Copies one of `integration/programs` here, where it is not executable.
fn fetch(script: &str) {
    write(
        script,
        read(format!("{}/integration/programs/{script}", checkout())),
    );
}
