//! A job's options by name, so that a new one needs no new function. The header lists them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;
use std::time::Duration;

use prun::binding::{self, HostList, limits, text::nearest};
use prun::pool::Pool;
use prun::{Environment, Job, Launcher, Readers};

use crate::arguments::{Text, given};
use crate::status::{Failure, Result};

/// A value as the caller gave it, and the program that it is for.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    raw: &'a OsStr,
    program: usize,
}

type Parsed<T> = std::result::Result<T, String>;
type Table = [(&'static str, fn(&mut Job, Value) -> Parsed<()>)];

/// Each row is a name and a statement, which changes nothing if reading the value fails.
macro_rules! table {
    ($job:ident, $value:ident; $($name:literal => $action:expr,)*) => {
        &[$(($name, |$job, $value| {
            $action;
            Ok(())
        }),)*]
    };
}

pub(crate) const OF_A_JOB: &Table = table! { job, value;
    "hosts" => job.placement.hosts = value.policy()?,
    "hostfile" => job.placement.hostfile = value.hostfile()?,
    "no-allocation" => job.ignore_allocation = value.switch()?,
    "nolocal" => job.placement.no_local = value.switch()?,
    "npernode" => job.placement.ranks_per_host = Some(value.count()?),
    "oversubscribe" => job.placement.oversubscribe = Some(value.switch()?),
    "map-by" => job.placement.map_by = value.policy()?,
    "bind-to" => job.placement.bind_to = Some(value.policy()?),
    "rank-by" => job.placement.rank_by = Some(value.policy()?),
    "rankfile" => job.placement.rankfile = Some(value.raw.into()),
    "cpus-per-rank" => job.placement.cpus_per_rank = Some(value.count()?),
    "cpu-list" => job.placement.cpu_list = Some(value.policy()?),
    "use-hwthread-cpus" => job.placement.hwthreads = value.switch()?,
    "membind" => job.placement.memory = Some(value.policy()?),
    "gpus-per-rank" => job.placement.gpus_per_rank = Some(value.count()?),
    "nearest-nic" => job.placement.nearest_nic = value.switch()?,
    "dialect" => job.placement.dialect = value.policy()?,
    "env" => value.export(&mut job.environment),
    "forward-env" => job.environment.only = value.forwarded(),
    "path" => job.search_path.push(value.raw.into()),
    "iface" => job.interface = Some(value.text()?.into()),
    "accelerate" => job.accelerate = value.text()?.parse().map_err(|e: prun::ParseAccelerateError| e.to_string())?,
    "torch" => job.torch = value.switch()?,
    "timeout" => job.timeout = Some(value.seconds()?).filter(|time| !time.is_zero()),
    "grace" => job.grace = value.seconds()?,
    "keep-going" => job.keep_going = value.switch()?,
    "pool" => job.pool = value.switch()?.then(|| job.pool.take().unwrap_or_default()),
    "pool-name" => job.pool = Some(Pool::named(value.text()?).map_err(|why| why.to_string())?),
    "stdin" => job.input.readers = value.readers()?,
    "usize" => job.universe_size = Some(value.count()?),
    "merge-stderr-to-stdout" => job.output.merge = value.switch()?,
    "terminal" => job.output.terminal = value.switch()?,
    "report-bindings" => job.report_bindings = value.switch()?,
    "report-usage" => job.report_usage = value.switch()?,
    "get-stack-traces" => job.stacks_on_timeout = value.switch()?,
    "stop-on-exec" => job.stop_on_exec = value.switch()?,
    "launcher" => job.remote.launcher = value.launcher()?,
    "ssh" => job.remote.ssh[0] = value.raw.into(),
    "ssh-arg" => job.remote.ssh.push(value.raw.into()),
    "fanout" => job.remote.fanout = value.count()?,
    "concurrent-logins" => job.remote.concurrent_logins = value.count()?,
    "prefix" => job.remote.prefix = Some(value.raw.into()),
    "preload-binary" => job.preload_binary = value.switch()?,
    "preload-file" => job.preload_files.push(value.raw.into()),
    "start-timeout" => job.remote.start_timeout = value.deadline()?,
    "liveness-timeout" => job.remote.liveness = value.deadline()?,
    "agent" => job.agent = Some(value.raw.into()),
};

pub(crate) const OF_A_PROGRAM: &Table = table! { job, value;
    "hosts" => job.placement.programs[value.program].hosts = value.policy()?,
    "hostfile" => job.placement.programs[value.program].hostfile = value.hostfile()?,
    "wdir" => job.programs[value.program].directory = Some(value.raw.into()),
    "env" => value.export(&mut job.programs[value.program].environment),
    // `None` would leave the job's list in force.
    "forward-env" => job.programs[value.program].environment.only =
        value.forwarded().or_else(|| Some(vec!["*".into()])),
};

pub(crate) fn set(table: &Table, job: &mut Job, program: usize, name: Text, value: Text) -> Result {
    let name = given(name.get(), "the option's name")?.to_string_lossy();
    let raw = given(value.get(), &format!("the value of {name}"))?;
    let row = |table: &Table| table.iter().find(|row| row.0 == name).map(|row| row.1);
    let Some(action) = row(table) else {
        let names = table.iter().map(|row| row.0);
        return Err(Failure::argument(match nearest(&name, names) {
            _ if row(OF_A_JOB).is_some() => {
                format!("{name} is for the whole job: use prun_job_set")
            }
            _ if row(OF_A_PROGRAM).is_some() => {
                format!("{name} is for one program: use prun_job_set_for_program")
            }
            Some(near) => format!("there is no option '{name}'; did you mean '{near}'?"),
            None => format!("there is no option '{name}'; prun/launch.h lists them"),
        }));
    };
    match action(job, Value { raw, program }) {
        Ok(()) => Ok(0),
        Err(why) => Err(Failure::argument(format!("{name} {raw:?}: {why}"))),
    }
}

impl<'a> Value<'a> {
    fn text(self) -> Parsed<&'a str> {
        self.raw.to_str().ok_or_else(|| "this is not UTF-8".into())
    }

    fn policy<T: FromStr<Err = binding::Error>>(self) -> Parsed<T> {
        (self.text()?.parse()).map_err(|why: binding::Error| why.to_string())
    }

    fn hostfile(self) -> Parsed<HostList> {
        HostList::read(self.raw).map_err(|why| why.to_string())
    }

    fn switch(self) -> Parsed<bool> {
        match &*self.text()?.to_ascii_lowercase() {
            "yes" | "true" | "1" => Ok(true),
            "no" | "false" | "0" => Ok(false),
            _ => Err("expected yes or no".into()),
        }
    }

    fn count(self) -> Parsed<u32> {
        match self.text()?.parse() {
            Ok(count @ 1..=limits::RANKS) => Ok(count),
            _ => Err(format!("expected a number from 1 to {}", limits::RANKS)),
        }
    }

    fn seconds(self) -> Parsed<Duration> {
        let number = self.text()?.parse().ok();
        let time = number.and_then(|number| Duration::try_from_secs_f64(number).ok());
        time.ok_or_else(|| "expected seconds, such as 90 or 0.5".into())
    }

    fn deadline(self) -> Parsed<Duration> {
        let time = Some(self.seconds()?).filter(|time| !time.is_zero());
        time.ok_or_else(|| "expected a time above zero".into())
    }

    fn launcher(self) -> Parsed<Launcher> {
        match self.text()? {
            "auto" => Ok(Launcher::Auto),
            "ssh" => Ok(Launcher::Ssh),
            "builtin-ssh" => Ok(Launcher::BuiltinSsh),
            "slurm" => Ok(Launcher::Slurm),
            "fork" => Ok(Launcher::Local),
            _ => Err("choose from auto, ssh, builtin-ssh, slurm, fork".into()),
        }
    }

    fn readers(self) -> Parsed<Readers> {
        match self.text()? {
            "all" => Ok(Readers::All),
            "none" => Ok(Readers::Ranks(Vec::new())),
            list => {
                let ranks = list.split(',').map(|rank| rank.trim().parse().ok());
                let mut ranks: Vec<u32> = ranks
                    .collect::<Option<_>>()
                    .ok_or("expected all, none, or ranks such as 0 or 1,4")?;
                ranks.sort_unstable();
                ranks.dedup();
                Ok(Readers::Ranks(ranks))
            }
        }
    }

    fn export(self, environment: &mut Environment) {
        let mut parts = self.raw.as_bytes().splitn(2, |&byte| byte == b'=');
        let mut next = || parts.next().map(|part| OsStr::from_bytes(part).to_owned());
        match (next(), next()) {
            (Some(name), Some(value)) => environment.set.push((name, value)),
            (pattern, _) => environment.export.extend(pattern),
        }
    }

    fn forwarded(self) -> Option<Vec<OsString>> {
        match self.raw.as_bytes() {
            b"all" => None,
            b"none" => Some(Vec::new()),
            list => {
                let names = list.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
                Some(names.map(|name| OsStr::from_bytes(name).into()).collect())
            }
        }
    }
}
