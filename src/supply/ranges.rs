//! The supply for drivers with virtual memory. It knows which addresses have pages, and where new pages do most good.
//!
//! Free blocks are always mapped, so the warm path never has to ask. An *unmapped range* is a block in the same chain
//! that has no pages, and belongs to this module.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::seals::Seals;
use super::{PageSizes, Views};
use crate::base::{Address, GIB, Location, Result, Span};
use crate::blocks::{Block, Blocks, State, Zone};
use crate::heap::{Cache, Heap, Need};
use crate::pages::{Budget, PAGE, Page, Reservation, populate};

const LARGEST_RESERVATION: usize = 1024 * GIB;
/// A plan considers this many unmapped ranges that are just large enough, and as many that are just too small.
const RANGES_TRIED: usize = 8;
/// A page under more views than this is not split, because each of them would have to map the new pages.
const MOST_REMAPPED: usize = 8;

/// A place for a block. It covers unmapped ranges and the free blocks beside them.
pub(super) struct Plan {
    pub place: Span,
    /// The chain from the first block that the place touches to the last.
    pub pieces: Vec<Block>,
    /// The bytes of the pages that the place lacks.
    pub missing: usize,
}

impl Plan {
    fn new(first: Block, place: Span, missing: usize) -> Self {
        let pieces = chain_to(first, place.end).filter(|piece| piece.end() > place.start).collect();
        Self { place, pieces, missing }
    }

    /// Takes the plan's free blocks out of the request's `own` cache and the heap's. Pages outside the place stay free,
    /// because they may be the ones that have to be released.
    pub fn detach(&mut self, mut own: Option<&mut Cache>, heap: &mut Cache) {
        for piece in self.pieces.iter_mut().filter(|piece| !piece.state().is_unmapped()) {
            let cache = own.as_deref_mut().filter(|cache| cache.owns(piece.state())).unwrap_or(heap);
            cache.remove(*piece);
            let used = piece.span().intersect(self.place.outer(PAGE)).expect("a piece touches the place");
            *piece = cache.keep_around(*piece, used);
        }
    }
}

/// A plan whose pieces are all detached.
pub(super) struct Site {
    pub place: Span,
    pieces: Vec<Block>,
    /// Those of the pieces that have no pages.
    gaps: Vec<Block>,
}

pub struct Ranges {
    pub(super) budget: Arc<Budget>,
    pub(super) heap: Arc<Heap>,
    reservations: Vec<Reservation>,
    pub(super) views: Views,
    pub(super) page_sizes: PageSizes,
    pub seals: Seals,
    pub(super) blocks: Arc<Blocks>,
    reserved: [usize; Zone::COUNT],
    /// The unmapped ranges of each zone, by their size and start.
    unmapped: [BTreeMap<(usize, Address), Block>; Zone::COUNT],
    /// Idle pages have been released to make room for a large plain block, and for a large stack block.
    pub(super) has_made_room_for: [bool; 2],
}

impl Ranges {
    pub fn new(
        budget: Arc<Budget>,
        blocks: Arc<Blocks>,
        heap: Arc<Heap>,
        views: Views,
        page_sizes: PageSizes,
    ) -> Self {
        let (reservations, reserved, unmapped, has_made_room_for) = Default::default();
        let seals = Seals::new(budget.table().clone(), blocks.index, page_sizes.most_shared());
        Self {
            budget,
            heap,
            reservations,
            views,
            page_sizes,
            seals,
            blocks,
            reserved,
            unmapped,
            has_made_room_for,
        }
    }

    pub fn views(&self) -> &Views {
        &self.views
    }

    /// Gives later pages the sizes that suit a new limit.
    pub fn set_page_sizes(&mut self, page_sizes: PageSizes) {
        (self.page_sizes, self.seals.most_open) = (page_sizes, page_sizes.most_shared());
    }

