//! A hash table that finds a stream's arena without a lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use super::{Arena, MOST_ARENAS};
use crate::base::sync::{AtomicPtr, AtomicU64, AtomicUsize};
use crate::base::{Stream, spread};
use crate::blocks::Blocks;
use crate::driver::Identity;
use crate::fence::{Fences, StreamKey};

/// At least a third of the entries stay empty, so a probe always ends. The table is built on the caller's stack.
const ENTRIES: usize = (MOST_ARENAS / 2 * 3).next_power_of_two();
const ENTRY_BITS: u32 = ENTRIES.ilog2();

#[derive(Default)]
struct Entry {
    key: AtomicU64,
    arena: AtomicPtr<Arena>,
}

/// Arenas are made on demand, and live as long as this does. Only the holder of the space's cold lock changes the
/// table. A reader may meanwhile miss an arena or find a wrong one, so it checks the arena's key under the arena's
/// lock.
pub struct Arenas {
    entries: [Entry; ENTRIES],
    slots: Box<[OnceLock<Box<Arena>>]>,
    made: AtomicUsize,
}

impl Arenas {
    pub fn new(most: usize) -> Self {
        let slots = (0..most.min(MOST_ARENAS)).map(|_| OnceLock::new()).collect();
        Self { entries: std::array::from_fn(|_| Entry::default()), slots, made: 0.into() }
    }

    /// Returns the arena that `stream` seems to have, and the key to check it by. A capturing stream has none.
    #[inline(always)]
    pub fn of_stream(&self, stream: Stream, fences: &Fences) -> Option<(&Arena, StreamKey)> {
        let key = StreamKey::trusted(stream);
        match self.of_key(key) {
            Some(arena) => Some((arena, key)),
            None => self.of_raw_handle(stream, fences),
        }
    }

    #[inline(never)]
    fn of_raw_handle(&self, stream: Stream, fences: &Fences) -> Option<(&Arena, StreamKey)> {
        if stream.is_legacy() || stream == Stream::NONE {
            return None;
        }
        let Ok(Identity::Id(id)) = fences.driver().identify(stream) else { return None };
        self.of_key(StreamKey::id(id)).map(|arena| (arena, StreamKey::id(id)))
    }

    #[inline(always)]
    pub fn of_key(&self, key: StreamKey) -> Option<&Arena> {
        let mut at = spread(key.0, ENTRY_BITS);
        loop {
            let entry = &self.entries[at % ENTRIES];
            match entry.key.load(Acquire) {
                // SAFETY: an entry's pointer is null or leads to an arena in `slots`.
                found if found == key.0 => return unsafe { entry.arena.load(Acquire).as_ref() },
                0 => return None,
                _ => at += 1,
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arena> + Clone {
        self.slots[..self.made.load(Acquire)].iter().filter_map(|slot| slot.get().map(|arena| &**arena))
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.made.load(Relaxed)
    }

    /// Returns how many arenas there may be.
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Returns the arena that has this `number`. None has zero.
    pub fn numbered(&self, number: u32) -> Option<&Arena> {
        self.slots.get(number.checked_sub(1)? as usize)?.get().map(|arena| &**arena)
    }

    /// Makes one more arena, unless there are as many as allowed.
    pub fn make(&self, blocks: &Arc<Blocks>) -> Option<&Arena> {
        let made = self.made.load(Relaxed);
        let arena =
            self.slots.get(made)?.get_or_init(|| Box::new(Arena::new(blocks.clone(), made as u32 + 1)));
        self.made.store(made + 1, Release);
        Some(arena)
    }

    /// Lists `arena` under `key`, which has no entry yet.
    pub fn list(&self, key: StreamKey, arena: &Arena) {
        debug_assert!(self.iter().any(|own| std::ptr::eq(own, arena)));
        let entry = &self.entries[self.probe(key, StreamKey::NONE)];
        entry.arena.store(std::ptr::from_ref(arena).cast_mut(), Release);
        entry.key.store(key.0, Release);
    }

    /// Removes the entry of `key`, and lists again those behind it, whose probes would now stop short.
    pub fn unlist(&self, key: StreamKey) {
        let at = self.probe(key, key);
        self.entries[at].key.store(0, Release);
        for entry in (at + 1..).map(|at| &self.entries[at % ENTRIES]) {
            let key = StreamKey(entry.key.swap(0, Release));
            // SAFETY: as in `of_key`.
            match unsafe { entry.arena.load(Acquire).as_ref() } {
                Some(arena) if key != StreamKey::NONE => self.list(key, arena),
                _ => break,
            }
        }
    }

    /// Returns the first entry in the probe of `key` that holds `wanted` or is empty.
    fn probe(&self, key: StreamKey, wanted: StreamKey) -> usize {
        let mut at = spread(key.0, ENTRY_BITS);
        while ![wanted.0, 0].contains(&self.entries[at].key.load(Relaxed)) {
            at = (at + 1) % ENTRIES;
        }
        at
    }
}
