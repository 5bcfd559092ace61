//! Answers the doctor, who is shown the program as a launch would find it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::program::{self, Program};
use super::starter::Site;
use crate::doctor::host::Agent;
use crate::doctor::messages::{Brief, Question};
use crate::wire::news::News;

pub(super) fn answer(site: &Site, question: Question) -> News {
    let (own, prefix) = (site.environment.clone(), site.prefix.clone());
    let find_program = move |brief: &Brief| {
        let app = brief.program.as_ref()?;
        let mut variables = own.clone();
        variables.extend(brief.variables.iter().cloned());
        if let Some(prefix) = &prefix {
            program::add_prefix(&mut variables, prefix);
        }
        let found = program::directory(app, &own).and_then(|(directory, _)| {
            Program::new(app, &app.program, &brief.search_path, &directory, variables)
        });
        let file = |found: &Program| OsStr::from_bytes(found.path.as_bytes()).into();
        Some(match found {
            Ok(found) => Ok((file(&found), found.variables)),
            Err((_, why)) => Err(why),
        })
    };
    let agent = Agent {
        node: site.node,
        environment: site.environment.clone(),
        open_files: site.open_files,
        find_program,
    };
    News::Examined(site.node, Box::new(agent.answer(question)))
}
