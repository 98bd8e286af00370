//! Finds the live block at an address without a lock, through a radix table over the address space.
//!
//! Each region of 2 MiB has a leaf with one entry per granule. A granule is the size of the zone's smallest
//! block, so no two live blocks start in the same one. A free leaves its entry alone, because a look-up checks
//! the record that it finds. The table also tells the warm path which pages are sealed.

use std::sync::atomic::Ordering::{Relaxed, Release};

use parking_lot::Mutex;

use super::regions::{ALIGNMENT, Regions, leak_zeroed};
use super::{Block, Zone};
use crate::base::sync::zeroed::AtomicU32;
use crate::base::{Address, BLOCK_ALIGNMENT, Result, Span};
use crate::pages::PAGE;

/// A region's word is its leaf's address, with the granule's logarithm in the low bits.
const SHIFT_MASK: usize = 31;
/// The next two bits say that the region is the first of a sealed page, or a later one.
const SEALED_FIRST: usize = 32;
const SEALED_LATER: usize = 64;

type Leaf = &'static [AtomicU32];

/// Leaves are never freed, so a reader needs no lock. A later pool reuses those of a destroyed one.
#[derive(Default)]
struct Leaves {
    in_use: Vec<Leaf>,
    /// The unused leaves, all zeroed, listed by the logarithm of their length.
    spare: [Vec<Leaf>; SHIFT_MASK],
}

/// Copies share the table. A pool keeps one by value, which saves the warm path a load.
#[derive(Clone, Copy)]
pub struct Index {
    regions: &'static Regions,
    /// Any record. An entry holds only the low half of a record's address, and this supplies the high half.
    anchor: Block,
    leaves: &'static Mutex<Leaves>,
}

impl Index {
    pub(super) fn new(regions: &'static Regions, anchor: Block) -> Self {
        Self { regions, anchor, leaves: Box::leak(Box::default()) }
    }

    /// Prepares `span`, which holds no live block, for blocks of `zone`. Calls `first_use` for each new region.
    pub(super) fn cover(
        &self,
        span: Span,
        zone: Zone,
        first_use: impl Fn(Address) -> Result<()>,
    ) -> Result<()> {
        let mut leaves = self.leaves.lock();
        for start in span.outer(PAGE).steps(PAGE) {
            // Another slab, of any zone, may take the rest of a region that this one covers in part.
            let granule =
                if span.contains(Span::at(start, PAGE)) { zone.smallest_block() } else { BLOCK_ALIGNMENT };
            let region = self.regions.get_or_make(start)?;
            let word = region.load(Relaxed);
            // A leaf with a finer granule can stay. A coarser one is safe to replace: it was made for a span that had
            // the whole region, so no other span has live blocks there.
            if word == 0 || 1 << (word & SHIFT_MASK) > granule {
                let leaf = leaves.take(PAGE / granule)?;
                if word == 0 {
                    first_use(start)?;
                }
                region.store(leaf.as_ptr().expose_provenance() | granule.ilog2() as usize, Release);
            }
        }
        Ok(())
    }

    /// Empties the index, whose regions are `covered`.
    pub(super) fn clear(&self, covered: &[Address]) {
        covered.iter().filter_map(|&start| self.regions.get(start)).for_each(|word| word.store(0, Release));
        let Leaves { in_use, spare } = &mut *self.leaves.lock();
        for leaf in in_use.drain(..) {
            leaf.iter().for_each(|entry| entry.store(0, Relaxed));
            spare[leaf.len().ilog2() as usize].push(leaf);
        }
    }

    /// Seals the covered `page`, or opens it. The warm path ends no block inside a sealed page.
    pub fn set_sealed(&self, page: Span, is_sealed: bool) {
        let _no_cover = self.leaves.lock();
        for start in page.steps(PAGE) {
            let region = self.regions.get(start).expect("a page lies in covered addresses");
            let seal = if start == page.start { SEALED_FIRST } else { SEALED_LATER };
            let open = region.load(Relaxed) & !(SEALED_FIRST | SEALED_LATER);
            region.store(if is_sealed { open | seal } else { open }, Release);
        }
    }

