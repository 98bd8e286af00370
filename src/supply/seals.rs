//! Bounds the large pages that blocks share. One live block keeps all of such a page from views and trims, so small
//! blocks that are cut from a freed large one could otherwise strand most of a pool.
//!
//! A large page starts *sealed*, and the warm path ends no block inside it. The first request that would do so either
//! opens the page, while few are open, or has it split into the smallest pages.

use std::sync::Arc;

use crate::base::{Address, Span};
use crate::blocks::Index;
use crate::pages::{PAGE, Page, PageTable};

pub struct Seals {
    table: Arc<PageTable>,
    index: Index,
    open_bytes: usize,
    pub(super) most_open: usize,
}

impl Seals {
    pub(super) fn new(table: Arc<PageTable>, index: Index, most_open: usize) -> Self {
        Self { table, index, open_bytes: 0, most_open }
    }

    /// Returns the page of an `address` that lies inside a sealed one.
    pub fn page_at(&self, address: Address) -> Span {
        self.table.page_at(address).expect("a sealed page is mapped")
    }

    /// Returns the sealed page that starts at `start`.
    pub(super) fn page_from(&self, start: Address) -> Option<Span> {
        self.is_sealed(start).then(|| self.page_at(start))
    }

    /// Returns whether the open pages would stay within their bound with `page`.
    pub(super) fn has_room_for(&self, page: Span) -> bool {
        self.open_bytes + page.size() <= self.most_open
    }

    /// Lets blocks share the sealed `page` until it is released.
    pub fn open(&mut self, page: Span) {
        self.index.set_sealed(page, false);
        self.open_bytes += page.size();
    }

    /// Seals the large ones among the new pages of `span`.
    pub(super) fn add(&self, span: Span) {
        self.large_pages(span).for_each(|page| self.index.set_sealed(page, true));
    }

    /// Forgets the `pages` that were mapped side by side from `start`.
    pub(super) fn remove(&mut self, mut start: Address, pages: &[Page]) {
        for page in pages {
            let span = Span::at(start, page.size());
            if self.is_sealed(span.start) {
                self.index.set_sealed(span, false);
            } else if span.size() > PAGE {
                self.open_bytes -= span.size();
            }
            start = span.end;
        }
    }

    /// Panics unless the open pages among those `mapped` have been counted.
    #[cfg(any(test, feature = "sim"))]
    pub(super) fn validate(&self, mapped: &[Span]) {
        let open =
            mapped.iter().flat_map(|&run| self.large_pages(run)).filter(|page| !self.is_sealed(page.start));
        assert_eq!(self.open_bytes, open.map(Span::size).sum(), "the open pages are miscounted");
    }

    fn large_pages(&self, span: Span) -> impl Iterator<Item = Span> {
        self.table.page_spans(span).into_iter().filter(|page| page.size() > PAGE)
    }

    /// Returns whether the page that starts at `start` is sealed.
    fn is_sealed(&self, start: Address) -> bool {
        self.index.is_inside_sealed_page(start + 1)
    }
}
