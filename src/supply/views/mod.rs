//! A view is a second range of addresses, mapped over free pages that lie apart. It serves a request that no free block
//! fits, and stays mapped after the free, so that a program which repeats itself maps it only once.
//!
//! A block in a view always starts at the view's start. It owns the *pieces* under it: blocks that were detached from
//! the caches. The first cache that gets the freed block takes the pieces instead, and the view is then *kept* and owns
//! nothing. Fences belong to the pieces, so a stream may use a view over what it has freed itself without a wait.

mod bounds;
mod extend;
mod resize;

pub(super) use resize::Lengthened;
pub use resize::Longer;

use std::sync::Arc;

use super::free_blocks::{FreeBlocks, Offer, Own, choose_runs};
use crate::arena::Arenas;
use crate::base::{Address, BLOCK_ALIGNMENT, Result, Span};
use crate::blocks::{Block, Blocks, Owed, Zone};
use crate::fence::Fences;
use crate::heap::{Heap, Need};
use crate::pages::{AddressPool, Budget, PAGE, Page, bytes_of};

/// A stretch of a view that leads to neighbouring bytes of a zone.
#[derive(Clone, Copy)]
struct Run {
    /// The bytes' own addresses.
    span: Span,
    /// Tells when the run was mapped. A later run has a higher one.
    serial: u64,
}

struct View {
    /// The record of the block in the view. While the view is kept, it has the state of the cache that took the pieces,
    /// and the epoch of that free.
    block: Block,
    /// The addresses that the view may grow into.
    reserved: Span,
    /// The addresses that lead to the runs. The pages at both ends may reach beyond them.
    usable: Span,
    runs: Vec<Run>,
    last_use: u64,
}

impl View {
    fn suits(&self, need: Need, owed: &Owed) -> bool {
        need.allows_view
            && self.block.state().is_free()
            && self.block.zone() == need.zone
            && self.usable.start.is_aligned(need.alignment)
            && !(need.avoids_owed && owed.distance_to_unowed(self.usable.start, BLOCK_ALIGNMENT, 0).is_none())
    }

    /// Returns the runs under the first `size` bytes.
    fn front(&self, size: usize) -> impl Iterator<Item = Run> {
        self.runs.iter().scan(size, |left, run| {
            let taken = run.span.size().min(*left);
            *left -= taken;
            (taken > 0).then_some(Run { span: Span::at(run.span.start, taken), ..*run })
        })
    }

    /// Returns the parts of `span` that the view leads to, each with its address in the view.
    fn aliases(&self, span: Span) -> impl Iterator<Item = (Address, Span)> {
        let mut next = self.usable.start;
        self.runs.iter().filter_map(move |run| {
            let at = next;
            next = at + run.span.size();
            run.span.intersect(span).map(|part| (at + (part.start - run.span.start), part))
        })
    }

    /// If the first `size` bytes are free, returns the serial of the newest run under them.
    fn age_if_free(&self, size: usize, free: &FreeBlocks) -> Option<u64> {
        self.front(size).try_fold(0, |_, run| free.around(run.span).map(|_| run.serial))
    }
}

pub struct Views {
    budget: Arc<Budget>,
    blocks: Arc<Blocks>,
    heap: Arc<Heap>,
    arenas: Arc<Arenas>,
    fences: Arc<Fences>,
    /// They are in order of age, oldest first.
    views: Vec<View>,
    addresses: AddressPool,
    /// Counts the uses of views.
    clock: u64,
    mapped_pages: u64,
    /// A view has been dropped for a bound, and the views have stayed near it since.
    has_overflowed: bool,
    sizes: extend::Sizes,
}

impl Views {
    pub fn new(
        budget: Arc<Budget>,
        blocks: Arc<Blocks>,
        heap: Arc<Heap>,
        arenas: Arc<Arenas>,
        fences: Arc<Fences>,
    ) -> Self {
        let (views, addresses, sizes) = Default::default();
        Self {
            budget,
            blocks,
            heap,
            arenas,
            fences,
            views,
            addresses,
            clock: 0,
            mapped_pages: 0,
            has_overflowed: false,
            sizes,
        }
    }

