//! Starts the library's own threads.

use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{Builder, JoinHandle};

/// Starts a thread, whose first steps wait for the loader's lock.
pub fn spawn_background(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    with_signals_blocked(|| Builder::new().name(name.into()).spawn(work))
}

/// Starts a thread that a library's constructor may wait for. A standard thread first registers a destructor, which
/// needs the loader's lock, and the constructor's thread holds that.
pub fn spawn_detached<F: FnOnce() + Send + 'static>(name: &CStr, work: F) -> std::io::Result<()> {
    // SAFETY: `work` borrows nothing, and the thread's handle is valid until it is detached.
    unsafe { start_thread(name, work).map(|thread| _ = libc::pthread_detach(thread)) }
}

/// Runs `work`, which needs more stack than a coroutine or a small thread may have, on a new thread, and waits for it.
/// Like `spawn_detached`, it is safe in a constructor. If no thread can be started, `work` runs on this one.
pub fn run_on_a_full_stack(name: &CStr, mut work: impl FnMut() + Send) {
    // SAFETY: the thread has ended before `work` is used again or dropped.
    if unsafe { start_thread(name, &mut work).map(|thread| libc::pthread_join(thread, std::ptr::null_mut())) }
        .is_err()
    {
        work();
    }
}

/// # Safety
/// What `work` borrows must last until the thread ends.
unsafe fn start_thread<F: FnOnce() + Send>(name: &CStr, work: F) -> std::io::Result<libc::pthread_t> {
    extern "C" fn start<F: FnOnce()>(work: *mut c_void) -> *mut c_void {
        // SAFETY: the pointer came from `Box::into_raw` below, and only this thread has it.
        let _ = catch_unwind(AssertUnwindSafe(unsafe { Box::from_raw(work.cast::<F>()) }));
        std::ptr::null_mut()
    }

    let (work, mut thread) = (Box::into_raw(Box::new(work)), 0);
    // SAFETY: a thread that starts owns `work`, and its handle is valid until it is joined or detached.
    unsafe {
        let error = with_signals_blocked(|| {
            libc::pthread_create(&mut thread, std::ptr::null(), start::<F>, work.cast())
        });
        if error != 0 {
            drop(Box::from_raw(work));
            return Err(std::io::Error::from_raw_os_error(error));
        }
        libc::pthread_setname_np(thread, name.as_ptr());
    }
    Ok(thread)
}

/// Our threads start with all signals blocked, since the program expects them on its own threads. A write past a size
/// limit or to a closed pipe then returns an error instead of killing the program.
fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: a signal set is plain data, and the calls get pointers to live ones.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}
