//! What launchers say to the coordinator, what it answers, and the link that carries both.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::TorchShare;
use crate::relay::heartbeat::{Heartbeat, Silence};
use crate::wire::link::Link;

/// No message is longer, so a stranger can make neither end hold more than this.
pub(super) const MOST_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ToCoordinator {
    Join(Join),
    /// All of the sender's ranks of this round are gone.
    Ended(End),
    /// The sender exits, and has no ranks left.
    Leave,
    Ping,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Join {
    pub(super) version: String,
    pub(super) id: String,
    pub(super) nodes: (u32, u32),
    pub(super) node_rank: Option<u32>,
    pub(super) role: String,
    pub(super) host: String,
    pub(super) ranks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum End {
    Succeeded,
    /// The local rank is named if one was the cause.
    Failed {
        rank: Option<u32>,
        status: u8,
    },
    /// The launcher has ended its ranks because it was told to.
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ToMember {
    Refused(String),
    Welcome,
    Note(String),
    Start(Round),
    Stop,
    /// A further round will follow, for this reason.
    Again(String),
    Over(Option<Fault>),
    Ping,
}

/// Why a round has failed, with the exit status for that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Fault {
    pub(super) status: u8,
    pub(super) text: String,
}

/// One run of the whole job, as one of its nodes sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Round {
    /// The node's place in it.
    pub share: TorchShare,
    /// How many runs have failed before it.
    pub restarts: u32,
    /// How many may.
    pub max_restarts: u32,
    /// Where PyTorch's store is, if not at the endpoint's host.
    pub master_addr: Option<String>,
    /// The store's port.
    pub master_port: u16,
}

/// Makes a peer's text one short line that is harmless to a terminal.
pub(super) fn harmless(text: &str) -> String {
    crate::text::last_lines(text.as_bytes(), 1).concat()
}

/// A link whose other end may be anybody.
pub(super) struct Peer {
    pub(super) link: Link,
    silence: Silence,
    /// The bytes that have come since the last whole message.
    pending: usize,
}

impl Peer {
    pub(super) fn new(link: Link) -> Self {
        Self {
            link,
            silence: Silence::default(),
            pending: 0,
        }
    }

    /// Gives the messages that have come, or an error if the link is of no more use.
    pub(super) fn receive<M: DeserializeOwned>(&mut self) -> io::Result<Vec<M>> {
        let mut buffer = [0; MOST_BYTES];
        let bytes = self.link.read(&mut buffer)?;
        if !bytes.is_empty() {
            self.silence.heard();
        }
        let messages: Result<Vec<M>, _> = self.link.decode(bytes).into_iter().collect();
        let messages = messages.map_err(|_| io::ErrorKind::InvalidData)?;
        self.pending = if messages.is_empty() {
            self.pending + bytes.len()
        } else {
            0
        };
        match self.pending > MOST_BYTES {
            true => Err(io::ErrorKind::InvalidData.into()),
            false => Ok(messages),
        }
    }

    /// Counts a tick and sends a heartbeat. Says whether the other end is still taken for alive,
    /// which a suspended one is as long as its kernel answers.
    pub(super) fn tick(&mut self, heartbeat: &Heartbeat, ping: &impl Serialize) -> bool {
        if self.link.is_acknowledged() {
            self.silence.acknowledged();
        }
        self.silence.count(heartbeat);
        if !self.link.has_backlog() {
            self.link.send(ping);
        }
        !self.silence.is_too_long(heartbeat)
    }
}
