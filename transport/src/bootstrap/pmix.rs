//! libpmix's client, loaded at run time, for launchers that offer no PMI.
//!
//! The few types here are those of the PMIx standard's ABI, which libpmix 3 to 6 share.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::{io, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::Rank;

const LIBRARY: &str = "libpmix.so.2";
const KEY: &CStr = c"prun.card";
const ALL_RANKS: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    string: *mut c_char,
    /// The size of the largest member.
    room: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

type Init = unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int;
type Put = unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int;
type Commit = unsafe extern "C" fn() -> c_int;
type Fence = unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int;
type Get = unsafe extern "C" fn(
    *const Process,
    *const c_char,
    *const Info,
    usize,
    *mut *mut Value,
) -> c_int;
type Finalize = unsafe extern "C" fn(*const Info, usize) -> c_int;

pub(super) struct Pmix {
    /// Never unloaded: it has threads and exit handlers.
    library: ManuallyDrop<Library>,
    process: Process,
    pub(super) size: usize,
}

fn checked(call: &str, status: c_int) -> io::Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(io::Error::other(format!(
            "{call} failed with status {status}"
        )))
    }
}

impl Pmix {
    pub(super) fn connect() -> io::Result<Pmix> {
        // SAFETY: libpmix's initialisers ask nothing of us. Its plugins need its symbols global.
        let library = unsafe { Library::open(Some(LIBRARY), RTLD_NOW | RTLD_GLOBAL) };
        let library = library.map_err(|error| {
            io::Error::other(format!(
                "{error}; install libpmix, or add its directory to LD_LIBRARY_PATH"
            ))
        })?;
        let mut pmix = Pmix {
            library: ManuallyDrop::new(library),
            process: Process {
                namespace: [0; 256],
                rank: 0,
            },
            size: 0,
        };
        // SAFETY: here and below, the type is that of the function in pmix.h.
        checked("PMIx_Init", unsafe {
            pmix.function::<Init>("PMIx_Init")?(&mut pmix.process, ptr::null(), 0)
        })?;
        // SAFETY: `get` has checked that this member is the one in use.
        pmix.size = unsafe { pmix.get(ALL_RANKS, c"pmix.job.size", TYPE_UINT32)?.number } as usize;
        Ok(pmix)
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> io::Result<F> {
        // SAFETY: passed on to the caller; the library is never unloaded.
        unsafe { self.library.get::<F>(name.as_bytes()) }
            .map(|symbol| *symbol)
            .map_err(io::Error::other)
    }

    fn get(&self, rank: u32, key: &CStr, kind: u16) -> io::Result<Data> {
        let (process, mut found) = (
            Process {
                rank,
                ..self.process
            },
            ptr::null_mut(),
        );
        // SAFETY: on success libpmix stores a value from `malloc`, which is then ours.
        let value = unsafe {
            checked(
                "PMIx_Get",
                self.function::<Get>("PMIx_Get")?(
                    &process,
                    key.as_ptr(),
                    ptr::null(),
                    0,
                    &mut found,
                ),
            )?;
            let value = (!found.is_null()).then(|| found.read());
            libc::free(found.cast::<c_void>());
            value
        };
        let value = value.filter(|value| value.kind == kind);
        Ok(value
            .ok_or_else(|| io::Error::other(format!("{key:?} has an unexpected type")))?
            .data)
    }

    pub(super) fn rank(&self) -> Rank {
        self.process.rank as Rank
    }

    /// Stores this rank's value, and waits until all ranks have stored theirs.
    pub(super) fn publish(&mut self, value: &str) -> io::Result<()> {
        let text = CString::new(value)?;
        let value = Value {
            kind: TYPE_STRING,
            data: Data {
                string: text.as_ptr().cast_mut(),
            },
        };
        let mut collect = Info {
            key: [0; 512],
            flags: 0,
            value: Value {
                kind: TYPE_BOOL,
                data: Data { room: [0; 3] },
            },
        };
        collect.key[..12].copy_from_slice(b"pmix.collect");
        collect.value.data.flag = true;
        let all = Process {
            rank: ALL_RANKS,
            ..self.process
        };
        // SAFETY: libpmix copies what it is given.
        unsafe {
            checked(
                "PMIx_Put",
                self.function::<Put>("PMIx_Put")?(SCOPE_GLOBAL, KEY.as_ptr(), &value),
            )?;
            checked("PMIx_Commit", self.function::<Commit>("PMIx_Commit")?())?;
            checked(
                "PMIx_Fence",
                self.function::<Fence>("PMIx_Fence")?(&all, 1, &collect, 1),
            )
        }
    }

    pub(super) fn fetch(&mut self, rank: Rank) -> io::Result<String> {
        // SAFETY: `get` has checked that it is a string, which is ours to free.
        unsafe {
            let string = self.get(rank as u32, KEY, TYPE_STRING)?.string;
            let text = if string.is_null() {
                String::new()
            } else {
                CStr::from_ptr(string).to_string_lossy().into_owned()
            };
            libc::free(string.cast());
            Ok(text)
        }
    }

    pub(super) fn finalize(&mut self) {
        // SAFETY: as in `connect`.
        let _ = unsafe {
            self.function::<Finalize>("PMIx_Finalize")
                .map(|finalize| finalize(ptr::null(), 0))
        };
    }
}
