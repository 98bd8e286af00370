//! Adds up a space's counters, and keeps the peak of its live bytes.

use std::sync::Arc;

use crate::arena::Arenas;
use crate::heap::{Counters, Heap, Peak};
use crate::pages::Budget;

pub struct Meter {
    arenas: Arc<Arenas>,
    heap: Arc<Heap>,
    budget: Arc<Budget>,
    peak: Peak,
    /// Counts the movable blocks that are in this kind of memory. They belong to the layer above.
    movable: Counters,
}

impl Meter {
    pub(super) fn new(arenas: Arc<Arenas>, heap: Arc<Heap>, budget: Arc<Budget>) -> Self {
        Self { arenas, heap, budget, peak: Peak::default(), movable: Counters::default() }
    }

    /// Counts a movable block that has arrived. The caller holds one lock of its own during this, `count_movable_out`
    /// and `Space::usage`.
    pub fn count_movable_in(&self, bytes: usize) {
        if self.movable.allocated(bytes) {
            self.review_peak();
        }
    }

    pub fn count_movable_out(&self, bytes: usize) {
        self.movable.freed(bytes);
    }

    pub(super) fn counters(&self) -> impl Iterator<Item = &Counters> + Clone {
        self.arenas.iter().map(|arena| &arena.counters).chain([&self.heap.counters, &self.movable])
    }

    #[inline]
    pub(super) fn peak(&self) -> usize {
        self.peak.bytes()
    }

    /// Returns the highest peak that there has been. Policies use this, so that a reset does not change them.
    pub(super) fn highest(&self) -> usize {
        self.peak.highest()
    }

    /// Returns the number of allocations and frees so far.
    pub fn calls(&self) -> u64 {
        self.counters().map(Counters::calls).sum()
    }

    /// Starts the peaks of live and held bytes again from the present figures.
    pub fn reset_peaks(&self) {
        self.budget.reset_peak();
        self.peak.reset(self.counters(), self.budget.held());
    }

    #[cold]
    #[inline(never)]
    pub(super) fn review_peak(&self) {
        self.peak.review(self.counters(), self.budget.held());
    }
}
