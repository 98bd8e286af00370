//! Changes the size of a live block by views. A longer view leads to the block's own pages and then to free ones, so
//! only the bytes in a last page that the block does not fill have to be copied.

use super::{View, Views};
use crate::base::{BLOCK_ALIGNMENT, Result, Span};
use crate::blocks::{Batch, Block};
use crate::heap::Need;
use crate::pages::PageTable;
use crate::supply::free_blocks::{FreeBlocks, Own, choose_runs, whole_pages_only};
use crate::supply::put_back_unused;

/// A view that is mapped for a live block to grow into.
pub struct Longer {
    /// The view's record. It is the block's own if the block can stay at its address.
    pub view: Block,
    pub span: Span,
    /// The view leads to this many of the block's bytes.
    pub kept: usize,
    /// The detached pieces under the rest of the view, and the latest of their epochs.
    pub added: (Batch, u64),
}

pub(in crate::supply) enum Lengthened {
    Done(Longer),
    /// This many bytes of whole free pages are lacking.
    Short(usize),
    /// The views are at a bound.
    NoView,
}

/// A view that starts with a block's pages, and has only free ones after them.
struct Continuation {
    index: usize,
    kept: usize,
    free_runs: Vec<Span>,
    /// The bytes up to the end of those runs.
    reach: usize,
}

impl View {
    /// Returns the own addresses of the view's bytes from the offset `from` up to `to`.
    fn between(&self, from: usize, to: usize) -> Vec<Span> {
        let mut skipped = from;
        let rest = |run: Span| {
            let part = skipped.min(run.size());
            skipped -= part;
            Some(Span { start: run.start + part, ..run }).filter(|rest| rest.size() > 0)
        };
        self.front(to).map(|run| run.span).filter_map(rest).collect()
    }

    /// Returns how far the view can take a block of `size` bytes: to the end of its last page, or to the view's own.
    fn reach(&self, size: usize, table: &PageTable) -> usize {
        let end = table.page_before(self.usable.start + size.min(self.usable.size())).end;
        end.min(self.usable.end) - self.usable.start
    }
}

impl Views {
    /// Maps a view of at least `size` bytes for the live `block`, which must reach the end of a page. A block that grows
    /// as an earlier one did finds that one's views, and maps nothing.
    pub(in crate::supply) fn lengthen(
        &mut self,
        block: Block,
        size: usize,
        own: &mut Own,
    ) -> Result<Lengthened> {
        let (table, heap, home) = (self.budget.table().clone(), self.heap.clone(), own.home);
        let has_room = self.drop_least_used(2 * size, home);
        let last = table.page_before(block.end());
        let whole = if last.end == block.end() { block.size() } else { last.start - block.start() };
        let front = self.runs_under(block, whole);
        let free = FreeBlocks::lock(own, &heap);
        let choose = |taken: &[Span], bytes| {
            let holes = whole_pages_only(free.holes(&table, |_| true, taken.to_vec()));
            let mut runs =
                if bytes == 0 { Vec::new() } else { choose_runs(holes, block.zone(), bytes, None)? };
            runs.last_mut().into_iter().for_each(|last| last.end = table.page_before(last.end).end);
            Ok(runs)
        };

        let mut continued = None;
        if let Some(found) = self.continuation(block, &front, size, &free) {
            let view = &self.views[found.index];
            match choose(&found.free_runs, size.saturating_sub(found.reach)) {
                Ok(runs) if view.usable.end + total(&runs) <= view.reserved.end => {
                    continued = Some((found, runs))
                }
                Ok(_) => {}
                Err(short) => return Ok(Lengthened::Short(short)),
            }
        }
        let (index, kept, taken, unmapped) = match continued {
            Some((found, runs)) => {
                (Some(found.index), found.kept, [&found.free_runs[..], &runs].concat(), runs)
            }
            None if !has_room => return Ok(Lengthened::NoView),
            None => match choose(&[], size - whole) {
                Ok(runs) => (None, whole, runs.clone(), [front, runs].concat()),
                Err(short) => return Ok(Lengthened::Short(short)),
            },
        };
        let (size, added) = (kept + total(&taken), free.detach(taken));
        match self.map(index, Need::new(block.zone(), size, BLOCK_ALIGNMENT), &unmapped) {
            Ok(view) => {
                let span = Span::at(view.usable.start, size);
                Ok(Lengthened::Done(Longer { view: view.block, span, kept, added }))
            }
            Err(error) => {
                added.0.into_blocks().for_each(|piece| put_back_unused(&heap, home, piece));
                if error.is_out_of_memory() { Ok(Lengthened::NoView) } else { Err(error) }
            }
        }
    }

    /// Takes the detached `block` apart. Returns the pieces under its first `kept` bytes, and the others. A block that
    /// is no view is its own first piece.
    pub fn part(&self, block: Block, kept: usize) -> (Batch, Batch) {
        let mut runs = self.runs_under(block, kept);
        runs.sort_unstable_by_key(|run| run.start);
        let runs = joined(runs);
        let pieces: Vec<Block> = if block.is_view() { block.pieces().collect() } else { vec![block] };
        let (mut front, mut rest) = (Batch::default(), Batch::default());
        for piece in pieces {
            let before = runs[..runs.partition_point(|run| run.start <= piece.start())].last();
            match before.and_then(|run| run.intersect(piece.span())) {
                Some(span) => front.push(self.blocks.cut(piece, span, |cut_off| rest.push(cut_off))),
                None => rest.push(piece),
            }
        }
        (front, rest)
    }

    /// Returns the own addresses of the first `size` bytes of `block`, in order.
    fn runs_under(&self, block: Block, size: usize) -> Vec<Span> {
        match self.views.iter().find(|view| view.block == block) {
            Some(view) => view.between(0, size),
            None => vec![Span::at(block.start(), size)],
        }
    }

    /// Returns the view that takes `block` nearest to `size`: its own, or else the oldest kept one that starts with
    /// `front`. A view that is too short must end with a whole page.
    fn continuation(
        &self,
        block: Block,
        front: &[Span],
        size: usize,
        free: &FreeBlocks,
    ) -> Option<Continuation> {
        let (table, whole, front) = (self.budget.table(), total(front), joined(front.to_vec()));
        let starts_alike = |view: &View| {
            view.block.state().is_free()
                && view.block.zone() == block.zone()
                && view.runs[0].span.start == front[0].start
                && joined(view.between(0, whole)) == front
        };
        let continues =
            |(index, view): (usize, &View)| {
                let kept =
                    if view.block == block { block.size() } else { starts_alike(view).then_some(whole)? };
                let reach = view.reach(size, table);
                let free_runs = view.between(kept, reach);
                let can_reach = reach >= size || table.page_at(view.usable.end).is_none();
                (can_reach && free_runs.iter().all(|&run| free.around(run).is_some()))
                    .then_some(Continuation { index, kept, free_runs, reach })
            };
        let rank =
            |found: &Continuation| (size.saturating_sub(found.reach), self.views[found.index].block != block);
        self.views.iter().enumerate().filter_map(continues).min_by_key(rank)
    }
}

fn total(runs: &[Span]) -> usize {
    runs.iter().map(|run| run.size()).sum()
}

/// Makes one run of each two in a row that meet.
pub(super) fn joined(mut runs: Vec<Span>) -> Vec<Span> {
    runs.dedup_by(|next, run| {
        let meets = run.end == next.start;
        run.end = if meets { next.end } else { run.end };
        meets
    });
    runs
}
