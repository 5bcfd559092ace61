//! Reads the stacks that the tools print, joins Python's frames to the native ones, and trims them
//! so that ranks at one place compare equal.

use super::host_check::command::first_line;
use crate::api::crash::MOST_FRAMES;
use crate::api::snapshot::Frame;
use crate::sys::memory::MemoryMap;
use crate::text::last_lines;
use crate::wire::query::Trace;

const UNKNOWN: &str = "??";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tool {
    EuStack,
    Gdb,
    /// It prints Python's frames, in the form of eu-stack.
    Prunctl,
}

impl Tool {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::EuStack => "eu-stack",
            Self::Gdb => "gdb",
            Self::Prunctl => "prunctl",
        }
    }
}

/// How much of a process's stacks is shown.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// The main thread, without what differs from moment to moment while a rank waits or loops.
    Main,
    All,
    /// One thread, from its innermost frame to `main`.
    Crash,
}

pub(super) struct Thread {
    id: Option<i32>,
    /// Until they are [combined](combine), all have their library.
    frames: Vec<Frame>,
}

pub(super) fn read(tool: Tool, said: &str, map: &MemoryMap) -> Result<Vec<Thread>, String> {
    let (mut threads, mut id) = (Vec::<Thread>::new(), None);
    for line in said.lines() {
        if let Some((number, rest)) = line.strip_prefix('#').and_then(|it| it.split_once(' ')) {
            if number == "0" {
                // On a core, gdb prints the innermost frame once before it is asked.
                threads.retain(|thread| thread.id.is_some());
                let (id, frames) = (id.take(), Vec::new());
                threads.push(Thread { id, frames });
            }
            if let Some(Thread { frames, .. }) = threads.last_mut() {
                frames.push(frame(tool, rest.trim(), frames.last(), map));
            }
        } else if let Some(number) = thread_id(line) {
            id = Some(number);
        } else if let Some(place) = line.strip_prefix("    ").filter(|_| tool != Tool::Gdb)
            && let Some(frame) = threads.last_mut().and_then(|it| it.frames.last_mut())
        {
            frame.source = source(place);
        }
    }
    match threads.is_empty() {
        true => Err(why_none(tool, said)),
        false => Ok(threads),
    }
}

