//! Wires up through PMIx as a communication library does: each rank publishes an address, all meet
//! in a fence, and each looks up its neighbour's and talks to it. In this folder:
//!
//!     export PMIX_LIB_DIR=$(pkg-config --variable=libdir pmix)
//!     export PMIX_INCLUDE_DIR=$(pkg-config --variable=includedir pmix)
//!     cargo build && prun -n 4 target/debug/pmix-client

use std::error::Error;
use std::ffi::{CStr, CString};
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::{mem, ptr};

use pmix_sys::*;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A macro that bindgen cannot evaluate: "the job as a whole".
const WILDCARD: pmix_rank_t = u32::MAX - 1;

fn check(call: &str, status: pmix_status_t) -> Result<()> {
    if status == PMIX_SUCCESS as pmix_status_t {
        return Ok(());
    }
    // SAFETY: libpmix has a static text for every status.
    let text = unsafe { CStr::from_ptr(PMIx_Error_string(status)) };
    Err(format!("{call}: {}", text.to_string_lossy()).into())
}

/// This process's place in its job.
struct Pmix(pmix_proc_t);

enum Value {
    Number(u32),
    Text(String),
}

impl Pmix {
    fn init() -> Result<Self> {
        // SAFETY: zeros are a valid process name, and libpmix fills it in.
        unsafe {
            let mut own = mem::zeroed();
            check("PMIx_Init", PMIx_Init(&mut own, ptr::null_mut(), 0))?;
            Ok(Self(own))
        }
    }

    fn put(&self, key: &CStr, text: &str) -> Result<()> {
        let text = CString::new(text)?;
        // SAFETY: the value's type says which member is set, and libpmix copies the text.
        unsafe {
            let mut value: pmix_value_t = mem::zeroed();
            value.type_ = PMIX_STRING as _;
            value.data.string = text.as_ptr().cast_mut();
            let status = PMIx_Put(PMIX_GLOBAL as _, key.as_ptr(), &mut value);
            check("PMIx_Put", status)?;
            check("PMIx_Commit", PMIx_Commit())
        }
    }

    fn fence(&self) -> Result<()> {
        // SAFETY: no list of processes stands for the whole job.
        let status = unsafe { PMIx_Fence(ptr::null(), 0, ptr::null(), 0) };
        check("PMIx_Fence", status)
    }

    fn get(&self, rank: pmix_rank_t, key: &[u8]) -> Result<Value> {
        let key = CStr::from_bytes_with_nul(key)?;
        let (owner, mut found) = (pmix_proc_t { rank, ..self.0 }, ptr::null_mut());
        // SAFETY: on success `found` is a value from malloc that is ours, and its type says which
        // member is set.
        unsafe {
            let status = PMIx_Get(&owner, key.as_ptr(), ptr::null(), 0, &mut found);
            check("PMIx_Get", status)?;
            let data = &(*found).data;
            let value = match u32::from((*found).type_) {
                PMIX_UINT32 => Ok(Value::Number(data.uint32)),
                PMIX_STRING => Ok(Value::Text(
                    CStr::from_ptr(data.string).to_string_lossy().into(),
                )),
                other => Err(format!("{key:?} has the type {other}").into()),
            };
            PMIx_Value_destruct(found);
            free(found.cast());
            value
        }
    }

    fn finalize(self) -> Result<()> {
        // SAFETY: this matches the call in `init`.
        check("PMIx_Finalize", unsafe { PMIx_Finalize(ptr::null(), 0) })
    }
}

fn main() -> Result<()> {
    let pmix = Pmix::init()?;
    let rank = pmix.0.rank;
    let (Value::Number(size), Value::Text(host)) = (
        pmix.get(WILDCARD, PMIX_JOB_SIZE)?,
        pmix.get(rank, PMIX_HOSTNAME)?,
    ) else {
        return Err("the job's size or the host's name has the wrong type".into());
    };

    let listener = TcpListener::bind((&*host, 0))?;
    let port = listener.local_addr()?.port();
    pmix.put(c"ring.address", &format!("{host}:{port}"))?;
    pmix.fence()?;
    let Value::Text(next) = pmix.get((rank + 1) % size, b"ring.address\0")? else {
        return Err("the neighbour's address is no text".into());
    };

    write!(TcpStream::connect(next)?, "rank {rank} on {host}")?;
    let heard = io::read_to_string(listener.accept()?.0)?;
    println!("rank {rank} of {size} heard from {heard}");
    pmix.fence()?;
    pmix.finalize()
}
