//! The stages that serve a request from a free block, and the steps that cut the block to size.

use super::registry::Caller;
use super::slow_path::{Attempt, Step};
use crate::arena::{Arena, Cover, Pressure};
use crate::base::{Result, Span, Status};
use crate::blocks::{Block, Zone};
use crate::heap::{FROM_HEAP, Need};
use crate::pages::PAGE;
use crate::supply::{Offer, Own, Supply, put_back};

/// Up to this many arenas each take whole pages for their small blocks. More of them share pages, in smaller pieces.
const FEW_ARENAS: usize = 32;
const SHARED_PIECE: usize = PAGE / 32;

impl Attempt<'_, '_> {
    /// A capturing stream may use again what it allocated and freed in the same capture.
    pub fn try_scratch(&mut self) -> Result<Option<Step>> {
        let (need, index) = (self.need, self.space.blocks.index);
        let Some(scratch) = self.supply_and_own().1.scratch else { return Ok(None) };
        let Some(block) = scratch.find(need, true) else { return Ok(None) };
        let place = need.place_from(block.start());
        if index.is_inside_sealed_page(place.end) {
            return self.unseal(place.end).map(Some);
        }
        scratch.remove(block);
        let block = scratch.keep_around(block, place);
        Ok(Some(self.hand_out(block, place)))
    }

    pub fn try_own_arena(&mut self) -> Result<Option<Step>> {
        let Some(home) = self.home else { return Ok(None) };
        let mut state = home.arena.lock();
        if home.key.is_shared()
            && let Some(fence) = state.timeline.latest()
        {
            fence.hold_back(home.stream)?;
        }
        state.flush_zone(self.need.zone);
        let Some(block) = state.cache.find(self.need, false) else {
            if !std::mem::replace(&mut self.progress.ran_short, true) {
                state.ran_short(self.need.size);
                self.return_stack_remnants(&mut state);
            }
            self.refill_size = Some(state.refill_size(self.space.largest_batch()))
                .filter(|&more| more > 4 * self.need.size)
                .unwrap_or(0);
            return Ok(None);
        };
        let place = self.place_in(block);
        if self.is_sealed_at(place.end) {
            drop(state);
            return self.unseal(place.end).map(Some);
        }
        state.cache.remove(block);
        drop(state);
        Ok(Some(self.finish(block, place)))
    }

    pub fn try_heap(&mut self, thorough: bool) -> Result<Option<Step>> {
        let mut heap = self.space.heap.lock();
        let Some(block) = heap.clean.find(self.need, thorough) else { return Ok(None) };
        let place = self.place_in(block);
        if self.is_sealed_at(place.end) {
            drop(heap);
            return self.unseal(place.end).map(Some);
        }
        heap.clean.remove(block);
        drop(heap);
        self.home.into_iter().for_each(|home| home.arena.lock().note_refill());
        Ok(Some(self.finish_with_chunk(block, place)))
    }

    pub fn try_kept_view(&mut self) -> Result<Option<Step>> {
        let (need, (supply, mut own)) = (self.need, self.supply_and_own());
        supply
            .views()
            .and_then(|views| views.reuse(need, &mut own))
            .map(|offer| self.accept(offer))
            .transpose()
    }

    pub fn accept(&mut self, offer: Offer) -> Result<Step> {
        match offer {
            Offer::Block(block, place) if self.piece_size() < PAGE && block.epoch() == 0 => {
                Ok(self.finish_with_chunk(block, place))
            }
            Offer::Block(block, place) => Ok(self.finish(block, place)),
            Offer::Sealed(end) => self.unseal(end),
        }
    }

    /// Returns the supply, and the free memory beside the heap's that it may use for this request.
    pub fn supply_and_own(&mut self) -> (&mut Supply, Own<'_>) {
        let cold = &mut *self.cold;
        let scratch = match &self.caller {
            Caller::Capturing(capture, handle) => cold.reclaimer.scratch.of(capture, *handle),
            _ => None,
        };
        (&mut cold.supply, Own { home: self.home, scratch })
    }

    /// Serves a request from the zone of another size class, because it could get no page for its own. The index of a
    /// zone can tell apart only blocks of that zone's sizes or larger, unless pages are scarce.
    pub fn try_other_zones(&mut self) -> Result<Option<Step>> {
        let own = self.need;
        let takes_any_size = self.space.policy.virtual_memory && self.space.budget.is_scarce();
        for zone in Zone::all().filter(|&zone| zone != own.zone && zone.is_stack() == own.zone.is_stack()) {
            if (takes_any_size || zone.smallest_block() <= own.size)
                && let Some(step) = self.try_as(Need { zone, ..own }, true)?
            {
                return Ok(Some(step));
            }
        }
        Ok(None)
    }

