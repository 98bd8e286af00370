//! Creates and maps pages with the virtual memory calls. The pool's context must be current in every function here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpuarena_gpu_sys::{
    self as sys, AccessDescriptor, Code, MemoryLocation, Outcome, PageProperties, VirtualMemory, ask,
};
use parking_lot::Mutex;

use super::runtime::{Mapping, Runtime};
use crate::base::{Location, PageMode};
use crate::driver::PAGE;

pub(super) struct Mapper {
    runtime: &'static Runtime,
    pub api: &'static VirtualMemory,
    /// Ways to ask for a device page, from the most useful to other libraries down to the plainest.
    device_pages: Vec<PageProperties>,
    /// The index of the first of those that the driver has not refused.
    accepted: AtomicUsize,
    host_pages: Option<PageProperties>,
    /// The size of the page at each address, for a library whose calls take one page each.
    mapped: Option<Mutex<BTreeMap<usize, usize>>>,
}

impl Mapper {
    /// Returns `None` if the device has no virtual memory that we can use.
    pub fn new(runtime: &'static Runtime, device: i32, mode: PageMode) -> Option<Self> {
        let mapping = runtime.vendor.mapping(runtime.version, mode);
        let has = |attribute| runtime.api.attribute(attribute, device) != 0;
        if mapping == Mapping::Nothing
            || (runtime.api.get_attribute.is_some() && !has(sys::HAS_VIRTUAL_MEMORY))
        {
            return None;
        }
        let at = |kind, id| PageProperties {
            kind: sys::PINNED,
            place: MemoryLocation { kind, id },
            ..Default::default()
        };
        let plain = at(sys::ON_DEVICE, device);
        // Collective and network libraries can only register pages that were created as shareable.
        let handle_types = if has(sys::HAS_FILE_DESCRIPTORS) { sys::FILE_DESCRIPTOR } else { 0 };
        let shareable = PageProperties { handle_types, ..plain };
        let mut mapper = Self {
            runtime,
            api: runtime.virtual_memory.as_ref()?,
            device_pages: vec![
                PageProperties { rdma: has(sys::HAS_RDMA).into(), ..shareable },
                shareable,
                plain,
            ],
            accepted: AtomicUsize::new(0),
            host_pages: None,
            mapped: (mapping == Mapping::PageByPage).then(Mutex::default),
        };
        // Only a refusal counts. A full device or a cap on addresses may be temporary.
        let is_refused =
            || matches!(mapper.probe(device, Location::Device), Err(sys::NOT_SUPPORTED | sys::NOT_PERMITTED));
        if !mapper.supports_page_size(&plain) || (mode != PageMode::Slabs && is_refused()) {
            return None;
        }
        if mapping == Mapping::DeviceAndHostPages {
            let plain = at(sys::ON_NUMA_NODE, runtime.api.attribute(sys::NEAREST_NUMA_NODE, device).max(0));
            mapper.host_pages = [PageProperties { handle_types, ..plain }, plain].into_iter().find(|&host| {
                mapper.host_pages = Some(host);
                mapper.supports_page_size(&host) && mapper.probe(device, Location::Host).is_ok()
            });
        }
        Some(mapper)
    }

    pub fn has_host_pages(&self) -> bool {
        self.host_pages.is_some()
    }

    pub fn are_shareable(&self, location: Location) -> bool {
        self.properties(location).is_some_and(|properties| properties.handle_types != 0)
    }

    /// Returns how the next page at `location` will be asked for.
    fn properties(&self, location: Location) -> Option<PageProperties> {
        match location {
            Location::Device => Some(self.device_pages[self.accepted.load(Relaxed)]),
            Location::Host => self.host_pages,
        }
    }

    fn supports_page_size(&self, properties: &PageProperties) -> bool {
        let granularity = ask(|size| (self.api.granularity)(size, properties, sys::MINIMUM_GRANULARITY));
        self.runtime.tolerate(granularity).is_some_and(|size| PAGE.is_multiple_of(size))
    }

