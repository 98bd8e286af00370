//! The stage that takes memory from the supply. Slab calls may wait for the GPU, so they run with the lock released.

use super::cold::ColdGuard;
use super::slow_path::{Attempt, Step};
use crate::base::{BLOCK_ALIGNMENT, Bytes, Error, Result, Status};
use crate::blocks::{Block, Zone};
use crate::heap::Need;
use crate::pages::{PAGE, Slab};
use crate::supply::{Growth, Source, Supply};

impl Attempt<'_, '_> {
    /// With `reuse_idle`, the supply gives up clean idle memory elsewhere to make room.
    pub fn grow(&mut self, reuse_idle: bool) -> Result<Option<Step>> {
        if !reuse_idle {
            self.cold.exchange.count_growth(self.others_are_busy);
        }
        let growth = match self.progress.refusal {
            // The layout of streams that overlap depends on timing, so they would map new views on every pass.
            _ if !reuse_idle && self.others_are_busy => Growth::New,
            _ if !reuse_idle => Growth::Thrifty,
            None => Growth::Reusing,
            Some(_) => Growth::AfterRefusal,
        };
        let (need, (supply, mut own)) = (self.need, self.supply_and_own());
        let grown = match supply {
            Supply::Ranges(ranges) => ranges
                .grow(need, &mut own, growth)
                .and_then(|offer| offer.map(|offer| self.accept(offer)).transpose()),
            Supply::Slabs(_) => self.add_slab(reuse_idle),
        };
        self.unless_refused(grown)
    }

    /// Remembers that the driver has refused to grow the pool, which leaves the request its later stages.
    pub fn unless_refused<T>(&mut self, grown: Result<Option<T>>) -> Result<Option<T>> {
        match grown {
            Err(error) if error.is_out_of_memory() => {
                self.progress.refusal = Some(error);
                Ok(None)
            }
            other => other,
        }
    }

    fn add_slab(&mut self, reuse_idle: bool) -> Result<Option<Step>> {
        let (space, need) = (self.space, self.need);
        // A pool with a reserve uses it for every zone before it takes more from the driver.
        if space.policy.reserve > 0 && self.cold.supply.slabs().borrow(need)? {
            return Ok(Some(Step::Again));
        }
        let mut room = space.budget.room()?;
        let least = self.cold.supply.slabs().least_size(need);
        if reuse_idle {
            let refused = self.progress.refusal.take();
            let short = if refused.is_some() { least } else { least.saturating_sub(room) };
            let at_least = if refused.is_some() { 1 } else { short };
            let returned = short > 0 && !self.request.no_wait && self.cold.return_slabs(at_least, short);
            if returned || self.cold.supply.slabs().borrow(need)? {
                return Ok(Some(Step::Again));
            }
            if let Some(refusal) = refused {
                return Err(refusal);
            }
            room = space.budget.room_for(least)?;
        }
        if least > room {
            return Ok(None);
        }
        let good = self.cold.supply.slabs().good_size(need, space.budget.held(), room);
        let taken = self.cold.take_slab(need.zone, good, least);
        // The lock was released, so the caller's arena may have gone to another stream.
        self.caller = self.cold.caller(self.request.stream).inspect_err(|_| {
            space.heap.put_clean(taken.as_ref().ok().copied().flatten());
        })?;
        self.home = self.home.and(self.caller.bound());
        let Some(block) = taken? else { return Ok(Some(Step::Again)) };
        Ok(Some(match need.place_in(block.span()).filter(|_| block.zone() == need.zone) {
            Some(place) => self.finish_with_chunk(block, place),
            None => {
                space.heap.put_clean([block]);
                Step::Again
            }
        }))
    }
}

impl ColdGuard<'_> {
    /// Gives the heap the memory that the option `reserve` asks for.
    pub(super) fn take_reserve(&mut self) -> Result<()> {
        let space = self.space;
        let unit = if space.policy.virtual_memory { PAGE } else { BLOCK_ALIGNMENT };
        let (reserve, limit) = (space.policy.reserve, space.budget.limit());
        if reserve > limit {
            let message = format!("reserve={} is above the limit of {}", Bytes(reserve), Bytes(limit));
            return Err(Error::new(Status::InvalidOption, message));
        }
        let size = reserve.next_multiple_of(unit).min(limit / unit * unit);
        space.heap.put_clean(match &mut self.supply {
            _ if size == 0 => None,
            Supply::Ranges(ranges) => ranges.reserve(Need::new(Zone::LARGE, size, BLOCK_ALIGNMENT))?,
            Supply::Slabs(_) => self.take_slab(Zone::LARGE, size, size)?,
        });
        Ok(())
    }

    /// Gives the driver the slabs that `Slabs::remove_idle` picks, and returns whether anything has changed.
    pub(super) fn return_slabs(&mut self, least: usize, wanted: usize) -> bool {
        let (fences, (sources, has_repaid)) =
            (&self.space.fences, self.supply.slabs().remove_idle(least, wanted));
        if sources.is_empty() {
            return has_repaid;
        }
        let _returning = self.supply.slabs().returning.clone();
        self.unlocked(|| fences.wait_in_driver(|| drop(sources)));
        true
    }

    /// Takes a slab of `good` bytes, or failing that of `least`. Returns `None` if it is too small for an aligned
    /// block.
    fn take_slab(&mut self, zone: Zone, good: usize, least: usize) -> Result<Option<Block>> {
        let (budget, _taking) = (&self.space.budget, self.supply.slabs().taking.clone());
        let slab = self.unlocked(|| match Slab::new(budget, good) {
            Err(error) if error.is_out_of_memory() && least < good => Slab::new(budget, least),
            other => other,
        })?;
        self.supply.slabs().adopt(Source::Driver(slab), zone).map(Some).or_else(|(source, result)| {
            self.unlocked(|| drop(source));
            result.map(|()| None)
        })
    }
}
