//! The checks: guard bytes, poison, guard pages and sanitizer marks.
//!
//! A checked allocation or free first waits for the GPU, as `cudaFree` does, so that no kernel is writing the bytes. A
//! call that may not wait, because of a capture or `GPUARENA_NO_WAIT`, goes unchecked.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::isolated::Isolated;
use crate::base::{
    Address, BLOCK_ALIGNMENT, Error, Location, MIB, Options, PageMode, Request, Result, Size, Span, Status,
    Stream, log,
};
use crate::blocks::{Batch, Block};
use crate::driver::nvtx::Marks;
use crate::driver::{Device, Identity};
use crate::fence::{FenceStatus, unless_capturing};
use crate::inspect::{Pattern, PatternChecker, Subject};
use crate::space::Spaces;

/// A request is padded by this much for its guard bytes, which cover at most `LONGEST_GUARD`.
const PADDING: usize = BLOCK_ALIGNMENT;
const LONGEST_GUARD: usize = 2 * PADDING;
/// Freed blocks stay in quarantine, up to these bounds, so that a late use hits no other block's data.
const MOST_QUARANTINED_BLOCKS: usize = 1024;
const MOST_QUARANTINED_BYTES: usize = 256 * MIB;

struct Watched {
    subject: Subject,
    block: Block,
    guard: Span,
    isolated: Option<Isolated>,
}

impl Watched {
    /// Returns how much of the pool's memory the block holds while it is in quarantine.
    fn quarantined_bytes(&self) -> usize {
        if self.isolated.is_some() { 0 } else { self.subject.span.size() }
    }
}

/// What became of a wait for the GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Done,
    Skipped,
    /// It was skipped, and the call's own stream is capturing, so its block is the graph's.
    InCapture,
}

#[derive(Default)]
struct State {
    live: HashMap<Address, Watched>,
    quarantine: VecDeque<Watched>,
    quarantined_bytes: usize,
    /// Isolated blocks that were freed without a wait for the GPU. They stay mapped until the next wait.
    unsettled: Vec<Watched>,
    /// Isolated blocks that a graph or a late free may still name. They stay until the pool is destroyed.
    kept: Vec<Isolated>,
}

pub struct Checks {
    spaces: Spaces,
    guards: bool,
    poison: bool,
    guard_pages: bool,
    marks: Option<&'static Marks>,
    patterns: PatternChecker,
    state: Mutex<State>,
}

/// Changes `options` as the checks require, before the spaces are made. Returns the marks of an attached sanitizer.
pub fn adjust_for_checks(device: &Device, options: &mut Options) -> Result<Option<&'static Marks>> {
    let marks = options.nvtx.then(Marks::attached).flatten();
    if marks.is_some() {
        // The sanitizer finds all that these checks would, and would mistake their accesses for the program's.
        (options.guard_bytes, options.poison, options.guard_pages) = (false, false, false);
        options.pages = PageMode::Slabs;
    }
    if options.guard_pages {
        if !device.capabilities.virtual_memory || options.pages == PageMode::Slabs {
            let message =
                "guard_pages needs virtual memory, and this pool uses slabs; use guard_bytes and poison";
            return Err(Error::new(Status::Unsupported, message));
        }
        // Every block gets new pages, so none would come from a reserve.
        options.reserve = Size::Bytes(0);
    }
    Ok(marks)
}

impl Checks {
    /// Returns `None` if no check is on.
    pub fn new(spaces: &Spaces, options: &Options, marks: Option<&'static Marks>) -> Result<Option<Self>> {
        let Options { guard_bytes, poison, guard_pages, .. } = *options;
        if !(guard_bytes || poison || guard_pages || marks.is_some()) {
            return Ok(None);
        }
        let (guards, patterns) =
            (guard_bytes || guard_pages, PatternChecker::new(spaces.pages.shared_driver())?);
        let (spaces, state) = (spaces.clone(), Mutex::default());
        Ok(Some(Self { spaces, guards, poison, guard_pages, marks, patterns, state }))
    }

