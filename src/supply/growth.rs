//! Finds memory for a request that no free block fits: new pages, a new view, or new pages in place of idle ones.

use super::free_blocks::{FreeBlocks, Offer, Own};
use super::ranges::{Plan, Ranges};
use super::{put_back, put_back_unused};
use crate::arena::Bound;
use crate::base::{MIB, Result, Span, addresses};
use crate::blocks::{Block, Zone};
use crate::heap::Need;
use crate::pages::{PAGE, Page};

/// A pool with room grows for a request while that leaves no more than its *slack* in whole free pages, and otherwise
/// maps a view over them. The slack is this many thousandths of what it holds, and `LEAST_SLACK` more.
const SLACK: usize = 5;
const LEAST_SLACK: usize = 4 * MIB;
/// A program that never repeats itself would map views for ever. So views may map `FREE_PAGES`, which takes under a
/// second, or `FREE_PER_HELD` for each `PAGE` that is held, and one more for each `CALLS_PER_PAGE` calls. Each
/// `PAGES_PER_SLACK` beyond that add a thousandth to the slack, until the pool has grown enough to be warm.
const FREE_PAGES: u64 = 16384;
const FREE_PER_HELD: u64 = 4;
const CALLS_PER_PAGE: u64 = 4096;
const PAGES_PER_SLACK: u64 = 16;

type Found = Option<Offer>;

/// Chains the ways to find memory.
trait OrTry {
    /// Runs `next` unless this attempt has failed or has found something.
    fn or_try(self, next: impl FnOnce() -> Self) -> Self;
}

impl OrTry for Result<Found> {
    fn or_try(self, next: impl FnOnce() -> Self) -> Self {
        if matches!(self, Ok(None)) { next() } else { self }
    }
}

/// Where a request's missing memory may come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Growth {
    /// It comes from the driver within the room that is left, and otherwise from a view over free pages.
    New,
    /// Likewise, but a view comes first if growth would leave more than the slack idle.
    Thrifty,
    /// Idle memory is given up for the part that exceeds the room.
    Reusing,
    /// Idle memory is given up for all of it, because the driver refused memory that it had reported as free.
    AfterRefusal,
}

impl Growth {
    fn reuses(self) -> bool {
        matches!(self, Self::Reusing | Self::AfterRefusal)
    }
}

impl Ranges {
    /// Finds memory for `need`. It may use the heap's free blocks and the request's `own`.
    pub fn grow(&mut self, need: Need, own: &mut Own, growth: Growth) -> Result<Found> {
        let home = own.home;
        let room = if growth == Growth::AfterRefusal { 0 } else { self.budget.room()? };
        // If large plain blocks and large stack blocks need each other's pages, handing those over makes later requests
        // warm. Views take over only in a program that keeps going back and forth.
        let alternates = self.has_made_room_for == [true; 2];
        let at_hand = |zone: Zone| zone == need.zone || !zone.is_large() || alternates;
        if growth.reuses() {
            return self
                .map_view(need, own, room, at_hand)
                .or_try(|| self.map_pages(need, home, true, room, growth))
                .or_try(|| self.map_view(need, own, room, |_| true));
        }
        let thrifty = if growth == Growth::Thrifty { self.thrifty_growth(need, own, 0) } else { usize::MAX };
        let mut found = self.map_pages(need, home, true, thrifty.min(room), growth);
        if thrifty < room {
            found = found
                .or_try(|| self.map_view(need, own, room, |zone| zone == need.zone))
                .or_try(|| self.map_pages(need, home, true, room, growth));
        }
        found.or_try(|| self.map_view(need, own, room, at_hand))
    }

    /// Maps the up-front reserve, and returns it detached.
    pub fn reserve(&mut self, need: Need) -> Result<Option<Block>> {
        self.extend(need)?;
        let page_size = self.page_sizes.for_reserve(need.size);
        let site = self.plan(need, |_| false).map(|plan| self.claim(plan, page_size, 0));
        site.map(|site| self.fill(&site, page_size, Vec::new())).transpose()
    }

