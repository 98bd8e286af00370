//! Finds the pool that has a live block at an address, without a lock.
//!
//! Another thread may destroy any pool during a search. So the search reads only indices and records, which are never
//! freed: the index of a destroyed pool is emptied, and a later pool takes it over.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;

use super::regions::{Regions, leak_zeroed};
use super::{Block, Index};
use crate::base::sync::zeroed::{AtomicPtr, AtomicU64, AtomicUsize};
use crate::base::{Address, Result};

/// The low bits of a word of `COVERING` count listings. The count cannot overflow, because the record store runs out
/// before there are that many pools.
const COUNT_BITS: u32 = 16;

/// Each region's word is the wrapping sum of the `term`s of the listings that cover it. Where the count is one, the
/// rest of the word is therefore the address of that listing.
static COVERING: Regions = Regions::new();
/// The head of the list of all listings, which only grows.
static NEWEST: AtomicPtr<Listing> = AtomicPtr::new(std::ptr::null_mut());
/// The listings that no pool has. Whoever adds to `COVERING` or `NEWEST` holds this lock.
static VACANT: Mutex<Vec<&'static Listing>> = Mutex::new(Vec::new());

/// An address index, and the pool that is using it now.
pub struct Listing {
    pub(super) index: Index,
    /// The word that `locate` returns for this pool, or zero while the pool is not to be found.
    owner: AtomicUsize,
    /// Orders the pools by age. A newer pool has a higher number.
    serial: AtomicU64,
    /// The regions whose words in `COVERING` include this listing.
    pub(super) covered: Mutex<Vec<Address>>,
    older: Option<&'static Listing>,
}

impl Listing {
    /// Returns a listing with an empty index. `anchor` is any record.
    pub(super) fn take(anchor: Block) -> Result<&'static Self> {
        let mut vacant = VACANT.lock();
        if let Some(listing) = vacant.pop() {
            return Ok(listing);
        }
        // SAFETY: the memory is large enough and never freed, and zeroes make an empty table.
        let index = Index::new(unsafe { &*leak_zeroed(size_of::<Regions>())?.cast() }, anchor);
        let (owner, serial, covered) = Default::default();
        let listing: &Self = Box::leak(Box::new(Self { index, owner, serial, covered, older: all().next() }));
        NEWEST.store(std::ptr::from_ref(listing).cast_mut(), Release);
        Ok(listing)
    }

    /// Sets the word by which `locate` names the pool. Zero hides the pool.
    pub fn set_owner(&self, owner: usize) {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        self.serial.store(SERIALS.fetch_add(1, Relaxed), Relaxed);
        self.owner.store(owner, Release);
    }

    /// Makes searches in `region` look at this listing too. The index must not cover the region yet.
    pub(super) fn add_region(&self, region: Address) -> Result<()> {
        let _writing = VACANT.lock();
        COVERING.get_or_make(region)?.fetch_add(self.term(), Release);
        self.covered.lock().push(region);
        Ok(())
    }

    /// Empties the listing, and leaves it to a later pool.
    pub(super) fn vacate(&'static self) {
        self.set_owner(0);
        let covered = std::mem::take(&mut *self.covered.lock());
        let words = covered.iter().filter_map(|&region| COVERING.get(region));
        words.for_each(|word| _ = word.fetch_sub(self.term(), Release));
        self.index.clear(&covered);
        VACANT.lock().push(self);
    }

    fn term(&self) -> usize {
        std::ptr::from_ref(self).expose_provenance() << COUNT_BITS | 1
    }

    /// Returns the block that `look_up` finds in the index, and its pool's word.
    #[inline(always)]
    fn find(&self, look_up: impl FnOnce(&Index) -> Option<Block>) -> Option<(usize, Block)> {
        let owner = Some(self.owner.load(Acquire)).filter(|&owner| owner != 0)?;
        let block = look_up(&self.index)?;
        // If the owner has changed meanwhile, the block may be a later pool's.
        (self.owner.load(Acquire) == owner).then_some((owner, block))
    }
}

fn all() -> impl Iterator<Item = &'static Listing> {
    // SAFETY: the pointer is null or leads to a listing, and listings are never freed.
    std::iter::successors(unsafe { NEWEST.load(Acquire).as_ref() }, |listing| listing.older)
}

/// Returns the live block that includes `address`, and its pool's word. A pool may take its slabs from another, so the
/// smallest block wins, and among equals the newest pool's.
#[inline(always)]
pub fn locate(address: Address) -> Option<(usize, Block)> {
    let word = COVERING.word(address);
    match word % (1 << COUNT_BITS) {
        // SAFETY: a sum of one term holds the address of its listing, and listings are never freed.
        1 => unsafe { &*std::ptr::with_exposed_provenance::<Listing>(word >> COUNT_BITS) }
            .find(|index| index.live_at(address).or_else(|| index.live_around(address))),
        0 => None,
        _ => search_all(address),
    }
}

/// Looks for a block that starts at `address` first, because a search around an address may scan a whole pool. Blocks
/// of different pools overlap only by nesting, so no block that starts earlier can be smaller.
#[cold]
fn search_all(address: Address) -> Option<(usize, Block)> {
    let smallest = |look_up: fn(&Index, Address) -> Option<Block>| {
        let found = all().filter_map(|listing| {
            Some((listing.find(|index| look_up(index, address))?, listing.serial.load(Relaxed)))
        });
        found.min_by_key(|&((_, block), serial)| (block.requested(), !serial)).map(|(found, _)| found)
    };
    smallest(Index::live_at).or_else(|| smallest(Index::live_around))
}
