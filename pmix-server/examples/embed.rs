//! A whole launcher for one host: `embed RANKS PROGRAM [ARGUMENTS]` starts a program of any MPI.

use std::error::Error;
use std::ffi::OsString;
use std::process::{Child, Command, ExitCode};
use std::sync::{Arc, mpsc};

use prun_pmix_server::{
    App, Config, Host, Namespace, Process, Server, Stage, belongs_to_enclosing_job,
};

enum Event {
    Exited(u32),
    Failed(String, u8),
}

/// The server calls its host from other threads, which must not wait.
struct Events(mpsc::Sender<Event>);

impl Host for Events {
    fn abort(&self, process: Process, code: i32, message: String) {
        let _ = self.0.send(Event::Failed(
            format!("rank {} aborted: {message}", process.rank),
            code as u8,
        ));
    }

    fn problem(&self, message: String) {
        let _ = self.0.send(Event::Failed(message, 125));
    }
}

/// Ends the ranks that are left, however the job ends.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        for rank in &mut self.0 {
            let _ = rank.kill();
            let _ = rank.wait();
        }
    }
}

fn start(server: &Server, process: Process, argv: &[OsString]) -> std::io::Result<Child> {
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]);
    for (name, _) in std::env::vars_os().filter(|(name, _)| belongs_to_enclosing_job(name)) {
        command.env_remove(name);
    }
    for variable in [
        server.node_variables(process.namespace),
        server.rank_variables(process),
    ]
    .concat()
    {
        let inherited = std::env::var_os(&variable.name).is_some()
            && !belongs_to_enclosing_job(variable.name.as_ref());
        if variable.forced || !inherited {
            command.env(variable.name, variable.value);
        }
    }
    command.spawn()
}

/// Waits for a child to exit, and leaves it for its `Child` to reap.
fn await_exit(pid: u32) {
    let mut info = std::mem::MaybeUninit::uninit();
    // SAFETY: waitid only writes `info`.
    unsafe {
        libc::waitid(
            libc::P_PID,
            pid,
            info.as_mut_ptr(),
            libc::WEXITED | libc::WNOWAIT,
        )
    };
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    // SAFETY: there is no other thread yet.
    unsafe { prun_pmix_server::prepare_process() };
    let arguments: Vec<OsString> = std::env::args_os().collect();
    let size = arguments
        .get(1)
        .and_then(|size| size.to_str()?.parse::<u32>().ok());
    let size = size
        .filter(|_| arguments.len() > 2)
        .ok_or("usage: embed RANKS PROGRAM [ARGUMENTS]")?;
    let argv = &arguments[2..];

    let (temp, shm) = (tempfile::tempdir()?, tempfile::tempdir_in("/dev/shm")?);
    let (sender, events) = mpsc::channel();
    let server = Server::start(
        Config::new(temp.path(), shm.path()),
        Arc::new(Events(sender.clone())),
    )?;
    let app = App {
        ranks: size,
        argv: argv.to_vec(),
        wdir: std::env::current_dir()?,
    };
    let on_node_0 = (0..size).map(|_| 0).collect();
    let mut job = Namespace::new(
        Namespace::unique_name()?,
        vec!["localhost".into()],
        on_node_0,
        0,
        vec![app],
    );
    job.crowded = size as usize > std::thread::available_parallelism()?.get();
    let job = server.register(job)?;

    let mut ranks = Ranks(Vec::new());
    for rank in 0..size {
        let child = start(&server, job.rank(rank), argv)?;
        let (pid, sender) = (child.id(), sender.clone());
        ranks.0.push(child);
        std::thread::spawn(move || {
            await_exit(pid);
            sender.send(Event::Exited(rank))
        });
    }
    for event in events.iter().take(size as usize) {
        let (message, code) = match event {
            Event::Failed(message, code) => (message, code),
            Event::Exited(rank) => match (
                ranks.0[rank as usize].wait()?,
                server.rank_exited(job.rank(rank)),
            ) {
                (status, _) if !status.success() => (
                    format!("rank {rank}: {status}"),
                    status.code().unwrap_or(1) as u8,
                ),
                (_, Stage::Joined) => (format!("rank {rank} left without finalising"), 1),
                _ => continue,
            },
        };
        eprintln!("embed: {message}");
        return Ok(ExitCode::from(code));
    }
    Ok(ExitCode::SUCCESS)
}
