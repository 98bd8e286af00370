//! Making, tuning and destroying pools.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use gpuarena_abi::*;

use super::boundary::{
    UserData, address, giving_up, guard, null, open_pool, options_of, output, pointer, querying, read_sized,
    releasing, slot_of, text, to_c, with_pool,
};
use super::query::location_of;
use crate::driver::Upstream;
use crate::pool::{OomCallback, Pool};
use crate::process;

/// Makes a pool. `options` is NULL or a text such as "device=0,limit=8GiB", which overrides the variable
/// GPUARENA_OPTIONS. The pool binds to the current context, else to the primary context of its device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_pool_create(
    options: *const c_char,
    pool: *mut *mut gpuarena_pool,
) -> gpuarena_status {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (pool, options) = unsafe { (output(pool, "pool", null_mut())?, options_of(options)?) };
        *pool = to_c(process::create(process::open_driver(&options)?, options)?);
        Ok(())
    })
}

/// Makes a pool whose device memory comes from `upstream`, which is copied. Its functions are called on any
/// thread, with no lock held, until the pool is destroyed. They must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_pool_create_upstream(
    options: *const c_char,
    upstream: *const gpuarena_upstream,
    pool: *mut *mut gpuarena_pool,
) -> gpuarena_status {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (pool, options, upstream) = unsafe {
            (output(pool, "pool", null_mut())?, options_of(options)?, read_sized(upstream, "upstream", 0)?)
        };
        let allocate = upstream.allocate.ok_or_else(|| null("upstream->allocate"))?;
        let deallocate = upstream.deallocate.ok_or_else(|| null("upstream->deallocate"))?;
        let user = UserData::new(upstream.user);
        let driver = Upstream::new(
            process::open_driver(&options)?,
            // SAFETY: the caller's function, with the caller's pointer.
            Box::new(move |size| Some(address(unsafe { allocate(size, user.get()) }))),
            // SAFETY: likewise.
            Box::new(move |start, size| unsafe { deallocate(pointer(start), size, user.get()) }),
        );
        *pool = to_c(process::create(Arc::new(driver), options)?);
        Ok(())
    })
}

/// Waits for the GPU, then frees all of the pool's memory, live blocks too. No other call on the pool may be in
/// progress. It refuses a default pool. During a capture in a context that it waits for, it fails, and may spoil
/// one that the pool does not know of. From a static object's destructor it leaves the memory to the end of the process,
/// so other threads may still be running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_pool_destroy(pool: *mut gpuarena_pool) -> gpuarena_status {
    // SAFETY: the caller's handle, on which no other call is in progress.
    giving_up(|| unsafe { process::destroy(slot_of(pool)?) })
}

/// Gives the pool that the whole process shares for `device`; -1 is the current device. It is made on first
/// use, from GPUARENA_OPTIONS, and made anew when its context was destroyed or reset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_default_pool(
    device: c_int,
    pool: *mut *mut gpuarena_pool,
) -> gpuarena_status {
    guard(|| {
        // SAFETY: the caller's pointer.
        let pool = unsafe { output(pool, "pool", null_mut()) }?;
        *pool = to_c(process::default_pool(device)?);
        Ok(())
    })
}

/// Sets options for the default pools, which override GPUARENA_OPTIONS, in place of those of an earlier call. It needs
/// no driver. Once a default pool exists, it refuses options that differ with `GPUARENA_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_set_default_options(options: *const c_char) -> gpuarena_status {
    // SAFETY: the caller's string.
    guard(|| process::set_default_options(&unsafe { text(options) }.unwrap_or_default()))
}

/// Waits until queued work has finished with what is free, and returns idle memory to the driver until at most
/// `keep_bytes` of device memory, and as many of pinned memory, are idle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_trim(pool: *mut gpuarena_pool, keep_bytes: usize) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { with_pool(pool, |pool| pool.trim(keep_bytes)) }
}

/// Like `gpuarena_trim` for device memory alone, or with `GPUARENA_HOST` in `flags` for pinned memory.
/// Returning a slab waits for the whole device. This call avoids that wait if only the other kind of memory has
/// slabs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_trim_memory(
    pool: *mut gpuarena_pool,
    flags: u32,
    keep_bytes: usize,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { with_pool(pool, |pool| pool.trim_memory(location_of(flags)?, keep_bytes)) }
}

/// Changes the limit on device memory, or with `GPUARENA_HOST` in `flags` on pinned memory. A lower one first returns
/// idle memory to the driver, which may wait for the GPU. If the pool then still holds more than `bytes`, the call fails
/// with `GPUARENA_OUT_OF_MEMORY`, and the old limit stays. It never frees or moves a live block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_set_limit(
    pool: *mut gpuarena_pool,
    flags: u32,
    bytes: usize,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { with_pool(pool, |pool| pool.set_limit(location_of(flags)?, bytes)) }
}

/// Sets `peak_live_bytes` and `peak_held_bytes` to the present figures, for both kinds of memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_reset_peaks(pool: *mut gpuarena_pool) -> gpuarena_status {
    // SAFETY: the caller's handle.
    querying(|| unsafe { open_pool(pool) }.map(Pool::reset_peaks))
}

/// Lets `peer_device` read and write the pool's blocks, present and future.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_enable_peer_access(
    pool: *mut gpuarena_pool,
    peer_device: c_int,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { with_pool(pool, |pool| pool.enable_peer_access(peer_device)) }
}

/// Replaces the pool's out-of-memory callback; NULL removes it. A request that is already in the old one
/// finishes with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_set_oom_callback(
    pool: *mut gpuarena_pool,
    callback: gpuarena_oom_callback,
    user: *mut c_void,
) -> gpuarena_status {
    let user = UserData::new(user);
    // SAFETY: the caller's function, with the caller's pointer.
    let callback =
        callback.map(|call| Arc::new(move |size| unsafe { call(size, user.get()) } != 0) as OomCallback);
    // SAFETY: the caller's handle.
    unsafe {
        releasing(pool, |pool| {
            pool.set_oom_callback(callback);
            Ok(())
        })
    }
}
