//! Where `--report` and `--report-pid` write.

use crate::error::{Error, Result};
use crate::settings::Given;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

/// The file that this option names, emptied; or prun's own stdout or stderr, as they stand.
pub(crate) fn open(given: &Given) -> Result<File> {
    let path = given.path()?;
    let opened = match path.to_str().unwrap_or_default() {
        "-" | "/dev/stdout" | "/dev/fd/1" => io::stdout().as_fd().try_clone_to_owned(),
        "+" | "/dev/stderr" | "/dev/fd/2" => io::stderr().as_fd().try_clone_to_owned(),
        // Without its value, the option takes the program's name.
        _ if is_program(&path) => {
            return Err(given.error(
                "this is a program, and would be overwritten; name a file for the report before it",
            ));
        }
        _ if path.starts_with("/dev/fd") => {
            (File::options().append(true).open(&path)).map(Into::into)
        }
        _ => File::create(&path).map(Into::into),
    };
    let refuse = |error| given.error(Error::writing(path.display(), &error).report);
    opened.map(File::from).map_err(refuse)
}

/// By its content, since some file systems call every file executable.
fn is_program(path: &Path) -> bool {
    let mut start = [0; 4];
    // Opening a FIFO would wait.
    path.is_file()
        && File::open(path).is_ok_and(|mut file| file.read_exact(&mut start).is_ok())
        && matches!(start, [0x7f, b'E', b'L', b'F'] | [b'#', b'!', ..])
}
