//! An arena caches the blocks that one stream has freed. That stream may reuse them at once, and others need a fence.

mod directory;
mod fencing;
mod timeline;

pub use directory::Arenas;
pub use fencing::{Bound, Pressure};
pub use timeline::{Cover, Timeline};

use std::sync::Arc;
use std::time::Instant;

use crate::base::{MIB, SpinGuard, SpinLock, Stream};
use crate::blocks::{Batch, Block, Blocks, State, Zone};
use crate::fence::{Fences, LOCK_PATIENCE, StreamKey, ThreadToken};
use crate::fit::{FAST_BIN_LIMIT, FastBins};
use crate::heap::{Cache, Counters};

/// The most arenas that a pool may have.
const MOST_ARENAS: usize = 1280;
/// An arena fences its frees again when they have grown its cache by this much, or by a quarter.
const FENCE_STEP: usize = 2 * MIB;
/// The fast bins may hold one in this many of the live bytes, and always `LEAST_UNMERGED` bytes.
const UNMERGED_SHARE: i64 = 32;
const LEAST_UNMERGED: i64 = 256 << 10;
/// Past both of these bounds the fast bins take only tiny blocks. Larger sizes seldom recur among few live blocks, so
/// they would pile up and slow the call that merges them.
const LEAST_PILE: i64 = 1 << 20;
const PILE_PER_LIVE_BLOCK: i64 = 2 << 10;
/// An arena with no live bytes merges its small blocks, but at most once in this many frees.
const FREES_PER_FRESH_START: u64 = 64;
/// A consumer doubles its `fence_step` while it fences more often than once in this many frees.
const FREES_PER_FENCE: u64 = 256;
/// An arena's refill size doubles each time that the heap has refilled it this often.
const REFILLS_PER_DOUBLING: u32 = 4;
/// An arena whose stream allocates keeps at least this much while the pool has room.
const LEAST_KEPT: usize = 4 * MIB;

#[repr(C, align(128))]
pub struct Arena {
    /// Only the holder of the lock writes these.
    pub counters: Counters,
    /// The blocks that this arena hands out record this number as their origin.
    pub number: u32,
    state: SpinLock<ArenaState>,
}

#[repr(C)]
pub struct ArenaState {
    pub key: StreamKey,
    /// A free that takes the cache above this size is followed by a fence.
    pub fence_threshold: usize,
    /// A free is also followed by a fence if more bytes than this may have none. A capture could not use those bytes,
    /// because it cannot take a context-wide fence.
    pub most_unfenced: usize,
    /// Plain blocks of at least this size bypass the warm path: a request takes the slow one, and a free is followed by
    /// a fence.
    shared_from: usize,
    frees_at_flush: u64,
    pub timeline: Timeline,
    fast_bins: FastBins<Block>,
    pub cache: Cache,
    /// The handle in the call that bound the arena. It is for display: the stream may be gone.
    pub handle: Stream,
    /// The thread of a per-thread stream.
    pub thread: Option<Arc<ThreadToken>>,
    /// An earlier stream left the arena while it had work queued. That work may touch blocks that were handed out then.
    pub has_unclean_past: bool,
    /// The last epoch of the latest such stream. The timeline knows nothing about that epoch or an earlier one.
    unknown_through: u64,
    /// The arena has served another stream before, so a live block from it may be that stream's.
    pub has_changed_stream: bool,
    /// While the pool has room, others take only what is cached above this.
    keep: usize,
    /// Bytes that others have taken since this arena last ran short.
    lost: usize,
    /// The counters' live bytes when the arena was bound.
    live_when_bound: i64,
    /// How often the heap has served this arena.
    refills: u32,
    fence_step: usize,
    frees_at_threshold: u64,
}

impl Arena {
    fn new(blocks: Arc<Blocks>, number: u32) -> Self {
        let state = ArenaState {
            key: StreamKey::NONE,
            fence_threshold: 0,
            most_unfenced: usize::MAX,
            shared_from: usize::MAX,
            frees_at_flush: 0,
            timeline: Timeline::default(),
            fast_bins: FastBins::default(),
            cache: Cache::new(blocks.clone(), blocks.new_owner()),
            handle: Stream::NONE,
            thread: None,
            has_unclean_past: false,
            unknown_through: 0,
            has_changed_stream: false,
            keep: 0,
            lost: 0,
            live_when_bound: 0,
            refills: 0,
            fence_step: FENCE_STEP,
            frees_at_threshold: 0,
        };
        Self { counters: Counters::default(), number, state: SpinLock::new(state) }
    }

    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, ArenaState> {
        self.state.lock()
    }

