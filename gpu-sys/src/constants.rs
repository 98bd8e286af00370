//! Result codes, flags and attributes. HIP gives the same values as CUDA to those that it shares.

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUmemPool_attribute::*;
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::{self as cu, CUresult};

use crate::types::Code;

/// Declares constants. A name after the value is that of a constant in a vendor's header, which a test compares with
/// it. That is HIP's name, or CUDA's where the value is a number because cudarc lacks it for old CUDA versions.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr $(, $in_header:ident)?;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub(crate) fn header_values() -> Vec<(&'static str, i64)> {
            vec![$($((stringify!($in_header), $name.into()),)?)*]
        }
    };
}

const fn code(result: CUresult) -> Code {
    Code(result as i32)
}

constants! {
    SUCCESS: Code = code(CUDA_SUCCESS), hipSuccess;
    INVALID_VALUE: Code = code(CUDA_ERROR_INVALID_VALUE), hipErrorInvalidValue;
    OUT_OF_MEMORY: Code = code(CUDA_ERROR_OUT_OF_MEMORY), hipErrorOutOfMemory;
    DEINITIALIZED: Code = code(CUDA_ERROR_DEINITIALIZED), hipErrorDeinitialized;
    NO_DEVICE: Code = code(CUDA_ERROR_NO_DEVICE), hipErrorNoDevice;
    INVALID_DEVICE: Code = code(CUDA_ERROR_INVALID_DEVICE), hipErrorInvalidDevice;
    INVALID_CONTEXT: Code = code(CUDA_ERROR_INVALID_CONTEXT), hipErrorInvalidContext;
    INVALID_HANDLE: Code = code(CUDA_ERROR_INVALID_HANDLE), hipErrorInvalidHandle;
    NOT_FOUND: Code = code(CUDA_ERROR_NOT_FOUND);
    NOT_READY: Code = code(CUDA_ERROR_NOT_READY), hipErrorNotReady;
    PEER_ALREADY_ENABLED: Code = code(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED), hipErrorPeerAccessAlreadyEnabled;
    CONTEXT_IS_DESTROYED: Code = code(CUDA_ERROR_CONTEXT_IS_DESTROYED), hipErrorContextIsDestroyed;
    NOT_PERMITTED: Code = code(CUDA_ERROR_NOT_PERMITTED);
    NOT_SUPPORTED: Code = code(CUDA_ERROR_NOT_SUPPORTED), hipErrorNotSupported;
    CAPTURE_UNSUPPORTED: Code = code(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED), hipErrorStreamCaptureUnsupported;
    CAPTURE_INVALIDATED: Code = code(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED), hipErrorStreamCaptureInvalidated;
    CAPTURE_ISOLATION: Code = code(CUDA_ERROR_STREAM_CAPTURE_ISOLATION), hipErrorStreamCaptureIsolation;
    CAPTURE_IMPLICIT: Code = code(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT), hipErrorStreamCaptureImplicit;
    UNKNOWN: Code = code(CUDA_ERROR_UNKNOWN);
    CONTAINED: Code = Code(226), CUDA_ERROR_CONTAINED;
    TENSOR_MEMORY_LEAK: Code = Code(721), CUDA_ERROR_TENSOR_MEMORY_LEAK;
    MPS_CLIENT_TERMINATED: Code = Code(810), CUDA_ERROR_MPS_CLIENT_TERMINATED;

    // Captures and graphs.
    NOT_CAPTURING: i32 = cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as _, hipStreamCaptureStatusNone;
    CAPTURING: i32 = cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as _, hipStreamCaptureStatusActive;
    RELAXED_CAPTURE: i32 = cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as _, hipStreamCaptureModeRelaxed;
    SET_DEPENDENCIES: u32 = cu::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as _,
        hipStreamSetCaptureDependencies;
    NO_DESTRUCTOR_SYNC: u32 = cu::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as _,
        hipUserObjectNoDestructorSync;
    MOVE_REFERENCE: u32 = cu::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as _, hipGraphUserObjectMove;

    // Flags for streams, events, pinned memory and `cuGetProcAddress`.
    NON_BLOCKING: u32 = cu::CUstream_flags::CU_STREAM_NON_BLOCKING as _, hipStreamNonBlocking;
    DISABLE_TIMING: u32 = cu::CUevent_flags::CU_EVENT_DISABLE_TIMING as _;
    PORTABLE: u32 = cu::CU_MEMHOSTALLOC_PORTABLE, hipHostMallocPortable;
    MAPPED: u32 = cu::CU_MEMHOSTALLOC_DEVICEMAP, hipHostMallocMapped;
    PER_THREAD_DEFAULT_STREAM: u64 = cu::CUdriverProcAddress_flags::CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM as _;

    // Virtual memory.
    PINNED: i32 = cu::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as _, hipMemAllocationTypePinned;
    ON_DEVICE: i32 = cu::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as _, hipMemLocationTypeDevice;
    ON_NUMA_NODE: i32 = 3, CU_MEM_LOCATION_TYPE_HOST_NUMA;
    READ_WRITE: i32 = cu::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as _, hipMemAccessFlagsProtReadWrite;
    MINIMUM_GRANULARITY: i32 = cu::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as _,
        hipMemAllocationGranularityMinimum;
    FILE_DESCRIPTOR: i32 = cu::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR.0 as _;
    LAZY_PEER_ACCESS: u32 = cu::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as _;

    // Device attributes.
    MAX_PITCH: i32 = CU_DEVICE_ATTRIBUTE_MAX_PITCH as _;
    TEXTURE_ALIGNMENT: i32 = CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT as _;
    DECOMPRESSION_ALGORITHMS: i32 = 136, CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK;
    IS_INTEGRATED: i32 = CU_DEVICE_ATTRIBUTE_INTEGRATED as _;
    USES_HOST_PAGE_TABLES: i32 = CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES as _;
    HAS_VIRTUAL_MEMORY: i32 = CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED as _;
    HAS_FILE_DESCRIPTORS: i32 = CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as _;
    HAS_RDMA: i32 = CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED as _;
    NEAREST_NUMA_NODE: i32 = 134, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID;

    // Pointer attributes.
    OWNING_CONTEXT: i32 = CU_POINTER_ATTRIBUTE_CONTEXT as _;
    BUFFER_ID: i32 = CU_POINTER_ATTRIBUTE_BUFFER_ID as _;
    IS_LEGACY_IPC_CAPABLE: i32 = CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE as _;
    RANGE_START: i32 = CU_POINTER_ATTRIBUTE_RANGE_START_ADDR as _;
    RANGE_SIZE: i32 = CU_POINTER_ATTRIBUTE_RANGE_SIZE as _;
    MEMORY_TYPE: i32 = CU_POINTER_ATTRIBUTE_MEMORY_TYPE as _;
    DEVICE_ORDINAL: i32 = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL as _;
    IS_MANAGED: i32 = CU_POINTER_ATTRIBUTE_IS_MANAGED as _;
    OWNING_MEMPOOL: i32 = CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE as _;
    SYNC_MEMOPS: i32 = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS as _;
    CONTEXT_SYNC_MEMOPS: u32 = 0x80, CU_CTX_SYNC_MEMOPS;
    CONTEXT_MAPS_HOST: u32 = 0x08, CU_CTX_MAP_HOST;

    // Memory types.
    DEVICE_MEMORY: i32 = cu::CUmemorytype::CU_MEMORYTYPE_DEVICE as _;
    UNIFIED_MEMORY: i32 = cu::CUmemorytype::CU_MEMORYTYPE_UNIFIED as _;

    // Attributes of the driver's memory pools.
    RELEASE_THRESHOLD: i32 = CU_MEMPOOL_ATTR_RELEASE_THRESHOLD as _;
    RESERVED_NOW: i32 = CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT as _;
    RESERVED_PEAK: i32 = CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as _;
    USED_NOW: i32 = CU_MEMPOOL_ATTR_USED_MEM_CURRENT as _;
    USED_PEAK: i32 = CU_MEMPOOL_ATTR_USED_MEM_HIGH as _;
    FOR_DECOMPRESSION: u16 = 2, CU_MEM_POOL_CREATE_USAGE_HW_DECOMPRESS;
}

