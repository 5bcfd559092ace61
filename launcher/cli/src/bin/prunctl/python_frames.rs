//! Prints the Python frames of a process, for the daemon of its host. See `agent/stack_walk.rs`.
//!
//! The output has the form of eu-stack's, so that the daemon reads both alike.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::process::ExitCode;

use py_spy::config::LockingStrategy;
use py_spy::{Config, Pid, PythonSpy, StackTrace};

/// The interpreter runs on while it is read, so a read may find its frames half changed.
const ATTEMPTS: usize = 5;
/// Where glibc has a thread's id in its `struct pthread`.
const THREAD_ID_OFFSET: u64 = if cfg!(target_arch = "aarch64") {
    0xd0
} else {
    0x2d0
};

/// `thread` is any thread of the process.
pub(crate) fn run(thread: Pid) -> ExitCode {
    let (text, status) = match read(thread) {
        Ok(traces) => (describe(thread, &traces), ExitCode::SUCCESS),
        Err(why) => (why, ExitCode::FAILURE),
    };
    let _ = io::stdout().write_all(text.as_bytes());
    status
}

fn read(thread: Pid) -> Result<Vec<StackTrace>, String> {
    let config = Config {
        // Another tool is tracing the process meanwhile.
        blocking: LockingStrategy::NonBlocking,
        collect_thread_names: false,
        ..Config::default()
    };
    let mut spy = PythonSpy::new(thread, &config).map_err(|error| format!("{error:#}\n"))?;
    let mut traces = spy.get_stack_traces();
    for _ in 1..ATTEMPTS {
        traces = traces.or_else(|_| spy.get_stack_traces());
    }
    traces.map_err(|error| format!("{error:#}\n"))
}

fn describe(thread: Pid, traces: &[StackTrace]) -> String {
    let (ids, mut text) = (host_ids(thread), String::new());
    for trace in traces {
        let inner = trace.os_thread_id.or_else(|| kernel_id(thread, trace));
        let Some(id) = inner.and_then(|inner| ids.get(&inner)) else {
            continue;
        };
        text += &format!("TID {id}:\n");
        for (number, frame) in trace.frames.iter().enumerate() {
            let [name, file] = [&frame.name, &frame.filename].map(|it| it.replace('\n', " "));
            text += &format!("#{number} 0x0 {name}\n    {file}:{}\n", frame.line);
        }
    }
    match text.contains('#') {
        true => text,
        false => "the interpreter is running no Python code\n".into(),
    }
}

/// Before 3.11, Python knows its threads only by their `pthread_t`.
fn kernel_id(thread: Pid, trace: &StackTrace) -> Option<u64> {
    let (memory, mut id) = (File::open(format!("/proc/{thread}/mem")).ok()?, [0; 4]);
    let address = trace.thread_id.checked_add(THREAD_ID_OFFSET)?;
    memory.read_exact_at(&mut id, address).ok()?;
    Some(u32::from_ne_bytes(id).into())
}

/// Each thread's id on this host, by the id that it has inside its container.
fn host_ids(thread: Pid) -> HashMap<u64, u64> {
    let ids = |entry: fs::DirEntry| {
        let status = fs::read(entry.path().join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let line = status.lines().find_map(|it| it.strip_prefix("NSpid:"))?;
        let ids: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
        Some((*ids.last()?, *ids.first()?))
    };
    let threads = fs::read_dir(format!("/proc/{thread}/task"));
    threads
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(ids)
        .collect()
}
