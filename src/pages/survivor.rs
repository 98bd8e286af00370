//! The pages under a block that outlives its pool, as one from `cudaMallocAsync` outlives its context.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::page::give_back;
use super::reservation::unreserve;
use super::{Page, PageTable};
use crate::base::Span;

/// Keeps one block's pages mapped where they are. Dropping it does not wait for the GPU.
pub struct Survivor {
    _mappings: Vec<Arc<KeptMapping>>,
}

/// The fields drop in this order, after the page has been unmapped.
struct KeptMapping {
    span: Span,
    _pages: Vec<Page>,
    reservation: Arc<KeptReservation>,
}

struct KeptReservation {
    table: Arc<PageTable>,
    span: Span,
}

impl Survivor {
    /// Returns one for each of `blocks`, which are mapped. Their reservations leave the table, and the other pages in
    /// those are unmapped, so no other block of the table may be in use.
    pub fn take_all(table: &Arc<PageTable>, blocks: &[Span]) -> Vec<Self> {
        let (mut reservations, mut mappings) = (BTreeMap::new(), BTreeMap::new());
        let mut keep = |span: Span| {
            let around = table.addresses_around(span.start)?;
            let reservation = reservations
                .entry(around.start)
                .or_insert_with(|| Arc::new(KeptReservation { table: table.clone(), span: around }));
            let mapping =
                || KeptMapping { span, _pages: table.forget(span), reservation: reservation.clone() };
            Some(mappings.entry(span.start).or_insert_with(|| Arc::new(mapping())).clone())
        };
        // Blocks may share a page, so all are looked up before any page leaves the table.
        let pages_of = |block: &Span| {
            table.page_spans(Span { start: table.page_at(block.start).unwrap_or(*block).start, ..*block })
        };
        let pages: Vec<_> = blocks.iter().map(pages_of).collect();
        let survivors = pages
            .into_iter()
            .map(|pages| Self { _mappings: pages.into_iter().filter_map(&mut keep).collect() })
            .collect();
        for reservation in reservations.values() {
            table.discard(reservation.span);
            table.remove_addresses(reservation.span);
        }
        survivors
    }
}

impl Drop for KeptMapping {
    fn drop(&mut self) {
        // SAFETY: the page has left the table, so this is the one owner of its mapping.
        give_back(|| unsafe { self.reservation.table.driver().unmap(self.span.start, self.span.size()) });
    }
}

impl Drop for KeptReservation {
    fn drop(&mut self) {
        // SAFETY: `take_all` removed the addresses from the table, and their last page has been unmapped.
        unsafe { unreserve(&self.table, self.span) };
    }
}
