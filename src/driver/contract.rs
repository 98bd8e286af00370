//! What the allocator asks of a backend.

use std::sync::atomic::AtomicUsize;

use super::{GoneList, Sharing};
use crate::base::{Address, Error, Location, MIB, Result, Status, Stream};

/// The unit of mapping. A backend that cannot map in this unit reports no virtual memory.
pub const PAGE: usize = 2 * MIB;

/// What a backend can do. Nothing above `driver` asks which backend it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// `identify` tells a new stream from a destroyed one that had the same handle.
    pub stream_ids: bool,
    /// `record_all` is cheap. Without this it starts a thread for each context, and may take milliseconds.
    pub context_events: bool,
    /// Device pages can be mapped into reserved addresses.
    pub virtual_memory: bool,
    /// So can host-located pages.
    pub host_pages: bool,
}

impl Capabilities {
    pub const ALL: Self =
        Self { stream_ids: true, context_events: true, virtual_memory: true, host_pages: true };
}

/// Who may use host pages besides this device and its peers. Each has page tables, which take time to fill.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AccessFlags {
    pub cpu: bool,
    pub all_devices: bool,
}

impl AccessFlags {
    pub const ALL: Self = Self { cpu: true, all_devices: true };

    /// The kind of memory that the same devices reach.
    pub(super) fn reach(self) -> Location {
        if self.all_devices { Location::Host } else { Location::Device }
    }
}

#[derive(Clone, Debug)]
pub struct Device {
    pub backend: &'static str,
    pub ordinal: i32,
    pub name: String,
    pub total_bytes: usize,
    pub capabilities: Capabilities,
}

/// Physical memory, not yet at any address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageHandle(pub u64);

/// A recorded event. Whoever receives one gives it to `recycle` once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Event(pub u64);

/// Which stream a handle means right now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// Not capturing. No other stream of the process ever has this id.
    Id(u64),
    /// Not capturing, and the backend has no stream ids.
    Anonymous,
    /// Capturing, into the capture with this id, which is never reused.
    Capturing(u64),
}

/// Follows one capture without the user's stream handle, which may be destroyed at any time.
pub trait CaptureWatch: Send + Sync {
    /// The capture has not ended yet.
    fn is_open(&self) -> bool;
    /// The graph, its copies and its executables are gone, and their launches have finished.
    fn is_gone(&self) -> bool;
    /// Has `id` added to `list` once the graph is gone. False if the graph may also go without notice, so that the
    /// caller has to keep asking `is_gone`.
    fn tell_when_gone(&self, list: &GoneList, id: u64) -> bool;
}

/// One context on one device.
///
/// Any thread may call any method, whatever context is current, and finds that context current afterwards.
/// No method spoils a capture in progress, except `record_all` and `synchronize`. Exhaustion is
/// `Status::OutOfMemory`, and nothing else is. Once the context is lost, methods that need it fail with
/// `Status::ContextLost`, while those that give something back still do what they can. In a host function
/// they fail with `Status::NotPermitted`, and change nothing.
///
/// In the safety rules, a range is *owned* if it lies in a reservation or a slab that the caller got from this driver
/// and has not returned.
pub trait Driver: Send + Sync {
    fn device(&self) -> &Device;
    /// Bytes that the device could still give to anyone.
    fn free_bytes(&self) -> Result<usize>;
    /// Where `free_bytes` leaves out memory that the system could reclaim, asks the driver for `bytes` and gives them
    /// back. True if it got them.
    fn has_more_than_it_says(&self, _bytes: usize) -> bool {
        false
    }
    /// Bytes that could still be pinned before the system has to swap, if that is known.
    fn free_host_bytes(&self) -> Option<usize> {
        crate::base::available_ram()
    }
    /// Bytes that threads are about to pin, which `free_host_bytes` does not show yet. Every driver on the same RAM
    /// gives the same counter.
    fn pinning(&self) -> &AtomicUsize {
        static PINNING: AtomicUsize = AtomicUsize::new(0);
        &PINNING
    }
    /// There is proof that the context was destroyed or reset; a failed query is none. Mapped pages outlive the
    /// context, and slabs, streams and events do not.
    fn is_lost(&self) -> bool;
    /// Like `is_lost`, for the warm path: it takes no lock in the driver for a primary CUDA context that has an id.
    /// It makes fewer checks, so it must not guard a call that passes the driver one of the context's handles.
    fn appears_lost(&self) -> bool {
        self.is_lost()
    }
    /// The calling thread is running a stream's host function, so the driver refuses its calls. Not every driver
    /// tells. It takes no lock.
    fn is_in_host_function(&self) -> bool {
        false
    }
    /// Lets `peer` reach slabs, and pages from their next `set_access` on. `record_all` then covers it.
    fn enable_peer(&self, peer: i32) -> Result<()>;
    /// The same for a program that enables the driver's peer access by itself, which then opens the slabs. This
    /// starts no context on `peer`, and the program's own call does not find its work already done.
    fn admit_peer(&self, peer: i32) -> Result<()> {
        self.enable_peer(peer)
    }

