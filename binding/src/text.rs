//! Text files as people save them, and errors that point into them.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::{Error, limits};

/// How many characters of a line or a word an error shows.
const SHOWN: usize = 72;

/// A text file, decoded and cleaned.
///
/// It may be UTF-8, UTF-16 or UTF-32, or hold lines in a legacy encoding. In [`text`](Self::text)
/// every line ends with `\n` alone. Outside quotes, unusual spaces have become plain ones and
/// invisible marks are gone.
#[derive(Clone, Debug)]
pub struct TextFile {
    path: PathBuf,
    text: String,
}

impl TextFile {
    /// Reads a file or a pipe of at most [`limits::FILE_BYTES`].
    pub fn read(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let path = path.as_ref();
        let unreadable = |error| FileError::new(path, format!("cannot be read: {error}"));
        let too_large = || {
            let limit = limits::FILE_BYTES >> 20;
            FileError::new(path, format!("is larger than the limit of {limit} MiB"))
        };
        let file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        if size > limits::FILE_BYTES {
            return Err(too_large());
        }
        let mut bytes = Vec::with_capacity(size as usize);
        let mut limited = file.take(limits::FILE_BYTES + 1);
        if limited.read_to_end(&mut bytes).map_err(unreadable)? as u64 > limits::FILE_BYTES {
            return Err(too_large());
        }
        Self::from_bytes(path, &bytes)
    }

    /// Decodes a file's contents. `path` is used only in errors.
    pub fn from_bytes(path: impl AsRef<Path>, bytes: &[u8]) -> Result<Self, FileError> {
        let path = path.as_ref().to_owned();
        let text = clean(decode(bytes));
        if text.contains('\0') {
            return Err(FileError::new(path, "is not a text file"));
        }
        Ok(Self { path, text })
    }

    /// The cleaned text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// An error with a caret under this byte range of [`text`](Self::text).
    pub fn error_at(&self, span: Range<usize>, message: impl Into<String>) -> FileError {
        let text = self.text();
        let mut start = span.start.min(text.len());
        while !text.is_char_boundary(start) {
            start -= 1;
        }
        let (before, after) = text.split_at(start);
        let head = before.rsplit('\n').next().unwrap_or_default();
        let tail = after.split('\n').next().unwrap_or_default();
        let column = head.chars().count();
        let hidden = column.saturating_sub(SHOWN / 2);
        let mut shown = String::from(if hidden > 0 { "..." } else { "" });
        shown.extend(head.chars().skip(hidden).map(printable));
        let indent = shown.chars().count();
        shown.extend(tail.chars().take(SHOWN).map(printable));
        let marked = tail.char_indices().take(SHOWN);
        let carets = marked.take_while(|(at, _)| *at < span.len()).count();
        FileError {
            place: Some(Box::new(Place {
                line: before.bytes().filter(|&byte| byte == b'\n').count() + 1,
                column: column + 1,
                shown,
                indent,
                carets: carets.max(1),
            })),
            ..FileError::new(&self.path, message)
        }
    }

    /// An error with a caret under `part`, which is a slice of [`text`](Self::text).
    pub fn error(&self, part: &str, message: impl Into<String>) -> FileError {
        match self.span_of(part) {
            Some(span) => self.error_at(span, message),
            None => FileError::new(&self.path, message),
        }
    }

    pub(crate) fn span_of(&self, part: &str) -> Option<Range<usize>> {
        let start = (part.as_ptr().addr()).checked_sub(self.text.as_ptr().addr())?;
        (start <= self.text.len()).then(|| start..start + part.len())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn locate(&self, fault: Fault<'_>) -> Error {
        self.error(fault.part, fault.message).into()
    }

    /// The lines that hold more than a comment, without it.
    pub(crate) fn statements(&self) -> impl Iterator<Item = &str> {
        let lines = self.text.lines();
        lines
            .map(|line| line.split('#').next().unwrap_or(line))
            // Open MPI also takes `//`.
            .map(|line| match line.find('/') {
                Some(at) if line[at..].starts_with("//") => line[..at].trim_ascii(),
                _ => line.trim_ascii(),
            })
            .filter(|line| !line.is_empty())
    }
}

fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let utf32 = |rest: &[u8], unit: fn([u8; 4]) -> u32| {
        let units = rest.as_chunks().0.iter().map(|bytes| unit(*bytes));
        let decoded = units.map(|unit| char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER));
        Cow::Owned(decoded.collect())
    };
    let (encoding, mark) = match bytes {
        [0xff, 0xfe, 0, 0, rest @ ..] => return utf32(rest, u32::from_le_bytes),
        [0, 0, 0xfe, 0xff, rest @ ..] => return utf32(rest, u32::from_be_bytes),
        [1..0x80, 0, ..] => (UTF_16LE, 0),
        [0, 1..0x80, ..] => (UTF_16BE, 0),
        _ => Encoding::for_bom(bytes).unwrap_or((UTF_8, 0)),
    };
    let bytes = &bytes[mark..];
    if encoding != UTF_8 {
        return encoding.decode_without_bom_handling(bytes).0;
    }
    // Line by line, so that one comment in a legacy encoding does not garble the others.
    let decode_line = |line| match str::from_utf8(line) {
        Ok(line) => Cow::Borrowed(line),
        Err(_) => WINDOWS_1252.decode_without_bom_handling(line).0,
    };
    str::from_utf8(bytes)
        .map(Cow::Borrowed)
        .unwrap_or_else(|_| {
            let lines = bytes.split_inclusive(|&byte| byte == b'\n');
            Cow::Owned(lines.map(decode_line).collect())
        })
}

