//! One-sided access and the symmetric heap of `prun/transport.h`.

use std::cell::OnceCell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use prun_transport::{Operation, Region, RegionKey, Remote, SymmetricHeap, Word, Worker};

use crate::WorkerHandle;
use crate::arguments::{Out, bytes, deliver, given, natural, release};
use crate::messages::{Slot, SlotOut};
use crate::status::{Result, status};
use crate::worker::{Handle, worker};

type Key = [u8; 64];

/// Something that borrows a worker, with a hold on that worker.
struct Held<T> {
    // First, so that it is dropped first.
    value: T,
    worker: WorkerHandle,
}

impl<T> Held<T> {
    fn new(handle: Handle, make: impl FnOnce(&'static Worker) -> Result<T>) -> Result<Self> {
        let worker = given(handle, "the worker")?.clone();
        // SAFETY: the worker does not move, and is held for longer than the value that borrows it.
        let value = make(unsafe { &*WorkerHandle::as_ptr(&worker) })?;
        Ok(Held { value, worker })
    }
}

/// A `prun_remote`: opened by key, or a part of a heap.
enum Target {
    Opened(Remote<'static>),
    OfHeap(&'static Remote<'static>),
}

type RegionHandle = Held<Region<'static>>;
type RemoteHandle = Held<Target>;

struct Heap {
    // First, since they borrow the heap.
    remotes: Vec<OnceCell<Box<RemoteHandle>>>,
    heap: Held<SymmetricHeap<'static>>,
}

#[inline]
fn remote(handle: Option<&RemoteHandle>) -> Result<&Remote<'static>> {
    Ok(match &given(handle, "the remote region")?.value {
        Target::Opened(remote) => remote,
        Target::OfHeap(remote) => remote,
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_region_allocate(handle: Handle, len: usize, out: Out<RegionHandle>) -> c_int {
    status(|| {
        deliver(out, || {
            Held::new(handle, |worker| Ok(worker.allocate(len)?)).map(Some)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_region_register(
    handle: Handle,
    memory: *mut c_void,
    len: usize,
    out: Out<RegionHandle>,
) -> c_int {
    // SAFETY: the caller keeps the memory until it frees the region.
    let register =
        |worker: &'static Worker| Ok(unsafe { worker.register_raw(bytes(memory, len)?) }?);
    status(|| deliver(out, || Held::new(handle, register).map(Some)))
}

#[unsafe(no_mangle)]
extern "C" fn prun_region_base(region: Option<&RegionHandle>) -> *mut u8 {
    region.map_or(ptr::null_mut(), |region| region.value.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn prun_region_key(
    region: Option<&RegionHandle>,
    key: Option<&mut MaybeUninit<Key>>,
) -> c_int {
    status(|| {
        given(key, "the key")?.write(given(region, "the region")?.value.key().to_bytes());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_region_free(region: Option<Box<RegionHandle>>) {
    release(region);
}

#[unsafe(no_mangle)]
extern "C" fn prun_remote_open(handle: Handle, key: Option<&Key>, out: Out<RemoteHandle>) -> c_int {
    let open = |worker: &'static Worker| {
        Ok(Target::Opened(
            worker.remote(&RegionKey::from_bytes(given(key, "the key")?))?,
        ))
    };
    status(|| deliver(out, || Held::new(handle, open).map(Some)))
}

#[unsafe(no_mangle)]
extern "C" fn prun_remote_free(remote: Option<Box<RemoteHandle>>) {
    release(remote);
}

/// Starts a transfer in `out`, or waits for it if that is null.
#[inline]
fn transfer(
    handle: Option<&RemoteHandle>,
    out: SlotOut,
    start: impl FnOnce(&Remote) -> Result<Operation>,
) -> c_int {
    status(|| match out {
        Some(_) => Slot::start(out, || start(remote(handle)?)),
        None => Ok(given(handle, "the remote region")?
            .worker
            .wait(start(remote(handle)?)?)
            .map(drop)?),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_put(
    handle: Option<&RemoteHandle>,
    offset: usize,
    data: *const c_void,
    len: usize,
    out: SlotOut,
) -> c_int {
    transfer(handle, out, |remote| {
        // SAFETY: the caller keeps the buffer until the operation has ended.
        Ok(unsafe { remote.start_put(offset, bytes(data, len)?) }?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_get(
    handle: Option<&RemoteHandle>,
    offset: usize,
    buffer: *mut c_void,
    len: usize,
    out: SlotOut,
) -> c_int {
    transfer(handle, out, |remote| {
        // SAFETY: as in `prun_put`.
        Ok(unsafe { remote.start_get(offset, bytes(buffer, len)?) }?)
    })
}

type Old<'a, W> = Option<&'a mut MaybeUninit<W>>;

#[inline]
fn fetch<W: Word>(
    handle: Option<&RemoteHandle>,
    old: Old<W>,
    update: impl FnOnce(&Remote) -> prun_transport::Result<W>,
) -> c_int {
    status(|| {
        let value = update(remote(handle)?)?;
        old.into_iter().for_each(|old| _ = old.write(value));
        Ok(())
    })
}

macro_rules! atomics {
    ($word:ty: $add:ident, $swap:ident, $compare_swap:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $add(
            handle: Option<&RemoteHandle>,
            offset: usize,
            value: $word,
            old: Old<$word>,
        ) -> c_int {
            match old {
                Some(_) => fetch(handle, old, |remote| remote.fetch_add(offset, value)),
                None => status(|| Ok(remote(handle)?.add(offset, value)?)),
            }
        }

        #[unsafe(no_mangle)]
        extern "C" fn $swap(
            handle: Option<&RemoteHandle>,
            offset: usize,
            value: $word,
            old: Old<$word>,
        ) -> c_int {
            fetch(handle, old, |remote| remote.swap(offset, value))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $compare_swap(
            handle: Option<&RemoteHandle>,
            offset: usize,
            expected: $word,
            value: $word,
            old: Old<$word>,
        ) -> c_int {
            fetch(handle, old, |remote| {
                remote.compare_swap(offset, expected, value)
            })
        }
    };
}

atomics!(u32: prun_add32, prun_swap32, prun_compare_swap32);
atomics!(u64: prun_add64, prun_swap64, prun_compare_swap64);

#[unsafe(no_mangle)]
extern "C" fn prun_fence(handle: Handle) -> c_int {
    status(|| Ok(worker(handle)?.fence()?))
}

#[unsafe(no_mangle)]
extern "C" fn prun_flush(handle: Handle) -> c_int {
    status(|| Ok(worker(handle)?.flush()?))
}

#[unsafe(no_mangle)]
extern "C" fn prun_heap_create(handle: Handle, size: usize, out: Out<Heap>) -> c_int {
    let make = || {
        let create = |worker| {
            Ok(if size == 0 {
                SymmetricHeap::new(worker)
            } else {
                SymmetricHeap::with_size(worker, size)
            }?)
        };
        let heap = Held::new(handle, create)?;
        Ok(Some(Heap {
            remotes: (0..heap.worker.size()).map(|_| OnceCell::new()).collect(),
            heap,
        }))
    };
    status(|| deliver(out, make))
}

#[unsafe(no_mangle)]
extern "C" fn prun_heap_free(heap: Option<Box<Heap>>) {
    release(heap);
}

#[unsafe(no_mangle)]
extern "C" fn prun_heap_alloc(
    heap: Option<&Heap>,
    len: usize,
    align: usize,
    offset: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    status(|| {
        given(offset, "the place for the offset")?.write(
            given(heap, "the heap")?
                .heap
                .value
                .alloc(len, align)?
                .offset(),
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_heap_release(heap: Option<&Heap>, offset: usize) -> c_int {
    status(|| Ok(given(heap, "the heap")?.heap.value.free(offset)?))
}

#[unsafe(no_mangle)]
extern "C" fn prun_heap_base(heap: Option<&Heap>) -> *mut u8 {
    heap.map_or(ptr::null_mut(), |heap| heap.heap.value.local().as_ptr())
}

/// The heap is `'static` as far as its own parts can tell: C keeps it until `prun_heap_free`.
#[unsafe(no_mangle)]
extern "C" fn prun_heap_on(
    heap: Option<&'static Heap>,
    rank: c_int,
    out: Option<&mut MaybeUninit<&RemoteHandle>>,
) -> c_int {
    status(|| {
        let (Heap { remotes, heap }, rank) = (given(heap, "the heap")?, natural(rank, "the rank")?);
        let value = Target::OfHeap(heap.value.on(rank)?);
        given(out, "the place for the result")?.write(remotes[rank].get_or_init(|| {
            Box::new(Held {
                value,
                worker: heap.worker.clone(),
            })
        }));
        Ok(())
    })
}
