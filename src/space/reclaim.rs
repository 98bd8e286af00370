//! Brings free blocks back to the heap: from arenas, from fences that have completed, and from graphs that are gone.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::arena::{Arena, ArenaState, Arenas, Bound, Cover, Pressure};
use crate::base::{Location, Result};
use crate::blocks::Batch;
use crate::fence::{Fence, FenceStatus, Fences, Pending, StreamKey};
use crate::heap::{Heap, Scratch};

/// When more fences than this are waiting, a free looks for those that have completed.
const MANY_FENCES: usize = 64;

pub(super) struct Reclaimer {
    location: Location,
    arenas: Arc<Arenas>,
    heap: Arc<Heap>,
    fences: Arc<Fences>,
    pub waiting: Pending<Batch>,
    pub scratch: Scratch,
}

impl Reclaimer {
    pub fn new(location: Location, arenas: Arc<Arenas>, heap: Arc<Heap>, fences: Arc<Fences>) -> Self {
        Self { location, arenas, heap, fences, waiting: Pending::default(), scratch: Scratch::default() }
    }

    /// Returns the free bytes that belong to graphs, or to captures in progress.
    pub fn bytes_in_graphs(&self) -> usize {
        self.heap.bytes_in_graphs() + self.scratch.bytes()
    }

    /// Moves the blocks that have become clean to the heap.
    pub fn collect(&mut self, pressure: Pressure) -> Result<()> {
        self.release_graphs();
        self.waiting.collect(pressure == Pressure::High, |batch| self.heap.put_clean(batch.into_blocks()))
    }

    /// Collects if many fences are waiting. It follows a free that has succeeded, so a failure is not reported.
    pub fn collect_if_many(&mut self) {
        if self.waiting.count() > MANY_FENCES {
            let _ = self.collect(Pressure::Low);
        }
    }

    /// Hands the blocks of ended captures to their graphs, and takes back those whose graphs are gone.
    pub fn release_graphs(&mut self) {
        self.scratch
            .take_ended(|capture, batch| self.heap.hold_for_graphs(batch, FenceStatus::Clean, vec![capture]));
        self.heap.release_from_graphs().into_iter().for_each(|(batch, status)| self.set_aside(batch, status));
    }

    /// Puts detached blocks where they wait until they are clean.
    pub fn set_aside(&mut self, batch: Batch, status: FenceStatus) {
        let bytes = batch.bytes();
        match status {
            _ if batch.is_empty() => {}
            FenceStatus::Clean => self.heap.put_clean(batch.into_blocks()),
            FenceStatus::Fenced(fence) => self.waiting.push(fence, batch, bytes),
            FenceStatus::Unfenced => self.heap.lock().unfenced.append(batch),
        }
    }

    /// Returns whether some free blocks wait for a context-wide fence that has not been taken yet.
    pub fn needs_context_fence(&self) -> bool {
        self.waiting.awaits_context_fence() || !self.heap.lock().unfenced.is_empty()
    }

    /// Takes a context-wide fence if one is needed. Returns false if a capture forbids it.
    pub fn fence_context(&mut self) -> Result<bool> {
        if !self.needs_context_fence() {
            return Ok(true);
        }
        // The blocks are taken first, because the fence covers only the frees that came before it.
        let batch = std::mem::take(&mut self.heap.lock().unfenced);
        let fence = self.waiting.fence_context(&self.fences, self.location);
        self.set_aside(
            batch,
            fence.clone().ok().flatten().map_or(FenceStatus::Unfenced, FenceStatus::Fenced),
        );
        fence.map(|fence| fence.is_some())
    }

    /// Takes the blocks of at least `size` bytes out of an arena. Each then waits for the fence that covers it.
    pub fn drain(&mut self, state: &mut ArenaState, size: usize) {
        state.flush();
        let blocks = state.surrender_all(size, false);
        let mut fenced: BTreeMap<u64, (Fence, Batch)> = BTreeMap::new();
        let mut heap = self.heap.lock();
        for block in blocks.into_blocks() {
            match state.timeline.cover(block.epoch()) {
                Cover::Clean => heap.put_clean(block),
                Cover::Fenced(epoch, fence) => {
                    fenced.entry(epoch).or_insert_with(|| (fence.clone(), Batch::default())).1.push(block);
                }
                Cover::Unfenced => heap.unfenced.push(block),
            }
        }
        drop(heap);
        fenced.into_values().for_each(|(fence, batch)| self.set_aside(batch, FenceStatus::Fenced(fence)));
        state.reset_fence_threshold();
    }

    /// Fences every arena where that is possible, and drains it.
    pub fn drain_all(&mut self, caller: Option<Bound>, pressure: Pressure) {
        for arena in self.arenas.clone().iter() {
            let mut state = arena.lock();
            state.flush();
            if state.cache.bytes() > 0 {
                state.fence_if_possible(&self.fences, caller, pressure);
                self.drain(&mut state, 0);
            }
        }
    }

    /// Moves every clean block of every arena to the heap, and fences the others where that is possible.
    pub fn take_all_clean(&mut self, caller: Option<Bound>, pressure: Pressure) -> Result<()> {
        self.collect(pressure)?;
        for arena in self.arenas.iter() {
            let mut state = arena.lock();
            state.flush();
            if state.cache.bytes() > 0 {
                state.fence_if_possible(&self.fences, caller, pressure);
                state.timeline.poll()?;
                let clean = state.surrender_all(0, true);
                self.take_clean(&mut state, clean);
            }
        }
        Ok(())
    }

    /// Like `take_all_clean`, for a caller that will take no context-wide fence. A small block that never gets a fence
    /// would pass its epoch to all that it merges with, so the fast bins are flushed only after the clean blocks have left.
    pub fn take_clean_before_merging(&mut self) -> Result<()> {
        self.collect(Pressure::Low)?;
        for arena in self.arenas.iter() {
            let mut state = arena.lock();
            state.fence_if_possible(&self.fences, None, Pressure::Low);
            state.timeline.poll()?;
            let mut clean = state.surrender_all(0, true);
            if state.timeline.oldest().is_none() {
                state.flush();
                clean.append(state.surrender_all(0, true));
            }
            self.take_clean(&mut state, clean);
        }
        Ok(())
    }

    /// Gives the heap the clean `blocks` that an arena has surrendered, and returns whether there were any.
    pub fn take_clean(&self, state: &mut ArenaState, blocks: Batch) -> bool {
        let any = !blocks.is_empty();
        self.heap.put_clean(blocks.into_blocks());
        if state.fence_threshold != 0 && any {
            state.reset_fence_threshold();
        }
        any
    }

    /// Empties an arena, and takes it from its stream.
    pub fn retire(&mut self, arena: &Arena) {
        let mut state = arena.lock();
        state.fence_if_possible(&self.fences, None, Pressure::Low);
        self.drain(&mut state, 0);
        state.thread = None;
        let key = std::mem::replace(&mut state.key, StreamKey::NONE);
        if key != StreamKey::NONE {
            self.arenas.unlist(key);
        }
    }
}
