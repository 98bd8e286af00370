//! The atomics and thread calls of the files that `tests/interleavings` checks. That test swaps in loom's.

pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};
pub use std::thread::{sleep, yield_now};

pub(super) use super::barrier;

/// The atomics that lie in statics or in zeroed memory. Loom's cannot, so the test has other stand-ins for these.
pub mod zeroed {
    pub use std::alloc::alloc_zeroed;
    pub use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
}

/// A thread earns a lock's bias by taking it this many times in a row, which costs about one heavy barrier.
pub const FIRST_STREAK: u32 = 1024;
/// A running thread holds a lock for about this many spins.
pub const BRIEF_SPINS: u32 = 64;

/// Identifies the calling thread by a non-zero multiple of 8 that no other living thread has.
#[inline(always)]
pub fn thread_word() -> usize {
    let word: usize;
    // SAFETY: the ABI keeps the thread pointer there. A thread-local variable would cost a call in a shared library.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) word, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) word, options(nostack, readonly, preserves_flags));
    }
    word
}
