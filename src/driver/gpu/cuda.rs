//! NVIDIA's driver API, from CUDA 11.4 on.

use std::ffi::{CStr, c_char};

use gpuarena_gpu_sys::{self as sys, Code, Cuda, Handle, Outcome, ask};
use once_cell::sync::OnceCell;

use super::library::{Library, load_once};
use super::runtime::{Mapping, Record, Runtime, Vendor, Waits};
use crate::base::{Error, PageMode, Result, Status};

/// The name without a number may be the toolkit's stub, which exists only to be linked against.
const NAME: &CStr = c"libcuda.so.1";
const FIRST_WITH_HOST_PAGES: i32 = 12020;

/// CUDA's runtime library loads the driver only at its first call, so it counts too.
pub(in crate::driver) fn is_loaded() -> bool {
    [NAME, c"libcudart.so.13", c"libcudart.so.12", c"libcudart.so.11.0"].into_iter().any(Library::is_loaded)
}

/// A failure is not remembered, so the next call tries again.
pub(in crate::driver) fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceCell<Runtime> = OnceCell::new();
    load_once(&RUNTIME, || {
        let library = Library::open(&[NAME], "cu").map_err(|why| {
            Error::new(Status::NoDriver, format!("no CUDA driver was found ({why}); install NVIDIA's driver"))
        })?;
        Runtime::start(&library, Box::new(library.load(Cuda::load)?))
    })
}

impl Waits for Cuda {
    fn event_flags(&self) -> u32 {
        sys::DISABLE_TIMING
    }

    fn query_event(&self, event: usize) -> Outcome {
        (self.query)(event).outcome()
    }

    fn wait_for_event(&self, event: usize) -> Outcome {
        (self.wait)(event).outcome()
    }

    fn make_stream_wait(&self, runtime: &Runtime, stream: usize, record: &Record) -> Outcome {
        (runtime.api.stream_wait)(stream, record.event, 0).outcome()
    }

    fn wait_for_context(&self, runtime: &Runtime) -> Outcome {
        (runtime.api.synchronize)().outcome()
    }

    fn context_waits_spoil_captures(&self) -> bool {
        true
    }
}

impl Vendor for Cuda {
    fn backend(&self) -> &'static str {
        "cuda"
    }

    fn describe(&self, code: Code) -> *const c_char {
        let mut text = std::ptr::null();
        let _ = (self.error_text)(code, &mut text);
        text
    }

    fn mapping(&self, version: i32, _: PageMode) -> Mapping {
        if version >= FIRST_WITH_HOST_PAGES { Mapping::DeviceAndHostPages } else { Mapping::DevicePages }
    }

    fn shares_user_objects(&self, _: i32) -> bool {
        true
    }

    fn refuses_this_thread(&self) -> bool {
        self.is_in_host_function()
    }

    /// A query of the legacy stream would spoil the capture of a blocking stream, so this asks a new stream.
    fn current_is_green(&self, runtime: &Runtime) -> Outcome<bool> {
        if self.stream_green.is_none() {
            return Ok(false);
        }
        runtime.api.relaxed(|| {
            let stream = runtime.api.new_stream()?;
            let green = self.green_of(stream);
            (runtime.api.destroy_stream)(stream).outcome().and(green).map(|green| green.is_some())
        })
    }

    fn open_peer(&self, owner: Handle) -> Outcome {
        (self.enable_peer)(owner, 0).outcome()
    }

    /// Unlike `cuPointerGetAttribute`, the plural form succeeds on an address that it does not know.
    unsafe fn copy(&self, to: usize, from: usize, size: usize, stream: usize) -> Code {
        // SAFETY: the caller's promise.
        unsafe { (self.copy)(to, from, size, stream) }
    }

    fn buffer_id(&self, address: usize) -> Outcome<u64> {
        // SAFETY: both lists have one entry, and a buffer id has 64 bits.
        ask(|mut id| unsafe { (self.pointer_attributes)(1, &mut { sys::BUFFER_ID }, &mut id, address) })
    }
}
