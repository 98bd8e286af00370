//! Handles fork and exit. The driver is unusable in a forked child and may crash during exit. From then on, frees do
//! nothing and calls that need the driver fail.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Once};

use crate::base::{Error, Options, Result, Status, find_caller};
use crate::driver::{self, Driver};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Running,
    /// The exit handlers are running. Locks still work, but the driver may be gone.
    Exiting,
    /// This is a forked child. Any lock may be held by a thread that no longer exists.
    Forked,
}

static PHASE: AtomicU8 = AtomicU8::new(Phase::Running as u8);

#[inline(always)]
pub fn phase() -> Phase {
    match PHASE.load(Relaxed) {
        0 => Phase::Running,
        1 => Phase::Exiting,
        _ => Phase::Forked,
    }
}

pub fn check_running() -> Result<()> {
    match phase() {
        Phase::Running => Ok(()),
        Phase::Exiting => Err(exiting()),
        Phase::Forked => Err(Error::new(
            Status::ShutDown,
            "this is a forked child, where the GPU driver is unusable; exec, or fork before the first pool",
        )),
    }
}

/// Runs a call that frees or destroys something. During exit and in a forked child it succeeds and does nothing.
pub fn unless_shut_down(call: impl FnOnce() -> Result<()>) -> Result<()> {
    match check_running().and_then(|()| call()) {
        Err(error) if error.status() == Status::ShutDown => Ok(()),
        other => other,
    }
}

pub(super) fn exiting() -> Error {
    let message =
        "the process is exiting, and the GPU driver may be gone; make this call before main returns";
    Error::new(Status::ShutDown, message)
}

/// Returns whether this thread is inside `exit`. The phase may not show that yet, because the destructor of a static
/// object that created a pool runs before our own exit handler.
pub(super) fn is_inside_exit() -> bool {
    find_caller(|function| function == libc::exit as *const () as usize).is_some()
}

/// Opens a driver, and from then on watches for fork and exit. Exit handlers run last to first, so ours runs
/// before those of the driver.
pub fn open_driver(options: &Options) -> Result<Arc<dyn Driver>> {
    static WATCH: Once = Once::new();
    check_running()?;
    let driver = driver::open(options)?;
    // SAFETY: neither handler unwinds or calls a driver, and the library is never unloaded.
    WATCH.call_once(|| unsafe {
        libc::atexit(on_exit);
        libc::pthread_atfork(None, None, Some(in_child));
    });
    Ok(driver)
}

extern "C" fn on_exit() {
    if PHASE.fetch_max(Phase::Exiting as u8, Relaxed) == Phase::Running as u8 {
        crate::ipc::stop_serving();
        let _ = std::panic::catch_unwind(super::registry::sign_off_all);
    }
}

extern "C" fn in_child() {
    PHASE.store(Phase::Forked as u8, Relaxed);
}
