//! The part of the PMIx standard's ABI that the server uses, as libpmix 4.2 and later have it.
//!
//! A test checks the layouts and constants against the installed headers.

use std::ffi::{CStr, c_char, c_int, c_void};

pub(super) type Status = c_int;

/// Each name is the header's, less its `PMIX_`.
macro_rules! constants {
    ($($name:ident: $kind:ty = $value:expr;)*) => {
        $(pub(in crate::pmix) const $name: $kind = $value;)*
        #[cfg(test)]
        pub(in crate::pmix) const CONSTANTS: &[(&str, &dyn std::fmt::Debug)] = &[$((stringify!($name), &$name)),*];
    };
}

constants! {
    SUCCESS: Status = 0;
    ERR_UNREACH: Status = -25;
    ERR_BAD_PARAM: Status = -27;
    ERR_NOT_FOUND: Status = -46;
    ERR_NOT_SUPPORTED: Status = -47;
    OPERATION_SUCCEEDED: Status = -157;

    BOOL: u16 = 1;
    STRING: u16 = 3;
    UINT16: u16 = 13;
    UINT32: u16 = 14;
    STATUS: u16 = 20;
    INFO: u16 = 24;
    DATA_ARRAY: u16 = 39;
    PROC_RANK: u16 = 40;
    TOPO: u16 = 56;

    RANGE_NAMESPACE: u8 = 3;
    RANGE_SESSION: u8 = 4;
    RANGE_GLOBAL: u8 = 5;
    RANGE_CUSTOM: u8 = 6;

    RANK_WILDCARD: u32 = u32::MAX - 1;
    RANK_LOCAL_NODE: u32 = u32::MAX - 2;
    RANK_LOCAL_PEERS: u32 = u32::MAX - 4;
    MAX_NSLEN: usize = 255;
    MAX_KEYLEN: usize = 511;
}

pub(super) mod key {
    constants! {
        APPLDR: &str = "pmix.aldr";
        APPNUM: &str = "pmix.appnum";
        APP_ARGV: &str = "pmix.app.argv";
        APP_INFO_ARRAY: &str = "pmix.app.arr";
        APP_RANK: &str = "pmix.apprank";
        APP_SIZE: &str = "pmix.app.size";
        CPUSET: &str = "pmix.cpuset";
        GLOBAL_RANK: &str = "pmix.grank";
        HOSTNAME: &str = "pmix.hname";
        JOBID: &str = "pmix.jobid";
        JOB_NUM_APPS: &str = "pmix.job.napps";
        JOB_SIZE: &str = "pmix.job.size";
        LOCALITY_STRING: &str = "pmix.locstr";
        LOCAL_COLLECTIVE_STATUS: &str = "pmix.loc.col.st";
        LOCAL_RANK: &str = "pmix.lrank";
        LOG_STDERR: &str = "pmix.log.stderr";
        LOG_STDOUT: &str = "pmix.log.stdout";
        MAX_PROCS: &str = "pmix.max.size";
        NODEID: &str = "pmix.nodeid";
        NODE_MAP: &str = "pmix.nmap";
        NODE_OVERSUBSCRIBED: &str = "pmix.ndosub";
        NODE_RANK: &str = "pmix.nrank";
        NODE_SIZE: &str = "pmix.node.size";
        NPROC_OFFSET: &str = "pmix.offset";
        NSDIR: &str = "pmix.nsdir";
        PROC_INFO_ARRAY: &str = "pmix.pdata";
        PROC_MAP: &str = "pmix.pmap";
        RANK: &str = "pmix.rank";
        SERVER_NSPACE: &str = "pmix.srv.nspace";
        SERVER_RANK: &str = "pmix.srv.rank";
        SERVER_REMOTE_CONNECTIONS: &str = "pmix.srvr.remote";
        SERVER_SHARE_TOPOLOGY: &str = "pmix.srvr.share";
        SERVER_TMPDIR: &str = "pmix.srvr.tmpdir";
        SERVER_URI: &str = "pmix.srvr.uri";
        SYSTEM_TMPDIR: &str = "pmix.sys.tmpdir";
        TCP_DISABLE_IPV6: &str = "pmix.tcp.disipv6";
        TDIR_RMCLEAN: &str = "pmix.tdir.rmclean";
        TMPDIR: &str = "pmix.tmpdir";
        TOPOLOGY2: &str = "pmix.topo2";
        UNIV_SIZE: &str = "pmix.univ.size";
        WDIR: &str = "pmix.wdir";
    }
}

