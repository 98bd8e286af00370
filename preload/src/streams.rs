//! Remembers the allocators of the streams that each thread has used lately, which saves a warm call two queries.
//!
//! The driver reuses a stream's handle, so all entries expire whenever a stream or a context ends. If that bypasses our
//! hooks no block is at risk, because a pool also tells streams apart by their ids.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use gpuarena_gpu_sys::Stream;
use rustc_hash::FxBuildHasher;

use crate::allocator::Allocator;

const SLOTS: usize = 8;
static ERA: AtomicU64 = AtomicU64::new(0);

/// A stream, the era in which it was seen, and its allocator.
type Entry = (Stream, u64, &'static Allocator);

thread_local! {
    static RECENT: [Cell<Option<Entry>>; SLOTS] = const { [const { Cell::new(None) }; SLOTS] };
}

fn slot(stream: Stream) -> usize {
    FxBuildHasher.hash_one(stream.0) as usize % SLOTS
}

#[inline]
pub fn recall(stream: Stream) -> Option<&'static Allocator> {
    let (known, era, allocator) = RECENT.with(|recent| recent[slot(stream)].get())?;
    (known == stream && era == ERA.load(SeqCst)).then_some(allocator)
}

/// A default stream is never remembered, because it is that of whichever context is current.
#[inline]
pub fn remember(stream: Stream, allocator: &'static Allocator) {
    if !matches!(stream, Stream::LEGACY | Stream::PER_THREAD) {
        RECENT.with(|recent| recent[slot(stream)].set(Some((stream, ERA.load(SeqCst), allocator))));
    }
}

/// Call this before the driver's call that ends a stream or a context.
pub fn forget_all() {
    ERA.fetch_add(1, SeqCst);
}
