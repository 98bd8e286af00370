//! A backend whose device memory comes from the user's own allocator.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::{AccessFlags, Capabilities, CaptureWatch, Device, Driver, Event, Identity, PageHandle, Sharing};
use crate::base::{Address, Bytes, Error, Location, Result, Status, Stream};

type Allocate = Box<dyn Fn(usize) -> Option<Address> + Send + Sync>;
type Free = Box<dyn Fn(Address, usize) + Send + Sync>;

/// The alignment that `Driver::allocate_slab` promises.
const SLAB_ALIGNMENT: usize = 256;

/// Takes device slabs from two functions, and everything else from the backend that it wraps.
pub struct Upstream {
    inner: Arc<dyn Driver>,
    device: Device,
    allocate: Allocate,
    free: Free,
}

impl Upstream {
    /// `allocate` gives `None` when it is exhausted.
    pub fn new(inner: Arc<dyn Driver>, allocate: Allocate, free: Free) -> Self {
        let mut device = inner.device().clone();
        device.capabilities =
            Capabilities { virtual_memory: false, host_pages: false, ..device.capabilities };
        Self { inner, device, allocate, free }
    }
}

/// Methods that the wrapped backend answers unchanged.
macro_rules! forward {
    ($(unsafe $name:ident($($argument:ident: $type:ty),*);)*) => {
        $(unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
            // SAFETY: the caller's promise. The wrapped backend reaches the upstream's slabs as it does its own.
            unsafe { self.inner.$name($($argument),*) }
        })*
    };
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self, $($argument: $type),*) $(-> $result)? {
            self.inner.$name($($argument),*)
        })*
    };
}

impl Driver for Upstream {
    fn device(&self) -> &Device {
        &self.device
    }

    /// Reports all memory as free. The upstream may hold the whole device already, so only its refusal counts.
    fn free_bytes(&self) -> Result<usize> {
        Ok(self.device.total_bytes)
    }

    fn allocate_slab(&self, size: usize, location: Location) -> Result<Address> {
        if location == Location::Host {
            return self.inner.allocate_slab(size, location);
        }
        let Some(start) = (self.allocate)(size).filter(|&start| start != Address::NULL) else {
            let message = format!("the upstream allocator refused {}", Bytes(size));
            return Err(Error::new(Status::OutOfMemory, message));
        };
        if !start.is_aligned(SLAB_ALIGNMENT) {
            (self.free)(start, size);
            let message =
                format!("the upstream allocator returned {start}; it must align to {SLAB_ALIGNMENT} bytes");
            return Err(Error::new(Status::InvalidArgument, message));
        }
        Ok(start)
    }

    unsafe fn free_slab(&self, start: Address, size: usize, location: Location) -> Result<()> {
        if location == Location::Host {
            // SAFETY: the caller's promise, and pinned slabs come from the wrapped backend.
            return unsafe { self.inner.free_slab(start, size, location) };
        }
        (self.free)(start, size);
        Ok(())
    }

    forward! {
        unsafe unreserve(start: Address, size: usize);
        unsafe map(start: Address, size: usize, page: PageHandle);
        unsafe unmap(start: Address, size: usize);
        unsafe set_access(start: Address, size: usize, location: Location);
        unsafe set_host_access(start: Address, size: usize, access: AccessFlags);
        unsafe copy(to: Address, from: Address, size: usize, stream: Stream);
        unsafe fill(start: Address, size: usize, byte: u8, stream: Stream);
        unsafe read(start: Address, into: &mut [u8], stream: Stream);
    }

    forward! {
        is_lost() -> bool;
        appears_lost() -> bool;
        is_in_host_function() -> bool;
        is_legacy_stream_idle() -> Result<bool>;
        works_unaided() -> bool;
        let_run(event: Event);
        enable_peer(peer: i32) -> Result<()>;
        admit_peer(peer: i32) -> Result<()>;
        context_calls_spoil_captures() -> bool;
        reserve(size: usize, alignment: usize) -> Result<Address>;
        create_page(size: usize, location: Location) -> Result<PageHandle>;
        release_page(page: PageHandle) -> Result<()>;
        sharing() -> Result<&dyn Sharing>;
        free_host_bytes() -> Option<usize>;
        drain(stream: Stream) -> Result<()>;
        pinning() -> &AtomicUsize;
        create_stream() -> Result<Stream>;
        destroy_stream(stream: Stream);
        identify(stream: Stream) -> Result<Identity>;
        adopt(stream: Stream) -> Result<()>;
        adopt_current_context();
        is_other_context_current() -> bool;
        watch_capture(stream: Stream) -> Result<Box<dyn CaptureWatch>>;
        record(stream: Stream) -> Result<Event>;
        record_all(location: Location) -> Result<Vec<Event>>;
        synchronize(location: Location) -> Result<()>;
        is_complete(event: Event) -> Result<bool>;
        wait(event: Event) -> Result<()>;
        stream_wait(stream: Stream, event: Event) -> Result<()>;
        recycle(event: Event);
    }
}