    fn reserve(&self, size: usize, alignment: usize) -> Result<Address>;
    /// Returns addresses in which nothing is mapped.
    ///
    /// # Safety
    /// The range is one reservation of this driver's, and nothing uses it afterwards.
    unsafe fn unreserve(&self, start: Address, size: usize) -> Result<()>;
    /// `size` is a multiple of `PAGE`. A page maps and unmaps only whole.
    fn create_page(&self, size: usize, location: Location) -> Result<PageHandle>;
    /// The page is mapped nowhere.
    fn release_page(&self, page: PageHandle) -> Result<()>;
    /// The page cannot be used until `set_access` has opened it.
    ///
    /// # Safety
    /// The range is owned, no Rust reference points into it, and `size` is the page's.
    unsafe fn map(&self, start: Address, size: usize, page: PageHandle) -> Result<()>;
    /// May span many pages. It does not wait for work that uses them.
    ///
    /// # Safety
    /// The range is owned, and no Rust reference points into it.
    unsafe fn unmap(&self, start: Address, size: usize) -> Result<()>;
    /// Opens mapped pages, all at `location`, to this device and its peers; host pages also to the CPU and
    /// to every other device.
    ///
    /// # Safety
    /// The range is owned.
    unsafe fn set_access(&self, start: Address, size: usize, location: Location) -> Result<()>;
    /// Opens mapped host pages to fewer than that. The CPU must not get a run of pages later than a device did:
    /// CUDA's driver 580 then refuses a memset that spans two of them.
    ///
    /// # Safety
    /// The range is owned.
    unsafe fn set_host_access(&self, start: Address, size: usize, access: AccessFlags) -> Result<()>;

    /// A plain allocation, aligned to at least 256 bytes. It may wait for the GPU.
    fn allocate_slab(&self, size: usize, location: Location) -> Result<Address>;
    /// May wait for the GPU.
    ///
    /// # Safety
    /// The range is one slab of this driver's, and nothing uses it afterwards.
    unsafe fn free_slab(&self, start: Address, size: usize, location: Location) -> Result<()>;

    /// Fails if the backend cannot share memory with other processes.
    fn sharing(&self) -> Result<&dyn Sharing> {
        Err(cannot_share(self.device()))
    }
    /// The preload answers MPI's questions about this driver's pages, so the user needs no advice on them.
    fn leave_mpi_to_the_preload(&self) {}

    /// A non-blocking stream in this context, for a caller that links no GPU runtime of its own.
    fn create_stream(&self) -> Result<Stream>;
    /// Its queued work keeps running.
    fn destroy_stream(&self, stream: Stream);
    /// Sets device or pinned memory, and blocks until that is done. `stream` came from `create_stream`.
    ///
    /// # Safety
    /// The range is owned and open, and no Rust reference points into it.
    unsafe fn fill(&self, start: Address, size: usize, byte: u8, stream: Stream) -> Result<()>;
    /// Copies such memory out in the same way.
    ///
    /// # Safety
    /// The range is owned and open.
    unsafe fn read(&self, start: Address, into: &mut [u8], stream: Stream) -> Result<()>;
    /// Queues a copy on any stream, between any kinds of memory, and does not wait for it.
    ///
    /// # Safety
    /// Both ranges are open until the copy has finished, and no Rust reference points into `to`.
    unsafe fn copy(&self, to: Address, from: Address, size: usize, stream: Stream) -> Result<()>;
    /// Blocks until such a stream is idle. Unlike an event, this needs no memory.
    fn drain(&self, stream: Stream) -> Result<()>;

