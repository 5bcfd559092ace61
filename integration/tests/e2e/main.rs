//! The end-to-end tests: one binary, with a module for each topic.

mod accelerate;
mod binding;
mod collectives;
mod command_line;
mod dialects;
mod doctor;
mod embedding;
mod harness;
mod inside;
mod install;
mod interrupts;
mod jobs;
mod manual;
mod one_host;
mod output_options;
mod placement;
mod pool;
mod reruns;
mod slurm;
mod soak;
mod srun_plugin;
mod ssh;
mod terminal;
mod transport;
mod wire_up;
mod wire_up_hosts;
