//! The fences that are taken ahead of need, so that other streams and captures find freed memory clean.

use super::Space;
use super::cold::ColdGuard;
use crate::arena::{Arena, Bound, Pressure};
use crate::base::{MIB, Result, Stream};
use crate::fence::StreamKey;
use crate::pages::PAGE;

/// With `trim_after`, this much of what is free may have no fence, and so may stay in a quiet pool.
const MOST_UNFENCED_WHEN_QUIET: usize = 16 * MIB;

impl Space {
    /// Fences an arena whose cache has passed its threshold, while the caller's stream is known to exist. In a host
    /// function that is left to the stream's next free.
    #[cold]
    #[inline(never)]
    pub(super) fn fence_at_threshold(&self, arena: &Arena, stream: Stream, key: StreamKey) {
        if self.fences.driver().is_in_host_function() {
            return;
        }
        let bound = Bound { arena, stream: if stream.is_legacy() { Stream::LEGACY } else { stream }, key };
        let mut state = arena.lock();
        state.fence_if_possible(&self.fences, Some(bound), Pressure::Low);
        let sheds = state.is_consumer(&arena.counters) && state.surplus() > 0;
        if sheds {
            state.pace_fences(&arena.counters, self.largest_batch());
        }
        state.reset_fence_threshold();
        drop(state);
        let cold = match self.max_idle() {
            Some(_) => Some(self.cold.lock()),
            None => sheds.then(|| self.cold.try_lock()).flatten(),
        };
        if let Some(cold) = cold {
            ColdGuard { space: self, cold }.shed(bound, sheds);
        }
    }

    /// Runs after frees that went to the heap. It fences them if too many bytes have no fence, and applies `max_idle`.
    /// The frees have succeeded, so after a failure, or in a host function, that is left for later.
    pub fn tend_heap(&self, has_waited: bool) {
        let needs_fence = self.heap.lock().has_too_much_unfenced() && self.fences.has_context_events();
        if !(needs_fence || self.max_idle().is_some()) || self.fences.driver().is_in_host_function() {
            return;
        }
        let mut cold = self.lock();
        if needs_fence {
            let _ = cold.reclaimer.fence_context();
        }
        cold.cap_idle(has_waited);
    }
}

impl ColdGuard<'_> {
    /// Takes the fences that will make what is free now clean, and does not wait for them. A context-wide fence could
    /// spoil a capture, so it takes one only if the memory at stake is large beside the room to grow.
    pub fn start_fences(&mut self) -> Result<()> {
        let space = self.space;
        let mut unfenced = space.heap.lock().unfenced.bytes();
        for arena in space.arenas.iter() {
            let mut state = arena.lock();
            state.flush();
            if state.cache.bytes() > 0 && !state.fence_if_possible(&space.fences, None, Pressure::Low) {
                unfenced += state.cache.bytes();
            }
        }
        if unfenced > 0 && space.fences.context_fence_is_cheap() && unfenced > space.budget.room()? / 8 {
            self.reclaimer.drain_all(None, Pressure::Low);
            self.reclaimer.fence_context()?;
        }
        Ok(())
    }

    /// Sets how many bytes frees may leave without a fence. A capture can use only clean memory, and cannot fence the
    /// context to get more. So the bound is the pool's room to grow, and matters only near the limit.
    pub(super) fn review_most_unfenced(&mut self) {
        let (Space { budget, arenas, heap, .. }, told) = (self.space, self.streams.most_unfenced);
        let unused_reserve =
            self.space.policy.reserve.min(budget.held()).saturating_sub(self.space.meter.highest());
        let spare = (budget.known_room() + unused_reserve).max(budget.limit() / 128);
        let spare =
            if self.space.policy.trims_when_quiet { spare.min(MOST_UNFENCED_WHEN_QUIET) } else { spare };
        let share = spare / arenas.count().max(1);
        // The heap's fence is context-wide, and may spoil a capture that the pool has not seen. It gets the whole
        // bound.
        heap.lock().most_unfenced = spare;
        // Taking every arena's lock is slow, so their bound changes in steps, and only if their frees could reach it.
        if share.min(told) < budget.held() && !(told..=told.saturating_mul(2)).contains(&share) {
            self.streams.most_unfenced = share / 8 * 7;
            arenas.iter().for_each(|arena| arena.lock().most_unfenced = self.streams.most_unfenced);
        }
    }

    /// Takes fenced blocks out of the arena of a consumer, or of a pool that is over `max_idle`. In the cache they
    /// would never become clean, because each later free merges with them and gives them its own epoch.
    fn shed(mut self, bound: Bound, is_consumer: bool) {
        let is_over_cap = self.space.max_idle().is_some_and(|cap| self.free_bytes_above(cap) > 0);
        let mut state = bound.arena.lock();
        if (is_consumer || is_over_cap)
            && state.fence_if_possible(&self.space.fences, Some(bound), Pressure::Low)
        {
            self.reclaimer.drain(&mut state, if is_consumer { 0 } else { PAGE });
        }
        drop(state);
        self.reclaimer.collect_if_many();
        self.cap_idle(false);
    }
}
