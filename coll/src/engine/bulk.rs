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

#[inline(always)]
fn prefetch_line(line: *const u8, to_write: bool) {
    macro_rules! ask {
        ($instruction:literal) => {
            // SAFETY: a prefetch changes no state that a program can see, and cannot fault.
            unsafe {
                std::arch::asm!($instruction, in(reg) line, options(nostack, preserves_flags, readonly))
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    match to_write {
        true => ask!("prefetchw [{}]"),
        false => ask!("prefetcht1 [{}]"),
    }
    #[cfg(target_arch = "aarch64")]
    match to_write {
        true => ask!("prfm pstl1keep, [{}]"),
        false => ask!("prfm pldl2keep, [{}]"),
    }
}

/// Asks for the lines of `len` bytes. A constant length leaves no loop, which matters where a core
/// is shared with another hardware thread: there the count of instructions sets the speed.
#[inline(always)]
pub(super) fn prefetch(data: *const u8, len: usize, to_write: bool) {
    let mut at = 0;
    while at < len {
        prefetch_line(data.wrapping_add(at), to_write);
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
    for (operand, seized) in [(left, seized[0]), (right, seized[1])] {
        if seized || operand == to {
            prefetch(operand, AHEAD.min(len), true);
        }
    }
    let mut at = 0;
    while at < len {
        let step = block.min(len - at);
        if at + AHEAD + BLOCK <= len {
            let ahead = |data: *const u8| data.wrapping_add(at + AHEAD);
            prefetch(ahead(to), BLOCK, true);
            for (operand, seized) in [(left, seized[0]), (right, seized[1])] {
                match seized {
                    _ if operand == to => {}
                    true => prefetch(ahead(operand), BLOCK, true),
                    false => prefetch(ahead(operand), BLOCK, false),
                }
            }
            if !also.is_null() {
                prefetch(ahead(also), BLOCK, true);
            }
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
        return unsafe {
            match seized {
                true => x86::copy::<true>(to, from, len),
                false => x86::copy::<false>(to, from, len),
            }
        };
    }
    let _ = (cold, seized);
    // SAFETY: the caller's promise.
    unsafe { ptr::copy(from, to, len) }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_storeu_si256};

    use super::{AHEAD, prefetch};

    /// What is copied between two looks at the length.
    const STEP: usize = 256;

    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn copy<const SEIZED: bool>(to: *mut u8, from: *const u8, len: usize) {
        if SEIZED {
            prefetch(from, AHEAD.min(len), true);
        }
        let mut at = 0;
        while at + STEP <= len {
            if at + AHEAD + STEP <= len {
                prefetch(to.wrapping_add(at + AHEAD), STEP, true);
                prefetch(from.wrapping_add(at + AHEAD), STEP, SEIZED);
            }
            for at in (0..STEP / 32).map(|vector| at + 32 * vector) {
                // SAFETY: these 32 bytes are within both runs.
                unsafe {
                    _mm256_storeu_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()))
                };
            }
            at += STEP;
        }
        // SAFETY: the rest of both runs.
        unsafe { std::ptr::copy_nonoverlapping(from.add(at), to.add(at), len - at) };
    }
}
