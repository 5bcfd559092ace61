//! Runs the tools that read one process's stacks: `eu-stack` or `gdb`, and for Python `prunctl`.
//!
//! Python's frames are read by a library that would make `prun` itself larger and slower to start.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;

use super::crash::core_image::{CoreFile, CoreImage};
use super::host_check::command;
use super::stack_frames::{self, Scope, Thread, Tool};
use crate::api::crash::MOST_FRAMES;
use crate::api::snapshot::PYTHON_FRAMES_FLAG;
use crate::sys::memory::MemoryMap;
use crate::sys::path_search::search;
use crate::sys::spawn::c_string;
use crate::sys::{self, reap};
use crate::variables::Table;
use crate::wire::query::Trace;

/// A process that is stuck inside the kernel cannot be stopped, and its tool would wait for ever.
const TIMEOUT: Duration = Duration::from_secs(30);
const MOST_OUTPUT: u64 = 16 << 20;

/// Where this host's tools are looked for.
pub(crate) struct StackTools {
    path: Option<OsString>,
    /// The `prun` that has launched the job. This host may share its folder.
    launcher: PathBuf,
}

impl StackTools {
    pub(super) fn new(environment: &Table, launcher: &Path) -> Self {
        Self {
            path: environment.get(OsStr::new("PATH")).cloned(),
            launcher: launcher.into(),
        }
    }

    fn find(&self, tool: Tool) -> Option<(Tool, PathBuf)> {
        let own = [std::env::current_exe().ok(), Some(self.launcher.clone())];
        let own = own.iter().flatten().filter(|_| tool == Tool::Prunctl);
        let first: Vec<_> = own.filter_map(|it| Some(it.parent()?.into())).collect();
        let name = tool.name().as_ref();
        let found = search(name, &first, self.path.as_ref(), "/".as_ref());
        Some((tool, found.ok()?))
    }
}

/// One tool at work. It is killed if this is dropped before its end.
struct Run {
    tool: Tool,
    running: Option<Pid>,
    output: File,
}

impl Run {
    fn start((tool, path): (Tool, PathBuf), arguments: Vec<OsString>) -> Result<Self, String> {
        let start = || {
            let output = File::from(memfd_create(c"prun-stack", MFdFlags::MFD_CLOEXEC)?);
            let argv = [tool.name().into()].into_iter().chain(arguments);
            let argv = argv.map(c_string).collect::<io::Result<Vec<_>>>()?;
            io::Result::Ok(Self {
                tool,
                // The tool gets no variables, so that it fetches no symbols over the network.
                running: Some(command::start(&path, &argv, None, &Table::new(), &output)?),
                output,
            })
        };
        start().map_err(|error| sys::cannot(&format!("run {}", tool.name()), error).to_string())
    }

    fn threads(mut self, map: &MemoryMap) -> Result<Vec<Thread>, String> {
        if self.running.is_some() {
            return Err(format!("{} took too long", self.tool.name()));
        }
        let mut said = Vec::new();
        let _ = self.output.rewind();
        let _ = (&self.output).take(MOST_OUTPUT).read_to_end(&mut said);
        stack_frames::read(self.tool, &String::from_utf8_lossy(&said), map)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if let Some(pid) = self.running {
            reap::signal_group(pid, libc::SIGKILL);
        }
    }
}

pub(super) struct Walk {
    thread: Pid,
    scope: Scope,
    map: MemoryMap,
    deadline: Instant,
    native: Result<Run, String>,
    /// Only for a process that has Python in it.
    python: Option<Result<Run, String>>,
    _core: Option<CoreFile>,
}

impl Walk {
    /// Starts the tools on a thread's process. With an image they do not trace it themselves.
    pub(super) fn start(
        now: Instant,
        thread: Pid,
        image: Option<CoreImage>,
        scope: Scope,
        tools: &StackTools,
    ) -> io::Result<Self> {
        let map = MemoryMap::of(thread);
        let core = image.map(|image| image.write(&map)).transpose()?;
        // eu-stack comes first, as it takes a fraction of gdb's time.
        let native = match tools.find(Tool::EuStack).or_else(|| tools.find(Tool::Gdb)) {
            Some(found @ (tool, _)) => Run::start(found, arguments(tool, thread, &core, scope)),
            None => Err("the host has neither eu-stack nor gdb; install elfutils".into()),
        };
        let mut files = map.0.iter().filter_map(|it| it.name.file_name()?.to_str());
        let python = files.any(stack_frames::is_python).then(|| {
            let found = tools.find(Tool::Prunctl).ok_or("the host has no prunctl")?;
            let words = [PYTHON_FRAMES_FLAG.into(), thread.to_string().into()];
            Run::start(found, words.into())
        });
        Ok(Self {
            thread,
            scope,
            map,
            deadline: now + TIMEOUT,
            native,
            python,
            _core: core,
        })
    }

    pub(super) fn handle_exit(&mut self, pid: Pid) {
        let runs = self.python.iter_mut().chain([&mut self.native]);
        for run in runs.flatten() {
            run.running.take_if(|it| *it == pid);
        }
    }

    /// The tools' processes.
    pub(super) fn processes(&self) -> impl Iterator<Item = Pid> {
        let runs = self.python.iter().chain([&self.native]).flatten();
        runs.filter_map(|run| run.running)
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }

    pub(super) fn is_running(&self, now: Instant) -> bool {
        now < self.deadline && self.processes().next().is_some()
    }

    pub(super) fn finish(self) -> Trace {
        let read = |run: Result<Run, String>| run?.threads(&self.map);
        let (native, python) = (read(self.native), self.python.map(read));
        stack_frames::combine(native, python, self.thread.as_raw(), self.scope)
    }
}

fn arguments(tool: Tool, pid: Pid, core: &Option<CoreFile>, scope: Scope) -> Vec<OsString> {
    let most = MOST_FRAMES.to_string();
    let mut words = Vec::<OsString>::new();
    let mut add = |more: &[&str]| words.extend(more.iter().map(Into::into));
    match core {
        Some(core) => add(&["--core", &core.path()]),
        None => add(&["-p", &pid.to_string()]),
    }
    if tool == Tool::EuStack {
        add(&["--source", "--inlines", "-n", &most]);
        if scope == Scope::Main {
            // Unpacking the system's debugging files, as libc's, would take most of the time.
            add(&["--debuginfo-path=:.debug"]);
            add(if core.is_none() { &["-1"] } else { &[] });
        }
        return words;
    }
    add(&["-nx", "-batch", "-iex", "set auto-load off"]);
    add(&["-iex", "set print frame-arguments presence"]);
    // An image lacks the loader's list, by which gdb would find the libraries itself.
    for (path, bias) in core.iter().flat_map(|core| &core.objects) {
        let quoted = (path.to_string_lossy().replace('\\', r"\\")).replace('"', "\\\"");
        add(&["-ex", &format!("add-symbol-file \"{quoted}\" -o {bias:#x}")]);
    }
    match scope {
        Scope::All => add(&[
            "-ex",
            &format!("thread apply all -ascending backtrace {most}"),
        ]),
        _ => add(&["-ex", &format!("backtrace {most}")]),
    }
    words
}
