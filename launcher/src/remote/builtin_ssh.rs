//! A small ssh client, run as a process of its own in the place of `ssh`.
//!
//! It checks the host against `known_hosts`, logs in with the ssh agent or an unencrypted default
//! key, and joins its standard streams to a remote shell. It does not read `ssh_config`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ssh2::{
    BlockDirections, Channel, CheckResult, KnownHostFileKind, KnownHosts, MethodType, Session,
};

use super::ssh_command::SHELL;
use crate::sys::poll::Wait;
use crate::sys::{self, is_transient};

const SYSTEM_KNOWN_HOSTS: &str = "/etc/ssh/ssh_known_hosts";
const KEYS: [&str; 3] = ["id_ed25519", "id_ecdsa", "id_rsa"];
/// A server shows one key, and `known_hosts` may hold another of its keys, so each kind is tried.
const HOST_KEY_KINDS: [&str; 3] = [
    "ssh-ed25519",
    "ecdsa-sha2-nistp256,ecdsa-sha2-nistp384,ecdsa-sha2-nistp521",
    "rsa-sha2-512,rsa-sha2-256",
];

/// The arguments are the host, the port, the user (or nothing) and the seconds to wait for each step.
pub(crate) fn run(args: &[OsString]) -> io::Result<i32> {
    let args: Vec<_> = args.iter().filter_map(|arg| arg.to_str()).collect();
    let [host, port, user, timeout] = args[..] else {
        return Err(io::Error::other("ssh: bad arguments"));
    };
    let port = port.parse().map_err(io::Error::other)?;
    let timeout = Duration::from_secs(timeout.parse().map_err(io::Error::other)?);
    let account = nix::unistd::User::from_uid(nix::unistd::getuid())?
        .ok_or_else(|| io::Error::other("ssh: this user has no account"))?;
    let folder = account.dir.join(".ssh");
    let (session, socket) = connect(host, port, timeout, &folder)?;
    let user = if user.is_empty() { &account.name } else { user };
    log_in(&session, user, host, &folder)?;
    let mut channel = session.channel_session()?;
    channel.exec(SHELL)?;
    session.set_blocking(false);
    relay(&session, &socket, &mut channel).map_err(|error| {
        io::Error::other(format!("ssh: the connection to {host} closed: {error}"))
    })?;
    Ok(0)
}

fn dial(host: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let addresses = (host, port)
        .to_socket_addrs()
        .map_err(|error| io::Error::other(format!("ssh: could not resolve {host}: {error}")))?;
    let mut last = io::Error::other("it has no address");
    for address in addresses {
        match TcpStream::connect_timeout(&address, timeout) {
            Ok(socket) => {
                sys::make_tcp_persistent(&socket);
                return socket.set_nodelay(true).map(|()| socket);
            }
            Err(error) => last = error,
        }
    }
    Err(io::Error::other(format!(
        "ssh: connect to host {host} port {port}: {}",
        sys::reason(&last)
    )))
}

/// A session with a host whose key is known.
fn connect(
    host: &str,
    port: u16,
    timeout: Duration,
    folder: &Path,
) -> io::Result<(Session, TcpStream)> {
    let mut refusal = None;
    for kinds in HOST_KEY_KINDS {
        let socket = dial(host, port, timeout)?;
        let mut session = Session::new()?;
        session.set_tcp_stream(socket.try_clone()?);
        session.set_timeout(u32::try_from(timeout.as_millis()).unwrap_or(u32::MAX));
        session.method_pref(MethodType::HostKey, kinds)?;
        if let Err(error) = session.handshake() {
            let dropped = error.message().contains("banner");
            let error = io::Error::other(format!("ssh: {host}: {}", error.message()));
            if dropped {
                return Err(error);
            }
            refusal.get_or_insert(error);
            continue;
        }
        let key = session.host_key().map(|(key, _)| key).unwrap_or_default();
        let why = match known_hosts(&session, host, port, folder)?.check_port(host, port, key) {
            CheckResult::Match => return Ok((session, socket)),
            CheckResult::Mismatch => "its key differs from the one in known_hosts",
            CheckResult::NotFound | CheckResult::Failure => "its key is not in known_hosts",
        };
        refusal = Some(io::Error::other(format!(
            "ssh: Host key verification failed for {host}: {why}"
        )));
    }
    Err(refusal.unwrap_or_else(|| io::Error::other("ssh: no host key")))
}

