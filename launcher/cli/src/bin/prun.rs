//! Starts a parallel job.

fn main() -> std::process::ExitCode {
    prun::run_agent_if_asked();
    prun_cli::main()
}

/// Rust's runtime gives a closed stdout to /dev/null, where a job's output would vanish with status
/// 0. This runs before it, and puts a descriptor there that refuses writes.
#[used]
#[unsafe(link_section = ".init_array")]
static KEEP_STDOUT_CLOSED: extern "C" fn() = keep_stdout_closed;

extern "C" fn keep_stdout_closed() {
    // SAFETY: these calls take numbers and a C string, and change only a closed descriptor.
    unsafe {
        if libc::fcntl(1, libc::F_GETFD) < 0 {
            libc::dup2(libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY), 1);
        }
    }
}
