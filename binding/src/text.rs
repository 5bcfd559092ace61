//! Text files as people save them, and errors that point into them.

use std::ffi::OsString;

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use encoding_rs::UTF_8;

use crate::limits;

/// How many characters of a line or a word an error shows.
const SHOWN: usize = 72;

/// What stands in the text for bytes that could not be decoded.
const REPLACEMENT: char = char::REPLACEMENT_CHARACTER;
/// A file with more undecodable sequences than this is not text.
const MOST_STRAYS: usize = 4 << 20;

/// A text file in UTF-8, or in UTF-16 with a byte-order mark.
///
/// In [`text`](Self::text) every line ends with `\n` alone. Bytes that cannot be decoded appear
/// there as U+FFFD, and [`exact`](Self::exact) puts them back into a value.
#[derive(Clone, Debug)]
pub struct TextFile {
    path: PathBuf,
    text: String,
    /// Each U+FFFD of the text, by its offset.
    strays: Vec<(usize, Stray)>,
}

/// The file's bytes behind one U+FFFD, padded with zeros. It is all zeros for damaged UTF-16.
type Stray = [u8; 3];

/// A U+FFFD that the file itself holds.
const GENUINE: Stray = [0xef, 0xbf, 0xbd];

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
        if text.contains('\0') || offsets().nth(MOST_STRAYS).is_some() {
            let message = "is not a text file in UTF-8, or in UTF-16 with a byte-order mark";
            return Err(FileError::new(path, message));
        }
        let strays = match (encoding == UTF_8, damaged) {
            (true, _) => offsets().zip(strays_of_utf8(bytes)).collect(),
            (false, true) => offsets().map(|at| (at, Stray::default())).collect(),
            (false, false) => offsets().map(|at| (at, GENUINE)).collect(),
        };
        let file = Self {
            path: path.as_ref().to_owned(),
            text: text.into_owned(),
            strays,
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

    /// The same file with each character, given with its offset, replaced or left out.
    pub fn edited(&self, mut edit: impl FnMut(usize, char) -> Option<char>) -> Self {
        let (mut text, mut strays) = (String::with_capacity(self.text.len()), Vec::new());
        for (at, old) in self.text.char_indices() {
            let new = edit(at, old);
            if new == Some(REPLACEMENT) {
                strays.push((text.len(), self.stray_at(at).unwrap_or(GENUINE)));
            }
            text.extend(new);
        }
        let path = self.path.clone();
        Self { path, text, strays }
    }

    fn stray_at(&self, offset: usize) -> Option<Stray> {
        let found = self.strays.binary_search_by_key(&offset, |&(at, _)| at);
        found.ok().map(|index| self.strays[index].1)
    }

    /// Whether the character at this offset looks like a space, as Latin-1's no-break space does.
    pub fn is_blank(&self, at: usize, c: char) -> bool {
        (c.is_whitespace() && c != '\n')
            || (c == REPLACEMENT && self.stray_at(at) == Some([0xa0, 0, 0]))
    }

    /// For a file of only names and numbers: makes its blanks plain spaces, and drops invisible
    /// marks at the ends of words. One inside a word stays, so that the word is refused.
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

    /// The decoded text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// `value`, which was parsed from this range of [`text`](Self::text), with the file's own bytes
    /// where those could not be decoded.
    pub fn exact(&self, span: Range<usize>, value: &str) -> Result<OsString, FileError> {
        let before = |offset| self.strays.partition_point(|&(at, _)| at < offset);
        let strays = &self.strays[before(span.start)..before(span.end)];
        if strays.iter().all(|&(_, stray)| stray == GENUINE) {
            return Ok(value.into());
        }
        if value.matches(REPLACEMENT).count() != strays.len()
            || strays.iter().any(|&(_, stray)| stray == Stray::default())
        {
            let message = "this holds bytes that are not text; save the file as UTF-8";
            return Err(self.error_at(span, message));
        }
        let (mut bytes, mut strays) = (Vec::new(), strays.iter());
        for part in value.split(REPLACEMENT) {
            bytes.extend(part.bytes());
            let stray = strays.next().into_iter().flat_map(|&(_, stray)| stray);
            bytes.extend(stray.filter(|&byte| byte != 0));
        }
        Ok(OsString::from_vec(bytes))
    }

    /// An error with a caret under this byte range of [`text`](Self::text).
    pub fn error_at(&self, span: Range<usize>, message: impl Into<String>) -> FileError {
        let text = self.text();
        let start = (0..=span.start.min(text.len())).rfind(|&at| text.is_char_boundary(at));
        let (before, after) = text.split_at(start.unwrap_or(0));
        let head = before.rsplit('\n').next().unwrap_or_default();
        let tail = after.split('\n').next().unwrap_or_default();
        let column = head.chars().count();
        let hidden = column.saturating_sub(SHOWN / 2);
        let mut shown = String::from(if hidden > 0 { "..." } else { "" });
        shown.extend(head.chars().skip(hidden).map(printable));
        let indent = " ".repeat(shown.chars().count());
        shown.extend(tail.chars().take(SHOWN).map(printable));
        let marked = tail.char_indices().take(SHOWN);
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

/// What is behind each U+FFFD that `bytes` decode to, in order.
fn strays_of_utf8(bytes: &[u8]) -> impl Iterator<Item = Stray> {
    bytes.utf8_chunks().flat_map(|chunk| {
        let invalid = chunk.invalid();
        let stray = std::array::from_fn(|at| invalid.get(at).copied().unwrap_or(0));
        let genuine = chunk.valid().matches(REPLACEMENT).map(|_| GENUINE);
        genuine.chain((!invalid.is_empty()).then_some(stray))
    })
}

/// Whether a character takes no room, as the marks that come with text copied from a web page.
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

/// What is wrong with a file, and where.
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
    /// An error about a whole file.
    pub fn new(path: impl AsRef<Path>, message: impl Into<String>) -> Self {
        Self {
            path: path.as_ref().to_owned(),
            message: message.into(),
            position: Box::default(),
            excerpt: Box::default(),
        }
    }
}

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

/// A user's word in quotes, cut short if it is long.
pub(crate) fn quoted(word: &str) -> String {
    let shown: String = word.chars().take(SHOWN).map(printable).collect();
    let cut = word.chars().nth(SHOWN).map_or("", |_| "...");
    format!("'{shown}{cut}'")
}