    /// Returns `bytes` of the heap's idle pages to the driver, or as many as there are.
    pub fn release(&mut self, bytes: usize) -> Result<()> {
        self.vacate_idle(0, bytes).map(drop)
    }

    /// Returns how much the pool may grow for `need` without leaving more than its slack, and `tolerated` bytes
    /// more, in whole free pages. A stack request may always grow, because a block in a view cannot shift off an owed
    /// address.
    pub(super) fn thrifty_growth(&self, need: Need, own: &mut Own, tolerated: usize) -> usize {
        if !need.allows_view || need.zone.is_stack() {
            return usize::MAX;
        }
        let free_pages = FREE_PAGES.max((self.budget.held() / PAGE) as u64 * FREE_PER_HELD);
        let overspent =
            self.views.mapped_pages().saturating_sub(free_pages + self.views.calls() / CALLS_PER_PAGE);
        let share = (SLACK + (overspent / PAGES_PER_SLACK) as usize).min(1000);
        let slack = (self.budget.held() + need.size) / 1000 * share + LEAST_SLACK + tolerated;
        let is_own = |zone| zone == need.zone;
        let holes = FreeBlocks::lock(own, &self.heap).holes(self.budget.table(), is_own, Vec::new());
        let idle: usize = holes.iter().map(|hole| hole.pages.size()).sum();
        if idle <= slack { usize::MAX } else { (need.padded() + slack).saturating_sub(idle) }
    }

    /// Maps a view over free pages of the `allowed` zones, and over as many new ones as it lacks, if `room` covers
    /// those.
    fn map_view(
        &mut self,
        need: Need,
        own: &mut Own,
        mut room: usize,
        allowed: impl Fn(Zone) -> bool,
    ) -> Result<Found> {
        if !need.allows_view {
            return Ok(None);
        }
        // New pages change which hole comes first, so the view may still lack a part of one after them.
        while let short @ 1.. = self.views.shortfall(need, own, &allowed) {
            // A view over nothing but new pages would gain nothing.
            let added = if short < need.size { self.add_free_pages(need.zone, short, own, room)? } else { 0 };
            if added == 0 {
                return Ok(None);
            }
            room = room.saturating_sub(added).min(need.size);
        }
        self.views.make(need, own, allowed)
    }

    /// Gives the request's cache at least `bytes` of new pages if `room` covers them, and returns how many it got.
    pub(super) fn add_free_pages(
        &mut self,
        zone: Zone,
        bytes: usize,
        own: &Own,
        room: usize,
    ) -> Result<usize> {
        let pages = Need::new(zone, bytes.next_multiple_of(PAGE), PAGE);
        let Some(Offer::Block(block, _)) = self.map_pages(pages, None, false, room, Growth::New)? else {
            return Ok(0);
        };
        let added = block.size();
        put_back(&self.heap, own.home, block);
        Ok(added)
    }

    /// Maps the pages that a place for `need` lacks. With `joins`, the place may include free blocks.
    fn map_pages(
        &mut self,
        need: Need,
        home: Option<Bound>,
        joins: bool,
        room: usize,
        growth: Growth,
    ) -> Result<Found> {
        let reuses = growth.reuses();
        if room < PAGE && !reuses {
            return Ok(None);
        }
        let Some(plan) = self.choose_place(need, home, joins, if reuses { usize::MAX } else { room })? else {
            return Ok(None);
        };
        self.carry_out(plan, need, home, room, reuses)
    }

