//! The TOML files of the user and the site. Keys are the long options' names.

use crate::error::Result;
use crate::options::{Id, OPTIONS, OptionSpec};
use crate::quoting;
use crate::setting::{Location, Origin, Setting, SettingsFile};
use prun::binding::text::{TextFile, is_invisible, nearest};
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::rc::Rc;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

/// The format that this release reads. A file that states none has this one.
const VERSION: &str = "1";

/// Keys that are not settings. `[settings]` is read by the ranks' transport.
const OTHER_KEYS: [&str; 4] = ["version", "env", "mca", "settings"];

type Key<'a> = Spanned<DeString<'a>>;
type Value<'a> = Spanned<DeValue<'a>>;

pub(super) fn read(file: &SettingsFile) -> Result<Vec<Setting>> {
    let file = &Rc::new(SettingsFile {
        path: file.path.clone(),
        contents: with_plain_syntax(&file.contents),
    });
    let table = DeTable::parse(file.contents.text()).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let parts = file.contents.text().split_at_checked(span.start);
        let (before, rest) = parts.unwrap_or_default();
        let is_bare = |c: char| c.is_alphabetic() || "/~^".contains(c);
        let message = if rest.starts_with(['“', '”', '‘', '’']) {
            "a typographic quote where a plain \" belongs"
        } else if before.trim_end_matches([' ', '\t']).ends_with('=') && rest.starts_with(is_bare) {
            "text needs quotes, as in map-by = \"numa\""
        } else {
            error.message()
        };
        file.error(span, message)
    })?;
    let entries = table.get_ref().iter();
    let mut entries = Vec::from_iter(entries.map(|(key, value)| (normalized_key(key), key, value)));
    // The version comes first, since a later format may have keys that this release does not know.
    entries.sort_by_key(|(name, key, _)| (name != "version", key.span().start));
    let (mut found, mut variables) = (Vec::<Setting>::new(), Vec::new());
    for (name, key, value) in entries {
        match name.as_str() {
            "version" if scalar(file, value)? == VERSION => {}
            "version" => {
                let message = format!("this prun reads config files of version {VERSION} only");
                return Err(file.error(value.span(), message));
            }
            "env" => variables.extend(pairs(file, Id::GlobalEnv, value)?),
            "mca" => variables.extend(pairs(file, Id::Mca, value)?),
            "settings" => {}
            _ => {
                let row = option_for_key(file, &name, key, value)?;
                if let Some(earlier) = found.iter().find(|setting| setting.id == row.id) {
                    let message = format!("this is already set as {}", earlier.origin.name);
                    return Err(file.error(key.span(), message));
                }
                found.push(
                    origin(file, key, value.span()).with_value(row.id, text(file, row, value)?),
                );
            }
        }
    }
    found.extend(variables);
    Ok(found)
}

/// Removes the unusual spaces and invisible marks that TOML refuses between its words.
/// Strings stay as they are.
fn with_plain_syntax(file: &TextFile) -> TextFile {
    let text = file.text();
    let (mut string_end, mut in_comment) = (0, false);
    file.edited(|at, c| {
        match c {
            _ if at < string_end => {}
            '\n' => in_comment = false,
            '#' => in_comment = true,
            '"' | '\'' if !in_comment => string_end = at + string_length(&text[at..]),
            _ if is_invisible(c) => return None,
            _ if file.is_blank(at, c) || (in_comment && c.is_control()) => return Some(' '),
            _ => {}
        }
        Some(c)
    })
}

/// Returns the length in bytes of the TOML string that `text` starts with.
fn string_length(text: &str) -> usize {
    let (bytes, mark) = (text.as_bytes(), text.as_bytes()[0]);
    let width = if bytes.starts_with(&[mark; 3]) { 3 } else { 1 };
    let mut at = width;
    while at < bytes.len() && !bytes[at..].starts_with(&bytes[..width]) {
        let is_escape = bytes[at] == b'\\' && mark == b'"';
        at += 1 + usize::from(is_escape);
    }
    // A multi-line string may end with quotes of its own.
    let closing = bytes.iter().skip(at).take_while(|&&byte| byte == mark);
    at + closing.count()
}

