//! The `cuda` and `hip` backends: one `Driver` over whichever vendor's library is loaded.

mod captures;
mod context;
pub(super) mod cuda;
mod fences;
pub(super) mod hip;
mod hip_waits;
mod library;
mod lookup;
mod mapping;
mod mpi;
mod reach;
mod runtime;
mod sharing;
mod ucx;
mod waiter;

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpuarena_gpu_sys::{self as sys, Outcome, ask};

use self::captures::Watch;
use self::context::Retained;
use self::fences::Fence;
pub(super) use self::library::load_once;
pub use self::lookup::is_preloaded;
use self::mapping::Mapper;
use self::reach::Reach;
pub(super) use self::runtime::Runtime;
pub use self::ucx::{look_for_ucx, tell_ucx_of_free};
use super::contract::{cannot_share, foreign_stream};
use super::{
    AccessFlags, Capabilities, CaptureWatch, Device, Driver, Event, Identity, PAGE, PageHandle, Sharing,
};
use crate::base::{Address, Bytes, Error, Location, PageMode, Result, Stream};

const _: () = assert!(Stream::PER_THREAD.0 == sys::Stream::PER_THREAD.0);

pub(super) struct Gpu {
    runtime: &'static Runtime,
    device: Device,
    reach: Reach,
    mapper: Option<Mapper>,
    /// The user has not chosen `pages`, and the preload does not answer for this pool.
    advises_on_mpi: AtomicBool,
}

impl Gpu {
    pub(super) fn open(runtime: &'static Runtime, ordinal: i32, mode: PageMode) -> Result<Self> {
        runtime.require_device(ordinal)?;
        runtime.check(&format!("open device {ordinal}"), Self::bind(runtime, ordinal, mode))
    }

    fn bind(runtime: &'static Runtime, ordinal: i32, mode: PageMode) -> Outcome<Self> {
        let mut name = [0u8; 256];
        // SAFETY: `name` has room for that many bytes.
        unsafe { (runtime.api.device_name)(name.as_mut_ptr().cast(), name.len() as i32 - 1, ordinal) }
            .outcome()?;
        let mut total_bytes = ask(|bytes| (runtime.api.device_bytes)(bytes, ordinal))?;
        let reach = Reach::bind(runtime, ordinal)?;
        if total_bytes == 0 {
            // HAMi's interposer reports zero for a device for which it has no quota.
            total_bytes = reach.own.run_relaxed(|| ask(|total| (runtime.api.memory_info)(&mut 0, total)))?;
        }
        let mapper = reach.own.run_relaxed(|| Ok(Mapper::new(runtime, ordinal, mode)))?;
        let device = Device {
            backend: runtime.vendor.backend(),
            ordinal,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            total_bytes,
            capabilities: Capabilities {
                stream_ids: runtime.api.stream_id.is_some(),
                context_events: runtime.api.record_context.is_some(),
                virtual_memory: mapper.is_some(),
                host_pages: mapper.as_ref().is_some_and(Mapper::has_host_pages),
            },
        };
        Ok(Self { runtime, device, reach, mapper, advises_on_mpi: (mode == PageMode::Auto).into() })
    }

    /// Runs `act` with the pool's context current.
    fn mapping<T>(&self, act: impl FnOnce(&Mapper) -> Outcome<T>) -> Outcome<T> {
        let mapper = self.mapper.as_ref().ok_or(sys::NOT_SUPPORTED)?;
        self.reach.own.run_relaxed(|| act(mapper))
    }

    /// Like `mapping`, for a call that releases something. Pages outlive their context, so if that is lost, the call is
    /// made in the caller's context, or failing that in the primary one.
    fn releasing(&self, action: &str, act: impl Fn(&Mapper) -> Outcome) -> Result<()> {
        let outcome = match &self.mapper {
            Some(mapper) if self.is_lost() => match act(mapper) {
                Err(code) if code.blames_context() => Retained::new(self.runtime, self.device.ordinal)
                    .and_then(|primary| self.runtime.within(primary.handle, || act(mapper))),
                other => other,
            },
            _ => self.mapping(act),
        };
        self.runtime.check(action, outcome)
    }

