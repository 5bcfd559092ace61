//! Rewrites words, in any launcher's spelling, into settings and programs.

use super::suggestions;
use crate::options::other_launchers::{self, MPIRUN_RSH, Rewrite};
use crate::options::{self, Group, Id, Meaning, no_effect};
use crate::quoting::quote;
use prun::options::{Syntax, Value};
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

/// A setting, and the words that gave it.
#[derive(Debug)]
pub(super) struct ParsedOption {
    pub(super) id: Id,
    pub(super) value: OsString,
    /// The option as it was typed.
    pub(super) option: String,
    pub(super) words: Range<usize>,
}

/// What stands between two colons.
#[derive(Debug, Default)]
pub(super) struct Section {
    pub(super) found: Vec<ParsedOption>,
    pub(super) notes: Vec<String>,
    /// The program and its arguments. The range is empty where there are only options.
    pub(super) command: Range<usize>,
}

/// What is wrong with a word, and the whole line as it was probably meant.
#[derive(Debug)]
pub(super) struct SyntaxError {
    pub(super) word: usize,
    pub(super) message: String,
    pub(super) corrected: Option<Vec<OsString>>,
}

impl SyntaxError {
    pub(super) fn new(word: usize, message: String) -> Self {
        Self {
            word,
            message,
            corrected: None,
        }
    }

    pub(super) fn corrected(mut self, words: Vec<OsString>) -> Self {
        self.corrected = Some(words);
        self
    }
}

/// The form of a command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Grammar {
    /// The program follows the options.
    Mpiexec,
    /// Hosts and then `NAME=VALUE` words may stand between the options and the program.
    MpirunRsh,
    /// torchrun's options may be abbreviated, and all words after the script are its arguments.
    Torchrun,
}

impl Grammar {
    /// Tells the form of a command line from the name that prun was called by and from its options.
    pub(super) fn of(name: &OsStr, words: &[OsString]) -> Self {
        let is_python = |word: &OsString| word.as_bytes().ends_with(b".py");
        let is_torchruns = |section: &Section| {
            // A mistyped option of prun's may look like the start of one of torchrun's.
            let is_python = words.get(section.command.start).is_some_and(is_python);
            section
                .found
                .iter()
                .any(|found| match known_option(&words[found.words.start]) {
                    Some(_) => found.id.spec().group == Group::Torchrun,
                    None => is_python && found.id.spec().is_torchruns(),
                })
        };
        // Most lines are spared a second scan by this test.
        let is_sign = |word: &OsString| {
            is_python(word)
                || match known_option(word).and_then(options::find) {
                    Some(Meaning::Own(id)) => id.spec().group == Group::Torchrun,
                    Some(Meaning::Foreign(Rewrite::Either(_, id, _))) => id == Id::Redirects,
                    _ => false,
                }
        };
        if name == "mpirun_rsh" {
            Self::MpirunRsh
        } else if name == "torchrun"
            || words.iter().any(is_sign)
                && scan(words, Self::Torchrun).is_ok_and(|it| is_torchruns(&it[0]))
        {
            Self::Torchrun
        } else {
            Self::Mpiexec
        }
    }
}

/// Options are read up to each program's name; after it only a lone `:` means anything.
pub(super) fn scan(words: &[OsString], grammar: Grammar) -> Result<Vec<Section>, SyntaxError> {
    let mut scanner = Scanner {
        words,
        grammar,
        next: 0,
        section: Section::default(),
    };
    let mut sections = Vec::new();
    loop {
        while scanner.option()? {}
        if grammar == Grammar::MpirunRsh {
            scanner.hosts_and_variables();
        }
        let start = scanner.next;
        let colon =
            (start..words.len()).find(|&at| words[at] == ":" && grammar != Grammar::Torchrun);
        let end = colon.unwrap_or(words.len());
        scanner.section.command = start..end;
        sections.push(std::mem::take(&mut scanner.section));
        if end == words.len() {
            return Ok(sections);
        }
        scanner.next = end + 1;
    }
}

/// Returns the name in `-name`, `--name` or `--name=value`, and that value.
pub(super) fn option_parts(word: &OsStr) -> Option<(&str, Option<&OsStr>)> {
    let bytes = word.as_bytes();
    let bare = bytes
        .strip_prefix(b"--")
        .or_else(|| bytes.strip_prefix(b"-"))?;
    let bare = OsStr::from_bytes(bare);
    let (name, value) = Value(bare).assignment().unzip();
    let name = name.unwrap_or(bare).to_str()?;
    // A count may follow with no space, as in -n4 and -np4.
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    if value.is_none() && stem.len() < name.len() && ["n", "np", "N", "c", "d"].contains(&stem) {
        return Some((stem, Some(OsStr::new(&name[stem.len()..]))));
    }
    // So may torchrun's choice of streams, as in -r3 and -t0:1.
    if let (Some((stem @ ("r" | "t"), streams)), None) = (name.split_at_checked(1), value)
        && other_launchers::names_streams(streams.as_ref())
    {
        return Some((stem, Some(streams.as_ref())));
    }
    Some((name, value))
}

