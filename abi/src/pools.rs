//! Pools and ranges: their handle, options and callbacks.

use std::ffi::{c_int, c_void};

/// The options that libgpuarena_preload.so acts on itself. Sizes are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct gpuarena_preload_options {
    /// Set by the caller to `sizeof(gpuarena_preload_options)`.
    pub struct_size: usize,
    /// The ends of the range `pass_through`, both included. If it is not set, the minimum is above the maximum.
    pub pass_through_min: usize,
    pub pass_through_max: usize,
    /// This and the next two are `SIZE_MAX` where they are not set.
    pub limit: usize,
    pub host_limit: usize,
    pub max_idle: usize,
    /// 1, 0, or -1 where it is not set.
    pub whole_blocks: i32,
    /// This and the next two are 1 or 0.
    pub summary: i16,
    pub free_waits: i16,
    pub stream_ordered: i64,
}

/// The memory of one device, and pinned host memory beside it. Any thread may call on a pool at any time.
pub struct gpuarena_pool {
    _opaque: (),
}

/// The user's own source of device memory, from which a pool takes slabs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct gpuarena_upstream {
    /// `sizeof(gpuarena_upstream)`.
    pub struct_size: usize,
    /// Memory that is aligned to 256 bytes and usable on any stream at once, or NULL when there is none.
    pub allocate: Option<unsafe extern "C" fn(size: usize, user: *mut c_void) -> *mut c_void>,
    /// Takes a slab back. No queued work uses it any more.
    pub deallocate: Option<unsafe extern "C" fn(ptr: *mut c_void, size: usize, user: *mut c_void)>,
    pub user: *mut c_void,
}

/// Called before a request fails for lack of memory, on the requesting thread, with no lock held. It may free blocks.
/// If it returns non-zero the request is tried again, and it is called again if that fails too. It must not throw.
pub type gpuarena_oom_callback = Option<unsafe extern "C" fn(size: usize, user: *mut c_void) -> c_int>;

/// Told of memory that a range has mapped or is about to unmap. No lock is held. It must not throw.
pub type gpuarena_range_visitor =
    Option<unsafe extern "C" fn(ptr: *mut c_void, device: c_int, size: usize, user: *mut c_void)>;
