//! The functions that CUDA's driver API and HIP share. Most differ only in name.

use std::ffi::{c_char, c_void};

use crate::constants::{NON_BLOCKING, NOT_CAPTURING, RELAXED_CAPTURE};
use crate::types::{CUmemGenericAllocationHandle as Page, *};

entries! {
    /// In these, a null stream is the legacy stream.
    struct Common {
        init [cuInit, hipInit] (u32) -> Code;
        version [cuDriverGetVersion, hipRuntimeGetVersion] (&mut i32) -> Code;
        device_count [cuDeviceGetCount, hipGetDeviceCount] (&mut i32) -> Code;
        device_name unsafe [cuDeviceGetName, hipDeviceGetName] (*mut c_char, i32, CUdevice) -> Code;
        device_bytes [cuDeviceTotalMem_v2, hipDeviceTotalMem] (&mut usize, CUdevice) -> Code;
        can_access_peer [cuDeviceCanAccessPeer, hipDeviceCanAccessPeer] (&mut i32, CUdevice, CUdevice) -> Code;
        synchronize [cuCtxSynchronize, hipDeviceSynchronize] () -> Code;

        memory_info [cuMemGetInfo_v2, hipMemGetInfo] (&mut usize, &mut usize) -> Code;
        allocate [cuMemAlloc_v2, hipMalloc] (&mut usize, usize) -> Code;
        free unsafe [cuMemFree_v2, hipFree] (usize) -> Code;
        allocate_pinned [cuMemHostAlloc, hipHostMalloc] (&mut usize, usize, u32) -> Code;
        free_pinned unsafe [cuMemFreeHost, hipHostFree] (usize) -> Code;

        create_stream [cuStreamCreate, hipStreamCreateWithFlags] (&mut usize, u32) -> Code;
        destroy_stream [cuStreamDestroy_v2, hipStreamDestroy] (usize) -> Code;
        stream_wait [cuStreamWaitEvent, hipStreamWaitEvent] (usize, usize, u32) -> Code;
        capture_status [cuStreamIsCapturing, hipStreamIsCapturing] (usize, &mut i32) -> Code;
        wait_for_stream [cuStreamSynchronize, hipStreamSynchronize] (usize) -> Code;
        fill unsafe [cuMemsetD8Async, hipMemsetD8Async] (usize, u8, usize, usize) -> Code;

        create_event [cuEventCreate, hipEventCreateWithFlags] (&mut usize, u32) -> Code;
        destroy_event [cuEventDestroy_v2, hipEventDestroy] (usize) -> Code;
        record [cuEventRecord, hipEventRecord] (usize, usize) -> Code;
    } optional {
        stream_id [cuStreamGetId, hipStreamGetId] (usize, &mut u64) -> Code;
        record_context [cuCtxRecordEvent] (Handle, usize) -> Code;
        // HIP's version is not used: on the legacy stream it makes later work on blocking streams wait.
        query_stream [cuStreamQuery] (usize) -> Code;
        get_attribute [cuDeviceGetAttribute] (&mut i32, i32, CUdevice) -> Code;

        exchange_capture_mode [cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode]
            (&mut i32) -> Code;
        capture_info unsafe [cuStreamGetCaptureInfo_v2, hipStreamGetCaptureInfo_v2]
            (usize, &mut i32, &mut u64, &mut usize, *mut usize, *mut usize) -> Code;
        set_dependencies unsafe [cuStreamUpdateCaptureDependencies, hipStreamUpdateCaptureDependencies]
            (usize, *mut usize, usize, u32) -> Code;
    }
}

entries! {
    /// Objects that a graph owns. The destructor of one tells when the graph is gone.
    struct UserObjects {
        create unsafe [cuUserObjectCreate, hipUserObjectCreate]
            (&mut usize, *const c_void, Destructor, u32, u32) -> Code;
        give_to_graph [cuGraphRetainUserObject, hipGraphRetainUserObject] (usize, usize, u32, u32) -> Code;
    } optional {}
}

entries! {
    struct VirtualMemory {
        granularity [cuMemGetAllocationGranularity, hipMemGetAllocationGranularity]
            (&mut usize, &PageProperties, i32) -> Code;
        reserve [cuMemAddressReserve, hipMemAddressReserve] (&mut usize, usize, usize, usize, u64) -> Code;
        unreserve unsafe [cuMemAddressFree, hipMemAddressFree] (usize, usize) -> Code;
        create [cuMemCreate, hipMemCreate] (&mut Page, usize, &PageProperties, u64) -> Code;
        release [cuMemRelease, hipMemRelease] (Page) -> Code;
        map unsafe [cuMemMap, hipMemMap] (usize, usize, usize, Page, u64) -> Code;
        unmap unsafe [cuMemUnmap, hipMemUnmap] (usize, usize) -> Code;
        set_access unsafe [cuMemSetAccess, hipMemSetAccess]
            (usize, usize, *const AccessDescriptor, usize) -> Code;
    } optional {}
}

impl Common {
    /// Runs `act` in the relaxed capture mode. In any other mode, a query, a wait, an allocation or a free would be
    /// refused while some thread is capturing, and would spoil that capture.
    pub fn relaxed<T>(&self, act: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        let Some(exchange) = self.exchange_capture_mode else { return act() };
        let mut mode = RELAXED_CAPTURE;
        exchange(&mut mode).outcome()?;
        let outcome = act();
        let _ = exchange(&mut mode);
        outcome
    }

    /// A spoilt capture counts until it is ended. For the legacy stream, this fails while a blocking stream captures.
    #[inline]
    pub fn is_capturing(&self, stream: usize) -> Outcome<bool> {
        ask(|status| (self.capture_status)(stream, status)).map(|status| status != NOT_CAPTURING)
    }

    /// Creates a non-blocking stream in the current context.
    pub fn new_stream(&self) -> Outcome<usize> {
        ask(|stream| (self.create_stream)(stream, NON_BLOCKING))
    }

    /// Returns zero if the device or the driver has no such attribute.
    pub fn attribute(&self, attribute: i32, device: CUdevice) -> i32 {
        self.get_attribute.and_then(|get| ask(|value| get(value, attribute, device)).ok()).unwrap_or(0)
    }
}
