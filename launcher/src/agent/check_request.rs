//! Answers the doctor's questions about this host.

use std::net::TcpListener;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::SystemTime;

use super::host_check::Agent;
use super::rank_launch::NodeContext;
use crate::sys;
use crate::wire::host_check::{Answer, CHECK_TIMEOUT, CheckRequest, Facts, Question, Stuck};

/// The port stays open until the agent ends. The kernel answers the one call, and nothing is read.
static PORT: OnceLock<TcpListener> = OnceLock::new();

pub(super) fn answer(context: &NodeContext, question: Question) -> Answer {
    match question {
        Question::Time => Answer::Time(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
        Question::Listen(addresses) => {
            let own = addresses.get(&context.node);
            let bound = own.and_then(|&ip| TcpListener::bind((ip, 0)).ok());
            let address = bound.and_then(|port| PORT.get_or_init(|| port).local_addr().ok());
            Answer::Listening(address.map(|address| address.port()))
        }
        Question::Facts(request) => Answer::Facts(gather_in_time(context, request)),
    }
}

/// A file system or a name server that hangs holds only the thread, and is named.
fn gather_in_time(context: &NodeContext, request: Arc<CheckRequest>) -> Result<Box<Facts>, Stuck> {
    let agent = Agent {
        node: context.node,
        environment: context.environment.clone(),
        prefix: context.prefix.clone(),
        open_files: context.open_files,
    };
    let (steps, taken) = mpsc::channel();
    let (sender, facts) = mpsc::channel();
    let gather = move || {
        let facts = agent.gather(&request, &|step| steps.send(step).unwrap_or(()));
        let _ = sender.send(Box::new(facts));
    };
    let started = thread::Builder::new().spawn(gather);
    started.map_err(|error| Stuck(format!("starting a thread ({})", sys::reason(&error))))?;
    (facts.recv_timeout(CHECK_TIMEOUT))
        .map_err(|_| Stuck(taken.try_iter().last().unwrap_or_default().into()))
}
