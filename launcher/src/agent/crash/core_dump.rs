//! Says whether the kernel has dumped a crashed process's core, and where. See core(5).

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{self, Pid};

use crate::api::crash::CoreDump;
use crate::api::limit::Limit;
use crate::sys::entries;
use crate::text::last_lines;
use crate::variables::matches;

/// An older file is left from another crash. A file server's clock may be somewhat behind.
const RECENT: Duration = Duration::from_secs(20);

/// What is known of the process.
pub(crate) struct Victim {
    /// Both are unknown where a wrapper script has only passed on the status.
    pub(crate) pid: Option<Pid>,
    pub(crate) dumped: Option<bool>,
    pub(crate) signal: i32,
    pub(crate) directory: PathBuf,
    /// Its `ulimit -c`, in bytes.
    pub(crate) limit: u64,
}

pub(crate) fn describe(victim: &Victim) -> CoreDump {
    let setting = |name| fs::read(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let pattern = String::from_utf8_lossy(&setting("core_pattern")).into_owned();
    let adds_pid = !setting("core_uses_pid").starts_with(b"0");
    by_pattern(victim, pattern.trim_end_matches('\n'), adds_pid)
}

fn by_pattern(victim: &Victim, pattern: &str, adds_pid: bool) -> CoreDump {
    let (text, path) = match pattern.strip_prefix(['|', '@']) {
        Some(handler) => (handed_over(victim, handler), None),
        None => {
            let name = victim.directory.join(expand(victim, pattern, adds_pid));
            let found = newest(&name).filter(|_| victim.dumped != Some(false));
            let text = in_file(victim, &name, found.as_ref());
            (text, found.map(|(path, _)| path.to_string_lossy().into()))
        }
    };
    CoreDump {
        dumped: victim.dumped,
        path,
        text: last_lines(text.replace('\n', " ").as_bytes(), 1).concat(),
    }
}

/// `handler` is the command, or the socket, that the kernel sends cores to.
fn handed_over(victim: &Victim, handler: &str) -> String {
    let program = handler.split_whitespace().next().unwrap_or_default();
    let pid = victim.pid.map_or(String::new(), |pid| format!(" {pid}"));
    let whereabouts = match () {
        () if program.contains("systemd") && victim.limit == 0 => {
            "systemd-coredump, which keeps none while `ulimit -c` is 0".into()
        }
        () if program.contains("systemd") => {
            format!("systemd-coredump; see `coredumpctl info{pid}` there")
        }
        () if program.contains("apport") => {
            "apport, which keeps it in /var/lib/apport/coredump unless `ulimit -c` is 0".into()
        }
        () if program.contains("abrt") => "ABRT; see `abrt-cli list` there".into(),
        () => format!("{program}, as kernel.core_pattern says"),
    };
    match victim.dumped {
        Some(true) => format!("the core went to {whereabouts}"),
        Some(false) => format!("no core was dumped; that host sends cores to {whereabouts}"),
        None => format!("if a core was dumped, it went to {whereabouts}"),
    }
}

fn in_file(victim: &Victim, name: &Path, found: Option<&(PathBuf, u64)>) -> String {
    let (name, limit) = (name.display(), Limit::Core.show(victim.limit));
    match (victim.dumped, found) {
        (Some(_), Some((path, size))) if *size >= victim.limit && victim.limit > 0 => {
            let path = path.display();
            format!("core file: {path}, cut short by `ulimit -c` at {limit}")
        }
        (Some(_), Some((path, _))) => format!("core file: {}", path.display()),
        (None, Some((path, _))) => format!("a core file has just been written: {}", path.display()),
        (Some(true), None) => format!(
            "a core was dumped, but is not at {name}; the process may have changed its directory, or be in a container"
        ),
        _ if victim.limit == 0 => "no core file, because `ulimit -c` is 0".into(),
        (Some(false), None) => {
            format!("no complete core file, though `ulimit -c` is {limit}; it would be {name}")
        }
        (None, None) => format!("no core file was found at {name}"),
    }
}

/// The name that a pattern gives, with `*` for each part that is not known.
fn expand(victim: &Victim, pattern: &str, adds_pid: bool) -> String {
    let pid = victim.pid.map_or("*".into(), |pid| pid.to_string());
    let (mut name, mut has_pid, mut characters) = (String::new(), false, pattern.chars());
    while let Some(character) = characters.next() {
        if character != '%' {
            name.push(character);
            continue;
        }
        let specifier = characters.next();
        has_pid |= specifier == Some('p');
        name += &match specifier {
            None => String::new(),
            Some('%') => "%".into(),
            Some('p' | 'P') => pid.clone(),
            Some('s') => victim.signal.to_string(),
            Some('u') => unistd::getuid().to_string(),
            Some('g') => unistd::getgid().to_string(),
            Some('h') => (unistd::gethostname().unwrap_or_default().display()).to_string(),
            Some(_) => "*".into(),
        };
    }
    match adds_pid && !has_pid {
        true => format!("{name}.{pid}"),
        false => name,
    }
}

/// The newest recent file of this user that has such a name, and its size. A host may put all its
/// users' cores into one folder.
fn newest(name: &Path) -> Option<(PathBuf, u64)> {
    let (folder, wanted) = (name.parent()?, name.file_name()?);
    let candidates = match wanted.as_encoded_bytes().contains(&b'*') {
        true => entries(folder)
            .filter(|entry| matches(wanted, &entry.file_name()))
            .map(|entry| entry.path())
            .collect(),
        false => vec![name.to_owned()],
    };
    let describe = |path: PathBuf| {
        let is_own =
            |file: &fs::Metadata| file.is_file() && file.uid() == unistd::geteuid().as_raw();
        let file = path.symlink_metadata().ok().filter(is_own)?;
        let written = file.modified().ok()?;
        (written.elapsed().unwrap_or_default() < RECENT).then_some((written, path, file.len()))
    };
    let (_, path, size) = candidates.into_iter().filter_map(describe).max()?;
    Some((path, size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_core_is_found_by_the_pattern_and_an_old_one_is_not() {
        let folder = tempfile::tempdir().unwrap();
        for name in [
            "core.77",
            "core-app-11-77-1700000000",
            "core-app-11-78-1",
            "old",
        ] {
            fs::write(folder.path().join(name), "x").unwrap();
        }
        let old = fs::File::open(folder.path().join("old")).unwrap();
        old.set_modified(std::time::UNIX_EPOCH).unwrap();
        let says = |dumped: Option<bool>, limit, pattern, adds_pid| {
            let victim = Victim {
                pid: dumped.map(|_| Pid::from_raw(77)),
                dumped,
                signal: 11,
                directory: folder.path().into(),
                limit,
            };
            let text = by_pattern(&victim, pattern, adds_pid).text;
            text.replace(folder.path().to_str().unwrap(), ".")
        };
        let yes = Some(true);
        assert_eq!(says(yes, 9, "core", true), "core file: ./core.77");
        assert_eq!(says(yes, 9, "core.%p", true), "core file: ./core.77");
        assert_eq!(
            says(yes, 9, "core-%e-%s-%p-%t", false),
            "core file: ./core-app-11-77-1700000000"
        );
        assert!(says(yes, 1, "core", true).contains("cut short"));
        assert!(says(yes, 9, "old", false).contains("is not at ./old"));
        assert!(says(None, 0, "core", true).ends_with("just been written: ./core.77"));
        assert!(says(Some(false), 0, "core", true).ends_with("`ulimit -c` is 0"));
        assert!(says(Some(false), 9, "/no/%%c%", false).ends_with("it would be /no/%c"));
        let systemd = "|/usr/lib/systemd/systemd-coredump %P %u %g %s %t %c %h";
        assert!(says(yes, 9, systemd, false).contains("`coredumpctl info 77`"));
        assert!(says(yes, 0, systemd, false).contains("keeps none"));
        assert!(says(yes, 0, "|/opt/keep %p", false).starts_with("the core went to /opt/keep,"));
    }
}