fn normalized_key(key: &Key<'_>) -> String {
    let name = key.get_ref().trim_start_matches('-');
    name.to_ascii_lowercase().replace('_', "-")
}

fn origin(file: &Rc<SettingsFile>, key: &Key<'_>, span: Range<usize>) -> Origin {
    let name = key.get_ref().escape_debug().to_string();
    Origin::new(name, Location::File(file.clone(), span))
}

fn find(name: &str) -> Option<&'static OptionSpec> {
    (OPTIONS.iter()).find(|row| name.len() > 1 && row.names().any(|known| known == name))
}

fn option_for_key(
    file: &SettingsFile,
    name: &str,
    key: &Key<'_>,
    value: &Value<'_>,
) -> Result<&'static OptionSpec> {
    let named = find(name);
    if let Some(row) = named.filter(|row| !row.line_only) {
        return Ok(row);
    }
    let rows = OPTIONS.iter().filter(|row| !row.line_only);
    let keys = rows.map(|row| row.name).chain(OTHER_KEYS);
    let message = match (named, nearest(name, keys)) {
        (Some(row), _) if row.id == Id::Host => "the key for a list of hosts is 'hosts'".into(),
        (Some(row), _) => format!("--{} can only be given on the command line", row.name),
        (_, Some(near)) => format!("unknown key; did you mean '{near}'?"),
        _ if value.get_ref().is_table() => {
            "unknown table; options stand at the top, before [env], [mca] and [settings]".into()
        }
        _ => "unknown key; keys are the long options of --help-all".into(),
    };
    Err(file.error(key.span(), message))
}

/// Reads the entries of `[env]` or `[mca]`.
fn pairs(file: &Rc<SettingsFile>, id: Id, table: &Value<'_>) -> Result<Vec<Setting>> {
    let entries = table.get_ref().as_table();
    let entries =
        entries.ok_or_else(|| file.error(table.span(), "expected a table of NAME = VALUE"))?;
    let pair = |(key, value): (&Key<'_>, &Value<'_>)| {
        // A line added at the end of the file lands in its last table.
        if key.get_ref().contains('-') && find(&normalized_key(key)).is_some() {
            return Err(file.error(key.span(), "this option belongs above the first [table]"));
        }
        let text = match id {
            Id::Mca => text(file, id.spec(), value)?,
            _ => file.exact(value.span(), &scalar(file, value)?)?,
        };
        let pair = [file.exact(key.span(), key.get_ref())?, text].join(OsStr::new("="));
        Ok(origin(file, key, value.span()).with_value(id, pair))
    };
    entries.iter().map(pair).collect()
}

/// Writes a value as it would be typed after the option.
fn text(file: &SettingsFile, row: &OptionSpec, value: &Value<'_>) -> Result<OsString> {
    let DeValue::Array(items) = value.get_ref() else {
        return file.exact(value.span(), &scalar(file, value)?);
    };
    let (separator, spell): (_, fn(&str) -> String) = match row.id {
        Id::Ssh | Id::SshArgs => (" ", quoting::escape),
        Id::Path => (":", str::to_owned),
        _ => (",", str::to_owned),
    };
    let items: Vec<_> = items
        .iter()
        .map(|item| file.exact(item.span(), &spell(&scalar(file, item)?)))
        .collect::<Result<_>>()?;
    Ok(items.join(OsStr::new(separator)))
}

fn scalar(file: &SettingsFile, value: &Value<'_>) -> Result<String> {
    Ok(match value.get_ref() {
        DeValue::String(text) if text.contains('\0') => {
            return Err(file.error(value.span(), "a value cannot hold a NUL character"));
        }
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => match i64::from_str_radix(number.as_str(), number.radix()) {
            Ok(number) => number.to_string(),
            Err(_) => return Err(file.error(value.span(), "this number is too large")),
        },
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Boolean(truth) => truth.to_string(),
        // TOML takes `timeout = 01:30:00` for a time of day.
        DeValue::Datetime(_) => file.contents.text()[value.span()].to_owned(),
        _ => return Err(file.error(value.span(), "expected text, a number, true or false")),
    })
}