/// The user's and the system's known keys, less those that were revoked.
fn known_hosts(session: &Session, host: &str, port: u16, folder: &Path) -> io::Result<KnownHosts> {
    let files = [&folder.join("known_hosts"), Path::new(SYSTEM_KNOWN_HOSTS)];
    let text = files
        .map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).into_owned())
        .join("\n");
    let lines: Vec<Vec<&str>> = text
        .lines()
        .map(|line| line.split_whitespace().collect())
        .collect();
    let revoked = |key| {
        lines
            .iter()
            .any(|words| matches!(words[..], ["@revoked", _, _, it, ..] if it == key))
    };
    let name = if port == 22 {
        host.to_lowercase()
    } else {
        format!("[{}]:{port}", host.to_lowercase())
    };
    let mut known = session.known_hosts()?;
    for words in &lines {
        let [names, kind, key, ..] = words[..] else {
            continue;
        };
        // libssh2 reads hashed names, but no patterns.
        let fits = |pattern: &str| crate::variables::matches(pattern.to_lowercase(), name.as_ref());
        let excluded = names
            .split(',')
            .filter_map(|pattern| pattern.strip_prefix('!'))
            .any(fits);
        let names = match names {
            _ if names.starts_with(['#', '@']) || revoked(key) => continue,
            _ if names.starts_with('|') => names,
            _ if names.split(',').any(fits) && !excluded => host,
            _ => continue,
        };
        // A kind of key that libssh2 lacks is no reason to pass over the others.
        let _ = known.read_str(&format!("{names} {kind} {key}"), KnownHostFileKind::OpenSSH);
    }
    Ok(known)
}

fn log_in(session: &Session, user: &str, host: &str, folder: &Path) -> io::Result<()> {
    let by_agent = || -> Result<bool, ssh2::Error> {
        let mut agent = session.agent()?;
        agent.connect()?;
        agent.list_identities()?;
        let keys = agent.identities()?;
        Ok(keys.iter().any(|key| agent.userauth(user, key).is_ok()))
    };
    let by_file =
        |key: &PathBuf| key.exists() && session.userauth_pubkey_file(user, None, key, None).is_ok();
    if by_agent().unwrap_or(false) || KEYS.map(|key| folder.join(key)).iter().any(by_file) {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "ssh: {user}@{host}: Permission denied; tried the ssh agent and the default keys in {}",
        folder.display()
    )))
}

/// Bytes on their way from one stream to another.
#[derive(Default)]
struct Pump {
    held: Vec<u8>,
    ended: bool,
}

impl Pump {
    /// Moves what can be moved without waiting, and says whether anything was.
    fn step(&mut self, from: &mut dyn Read, to: &mut dyn Write) -> io::Result<bool> {
        let mut buffer = [0; 32 << 10];
        let result = if !self.held.is_empty() {
            to.write(&self.held)
                .map(|count| self.held.drain(..count).len() > 0)
        } else if self.ended {
            Ok(false)
        } else {
            from.read(&mut buffer).map(|count| {
                self.held.extend_from_slice(&buffer[..count]);
                self.ended = count == 0;
                true
            })
        };
        match result {
            Err(error) if is_transient(&error) => Ok(false),
            other => other,
        }
    }
}

fn relay(session: &Session, socket: &TcpStream, channel: &mut Channel) -> io::Result<()> {
    let mut input = File::from(sys::inherited(0)?);
    let mut output = File::from(sys::inherited(1)?);
    sys::set_nonblocking(&input)?;
    let (mut up, mut down, mut errors) = (Pump::default(), Pump::default(), Pump::default());
    let mut told_end = false;
    while !(down.ended && errors.ended) {
        let mut moved = up.step(&mut input, channel)?;
        told_end = told_end || (up.ended && channel.send_eof().is_ok());
        let must_write = matches!(
            session.block_directions(),
            BlockDirections::Outbound | BlockDirections::Both
        );
        let waiting = channel.read_window().available;
        moved |= errors.step(&mut channel.stderr(), &mut io::stderr())?;
        moved |= down.step(channel, &mut output)?;
        // Any call may have taken packets off the socket that were meant for another.
        let window_opened =
            !up.held.is_empty() && !must_write && channel.write_window().remaining > 0;
        if moved || window_opened || channel.read_window().available > waiting {
            continue;
        }
        let mut wait = Wait::new();
        if down.held.is_empty() {
            wait.readable(socket, ());
        } else {
            wait.writable(&output, ());
        }
        if must_write {
            wait.writable(socket, ());
        }
        if up.held.is_empty() && !up.ended {
            wait.readable(&input, ());
        }
        wait.run().for_each(drop);
    }
    Ok(())
}
