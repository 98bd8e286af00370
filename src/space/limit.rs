//! Changes the limit of a space that is in use.

use super::Space;
use crate::base::{Bytes, Error, Result, Status};
use crate::supply::{PageSizes, Supply};

impl Space {
    /// Gives back as much idle memory as the new `limit` requires, which may wait for the GPU. If the space then still
    /// holds more, the old limit stays.
    pub fn set_limit(&self, limit: usize) -> Result<()> {
        if !self.budget.set_limit(limit) {
            if self.usage().live_bytes <= limit {
                let excess = self.budget.held().saturating_sub(limit);
                let keep = self.lock().free_bytes_above(excess);
                self.trim(keep)?;
            }
            if !self.budget.set_limit(limit) {
                return Err(self.cannot_lower_to(limit));
            }
        }
        if let Supply::Ranges(ranges) = &mut self.lock().supply {
            ranges.set_page_sizes(PageSizes::new(self.budget.limit(), self.policy.max_page));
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
