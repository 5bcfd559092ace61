//! Passes bytes between ranks and libpmix, with back-pressure in both directions.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::event;
use mio::net::{TcpStream, UnixStream};
use mio::{Interest, Registry};

use super::watch::Watch;
use crate::loopback::{Port, Source, connection_problem, read_some, write_some};
use crate::{Error, Host};

const BUFFER_SIZE: usize = 64 << 10;
/// libpmix closes a link at once, unless its thread is stuck.
const CLOSING: Duration = Duration::from_secs(5);
/// Descriptors are given out lowest first, so one this close to the limit shows that few are left.
const FEW_DESCRIPTORS: usize = 64;

struct End<S> {
    stream: S,
    /// Read from the other end, which is not read again until this has gone.
    unsent: Vec<u8>,
}

struct Link {
    rank: End<TcpStream>,
    /// Connected once the rank has spoken, since libpmix blocks on a silent connection.
    libpmix: Option<End<UnixStream>>,
    /// Whether libpmix has sent anything, and so is past the handshake.
    answered: bool,
    watch: Watch,
}

/// Why [`Relay::pump`] stopped early.
pub(super) enum Pause {
    /// The rank asks for a collective, which libpmix learns of when the link is pumped again.
    Collective,
    /// libpmix has closed the link without a word, while descriptors were short.
    Refused,
}

pub(super) struct Relay {
    registry: Registry,
    port: Port,
    links: HashMap<usize, Link>,
    /// libpmix's ends of links whose ranks have gone, oldest first. When libpmix sees one close, it
    /// counts that rank out of every fence under way. That would break the fences of the next
    /// program in the rank's script, and after a crash, fail other ranks before the culprit is named.
    parked: VecDeque<(UnixStream, Watch)>,
    next_link: usize,
    /// The highest descriptor that a link has had.
    highest: usize,
    buffer: Vec<u8>,
}

impl Relay {
    pub(super) fn open(registry: Registry) -> Result<Self, Error> {
        let port = Port::open(&registry, Source::RelayPort.token(0))?;
        Ok(Self {
            registry,
            port,
            links: HashMap::new(),
            parked: VecDeque::new(),
            next_link: 0,
            highest: 0,
            buffer: Vec::new(),
        })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.port.address
    }

    pub(super) fn accept(&mut self, host: &dyn Host) {
        while let Some(stream) = self.port.accept(host) {
            let id = self.next_link;
            self.next_link += 1;
            self.highest = self.highest.max(stream.as_raw_fd() as usize);
            match End::new(&self.registry, id, stream) {
                Ok(rank) => drop(self.links.insert(
                    id,
                    Link {
                        rank,
                        libpmix: None,
                        answered: false,
                        watch: Watch::default(),
                    },
                )),
                Err(error) => host.problem(connection_problem(&error)),
            }
        }
    }

    /// Whether a rank has spoken on a link that still needs its connection to libpmix.
    pub(super) fn needs_libpmix(&mut self, id: usize) -> bool {
        let Some(Link {
            rank,
            libpmix: None,
            ..
        }) = self.links.get(&id)
        else {
            return false;
        };
        match rank.stream.peek(&mut [0]) {
            Ok(1..) => return true,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => drop(self.links.remove(&id)),
        }
        false
    }

    pub(super) fn attach(
        &mut self,
        id: usize,
        libpmix: std::os::unix::net::UnixStream,
    ) -> io::Result<()> {
        self.highest = self.highest.max(libpmix.as_raw_fd() as usize);
        if let Some(link) = self.links.get_mut(&id) {
            link.libpmix = Some(End::new(&self.registry, id, UnixStream::from_std(libpmix))?);
            self.buffer.resize(BUFFER_SIZE, 0);
        }
        Ok(())
    }

    /// Whether this process has been close to its limit on descriptors.
    pub(super) fn was_short_of_descriptors(&self) -> bool {
        are_few_left(self.highest)
    }

    /// Whether a rank's greeting has gone to libpmix and has no answer yet.
    pub(super) fn awaits_welcome(&self) -> bool {
        let mut links = self.links.values();
        links.any(|link| link.libpmix.is_some() && !link.answered)
    }

    pub(super) fn pump(&mut self, id: usize) -> Option<Pause> {
        let Some(Link {
            rank,
            libpmix: Some(libpmix),
            answered,
            watch,
        }) = self.links.get_mut(&id)
        else {
            return None;
        };
        let mut is_held = false;
        let copied = copy(rank, libpmix, &mut self.buffer, |bytes| {
            is_held = watch.asked(bytes);
            !is_held
        });
        if is_held {
            self.close_surplus(1);
            return Some(Pause::Collective);
        }
        let copied = copied.and_then(|_| {
            copy(libpmix, rank, &mut self.buffer, |bytes| {
                watch.told(bytes);
                true
            })
        });
        match copied {
            Some(any) => *answered |= any,
            // The rank is left waiting, since it would go on as a job of one if its link ended.
            None if !*answered && is_open(&rank.stream) && are_few_left(self.highest) => {
                return Some(Pause::Refused);
            }
            None => self.end(id),
        }
        None
    }

