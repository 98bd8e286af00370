//! What a call returns.

/// What a call returns. After anything but `GPUARENA_OK`, `gpuarena_last_error` says why, and the call has
/// changed nothing. Later releases may add numbers.
pub type gpuarena_status = i32;

pub const GPUARENA_OK: gpuarena_status = 0;
/// Memory or some other resource ran out. No other failure gives this status.
pub const GPUARENA_OUT_OF_MEMORY: gpuarena_status = 1;
pub const GPUARENA_INVALID_ARGUMENT: gpuarena_status = 2;
pub const GPUARENA_INVALID_OPTION: gpuarena_status = 3;
/// The pointer is not the start of a live block of this pool: it was freed, is foreign, or points inside a block.
/// For an import, the handle is stale.
pub const GPUARENA_INVALID_POINTER: gpuarena_status = 4;
pub const GPUARENA_NO_DRIVER: gpuarena_status = 5;
pub const GPUARENA_NO_DEVICE: gpuarena_status = 6;
pub const GPUARENA_DRIVER_ERROR: gpuarena_status = 7;
/// The driver or the device cannot do this.
pub const GPUARENA_UNSUPPORTED: gpuarena_status = 8;
/// The tag is not the innermost open one.
pub const GPUARENA_WRONG_TAG: gpuarena_status = 9;
/// The pool's context was destroyed or reset. Frees and `gpuarena_pool_destroy` still succeed.
pub const GPUARENA_CONTEXT_LOST: gpuarena_status = 10;
/// The process is exiting, or is a forked child. Frees, pops and destroys succeed there, and do nothing.
pub const GPUARENA_SHUT_DOWN: gpuarena_status = 11;
/// The call would invalidate a stream capture in progress.
pub const GPUARENA_CAPTURING: gpuarena_status = 12;
/// A bug in gpuarena.
pub const GPUARENA_INTERNAL_ERROR: gpuarena_status = 13;
/// A device heap's service was stopped, or did not answer a kernel in time. Or an exporter did not answer.
pub const GPUARENA_NO_ANSWER: gpuarena_status = 14;
/// The call needs the driver, and was made from a stream's host function, where the driver refuses calls.
/// For an import, the block may also be another user's.
pub const GPUARENA_NOT_PERMITTED: gpuarena_status = 15;
