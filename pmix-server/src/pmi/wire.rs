//! Parses requests and writes responses in both versions' framing.
//!
//! PMI-1 sends a line of `key=value` words. PMI-2 sends a six-digit length and then `key=value;`
//! pairs, in which `;;` stands for a semicolon. Both begin with PMI-1's `init`.

use std::fmt::Display;

use memchr::{memchr, memmem};

/// A request can be this long, as in the clients' own PMI-2 code.
pub(super) const MAX_REQUEST: usize = 64 << 10;
const LENGTH_DIGITS: usize = 6;

/// Says how a client broke the protocol.
#[derive(Debug, thiserror::Error)]
pub(super) enum ProtocolError {
    #[error("a request of over 64 KiB")]
    TooLong,
    #[error("a request without a command")]
    NoCommand,
    #[error("a request without a length")]
    NoLength,
    #[error("a request before its rank is known")]
    NoRank,
    #[error("not a rank of this node")]
    ForeignRank,
    #[error("too many requests without waiting for an answer")]
    TooManyRequests,
    #[error("a spawn of too many programs")]
    TooManyPrograms,
}

pub(super) type Result<T> = std::result::Result<T, ProtocolError>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Version {
    #[default]
    One,
    Two,
}

#[derive(Debug, Default)]
pub(super) struct Request(Vec<(Vec<u8>, Vec<u8>)>);

impl Request {
    /// Takes one request from the front of `input`, if a whole one is there.
    pub(super) fn take(version: Version, input: &mut &[u8]) -> Result<Option<Self>> {
        let frame = match version {
            Version::One => one_frame(input),
            Version::Two => two_frame(input)?,
        };
        if frame.map_or(input.len(), <[u8]>::len) > MAX_REQUEST + LENGTH_DIGITS {
            return Err(ProtocolError::TooLong);
        }
        let Some(frame) = frame else { return Ok(None) };
        *input = &input[frame.len()..];
        let request = match version {
            Version::One => Self::parse_one(frame),
            Version::Two => Self::parse_two(&frame[LENGTH_DIGITS..]),
        };
        if request.command().is_empty() {
            return Err(ProtocolError::NoCommand);
        }
        Ok(Some(request))
    }

    fn parse_one(frame: &[u8]) -> Self {
        let mut fields = Vec::new();
        for line in frame.split(|&byte| byte == b'\n') {
            // A spawn has a field to a line, so that arguments can hold spaces.
            if frame.starts_with(b"mcmd=") {
                let equals = memchr(b'=', line);
                fields.extend(equals.map(|at| (line[..at].to_vec(), line[at + 1..].to_vec())));
                continue;
            }
            let mut rest = line.trim_ascii();
            while let Some(equals) = memchr(b'=', rest) {
                let (key, tail) = (&rest[..equals], &rest[equals + 1..]);
                // These come last, and clients differ on whether they escape spaces in them.
                let to_the_end = matches!(key, b"value" | b"message" | b"error_msg");
                let end = memchr(b' ', tail).filter(|_| !to_the_end);
                let (value, tail) = tail.split_at(end.unwrap_or(tail.len()));
                fields.push((key.to_vec(), value.to_vec()));
                rest = tail.trim_ascii_start();
            }
        }
        Self(fields)
    }

    fn parse_two(mut rest: &[u8]) -> Self {
        let mut fields = Vec::new();
        while let Some(equals) = memchr(b'=', rest) {
            let key = rest[..equals].to_vec();
            let mut value = Vec::new();
            rest = &rest[equals + 1..];
            loop {
                let (byte, tail) = match rest {
                    [b';', b';', tail @ ..] => (Some(b';'), tail),
                    [b';', tail @ ..] | tail @ [] => (None, tail),
                    [byte, tail @ ..] => (Some(*byte), tail),
                };
                rest = tail;
                let Some(byte) = byte else { break };
                value.push(byte);
            }
            fields.push((key, value));
        }
        Self(fields)
    }

    pub(super) fn command(&self) -> &[u8] {
        self.get("cmd").or(self.get("mcmd")).unwrap_or_default()
    }

    pub(super) fn get(&self, key: &str) -> Option<&[u8]> {
        let field = self.0.iter().find(|(name, _)| name == key.as_bytes());
        field.map(|(_, value)| &value[..])
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.iter().map(|(name, value)| (&name[..], &value[..]))
    }

