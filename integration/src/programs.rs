//! The MPI builds, and C programs compiled once for all tests.
//!
//! A program's `source` is `NAME` for `integration/programs/NAME.c`, or else a path ending in `.c`.

use std::fmt;

use crate::command::{Outcome, cmd};
use crate::needs::have;
use crate::paths::{profile_dir, script};

/// An MPI build. It displays as the name that `bin/mpi` knows it by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    /// Debian's Open MPI: 4.1 on Debian 12. See [`Mpi::debians_open_mpi_is_4`].
    Ompi4,
    /// conda-forge's Open MPI 5.
    Ompi5,
    /// Debian's MPICH 4.
    Mpich4,
    /// conda-forge's MPICH 5.
    Mpich5,
    /// Intel MPI.
    Impi,
    /// conda-forge's MVAPICH 4.1.
    Mvapich,
    /// conda-forge's Open MPI 4.1.6, which has PMIx 3 inside it. `setup test` installs it only
    /// where Debian's is a later release.
    Ompi416,
}

impl Mpi {
    /// The five builds that most tests run, less those that are missing, which are [`skip`](crate::skip)ped.
    pub fn installed() -> Vec<Self> {
        let all = [
            Self::Ompi4,
            Self::Ompi5,
            Self::Mpich4,
            Self::Mpich5,
            Self::Impi,
        ];
        all.into_iter().filter(|mpi| mpi.have()).collect()
    }

    /// Whether [`Mpi::Ompi4`] is what its name says. From Debian 13 on it is Open MPI 5.
    pub fn debians_open_mpi_is_4() -> bool {
        !system_has("ompi >= 5")
    }

    /// The build whose release this one really has, which differs only for a later Debian's Open MPI.
    pub fn real_release(self) -> Self {
        match self {
            Self::Ompi4 if !Self::debians_open_mpi_is_4() => Self::Ompi5,
            other => other,
        }
    }

    /// Whether a job on several nodes is sure to end. MPICH 4 sometimes hangs in `MPI_Finalize`
    /// there, under any launcher.
    pub fn finalizes_across_nodes(self) -> bool {
        self != Self::Mpich4
    }

    /// Whether this build is installed; [`skip`](crate::skip)s if not.
    #[track_caller]
    pub fn have(self) -> bool {
        have(
            self.ask("launcher").status == 0,
            &format!("the MPI build {self}"),
        )
    }

    /// The path of its own launcher.
    #[track_caller]
    pub fn launcher(self) -> String {
        self.ask("launcher").exits(0).stdout.trim_end().to_owned()
    }

    /// The variables that its programs need.
    pub fn env(self) -> Vec<(String, String)> {
        let listing = self.ask("env").exits(0).stdout;
        let pairs = listing.lines().filter_map(|line| line.split_once('='));
        pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// The path of a program compiled against this build.
    #[track_caller]
    pub fn program(self, source: &str) -> String {
        self.program_with(source, &[])
    }

    /// As [`Mpi::program`], with further compiler flags.
    #[track_caller]
    pub fn program_with(self, source: &str, flags: &[&str]) -> String {
        compile(&self.to_string(), source, flags)
    }

    fn ask(self, what: &str) -> Outcome {
        cmd(script("mpi"))
            .args([&self.to_string(), what])
            .as_root()
            .run()
    }
}

impl fmt::Display for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Whether the system has a library in a release that meets a condition such as `pmix >= 5`.
pub fn system_has(requirement: &str) -> bool {
    cmd("pkg-config")
        .args(["--exists", requirement])
        .run()
        .status
        == 0
}

/// The path of a program compiled with these flags.
#[track_caller]
pub fn c_program(source: &str, flags: &[&str]) -> String {
    compile("none", source, flags)
}

/// The path of a program compiled against the system's libpmix, or a [`skip`](crate::skip).
#[track_caller]
pub fn pmix_program(source: &str) -> Option<String> {
    // Another Debian release has no compiler, and runs what was compiled outside it.
    let found = cmd("sh")
        .args(["-c", "pkg-config --exists pmix || ! command -v cc"])
        .as_root()
        .run();
    have(found.status == 0, "libpmix's headers").then(|| compile("pmix", source, &[]))
}

#[track_caller]
fn compile(library: &str, source: &str, flags: &[&str]) -> String {
    let folder = format!("{}/programs", profile_dir());
    let compiler = cmd(script("compile"))
        .args([&folder, library, source])
        .args(flags);
    compiler.as_root().ok().stdout.trim_end().to_owned()
}
