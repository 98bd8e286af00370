//! The spin lock. Loom fails any two accesses to a `Cell` that nothing orders.

#[path = "../../src/base/spin.rs"]
mod spin;

use std::sync::Arc;

pub use gpuarena::internal::base::{
    Address, BLOCK_ALIGNMENT, Error, KIB, Kind, Location, MIB, Result, Span, Status, Stream, spread,
};
use loom::cell::Cell;

use self::spin::SpinLock;
use crate::{explore, spawn};

pub mod sync {
    use loom::sync::atomic::Ordering;
    pub use loom::sync::atomic::{AtomicPtr, AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};
    pub use loom::thread::yield_now;

    pub use crate::zeroed;

    pub const FIRST_STREAK: u32 = 1;
    pub const BRIEF_SPINS: u32 = 2;

    pub fn thread_word() -> usize {
        static LATEST: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(8);
        loom::thread_local!(static WORD: usize = LATEST.fetch_add(8, Ordering::Relaxed));
        WORD.with(|&word| word)
    }

    /// The two halves together promise what two full fences do.
    pub mod barrier {
        pub use self::light as heavy;

        pub fn light() {
            loom::sync::atomic::fence(super::Ordering::SeqCst);
        }

        pub fn is_available() -> bool {
            true
        }
    }

    pub fn sleep(_: std::time::Duration) {
        yield_now();
    }

    pub struct AtomicBool(loom::sync::atomic::AtomicBool);

    impl AtomicBool {
        pub fn new(value: bool) -> Self {
            Self(value.into())
        }

        pub fn load(&self, order: Ordering) -> bool {
            self.0.load(order)
        }

        pub fn swap(&self, value: bool, order: Ordering) -> bool {
            self.0.swap(value, order)
        }

        /// Loom leaves a store unordered with another thread's earlier swap, so a waiter could read its own
        /// `true` for good. No machine does that. A swap with the store's ordering acquires nothing either.
        pub fn store(&self, value: bool, order: Ordering) {
            self.0.swap(value, order);
        }
    }
}

/// Returns the count that it found. Yielding inside lets others meet the lock taken.
fn increment(count: &mut Cell<u32>) -> u32 {
    let found = count.get();
    sync::yield_now();
    count.set(found + 1);
    found
}

#[test]
fn each_holder_of_the_lock_sees_what_the_last_one_wrote() {
    explore(|| {
        let lock = Arc::new(SpinLock::new(Cell::new(0)));
        let shared = lock.clone();
        let other = spawn(move || [(); 2].map(|()| increment(&mut shared.lock())));
        let found = increment(&mut lock.lock());
        other.join().unwrap();
        assert_eq!(lock.lock().get(), 3);
        found == 1
    });
}

#[test]
fn trying_the_lock_takes_it_or_leaves_it_to_its_holder() {
    explore(|| {
        let lock = Arc::new(SpinLock::new(Cell::new(0)));
        let shared = lock.clone();
        let other = spawn(move || shared.try_lock().map(|mut count| increment(&mut count)));
        increment(&mut lock.lock());
        let gave_up = other.join().unwrap().is_none();
        assert_eq!(lock.try_lock().unwrap().get(), if gave_up { 1 } else { 2 });
        gave_up
    });
}

/// A bias owner that stalls on its way in must not lower the flag of the one that has replaced it.
#[test]
fn the_bias_passes_from_thread_to_thread() {
    explore(|| {
        let lock = Arc::new(SpinLock::new(Cell::new(0)));
        increment(&mut lock.lock());
        let shared = lock.clone();
        let other = spawn(move || [(); 3].map(|()| increment(&mut shared.lock())));
        let found = [(); 2].map(|()| increment(&mut lock.lock()));
        other.join().unwrap();
        assert_eq!(lock.lock().get(), 6);
        found[0] == 4
    });
}

#[test]
fn giving_up_on_a_bias_owner_lets_nobody_in_beside_it() {
    explore(|| {
        let lock = Arc::new(SpinLock::new(Cell::new(0)));
        let mut count = lock.lock();
        let shared = lock.clone();
        let other = spawn(move || {
            let gave_up = shared.try_lock().is_none();
            increment(&mut shared.lock());
            gave_up
        });
        increment(&mut count);
        assert!(lock.try_lock().is_none());
        drop(count);
        increment(&mut lock.lock());
        let gave_up = other.join().unwrap();
        assert_eq!(lock.lock().get(), 3);
        gave_up
    });
}
