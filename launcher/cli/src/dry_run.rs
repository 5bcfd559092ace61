//! `--dry-run`, which prints where each rank would run and what it would be given.

use crate::error::{Error, Result};
use crate::output::{BlockingWriter, print};
use crate::quoting::{self, quote};
use crate::report::Reports;
use prun::binding::text::counted;
use prun::binding::{Binding, Placement};
use prun::{Job, Plan, Stream};
use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

/// The text lists every rank of a job up to this size, and of any job if prun is verbose.
const MAX_LISTED: usize = 512;
/// The text lists this many ranks of a larger job, and the drawing shows the rest.
const SAMPLE_RANKS: usize = 32;

/// Prints the drawing and the ranks' environments.
pub(crate) fn print_text(job: &Job, plan: &Plan, reports: &Reports, verbose: bool) -> Result<()> {
    let drawing = reports.placement(plan.placement(), true, &io::stdout());
    print(Stream::Stdout, drawing)?;
    to_stdout(|out| text(out, job, plan, verbose))
}

/// Prints the JSON. Reports that were also asked for go to stderr.
pub(crate) fn print_json(job: &Job, plan: &Plan, reports: &Reports) -> Result<()> {
    let others = reports.placement(plan.placement(), reports.map, &io::stderr());
    print(Stream::Stderr, others)?;
    to_stdout(|out| json(out, job, plan.placement()))
}

type Stdout = BufWriter<BlockingWriter<io::Stdout>>;

fn to_stdout(write: impl FnOnce(&mut Stdout) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, BlockingWriter(io::stdout()));
    let written = write(&mut out).and_then(|()| out.flush());
    written.map_err(|error| Error::writing("stdout", &error))
}

fn command(program: &prun::Program) -> impl Iterator<Item = &OsStr> {
    std::iter::once(program.path.as_os_str()).chain(program.args.iter().map(OsString::as_os_str))
}

fn text(out: &mut impl Write, job: &Job, plan: &Plan, verbose: bool) -> io::Result<()> {
    let placement = plan.placement();
    let ranks = placement.ranks.len();
    let lists_all = verbose || ranks <= MAX_LISTED;
    let listed = if lists_all { ranks } else { SAMPLE_RANKS };
    let common = plan.common_environment();
    let mut own_of = plan.own_environments(&common);
    // The job's variables that some rank overrides are listed for each rank, unless all agree.
    let mut overridden = BTreeMap::new();
    for (name, _) in (0..listed as u32).flat_map(&mut own_of) {
        overridden.extend(common.get(&name).map(|value| (name, value.clone())));
    }
    let mut environment = |rank: usize| {
        let mut all = overridden.clone();
        all.extend(own_of(rank as u32));
        all
    };
    let mut shared = environment(0);
    for own in (1..listed).map(&mut environment) {
        shared.retain(|name, value| own.get(name) == Some(value));
    }
    for (name, value) in &common {
        if !overridden.contains_key(name) {
            shared.insert(name.clone(), value.clone());
        }
    }
    let assignment =
        |(name, value): (&OsString, &OsString)| format!("{}={}", quote(name), quote(value));

    let heading = "In addition to the forwarded variables, each rank below gets";
    writeln!(out, "\n{heading}")?;
    for variable in &shared {
        writeln!(out, "  {}", assignment(variable))?;
    }
    let mut app = None;
    for (rank, placed) in placement.ranks.iter().enumerate().take(listed) {
        if app.replace(placed.app) != Some(placed.app) {
            let command = quoting::join(command(&job.programs[placed.app as usize]));
            writeln!(out, "\nProgram {}: {command}", placed.app)?;
            let (reasons, variables) = plan.skipped_probes(placed.app as usize);
            for line in reasons.into_iter().chain(variables.iter().map(assignment)) {
                writeln!(out, "  {line}")?;
            }
        }
        let mut line = placement.describe_binding(rank, placed.binding.cpus.as_ref());
        if let Some(memory) = &placed.binding.memory {
            line += &format!(", memory {memory}");
        }
        writeln!(out, "{line}")?;
        let mut own = environment(rank);
        own.retain(|name, _| !shared.contains_key(name));
        if !own.is_empty() {
            let assignments: Vec<_> = own.iter().map(assignment).collect();
            writeln!(out, "  {}", assignments.join(" "))?;
        }
    }
    if listed < ranks {
        let rest = counted(ranks - listed, "more rank");
        writeln!(out, "and {rest} (-v lists all)")?;
    }
    Ok(())
}

