//! Finds memory for a live block to grow into: the addresses behind it, or a longer view.

use super::free_blocks::{Offer, Own};
use super::ranges::Ranges;
use super::views::{Lengthened, Longer};
use crate::arena::Bound;
use crate::base::{BLOCK_ALIGNMENT, Result, Span};
use crate::blocks::Block;
use crate::heap::Need;

pub enum Extension {
    /// A detached block that starts where the live one ends, and the part of it that the live one needs.
    Behind(Block, Span),
    View(Longer),
    /// More memory would not help, because the views are at a bound.
    Impossible,
}

impl Ranges {
    /// Finds memory that takes the live `block` to `size` bytes. Growing in place maps each new page only once, so it
    /// comes first, even beside `tolerated` bytes more of idle pages than a new block would leave.
    pub fn lengthen(
        &mut self,
        block: Block,
        size: usize,
        own: &mut Own,
        tolerated: usize,
        may_grow: bool,
    ) -> Result<Option<Extension>> {
        let size = size.next_multiple_of(BLOCK_ALIGNMENT);
        let mut room = if may_grow { self.budget.room()? } else { 0 };
        let lacking = Need::new(block.zone(), size - block.size(), BLOCK_ALIGNMENT);
        let thrifty = self.thrifty_growth(lacking, own, tolerated);
        if let found @ Some(_) = self.grow_behind(block, size, own.home, thrifty.min(room), room)? {
            return Ok(found);
        }
        loop {
            let added = match self.views.lengthen(block, size, own)? {
                Lengthened::Done(longer) => return Ok(Some(Extension::View(longer))),
                Lengthened::NoView => {
                    return Ok(self
                        .grow_behind(block, size, own.home, room, room)?
                        .or(Some(Extension::Impossible)));
                }
                Lengthened::Short(bytes) => self.add_free_pages(block.zone(), bytes, own, room)?,
            };
            if added == 0 {
                return self.grow_behind(block, size, own.home, room, room);
            }
            room = room.saturating_sub(added);
        }
    }

    /// Takes the addresses behind `block`, if they are free and lack at most `most_missing` bytes of pages.
    fn grow_behind(
        &mut self,
        block: Block,
        size: usize,
        home: Option<Bound>,
        most_missing: usize,
        room: usize,
    ) -> Result<Option<Extension>> {
        if block.is_view() {
            return Ok(None);
        }
        let end = block.start() + size;
        let end =
            if self.blocks.index.is_inside_sealed_page(end) { self.seals.page_at(end).end } else { end };
        let (need, heap) = (Need::new(block.zone(), end - block.end(), BLOCK_ALIGNMENT), self.heap.clone());
        let (mut arena, mut heap) = (home.map(|home| home.arena.lock()), heap.lock());
        let own = arena.as_mut().map(|arena| &mut arena.cache);
        let usable = |state| heap.clean.owns(state) || own.as_ref().is_some_and(|cache| cache.owns(state));
        let Some(mut plan) =
            self.plan_behind(block, need, usable).filter(|plan| plan.missing <= most_missing)
        else {
            return Ok(None);
        };
        plan.detach(own, &mut heap.clean);
        drop((heap, arena));
        Ok(match self.carry_out(plan, need, home, room, false)? {
            Some(Offer::Block(free, place)) => Some(Extension::Behind(free, place)),
            _ => None,
        })
    }
}
