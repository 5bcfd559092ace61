//! Declares the part of the PMIx standard's ABI that the server uses, as libpmix 4.0 and later have
//! it.
//!
//! A test checks the layouts and constants against the installed headers.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

pub(crate) type Status = c_int;

/// Each name is the header's, less its `PMIX_`.
macro_rules! constants {
    ($($name:ident: $kind:ty = $value:expr;)*) => {
        $(pub(crate) const $name: $kind = $value;)*
        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, &dyn std::fmt::Debug)] = &[$((stringify!($name), &$name)),*];
    };
}

constants! {
    SUCCESS: Status = 0;
    DEBUGGER_RELEASE: Status = -3;
    ERR_TIMEOUT: Status = -24;
    ERR_UNREACH: Status = -25;
    ERR_BAD_PARAM: Status = -27;
    ERR_OUT_OF_RESOURCE: Status = -29;
    ERR_NOT_FOUND: Status = -46;
    ERR_NOT_SUPPORTED: Status = -47;
    ERR_PARTIAL_SUCCESS: Status = -52;
    ERR_DUPLICATE_KEY: Status = -53;
    READY_FOR_DEBUG: Status = -58;
    EVENT_JOB_END: Status = -145;
    OPERATION_SUCCEEDED: Status = -157;
    LAUNCH_COMPLETE: Status = -174;
    ERR_JOB_FAILED_TO_LAUNCH: Status = -181;
    ERR_JOB_NON_ZERO_TERM: Status = -187;
    ERR_PROC_TERM_WO_SYNC: Status = -200;
    ERR_PROC_ABORTED_BY_SIG: Status = -402;
    ERR_EXIT_NONZERO_TERM: Status = -404;

    UNDEF: u16 = 0;
    BOOL: u16 = 1;
    STRING: u16 = 3;
    SIZE: u16 = 4;
    INT: u16 = 6;
    INT32: u16 = 9;
    INT64: u16 = 10;
    UINT: u16 = 11;
    UINT8: u16 = 12;
    UINT16: u16 = 13;
    UINT32: u16 = 14;
    UINT64: u16 = 15;
    STATUS: u16 = 20;
    PROC: u16 = 22;
    INFO: u16 = 24;
    BYTE_OBJECT: u16 = 27;
    PERSIST: u16 = 30;
    DATA_RANGE: u16 = 33;
    PROC_INFO: u16 = 38;
    DATA_ARRAY: u16 = 39;
    PROC_RANK: u16 = 40;
    ENVAR: u16 = 46;
    TOPO: u16 = 56;

    RANGE_LOCAL: u8 = 2;
    RANGE_NAMESPACE: u8 = 3;
    RANGE_SESSION: u8 = 4;
    RANGE_GLOBAL: u8 = 5;
    RANGE_CUSTOM: u8 = 6;
    RANGE_PROC_LOCAL: u8 = 7;
    PERSIST_FIRST_READ: u8 = 1;
    PERSIST_PROC: u8 = 2;
    PERSIST_APP: u8 = 3;
    PROC_STATE_RUNNING: u8 = 5;
    PROC_STATE_CONNECTED: u8 = 6;
    PROC_STATE_TERMINATED: u8 = 20;
    PROC_STATE_ABORTED_BY_SIG: u8 = 54;
    PROC_STATE_TERM_NON_ZERO: u8 = 62;
    GROUP_CONSTRUCT: c_int = 0;
    GROUP_DESTRUCT: c_int = 1;
    INFO_REQD: u32 = 1;

    RANK_WILDCARD: u32 = u32::MAX - 1;
    RANK_LOCAL_NODE: u32 = u32::MAX - 2;
    RANK_LOCAL_PEERS: u32 = u32::MAX - 4;
    MAX_NSLEN: usize = 255;
    MAX_KEYLEN: usize = 511;
}

pub(crate) mod key;