    /// Converts the result of an allocation. Drivers report a size that is far too large as an invalid value, which
    /// becomes out of memory here.
    fn allocating<T>(&self, verb: &str, size: usize, outcome: Outcome<T>) -> Result<T> {
        outcome.map_err(|code| {
            self.runtime.vendor.clear_error(code);
            let code = if code == sys::INVALID_VALUE { sys::OUT_OF_MEMORY } else { code };
            self.runtime.error(&format!("{verb} {}", Bytes(size)), code)
        })
    }

    fn queue_and_wait(&self, action: &str, stream: Stream, queue: impl FnOnce() -> sys::Code) -> Result<()> {
        let wait = || match (self.runtime.api.wait_for_stream)(stream.0) {
            // ROCm 5.6 to 6.0 refuse this during any capture, even in relaxed mode.
            code @ sys::CAPTURE_UNSUPPORTED => {
                self.runtime.vendor.clear_error(code);
                Fence::after_stream(&self.reach, stream)?.wait(&self.reach)
            }
            code => code.outcome(),
        };
        self.runtime.check(action, self.reach.own.run_relaxed(|| queue().outcome().and_then(|()| wait())))
    }

    /// Handles a failure of `identify`. If the thread had no usable context, it asks again with ours current.
    #[cold]
    fn identify_after(&self, stream: Stream, code: sys::Code) -> Result<Identity> {
        let again = || self.reach.own.run(|| captures::identify(self.runtime, stream.0));
        let outcome = if code.blames_context() { again() } else { Err(code) };
        outcome.map_err(|code| self.stream_error(stream, code))
    }

    /// If our context is alive, an error about a value or a context means that the stream is invalid.
    #[cold]
    fn stream_error(&self, stream: Stream, code: sys::Code) -> Error {
        self.runtime.vendor.clear_error(code);
        let is_bad = (code == sys::INVALID_VALUE || code.blames_context()) && !self.is_lost();
        self.runtime
            .error(&format!("use stream {:#x}", stream.0), if is_bad { sys::INVALID_HANDLE } else { code })
    }
}

impl Driver for Gpu {
    fn device(&self) -> &Device {
        &self.device
    }

    fn free_bytes(&self) -> Result<usize> {
        let outcome = self.reach.own.run_relaxed(|| ask(|free| (self.runtime.api.memory_info)(free, &mut 0)));
        match outcome {
            // HAMi's interposer returns this once the quota is exceeded.
            Err(sys::INVALID_VALUE) => Ok(self.runtime.tolerate(outcome).unwrap_or(0)),
            _ => self.runtime.check("tell how much memory is free", outcome),
        }
    }

    /// Where the system manages a device's memory, the driver counts the page cache as used. The test creates a page,
    /// because freeing a plain allocation would wait for the GPU.
    fn has_more_than_it_says(&self, bytes: usize) -> bool {
        let has = |attribute| self.runtime.api.attribute(attribute, self.device.ordinal) != 0;
        let borrow = |mapper: &Mapper| {
            let page = mapper.create(bytes.max(1).next_multiple_of(PAGE), Location::Device)?;
            (mapper.api.release)(page).outcome()
        };
        bytes <= self.device.total_bytes
            && (has(sys::IS_INTEGRATED) || has(sys::USES_HOST_PAGE_TABLES))
            && self.runtime.tolerate(self.mapping(borrow)).is_some()
    }

    fn is_lost(&self) -> bool {
        self.reach.own.is_lost()
    }

    fn appears_lost(&self) -> bool {
        self.reach.own.appears_lost()
    }

    fn is_in_host_function(&self) -> bool {
        self.runtime.vendor.refuses_this_thread()
    }

