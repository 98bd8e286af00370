//! Changes the limit of a space that is in use.

use super::Space;
use super::cold::ColdGuard;
use crate::arena::Pressure;
use crate::base::{Bytes, Error, Result, Status};
use crate::supply::{PageSizes, Supply};

/// Other threads may take the memory that comes free during a wait, so a lower limit waits this often.
const MOST_WAITS: usize = 3;

impl Space {
    /// Gives back as much idle memory as the new `limit` requires, which may wait for the GPU. If the space then still
    /// holds more, the old limit stays.
    pub fn set_limit(&self, limit: usize) -> Result<()> {
        // Page sizes and fences are chosen as shares of the limit, so it must not be far above the memory that there is.
        let limit = limit.min(self.policy.total_bytes.max(self.budget.highest_limit()));
        self.fences.require_driver()?;
        let may_fit = self.usage().live_bytes <= limit;
        let mut cold = self.enter()?;
        let is_lower = limit < self.budget.limit();
        if !(self.budget.set_limit(limit) || (may_fit && cold.shrink_to(limit)?)) {
            drop(cold);
            return Err(self.cannot_lower_to(limit));
        }
        if let Supply::Ranges(ranges) = &mut cold.supply {
            ranges.set_page_sizes(PageSizes::new(self.budget.limit(), self.policy.max_page));
        }
        cold.review_most_unfenced();
        if is_lower {
            // Earlier frees counted on room to grow that is gone now. After a failure a later request fences them.
            let _ = cold.start_fences();
        }
        Ok(())
    }

    fn cannot_lower_to(&self, limit: usize) -> Error {
        let usage = self.usage();
        let [live, held, waiting, old, new] =
            [usage.live_bytes, usage.held_bytes, usage.waiting_bytes, usage.limit_bytes, limit].map(Bytes);
        let unit = if self.policy.virtual_memory { "pages" } else { "slabs" };
        let cause = if usage.live_bytes > limit {
            format!("{live} are live")
        } else {
            format!(
                "the pool holds {held} in the {unit} that {live} of live blocks and {waiting} of waiting ones touch"
            )
        };
        let message =
            format!("the limit stays at {old}, because {cause}, which is above {new}; free blocks first");
        Error::new(Status::OutOfMemory, message)
    }
}

impl ColdGuard<'_> {
    /// Returns idle memory, the clean first, until the budget accepts `limit`. Returns whether it did.
    fn shrink_to(&mut self, limit: usize) -> Result<bool> {
        let budget = &self.space.budget;
        for waits in 0..=MOST_WAITS {
            if waits > 0 {
                self.settle()?;
            }
            self.reclaimer.take_all_clean(None, Pressure::Low)?;
            self.release(budget.held().saturating_sub(limit), true)?;
            if budget.set_limit(limit) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
