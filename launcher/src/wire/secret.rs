//! How the two ends of a TCP link prove that they hold the job's secret. No I/O.
//!
//! The caller sends a nonce; the listener answers with its own and a proof; the caller sends its
//! proof, and frames follow. A proof covers both nonces, the prover's role and the listener's
//! address, so it is of no use on any other connection. The link is not encrypted.

use std::io;
use std::net::SocketAddr;

use hmac::{Hmac, Mac};
use sha2::Sha256;

/// The variable in which Slurm carries the secret to a step's agents. No rank sees it.
pub(crate) const SECRET_VARIABLE: &str = "PRUN_AGENT_SECRET";
const NONCE: usize = 16;
const PROOF: usize = 32;

fn random() -> io::Result<[u8; NONCE]> {
    let mut bytes = [0; NONCE];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

/// 128 random bits. It has no `Debug`, so that it stays out of logs.
#[derive(Clone)]
pub(crate) struct Secret(u128);

impl Secret {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(u128::from_le_bytes(random()?)))
    }

    pub(crate) fn from_text(text: &str) -> Option<Self> {
        u128::from_str_radix(text, 16).ok().map(Self)
    }

    pub(crate) fn to_text(&self) -> String {
        format!("{:032x}", self.0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Caller,
    Listener,
}

/// One end's part in the exchange.
pub(crate) struct Proving {
    secret: Secret,
    side: Side,
    listener: SocketAddr,
    nonce: [u8; NONCE],
    heard: Vec<u8>,
}

impl Proving {
    pub(crate) fn new(secret: &Secret, side: Side, listener: SocketAddr) -> io::Result<Self> {
        Ok(Self {
            secret: secret.clone(),
            side,
            listener,
            nonce: random()?,
            heard: Vec::new(),
        })
    }

    /// What this end says first.
    pub(crate) fn opening(&self) -> Vec<u8> {
        match self.side {
            Side::Caller => self.nonce.into(),
            Side::Listener => Vec::new(),
        }
    }

    /// How many more bytes it needs. At none, the other end has proved itself.
    pub(crate) fn wanted(&self) -> usize {
        NONCE + PROOF - self.heard.len()
    }

    fn proof(&self, prover: Side) -> Hmac<Sha256> {
        let (ours, theirs) = (&self.nonce[..], &self.heard[..NONCE]);
        let nonces = match self.side {
            Side::Caller => [ours, theirs],
            Side::Listener => [theirs, ours],
        };
        let place = SocketAddr::new(self.listener.ip().to_canonical(), self.listener.port());
        let mac = Hmac::<Sha256>::new_from_slice(&self.secret.0.to_le_bytes())
            .expect("any length of key will do");
        mac.chain_update([prover as u8])
            .chain_update(nonces.concat())
            .chain_update(place.to_string())
    }

    /// Takes the bytes that it wants, and gives what to send in return.
    pub(crate) fn feed(&mut self, bytes: &mut &[u8]) -> io::Result<Vec<u8>> {
        let had_nonce = self.heard.len() >= NONCE;
        let taken;
        (taken, *bytes) = bytes.split_at(self.wanted().min(bytes.len()));
        self.heard.extend_from_slice(taken);
        let other = match self.side {
            Side::Caller => Side::Listener,
            Side::Listener => Side::Caller,
        };
        let is_proved = || self.proof(other).verify_slice(&self.heard[NONCE..]).is_ok();
        if self.wanted() == 0 && !is_proved() {
            self.heard.clear();
            return Err(io::Error::other(
                "the other end does not hold the job's secret",
            ));
        }
        let own = || self.proof(self.side).finalize().into_bytes();
        Ok(match self.side {
            Side::Caller if self.wanted() == 0 && !taken.is_empty() => own().to_vec(),
            Side::Listener if !had_nonce && self.heard.len() >= NONCE => {
                [&self.nonce[..], &own()].concat()
            }
            _ => Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the caller, and the listener, accept the other. Bytes come one at a time.
    fn meet(secrets: [&Secret; 2], places: [&str; 2]) -> [bool; 2] {
        let mut ends = [(0, Side::Caller), (1, Side::Listener)]
            .map(|(k, side)| Proving::new(secrets[k], side, places[k].parse().unwrap()).unwrap());
        let mut said = ends[0].opening();
        for to in [1, 0, 1] {
            said = said
                .chunks(1)
                .flat_map(|mut byte| ends[to].feed(&mut byte).unwrap_or_default())
                .collect();
        }
        ends.map(|end| end.wanted() == 0)
    }

    #[test]
    fn only_the_same_secret_at_the_same_address_passes() {
        let (ours, other) = (Secret::new().unwrap(), Secret::new().unwrap());
        let copy = Secret::from_text(&ours.to_text()).unwrap();
        assert_eq!(
            meet([&ours, &copy], ["10.0.0.1:5", "[::ffff:10.0.0.1]:5"]),
            [true, true]
        );
        assert_eq!(
            meet([&ours, &other], ["10.0.0.1:5", "10.0.0.1:5"]),
            [false, false]
        );
        assert_eq!(
            meet([&ours, &ours], ["10.0.0.1:5", "10.0.0.1:6"]),
            [false, false]
        );
    }

    #[test]
    fn a_listener_is_not_fooled_by_its_own_proof() {
        let mut listener = Proving::new(
            &Secret::new().unwrap(),
            Side::Listener,
            "10.0.0.1:5".parse().unwrap(),
        )
        .unwrap();
        let nonce = listener.nonce;
        let answer = listener.feed(&mut &nonce[..]).unwrap();
        assert!(listener.feed(&mut &answer[NONCE..]).is_err());
        assert_ne!(listener.wanted(), 0);
    }
}
