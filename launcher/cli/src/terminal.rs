//! The user's terminal: its size, its abilities, and its raw mode.

use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

/// Says whether the descriptor is a terminal that knows escape sequences.
pub fn is_capable(fd: &impl AsFd) -> bool {
    fd.as_fd().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Returns a terminal's rows and columns, if it has been given any.
fn size(fd: BorrowedFd) -> Option<(u16, u16)> {
    let mut size = libc::winsize {
        ws_row: 0,
        ws_col: 0,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: TIOCGWINSZ writes one winsize, or nothing if it fails.
    unsafe { libc::ioctl(fd.as_raw_fd(), libc::TIOCGWINSZ, &mut size) };
    (size.ws_col > 0).then_some((size.ws_row, size.ws_col))
}

/// Returns the terminal's columns, or a width that suits a log.
pub(crate) fn width(fd: &impl AsFd) -> usize {
    match size(fd.as_fd()) {
        Some((_, columns)) => columns.into(),
        None if fd.as_fd().is_terminal() => 80,
        None => 100,
    }
}

/// Returns the rows and columns of the user's terminal. Output that goes through `tee` ends there too.
pub fn window() -> Option<(u16, u16)> {
    let (stdout, stderr, stdin) = (io::stdout(), io::stderr(), io::stdin());
    let streams = [stdout.as_fd(), stderr.as_fd(), stdin.as_fd()];
    streams.into_iter().find_map(size)
}

/// Keeps stdin's terminal raw while it lives, so that a debugged rank gets every key, even Ctrl-C.
pub(crate) struct RawInput(Termios);

impl RawInput {
    /// Returns `None` if stdin is no terminal.
    pub(crate) fn begin() -> Option<Self> {
        let before = tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        // The other ranks still end their lines with a bare newline.
        raw.output_flags = before.output_flags;
        tcsetattr(io::stdin(), SetArg::TCSADRAIN, &raw).ok()?;
        Some(Self(before))
    }
}

impl Drop for RawInput {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
