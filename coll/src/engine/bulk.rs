//! Copying and reducing long runs that another core has just touched.
//!
//! Their speed is set by how many cache misses are in flight. The hardware prefetcher stops at each
//! page and does not ask for lines that are about to be written, so we ask ahead ourselves.

use std::ptr;

use crate::plan::{Space, Span};
use crate::reduce::Reducer;

/// Shorter runs are not worth the set-up.
pub(super) const LEAST: usize = 2048;
/// What a reduction does between two bursts of prefetches.
const BLOCK: usize = 512;
/// How far ahead lines are asked for.
const AHEAD: usize = 1536;
/// Roughly what a core's own cache, and its share of the last one, keep between calls.
const CORE_CACHE: usize = 1 << 20;
const LAST_CACHE: usize = 8 << 20;

/// Asks for the lines of `data[range]`.
#[inline(always)]
pub(super) fn prefetch(data: *const u8, range: std::ops::Range<usize>, to_write: bool) {
    let mut at = range.start;
    while at < range.end {
        let line = data.wrapping_add(at);
        // SAFETY: a prefetch changes no state that a program can see, and cannot fault.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            match to_write {
                true => {
                    std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
                }
                false => {
                    std::arch::asm!("prefetcht1 [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
                }
            }
            #[cfg(target_arch = "aarch64")]
            match to_write {
                true => {
                    std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
                }
                false => {
                    std::arch::asm!("prfm pldl2keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
                }
            }
        }
        at += 64;
    }
}

/// `to = left op right`, and a copy of that in `also` unless it is null. `seized` is as for `copy`.
///
/// # Safety
/// Each pointer holds `len` bytes, a whole number of elements.
#[inline(never)]
pub(super) unsafe fn reduce(
    reducer: &Reducer,
    [to, also]: [*mut u8; 2],
    [left, right]: [*const u8; 2],
    len: usize,
    seized: [bool; 2],
) {
    // A user's elements may be of any size, and its function may prefer long calls.
    let block = if matches!(reducer, Reducer::BuiltIn(_)) {
        BLOCK
    } else {
        len
    };
    let mut at = 0;
    while at < len {
        let step = block.min(len - at);
        let ahead = (at + AHEAD).min(len)..(at + AHEAD + BLOCK).min(len);
        prefetch(to, ahead.clone(), true);
        if left != to {
            prefetch(left, ahead.clone(), seized[0]);
        }
        if right != to {
            prefetch(right, ahead.clone(), seized[1]);
        }
        if !also.is_null() {
            prefetch(also, ahead, true);
        }
        // SAFETY: `at + step` is within `len`, and `BLOCK` is a multiple of all built-in types.
        unsafe {
            reducer.apply(to.add(at), left.add(at), right.add(at), step);
            if !also.is_null() {
                ptr::copy(to.add(at), also.add(at), step);
            }
        }
        at += step;
    }
}

/// Whether a copy gains by asking ahead, in a call whose buffers hold `total` bytes.
pub(super) fn is_cold(to: &Span, from: &Span, traded: bool, total: usize) -> bool {
    match (to.space, from.space) {
        _ if total > LAST_CACHE => true,
        (Space::Slot(..), _) => !traded,
        // Once the output has left the core's cache, a string copy saves reading it in.
        (_, Space::Slot(..)) => !traded || total <= CORE_CACHE,
        _ => false,
    }
}

/// Copies a run. `cold` says that a side is in another core's cache, or in none. `seized` says that
/// this rank is the next to write where it now reads: taking those lines for its own at once saves
/// a second trip to the other core.
///
/// # Safety
/// Both pointers hold `len` bytes.
#[inline(never)]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize, cold: bool, seized: bool) {
    #[cfg(target_arch = "x86_64")]
    if cold && to.addr().abs_diff(from.addr()) >= len && *crate::processor::IS_SKYLAKE {
        // SAFETY: the runs are apart, and the processor has AVX2.
        return unsafe { x86::copy(to, from, len, seized) };
    }
    let _ = (cold, seized);
    // SAFETY: the caller's promise.
    unsafe { ptr::copy(from, to, len) }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::__m256i;

    use super::{AHEAD, prefetch};

    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize, seized: bool) {
        let mut at = 0;
        while at + 64 <= len {
            if at + AHEAD < len {
                prefetch(to, at + AHEAD..at + AHEAD + 1, true);
                prefetch(from, at + AHEAD..at + AHEAD + 1, seized);
            }
            // SAFETY: these 64 bytes are within both runs.
            unsafe {
                to.add(at)
                    .cast::<[__m256i; 2]>()
                    .write_unaligned(from.add(at).cast::<[__m256i; 2]>().read_unaligned())
            };
            at += 64;
        }
        // SAFETY: the rest of both runs.
        unsafe { std::ptr::copy_nonoverlapping(from.add(at), to.add(at), len - at) };
    }
}
