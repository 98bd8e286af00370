//! Changes the size of a large live block without copying it. A block grows into the addresses behind it if they are
//! free, and otherwise into a longer view. What it gives up is freed in the order of the request's stream.

use super::Space;
use super::slow_path::{Attempt, Step, stage};
use crate::arena::{Bound, Pressure};
use crate::base::{BLOCK_ALIGNMENT, Error, Location, MIB, Request, Result, Span, Status};
use crate::blocks::{Batch, Block, Note, State, Zone};
use crate::heap::Need;
use crate::pages::PAGE;
use crate::supply::{Extension, Longer, put_back};

impl Space {
    /// Returns whether `resize` may suit the live `block`. A smaller one is quicker to copy than to map, and work that
    /// the stream does not order must keep finding the old bytes.
    pub fn can_resize(&self, block: Block) -> bool {
        self.policy.virtual_memory
            && block.state().location() == Location::Device
            && block.zone() == Zone::LARGE
            && block.size() >= self.least_resized()
            && !self.blocks.notes.has_other_users(block)
    }

    /// Gives `block`, which `can_resize` accepts, the size of `request`, and returns its record from now on. A failure
    /// leaves the block as it was. `Status::Unsupported` means that it has to be copied after all.
    pub fn resize(&self, block: Block, request: &Request) -> Result<Block> {
        let (start, lacking) = (block.start(), request.size.saturating_sub(block.size()));
        let need = Need::new(Zone::LARGE, lacking.next_multiple_of(BLOCK_ALIGNMENT), BLOCK_ALIGNMENT);
        self.run_attempts(request, need, |attempt| {
            if block.is_live_at(start) { attempt.resize(block) } else { Err(super::not_live(start)) }
        })
    }

    fn least_resized(&self) -> usize {
        (self.budget.limit() / 128).clamp(PAGE, 32 * MIB)
    }
}

fn must_be_copied() -> Error {
    Error::new(Status::Unsupported, "the block cannot keep its pages")
}