    /// Locks the arena for a warm call. A caller in a host function does not wait for the lock, because its holder may
    /// be in a driver call that waits for that host function.
    #[inline(always)]
    pub fn lock_warm(&self, fences: &Fences) -> Option<SpinGuard<'_, ArenaState>> {
        self.state.lock_unless(|| fences.driver().is_in_host_function())
    }

    /// Waits briefly for the lock. It is for a call that must not wait for the GPU, and may not call the driver.
    pub fn lock_soon(&self) -> Option<SpinGuard<'_, ArenaState>> {
        let started = Instant::now();
        self.state.lock_unless(|| started.elapsed() > LOCK_PATIENCE)
    }

    /// Does not wait for the lock, whose holder may have been preempted.
    pub fn try_lock(&self) -> Option<SpinGuard<'_, ArenaState>> {
        self.state.try_lock()
    }

    /// Gives the empty arena to another stream.
    pub fn bind(
        &self,
        key: StreamKey,
        handle: Stream,
        thread: Option<Arc<ThreadToken>>,
        fence_threshold: usize,
        most_unfenced: usize,
    ) {
        let mut state = self.lock();
        debug_assert!(state.cache.bytes() == 0);
        (state.key, state.handle, state.thread, state.fence_threshold) =
            (key, handle, thread, fence_threshold);
        state.has_changed_stream = self.counters.allocations() > 0;
        (state.most_unfenced, state.shared_from) = (most_unfenced, usize::MAX);
        (state.keep, state.lost, state.live_when_bound) = (0, 0, self.counters.live());
        (state.refills, state.fence_step, state.frees_at_threshold) = (0, FENCE_STEP, self.counters.frees());
        let (was_clean, last_epoch) = (state.timeline.is_all_clean(), state.timeline.restart());
        if !was_clean {
            (state.has_unclean_past, state.unknown_through) = (true, last_epoch);
        }
    }
}

impl ArenaState {
    /// Returns a small block that was freed here. It is still in the address index.
    #[inline(always)]
    pub fn take_from_fast_bin(&mut self, size: usize) -> Option<Block> {
        self.fast_bins.pop(size)
    }

    /// Cuts a block from the cache. Small blocks are merged first wherever a new pool would have had to grow, so
    /// that the layout does not depend on how much is mapped.
    #[inline(always)]
    pub fn take(&mut self, zone: Zone, size: usize) -> Option<Block> {
        if self.is_shared(zone, size) {
            return None;
        }
        self.cache.take(zone, size, size >= MIB).or_else(|| self.take_after_flush(zone, size))
    }

    #[inline(never)]
    fn take_after_flush(&mut self, zone: Zone, size: usize) -> Option<Block> {
        self.flush_zone(zone);
        self.cache.take(zone, size, true)
    }

    /// Takes a block that the stream has freed, and that `counters` has counted. Returns whether a fence is due.
    #[inline(always)]
    #[must_use]
    pub fn put(&mut self, block: Block, counters: &Counters) -> bool {
        block.set_epoch(self.timeline.stamp());
        if counters.live() == 0 && counters.frees() - self.frees_at_flush >= FREES_PER_FRESH_START {
            return self.start_afresh(block, counters);
        }
        let is_small = block.size() < FAST_BIN_LIMIT && !block.zone().is_stack();
        if is_small && self.may_leave_unmerged(block, counters) && self.fast_bins.push(block) {
            block.set_state(State::DETACHED);
            return false;
        }
        let is_shared = self.is_shared(block.zone(), block.size());
        self.timeline.count_unfenced(self.cache.put(block));
        is_shared || self.is_fence_due()
    }

    /// Takes what the stream has cut off a block that stays live. The fast bins get none of it, whatever its size,
    /// because it lies among large blocks. Even with nothing to take, the stream now has work without a fence.
    pub fn put_remnants(&mut self, remnants: Batch) {
        let epoch = self.timeline.stamp();
        for block in remnants.into_blocks() {
            block.set_epoch(epoch);
            self.timeline.count_unfenced(self.cache.put(block));
        }
    }

    #[inline(always)]
    fn is_shared(&self, zone: Zone, size: usize) -> bool {
        size >= self.shared_from && !zone.is_stack()
    }

    #[inline(always)]
    pub fn is_fence_due(&self) -> bool {
        let bytes = self.cache.bytes();
        bytes > self.fence_threshold || (bytes > self.most_unfenced && self.has_too_much_unfenced())
    }

    /// A registered stream is exempt, because others can fence it at any time. The legacy stream is not, because some
    /// captures forbid its use.
    #[inline(always)]
    fn has_too_much_unfenced(&self) -> bool {
        self.timeline.unfenced_bytes() > self.most_unfenced
            && self.key.trusted_stream().is_none_or(Stream::is_legacy)
    }