fn clean(text: Cow<'_, str>) -> String {
    const DOS_END_OF_FILE: char = '\x1a';
    let holds = |c: char| text.as_bytes().contains(&(c as u8));
    if text.is_ascii() && !holds('\r') && !holds(DOS_END_OF_FILE) {
        return text.into_owned();
    }
    let mut cleaned = String::with_capacity(text.len());
    let mut quote = None;
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '\r' if matches!(chars.peek(), Some('\n')) => {}
            '\r' | '\n' => {
                quote = None;
                cleaned.push('\n');
            }
            _ if quote.is_some() => {
                quote = quote.filter(|&opening| opening != c);
                cleaned.push(c);
            }
            '"' | '\'' => {
                quote = Some(c);
                cleaned.push(c);
            }
            '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' => {}
            '\u{2060}'..='\u{2069}' | '\u{feff}' | DOS_END_OF_FILE => {}
            _ if c.is_whitespace() && c != '\t' => cleaned.push(' '),
            _ => cleaned.push(c),
        }
    }
    cleaned
}

/// Keeps a file's control characters from reaching the terminal.
fn printable(c: char) -> char {
    match c {
        '\t' => ' ',
        _ if c.is_control() => char::REPLACEMENT_CHARACTER,
        _ => c,
    }
}

/// What is wrong with a file, and where.
///
/// ```text
/// hosts:2:10: expected a number of slots, found 'many'
///   2 | n2 slots=many
///     |          ^^^^
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileError {
    path: PathBuf,
    message: String,
    place: Option<Box<Place>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Place {
    line: usize,
    column: usize,
    shown: String,
    indent: usize,
    carets: usize,
}

impl FileError {
    /// An error about a whole file.
    #[doc(hidden)]
    pub fn new(path: impl AsRef<Path>, message: impl Into<String>) -> Self {
        Self {
            path: path.as_ref().to_owned(),
            message: message.into(),
            place: None,
        }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (path, message) = (self.path.display(), &self.message);
        let Some(place) = &self.place else {
            return write!(f, "{path}: {message}");
        };
        let line = place.line.to_string();
        writeln!(f, "{path}:{line}:{}: {message}", place.column)?;
        writeln!(f, "  {line} | {}", place.shown)?;
        let (margin, indent) = (" ".repeat(line.len()), " ".repeat(place.indent));
        write!(f, "  {margin} | {indent}{}", "^".repeat(place.carets))
    }
}

impl std::error::Error for FileError {}

/// A count with its noun: "1 core", "2 cores".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// The known word that `word` is most likely a slip for, whatever its case.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(SHOWN).collect::<String>().to_lowercase();
    let distance = |known: &str| {
        let known = known.to_lowercase();
        let slips = strsim::damerau_levenshtein(&word, &known);
        // A word may also be the start of a known one, with a slip of its own if it is long.
        let start: String = known.chars().take(word.chars().count() + 1).collect();
        match word.len() {
            3.. if known.starts_with(&word) => slips.min(1),
            6.. if strsim::damerau_levenshtein(&word, &start) == 1 => slips.min(2),
            _ => slips,
        }
    };
    let scored = known.into_iter().map(|known| (distance(known), known));
    let (slips, best) = scored.min_by_key(|(slips, _)| *slips)?;
    (slips <= word.chars().count().div_ceil(3)).then_some(best)
}

/// A mistake in a piece of text, which may be an option's value or a file's line.
#[derive(Debug)]
pub(crate) struct Fault<'a> {
    part: &'a str,
    message: String,
}

pub(crate) type Parsed<'a, T> = std::result::Result<T, Fault<'a>>;

impl<'a> Fault<'a> {
    pub(crate) fn new(part: &'a str, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { part, message }
    }

    pub(crate) fn expected(what: &str, part: &'a str) -> Self {
        match part {
            "" => Self::new(part, format!("expected {what}")),
            _ => Self::new(part, format!("expected {what}, found {}", quoted(part))),
        }
    }

    pub(crate) fn unknown(what: &str, word: &'a str, known: &[&str]) -> Self {
        let hint = match nearest(word, known.iter().copied()) {
            Some(near) => format!("did you mean '{near}'?"),
            None => format!("choose from {}", known.join(", ")),
        };
        Self::new(word, format!("unknown {what} {}; {hint}", quoted(word)))
    }
}

impl From<Fault<'_>> for Error {
    fn from(fault: Fault<'_>) -> Self {
        Self::Invalid(fault.message)
    }
}

/// A user's word in quotes, cut short if it is long.
pub(crate) fn quoted(word: &str) -> String {
    let shown: String = word.chars().take(SHOWN).map(printable).collect();
    let cut = word.chars().nth(SHOWN).map_or("", |_| "...");
    format!("'{shown}{cut}'")
}

pub(crate) fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Reads a whole number of at most `limit`.
pub(crate) fn number<'a>(text: &'a str, what: &str, limit: u32) -> Result<u32, Fault<'a>> {
    if !is_number(text) {
        return Err(Fault::expected(what, text));
    }
    let value = text.parse().ok().filter(|&value| value <= limit);
    value.ok_or_else(|| Fault::expected(&format!("{what} up to the limit of {limit}"), text))
}

/// Splits off a cleaned line's first word, which ends at a space or at the ASCII `stop`.
pub(crate) fn first_word(text: &str, stop: Option<u8>) -> (&str, &str) {
    let text = text.trim_ascii_start();
    let end = text
        .bytes()
        .position(|byte| byte.is_ascii_whitespace() || Some(byte) == stop);
    let (word, rest) = text.split_at(end.unwrap_or(text.len()));
    (word, rest.trim_ascii_start())
}