    /// Returns whether a boundary between blocks at `address` would lie inside a sealed page.
    #[inline(always)]
    pub fn is_inside_sealed_page(&self, address: Address) -> bool {
        let seal = self.regions.word(address) & (SEALED_FIRST | SEALED_LATER);
        seal != 0 && (seal == SEALED_LATER || !address.is_aligned(PAGE))
    }

    #[inline(always)]
    pub fn insert(&self, block: Block) {
        self.entry(block.start()).expect("a block lies in covered addresses").store(block.link(), Relaxed);
    }

    /// Returns the only block that can be live at `start`. The caller must check whether it is.
    #[inline(always)]
    pub fn candidate(&self, start: Address) -> Option<Block> {
        self.anchor.follow_optional(self.entry(start)?.load(Relaxed))
    }

    #[inline(always)]
    pub fn live_at(&self, start: Address) -> Option<Block> {
        self.candidate(start).filter(|block| block.is_live_at(start))
    }

    /// Returns the live block whose requested bytes include `address`. It looks back granule by granule, as far as
    /// addresses are covered.
    #[inline(never)]
    pub fn live_around(&self, address: Address) -> Option<Block> {
        let block = self.look_back(address, |_, _| true);
        block.filter(|block| address.0.wrapping_sub(block.start().0) < block.requested())
    }

    /// Returns the live block over `address` if it starts no earlier than `earliest`. Unless it is `thorough`, it may
    /// miss a large block in regions for small ones, since it looks back only as far as a small one can reach.
    pub fn live_near(&self, address: Address, earliest: Address, thorough: bool) -> Option<Block> {
        let may_reach = |at: Address, granule| {
            thorough || granule == Zone::LARGE.smallest_block() || address - at < 64 * granule
        };
        self.look_back(address, |at, granule| at > earliest && may_reach(at, granule))
    }

    /// Searches backwards for the live block over `address`. `goes_on` gets a granule's start and size, and says
    /// whether to search before that granule.
    fn look_back(&self, address: Address, goes_on: impl Fn(Address, usize) -> bool) -> Option<Block> {
        let mut at = address;
        loop {
            let word = self.regions.word(at);
            let granule = (word != 0).then_some(1 << (word & SHIFT_MASK))?;
            at = at.align_down(granule);
            let starts_here =
                |block: &Block| block.start().align_down(granule) == at && block.start() <= address;
            if let Some(block) =
                self.candidate(at).filter(|block| block.state().is_live()).filter(starts_here)
            {
                return (address < block.end()).then_some(block);
            }
            at = Address(at.0.checked_sub(1).filter(|_| goes_on(at, granule))?);
        }
    }

    /// Panics unless each `covered` region has a leaf of its own, of the right length, and each `live` block is found.
    #[cfg(any(test, feature = "sim"))]
    pub(super) fn validate(&self, covered: &[Address], live: impl Iterator<Item = Block>) {
        let mut lengths: std::collections::HashMap<usize, usize> =
            self.leaves.lock().in_use.iter().map(|leaf| (leaf.as_ptr().addr(), leaf.len())).collect();
        for &start in covered {
            let word = self.regions.word(start);
            let length = lengths.remove(&(word & !(ALIGNMENT - 1)));
            assert_eq!(length, Some(PAGE >> (word & SHIFT_MASK)), "the region at {start} has the wrong leaf");
        }
        for block in live {
            let start = block.start();
            assert!(self.live_at(start) == Some(block), "the index misses the live block at {start}");
        }
    }

    #[inline(always)]
    fn entry(&self, address: Address) -> Option<&AtomicU32> {
        let word = self.regions.word(address);
        let leaf = std::ptr::with_exposed_provenance::<AtomicU32>(word & !(ALIGNMENT - 1));
        // SAFETY: the leaf has an entry for each granule of the region, and is never freed.
        (!leaf.is_null()).then(|| unsafe { &*leaf.add((address.0 % PAGE) >> (word & SHIFT_MASK)) })
    }
}

impl Leaves {
    fn take(&mut self, length: usize) -> Result<Leaf> {
        let leaf = match self.spare[length.ilog2() as usize].pop() {
            Some(leaf) => leaf,
            // SAFETY: the memory has room for `length` entries, for which zeroes are valid, and is never freed.
            None => unsafe {
                std::slice::from_raw_parts(leak_zeroed(length * size_of::<u32>())?.cast(), length)
            },
        };
        self.in_use.push(leaf);
        Ok(leaf)
    }
}
