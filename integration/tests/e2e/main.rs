//! The end-to-end tests: one binary, with a module for each topic.

mod command_line;
mod harness;
mod interrupts;
mod output_options;
mod terminal;
