//! A loaded and initialised GPU library.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char};
use std::sync::Arc;

use gpuarena_gpu_sys::{
    self as sys, Code, Common, Contexts, Handle, Outcome, UserObjects, VirtualMemory, ask,
};
use parking_lot::Mutex;

use super::library::Library;
use crate::base::{Error, PageMode, Result, Status};
use crate::driver::gone::GraphLife;
use crate::driver::in_host_function;

/// An event, and where it was recorded.
pub(super) struct Record {
    pub event: usize,
    /// Zero if it was recorded on the legacy stream, or for a whole context.
    pub stream: usize,
    thread: libc::pthread_t,
}

impl Record {
    pub fn new(event: usize, stream: usize) -> Self {
        Self { event, stream, thread: this_thread() }
    }

    pub fn is_by_this_thread(&self) -> bool {
        self.thread == this_thread()
    }
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() }
}

/// How a vendor's library waits for work. A context must be current, and except in `make_stream_wait` the capture mode
/// must be relaxed.
pub(super) trait Waits {
    fn event_flags(&self) -> u32;
    /// Fails with `NOT_READY` until the event is complete.
    fn query_event(&self, event: usize) -> Outcome;
    fn wait_for_event(&self, event: usize) -> Outcome;
    /// Makes later work on `stream` wait for the event.
    fn make_stream_wait(&self, runtime: &Runtime, stream: usize, record: &Record) -> Outcome;
    fn wait_for_context(&self, runtime: &Runtime) -> Outcome;
    fn context_waits_spoil_captures(&self) -> bool;
}

/// The operations in which the vendors differ by more than a name. On HIP each device counts as one context.
pub(super) trait Vendor: Contexts + Waits + Send + Sync {
    fn backend(&self) -> &'static str;
    fn describe(&self, code: Code) -> *const c_char;
    /// Returns which pages this version of the library can map.
    fn mapping(&self, version: i32, mode: PageMode) -> Mapping;
    /// Whether, in this version, an executable graph and its launches keep the user objects of their graph alive.
    fn shares_user_objects(&self, version: i32) -> bool;

    /// Whether the library refuses this thread's calls, as CUDA does in a host function.
    fn refuses_this_thread(&self) -> bool;
    /// Whether the current context is a green one, which is a share of its device's primary context.
    fn current_is_green(&self, runtime: &Runtime) -> Outcome<bool>;
    /// Lets the current context reach the plain allocations of `owner`.
    fn open_peer(&self, owner: Handle) -> Outcome;
    /// Queues a copy in any direction.
    ///
    /// # Safety
    /// As for `Driver::copy`.
    unsafe fn copy(&self, to: usize, from: usize, size: usize, stream: usize) -> Code;
    /// Returns a number that no other allocation ever has, or zero if there is no allocation at `address`.
    fn buffer_id(&self, address: usize) -> Outcome<u64>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mapping {
    Nothing,
    /// Device pages only, and each call may cover only one page.
    PageByPage,
    DevicePages,
    DeviceAndHostPages,
}

pub(in crate::driver) struct Runtime {
    pub(super) vendor: Box<dyn Vendor>,
    pub(super) api: Common,
    pub(super) user_objects: Option<UserObjects>,
    pub(super) virtual_memory: Option<VirtualMemory>,
    pub(super) sharing: Option<sys::Sharing>,
    /// The graphs of the last captures that were watched, by the capture's id.
    pub(super) recent_graphs: Mutex<VecDeque<(u64, Arc<GraphLife>)>>,
    pub(super) version: i32,
    pub(in crate::driver) device_count: i32,
}

impl Runtime {
    pub(super) fn start(library: &Library, vendor: Box<dyn Vendor>) -> Result<Self> {
        let mut runtime = Self {
            vendor,
            api: library.load(Common::load)?,
            user_objects: None,
            virtual_memory: library.load(VirtualMemory::load).ok(),
            sharing: library.load(sys::Sharing::load).ok(),
            recent_graphs: Mutex::default(),
            version: 0,
            device_count: 0,
        };
        let started =
            (runtime.api.init)(0).outcome().and_then(|()| ask(|count| (runtime.api.device_count)(count)));
        runtime.device_count = match started {
            Ok(count @ 1..) => count,
            Ok(_) => return Err(runtime.start_error(sys::NO_DEVICE)),
            Err(code) => return Err(runtime.start_error(code)),
        };
        runtime.version = runtime.check("tell its version", ask(|version| (runtime.api.version)(version)))?;
        if runtime.vendor.shares_user_objects(runtime.version) {
            runtime.user_objects = library.load(UserObjects::load).ok();
        }
        Ok(runtime)
    }

