//! The talk with a remote `/bin/sh` that ends with an agent in its place. No I/O.
//!
//! The shell reads its scripts from the link, so no path or other text passes through the user's
//! login shell. Each script is one compound command, which the shell reads whole before it acts;
//! nothing more is sent until it asks. Lines that are no prompt of ours (banners, the output of
//! start-up files) are passed over.

use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;

use super::agent_copy::Bundle;
use crate::text::Tail;
use crate::wire::invocation::{ADDRESS, AGENT_FLAG, GREETING, Mode, SECRET, SERVED};
use crate::wire::node_event::Step;
use crate::wire::secret::Secret;
use crate::wire::{PROTOCOL, Settings};

const LONGEST_PROMPT: usize = 100;
const MOST_ADDRESSES: usize = 32;

/// What the other end wants.
pub(super) enum ShellPrompt {
    /// The agent is up, and all further bytes are frames.
    Agent,
    /// It has no prun of our version, and this `uname -m`.
    Missing(String),
    /// It needs the bundle's file with this index.
    Send(usize),
    /// The agent gets no input, and waits for a call at one of these addresses.
    Call(Vec<SocketAddr>, Secret),
}

impl ShellPrompt {
    pub(super) fn meaning(&self) -> &'static str {
        match self {
            Self::Agent => "the daemon is up",
            Self::Missing(_) => "no prun of this version is installed; using a cached copy",
            Self::Send(_) => "copying a file to its cache",
            Self::Call(..) => "the daemon waits for a TCP connection",
        }
    }
}

#[derive(Debug)]
pub(super) struct Handshake {
    line: Vec<u8>,
    step: Step,
    /// What came before the shell, which is all that some refusals say.
    banner: Tail,
    addresses: Vec<SocketAddr>,
}

impl Default for Handshake {
    fn default() -> Self {
        Self {
            line: Vec::new(),
            step: Step::Login,
            banner: Tail::default(),
            addresses: Vec::new(),
        }
    }
}

impl Handshake {
    /// What the host is busy with.
    pub(super) fn step(&self) -> Step {
        self.step
    }

    pub(super) fn banner(&self) -> &[u8] {
        if self.step == Step::Login {
            self.banner.bytes()
        } else {
            &[]
        }
    }

    /// Takes bytes up to the next prompt. It takes none after the agent's greeting.
    pub(super) fn feed(&mut self, bytes: &mut &[u8]) -> Option<ShellPrompt> {
        if self.step == Step::Login {
            self.banner.push(bytes);
        }
        while self.step != Step::Lost {
            let &byte = bytes.split_off_first()?;
            if byte != b'\n' {
                if self.line.len() < LONGEST_PROMPT {
                    self.line.push(byte);
                }
                continue;
            }
            let line = std::mem::take(&mut self.line);
            let line = String::from_utf8_lossy(&line);
            if line == GREETING {
                self.step = Step::Lost;
                return Some(ShellPrompt::Agent);
            } else if line == "@prun shell" {
                self.step = Step::Agent;
            } else if let Some(machine) = line.strip_prefix("@prun missing ") {
                self.step = Step::Install;
                return Some(ShellPrompt::Missing(machine.escape_debug().to_string()));
            } else if let Some(Ok(index)) = line.strip_prefix("@prun send ").map(str::parse) {
                return Some(ShellPrompt::Send(index));
            } else if let Some(Ok(address)) = line.strip_prefix(ADDRESS).map(str::parse) {
                // From here on no banner is reported, which would hold the secret.
                self.step = Step::NoInput;
                if self.addresses.len() < MOST_ADDRESSES {
                    self.addresses.push(address);
                }
            } else if let Some(secret) = line.strip_prefix(SECRET).and_then(Secret::from_text) {
                self.step = Step::NoInput;
                return Some(ShellPrompt::Call(
                    std::mem::take(&mut self.addresses),
                    secret,
                ));
            }
        }
        None
    }
}

fn quote(text: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = text.split(|&byte| byte == b'\'').collect();
    [b"'", &parts.join(&b"'\\''"[..])[..], b"'"].concat()
}