    /// Tries the request's arena and then the heap, as if the request had this `need`.
    pub fn try_as(&mut self, need: Need, thorough: bool) -> Result<Option<Step>> {
        let own = std::mem::replace(&mut self.need, need);
        let step = self.try_own_arena().transpose().or_else(|| self.try_heap(thorough).transpose());
        self.need = own;
        step.transpose()
    }

    /// Takes another arena's block, and makes the caller's stream wait for the work that may still use it.
    pub fn take_behind_fence(&mut self) -> Result<Option<Step>> {
        // What the request leaves of the block goes to its arena. An arena with a shared key serves several streams,
        // and the others would not have waited for the fence.
        let Some(home) = self.home.filter(|home| !home.key.is_shared()) else { return Ok(None) };
        for arena in self.space.arenas.iter().filter(|&arena| !home.is(arena)) {
            let mut state = arena.lock();
            let Some(block) = state.cache.find(self.need, false) else { continue };
            if matches!(state.timeline.cover(block.epoch()), Cover::Unfenced) {
                state.fence_if_possible(&self.space.fences, None, Pressure::High);
            }
            let Cover::Fenced(_, fence) = state.timeline.cover(block.epoch()) else { continue };
            let place = self.place_in(block);
            match fence.hold_back(home.stream) {
                Ok(()) => state.surrender(block),
                Err(error) if error.status() != Status::Capturing => return Err(error),
                Err(_) => continue,
            }
            drop(state);
            block.set_epoch(home.arena.lock().timeline.stamp());
            return Ok(Some(self.finish(block, place)));
        }
        Ok(None)
    }

    pub fn is_home(&self, arena: &Arena) -> bool {
        self.home.is_some_and(|home| home.is(arena))
    }

    pub fn place_in(&self, block: Block) -> Span {
        self.need.place_in(block.span()).expect("the block was found for this need")
    }

    /// Like `finish`, for a clean block that may be far larger than the request. The arena gets `refill_size` bytes of
    /// the rest, rounded up to the end of a piece, and the heap gets what is left.
    pub fn finish_with_chunk(&mut self, block: Block, place: Span) -> Step {
        if self.moves_on(block, place.start) {
            self.space.heap.put_clean([block]);
            return Step::Again;
        }
        let end = self.past_sealed_page((place.end + self.refill_size).align_up(self.piece_size()));
        let chunk = Span { start: place.start, end: end.min(block.end()) };
        let block = self.space.blocks.cut(block, chunk, |rest| self.space.heap.put_clean([rest]));
        self.hand_out(block, place)
    }

    fn piece_size(&self) -> usize {
        if self.space.arenas.count() > FEW_ARENAS && !self.need.zone.is_large() { SHARED_PIECE } else { PAGE }
    }

    /// Makes `place` in the detached `block` live, unless the request should shift. The rest goes to the request's
    /// arena, or to the heap if it has none. The block's epoch must be that arena's.
    pub fn finish(&mut self, block: Block, place: Span) -> Step {
        if block.is_view() || !self.moves_on(block, place.start) {
            return self.hand_out(block, place);
        }
        put_back(&self.space.heap, self.home, block);
        Step::Again
    }

    /// Like `finish`, but it never shifts.
    fn hand_out(&mut self, block: Block, place: Span) -> Step {
        let space = self.space;
        let live = if let Some(home) = self.home {
            let mut state = home.arena.lock();
            let live = state.cache.keep_around(block, place);
            space.make_live(live, self.request, home.arena.number, &home.arena.counters);
            live
        } else {
            let mut heap = space.heap.lock();
            block.set_epoch(0);
            let live = heap.clean.keep_around(block, place);
            space.make_live(live, self.request, FROM_HEAP, &space.heap.counters);
            live
        };
        if let Caller::Capturing(capture, _) = &self.caller {
            space.blocks.notes.edit(live, |note| {
                note.born_in = Some(capture.id());
                note.add_capture(capture);
            });
        }
        self.refill_lone_arena();
        self.cold.review_most_unfenced();
        Step::Done(live)
    }
}
