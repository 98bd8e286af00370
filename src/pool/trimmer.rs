//! The thread behind the option `trim_after`. It gives idle memory back once a pool has had no call for that long.
//!
//! It takes no context-wide fence, which could spoil a capture that is starting on another thread. The frees take the
//! fences that it needs.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::base::{Error, Location, Result, Status, spawn_background};
use crate::placement::MovableBlocks;
use crate::space::Spaces;

/// The thread looks at the pool this often in each quiet period.
const LOOKS: u32 = 4;
/// Returning a slab waits for the GPU, so the process exits after this long even if the thread is still doing that.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Signal {
    /// The thread holds this lock while it works.
    is_stopped: Mutex<bool>,
    changed: Condvar,
}

pub(super) struct Trimmer {
    signal: Arc<Signal>,
    thread: Option<JoinHandle<()>>,
}

impl Trimmer {
    pub fn start(spaces: Spaces, movable: Arc<MovableBlocks>, period: Duration) -> Result<Self> {
        let signal = Arc::new(Signal::default());
        let shared = signal.clone();
        let thread = spawn_background("gpuarena-trim", move || run(&shared, &spaces, &movable, period))
            .map_err(|error| {
                Error::new(Status::Driver, format!("trim_after could not start a thread: {error}"))
            })?;
        Ok(Self { signal, thread: Some(thread) })
    }

    /// Keeps the thread from calling the driver again.
    pub fn stop(&self) {
        if let Some(mut is_stopped) = self.signal.is_stopped.try_lock_for(EXIT_PATIENCE) {
            *is_stopped = true;
        }
    }
}

impl Drop for Trimmer {
    fn drop(&mut self) {
        *self.signal.is_stopped.lock() = true;
        self.signal.changed.notify_one();
        self.thread.take().map(JoinHandle::join);
    }
}

fn run(signal: &Signal, spaces: &Spaces, movable: &MovableBlocks, period: Duration) {
    let (mut is_stopped, mut calls, mut quiet_looks) = (signal.is_stopped.lock(), 0, 0);
    while !*is_stopped {
        let before = std::mem::replace(&mut calls, spaces.device.meter.calls() + spaces.pinned.meter.calls());
        quiet_looks = if calls == before { LOOKS.min(quiet_looks + 1) } else { 0 };
        if quiet_looks == LOOKS && spaces.check_open().is_ok() {
            // After a failure the memory stays until the next look.
            for location in [Location::Device, Location::Host] {
                let _ = spaces.at(location).release_clean();
            }
            let _ = movable.release_clean();
        }
        signal.changed.wait_for(&mut is_stopped, (period / LOOKS).max(Duration::from_millis(1)));
    }
}