    /// Maps the pages that `plan` lacks. Its free blocks are detached, and come from the heap or the request's `home`.
    pub(super) fn carry_out(
        &mut self,
        plan: Plan,
        need: Need,
        home: Option<Bound>,
        room: usize,
        reuses: bool,
    ) -> Result<Found> {
        let (missing, page_size) = (plan.missing, self.page_sizes.for_growth(need, self.budget.held()));
        let spare_room = if self.page_sizes.may_map_ahead(self.budget.held() + missing) { room } else { 0 };
        let site = self.claim(plan, page_size, spare_room.saturating_sub(missing));
        let spare = if reuses { self.make_room(need, missing, room) } else { Ok(Some(Vec::new())) };
        let filled =
            spare.and_then(|spare| spare.map(|spare| self.fill(&site, page_size, spare)).transpose());
        if let Ok(Some(block)) = filled {
            return Ok(Some(Offer::Block(block, site.place)));
        }
        self.unclaim(site).into_iter().for_each(|piece| put_back_unused(&self.heap, home, piece));
        filled.map(|_| None)
    }

    /// Unmaps idle pages until `missing` bytes fit, where `trusted_room` is sure to be there, and returns those pages.
    /// Returns `None` if the bytes cannot fit.
    fn make_room(&mut self, need: Need, missing: usize, trusted_room: usize) -> Result<Option<Vec<Page>>> {
        let least = missing.saturating_sub(self.budget.room()?);
        let Some(pages) = self.vacate_idle(least, missing.saturating_sub(trusted_room).max(least))? else {
            return Ok((self.budget.room_for(missing)? >= missing).then(Vec::new));
        };
        self.has_made_room_for[usize::from(need.zone.is_stack())] |=
            need.zone.is_large() && !pages.is_empty();
        Ok(Some(pages))
    }

    /// Chooses a place that lacks at most `most_missing` bytes, and detaches the free blocks in it.
    fn choose_place(
        &mut self,
        need: Need,
        home: Option<Bound>,
        joins: bool,
        most_missing: usize,
    ) -> Result<Option<Plan>> {
        let mut has_tidied = false;
        loop {
            let (mut arena, mut heap) = (home.map(|home| home.arena.lock()), self.heap.lock());
            let is_own = |state| arena.as_ref().is_some_and(|arena| arena.cache.owns(state));
            let Some(mut plan) = self.plan(need, |state| joins && (heap.clean.owns(state) || is_own(state)))
            else {
                drop((heap, arena));
                if need.size > most_missing {
                    return Ok(None);
                }
                if need.padded() > addresses::spare() && !std::mem::replace(&mut has_tidied, true) {
                    // The process is short of addresses. A request that may reuse memory first gives up the
                    // reservations that hold only idle pages.
                    if most_missing != usize::MAX {
                        return Ok(None);
                    }
                    self.release(usize::MAX).map(|()| self.return_unused_addresses())?;
                } else {
                    self.extend(need)?;
                }
                continue;
            };
            if plan.missing > most_missing {
                return Ok(None);
            }
            plan.detach(arena.as_mut().map(|arena| &mut arena.cache), &mut heap.clean);
            return Ok(Some(plan));
        }
    }

    /// Unmaps `wanted` bytes of the heap's idle pages, or as many as there are, from the smallest blocks first, and
    /// returns them. If there are fewer than `least`, it unmaps none.
    fn vacate_idle(&mut self, least: usize, wanted: usize) -> Result<Option<Vec<Page>>> {
        let mut heap = self.heap.lock();
        let (mut victims, mut found): (Vec<(Block, Span)>, usize) = (Vec::new(), 0);
        for block in heap.clean.all_at_least(PAGE) {
            if found >= wanted {
                break;
            }
            if let Some(pages) = self.whole_pages(block).map(|pages| self.tail(pages, wanted - found)) {
                found += pages.size();
                victims.push((block, pages));
            }
        }
        if found < least {
            return Ok(None);
        }
        victims.iter().for_each(|&(block, _)| heap.clean.remove(block));
        drop(heap);
        let (mut victims, mut unmapped) = (victims.into_iter(), Vec::new());
        let result = victims
            .try_for_each(|(block, pages)| self.vacate(block, pages).map(|pages| unmapped.extend(pages)));
        self.heap.put_clean(victims.map(|(block, _)| block));
        result.map(|()| Some(unmapped))
    }
}
