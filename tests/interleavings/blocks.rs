//! Two owners of neighbouring blocks in one chain, with no lock in common but the record pool's.

#[allow(dead_code)]
#[path = "../../src/blocks/batch.rs"]
mod batch;
#[allow(dead_code)]
#[path = "../../src/heap/cache.rs"]
mod cache;
#[allow(dead_code)]
#[path = "../../src/blocks/record.rs"]
mod record;
#[path = "search.rs"]
mod search;
#[allow(dead_code)]
#[path = "../../src/blocks/zone.rs"]
mod zone;

use std::sync::Arc;

use loom::sync::Mutex;

pub use self::batch::Batch;
use self::cache::Cache;
use self::record::Record;
pub use self::record::{Block, State};
pub use self::zone::Zone;
use crate::base::{Address, BLOCK_ALIGNMENT as UNIT, Span};
use crate::{explore, spawn};

const START: Address = Address(1 << 30);

/// What a cache needs of a pool.
#[derive(Default)]
pub struct Blocks {
    index: Index,
    records: RecordPool,
}

#[derive(Default)]
struct Index;

impl Index {
    fn is_inside_sealed_page(&self, _: Address) -> bool {
        false
    }
}

/// It hands out one record at a time, the last given first, so that records are recycled at once.
#[derive(Default)]
struct RecordPool(Mutex<Vec<Block>>);

impl RecordPool {
    fn take(&self) -> Block {
        self.0.lock().unwrap().pop().unwrap()
    }

    fn take_many(&self, _: usize, records: &mut Vec<Block>) {
        records.push(self.take());
    }

    fn give_many(&self, records: impl Iterator<Item = Block>) {
        self.0.lock().unwrap().extend(records);
    }
}

/// Aligned to its size, so that it lies in one 4 GiB window.
#[derive(Default)]
#[repr(align(2048))]
struct Window([Record; 14]);

/// Runs `body` with a stock of unused records. No block may outlive it.
fn with_records(body: impl FnOnce(&Arc<Blocks>) -> bool) -> bool {
    let (window, blocks) = (Box::<Window>::default(), Arc::<Blocks>::default());
    let address = std::ptr::from_ref(&*window).expose_provenance();
    // SAFETY: the window lives until `body` has returned.
    let records: &'static Window = unsafe { &*std::ptr::with_exposed_provenance(address) };
    // The first record's link could be zero.
    blocks.records.give_many(records.0[1..].iter().map(Block));
    body(&blocks)
}

/// Runs `body` on a chain of `N` detached blocks of two units each.
fn on_chain<const N: usize>(body: impl FnOnce(&Arc<Blocks>, [Block; N]) -> bool) -> bool {
    with_records(|blocks| {
        let take = || blocks.records.take();
        let mut chain =
            [Block::chain([take(), take(), take()], Span::at(START, N * 2 * UNIT), Zone::TINY); N];
        for at in 1..N {
            chain[at] = chain[at - 1].split(START + at * 2 * UNIT, take());
        }
        body(blocks, chain)
    })
}

/// The units and state of each block from `first` on. Every link must lead back, and leave no gap.
fn layout(first: Block) -> Vec<(usize, State)> {
    let blocks = std::iter::successors(Some(first), |block| {
        let next = block.next();
        assert!(next.previous() == *block && next.start() == block.end(), "broken at {}", block.end());
        (next.state() != State::SENTINEL).then_some(next)
    });
    blocks.map(|block| (block.size() / UNIT, block.state())).collect()
}

/// Frees `freed` into a cache of its own, and then allocates `units`.
fn free_and_allocate(blocks: &Arc<Blocks>, owner: u32, freed: &[Block], units: usize) -> Box<Cache> {
    let mut cache = Box::new(Cache::new(blocks.clone(), owner));
    freed.iter().for_each(|&block| _ = cache.put(block));
    cache.take(Zone::TINY, units * UNIT, true).unwrap().make_live(State::PLAIN, units * UNIT, owner);
    cache
}

#[test]
fn neighbours_merge_and_split_on_both_sides_of_each_other() {
    explore(|| {
        on_chain(|blocks, [first, left, right, next, last]| {
            let (inner, outer) = (blocks.clone(), blocks.clone());
            let inner = spawn(move || free_and_allocate(&inner, 1, &[left, right], 1));
            let outer = spawn(move || {
                let saw_merge = next.previous() == left;
                (free_and_allocate(&outer, 2, &[first, last, next], 1), saw_merge)
            });
            let (inner, (outer, saw_merge)) = (inner.join().unwrap(), outer.join().unwrap());
            let (live, [one, two]) = (State::PLAIN, [1, 2].map(State::free));
            assert_eq!(layout(first), [(1, live), (1, two), (1, live), (3, one), (4, two)]);
            assert_eq!([inner.bytes(), outer.bytes()], [3 * UNIT, 5 * UNIT]);
            saw_merge
        })
    });
}

#[test]
fn a_record_that_one_owner_merges_away_serves_its_neighbour() {
    explore(|| {
        on_chain(|blocks, [left, right, next]| {
            let (giver, taker) = (blocks.clone(), blocks.clone());
            let giver = spawn(move || giver.records.give_many([left.absorb_next()].into_iter()));
            let taker = spawn(move || {
                let mut cache = free_and_allocate(&taker, 2, &[next], 1);
                let rest = next.next();
                cache.put(next);
                (cache, rest)
            });
            giver.join().unwrap();
            let (_cache, rest) = taker.join().unwrap();
            assert_eq!(layout(left), [(4, State::DETACHED), (2, State::free(2))]);
            rest == right
        })
    });
}

/// The record before a block is merged away and becomes record number `sentinel` of a new chain, while the block's
/// owner asks whether it starts its own chain. Returns whether the old link led the owner to that sentinel.
fn recycle_as_a_sentinel(sentinel: usize) -> bool {
    on_chain(|blocks, [left, _, own]| {
        let mut records = [(); 3].map(|()| blocks.records.take());
        let recycler = spawn(move || {
            records[sentinel] = left.absorb_next();
            Block::chain(records, Span::at(START + (1 << 20), UNIT), Zone::TINY);
        });
        let owner = spawn(move || {
            let mut met_sentinel = false;
            let found = own.previous_if(|state| {
                met_sentinel = state == State::SENTINEL;
                met_sentinel
            });
            assert!(found.is_none(), "another chain's sentinel passed for this one's");
            met_sentinel
        });
        recycler.join().unwrap();
        owner.join().unwrap()
    })
}

#[test]
fn a_stale_link_to_the_start_of_another_chain_is_recognised() {
    explore(|| recycle_as_a_sentinel(0));
}

#[test]
fn a_stale_link_to_the_end_of_another_chain_is_recognised() {
    explore(|| recycle_as_a_sentinel(2));
}
