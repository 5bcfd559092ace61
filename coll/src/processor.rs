//! What this machine's processor is good at.

use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Isa {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// The widest vectors that it has.
pub(crate) fn widest() -> Isa {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        let wide = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq");
        return if wide { Isa::Avx512 } else { Isa::Avx2 };
    }
    Isa::Baseline
}

/// The Skylake and Cascade Lake servers: they have AVX-512 but not yet "fast short REP MOV". Their
/// clock drops under 512-bit code, and their string copies are slow on another core's lines.
#[cfg(target_arch = "x86_64")]
pub(crate) static IS_SKYLAKE: LazyLock<bool> = LazyLock::new(|| {
    #[allow(unused_unsafe, reason = "older compilers need it")]
    // SAFETY: a processor with AVX-512 has this leaf.
    let features = || unsafe { std::arch::x86_64::__cpuid_count(7, 0) };
    widest() == Isa::Avx512 && features().edx & (1 << 4) == 0
});

/// The vectors that reduce fastest.
pub(crate) static BEST: LazyLock<Isa> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    if *IS_SKYLAKE {
        return Isa::Avx2;
    }
    widest()
});