    pub fn count(&self) -> usize {
        self.views.len()
    }

    /// Returns the bytes of addresses that the views take.
    pub fn address_bytes(&self) -> usize {
        self.views.iter().map(|view| view.reserved.size()).sum()
    }

    /// Returns a detached block in the oldest kept view whose front is free. Taking the oldest makes a repeated
    /// sequence of calls repeat its choices, because a view that was made later never wins over the one that served
    /// before.
    pub fn reuse(&mut self, need: Need, own: &mut Own) -> Option<Offer> {
        let long_enough = |(_, view): &(usize, &View)| {
            view.usable.size() >= need.size && view.suits(need, &self.blocks.owed)
        };
        let mut candidates = self.views.iter().enumerate().filter(long_enough).peekable();
        candidates.peek()?;
        let (free, mut best) = (FreeBlocks::lock(own, &self.heap), None::<(u64, usize)>);
        for (index, view) in candidates {
            if best.is_some_and(|(age, _)| age < view.runs[0].serial) {
                break;
            }
            best = best.into_iter().chain(view.age_if_free(need.size, &free).map(|age| (age, index))).min();
        }
        let view = &mut self.views[best?.1];
        let front: Vec<Span> = view.front(need.size).map(|run| run.span).collect();
        if let Some(sealed) = sealed_end(&front, &self.blocks) {
            return Some(sealed);
        }
        let (pieces, epoch) = free.detach(front);
        self.clock += 1;
        view.last_use = self.clock;
        view.block.lay_over(Span::at(view.usable.start, need.size), pieces.blocks().next(), epoch);
        Some(Offer::Block(view.block, view.block.span()))
    }

    /// Returns how many bytes of whole free pages the `allowed` zones lack for a new view.
    pub(super) fn shortfall(&self, need: Need, own: &mut Own, allowed: impl Fn(Zone) -> bool) -> usize {
        let holes = FreeBlocks::lock(own, &self.heap).holes(self.budget.table(), allowed, Vec::new());
        choose_runs(holes, need.zone, need.size, start_inside(need)).err().unwrap_or(0)
    }

    /// Maps a view over free pages of the `allowed` zones, and returns a detached block in it. It extends a kept view
    /// if it can, since that maps less. Returns `None` if there are too few pages, or if the views are at a bound.
    pub(super) fn make(
        &mut self,
        need: Need,
        own: &mut Own,
        allowed: impl Fn(Zone) -> bool,
    ) -> Result<Option<Offer>> {
        let (table, heap) = (self.budget.table().clone(), self.heap.clone());
        let is_crowded = self.is_crowded(2 * need.size);
        if is_crowded {
            self.shorten_for(need, own);
        }
        let has_room = self.drop_least_used(2 * need.size, own.home);
        let in_graph: Vec<Span> =
            own.scratch.iter().flat_map(|scratch| scratch.all_at_least(PAGE)).map(Block::span).collect();
        let free = FreeBlocks::lock(own, &heap);
        let extension = self.longest_extendable(need, &free).and_then(|index| {
            let view = &self.views[index];
            let holes = free.holes(&table, &allowed, view.runs.iter().map(|run| run.span).collect());
            let runs = choose_runs(holes, need.zone, need.size - view.usable.size(), None).ok()?;
            let added: usize = runs.iter().map(|&run| bytes_of(&table.pages_over(run))).sum();
            (view.usable.end + added <= view.reserved.end).then_some((Some(index), runs))
        });
        let fresh = || {
            let holes = has_room.then(|| free.holes(&table, &allowed, Vec::new()))?;
            Some((None, choose_runs(holes, need.zone, need.size, start_inside(need)).ok()?))
        };
        let Some((index, runs)) = extension.or_else(fresh) else { return Ok(None) };
        let mut front: Vec<Span> =
            index.iter().flat_map(|&index| &self.views[index].runs).map(|run| run.span).collect();
        front.extend(&runs);
        let excess = front.iter().map(|run| run.size()).sum::<usize>() - need.size;
        front.last_mut().into_iter().for_each(|last| *last = Span::at(last.start, last.size() - excess));
        if let Some(sealed) = sealed_end(&front, &self.blocks) {
            return Ok(Some(sealed));
        }
        let (pieces, epoch) = free.detach(front);
        if is_crowded {
            self.sizes.note(need.size);
        }

        match self.map(index, need, &runs) {
            Ok(view) => {
                view.block.lay_over(Span::at(view.usable.start, need.size), pieces.blocks().next(), epoch);
                Ok(Some(Offer::Block(view.block, view.block.span())))
            }
            Err(error) => {
                for piece in pieces.into_blocks() {
                    match &mut own.scratch {
                        Some(scratch) if in_graph.iter().any(|span| span.contains(piece.span())) => {
                            _ = scratch.put(piece)
                        }
                        _ => super::put_back_unused(&heap, own.home, piece),
                    }
                }
                // A shortage of addresses or of page tables leaves the request its other ways to get memory.
                if error.is_out_of_memory() { Ok(None) } else { Err(error) }
            }
        }
    }