/// Copies `text` into a fixed array, cut short if need be, with a NUL after it.
pub(crate) fn terminated<const N: usize>(text: &[u8]) -> [u8; N] {
    let mut array = [0; N];
    let length = text.len().min(N - 1);
    array[..length].copy_from_slice(&text[..length]);
    array
}

/// # Safety
/// Unless it is null, `items` points to `count` items that outlive `'a`.
pub(crate) unsafe fn slice<'a, T>(items: *const T, count: usize) -> &'a [T] {
    if items.is_null() {
        return &[];
    }
    // SAFETY: this function's contract requires it.
    unsafe { std::slice::from_raw_parts(items, count) }
}

/// # Safety
/// `text` is null, or a NUL-terminated string that outlives `'a`.
pub(crate) unsafe fn string<'a>(text: *const c_char) -> Option<&'a OsStr> {
    // SAFETY: this function's contract requires it.
    (!text.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()))
}

fn until_nul(array: &[u8]) -> &[u8] {
    array.split(|&byte| byte == 0).next().unwrap_or_default()
}

#[derive(Clone)]
#[repr(C)]
pub(crate) struct Proc {
    pub(crate) nspace: [u8; MAX_NSLEN + 1],
    pub(crate) rank: u32,
}

impl Proc {
    pub(crate) fn new(namespace: &[u8], rank: u32) -> Self {
        Self {
            nspace: terminated(namespace),
            rank,
        }
    }

