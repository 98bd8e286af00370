//! The driver's legacy IPC calls on pooled blocks, which the driver itself cannot export. Their handles are gpuarena's,
//! which only another preloaded process can open.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpuarena_gpu_sys::{
    CAPTURE_UNSUPPORTED, CUipcMemHandle, Code, Contexts, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE,
    NOT_SUPPORTED, OUT_OF_MEMORY, Outcome, SUCCESS,
};

use crate::allocator::Allocator;
use crate::captures::NoCapture;
use crate::memory::find_pooled;
use crate::pool::{self, Block, Failure, IpcHandle, Memory};
use crate::{contexts, cuda, lifecycle, process, shortage};

/// Until the first import, queries skip the search for one.
static HAS_IMPORTED: AtomicBool = AtomicBool::new(false);

/// Converts a failure. The driver's code cannot tell the cause, so the first of each call is also printed.
fn explain(failure: Failure, otherwise: Code, call: &str, said: &Once) -> Code {
    if failure == Failure::OutOfMemory {
        return OUT_OF_MEMORY;
    }
    process::say_once(said, &format!("{call} failed: {}", pool::last_error()));
    otherwise
}

/// Exports the whole block that contains `address`, as the driver does. Returns `None` unless the block is pooled.
pub fn export(handle: Option<&mut CUipcMemHandle>, address: usize) -> Option<Code> {
    static SAID: Once = Once::new();
    let (allocator, block) = find_pooled(address, Memory::Device)?;
    let exported = allocator.with_pool(|pool| pool.export(block.base))?;
    let exported = exported.map_err(|failure| explain(failure, NOT_SUPPORTED, "cudaIpcGetMemHandle", &SAID));
    Some(Code::of(exported.and_then(|exported| {
        handle.ok_or(INVALID_VALUE)?.reserved = exported.bytes.map(|byte| byte as _);
        Ok(())
    })))
}

/// Maps a block in the current context. Returns `None` if the handle is the driver's.
pub fn open(address: Option<&mut usize>, handle: CUipcMemHandle) -> Option<Code> {
    let handle =
        Some(IpcHandle { bytes: handle.reserved.map(|byte| byte as _) }).filter(pool::is_our_handle)?;
    Some(Code::of(
        address.ok_or(INVALID_VALUE).and_then(|address| import(&handle).map(|base| *address = base)),
    ))
}

fn import(handle: &IpcHandle) -> Outcome<usize> {
    static SAID: Once = Once::new();
    let allocator = importing_allocator()?;
    HAS_IMPORTED.store(true, Relaxed);
    let attempt = || allocator.with_pool_in_context(|pool| pool.import(handle)).ok_or(NOT_SUPPORTED);
    shortage::with_room(None, Memory::Device, attempt, Ok(Err(Failure::OutOfMemory)))?
        .map_err(|failure| explain(failure, INVALID_HANDLE, "cudaIpcOpenMemHandle", &SAID))
}

/// Returns the allocator of the current context, or of its primary context if that is green. A capture keeps us from
/// creating one.
fn importing_allocator() -> Outcome<&'static Allocator> {
    let current = cuda::driver().current().filter(|_| process::is_running()).ok_or(INVALID_CONTEXT)?;
    let context = contexts::resolve_green(current);
    let Some(no_capture) = NoCapture::after_pauses() else {
        return contexts::find(context).and_then(|entry| entry.allocator.get()).ok_or(CAPTURE_UNSUPPORTED);
    };
    let allocator =
        cuda::within(context, || lifecycle::allocator_of(context, &no_capture).ok_or(NOT_SUPPORTED))?;
    allocator.close_postponed(&no_capture);
    Ok(allocator)
}

/// Returns our open import that contains `address`, and its allocator.
pub fn find_import(address: usize) -> Option<(&'static Allocator, Block)> {
    let mut allocators = contexts::allocators().take_while(|_| HAS_IMPORTED.load(Relaxed));
    allocators
        .find_map(|allocator| Some((allocator, allocator.with_pool(|pool| pool.import_at(address))??.0)))
}

/// Undoes one `open`. Returns `None` if the mapping is the driver's.
pub fn close(address: usize) -> Option<Code> {
    let (allocator, block) = find_import(address)?;
    if address != block.base {
        return Some(INVALID_VALUE);
    }
    allocator.close_import(address);
    Some(SUCCESS)
}