/// Copies `text` into a fixed array, cut short if need be, with a NUL after it.
pub(super) fn terminated<const N: usize>(text: &[u8]) -> [u8; N] {
    let mut array = [0; N];
    let length = text.len().min(N - 1);
    array[..length].copy_from_slice(&text[..length]);
    array
}

fn until_nul(array: &[u8]) -> &[u8] {
    array.split(|&byte| byte == 0).next().unwrap_or_default()
}

#[repr(C)]
pub(super) struct Proc {
    pub(super) nspace: [u8; MAX_NSLEN + 1],
    pub(super) rank: u32,
}

impl Proc {
    pub(super) fn new(namespace: &[u8], rank: u32) -> Self {
        Self {
            nspace: terminated(namespace),
            rank,
        }
    }

    pub(super) fn namespace(&self) -> &[u8] {
        until_nul(&self.nspace)
    }
}

#[repr(C)]
pub(super) union Data {
    pub(super) flag: bool,
    pub(super) uint16: u16,
    pub(super) uint32: u32,
    pub(super) status: Status,
    pub(super) pointer: *const c_void,
    /// The size of the largest member, `pmix_envar_t`.
    pub(super) words: [usize; 3],
}

#[repr(C)]
pub(super) struct Value {
    pub(super) kind: u16,
    pub(super) data: Data,
}

impl Value {
    /// # Safety
    /// The value is one that libpmix made.
    pub(super) unsafe fn text(&self) -> Option<&CStr> {
        // SAFETY: the kind says that the pointer is set, to a string or null.
        unsafe {
            (self.kind == STRING && !self.data.pointer.is_null())
                .then(|| CStr::from_ptr(self.data.pointer.cast()))
        }
    }
}

#[repr(C)]
pub(super) struct Info {
    pub(super) key: [u8; MAX_KEYLEN + 1],
    pub(super) flags: u32,
    pub(super) value: Value,
}

impl Info {
    pub(super) fn is(&self, key: &str) -> bool {
        until_nul(&self.key) == key.as_bytes()
    }
}

#[repr(C)]
pub(super) struct DataArray {
    pub(super) kind: u16,
    pub(super) size: usize,
    pub(super) array: *const c_void,
}

#[repr(C)]
pub(super) struct DataBuffer {
    pub(super) base: *mut u8,
    pub(super) pack: *mut u8,
    pub(super) unpack: *mut u8,
    pub(super) allocated: usize,
    pub(super) used: usize,
}

/// Both `pmix_topology_t` and `pmix_cpuset_t`: an object and the name of the library it is from.
#[repr(C)]
pub(super) struct Sourced {
    pub(super) source: *const c_char,
    pub(super) object: *mut c_void,
}

pub(super) type Opaque = *mut c_void;
pub(super) type ReleaseFn = unsafe extern "C" fn(Opaque);
pub(super) type OpFn = unsafe extern "C" fn(Status, Opaque);
pub(super) type ModexFn =
    unsafe extern "C" fn(Status, *const u8, usize, Opaque, Option<ReleaseFn>, Opaque);
pub(super) type DmodexFn = unsafe extern "C" fn(Status, *mut u8, usize, Opaque);

