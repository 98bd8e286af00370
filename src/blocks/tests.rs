//! Searches among pools whose addresses overlap.

use super::{Blocks, State, Zone, locate};
use crate::base::{Address, GIB, MIB, Span};

/// The other pool is a lost one whose addresses were reused, or one that supplies this pool's slabs.
#[test]
fn the_start_of_a_block_is_found_without_a_scan_of_another_pool() {
    let span = Span::at(Address(0xf000 << 32), 16 * GIB);
    let [other, own] = [(); 2].map(|()| Blocks::new().unwrap());
    let start = Address(span.end.0 - 2 * MIB);
    other.cover(span, Zone::LARGE).unwrap();
    own.cover(span, Zone::LARGE).unwrap();
    let block = own.new_chain(Span::at(start, MIB), Zone::LARGE);
    own.index.insert(block);
    block.make_live(State::PLAIN, MIB, 0);
    own.listing.set_owner(1);

    // Only a scan can find this block, and it would win as the smaller one.
    let bait = other.new_chain(Span::at(Address(start.0 - MIB / 4), MIB), Zone::LARGE);
    other.index.insert(bait);
    bait.make_live(State::PLAIN, MIB / 2, 0);
    assert!(other.index.live_around(start) == Some(bait));
    for owner in [0, 2] {
        other.listing.set_owner(owner);
        assert!(locate(start) == Some((1, block)));
    }
}

#[test]
fn a_block_within_another_pools_block_wins() {
    let slab = Span::at(Address(0xe000 << 32), 4 * MIB);
    let [outer, inner] = [1, 2].map(|owner| {
        let blocks = Blocks::new().unwrap();
        blocks.cover(slab, Zone::LARGE).unwrap();
        blocks.listing.set_owner(owner);
        blocks
    });
    let later = slab.start + 2 * MIB;
    for (blocks, span) in
        [(&outer, slab), (&inner, Span::at(slab.start, MIB)), (&inner, Span::at(later, MIB))]
    {
        let block = blocks.new_chain(span, Zone::LARGE);
        blocks.index.insert(block);
        block.make_live(State::PLAIN, span.size(), 0);
    }
    let owners =
        [slab.start, slab.start + 1, slab.start + MIB, later, later + 1].map(|at| locate(at).unwrap().0);
    assert_eq!(owners, [2, 2, 1, 2, 2]);
}
