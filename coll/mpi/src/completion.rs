//! The request that the program waits for, and how it is completed. It is always the host's own, so
//! the program's waits and tests need no help from this library.
//!
//! A generalized request is the cheapest, but it can be neither persistent nor given a buffer. For
//! those cases the request is a receive from this process itself, and sending the message completes
//! it. The host then unpacks the result, with a datatype that the program may have freed meanwhile.

use std::ffi::c_int;
use std::mem::transmute;
use std::rc::Rc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use crate::datatypes::PACKING_TAGS;
use crate::host::{Handle, Host, SUCCESS, checked};
use crate::region::Region;

type Query = extern "C" fn(*mut AtomicI32, usize) -> c_int;
type Free = extern "C" fn(*mut AtomicI32) -> c_int;
type Cancel = extern "C" fn(usize, c_int) -> c_int;

static MESSAGES: Mutex<Messages> = Mutex::new(Messages {
    unused_tag: PACKING_TAGS as c_int,
    spare_tags: Vec::new(),
    sent: Vec::new(),
});

struct Messages {
    unused_tag: c_int,
    spare_tags: Vec<c_int>,
    /// The sends that have data, which must stay until they are seen to be complete.
    sent: Vec<(Handle, Vec<u8>)>,
}

fn messages() -> MutexGuard<'static, Messages> {
    MESSAGES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A receive's tag, which no other has, and the bytes that it has room for.
pub(crate) struct Receive {
    tag: c_int,
    bytes: usize,
}

impl Drop for Receive {
    fn drop(&mut self) {
        messages().spare_tags.push(self.tag);
    }
}

pub(crate) enum Completion {
    /// The request, and the place of its error code.
    Generalized(Handle, *mut AtomicI32),
    Message(Rc<Receive>),
}

extern "C" fn query(code: *mut AtomicI32, _: usize) -> c_int {
    // SAFETY: the host passes what `generalized` gave it, until it calls `free`.
    unsafe { &*code }.load(Relaxed)
}

extern "C" fn free(code: *mut AtomicI32) -> c_int {
    // SAFETY: as for `query`, and this is the last call.
    drop(unsafe { Box::from_raw(code) });
    SUCCESS
}

/// MPI does not let a collective be cancelled.
extern "C" fn cancel(_: usize, _: c_int) -> c_int {
    SUCCESS
}

/// Makes the host's requests, and completes them.
pub(crate) struct Completions {
    host: &'static Host,
    start: unsafe extern "C" fn(Query, Free, Cancel, *mut AtomicI32, *mut Handle) -> c_int,
    complete: unsafe extern "C" fn(Handle) -> c_int,
}

impl Completions {
    pub(crate) fn find(host: &'static Host) -> Option<Self> {
        #[allow(
            clippy::missing_transmute_annotations,
            reason = "the fields have the types"
        )]
        // SAFETY: the MPI standard gives the functions these parameters.
        unsafe {
            Some(Self {
                host,
                start: transmute(host.reaches(c"PMPI_Grequest_start")?),
                complete: transmute(host.reaches(c"PMPI_Grequest_complete")?),
            })
        }
    }

    /// # Safety
    /// `request` has room for a handle.
    pub(crate) unsafe fn generalized(&self, request: *mut Handle) -> io::Result<Completion> {
        let code = Box::into_raw(Box::new(AtomicI32::new(SUCCESS)));
        // SAFETY: the caller's promise, and the callbacks have the standard's signatures.
        unsafe {
            checked((self.start)(query, free, cancel, code, request))?;
            let handle = self.host.handle_at(request, 0);
            Ok(Completion::Generalized(handle, code))
        }
    }

    /// Makes a receive into `target`, or of nothing, on a communicator of this process alone.
    ///
    /// # Safety
    /// `request` has room for a handle. `target` is valid, and has fewer than 2^31 bytes.
    pub(crate) unsafe fn receive(
        &self,
        alone: Handle,
        target: Option<Region>,
        is_persistent: bool,
        request: *mut Handle,
    ) -> io::Result<Rc<Receive>> {
        let (mpi, all) = (&self.host.mpi, &mut *messages());
        let tag = all.spare_tags.pop().unwrap_or_else(|| {
            all.unused_tag += 1;
            all.unused_tag - 1
        });
        let make = if is_persistent {
            mpi.recv_init
        } else {
            mpi.irecv
        };
        let (buffer, count, datatype, bytes) = match target {
            Some(it) => (it.buffer, it.count, it.datatype.handle, it.bytes),
            None => (ptr::null_mut(), 0, self.host.byte, 0),
        };
        // SAFETY: the caller's promise.
        checked(unsafe { make(buffer, count as c_int, datatype, 0, tag, alone, request) })?;
        Ok(Rc::new(Receive { tag, bytes }))
    }

    /// Completes a request. It makes no progress, so the host's progress may call it.
    pub(crate) fn complete(
        &self,
        alone: Handle,
        completion: Completion,
        code: c_int,
        mut data: Vec<u8>,
    ) {
        let (mpi, byte, mut send) = (&self.host.mpi, self.host.byte, 0);
        match completion {
            // SAFETY: the host keeps both until the request is complete.
            Completion::Generalized(request, place) => unsafe {
                (*place).store(code, Relaxed);
                (self.complete)(request);
            },
            Completion::Message(receive) => {
                // The only way to fail a receive is a message that is too long for it.
                data.resize(receive.bytes + usize::from(code != SUCCESS), 0);
                let (start, len) = (data.as_ptr(), data.len() as c_int);
                // SAFETY: the data stays until the send is complete.
                unsafe { (mpi.isend)(start, len, byte, 0, receive.tag, alone, &mut send) };
                if data.is_empty() {
                    // SAFETY: the host has just made it.
                    unsafe { (mpi.request_free)(&mut send) };
                } else {
                    messages().sent.push((send, data));
                }
            }
        }
    }

    /// Frees the data of the sends that are complete. The host may make progress meanwhile.
    pub(crate) fn free_sent(&self) {
        let mut sent = std::mem::take(&mut messages().sent);
        sent.retain_mut(|(send, _)| {
            let mut is_done = 0;
            // SAFETY: our own request, and two results.
            unsafe { (self.host.mpi.test)(send, &mut is_done, &mut [0; 4]) };
            is_done == 0
        });
        messages().sent.append(&mut sent);
    }
}