/// `pmix_server_module_t`. libpmix answers "not supported" for each empty slot.
#[repr(C)]
pub(super) struct Module {
    pub(super) client_connected:
        unsafe extern "C" fn(*const Proc, Opaque, Option<OpFn>, Opaque) -> Status,
    pub(super) client_finalized:
        unsafe extern "C" fn(*const Proc, Opaque, Option<OpFn>, Opaque) -> Status,
    pub(super) abort: unsafe extern "C" fn(
        *const Proc,
        Opaque,
        c_int,
        *const c_char,
        *const Proc,
        usize,
        Option<OpFn>,
        Opaque,
    ) -> Status,
    pub(super) fence_nb: unsafe extern "C" fn(
        *const Proc,
        usize,
        *const Info,
        usize,
        *mut u8,
        usize,
        ModexFn,
        Opaque,
    ) -> Status,
    pub(super) direct_modex:
        unsafe extern "C" fn(*const Proc, *const Info, usize, ModexFn, Opaque) -> Status,
    pub(super) publish_to_listener: [usize; 9],
    pub(super) notify_event: unsafe extern "C" fn(
        Status,
        *const Proc,
        u8,
        *const Info,
        usize,
        Option<OpFn>,
        Opaque,
    ) -> Status,
    pub(super) query_and_tool_connected: [usize; 2],
    pub(super) log: unsafe extern "C" fn(
        *const Proc,
        *const Info,
        usize,
        *const Info,
        usize,
        Option<OpFn>,
        Opaque,
    ),
    pub(super) allocate: usize,
    pub(super) job_control: unsafe extern "C" fn(
        *const Proc,
        *const Proc,
        usize,
        *const Info,
        usize,
        Opaque,
        Opaque,
    ) -> Status,
    /// libpmix copies as many slots as its version has: 28 in 4.2, and more in each release.
    pub(super) later: [usize; 108],
}

macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($field:ident = $symbol:literal: fn($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        $(#[$doc])*
        pub(super) struct $table {
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            pub(super) fn find(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is that of the C declaration, and the library is never unloaded.
                unsafe { Ok(Self { $($field: *library.get($symbol.as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    /// libpmix's functions.
    Pmix {
        version = "PMIx_Get_version": fn() -> *const c_char;
        error_string = "PMIx_Error_string": fn(Status) -> *const c_char;
        init = "PMIx_server_init": fn(*const Module, *const Info, usize) -> Status;
        finalize = "PMIx_server_finalize": fn() -> Status;
        register_nspace = "PMIx_server_register_nspace": fn(*const u8, c_int, *const Info, usize, Option<OpFn>, Opaque) -> Status;
        deregister_nspace = "PMIx_server_deregister_nspace": fn(*const u8, Option<OpFn>, Opaque);
        register_client = "PMIx_server_register_client": fn(*const Proc, libc::uid_t, libc::gid_t, Opaque, Option<OpFn>, Opaque) -> Status;
        setup_fork = "PMIx_server_setup_fork": fn(*const Proc, *mut *mut *mut c_char) -> Status;
        dmodex_request = "PMIx_server_dmodex_request": fn(*const Proc, DmodexFn, Opaque) -> Status;
        get = "PMIx_Get": fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> Status;
        notify_event = "PMIx_Notify_event": fn(Status, *const Proc, u8, *const Info, usize, Option<OpFn>, Opaque) -> Status;
        pack = "PMIx_Data_pack": fn(*const Proc, *mut DataBuffer, *const c_void, i32, u16) -> Status;
        unpack = "PMIx_Data_unpack": fn(*const Proc, *mut DataBuffer, *mut c_void, *mut i32, u16) -> Status;
        value_destruct = "PMIx_Value_destruct": fn(*mut Value);
        parse_cpuset = "PMIx_Parse_cpuset_string": fn(*mut c_char, *mut Sourced) -> Status;
        cpuset_destruct = "PMIx_Cpuset_destruct": fn(*mut Sourced);
        locality_string = "PMIx_server_generate_locality_string": fn(*const Sourced, *mut *mut c_char) -> Status;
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
