//! The plugin's arguments in plugstack.conf.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::error::Error;
use crate::record::{self, split_entry};
use crate::sys;

pub(crate) struct Config {
    /// Whether steps that do not ask are served too.
    pub(crate) by_default: bool,
    /// How many seconds all nodes get to start their tasks.
    pub(crate) timeout: u32,
    /// The first and the last port that the root may listen on; zeros for any.
    pub(crate) ports: [u16; 2],
    agent: Option<PathBuf>,
    fault: Option<OsString>,
}

fn port_range(text: &OsStr) -> Option<[u16; 2]> {
    let (first, last) = text.to_str()?.split_once('-')?;
    Some([first.parse().ok()?, last.parse().ok()?])
        .filter(|&[first, last]| 0 < first && first <= last)
}

impl Config {
    pub(crate) fn new(words: Vec<OsString>) -> Self {
        let mut config = Self {
            by_default: false,
            timeout: 300,
            ports: [0; 2],
            agent: None,
            fault: None,
        };
        for word in words {
            let (name, value) = split_entry(&word);
            match (name.to_str(), value, value.and_then(record::number)) {
                (Some("default"), None, _) => config.by_default = true,
                (Some("agent"), Some(path), _) if Path::new(path).is_absolute() => {
                    config.agent = Some(path.into())
                }
                (Some("timeout"), _, Some(seconds @ 1..)) => config.timeout = seconds,
                (Some("ports"), Some(range), _) => match port_range(range) {
                    Some(ports) => config.ports = ports,
                    None => config.fault = Some(word),
                },
                _ => config.fault = Some(word),
            }
        }
        config
    }

    /// The `prun` binary, or why there is none.
    pub(crate) fn agent(&self) -> Result<PathBuf, Error> {
        if let Some(word) = &self.fault {
            return Err(Error::BadArgument(word.clone()));
        }
        let beside = || Some(sys::own_file()?.with_file_name("prun"));
        let path = self
            .agent
            .clone()
            .or_else(beside)
            .filter(|path| path.is_absolute());
        let path = path.ok_or(Error::NoAgentPath)?;
        let check = CString::new(path.as_os_str().as_bytes())
            .map_err(Into::into)
            .and_then(|path| sys::may_run(&path));
        match check {
            Ok(()) => Ok(path),
            Err(error) => Err(Error::NotRunnable(path, error)),
        }
    }
}
