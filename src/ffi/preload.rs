//! The functions that exist for the preload library. It has no parser of options, and shares pools with linked code.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use gpuarena_abi::*;

use super::boundary::{
    address, giving_up, guard, null, options_of, output, releasing, slot_of, to_c, with_pool, write_sized,
};
use crate::base::{Size, ram_bytes};
use crate::process;

/// Reads `GPUARENA_OPTIONS` and then `options`, as `gpuarena_pool_create` would, but needs no driver. A percentage
/// of the device is one of `device_bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_read_preload_options(
    options: *const c_char,
    device_bytes: usize,
    values: *mut gpuarena_preload_options,
) -> gpuarena_status {
    let read = || {
        // SAFETY: the caller's string.
        let options = unsafe { options_of(options) }?;
        let of_device = |size: Option<Size>| size.map_or(usize::MAX, |size| size.of(device_bytes));
        let passed = options.pass_through.map_or((1, 0), |sizes| sizes.of(device_bytes).into_inner());
        Ok(gpuarena_preload_options {
            struct_size: 0,
            pass_through_min: passed.0,
            pass_through_max: passed.1,
            limit: of_device(options.limit),
            host_limit: options.host_limit.map_or(usize::MAX, |size| size.of(ram_bytes().unwrap_or(0))),
            max_idle: of_device(options.max_idle),
            whole_blocks: options.whole_blocks.map_or(-1, i32::from),
            summary: options.summary.into(),
            free_waits: options.free_waits.into(),
            stream_ordered: options.stream_ordered.into(),
        })
    };
    // SAFETY: the caller's struct.
    guard(|| unsafe { write_sized(values, "values", read) })
}

/// For the preload library: gives a pool for the current context. If that `is_primary`, the pool is also its device's
/// default pool, and `options` apply only if that does not exist yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_preload_open(
    options: *const c_char,
    is_primary: c_int,
    pool: *mut *mut gpuarena_pool,
) -> gpuarena_status {
    guard(|| {
        // SAFETY: the caller's pointers.
        let (pool, options) = unsafe { (output(pool, "pool", null_mut())?, options_of(options)?) };
        *pool = to_c(process::preload::open(options, is_primary != 0)?);
        Ok(())
    })
}

/// For the preload library: returns the device of the live block that includes `ptr`, if that is in a default pool.
/// Returns -1 otherwise.
#[unsafe(no_mangle)]
pub extern "C" fn gpuarena_preload_default_device(ptr: *const c_void) -> c_int {
    process::preload::default_device(address(ptr)).unwrap_or(-1)
}

/// For the preload library: undoes `gpuarena_preload_open`. If the context has ended, `count` live blocks may be named
/// as `survivors`. Each keeps its bytes and its address until `gpuarena_preload_free_survivor`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_preload_close(
    pool: *mut gpuarena_pool,
    survivors: *const *const c_void,
    count: usize,
) -> gpuarena_status {
    // SAFETY: the caller's handle, and its array of `count` pointers.
    giving_up(|| unsafe {
        let survivor = |index| survivors.as_ref().map(|_| address(*survivors.add(index)));
        let starts: Option<Vec<_>> = (0..count).map(survivor).collect();
        process::preload::close(slot_of(pool)?, &starts.ok_or_else(|| null("survivors"))?)
    })
}

/// For the preload library: frees a block that has outlived its pool, and that no GPU work touches any more.
#[unsafe(no_mangle)]
pub extern "C" fn gpuarena_preload_free_survivor(ptr: *const c_void) -> gpuarena_status {
    giving_up(|| process::preload::free_survivor(address(ptr)))
}

/// For the preload library: frees a block with no stream. `waits` takes the place of the option `free_waits`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_preload_free(
    pool: *mut gpuarena_pool,
    ptr: *mut c_void,
    waits: c_int,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { releasing(pool, |pool| pool.deallocate_without_stream(address(ptr), waits != 0)) }
}

/// For the preload library: trims device memory, but waits only briefly for queued work. Without `may_fence` it spoils
/// no capture, and returns only the memory that is known to be unused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_preload_trim(
    pool: *mut gpuarena_pool,
    keep_bytes: usize,
    may_fence: c_int,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { with_pool(pool, |pool| pool.trim_gently(keep_bytes, may_fence != 0)) }
}

/// For the preload library: changes `max_idle` for device memory, unless linked code shares the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_preload_set_max_idle(
    pool: *mut gpuarena_pool,
    bytes: usize,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    giving_up(|| process::preload::set_max_idle(unsafe { slot_of(pool) }?, bytes))
}

/// For the preload library: like `gpuarena_enable_peer_access`, but leaves the driver's own peer access to the program.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_preload_admit_peer(
    pool: *mut gpuarena_pool,
    peer_device: c_int,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { with_pool(pool, |pool| pool.admit_peer(peer_device)) }
}