    #[inline(always)]
    fn may_leave_unmerged(&self, block: Block, counters: &Counters) -> bool {
        let unmerged = self.fast_bins.bytes() as i64;
        let is_within_share = unmerged * UNMERGED_SHARE < counters.live();
        let piles_up = || unmerged >= LEAST_PILE && unmerged >= counters.live_blocks() * PILE_PER_LIVE_BLOCK;
        unmerged < LEAST_UNMERGED || (is_within_share && (block.zone() == Zone::TINY || !piles_up()))
    }

    /// Merges the small blocks into the cache, where searches and byte counts see them.
    pub fn flush(&mut self) {
        self.fast_bins.flush(0..FAST_BIN_LIMIT, |block| _ = self.cache.put(block));
    }

    pub fn flush_zone(&mut self, zone: Zone) {
        self.fast_bins.flush(zone.sizes(), |block| _ = self.cache.put(block));
    }

    /// Takes the freed block that was the last one live, and flushes the fast bins. The arena is then as it was before
    /// the first allocation, so a program that repeats itself gets the same addresses again.
    #[cold]
    #[inline(never)]
    fn start_afresh(&mut self, last: Block, counters: &Counters) -> bool {
        self.frees_at_flush = counters.frees();
        let is_shared = self.is_shared(last.zone(), last.size());
        self.cache.put(last);
        self.flush();
        self.timeline.count_unfenced(self.cache.bytes());
        is_shared || self.is_fence_due()
    }

    /// Panics unless the fast bins and the cache are consistent. Returns the bytes in both.
    #[cfg(any(test, feature = "sim"))]
    pub fn validate(&self) -> usize {
        self.fast_bins.validate();
        self.cache.validate();
        self.fast_bins.bytes() + self.cache.bytes()
    }

    /// Returns whether the work before a free with `epoch` has finished, even if that was an earlier stream's.
    pub fn has_finished(&self, epoch: u64) -> bool {
        epoch > self.unknown_through && self.timeline.is_clean(epoch)
    }

    /// Sets whether large blocks bypass the warm path, so that all streams choose among the same ones.
    pub fn share_large_blocks(&mut self, shares: bool) {
        self.shared_from = if shares { Zone::LARGE.smallest_block() } else { usize::MAX };
    }

    /// Sets the next fence for when the cache has grown noticeably.
    pub fn reset_fence_threshold(&mut self) {
        self.fence_threshold = self.cache.bytes() + self.fence_step.max(self.cache.bytes() / 4);
    }

    /// Doubles `fence_step`, up to `most`, if only a few frees have come since the last fence. It is for a consumer,
    /// which would otherwise record an event for nearly every free.
    pub fn pace_fences(&mut self, counters: &Counters, most: usize) {
        if counters.frees() - std::mem::replace(&mut self.frees_at_threshold, counters.frees())
            < FREES_PER_FENCE
        {
            self.fence_step = (2 * self.fence_step).min(most).max(FENCE_STEP);
        }
    }

    /// Returns how much to take from the heap at a time, up to `most`. It grows for a stream that keeps coming back.
    pub fn refill_size(&self, most: usize) -> usize {
        match self.refills / REFILLS_PER_DOUBLING {
            0 | 1 => 0,
            doublings => most.min(MIB << doublings.min(16)),
        }
    }

    pub fn note_refill(&mut self) {
        self.refills = self.refills.saturating_add(1);
    }

    /// Returns the cached bytes that others may take while the pool has room.
    pub fn surplus(&self) -> usize {
        self.cache.bytes().saturating_sub(if self.is_orphan() { 0 } else { self.keep })
    }

    /// Returns whether the arena has no stream, or its stream has ended with its thread.
    pub fn is_orphan(&self) -> bool {
        self.key == StreamKey::NONE || self.thread.as_ref().is_some_and(|thread| thread.has_ended())
    }

    /// Returns whether the stream is a *consumer*: one that frees more than it allocates, and so will not reuse it all.
    pub fn is_consumer(&self, counters: &Counters) -> bool {
        counters.live() < self.live_when_bound
    }

    /// Detaches a cached block for another owner.
    pub fn surrender(&mut self, block: Block) {
        self.cache.remove(block);
        self.lost += block.size();
    }

    /// Surrenders every block of at least `size` bytes, or only the clean ones.
    pub fn surrender_all(&mut self, size: usize, only_clean: bool) -> Batch {
        let blocks =
            self.cache.remove_all(size, |block| !only_clean || self.timeline.is_clean(block.epoch()));
        self.lost += blocks.bytes();
        blocks
    }

    /// Notes that the cache could not serve `size` bytes. If others had taken from it, it keeps more from now
    /// on, so that streams stop taking the same memory from each other.
    pub fn ran_short(&mut self, size: usize) {
        let regret = std::mem::take(&mut self.lost);
        let kept = self.keep.max(LEAST_KEPT);
        self.keep = kept.saturating_add(regret.min(kept.saturating_add(size)));
    }
}