/// Returns the name of the option that `word` is, if prun knows it.
pub(super) fn known_option(word: &OsStr) -> Option<&str> {
    let (name, _) = option_parts(word)?;
    options::find(name).map(|_| name)
}

struct Scanner<'a> {
    words: &'a [OsString],
    grammar: Grammar,
    next: usize,
    section: Section,
}

/// The option being read.
struct Current<'a> {
    at: usize,
    typed: String,
    /// The text after the option's `=`, until it is taken as a value.
    attached: Option<&'a OsStr>,
}

impl<'a> Scanner<'a> {
    /// Reads one option with its values, or returns false at the program.
    fn option(&mut self) -> Result<bool, SyntaxError> {
        let at = self.next;
        let Some(word) = self.words.get(at) else {
            return Ok(false);
        };
        if let Some(error) = suggestions::typography(self.words, at) {
            return Err(error);
        }
        if !word.as_bytes().starts_with(b"-") {
            return Ok(false);
        }
        self.next += 1;
        if word == "--" {
            return Ok(false);
        }
        let unknown = || suggestions::unknown_option(self.words, at);
        let (name, attached) = option_parts(word).ok_or_else(unknown)?;
        let is_long = word.as_bytes().starts_with(b"--");
        let dashes = if is_long { "--" } else { "-" };
        let mut current = Current {
            at,
            typed: format!("{dashes}{name}"),
            attached,
        };
        let theirs = other_launchers::find(MPIRUN_RSH, name);
        let theirs = theirs.filter(|_| self.grammar == Grammar::MpirunRsh);
        let may_be_short = is_long && self.grammar == Grammar::Torchrun;
        let abbreviated = || options::find_abbreviated(name).filter(|_| may_be_short);
        let meaning = theirs.map(Meaning::Foreign).or_else(|| options::find(name));
        let settings = match meaning.or_else(|| abbreviated().map(Meaning::Own)) {
            Some(Meaning::Own(id)) => vec![self.own(id, &mut current)?],
            Some(Meaning::Negated(id)) => vec![(id, "no".into())],
            Some(Meaning::Foreign(rewrite)) => self.foreign(rewrite, &mut current)?,
            None if name.len() > 1 && name.bytes().all(|byte| byte == b'v') => {
                vec![(Id::Verbose, "yes".into()); name.len()]
            }
            None => return Err(unknown()),
        };
        if current.attached.is_some() {
            let error = SyntaxError::new(at, format!("{} takes no value", current.typed));
            return Err(error.corrected(suggestions::replaced(
                self.words,
                at..at + 1,
                [current.typed],
            )));
        }
        let found = settings.into_iter().map(|(id, value)| ParsedOption {
            id,
            value,
            option: current.typed.clone(),
            words: at..self.next,
        });
        self.section.found.extend(found);
        Ok(true)
    }

    /// Reads the `h1 h2 A=1` of `mpirun_rsh -np 2 h1 h2 A=1 ./app`: a host for each rank, unless
    /// an option has said where the ranks go, and then variables.
    fn hosts_and_variables(&mut self) {
        let option = |id| self.section.found.iter().rfind(|found| found.id == id);
        let ranks = option(Id::Ranks).and_then(|found| Value(&found.value).count().ok());
        let has_hosts = [Id::Hostfile, Id::Ppn, Id::Host, Id::Hosts].map(|id| option(id).is_some());
        let ranks = ranks.filter(|_| !has_hosts.contains(&true)).unwrap_or(0) as usize;
        // In a scheduler's job the hosts may be left out, so these words may also be the program's.
        let is_host = |word: &OsString| {
            !word.as_bytes().starts_with(b"-")
                && !word.as_bytes().iter().any(|it| b"/=".contains(it))
        };
        let rest = &self.words[self.next..];
        if rest.len() > ranks && rest[..ranks].iter().all(is_host) {
            (0..ranks).for_each(|_| self.positional(Id::Host, "host"));
        }
        let is_assignment = |word: &OsString| {
            let name = Value(word).assignment().map(|(name, _)| name.as_bytes());
            name.is_some_and(|name| !name.contains(&b'/'))
        };
        while self.words.get(self.next).is_some_and(is_assignment) {
            self.positional(Id::Export, "variable");
        }
    }

