//! Hands every key to the terminal that a debugged rank has, Ctrl-C included.

use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use std::io;

/// Standard input's terminal stays raw for as long as this lives.
pub(crate) struct RawInput(Termios);

impl RawInput {
    /// None without a terminal.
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
