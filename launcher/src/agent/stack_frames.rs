//! Reads the stacks that the tools print, and trims them so that ranks at one place compare equal.

use super::host_check::command::first_line;
use crate::api::snapshot::Frame;
use crate::text::last_lines;
use crate::wire::query::Trace;

pub(super) const MOST_FRAMES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tool {
    EuStack,
    Gdb,
}

impl Tool {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::EuStack => "eu-stack",
            Self::Gdb => "gdb",
        }
    }
}

pub(super) fn read(tool: Tool, said: &str, full: bool) -> Trace {
    let mut threads: Vec<Vec<Frame>> = Vec::new();
    for line in said.lines() {
        if let Some((number, rest)) = line.strip_prefix('#').and_then(|it| it.split_once(' ')) {
            if number == "0" {
                threads.push(Vec::new());
            }
            let frame = match tool {
                Tool::EuStack => eu_stack_frame(rest.trim()),
                Tool::Gdb => gdb_frame(rest.trim()),
            };
            if let Some(thread) = threads.last_mut() {
                thread.push(frame);
            }
        } else if let (Tool::EuStack, Some(place)) = (tool, line.strip_prefix("    "))
            && let Some(frame) = threads.last_mut().and_then(|thread| thread.last_mut())
        {
            frame.source = source(place);
        }
    }
    if threads.is_empty() {
        return Err(why_none(tool, said));
    }
    if !full {
        threads.truncate(1);
        trim(&mut threads[0]);
    }
    Ok(threads)
}

/// Parses `0x00007f12 name@@VERSION`.
fn eu_stack_frame(text: &str) -> Frame {
    let name = text.split_once(' ').map_or("", |(_, name)| name);
    Frame {
        function: function(name.split('@').next().unwrap_or_default()),
        source: None,
    }
}

/// Parses `name (...) at FILE:LINE` or `name () from LIBRARY`.
fn gdb_frame(text: &str) -> Frame {
    let end = [" (...)", " ()"]
        .iter()
        .filter_map(|it| text.rfind(it))
        .max();
    let (name, rest) = text.split_at(end.unwrap_or(text.len()));
    Frame {
        function: function(name),
        source: rest.split_once(" at ").and_then(|(_, place)| source(place)),
    }
}

fn printable(text: &str) -> Option<String> {
    last_lines(text.trim().as_bytes(), 1).pop()
}

fn function(name: &str) -> String {
    let name = printable(name).unwrap_or_else(|| "??".into());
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

/// Drops what is above `main`, and what differs from moment to moment while a rank waits or loops.
fn trim(frames: &mut Vec<Frame>) {
    if let Some(main) = frames.iter().rposition(|frame| frame.function == "main") {
        frames.truncate(main + 1);
    }
    if let Some(entry) = frames
        .iter()
        .rposition(|frame| is_library_call(&frame.function))
    {
        frames.drain(..entry);
    }
    if let Some(innermost) = frames.first_mut() {
        innermost.source = None;
    }
}

/// Fortran's `mpi_barrier_` is not one: it leads to C's function, and a user's own subroutine
/// `mpi_setup` would read the same.
fn is_library_call(function: &str) -> bool {
    const LIBRARIES: [&str; 7] = [
        "MPI_",
        "PMIx_",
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

    fn shown(tool: Tool, said: &str, full: bool) -> Vec<Vec<String>> {
        let show = |thread: Vec<Frame>| thread.iter().map(ToString::to_string).collect();
        read(tool, said, full)
            .unwrap()
            .into_iter()
            .map(show)
            .collect()
    }

    #[test]
    fn both_tools_give_the_same_trimmed_stack() {
        let eu_stack = "TID 7:\n#0  0x00007f01 opal_progress\n#1  0x00007f02\n\
            #2  0x00007f03 PMPI_Recv\n#3  0x00005501 ns::f(int, char)\n    /src/a b/x.cc:12:3\n\
            #4  0x00005502 main\n    /src/x.cc:40:5\n#5  0x00007f04 __libc_start_main@@GLIBC_2.34\n";
        let gdb = "[New LWP 8]\nopal_progress () from /lib/libopen-pal.so\n\
            #0  poll (...) at ../sysdeps/poll.c:29\n#1  ?? () from /lib/libmpi.so\n\
            #2  PMPI_Recv () from /lib/libmpi.so\n#3  ns::f(int, char) (...) at /src/a b/x.cc:12\n\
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
            read(
                Tool::EuStack,
                &format!("eu-stack: attach pid {pid}: odd\n"),
                false,
            )
        };
        assert_eq!(why(12), why(345));
        assert!(why(12).unwrap_err().ends_with("attach pid odd"));
    }
}
