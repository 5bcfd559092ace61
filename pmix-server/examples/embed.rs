//! A whole launcher for one host: `embed RANKS PROGRAM [ARGUMENTS]` places and binds the ranks of a
//! program of any MPI with `prun-binding`, and wires them up with `prun-pmix-server`.

use std::ffi::OsString;
use std::process::{Child, Command};
use std::sync::{Arc, mpsc};
use std::{env, time::Duration};

use nix::sched::{CpuSet, sched_setaffinity};
use prun_binding::{Hardware, Placement, Program, Rank, Request};
use prun_pmix_server::{self as pmix, App, Config, Host, Namespace, Process, Server, Stage};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The server calls its host from other threads, which must not wait.
struct Failures(mpsc::Sender<String>);

impl Host for Failures {
    fn abort(&self, process: Process, code: i32, _: String) {
        self.problem(format!("rank {} aborted with code {code}", process.rank));
    }

    fn problem(&self, message: String) {
        let _ = self.0.send(message);
    }
}

/// A rank that is ended however the job ends.
struct Started(Process, Child);

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.1.kill().and_then(|()| self.1.wait());
    }
}

fn describe(placement: &Placement, argv: &[OsString]) -> Result<Namespace> {
    let (ranks, wdir) = (placement.ranks.len() as u32, env::current_dir()?);
    let (argv, hosts) = (argv.to_vec(), [placement.hosts[0].host.name.clone()]);
    let apps = vec![App { ranks, argv, wdir }];
    let nodes = placement.ranks.iter().map(|rank| rank.host).collect();
    let mut job = Namespace::new(Namespace::unique_name()?, hosts, nodes, 0, apps);
    let cpus = |rank: &Rank| rank.binding.cpus.as_ref().map(ToString::to_string);
    job.cpus = placement.ranks.iter().map(cpus).collect();
    job.oversubscribed = placement.hosts[0].crowded;
    Ok(job)
}

fn start(server: &Server, process: Process, rank: &Rank, argv: &[OsString]) -> Result<Started> {
    // A child inherits the CPUs of the thread that starts it.
    if let Some(cpus) = &rank.binding.cpus {
        let mut mask = CpuSet::new();
        cpus.iter().try_for_each(|cpu| mask.set(cpu as usize))?;
        sched_setaffinity(nix::unistd::Pid::from_raw(0), &mask)?;
    }
    let shared = server.node_variables(process.namespace);
    let variables = [shared, server.rank_variables(process)].concat();
    let (forced, defaults) = variables.into_iter().partition(|it| it.forced);
    let pairs = |all: Vec<pmix::Variable>| all.into_iter().map(|it| (it.name, it.value));
    let inherited = env::vars_os().filter(|(name, _)| !pmix::belongs_to_enclosing_job(name));
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).env_clear().envs(pairs(defaults));
    command.envs(inherited).envs(pairs(forced));
    Ok(Started(process, command.spawn()?))
}

fn main() -> Result<()> {
    // SAFETY: there is no other thread yet.
    unsafe { pmix::prepare_process() };
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    let Some((size, argv @ [_, ..])) = arguments.split_first() else {
        return Err("usage: embed RANKS PROGRAM [ARGUMENTS]".into());
    };
    let mut request = Request::default();
    request.programs = vec![Program::with_count(size.to_string_lossy().parse()?)];
    let hardware = Hardware::discover(false)?;
    let placement = request.plan()?.place(&[hardware.inventory()?])?;

    let (temp, shm) = (tempfile::tempdir()?, tempfile::tempdir_in("/dev/shm")?);
    let (sender, failures) = mpsc::channel();
    let config = Config::new(temp.path(), shm.path());
    let server = Server::start(config, Arc::new(Failures(sender)))?;
    let job = server.register(describe(&placement, argv)?)?;
    let mut running = Vec::new();
    for (number, rank) in (0..).zip(&placement.ranks) {
        running.push(start(&server, job.rank(number), rank, argv)?);
    }
    while !running.is_empty() {
        if let Ok(failure) = failures.recv_timeout(Duration::from_millis(10)) {
            return Err(failure.into());
        }
        let has_ended = |rank: &mut Started| !matches!(rank.1.try_wait(), Ok(None));
        for mut ended in running.extract_if(.., has_ended) {
            let (rank, status) = (ended.0.rank, ended.1.wait()?);
            match server.rank_exited(ended.0) {
                _ if !status.success() => return Err(format!("rank {rank}: {status}").into()),
                Stage::Joined => return Err(format!("rank {rank} did not finalise").into()),
                _ => {}
            }
        }
    }
    Ok(())
}
