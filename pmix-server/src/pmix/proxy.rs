//! Passes bytes between ranks and libpmix, with back-pressure in both directions.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream as StdStream;
use std::sync::Arc;
use std::time::Duration;

use mio::event;
use mio::net::{TcpStream, UnixStream};
use mio::{Interest, Registry};

use super::shortcuts::repeated_gets::RepeatedGets;
use super::shortcuts::request_parser::{MAX_HANDSHAKE, RequestParser, names_format};
use crate::loopback::{Port, TokenKind, connection_problem, is_open, read_some, write_some};
use crate::{Error, Host};

const BUFFER_SIZE: usize = 64 << 10;
/// libpmix closes a link at once, unless its thread is stuck.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// Descriptors are given out lowest first, so one this close to the limit shows that few are left.
const FEW_DESCRIPTORS: usize = 64;

struct End<S> {
    stream: S,
    /// Bytes from the other end, which is not read again until they have been sent.
    unsent: Vec<u8>,
}

struct Link {
    rank: End<TcpStream>,
    /// libpmix's end. It is connected once the rank has spoken, since silence blocks libpmix.
    libpmix: Option<End<UnixStream>>,
    /// Whether libpmix has sent anything, and so is past the handshake.
    answered: bool,
    parser: RequestParser,
    /// Only a client of PMIx 3 has this.
    gets: Option<RepeatedGets>,
}

impl Link {
    fn new(rank: End<TcpStream>) -> Self {
        Self {
            rank,
            libpmix: None,
            answered: false,
            parser: RequestParser::default(),
            gets: None,
        }
    }
}

/// Says why [`Proxy::handle_ready`] stopped early.
pub(crate) enum Pause {
    /// The rank asks for a collective, which reaches libpmix when the link is next handled.
    Collective,
    /// libpmix has closed the link without an answer while descriptors were short.
    Refused,
}

pub(crate) struct Proxy {
    registry: Arc<Registry>,
    port: Port,
    links: HashMap<usize, Link>,
    /// libpmix's ends of links whose ranks have gone, oldest first. When libpmix sees one close, it
    /// counts that rank out of every fence under way. That would break the fences of the next program
    /// in the rank's script, and after a crash, fail other ranks before the cause is named.
    kept_open: VecDeque<(UnixStream, RequestParser)>,
    /// Whether this libpmix's requests are parsed. If not, no link is kept open for it either.
    pub(crate) parses: bool,
    next_link: usize,
    /// The highest descriptor that a link has had.
    highest: usize,
    buffer: Vec<u8>,
}

impl Proxy {
    pub(crate) fn open(registry: Arc<Registry>) -> Result<Self, Error> {
        let port = Port::open(&registry, TokenKind::ProxyPort.token(0))?;
        Ok(Self {
            registry,
            port,
            links: HashMap::new(),
            kept_open: VecDeque::new(),
            parses: false,
            next_link: 0,
            highest: 0,
            buffer: Vec::new(),
        })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.port.address
    }

    pub(crate) fn accept(&mut self, host: &dyn Host) {
        while let Some(stream) = self.port.accept(host) {
            if let Err(error) = self.add_link(stream) {
                host.problem(connection_problem(&error));
            }
        }
    }

    /// Takes a connection that is known to be this user's.
    pub(crate) fn add_link(&mut self, stream: TcpStream) -> io::Result<()> {
        let id = self.next_link;
        self.next_link += 1;
        self.highest = self.highest.max(stream.as_raw_fd() as usize);
        let rank = End::new(&self.registry, id, stream)?;
        self.links.insert(id, Link::new(rank));
        Ok(())
    }

    /// Returns whether a rank has spoken on a link that still needs its connection to libpmix.
    pub(crate) fn needs_libpmix(&mut self, id: usize) -> bool {
        let Some(link) = self.links.get(&id).filter(|link| link.libpmix.is_none()) else {
            return false;
        };
        match link.rank.stream.peek(&mut [0]) {
            Ok(1..) => return true,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => drop(self.links.remove(&id)),
        }
        false
    }

