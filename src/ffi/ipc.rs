//! Sharing blocks between processes.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use gpuarena_abi::*;

use super::boundary::{address, invalid, null, open_pool, output, pointer, querying, releasing, with_pool};
use super::query::in_no_block;
use crate::base::{Address, Result};
use crate::ipc::IpcHandle;
use crate::pool::Pool;

/// Gives the handle by which another process of the same user can import a whole block. The handle is the same for the
/// block's life, and stale after its free. From now on a movable block stays where it is.
///
/// `ptr` may lie inside the block if `offset` is not NULL, which then gets its distance from the start. The call waits
/// for nothing: let the work on the block, and on the stream of its allocation, finish before an importer uses it. The
/// process's first export starts a thread that listens on a Unix socket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_export(
    pool: *mut gpuarena_pool,
    ptr: *const c_void,
    handle: *mut gpuarena_ipc_handle,
    offset: *mut usize,
) -> gpuarena_status {
    // SAFETY: the caller's pointers.
    unsafe {
        let handle = output(handle, "handle", gpuarena_ipc_handle::default());
        with_pool(pool, |pool| {
            let start = if offset.is_null() { address(ptr) } else { start_of(pool, address(ptr))? };
            let handle = handle?;
            handle.bytes = pool.export(start)?.bytes();
            write_unless_null(offset, address(ptr) - start);
            Ok(())
        })
    }
}

/// Maps an exported block for the pool's device and its peers, outside the pool's limit and statistics. `flags` is 0 or
/// `GPUARENA_IMPORT_WEAK`, and `size` may be NULL. The same handle gives the same `*ptr` until each import is closed.
///
/// The import holds the block: if the exporter frees it or ends, its bytes stay until the import is closed or this
/// process ends. The status is `GPUARENA_INVALID_ARGUMENT` for a damaged handle, `GPUARENA_INVALID_POINTER` for a stale
/// one, `GPUARENA_NOT_PERMITTED` for another user's, and `GPUARENA_NO_ANSWER` if the exporter is silent for 30 seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_import(
    pool: *mut gpuarena_pool,
    handle: *const gpuarena_ipc_handle,
    flags: u32,
    ptr: *mut *mut c_void,
    size: *mut usize,
) -> gpuarena_status {
    // SAFETY: the caller's pointers.
    unsafe {
        let ptr = output(ptr, "ptr", null_mut());
        with_pool(pool, |pool| {
            let (ptr, handle) = (ptr?, handle.as_ref().ok_or_else(|| null("handle"))?);
            if flags & !GPUARENA_IMPORT_WEAK != 0 {
                return Err(invalid(format!("flags is {flags:#x}; pass 0 or GPUARENA_IMPORT_WEAK")));
            }
            let imported = pool.import(IpcHandle::read(&handle.bytes)?, flags != 0)?;
            *ptr = pointer(imported.span.start);
            write_unless_null(size, imported.span.size());
            Ok(())
        })
    }
}

/// Undoes one `gpuarena_import` that gave `ptr`. NULL does nothing. The last close waits for the GPU, as `cudaFree` does,
/// and unmaps the block. In a host function, or during a capture that the pool knows of, it leaves both to a later
/// close or trim. Destroying the pool closes its imports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_close_import(
    pool: *mut gpuarena_pool,
    ptr: *mut c_void,
) -> gpuarena_status {
    // SAFETY: the caller's handle.
    unsafe { releasing(pool, |pool| pool.close_import(address(ptr))) }
}

/// Describes the open import that includes `ptr`, or returns `GPUARENA_INVALID_POINTER`. Each output may be NULL. The
/// `id` is like those of `gpuarena_get_block_id`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_find_import(
    pool: *mut gpuarena_pool,
    ptr: *const c_void,
    base: *mut *mut c_void,
    size: *mut usize,
    id: *mut u64,
) -> gpuarena_status {
    // SAFETY: the caller's pointers.
    querying(|| unsafe {
        let imported = open_pool(pool)?.find_import(address(ptr))?;
        write_unless_null(base, pointer(imported.span.start));
        write_unless_null(size, imported.span.size());
        write_unless_null(id, imported.id);
        Ok(())
    })
}

/// Gives the id of the live block that includes `ptr`. No other block or import of the process ever has it, so a cache
/// can tell a new block from an old one at the same address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_get_block_id(
    pool: *mut gpuarena_pool,
    ptr: *const c_void,
    id: *mut u64,
) -> gpuarena_status {
    querying(|| {
        // SAFETY: the caller's pointers.
        let (id, pool) = unsafe { (output(id, "id", 0)?, open_pool(pool)?) };
        *id = pool.block_id(start_of(pool, address(ptr))?)?;
        Ok(())
    })
}

/// Returns 1 if `handle` begins as those of `gpuarena_export` do, and 0 for NULL or another library's 64 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_is_ipc_handle(handle: *const gpuarena_ipc_handle) -> c_int {
    // SAFETY: the caller's pointer.
    unsafe { handle.as_ref() }.is_some_and(|handle| IpcHandle::is_marked(&handle.bytes)).into()
}

fn start_of(pool: &Pool, address: Address) -> Result<Address> {
    pool.block_info(address).map(|block| block.start).ok_or_else(|| in_no_block(address))
}

unsafe fn write_unless_null<T>(to: *mut T, value: T) {
    if !to.is_null() {
        // SAFETY: the caller's pointer is writable.
        unsafe { to.write(value) };
    }
}