    pub fn allocate(&self, request: &Request) -> Result<Block> {
        if request.no_wait || self.settle(request.stream)? != Wait::Done {
            return self
                .spaces
                .at(request.location)
                .allocate(request)
                .inspect(|&block| self.mark(block, request, true));
        }
        let (block, isolated) = self.take(request).or_else(|error| {
            if error.is_out_of_memory() && self.release_quarantined(true) {
                self.take(request)
            } else {
                Err(error)
            }
        })?;
        let span = Span::at(block.start(), request.size);
        let guard =
            Span::at(span.end, if self.guards { LONGEST_GUARD.min(block.end() - span.end) } else { 0 });
        let subject = Subject { span, location: request.location, label: request.label.map(Arc::from) };
        let watched = Watched { subject, block, guard, isolated };
        // SAFETY: both spans lie in the new block, which the program does not have yet.
        let paint = |span, pattern| unsafe { self.patterns.paint(span, pattern) };
        let poisoned = if self.poison { paint(span, Pattern::New) } else { Ok(()) };
        if let Err(error) = poisoned.and_then(|()| paint(guard, Pattern::Guard)) {
            match watched.isolated {
                Some(isolated) => {
                    isolated.end_life(self.spaces.at(request.location), &self.spaces.blocks, block)
                }
                None => self.spaces.at(request.location).free(block, span.start, Stream::NONE)?,
            }
            return Err(error);
        }
        self.mark(block, request, false);
        self.state.lock().live.insert(span.start, watched);
        Ok(block)
    }

    /// Checks the live `blocks`, frees some of them, and returns the others.
    pub fn free(&self, blocks: Vec<Block>, stream: Stream) -> Vec<Block> {
        let Some(first) = blocks.first() else { return blocks };
        let wait = self.settle(stream).unwrap_or_else(|error| {
            if error.status() == Status::Driver {
                let span = Span::at(first.start(), first.requested());
                let label = self.spaces.blocks.notes.label(*first);
                self.patterns
                    .report_fault(&Subject { span, location: first.state().location(), label }, &error);
            }
            Wait::Skipped
        });
        self.free_after(blocks, wait)
    }

    /// Does the part of `free` that follows the `wait`. If that was not done, it checks nothing and never waits.
    pub fn free_after(&self, mut blocks: Vec<Block>, wait: Wait) -> Vec<Block> {
        let settled = wait == Wait::Done;
        blocks.retain(|&block| {
            let mut in_graph = wait == Wait::InCapture;
            if block.state().is_noted() {
                self.spaces.blocks.notes.edit(block, |note| {
                    note.end_export();
                    in_graph |= !note.captures.is_empty();
                });
            }
            let is_idle = settled && !in_graph;
            if let Some(marks) = self.marks.filter(|_| is_idle) {
                marks.remove_block(Span::at(block.start(), block.requested()));
            }
            let Some(watched) = self.state.lock().live.remove(&block.start()) else { return true };
            if settled {
                self.verify_guard(&watched).iter().for_each(|finding| log::warn(finding));
            }
            !self.take_freed(watched, settled, in_graph)
        });
        if settled {
            self.release_quarantined(false);
        }
        blocks
    }

    /// Waits for all queued work, unless that would spoil a capture, and unmaps what was waiting for that.
    pub fn settle(&self, stream: Stream) -> Result<Wait> {
        // The list is taken first, because the wait does not cover a later free.
        let earlier = std::mem::take(&mut self.state.lock().unsettled);
        let wait = wait_for_gpu(&self.spaces, stream);
        if matches!(wait, Ok(Wait::Done)) {
            earlier.into_iter().for_each(|freed| self.quarantine(freed));
        } else {
            self.state.lock().unsettled.extend(earlier);
        }
        wait
    }

    /// Verifies every guard and every block in quarantine now, and returns the count of faults found so far.
    pub fn verify_all(&self) -> Result<u64> {
        self.spaces.driver().adopt_current_context_unless_lost();
        self.spaces.fences.synchronize(Location::Host)?;
        let state = self.state.lock();
        let guards = state.live.values().map(|live| self.verify_guard(live));
        let findings: Vec<_> =
            guards.chain(state.quarantine.iter().map(|freed| self.verify_freed(freed))).flatten().collect();
        drop(state);
        findings.iter().for_each(|finding| log::warn(finding));
        Ok(self.patterns.faults())
    }

    /// Verifies and gives back `all` blocks in quarantine, or only those beyond its bounds. Returns whether there were
    /// any.
    pub fn release_quarantined(&self, all: bool) -> bool {
        let mut any = false;
        while let Some(freed) = self.oldest_quarantined(all) {
            self.verify_freed(&freed).iter().for_each(|finding| log::warn(finding));
            match freed.isolated {
                Some(isolated)
                    if self.spaces.blocks.owed.is_any_within(Span::at(freed.subject.span.start, 1)) =>
                {
                    self.state.lock().kept.push(isolated)
                }
                Some(_) => {}
                None => self
                    .spaces
                    .at(freed.subject.location)
                    .accept(Batch::from_iter([freed.block]), FenceStatus::Clean),
            }
            any = true;
        }
        any
    }