    /// Returns whether the handshake that waits on a link names this format for its messages.
    pub(crate) fn will_speak(&self, id: usize, format: &str) -> bool {
        let mut bytes = [0; MAX_HANDSHAKE];
        let link = self.links.get(&id);
        let length = link.and_then(|link| link.rank.stream.peek(&mut bytes).ok());
        length.is_some_and(|length| names_format(&bytes[..length], format))
    }

    pub(crate) fn attach(&mut self, id: usize, libpmix: StdStream) -> io::Result<()> {
        self.highest = self.highest.max(libpmix.as_raw_fd() as usize);
        if let Some(link) = self.links.get_mut(&id) {
            link.libpmix = Some(End::new(&self.registry, id, UnixStream::from_std(libpmix))?);
            self.buffer.resize(BUFFER_SIZE, 0);
        }
        Ok(())
    }

    /// Returns whether this process has been close to its limit on descriptors.
    pub(crate) fn was_short_of_descriptors(&self) -> bool {
        are_few_left(self.highest)
    }

    /// Returns whether a rank's handshake has gone to libpmix and has no answer yet.
    pub(crate) fn awaits_handshake(&self) -> bool {
        let mut links = self.links.values();
        links.any(|link| link.libpmix.is_some() && !link.answered)
    }

    pub(crate) fn handle_ready(&mut self, id: usize) -> Option<Pause> {
        let link = self.links.get_mut(&id)?;
        let (rank, libpmix) = (&mut link.rank, link.libpmix.as_mut()?);
        let (answered, parser, gets) = (&mut link.answered, &mut link.parser, &mut link.gets);
        let mut is_held = false;
        let copied = copy(rank, libpmix, &mut self.buffer, |bytes| {
            is_held = self.parses && parser.handle_request(bytes);
            if let Some(gets) = gets {
                gets.handle_request(bytes);
            } else if !*answered && parser.speaks("v3") {
                *gets = Some(RepeatedGets::default());
            }
            if is_held { Pass::Later } else { Pass::Now }
        });
        if is_held || copied == Some(true) {
            acknowledge_now(&rank.stream);
        }
        if is_held {
            self.close_surplus(1);
            return Some(Pause::Collective);
        }
        let copied = copied.and_then(|_| {
            copy(libpmix, rank, &mut self.buffer, |bytes| {
                parser.handle_response(bytes);
                let rewritten = gets.as_mut().map(|gets| gets.handle_response(bytes));
                rewritten.map_or(Pass::Now, Pass::Instead)
            })
        });
        if let Some(gets) = gets {
            libpmix.unsent.extend(gets.take_repeats());
            // A link that has failed ends when it is next handled.
            let _ = libpmix.flush();
        }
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

    /// Returns the parser of one link, or those of all.
    pub(crate) fn parsers_mut(&mut self, only: Option<usize>) -> Vec<&mut RequestParser> {
        let links = match only {
            Some(id) => Vec::from_iter(self.links.get_mut(&id)),
            None => self.links.values_mut().collect(),
        };
        links.into_iter().map(|link| &mut link.parser).collect()
    }

    fn end(&mut self, id: usize) {
        if let Some(link) = self.links.remove(&id)
            && let Some(End { mut stream, .. }) = link.libpmix
            && link.answered
            && self.parses
        {
            let _ = self.registry.deregister(&mut stream);
            self.kept_open.push_back((stream, link.parser));
            self.close_surplus(0);
        }
    }

    /// Closes the oldest links that were kept open, unless libpmix has a collective under way that
    /// this would break. `held` requests for collectives have not reached it yet.
    fn close_surplus(&mut self, held: usize) {
        // Each link takes two descriptors, and together they may have a quarter of all.
        let surplus = self.kept_open.len().saturating_sub(descriptor_limit() / 8);
        let pending = self.parsers().map(|parser| parser.pending.len());
        if surplus > 0 && pending.sum::<usize>() == held {
            self.kept_open
                .drain(..surplus)
                .for_each(|(stream, _)| close_and_wait(stream.into()));
        }
    }

    pub(crate) fn parsers(&self) -> impl Iterator<Item = &RequestParser> {
        self.links.values().map(|link| &link.parser)
    }

    /// Returns the clients whose rank has not closed its end.
    pub(crate) fn live_clients(&self) -> impl Iterator<Item = &RequestParser> {
        let links = self.links.values();
        let live = links.filter(|link| is_open(&link.rank.stream));
        live.map(|link| &link.parser)
    }

    /// Returns every client that libpmix takes for connected.
    pub(crate) fn clients(&self) -> impl Iterator<Item = &RequestParser> {
        self.parsers()
            .chain(self.kept_open.iter().map(|(_, parser)| parser))
    }

    /// Disconnects these clients, and returns libpmix's end of the newest one's link.
    pub(crate) fn take_last(
        &mut self,
        is_chosen: impl Fn(&RequestParser) -> bool,
    ) -> Option<StdStream> {
        let open = self
            .links
            .iter()
            .filter(|(_, link)| is_chosen(&link.parser));
        let open: Vec<_> = open.map(|(&id, _)| id).collect();
        open.into_iter().for_each(|id| self.end(id));
        let last = self.kept_open.iter().rposition(|it| is_chosen(&it.1))?;
        self.kept_open.remove(last).map(|(stream, _)| stream.into())
    }

    pub(crate) fn close_links(&mut self) {
        self.links.clear();
        self.kept_open.clear();
    }
}

impl<S: event::Source> End<S> {
    fn new(registry: &Registry, id: usize, mut stream: S) -> io::Result<Self> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut stream, TokenKind::ProxyLink.token(id), interest)?;
        let unsent = Vec::new();
        Ok(Self { stream, unsent })
    }
}

