//! Frees blocks: on a stream, with no stream, and in batches.

use super::Space;
use super::registry::Caller;
use crate::arena::{Arena, ArenaState, Bound, Pressure};
use crate::base::{Address, Error, Result, Status, Stream};
use crate::blocks::{Batch, Block, Note, State};
use crate::fence::FenceStatus;
use crate::heap::Counters;

pub fn not_live(start: Address) -> Error {
    let message =
        format!("{start} is not a live block of this pool: it was freed already, or never came from it");
    Error::new(Status::InvalidPointer, message)
}

/// Ends the life of `block` if it is live at `start`, and returns the state that it had. The caller holds the
/// lock that `counters` belongs to.
fn end_life(block: Block, start: Address, counters: &Counters) -> Result<State> {
    let state = block.state();
    if !block.is_live_at(start) {
        return Err(not_live(start));
    }
    counters.freed(block.requested());
    block.set_state(State::DETACHED);
    Ok(state)
}

impl Space {
    /// Frees into the stream's arena. Returns false unless it has one, and `block` is at `start` in the state
    /// `expected`.
    #[inline(always)]
    pub fn free_warm(&self, block: Block, start: Address, stream: Stream, expected: State) -> bool {
        let Some((arena, key)) = self.arenas.of_stream(stream, &self.fences) else { return false };
        let Some(mut state) = arena.lock_warm(&self.fences) else { return false };
        if state.key != key || block.state() != expected || block.start() != start {
            return false;
        }
        arena.counters.freed(block.requested());
        let fence_is_due = state.put(block, &arena.counters);
        drop(state);
        if fence_is_due {
            self.fence_at_threshold(arena, stream, key);
        }
        true
    }

    /// Frees `block` in the order of `stream`.
    pub fn free(&self, block: Block, start: Address, stream: Stream) -> Result<()> {
        let state = block.state();
        if stream == Stream::NONE {
            self.fences.driver().adopt_current_context();
            return self.free_without_stream(block, start, false);
        }
        if state.is_live() && !state.is_noted() && self.free_warm(block, start, stream, state) {
            return Ok(());
        }
        if self.fences.driver().is_in_host_function() {
            return self.free_without_stream(block, start, false);
        }
        let mut cold = self.enter()?;
        let caller = cold.caller(stream)?;
        let state = match caller.bound() {
            Some(Bound { arena, .. }) => {
                let _lock = arena.lock();
                end_life(block, start, &arena.counters)
            }
            None => {
                let _lock = self.heap.lock();
                end_life(block, start, &self.heap.counters)
            }
        }?;
        let note = if state.is_noted() { self.blocks.notes.take(block) } else { Note::default() };
        if let Some(bound) = cold.route(block, note, &caller) {
            drop(cold);
            self.fence_at_threshold(bound.arena, bound.stream, bound.key);
        }
        Ok(())
    }

    /// Frees `block` in the order of the stream that it was allocated on, without asking the driver about that stream,
    /// which may be gone. Returns false, and does nothing, if only a context-wide fence can cover the block.
    pub fn free_on_own_stream(&self, block: Block, start: Address) -> Result<bool> {
        let Some(arena) = self.origin_of(block) else { return Ok(false) };
        let is_own =
            |state: &ArenaState| !(state.has_changed_stream || state.is_orphan() || state.key.is_shared());
        if self.blocks.notes.has_other_users(block) {
            if self.fences.driver().is_in_host_function() {
                return Ok(false);
            }
            // A stream stays registered while the cold lock is held.
            let mut cold = self.enter()?;
            let state = arena.lock();
            let Some(stream) = state.key.trusted_stream().filter(|_| is_own(&state)) else {
                return Ok(false);
            };
            let caller = Caller::Stream(Bound { arena, stream, key: state.key });
            end_life(block, start, &arena.counters)?;
            drop(state);
            cold.route(block, self.blocks.notes.take(block), &caller);
            return Ok(true);
        }
        let Some(mut state) = arena.lock_warm(&self.fences).filter(|state| is_own(state)) else {
            return Ok(false);
        };
        if end_life(block, start, &arena.counters)?.is_noted() {
            self.blocks.notes.take(block);
        }
        if state.put(block, &arena.counters) && !self.fences.driver().is_in_host_function() {
            // Only a registered stream can be fenced here. Another takes the fence at its next free.
            if state.fence_if_possible(&self.fences, None, Pressure::Low) {
                state.reset_fence_threshold();
            }
            drop(state);
            self.tend_heap(false);
        }
        Ok(true)
    }

    /// Frees a block that any stream may have used. It is `clean` if the caller has waited for all of them.
    pub fn free_without_stream(&self, block: Block, start: Address, clean: bool) -> Result<()> {
        if self.free_quietly(block, start, clean)? {
            self.tend_heap(clean);
        }
        Ok(())
    }