    /// Returns the number of pages that have ever been mapped into views.
    pub(super) fn mapped_pages(&self) -> u64 {
        self.mapped_pages
    }

    /// Returns the number of allocations and frees that the space has served.
    pub(super) fn calls(&self) -> u64 {
        self.arenas.iter().map(|arena| arena.counters.calls()).sum::<u64>() + self.heap.counters.calls()
    }

    /// Cuts every view short before its first byte in `pages`, which are clean and about to be released. A block that
    /// used a later part of the view covered that byte too, so no queued work can be using what is unmapped.
    pub(super) fn cut_before(&mut self, pages: Span) {
        for index in (0..self.views.len()).rev() {
            let first_alias = self.views[index].aliases(pages).next();
            first_alias.into_iter().for_each(|(end, _)| self.cut(index, end));
        }
    }

    pub(super) fn count_over(&self, page: Span) -> usize {
        self.views.iter().flat_map(|view| view.aliases(page)).count()
    }

    /// Unmaps the clean `page` from every view, has `replace` put other pages at its own addresses, and maps those in
    /// the views. The views thus serve the same requests as before. After a failure they are cut short there.
    pub(super) fn replace_page(&mut self, page: Span, replace: impl FnOnce() -> Result<()>) -> Result<()> {
        let (table, access) = (self.budget.table(), self.budget.access());
        let aliases: Vec<_> = self.views.iter().flat_map(|view| view.aliases(page)).collect();
        aliases.iter().filter_map(|&(at, _)| table.page_at(at)).for_each(|alias| table.discard(alias));
        let replaced = replace();
        let map =
            |&(at, part): &(Address, Span)| table.map(at.align_down(PAGE), &table.pages_over(part), access);
        if replaced.is_err() || aliases.iter().try_for_each(map).is_err() {
            self.cut_before(page);
        }
        replaced
    }

    /// Returns the addresses of the live blocks in views.
    pub(super) fn live_spans(&self) -> impl Iterator<Item = Span> {
        self.views.iter().filter(|view| view.block.state().is_live()).map(|view| view.block.span())
    }

