//! Starting a pool. A job's root calls the roll, so hosts that fail are reported as in any job.

use std::sync::Arc;
use std::time::Instant;

use nix::sys::signal::{SigSet, SigmaskHow};
use prun_binding::Request;

use super::master::PARTING;
use super::messages::{FromFounder, ToFounder};
use super::{Pool, PoolOptions, PoolStatus, Route};
use crate::agent::{AGENT_FLAG, Mode};
use crate::remote::Connection;
use crate::root::{Action, Root};
use crate::spec::{Goal, Spec};
use crate::sys::poll::Wait;
use crate::sys::spawn::{Role, c_environment};
use crate::wire::link::READ_SIZE;
use crate::wire::{PROTOCOL, Up};
use crate::{Event, Failure, Job, Program, sys};

impl Pool {
    /// Starts the pool, and returns once every host is up. The pool outlives this process.
    pub fn start(&self, options: &PoolOptions) -> Result<PoolStatus, Failure> {
        let spec = Spec::resolve(&filling_job(options), Goal::Plan)?;
        // A thread that takes no SIGPIPE.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || self.found(spec));
            let _ = mask.and_then(|mask| mask.thread_set_mask());
            let result = thread.ok().and_then(|thread| thread.join().ok());
            result.unwrap_or_else(|| Err(Failure::host("cannot start a thread")))
        })?;
        self.status()
    }

    fn found(&self, spec: Spec) -> Result<(), Failure> {
        let cannot = |error| self.failure(format!("cannot start: {}", sys::reason(&error)));
        let agent = spec.agent().map_err(cannot)?;
        let environment = c_environment(&spec.environment);
        let args = [AGENT_FLAG, PROTOCOL, Mode::POOL].map(Into::into);
        let mut master = Connection::start(&agent, &args, &environment, Role::Keeper, None)
            .map_err(|error| {
                let (agent, reason) = (agent.display(), sys::reason(&error));
                self.failure(format!("cannot start {agent}: {reason}"))
            })?;
        // It forks, so that the master is no child of ours.
        let _ = nix::sys::wait::waitpid(master.pid, None);

        let mut start = spec.start(agent);
        let settings = Arc::make_mut(&mut start.settings);
        (settings.devices, settings.interfaces) = (true, true);
        settings.remote.route = Route::Daemons;
        master.link.send(&FromFounder::Found {
            name: self.name.clone(),
            start: start.clone(),
            names: spec.hosts().iter().map(|host| host.name.clone()).collect(),
            in_slurm: spec.in_slurm,
        });
        let result = self.call_roll(Root::new(Instant::now(), spec, start), &mut master);
        if result.is_err() {
            await_end(&mut master);
        }
        result
    }

    fn call_roll(&self, mut root: Root, master: &mut Connection) -> Result<(), Failure> {
        let (mut buffer, mut opening) = (vec![0; READ_SIZE], false);
        loop {
            // The master has deadlines of its own for the hosts.
            root.handle_heard();
            while let Some(action) = root.poll(Instant::now()).filter(|_| !opening) {
                match action {
                    Action::Event(Event::Placed(plan)) => {
                        let slots = plan.placement().hosts.iter().map(|host| host.slots);
                        master.link.send(&FromFounder::Open(slots.collect()));
                        opening = true;
                    }
                    Action::HangUp => {
                        let failure = root.conclude(Instant::now()).1.failure;
                        return Err(failure.unwrap_or_else(|| self.failure("did not start")));
                    }
                    _ => {}
                }
            }
            master.link.flush();
            let mut wait = Wait::new();
            master.watch(&mut wait, ());
            wait.until(Some(root.deadline()));
            wait.run().for_each(drop);
            master.read_stderr();
            let Ok(bytes) = master.link.read(&mut buffer) else {
                let said = master.said().unwrap_or("its master was killed".into());
                return Err(self.failure(format!("did not start: {said}")));
            };
            for message in master.link.decode(bytes) {
                match message {
                    Ok(ToFounder::News(news)) => root.handle_up(Instant::now(), Up::News(news)),
                    Ok(ToFounder::Opened) => return Ok(()),
                    Ok(ToFounder::Refused(what)) => return Err(self.failure(what)),
                    Err(error) => return Err(self.failure(format!("did not start: {error}"))),
                }
            }
        }
    }
}

/// A job that would fill the pool's slots.
fn filling_job(options: &PoolOptions) -> Job {
    let mut request = Request::default();
    request.no_local = options.no_local;
    // In a hostfile, a bare name has a slot for each core.
    (request.hosts, request.hostfile) = match options.hostfile.is_empty() {
        true => (options.hostfile.clone(), options.hosts.clone()),
        false => (options.hosts.clone(), options.hostfile.clone()),
    };
    let mut job = Job::new(vec![Program::new("true")], request);
    job.ignore_allocation = options.ignore_allocation;
    job.remote = options.remote.clone();
    job.agent = options.agent.clone();
    job
}

/// Gives a pool up. The master's keeper holds the link open until nothing is left.
fn await_end(master: &mut Connection) {
    master.link.hang_up();
    let deadline = Instant::now() + PARTING;
    while Instant::now() < deadline && master.link.read(&mut [0; 4096]).is_ok() {
        let mut wait = Wait::new();
        master.link.watch(&mut wait, ());
        wait.until(Some(deadline));
        wait.run().for_each(drop);
    }
}