    pub(super) fn number<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        std::str::from_utf8(self.get(key)?).ok()?.parse().ok()
    }
}

/// Returns a line, or for a spawn the lines from `mcmd=` to `endcmd`.
fn one_frame(input: &[u8]) -> Option<&[u8]> {
    let end: &[u8] = if input.starts_with(b"mcmd=") {
        b"\nendcmd\n"
    } else {
        b"\n"
    };
    let at = memmem::find(input, end)?;
    Some(&input[..at + end.len()])
}

fn two_frame(input: &[u8]) -> Result<Option<&[u8]>> {
    let Some(digits) = input.get(..LENGTH_DIGITS) else {
        return Ok(None);
    };
    let length = String::from_utf8_lossy(digits).trim().parse::<usize>();
    Ok(input.get(..LENGTH_DIGITS + length.or(Err(ProtocolError::NoLength))?))
}

#[derive(Debug)]
pub(super) struct Response {
    version: Version,
    bytes: Vec<u8>,
}

impl Response {
    /// Begins the response to `request`.
    pub(super) fn to(version: Version, request: &Request) -> Self {
        let command = request.command();
        let verb = command.strip_suffix(b"_name").unwrap_or(command);
        let name = match (version, command) {
            (Version::One, b"init") => b"response_to_init".to_vec(),
            (Version::One, b"initack") => command.to_vec(),
            (Version::One, b"barrier_in") => b"barrier_out".to_vec(),
            (Version::One, b"finalize") => b"finalize_ack".to_vec(),
            (Version::One, [b'g', b'e', b't', b'_', what @ ..]) => what.to_vec(),
            (Version::One, _) => [verb, b"_result"].concat(),
            (Version::Two, _) => [command, b"-response"].concat(),
        };
        let bytes = Vec::new();
        let response = Self { version, bytes }.bytes("cmd", &name);
        match request.get("thrid") {
            Some(thread) => response.bytes("thrid", thread),
            None => response,
        }
    }

    pub(super) fn field(self, key: &str, value: impl Display) -> Self {
        self.bytes(key, value.to_string().as_bytes())
    }

    pub(super) fn bytes(mut self, key: &str, value: &[u8]) -> Self {
        if self.version == Version::One && !self.bytes.is_empty() {
            self.bytes.push(b' ');
        }
        self.bytes.extend_from_slice(key.as_bytes());
        self.bytes.push(b'=');
        for &byte in value {
            match (self.version, byte) {
                // Only a PMI-2 client can have stored one, and it would end the line.
                (Version::One, b'\n') => self.bytes.push(b' '),
                (Version::Two, b';') => self.bytes.extend_from_slice(b";;"),
                _ => self.bytes.push(byte),
            }
        }
        if self.version == Version::Two {
            self.bytes.push(b';');
        }
        self
    }

    pub(super) fn success(self) -> Vec<u8> {
        self.field("rc", 0).finish()
    }

    /// `reason` is one word, since PMI-1 clients split at spaces.
    pub(super) fn failure(self, reason: &str) -> Vec<u8> {
        match self.version {
            Version::One => self.field("rc", -1).field("msg", reason),
            Version::Two => self.field("rc", 1).field("errmsg", reason),
        }
        .finish()
    }

    /// Returns the response to a look-up.
    pub(super) fn value(self, value: Option<&[u8]>) -> Vec<u8> {
        match (self.version, value) {
            (Version::One, Some(value)) => self
                .field("rc", 0)
                .field("msg", "success")
                .bytes("value", value)
                .finish(),
            (Version::One, None) => self.failure("key_not_found"),
            (Version::Two, Some(value)) => {
                self.field("found", "TRUE").bytes("value", value).success()
            }
            (Version::Two, None) => self.field("found", "FALSE").success(),
        }
    }

    /// Returns the response to a look-up in the name service. PMI-2's clients differ on the field's
    /// name.
    pub(super) fn port(self, port: &[u8]) -> Vec<u8> {
        let response = self.bytes("port", port);
        match response.version {
            Version::One => response.success(),
            Version::Two => response.value(Some(port)),
        }
    }

    pub(super) fn finish(self) -> Vec<u8> {
        let length = self.bytes.len();
        match self.version {
            Version::One => [&self.bytes, &b"\n"[..]].concat(),
            Version::Two => [format!("{length:<LENGTH_DIGITS$}").into(), self.bytes].concat(),
        }
    }
}
