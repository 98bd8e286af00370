//! Counts live bytes and their peak, without a counter that all threads write.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::base::MIB;

/// After this many reviews that found no new peak, each set of counters may run `GRACE` bytes past its share.
const EXACT_REVIEWS: u32 = 4096;
const GRACE: i64 = 4 * MIB as i64;

/// Counts the calls that are made under one lock. Only its holder writes the counts, so they need no atomic arithmetic.
#[derive(Default)]
pub struct Counters {
    /// This is negative if more was freed under this lock than was allocated under it.
    live: AtomicI64,
    /// While no `live` is above its ceiling, the sum of all of them is not above the known peak.
    ceiling: AtomicI64,
    allocations: AtomicU64,
    frees: AtomicU64,
}

impl Counters {
    /// Returns whether the peak needs a `review`.
    #[inline(always)]
    #[must_use]
    pub fn allocated(&self, bytes: usize) -> bool {
        let live = self.live() + bytes as i64;
        self.live.store(live, Relaxed);
        self.allocations.store(self.allocations() + 1, Relaxed);
        live > self.ceiling.load(Relaxed)
    }

    #[inline(always)]
    pub fn freed(&self, bytes: usize) {
        self.live.store(self.live() - bytes as i64, Relaxed);
        self.frees.store(self.frees() + 1, Relaxed);
    }

    #[inline(always)]
    pub fn live(&self) -> i64 {
        self.live.load(Relaxed)
    }

    #[inline(always)]
    pub fn allocations(&self) -> u64 {
        self.allocations.load(Relaxed)
    }

    #[inline(always)]
    pub fn frees(&self) -> u64 {
        self.frees.load(Relaxed)
    }

    #[inline(always)]
    pub fn live_blocks(&self) -> i64 {
        self.allocations().wrapping_sub(self.frees()) as i64
    }

    pub fn calls(&self) -> u64 {
        self.allocations() + self.frees()
    }
}

/// The highest sum of live bytes. It is exact while one set of counters is in use. With several it may fall short by
/// `GRACE` each, because an exact figure would make busy threads take turns.
#[derive(Default)]
pub struct Peak {
    bytes: AtomicI64,
    /// The highest peak before the last reset.
    earlier: AtomicI64,
    fruitless_reviews: Mutex<u32>,
}

impl Peak {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed) as usize
    }

    pub fn highest(&self) -> usize {
        self.bytes().max(self.earlier.load(Relaxed) as usize)
    }

    /// Makes the present sum the peak.
    pub fn reset<'a>(&self, all_counters: impl Iterator<Item = &'a Counters> + Clone, at_most: usize) {
        let mut fruitless = self.fruitless_reviews.lock();
        self.earlier.fetch_max(self.bytes.swap(0, Relaxed), Relaxed);
        *fruitless = 0;
        self.update(&mut fruitless, all_counters, at_most);
    }

    /// Updates the peak, and shares the bytes that are left below it among the ceilings. The counters are read at
    /// different moments, so their sum could be too high, and is capped at `at_most`.
    #[cold]
    pub fn review<'a>(&self, all_counters: impl Iterator<Item = &'a Counters> + Clone, at_most: usize) {
        if let Some(mut fruitless) = self.fruitless_reviews.try_lock() {
            self.update(&mut fruitless, all_counters, at_most);
        }
    }

    fn update<'a>(
        &self,
        fruitless: &mut u32,
        all_counters: impl Iterator<Item = &'a Counters> + Clone,
        at_most: usize,
    ) {
        let in_use = all_counters.filter(|counters| counters.calls() > 0);
        let (count, sum) =
            in_use.clone().fold((0, 0), |(count, sum), counters| (count + 1, sum + counters.live()));
        let sum = sum.min(at_most as i64);
        let slack = self.bytes.load(Relaxed) - sum;
        if slack < 0 {
            self.bytes.store(sum, Relaxed);
        } else {
            *fruitless = fruitless.saturating_add(1);
        }
        let grace = if count > 1 && *fruitless > EXACT_REVIEWS { GRACE } else { 0 };
        let share = slack.max(0) / count.max(1) + grace;
        in_use.for_each(|counters| counters.ceiling.store(counters.live() + share, Relaxed));
    }
}
