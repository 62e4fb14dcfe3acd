//! A hint to the processor, for tables that are too large for its caches.

const CACHE_LINE: usize = 64;

/// Starts to fetch the first `lines` cache lines of `value`, so that several misses overlap.
#[inline]
pub(crate) fn prefetch<T>(value: &T, lines: usize) {
    let start = std::ptr::from_ref(value).cast::<i8>();
    for line in (0..lines).map(|line| start.wrapping_add(line * CACHE_LINE)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads and changes nothing, wherever it points, and every x86-64
        // processor has SSE.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line);
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch reads and changes nothing, wherever it points.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let _ = line;
    }
}