impl<'a> Attempt<'a, '_> {
    fn resize(mut self, block: Block) -> Result<Step> {
        // A capture has no arena, and one with a shared key would need a fence for each piece.
        let home = self.home.filter(|home| !home.key.is_shared()).ok_or_else(must_be_copied)?;
        if self.need.size == 0 {
            return Ok(self.shorten(block, home));
        }
        self.cold.reclaimer.collect(Pressure::Low)?;
        let prospects = self.take_surplus()?;
        stage!(self.poll_briefly(prospects.fences, prospects.unclean));
        let unclean = self.unclean_in_heap() + prospects.unclean;
        if self.space.policy.max_unclean.is_some_and(|cap| unclean > cap) {
            stage!(self.lengthen(block, home, false)?);
            stage!(self.wait_for_unclean(true)?);
        }
        stage!(self.lengthen(block, home, true)?);

        self.progress.has_emptied_arenas = true;
        self.cold.reclaimer.take_all_clean(Some(home), Pressure::High)?;
        stage!(self.lengthen(block, home, true)?);
        self.gather_and_wait()
    }

    /// The block keeps all of its last page, which saves a copy if it grows again. It also stays a large one.
    fn shorten(&mut self, block: Block, home: Bound<'a>) -> Step {
        let least = self.request.size.max(Zone::LARGE.smallest_block());
        let end = self.space.budget.table().page_before(block.start() + least).end.min(block.end());
        let span = Span { start: block.start(), end };
        self.replace(block, home, |attempt| {
            let (pieces, rest) = attempt.cold.supply.ranges().views().part(block, span.size());
            if block.is_view() {
                block.lay_over(span, pieces.blocks().next(), 0);
            }
            (block, rest)
        })
    }

    fn lengthen(&mut self, block: Block, home: Bound<'a>, may_grow: bool) -> Result<Option<Step>> {
        let table = self.space.budget.table();
        let end = table.page_at(block.start()).expect("a live block is mapped").end;
        if end > block.end() {
            return Err(must_be_copied());
        }
        // A block that has doubled by copies up to here has left about as much behind.
        let (size, tolerated) = (self.request.size, 2 * self.space.least_resized());
        let may_grow = may_grow && self.progress.refusal.is_none();
        let (supply, mut own) = self.supply_and_own();
        let extension = supply.ranges().lengthen(block, size, &mut own, tolerated, may_grow);
        Ok(match self.unless_refused(extension)? {
            None => None,
            Some(Extension::Impossible) => Some(self.wait_for_views(home)?),
            Some(Extension::Behind(free, place)) => Some(self.replace(block, home, |attempt| {
                home.arena.lock().cache.keep_around(free, place);
                attempt.space.blocks.join(block);
                (block, Batch::default())
            })),
            Some(Extension::View(longer)) => Some(self.move_to_view(block, longer, home)?),
        })
    }

    /// The views are at a bound, and a kept one can go only after its work. That is worth a wait if the pool could not
    /// grow for a copy.
    fn wait_for_views(&mut self, home: Bound<'a>) -> Result<Step> {
        let is_short = self.space.budget.room()? < self.request.size;
        let mut state = home.arena.lock();
        let fence = state.timeline.oldest().filter(|_| is_short).cloned().ok_or_else(must_be_copied)?;
        state.timeline.poll()?;
        self.progress.rounds += 1;
        Ok(Step::Wait(vec![fence]))
    }

    fn move_to_view(&mut self, block: Block, longer: Longer, home: Bound<'a>) -> Result<Step> {
        let Longer { view, span, kept, added: (added, epoch) } = longer;
        if let left @ 1.. = block.requested().saturating_sub(kept) {
            let (driver, from) = (self.space.fences.driver(), block.start() + kept);
            // SAFETY: both ends are mapped, and are freed only behind this copy, in the order of the same stream.
            if let Err(error) = unsafe { driver.copy(span.start + kept, from, left, home.stream) } {
                view.lay_over(span, added.blocks().next(), epoch.max(home.arena.lock().timeline.stamp()));
                put_back(&self.space.heap, Some(home), view);
                return Err(error);
            }
        }
        Ok(self.replace(block, home, |attempt| {
            let (mut pieces, mut rest) = attempt.cold.supply.ranges().views().part(block, kept);
            if block.is_view() && block != view {
                // The old view owns nothing any more. It stays mapped for the work that is queued on its addresses.
                block.lay_over(block.span(), None, 0);
                rest.push(block);
            }
            pieces.append(added);
            view.lay_over(span, pieces.blocks().next(), 0);
            (view, rest)
        }))
    }

    /// Ends the life of `block`, and makes live the block that `rebuild` returns. The stream frees the rest.
    fn replace(
        &mut self,
        block: Block,
        home: Bound<'a>,
        rebuild: impl FnOnce(&mut Self) -> (Block, Batch),
    ) -> Step {
        let (space, requested) = (self.space, block.requested());
        let note = block.state().is_noted().then(|| space.blocks.notes.take(block));
        block.set_state(State::DETACHED);
        let (resized, rest) = rebuild(self);
        let mut state = home.arena.lock();
        state.put_remnants(rest);
        home.arena.counters.freed(requested);
        space.make_live(resized, self.request, home.arena.number, &home.arena.counters);
        if state.is_fence_due() {
            state.fence_if_possible(&space.fences, Some(home), Pressure::Low);
            state.reset_fence_threshold();
        }
        drop(state);
        // Those who cache a block by its id must see another block.
        note.into_iter()
            .for_each(|note| space.blocks.notes.edit(resized, |new| *new = Note { id: None, ..note }));
        self.refill_lone_arena();
        self.cold.review_most_unfenced();
        self.cold.cap_idle(false);
        Step::Done(resized)
    }
}
