//! Where things are. Paths are text, since most of them go into shell commands.

use std::env;
use std::path::Path;
use std::process::Command;

/// The root of the source tree.
pub fn checkout() -> String {
    text(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap())
}

/// The folder of the profile under test, such as `target/debug`.
pub fn profile_dir() -> String {
    text(env::current_exe().unwrap().ancestors().nth(2).unwrap())
}

/// A file that cargo built, such as `prun`, `examples/allreduce` or `libprun_spank.so`.
#[track_caller]
pub fn built(name: &str) -> String {
    let path = format!("{}/{name}", profile_dir());
    assert!(
        Path::new(&path).exists(),
        "{path} is not built; run `make test`, or `cargo build --workspace --all-targets`"
    );
    path
}

/// One of the scripts in `integration/bin`.
pub fn script(name: &str) -> String {
    format!("{}/integration/bin/{name}", checkout())
}

/// A value for `PYTHONPATH` with which `import prun` gives the package under test.
#[track_caller]
pub fn python_path() -> String {
    // Not `cmd`, which may run as a user who cannot write to the build folder.
    let linked = Command::new(script("python-path"))
        .arg(profile_dir())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&linked.stderr);
    assert!(linked.status.success(), "{said}");
    format!("{}/python", profile_dir())
}

/// The folder that holds conda-forge's MPI builds and tools.
pub fn peers() -> String {
    env::var("TEST_PEERS").unwrap_or_else(|_| {
        let cache = env::var("XDG_CACHE_HOME")
            .unwrap_or_else(|_| format!("{}/.cache", env::var("HOME").unwrap_or_default()));
        format!("{cache}/prun-peers")
    })
}

pub(crate) fn text(path: &Path) -> String {
    path.to_str().expect("a UTF-8 path").to_owned()
}
