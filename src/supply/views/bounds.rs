//! Keeps the number of views and their addresses within bounds.

use super::Views;
use crate::arena::{Bound, Pressure};
use crate::base::{GIB, addresses};
use crate::blocks::Block;
use crate::pages::PAGE;

/// A space has at most this many views, live and kept together.
pub(super) const MOST_VIEWS: usize = 1024;
/// Their addresses add up to at most this many times the limit, or `LEAST_ADDRESS_BOUND` if that is more.
const ADDRESSES_PER_LIMIT: usize = 64;
const LEAST_ADDRESS_BOUND: usize = 64 * GIB;

/// A share of the bounds, in eighths.
#[derive(Clone, Copy)]
enum Mark {
    /// Views that have overflowed count as crowded until they are back within this.
    Crowded = 5,
    /// Past this, the least used views are dropped. The rest is for views whose work has not finished.
    Drop = 6,
    Full = 8,
}

impl Views {
    pub(super) fn address_bound(&self) -> usize {
        self.budget.highest_limit().saturating_mul(ADDRESSES_PER_LIMIT).max(LEAST_ADDRESS_BOUND)
    }

    /// Returns whether one more view, with `bytes` of addresses, would leave the views within `mark`.
    fn fits(&self, bytes: usize, mark: Mark) -> bool {
        // Under `ulimit -v`, views take only half of the addresses that the pools' blocks have left.
        let address_bound = self.address_bound().min((self.addresses.bytes() + addresses::spare()) / 2);
        // The pages at the two ends of a view may reach beyond the request.
        let addresses = self.address_bytes() + bytes + self.budget.limit() / 256 + 2 * PAGE;
        self.count() < MOST_VIEWS / 8 * mark as usize && addresses <= address_bound / 8 * mark as usize
    }

    /// Returns whether the program wants more views than the bounds allow, given one more with `bytes` of addresses.
    pub(super) fn is_crowded(&mut self, bytes: usize) -> bool {
        self.has_overflowed = self.has_overflowed && !self.fits(bytes, Mark::Crowded);
        self.has_overflowed
    }

    /// Unmaps the least used kept views while a view with `bytes` of addresses would take the views past `Mark::Drop`.
    /// Returns whether the new one fits.
    pub(super) fn drop_least_used(&mut self, bytes: usize, home: Option<Bound>) -> bool {
        let mut tried = 0;
        while !self.fits(bytes, Mark::Drop) {
            let kept = self
                .views
                .iter()
                .enumerate()
                .filter(|(_, view)| view.block.state().is_free() && view.last_use > tried);
            let Some((index, view)) = kept.min_by_key(|(_, view)| view.last_use) else { break };
            tried = view.last_use;
            if self.has_finished(view.block, home) {
                self.remove(index);
                self.has_overflowed = true;
            } else if self.fits(bytes, Mark::Full) {
                break;
            }
        }
        self.fits(bytes, Mark::Full)
    }

    /// Returns whether all work that used the kept view of `block` has finished. If not, it starts a fence for that.
    pub(super) fn has_finished(&self, block: Block, home: Option<Bound>) -> bool {
        let mut arenas = self.arenas.iter().map(|arena| arena.lock());
        let Some(mut arena) = arenas.find(|arena| arena.cache.owns(block.state())) else {
            return self.heap.lock().clean.owns(block.state());
        };
        if !arena.timeline.is_clean(block.epoch()) {
            arena.fence_if_possible(&self.fences, home, Pressure::Low);
        }
        arena.timeline.poll().is_ok() && arena.has_finished(block.epoch())
    }
}
