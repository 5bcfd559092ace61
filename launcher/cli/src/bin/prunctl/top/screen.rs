//! The terminal's alternate screen, with keys that are read one by one.

use std::io::{self, Write};

use nix::sys::termios::{
    LocalFlags, SetArg, SpecialCharacterIndices, Termios, tcgetattr, tcsetattr,
};
use prun_cli::terminal;

/// These switch the screen, the cursor and the wrapping of long lines.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const HOME: &str = "\x1b[H";
const ERASE_LINE: &str = "\x1b[K";
const ERASE_BELOW: &str = "\x1b[J";

/// Dropping it gives the terminal back as it was.
pub(super) struct Screen(Termios);

impl Screen {
    pub(super) fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut unbuffered = before.clone();
        unbuffered.local_flags -= LocalFlags::ICANON | LocalFlags::ECHO;
        unbuffered.control_chars[SpecialCharacterIndices::VMIN as usize] = 1;
        tcsetattr(io::stdin(), SetArg::TCSADRAIN, &unbuffered)?;
        let screen = Self(before);
        write(ENTER).map(|()| screen)
    }

    /// Returns the rows and the columns.
    pub(super) fn size(&self) -> (usize, usize) {
        let (rows, columns) = terminal::window().unwrap_or((24, 80));
        (rows.max(1).into(), columns.into())
    }

    /// Replaces what is shown, without the flicker of clearing it first.
    pub(super) fn draw(&self, text: &str) -> io::Result<()> {
        let (rows, columns) = self.size();
        let cut = |line: &str| String::from_iter(line.chars().take(columns));
        let lines = text
            .lines()
            .take(rows)
            .map(|line| format!("{ERASE_LINE}{}", cut(line)));
        write(&format!(
            "{HOME}{}{ERASE_BELOW}",
            Vec::from_iter(lines).join("\n")
        ))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone needs no repair.
        let _ = write(LEAVE);
        let _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.0);
    }
}

fn write(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}
