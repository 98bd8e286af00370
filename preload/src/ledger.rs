//! The live stream-ordered blocks that we have served. They differ from plain ones in how they are freed, in what
//! queries say about them, and in outliving their context.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard, RwLock};
use rustc_hash::FxBuildHasher;

use crate::allocator::Allocator;
use crate::mempools::MemPool;
use crate::{pool, process};

#[derive(Clone, Copy)]
pub struct Record {
    /// It is `None` for a *survivor*, whose context has ended.
    pub allocator: Option<&'static Allocator>,
    pub mempool: &'static MemPool,
    pub size: usize,
}

type Records = HashMap<usize, Record, FxBuildHasher>;

#[repr(align(64))]
struct Shard(Mutex<Records>);

static SHARDS: [Shard; 64] = [const { Shard(Mutex::new(HashMap::with_hasher(FxBuildHasher))) }; 64];
/// Until the first record, frees and queries skip the locks.
static IS_USED: AtomicBool = AtomicBool::new(false);
/// Held for reading from when blocks are marked as survivors until the library knows them as such.
static OUTLIVING: RwLock<()> = RwLock::new(());

#[inline]
fn shard(address: usize) -> MutexGuard<'static, Records> {
    // The maps use the lowest and the highest bits of the same hash.
    SHARDS[(FxBuildHasher.hash_one(address) >> 20) as usize % SHARDS.len()].0.lock()
}

fn may_have_records() -> bool {
    IS_USED.load(Relaxed) && !process::is_forked()
}

#[inline]
pub fn insert(address: usize, record: Record) {
    if !IS_USED.load(Relaxed) {
        IS_USED.store(true, Relaxed);
    }
    shard(address).insert(address, record);
}

pub fn get(address: usize) -> Option<Record> {
    may_have_records().then(|| shard(address).get(&address).copied())?
}

/// A free takes the record before the pool gets the block, because another thread may then be given the address.
#[inline]
pub fn take(address: usize) -> Option<Record> {
    may_have_records().then(|| shard(address).remove(&address))?
}

/// Marks the blocks of an allocator whose context has ended as survivors, and passes their addresses to `spare`.
pub fn outlive(ended: &Allocator, spare: impl FnOnce(&[usize])) {
    let (_outliving, mut survivors) = (OUTLIVING.read(), Vec::new());
    for shard in &SHARDS {
        for (&address, record) in shard.0.lock().iter_mut() {
            survivors.extend(record.allocator.take_if(|own| std::ptr::eq(*own, ended)).map(|_| address));
        }
    }
    spare(&survivors);
}

/// Releases the pages of a survivor whose record was taken. No GPU work may use it any more.
pub fn free_survivor(address: usize) {
    drop(OUTLIVING.write());
    pool::free_survivor(address);
}
