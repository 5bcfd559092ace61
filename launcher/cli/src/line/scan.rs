//! Rewrites words, in any launcher's spelling, into settings and programs.

use super::mend;
use crate::options::foreign::Rewrite;
use crate::options::{self, Id, Meaning, Takes};
use crate::words::quote;
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

/// A setting, and the words that gave it.
#[derive(Debug)]
pub(super) struct Found {
    pub(super) id: Id,
    pub(super) value: OsString,
    /// The option as it was typed.
    pub(super) option: String,
    pub(super) words: Range<usize>,
}

/// What stands between two colons.
#[derive(Debug, Default)]
pub(super) struct Section {
    pub(super) found: Vec<Found>,
    pub(super) notes: Vec<String>,
    /// The program and its arguments; empty where there are only options.
    pub(super) command: Range<usize>,
}

/// What is wrong with a word, and the whole line as it was probably meant.
#[derive(Debug)]
pub(super) struct Mistake {
    pub(super) word: usize,
    pub(super) message: String,
    pub(super) mended: Option<Vec<OsString>>,
}

impl Mistake {
    pub(super) fn new(word: usize, message: String) -> Self {
        Self {
            word,
            message,
            mended: None,
        }
    }

    pub(super) fn mended(self, words: Vec<OsString>) -> Self {
        Self {
            mended: Some(words),
            ..self
        }
    }
}

/// Options are read up to each program's name; after it only a lone `:` means anything.
pub(super) fn scan(words: &[OsString]) -> Result<Vec<Section>, Mistake> {
    let mut scanner = Scanner {
        words,
        next: 0,
        section: Section::default(),
    };
    let mut sections = Vec::new();
    loop {
        while scanner.option()? {}
        let start = scanner.next;
        let end = (start..words.len())
            .find(|&at| words[at] == ":")
            .unwrap_or(words.len());
        scanner.section.command = start..end;
        sections.push(std::mem::take(&mut scanner.section));
        if end == words.len() {
            return Ok(sections);
        }
        scanner.next = end + 1;
    }
}

/// The name in `-name`, `--name` or `--name=value`, and that value.
pub(super) fn option_parts(word: &OsStr) -> Option<(&str, Option<&OsStr>)> {
    let bytes = word.as_bytes();
    let bare = bytes
        .strip_prefix(b"--")
        .or_else(|| bytes.strip_prefix(b"-"))?;
    let bare = OsStr::from_bytes(bare);
    let (name, value) = split_assignment(bare).map_or((bare, None), |(n, v)| (n, Some(v)));
    let name = name.to_str()?;
    // -n4 and -np4
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    if value.is_none() && stem.len() < name.len() && ["n", "np", "N", "c"].contains(&stem) {
        return Some((stem, Some(OsStr::new(&name[stem.len()..]))));
    }
    Some((name, value))
}

/// The two sides of the first `=`.
pub(crate) fn split_assignment(word: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let bytes = word.as_bytes();
    let at = bytes.iter().position(|&byte| byte == b'=')?;
    Some((
        OsStr::from_bytes(&bytes[..at]),
        OsStr::from_bytes(&bytes[at + 1..]),
    ))
}

/// The name of the option that `word` is, if prun knows it.
pub(super) fn known_option(word: &OsStr) -> Option<&str> {
    let (name, _) = option_parts(word)?;
    options::find(name).map(|_| name)
}

struct Scanner<'a> {
    words: &'a [OsString],
    next: usize,
    section: Section,
}

/// The option being read.
struct Current<'a> {
    at: usize,
    typed: String,
    /// What followed its `=`, until that is taken.
    attached: Option<&'a OsStr>,
}

impl<'a> Scanner<'a> {
    /// Reads one option with its values. False at the program.
    fn option(&mut self) -> Result<bool, Mistake> {
        let at = self.next;
        let Some(word) = self.words.get(at) else {
            return Ok(false);
        };
        if let Some(mistake) = mend::typography(self.words, at) {
            return Err(mistake);
        }
        if !word.as_bytes().starts_with(b"-") {
            return Ok(false);
        }
        self.next += 1;
        if word == "--" {
            return Ok(false);
        }
        let unknown = || mend::unknown_option(self.words, at);
        let (name, attached) = option_parts(word).ok_or_else(unknown)?;
        let dashes = if word.as_bytes().starts_with(b"--") {
            "--"
        } else {
            "-"
        };
        let mut current = Current {
            at,
            typed: format!("{dashes}{name}"),
            attached,
        };
        let settings = match options::find(name) {
            Some(Meaning::Own(id)) => vec![self.own(id, &mut current)?],
            Some(Meaning::Off(id)) => vec![(id, "no".into())],
            Some(Meaning::Foreign(&rewrite)) => self.foreign(rewrite, &mut current)?,
            None if name.len() > 1 && name.bytes().all(|byte| byte == b'v') => {
                vec![(Id::Verbose, "yes".into()); name.len()]
            }
            None => return Err(unknown()),
        };
        if current.attached.is_some() {
            let mistake = Mistake::new(at, format!("{} takes no value", current.typed));
            return Err(mistake.mended(mend::replaced(self.words, at..at + 1, [current.typed])));
        }
        self.section
            .found
            .extend(settings.into_iter().map(|(id, value)| Found {
                id,
                value,
                option: current.typed.clone(),
                words: at..self.next,
            }));
        Ok(true)
    }