/// The first script: it runs an installed prun, if one is of our version.
pub(super) fn opening(settings: &Settings) -> Vec<u8> {
    // With any status but these two, no agent has served, and the link is still the shell's.
    let mut script = format!(
        "{{ printf '\\n@prun shell\\n'\n\
         run() {{ \"$1\" {AGENT_FLAG} {PROTOCOL} {} {} {}; case $? in {SERVED} | 137) exit 0 ;; esac; }}\n\
         for prun in",
        Mode::LOGIN,
        settings.remote.start_timeout.as_millis(),
        settings.route.argument().unwrap_or_default()
    )
    .into_bytes();
    for path in settings.installed().iter().chain([&settings.agent]) {
        script.push(b' ');
        script.extend(quote(path.as_os_str().as_bytes()));
    }
    script.extend(b"; do [ -f \"$prun\" ] && [ -x \"$prun\" ] && run \"$prun\"; done\nprintf '\\n@prun missing %s\\n' \"$(uname -m)\"; }\n");
    script
}

/// The command for a login that passes no input, in place of the shell and its scripts. The words
/// mean the same to every login shell, and to a wrapper that runs them without one.
pub(super) fn listening_agent(settings: &Settings) -> io::Result<Vec<OsString>> {
    let path = settings.installed().unwrap_or(settings.agent.clone());
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._+-@:,".contains(byte);
    if !path.as_os_str().as_bytes().iter().all(is_plain) {
        let path = path.display();
        return Err(io::Error::other(format!(
            "a shell would misread the path {path}"
        )));
    }
    let millis = settings.remote.start_timeout.as_millis().to_string();
    let ports = settings.remote.ports.to_string();
    let words = [AGENT_FLAG, PROTOCOL, Mode::LISTEN, &millis, &ports].into_iter();
    let words = words.chain(settings.route.argument()).map(OsString::from);
    Ok([path.into()].into_iter().chain(words).collect())
}

/// The second script: it runs a copy of the bundle.
pub(super) fn installer(bundle: &Bundle) -> Vec<u8> {
    let mut script = format!(
        "{{ probe() {{ \"$1\" {AGENT_FLAG} {PROTOCOL} {}; }}\n",
        Mode::PROBE
    );
    let size: usize = bundle.files.iter().map(|file| file.bytes.len()).sum();
    script += &format!("kilobytes={}\n", size / 1024);
    let mut cases = String::new();
    for (index, file) in bundle.files.iter().enumerate() {
        let name = String::from_utf8_lossy(&quote(file.name.as_bytes())).into_owned();
        let fetch = format!("fetch {index} {name} {} {}", file.bytes.len(), file.sha256);
        if index == 0 {
            script += &format!("key={:.32}\nbinary() {{ {fetch}; }}\n", file.sha256);
        } else {
            cases += &format!("*{name}*) index={index}; {fetch} ;;\n");
        }
    }
    format!(
        "{script}library() {{ case $said in {cases}esac; }}\n{}}}\n",
        include_str!("install.sh")
    )
    .into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cues_are_found_among_chatter_however_it_is_cut() {
        let banner = "x".repeat(5000);
        let text = format!(
            "Welcome\r\n{banner}\n@prun shell\n\n@prun missing aarch64\n@prun send 2\n\n{GREETING}\n@prun send 1\n"
        );
        for size in [1, 7, 10_000] {
            let (mut handshake, mut cues, mut frames) =
                (Handshake::default(), Vec::new(), Vec::new());
            for mut piece in text.as_bytes().chunks(size) {
                cues.extend(std::iter::from_fn(|| handshake.feed(&mut piece)));
                frames.extend_from_slice(piece);
            }
            assert!(matches!(
                &cues[..],
                [ShellPrompt::Missing(machine), ShellPrompt::Send(2), ShellPrompt::Agent]
                    if machine == "aarch64"
            ));
            assert_eq!(frames, b"@prun send 1\n");
        }
    }

    #[test]
    fn quoted_text_stays_text() {
        let text = b"a b'; echo $(x) `y` \"\\\n\xff*";
        let script = [&b"printf %s "[..], &quote(text)].concat();
        let output = std::process::Command::new("/bin/sh")
            .arg("-c")
            .arg(std::ffi::OsStr::from_bytes(&script))
            .output();
        assert_eq!(output.unwrap().stdout, text);
    }
}
