//! Keeps one record for each block, live or not, and finds a record from an address.
//!
//! The blocks of one reservation or slab form a chain in address order. Neighbours may belong to different caches, each
//! with its own lock. They need no lock in common, because of three rules:
//!
//! - only the owner of a block writes its size, its `next`, and the `previous` of the block after it;
//! - two blocks merge only when one owner has both;
//! - a record's memory is never anything but a record, so a stale link is safe to read, and is recognised
//!   because the record that it leads to is not the reader's own or does not lead back.
//!
//! A block changes owner only under a lock, so the fields are relaxed atomics, which compile to plain accesses. Only
//! the state is ordered, so that a thread that sees a recycled record's new state also sees its new links.

mod batch;
mod index;
mod notes;
mod owed;
mod owners;
mod record;
mod regions;
mod store;
#[cfg(test)]
mod tests;
#[cfg(any(test, feature = "sim"))]
mod validate;
mod zone;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub use batch::Batch;
pub use index::Index;
pub use notes::{Note, Notes};
pub use owed::Owed;
pub use owners::{Listing, locate};
pub use record::{Block, State};
pub use store::RecordPool;
pub use zone::Zone;

use crate::base::{Result, Span};

/// The records of one pool, and the tables that lead to them.
pub struct Blocks {
    pub index: Index,
    pub listing: &'static Listing,
    pub records: RecordPool,
    pub notes: Notes,
    pub owed: Owed,
    owners: AtomicU32,
}

impl Blocks {
    pub fn new() -> Result<Arc<Self>> {
        let records = RecordPool::new()?;
        let listing = Listing::take(records.anchor())?;
        Ok(Arc::new(Self {
            index: listing.index,
            listing,
            records,
            notes: Notes::default(),
            owed: Owed::default(),
            owners: AtomicU32::new(0),
        }))
    }

    /// Returns an owner number that no other cache of the pool has, in either space.
    pub fn new_owner(&self) -> u32 {
        self.owners.fetch_add(1, Relaxed)
    }

    /// Prepares `span`, which holds no live block, for blocks of `zone`.
    pub fn cover(&self, span: Span, zone: Zone) -> Result<()> {
        self.index.cover(span, zone, |region| self.listing.add_region(region))
    }

    /// Returns the zone for new memory at `span` that was wanted for `zone`. If a late free may still come for one of
    /// its addresses, that is a stack zone, because such a free would release a plain block by mistake.
    pub fn zone_for(&self, span: Span, zone: Zone) -> Zone {
        if !zone.is_stack() && self.owed.is_any_within(span) { zone.for_stack() } else { zone }
    }

    /// Starts a chain, which is one detached block over `span` between two sentinels.
    pub fn new_chain(&self, span: Span, zone: Zone) -> Block {
        Block::chain([self.records.take(), self.records.take(), self.records.take()], span, zone)
    }

    /// Ends a chain whose only block is `block`, and recycles its three records.
    pub fn end_chain(&self, block: Block) {
        [block.previous(), block.next(), block].into_iter().for_each(|record| self.records.give(record));
    }

    /// Cuts the detached `block` down to `span`, and passes each piece that was cut off to `rest`.
    pub fn cut(&self, block: Block, span: Span, rest: impl FnMut(Block)) -> Block {
        let (kept, pieces) = block.cut(span, || self.records.take());
        pieces.into_iter().flatten().for_each(rest);
        kept
    }

    /// Grows `block` by the block after it. The caller owns both.
    pub fn join(&self, block: Block) {
        self.records.give(block.absorb_next());
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        self.listing.vacate();
    }
}
