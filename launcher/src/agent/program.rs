//! One program made ready to run on this host: its file, its directory and its environment.

use std::ffi::{CStr, CString, OsStr};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use crate::sys::path_search::{Missing, search};
use crate::sys::spawn::{SpawnError, Stage, c_string, c_variable};
use crate::variables::Table;
use crate::wire::launch::App;
use crate::wire::node_event::Step;

/// What stops a launch on this host.
pub(super) type LaunchError = (Step, String);

pub(super) struct Program {
    pub(super) file: PathBuf,
    pub(super) path: CString,
    pub(super) argv: Vec<CString>,
    pub(super) directory: CString,
    pub(super) variables: Table,
    /// `variables` for the kernel, in the same order.
    entries: Vec<CString>,
}

/// Refuses a working directory that this host lacks, since results would go astray in another.
pub(super) fn check_directory(directory: &Path) -> Result<(), LaunchError> {
    access(&directory.join("."), AccessFlags::X_OK)
        .map_err(|errno| cannot_enter(directory.display(), errno))
}

fn cannot_enter(directory: impl std::fmt::Display, errno: Errno) -> LaunchError {
    let cause = errno.desc();
    let problem = format!("cannot enter the working directory {directory}: {cause}");
    (Step::Directory, problem)
}

/// Puts a prefix's `bin` and `lib` first on the search paths.
pub(super) fn add_prefix(table: &mut Table, prefix: &Path) {
    for (name, folder) in [("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")] {
        let mut path = prefix.join(folder).into_os_string();
        if let Some(rest) = table.get(OsStr::new(name)).filter(|rest| !rest.is_empty()) {
            path.extend([OsStr::new(":"), rest]);
        }
        table.insert(name.into(), path);
    }
}

impl Program {
    /// `file` is what to look for, which is `app.program` unless that was copied here.
    pub(super) fn new(
        app: &App,
        file: &Path,
        first: &[PathBuf],
        mut variables: Table,
    ) -> Result<Self, LaunchError> {
        let (name, directory) = (app.program.display(), &app.directory);
        let found = search(file, first, variables.get(OsStr::new("PATH")), directory);
        let file = found.map_err(|missing| {
            let absent = |why: String| (Step::FindProgram, format!("{name}: {why}"));
            let unusable =
                |path: PathBuf, why| (Step::ExecProgram, format!("{}: {why}", path.display()));
            let here = directory.display();
            match missing {
                Missing::NotInPath => absent(format!("not found in PATH or in {here}")),
                Missing::NoFile if file.is_relative() => absent(format!("no such file in {here}")),
                Missing::NoFile => absent("no such file".into()),
                Missing::Folder(path) => unusable(path, "is a directory"),
                Missing::Denied(path) => unusable(path, "Permission denied; it needs `chmod +x`"),
            }
        })?;
        variables.insert("PWD".into(), directory.into());
        let has_nul = |_: io::Error| {
            let problem = format!("{name}: an argument or a variable holds a NUL byte");
            (Step::Spawn, problem)
        };
        let argv = std::iter::once(c_string(&app.program)).chain(app.args.iter().map(c_string));
        let entries = (variables.iter()).map(|(name, value)| c_variable(name, value));
        Ok(Self {
            path: c_string(&file).map_err(has_nul)?,
            argv: argv.collect::<Result<_, _>>().map_err(has_nul)?,
            directory: c_string(directory).map_err(has_nul)?,
            entries: entries.collect::<Result<_, _>>().map_err(has_nul)?,
            file,
            variables,
        })
    }

    /// The program's variables, less those that a rank has its own value for.
    pub(super) fn entries_except<'a>(&'a self, own: &'a Table) -> impl Iterator<Item = &'a CStr> {
        let all = self.variables.keys().zip(&self.entries);
        all.filter(|(name, _)| !own.contains_key(*name))
            .map(|(_, entry)| entry.as_c_str())
    }

    fn first_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let _ =
            std::fs::File::open(&self.file).and_then(|file| file.take(256).read_to_end(&mut bytes));
        bytes
    }

    /// Has the shell run a script that lacks `#!`, as a shell would. Says whether it is one.
    pub(super) fn hand_to_shell(&mut self) -> bool {
        let start = self.first_bytes();
        let is_script =
            !start.contains(&0) && !start.starts_with(b"#!") && self.path.as_c_str() != c"/bin/sh";
        if is_script {
            self.argv[0] = std::mem::replace(&mut self.path, c"/bin/sh".into());
            self.argv.insert(0, self.path.clone());
        }
        is_script
    }

    /// Why a rank of this program did not start.
    pub(super) fn explain(&self, rank: u32, error: SpawnError) -> LaunchError {
        let (file, cause) = (self.file.display(), error.errno.desc());
        let problem = match (error.stage, error.errno) {
            (Stage::Exec, Errno::ENOENT) => {
                return (
                    Step::FindProgram,
                    format!("{file}: {}", self.missing_interpreter()),
                );
            }
            (Stage::Exec, Errno::ENOEXEC) => {
                format!("{file}: {cause}; was it built for another architecture?")
            }
            (Stage::Exec, _) => format!("{file}: {cause}"),
            (Stage::Directory, errno) => {
                return cannot_enter(self.directory.to_string_lossy(), errno);
            }
            (Stage::Cpus, _) => {
                format!("cannot bind rank {rank} to its CPUs: {cause}; try --bind-to none")
            }
            (Stage::Memory, _) => format!("cannot bind the memory of rank {rank}: {cause}"),
            (Stage::Hold, _) => format!(
                "cannot hold rank {rank} for a debugger: {cause}; see `sysctl kernel.yama.ptrace_scope`"
            ),
            (Stage::Create, Errno::EMFILE) => {
                format!("cannot start rank {rank}: {cause}; raise `ulimit -Hn`")
            }
            (Stage::Create, Errno::EAGAIN) => {
                format!("cannot start rank {rank}: too many processes; raise `ulimit -u`")
            }
            (Stage::Create, _) => format!("cannot start rank {rank}: {cause}"),
        };
        match error.stage {
            Stage::Exec => (Step::ExecProgram, problem),
            _ => (Step::Spawn, problem),
        }
    }

    /// Says why the kernel does not find a file that is there.
    fn missing_interpreter(&self) -> String {
        let start = self.first_bytes();
        let start = String::from_utf8_lossy(&start);
        match start
            .split('\n')
            .next()
            .and_then(|it| it.strip_prefix("#!"))
        {
            Some(line) if line.ends_with('\r') => {
                "it has Windows line ends, which `dos2unix` removes".into()
            }
            Some(line) => format!("its interpreter {} is missing", line.trim()),
            None => "its loader is missing; was it built for another system?".into(),
        }
    }
}
