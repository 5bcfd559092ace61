//! The command that gives a shell on another host.

use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use prun_binding::Host;

use super::Connection;
use crate::Launcher;
use crate::sys::path_search::search;
use crate::sys::spawn::{Role, Setup, c_environment};
use crate::variables::Table;
use crate::wire::invocation::{AGENT_FLAG, Mode};
use crate::wire::{PROTOCOL, Settings, Start};

/// The one word that a login shell, of whatever family, has to understand.
pub(super) const SHELL: &str = "/bin/sh";

/// A new master would be ended with this job, and take other sessions along. The agents have
/// heartbeats of their own, and ssh's would end a job that is still waited for.
const SSH_OPTIONS: [&str; 7] = [
    "-T",
    "-x",
    "-oBatchMode=yes",
    "-oControlMaster=no",
    "-oRemoteCommand=none",
    "-oClearAllForwardings=yes",
    "-oServerAliveInterval=0",
];

/// These outrank a `StdinNull yes` in ssh's configuration. Releases before 8.7 lack that option.
const INPUT_OPTIONS: [&str; 2] = ["-oIgnoreUnknown=StdinNull", "-oStdinNull=no"];

/// How this agent logs in.
pub(super) struct Logins {
    pub(super) settings: Arc<Settings>,
    head: bool,
    path: Option<OsString>,
    environment: Vec<CString>,
}

impl Logins {
    pub(super) fn new(start: &Start, environment: &Table) -> Self {
        // Most agents start no other. The head may be given further hosts for a spawn.
        let has_hosts = start.head || !start.below.is_empty();
        let logs_in = has_hosts && start.settings.route.ticket().is_none();
        Self {
            settings: start.settings.clone(),
            head: start.head,
            path: environment.get(OsStr::new("PATH")).cloned(),
            environment: c_environment(environment.iter().filter(|_| logs_in)),
        }
    }

    /// How long a login may take. Others than the head give up sooner, since it then tries itself.
    pub(super) fn timeout(&self) -> Duration {
        self.settings.remote.start_timeout / if self.head { 1 } else { 2 }
    }

    /// How long a call to an agent that already listens may take.
    pub(super) fn call_timeout(&self) -> Duration {
        if self.head {
            self.timeout()
        } else {
            Duration::from_secs(self.connect_timeout())
        }
    }

    pub(super) fn name(&self) -> String {
        let program = self.settings.remote.ssh.first();
        program.map_or_else(String::new, |name| name.display().to_string())
    }

    /// Whether the user's own command reaches this host, which may pass no input.
    pub(super) fn runs_command(&self, host: &Host) -> bool {
        let launcher = self.settings.remote.launcher;
        !host.local && !matches!(launcher, Launcher::Local | Launcher::BuiltinSsh)
    }

    /// Whether the user's command is ssh, whose options are known.
    pub(super) fn is_ssh(&self) -> bool {
        let program = self.settings.remote.ssh.first();
        program.is_some_and(|it| Path::new(it).file_name() == Some(OsStr::new("ssh")))
    }

    /// Runs `command` on the host, or by default a shell that reads its input.
    pub(super) fn start(
        &self,
        host: &Host,
        command: Option<Vec<OsString>>,
        demands_input: bool,
    ) -> io::Result<Connection> {
        let (path, args) = match self.settings.remote.launcher {
            _ if self.runs_command(host) => {
                self.ssh(host, command.unwrap_or(vec![SHELL.into()]), demands_input)?
            }
            Launcher::BuiltinSsh if !host.local => {
                let port = host.port.unwrap_or(22).to_string();
                let user = host.user.as_deref().unwrap_or("");
                let timeout = self.connect_timeout().to_string();
                let mode = [AGENT_FLAG, PROTOCOL, Mode::SSH].into_iter();
                let args = mode.chain([&host.name, &port, user, &timeout]);
                (std::env::current_exe()?, args.map(OsString::from).collect())
            }
            _ => (SHELL.into(), Vec::new()),
        };
        Connection::start(
            &path,
            &args,
            &self.environment,
            Role::Dependent,
            None,
            Setup::default(),
        )
        .map_err(|error| crate::sys::cannot(&format!("run {}", path.display()), error))
    }

    /// The seconds that a connection may take. A firewall that drops packets costs this much before
    /// the head tries. The head's attempt is the last, so it outlasts a short outage, and still
    /// leaves ssh time to say why.
    fn connect_timeout(&self) -> u64 {
        let sixths = if self.head { 5 } else { 1 };
        (self.timeout().as_secs().min(86_400) * sixths / 6).clamp(1, 3600)
    }

    fn ssh(
        &self,
        host: &Host,
        command: Vec<OsString>,
        demands_input: bool,
    ) -> io::Result<(PathBuf, Vec<OsString>)> {
        let [program, args @ ..] = &self.settings.remote.ssh[..] else {
            return Err(io::Error::other("the ssh command is empty"));
        };
        let Ok(path) = search(program.as_ref(), &[], self.path.as_ref(), ".".as_ref()) else {
            let name = program.display();
            let why = format!("the ssh command {name} is missing or not executable");
            return Err(io::Error::other(why));
        };
        let mut args = args.to_vec();
        // Another program gets no option that it may not know. ssh takes the first value of an
        // option, so the user's own come first.
        if self.is_ssh() {
            // Scripts pass `-n` to keep ssh from eating their input, which it never gets here.
            args.retain(|arg| arg != "-n");
            if demands_input {
                args.splice(0..0, INPUT_OPTIONS.map(OsString::from));
            }
            args.extend(SSH_OPTIONS.map(OsString::from));
            args.push(format!("-oConnectTimeout={}", self.connect_timeout()).into());
        }
        if let Some(port) = host.port {
            args.extend(["-p".into(), port.to_string().into()]);
        }
        let destination = match &host.user {
            Some(user) => format!("{user}@{}", host.name),
            None => host.name.clone(),
        };
        args.push(destination.into());
        args.extend(command);
        Ok((path, args))
    }
}

/// The pause before another attempt, if ssh's words mean that a busy sshd dropped the connection.
pub(super) fn retry_after(said: &str, attempts: u32) -> Option<Duration> {
    let says = |phrase: &str| said.contains(phrase);
    // Newer releases of OpenSSH say no more than that the connection was closed.
    let is_dropped =
        (says("Connection closed by") || says("Connection reset by")) && !says("denied");
    let is_busy =
        says("exchange_identification") || says("MaxStartups") || says("Failed getting banner");
    let most = if is_busy || is_dropped {
        10
    } else if says("during banner exchange") && !says("denied") {
        // Each of these has waited for the whole of its timeout.
        3
    } else {
        0
    };
    // The logins that were dropped together must not come back together.
    let longest = 50 << attempts.min(5);
    let jitter = getrandom::u64().unwrap_or(0) % longest;
    (attempts < most).then(|| Duration::from_millis((longest + jitter) / 2))
}
