//! Allocating and freeing.

use std::ffi::c_void;
use std::ptr::null_mut;

use gpuarena_abi::*;

use super::boundary::{
    address, guard, invalid, null, open_pool, output, pointer, read_sized, releasing, running_pool,
    stream_of, text, with_pool,
};
use super::fallback::kind_of;
use crate::base::{Address, BLOCK_ALIGNMENT, Location, Request, Result, Stream};
use crate::process;

/// What a `struct_size` of zero means: the fields up to `label`.
const FIRST_REQUEST_SIZE: usize = 48;

/// Allocates device memory that work on `stream` may use at once, and other streams once they are ordered after
/// it. `stream` is a `cudaStream_t`, a `hipStream_t`, or `GPUARENA_NO_STREAM` for memory that any stream may use
/// at once. Size 0 gives NULL and success. On failure `*ptr` is NULL. It ignores tags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_allocate(
    pool: *mut gpuarena_pool,
    size: usize,
    stream: *mut c_void,
    ptr: *mut *mut c_void,
) -> gpuarena_status {
    let stream = stream_of(stream);
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let ptr = output(ptr, "ptr", null_mut())?;
        let warm = running_pool(pool).and_then(|pool| pool.allocate_warm(size, stream));
        let Some(start) = warm else { return allocate_plain(pool, size, stream, ptr) };
        *ptr = pointer(start);
        Ok(())
    })
}

#[inline(never)]
unsafe fn allocate_plain(
    pool: *mut gpuarena_pool,
    size: usize,
    stream: Stream,
    ptr: &mut *mut c_void,
) -> Result<()> {
    // SAFETY: the caller's handle.
    unsafe { allocate(pool, &Request::new(size, stream), ptr) }
}

unsafe fn allocate(pool: *mut gpuarena_pool, request: &Request, ptr: &mut *mut c_void) -> Result<()> {
    process::check_running()?;
    // SAFETY: the caller's handle.
    unsafe { open_pool(pool) }?.allocate(request).map(|start| *ptr = pointer(start))
}

/// Like `gpuarena_allocate`, but takes a request, which can also give an alignment, flags, a kind and a label.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_allocate_ex(
    pool: *mut gpuarena_pool,
    request: *const gpuarena_request,
    ptr: *mut *mut c_void,
) -> gpuarena_status {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let ptr = output(ptr, "ptr", null_mut())?;
        let warm = as_plain(request)
            .and_then(|(size, stream)| running_pool(pool)?.allocate_warm_in_context(size, stream));
        let Some(start) = warm else { return allocate_as_asked(pool, request, ptr) };
        *ptr = pointer(start);
        Ok(())
    })
}

#[inline(never)]
unsafe fn allocate_as_asked(
    pool: *mut gpuarena_pool,
    request: *const gpuarena_request,
    ptr: &mut *mut c_void,
) -> Result<()> {
    // SAFETY: the caller's pointers. A request that `as_plain` accepts has every field.
    unsafe {
        // Every request with no stream comes here, and most of them need no conversion.
        match as_plain(request).filter(|_| (*request).flags == 0) {
            Some((size, stream)) => allocate_plain(pool, size, stream, ptr),
            None => with_request(request, |request| allocate(pool, request, ptr)),
        }
    }
}

/// Returns the size and stream of a valid request that a cached device block can serve as it is.
#[inline(always)]
unsafe fn as_plain(request: *const gpuarena_request) -> Option<(usize, Stream)> {
    const { assert!(size_of::<gpuarena_request>() == FIRST_REQUEST_SIZE) };
    // SAFETY: the caller's struct starts with its size, and has every field if that is one of these two.
    let given =
        unsafe { matches!(*request.cast::<usize>().as_ref()?, 0 | FIRST_REQUEST_SIZE).then(|| &*request)? };
    let alignment = given.alignment;
    let asks_more = (given.flags & !(GPUARENA_NO_WAIT | GPUARENA_NO_SPILL) | given.kind) as usize
        | given.label.addr()
        | alignment & (alignment.wrapping_sub(1) | !(2 * BLOCK_ALIGNMENT - 1));
    (asks_more == 0).then(|| (given.size, stream_of(given.stream)))
}

