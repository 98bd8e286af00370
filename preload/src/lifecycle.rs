//! Creates a context's allocator on first use, and releases its memory when the context ends.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpuarena_gpu_sys::{Code, Contexts, Handle, SUCCESS};
use parking_lot::Mutex;

use crate::allocator::Allocator;
use crate::captures::{self, NoCapture};
use crate::context::Others;
use crate::contexts::{self, Entry};
use crate::pool::Memory;
use crate::summary::{self, Peaks};
use crate::{cuda, ledger, mempools, peers, process, settings, streams, waits};

/// How long an allocation waits for another thread that is creating a pool.
const PATIENCE: Duration = Duration::from_secs(1);

/// Returns the allocator of the current context, and creates it on first use.
pub fn current_allocator(no_capture: &NoCapture) -> Option<&'static Allocator> {
    allocator_of(cuda::driver().current()?, no_capture)
}

/// Like `current_allocator`, for a caller that knows the `handle` of the current context.
#[inline]
pub fn allocator_of(handle: Handle, no_capture: &NoCapture) -> Option<&'static Allocator> {
    static CREATING: Mutex<()> = Mutex::new(());
    static IS_STALLED: AtomicBool = AtomicBool::new(false);
    let id = cuda::context_id(handle).ok()?;
    let existing =
        || contexts::allocators().find(|known| known.context.handle == handle && known.context_id == id);
    existing().or_else(|| {
        if !process::enter() || !settings::are_valid() {
            return None;
        }
        // Creating a pool needs the loader's lock, which this thread holds if it is in a library's constructor. So
        // the wait for another thread is bounded, and after that allocations go to the driver.
        let creating =
            if IS_STALLED.load(Relaxed) { CREATING.try_lock() } else { CREATING.try_lock_for(PATIENCE) };
        IS_STALLED.store(creating.is_none(), Relaxed);
        let _creating = creating?;
        existing().or_else(|| create_allocator(contexts::find_or_add(handle), id, no_capture))
    })
}

#[cold]
fn create_allocator(entry: &'static Entry, id: u64, no_capture: &NoCapture) -> Option<&'static Allocator> {
    // An allocator with another id belongs to an earlier context, which ended without our hooks seeing it. The entry
    // stays alive, because fences and other contexts may already be using it for the new context.
    if let Some(old) = entry.allocator.get() {
        waits::wait_before_end(old);
        _ = release_memory(entry, || SUCCESS);
    }
    let allocator = Box::leak(Box::new(Allocator::new(&entry.context, id, no_capture)?));
    peers::open_and_publish(entry, allocator);
    _ = mempools::apply(allocator.device);

    // This is registered after the library's exit handler and the CUDA runtime's, so it runs before both.
    extern "C" fn at_exit() {
        process::begin_exit();
        record_peaks();
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the library is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    Some(allocator)
}

fn record_peaks() {
    for memory in [Memory::Device, Memory::Pinned] {
        let sum =
            contexts::allocators().fold(Peaks::default(), |sum, allocator| sum + allocator.peaks(memory));
        summary::raise_peaks(memory, sum);
    }
}

/// Makes the call that ends a context, after the waits and checks that need the context to be alive.
pub fn end(entry: &Entry, ending: impl FnOnce() -> Code) -> Code {
    if let Some(allocator) = entry.allocator.get() {
        waits::wait_before_end(allocator);
        NoCapture::get().inspect(|no_capture| allocator.check(no_capture));
    }
    release_memory(entry, ending)
}

/// Calls `ending`, and then closes the context's pool, whose mapped pages would outlive the context. Only the
/// stream-ordered blocks stay. Other threads cannot use the pool during `ending`. If that fails, nothing changes.
pub fn release_memory(entry: &Entry, ending: impl FnOnce() -> Code) -> Code {
    record_peaks();
    streams::forget_all();
    let allocator = entry.allocator.get();
    let pool = allocator.and_then(Allocator::close);
    let code = captures::end_context(entry.context.handle, ending);
    if code != SUCCESS {
        allocator.inspect(|allocator| allocator.reopen(pool));
        return code;
    }
    forget(entry);
    if let Some((allocator, pool)) = allocator.zip(pool) {
        waits::between_resets(|| ledger::outlive(allocator, |survivors| pool.close(survivors)));
    }
    allocator.inspect(|allocator| allocator.clear());
    code
}

/// Removes all mention of a context that has ended, and of its green contexts. If the end bypassed our hooks, the
/// entry stays in the list for the next context with that handle.
fn forget(ended: &Entry) {
    ended.allocator.set(None);
    ended.attachments.store(0, Relaxed);
    ended.context.change_others(|others| *others = Others::default());
    let is_its_green =
        |entry: &Entry| entry.green.get().is_some_and(|green| green.primary == ended.context.handle);
    for entry in contexts::all() {
        entry
            .context
            .change_others(|others| others.peers.retain(|peer| !std::ptr::eq(peer.context, &ended.context)));
        if is_its_green(entry) {
            _ = captures::end_context(entry.context.handle, || SUCCESS);
        }
    }
    contexts::remove(|entry| {
        is_its_green(entry) || (std::ptr::eq(entry, ended) && ended.context.has_ended())
    });
}

pub fn destroy(handle: Handle, real: impl Fn() -> Code) -> Code {
    if !process::enter() {
        return real();
    }
    match contexts::find(handle) {
        None => captures::end_context(handle, real),
        // The driver refuses to destroy a primary context.
        Some(entry) if entry.allocator.get().is_some_and(|allocator| allocator.is_primary) => real(),
        Some(entry) => end(entry, || entry.context.end_if(real, |code| code == SUCCESS)),
    }
}

/// Counts a successful `cuCtxAttach`.
pub fn attach(handle: Handle) {
    if process::enter() {
        contexts::find_or_add(handle).attachments.fetch_add(1, Relaxed);
    }
}

/// A detach that undoes no attach destroys the context. The driver accepts only the current one.
pub fn detach(handle: Handle, real: impl Fn() -> Code) -> Code {
    let undo_attach = |entry: &Entry| {
        entry.attachments.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
    };
    if process::enter()
        && cuda::driver().current() == Some(handle)
        && !contexts::find(handle).is_some_and(undo_attach)
    {
        return destroy(handle, real);
    }
    real()
}
