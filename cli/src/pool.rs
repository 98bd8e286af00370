//! A pool, reached through the C ABI as any other program would reach it.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;

use anyhow::{Result, bail};
use gpuarena::internal::ffi::*;

/// Put before the flags. A `GPUARENA_OPTIONS` left over from recording would have the command overwrite the
/// very trace that it reads, or fill gigabytes with poison.
pub const UNOBSERVED: &str = "trace=default,call_stacks=default,leak_report=default,guard_bytes=default,poison=default,guard_pages=default";

pub struct Pool(*mut gpuarena_pool);

pub struct Description {
    pub backend: String,
    pub name: String,
}

impl Pool {
    pub fn create(options: &str) -> Result<Self> {
        let (options, mut pool) = (CString::new(options)?, null_mut());
        // SAFETY: both pointers are to live values.
        check(unsafe { gpuarena_pool_create(options.as_ptr(), &mut pool) })?;
        Ok(Self(pool))
    }

    /// Valid while `self` lives.
    pub fn handle(&self) -> *mut gpuarena_pool {
        self.0
    }

    /// Of device memory.
    pub fn stats(&self) -> Result<gpuarena_stats> {
        let mut stats = gpuarena_stats { struct_size: size_of::<gpuarena_stats>(), ..Default::default() };
        // SAFETY: the pool is live, and `stats` is as large as it says.
        check(unsafe { gpuarena_get_stats(self.0, 0, &mut stats) })?;
        Ok(stats)
    }

    pub fn describe(&self) -> Result<Description> {
        // SAFETY: the struct is plain data and as large as it says; its strings live as long as the pool.
        unsafe {
            let mut info =
                gpuarena_pool_info { struct_size: size_of::<gpuarena_pool_info>(), ..std::mem::zeroed() };
            check(gpuarena_get_pool_info(self.0, &mut info))?;
            Ok(Description { backend: text(info.backend), name: text(info.device_name) })
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the pool is ours, and is not used again.
        unsafe { gpuarena_pool_destroy(self.0) };
    }
}

pub fn check(status: gpuarena_status) -> Result<()> {
    if status != GPUARENA_OK {
        bail!(last_error());
    }
    Ok(())
}

pub fn last_error() -> String {
    // SAFETY: the message is a C string that stays until this thread's next failing call.
    unsafe { text(gpuarena_last_error()) }
}

/// # Safety
/// `pointer` is a C string.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller promises it.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}
