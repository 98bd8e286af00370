//! The core's cross-thread paths under loom. The files under test are the library's own, compiled once more
//! inside modules that have the names of their real surroundings.

mod arena;
mod base;
mod blocks;
mod preload;
pub mod zeroed;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpuarena::internal::{driver, fence, fit, pages};
use loom::thread::{Builder, JoinHandle};

use self::preload::{allocator, context, link, process};
use self::zeroed as sync;

/// Runs `body` in every order with up to two preemptions. It returns whether it met the race that it is about,
/// which some orders must and some must not.
fn explore(body: fn() -> bool) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(2), 10_000);
    let outcomes = Arc::new([false; 2].map(AtomicBool::new));
    let seen = outcomes.clone();
    model.check(move || {
        zeroed::reset();
        seen[usize::from(spawn(body).join().unwrap())].store(true, Relaxed);
    });
    assert!(outcomes.iter().all(|seen| seen.load(Relaxed)), "every order ended alike: {outcomes:?}");
}

/// Loom's own stacks are too small for a cache, or for a panic's message.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 17).spawn(body).unwrap()
}