/// Writes a JSON string. Bytes that are not UTF-8 become U+FFFD.
fn string(text: impl AsRef<OsStr>) -> String {
    serde_json::Value::from(text.as_ref().to_string_lossy()).to_string()
}

/// Writes a JSON object, in which the last value of a name counts.
fn object<'a, T: AsRef<OsStr> + 'a>(pairs: impl Iterator<Item = &'a (T, T)>) -> String {
    let text = |part: &T| part.as_ref().to_string_lossy().into_owned();
    serde_json::Value::from_iter(pairs.map(|(name, value)| (text(name), text(value)))).to_string()
}

fn binding_fields(binding: &Binding) -> String {
    let cpus = (binding.cpus.as_ref()).map_or("null".into(), |cpus| format!("\"{cpus}\""));
    let mut fields = format!(r#""cpus":{cpus}"#);
    if let Some(memory) = &binding.memory {
        fields += &format!(r#","memory":"{memory}""#);
    }
    if !binding.variables.is_empty() {
        fields += &format!(r#","env":{}"#, object(binding.variables.iter()));
    }
    fields
}

/// Streams a rank a line, since a document of a million ranks would not fit in memory as values.
fn json(out: &mut impl Write, job: &Job, placement: &Placement) -> io::Result<()> {
    let hosts = Vec::from_iter(placement.hosts.iter().map(|it| string(&it.host.name)));
    // Ranks in equal places share their binding, so few are ever formatted.
    let mut formatted: HashMap<*const Binding, String> = HashMap::new();
    let comma = |index| if index == 0 { "\n" } else { ",\n" };

    out.write_all(br#"{"schema":1,"ranks":["#)?;
    for (rank, placed) in placement.ranks.iter().enumerate() {
        if formatted.len() > 65_536 {
            formatted.clear();
        }
        let binding = formatted
            .entry(Arc::as_ptr(&placed.binding))
            .or_insert_with(|| binding_fields(&placed.binding));
        let (app, host, local) = (placed.app, &hosts[placed.host as usize], placed.local_rank);
        write!(
            out,
            r#"{}{{"rank":{rank},"app":{app},"host":{host},"local_rank":{local},{binding}}}"#,
            comma(rank)
        )?;
    }
    out.write_all(b"\n],\"hosts\":[")?;
    for (index, (placed, name)) in placement.hosts.iter().zip(&hosts).enumerate() {
        let (slots, ranks) = (placed.slots, placed.ranks.len());
        write!(
            out,
            r#"{}{{"name":{name},"slots":{slots},"ranks":{ranks}}}"#,
            comma(index)
        )?;
    }
    out.write_all(b"\n],\"apps\":[")?;
    // An app file may repeat a variable of the whole job on each of its lines.
    let common: BTreeMap<_, _> = job.environment.set.iter().cloned().collect();
    let common = Vec::from_iter(common);
    for (index, program) in job.programs.iter().enumerate() {
        let argv = command(program).map(string).collect::<Vec<_>>().join(",");
        let env = object(common.iter().chain(&program.environment.set));
        write!(out, r#"{}{{"argv":[{argv}],"env":{env}}}"#, comma(index))?;
    }
    let notes: Vec<_> = placement.notes.iter().map(string).collect();
    writeln!(out, "\n],\"notes\":[{}]}}", notes.join(","))
}
