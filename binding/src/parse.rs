//! Parses the words and numbers that options, hostfiles and rankfiles have in common.

use crate::Error;
use crate::text::{TextFile, nearest, quoted};

/// A mistake in a piece of text, which may be an option's value or a file's line.
#[derive(Debug)]
pub(crate) struct ParseError<'a> {
    part: &'a str,
    message: String,
}

pub(crate) type Parsed<'a, T> = std::result::Result<T, ParseError<'a>>;

impl<'a> ParseError<'a> {
    pub(crate) fn new(part: &'a str, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { part, message }
    }

    /// Returns the error with a caret into `file`, whose text was being parsed.
    pub(crate) fn in_file(self, file: &TextFile) -> Error {
        file.error(self.part, self.message).into()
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

impl From<ParseError<'_>> for Error {
    fn from(error: ParseError<'_>) -> Self {
        Self::Invalid(error.message)
    }
}

pub(crate) fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Reads a whole number of at most `limit`.
pub(crate) fn number<'a>(text: &'a str, what: &str, limit: u32) -> Result<u32, ParseError<'a>> {
    if !is_number(text) {
        return Err(ParseError::expected(what, text));
    }
    let value = text.parse().ok().filter(|&value| value <= limit);
    value.ok_or_else(|| ParseError::expected(&format!("{what} up to the limit of {limit}"), text))
}

/// Splits off a line's first word, which ends at a space or at the ASCII `stop`.
pub(crate) fn first_word(text: &str, stop: Option<u8>) -> (&str, &str) {
    let text = text.trim_ascii_start();
    let end = text
        .bytes()
        .position(|byte| byte.is_ascii_whitespace() || Some(byte) == stop);
    let (word, rest) = text.split_at(end.unwrap_or(text.len()));
    (word, rest.trim_ascii_start())
}