    /// The watch of one link, or those of all.
    pub(super) fn watches_mut(&mut self, only: Option<usize>) -> Vec<&mut Watch> {
        match only {
            Some(id) => Vec::from_iter(self.links.get_mut(&id).map(|link| &mut link.watch)),
            None => self
                .links
                .values_mut()
                .map(|link| &mut link.watch)
                .collect(),
        }
    }

    fn end(&mut self, id: usize) {
        if let Some(Link {
            libpmix: Some(End { mut stream, .. }),
            answered: true,
            watch,
            ..
        }) = self.links.remove(&id)
        {
            let _ = self.registry.deregister(&mut stream);
            self.parked.push_back((stream, watch));
            self.close_surplus(0);
        }
    }

    /// Closes the oldest parked links, unless libpmix has a collective under way that this would
    /// break. `held` requests for collectives have not reached it yet.
    fn close_surplus(&mut self, held: usize) {
        // Each takes two descriptors, and together they may have a quarter of all.
        let surplus = self.parked.len().saturating_sub(descriptor_limit() / 8);
        let awaited = self.watches().map(|watch| watch.awaited.len());
        if surplus > 0 && awaited.sum::<usize>() == held {
            self.parked
                .drain(..surplus)
                .for_each(|(stream, _)| hang_up(stream.into()));
        }
    }

    pub(super) fn watches(&self) -> impl Iterator<Item = &Watch> {
        self.links.values().map(|link| &link.watch)
    }

    /// Every client that libpmix takes for connected.
    pub(super) fn clients(&self) -> impl Iterator<Item = &Watch> {
        self.watches()
            .chain(self.parked.iter().map(|(_, watch)| watch))
    }

    /// Cuts these clients off, and gives libpmix's end of the newest one's link.
    pub(super) fn take_last(
        &mut self,
        is_chosen: impl Fn(&Watch) -> bool,
    ) -> Option<std::os::unix::net::UnixStream> {
        let open = self.links.iter().filter(|(_, link)| is_chosen(&link.watch));
        let open: Vec<_> = open.map(|(&id, _)| id).collect();
        open.into_iter().for_each(|id| self.end(id));
        let last = self
            .parked
            .iter()
            .rposition(|(_, watch)| is_chosen(watch))?;
        self.parked.remove(last).map(|(stream, _)| stream.into())
    }

    pub(super) fn close_links(&mut self) {
        self.links.clear();
        self.parked.clear();
    }
}

impl<S: event::Source> End<S> {
    fn new(registry: &Registry, id: usize, mut stream: S) -> io::Result<Self> {
        registry.register(
            &mut stream,
            Source::RelayLink.token(id),
            Interest::READABLE | Interest::WRITABLE,
        )?;
        Ok(Self {
            stream,
            unsent: Vec::new(),
        })
    }
}

/// Ends a link, and waits until libpmix has seen that.
pub(super) fn hang_up(mut link: std::os::unix::net::UnixStream) {
    let mut wait = || {
        link.shutdown(Shutdown::Write)?;
        link.set_nonblocking(false)?;
        link.set_read_timeout(Some(CLOSING))?;
        io::copy(&mut link, &mut io::sink())
    };
    let _ = wait();
}

fn is_open(stream: &TcpStream) -> bool {
    stream.peek(&mut [0]).map_or_else(
        |error| error.kind() == io::ErrorKind::WouldBlock,
        |count| count > 0,
    )
}

fn are_few_left(highest: usize) -> bool {
    highest + FEW_DESCRIPTORS >= descriptor_limit()
}

fn descriptor_limit() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_OPEN_MAX) as usize }
}

/// Copies until `from` is empty, `to` is full or `may_pass` holds bytes back, and says whether it read anything.
/// `None` once either has gone.
fn copy(
    from: &mut End<impl Read>,
    to: &mut End<impl Write>,
    buffer: &mut [u8],
    mut may_pass: impl FnMut(&mut [u8]) -> bool,
) -> Option<bool> {
    let sent = write_some(&mut to.stream, &to.unsent).ok()?;
    to.unsent.drain(..sent);
    let mut any = false;
    while to.unsent.is_empty() {
        let length = read_some(&mut from.stream, buffer)?.len();
        let bytes = &mut buffer[..length];
        if bytes.is_empty() {
            break;
        }
        any = true;
        let sent = match may_pass(bytes) {
            true => write_some(&mut to.stream, bytes).ok()?,
            false => 0,
        };
        to.unsent = bytes[sent..].to_vec();
    }
    Some(any)
}
