//! Gives idle memory back to the driver.

use super::Space;
use super::cold::ColdGuard;
use crate::arena::Pressure;
use crate::base::Result;
use crate::fence::Fence;
use crate::supply::Supply;

impl Space {
    /// Waits until what is free now is clean, and returns idle memory until at most `keep` bytes are left. Memory stays
    /// if a capture in progress keeps it from being fenced.
    pub fn trim(&self, keep: usize) -> Result<()> {
        if self.lock().free_bytes_above(keep) > 0 {
            self.enter()?.settle()?;
            self.enter()?.release_above(keep, true)?;
        }
        Ok(())
    }

    /// Like `trim`, but waits for fences only while they keep completing. Without `may_fence` it takes none, so it
    /// spoils no capture, and returns only what is clean already.
    pub fn trim_gently(&self, keep: usize, may_fence: bool) -> Result<()> {
        let mut cold = self.enter()?;
        if may_fence && cold.free_bytes_above(keep) > 0 {
            cold.reclaimer.drain_all(None, Pressure::Low);
            cold.reclaimer.fence_context()?;
            for fence in cold.reclaimer.waiting.fences().collect::<Vec<Fence>>() {
                cold.unlocked(|| self.fences.wait_briefly(&[fence]))?;
            }
        }
        cold.reclaimer.collect(Pressure::High)?;
        cold.release_above(keep, true)
    }

    /// Returns the idle memory that is clean already, beyond the reserve. It takes no context-wide fence.
    pub fn release_clean(&self) -> Result<()> {
        // This count leaves the fast bins alone. See `Reclaimer::take_clean_before_merging`.
        let excess = |cold: &ColdGuard| cold.freeze().free_bytes().saturating_sub(self.policy.reserve);
        if excess(&self.lock()) == 0 {
            return Ok(());
        }
        let mut cold = self.enter()?;
        cold.reclaimer.take_clean_before_merging()?;
        let excess = excess(&cold);
        cold.release(excess, true)
    }

    /// Returns idle memory until the budget has room for `bytes`, or none is left. Without `may_wait`, it returns only
    /// what is clean already.
    pub fn make_room(&self, bytes: usize, may_wait: bool) -> Result<()> {
        for settles in [false, true] {
            let short = bytes.saturating_sub(self.budget.room()?);
            if short == 0 || (settles && !may_wait) {
                break;
            }
            if settles {
                self.enter()?.settle()?;
            }
            let mut cold = self.enter()?;
            cold.reclaimer.take_all_clean(None, Pressure::High)?;
            cold.release(short, may_wait)?;
        }
        Ok(())
    }
}

impl ColdGuard<'_> {
    /// Applies `max_idle` after a free. It does not block for the GPU, unless the free `has_waited` anyway. The free
    /// has succeeded, so a failure here only leaves the memory for later.
    pub(super) fn cap_idle(&mut self, has_waited: bool) {
        let Space { policy, fences, .. } = self.space;
        let Some(keep) = self.space.max_idle().map(|cap| cap.max(policy.reserve)) else { return };
        if self.free_bytes_above(keep) == 0 {
            return;
        }
        let mut attempt = || {
            if !has_waited && fences.context_fence_is_cheap() {
                self.reclaimer.fence_context()?;
            }
            let ends = self.reclaimer.waiting.hopeful_ends();
            self.unlocked(|| fences.poll_after_free(ends))?;
            self.reclaimer.take_all_clean(None, Pressure::Low)?;
            self.release_above(keep, has_waited)
        };
        let _ = attempt();
    }

    /// Returns how far the free bytes exceed `keep`. It counts those of graphs, which may have gone meanwhile.
    pub(super) fn free_bytes_above(&self, keep: usize) -> usize {
        (self.freeze().merged().free_bytes() + self.reclaimer.bytes_in_graphs()).saturating_sub(keep)
    }

    /// Waits for all that is free now, and moves it to the heap.
    pub(super) fn settle(&mut self) -> Result<()> {
        self.reclaimer.release_graphs();
        self.reclaimer.drain_all(None, Pressure::High);
        self.reclaimer.fence_context()?;
        let (fences, waiting) = (&self.space.fences, self.reclaimer.waiting.fences().collect::<Vec<Fence>>());
        self.unlocked(|| fences.wait_each(&waiting))?;
        self.reclaimer.collect(Pressure::High)
    }

    fn release_above(&mut self, keep: usize, may_wait: bool) -> Result<()> {
        let excess = self.freeze().merged().free_bytes().saturating_sub(keep);
        self.release(excess, may_wait)
    }

    /// Returns `bytes` of the heap's idle memory to the driver, or as much as there is.
    pub(super) fn release(&mut self, bytes: usize, may_wait: bool) -> Result<()> {
        match &mut self.supply {
            Supply::Ranges(ranges) => ranges.release(bytes)?,
            Supply::Slabs(_) if may_wait && bytes > 0 => _ = self.return_slabs(1, bytes),
            Supply::Slabs(_) => {}
        }
        Ok(())
    }
}
