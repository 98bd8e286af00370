//! The types that cross the driver's ABI. CUDA and HIP lay them out alike.

use std::ffi::c_void;

pub use cudarc::driver::sys::{CUdevice, CUipcMemHandle, CUmemGenericAllocationHandle};

use crate::constants::SUCCESS;

/// A `CUresult` or a `hipError_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Code(pub i32);

/// The result of a driver call.
pub type Outcome<T = ()> = Result<T, Code>;

impl Code {
    #[inline]
    pub fn outcome(self) -> Outcome {
        if self == SUCCESS { Ok(()) } else { Err(self) }
    }

    #[inline]
    pub fn of(outcome: Outcome) -> Self {
        outcome.err().unwrap_or(SUCCESS)
    }
}

/// Calls a function that writes its answer through a pointer, and returns that answer.
#[inline]
pub fn ask<T: Default>(call: impl FnOnce(&mut T) -> Code) -> Outcome<T> {
    let mut answer = T::default();
    call(&mut answer).outcome().map(|()| answer)
}

/// A `CUcontext`, or on HIP a device's ordinal. The driver may reuse a handle once its context has ended.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Handle(pub usize);

/// A `CUstream` or a `hipStream_t`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream(pub usize);

impl Stream {
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    /// Replaces the null handle with `default`, the stream that null means to the function that was called.
    pub fn or(self, default: Self) -> Self {
        if self.0 == 0 { default } else { self }
    }
}

/// A pointer or a 64-bit number that is passed on to the driver unread.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Word(usize);

/// A `CUmemLocation`. Unlike cudarc's, this and the next two hold integers, and do not vary with the CUDA version.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MemoryLocation {
    pub kind: i32,
    pub id: i32,
}

/// A `CUmemAllocationProp`. ROCm 5.2 lays this out differently, so virtual memory is never used before ROCm 6.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct PageProperties {
    pub kind: i32,
    pub handle_types: i32,
    pub place: MemoryLocation,
    pub windows_only: usize,
    pub compression: u8,
    pub rdma: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub struct AccessDescriptor {
    pub place: MemoryLocation,
    pub flags: i32,
}

/// A `CUmemPoolProps`. The fields after `windows_only` are zero in a program that is too old to know them.
#[repr(C)]
pub struct MemPoolProperties {
    pub kind: i32,
    pub handle_types: i32,
    pub place: MemoryLocation,
    pub windows_only: usize,
    pub max_size: usize,
    pub usage: u16,
    pub reserved: [u8; 54],
}

/// A `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2D {
    pub from: End2D,
    pub to: End2D,
    pub width: usize,
    pub height: usize,
}

/// The source or the destination of a `Copy2D`.
#[repr(C)]
pub struct End2D {
    pub x: usize,
    pub y: usize,
    pub memory_type: i32,
    pub host: usize,
    pub device: usize,
    pub array: usize,
    pub pitch: usize,
}

/// A `CUDA_MEMCPY3D_PEER`, or with null contexts a `CUDA_MEMCPY3D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy3D {
    pub from: End3D,
    pub to: End3D,
    pub width: usize,
    pub height: usize,
    pub depth: usize,
}

/// The source or the destination of a `Copy3D`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct End3D {
    pub x: usize,
    pub y: usize,
    pub z: usize,
    pub level: usize,
    pub memory_type: i32,
    pub host: usize,
    pub device: usize,
    pub array: usize,
    pub context: Handle,
    pub pitch: usize,
    pub height: usize,
}

/// The destructor of a graph's user object.
pub type Destructor = extern "C" fn(*const c_void);
