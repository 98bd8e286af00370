//! Atomics for statics and zeroed memory, where loom's cannot lie. They hold no value: the address of each one chooses
//! one of loom's, which is zero at the start of every order.

use std::alloc::Layout;
use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use loom::cell::Cell;
use loom::sync::atomic::AtomicUsize as Word;

const MOST_WORDS: usize = 32;

#[derive(Default)]
struct Memory {
    /// Loom fails an access that is not ordered after the atomic's making, so all are made before any thread starts.
    unused: Vec<Rc<Word>>,
    words: HashMap<usize, Rc<Word>>,
    allocations: Vec<Allocation>,
    /// Like `Allocation::zeroing`, for each atomic that `default` has made.
    makings: Vec<Cell<()>>,
}

struct Allocation {
    start: *mut u8,
    layout: Layout,
    /// Every access reads this, so loom fails one that is not ordered after the zeroing.
    zeroing: Cell<()>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `alloc_zeroed` made the memory with this layout, and the order that used it is over.
        unsafe { std::alloc::dealloc(self.start, self.layout) };
    }
}

// Loom runs all threads of a test on one real thread.
thread_local!(static MEMORY: RefCell<Memory> = RefCell::default());

pub fn reset() {
    MEMORY.set(Memory { unused: (0..MOST_WORDS).map(|_| Rc::default()).collect(), ..Memory::default() });
}

/// # Safety
/// The size is not zero.
pub unsafe fn alloc_zeroed(layout: Layout) -> *mut u8 {
    // SAFETY: the caller's promise.
    let start = unsafe { std::alloc::alloc_zeroed(layout) };
    MEMORY.with_borrow_mut(|memory| {
        memory.allocations.push(Allocation { start, layout, zeroing: Cell::new(()) })
    });
    start
}

fn word_at<T>(atomic: &T) -> Rc<Word> {
    let address = std::ptr::from_ref(atomic).addr();
    MEMORY.with_borrow_mut(|Memory { unused, words, allocations, .. }| {
        let holds_it = |it: &&Allocation| address.wrapping_sub(it.start.addr()) < it.layout.size();
        allocations.iter().filter(holds_it).for_each(|allocation| allocation.zeroing.get());
        words.entry(address).or_insert_with(|| unused.pop().expect("raise MOST_WORDS")).clone()
    })
}

macro_rules! integers {
    ($($name:ident: $type:ty),+) => {$(
        /// It holds the number of its making, or zero.
        pub struct $name($type);

        impl $name {
            pub const fn new(zero: $type) -> Self {
                assert!(zero == 0);
                Self(0)
            }

            pub fn load(&self, order: Ordering) -> $type {
                if self.0 != 0 {
                    MEMORY.with_borrow(|memory| memory.makings[self.0 as usize - 1].get());
                }
                word_at(self).load(order) as _
            }

            pub fn store(&self, value: $type, order: Ordering) {
                word_at(self).store(value as _, order);
            }

            pub fn fetch_add(&self, value: $type, order: Ordering) -> $type {
                word_at(self).fetch_add(value as _, order) as _
            }

            pub fn fetch_sub(&self, value: $type, order: Ordering) -> $type {
                word_at(self).fetch_sub(value as _, order) as _
            }
        }

        impl Default for $name {
            fn default() -> Self {
                MEMORY.with_borrow_mut(|memory| {
                    memory.makings.push(Cell::new(()));
                    Self(memory.makings.len() as _)
                })
            }
        }
    )+};
}

integers!(AtomicU32: u32, AtomicU64: u64, AtomicUsize: usize);

pub struct AtomicPtr<T>(#[allow(dead_code)] MaybeUninit<std::sync::atomic::AtomicPtr<T>>);

impl<T> AtomicPtr<T> {
    pub const fn new(null: *mut T) -> Self {
        assert!(null.is_null());
        Self(MaybeUninit::uninit())
    }

    pub fn load(&self, order: Ordering) -> *mut T {
        std::ptr::with_exposed_provenance_mut(word_at(self).load(order))
    }

    pub fn store(&self, value: *mut T, order: Ordering) {
        word_at(self).store(value.expose_provenance(), order);
    }
}