    fn enable_peer(&self, peer: i32) -> Result<()> {
        self.reach.add_peer(peer, true)
    }

    fn admit_peer(&self, peer: i32) -> Result<()> {
        self.reach.add_peer(peer, false)
    }

    fn reserve(&self, size: usize, alignment: usize) -> Result<Address> {
        self.allocating("reserve addresses for", size, self.mapping(|mapper| mapper.reserve(size, alignment)))
            .map(Address)
    }

    unsafe fn unreserve(&self, start: Address, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let unreserve = |mapper: &Mapper| unsafe { (mapper.api.unreserve)(start.0, size) }.outcome();
        self.releasing("take back addresses", unreserve)
    }

    fn create_page(&self, size: usize, location: Location) -> Result<PageHandle> {
        if self.advises_on_mpi.load(Relaxed) && location == Location::Device {
            mpi::advise();
        }
        self.allocating("create a page of", size, self.mapping(|mapper| mapper.create(size, location)))
            .map(PageHandle)
    }

    fn release_page(&self, page: PageHandle) -> Result<()> {
        self.releasing("release a page", |mapper| (mapper.api.release)(page.0).outcome())
    }

    unsafe fn map(&self, start: Address, size: usize, page: PageHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        self.runtime.check("map a page", self.mapping(|mapper| unsafe { mapper.map(start.0, size, page.0) }))
    }

    unsafe fn unmap(&self, start: Address, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.releasing("unmap pages", |mapper| unsafe { mapper.unmap(start.0, size) })
    }

    unsafe fn set_access(&self, start: Address, size: usize, location: Location) -> Result<()> {
        let access = if location == Location::Host { AccessFlags::ALL } else { AccessFlags::default() };
        // SAFETY: the caller's promise.
        unsafe { self.set_host_access(start, size, access) }
    }

    unsafe fn set_host_access(&self, start: Address, size: usize, access: AccessFlags) -> Result<()> {
        let devices = self.reach.devices(access.reach());
        // SAFETY: the caller's promise.
        let opened = self.mapping(|mapper| unsafe { mapper.set_access(start.0, size, access.cpu, devices) });
        self.runtime.check("open pages", opened)
    }

    fn allocate_slab(&self, size: usize, location: Location) -> Result<Address> {
        let api = &self.runtime.api;
        let allocate = |start: &mut usize| match location {
            Location::Device => (api.allocate)(start, size),
            Location::Host => (api.allocate_pinned)(start, size, sys::PORTABLE | sys::MAPPED),
        };
        let verb = if location == Location::Host { "pin" } else { "allocate" };
        self.allocating(verb, size, self.reach.own.run_relaxed(|| ask(allocate))).map(Address)
    }

    unsafe fn free_slab(&self, start: Address, _: usize, location: Location) -> Result<()> {
        // The driver freed the slab with its context, and its address may be someone else's by now.
        if self.is_lost() {
            return Ok(());
        }
        let free =
            if location == Location::Host { self.runtime.api.free_pinned } else { self.runtime.api.free };
        // SAFETY: the caller's promise.
        self.runtime.check("free a slab", self.reach.own.run_relaxed(|| unsafe { free(start.0) }.outcome()))
    }

    fn sharing(&self) -> Result<&dyn Sharing> {
        if self.runtime.sharing.is_some() { Ok(self) } else { Err(cannot_share(&self.device)) }
    }

    fn leave_mpi_to_the_preload(&self) {
        self.advises_on_mpi.store(false, Relaxed);
    }

    fn create_stream(&self) -> Result<Stream> {
        self.runtime
            .check("create a stream", self.reach.own.run(|| self.reach.own.create_stream()))
            .map(Stream)
    }

    fn destroy_stream(&self, stream: Stream) {
        self.runtime
            .tolerate(self.reach.own.run_relaxed(|| (self.runtime.api.destroy_stream)(stream.0).outcome()));
    }

