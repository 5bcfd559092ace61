//! Reads where and how the launchers of torchrun's line meet, and where their ranks do.

use super::{is_slurm_task, nodes, starts_every_node};
use crate::error::{Error, Result};
use crate::options::{Id, no_effect};
use crate::setting::Setting;
use crate::sources::Settings;
use prun::Job;
use prun::binding::HostList;
use prun::options::{Value, ValueError};
use prun::rendezvous::{Endpoint, Options};
use std::ffi::OsString;
use std::time::Duration;

// These are torchrun's defaults.
const STATIC_PORT: u16 = 29500;
const C10D_PORT: u16 = 29400;
const STATIC_JOIN_TIMEOUT: Duration = Duration::from_secs(900);
const C10D_JOIN_TIMEOUT: Duration = Duration::from_secs(600);
const LAST_CALL: Duration = Duration::from_secs(30);
const KEEP_ALIVE: (Duration, u32) = (Duration::from_secs(5), 3);

const MEETING_OPTIONS: [Id; 3] = [Id::RdzvEndpoint, Id::RdzvBackend, Id::RdzvConf];

/// Returns a setting unless it is empty, which to torchrun is the same as none.
fn given(settings: &Settings, id: Id) -> Option<&Setting> {
    settings.get(id).filter(|setting| !setting.value.is_empty())
}

fn read<'a, T>(
    settings: &'a Settings,
    id: Id,
    parse: fn(Value<'a>) -> Result<T, ValueError>,
) -> Result<Option<T>> {
    given(settings, id)
        .map(|setting| setting.read(parse))
        .transpose()
}

fn note(settings: &Settings, ids: &[Id], why: &str, notes: &mut Vec<String>) {
    let unused = ids.iter().filter_map(|&id| given(settings, id));
    notes.extend(unused.map(|setting| no_effect(&setting.origin, why)));
}

fn port(value: Value) -> Result<u16, ValueError> {
    (value.text()?.trim().parse()).map_err(|_| ValueError::Expected("a port from 0 to 65535"))
}

fn host(value: Value) -> Result<String, ValueError> {
    let text = value.text()?.trim();
    let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let name = Some(bare.unwrap_or(text)).filter(|name| Endpoint::is_host_name(name));
    (name.map(Into::into)).ok_or(ValueError::Expected("a host's name or address"))
}

fn host_and_port(value: Value) -> Result<(String, Option<u16>), ValueError> {
    let text = value.text()?.trim();
    match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((name, number)) => Ok((host(Value::new(name))?, Some(port(Value::new(number))?))),
        None => Ok((host(value)?, None)),
    }
}

fn is_static(settings: &Settings) -> bool {
    given(settings, Id::RdzvBackend).is_none_or(|setting| Value(&setting.value).is("static"))
}

/// Says whether this prun runs one node's ranks, and other launchers may run further ones.
fn meets_others(settings: &Settings) -> Result<bool> {
    Ok(!starts_every_node(settings)? && !settings.is_on(Id::Standalone)? && nodes(settings)?.1 > 1)
}

fn node_rank(settings: &Settings) -> Result<Option<u32>> {
    let rank = read(settings, Id::NodeRank, |value| {
        value.number("a node's number, from 0")
    })?;
    let most = nodes(settings)?.1;
    match given(settings, Id::NodeRank).filter(|_| rank >= Some(most) && is_static(settings)) {
        Some(setting) => {
            Err(setting.error(format!("it must be below {most}, the number of --nnodes")))
        }
        None => Ok(rank),
    }
}