    /// Frees a block that its owner's work no longer touches. An arena hands blocks out in stream order, so an earlier
    /// owner's work may still touch it. In that case it goes back to that arena, or else waits for the whole context.
    pub fn free_idle(&self, block: Block, start: Address) -> Result<()> {
        let Some(arena) = self.origin_of(block) else {
            return self.free_quietly(block, start, true).map(drop);
        };
        let clean = match arena.lock_soon().filter(|state| !state.has_unclean_past) {
            Some(state) if state.timeline.is_all_clean() => true,
            Some(mut state) if !(state.is_orphan() || state.key.is_shared() || block.state().is_noted()) => {
                // A fence that is due is left to the stream's next free.
                return end_life(block, start, &arena.counters)
                    .map(|_| _ = state.put(block, &arena.counters));
            }
            _ => false,
        };
        self.free_quietly(block, start, clean).map(drop)
    }

    /// Frees a block with no stream. It calls no driver, and takes no lock that is held during a driver call. Returns
    /// whether `tend_heap` has work to do.
    pub fn free_quietly(&self, block: Block, start: Address, clean: bool) -> Result<bool> {
        let mut heap = self.heap.lock();
        let is_noted = end_life(block, start, &self.heap.counters)?.is_noted();
        let status = if clean { FenceStatus::Clean } else { FenceStatus::Unfenced };
        if is_noted {
            drop(heap);
            let Some(_) = self.unless_in_graphs(block, status) else { return Ok(false) };
            heap = self.heap.lock();
        }
        if clean {
            heap.put_clean(block)
        } else {
            heap.unfenced.push(block)
        }
        let idle = heap.clean.bytes() + heap.unfenced.bytes();
        Ok(heap.has_too_much_unfenced() || self.max_idle().is_some_and(|cap| idle > cap))
    }

    /// Detaches those of the live `blocks` that are this space's. The caller owns them until it passes them to
    /// `accept`.
    pub fn end_lives(&self, blocks: &[Block]) -> Batch {
        let lock = self.heap.lock();
        let (batch, noted) = self.end_lives_locked(blocks.iter().copied());
        drop(lock);
        self.with_those_in_no_graph(batch, noted)
    }

    /// Like `end_lives`, but for all live blocks that belong to no tag.
    pub fn end_plain_lives(&self) -> Batch {
        let cold = self.lock();
        let frozen = cold.freeze();
        let (batch, noted) =
            self.end_lives_locked(self.blocks.records.live().filter(|block| !block.state().is_stack()));
        drop(frozen);
        drop(cold);
        self.with_those_in_no_graph(batch, noted)
    }

    /// Takes back what `end_lives` gave out.
    pub fn accept(&self, batch: Batch, status: FenceStatus) {
        if batch.is_empty() {
            return;
        }
        let has_waited = matches!(status, FenceStatus::Clean);
        match status {
            FenceStatus::Clean => self.heap.put_clean(batch.into_blocks()),
            FenceStatus::Unfenced => self.heap.lock().unfenced.append(batch),
            FenceStatus::Fenced(_) => {
                let reclaimer = &mut self.lock().reclaimer;
                reclaimer.set_aside(batch, status);
                reclaimer.collect_if_many();
            }
        }
        self.tend_heap(has_waited);
    }

    /// Returns the handle of the stream that the live `block` came from, for display.
    pub fn stream_of(&self, block: Block) -> Stream {
        let state = self.origin_of(block).and_then(Arena::lock_soon);
        state.filter(|state| !state.has_changed_stream).map_or(Stream::NONE, |state| state.handle)
    }

    fn origin_of(&self, live: Block) -> Option<&Arena> {
        self.arenas.numbered(live.origin())
    }

    /// Returns the blocks without notes, and those with.
    fn end_lives_locked(&self, blocks: impl Iterator<Item = Block>) -> (Batch, Batch) {
        let (mut batch, mut noted) = (Batch::default(), Batch::default());
        for block in blocks {
            let state = block.state();
            if state.is_live() && state.location() == self.location && !state.is_movable() {
                self.heap.counters.freed(block.requested());
                block.set_state(State::DETACHED);
                if state.is_noted() { noted.push(block) } else { batch.push(block) }
            }
        }
        (batch, noted)
    }

    fn with_those_in_no_graph(&self, mut batch: Batch, noted: Batch) -> Batch {
        batch.extend(
            noted.into_blocks().filter_map(|block| self.unless_in_graphs(block, FenceStatus::Unfenced)),
        );
        batch
    }

    /// Drops the note of a block that is freed with no stream. Returns the block, unless a graph has its address.
    fn unless_in_graphs(&self, block: Block, status: FenceStatus) -> Option<Block> {
        let captures = self.blocks.notes.take(block).captures;
        if captures.is_empty() {
            return Some(block);
        }
        self.heap.hold_for_graphs(Batch::from_iter([block]), status, captures);
        None
    }
}