    unsafe fn fill(&self, start: Address, size: usize, byte: u8, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        let queue = || unsafe { (self.runtime.api.fill)(start.0, byte, size, stream.0) };
        self.queue_and_wait("fill memory", stream, queue)
    }

    unsafe fn read(&self, start: Address, into: &mut [u8], stream: Stream) -> Result<()> {
        let (to, size) = (into.as_mut_ptr() as usize, into.len());
        // SAFETY: the caller's promise, and `into` stays borrowed during the wait for the copy.
        let queue = || unsafe { self.runtime.vendor.copy(to, start.0, size, stream.0) };
        self.queue_and_wait("read memory", stream, queue)
    }

    unsafe fn copy(&self, to: Address, from: Address, size: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        let queue = || unsafe { self.runtime.vendor.copy(to.0, from.0, size, stream.0) }.outcome();
        self.runtime.check("copy memory", self.reach.own.run_relaxed(queue))
    }

    fn drain(&self, stream: Stream) -> Result<()> {
        self.queue_and_wait("wait for a stream", stream, || sys::SUCCESS)
    }

    fn identify(&self, stream: Stream) -> Result<Identity> {
        captures::identify(self.runtime, stream.0).or_else(|code| self.identify_after(stream, code))
    }

    fn adopt(&self, stream: Stream) -> Result<()> {
        let context = self.reach.context_of(stream).map_err(|code| self.stream_error(stream, code))?;
        if !self.reach.devices(Location::Device).contains(&context.device) {
            return Err(foreign_stream(context.device, self.device.ordinal));
        }
        Ok(())
    }

    fn is_other_context_current(&self) -> bool {
        self.runtime.vendor.current().is_some_and(|current| current != self.reach.own.handle)
    }

    fn adopt_current_context(&self) {
        self.reach.learn_current();
    }

    fn watch_capture(&self, stream: Stream) -> Result<Box<dyn CaptureWatch>> {
        let context = match self.reach.context_of(stream) {
            // The driver refuses the query for a spoilt capture. That will never be a graph, so any context will do.
            Err(sys::CAPTURE_INVALIDATED) => Ok(self.reach.own.clone()),
            other => other,
        };
        let watch = context.and_then(|context| {
            let is_foreign = !Arc::ptr_eq(&context, &self.reach.own);
            Watch::new(context, is_foreign, stream.0)
        });
        Ok(Box::new(self.runtime.check("follow a capture", watch)?))
    }

    fn is_legacy_stream_idle(&self) -> Result<bool> {
        self.runtime.check("query the default stream", fences::is_legacy_stream_idle(&self.reach))
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        self.runtime.check("record an event", Fence::after_stream(&self.reach, stream)).map(Fence::into_event)
    }

    fn record_all(&self, location: Location) -> Result<Vec<Event>> {
        let fences = self.runtime.check("fence all streams", Fence::after_all(&self.reach, location))?;
        Ok(fences.into_iter().map(Fence::into_event).collect())
    }

    fn synchronize(&self, location: Location) -> Result<()> {
        self.runtime.check("wait for all streams", fences::synchronize(&self.reach, location))
    }

    fn context_calls_spoil_captures(&self) -> bool {
        self.runtime.vendor.context_waits_spoil_captures()
    }

    fn is_complete(&self, event: Event) -> Result<bool> {
        self.runtime.check("query an event", Fence::of(&event).is_complete(&self.reach))
    }

    fn wait(&self, event: Event) -> Result<()> {
        self.runtime.check("wait for an event", Fence::of(&event).wait(&self.reach))
    }

    fn stream_wait(&self, stream: Stream, event: Event) -> Result<()> {
        self.runtime.check("make a stream wait", Fence::of(&event).make_stream_wait(&self.reach, stream))
    }

    fn recycle(&self, event: Event) {
        Fence::recycle(event);
    }
}
