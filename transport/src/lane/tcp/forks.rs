//! Keeps connections from a child that is forked without `exec`. A peer sees a rank die when its
//! sockets close, which a copy in such a child would prevent.

use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A bit for each descriptor, up to the kernel's usual limit. A child may take no lock.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// How many of those words have ever been used.
static USED: AtomicUsize = AtomicUsize::new(0);

/// While this lives, a forked child gets an inert descriptor in place of the socket.
pub(super) struct Unshared(usize);

impl Unshared {
    pub(super) fn new(socket: &impl AsRawFd) -> Self {
        static HOOK: Once = Once::new();
        // SAFETY: the handler makes only calls that are safe after a fork.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let number = socket.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(number / 64) {
            USED.fetch_max(number / 64 + 1, SeqCst);
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        Unshared(number)
    }
}

impl Drop for Unshared {
    fn drop(&mut self) {
        if let Some(word) = MARKED.get(self.0 / 64) {
            word.fetch_and(!(1 << (self.0 % 64)), SeqCst);
        }
    }
}

/// The numbers stay taken, since the child may yet drop the values that own them.
extern "C" fn in_child() {
    // SAFETY: these calls take no pointers, and replace only descriptors that are marked as ours.
    unsafe {
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for (place, word) in MARKED[..USED.load(SeqCst)].iter().enumerate() {
            let bits = word.swap(0, SeqCst);
            for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
                libc::dup3(inert, (place * 64 + bit) as _, libc::O_CLOEXEC);
            }
        }
        libc::close(inert);
    }
}
