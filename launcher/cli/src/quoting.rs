//! Quotes words as they would be typed at a shell.

use std::ffi::OsStr;

/// Writes `word` as it would be typed at a shell. Control characters and bytes that are not text
/// are escaped, so that none reaches a terminal.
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

/// Writes `word` in the form from which `split_words` gives it back, whatever it holds.
pub(crate) fn escape(word: &str) -> String {
    match quote(word) {
        quoted if quoted.starts_with('$') => format!("'{}'", word.replace('\'', r"'\''")),
        quoted => quoted,
    }
}

/// Writes the words as one line to type.
pub(crate) fn join(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    words.into_iter().map(quote).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use prun::options::{ValueError, split_words};
    use std::os::unix::ffi::OsStrExt;

    fn texts(line: &str) -> Vec<String> {
        split_words(line)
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
        assert!(matches!(
            split_words("ab 'c"),
            Err(ValueError::OpenQuote(3))
        ));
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