    /// Reserves more addresses for the zone of `need`. Large device blocks get several times the limit at once, because
    /// a trim takes the pages of the holes between them but not the addresses, and a program repeats its layout only
    /// within one reservation.
    pub(super) fn extend(&mut self, need: Need) -> Result<()> {
        let (least, so_far) = (need.padded(), self.reserved[need.zone.index()]);
        let most = self
            .budget
            .limit()
            .saturating_mul(if need.zone.is_large() { 4 } else { 1 })
            .min(LARGEST_RESERVATION);
        let wanted = if need.zone.is_large() && self.budget.location() == Location::Device {
            most
        } else {
            Reservation::next_size(least, so_far).min(most)
        };
        let reservation = Reservation::within_share(self.budget.table(), wanted, least, so_far)?;
        let span = reservation.span();
        self.reservations.push(reservation);
        let zone = self.blocks.zone_for(span, need.zone);
        self.reserved[zone.index()] += span.size();
        self.add_unmapped(self.blocks.new_chain(span, zone));
        Ok(())
    }

    /// Gives up the reservations that have no page and to which no late free can come.
    pub(super) fn return_unused_addresses(&mut self) {
        for (unmapped, reserved) in self.unmapped.iter_mut().zip(&mut self.reserved) {
            let is_unused = |_: &_, range: &mut Block| {
                range.is_whole_chain() && !self.blocks.owed.is_any_within(range.span())
            };
            for (_, range) in unmapped.extract_if(.., is_unused) {
                *reserved -= range.size();
                self.reservations.retain(|reservation| reservation.span() != range.span());
                self.blocks.end_chain(range);
            }
        }
    }

    /// Returns the place that lacks the fewest pages. `usable` says which free blocks it may cover, and the caller
    /// holds their locks.
    pub(super) fn plan(&self, need: Need, usable: impl Fn(State) -> bool) -> Option<Plan> {
        let mut best: Option<(Block, Span, usize)> = None;
        let (unmapped, wanted) = (&self.unmapped[need.zone.index()], (need.padded(), Address::NULL));
        let (larger, smaller) = (unmapped.range(wanted..), unmapped.range(..wanted).rev());
        // The largest range is usually the tail, which has the top block before it.
        for (_, &range) in
            larger.take(RANGES_TRIED).chain(smaller.take(RANGES_TRIED)).chain(unmapped.last_key_value())
        {
            let earliest = std::iter::successors(Some(range), |block| block.previous_if(&usable)).last();
            let from =
                |first| self.cost_from(first, need, &usable).map(|(place, missing)| (first, place, missing));
            if let Some(found) = earliest.and_then(from).or_else(|| from(range))
                && best.is_none_or(|(.., least)| found.2 < least)
            {
                best = Some(found);
                if found.2 <= PAGE {
                    break;
                }
            }
        }
        best.map(|(first, place, missing)| Plan::new(first, place, missing))
    }

    /// Like `plan`, for the place that starts where the caller's `block` ends.
    pub(super) fn plan_behind(
        &self,
        block: Block,
        need: Need,
        usable: impl Fn(State) -> bool,
    ) -> Option<Plan> {
        self.cost_from(block.next(), need, usable)
            .map(|(place, missing)| Plan::new(block.next(), place, missing))
    }

    fn cost_from(&self, first: Block, need: Need, usable: impl Fn(State) -> bool) -> Option<(Span, usize)> {
        let place = need.place_from(first.start());
        let mut missing = 0;
        for piece in chain_to(first, place.end) {
            if piece.state().is_unmapped() {
                missing += piece.span().intersect(place.outer(PAGE)).map_or(0, Span::size);
            } else if !usable(piece.state()) {
                return None;
            }
        }
        Some((place, missing))
    }

