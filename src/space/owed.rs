//! Keeps new blocks away from *owed* addresses: those of popped blocks, for which a late free may still come.
//!
//! A stack block is safe at an owed address, but cannot be freed before its pop, so it starts a little further on if it
//! can. A plain block there would be freed by mistake. Plain zones never have owed addresses, because new memory that
//! has one goes to a stack zone. A plain block that is taken from a stack zone must therefore start elsewhere.

use super::Space;
use super::slow_path::{Attempt, Step};
use crate::base::{Address, BLOCK_ALIGNMENT, KIB, MIB, Result};
use crate::blocks::Block;
use crate::heap::{Cache, Need};
use crate::pages::PAGE;
use crate::supply::Supply;

/// A stack request shifts at most this often. Each shift may take it to another free block, and another owed address.
const MOST_SHIFTS: u32 = 4;

impl Space {
    /// Returns how far a stack block of `size` bytes may shift. A scope that fitted before must fit again, so nothing
    /// shifts if the peak leaves no room for the gaps. In a slab, a gap can push the next block out of the slab. There
    /// a block shifts only after an early free has been lost, or if two blocks of its size would not fit anyway.
    pub(super) fn longest_shift(&self, size: usize) -> usize {
        let (peak, most) = (self.meter.highest(), self.budget.held() + self.budget.known_room());
        let is_worth_it = self.policy.virtual_memory
            || self.blocks.owed.has_cost_a_free()
            || (size > most / 2 && self.policy.reserve == 0);
        if is_worth_it && peak + peak / 32 + 3 * PAGE <= most {
            (size / 64).clamp(2 * KIB, 2 * MIB)
        } else {
            0
        }
    }

    /// Returns a stack `block` that a warm path has cut from `cache`. If the block should shift, it goes back instead.
    #[inline(always)]
    pub(super) fn unless_it_should_move(&self, block: Block, cache: &mut Cache) -> Option<Block> {
        match self.blocks.owed.distance_to_unowed(
            block.start(),
            BLOCK_ALIGNMENT,
            self.longest_shift(block.size()),
        ) {
            Some(1..) => {
                cache.put(block);
                None
            }
            _ => Some(block),
        }
    }
}

impl Attempt<'_, '_> {
    /// Returns whether the request should start after `start` in the detached `block`. Its next attempt then does so.
    pub fn moves_on(&mut self, block: Block, start: Address) -> bool {
        let (progress, need) = (&mut *self.progress, self.need);
        let most = match self.request.stack {
            _ if !block.zone().is_stack() => return false,
            true if progress.shifts >= MOST_SHIFTS => return false,
            true => self.space.longest_shift(need.size).saturating_sub(progress.lead),
            false => usize::MAX,
        };
        let Some(distance @ 1..) = self.space.blocks.owed.distance_to_unowed(start, need.alignment, most)
        else {
            return false;
        };
        progress.lead += distance;
        progress.shifts += 1;
        progress.rounds += 1;
        true
    }

    /// Cancels the shift of a stack request that would otherwise wait or fail. The shift only allows an early free.
    pub fn stop_moving(&mut self) -> Option<Step> {
        (self.request.stack && self.progress.lead > 0).then(|| {
            (self.progress.lead, self.progress.shifts) = (0, MOST_SHIFTS);
            Step::Again
        })
    }

    /// Serves a plain request from a stack zone, once a slab that was meant for plain blocks has gone there.
    pub fn try_stack_zone(&mut self, thorough: bool) -> Result<Option<Step>> {
        if self.request.stack || !matches!(&self.cold.supply, Supply::Slabs(slabs) if slabs.has_diverted) {
            return Ok(None);
        }
        self.try_as(
            Need { zone: self.need.zone.for_stack(), lead: self.progress.lead, ..self.need },
            thorough,
        )
    }
}