/// The errors after which, according to cuda.h, a context cannot be used again.
const FAULTS: [Code; 15] = [
    code(CUDA_ERROR_ECC_UNCORRECTABLE),
    code(CUDA_ERROR_NVLINK_UNCORRECTABLE),
    CONTAINED,
    code(CUDA_ERROR_ILLEGAL_ADDRESS),
    code(CUDA_ERROR_LAUNCH_TIMEOUT),
    code(CUDA_ERROR_ASSERT),
    code(CUDA_ERROR_HARDWARE_STACK_ERROR),
    code(CUDA_ERROR_ILLEGAL_INSTRUCTION),
    code(CUDA_ERROR_MISALIGNED_ADDRESS),
    code(CUDA_ERROR_INVALID_ADDRESS_SPACE),
    code(CUDA_ERROR_INVALID_PC),
    code(CUDA_ERROR_LAUNCH_FAILED),
    TENSOR_MEMORY_LEAK,
    MPS_CLIENT_TERMINATED,
    code(CUDA_ERROR_EXTERNAL_DEVICE),
];

impl Code {
    /// The call failed because the thread has no usable context.
    pub fn blames_context(self) -> bool {
        self == INVALID_CONTEXT || self == CONTEXT_IS_DESTROYED
    }

    /// The call failed because a graph capture is open.
    pub fn blames_capture(self) -> bool {
        matches!(self, CAPTURE_UNSUPPORTED | CAPTURE_INVALIDATED | CAPTURE_ISOLATION | CAPTURE_IMPLICIT)
    }

    /// This CUDA error proves that its context will run no more work: the driver or the context is gone, or the context
    /// has faulted. After any other error, its work may still be running.
    pub fn is_fatal(self) -> bool {
        let is_driver_gone = self == code(CUDA_ERROR_NOT_INITIALIZED) || self == DEINITIALIZED;
        is_driver_gone || self.blames_context() || FAULTS.contains(&self)
    }
}