    /// Detaches the unmapped ranges of `plan`, so that ranges which are unmapped beside them do not merge with them.
    /// The caller has detached the other pieces. The last gap is rounded up to a multiple of `page_size`, if that adds
    /// no more than `spare_room`.
    pub(super) fn claim(&mut self, plan: Plan, page_size: usize, spare_room: usize) -> Site {
        let (mut pieces, mut gaps) = (plan.pieces, Vec::new());
        for piece in pieces.iter_mut().filter(|piece| piece.state().is_unmapped()) {
            let gap = piece.span().intersect(plan.place.outer(PAGE)).expect("a piece touches the place");
            let ahead = (gap.size().next_multiple_of(page_size) - gap.size()).min(spare_room / PAGE * PAGE);
            *piece = self.take_unmapped(*piece, Span { end: piece.end().min(gap.end + ahead), ..gap });
            gaps.push(*piece);
        }
        Site { place: plan.place, pieces, gaps }
    }

    /// Maps the gaps of `site`, and joins its pieces into one detached block. A failure leaves the site as it was.
    pub(super) fn fill(&mut self, site: &Site, page_size: usize, spare: Vec<Page>) -> Result<Block> {
        let mut gaps: Vec<Span> = site.gaps.iter().map(|gap| gap.span()).collect();
        // A block that ends in its last `PAGE` shares that with the next block, so it becomes a page of its own.
        let shared = Span::at(site.place.end.align_down(PAGE), PAGE);
        let is_shared = page_size > PAGE && !site.place.end.is_aligned(PAGE);
        if let Some(gap) = gaps.pop_if(|gap| is_shared && gap.end == shared.end && gap.size() > PAGE) {
            gaps.extend([Span { end: shared.start, ..gap }, shared]);
        }
        // Where pages are scarce, a block of any size may come to lie in any zone, so all get the finest index.
        let zone = if self.budget.is_scarce() { Zone::TINY } else { site.pieces[0].zone() };
        gaps.iter().try_for_each(|&gap| self.blocks.cover(gap, zone))?;
        populate(&self.budget, &gaps, page_size, spare)?;
        gaps.iter().for_each(|&gap| self.seals.add(gap));
        site.pieces[1..].iter().for_each(|_| self.blocks.join(site.pieces[0]));
        Ok(site.pieces[0])
    }

    /// Undoes `claim`, and returns the mapped pieces.
    pub(super) fn unclaim(&mut self, mut site: Site) -> Vec<Block> {
        site.pieces.retain(|piece| !site.gaps.contains(piece));
        site.gaps.into_iter().for_each(|gap| self.add_unmapped(gap));
        site.pieces
    }

    /// Returns the pages that lie wholly within the mapped `block`.
    pub(super) fn whole_pages(&self, block: Block) -> Option<Span> {
        let may_hold_one = block.start().align_up(PAGE) + PAGE <= block.end();
        may_hold_one.then(|| self.budget.table().whole_pages(block.span()))?
    }

    /// Returns the last pages of `span` that add up to `bytes`, or all of it.
    pub(super) fn tail(&self, span: Span, bytes: usize) -> Span {
        let start = self.budget.table().page_at(span.start + span.size().saturating_sub(bytes));
        Span { start: start.map_or(span.start, |page| page.start), end: span.end }
    }

    /// Unmaps the pages `span` of the clean detached `block`, and returns them. The heap gets the rest.
    pub(super) fn vacate(&mut self, block: Block, span: Span) -> Result<Vec<Page>> {
        self.views.cut_before(span);
        let pages = self.budget.table().unmap(span).inspect_err(|_| self.heap.put_clean([block]))?;
        self.seals.remove(span.start, &pages);
        self.cut_out(block, span);
        Ok(pages)
    }

    /// Returns whether the sealed `page` is to be split rather than opened.
    pub fn should_split(&self, page: Span) -> bool {
        !self.seals.has_room_for(page) && self.views.count_over(page) <= MOST_REMAPPED
    }

