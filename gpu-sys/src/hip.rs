//! The functions that only HIP has, from ROCm 5.2 on.

use std::ffi::c_char;

use crate::constants::INVALID_HANDLE;
use crate::contexts::Contexts;
use crate::types::{Code, Handle, Outcome, ask};

entries! {
    struct Hip {
        error_text [_, hipGetErrorString] (Code) -> *const c_char;
        peek_error [_, hipPeekAtLastError] () -> Code;
        take_error [_, hipGetLastError] () -> Code;
        get_device [_, hipGetDevice] (&mut i32) -> Code;
        set_device [_, hipSetDevice] (i32) -> Code;
        stream_device [_, hipGetStreamDeviceId] (usize) -> i32;
        enable_peer [_, hipDeviceEnablePeerAccess] (i32, u32) -> Code;
        copy unsafe [_, hipMemcpyAsync] (usize, usize, usize, i32, usize) -> Code;
        elapsed_time [_, hipEventElapsedTime] (&mut f32, usize, usize) -> Code;
    } optional {}
}

impl Contexts for Hip {
    fn ask_current(&self) -> Outcome<Option<Handle>> {
        self.current_device().map(|device| Some(Handle(device as usize)))
    }

    fn current_device(&self) -> Outcome<i32> {
        ask(|device| (self.get_device)(device))
    }

    fn enter(&self, context: Handle) -> Outcome {
        (self.set_device)(context.0 as i32).outcome()
    }

    fn leave(&self, previous: Option<Handle>) {
        if let Some(previous) = previous {
            let _ = self.enter(previous);
        }
    }

    fn context_of(&self, stream: usize) -> Outcome<Handle> {
        usize::try_from((self.stream_device)(stream)).map(Handle).map_err(|_| INVALID_HANDLE)
    }

    /// The id never changes, because HIP gives no sign that a device was reset.
    fn context_id(&self, context: Handle) -> Option<Outcome<u64>> {
        Some(Ok(context.0 as u64))
    }

    /// HIP does not say which devices are in use, so each counts as active.
    fn is_primary_active(&self, _: i32) -> Outcome<bool> {
        Ok(true)
    }

    fn retain_primary(&self, device: i32) -> Outcome<Handle> {
        Ok(Handle(device as usize))
    }

    fn release_primary(&self, _: i32) {}

    fn clear_error(&self, code: Code) {
        if (self.peek_error)() == code {
            let _ = (self.take_error)();
        }
    }
}
