//! Starts a parallel job.

fn main() -> std::process::ExitCode {
    prun::run_agent_if_asked();
    prun_cli::main()
}
