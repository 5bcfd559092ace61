//! Workers and active messages: the first part of `prun/transport.h`.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr;
use std::rc::Rc;

use prun_transport::Worker;

use crate::WorkerHandle;
use crate::arguments::{Allgather, Out, bytes, deliver, exchange, given, natural, release};
use crate::status::{Result, answer, status};

pub(crate) type Handle<'a> = Option<&'a WorkerHandle>;

#[inline]
pub(crate) fn worker(handle: Handle<'_>) -> Result<&Worker> {
    Ok(given(handle, "the worker")?)
}

#[unsafe(no_mangle)]
extern "C" fn prun_worker_join(out: Out<WorkerHandle>) -> c_int {
    status(|| deliver(out, || Ok(Some(Rc::new(Worker::join()?)))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_worker_join_with(
    rank: c_int,
    size: c_int,
    allgather: Option<Allgather>,
    context: *mut c_void,
    out: Out<WorkerHandle>,
) -> c_int {
    let make = || {
        // SAFETY: the header asks the caller for just such a function and context.
        let exchange = unsafe { exchange(allgather, context, "it") }?;
        Ok(Some(Rc::new(Worker::join_with(
            natural(rank, "the rank")?,
            natural(size, "the size")?,
            exchange,
        )?)))
    };
    status(|| deliver(out, make))
}

#[unsafe(no_mangle)]
extern "C" fn prun_worker_sibling(handle: Handle, out: Out<WorkerHandle>) -> c_int {
    status(|| deliver(out, || Ok(Some(Rc::new(worker(handle)?.sibling()?)))))
}

#[unsafe(no_mangle)]
extern "C" fn prun_worker_free(handle: Option<Box<WorkerHandle>>) {
    release(handle);
}

#[unsafe(no_mangle)]
extern "C" fn prun_worker_rank(handle: Handle) -> c_int {
    answer(|| Ok(worker(handle)?.rank()))
}

#[unsafe(no_mangle)]
extern "C" fn prun_worker_size(handle: Handle) -> c_int {
    answer(|| Ok(worker(handle)?.size()))
}

#[unsafe(no_mangle)]
extern "C" fn prun_worker_node_of(handle: Handle, rank: c_int) -> c_int {
    answer(|| match (worker(handle)?, natural(rank, "the rank")?) {
        (worker, rank) if rank < worker.size() => Ok(worker.node_of(rank)),
        (worker, rank) => Err(prun_transport::Error::NoSuchRank {
            rank,
            size: worker.size(),
        }
        .into()),
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_worker_connect_all(handle: Handle) -> c_int {
    status(|| Ok(worker(handle)?.connect_all()?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_worker_allgather(
    handle: Handle,
    own: *const c_void,
    all: *mut c_void,
    len: usize,
) -> c_int {
    status(|| {
        let worker = worker(handle)?;
        let (own, all) = (
            bytes(own, len)?,
            bytes(all, len.saturating_mul(worker.size()))?,
        );
        // SAFETY: the caller gives buffers of these lengths; `own` is read before `all` is written.
        unsafe {
            let gathered = worker.allgather(&*own)?;
            (*all).copy_from_slice(&gathered);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_worker_progress(handle: Handle) -> c_int {
    answer(|| Ok(worker(handle)?.progress().into()))
}

#[unsafe(no_mangle)]
extern "C" fn prun_worker_descriptor(handle: Handle) -> c_int {
    answer(|| Ok(worker(handle)?.descriptor()?.as_raw_fd() as usize))
}

#[unsafe(no_mangle)]
extern "C" fn prun_worker_arm(handle: Handle) -> c_int {
    answer(|| Ok(worker(handle)?.arm()?.into()))
}

type Handler = unsafe extern "C" fn(*mut c_void, c_int, *const u8, usize);

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_on_active(
    handle: Handle,
    id: u16,
    handler: Option<Handler>,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let (handler, context) = (given(handler, "the handler")?, context.expose_provenance());
        Ok(worker(handle)?.on_active(id, move |_, message| {
            // SAFETY: the caller's function and context, on a payload that outlives the call.
            unsafe {
                handler(
                    ptr::with_exposed_provenance_mut(context),
                    message.source as c_int,
                    message.data.as_ptr(),
                    message.data.len(),
                )
            }
        })?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_send_active(
    handle: Handle,
    to: c_int,
    id: u16,
    data: *const c_void,
    len: usize,
) -> c_int {
    status(|| {
        // SAFETY: the caller gives `len` bytes.
        let data = unsafe { &*bytes(data, len)? };
        Ok(worker(handle)?.send_active(natural(to, "the rank")?, id, data)?)
    })
}
