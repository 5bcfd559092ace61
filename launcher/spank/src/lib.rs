//! The SPANK plugin behind `srun --prun`. It starts the `prun` binary beside srun and on each node,
//! and passes on what Slurm tells it; all decisions are made there.
//!
//! Every hook reports success, since Slurm may drain a node over a failure and ignores that of an
//! `optional` plugin. Where a step cannot go on, srun or the task exits instead.
#![cfg(slurm)]

mod config;
mod error;
#[path = "../../src/wire/spank_record.rs"]
#[allow(dead_code, reason = "the binary uses the rest")]
mod record;
mod slurm;
mod srun;
mod stepd;
mod sys;
mod task;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use config::Config;
use slurm::{Context, Spank};

/// Carries the root's ticket from srun to slurmstepd. Its prefix gets it past `--export=NONE`.
const TICKET: &str = "SLURM_PRUN_TICKET";

#[unsafe(export_name = "plugin_name")]
static NAME: [u8; 5] = *b"prun\0";
#[unsafe(export_name = "plugin_type")]
static TYPE: [u8; 6] = *b"spank\0";
#[unsafe(export_name = "plugin_version")]
static SLURM_RELEASE: c_uint = match c_uint::from_str_radix(env!("SLURM_VERSION_NUMBER"), 10) {
    Ok(release) => release,
    Err(_) => panic!("the build script gives a number"),
};
#[unsafe(export_name = "spank_plugin_version")]
static VERSION: c_uint = 1;

macro_rules! hooks {
    ($($name:ident => $body:expr,)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(handle: *mut c_void, count: c_int, words: *const *const c_char) -> c_int {
            let body: fn(Context, Spank, &dyn Fn() -> Config) = $body;
            // SAFETY: Slurm passes a handle and the words of plugstack.conf, valid during this call.
            let (spank, config) = unsafe { (Spank::new(handle), || Config::new(sys::strings(words, count as usize))) };
            let _ = catch_unwind(AssertUnwindSafe(|| body(slurm::context(), spank, &config)));
            0
        }
    )*};
}

hooks! {
    slurm_spank_init => |context, spank, _| match context {
        Context::Srun => srun::begin(spank),
        Context::Stepd => srun::register_options(spank),
        Context::Allocator => srun::leave_enclosing_step(),
        Context::Other => {}
    },
    slurm_spank_init_post_opt => |context, spank, config| match context {
        Context::Srun => srun::prepare(&config()),
        Context::Stepd => stepd::prepare(spank),
        _ => {}
    },
    slurm_spank_local_user_init => |_, _, _| srun::launch(),
    slurm_spank_task_init => |_, spank, config| task::join(spank, config),
    slurm_spank_task_exit => |_, spank, _| stepd::task_ended(spank),
    slurm_spank_exit => |context, spank, config| match context {
        Context::Srun => srun::end(),
        Context::Stepd => stepd::end(spank, config),
        _ => {}
    },
}
