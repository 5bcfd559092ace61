//! prun under an interactive shell, on a real terminal.

use prun_integration::*;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr::{null, null_mut};

pub(crate) const PROMPT: &str = "ready> ";

pub(crate) struct Terminal {
    master: File,
    shell: Child,
    /// What was shown since the last text that was awaited.
    screen: String,
}

impl Terminal {
    pub(crate) fn open() -> Self {
        let (mut master, mut slave) = (0, 0);
        // SAFETY: openpty fills in two new descriptors, which the files then own.
        let (master, slave) = unsafe {
            assert_eq!(
                libc::openpty(&mut master, &mut slave, null_mut(), null(), null()),
                0
            );
            libc::fcntl(master, libc::F_SETFD, libc::FD_CLOEXEC);
            (File::from_raw_fd(master), File::from_raw_fd(slave))
        };
        // SAFETY: it only sets a flag of a descriptor that is open.
        unsafe { libc::fcntl(master.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) };
        let mut shell = Command::new("setsid");
        shell.args([
            "--ctty",
            "bash",
            "--norc",
            "--noediting",
            "+o",
            "history",
            "-i",
        ]);
        shell.envs([("PS1", PROMPT), ("TERM", "xterm"), ("NO_COLOR", "")]);
        shell
            .stdin(slave.try_clone().unwrap())
            .stdout(slave.try_clone().unwrap())
            .stderr(slave);
        // SAFETY: signal is async-signal-safe. The tests' own caller may have had these ignored.
        unsafe {
            shell.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                libc::signal(libc::SIGTSTP, libc::SIG_DFL);
                Ok(())
            });
        }
        let mut terminal = Self {
            master,
            shell: shell.spawn().unwrap(),
            screen: String::new(),
        };
        terminal.shows(PROMPT);
        terminal.run("stty -echo");
        terminal
    }

    pub(crate) fn types(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, and gives what came before it.
    #[track_caller]
    pub(crate) fn shows(&mut self, text: &str) -> String {
        let came = within(60, || {
            let mut bytes = Vec::new();
            let _ = self.master.read_to_end(&mut bytes);
            self.screen += &String::from_utf8_lossy(&bytes);
            self.screen.contains(text)
        });
        assert!(came, "no {text:?} in {:?}", self.screen);
        let (before, after) = self.screen.split_once(text).unwrap();
        let before = before.to_owned();
        self.screen = after.to_owned();
        before
    }

    #[track_caller]
    pub(crate) fn run(&mut self, line: &str) -> String {
        self.types(&format!("{line}\n"));
        self.shows(PROMPT)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}

fn sleepers(state: char) -> usize {
    Process::all()
        .iter()
        .filter(|process| process.name == "sleep" && process.state == state)
        .count()
}

#[test]
fn a_system_tool_has_a_terminal_only_when_prun_has() {
    Site::isolated().run(|| {
        let mut terminal = Terminal::open();
        let ask = "prun -n 1 sh -c 'test -t 1 && echo tty || echo pipe'";
        assert_eq!(terminal.run(ask), "tty\r\n");
        assert_eq!(terminal.run(&format!("{ask} | cat")), "pipe\r\n");
    });
}

#[test]
fn the_ranks_terminals_have_the_users_size_and_follow_it() {
    Site::cluster(1).run(|| {
        let mut terminal = Terminal::open();
        terminal.run("stty rows 50 cols 132");
        let script =
            "trap 'stty size <&1; exit' WINCH; stty size <&1; while sleep 0.05; do :; done";
        write("rank", format!("#!/bin/sh\n{script}\n"));
        terminal.types("prun -q -H localhost,n1 ./rank\n");
        terminal.shows("50 132\r\n50 132\r\n");
        let size = [40u16, 100, 0, 0];
        // SAFETY: TIOCSWINSZ reads one winsize, which has these four fields.
        unsafe { libc::ioctl(terminal.master.as_raw_fd(), libc::TIOCSWINSZ, &size) };
        assert_eq!(terminal.shows(PROMPT), "40 100\r\n40 100\r\n");
    });
}

#[test]
fn a_prompt_shows_and_its_answer_arrives() {
    Site::isolated().run(|| {
        let mut terminal = Terminal::open();
        terminal.types("prun -q -l -n 2 sh -c '[ $PRUN_RANK = 1 ] || { printf name?; read a; echo \" $a\"; }'\n");
        terminal.shows("[0] name?");
        assert_eq!(terminal.run("Ada"), " Ada\r\n");
    });
}

#[test]
fn ctrl_c_ends_the_job_and_the_loop_around_it() {
    Site::isolated().run(|| {
        let mut terminal = Terminal::open();
        terminal.types("bash -c 'for round in 1 2; do prun -n 2 sleep 600; done'\n");
        eventually("the ranks started", || sleepers('S') == 2);
        terminal.types("\x03");
        terminal.shows(PROMPT);
        assert_eq!(
            (terminal.run("echo $?"), sleepers('S')),
            ("130\r\n".into(), 0)
        );
    });
}

#[test]
fn ctrl_z_bg_and_fg_move_the_whole_job() {
    Site::isolated().run(|| {
        let mut terminal = Terminal::open();
        terminal.types("prun -n 2 sleep 600\n");
        eventually("the ranks started", || sleepers('S') == 2);
        terminal.types("\x1a");
        assert!(terminal.shows(PROMPT).contains("Stopped"));
        eventually("the ranks stopped", || sleepers('T') == 2);
        terminal.run("bg");
        eventually("the ranks continued", || sleepers('S') == 2);
        assert!(terminal.run("jobs").contains("Running"));
        terminal.types("fg\n");
        terminal.shows("sleep 600");
        eventually("the job ended", || {
            terminal.types("\x03");
            sleepers('S') == 0
        });
    });
}

#[test]
fn a_job_in_the_background_leaves_typed_lines_to_the_shell() {
    Site::isolated().run(|| {
        let mut terminal = Terminal::open();
        terminal.run("prun -q -n 2 sh -c 'exec cat > stolen$PRUN_RANK' &");
        eventually("the ranks started", || {
            std::path::Path::new("stolen0").exists()
        });
        for word in ["one", "two", "three"] {
            assert!(terminal.run(&format!("echo {word}")).contains(word));
        }
        assert_eq!(terminal.run("cat stolen0"), "");
    });
}

#[test]
fn a_job_sent_to_the_background_stops_reading_until_it_is_back() {
    Site::isolated().run(|| {
        let mut terminal = Terminal::open();
        terminal.types("prun -q -n 1 sed -u s/^/got-/\none\n");
        terminal.shows("got-one");
        terminal.types("\x1a");
        terminal.shows(PROMPT);
        terminal.run("bg");
        for word in ["two", "three", "four"] {
            assert_eq!(terminal.run(&format!("echo {word}")), format!("{word}\r\n"));
        }
        terminal.types("fg\nfive\n\x04");
        assert!(terminal.shows(PROMPT).ends_with("got-five\r\n"));
    });
}

#[test]
fn the_map_is_in_colour_on_a_terminal() {
    Site::host().run(|| {
        let mut terminal = Terminal::open();
        let line = "prun --dry-run --topology 'package:2 core:2 pu:1' -n 2 app";
        assert!(terminal.run(line).contains('\x1b'));
        assert!(!terminal.run(&format!("NO_COLOR=1 {line}")).contains('\x1b'));
        assert!(!terminal.run(&format!("{line} | cat")).contains('\x1b'));
    });
}

#[test]
fn a_slow_start_names_the_hosts_that_it_awaits() {
    Site::cluster(2).run(|| {
        write("slow", "case \" $* \" in *' n2 '*) until [ -e \"${0%/*}/go\" ]; do sleep 0.05; done; esac; exec ssh \"$@\"");
        let mut terminal = Terminal::open();
        terminal.types("prun --ssh \"sh $PWD/slow\" -H n1,n2 echo done\n");
        terminal.shows("1/2 hosts, waiting for n2");
        write("go", "");
        assert!(terminal.shows(PROMPT).ends_with("\r\x1b[Kdone\r\ndone\r\n"));
    });
}

#[test]
fn ctrl_c_under_gdb_interrupts_the_rank_and_not_the_job() {
    Site::isolated().run(|| {
        if !have_command("gdb") {
            return;
        }
        let mut terminal = Terminal::open();
        let modes = terminal.run("stty -g");
        terminal.types("prun -q --gdb=1 -n 2 sleep 600\n");
        terminal.shows("(gdb) ");
        terminal.types("run\r");
        eventually("both ranks sleep", || sleepers('S') == 2);
        terminal.types("\x03");
        terminal.shows("received signal SIGINT");
        terminal.shows("(gdb) ");
        assert_eq!((sleepers('S'), sleepers('t')), (1, 1));
        terminal.types("quit 5\r");
        terminal.shows("Quit anyway?");
        terminal.types("y\r");
        terminal.shows("rank 1 on");
        terminal.shows(PROMPT);
        assert_eq!(terminal.run("echo $?"), "5\r\n");
        assert_eq!(terminal.run("stty -g"), modes);
    });
}
