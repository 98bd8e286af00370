//! The functions that only CUDA's driver API has, from CUDA 11.4 on.

use std::ffi::{c_char, c_void};

use crate::constants::{NOT_PERMITTED, NOT_SUPPORTED};
use crate::contexts::Contexts;
use crate::types::{CUdevice, Code, Copy3D, Handle, Outcome, ask};

entries! {
    struct Cuda {
        error_text [cuGetErrorString] (Code, &mut *const c_char) -> Code;
        get_current [cuCtxGetCurrent] (&mut Handle) -> Code;
        get_device [cuCtxGetDevice] (&mut CUdevice) -> Code;
        push [cuCtxPushCurrent_v2] (Handle) -> Code;
        pop [cuCtxPopCurrent_v2] (&mut Handle) -> Code;
        stream_context [cuStreamGetCtx] (usize, &mut Handle) -> Code;
        enable_peer [cuCtxEnablePeerAccess] (Handle, u32) -> Code;
        primary_state [cuDevicePrimaryCtxGetState] (CUdevice, &mut u32, &mut i32) -> Code;
        retain [cuDevicePrimaryCtxRetain] (&mut Handle, CUdevice) -> Code;
        release [cuDevicePrimaryCtxRelease_v2] (CUdevice) -> Code;
        pointer_attributes unsafe [cuPointerGetAttributes] (u32, &mut i32, &mut &mut u64, usize) -> Code;
        copy unsafe [cuMemcpyAsync] (usize, usize, usize, usize) -> Code;
        query [cuEventQuery] (usize) -> Code;
        wait [cuEventSynchronize] (usize) -> Code;
    } optional {
        free_async unsafe [cuMemFreeAsync] (usize, usize) -> Code;
        get_id [cuCtxGetId] (Handle, &mut u64) -> Code;
        stream_green [cuStreamGetGreenCtx] (usize, &mut usize) -> Code;
        green_context [cuCtxFromGreenCtx] (&mut Handle, usize) -> Code;
        get_flags [cuCtxGetFlags] (&mut u32) -> Code;
        set_flags [cuCtxSetFlags] (u32) -> Code;

        default_mempool [cuDeviceGetDefaultMemPool] (&mut usize, CUdevice) -> Code;
        current_mempool [cuDeviceGetMemPool] (&mut usize, CUdevice) -> Code;
        trim_mempool [cuMemPoolTrimTo] (usize, usize) -> Code;

        copy_peer unsafe [cuMemcpyPeer] (usize, Handle, usize, Handle, usize) -> Code;
        copy_peer_async unsafe [cuMemcpyPeerAsync] (usize, Handle, usize, Handle, usize, usize) -> Code;
        copy_3d_peer unsafe [cuMemcpy3DPeer] (*const Copy3D) -> Code;
        copy_3d_peer_async unsafe [cuMemcpy3DPeerAsync] (*const Copy3D, usize) -> Code;
    }
}

functions! {
    GetProcAddress [cuGetProcAddress] (*const c_char, *mut *mut c_void, i32, u64) -> Code;
    GetProcAddressV2 [cuGetProcAddress_v2] (*const c_char, *mut *mut c_void, i32, u64, *mut i32) -> Code;
}

impl Cuda {
    /// Whether this thread is running a stream's host function or callback, or a user object's destructor. The driver
    /// refuses every call from there.
    pub fn is_in_host_function(&self) -> bool {
        self.ask_current() == Err(NOT_PERMITTED)
    }

    /// Returns the `CUgreenCtx` of `stream`, or `None` if it belongs to an ordinary context. A green context is a
    /// share of a device's primary context.
    pub fn green_of(&self, stream: usize) -> Outcome<Option<usize>> {
        let Some(get) = self.stream_green else { return Ok(None) };
        ask(|green| get(stream, green)).map(|green| (green != 0).then_some(green))
    }

    /// Converts a `CUgreenCtx` to the `CUcontext` that names the same context.
    pub fn context_of_green(&self, green: usize) -> Outcome<Handle> {
        let convert = self.green_context.ok_or(NOT_SUPPORTED)?;
        ask(|context| convert(context, green))
    }
}

impl Contexts for Cuda {
    #[inline]
    fn ask_current(&self) -> Outcome<Option<Handle>> {
        ask(|context| (self.get_current)(context)).map(|context| (context.0 != 0).then_some(context))
    }

    fn current_device(&self) -> Outcome<CUdevice> {
        ask(|device| (self.get_device)(device))
    }

    fn enter(&self, context: Handle) -> Outcome {
        (self.push)(context).outcome()
    }

    fn leave(&self, _: Option<Handle>) {
        let _ = ask(|context| (self.pop)(context));
    }

    fn context_of(&self, stream: usize) -> Outcome<Handle> {
        match ask(|context| (self.stream_context)(stream, context)) {
            // CUDA 12 may refuse the question for a green context's stream.
            Err(NOT_SUPPORTED) => self.context_of_green(self.green_of(stream)?.ok_or(NOT_SUPPORTED)?),
            other => other,
        }
    }

    fn context_id(&self, context: Handle) -> Option<Outcome<u64>> {
        self.get_id.map(|get| ask(|id| get(context, id)))
    }

    fn is_primary_active(&self, device: CUdevice) -> Outcome<bool> {
        ask(|active| (self.primary_state)(device, &mut 0, active)).map(|active| active != 0)
    }

    fn retain_primary(&self, device: CUdevice) -> Outcome<Handle> {
        ask(|context| (self.retain)(context, device))
    }

    fn release_primary(&self, device: CUdevice) {
        let _ = (self.release)(device);
    }

    /// Only CUDA's runtime library keeps a last error, and calls to the driver do not pass through it.
    fn clear_error(&self, _: Code) {}
}
