//! What the observer remembers about a live block, from its allocation to its free.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::base::{Address, Stream, spread};
use crate::stacks::Capture;

const SHARD_BITS: u32 = 6;
/// A block that is used on more streams counts as in use on any.
const MOST_USES: usize = 1024;

#[derive(Default)]
pub struct Entry {
    pub call_stack: Option<&'static Capture>,
    /// The streams on which the block was declared in use.
    pub used_on: Vec<Stream>,
}

/// These are the standard locks, because a thread that first waits for one of parking_lot's takes the loader's lock.
pub struct Ledger([Mutex<HashMap<Address, Entry>>; 1 << SHARD_BITS]);

impl Ledger {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }

    /// Starts the entry of a new block. That replaces any which a racing pop left at the address.
    pub fn open(&self, start: Address, call_stack: Option<&'static Capture>) {
        let mut shard = self.shard(start);
        if shard.try_reserve(1).is_ok() {
            shard.insert(start, Entry { call_stack, used_on: Vec::new() });
        }
    }

    pub fn add_use(&self, start: Address, stream: Stream) {
        let mut shard = self.shard(start);
        let used_on = &mut shard.entry(start).or_default().used_on;
        let stream = if used_on.len() < MOST_USES { stream } else { Stream::NONE };
        if !used_on.contains(&stream) {
            used_on.push(stream);
        }
    }

    /// Without a trace a free may go unseen, and a later block at the address would inherit the uses.
    pub fn forget_uses(&self) {
        for shard in &self.0 {
            shard.lock().unwrap_or_else(PoisonError::into_inner).retain(|_, entry| {
                entry.used_on.clear();
                entry.call_stack.is_some()
            });
        }
    }

    pub fn call_stack(&self, start: Address) -> Option<&'static Capture> {
        self.shard(start).get(&start)?.call_stack
    }

    pub fn close(&self, start: Address) -> Entry {
        self.shard(start).remove(&start).unwrap_or_default()
    }

    fn shard(&self, start: Address) -> MutexGuard<'_, HashMap<Address, Entry>> {
        self.0[spread(start.0 as u64, SHARD_BITS)].lock().unwrap_or_else(PoisonError::into_inner)
    }
}
