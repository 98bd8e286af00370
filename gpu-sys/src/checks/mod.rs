//! Checks our declarations, and the preload's hooks, against cudarc and the vendors' headers.
//!
//! Compiling these tests compares each CUDA function with cudarc's: the number of arguments, and the size of each.
//! `headers` also compares what the pointers point at, and covers HIP, the hooks and the functions that cudarc lacks.

use std::ffi::{c_char, c_void};

use crate::{
    AccessDescriptor, CUipcMemHandle, Code, Copy2D, Copy3D, Destructor, Handle, MemPoolProperties, Names,
    PageProperties, Stream, Word,
};

/// Fails to compile unless cudarc's function takes arguments of these sizes. Nothing is called.
macro_rules! compare_with_cudarc {
    // HIP's own functions, and the old forms that cudarc omits for CUDA 13. The headers cover these.
    (_ $_:tt) => {};
    (cuGetProcAddress $_:tt) => {};
    (cuStreamGetCaptureInfo_v2 $_:tt) => {};
    (cuStreamUpdateCaptureDependencies $_:tt) => {};
    ($name:ident ($($argument:ty),*)) => {
        #[allow(integer_to_ptr_transmutes, clippy::missing_transmute_annotations, clippy::useless_transmute)]
        // SAFETY: the closure is never called.
        let _ = || unsafe { cudarc::driver::sys::$name($(std::mem::transmute($crate::checks::any::<$argument>())),*) };
    };
}

/// Makes the `Signature` of functions that share one, and compares the first of them with cudarc.
macro_rules! signature {
    ([$first:tt $(, $other:tt)*] ($($argument:ty),*) -> $result:ty) => {{
        use $crate::checks::{Shape, Signature};
        compare_with_cudarc!($first($($argument),*));
        let names = &[stringify!($first) $(, stringify!($other))*];
        Signature { names, shapes: &[<$result>::CODE, $(<$argument>::CODE),*] }
    }};
}

mod headers;
mod hooks;

pub fn any<T>() -> T {
    unreachable!()
}

pub struct Signature {
    pub names: Names,
    /// The result, then the arguments.
    pub shapes: &'static [usize],
}

/// What the calling convention sees of a type: its size, or `POINTER` plus the size of what it points at. A handle, or
/// a pointer to something without a size, has the size of a word. Zero matches any argument of 64 bits.
pub trait Shape {
    const CODE: usize;
}

const POINTER: usize = 1000;

macro_rules! shapes {
    ($($type:ty),* => $code:expr) => { $(impl Shape for $type { const CODE: usize = $code; })* };
}
shapes!(i8, u8, i32, u32, u64, usize, Code, Handle, Stream, Destructor, CUipcMemHandle => size_of::<Self>());
shapes!(*const c_void, *mut c_void => size_of::<Self>());
shapes!(*const c_char => POINTER + 1);
shapes!(*const i32 => POINTER + size_of::<i32>());
shapes!(*const *mut c_void => POINTER + size_of::<usize>());
shapes!(*const AccessDescriptor => POINTER + size_of::<AccessDescriptor>());
shapes!(*const Copy2D => POINTER + size_of::<Copy2D>());
shapes!(*const Copy3D => POINTER + size_of::<Copy3D>());
shapes!(*const MemPoolProperties => POINTER + size_of::<MemPoolProperties>());
shapes!(&PageProperties => POINTER + size_of::<PageProperties>());
shapes!(Word => 0);

impl<T> Shape for &mut T {
    const CODE: usize = POINTER + size_of::<T>();
}

impl<T: Shape> Shape for *mut T {
    const CODE: usize = POINTER + size_of::<T>();
}

impl From<Code> for i64 {
    fn from(code: Code) -> Self {
        code.0.into()
    }
}
