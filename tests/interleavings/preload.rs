//! A reader of the preload's list of contexts, beside the one thread that changes it.

#[allow(dead_code)]
#[path = "../../preload/src/contexts.rs"]
mod contexts;
#[path = "../../preload/src/link.rs"]
pub mod link;

use gpuarena_gpu_sys::Handle;

use crate::{explore, spawn};

pub mod allocator {
    pub struct Allocator;
}

pub mod process {
    pub fn is_forked() -> bool {
        false
    }
}

pub mod context {
    use loom::cell::Cell;

    pub struct Context {
        pub handle: super::Handle,
        /// Loom fails a read of this that is not ordered after the entry's making.
        is_alive: Cell<bool>,
    }

    // SAFETY: loom runs one thread at a time, and checks every access.
    unsafe impl Sync for Context {}

    impl Context {
        pub fn new(handle: super::Handle) -> Self {
            Self { handle, is_alive: Cell::new(true) }
        }

        pub fn is_alive(&self) -> bool {
            self.is_alive.get()
        }

        pub fn has_ended(&self) -> bool {
            !self.is_alive()
        }
    }
}

#[test]
fn a_reader_passes_entries_that_are_unlinked_under_it_and_finds_a_new_one_whole() {
    explore(|| {
        let [first, second, kept, new] = [1, 2, 3, 4].map(Handle);
        [first, second, kept].into_iter().for_each(|handle| _ = contexts::find_or_add(handle));
        let reader = spawn(move || [kept, new].map(|handle| contexts::find(handle).is_some()));
        let writer = spawn(move || {
            contexts::remove(|entry| entry.context.handle != kept);
            contexts::find_or_add(new);
        });
        writer.join().unwrap();
        let [found_kept, found_new] = reader.join().unwrap();
        assert!(found_kept);
        assert!(contexts::all().map(|entry| entry.context.handle).eq([kept, new]));
        found_new
    });
}