    /// Gives all pages back after the context was lost.
    pub fn abandon(&self) {
        *self.state.lock() = State::default();
    }

    fn take(&self, request: &Request) -> Result<(Block, Option<Isolated>)> {
        let space = self.spaces.at(request.location);
        if self.guard_pages && space.policy.virtual_memory {
            return Isolated::allocate(space, &self.spaces.blocks, request)
                .map(|(block, pages)| (block, Some(pages)));
        }
        // The sanitizer needs the gap too, or an overrun would land in a neighbour that it allows.
        let padding = if self.guards || self.marks.is_some() { PADDING } else { 0 };
        match space.allocate_padded(request, padding) {
            Err(error) if error.is_out_of_memory() && padding > 0 && error.message().is_empty() => {
                Err(Error::new(Status::OutOfMemory, format!("a check adds {padding} bytes to every block")))
            }
            other => other.map(|block| (block, None)),
        }
    }

    fn mark(&self, block: Block, request: &Request, in_graph: bool) {
        if let Some(marks) = self.marks {
            marks.add_block(
                Span::at(block.start(), request.size),
                request.label.unwrap_or_default(),
                in_graph,
            );
        }
    }

    /// Frees the block, and keeps its addresses from reuse for a while. Returns false if it leaves the free to the
    /// pool.
    fn take_freed(&self, freed: Watched, settled: bool, in_graph: bool) -> bool {
        let space = self.spaces.at(freed.subject.location);
        let is_idle = settled && !in_graph;
        // SAFETY: the program has freed the block, and the pool does not have it back yet.
        let poison = || unsafe { self.patterns.paint(freed.subject.span, Pattern::Freed) };
        if let Some(isolated) = &freed.isolated {
            isolated.end_life(space, &self.spaces.blocks, freed.block);
            if in_graph {
                self.state.lock().kept.extend(freed.isolated);
                return true;
            }
            if !settled {
                self.state.lock().unsettled.push(freed);
                return true;
            }
        } else if self.poison && is_idle && poison().is_ok() {
            if space.end_lives(&[freed.block]).is_empty() {
                return true;
            }
        } else {
            return false;
        }
        self.quarantine(freed);
        true
    }

    /// Puts a block that no work can touch any more in quarantine.
    fn quarantine(&self, freed: Watched) {
        if freed.isolated.as_ref().is_some_and(|isolated| isolated.unmap(&self.spaces.pages).is_err()) {
            return self.state.lock().kept.extend(freed.isolated);
        }
        let mut state = self.state.lock();
        state.quarantined_bytes += freed.quarantined_bytes();
        state.quarantine.push_back(freed);
    }

    /// Takes the oldest block out of quarantine, if `all` or the bounds ask for it. The newest stays however large it
    /// is.
    fn oldest_quarantined(&self, all: bool) -> Option<Watched> {
        let mut state = self.state.lock();
        let count = state.quarantine.len();
        let is_over = count > MOST_QUARANTINED_BLOCKS
            || (count > 1 && state.quarantined_bytes > MOST_QUARANTINED_BYTES);
        let oldest = state.quarantine.pop_front_if(|_| all || is_over)?;
        state.quarantined_bytes -= oldest.quarantined_bytes();
        Some(oldest)
    }

    fn verify_guard(&self, live: &Watched) -> Option<String> {
        // SAFETY: the guard is padding of a live block.
        unsafe { self.patterns.verify(&live.subject, live.guard, Pattern::Guard) }
    }

    fn verify_freed(&self, freed: &Watched) -> Option<String> {
        // SAFETY: a quarantined block that is not isolated stays mapped, and the pool does not have it back yet.
        let verify = || unsafe { self.patterns.verify(&freed.subject, freed.subject.span, Pattern::Freed) };
        freed.isolated.is_none().then(verify)?
    }
}

fn wait_for_gpu(spaces: &Spaces, stream: Stream) -> Result<Wait> {
    let driver = spaces.driver();
    if stream != Stream::NONE && !stream.is_legacy() {
        if matches!(driver.identify(stream)?, Identity::Capturing(_)) {
            return Ok(Wait::InCapture);
        }
        driver.adopt(stream)?;
    }
    driver.adopt_current_context();
    Ok(unless_capturing(spaces.fences.synchronize(Location::Host))?.map_or(Wait::Skipped, |()| Wait::Done))
}