    fn own(&mut self, id: Id, current: &mut Current<'a>) -> Result<(Id, OsString), Mistake> {
        let value = match id.setting().takes {
            // Open MPI's `--help TOPIC`.
            Takes::Nothing if id == Id::Help && self.words.len() == self.next + 1 => {
                return Ok((Id::HelpAll, "yes".into()));
            }
            Takes::Nothing | Takes::Optional(_) => {
                current.attached.take().unwrap_or("yes".as_ref()).to_owned()
            }
            Takes::Value(_) if id == Id::SshArgs => self.any_word(current, "ARGS")?.to_owned(),
            Takes::Value(what) => match self.value(current, what)? {
                // Intel's `-perhost`.
                value if id == Id::PerNode && value == "allcores" => {
                    return Ok((Id::MapBy, "ppr:1:core".into()));
                }
                value if id == Id::PerNode && value == "all" => {
                    return Ok((Id::MapBy, "ppr:1:hwthread".into()));
                }
                value => value.to_owned(),
            },
            Takes::Pair => self.pair(current)?,
        };
        Ok((id, value))
    }

    fn foreign(
        &mut self,
        rewrite: Rewrite,
        current: &mut Current<'a>,
    ) -> Result<Vec<(Id, OsString)>, Mistake> {
        Ok(match rewrite {
            Rewrite::Set(id, value) => vec![(id, value.into())],
            Rewrite::Prefixed(id, prefix) => {
                let mut value = OsString::from(prefix);
                value.push(self.value(current, "VALUE")?);
                vec![(id, value)]
            }
            Rewrite::Translated(translate) => {
                let value = self.value(current, "VALUE")?;
                let translation = translate(&value.to_string_lossy()).map_err(|why| {
                    let message = format!("{} {}: {why}", current.typed, quote(value));
                    Mistake::new(self.next - 1, message)
                })?;
                self.section.notes.extend(translation.notes);
                translation
                    .settings
                    .into_iter()
                    .map(|(id, value)| (id, value.into()))
                    .collect()
            }
            Rewrite::StdinOrPreload => {
                let next = self.words.get(self.next).map(OsString::as_os_str);
                if current.attached.or(next).is_some_and(names_ranks) {
                    vec![(Id::Stdin, self.value(current, "RANKS")?.to_owned())]
                } else {
                    vec![(Id::PreloadBinary, "yes".into())]
                }
            }
            Rewrite::Noted(values, why) => {
                for _ in 0..values {
                    self.value(current, "VALUE")?;
                }
                self.section
                    .notes
                    .push(format!("{} has no effect: {why}", current.typed));
                Vec::new()
            }
            Rewrite::Refused(why) => {
                let message = format!("{} is not supported: {why}", current.typed);
                return Err(Mistake::new(current.at, message));
            }
        })
    }

    fn any_word(&mut self, current: &mut Current<'a>, what: &str) -> Result<&'a OsStr, Mistake> {
        if let Some(value) = current.attached.take() {
            return Ok(value);
        }
        let missing = || {
            Mistake::new(
                current.at,
                format!("{} needs {what} after it", current.typed),
            )
        };
        let word = self.words.get(self.next).ok_or_else(missing)?;
        self.next += 1;
        Ok(word)
    }

    /// An option where a value belongs is most often an unset shell variable: `-n $N -H a`.
    fn value(&mut self, current: &mut Current<'a>, what: &str) -> Result<&'a OsStr, Mistake> {
        let attached = current.attached.is_some();
        let word = self.any_word(current, what)?;
        if !attached && (word == ":" || known_option(word).is_some()) {
            let message = format!(
                "{} needs {what}, but {} follows it",
                current.typed,
                quote(word)
            );
            return Err(Mistake::new(current.at, message));
        }
        Ok(word)
    }

    /// Gives `NAME=VALUE`, whichever way it was written.
    fn pair(&mut self, current: &mut Current<'a>) -> Result<OsString, Mistake> {
        let mut pair = self.value(current, "NAME VALUE")?.to_owned();
        if split_assignment(&pair).is_none() {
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

fn names_ranks(word: &OsStr) -> bool {
    let bytes = word.as_bytes();
    let list = bytes
        .iter()
        .all(|byte| byte.is_ascii_digit() || b",-".contains(byte));
    word == "all" || word == "none" || list && bytes.first().is_some_and(u8::is_ascii_digit)
}
