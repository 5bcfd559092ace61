//! What this processor needs in order to pass cache lines between cores quickly.

use std::ptr;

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

/// Whether this is a Skylake or Cascade Lake server. There `memcpy`'s `rep movsb` is slow on lines
/// that another core holds; elsewhere it beats a vector loop.
#[inline]
pub(super) fn has_slow_string_moves() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        static FOUND: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            #[allow(unused_unsafe, reason = "newer compilers call it safe")]
            // SAFETY: every x86-64 processor has this leaf.
            let signature = unsafe { std::arch::x86_64::__cpuid(1) }.eax;
            // Family 6, model 0x55.
            signature & 0x0fff_0ff0 == 0x0005_0650 && is_x86_feature_detected!("avx2")
        });
        *FOUND
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Copies to or from a chunk of a pool.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[inline]
pub(super) unsafe fn copy_chunk(from: *const u8, to: *mut u8, len: usize) {
    let whole_lines = if has_slow_string_moves() {
        len / 64 * 64
    } else {
        0
    };
    // SAFETY: the loop covers the first `whole_lines` bytes, and `memcpy` the rest.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if whole_lines > 0 {
            // In assembly, since the compiler would turn a loop back into `memcpy`.
            std::arch::asm!(
                "2:",
                "vmovdqu ymm0, [rsi + rax]",
                "vmovdqu [rdi + rax], ymm0",
                "vmovdqu ymm1, [rsi + rax + 32]",
                "vmovdqu [rdi + rax + 32], ymm1",
                "add rax, 64",
                "cmp rax, rdx",
                "jb 2b",
                "vzeroupper",
                in("rsi") from, in("rdi") to, in("rdx") whole_lines, inout("rax") 0usize => _,
                clobber_abi("C"), options(nostack),
            );
        }
        ptr::copy_nonoverlapping(
            from.add(whole_lines),
            to.add(whole_lines),
            len - whole_lines,
        );
    }
}
