//! The supply: takes memory from the driver for a heap, and gives idle memory back.

mod free_blocks;
mod growth;
mod lengthen;
mod ranges;
mod seals;
mod sizes;
mod slabs;
mod views;

pub use free_blocks::{Offer, Own};
pub use growth::Growth;
pub use lengthen::Extension;
pub use ranges::Ranges;
pub use sizes::PageSizes;
pub use slabs::{Slabs, Source};
pub use views::{Longer, Views};

use crate::arena::Bound;
use crate::base::Span;
use crate::blocks::Block;
use crate::heap::Heap;

pub enum Supply {
    Ranges(Box<Ranges>),
    Slabs(Slabs),
}

impl Supply {
    pub fn views(&mut self) -> Option<&mut Views> {
        if let Self::Ranges(ranges) = self { Some(&mut ranges.views) } else { None }
    }

    /// Returns how many bytes of the free `block` could go back to the driver.
    pub fn releasable(&self, block: Block) -> usize {
        match self {
            Self::Ranges(ranges) => ranges.whole_pages(block).map_or(0, Span::size),
            Self::Slabs(_) => usize::from(block.is_whole_chain()) * block.size(),
        }
    }

    /// Returns the addresses that have memory behind them.
    pub fn spans(&self) -> Vec<Span> {
        match self {
            Self::Ranges(ranges) => ranges.mapped().into_iter().chain(ranges.views.live_spans()).collect(),
            Self::Slabs(slabs) => slabs.spans(),
        }
    }

    /// Panics unless the supply is consistent. Returns the bytes that its blocks, live or free, must add up to.
    #[cfg(any(test, feature = "sim"))]
    pub fn validate(&self) -> usize {
        match self {
            Self::Ranges(ranges) => ranges.validate(),
            Self::Slabs(slabs) => slabs.validate(),
        }
    }

    /// The caller knows that this supply maps pages.
    pub fn ranges(&mut self) -> &mut Ranges {
        let Self::Ranges(ranges) = self else { unreachable!("slabs have no pages") };
        ranges
    }

    /// The caller knows that this supply uses slabs.
    pub fn slabs(&mut self) -> &mut Slabs {
        let Self::Slabs(slabs) = self else { unreachable!("the caller has matched on the supply") };
        slabs
    }
}

/// Gives a detached block to the request's arena, whose epoch it has, or to the heap if the request has no arena.
pub fn put_back(heap: &Heap, home: Option<Bound>, block: Block) {
    match home {
        Some(home) => _ = home.arena.lock().cache.put(block),
        None => heap.put_clean([block]),
    }
}

/// Like `put_back`, for a block that a failed attempt had detached, but a clean one goes to the heap. In an arena it
/// would look like memory that the request has yet to gather, and the request would keep trying.
fn put_back_unused(heap: &Heap, home: Option<Bound>, block: Block) {
    put_back(heap, home.filter(|_| block.epoch() != 0), block);
}