    pub(crate) fn namespace(&self) -> &[u8] {
        until_nul(&self.nspace)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Bytes {
    pub(crate) start: *mut u8,
    pub(crate) length: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Envar {
    pub(crate) name: *const c_char,
    pub(crate) value: *const c_char,
    separator: c_char,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) union Data {
    uint8: u8,
    pub(crate) size: usize,
    int64: i64,
    pub(crate) bytes: Bytes,
    pub(crate) envar: Envar,
    pub(crate) flag: bool,
    pub(crate) uint16: u16,
    pub(crate) uint32: u32,
    pub(crate) int: c_int,
    pub(crate) pointer: *const c_void,
    /// The size of the largest member, `pmix_envar_t`.
    pub(crate) words: [usize; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Value {
    pub(crate) kind: u16,
    pub(crate) data: Data,
}

impl Value {
    /// Makes a value of this kind, whose member `set` writes.
    pub(crate) fn new(kind: u16, set: impl FnOnce(&mut Data)) -> Self {
        let mut data = Data { words: [0; 3] };
        set(&mut data);
        Self { kind, data }
    }

    /// Clients choose among the integer types freely.
    pub(crate) fn number(&self) -> Option<i64> {
        // SAFETY: the kind says which member is set.
        Some(unsafe {
            match self.kind {
                UINT8 | PERSIST | DATA_RANGE => self.data.uint8.into(),
                UINT16 => self.data.uint16.into(),
                UINT | UINT32 | PROC_RANK => self.data.uint32.into(),
                INT | INT32 | STATUS => self.data.int.into(),
                SIZE => self.data.size as i64,
                INT64 | UINT64 => self.data.int64,
                _ => return None,
            }
        })
    }

    /// A directive without a value is a flag that is set.
    pub(crate) fn is_true(&self) -> bool {
        // SAFETY: the kind says that the first byte is set.
        self.kind == UNDEF || (self.kind == BOOL && unsafe { self.data.uint8 } != 0)
    }

    /// # Safety
    /// The value is one that libpmix made.
    pub(crate) unsafe fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the kind says which member is set.
        let bytes = || unsafe { slice(self.data.bytes.start, self.data.bytes.length) };
        (self.kind == BYTE_OBJECT).then(bytes)
    }

    /// Returns the items of an array of this kind, or the one item that the value points to.
    ///
    /// # Safety
    /// The value is one that libpmix made, and a `T` is what it calls `kind`.
    pub(crate) unsafe fn items<T>(&self, kind: u16) -> &[T] {
        // SAFETY: the kinds say what the pointers lead to.
        unsafe {
            match self.kind {
                DATA_ARRAY => match self.data.pointer.cast::<DataArray>().as_ref() {
                    Some(array) if array.kind == kind => slice(array.array.cast(), array.size),
                    _ => &[],
                },
                own if own == kind => slice(self.data.pointer.cast(), 1),
                _ => &[],
            }
        }
    }

    /// # Safety
    /// The value is one that libpmix made.
    pub(crate) unsafe fn text(&self) -> Option<&OsStr> {
        // SAFETY: the kind says that the pointer is set, to a string or null.
        (self.kind == STRING).then(|| unsafe { string(self.data.pointer.cast()) })?
    }
}

#[repr(C)]
pub(crate) struct Info {
    pub(crate) key: [u8; MAX_KEYLEN + 1],
    pub(crate) flags: u32,
    pub(crate) value: Value,
}

impl Info {
    pub(crate) fn new(key: &str, value: Value) -> Self {
        let (key, flags) = (terminated(key.as_bytes()), 0);
        Self { key, flags, value }
    }

    pub(crate) fn name(&self) -> String {
        String::from_utf8_lossy(until_nul(&self.key)).into()
    }

    pub(crate) fn is(&self, key: &str) -> bool {
        until_nul(&self.key) == key.as_bytes()
    }
}

#[repr(C)]
pub(crate) struct PData {
    pub(crate) process: Proc,
    pub(crate) key: [u8; MAX_KEYLEN + 1],
    pub(crate) value: Value,
}

#[repr(C)]
pub(crate) struct App {
    pub(crate) cmd: *const c_char,
    pub(crate) argv: Strings,
    pub(crate) env: Strings,
    pub(crate) cwd: *const c_char,
    pub(crate) maxprocs: c_int,
    pub(crate) info: *const Info,
    pub(crate) ninfo: usize,
}

#[repr(C)]
pub(crate) struct Query {
    pub(crate) keys: Strings,
    pub(crate) qualifiers: *const Info,
    pub(crate) nqual: usize,
}

#[repr(C)]
pub(crate) struct ProcInfo {
    pub(crate) process: Proc,
    pub(crate) hostname: *const c_char,
    pub(crate) executable: *const c_char,
    pub(crate) pid: libc::pid_t,
    pub(crate) exit_code: c_int,
    pub(crate) state: u8,
}

#[repr(C)]
pub(crate) struct DataArray {
    pub(crate) kind: u16,
    pub(crate) size: usize,
    pub(crate) array: *const c_void,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct DataBuffer {
    pub(crate) base: *mut u8,
    pub(crate) pack: *mut u8,
    pub(crate) unpack: *mut u8,
    pub(crate) allocated: usize,
    pub(crate) used: usize,
}

/// Both `pmix_topology_t` and `pmix_cpuset_t`: an object and the name of the library it is from.
#[derive(Default)]
#[repr(C)]
pub(crate) struct HwlocObject {
    pub(crate) source: *const c_char,
    pub(crate) object: *mut c_void,
}

/// A list of strings that ends with a null pointer. The list itself may be null.
pub(crate) type Strings = *const *const c_char;
pub(crate) type Opaque = *mut c_void;
pub(crate) type ReleaseFn = unsafe extern "C" fn(Opaque);
pub(crate) type OpFn = unsafe extern "C" fn(Status, Opaque);
pub(crate) type ModexFn =
    unsafe extern "C" fn(Status, *const u8, usize, Opaque, Option<ReleaseFn>, Opaque);
pub(crate) type InfoFn =
    unsafe extern "C" fn(Status, *mut Info, usize, Opaque, Option<ReleaseFn>, Opaque);
pub(crate) type LookupFn = unsafe extern "C" fn(Status, *const PData, usize, Opaque);
pub(crate) type ToolFn = unsafe extern "C" fn(Status, *const Proc, Opaque);
pub(crate) type SpawnFn = unsafe extern "C" fn(Status, *const c_char, Opaque);

pub(crate) type DmodexFn = unsafe extern "C" fn(Status, *mut u8, usize, Opaque);

macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($field:ident = $symbol:literal: fn($($argument:ty),*) $(-> $result:ty)?;)* }
        $(if present { $($optional:ident = $its_symbol:literal: fn($its_argument:ty);)* })?) => {
        $(#[$doc])*
        pub(crate) struct $table {
            $(pub(crate) $field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $($(pub(crate) $optional: Option<unsafe extern "C" fn($its_argument)>,)*)?
        }

        impl $table {
            pub(crate) fn find(library: &libloading::os::unix::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is that of the C declaration, and the table is kept with its library.
                unsafe {
                    Ok(Self {
                        $($field: *library.get($symbol.as_bytes())?,)*
                        $($($optional: library.get($its_symbol.as_bytes()).ok().map(|it| *it),)*)?
                    })
                }
            }
        }
    };
}

functions! {
    /// libpmix's functions.
    Pmix {
        error_string = "PMIx_Error_string": fn(Status) -> *const c_char;
        init = "PMIx_server_init": fn(*const *const (), *const Info, usize) -> Status;
        finalize = "PMIx_server_finalize": fn() -> Status;
        register_nspace = "PMIx_server_register_nspace": fn(*const u8, c_int, *const Info, usize, Option<OpFn>, Opaque) -> Status;
        deregister_nspace = "PMIx_server_deregister_nspace": fn(*const u8, Option<OpFn>, Opaque);
        register_resources = "PMIx_server_register_resources": fn(*const Info, usize, Option<OpFn>, Opaque) -> Status;
        deregister_resources = "PMIx_server_deregister_resources": fn(*const Info, usize, Option<OpFn>, Opaque) -> Status;
        register_client = "PMIx_server_register_client": fn(*const Proc, libc::uid_t, libc::gid_t, Opaque, Option<OpFn>, Opaque) -> Status;
        deregister_client = "PMIx_server_deregister_client": fn(*const Proc, Option<OpFn>, Opaque);
        setup_fork = "PMIx_server_setup_fork": fn(*const Proc, *mut *mut *mut c_char) -> Status;
        dmodex_request = "PMIx_server_dmodex_request": fn(*const Proc, DmodexFn, Opaque) -> Status;
        get = "PMIx_Get": fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> Status;
        notify_event = "PMIx_Notify_event": fn(Status, *const Proc, u8, *const Info, usize, Option<OpFn>, Opaque) -> Status;
        pack = "PMIx_Data_pack": fn(*const Proc, *mut DataBuffer, *const c_void, i32, u16) -> Status;
        unpack = "PMIx_Data_unpack": fn(*const Proc, *mut DataBuffer, *mut c_void, *mut i32, u16) -> Status;
        parse_cpuset = "PMIx_Parse_cpuset_string": fn(*mut c_char, *mut HwlocObject) -> Status;
        locality_string = "PMIx_server_generate_locality_string": fn(*const HwlocObject, *mut *mut c_char) -> Status;
    }
    // Before 4.2 these are macros. There the few bytes that they would free are lost.
    if present {
        value_destruct = "PMIx_Value_destruct": fn(*mut Value);
        cpuset_destruct = "PMIx_Cpuset_destruct": fn(*mut HwlocObject);
    }
}

functions! {
    /// The functions of the hwloc that libpmix is linked with.
    Hwloc {
        init = "hwloc_topology_init": fn(*mut Opaque) -> c_int;
        set_xml = "hwloc_topology_set_xmlbuffer": fn(Opaque, *const c_char, c_int) -> c_int;
        set_flags = "hwloc_topology_set_flags": fn(Opaque, std::ffi::c_ulong) -> c_int;
        load = "hwloc_topology_load": fn(Opaque) -> c_int;
        destroy = "hwloc_topology_destroy": fn(Opaque);
    }
}
