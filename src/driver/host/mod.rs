//! A backend that imitates a GPU's pages in ordinary RAM, so that every layer above it runs without a GPU.
//!
//! A page is a piece of a sparse memory file. So it keeps its contents when remapped, and uses no RAM until touched.

mod errors;
mod files;
mod sharing;

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, c_int, c_void};
use parking_lot::Mutex;

use super::{
    AccessFlags, Capabilities, CaptureWatch, Device, Driver, Event, Identity, PAGE, PageHandle, Sharing,
};
use crate::base::{Address, Error, Location, Options, Result, Status, Stream, ram_bytes};
use errors::{check, last_error};
use files::{Extent, MemoryFile};

const UNBACKED: c_int = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

pub(super) struct Host {
    device: Device,
    /// The free bytes of an unused device. It may exceed the device's total, which stays RAM for percentages.
    capacity: usize,
    /// This keeps a file open, so that allocating works even after the program has used up its descriptors.
    _file: Arc<MemoryFile>,
    pages: Mutex<HashMap<PageHandle, (Vec<Extent>, Location)>>,
    device_bytes: AtomicUsize,
}

impl Host {
    pub(super) fn open(options: &Options) -> Result<Self> {
        let ordinal = options.device.unwrap_or(0);
        if ordinal != 0 {
            let message = format!("the host backend has no device {ordinal}; use device=0");
            return Err(Error::new(Status::NoDevice, message));
        }
        let Some(total_bytes) = ram_bytes() else {
            return Err(Error::new(Status::Driver, "the host backend could not learn the size of RAM"));
        };
        // Untouched memory costs nothing, so a limit above RAM is honoured. Adding RAM leaves room for the headrooms.
        let limit = options.limit.map(|limit| limit.of(total_bytes)).filter(|&limit| limit > total_bytes);
        let capacity = total_bytes.saturating_add(limit.unwrap_or(0));
        let (name, capabilities) = ("host memory".to_owned(), Capabilities::ALL);
        Ok(Self {
            device: Device { backend: "host", ordinal, name, total_bytes, capabilities },
            capacity,
            _file: MemoryFile::shared()?,
            pages: Mutex::default(),
            device_bytes: AtomicUsize::new(0),
        })
    }

    fn count_taken(&self, size: usize, location: Location) {
        if location == Location::Device {
            self.device_bytes.fetch_add(size, Relaxed);
        }
    }

    fn count_returned(&self, size: usize, location: Location) {
        if location == Location::Device {
            self.device_bytes.fetch_sub(size, Relaxed);
        }
    }
}

