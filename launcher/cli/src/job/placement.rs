//! Hosts, counts and policies.

use super::own_or_shared;
use crate::error::{Error, Result};
use crate::options::Id;
use crate::settings::{Given, Place, Settings, values};
use prun::binding::{self, HostList, Request};
use std::str::FromStr;

pub(super) fn request(settings: &Settings) -> Result<Request> {
    let mut request = Request::default();
    for typed in &settings.programs {
        let mut program = binding::Program::default();
        let count = own_or_shared(settings, typed, Id::Ranks);
        program.count = count.map(|given| given.read(ranks)).transpose()?;
        program.hosts = hosts(typed.settings.iter().filter(|given| given.id == Id::Host))?;
        program.hostfile = hostfile(typed.get(Id::Hostfile))?;
        request.programs.push(program);
    }
    request.hosts = hosts(settings.all(Id::Hosts).chain(settings.all(Id::Host)))?;
    request.hostfile = hostfile(settings.get(Id::Hostfile))?;
    request.rankfile = settings.get(Id::Rankfile).map(Given::path).transpose()?;
    let names_none = |hosts: &HostList, file: &HostList| hosts.is_empty() && file.is_empty();
    if names_none(&request.hosts, &request.hostfile)
        && request
            .programs
            .iter()
            .all(|own| names_none(&own.hosts, &own.hostfile))
    {
        request.hostfile = hostfile(settings.get(Id::DefaultHostfile))?;
    }

    request.dialect = policy(settings, Id::Dialect)?.unwrap_or_default();
    request.map_by = map_by(settings)?;
    request.rank_by = policy(settings, Id::RankBy)?;
    request.bind_to = policy(settings, Id::BindTo)?;
    request.memory = policy(settings, Id::Membind)?;
    request.cpu_list = policy(settings, Id::CpuList)?;
    request.ranks_per_host = settings.read(Id::PerNode, values::count)?;
    request.cpus_per_rank = settings.read(Id::CpusPerRank, values::count)?;
    request.gpus_per_rank = settings.read(Id::GpusPerRank, gpus)?.flatten();
    request.oversubscribe = settings.read(Id::Oversubscribe, values::switch)?;
    request.no_local = settings.is_on(Id::NoLocal)?;
    request.hwthreads = settings.is_on(Id::HwthreadCpus)?;
    request.nearest_nic = settings.is_on(Id::NearestNic)?;
    Ok(request)
}

/// The placement settings that the command line does not show, for the report of a refusal.
pub(crate) fn unseen(settings: &Settings) -> impl Iterator<Item = String> {
    let bears_on_it = |given: &&Given| {
        ["Ranks and hosts", "Placement"].contains(&given.id.setting().heading) && !given.is_typed()
    };
    settings.iter().filter(bears_on_it).map(|given| {
        let (name, value) = (given.id.setting().name, crate::words::quote(&given.value));
        format!("--{name} {value} is in force, from {}", given.origin)
    })
}

fn policy<T: FromStr<Err = binding::Error>>(settings: &Settings, id: Id) -> Result<Option<T>> {
    settings.get(id).map(Given::parse).transpose()
}

fn map_by(settings: &Settings) -> Result<binding::MapBy> {
    let Some(given) = settings.get(Id::PerSocket) else {
        return Ok(policy(settings, Id::MapBy)?.unwrap_or_default());
    };
    let policy = format!("ppr:{}:package", given.read(values::count)?);
    // Modifiers, alone or on the same object, do not contradict it.
    let other = settings
        .get(Id::MapBy)
        .map(Given::text)
        .transpose()?
        .unwrap_or_default();
    let (object, modifiers) = other.split_at(other.find(':').unwrap_or(other.len()));
    if !["", "socket", "package"]
        .iter()
        .any(|same| same.eq_ignore_ascii_case(object))
    {
        return Err(given.error(format!(
            "this means --map-by {policy}; give only one of the two"
        )));
    }
    given.origin.gives(Id::MapBy, policy + modifiers).parse()
}

fn hosts<'a>(lists: impl Iterator<Item = &'a Given>) -> Result<HostList> {
    let mut hosts = HostList::default();
    for given in lists {
        hosts.extend(given.parse()?);
        if hosts.names().len() > binding::limits::HOSTS as usize {
            return Err(given.error(format!(
                "this is above the limit of {} hosts",
                binding::limits::HOSTS
            )));
        }
    }
    Ok(hosts)
}

fn hostfile(given: Option<&Given>) -> Result<HostList> {
    let Some(given) = given else {
        return Ok(HostList::default());
    };
    HostList::read(given.path()?).map_err(|why| match given.origin.place {
        Place::CommandLine => Error::usage(why.to_string()),
        _ => Error::usage(why.to_string()).and(format!("the file is named by {}", given.origin)),
    })
}

fn ranks(text: &str) -> values::Parsed<u32> {
    match text {
        "0" => Err("a job needs at least one rank; leave the count out to fill the slots".into()),
        _ => values::count(text),
    }
}

/// hydra's default is `auto`, which assigns none.
fn gpus(text: &str) -> values::Parsed<Option<u32>> {
    if text.eq_ignore_ascii_case("auto") {
        Ok(None)
    } else {
        values::count(text).map(Some)
    }
}
