//! The thread behind the option `trim_after`. It gives idle memory back once a pool has had no call for that long.
//!
//! It takes no context-wide fence, which could spoil a capture that is starting on another thread. The frees take the
//! fences that it needs.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crate::base::{Error, Location, Result, Status, spawn_detached};
use crate::placement::MovableBlocks;
use crate::space::Spaces;

/// The thread looks at the pool this often in each quiet period.
const LOOKS: u32 = 4;
/// Returning a slab waits for the GPU, so the process exits after this long even if the thread is still doing that.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    is_stopped: bool,
    /// The thread has a reference to the `Memory`.
    is_looking: bool,
}

/// These are the standard locks, because the first wait for one of `parking_lot`'s needs the loader's lock. A library's
/// constructor holds that, and may destroy a pool.
#[derive(Default)]
struct Signal {
    state: Mutex<State>,
    changed: Condvar,
}

impl Signal {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn wait_while(
        &self,
        longest: Duration,
        condition: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'_, State> {
        self.changed
            .wait_timeout_while(self.lock(), longest, condition)
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }
}

struct Memory {
    spaces: Spaces,
    movable: Arc<MovableBlocks>,
}

pub(super) struct Trimmer {
    signal: Arc<Signal>,
    /// The thread may outlive the pool, so between its looks it has only a weak reference.
    _memory: Arc<Memory>,
}

impl Trimmer {
    pub fn start(spaces: Spaces, movable: Arc<MovableBlocks>, period: Duration) -> Result<Self> {
        let (signal, memory) = (Arc::<Signal>::default(), Arc::new(Memory { spaces, movable }));
        let (shared, weak) = (signal.clone(), Arc::downgrade(&memory));
        spawn_detached(c"gpuarena-trim", move || run(&shared, &weak, period)).map_err(|error| {
            Error::new(Status::Driver, format!("trim_after could not start a thread: {error}"))
        })?;
        Ok(Self { signal, _memory: memory })
    }

    /// Keeps the thread from calling the driver again.
    pub fn stop(&self) {
        self.stop_within(EXIT_PATIENCE);
    }

    fn stop_within(&self, patience: Duration) {
        self.signal.change(|state| state.is_stopped = true);
        drop(self.signal.wait_while(patience, |state| state.is_looking));
    }
}

impl Drop for Trimmer {
    fn drop(&mut self) {
        self.stop_within(Duration::MAX);
    }
}

/// Sets `is_looking` for as long as it lives, so that not even a panic leaves the pool's destroy waiting.
struct Look<'a>(&'a Signal);

impl<'a> Look<'a> {
    /// Begins after `pause`, unless the thread is stopped first.
    fn after(pause: Duration, signal: &'a Signal) -> Option<Self> {
        let mut state = signal.wait_while(pause, |state| !state.is_stopped);
        state.is_looking = !state.is_stopped;
        state.is_looking.then(|| Self(signal))
    }
}

impl Drop for Look<'_> {
    fn drop(&mut self) {
        self.0.change(|state| state.is_looking = false);
    }
}

fn run(signal: &Signal, memory: &Weak<Memory>, period: Duration) {
    let (pause, mut calls, mut quiet_looks) = ((period / LOOKS).max(Duration::from_millis(1)), 0, 0);
    while let Some(_look) = Look::after(pause, signal) {
        let Some(memory) = memory.upgrade() else { return };
        let Memory { spaces, movable } = &*memory;
        let before = std::mem::replace(&mut calls, spaces.device.meter.calls() + spaces.pinned.meter.calls());
        quiet_looks = if calls == before { LOOKS.min(quiet_looks + 1) } else { 0 };
        if quiet_looks == LOOKS && spaces.check_open().is_ok() {
            // After a failure the memory stays until the next look.
            for location in [Location::Device, Location::Host] {
                let _ = spaces.at(location).release_clean();
            }
            let _ = movable.release_clean();
        }
    }
}
