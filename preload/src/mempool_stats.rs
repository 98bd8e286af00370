//! A mempool's statistics and trims. The driver counts what it has served itself, and we add what we have served.
//!
//! A mempool's reserved bytes are its used bytes and the free memory in the device's pools, all of which it could use.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use gpuarena_gpu_sys::{RELEASE_THRESHOLD, RESERVED_NOW, RESERVED_PEAK, USED_NOW, USED_PEAK};

use crate::captures::NoCapture;
use crate::mempools::{self, MemPool, Reserved};
use crate::pool::Memory;

struct Sample {
    reserved: usize,
    peak_reserved: usize,
    peak_held: usize,
}

/// Reads the pools' figures, and brings the mempool's peak up to date.
fn sample(mempool: &MemPool) -> Sample {
    let (mut live, mut held, mut idle, mut peak_held) = (0, 0, 0, 0);
    for allocator in mempools::allocators_on(mempool.device).filter(|_| mempool.has_served()) {
        let stats = allocator.with_pool(|pool| pool.stats(Memory::Device)).unwrap_or_default();
        live += stats.live_bytes as usize;
        held += stats.held_bytes as usize;
        idle += stats.idle_bytes as usize;
        peak_held += stats.peak_held_bytes as usize;
    }
    let used = mempool.used.load(Relaxed);
    // Without blocks, it has no share in the pages that other blocks keep from being trimmed.
    let reserved = if used == 0 { idle } else { used + held.saturating_sub(live) };
    let mut known = mempool.reserved.lock();
    if peak_held > known.peak_held_at_reset {
        known.peak = known.peak.max(peak_held.saturating_sub(live.saturating_sub(used)));
    }
    known.peak = known.peak.max(reserved).max(mempool.peak_used.load(Relaxed));
    Sample { reserved, peak_reserved: known.peak, peak_held }
}

/// Adds our share to the driver's answer.
///
/// # Safety
/// The driver has just written the attribute to `value`.
pub unsafe fn correct_attribute(handle: usize, attribute: c_int, value: *mut c_void) {
    let Some(mempool) = mempools::find(handle) else { return };
    let ours = match attribute {
        USED_NOW => mempool.used.load(Relaxed),
        USED_PEAK => mempool.peak_used.load(Relaxed),
        RESERVED_NOW => sample(mempool).reserved,
        RESERVED_PEAK => sample(mempool).peak_reserved,
        _ => return,
    };
    // SAFETY: these attributes are 64 bits wide.
    unsafe { value.cast::<usize>().write_unaligned(value.cast::<usize>().read_unaligned() + ours) };
}

/// Follows a change of an attribute. The driver accepts only zero for a peak, which resets it.
///
/// # Safety
/// The driver has just read the attribute from `value`.
pub unsafe fn follow_attribute(handle: usize, attribute: c_int, value: *const c_void) {
    let Some(mempool) = mempools::find(handle) else { return };
    match attribute {
        RELEASE_THRESHOLD => {
            // SAFETY: this attribute is 64 bits wide.
            mempools::set_threshold(mempool, unsafe { value.cast::<usize>().read_unaligned() })
        }
        USED_PEAK => mempool.peak_used.store(mempool.used.load(Relaxed), Relaxed),
        RESERVED_PEAK => {
            let now = sample(mempool);
            *mempool.reserved.lock() = Reserved { peak: now.reserved, peak_held_at_reset: now.peak_held };
        }
        _ => {}
    }
}

/// Returns free memory until the mempool has `keep` bytes reserved.
pub fn trim(handle: usize, keep: usize) {
    let Some(mempool) = mempools::find(handle).filter(|mempool| mempool.has_served()) else { return };
    sample(mempool);
    let (keep, no_capture) = (keep.saturating_sub(mempool.used.load(Relaxed)), NoCapture::get());
    mempools::allocators_on(mempool.device)
        .for_each(|allocator| allocator.trim_to(keep, no_capture.as_ref()));
}
