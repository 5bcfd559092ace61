//! A thread for the calls that a slow file system can hold up, such as `exec`.
//!
//! The agent's own thread meanwhile goes on with heartbeats, output and signals. The kernel kills a
//! rank when the thread that started it ends, so this one lives as long as its [`Worker`].

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use nix::sys::eventfd::{EfdFlags, EventFd};

type Task<T> = Box<dyn FnOnce(&dyn Fn(T)) + Send>;

/// Runs tasks in order. Each may give any number of results of type `T`.
pub(super) struct Worker<T> {
    tasks: Sender<Task<T>>,
    results: Receiver<T>,
    ready: Arc<EventFd>,
}

impl<T: Send + 'static> Worker<T> {
    pub(super) fn start() -> io::Result<Self> {
        let ready = Arc::new(EventFd::from_flags(
            EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC,
        )?);
        let ((tasks, queue), (sender, results)) = (mpsc::channel::<Task<T>>(), mpsc::channel());
        let wake = ready.clone();
        let give = move |result| {
            let _ = sender.send(result);
            let _ = wake.write(1);
        };
        std::thread::Builder::new().spawn(move || queue.iter().for_each(|task| task(&give)))?;
        Ok(Self {
            tasks,
            results,
            ready,
        })
    }

    pub(super) fn run(&self, task: impl FnOnce(&dyn Fn(T)) + Send + 'static) {
        let _ = self.tasks.send(Box::new(task));
    }

    /// This is readable when a result has come since the last [`clear_readiness`](Self::clear_readiness).
    pub(super) fn readiness(&self) -> impl AsFd {
        self.ready.as_fd()
    }

    pub(super) fn clear_readiness(&self) {
        let _ = self.ready.read();
    }

    pub(super) fn poll(&self) -> Option<T> {
        self.results.try_recv().ok()
    }
}
