//! The part of libibverbs' binary interface that the lanes use, loaded at run time. A test holds
//! every declaration against `<infiniband/verbs.h>`.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use libloading::Library;

/// Declares structures and constants under their names in C. A structure may stop short of C's
/// (`<=`) if only the library makes it. A field that begins with `_` stands for some of no interest.
macro_rules! declare {
    (
        $(struct $name:ident $size:tt { $($field:ident: $type:ty),* $(,)? })*
        const { $($constant:ident: $kind:ty = $value:expr),* $(,)? }
    ) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub(crate) struct $name { $(pub(crate) $field: $type),* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: the fields are numbers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        $(pub(crate) const $constant: $kind = $value;)*

        /// What C must find true.
        #[cfg(test)]
        fn claims() -> Vec<String> {
            let mut claims = vec![$(format!("{} == {}", stringify!($constant), $constant)),*];
            $(
                let name = stringify!($name);
                claims.push(format!("{} {} sizeof(struct {name})", size_of::<$name>(), stringify!($size)));
                $(if !stringify!($field).starts_with('_') {
                    let (field, offset) = (stringify!($field), std::mem::offset_of!($name, $field));
                    claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
                    claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {}", size_of::<$type>()));
                })*
            )*
            claims
        }
    };
}

pub(crate) enum Opaque {}

type Post<Q, W> = Option<unsafe extern "C" fn(*mut Q, *mut W, *mut *mut W) -> c_int>;

