//! The rare attributes of live blocks, kept beside the records so that those stay small.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::Block;
use crate::base::Address;
use crate::fence::{Capture, StreamKey};
use crate::ipc::{Export, IpcHandle};

const SHARD_BITS: u32 = 4;

#[derive(Default)]
pub struct Note {
    pub label: Option<Arc<str>>,
    /// The capture during which the block was allocated.
    pub born_in: Option<u64>,
    /// The captures whose graphs use the block's address.
    pub captures: Vec<Arc<Capture>>,
    /// The other streams that use the block. Each has the stream registry's era at the time, which shows whether a
    /// registered handle may since have been given to another stream.
    pub streams: Vec<(StreamKey, u64)>,
    /// It is chosen when somebody first asks for it.
    pub id: Option<u64>,
    pub export: Option<Box<Export>>,
}

impl Note {
    /// Makes the block's handle stale. Importers that still hold the block then count among its `captures`.
    pub fn end_export(&mut self) {
        self.captures.extend(self.export.take().and_then(|export| export.end()));
    }

    pub fn add_capture(&mut self, capture: &Arc<Capture>) {
        if self.captures.last().is_some_and(|last| last.id() == capture.id()) {
            return;
        }
        // A block may be in thousands of graphs, so duplicates and destroyed graphs are removed only when the list is
        // full.
        if self.captures.len() == self.captures.capacity() {
            self.captures.sort_unstable_by_key(|known| known.id());
            self.captures.dedup_by_key(|known| known.id());
            self.forget_gone_graphs();
            self.captures.reserve(self.captures.len());
        }
        self.captures.push(capture.clone());
    }

    pub fn forget_gone_graphs(&mut self) {
        self.captures.retain(|capture| !capture.is_gone());
    }
}

/// Hashes an address with one multiplication. The pool chooses the addresses, so nobody can aim them at one bucket.
#[derive(Default)]
struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("an address hashes as one word");
    }

    fn write_usize(&mut self, address: usize) {
        let product = address as u128 * 0xd6e8_feb8_6659_fd93;
        self.0 = product as u64 ^ (product >> 64) as u64;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

type Shard = HashMap<Address, Note, BuildHasherDefault<AddressHasher>>;

#[derive(Default)]
pub struct Notes([Mutex<Shard>; 1 << SHARD_BITS]);

impl Notes {
    /// Changes the note of the live `block`, making one if it has none.
    pub fn edit(&self, block: Block, change: impl FnOnce(&mut Note)) {
        let mut shard = self.shard(block);
        if !block.state().is_noted() {
            shard.remove(&block.start());
        }
        change(shard.entry(block.start()).or_default());
        block.mark_noted();
    }

    /// Removes the note of a block whose life ends, and ends its export.
    pub fn take(&self, block: Block) -> Note {
        let mut note = self.shard(block).remove(&block.start()).unwrap_or_default();
        note.end_export();
        note
    }

    /// Ends every export after the context was lost, because each keeps its pages.
    pub fn end_exports(&self) {
        self.0.iter().for_each(|shard| shard.lock().values_mut().for_each(Note::end_export));
    }

    pub fn export_of(&self, block: Block) -> Option<IpcHandle> {
        let handle = || Some(self.shard(block).get(&block.start())?.export.as_ref()?.handle());
        block.state().is_noted().then(handle)?
    }

    pub fn label(&self, block: Block) -> Option<Arc<str>> {
        block.state().is_noted().then(|| self.shard(block).get(&block.start())?.label.clone())?
    }

    /// Returns whether a declared stream, a graph or an importer may use `block`.
    pub fn has_other_users(&self, block: Block) -> bool {
        let has_others =
            |note: &Note| !note.streams.is_empty() || !note.captures.is_empty() || note.export.is_some();
        block.state().is_noted() && self.shard(block).get(&block.start()).is_some_and(has_others)
    }

    pub fn streams(&self, block: Block) -> Vec<(StreamKey, u64)> {
        let streams = || Some(self.shard(block).get(&block.start())?.streams.clone());
        block.state().is_noted().then(streams).flatten().unwrap_or_default()
    }

    fn shard(&self, block: Block) -> MutexGuard<'_, Shard> {
        self.0[crate::base::spread(block.start().0 as u64, SHARD_BITS)].lock()
    }
}
