//! A range of addresses that the driver has reserved for mapping pages into.

use std::sync::Arc;

use super::page::give_back;
use super::{BIG_PAGE, PAGE, PageTable};
use crate::base::{MIB, Result, Span, Status, addresses};

const FIRST_RESERVATION: usize = 256 * MIB;

/// Dropping it unmaps its pages and returns its addresses, without waiting for the GPU.
pub struct Reservation {
    table: Arc<PageTable>,
    span: Span,
}

impl Reservation {
    /// Reserves `wanted` bytes, or as few as `least` if the driver refuses. Both are rounded up to whole pages.
    pub fn new(table: &Arc<PageTable>, wanted: usize, least: usize) -> Result<Self> {
        let mut size = wanted.max(least).next_multiple_of(PAGE);
        let span = loop {
            match table.driver().reserve(size, BIG_PAGE) {
                Ok(start) => break Span::at(start, size),
                Err(error) if size < least + PAGE || error.status() == Status::ContextLost => {
                    return Err(error);
                }
                Err(_) => size = (size / 2).max(least).next_multiple_of(PAGE),
            }
        };
        addresses::count_reserved(size);
        table.add_addresses(span);
        Ok(Self { table: table.clone(), span })
    }

    /// Like `new`, but it takes only a fair share of the process's addresses. The caller has reserved `so_far` bytes.
    pub fn within_share(table: &Arc<PageTable>, wanted: usize, least: usize, so_far: usize) -> Result<Self> {
        Self::new(table, addresses::share(wanted, 2 * least + so_far), least)
    }

    /// Returns what to ask for if `least` more bytes are needed, and `so_far` were reserved before.
    pub fn next_size(least: usize, so_far: usize) -> usize {
        FIRST_RESERVATION.max(8 * least.max(so_far))
    }

    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.table.discard(self.span);
        // A `Survivor` may have taken the addresses over.
        if self.table.remove_addresses(self.span) {
            // SAFETY: they were just removed, and nothing is mapped there.
            unsafe { unreserve(&self.table, self.span) };
        }
    }
}

/// # Safety
/// The caller is the one that removed the reservation `span` from `table`, and nothing is mapped there.
pub(super) unsafe fn unreserve(table: &PageTable, span: Span) {
    // SAFETY: the caller's promise.
    give_back(|| unsafe { table.driver().unreserve(span.start, span.size()) });
    addresses::count_returned(span.size());
}