    /// Tries mapping one page, because a container may refuse any step even if the driver is new enough. That takes up
    /// to a millisecond, so a success is remembered for the process.
    fn probe(&self, device: i32, location: Location) -> Outcome {
        static PROVEN: Mutex<Vec<(&str, i32, Location, bool)>> = Mutex::new(Vec::new());
        let is_host = location == Location::Host;
        let subject =
            (self.runtime.vendor.backend(), device, location, is_host && self.are_shareable(location));
        if PROVEN.lock().contains(&subject) {
            return Ok(());
        }
        let devices = if is_host { 0..self.runtime.device_count } else { device..device + 1 };
        // SAFETY: every call is on the new reservation, which nobody else knows of.
        let outcome = self.reserve(PAGE, PAGE).and_then(|start| unsafe {
            let tried = self.create(PAGE, location).and_then(|page| {
                let opened = self.map(start, PAGE, page).and_then(|()| {
                    self.set_access(start, PAGE, is_host, devices).and(self.unmap(start, PAGE))
                });
                opened.and((self.api.release)(page).outcome())
            });
            self.runtime.tolerate((self.api.unreserve)(start, PAGE).outcome());
            tried
        });
        PROVEN.lock().extend(self.runtime.tolerate(outcome).map(|()| subject));
        outcome
    }

    pub fn reserve(&self, size: usize, alignment: usize) -> Outcome<usize> {
        let alignment = alignment.max(PAGE);
        let start = ask(|start| (self.api.reserve)(start, size, alignment, 0, 0))?;
        if !start.is_multiple_of(alignment) {
            // SAFETY: the addresses were just reserved.
            return unsafe { (self.api.unreserve)(start, size) }.outcome().and(Err(sys::NOT_SUPPORTED));
        }
        Ok(start)
    }

    pub fn create(&self, size: usize, location: Location) -> Outcome<u64> {
        let create = |properties| ask(|page| (self.api.create)(page, size, properties, 0));
        if location == Location::Host {
            return create(self.host_pages.as_ref().ok_or(sys::NOT_SUPPORTED)?);
        }
        let mut outcome = Err(sys::NOT_SUPPORTED);
        for (index, properties) in self.device_pages.iter().enumerate().skip(self.accepted.load(Relaxed)) {
            outcome = create(properties);
            match outcome {
                Ok(_) => self.accepted.store(index, Relaxed),
                Err(sys::OUT_OF_MEMORY) => {}
                Err(code) => {
                    self.runtime.vendor.clear_error(code);
                    continue;
                }
            }
            break;
        }
        outcome
    }

    /// # Safety
    /// This and the next two methods have the rules of the `Driver` methods of the same names.
    pub unsafe fn map(&self, start: usize, size: usize, page: u64) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { (self.api.map)(start, size, 0, page, 0) }.outcome()?;
        if let Some(mapped) = &self.mapped {
            mapped.lock().insert(start, size);
        }
        Ok(())
    }

    pub unsafe fn unmap(&self, start: usize, size: usize) -> Outcome {
        self.in_pieces(start, size, |start, size| {
            // SAFETY: the piece is part of the caller's range.
            let code = unsafe { (self.api.unmap)(start, size) };
            if let (sys::SUCCESS, Some(mapped)) = (code, &self.mapped) {
                mapped.lock().remove(&start);
            }
            code
        })
    }

    pub unsafe fn set_access(
        &self,
        start: usize,
        size: usize,
        with_cpu: bool,
        devices: impl IntoIterator<Item = i32>,
    ) -> Outcome {
        let cpu = self.host_pages.filter(|_| with_cpu).map(|host| host.place);
        // The CPU comes first: see `Driver::set_host_access`.
        let places =
            cpu.into_iter().chain(devices.into_iter().map(|id| MemoryLocation { kind: sys::ON_DEVICE, id }));
        let permissions: Vec<_> =
            places.map(|place| AccessDescriptor { place, flags: sys::READ_WRITE }).collect();
        // SAFETY: the piece is part of the caller's range, and the pointer and length are those of a live vector.
        self.in_pieces(start, size, |start, size| unsafe {
            (self.api.set_access)(start, size, permissions.as_ptr(), permissions.len())
        })
    }

    fn in_pieces(&self, start: usize, size: usize, call: impl Fn(usize, usize) -> Code) -> Outcome {
        let Some(mapped) = &self.mapped else { return call(start, size).outcome() };
        let pages: Vec<_> =
            mapped.lock().range(start..start + size).map(|(&start, &size)| (start, size)).collect();
        pages.into_iter().try_for_each(|(start, size)| call(start, size).outcome())
    }
}
