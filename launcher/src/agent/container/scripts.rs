//! Looks for a container runtime in a rank's command, and in the shell scripts that it runs.
//!
//! Nothing is expanded, so a runtime or an option that a script keeps in a variable is missed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::runtimes::Invocation;
use crate::agent::buffering::{KEYWORDS, SHELLS, WRAPPERS, has};
use crate::variables::Table;

/// These bound the work on a shared file system, which every node of a job does at once.
const MOST_FILES: usize = 8;
const LONGEST_SCRIPT: u64 = 64 << 10;

/// A runtime that a command runs.
pub(super) struct Found {
    pub(super) invocation: Invocation,
    /// Its name as it was written.
    pub(super) program: String,
    /// Its index in the rank's own command, if it is sure to get the words that follow.
    pub(super) at: Option<usize>,
}

pub(super) struct Search<'a> {
    variables: &'a Table,
    /// Finds a program or a script by its name.
    find: &'a dyn Fn(&str) -> Option<PathBuf>,
    files: usize,
    /// Every variable that a wrapper or a script may set or unset is among these words.
    pub(super) named: BTreeSet<String>,
}

impl<'a> Search<'a> {
    pub(super) fn new(variables: &'a Table, find: &'a dyn Fn(&str) -> Option<PathBuf>) -> Self {
        Self {
            variables,
            find,
            files: 0,
            named: BTreeSet::new(),
        }
    }

    /// Looks in the rank's own command.
    pub(super) fn command(&mut self, words: &[impl AsRef<str>]) -> Option<Found> {
        self.words(&Vec::from_iter(words.iter().map(AsRef::as_ref)), true)
    }

    fn words(&mut self, words: &[&str], is_own: bool) -> Option<Found> {
        // Whether all words so far are wrappers such as `numactl`, or may be their arguments.
        let (mut is_wrapped, mut is_direct) = (false, is_own);
        for (at, &word) in words.iter().enumerate() {
            let name = word.rsplit('/').next().unwrap_or(word);
            self.note_name(word);
            if let Some(invocation) = Invocation::read(&words[at..], self.variables) {
                let (program, at) = (word.into(), is_direct.then_some(at));
                return Some(Found {
                    invocation,
                    program,
                    at,
                });
            } else if has(SHELLS, name) {
                (is_wrapped, is_direct) = (true, false);
            } else if has(WRAPPERS, name) {
                is_wrapped = true;
            } else if is_wrapped && !is_direct && word.contains(char::is_whitespace) {
                return self.script(word);
            } else if !word.starts_with('-') && !word.contains('=') && !has(KEYWORDS, word) {
                // A script's many plain commands are not looked up.
                let is_worth = (is_own || word.contains('/')) && self.files < MOST_FILES;
                self.files += usize::from(is_worth);
                match is_worth.then(|| (self.find)(word)).flatten() {
                    // A script may go on to run its arguments.
                    Some(file) => {
                        let found = self.script(&shell_script(&file, is_wrapped && !is_direct)?);
                        if found.is_some() {
                            return found;
                        }
                        (is_wrapped, is_direct) = (true, false);
                    }
                    None if is_wrapped => {}
                    None => return None,
                }
            }
        }
        None
    }

    fn script(&mut self, text: &str) -> Option<Found> {
        let text = text.replace("\\\n", " ").replace(['"', '\''], "");
        let lines = text.lines().filter(|it| !it.trim_start().starts_with('#'));
        let mut commands = lines.flat_map(|line| line.split([';', '&', '|', '(', '`']));
        commands.find_map(|command| {
            let words = Vec::from_iter(command.split_whitespace());
            words.iter().for_each(|word| self.note_name(word));
            self.words(&words, false)
        })
    }

    /// Notes the name in `NAME=VALUE`, or in `unset NAME`.
    fn note_name(&mut self, word: &str) {
        self.named.extend(word.split('=').next().map(String::from));
    }
}

/// Returns the start of a file that is a shell script. One that a shell was `given` needs no `#!`.
pub(super) fn shell_script(path: &Path, given: bool) -> Option<String> {
    // Opening a FIFO would wait.
    let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    let mut bytes = Vec::new();
    (&file).take(256).read_to_end(&mut bytes).ok()?;
    let start = String::from_utf8_lossy(&bytes);
    let is_script = match start.lines().next()?.strip_prefix("#!") {
        Some(line) => line.split(['/', ' ']).any(|word| has(SHELLS, word)),
        None => given && !start.contains('\0'),
    };
    let mut rest = is_script.then(|| file.take(LONGEST_SCRIPT))?;
    rest.read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_is_found_behind_wrappers_and_in_scripts() {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("app", "\x7fELF\0"),
            ("bind", "#!/bin/sh\n# podman run\nexec \"$@\"\n"),
            ("outer", "#!/usr/bin/env bash\nif true; then ./inner; fi\n"),
            (
                "inner",
                "#!/bin/sh\nA=1 exec enroot \\\n start \"$image\" | tee log\n",
            ),
            ("plain", "cd work && apptainer exec a.sif app\n"),
            ("loop", "#!/bin/sh\n./loop; ./loop\n"),
        ] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let find = |name: &str| Some(folder.path().join(name)).filter(|file| file.exists());
        for (line, expected) in [
            ("podman,run,image", Some(("podman", Some(0)))),
            (
                "numactl,-C,3,env,A=b c,podman,run",
                Some(("podman", Some(5))),
            ),
            ("./bind,podman,run", Some(("podman", None))),
            ("./outer", Some(("enroot", None))),
            ("bash,plain", Some(("apptainer", None))),
            ("sh,-c,cd work; bwrap app", Some(("bwrap", None))),
            ("./app,podman,run", None),
            ("env,./app,podman,run", None),
            ("./bind,./app", None),
            ("sh,-c,echo podman run", None),
            ("./loop", None),
        ] {
            let found = Search::new(&Table::new(), &find).command(&Vec::from_iter(line.split(',')));
            let found = found.map(|it| (it.invocation.runtime.name, it.at));
            assert_eq!(found, expected, "{line}");
        }
    }
}
