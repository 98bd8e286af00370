//! A search by address, beside the one thread that makes, fills and destroys pools.

#[allow(dead_code)]
#[path = "../../src/blocks/index.rs"]
mod index;
#[path = "../../src/blocks/owners.rs"]
mod owners;
#[path = "../../src/blocks/regions.rs"]
mod regions;

use std::sync::Arc;

use self::index::Index;
use self::owners::{Listing, locate};
use super::{Block, Blocks, START, State, Zone, with_records};
use crate::base::{Address, MIB, Span};
use crate::pages::PAGE;
use crate::{explore, spawn};

/// The vacant listings are the process's, so the tests take turns, and each order leaves none.
fn explore_alone(body: fn() -> bool) {
    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = TURN.lock();
    explore(body);
}

fn new_pool(blocks: &Blocks, owner: usize) -> &'static Listing {
    let listing = Listing::take(blocks.records.take()).unwrap();
    listing.set_owner(owner);
    listing
}

/// Covers the region around `start`, and allocates there. The block's requested size is its pool's `owner`.
fn allocate(blocks: &Blocks, listing: &Listing, start: Address, owner: usize) {
    let region = Span::at(start.align_down(PAGE), PAGE);
    listing.index.cover(region, Zone::LARGE, |region| listing.add_region(region)).unwrap();
    let block = Block::chain([(); 3].map(|()| blocks.records.take()), Span::at(start, MIB), Zone::LARGE);
    listing.index.insert(block);
    block.make_live(State::PLAIN, owner, 0);
}

/// Returns the owner that a search names, after checking that the block is that owner's, and is whole.
fn owner_of(start: Address) -> Option<usize> {
    let (owner, block) = locate(start)?;
    assert_eq!((block.span(), block.requested()), (Span::at(start, MIB), owner));
    Some(owner)
}

/// Runs `search` beside `change`, and returns what it found.
fn beside<T: Send + 'static>(
    blocks: &Arc<Blocks>,
    change: impl FnOnce(&Blocks) + Send + 'static,
    search: impl FnOnce() -> T + Send + 'static,
) -> T {
    let blocks = blocks.clone();
    let (reader, writer) = (spawn(search), spawn(move || change(&blocks)));
    writer.join().unwrap();
    reader.join().unwrap()
}

#[test]
fn the_index_shows_a_block_in_a_new_region_whole_or_not_at_all() {
    explore_alone(|| {
        with_records(|blocks| {
            let pool = new_pool(blocks, 1);
            let search = || pool.index.live_at(START).map(|block| (block.size(), block.requested()));
            let fill = |blocks: &Blocks| {
                allocate(blocks, pool, START, 1);
                pool.index.set_sealed(Span::at(START, PAGE), true);
            };
            let found = beside(blocks, fill, search);
            assert!(matches!(found, None | Some((MIB, 1))), "{found:?}");
            found.is_some()
        })
    });
}

/// Two older pools share a region, so a search there walks the list of all pools. The new one has a region to itself.
#[test]
fn a_new_pool_is_met_whole_or_not_at_all() {
    explore_alone(|| {
        with_records(|blocks| {
            allocate(blocks, new_pool(blocks, 1), START, 1);
            allocate(blocks, new_pool(blocks, 2), START + MIB, 2);
            let make = |blocks: &Blocks| allocate(blocks, new_pool(blocks, 3), START + PAGE, 3);
            let [new, old] = beside(blocks, make, || [START + PAGE, START].map(owner_of));
            assert_eq!(old, Some(1));
            new.is_some()
        })
    });
}

#[test]
fn a_live_block_is_found_while_another_pool_enters_and_leaves_its_region() {
    explore_alone(|| {
        with_records(|blocks| {
            allocate(blocks, new_pool(blocks, 1), START, 1);
            let visit = |blocks: &Blocks| {
                let pool = new_pool(blocks, 2);
                allocate(blocks, pool, START + MIB, 2);
                pool.vacate();
            };
            let [own, other] = beside(blocks, visit, || [START, START + MIB].map(owner_of));
            new_pool(blocks, 0);
            assert!(matches!([own, other], [Some(1), None | Some(2)]), "{own:?}, {other:?}");
            other.is_some()
        })
    });
}

#[test]
fn a_block_of_a_later_pool_is_never_taken_for_the_destroyed_pools() {
    explore_alone(|| {
        with_records(|blocks| {
            let old = new_pool(blocks, 1);
            allocate(blocks, old, START, 1);
            let replace = move |blocks: &Blocks| {
                old.vacate();
                let new = new_pool(blocks, 2);
                assert!(std::ptr::eq(old, new));
                allocate(blocks, new, START, 2);
            };
            beside(blocks, replace, || owner_of(START)) == Some(2)
        })
    });
}