/// What a work request says of the other end.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) union Remote {
    pub(crate) rdma: Rdma,
    pub(crate) atomic: Atomic,
    pub(crate) ud: Ud,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Rdma {
    pub(crate) remote_addr: u64,
    pub(crate) rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Atomic {
    pub(crate) remote_addr: u64,
    pub(crate) compare_add: u64,
    pub(crate) swap: u64,
    pub(crate) rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Ud {
    pub(crate) ah: *mut Opaque,
    pub(crate) remote_qpn: u32,
    pub(crate) remote_qkey: u32,
}

declare! {
    struct ibv_context_ops == {
        _first: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _second: [usize; 7],
        post_srq_recv: Post<Opaque, ibv_recv_wr>,
        _third: [usize; 4],
        post_send: Post<ibv_qp, ibv_send_wr>,
        post_recv: Post<ibv_qp, ibv_recv_wr>,
        _fourth: [usize; 5],
    }
    struct ibv_context <= { _device: usize, ops: ibv_context_ops, _cmd_fd: c_int, async_fd: c_int }
    struct ibv_comp_channel <= { _context: usize, fd: c_int }
    struct ibv_cq <= { _first: [usize; 3], _handle: u32, cqe: c_int }
    struct ibv_qp <= { _first: [usize; 6], _handle: u32, qp_num: u32 }
    struct ibv_mr <= { _first: [usize; 4], _handle: u32, lkey: u32, rkey: u32 }
    struct ibv_device_attr == {
        _names: [u64; 10], max_mr_size: u64, _page_size_cap: u64, _vendor: [u32; 3],
        max_qp: c_int, max_qp_wr: c_int, _flags: u32, max_sge: c_int, _first: [c_int; 2],
        max_cqe: c_int, _second: [c_int; 2], max_qp_rd_atom: c_int, _third: [c_int; 2],
        max_qp_init_rd_atom: c_int, _fourth: c_int, atomic_cap: u32, _fifth: [c_int; 11],
        max_srq: c_int, max_srq_wr: c_int, _last: [u32; 2],
    }
    // Newer headers add fields, which the exported `ibv_query_port` does not write.
    struct ibv_port_attr <= {
        _state: [u32; 2], active_mtu: u32, _first: [u32; 2], max_msg_sz: u32, _second: [u32; 2],
        _pkeys: u16, lid: u16, _third: [u8; 11], flags: u8, _flags2: u16,
    }
    struct ibv_wc == {
        wr_id: u64, status: u32, _opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, _source: [u32; 4],
    }
    struct ibv_global_route == {
        dgid: [u64; 2], _flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }
    struct ibv_ah_attr == {
        grh: ibv_global_route, dlid: u16, sl: u8, _path: [u8; 2], is_global: u8, port_num: u8,
    }
    struct ibv_srq_attr == { max_wr: u32, max_sge: u32, _limit: u32 }
    struct ibv_srq_init_attr == { _context: usize, attr: ibv_srq_attr }
    struct ibv_qp_cap == {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    struct ibv_qp_init_attr == {
        _context: usize, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut Opaque,
        cap: ibv_qp_cap, qp_type: u32, _sq_sig_all: c_int,
    }
    struct ibv_qp_attr == {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, _migration: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, _cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr, _alternative: ibv_ah_attr, pkey_index: u16, _first: [u8; 4],
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, _second: [u8; 2], _rate_limit: u32,
    }
    struct ibv_sge == { addr: u64, length: u32, lkey: u32 }
    struct ibv_send_wr == {
        wr_id: u64, _next: usize, sg_list: *const ibv_sge, num_sge: c_int, opcode: u32,
        send_flags: u32, imm_data: u32, wr: Remote, _other: [u64; 7],
    }
    struct ibv_recv_wr == {
        wr_id: u64, next: *mut ibv_recv_wr, sg_list: *const ibv_sge, num_sge: c_int,
    }
    struct ibv_async_event == { _element: usize, event_type: u32 }
    const {
        IBV_ACCESS_LOCAL_WRITE: u32 = 1,
        IBV_ACCESS_REMOTE_WRITE: u32 = 2,
        IBV_ACCESS_REMOTE_READ: u32 = 4,
        IBV_ACCESS_REMOTE_ATOMIC: u32 = 8,
        IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20,
        IBV_ATOMIC_HCA: u32 = 1,
        IBV_ATOMIC_GLOB: u32 = 2,
        IBV_EVENT_CQ_ERR: u32 = 0,
        IBV_EVENT_DEVICE_FATAL: u32 = 8,
        IBV_EVENT_SRQ_ERR: u32 = 14,
        IBV_FORK_DISABLED: c_int = 0,
        IBV_FORK_UNNEEDED: c_int = 2,
        IBV_QPF_GRH_REQUIRED: u8 = 1,
        IBV_QPS_INIT: u32 = 1,
        IBV_QPS_RTR: u32 = 2,
        IBV_QPS_RTS: u32 = 3,
        IBV_QPS_SQE: u32 = 5,
        IBV_QPS_ERR: u32 = 6,
        IBV_QPT_RC: u32 = 2,
        IBV_QPT_UD: u32 = 4,
        IBV_QP_STATE: c_int = 1,
        IBV_QP_CUR_STATE: c_int = 1 << 1,
        IBV_QP_ACCESS_FLAGS: c_int = 1 << 3,
        IBV_QP_PKEY_INDEX: c_int = 1 << 4,
        IBV_QP_PORT: c_int = 1 << 5,
        IBV_QP_QKEY: c_int = 1 << 6,
        IBV_QP_AV: c_int = 1 << 7,
        IBV_QP_PATH_MTU: c_int = 1 << 8,
        IBV_QP_TIMEOUT: c_int = 1 << 9,
        IBV_QP_RETRY_CNT: c_int = 1 << 10,
        IBV_QP_RNR_RETRY: c_int = 1 << 11,
        IBV_QP_RQ_PSN: c_int = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13,
        IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15,
        IBV_QP_SQ_PSN: c_int = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17,
        IBV_QP_DEST_QPN: c_int = 1 << 20,
        IBV_SEND_SIGNALED: u32 = 2,
        IBV_SEND_INLINE: u32 = 8,
        IBV_WC_SUCCESS: u32 = 0,
        IBV_WC_WR_FLUSH_ERR: u32 = 5,
        IBV_WC_REM_INV_REQ_ERR: u32 = 9,
        IBV_WC_REM_ACCESS_ERR: u32 = 10,
        IBV_WC_RETRY_EXC_ERR: u32 = 12,
        IBV_WR_RDMA_WRITE: u32 = 0,
        IBV_WR_SEND: u32 = 2,
        IBV_WR_SEND_WITH_IMM: u32 = 3,
        IBV_WR_RDMA_READ: u32 = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP: u32 = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD: u32 = 6,
    }
}

type Register = unsafe extern "C" fn(*mut Opaque, *mut c_void, usize, u64, c_int) -> *mut ibv_mr;

/// What a fork does to registered memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Forks {
    /// The child gets a copy.
    Copy,
    /// The child lacks those pages.
    Omit,
    /// The parent may lose the pages that the adapter uses.
    Corrupt,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Api {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Registers with flags that the kernel may ignore. rdma-core has it from release 28 on.
            pub(crate) ibv_reg_mr_iova2: Option<Register>,
            pub(crate) forks: Forks,
            _library: Library,
        }

        impl Api {
            fn open() -> Result<Api, libloading::Error> {
                // SAFETY: the library has no initialiser with demands of its own, and each symbol's
                // default version has the type given.
                unsafe {
                    let library = Library::new("libibverbs.so.1")?;
                    Ok(Api {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        ibv_reg_mr_iova2: library.get(b"ibv_reg_mr_iova2").ok().map(|it| *it),
                        forks: prepare_for_forks(&library)?,
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    ibv_get_device_list(*mut c_int) -> *mut *mut Opaque;
    ibv_free_device_list(*mut *mut Opaque);
    ibv_get_device_name(*mut Opaque) -> *const c_char;
    ibv_open_device(*mut Opaque) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut Opaque;
    ibv_dealloc_pd(*mut Opaque) -> c_int;
    ibv_reg_mr_iova(*mut Opaque, *mut c_void, usize, u64, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_srq(*mut Opaque, *mut ibv_srq_init_attr) -> *mut Opaque;
    ibv_destroy_srq(*mut Opaque) -> c_int;
    ibv_create_qp(*mut Opaque, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_create_ah(*mut Opaque, *mut ibv_ah_attr) -> *mut Opaque;
    ibv_destroy_ah(*mut Opaque) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

/// From Linux 5.12 on, a fork gives the child copies of pinned pages. Before that they must be kept
/// from the child, which the library can begin only while the process has registered nothing.
fn prepare_for_forks(library: &Library) -> Result<Forks, libloading::Error> {
    type CmMessage = unsafe extern "C" fn() -> c_int;
    // SAFETY: both functions have that type, and may be called at any time.
    unsafe {
        let status = library.get::<CmMessage>(b"ibv_is_fork_initialized");
        Ok(match status.map_or(IBV_FORK_DISABLED, |status| status()) {
            IBV_FORK_UNNEEDED => Forks::Copy,
            IBV_FORK_DISABLED if library.get::<CmMessage>(b"ibv_fork_init")?() != 0 => {
                Forks::Corrupt
            }
            _ => Forks::Omit,
        })
    }
}

/// The library, which stays loaded, or why there is none.
pub(crate) fn api() -> Result<&'static Api, String> {
    static API: OnceLock<Result<Api, String>> = OnceLock::new();
    let open = || {
        Api::open().map_err(|error| {
            format!("libibverbs cannot be loaded ({error}); install rdma-core 25 or later")
        })
    };
    API.get_or_init(open).as_ref().map_err(String::clone)
}

#[cfg(test)]
#[test]
fn the_declarations_are_those_of_the_header() {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    if !std::path::Path::new("/usr/include/infiniband/verbs.h").exists() {
        assert!(std::env::var("CI").as_deref() != Ok("true"));
        return writeln!(std::io::stderr(), "SKIPPED: needs libibverbs-dev").unwrap();
    }
    let in_union = [
        ("rdma.rkey", offset_of!(Rdma, rkey)),
        ("atomic.compare_add", offset_of!(Atomic, compare_add)),
        ("atomic.swap", offset_of!(Atomic, swap)),
        ("atomic.rkey", offset_of!(Atomic, rkey)),
        ("ud.remote_qpn", offset_of!(Ud, remote_qpn)),
        ("ud.remote_qkey", offset_of!(Ud, remote_qkey)),
    ]
    .map(|(field, offset)| {
        let offset = offset_of!(ibv_send_wr, wr) + offset;
        format!("offsetof(struct ibv_send_wr, wr.{field}) == {offset}")
    });
    let mut compiler = Command::new("cc")
        .args([
            "-fsyntax-only",
            "-include",
            "infiniband/verbs.h",
            "-xc",
            "-",
        ])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source = compiler.stdin.take().unwrap();
    for claim in claims().iter().chain(&in_union) {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    drop(source);
    assert!(compiler.wait().unwrap().success());
}
