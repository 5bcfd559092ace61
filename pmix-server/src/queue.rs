//! Carries commands to the server's thread.

use std::sync::{Arc, mpsc};

use crate::Reply;

/// The sending end of the queue. It does not keep the server alive.
pub(crate) struct Sender<T>(Arc<dyn Fn(T) + Send + Sync>);

/// Makes a queue that calls `waker` for each command.
pub(crate) fn new<T: Send + 'static>(waker: &Arc<mio::Waker>) -> (Sender<T>, mpsc::Receiver<T>) {
    let (sender, receiver) = mpsc::channel();
    let waker = Arc::downgrade(waker);
    let post = move |command| {
        if let (Ok(()), Some(waker)) = (sender.send(command), waker.upgrade()) {
            // Writing to an open eventfd does not fail.
            let _ = waker.wake();
        }
    };
    (Sender(Arc::new(post)), receiver)
}

impl<T: 'static> Sender<T> {
    /// Hands `command` to the server's thread, or drops it if that has stopped.
    pub(crate) fn post(&self, command: T) {
        (self.0)(command)
    }

    /// Returns a sender for one kind of command. All kinds share the queue, and so keep their order.
    pub(crate) fn map<U: 'static>(&self, wrap: fn(U) -> T) -> Sender<U> {
        let post = self.0.clone();
        Sender(Arc::new(move |command| post(wrap(command))))
    }

    /// Returns a reply whose answer is posted as a command.
    pub(crate) fn reply<A>(&self, wrap: impl FnOnce(Option<A>) -> T + Send + 'static) -> Reply<A> {
        let post = self.0.clone();
        Reply::new(move |answer| post(wrap(answer)))
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
