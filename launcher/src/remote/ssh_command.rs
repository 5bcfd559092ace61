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
use crate::sys::spawn::{Role, c_environment};
use crate::variables::Table;
use crate::wire::invocation::{AGENT_FLAG, Mode};
use crate::wire::{PROTOCOL, Settings, Start};

/// The one word that a login shell, of whatever family, has to understand.
pub(super) const SHELL: &str = "/bin/sh";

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
        let environment = environment.iter().filter(|_| logs_in);
        Self {
            settings: start.settings.clone(),
            head: start.head,
            path: environment
                .clone()
                .find(|(name, _)| *name == "PATH")
                .map(|(_, path)| path.clone()),
            environment: c_environment(environment),
        }
    }

    /// How long a login may take. Others than the head give up sooner, since it then tries itself.
    pub(super) fn patience(&self) -> Duration {
        self.settings.remote.start_timeout / if self.head { 1 } else { 2 }
    }

    /// How long a call to an agent that already listens may take.
    pub(super) fn call_timeout(&self) -> Duration {
        if self.head {
            self.patience()
        } else {
            Duration::from_secs(self.connect_timeout())
        }
    }

    pub(super) fn name(&self) -> String {
        self.settings
            .remote
            .ssh
            .first()
            .map_or_else(String::new, |name| name.display().to_string())
    }

    pub(super) fn start(&self, host: &Host) -> io::Result<Connection> {
        let (path, args) = match self.settings.remote.launcher {
            launcher if host.local || launcher == Launcher::Local => (SHELL.into(), Vec::new()),
            Launcher::BuiltinSsh => {
                let (port, timeout) = (
                    host.port.unwrap_or(22).to_string(),
                    self.connect_timeout().to_string(),
                );
                let args = [
                    AGENT_FLAG,
                    PROTOCOL,
                    Mode::SSH,
                    &host.name,
                    &port,
                    host.user.as_deref().unwrap_or(""),
                    &timeout,
                ];
                (std::env::current_exe()?, args.map(OsString::from).into())
            }
            _ => self.ssh(host)?,
        };
        Connection::start(&path, &args, &self.environment, Role::Dependent, None).map_err(|error| {
            io::Error::other(format!(
                "cannot run {}: {}",
                path.display(),
                crate::sys::reason(&error)
            ))
        })
    }

    /// In seconds. A firewall that drops packets costs this much before the head tries. The head's
    /// attempt is the last, so it outlasts a short outage, and still leaves ssh time to say why.
    fn connect_timeout(&self) -> u64 {
        let sixths = if self.head { 5 } else { 1 };
        (self.patience().as_secs().min(86_400) * sixths / 6).clamp(1, 3600)
    }

    fn ssh(&self, host: &Host) -> io::Result<(PathBuf, Vec<OsString>)> {
        let (program, args) = self
            .settings
            .remote
            .ssh
            .split_first()
            .ok_or_else(|| io::Error::other("the ssh command is empty"))?;
        let path =
            search(program.as_ref(), &[], self.path.as_ref(), ".".as_ref()).map_err(|_| {
                io::Error::other(format!(
                    "the ssh command {} is missing or not executable",
                    program.display()
                ))
            })?;
        let mut args = args.to_vec();
        // Another program gets no option that it may not know. ssh takes the first value of an
        // option, so the user's own come first.
        if Path::new(program).file_name() == Some(OsStr::new("ssh")) {
            let timeout = format!("-oConnectTimeout={}", self.connect_timeout());
            // A new master would be ended with this job, and take other sessions along. The agents
            // have heartbeats of their own, and ssh's would end a job that is still waited for.
            args.extend(
                [
                    "-T",
                    "-x",
                    "-oBatchMode=yes",
                    "-oControlMaster=no",
                    "-oRemoteCommand=none",
                    "-oClearAllForwardings=yes",
                    "-oServerAliveInterval=0",
                    &timeout,
                ]
                .map(OsString::from),
            );
        }
        if let Some(port) = host.port {
            args.extend(["-p".into(), port.to_string().into()]);
        }
        let destination = host
            .user
            .as_ref()
            .map_or_else(|| host.name.clone(), |user| format!("{user}@{}", host.name));
        args.extend([destination.into(), SHELL.into()]);
        Ok((path, args))
    }
}

/// The pause before another attempt, if ssh's words mean that a busy sshd dropped the connection.
pub(super) fn retry_after(said: &str, attempts: u32) -> Option<Duration> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| said.contains(phrase));
    let most = if says(&[
        "exchange_identification",
        "MaxStartups",
        "Failed getting banner",
    ]) {
        10
    } else if says(&[
        "Connection closed by",
        "Connection reset by",
        "during banner exchange",
    ]) && !says(&["denied"])
    {
        // These may also be a refusal for good.
        3
    } else {
        0
    };
    // The logins that were dropped together must not come back together.
    let longest = 50 << attempts.min(5);
    let jitter = getrandom::u64().unwrap_or(0) % longest;
    (attempts < most).then(|| Duration::from_millis((longest + jitter) / 2))
}
