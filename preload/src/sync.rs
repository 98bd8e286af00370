//! The atomics of the files that `tests/interleavings` checks. That test swaps in its own.

pub use std::sync::atomic::AtomicPtr;
