//! Splitting text into words, and writing words back, with a shell's quotes and none of its
//! expansions.

use std::ffi::OsStr;
use std::ops::Range;

/// A word, and the bytes of the text that it was made from.
pub(crate) type Spanned = (String, Range<usize>);

/// Whether a character parts words. No-break spaces do, as they come with lines copied from web
/// pages. Other unusual spaces belong to their word, as they do for a shell.
pub(crate) fn is_separator(c: char) -> bool {
    c.is_ascii_whitespace() || matches!(c, '\u{a0}' | '\u{2007}' | '\u{202f}')
}

/// Splits `text` up to a `#` that starts a word. The error is where an unclosed quote opens.
pub(crate) fn split(text: &str) -> Result<Vec<Spanned>, usize> {
    let mut words = Vec::new();
    let mut chars = text.char_indices().peekable();
    loop {
        while chars.next_if(|(_, c)| is_separator(*c)).is_some() {}
        let start = match chars.peek() {
            None | Some((_, '#')) => return Ok(words),
            Some(&(at, _)) => at,
        };
        let mut word = String::new();
        let mut quote: Option<(usize, char)> = None;
        while let Some((at, c)) = chars.next_if(|(_, c)| quote.is_some() || !is_separator(*c)) {
            match (c, quote.map(|(_, mark)| mark)) {
                (c, Some(mark)) if c == mark => quote = None,
                ('\'' | '"', None) => quote = Some((at, c)),
                ('\\', None) => word.push(chars.next().map_or('\\', |(_, c)| c)),
                ('\\', Some('"')) => {
                    let escaped = chars.next_if(|(_, c)| matches!(c, '"' | '\\' | '$' | '`'));
                    word.push(escaped.map_or('\\', |(_, c)| c));
                }
                _ => word.push(c),
            }
        }
        if let Some((at, _)) = quote {
            return Err(at);
        }
        words.push((word, start..chars.peek().map_or(text.len(), |&(at, _)| at)));
    }
}

/// `word` as it would be typed at a shell. Control characters and bytes that are not text are
/// escaped, so that none reaches a terminal.
pub(crate) fn quote(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref();
    let plain = |c: char| c.is_alphanumeric() || "-_=+.,:/@%^".contains(c);
    match word.to_str() {
        Some(text) if !text.is_empty() && text.chars().all(plain) => text.to_owned(),
        Some(text) if !text.contains(char::is_control) => {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
        _ => format!("$'{}'", word.as_encoded_bytes().escape_ascii()),
    }
}

/// `word` in the form from which [`split`] gives it back, whatever it holds.
pub(crate) fn escape(word: &str) -> String {
    match quote(word) {
        quoted if quoted.starts_with('$') => format!("'{}'", word.replace('\'', r"'\''")),
        quoted => quoted,
    }
}

/// The words as one line to type.
pub(crate) fn join(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    words.into_iter().map(quote).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::ffi::OsStrExt;

    fn texts(line: &str) -> Vec<String> {
        split(line)
            .unwrap()
            .into_iter()
            .map(|(word, _)| word)
            .collect()
    }

    #[test]
    fn quotes_group_and_nothing_expands() {
        let line = r#"ssh -o "A B" 'c $d'e\ f a#b "\"\n" "" # note"#;
        assert_eq!(
            texts(line),
            ["ssh", "-o", "A B", "c $de f", "a#b", "\"\\n", ""]
        );
        assert_eq!(split("ab 'c"), Err(3));
    }

    #[test]
    fn joined_words_split_into_the_same() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet: Vec<char> = "ab '\"\\$#*é\u{a0}".chars().collect();
        for _ in 0..2000 {
            let mut word = || {
                (0..random.usize(0..6))
                    .filter_map(|_| random.choice(&alphabet))
                    .collect()
            };
            let words: Vec<String> = vec![word(), word(), word()];
            assert_eq!(texts(&join(&words)), words);
        }
    }

    #[test]
    fn escapes_what_a_terminal_would_act_on() {
        assert_eq!(quote(OsStr::from_bytes(b"a\x1b\xff")), r"$'a\x1b\xff'");
    }
}
