//! Finds a kept view to extend for a request, which maps fewer pages than a new view does.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::{View, Views};
use crate::base::{Address, Span};
use crate::heap::Need;
use crate::supply::free_blocks::{FreeBlocks, Own};

/// Once this many sizes have been seen, they are forgotten.
const MOST_SIZES: usize = 4096;
/// After a size has come again, it takes this many new ones in a row for the sizes to count as changing.
const NEW_IN_A_ROW: u32 = 16;

/// The sizes of the requests that have had to map pages while the views were crowded.
#[derive(Default)]
pub(super) struct Sizes {
    seen: HashSet<usize>,
    new_in_a_row: u32,
}

impl Sizes {
    /// Returns whether `size` is new, and so were the latest ones.
    fn keep_changing(&self, size: usize) -> bool {
        self.new_in_a_row >= NEW_IN_A_ROW && !self.seen.contains(&size)
    }

    /// Notes the size of a request that is about to map pages. One that will be tried again must not be noted yet, or it
    /// would look like a size that has come again.
    pub(super) fn note(&mut self, size: usize) {
        if self.seen.len() == MOST_SIZES {
            self.seen.clear();
        }
        self.new_in_a_row = if self.seen.insert(size) { self.new_in_a_row.saturating_add(1) } else { 0 };
    }
}

impl View {
    /// Returns the address in the view of its first byte that is not free, or else its end.
    fn end_of_free_front(&self, free: &FreeBlocks) -> Address {
        let mut end = self.usable.start;
        for run in &self.runs {
            let Some(block) = free.around(Span::at(run.span.start, 1)) else { break };
            end = end + (block.end().min(run.span.end) - run.span.start);
            if block.end() < run.span.end {
                break;
            }
        }
        end
    }
}

impl Views {
    /// Returns the longest kept view that is too short for `need`, is all free, and ends with a whole page.
    pub(super) fn longest_extendable(&self, need: Need, free: &FreeBlocks) -> Option<usize> {
        let whole = self.free_fronts(need, free).filter(|&(index, front)| front == self.views[index].usable);
        whole.max_by_key(|(_, front)| front.size()).map(|(index, _)| index)
    }

    /// Cuts a kept view down to its free front, if that makes it the best one to extend. The view can then no longer
    /// serve the request that it was made for, so this is only for crowded views, and only while the sizes keep
    /// changing. A program that starts to repeat itself thus keeps its views.
    pub(super) fn shorten_for(&mut self, need: Need, own: &mut Own) {
        if !self.sizes.keep_changing(need.size) {
            return;
        }
        let mut fronts: Vec<_> = self.free_fronts(need, &FreeBlocks::lock(own, &self.heap)).collect();
        fronts.sort_by_key(|(_, front)| Reverse(front.size()));
        let mut partial = fronts.into_iter().take_while(|&(index, front)| front != self.views[index].usable);
        if let Some((index, front)) =
            partial.find(|&(index, _)| self.has_finished(self.views[index].block, own.home))
        {
            self.cut(index, front.end);
        }
    }

    /// Returns each kept view that has the addresses for `need`, with its free front up to the end of a page, if that is
    /// shorter than `need`.
    fn free_fronts(&self, need: Need, free: &FreeBlocks) -> impl Iterator<Item = (usize, Span)> {
        self.views.iter().enumerate().filter_map(move |(index, view)| {
            let start = view.usable.start;
            let is_candidate = view.suits(need, &self.blocks.owed) && start + need.size <= view.reserved.end;
            let end = is_candidate.then(|| view.end_of_free_front(free)).filter(|&end| end > start)?;
            let end = self.budget.table().page_at(end).map_or(end, |page| page.start);
            (start < end && end < start + need.size).then_some((index, Span { start, end }))
        })
    }
}
