//! AMD's HIP runtime, from ROCm 5.2 on.

use std::ffi::{CStr, c_char};

use gpuarena_gpu_sys::{self as sys, Code, Handle, Hip, Outcome};
use once_cell::sync::OnceCell;

use super::library::{Library, load_once};
use super::runtime::{Mapping, Runtime, Vendor};
use crate::base::{Error, PageMode, Result, Status};

/// `hipMemcpyDefault`: the pointers tell the direction.
const MEMCPY_DEFAULT: i32 = 4;
const ROCM_6: i32 = 60_000_000;
pub(super) const ROCM_6_2: i32 = 60_200_000;
const NAMES: [&CStr; 5] = [
    c"libamdhip64.so.7",
    c"libamdhip64.so.6",
    c"libamdhip64.so.5",
    c"libamdhip64.so",
    c"/opt/rocm/lib/libamdhip64.so",
];

pub(in crate::driver) fn is_loaded() -> bool {
    NAMES.into_iter().any(Library::is_loaded)
}

/// A failure is not remembered, so the next call tries again.
pub(in crate::driver) fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceCell<Runtime> = OnceCell::new();
    load_once(&RUNTIME, || {
        let library = Library::open(&NAMES, "hip").map_err(|why| {
            Error::new(
                Status::NoDriver,
                format!("no HIP runtime was found ({why}); install ROCm 5.2 or later"),
            )
        })?;
        Runtime::start(&library, Box::new(library.load(Hip::load)?))
    })
}

impl Vendor for Hip {
    fn backend(&self) -> &'static str {
        "hip"
    }

    fn describe(&self, code: Code) -> *const c_char {
        (self.error_text)(code)
    }

    /// HIP's virtual memory calls have lost writes and leaked pages in released versions, so they are used only
    /// on request.
    fn mapping(&self, version: i32, mode: PageMode) -> Mapping {
        if version >= ROCM_6 && mode == PageMode::Virtual { Mapping::PageByPage } else { Mapping::Nothing }
    }

    fn shares_user_objects(&self, version: i32) -> bool {
        version >= ROCM_6_2
    }

    /// HIP forbids calls in a host function too, but does not refuse them.
    fn refuses_this_thread(&self) -> bool {
        false
    }

    fn current_is_green(&self, _: &Runtime) -> Outcome<bool> {
        Ok(false)
    }

    fn open_peer(&self, owner: Handle) -> Outcome {
        (self.enable_peer)(owner.0 as i32, 0).outcome()
    }

    unsafe fn copy(&self, to: usize, from: usize, size: usize, stream: usize) -> Code {
        // SAFETY: the caller's promise.
        unsafe { (self.copy)(to, from, size, MEMCPY_DEFAULT, stream) }
    }

    fn buffer_id(&self, _: usize) -> Outcome<u64> {
        Err(sys::NOT_SUPPORTED)
    }
}
