//! Reads a command line, and the app file that it may name, into settings and programs.

mod scanner;
mod suggestions;

use crate::error::{Error, Result};
use crate::options::{Group, Id, Scope};
use crate::quoting::{self, quote};
use crate::setting::{Location, Origin, Setting, SettingsFile};
use prun::options::{ValueError, is_word_separator, split_words};
use scanner::{Grammar, ParsedOption, Section, SyntaxError};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

/// A command line that has been parsed.
#[derive(Debug, Default)]
pub(crate) struct CommandLine {
    pub(crate) job: Vec<Setting>,
    pub(crate) programs: Vec<Program>,
    pub(crate) notes: Vec<String>,
    job_positions: Positions,
}

/// Each option's first position in a list of settings, which an app file can make very long.
type Positions = BTreeMap<Id, usize>;

/// One program, and the settings that are for it alone.
#[derive(Debug, Default)]
pub(crate) struct Program {
    /// The program's name and arguments. The list is never empty.
    pub(crate) command: Vec<OsString>,
    pub(crate) settings: Vec<Setting>,
    pub(crate) exports: Vec<Setting>,
}

impl Program {
    pub(crate) fn get(&self, id: Id) -> Option<&Setting> {
        self.settings.iter().rfind(|setting| setting.id == id)
    }
}

/// The words of a command line, or of one line of a file.
pub(crate) struct Arguments {
    words: Vec<OsString>,
    source: Source,
}

enum Source {
    /// The command line, with the name that prun was called by.
    Command(OsString),
    /// A file, with each word's span in it.
    File(Rc<SettingsFile>, Vec<Range<usize>>),
}

impl Arguments {
    pub(crate) fn of_command(name: OsString, words: Vec<OsString>) -> Self {
        Self {
            words,
            source: Source::Command(name),
        }
    }

    pub(crate) fn of_file(file: &Rc<SettingsFile>) -> Self {
        Self {
            words: Vec::new(),
            source: Source::File(file.clone(), Vec::new()),
        }
    }

    /// Adds the words of the file's line that starts at byte `start`.
    pub(crate) fn push_line(&mut self, start: usize, text: &str) -> Result<()> {
        if let Source::File(file, spans) = &mut self.source {
            let unclosed = |error| {
                let at = match error {
                    ValueError::OpenQuote(at) => start + at,
                    _ => start,
                };
                file.error(at..at + 1, "this quote is never closed")
            };
            for (word, span) in split_words(text).map_err(unclosed)? {
                let span = start + span.start..start + span.end;
                self.words.push(file.exact(span.clone(), &word)?);
                spans.push(span);
            }
        }
        Ok(())
    }

    /// Makes one word of a file's `NAME = VALUE`.
    pub(crate) fn join_assignments(&mut self) {
        let Source::File(_, spans) = &mut self.source else {
            return;
        };
        let mut closed: Vec<(OsString, Range<usize>)> = Vec::new();
        let mut wants_value = false;
        for (word, span) in self.words.drain(..).zip(spans.drain(..)) {
            let is_sign = word == "=";
            match closed.last_mut() {
                Some((last, last_span)) if is_sign || wants_value => {
                    last.push(word);
                    last_span.end = span.end;
                }
                _ => closed.push((word, span)),
            }
            wants_value = is_sign;
        }
        (self.words, *spans) = closed.into_iter().unzip();
    }

    /// Reads words among which there may be no program, and only these settings.
    pub(crate) fn only_options(&self, allowed: &[Id], expected: &str) -> Result<Vec<Setting>> {
        let refuse = |word| self.error(SyntaxError::new(word, expected.into()));
        let section = self.scan()?.swap_remove(0);
        if section.command.start < self.words.len() {
            return Err(refuse(section.command.start));
        }
        let options = || section.found.iter();
        if let Some(found) = options().find(|found| !allowed.contains(&found.id)) {
            return Err(refuse(found.words.start));
        }
        if !section.notes.is_empty() {
            return Err(refuse(0));
        }
        Ok(options().map(|found| self.with_value(found)).collect())
    }

