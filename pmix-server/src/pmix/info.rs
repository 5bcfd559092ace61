//! Arrays of `pmix_info_t`: building ours, and carrying libpmix's between nodes.

use std::any::Any;
use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use super::ffi::{
    self, Bytes, Data, DataArray, DataBuffer, Info, Pmix, Proc, Sourced, Strings, Value,
};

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

    pub(super) fn as_mut_ptr(&mut self) -> *mut Info {
        self.infos.as_mut_ptr()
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

    pub(super) fn size(&mut self, key: &str, value: usize) -> &mut Self {
        self.push(key, ffi::SIZE, |data| data.size = value)
    }

    pub(super) fn int(&mut self, key: &str, kind: u16, value: c_int) -> &mut Self {
        self.push(key, kind, |data| data.int = value)
    }

    pub(super) fn process(&mut self, key: &str, process: Proc) -> &mut Self {
        self.push_owned(key, ffi::PROC, vec![process])
    }

    /// Adds bytes, if there are any, that libpmix may take over and free.
    pub(super) fn gift(&mut self, key: &str, bytes: &[u8]) -> &mut Self {
        if bytes.is_empty() {
            return self;
        }
        let length = bytes.len();
        // SAFETY: the copy is made into a fresh block of that size.
        let start = unsafe {
            let start = libc::malloc(length).cast::<u8>();
            assert!(!start.is_null(), "out of memory");
            start.copy_from_nonoverlapping(bytes.as_ptr(), length);
            start
        };
        self.push(key, ffi::BYTE_OBJECT, |data| {
            data.bytes = Bytes { start, length }
        })
    }

    /// A string that lives as long as this list.
    pub(super) fn keep_text(&mut self, text: &[u8]) -> *const c_char {
        let text = [text, b"\0"].concat();
        let pointer = text.as_ptr().cast();
        self.owned.push(Box::new(text));
        pointer
    }

    /// `kind` is what libpmix calls a `T`.
    pub(super) fn array<T: 'static>(&mut self, key: &str, kind: u16, items: Vec<T>) -> &mut Self {
        let array = DataArray {
            kind,
            size: items.len(),
            array: items.as_ptr().cast(),
        };
        self.owned.push(Box::new(items));
        self.push_owned(key, ffi::DATA_ARRAY, vec![array])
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

impl Drop for InfoList {
    fn drop(&mut self) {
        for gift in self
            .infos
            .iter()
            .filter(|info| info.value.kind == ffi::BYTE_OBJECT)
        {
            // SAFETY: only `gift` makes these, and libpmix sets to null what it takes over.
            unsafe { libc::free(gift.value.data.bytes.start.cast()) };
        }
    }
}

pub(super) fn find<'a>(infos: &'a [Info], key: &str) -> Option<&'a Value> {
    infos
        .iter()
        .find(|info| info.is(key))
        .map(|info| &info.value)
}

/// # Safety
/// `text` is null, or a NUL-terminated string that outlives `'a`.
pub(super) unsafe fn string<'a>(text: *const c_char) -> Option<&'a OsStr> {
    // SAFETY: by this function's contract.
    (!text.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()))
}

/// # Safety
/// `array` and its strings are valid, and outlive `'a`.
pub(super) unsafe fn strings<'a>(array: Strings) -> Vec<&'a OsStr> {
    if array.is_null() {
        return Vec::new();
    }
    // SAFETY: by this function's contract, and nothing is read beyond the null pointer.
    (0..)
        .map_while(|at| unsafe { string(*array.add(at)) })
        .collect()
}

/// The name and the value of a `NAME=value`.
pub(super) fn variable(entry: &OsStr) -> Option<(OsString, OsString)> {
    let bytes = entry.as_bytes();
    let (name, value) = bytes.split_at(bytes.iter().position(|&byte| byte == b'=')?);
    Some((
        OsStr::from_bytes(name).into(),
        OsStr::from_bytes(&value[1..]).into(),
    ))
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
