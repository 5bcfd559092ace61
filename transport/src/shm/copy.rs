//! The ways to copy a message from one core to another.
//!
//! Which is fastest depends on the processor, on whether the two cores share a cache, and on the
//! size. They differ severalfold, so the [tuner](super::tuner) measures them.

use std::ptr;

/// How a message's payload is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// Both ends use vector loads and stores.
    Vector,
    /// The sender writes past the caches. That wins where memory is nearer than the other's cache.
    StreamIn,
    /// Both ends use libc's `memcpy`, which for these sizes is mostly a string instruction.
    Memcpy,
    /// As `TwoStreams`, and each end asks ahead for the lines of the chunks.
    Prefetch,
    /// As `Vector`, but each end copies the two halves of a record side by side.
    TwoStreams,
    /// The receiver writes mostly past the caches, which spares it reading in the buffer that it fills.
    StreamOut,
    /// Both ends write past the caches.
    StreamBoth,
    /// Each end has the kernel copy half, straight from buffer to buffer.
    SingleCopy,
}

/// Smaller messages are over before it could gain.
const PREFETCH_FROM: usize = 16 << 10;
/// Smaller messages have records that are too short for it.
const TWO_STREAMS_FROM: usize = 256 << 10;
/// Smaller messages are left in the receiver's cache, where the program is about to read them.
const STREAM_OUT_FROM: usize = 8 << 20;
/// glibc's `memcpy` takes to string instructions above this size.
const SHORT: usize = 2048;
/// The bytes that each round of a loop copies.
const BLOCK: usize = 256;

impl Method {
    pub(super) const ALL: [Method; 8] = [
        Method::Vector,
        Method::StreamIn,
        Method::Memcpy,
        Method::Prefetch,
        Method::TwoStreams,
        Method::StreamOut,
        Method::StreamBoth,
        Method::SingleCopy,
    ];

    /// Whether it is a way to move a message of this size through the pool, on this processor.
    pub(super) fn suits_pool(self, len: usize) -> bool {
        match self {
            Method::Vector | Method::Memcpy => true,
            Method::StreamIn => loops::are_available(),
            Method::Prefetch => len >= PREFETCH_FROM && loops::are_available(),
            Method::TwoStreams => len >= TWO_STREAMS_FROM && loops::are_available(),
            Method::StreamOut | Method::StreamBoth => {
                len >= STREAM_OUT_FROM && loops::are_available()
            }
            Method::SingleCopy => false,
        }
    }

    /// Copies from the sender's buffer to a chunk.
    ///
    /// # Safety
    /// As for `ptr::copy_nonoverlapping`.
    #[inline]
    pub(super) unsafe fn copy_in(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Method::Memcpy => ptr::copy_nonoverlapping(from, to, len),
                Method::StreamIn | Method::StreamBoth => {
                    copy_by_lines(loops::streaming, from, to, len)
                }
                Method::Prefetch => copy_by_lines(loops::fetching_target, from, to, len),
                Method::TwoStreams | Method::StreamOut => {
                    copy_by_lines(loops::two_streams, from, to, len)
                }
                _ => copy_by_lines(loops::plain, from, to, len),
            }
        }
    }

    /// Copies from a chunk to the receiver's buffer.
    ///
    /// # Safety
    /// As for `ptr::copy_nonoverlapping`.
    #[inline]
    pub(super) unsafe fn copy_out(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Method::Memcpy => ptr::copy_nonoverlapping(from, to, len),
                Method::TwoStreams => copy_by_lines(loops::two_streams, from, to, len),
                Method::StreamOut => copy_by_lines(loops::mostly_streaming, from, to, len),
                Method::StreamBoth => copy_by_lines(loops::streaming, from, to, len),
                Method::Prefetch | Method::StreamIn => {
                    copy_by_lines(loops::fetching_source, from, to, len)
                }
                _ => copy_by_lines(loops::plain, from, to, len),
            }
        }
    }
}

/// Asks for a cache line in order to write it.
#[inline(always)]
pub(super) fn prefetch_for_writing(line: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

/// Copies without string instructions. For a few KiB they gain nothing, and on AMD's cores they are
/// ten times slower when the two addresses lie near the same place in their pages.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
pub(super) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    let mut done = 0;
    // SAFETY: each part lies within the first `len` bytes.
    unsafe {
        while len - done > SHORT {
            // The compiler would join copies of a known length into one.
            let part = std::hint::black_box(SHORT);
            ptr::copy_nonoverlapping(from.add(done), to.add(done), part);
            done += part;
        }
        ptr::copy_nonoverlapping(from.add(done), to.add(done), len - done);
    }
}

/// Has `lines` copy to the whole cache lines of the target, in blocks of four, and copies the bytes
/// around those.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
unsafe fn copy_by_lines(
    lines: unsafe fn(*const u8, *mut u8, usize),
    from: *const u8,
    to: *mut u8,
    len: usize,
) {
    let head = to.addr().wrapping_neg() % 64;
    let body = len.saturating_sub(head) / BLOCK * BLOCK;
    // SAFETY: the three parts make up `len` bytes, and the body is as the loops need it.
    unsafe {
        if body == 0 || !loops::are_available() {
            return copy_short(from, to, len);
        }
        ptr::copy_nonoverlapping(from, to, head);
        lines(from.add(head), to.add(head), body);
        ptr::copy_nonoverlapping(
            from.add(head + body),
            to.add(head + body),
            len - head - body,
        );
    }
}

