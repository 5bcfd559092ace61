//! Tagged messages and operations of `prun/transport.h`.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use prun_transport::{Error, Operation, Pattern, Status, Tag};

use crate::arguments::{bytes, given, natural};
use crate::status::{Failure, Result, answer, status};
use crate::worker::{Handle, worker};

#[repr(C)]
struct Wanted {
    source: c_int,
    context: u32,
    tag: u64,
    mask: u64,
}

#[inline]
fn pattern(wanted: Option<&Wanted>) -> Result<Pattern> {
    let &Wanted {
        source,
        context,
        tag,
        mask,
    } = given(wanted, "the pattern")?;
    let tag = Tag::new(context, tag);
    Ok(if source == -1 {
        Pattern::any_source(tag)
    } else {
        Pattern::new(natural(source, "the source")?, tag)
    }
    .masked(mask))
}

#[repr(C)]
struct Message {
    source: c_int,
    context: u32,
    tag: u64,
    len: usize,
}

type MessageOut<'a> = Option<&'a mut MaybeUninit<Message>>;

#[inline]
fn describe(result: prun_transport::Result<Status>, out: MessageOut) -> Result {
    if let (Ok(status) | Err(Error::Truncated { status, .. }), Some(out)) = (&result, out) {
        out.write(Message {
            source: status.source as c_int,
            context: status.tag.context,
            tag: status.tag.value,
            len: status.len,
        });
    }
    Ok(result.map(drop)?)
}

/// A `prun_operation`.
#[repr(C)]
pub(crate) struct Slot {
    /// `LIVE` while `operation` holds one.
    state: u64,
    operation: MaybeUninit<Operation>,
}

const LIVE: u64 = u64::from_be_bytes(*b"prun op.");
const _: () = assert!(size_of::<Slot>() <= 64 && align_of::<Slot>() <= 8);

pub(crate) type SlotOut<'a> = Option<&'a mut MaybeUninit<Slot>>;

impl Slot {
    /// Starts an operation in `out`, which holds an ended one if that fails.
    #[inline]
    pub(crate) fn start(out: SlotOut, start: impl FnOnce() -> Result<Operation>) -> Result {
        let slot = given(out, "the operation")?.write(Slot {
            state: 0,
            operation: MaybeUninit::uninit(),
        });
        *slot = Slot {
            operation: MaybeUninit::new(start()?),
            state: LIVE,
        };
        Ok(())
    }

    fn get(&self) -> Option<&Operation> {
        // SAFETY: only `start` sets that state.
        (self.state == LIVE).then(|| unsafe { self.operation.assume_init_ref() })
    }

    fn take(&mut self) -> Option<Operation> {
        // SAFETY: as in `get`, and the state no longer says so.
        (std::mem::take(&mut self.state) == LIVE)
            .then(|| unsafe { self.operation.assume_init_read() })
    }
}

#[repr(C)]
struct Part(*const c_void, usize);

/// # Safety
/// `parts` must point to `count` parts.
unsafe fn list(parts: *const Part, count: usize) -> Result<Vec<*mut [u8]>> {
    if parts.is_null() && count > 0 {
        return Err(Failure::null("the list"));
    }
    // SAFETY: passed on to the caller.
    (0..count)
        .map(|index| unsafe { parts.add(index).read() })
        .map(|Part(start, len)| bytes(start, len))
        .collect()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_send(
    handle: Handle,
    to: c_int,
    context: u32,
    tag: u64,
    data: *const c_void,
    len: usize,
) -> c_int {
    status(|| {
        // SAFETY: the caller gives `len` bytes.
        let data = unsafe { &*bytes(data, len)? };
        Ok(worker(handle)?.send(natural(to, "the rank")?, Tag::new(context, tag), data)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_recv(
    handle: Handle,
    wanted: Option<&Wanted>,
    buffer: *mut c_void,
    len: usize,
    out: MessageOut,
) -> c_int {
    status(|| {
        // SAFETY: the caller gives `len` bytes, which are only written.
        let buffer = unsafe { &mut *bytes(buffer, len)? };
        describe(worker(handle)?.recv_matching(pattern(wanted)?, buffer), out)
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_probe(handle: Handle, wanted: Option<&Wanted>, out: MessageOut) -> c_int {
    status(|| describe(worker(handle)?.probe(pattern(wanted)?), out))
}

#[unsafe(no_mangle)]
extern "C" fn prun_try_probe(handle: Handle, wanted: Option<&Wanted>, out: MessageOut) -> c_int {
    answer(|| {
        worker(handle)?
            .try_probe(pattern(wanted)?)?
            .map_or(Ok(0), |found| describe(Ok(found), out).map(|()| 1))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_isend(
    handle: Handle,
    to: c_int,
    context: u32,
    tag: u64,
    data: *const c_void,
    len: usize,
    out: SlotOut,
) -> c_int {
    let start = || {
        // SAFETY: the caller keeps the buffer until the operation has ended.
        Ok(unsafe {
            worker(handle)?.start_send(
                natural(to, "the rank")?,
                Tag::new(context, tag),
                bytes(data, len)?,
            )
        }?)
    };
    status(|| Slot::start(out, start))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_irecv(
    handle: Handle,
    wanted: Option<&Wanted>,
    buffer: *mut c_void,
    len: usize,
    out: SlotOut,
) -> c_int {
    status(|| {
        Slot::start(out, || {
            // SAFETY: as in `prun_isend`.
            Ok(unsafe { worker(handle)?.start_recv(pattern(wanted)?, bytes(buffer, len)?) }?)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_isendv(
    handle: Handle,
    to: c_int,
    context: u32,
    tag: u64,
    parts: *const Part,
    count: usize,
    out: SlotOut,
) -> c_int {
    // SAFETY: as in `prun_isend`, and the caller gives `count` parts.
    let start = || unsafe {
        let parts = list(parts, count)?.into_iter().map(<*mut [u8]>::cast_const);
        Ok(worker(handle)?.start_send_vectored(
            natural(to, "the rank")?,
            Tag::new(context, tag),
            parts,
        )?)
    };
    status(|| Slot::start(out, start))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_irecvv(
    handle: Handle,
    wanted: Option<&Wanted>,
    parts: *const Part,
    count: usize,
    out: SlotOut,
) -> c_int {
    status(|| {
        Slot::start(out, || {
            // SAFETY: as in `prun_isendv`.
            Ok(unsafe {
                worker(handle)?.start_recv_vectored(pattern(wanted)?, list(parts, count)?)
            }?)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_operation_wait(
    handle: Handle,
    slot: Option<&mut Slot>,
    out: MessageOut,
) -> c_int {
    status(|| {
        let worker = worker(handle)?;
        given(slot, "the operation")?
            .take()
            .map_or(Ok(()), |operation| describe(worker.wait(operation), out))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_operation_test(
    handle: Handle,
    slot: Option<&mut Slot>,
    out: MessageOut,
) -> c_int {
    answer(|| {
        let (worker, slot) = (worker(handle)?, given(slot, "the operation")?);
        let is_done = || slot.get().is_none_or(|operation| worker.is_done(operation));
        if !is_done() {
            worker.progress();
            if !is_done() {
                return Ok(0);
            }
        }
        slot.take()
            .map_or(Ok(()), |operation| describe(worker.wait(operation), out))
            .map(|()| 1)
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_operation_cancel(handle: Handle, slot: Option<&Slot>) -> c_int {
    status(|| {
        let worker = worker(handle)?;
        given(slot, "the operation")?
            .get()
            .into_iter()
            .for_each(|operation| worker.cancel(operation));
        Ok(())
    })
}