/// Parses `TID 7:` or `Thread 1 (LWP 7):`.
fn thread_id(line: &str) -> Option<i32> {
    let of_gdb = || Some(line.strip_prefix("Thread ")?.split_once("LWP ")?.1);
    let rest = line.strip_prefix("TID ").or_else(of_gdb)?;
    rest.split(|it: char| !it.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

/// Parses a frame that starts with its address. gdb gives none for the caller of an inlined function.
fn frame(tool: Tool, text: &str, callee: Option<&Frame>, map: &MemoryMap) -> Frame {
    let (first, rest) = text.split_once(' ').unwrap_or((text, ""));
    let address = first.strip_prefix("0x");
    let address = address.and_then(|digits| u64::from_str_radix(digits, 16).ok());
    let mut frame = match (tool, address) {
        (Tool::Gdb, None) => gdb_frame(text),
        (Tool::Gdb, Some(_)) => gdb_frame(rest.strip_prefix("in ").unwrap_or(rest)),
        // The name may end in `@@VERSION`.
        _ => Frame::new(function(rest.split('@').next().unwrap_or_default())),
    };
    frame.library = match address {
        Some(address) => map
            .at(address)
            .and_then(|it| printable(&it.name.file_name()?.to_string_lossy())),
        None => callee.and_then(|callee| callee.library.clone()),
    };
    frame
}

/// Parses `name (...) at FILE:LINE` or `name () from LIBRARY`.
fn gdb_frame(text: &str) -> Frame {
    let end = [" (...)", " ()"]
        .iter()
        .filter_map(|it| text.rfind(it))
        .max();
    let (name, rest) = text.split_at(end.unwrap_or(text.len()));
    Frame {
        source: rest.split_once(" at ").and_then(|(_, place)| source(place)),
        ..Frame::new(function(name))
    }
}

fn printable(text: &str) -> Option<String> {
    last_lines(text.trim().as_bytes(), 1).pop()
}

fn function(name: &str) -> String {
    let name = printable(name).unwrap_or_else(|| UNKNOWN.into());
    // `PMPI_` starts the profiling name of the same function.
    match name.strip_prefix("PMPI_") {
        Some(rest) => format!("MPI_{rest}"),
        None => name,
    }
}

/// Gives `FILE:LINE` without the folder, and without a column.
fn source(place: &str) -> Option<String> {
    let mut parts = place.rsplit('/').next()?.split(':');
    printable(&format!("{}:{}", parts.next()?, parts.next()?))
}

/// Whether a file of this name is the Python interpreter.
pub(super) fn is_python(file: &str) -> bool {
    let version = file.trim_start_matches("lib").strip_prefix("python");
    version.is_some_and(|it| it.chars().next().is_none_or(|first| first.is_ascii_digit()))
        || file.starts_with("platform-python")
}

fn is_in_interpreter(frame: &Frame) -> bool {
    frame.library.as_deref().is_some_and(is_python)
}

/// Makes the trace of a process from what the tools found. `first` is the thread that was asked for.
pub(super) fn combine(
    native: Result<Vec<Thread>, String>,
    python: Option<Result<Vec<Thread>, String>>,
    first: i32,
    scope: Scope,
) -> Trace {
    let (mut native, mut python, mut note) = match (native, python) {
        (Ok(native), Some(Err(why))) => {
            let mut frames = native.iter().flat_map(|thread| &thread.frames);
            let note = (frames.any(is_in_interpreter)).then(|| format!("no Python frames: {why}"));
            (native, Vec::new(), note)
        }
        (Ok(native), python) => (
            native,
            python.into_iter().flatten().flatten().collect(),
            None,
        ),
        (Err(why), Some(Ok(python))) => {
            let mut ids: Vec<_> = python.iter().filter_map(|thread| thread.id).collect();
            ids.retain(|&id| id == first || scope == Scope::All);
            ids.sort_unstable_by_key(|&id| (id != first, id));
            if ids.is_empty() {
                return Trace::failed(why);
            }
            let bare = |id| Thread {
                id: Some(id),
                frames: Vec::new(),
            };
            let note = format!("no native frames: {why}");
            (ids.into_iter().map(bare).collect(), python, Some(note))
        }
        (Err(why), _) => return Trace::failed(why),
    };
    if scope != Scope::All {
        native.truncate(1);
    }
    let mut join = |Thread { id, frames }| {
        let own = python.iter_mut().find(|it| it.id == id.or(Some(first)));
        let own = own.map(|it| std::mem::take(&mut it.frames));
        let is_cut = frames.len() >= MOST_FRAMES && own.is_none();
        let mut frames = join_thread(frames, own.unwrap_or_default(), scope);
        if is_cut || frames.len() > MOST_FRAMES {
            frames.truncate(MOST_FRAMES);
            note.get_or_insert(format!("only the innermost {MOST_FRAMES} frames were read"));
        }
        frames
    };
    let threads = Ok(native.into_iter().map(&mut join).collect());
    Trace { threads, note }
}

/// Puts a thread's Python frames in place of the interpreter's. The native frames that remain are
/// those that Python has called, and those of a program that embeds it.
fn join_thread(mut native: Vec<Frame>, python: Vec<Frame>, scope: Scope) -> Vec<Frame> {
    let main = native.iter().rposition(|frame| frame.function == "main");
    if let Some(main) = main.filter(|_| scope != Scope::All) {
        native.truncate(main + 1);
    }
    let mut outer = Vec::new();
    if !python.is_empty() {
        if let Some(last) = native.iter().rposition(is_in_interpreter) {
            outer = native.split_off(last + 1);
        }
        let evaluates = |frame: &Frame| frame.function.contains("PyEval_EvalFrame");
        let called = native.iter().position(evaluates);
        let called = called.or_else(|| native.iter().position(is_in_interpreter));
        native.truncate(called.unwrap_or(native.len()));
        // A crash inside the interpreter keeps its innermost frame.
        let innermost = native
            .first()
            .filter(|it| scope == Scope::Crash && is_in_interpreter(it))
            .cloned();
        native.retain(|frame| !is_in_interpreter(frame));
        native.splice(..0, innermost);
    }
    if scope == Scope::Main {
        let entry = native.iter().rposition(|it| is_library_call(&it.function));
        native.drain(..entry.unwrap_or(0));
        if !python.is_empty() && !native.iter().all(is_binding) {
            native.retain(|frame| !is_binding(frame));
        }
        native.dedup_by(|a, b| a == b && a.function == UNKNOWN);
        if let Some(innermost) = native.first_mut() {
            innermost.source = None;
        }
    }
    let mut frames = [native, python, outer].concat();
    for frame in frames.iter_mut().filter(|it| it.function != UNKNOWN) {
        frame.library = None;
    }
    frames
}

/// Whether a frame says nothing that the Python frame above it does not.
fn is_binding(frame: &Frame) -> bool {
    let marks = ["pybind11::", "__pyx_", "__Pyx_", "ffi_call"];
    frame.function == UNKNOWN || marks.iter().any(|mark| frame.function.contains(mark))
}

/// Fortran's `mpi_barrier_` is not one: it leads to C's function, and a user's own subroutine
/// `mpi_setup` would read the same.
fn is_library_call(function: &str) -> bool {
    const LIBRARIES: [&str; 8] = [
        "MPI_",
        "PMIx_",
        "c10d::",
        "pmpi_",
        "shmem_",
        "prun_coll",
        "prun_transport",
        "prun_comm",
    ];
    let function = function.trim_start_matches('<');
    LIBRARIES.iter().any(|start| function.starts_with(start))
}

/// Says why there is no stack, without the process's id, so that ranks with one cause fold.
fn why_none(tool: Tool, said: &str) -> String {
    if said.contains("not permitted") || said.contains("Permission denied") {
        return "the kernel forbids tracing it; see `sysctl kernel.yama.ptrace_scope`".into();
    }
    if said.contains("No such process") || said.contains("No such file") {
        return "it has ended".into();
    }
    let first = first_line(said);
    if tool == Tool::Prunctl {
        return first;
    }
    let words = first
        .split(' ')
        .filter(|word| !word.starts_with(|c: char| c.is_ascii_digit()));
    format!(
        "{} gave no stack: {}",
        tool.name(),
        words.collect::<Vec<_>>().join(" ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAP: &[u8] = b"1000-2000 r-xp 0 0:0 1   /usr/bin/python3.11\n\
        2000-3000 r-xp 0 0:0 2   /my site/MPI.so\n3000-4000 r-xp 0 0:0 3   /lib/libc.so.6\n";

    fn trace(tool: Tool, said: &str, python: Option<&str>, scope: Scope) -> Trace {
        let map = MemoryMap::parse(MAP);
        let python = python.map(|said| read(Tool::Prunctl, said, &map));
        combine(read(tool, said, &map), python, 7, scope)
    }

    fn texts(trace: Trace) -> Vec<Vec<String>> {
        let show = |thread: Vec<Frame>| thread.iter().map(ToString::to_string).collect();
        trace.threads.unwrap().into_iter().map(show).collect()
    }

    fn shown(tool: Tool, said: &str, full: bool) -> Vec<Vec<String>> {
        let scope = if full { Scope::All } else { Scope::Main };
        texts(trace(tool, said, None, scope))
    }

    #[test]
    fn pythons_frames_take_the_place_of_the_interpreters() {
        let native = "TID 7:\n#0 0x3001 poll\n#1 0x9000 PMPI_Barrier\n#2 0x2001\n#3 0x1001\n\
            #4 0x1002 _PyEval_EvalFrameDefault\n#5 0x3002 __libc_start_main\n#6 0x1003 _start\n\
            TID 8:\n#0 0x3003 read\n#1 0x1002 _PyEval_EvalFrameDefault\n#2 0x3004 clone\n";
        let python = "TID 8:\n#0 0x0 load\n    data.py:3\n\
            TID 7:\n#0 0x0 main\n    /a/job.py:5\n#1 0x0 <module>\n    /a/job.py:9\n";
        let show = |native, python, scope| {
            let trace = trace(Tool::EuStack, native, Some(python), scope);
            let note = trace.note.clone().unwrap_or_default();
            (texts(trace).concat().join("|"), note)
        };
        let script = "main  job.py:5|<module>  job.py:9";
        assert_eq!(
            show(native, python, Scope::Main),
            (format!("MPI_Barrier|{script}"), "".into())
        );
        assert_eq!(
            show(native, python, Scope::All).0,
            format!("poll|MPI_Barrier|?? in MPI.so|{script}|read|load  data.py:3|clone")
        );
        let (frames, note) = show(native, "odd version\n", Scope::Main);
        assert!(frames.contains("|?? in python3.11|_PyEval"), "{frames}");
        assert_eq!(note, "no Python frames: odd version");
        let (frames, note) = show("not permitted", python, Scope::Main);
        assert!(frames == script && note.starts_with("no native frames: the kernel"));
    }

    #[test]
    fn both_tools_give_the_same_trimmed_stack() {
        let eu_stack = "TID 7:\n#0  0x00007f01 opal_progress\n#1  0x00007f02\n\
            #2  0x00007f03 PMPI_Recv\n#3  0x00005501 ns::f(int, char)\n    /src/a b/x.cc:12:3\n\
            #4  0x00005502 main\n    /src/x.cc:40:5\n#5  0x00007f04 __libc_start_main@@GLIBC_2.34\n";
        let gdb = "[New LWP 8]\nopal_progress () from /lib/libopen-pal.so\n\
            #0  poll (...) at ../sysdeps/poll.c:29\n#1  0x7f02 in ?? () from /lib/libmpi.so\n\
            #2  0x7f03 in PMPI_Recv () from /lib/libmpi.so\n#3  ns::f(int, char) (...) at /src/a b/x.cc:12\n\
            #4  main () at x.cc:40\n[Inferior 1 (process 7) detached]\n";
        let expected = [["MPI_Recv", "ns::f(int, char)  x.cc:12", "main  x.cc:40"]];
        assert_eq!(shown(Tool::EuStack, eu_stack, false), expected);
        assert_eq!(shown(Tool::Gdb, gdb, false), expected);
        assert_eq!(
            shown(Tool::EuStack, eu_stack, true)[0][5],
            "__libc_start_main"
        );
    }

    #[test]
    fn a_fortran_subroutine_is_not_taken_for_mpi() {
        let stack = |inner: &str| {
            let said = format!("{inner}#7  0x1 mpi_setup_\n#8  0x2 main\n");
            shown(Tool::EuStack, &said, false).concat()
        };
        assert_eq!(
            stack("#0  0x3 opal_progress\n#1  0x4 PMPI_Barrier\n#2  0x5 mpi_barrier_\n"),
            ["MPI_Barrier", "mpi_barrier_", "mpi_setup_", "main"]
        );
        assert_eq!(stack("#0  0x3 sleep\n"), ["sleep", "mpi_setup_", "main"]);
    }

    #[test]
    fn failures_of_different_processes_read_alike() {
        let why = |pid| {
            let said = format!("eu-stack: attach pid {pid}: odd\n");
            trace(Tool::EuStack, &said, None, Scope::Main).threads
        };
        assert_eq!(why(12), why(345));
        assert!(why(12).unwrap_err().ends_with("attach pid odd"));
    }
}