/// The loops are in assembly, since the compiler would turn them back into `memcpy`.
#[cfg(target_arch = "x86_64")]
mod loops {
    use super::BLOCK;

    #[inline]
    pub(super) fn are_available() -> bool {
        is_x86_feature_detected!("avx")
    }

    /// The instructions that copy `$count` lines, and advance the registers `$from` and `$to`.
    #[rustfmt::skip]
    macro_rules! copy_lines {
        ($from:literal, $to:literal, $count:literal, $fetch:literal, $store:literal) => {
            concat!(
                ".rept ", $count, "\n",
                $fetch, "\n",
                "vmovdqu ymm0, [", $from, "]\n",
                "vmovdqu ymm1, [", $from, " + 32]\n",
                $store, " [", $to, "], ymm0\n",
                $store, " [", $to, " + 32], ymm1\n",
                "add ", $from, ", 64\n",
                "add ", $to, ", 64\n",
                ".endr",
            )
        };
    }

    /// A loop that cuts its bytes into a front, copied from `rsi` to `rdi`, and a back, copied from
    /// `r8` to `r9`. For each it is given the lines of a round, a prefetch and the kind of store.
    macro_rules! copy_loop {
        (
            $name:ident,
            ($front:literal, $front_fetch:literal, $front_store:literal),
            ($back:literal, $back_fetch:literal, $back_store:literal),
            $finish:literal
        ) => {
            /// # Safety
            /// As for `ptr::copy_nonoverlapping`. The loops must be available, `to` must be a
            /// multiple of 64, and `len` a multiple of `BLOCK` other than 0.
            #[inline]
            pub(super) unsafe fn $name(from: *const u8, to: *mut u8, len: usize) {
                const { assert!(($front + $back) * 64 == BLOCK) };
                let front = len / BLOCK * 64 * $front;
                // SAFETY: the loop covers `len` bytes, and a prefetch never faults.
                unsafe {
                    std::arch::asm!(
                        "2:",
                        copy_lines!("rsi", "rdi", $front, $front_fetch, $front_store),
                        copy_lines!("r8", "r9", $back, $back_fetch, $back_store),
                        "dec rdx",
                        "jnz 2b",
                        $finish,
                        "vzeroupper",
                        in("rsi") from, in("rdi") to,
                        in("r8") from.add(front), in("r9") to.add(front),
                        in("rdx") len / BLOCK,
                        clobber_abi("C"), options(nostack),
                    )
                }
            }
        };
    }

    copy_loop!(plain, (4, "", "vmovdqa"), (0, "", ""), "");
    // A core keeps more lines in flight along two streams than along one.
    copy_loop!(two_streams, (2, "", "vmovdqa"), (2, "", "vmovdqa"), "");
    // The processor's own prefetcher stops at each page, and asks for no line in order to write it.
    copy_loop!(
        fetching_source,
        (2, "prefetcht0 [rsi + 512]", "vmovdqa"),
        (2, "prefetcht0 [r8 + 512]", "vmovdqa"),
        ""
    );
    copy_loop!(
        fetching_target,
        (2, "prefetchw [rdi + 512]", "vmovdqa"),
        (2, "prefetchw [r9 + 512]", "vmovdqa"),
        ""
    );
    // Only a fence orders streaming stores before the store that tells of them.
    copy_loop!(
        streaming,
        (4, "prefetcht0 [rsi + 1024]", "vmovntdq"),
        (0, "", ""),
        "sfence"
    );
    // One core's streaming stores do not fill the path to memory, so ordinary ones add to them.
    copy_loop!(
        mostly_streaming,
        (3, "", "vmovntdq"),
        (1, "prefetchw [r9 + 512]", "vmovdqa"),
        "sfence"
    );
}

#[cfg(not(target_arch = "x86_64"))]
mod loops {
    pub(super) use super::{
        copy_short as two_streams, copy_short as fetching_source, copy_short as fetching_target,
        copy_short as mostly_streaming, copy_short as plain, copy_short as streaming,
    };

    pub(super) fn are_available() -> bool {
        false
    }
}

#[cfg(test)]
#[test]
fn every_method_copies_just_its_bytes() {
    let mut rng = fastrand::Rng::with_seed(1);
    let source: Vec<u8> = (0..6000).map(|_| rng.u8(1..)).collect();
    for method in Method::ALL {
        for copy in [Method::copy_in, Method::copy_out] {
            for most in [700, 5800].repeat(50) {
                let (from, to, len) = (rng.usize(..100), rng.usize(..100), rng.usize(..most));
                let (mut target, mut wanted) = (vec![0; 6000], vec![0; 6000]);
                // SAFETY: both ranges lie within their vectors.
                unsafe {
                    copy(
                        method,
                        source.as_ptr().add(from),
                        target.as_mut_ptr().add(to),
                        len,
                    )
                };
                wanted[to..to + len].copy_from_slice(&source[from..from + len]);
                assert!(
                    target == wanted,
                    "{method:?}, {len} bytes from {from} to {to}"
                );
            }
        }
    }
}
