//! CUDA's functions for sharing memory between processes.

use std::ffi::c_void;

use crate::types::{CUipcMemHandle, CUmemGenericAllocationHandle as Page, Code};

entries! {
    /// A page travels as a file descriptor, and a plain allocation as a `CUipcMemHandle`.
    struct Sharing {
        export_page unsafe [cuMemExportToShareableHandle] (*mut c_void, Page, i32, u64) -> Code;
        import_page [cuMemImportFromShareableHandle] (&mut Page, usize, i32) -> Code;
        address_range [cuMemGetAddressRange_v2] (&mut usize, &mut usize, usize) -> Code;
        export_allocation [cuIpcGetMemHandle] (&mut CUipcMemHandle, usize) -> Code;
        open_allocation [cuIpcOpenMemHandle_v2] (&mut usize, CUipcMemHandle, u32) -> Code;
        close_allocation unsafe [cuIpcCloseMemHandle] (usize) -> Code;
    } optional {}
}
