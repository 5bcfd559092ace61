//! A caller's memory while an operation uses it: one run of bytes, or a scatter/gather list.

use std::ptr;
use std::sync::Arc;

#[derive(Clone, Copy, Debug)]
struct Run {
    start: *mut u8,
    /// Where the run ends, counted from the beginning of the list.
    end: usize,
}

// SAFETY: a run is only an address; the constructors of `Buffer` say when it may be followed.
unsafe impl Send for Run {}
// SAFETY: as above.
unsafe impl Sync for Run {}

/// Memory that stays valid for as long as the protocol holds this value or a clone of it.
#[derive(Clone, Debug)]
pub(crate) struct Buffer {
    whole: Run,
    list: Option<Arc<[Run]>>,
}

impl Buffer {
    pub(crate) const EMPTY: Buffer = Buffer {
        whole: Run {
            start: ptr::dangling_mut(),
            end: 0,
        },
        list: None,
    };

    /// # Safety
    /// The memory must stay readable, and writable if it is received into, until the operation
    /// that is given this buffer has finished.
    #[inline]
    pub(crate) unsafe fn new(memory: *const [u8]) -> Self {
        Buffer {
            whole: Run {
                start: memory.cast::<u8>().cast_mut(),
                end: memory.len(),
            },
            list: None,
        }
    }

    /// # Safety
    /// As for `new`, for each part.
    pub(crate) unsafe fn from_parts(parts: impl Iterator<Item = *const [u8]>) -> Self {
        let mut end = 0usize;
        let runs = parts.filter(|part| part.len() > 0).map(|part| {
            end = end.saturating_add(part.len());
            Run {
                start: part.cast::<u8>().cast_mut(),
                end,
            }
        });
        match &runs.collect::<Vec<_>>()[..] {
            [] => Buffer::EMPTY,
            [only] => Buffer {
                whole: *only,
                list: None,
            },
            runs => Buffer {
                whole: Run {
                    start: ptr::null_mut(),
                    end,
                },
                list: Some(runs.into()),
            },
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.whole.end
    }

    /// The address of a buffer that is one run.
    pub(crate) fn address(&self) -> Option<*mut u8> {
        self.list.is_none().then_some(self.whole.start)
    }

    /// The longest contiguous run at `offset`, up to `limit` bytes; empty past the end.
    #[inline]
    pub(crate) fn run(&self, offset: usize, limit: usize) -> *mut [u8] {
        let (run, begins) = match &self.list {
            Some(list) if offset < self.len() => {
                let index = list.partition_point(|run| run.end <= offset);
                (
                    list[index],
                    index.checked_sub(1).map_or(0, |before| list[before].end),
                )
            }
            _ => (self.whole, 0),
        };
        let len = run.end.saturating_sub(offset).min(limit);
        ptr::slice_from_raw_parts_mut(run.start.wrapping_add(offset - begins), len)
    }

    /// Calls `visit` with each run of `offset..offset + len` and its position in that range.
    #[inline]
    fn each_run(&self, offset: usize, len: usize, mut visit: impl FnMut(*mut [u8], usize)) {
        let len = len.min(self.len().saturating_sub(offset));
        let mut done = 0;
        while done < len {
            let run = self.run(offset + done, len - done);
            visit(run, done);
            done += run.len();
        }
    }

    /// Copies `from` to `offset`, dropping what lies past the end.
    ///
    /// # Safety
    /// `from` must be readable and apart from this buffer, which must be one to receive into.
    #[inline]
    pub(crate) unsafe fn write(&self, offset: usize, from: *const [u8]) {
        self.each_run(offset, from.len(), |run, at| {
            // SAFETY: the run lies in this buffer, and `at + run.len()` is within `from`.
            unsafe { copy(from.cast::<u8>().add(at), run.cast(), run.len()) }
        });
    }

    /// Fills `to` from `offset`.
    ///
    /// # Safety
    /// `to` must be writable and apart from this buffer.
    #[inline]
    pub(crate) unsafe fn read(&self, offset: usize, to: *mut [u8]) {
        self.each_run(offset, to.len(), |run, at| {
            // SAFETY: the run lies in this buffer, and `at + run.len()` is within `to`.
            unsafe { copy(run.cast(), to.cast::<u8>().add(at), run.len()) }
        });
    }
}

/// `memcpy`, without the call for the sizes of a word or two.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: both words lie within the first `len` bytes.
    unsafe {
        if (8..=16).contains(&len) {
            ptr::copy_nonoverlapping(from, to, 8);
            ptr::copy_nonoverlapping(from.add(len - 8), to.add(len - 8), 8);
        } else {
            ptr::copy_nonoverlapping(from, to, len);
        }
    }
}