impl<S: Write> End<S> {
    /// Writes as much of what is unsent as the stream takes.
    fn flush(&mut self) -> io::Result<()> {
        let sent = write_some(&mut self.stream, &self.unsent)?;
        self.unsent.drain(..sent);
        Ok(())
    }
}

/// Ends a link, and waits until libpmix has seen that.
pub(crate) fn close_and_wait(mut link: StdStream) {
    let mut wait = || {
        link.shutdown(Shutdown::Write)?;
        link.set_nonblocking(false)?;
        link.set_read_timeout(Some(CLOSE_TIMEOUT))?;
        io::copy(&mut link, &mut io::sink())
    };
    let _ = wait();
}

/// libpmix's client writes a message in two parts without `TCP_NODELAY`, so its kernel holds the
/// second back until the first is acknowledged. Ours would delay that by 40 ms, hoping for an answer
/// to send it with. The option lapses by itself, and is therefore set after every read.
fn acknowledge_now(stream: &TcpStream) {
    let on: libc::c_int = 1;
    // SAFETY: the option takes an int, and `on` outlives the call. A failure costs only time.
    unsafe {
        libc::setsockopt(
            stream.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_QUICKACK,
            (&raw const on).cast(),
            size_of_val(&on) as libc::socklen_t,
        );
    }
}

fn are_few_left(highest: usize) -> bool {
    highest + FEW_DESCRIPTORS >= descriptor_limit()
}

fn descriptor_limit() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_OPEN_MAX) as usize }
}

/// What [`copy`] is to do with the bytes that it has read.
enum Pass {
    Now,
    Later,
    Instead(Vec<u8>),
}

/// Copies until `from` is empty, `to` is full or `decide` holds bytes back, and says whether it
/// read anything. It returns `None` once either has gone.
fn copy(
    from: &mut End<impl Read>,
    to: &mut End<impl Write>,
    buffer: &mut [u8],
    mut decide: impl FnMut(&mut [u8]) -> Pass,
) -> Option<bool> {
    to.flush().ok()?;
    let mut any = false;
    while to.unsent.is_empty() {
        let length = read_some(&mut from.stream, buffer)?.len();
        let bytes = &mut buffer[..length];
        if bytes.is_empty() {
            break;
        }
        any = true;
        match decide(bytes) {
            Pass::Now => to.unsent = bytes[write_some(&mut to.stream, bytes).ok()?..].to_vec(),
            Pass::Later => to.unsent = bytes.to_vec(),
            Pass::Instead(other) => {
                to.unsent = other;
                to.flush().ok()?;
            }
        }
    }
    Some(any)
}