#[inline(never)]
pub(super) unsafe fn with_request<T>(
    request: *const gpuarena_request,
    call: impl FnOnce(&Request) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller's struct.
    let given = unsafe { read_sized(request, "request", FIRST_REQUEST_SIZE) }?;
    let unknown = given.flags & !(GPUARENA_HOST | GPUARENA_STACK | GPUARENA_NO_WAIT | GPUARENA_NO_SPILL);
    if unknown != 0 {
        return Err(invalid(format!("request->flags has the unknown bits {unknown:#x}")));
    }
    if given.kind != 0 && given.flags & GPUARENA_HOST != 0 {
        return Err(invalid(format!(
            "request->kind is {}, but pinned memory has no kinds; pass 0",
            given.kind
        )));
    }
    // SAFETY: the caller's string.
    let label = unsafe { text(given.label) };
    call(&Request {
        alignment: if given.alignment == 0 { BLOCK_ALIGNMENT } else { given.alignment },
        location: if given.flags & GPUARENA_HOST == 0 { Location::Device } else { Location::Host },
        stack: given.flags & GPUARENA_STACK != 0,
        no_wait: given.flags & GPUARENA_NO_WAIT != 0,
        no_spill: given.flags & GPUARENA_NO_SPILL != 0,
        kind: kind_of(given.kind)?,
        label: label.as_deref(),
        ..Request::new(given.size, stream_of(given.stream))
    })
}

/// Frees a block of any kind. Work that is queued on `stream` may still use it. The allocation, and work on other
/// streams, must be ordered before `stream`, or those streams declared with `gpuarena_record_stream`. With
/// `GPUARENA_NO_STREAM`, queued work on any stream may still use it. Freeing NULL succeeds.
///
/// A NULL stream is the legacy stream of the pool's context. From a context that the pool has not seen, pass a
/// stream's handle or `GPUARENA_NO_STREAM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_deallocate(
    pool: *mut gpuarena_pool,
    ptr: *mut c_void,
    stream: *mut c_void,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    guard(|| unsafe {
        let (start, stream) = (address(ptr), stream_of(stream));
        if running_pool(pool).is_some_and(|pool| pool.deallocate_warm(start, stream)) {
            return Ok(());
        }
        deallocate(pool, start, stream)
    })
}

#[inline(never)]
unsafe fn deallocate(pool: *mut gpuarena_pool, start: Address, stream: Stream) -> Result<()> {
    // SAFETY: the caller's handle.
    process::unless_shut_down(|| unsafe { open_pool(pool) }?.deallocate(start, stream))
}

/// Frees a block that none of your GPU work touches any more, so that it can be used again at once. It makes no driver
/// call and never waits for the GPU, whatever the options, so it is the free to use in a stream's host function. A
/// block that a graph has captured still stays until that graph is gone. Freeing NULL succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_deallocate_idle(
    pool: *mut gpuarena_pool,
    ptr: *mut c_void,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { releasing(pool, |pool| pool.deallocate_idle(address(ptr))) }
}

/// Frees a block in the order of the stream that it was allocated on, for a caller that has only the pointer. That
/// stream may have been destroyed, or be another thread's per-thread stream. The pool does not ask whether it is
/// capturing, so in a capture free with `gpuarena_deallocate`. Freeing NULL succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_deallocate_on_own_stream(
    pool: *mut gpuarena_pool,
    ptr: *mut c_void,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { releasing(pool, |pool| pool.deallocate_on_own_stream(address(ptr))) }
}

/// Gives the device block at `ptr` a new `size`, and writes its address from now on to `*new_ptr`. Work that is queued
/// on `stream` may still use the old address, and later work there finds the block's bytes at the new one. All other
/// work on the block must be ordered before `stream`. A large block keeps its pages, so the pool needs room only for
/// what is added. Others are copied.
///
/// The block keeps its label and kind, but not an alignment above 512 bytes. A NULL `ptr` allocates, and size 0 frees and
/// gives NULL. On failure the block is as it was, and `*new_ptr` is `ptr`. It refuses `GPUARENA_NO_STREAM`, and pinned,
/// stack, texture, image and shared blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_reallocate(
    pool: *mut gpuarena_pool,
    ptr: *mut c_void,
    size: usize,
    stream: *mut c_void,
    new_ptr: *mut *mut c_void,
) -> gpuarena_status {
    // SAFETY: the caller's pointers.
    guard(|| unsafe {
        let new_ptr = output(new_ptr, "new_ptr", ptr)?;
        process::check_running()?;
        *new_ptr = pointer(open_pool(pool)?.reallocate(address(ptr), size, stream_of(stream))?);
        Ok(())
    })
}

/// Queues a copy on `stream` between any kinds of memory, as `cudaMemcpyAsync` does with `cudaMemcpyDefault`. It is for
/// code that includes no GPU runtime. The ranges must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_copy(
    pool: *mut gpuarena_pool,
    to: *mut c_void,
    from: *const c_void,
    size: usize,
    stream: *mut c_void,
) -> gpuarena_status {
    if size > 0 && (to.is_null() || from.is_null()) {
        return guard(|| Err(null(if to.is_null() { "to" } else { "from" })));
    }
    let [to, from] = [to.cast_const(), from].map(|end| Address(end.expose_provenance()));
    // SAFETY: the caller's handle and ranges.
    unsafe { with_pool(pool, |pool| pool.copy(to, from, size, stream_of(stream))) }
}
