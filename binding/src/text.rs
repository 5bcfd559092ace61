//! Reads text files as people save them, makes errors that point into them, and words messages.

use std::ffi::OsString;

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use encoding_rs::UTF_8;

use crate::limits;

/// The most characters of a line or a word that an error shows.
const MAX_SHOWN: usize = 72;

/// The character that stands in the text for bytes that could not be decoded.
const REPLACEMENT: char = char::REPLACEMENT_CHARACTER;
/// A file with more undecodable sequences than this is not text.
const MAX_REPLACED: usize = 4 << 20;

/// A text file in UTF-8, or in UTF-16 with a byte-order mark.
///
/// In [`text`](Self::text) every line ends with `\n` alone. Bytes that cannot be decoded appear
/// there as U+FFFD, and [`exact`](Self::exact) puts them back into a value.
#[derive(Clone, Debug)]
pub struct TextFile {
    path: PathBuf,
    text: String,
    /// The offset of each U+FFFD in the text, with the bytes behind it.
    replaced: Vec<(usize, RawBytes)>,
}

/// The file's bytes behind one U+FFFD, padded with zeros. It is all zeros for damaged UTF-16.
type RawBytes = [u8; 3];

/// The bytes of a U+FFFD that the file itself holds.
const LITERAL: RawBytes = [0xef, 0xbf, 0xbd];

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
        let (text, encoding, damaged) = UTF_8.decode(bytes);
        let offsets = || text.match_indices(REPLACEMENT).map(|(at, _)| at);
        if text.contains('\0') || offsets().nth(MAX_REPLACED).is_some() {
            let message = "is not a text file in UTF-8, or in UTF-16 with a byte-order mark";
            return Err(FileError::new(path, message));
        }
        let replaced = match (encoding == UTF_8, damaged) {
            (true, _) => offsets().zip(raw_bytes_of_utf8(bytes)).collect(),
            (false, true) => offsets().map(|at| (at, RawBytes::default())).collect(),
            (false, false) => offsets().map(|at| (at, LITERAL)).collect(),
        };
        let file = Self {
            path: path.as_ref().to_owned(),
            text: text.into_owned(),
            replaced,
        };
        Ok(file.with_plain_line_ends())
    }

    fn with_plain_line_ends(self) -> Self {
        const DOS_END_OF_FILE: char = '\x1a';
        let text = self.text();
        if !text.contains('\r') && !text.contains(DOS_END_OF_FILE) {
            return self;
        }
        let end = text.trim_end_matches([DOS_END_OF_FILE, '\r', '\n']).len();
        self.edited(|at, c| match c {
            '\r' if text[at + 1..].starts_with('\n') => None,
            '\r' => Some('\n'),
            DOS_END_OF_FILE if at >= end => None,
            _ => Some(c),
        })
    }

    /// Returns the same file with each character, given with its offset, replaced or left out.
    pub fn edited(&self, mut edit: impl FnMut(usize, char) -> Option<char>) -> Self {
        let (mut text, mut replaced) = (String::with_capacity(self.text.len()), Vec::new());
        for (at, old) in self.text.char_indices() {
            let new = edit(at, old);
            if new == Some(REPLACEMENT) {
                replaced.push((text.len(), self.raw_bytes_at(at).unwrap_or(LITERAL)));
            }
            text.extend(new);
        }
        let path = self.path.clone();
        Self {
            path,
            text,
            replaced,
        }
    }

    fn raw_bytes_at(&self, offset: usize) -> Option<RawBytes> {
        let found = self.replaced.binary_search_by_key(&offset, |&(at, _)| at);
        found.ok().map(|index| self.replaced[index].1)
    }

    /// Returns whether the character at `at` looks like a space, as Latin-1's no-break space does.
    pub fn is_blank(&self, at: usize, c: char) -> bool {
        (c.is_whitespace() && c != '\n')
            || (c == REPLACEMENT && self.raw_bytes_at(at) == Some([0xa0, 0, 0]))
    }

    /// Makes the blanks of a file of names and numbers plain spaces, and drops invisible marks at
    /// the ends of words. A mark inside a word stays, so that the word is refused.
    #[must_use]
    pub fn with_plain_spaces(self) -> Self {
        if self.text.is_ascii() {
            return self;
        }
        let is_word = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        let mut in_word = false;
        self.edited(|at, c| {
            if is_invisible(c) {
                let goes_on = self.text[at + c.len_utf8()..].starts_with(is_word);
                return (in_word && goes_on).then_some(c);
            }
            in_word = is_word(c);
            Some(if self.is_blank(at, c) { ' ' } else { c })
        })
    }

    /// Returns the decoded text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Returns `value`, which was parsed from this range of [`text`](Self::text), with the file's
    /// own bytes where those could not be decoded.
    pub fn exact(&self, span: Range<usize>, value: &str) -> Result<OsString, FileError> {
        let before = |offset| self.replaced.partition_point(|&(at, _)| at < offset);
        let replaced = &self.replaced[before(span.start)..before(span.end)];
        if replaced.iter().all(|&(_, raw)| raw == LITERAL) {
            return Ok(value.into());
        }
        if value.matches(REPLACEMENT).count() != replaced.len()
            || replaced.iter().any(|&(_, raw)| raw == RawBytes::default())
        {
            let message = "this holds bytes that are not text; save the file as UTF-8";
            return Err(self.error_at(span, message));
        }
        let (mut bytes, mut replaced) = (Vec::new(), replaced.iter());
        for part in value.split(REPLACEMENT) {
            bytes.extend(part.bytes());
            let raw = replaced.next().into_iter().flat_map(|&(_, raw)| raw);
            bytes.extend(raw.filter(|&byte| byte != 0));
        }
        Ok(OsString::from_vec(bytes))
    }

    /// Returns an error with a caret under this byte range of [`text`](Self::text).
    pub fn error_at(&self, span: Range<usize>, message: impl Into<String>) -> FileError {
        let text = self.text();
        let start = (0..=span.start.min(text.len())).rfind(|&at| text.is_char_boundary(at));
        let (before, after) = text.split_at(start.unwrap_or(0));
        let head = before.rsplit('\n').next().unwrap_or_default();
        let tail = after.split('\n').next().unwrap_or_default();
        let column = head.chars().count();
        let hidden = column.saturating_sub(MAX_SHOWN / 2);
        let mut shown = String::from(if hidden > 0 { "..." } else { "" });
        shown.extend(head.chars().skip(hidden).map(printable));
        let indent = " ".repeat(shown.chars().count());
        shown.extend(tail.chars().take(MAX_SHOWN).map(printable));
        let marked = tail.char_indices().take(MAX_SHOWN);
        let carets = marked.take_while(|(at, _)| *at < span.len()).count();
        let carets = "^".repeat(carets.max(1));
        let line = (before.matches('\n').count() + 1).to_string();
        let margin = " ".repeat(line.len());
        FileError {
            position: format!(":{line}:{}", column + 1).into(),
            excerpt: format!("\n  {line} | {shown}\n  {margin} | {indent}{carets}").into(),
            ..FileError::new(&self.path, message)
        }
    }

    /// Returns an error with a caret under `part`, which is a slice of [`text`](Self::text).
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

    /// Returns the lines that hold more than a comment, without their comments.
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

