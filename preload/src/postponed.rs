//! Blocks that the program has freed, and that stay live in their pool until a call that may wait for a context.

use std::collections::HashSet;

use parking_lot::{Mutex, RwLock};

use crate::cuda::{Code, INVALID_VALUE};
use crate::pool::Block;

#[derive(Default)]
struct Blocks {
    addresses: HashSet<usize>,
    bytes: usize,
}

#[derive(Default)]
pub struct Postponed {
    blocks: Mutex<Blocks>,
    /// Shared by the threads that are releasing some.
    releasing: RwLock<()>,
}

impl Postponed {
    pub fn add(&self, block: &Block) -> Result<(), Code> {
        let mut blocks = self.blocks.lock();
        if !blocks.addresses.insert(block.base) {
            return Err(INVALID_VALUE);
        }
        blocks.bytes += block.size;
        Ok(())
    }

    pub fn contains(&self, address: usize) -> bool {
        self.blocks.lock().addresses.contains(&address)
    }

    pub fn bytes(&self) -> usize {
        self.blocks.lock().bytes
    }

    /// Hands them all to `release`, if there are any.
    pub fn release(&self, release: impl FnOnce(HashSet<usize>)) {
        // Not held up by a thread that is in `await_releases`.
        let _releasing = self.releasing.read_recursive();
        let addresses = std::mem::take(&mut *self.blocks.lock()).addresses;
        if !addresses.is_empty() {
            release(addresses);
        }
    }

    /// For a thread that needs the memory that others are releasing.
    pub fn await_releases(&self) {
        drop(self.releasing.write());
    }
}
