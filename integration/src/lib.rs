//! The harness of the end-to-end tests.
//!
//! A test names a [`Site`] and gives it a body. The test binary starts again inside that site and
//! runs the body there, as root, in an empty scratch folder, with the built commands on `PATH`:
//!
//! ```no_run
//! use prun_integration::{Mpi, Site, sh};
//!
//! Site::cluster(2).as_user().run(|| {
//!     for mpi in Mpi::installed() {
//!         let hello = mpi.program("hello");
//!         let job = sh(format!("prun -H n1:1,n2:1 {hello}")).envs(mpi.env()).ok();
//!         assert_eq!(job.lines().len(), 2);
//!     }
//! });
//! ```
//!
//! The harness builds no Rust: `make test` does so first.

mod command;
mod leftovers;
mod needs;
mod nodes;
mod paths;
mod process;
mod programs;
mod site;

pub use command::{Cmd, Outcome, Running, cmd, sh};
pub use leftovers::Inventory;
pub use needs::{debian_root, have_command, have_file, have_root, skip};
pub use nodes::{Node, head, node};
pub use paths::{built, checkout, peers, profile_dir, python_path, script};
pub use process::{Process, eventually, within};
pub use programs::{Mpi, c_program, pmix_program, system_has};
pub use site::{Site, read, write};