/// Returns the bytes behind each U+FFFD that `bytes` decode to, in order.
fn raw_bytes_of_utf8(bytes: &[u8]) -> impl Iterator<Item = RawBytes> {
    bytes.utf8_chunks().flat_map(|chunk| {
        let invalid = chunk.invalid();
        let raw = std::array::from_fn(|at| invalid.get(at).copied().unwrap_or(0));
        let genuine = chunk.valid().matches(REPLACEMENT).map(|_| LITERAL);
        genuine.chain((!invalid.is_empty()).then_some(raw))
    })
}

/// Returns whether a character has no width, like the marks in text copied from a web page.
pub fn is_invisible(c: char) -> bool {
    matches!(
        c,
        '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}'
    )
}

/// Keeps a file's control characters from reaching the terminal.
fn printable(c: char) -> char {
    match c {
        '\t' => ' ',
        _ if c.is_control() => REPLACEMENT,
        _ => c,
    }
}

/// A mistake in a file, with its position.
///
/// ```text
/// hosts:2:10: expected a number of slots, found 'many'
///   2 | n2 slots=many
///     |          ^^^^
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{position}: {message}{excerpt}", path.display())]
pub struct FileError {
    path: PathBuf,
    message: String,
    /// The line and column. Like the excerpt, they are empty in an error about a whole file.
    position: Box<str>,
    excerpt: Box<str>,
}

impl FileError {
    /// Returns an error about a whole file.
    pub fn new(path: impl AsRef<Path>, message: impl Into<String>) -> Self {
        Self {
            path: path.as_ref().to_owned(),
            message: message.into(),
            position: Box::default(),
            excerpt: Box::default(),
        }
    }
}

/// Returns a count with its noun: "1 core", "2 cores".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// Returns the known word that `word` is most likely a typo for, whatever its case.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word
        .chars()
        .take(MAX_SHOWN)
        .collect::<String>()
        .to_lowercase();
    let distance = |known: &str| {
        let known = known.to_lowercase();
        let edits = strsim::damerau_levenshtein(&word, &known);
        // A word may also be the start of a known one, with a typo of its own if it is long.
        let start: String = known.chars().take(word.chars().count() + 1).collect();
        match word.len() {
            3.. if known.starts_with(&word) => edits.min(1),
            6.. if strsim::damerau_levenshtein(&word, &start) == 1 => edits.min(2),
            _ => edits,
        }
    };
    let scored = known.into_iter().map(|known| (distance(known), known));
    let (edits, best) = scored.min_by_key(|(edits, _)| *edits)?;
    (edits <= word.chars().count().div_ceil(3)).then_some(best)
}

/// Returns a user's word in quotes, cut short if it is long.
pub(crate) fn quoted(word: &str) -> String {
    let shown: String = word.chars().take(MAX_SHOWN).map(printable).collect();
    let cut = word.chars().nth(MAX_SHOWN).map_or("", |_| "...");
    format!("'{shown}{cut}'")
}
