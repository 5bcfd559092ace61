//! Arrays of `pmix_info_t`: building ours, and carrying libpmix's between nodes.

use std::any::Any;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;

use super::ffi::{self, Data, DataArray, DataBuffer, Info, Pmix, Sourced, Value};

/// An array for libpmix to copy from, with everything that it points to.
#[derive(Default)]
pub(super) struct InfoList {
    infos: Vec<Info>,
    /// Each is a `Vec`, whose contents stay where they are when it moves.
    owned: Vec<Box<dyn Any>>,
}

impl InfoList {
    pub(super) fn as_ptr(&self) -> *const Info {
        self.infos.as_ptr()
    }

    pub(super) fn len(&self) -> usize {
        self.infos.len()
    }

    fn push(&mut self, key: &str, kind: u16, set: impl FnOnce(&mut Data)) -> &mut Self {
        let mut info = empty_info();
        info.key = ffi::terminated(key.as_bytes());
        info.value.kind = kind;
        set(&mut info.value.data);
        self.infos.push(info);
        self
    }

    fn push_owned<T: 'static>(&mut self, key: &str, kind: u16, items: Vec<T>) -> &mut Self {
        let pointer = items.as_ptr().cast();
        self.owned.push(Box::new(items));
        self.push(key, kind, |data| data.pointer = pointer)
    }

    pub(super) fn flag(&mut self, key: &str, value: bool) -> &mut Self {
        self.push(key, ffi::BOOL, |data| data.flag = value)
    }

    pub(super) fn u16(&mut self, key: &str, value: u16) -> &mut Self {
        self.push(key, ffi::UINT16, |data| data.uint16 = value)
    }

    pub(super) fn u32(&mut self, key: &str, value: u32) -> &mut Self {
        self.push(key, ffi::UINT32, |data| data.uint32 = value)
    }

    pub(super) fn rank(&mut self, key: &str, value: u32) -> &mut Self {
        self.push(key, ffi::PROC_RANK, |data| data.uint32 = value)
    }

    pub(super) fn text(&mut self, key: &str, value: impl AsRef<[u8]>) -> &mut Self {
        self.push_owned(key, ffi::STRING, [value.as_ref(), b"\0"].concat())
    }

    pub(super) fn topology(&mut self, key: &str, topology: *mut c_void) -> &mut Self {
        self.push_owned(
            key,
            ffi::TOPO,
            vec![Sourced {
                source: c"hwloc".as_ptr(),
                object: topology,
            }],
        )
    }

    pub(super) fn list(&mut self, key: &str, mut list: Self) -> &mut Self {
        list.infos.shrink_to_fit();
        let array = DataArray {
            kind: ffi::INFO,
            size: list.len(),
            array: list.as_ptr().cast(),
        };
        self.owned.push(Box::new(list));
        self.push_owned(key, ffi::DATA_ARRAY, vec![array])
    }
}

fn empty_info() -> Info {
    Info {
        key: [0; ffi::MAX_KEYLEN + 1],
        flags: 0,
        value: Value {
            kind: 0,
            data: Data { words: [0; 3] },
        },
    }
}

/// Takes over a string that C allocated.
///
/// # Safety
/// `text` is null, or a NUL-terminated string from `malloc` that nothing else uses.
pub(super) unsafe fn take_string(text: *mut c_char) -> Option<CString> {
    // SAFETY: by this function's contract.
    unsafe {
        let copy = (!text.is_null()).then(|| CStr::from_ptr(text).to_owned());
        libc::free(text.cast());
        copy
    }
}

/// Packs each of `infos` in libpmix's own format, leaving out those that have none (pointers).
pub(super) fn pack(pmix: &Pmix, infos: &[Info]) -> Vec<Vec<u8>> {
    let pack_one = |info: &Info| {
        let null = ptr::null_mut();
        let mut buffer = DataBuffer {
            base: null,
            pack: null,
            unpack: null,
            allocated: 0,
            used: 0,
        };
        // SAFETY: `info` is libpmix's own, and an all-zero buffer is an empty one. Afterwards it
        // holds `used` bytes from `malloc`, which are ours.
        unsafe {
            let status = (pmix.pack)(
                ptr::null(),
                &mut buffer,
                ptr::from_ref(info).cast(),
                1,
                ffi::INFO,
            );
            let bytes = (status == ffi::SUCCESS)
                .then(|| super::callbacks::slice(buffer.base, buffer.used).to_vec());
            libc::free(buffer.base.cast());
            bytes
        }
    };
    infos.iter().filter_map(pack_one).collect()
}

/// Infos that libpmix unpacked, and whose values it allocated.
pub(super) struct Unpacked {
    pmix: &'static Pmix,
    pub(super) infos: Vec<Info>,
}

impl Unpacked {
    pub(super) fn new(pmix: &'static Pmix, packed: Vec<Vec<u8>>) -> Option<Self> {
        let mut unpacked = Self {
            pmix,
            infos: Vec::new(),
        };
        for mut bytes in packed {
            let (used, span) = (bytes.len(), bytes.as_mut_ptr_range());
            let mut buffer = DataBuffer {
                base: span.start,
                pack: span.end,
                unpack: span.start,
                allocated: used,
                used,
            };
            let (mut info, mut count) = (empty_info(), 1);
            // SAFETY: libpmix reads within the buffer without freeing it, and writes one info.
            let status = unsafe {
                (pmix.unpack)(
                    ptr::null(),
                    &mut buffer,
                    (&raw mut info).cast(),
                    &mut count,
                    ffi::INFO,
                )
            };
            if status != ffi::SUCCESS {
                return None;
            }
            unpacked.infos.push(info);
        }
        Some(unpacked)
    }
}

impl Drop for Unpacked {
    fn drop(&mut self) {
        for info in &mut self.infos {
            // SAFETY: libpmix made the value, and it is not used again.
            unsafe { (self.pmix.value_destruct)(&mut info.value) };
        }
    }
}
