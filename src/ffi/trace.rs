//! Tracing a part of a pool's life.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

use gpuarena_abi::*;

use super::boundary::{null, releasing, with_pool};

/// Writes the pool's calls from now on to the file at `path`, as the option `trace` does. It refuses a pool that is
/// being traced. The trace has no row for the allocation of a block that is live already.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_start_trace(
    pool: *mut gpuarena_pool,
    path: *const c_char,
) -> gpuarena_status {
    // SAFETY: the caller's handle and string.
    unsafe {
        with_pool(pool, |pool| {
            let path = CStr::from_ptr(path.as_ref().map(|_| path).ok_or_else(|| null("path"))?);
            pool.set_trace(Some(OsStr::from_bytes(path.to_bytes()).as_ref()))
        })
    }
}

/// Ends the pool's trace, if it has one, and returns once every row is in the file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_stop_trace(pool: *mut gpuarena_pool) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { releasing(pool, |pool| pool.set_trace(None)) }
}
