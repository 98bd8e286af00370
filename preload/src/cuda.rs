//! The calls that the preload itself makes to the driver. They go to the next interposer if there is one.

use std::ffi::{CString, c_int};
use std::ptr::NonNull;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use gpuarena_gpu_sys::{self as sys, Code, Common, Contexts, Cuda, Handle, Names, Outcome, Stream, ask};

use crate::link::Link;
use crate::{loader, process};

/// Empty until the program loads the driver. It then holds the functions, or the name of one that is missing.
static TABLES: Link<Result<(Common, Cuda), Names>> = Link::new();

/// Looks up the driver's functions on first use. Returns false if the driver is not loaded or is too old, in which
/// case nothing else in this module may be called.
#[inline]
pub fn load() -> bool {
    TABLES.get().map_or_else(look_up, Result::is_ok)
}

/// Loads the tables. Threads that race each do the work. Waiting for another thread could deadlock, because a look-up
/// needs the loader's lock, which this thread holds if it is in a library's constructor.
#[cold]
fn look_up() -> bool {
    static SAID: Once = Once::new();
    if loader::driver().is_null() {
        return false;
    }
    let find = |names: Names| NonNull::new(loader::driver_function(&CString::new(names[0]).ok()?));
    // SAFETY: `find` returns the driver's function of the CUDA name, and the driver is never unloaded.
    let tables = unsafe { Common::load(&find).and_then(|common| Ok((common, Cuda::load(&find)?))) };
    if let Err([name, ..]) = tables {
        process::say_once(&SAID, &format!("the program runs unpooled: libcuda.so.1 has no {name}"));
    }
    TABLES.set(Some(Box::leak(Box::new(tables))));
    load()
}

fn tables() -> &'static (Common, Cuda) {
    TABLES.get().and_then(|tables| tables.as_ref().ok()).expect("a hook's body runs only after `load`")
}

/// The functions that CUDA shares with HIP.
pub fn common() -> &'static Common {
    &tables().0
}

/// The functions that only CUDA has, and the queries about contexts.
pub fn driver() -> &'static Cuda {
    &tables().1
}

/// Replaces a fatal error with the default answer. Use it for a question that no longer matters once its context is
/// gone or has faulted.
pub fn unless_fatal<T: Default>(outcome: Outcome<T>) -> Outcome<T> {
    outcome.or_else(|code| if code.is_fatal() { Ok(T::default()) } else { Err(code) })
}

/// Refuses a call from a host function, as the driver does. `hook` must not take a lock there, because the thread that
/// holds the lock may be waiting for the host function to return.
pub fn outside_host_functions(hook: impl FnOnce() -> Code) -> Code {
    if driver().is_in_host_function() { sys::NOT_PERMITTED } else { hook() }
}

/// Returns the context of any stream. A default stream belongs to the `current` context.
#[inline]
pub fn context_of(stream: Stream, current: Option<Handle>) -> Outcome<Handle> {
    match stream {
        Stream::LEGACY | Stream::PER_THREAD => current.ok_or(sys::INVALID_CONTEXT),
        _ => driver().context_of(stream.0),
    }
}

/// Returns an attribute of the memory at `address`. It is zero for an address that the driver does not know.
pub fn pointer_attribute(mut attribute: c_int, address: usize) -> Outcome<u64> {
    // SAFETY: none of the attributes that we ask for is wider than 64 bits.
    ask(|mut value: &mut u64| unsafe {
        (driver().pointer_attributes)(1, &mut attribute, &mut value, address)
    })
}

/// Returns zero until the driver has been initialised.
pub fn device_count() -> c_int {
    static COUNT: AtomicI32 = AtomicI32::new(0);
    if COUNT.load(Relaxed) == 0 {
        COUNT.store(ask(|count| (common().device_count)(count)).unwrap_or(0), Relaxed);
    }
    COUNT.load(Relaxed)
}

/// Returns the free and total bytes of the current device.
pub fn memory_info() -> Outcome<(usize, usize)> {
    ask(|(free, total): &mut (usize, usize)| (common().memory_info)(free, total))
}

/// Allocates from the driver, in the current context.
pub fn allocate(size: usize) -> Outcome<usize> {
    ask(|address| (common().allocate)(address, size))
}

/// Returns the device's primary context, or `None` if that is not in use or has faulted.
pub fn active_primary(device: c_int) -> Outcome<Option<Handle>> {
    unless_fatal(sys::active_primary(driver(), device))
}

/// Lists the primary contexts in use, and skips a device that the driver refuses to describe.
pub fn active_primaries() -> impl Iterator<Item = Handle> {
    (0..device_count()).filter_map(|device| active_primary(device).ok()?)
}

/// Returns a number that tells this context from an earlier one with the same handle. Before CUDA 12 it is always 0.
pub fn context_id(context: Handle) -> Outcome<u64> {
    driver().context_id(context).unwrap_or(Ok(0))
}

/// Runs `work` with `context` current.
pub fn within<T>(context: Handle, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    sys::within(driver(), context, work)
}

/// Like `within`, and in the relaxed capture mode, so that `work` spoils no capture.
pub fn relaxed_within<T>(context: Handle, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    common().relaxed(|| within(context, work))
}

/// Like `within`, but runs `work` even if `context` cannot be made current.
pub fn within_if_possible<T>(context: Handle, work: impl FnOnce() -> T) -> T {
    let previous = driver().current();
    let has_entered = previous != Some(context) && driver().enter(context).is_ok();
    let result = work();
    if has_entered {
        driver().leave(previous);
    }
    result
}

/// Waits for all the work of `context`. This spoils any capture in it.
pub fn synchronize(context: Handle) -> Outcome {
    within(context, || (common().synchronize)().outcome())
}

/// Allocates and frees one byte. During a capture this waits, or fails, exactly as the program's free would have.
pub fn wait_as_a_free(context: Handle) -> Outcome {
    // SAFETY: the byte was just allocated.
    within(context, || unsafe { (common().free)(allocate(1)?) }.outcome())
}
