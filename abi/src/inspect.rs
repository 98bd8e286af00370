//! Holders of memory, call stacks, and the log.

use std::ffi::{c_char, c_void};

pub const GPUARENA_BY_TAG: u32 = 1;
pub const GPUARENA_BY_LABEL: u32 = 2;
/// Groups blocks by the stream that they were allocated on. Pinned blocks count under `GPUARENA_NO_STREAM`.
pub const GPUARENA_BY_STREAM: u32 = 3;
/// Groups blocks by the call stack of their allocation. It needs the option `call_stacks`.
pub const GPUARENA_BY_CALL_STACK: u32 = 4;

/// The live blocks of one tag, label, stream or call stack. A later release may append fields.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct gpuarena_holder {
    pub struct_size: usize,
    /// The label, or the tag or stream as text, or a call stack with one frame on each line, innermost first. NULL
    /// for the blocks that have none.
    pub name: *const c_char,
    /// Set for `GPUARENA_BY_TAG`.
    pub tag: u64,
    /// Set for `GPUARENA_BY_STREAM`. The stream may have been destroyed since.
    pub stream: *mut c_void,
    /// The bytes that were requested, before rounding.
    pub live_bytes: u64,
    pub live_blocks: u64,
}

/// `holder` is valid during the call. No lock is held.
pub type gpuarena_holder_visitor =
    Option<unsafe extern "C" fn(holder: *const gpuarena_holder, user: *mut c_void)>;

/// A frame of a language runtime's call stack. It lasts as long as the process.
pub struct gpuarena_frame {
    _opaque: (),
}

/// Writes at most `capacity` frames of the calling thread, innermost first, and returns how many. If it returns 0,
/// the native stack is used. No lock is held, and an allocation that it makes gets a native stack.
pub type gpuarena_call_stack_source = Option<
    unsafe extern "C" fn(frames: *mut *const gpuarena_frame, capacity: usize, user: *mut c_void) -> usize,
>;

/// `message` is valid during the call, and has no final newline. The call may come on any thread, also during exit.
pub type gpuarena_log_callback = Option<unsafe extern "C" fn(message: *const c_char, user: *mut c_void)>;