    /// Reads a launcher's file of default options, which may be spread over its lines.
    pub(crate) fn default_options(
        file: &Rc<SettingsFile>,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Setting>> {
        let mut words = Self::of_file(file);
        for (start, text) in file.lines() {
            words.push_line(start, without_continuation(text).unwrap_or(text))?;
        }
        let mut section = words.scan()?.swap_remove(0);
        let at = section.command.start;
        if at < words.words.len() {
            return Err(words.error(SyntaxError::new(at, "expected an option".into())));
        }
        notes.append(&mut section.notes);
        Ok(Vec::from_iter(
            section.found.iter().map(|found| words.with_value(found)),
        ))
    }

    /// Reads a whole command line.
    pub(crate) fn read(&self) -> Result<CommandLine> {
        let sections = self.scan()?;
        let mut line = CommandLine::default();
        let options = &sections[0].found;
        let app_file = options.iter().rfind(|found| found.id == Id::App);
        if let Some(found) = app_file.filter(|_| sections[0].command.start < self.words.len()) {
            let message = format!("{} names the programs, so none may follow it", found.option);
            return Err(Error::usage(message));
        }
        self.add_sections(&sections, true, &mut line)?;
        if let Some(found) = app_file {
            read_app_file(&self.with_value(found).path()?, self.grammar(), &mut line)?;
        }
        let wants_text =
            |setting: &Setting| [Id::Help, Id::HelpAll, Id::Version].contains(&setting.id);
        if line.programs.is_empty() && !line.job.iter().any(wants_text) {
            let last = options.last().filter(|found| found.words.len() > 1);
            let taken =
                last.map(|found| format!("; the last word is the value of {}", found.option));
            let error = Error::usage(format!("no program was named{}", taken.unwrap_or_default()));
            return Err(error.and("usage: prun [OPTIONS] PROGRAM [ARGS]; --help shows the options"));
        }
        Ok(line)
    }

    /// Suggests what may have been meant, where the program was not found.
    pub(crate) fn explain_missing_program(&self) -> Option<String> {
        let misplaced_value = |section| suggestions::misplaced_value(&self.words, section);
        let sections = self.scan().ok()?;
        Some(
            self.error(sections.iter().find_map(misplaced_value)?.error)
                .report,
        )
    }

    fn grammar(&self) -> Grammar {
        match &self.source {
            Source::Command(name) => Grammar::of(name, &self.words),
            Source::File(..) => Grammar::Mpiexec,
        }
    }

    /// Removes the colon of `-n 4 : ./app`, the form of a line in mpirun_rsh's `-config` file.
    fn remove_first_colon(&mut self) {
        let colon = self.words.iter().position(|word| word == ":");
        if let (Some(at), Source::File(_, spans)) = (colon, &mut self.source) {
            self.words.remove(at);
            spans.remove(at);
        }
    }

    fn scan(&self) -> Result<Vec<Section>> {
        scanner::scan(&self.words, self.grammar()).map_err(|error| self.error(error))
    }

    /// `leads` says that the first section stands before every program of the job.
    fn add_sections(
        &self,
        sections: &[Section],
        leads: bool,
        line: &mut CommandLine,
    ) -> Result<()> {
        for (index, section) in sections.iter().enumerate() {
            self.check_program(section, sections.len())?;
            let mut program = Program {
                command: self.words[section.command.clone()].to_vec(),
                ..Program::default()
            };
            let (earlier, mut own_positions) = (line.job.len(), Positions::new());
            for found in &section.found {
                let setting = self.with_value(found);
                if setting.id == Id::App && !(leads && index == 0) {
                    let message = "only the command line's first options may name an app file";
                    return Err(setting.error(message));
                }
                let for_job = match setting.id.spec().scope {
                    Scope::Job => true,
                    Scope::Leading if leads && index == 0 => true,
                    Scope::Leading | Scope::Program => program.command.is_empty(),
                };
                if setting.id.spec().group == Group::Placement
                    && !line.programs.is_empty()
                    && !line.job_positions.contains_key(&setting.id)
                {
                    let note = format!("{} applies to every program of the job", setting.origin);
                    line.notes.push(note);
                }
                let (settings, positions, earlier) = if for_job {
                    (&mut line.job, &mut line.job_positions, earlier)
                } else {
                    (&mut program.settings, &mut own_positions, 0)
                };
                add(settings, positions, earlier, setting, &mut line.notes)?;
            }
            line.notes.extend(section.notes.iter().cloned());
            if !program.command.is_empty() {
                line.programs.push(program);
            }
        }
        Ok(())
    }

    fn check_program(&self, section: &Section, sections: usize) -> Result<()> {
        let at = section.command.start;
        let error = match &self.words[section.command.clone()] {
            [] if sections > 1 => SyntaxError::new(
                at.min(self.words.len() - 1),
                "a program must stand on each side of `:`".into(),
            ),
            [name, ..] if name.is_empty() => {
                SyntaxError::new(at, "the program's name is empty".into())
            }
            [name, next, ..] if name == "=" || scanner::known_option(next).is_some() => {
                match suggestions::misplaced_value(&self.words, section) {
                    Some(misplaced_value) if misplaced_value.certain => misplaced_value.error,
                    _ => return Ok(()),
                }
            }
            _ => return Ok(()),
        };
        Err(self.error(error))
    }

    fn with_value(&self, found: &ParsedOption) -> Setting {
        let location = match &self.source {
            Source::Command(_) => Location::CommandLine,
            Source::File(file, spans) => {
                Location::File(file.clone(), spans[found.words.end - 1].clone())
            }
        };
        Origin::new(&found.option, location).with_value(found.id, &found.value)
    }

    fn error(&self, error: SyntaxError) -> Error {
        let (word, message) = (error.word, error.message);
        let corrected = error.corrected;
        let (error, name) = match &self.source {
            Source::Command(name) => (Error::usage(message), Some(name)),
            Source::File(file, spans) => (file.error(spans[word].clone(), message), None),
        };
        let accepted = |words| suggestions::accepted(words, self.grammar(), name.is_some());
        let Some(corrected) = corrected.and_then(accepted) else {
            return error;
        };
        let line = quoting::join(name.into_iter().chain(&corrected));
        error.and(format!("try: {line}"))
    }
}

/// Adds a setting. The first `earlier` ones stood before other programs.
fn add(
    settings: &mut Vec<Setting>,
    positions: &mut Positions,
    earlier: usize,
    setting: Setting,
    notes: &mut Vec<String>,
) -> Result<()> {
    let at = *positions.entry(setting.id).or_insert(settings.len());
    if setting.id.spec().repeats || at == settings.len() {
        settings.push(setting);
        return Ok(());
    }
    let typed = |setting: &Setting| format!("{} {}", setting.origin.name, quote(&setting.value));
    if settings[at].value != setting.value {
        let (old, new) = (typed(&settings[at]), typed(&setting));
        if at < earlier {
            let message = format!("all programs share this setting, and `{old}` came first");
            return Err(setting.error(message));
        }
        notes.push(format!("`{new}` overrides `{old}`"));
    }
    settings[at] = setting;
    Ok(())
}

/// A line with a program is like one section of a command line. A line of options is for all.
fn read_app_file(path: &Path, grammar: Grammar, line: &mut CommandLine) -> Result<()> {
    let file = SettingsFile::read(path)?;
    let mut words = Arguments::of_file(&file);
    for (start, text) in file.lines().chain([(0, "")]) {
        let continued = without_continuation(text);
        words.push_line(start, continued.unwrap_or(text))?;
        if continued.is_none() {
            if grammar == Grammar::MpirunRsh {
                words.remove_first_colon();
            }
            // hydra's files often end each line with the colon of the command line.
            words.words.pop_if(|last| last == ":");
            words.add_sections(&words.scan()?, false, line)?;
            words = Arguments::of_file(&file);
        }
    }
    if line.programs.is_empty() {
        let message = format!("{}: names no program", path.display());
        return Err(Error::usage(message));
    }
    Ok(())
}

/// Returns the line less its final backslash, if that is neither escaped nor in a comment.
fn without_continuation(line: &str) -> Option<&str> {
    let line = line.trim_end_matches(is_word_separator);
    let is_unescaped = (line.len() - line.trim_end_matches('\\').len()) % 2 == 1;
    let ends_a_word = || {
        let words = split_words(line).unwrap_or_default();
        words.last().is_some_and(|(_, span)| span.end == line.len())
    };
    (is_unescaped && ends_a_word()).then(|| &line[..line.len() - 1])
}
