//! The free blocks that a request may use at once, and the choice of a view's runs among them.

use std::cmp::Reverse;

use crate::arena::{ArenaState, Bound};
use crate::base::{Address, Span, SpinGuard};
use crate::blocks::{Batch, Block, Zone};
use crate::heap::{Cache, Heap, HeapState};
use crate::pages::{PAGE, PageTable};

/// The *head* of a hole is its part before the first page boundary. Only the first run of a view can use a head, so a
/// hole with one of at least this size goes first. Large pages would otherwise leave a remnant after each view.
const LONG_HEAD: usize = 2 * PAGE;

/// The free memory that a request may use beside the heap's. It has at most one of the two.
pub struct Own<'a> {
    /// The arena of the request's stream.
    pub home: Option<Bound<'a>>,
    /// What the request's stream has allocated and freed in the capture that it is in.
    pub scratch: Option<&'a mut Cache>,
}

/// What the supply has found for a request.
pub enum Offer {
    /// A detached block, and the request's place in it.
    Block(Block, Span),
    /// A view would serve, but the block would end at this address inside a sealed page.
    Sealed(Address),
}

/// The blocks of at least a page in the heap and in the request's own cache. It holds the locks of both.
pub(super) struct FreeBlocks<'a> {
    arena: Option<SpinGuard<'a, ArenaState>>,
    scratch: Option<&'a mut Cache>,
    heap: SpinGuard<'a, HeapState>,
    /// They are in order of address.
    blocks: Vec<(Span, Block)>,
}

/// A free range, and the pages that lie wholly within it.
pub(super) struct Hole {
    span: Span,
    pub pages: Span,
    zone: Zone,
}

impl<'a> FreeBlocks<'a> {
    pub fn lock(own: &'a mut Own, heap: &'a Heap) -> Self {
        let (arena, heap) = (own.home.map(|home| home.arena.lock()), heap.lock());
        let (scratch, mut blocks) = (own.scratch.as_deref_mut(), Vec::with_capacity(32));
        let own = arena.as_ref().map(|arena| &arena.cache).or(scratch.as_deref());
        for cache in own.into_iter().chain([&heap.clean]).filter(|cache| cache.bytes() > 0) {
            blocks.extend(cache.all_at_least(PAGE).map(|block| (block.span(), block)));
        }
        blocks.sort_unstable_by_key(|(span, _)| span.start);
        Self { arena, scratch, heap, blocks }
    }

    /// Returns the free block that includes all of `run`.
    pub fn around(&self, run: Span) -> Option<Block> {
        let after = self.blocks.partition_point(|(span, _)| span.start <= run.start);
        self.blocks[..after].last().filter(|(span, _)| span.contains(run)).map(|&(_, block)| block)
    }

    /// Returns the parts of the blocks in the `allowed` zones that a view could use, and that lie outside the runs
    /// `taken`.
    pub fn holes(
        &self,
        table: &PageTable,
        allowed: impl Fn(Zone) -> bool,
        mut taken: Vec<Span>,
    ) -> Vec<Hole> {
        taken.sort_unstable_by_key(|run| run.start);
        let (mut holes, mut taken) = (Vec::new(), taken.into_iter().peekable());
        for &(mut rest, block) in &self.blocks {
            let mut add = |span: Span| {
                let pages = (allowed(block.zone()) && span.size() >= PAGE).then(|| pages_in(table, span));
                holes.extend(pages.flatten().map(|pages| Hole { span, pages, zone: block.zone() }));
            };
            while let Some(run) = taken.next_if(|run| run.start < rest.end) {
                add(Span { start: rest.start, end: run.start });
                rest.start = run.end;
            }
            add(rest);
        }
        holes
    }

    /// Detaches `runs`, each of which lies in a free block, and returns them with the latest of their epochs.
    pub fn detach(mut self, mut runs: Vec<Span>) -> (Batch, u64) {
        runs.sort_unstable_by_key(|run| run.start);
        let (mut pieces, mut epoch, mut rest) = (Batch::default(), 0, None::<Block>);
        for run in runs {
            let block = rest.filter(|rest| rest.span().contains(run)).or_else(|| self.around(run));
            let block = block.expect("the run was found free under these locks");
            let (cache, has_rest) = (self.cache_of(block), run.end < block.end());
            cache.remove(block);
            let piece = cache.keep_around(block, run);
            (epoch, rest) = (epoch.max(piece.epoch()), has_rest.then(|| piece.next()));
            pieces.push(piece);
        }
        (pieces, epoch)
    }

    fn cache_of(&mut self, block: Block) -> &mut Cache {
        let own = self.arena.as_mut().map(|arena| &mut arena.cache).or(self.scratch.as_deref_mut());
        own.filter(|cache| cache.owns(block.state())).unwrap_or(&mut self.heap.clean)
    }
}

/// Returns the whole pages in `span`. If there is none but it has a long head, it returns the empty span after that.
fn pages_in(table: &PageTable, span: Span) -> Option<Span> {
    let boundary = || table.page_at(span.start).map(|page| page.end);
    let ends_long_head = |&end: &Address| end <= span.end && end - span.start >= LONG_HEAD;
    table.whole_pages(span).or_else(|| boundary().filter(ends_long_head).map(|end| Span::at(end, 0)))
}

/// Cuts each hole down to its whole pages.
pub(super) fn whole_pages_only(holes: Vec<Hole>) -> Vec<Hole> {
    holes
        .into_iter()
        .filter(|hole| hole.pages.size() > 0)
        .map(|hole| Hole { span: hole.pages, ..hole })
        .collect()
}

/// Chooses runs that add up to `size` bytes, from the largest `holes` of the request's `zone` first. Pages map only
/// whole, so the runs meet at page boundaries. Only the last run may end inside a page, and the first may start inside
/// one, at a multiple of `start_inside` if that is given. If the holes are too small, it returns the bytes that are lacking.
pub(super) fn choose_runs(
    mut holes: Vec<Hole>,
    zone: Zone,
    size: usize,
    start_inside: Option<usize>,
) -> Result<Vec<Span>, usize> {
    holes.sort_unstable_by_key(|hole| (hole.zone != zone, Reverse(hole.pages.size()), hole.span.start));
    let earliest = |hole: &Hole| start_inside.map_or(hole.pages.start, |step| hole.span.start.align_up(step));
    let head = |hole: &Hole| hole.pages.start - earliest(hole);
    let with_long_head = holes.iter().enumerate().filter(|(_, hole)| head(hole) >= LONG_HEAD);
    if let Some((index, _)) = with_long_head.max_by_key(|(_, hole)| head(hole)) {
        holes[..=index].rotate_right(1);
    }
    let (mut runs, mut left) = (Vec::new(), size);
    for (index, hole) in holes.iter().enumerate() {
        let start_of = |hole: &Hole| if index == 0 { earliest(hole) } else { hole.pages.start };
        let suffices = |hole: &&Hole| hole.span.end - start_of(hole) >= left;
        if suffices(&hole) {
            // The last run comes from the smallest hole that suffices, which leaves the larger ones for other requests.
            let smallest =
                holes[index..].iter().take_while(|next| next.zone == hole.zone).filter(suffices).last();
            let last = smallest.unwrap_or(hole);
            runs.push(Span {
                start: start_of(last),
                end: (start_of(last) + left).align_up(PAGE).min(last.span.end),
            });
            return Ok(runs);
        }
        runs.extend(Some(Span { start: start_of(hole), end: hole.pages.end }).filter(|run| run.size() > 0));
        left -= hole.pages.end - start_of(hole);
    }
    Err(left)
}
