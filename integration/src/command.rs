//! Commands with a deadline, whose failures show the command and what it printed.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use crate::process::{PATIENCE, signal, within};
use crate::site::{Account, default_account, unprivileged_account};

/// A bash script, which ends at its first failing command or pipeline.
pub fn sh(script: impl AsRef<str>) -> Cmd {
    let mut command = cmd("bash").args(["-e", "-o", "pipefail", "-c", script.as_ref()]);
    command.shown = script.as_ref().to_owned();
    command
}

/// A program, run without a shell.
pub fn cmd(program: impl AsRef<OsStr>) -> Cmd {
    let mut command = Command::new(&program);
    command.stdin(Stdio::null()).process_group(0);
    Cmd {
        command,
        shown: program.as_ref().display().to_string(),
        seconds: PATIENCE,
        account: default_account(),
    }
}

/// A command not yet started. It gets its own process group, and no input unless given some.
#[must_use]
pub struct Cmd {
    command: Command,
    shown: String,
    seconds: u64,
    account: Option<Account>,
}

impl Cmd {
    /// Adds an argument.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        for argument in arguments {
            self.shown += &format!(" {:?}", argument.as_ref());
            self.command.arg(argument);
        }
        self
    }

    /// Sets a variable.
    pub fn env(self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.envs([(name, value)])
    }

    /// Sets variables.
    pub fn envs(
        mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Self {
        self.command.envs(variables);
        self
    }

    /// Changes whatever else the standard library can.
    pub fn with(mut self, change: impl FnOnce(&mut Command)) -> Self {
        change(&mut self.command);
        self
    }

    /// Gives it this input, from a file.
    pub fn stdin(mut self, input: impl AsRef<[u8]>) -> Self {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(input.as_ref(), 0).unwrap();
        self.command.stdin(file);
        self
    }

    /// Sets how long each wait for it may take, in place of a minute.
    pub fn deadline(mut self, seconds: u64) -> Self {
        self.seconds = seconds;
        self
    }

    /// Runs it without privileges: as `user` in a cluster, elsewhere as `nobody`.
    pub fn as_user(mut self) -> Self {
        self.account = Some(unprivileged_account());
        self
    }

    /// Runs it as root, even in a site whose commands run as the user.
    pub fn as_root(mut self) -> Self {
        self.account = None;
        self
    }

    /// Starts it.
    #[track_caller]
    pub fn spawn(mut self) -> Running {
        if let Some(account) = &self.account {
            account.apply(&mut self.command);
        }
        // Files rather than pipes, so that a leaked process cannot hold up the test.
        let (stdout, stderr) = (Capture::new(), Capture::new());
        self.command.stdout(stdout.0.try_clone().unwrap());
        self.command.stderr(stderr.0.try_clone().unwrap());
        match self.command.spawn() {
            Ok(child) => Running {
                child,
                stdout,
                stderr,
                shown: self.shown,
                seconds: self.seconds,
            },
            Err(error) => panic!("cannot start {}: {error}", self.shown),
        }
    }

    /// Runs it to its end, whatever its status.
    #[track_caller]
    pub fn run(self) -> Outcome {
        self.spawn().wait()
    }

    /// Runs it, and requires status 0.
    #[track_caller]
    pub fn ok(self) -> Outcome {
        self.run().exits(0)
    }

    /// Runs it, and requires this status.
    #[track_caller]
    pub fn exits(self, status: i32) -> Outcome {
        self.run().exits(status)
    }
}

struct Capture(File);

impl Capture {
    fn new() -> Self {
        Self(
            tempfile::Builder::new()
                .append(true)
                .tempfile()
                .unwrap()
                .into_file(),
        )
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.0.metadata().unwrap().len() as usize];
        self.0.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes()).into_owned()
    }
}

/// A started command. Dropping it kills its process group.
pub struct Running {
    child: Child,
    stdout: Capture,
    stderr: Capture,
    shown: String,
    seconds: u64,
}

impl Running {
    /// Its process id. Begin a script's command with `exec` to get that command's.
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Sends it a signal, named as in `KILL` or `TSTP`.
    pub fn signal(&self, name: &str) {
        signal(self.pid(), name);
    }

    /// Whether it has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// What it has printed so far. The status is -1 while it runs.
    pub fn so_far(&mut self) -> Outcome {
        let status = self.child.try_wait().unwrap();
        Outcome {
            status: status.map_or(-1, |s| {
                s.code().unwrap_or_else(|| 128 + s.signal().unwrap())
            }),
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
            bytes: self.stdout.bytes(),
            shown: self.shown.clone(),
        }
    }

    /// Waits until the condition holds; panics with `what` if the command ends first.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut condition: impl FnMut(&Outcome) -> bool) -> Outcome {
        within(self.seconds, || {
            !self.is_running() || condition(&self.so_far())
        });
        let now = self.so_far();
        assert!(condition(&now), "waited in vain until {what}\n{now}");
        now
    }

    /// Waits until it has printed this many lines on stdout, and returns them sorted.
    #[track_caller]
    pub fn await_lines(&mut self, count: usize) -> Vec<String> {
        let what = format!("{count} lines came");
        let now = self.until(&what, |now| now.stdout.matches('\n').count() >= count);
        now.lines().into_iter().map(str::to_owned).collect()
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        let ended = within(self.seconds, || !self.is_running());
        let outcome = self.so_far();
        assert!(ended, "still running after {} s\n{outcome}", self.seconds);
        outcome
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.is_running() {
            signal(-self.pid(), "KILL");
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

/// What a command did. Displaying it shows the command, its status and the end of its output.
pub struct Outcome {
    /// Its status as a shell shows it.
    pub status: i32,
    /// Its standard output as text.
    pub stdout: String,
    /// Its standard error as text.
    pub stderr: String,
    /// Its standard output, byte for byte.
    pub bytes: Vec<u8>,
    shown: String,
}

impl Outcome {
    /// The lines of stdout, sorted, since ranks print in any order.
    pub fn lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }

    /// Requires this status.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert!(self.status == status, "expected status {status}\n{self}");
        self
    }

    /// Requires exactly these lines on stdout, in any order.
    #[track_caller]
    pub fn prints(self, lines: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let mut wanted: Vec<_> = lines.into_iter().map(|l| l.as_ref().to_owned()).collect();
        wanted.sort_unstable();
        assert!(self.lines() == wanted, "expected {wanted:#?}\n{self}");
        self
    }

    /// Requires this text on stderr.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "expected {text:?} on stderr\n{self}"
        );
        self
    }

    /// Requires that this text is not on stderr.
    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(
            !self.stderr.contains(text),
            "unwanted {text:?} on stderr\n{self}"
        );
        self
    }

    /// Requires an empty stderr.
    #[track_caller]
    pub fn quiet(self) -> Self {
        assert!(self.stderr.is_empty(), "expected nothing on stderr\n{self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 6000;
        writeln!(f, "$ {:.2000}\nstatus {}", self.shown, self.status)?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let from = text.len().saturating_sub(SHOWN);
            if let Some(end) = (from..text.len()).find_map(|at| text.get(at..)) {
                let cut = if from > 0 { " (its end)" } else { "" };
                writeln!(f, "--- {name}{cut}\n{}", end.trim_end())?;
            }
        }
        Ok(())
    }
}
