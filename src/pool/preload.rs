//! What only the preload asks of a pool. Linked code may share that pool, so the preload's ways are chosen by call, and
//! not by option.

use std::sync::atomic::Ordering::Relaxed;

use super::Pool;
use crate::base::{Address, Location, Options, Result, Span, Stream};
use crate::pages::Survivor;

impl Pool {
    /// Frees a block with no stream. `waits` takes the place of the option `free_waits`.
    pub fn deallocate_without_stream(&self, start: Address, waits: bool) -> Result<()> {
        let live = self.spaces.check_open().ok().and_then(|()| self.spaces.blocks.index.live_at(start));
        let Some(block) = live.filter(|block| !block.state().is_stack() && !block.state().is_shared()) else {
            return self.deallocate(start, Stream::NONE);
        };
        if self.observer.takes_free(block, Stream::NONE) {
            return Ok(());
        }
        let state = block.state();
        let reach = if state.is_movable() { self.placement.movable.reach() } else { state.location() };
        self.hand_back(block, start, Stream::NONE, waits && self.spaces.wait_if_possible(reach)?)
    }

    /// See `Space::trim_gently`.
    pub fn trim_gently(&self, keep: usize, may_fence: bool) -> Result<()> {
        self.spaces.check_open().and_then(|()| self.spaces.device.trim_gently(keep, may_fence))
    }

    pub fn set_max_idle(&self, cap: usize) {
        self.spaces.device.set_max_idle(Some(cap));
    }

    /// Replaces the preload's defaults with the values in `options`, which linked code expects.
    pub fn drop_preload_defaults(&self, options: &Options, ram: usize) {
        self.spaces.free_waits.store(options.free_waits, Relaxed);
        for (location, total) in
            [(Location::Device, self.driver().device().total_bytes), (Location::Host, ram)]
        {
            self.spaces.at(location).set_max_idle(options.max_idle.map(|cap| cap.of(total)));
        }
    }

    /// Takes over the pages under the live blocks at `starts`, after the context has ended. The pool must be abandoned
    /// next.
    pub fn take_survivors(&self, starts: &[Address]) -> Vec<(Address, Survivor)> {
        let blocks = starts.iter().filter_map(|&start| self.block_info(start));
        let spans: Vec<_> = blocks.map(|block| Span::at(block.start, block.size)).collect();
        spans.iter().map(|span| span.start).zip(Survivor::take_all(&self.spaces.pages, &spans)).collect()
    }
}
