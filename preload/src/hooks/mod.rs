//! The driver's functions that the preload replaces. Each has a row in one of two tables, from which a macro makes
//! the exported function.
//!
//! The preload cannot be linked into a test, so the tests of `gpu-sys` include the two tables to compare each
//! signature with CUDA's headers. The tables must therefore get all their names from this module.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use gpuarena_gpu_sys::{
    AccessDescriptor, CUipcMemHandle, Code, Copy2D, Copy3D, Handle, MemPoolProperties, NOT_PERMITTED,
    SUCCESS, Stream, Word,
};

use crate::captures::Kind::{Graph, Graphics};
use crate::cuda::outside_host_functions;
use crate::pool::Memory;
use crate::{
    captures, copies, frees, ipc, lifecycle, loader, memory, mempool_stats, mempools, nesting, peers,
    primaries, queries, shortage, stream_ordered, streams,
};

pub struct Hook {
    pub name: &'static CStr,
    /// The CUDA version from which `cuGetProcAddress` returns this form of the function.
    pub since: c_int,
    pub ours: fn() -> *mut c_void,
    real: AtomicPtr<c_void>,
    is_missing: AtomicBool,
}

impl Hook {
    pub const fn new(name_with_nul: &'static str, since: c_int, ours: fn() -> *mut c_void) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else { panic!("no NUL") };
        Self { name, since, ours, real: AtomicPtr::new(null_mut()), is_missing: AtomicBool::new(false) }
    }

    /// Returns the function that this hook replaces, or null if the driver is not loaded or is too old to have it.
    pub fn real(&self) -> *mut c_void {
        loader::cached(&self.real, || {
            if loader::driver().is_null() || self.is_missing.load(Relaxed) {
                return null_mut();
            }
            let function = loader::driver_function(self.name);
            self.is_missing.store(function.is_null(), Relaxed);
            function
        })
    }
}

/// Declares a table of hooks. A row is `[name @ since, ...] (arguments) => body`, where the names share a signature.
///
/// In a body, `$real` calls the driver with the program's own arguments, and unsafe calls may assume that the program
/// has kept the function's contract. `$enter` is the function of `nesting` that runs the bodies.
macro_rules! hooks {
    ($enter:ident, $real:ident; $([$($name:ident @ $since:literal),+] $arguments:tt => $body:expr;)*) => {
        $($($crate::hooks::hooks!(@one $name $since $enter $real $arguments $body);)+)*

        pub static TABLE: &[&$crate::hooks::Hook] = &[$($(&$name::HOOK,)+)*];
    };
    (@one $name:ident $since:literal $enter:ident $real:ident ($($argument:ident: $type:ty),*) $body:expr) => {
        #[allow(non_snake_case)]
        mod $name {
            use $crate::hooks::Hook;
            pub static HOOK: Hook = Hook::new(concat!(stringify!($name), "\0"), $since, || super::$name as _);
        }

        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            type Function = unsafe extern "C" fn($($type),*) -> Code;
            // SAFETY: a test compares the signature with that of cuda.h, and the arguments are the program's own.
            let $real = || unsafe {
                let function = std::mem::transmute::<*mut c_void, Option<Function>>($name::HOOK.real());
                function.map_or(gpuarena_gpu_sys::NOT_FOUND, |function| function($($argument),*))
            };
            $crate::nesting::$enter($real, || $body)
        }
    };
}
pub(crate) use hooks;

/// Declares hooks that only repeat their call when it runs out of memory. Tools that trace launches allocate and free
/// from inside these calls, so such nested calls count as the program's.
macro_rules! retried {
    ($($names:tt $arguments:tt;)*) => {
        hooks! {
            unless_nested, real;
            $($names $arguments => shortage::retry(|| nesting::leave_during(real));)*
        }
    };
}

/// Runs `work` if the driver's call succeeded, and returns the driver's result.
fn after(code: Code, work: impl FnOnce()) -> Code {
    Code::of(code.outcome().map(|()| work()))
}

mod handled;
mod retried;

pub fn all() -> impl Iterator<Item = &'static Hook> {
    handled::TABLE.iter().chain(retried::TABLE).copied()
}
