//! Waits for freed movable blocks, and gives up the units and spare pages that are then idle.

use std::sync::atomic::Ordering::Release;

use parking_lot::MutexGuard;

use super::movable::{Inner, MovableBlocks};
use crate::base::{Location, Result};
use crate::fence::Fence;
use crate::pages::bytes_of;

impl Inner {
    /// Returns the bytes at `location` that a trim would give back.
    pub fn idle_bytes(&self, location: Location) -> usize {
        let freed = self.freed.awaiting_fences().filter_map(|block| self.units.around(block.start()));
        let units = self.units.empty().chain(freed.filter(|unit| !unit.class.is_small));
        let in_units: usize =
            units.filter(|unit| unit.location == Some(location)).map(|unit| unit.span.size()).sum();
        in_units + if location == Location::Host { bytes_of(&self.spares) } else { 0 }
    }

    fn release_spares_above(&mut self, keep: usize) {
        let mut bytes = bytes_of(&self.spares);
        while let Some(page) = self.spares.pop_if(|_| bytes > keep) {
            bytes -= page.size();
        }
    }
}

impl MovableBlocks {
    /// Waits until what is free is clean, and returns its device pages. The spare host pages and the pinned space's
    /// idle memory together stay within `keep` bytes.
    pub fn trim(&self, keep: usize) -> Result<()> {
        if self.is_in_use() {
            self.end_idle_units(true)?;
            let idle_elsewhere = if keep == 0 { 0 } else { self.spaces.pinned.usage().idle_bytes };
            self.inner.lock().release_spares_above(keep.saturating_sub(idle_elsewhere));
        }
        Ok(())
    }

    /// Applies `max_idle`, which the spare host pages share with the pinned space. After a failure, or in a host
    /// function, that is left for later.
    pub fn cap_idle(&self) {
        let applies = |_: &usize| self.is_in_use() && !self.spaces.driver().is_in_host_function();
        let Some(cap) = self.spaces.device.max_idle().filter(applies) else { return };
        let mut inner = self.inner.lock();
        let _ = self.tidy(&mut inner);
        if inner.freed.bytes() > 0 {
            let fences = inner.freed.fenced.hopeful_ends();
            let _ = MutexGuard::unlocked(&mut inner, || self.spaces.fences.poll_after_free(fences));
            let _ = self.collect(&mut inner, false);
        }
        self.end_empty_units(&mut inner);
        if !inner.spares.is_empty() {
            inner.release_spares_above(cap.saturating_sub(self.spaces.pinned.usage().idle_bytes));
        }
    }

    /// Gives back the units whose blocks are clean already, and the spare host pages. It takes no fence.
    pub fn release_clean(&self) -> Result<()> {
        if !self.is_in_use() || self.spaces.driver().is_lost() {
            return Ok(());
        }
        let mut inner = self.inner.lock();
        self.catch_up(&mut inner);
        self.collect(&mut inner, true)?;
        self.end_empty_units(&mut inner);
        inner.spares.clear();
        Ok(())
    }

    /// Gives up the idle memory at `location` for a space that is short, and returns whether there was any.
    pub fn give_up_idle(&self, location: Location, may_wait: bool) -> Result<bool> {
        if !self.is_in_use() {
            return Ok(false);
        }
        let budget = &self.spaces.at(location).budget;
        let held = budget.held();
        self.end_idle_units(may_wait)?;
        if location == Location::Host {
            self.inner.lock().spares.clear();
        }
        Ok(budget.held() < held)
    }

    /// Takes a context-wide fence if that costs no wait and risks no capture, and collects the blocks that are clean.
    pub(super) fn tidy(&self, inner: &mut Inner) -> Result<()> {
        self.catch_up(inner);
        if self.spaces.fences.context_fence_is_cheap() {
            self.fence_context(inner)?;
        }
        self.collect(inner, false)
    }

    /// Waits until what is free now is clean, except for what a graph or a capture in progress holds back.
    pub(super) fn settle(&self) -> Result<()> {
        let mut inner = self.inner.lock();
        self.fence_context(&mut inner)?;
        self.collect(&mut inner, true)?;
        let fences: Vec<Fence> = inner.freed.fenced.fences().collect();
        MutexGuard::unlocked(&mut inner, || self.spaces.fences.wait_each(&fences))?;
        self.collect(&mut inner, true)
    }

    /// Waits for the next fence, but only while fences keep completing, and returns whether one has completed. It is
    /// for a request that could take new pages instead.
    pub(super) fn wait_briefly(&self) -> Result<bool> {
        let mut inner = self.inner.lock();
        if !inner.freed.fenced.has_context_fence() {
            self.fence_context(&mut inner)?;
        }
        let fences: Vec<Fence> = inner.freed.fenced.hopeful_fences().collect();
        drop(inner);
        Ok(!fences.is_empty() && self.spaces.fences.wait_briefly(&fences)?)
    }

    /// Collects every clean block, after waiting for the others if it may, and ends the units that are then empty.
    pub(super) fn end_idle_units(&self, may_wait: bool) -> Result<()> {
        if may_wait {
            self.settle()?;
        }
        let mut inner = self.inner.lock();
        self.tidy(&mut inner)?;
        self.collect(&mut inner, true).map(|()| self.end_empty_units(&mut inner))
    }

    /// Returns the device pages of empty units to the driver, and keeps their host pages as spares.
    pub(super) fn end_empty_units(&self, inner: &mut Inner) {
        let frees_device_pages = inner.units.empty().any(|unit| unit.location == Some(Location::Device));
        inner.units.remove_empty(|backing| inner.spares.extend(backing.into_spares()));
        self.device_releases.fetch_add(frees_device_pages.into(), Release);
    }
}
