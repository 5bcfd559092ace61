//! Authenticated encryption for what ranks leave in PyTorch's store, which anybody can read and write.

use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

const NONCE: usize = 24;

/// Encrypts `text` so that it opens only with the same key and `context`.
#[pyfunction]
pub(super) fn seal(key: [u8; 32], context: &[u8], text: &[u8]) -> PyResult<Vec<u8>> {
    let mut nonce = [0; NONCE];
    getrandom::fill(&mut nonce).map_err(std::io::Error::from)?;
    let payload = Payload {
        msg: text,
        aad: context,
    };
    let sealed = XChaCha20Poly1305::new(&key.into())
        .encrypt(&XNonce::from(nonce), payload)
        .map_err(|_| PyValueError::new_err("the text is too long to be sealed"))?;
    Ok([&nonce[..], &sealed].concat())
}

/// The text, or None if it was not sealed with this key and `context`.
#[pyfunction]
pub(super) fn unseal(key: [u8; 32], context: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
    let (&nonce, sealed) = sealed.split_first_chunk::<NONCE>()?;
    let payload = Payload {
        msg: sealed,
        aad: context,
    };
    let cipher = XChaCha20Poly1305::new(&key.into());
    cipher.decrypt(&XNonce::from(nonce), payload).ok()
}