    /// Takes the next word as the value of a setting, which messages call `noun`.
    fn positional(&mut self, id: Id, noun: &str) {
        self.section.found.push(ParsedOption {
            id,
            value: self.words[self.next].clone(),
            option: noun.into(),
            words: self.next..self.next + 1,
        });
        self.next += 1;
    }

    fn own(&mut self, id: Id, current: &mut Current<'a>) -> Result<(Id, OsString), SyntaxError> {
        let value = match id.spec().syntax {
            _ if id.spec().pair => self.pair(current)?,
            // Open MPI takes `--help TOPIC`.
            Syntax::Flag if id == Id::Help && self.words.len() == self.next + 1 => {
                return Ok((Id::HelpAll, "yes".into()));
            }
            Syntax::Flag | Syntax::Optional(_) => {
                current.attached.take().unwrap_or("yes".as_ref()).to_owned()
            }
            Syntax::Required(_) if id == Id::SshArgs => self.any_word(current, "ARGS")?.to_owned(),
            Syntax::Required(what) => match self.value(current, what)? {
                // Intel's `-perhost` takes these two words.
                value if id == Id::Ppn && value == "allcores" => {
                    return Ok((Id::MapBy, "ppr:1:core".into()));
                }
                value if id == Id::Ppn && value == "all" => {
                    return Ok((Id::MapBy, "ppr:1:hwthread".into()));
                }
                value => value.to_owned(),
            },
        };
        Ok((id, value))
    }

    fn foreign(
        &mut self,
        rewrite: Rewrite,
        current: &mut Current<'a>,
    ) -> Result<Vec<(Id, OsString)>, SyntaxError> {
        Ok(match rewrite {
            Rewrite::Set(id, value) => vec![(id, value.into())],
            Rewrite::Prefixed(id, prefix) => {
                let mut value = OsString::from(prefix);
                value.push(self.value(current, "VALUE")?);
                vec![(id, value)]
            }
            Rewrite::Translated(translate) => {
                let value = self.value(current, "VALUE")?;
                let translation = translate(Value(value)).map_err(|why| {
                    let message = format!("{} {}: {why}", current.typed, quote(value));
                    SyntaxError::new(self.next - 1, message)
                })?;
                self.section.notes.extend(translation.notes);
                let settings = translation.settings.into_iter();
                settings.map(|(id, value)| (id, value.into())).collect()
            }
            Rewrite::Either(is_value, id, other) => {
                let next = self.words.get(self.next).map(OsString::as_os_str);
                match current.attached.or(next).is_some_and(is_value) {
                    true => vec![(id, self.value(current, "VALUE")?.to_owned())],
                    false => self.foreign(*other, current)?,
                }
            }
            Rewrite::Ignored(values, why) => {
                for _ in 0..values {
                    self.value(current, "VALUE")?;
                }
                self.section.notes.push(no_effect(&current.typed, why));
                Vec::new()
            }
            Rewrite::Refused(why) => {
                let message = format!("{} is not supported: {why}", current.typed);
                return Err(SyntaxError::new(current.at, message));
            }
        })
    }

    fn any_word(
        &mut self,
        current: &mut Current<'a>,
        what: &str,
    ) -> Result<&'a OsStr, SyntaxError> {
        if let Some(value) = current.attached.take() {
            return Ok(value);
        }
        let option = &current.typed;
        let missing = || SyntaxError::new(current.at, format!("{option} needs {what} after it"));
        let word = self.words.get(self.next).ok_or_else(missing)?;
        self.next += 1;
        Ok(word)
    }

    /// An option where a value belongs is most often an unset shell variable: `-n $N -H a`.
    fn value(&mut self, current: &mut Current<'a>, what: &str) -> Result<&'a OsStr, SyntaxError> {
        let attached = current.attached.is_some();
        let word = self.any_word(current, what)?;
        if !attached && (word == ":" || known_option(word).is_some()) {
            let (option, word) = (&current.typed, quote(word));
            let message = format!("{option} needs {what}, but {word} follows it");
            return Err(SyntaxError::new(current.at, message));
        }
        Ok(word)
    }

    /// Returns `NAME=VALUE`, whichever way it was written.
    fn pair(&mut self, current: &mut Current<'a>) -> Result<OsString, SyntaxError> {
        let mut pair = self.value(current, "NAME VALUE")?.to_owned();
        if Value(&pair).assignment().is_none() {
            let what = format!("a value for {}", quote(&pair));
            // `--mca plm_rsh_args -x` and `-genv FLAGS -v` are sound, and `--mca pml -x A` is not.
            let may_be_option =
                !current.typed.ends_with("mca") || pair.as_bytes().ends_with(b"args");
            let read = if may_be_option {
                Self::any_word
            } else {
                Self::value
            };
            pair.push("=");
            pair.push(read(self, current, &what)?);
        }
        Ok(pair)
    }
}