    /// Replaces up to `count` sealed pages of the clean detached `block`, from `first` on, with the smallest pages.
    /// Returns where they end. After a failure the heap has what is left of the block.
    pub fn split(&mut self, block: Block, first: Span, count: usize) -> Result<Address> {
        let next = |page: &Span| {
            self.seals
                .page_from(page.end)
                .filter(|&next| block.span().contains(next) && self.should_split(next))
        };
        let pages: Vec<Span> = std::iter::successors(Some(first), next).take(count).collect();
        pages.into_iter().try_fold(first.end, |_, page| self.split_page(block, page).map(|()| page.end))
    }

    fn split_page(&mut self, block: Block, page: Span) -> Result<()> {
        let replace = || {
            self.seals.remove(page.start, &self.budget.table().unmap(page)?);
            populate(&self.budget, &[page], PAGE, Vec::new())
        };
        self.views.replace_page(page, replace).inspect_err(|_| match self.budget.table().has_pages_in(page) {
            true => self.heap.put_clean([block]),
            false => self.cut_out(block, page),
        })
    }

    /// Makes `span` of the clean detached `block` an unmapped range. The heap gets the rest.
    fn cut_out(&mut self, block: Block, span: Span) {
        let (range, mapped) = block.cut(span, || self.blocks.records.take());
        // The range goes first, so that the heap recognises a piece before a new unmapped tail as its top block.
        self.add_unmapped(range);
        self.heap.put_clean(mapped.into_iter().flatten());
    }

    pub(super) fn mapped(&self) -> Vec<Span> {
        self.reservations
            .iter()
            .flat_map(|reservation| self.budget.table().runs(reservation.span()))
            .collect()
    }

    /// Panics unless exactly the unmapped ranges lack pages. Returns the bytes that have pages.
    #[cfg(any(test, feature = "sim"))]
    pub(super) fn validate(&self) -> usize {
        let mut unmapped = 0;
        for (&(size, start), range) in self.unmapped.iter().flatten() {
            assert!(
                range.span() == Span::at(start, size) && range.state().is_unmapped(),
                "{start} is no unmapped range"
            );
            assert!(
                !self.budget.table().has_pages_in(range.span()),
                "the unmapped range at {start} has pages"
            );
            unmapped += range.size();
        }
        let runs = self.mapped();
        let mapped = runs.iter().map(|run| run.size()).sum();
        assert_eq!(mapped + unmapped, self.reserved.iter().sum(), "some block has no pages");
        self.views.validate();
        self.seals.validate(&runs);
        mapped
    }

    fn add_unmapped(&mut self, mut range: Block) {
        let unmapped = &mut self.unmapped[range.zone().index()];
        if range.next().state().is_unmapped() {
            unmapped.remove(&key(range.next()));
            self.blocks.join(range);
        }
        if let Some(previous) = range.previous_if(|state| state == State::unmapped(self.budget.location())) {
            unmapped.remove(&key(previous));
            self.blocks.join(previous);
            range = previous;
        }
        range.set_epoch(0);
        range.set_state(if range.next().state() == State::SENTINEL {
            State::UNMAPPED_TAIL
        } else {
            State::unmapped(self.budget.location())
        });
        unmapped.insert(key(range), range);
    }

    fn take_unmapped(&mut self, range: Block, span: Span) -> Block {
        self.unmapped[range.zone().index()].remove(&key(range));
        range.set_state(State::DETACHED);
        // The next stream to grow gets the record after the span and writes it at every call, so that record must not
        // share a cache line with this one.
        let (taken, rest) = range.cut(span, || self.blocks.records.take_apart());
        rest.into_iter().flatten().for_each(|rest| self.add_unmapped(rest));
        taken
    }
}

fn key(range: Block) -> (usize, Address) {
    (range.size(), range.start())
}

/// Returns the chain from `first` until it reaches `end`. It follows a link only when the next item is asked for, so
/// the caller can stop at a block that is not its own.
fn chain_to(first: Block, end: Address) -> impl Iterator<Item = Block> {
    let mut last: Option<Block> = None;
    std::iter::from_fn(move || {
        last = match last {
            None => Some(first),
            Some(block) if block.end() < end => Some(block.next()),
            Some(_) => return None,
        };
        last
    })
}