    /// On the warm path of every raw handle. Never given the legacy stream.
    fn identify(&self, stream: Stream) -> Result<Identity>;
    /// Called for a stream that is not capturing, before the pool first orders anything by it. Refuses a
    /// stream that cannot reach this device's memory, and adds its context to those of `record_all`.
    fn adopt(&self, stream: Stream) -> Result<()>;
    /// Adds the calling thread's current context to those of `record_all`. On the warm path of every call
    /// without a stream.
    fn adopt_current_context(&self);
    /// Before a last wait. A lost context waits for nothing, and meeting another may allocate in it.
    fn adopt_current_context_unless_lost(&self) {
        if !self.is_lost() {
            self.adopt_current_context();
        }
    }
    /// Another context is current, so the caller's legacy stream is not this context's.
    fn is_other_context_current(&self) -> bool {
        false
    }
    /// `stream` is capturing.
    fn watch_capture(&self, stream: Stream) -> Result<Box<dyn CaptureWatch>>;

    /// The work queued on the legacy stream has finished. Unlike `record`, this does not make later work on blocking
    /// streams wait for earlier work on the others. It fails as `record` does.
    fn is_legacy_stream_idle(&self) -> Result<bool> {
        Ok(true)
    }
    /// An event after the work queued on `stream`, which is not capturing. For the legacy stream it fails
    /// with `Status::Capturing` where recording would spoil the capture of a blocking stream.
    fn record(&self, stream: Stream) -> Result<Event>;
    /// Events after all queued work in every context that can reach memory at `location`. Where the
    /// backend can see a capture that this would spoil, it fails with `Status::Capturing`.
    fn record_all(&self, location: Location) -> Result<Vec<Event>>;
    /// Blocks until the work that `record_all` would cover has finished, and fails as that does.
    fn synchronize(&self, location: Location) -> Result<()>;
    /// Where those two spoil no capture, an open one must not keep the caller from them: HIP may show a capture
    /// that failed as open for good.
    fn context_calls_spoil_captures(&self) -> bool {
        true
    }
    fn is_complete(&self, event: Event) -> Result<bool>;
    /// Blocks the calling thread.
    fn wait(&self, event: Event) -> Result<()>;
    /// Makes later work on `stream` wait for `event`, which `record_all` did not make without context events. It
    /// fails as `record` does. It also gives `Status::Capturing` where the backend cannot queue a wait for another
    /// stream's event just now, so that the caller has to let the event complete.
    fn stream_wait(&self, stream: Stream, event: Event) -> Result<()>;
    /// Queued work finishes without the host's help, so polling for it makes sense.
    fn works_unaided(&self) -> bool {
        true
    }
    /// Where work does not finish unaided, lets that before `event` finish, unless it is waiting for the host.
    fn let_run(&self, _event: Event) {}
    /// The event need not be complete.
    fn recycle(&self, event: Event);
}

/// How a call that needs the driver is refused in a host function.
pub fn in_host_function() -> Error {
    let message = "the GPU driver refuses calls from a stream's host function; make this call from a thread of the \
                   program";
    Error::new(Status::NotPermitted, message)
}

pub(super) fn cannot_share(device: &Device) -> Error {
    let message =
        format!("the {} backend cannot share memory between processes; send a copy", device.backend);
    Error::new(Status::Unsupported, message)
}

/// How `adopt` refuses a stream of device `theirs`.
pub(super) fn foreign_stream(theirs: i32, ours: i32) -> Error {
    let message = format!(
        "the stream belongs to device {theirs}, and the pool to device {ours}; use that device's pool, \
         or enable peer access"
    );
    Error::new(Status::InvalidArgument, message)
}
