//! Answers the doctor, who is shown the program as a launch would find it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::host_check::Agent;
use super::program::{self, Program};
use super::rank_launch::NodeContext;
use crate::variables::matches_any;
use crate::wire::host_check::{Answer, CheckRequest, Question};

pub(super) fn answer(site: &NodeContext, question: Question) -> Answer {
    let (own, prefix) = (site.environment.clone(), site.prefix.clone());
    let find_program = move |brief: &CheckRequest| {
        let app = brief.program.as_ref()?;
        let mut variables = own.clone();
        variables.extend(brief.variables.iter().cloned());
        if let Some(prefix) = &prefix {
            program::add_prefix(&mut variables, prefix);
        }
        let directory = &app.directory;
        let find = |()| {
            // A library, such as a module of Python's, need not be executable.
            let file = directory.join(&app.program);
            if is_library(&file) {
                return Ok((file, variables));
            }
            let found = Program::new(app, &app.program, &brief.search_path, directory, variables)?;
            let file = OsStr::from_bytes(found.path.as_bytes()).into();
            Ok((file, found.variables))
        };
        Some(program::check_directory(directory).and_then(find))
    };
    let agent = Agent {
        node: site.node,
        environment: site.environment.clone(),
        open_files: site.open_files,
        find_program,
    };
    agent.answer(question)
}

fn is_library(file: &Path) -> bool {
    let is_named = |name| matches_any(&["*.so", "*.so.*"], name);
    file.file_name().is_some_and(is_named) && file.is_file()
}