impl Driver for Host {
    fn device(&self) -> &Device {
        &self.device
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.capacity.saturating_sub(self.device_bytes.load(Relaxed)))
    }

    fn is_lost(&self) -> bool {
        false
    }

    fn enable_peer(&self, peer: i32) -> Result<()> {
        if peer == self.device.ordinal {
            return Ok(());
        }
        Err(Error::new(Status::NoDevice, format!("the host backend has no device {peer} to be a peer")))
    }

    fn reserve(&self, size: usize, alignment: usize) -> Result<Address> {
        map_aligned(size, alignment.max(PAGE), libc::PROT_NONE)
    }

    unsafe fn unreserve(&self, start: Address, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { remove(start, size) }
    }

    fn create_page(&self, size: usize, location: Location) -> Result<PageHandle> {
        let (extents, page) = (Extent::of_page(size)?, PageHandle(fresh_id()));
        self.pages.lock().insert(page, (extents, location));
        self.count_taken(size, location);
        Ok(page)
    }

    fn release_page(&self, page: PageHandle) -> Result<()> {
        let (extents, location) = self.pages.lock().remove(&page).ok_or_else(unknown_page)?;
        self.count_returned(extents.iter().map(Extent::size).sum(), location);
        Ok(())
    }

    unsafe fn map(&self, mut start: Address, _: usize, page: PageHandle) -> Result<()> {
        for extent in &self.pages.lock().get(&page).ok_or_else(unknown_page)?.0 {
            // SAFETY: the caller's promise, and the extents add up to the page's size.
            unsafe { extent.map(start) }?;
            start = start + extent.size();
        }
        Ok(())
    }

    unsafe fn unmap(&self, start: Address, size: usize) -> Result<()> {
        // Mapping over the pages keeps the addresses ours, where munmap would offer them to other threads.
        // SAFETY: the caller's promise.
        let at = unsafe { libc::mmap(pointer(start), size, libc::PROT_NONE, UNBACKED | MAP_FIXED, -1, 0) };
        if at == libc::MAP_FAILED { Err(last_error("unmap pages", size)) } else { Ok(()) }
    }

    unsafe fn set_access(&self, start: Address, size: usize, _: Location) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { libc::mprotect(pointer(start), size, READ_WRITE) }, "open pages", size)
    }

    unsafe fn set_host_access(&self, start: Address, size: usize, _: AccessFlags) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.set_access(start, size, Location::Host) }
    }

    fn allocate_slab(&self, size: usize, location: Location) -> Result<Address> {
        let start = map_aligned(size, PAGE, READ_WRITE)?;
        self.count_taken(size, location);
        Ok(start)
    }

    unsafe fn free_slab(&self, start: Address, size: usize, location: Location) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { remove(start, size) }?;
        self.count_returned(size, location);
        Ok(())
    }

    fn sharing(&self) -> Result<&dyn Sharing> {
        Ok(self)
    }

    fn create_stream(&self) -> Result<Stream> {
        Ok(Stream(fresh_id() as usize))
    }

    fn destroy_stream(&self, _: Stream) {}

    unsafe fn fill(&self, start: Address, size: usize, byte: u8, _: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { pointer(start).cast::<u8>().write_bytes(byte, size) };
        Ok(())
    }

    unsafe fn read(&self, start: Address, into: &mut [u8], _: Stream) -> Result<()> {
        // SAFETY: the caller's promise, and `into` is borrowed exclusively.
        unsafe { pointer(start).cast::<u8>().copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    unsafe fn copy(&self, to: Address, from: Address, size: usize, _: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { pointer(from).cast::<u8>().copy_to(pointer(to).cast(), size) };
        Ok(())
    }

    fn drain(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    fn identify(&self, stream: Stream) -> Result<Identity> {
        Ok(Identity::Id(if stream == Stream::PER_THREAD { per_thread_id() } else { stream.0 as u64 }))
    }

    fn adopt(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    fn adopt_current_context(&self) {}

    fn watch_capture(&self, _: Stream) -> Result<Box<dyn CaptureWatch>> {
        Err(Error::new(Status::Unsupported, "the host backend has no graph capture"))
    }

    // The CPU's work is done by the time it calls us, so every event is complete from the start.

    fn record(&self, _: Stream) -> Result<Event> {
        Ok(Event(0))
    }

    fn record_all(&self, _: Location) -> Result<Vec<Event>> {
        Ok(vec![Event(0)])
    }

    fn synchronize(&self, _: Location) -> Result<()> {
        Ok(())
    }

    fn is_complete(&self, _: Event) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self, _: Event) -> Result<()> {
        Ok(())
    }

    fn stream_wait(&self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }

    fn recycle(&self, _: Event) {}
}

fn unknown_page() -> Error {
    Error::new(Status::Internal, "a page was used after its release")
}

/// Returns a new id. Ids lie above every address, so none equals a stream handle that the program passes.
pub(super) fn fresh_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 58);
    NEXT.fetch_add(1, Relaxed)
}

pub(super) fn per_thread_id() -> u64 {
    thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(fresh_id());
    }
    ID.get()
}

/// Maps anonymous memory at a multiple of `alignment`. `size` is rounded up to the system's page size.
pub(super) fn map_aligned(size: usize, alignment: usize, protection: c_int) -> Result<Address> {
    let padded = size.checked_next_multiple_of(PAGE).and_then(|whole| whole.checked_add(alignment));
    let padded = padded.unwrap_or(usize::MAX);
    // SAFETY: the kernel chooses unused addresses.
    let at = unsafe { libc::mmap(std::ptr::null_mut(), padded, protection, UNBACKED, -1, 0) };
    if at == libc::MAP_FAILED {
        return Err(last_error("get addresses", size));
    }
    let (low, high) = (Address(at as usize), Address(at as usize + padded));
    let start = low.align_up(alignment);
    // SAFETY: sysconf has no precondition.
    let end = (start + size).align_up(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
    // SAFETY: both ends are padding of the new mapping. If they cannot be unmapped, they only waste addresses.
    let _ = unsafe { (remove(low, start - low), remove(end, high - end)) };
    Ok(start)
}

/// # Safety
/// The range came from `map_aligned`, and nothing uses it afterwards.
pub(super) unsafe fn remove(start: Address, size: usize) -> Result<()> {
    if size == 0 {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    check(unsafe { libc::munmap(pointer(start), size) }, "give back addresses", size)
}

fn pointer(address: Address) -> *mut c_void {
    address.0 as *mut c_void
}