/// Returns the variables that say where PyTorch's store is, in a job that has one launcher.
pub(super) fn store(
    settings: &Settings,
    notes: &mut Vec<String>,
) -> Result<[(&'static str, Option<OsString>); 2]> {
    let mut address = read(settings, Id::MasterAddr, host)?;
    let mut number = read(settings, Id::MasterPort, port)?;
    let endpoint = read(settings, Id::RdzvEndpoint, host_and_port)?;
    let local = read(settings, Id::LocalAddr, host)?;
    let is_standalone = settings.is_on(Id::Standalone)?;
    if starts_every_node(settings)? {
        let standalone = settings.get(Id::Standalone).filter(|_| is_standalone);
        if let Some(setting) = standalone.or(given(settings, Id::NodeRank)) {
            return Err(Error::usage(format!(
                "{} is for a launcher of one node, and this line names the hosts; drop one of them",
                setting.origin
            )));
        }
        note(
            settings,
            &MEETING_OPTIONS,
            "this prun starts every node",
            notes,
        );
        note(
            settings,
            &[Id::LocalAddr],
            "--iface chooses the network",
            notes,
        );
    } else if meets_others(settings)? {
        (address, number) = (None, None);
    } else if is_standalone {
        if let Some(setting) = settings.get(Id::Nnodes)
            && nodes(settings)?.0 > 1
        {
            return Err(setting.error("--standalone runs only this node; drop one of them"));
        }
        let unused = [
            &MEETING_OPTIONS[..],
            &[Id::RdzvName, Id::MasterAddr, Id::NodeRank],
        ];
        note(settings, &unused.concat(), "the job is standalone", notes);
        address = local;
    } else {
        node_rank(settings)?;
        note(
            settings,
            &[Id::RdzvConf],
            "a job of one node waits for nobody",
            notes,
        );
        if let Some((host, port)) = endpoint.filter(|_| is_static(settings)) {
            (address, number) = (Some(host), port.or(number));
        }
        address = local.or(address);
    }
    let number = number.filter(|&it| it > 0).map(|it| it.to_string().into());
    Ok([
        ("MASTER_ADDR", address.map(Into::into)),
        ("MASTER_PORT", number),
    ])
}

/// Returns how this launcher meets those of the other nodes, if there can be any.
pub(crate) fn rendezvous(
    job: &Job,
    settings: &Settings,
    notes: &mut Vec<String>,
) -> Result<Option<Options>> {
    if !meets_others(settings)? {
        return Ok(None);
    }
    let is_static = is_static(settings);
    if let Some(setting) = given(settings, Id::RdzvBackend)
        && !is_static
        && !Value(&setting.value).is("c10d")
    {
        return Err(setting.error(
            "prun has static and c10d; use c10d, with a node of the job as --rdzv-endpoint",
        ));
    }
    let text = |id, default: &str| {
        Ok::<_, Error>(read(settings, id, Value::text)?.unwrap_or(default).into())
    };
    // Where srun gives every launcher the same line, node ranks that it lacks are handed out.
    let node_rank = node_rank(settings)?.or((is_static && !is_slurm_task(settings)).then_some(0));
    let mut options = Options {
        endpoint: endpoint(settings, notes)?,
        id: text(Id::RdzvName, "none")?,
        nodes: nodes(settings)?,
        node_rank,
        is_static,
        is_coordinator: node_rank.filter(|_| is_static).map(|rank| rank == 0),
        role: text(Id::Role, "default")?,
        liveness: job.remote.liveness,
        max_restarts: crate::restarts::limit(settings)?,
        master_addr: read(settings, Id::LocalAddr, host)?,
        master_port: None,
        join_timeout: if is_static {
            STATIC_JOIN_TIMEOUT
        } else {
            C10D_JOIN_TIMEOUT
        },
        last_call: LAST_CALL,
    };
    if options.id.len() + options.role.len() > 4096 {
        return Err(Error::usage(
            "--rdzv-id and --role together are longer than the limit of 4096 bytes",
        ));
    }
    options.master_port = master_port(settings, &options, notes)?;
    if let Some(setting) = given(settings, Id::RdzvConf) {
        configure(&mut options, setting, notes)?;
    }
    Ok(Some(options))
}

fn endpoint(settings: &Settings, notes: &mut Vec<String>) -> Result<Endpoint> {
    let (name, number) = match read(settings, Id::RdzvEndpoint, host_and_port)? {
        Some((name, number)) => {
            note(
                settings,
                &[Id::MasterAddr],
                "--rdzv-endpoint names the host",
                notes,
            );
            (Some(name), number)
        }
        None => (read(settings, Id::MasterAddr, host)?, None),
    };
    let first_of_step = || {
        let list = settings.environment.get("SLURM_STEP_NODELIST");
        let list: HostList = Value(list.filter(|_| is_slurm_task(settings))?)
            .policy()
            .ok()?;
        list.names().next().map(String::from)
    };
    let endpoint = Endpoint {
        host: name.or_else(first_of_step).unwrap_or("127.0.0.1".into()),
        port: match number {
            Some(number) => number,
            None if is_static(settings) => {
                read(settings, Id::MasterPort, port)?.unwrap_or(STATIC_PORT)
            }
            None => C10D_PORT,
        },
    };
    if endpoint.port == 0 && (nodes(settings)?.0 > 1 || is_static(settings)) {
        let message = format!("the other nodes cannot know the port of {endpoint}; name one");
        return Err(Error::usage(message));
    }
    Ok(endpoint)
}

/// Static launchers hand their own port over to rank 0, so that a line names the only one in use.
fn master_port(
    settings: &Settings,
    options: &Options,
    notes: &mut Vec<String>,
) -> Result<Option<u16>> {
    let own = options.endpoint.port;
    let typed = read(settings, Id::MasterPort, port)?.filter(|&it| it > 0);
    let exported = (settings.environment.get("MASTER_PORT"))
        .filter(|it| !it.is_empty() && settings.environment.get("TORCHELASTIC_RUN_ID").is_none());
    let exported = exported.map(|text| {
        port(Value(text))
            .map_err(|why| Error::usage(format!("MASTER_PORT={}: {why}", text.display())))
    });
    let wanted = typed.or(exported.transpose()?.filter(|&it| it > 0));
    Ok(match wanted {
        _ if options.is_static => wanted.or(Some(own)),
        Some(wanted) if wanted == own && options.nodes.0 < options.nodes.1 => {
            notes.push(format!(
                "MASTER_PORT will be a free port, since {own} stays open for further nodes"
            ));
            None
        }
        wanted => wanted,
    })
}

/// Reads `--rdzv-conf KEY=VALUE,...`.
fn configure(options: &mut Options, setting: &Setting, notes: &mut Vec<String>) -> Result<()> {
    let mut keep_alive = None;
    for item in setting.read(Value::text)?.split(',') {
        let pair = item
            .split_once('=')
            .map(|(key, value)| (key.trim(), Value::new(value.trim())));
        let Some((key, value)) = pair else {
            return Err(setting.error("expected KEY=VALUE items, such as join_timeout=900"));
        };
        let in_key = |why| setting.error(format!("{key}: {why}"));
        let time = || value.duration().map_err(in_key);
        match key {
            "join_timeout" => options.join_timeout = time()?,
            "timeout" if options.is_static => options.join_timeout = time()?,
            // torchrun calls the endpoint for this long, and prun for all of the join's time.
            "read_timeout" => options.join_timeout = options.join_timeout.max(time()?),
            "last_call_timeout" => options.last_call = time()?,
            "is_host" => options.is_coordinator = Some(value.flag().map_err(in_key)?),
            "keep_alive_interval" => {
                keep_alive.get_or_insert(KEEP_ALIVE).0 =
                    value.positive_duration().map_err(in_key)?;
            }
            "keep_alive_max_attempt" => {
                keep_alive.get_or_insert(KEEP_ALIVE).1 = value.count().map_err(in_key)?;
            }
            "store_type" if value.is("tcp") => {}
            "store_type" => {
                return Err(setting
                    .error("prun's launchers meet only over TCP; name a node as --rdzv-endpoint"));
            }
            _ => notes.push(no_effect(
                format!("{} {key}", setting.origin),
                "prun's rendezvous has no such setting",
            )),
        }
    }
    if let Some((interval, attempts)) = keep_alive {
        options.liveness = interval.saturating_mul(attempts);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_read_as_torchrun_reads_it() {
        let read = |text| host_and_port(Value::new(text)).ok();
        assert_eq!(
            read(" n1.example.org:29400 "),
            Some(("n1.example.org".into(), Some(29400)))
        );
        assert_eq!(read("n1"), Some(("n1".into(), None)));
        assert_eq!(read("[::1]"), Some(("::1".into(), None)));
        assert_eq!(read("[fd00::7]:0"), Some(("fd00::7".into(), Some(0))));
        for text in [
            ":29400",
            "n1:",
            "n1:65536",
            "n1:-1",
            "a b:1",
            "tcp://n1:1",
            "[]",
        ] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