    fn start_error(&self, code: Code) -> Error {
        let (status, remedy) = match code {
            sys::NOT_PERMITTED if self.vendor.refuses_this_thread() => return in_host_function(),
            sys::NO_DEVICE | sys::INVALID_DEVICE => (
                Status::NoDevice,
                "check that a GPU is present, and that no *_VISIBLE_DEVICES variable hides it",
            ),
            _ => (
                Status::NoDriver,
                "check that the driver matches its kernel module, and is not a toolkit's stub",
            ),
        };
        Error::new(status, format!("{}; {remedy}", self.error("start", code)))
    }

    /// Returns device 0 if the thread has chosen none.
    pub(in crate::driver) fn current_device(&self) -> Result<i32> {
        match self.vendor.current_device() {
            Err(code) if code.blames_context() => Ok(0),
            other => self.check("tell the current device", other),
        }
    }

    pub(super) fn require_device(&self, ordinal: i32) -> Result<()> {
        if (0..self.device_count).contains(&ordinal) {
            return Ok(());
        }
        let (backend, last) = (self.vendor.backend(), self.device_count - 1);
        Err(Error::new(
            Status::NoDevice,
            format!("there is no {backend} device {ordinal}; choose from 0 to {last}"),
        ))
    }

    /// Runs `act` with `context` current, which must be alive, and restores the caller's.
    pub(super) fn within<T>(&self, context: Handle, act: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        sys::within(&*self.vendor, context, act)
    }

    /// Discards an error that the caller can ignore, and clears it from the thread's last error.
    pub(super) fn tolerate<T>(&self, outcome: Outcome<T>) -> Option<T> {
        outcome.inspect_err(|&code| self.vendor.clear_error(code)).ok()
    }

    /// Converts a driver's error to ours. In the message, `action` follows "could not".
    pub(super) fn check<T>(&self, action: &str, outcome: Outcome<T>) -> Result<T> {
        outcome.map_err(|code| self.error(action, code))
    }

    #[cold]
    pub(super) fn error(&self, action: &str, code: Code) -> Error {
        self.vendor.clear_error(code);
        let (status, remedy) = match code {
            sys::NOT_PERMITTED if self.vendor.refuses_this_thread() => return in_host_function(),
            sys::OUT_OF_MEMORY => (Status::OutOfMemory, ""),
            sys::DEINITIALIZED => (Status::ShutDown, "; the process is exiting"),
            sys::CONTEXT_IS_DESTROYED => (Status::ContextLost, "; destroy the pool and create a new one"),
            sys::INVALID_HANDLE => (Status::InvalidArgument, "; pass a stream that exists"),
            sys::NOT_SUPPORTED => (Status::Unsupported, ""),
            code if code.blames_capture() => (Status::Capturing, "; end the graph capture first"),
            _ => (Status::Driver, ""),
        };
        // SAFETY: the vendor gives NULL or a static C string.
        let text = unsafe { self.vendor.describe(code).as_ref().map(|text| CStr::from_ptr(text)) };
        let (backend, text) = (self.vendor.backend(), text.unwrap_or(c"unknown error").to_string_lossy());
        Error::new(
            status,
            format!("the {backend} driver could not {action}: {text} (error {}){remedy}", code.0),
        )
    }
}