    /// Panics unless each view leads to the pages of its runs, each block in use has its pieces, and the bounds hold.
    #[cfg(any(test, feature = "sim"))]
    pub(super) fn validate(&self) {
        let table = self.budget.table();
        assert!(
            self.count() <= bounds::MOST_VIEWS && self.address_bytes() <= self.address_bound(),
            "there are too many views"
        );
        for view in &self.views {
            let under: Vec<Page> = view.runs.iter().flat_map(|run| table.pages_over(run.span)).collect();
            assert!(
                under == table.pages_over(view.usable),
                "the view at {} leads to other pages",
                view.usable.start
            );
            if !view.block.state().is_free() {
                let mut pieces: Vec<Span> = view.block.pieces().map(Block::span).collect();
                let mut front: Vec<Span> = view.front(view.block.size()).map(|run| run.span).collect();
                [&mut pieces, &mut front].into_iter().for_each(|spans| spans.sort_by_key(|span| span.start));
                let (pieces, front) = (resize::joined(pieces), resize::joined(front));
                assert_eq!(pieces, front, "a block in a view does not own what lies under it");
            }
        }
    }

    /// Maps `runs` at the end of the view at `index`, or else as a new view.
    fn map(&mut self, index: Option<usize>, need: Need, runs: &[Span]) -> Result<&View> {
        let table = self.budget.table().clone();
        let pages: Vec<Page> = runs.iter().flat_map(|&run| table.pages_over(run)).collect();
        let index = match index {
            Some(index) => {
                table.map(self.views[index].usable.end, &pages, self.budget.access()).map(|()| index)?
            }
            None => self.add(need, runs[0].start, &pages)?,
        };
        (self.clock, self.mapped_pages) = (self.clock + 1, self.mapped_pages + pages.len() as u64);
        let view = &mut self.views[index];
        view.runs.extend(runs.iter().map(|&span| Run { span, serial: self.clock }));
        view.usable.end = view.usable.end + runs.iter().map(|run| run.size()).sum::<usize>();
        view.last_use = self.clock;
        Ok(view)
    }

    /// Maps `pages` at new addresses, and returns the index of a view there that has no run yet. Its first byte will be
    /// the one at `first`.
    fn add(&mut self, need: Need, first: Address, pages: &[Page]) -> Result<usize> {
        let (table, stack) = (self.budget.table(), need.zone.is_stack());
        let size = (2 * need.size / PAGE * PAGE).max(bytes_of(pages));
        let reserved = loop {
            let reserved = self.addresses.take(table, size, need.alignment, stack)?;
            if self.blocks.zone_for(reserved, need.zone) == need.zone {
                break reserved;
            }
            self.addresses.give(reserved, true);
        };
        let mapped = self
            .blocks
            .cover(reserved, need.zone)
            .and_then(|()| table.map(reserved.start, pages, self.budget.access()));
        mapped.inspect_err(|_| self.addresses.give(reserved, stack))?;
        let usable = Span::at(
            reserved.start + (first - table.page_at(first).expect("a free block is mapped").start),
            0,
        );
        let block = self.blocks.new_chain(reserved, need.zone);
        self.views.push(View { block, reserved, usable, runs: Vec::new(), last_use: 0 });
        Ok(self.views.len() - 1)
    }

    /// Unmaps the view at `index` from `end` on, which is its start or that of a page. No work may be using that part.
    fn cut(&mut self, index: usize, end: Address) {
        let view = &mut self.views[index];
        if end == view.usable.start {
            return self.remove(index);
        }
        self.budget.table().discard(Span { start: end, end: view.reserved.end });
        (view.runs, view.usable.end) = (view.front(end - view.usable.start).collect(), end);
    }

    fn remove(&mut self, index: usize) {
        let View { block, reserved, .. } = self.views.remove(index);
        self.budget.table().discard(reserved);
        self.addresses.give(reserved, block.zone().is_stack());
        block.end_view();
        self.blocks.end_chain(block);
    }
}

fn sealed_end(runs: &[Span], blocks: &Blocks) -> Option<Offer> {
    runs.last().map(|run| run.end).filter(|&end| blocks.index.is_inside_sealed_page(end)).map(Offer::Sealed)
}

/// Returns the step at which a new view may start inside a page. A view keeps an address's offset in its `PAGE`, and
/// with it any alignment up to that.
fn start_inside(need: Need) -> Option<usize> {
    Some(need.alignment).filter(|&alignment| alignment <= PAGE)
}
