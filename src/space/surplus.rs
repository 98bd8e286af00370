//! The stages that move free blocks between the arenas and the heap before the pool grows.

use super::slow_path::Attempt;
use crate::arena::{ArenaState, Pressure};
use crate::base::{MIB, Result};
use crate::blocks::{Batch, Block, Zone};
use crate::fence::{Fence, unless_capturing};

/// One attempt looks at no more than this many blocks of a cache.
pub(super) const MOST_TAKEN: usize = 256;
/// A stream that cannot be fenced itself gets a context-wide fence once its arena can spare this much, or an eighth of
/// the limit. Below that, the pool grows instead.
const WORTH_A_CONTEXT_FENCE: usize = 256 * MIB;

/// Memory in other arenas that would serve a request once it is clean.
#[derive(Default)]
pub(super) struct Prospects {
    pub fences: Vec<Fence>,
    pub unclean: usize,
}

/// Returns the clean ones among an arena's first `MOST_TAKEN` blocks of `zone` that have at least `size` bytes.
pub(super) fn clean_blocks(state: &ArenaState, zone: Zone, size: usize) -> Vec<Block> {
    let examined = state.cache.at_least(zone, size).take(MOST_TAKEN);
    examined.filter(|block| state.timeline.is_clean(block.epoch())).collect()
}

impl Attempt<'_, '_> {
    /// Moves clean blocks that other arenas can spare to the heap, and starts the fences that
    /// would make more of them clean.
    pub fn take_surplus(&mut self) -> Result<Prospects> {
        let (space, need) = (self.space, self.need);
        let context_fence_is_cheap = space.fences.context_fence_is_cheap();
        let worth_a_context_fence = WORTH_A_CONTEXT_FENCE.min(space.budget.limit() / 8);
        // Large blocks are few, so smaller ones are worth a look too: they may merge with the heap's.
        let useful = if need.zone.is_large() { need.size / 4 } else { need.size };
        let mut prospects = Prospects::default();
        for arena in space.arenas.iter() {
            if self.is_home(arena) {
                continue;
            }
            let Some(mut state) = arena.try_lock() else { continue };
            if state.thread.is_some() && state.is_orphan() {
                drop(state);
                self.cold.reclaimer.retire(arena);
                continue;
            }
            state.flush_zone(need.zone);
            if state.surplus() == 0 || state.cache.at_least(need.zone, useful).next().is_none() {
                continue;
            }
            let is_worth_a_fence = state.surplus() >= 2 * self.refill_size;
            let fenced = !is_worth_a_fence
                || state.fence_if_possible(&space.fences, self.caller.bound(), Pressure::Low);
            if !fenced
                && context_fence_is_cheap
                && state.surplus() >= worth_a_context_fence
                && let Some(fence) = unless_capturing(space.fences.after_all(space.location))?
            {
                state.timeline.close(fence);
            }
            state.timeline.poll()?;
            let clean = clean_blocks(&state, need.zone, useful);
            clean.iter().for_each(|&block| state.surrender(block));
            if self.cold.reclaimer.take_clean(&mut state, Batch::from_iter(clean))
                && space.heap.lock().clean.find(need, false).is_some()
            {
                return Ok(Prospects::default());
            }
            prospects.fences.extend(state.timeline.latest().cloned());
            prospects.unclean += state.surplus();
        }
        let reclaimer = &mut self.cold.reclaimer;
        let promised = if reclaimer.waiting.awaits_context_fence() { reclaimer.waiting.bytes() } else { 0 };
        if context_fence_is_cheap
            && space.heap.lock().unfenced.bytes() + promised >= useful.max(self.refill_size)
        {
            reclaimer.fence_context()?;
            reclaimer.collect(Pressure::Low)?;
        }
        Ok(prospects)
    }

    /// Gives the heap the clean blocks of a stack zone that were too small for the request. Popped blocks go to the
    /// heap, and could not merge across such a remnant while an arena has it.
    pub fn return_stack_remnants(&self, state: &mut ArenaState) {
        if !self.request.stack {
            return;
        }
        let clean = clean_blocks(state, self.need.zone, 0);
        clean.iter().for_each(|&block| state.cache.remove(block));
        self.space.heap.put_clean(clean);
    }

    /// Gives the only arena its blocks back after the request has emptied it. They would otherwise return one at a
    /// time, and until then the stream would choose the best fit among only some of them.
    pub fn refill_lone_arena(&self) {
        let is_due = self.progress.has_emptied_arenas && self.space.arenas.count() == 1;
        if let Some(home) = self.home.filter(|_| is_due) {
            let mut state = home.arena.lock();
            let blocks = self.space.heap.lock().clean.remove_all(0, |block| !block.zone().is_stack());
            blocks.into_blocks().for_each(|block| _ = state.cache.put(block));
        }
    }

    /// Gives the request's arena those of the heap's large blocks that border on its own, and returns whether there
    /// were any. A free range that is split between two caches can serve a request in neither.
    pub fn join_neighbours(&mut self) -> bool {
        let Some(home) = self.home.filter(|_| self.need.zone.is_large()) else { return false };
        let (mut state, mut heap) = (home.arena.lock(), self.space.heap.lock());
        let is_own = |owner| state.cache.owns(owner);
        let borders = |block: &Block| is_own(block.next().state()) || block.previous_if(is_own).is_some();
        let joined: Vec<Block> =
            heap.clean.at_least(self.need.zone, 0).take(MOST_TAKEN).filter(borders).collect();
        for &block in &joined {
            heap.clean.remove(block);
            state.cache.put(block);
        }
        !joined.is_empty()
    }
}
