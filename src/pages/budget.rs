//! The limit on one kind of physical memory, and the count of what is held against it.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{PAGE, PageTable};
use crate::base::{Bytes, Error, Location, Result, Status};
use crate::driver::nvtx::Marks;
use crate::driver::{AccessFlags, Driver};
use crate::fit::MAX_SIZE;

/// A higher limit counts as this one, so that every block has a size class.
pub const LARGEST_LIMIT: usize = MAX_SIZE / 2;

pub struct Budget {
    table: Arc<PageTable>,
    location: Location,
    limit: AtomicUsize,
    highest_limit: AtomicUsize,
    /// Keeps a charge from passing a limit that is being lowered.
    charging: Mutex<()>,
    headroom: usize,
    held: AtomicUsize,
    peak: AtomicUsize,
    /// The most that could be held when the driver was last asked.
    ceiling: AtomicUsize,
    mapping_calls: AtomicU64,
    marks: OnceLock<&'static Marks>,
}

impl Budget {
    /// `headroom` bytes stay free on the device, for what bypasses the pool.
    pub fn new(table: Arc<PageTable>, location: Location, limit: usize, headroom: usize) -> Arc<Self> {
        let (limit, (charging, held, peak, mapping_calls, marks)) =
            (limit.min(LARGEST_LIMIT), Default::default());
        Arc::new(Self {
            table,
            location,
            limit: limit.into(),
            highest_limit: limit.into(),
            charging,
            headroom,
            held,
            peak,
            ceiling: limit.into(),
            mapping_calls,
            marks,
        })
    }

    /// Tells the sanitizer of every later device slab. The sanitizer does not track pinned memory.
    pub fn mark_slabs(&self, marks: Option<&'static Marks>) {
        if let Some(marks) = marks.filter(|_| self.location == Location::Device) {
            self.marks.get_or_init(|| marks);
        }
    }

    pub(super) fn marks(&self) -> impl Iterator<Item = &'static Marks> {
        self.marks.get().copied().into_iter()
    }

    /// Returns the table in which this budget's pages are mapped.
    pub fn table(&self) -> &Arc<PageTable> {
        &self.table
    }

    pub fn driver(&self) -> &dyn Driver {
        self.table.driver()
    }

    /// Returns the driver, and counts a call that takes, maps, unmaps or returns memory.
    pub(super) fn counted(&self) -> &dyn Driver {
        self.mapping_calls.fetch_add(1, Relaxed);
        self.driver()
    }

    pub fn location(&self) -> Location {
        self.location
    }

    /// Returns the access that a space gives its pages. Pinned memory is open to the CPU and to every device.
    pub fn access(&self) -> AccessFlags {
        if self.location == Location::Host { AccessFlags::ALL } else { AccessFlags::default() }
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn highest_limit(&self) -> usize {
        self.highest_limit.load(Relaxed)
    }

    /// Sets the limit unless more than that is held, and returns whether it did.
    pub fn set_limit(&self, limit: usize) -> bool {
        let (limit, _no_charge) = (limit.min(LARGEST_LIMIT), self.charging.lock());
        let fits = self.held() <= limit;
        if fits {
            self.highest_limit.fetch_max(limit, Relaxed);
            self.limit.store(limit, Relaxed);
            self.ceiling.store(limit, Relaxed);
        }
        fits
    }

    /// Returns how much more the limit allows.
    pub fn under_limit(&self) -> usize {
        self.limit().saturating_sub(self.held())
    }

    /// Returns whether the limit is so low that a page for each size class would be a noticeable part of it. A budget
    /// never becomes scarce later, because the pages that it has by then are not indexed for small blocks.
    pub fn is_scarce(&self) -> bool {
        self.highest_limit() <= 256 * PAGE
    }

    pub fn headroom(&self) -> usize {
        self.headroom
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub fn reset_peak(&self) {
        self.peak.store(0, Relaxed);
        self.peak.fetch_max(self.held(), Relaxed);
    }

    pub fn mapping_calls(&self) -> u64 {
        self.mapping_calls.load(Relaxed)
    }

    /// Returns how much more may be held, under the limit and beyond the device's headroom.
    pub fn room(&self) -> Result<usize> {
        let (held, under_limit) = (self.held(), self.under_limit());
        if self.headroom == 0 || under_limit == 0 {
            return Ok(under_limit);
        }
        let room = under_limit.min(self.driver().free_bytes()?.saturating_sub(self.headroom));
        self.ceiling.store(held + room, Relaxed);
        Ok(room)
    }

    /// Returns the room as it was when the driver was last asked.
    pub fn known_room(&self) -> usize {
        self.ceiling.load(Relaxed).saturating_sub(self.held())
    }

    /// Returns the room for a request of `bytes` that is about to be refused. Some drivers understate their free
    /// memory, so it tries an allocation before it believes them.
    pub fn room_for(&self, bytes: usize) -> Result<usize> {
        let room = self.room()?;
        let may_be_there = room < bytes && bytes <= self.under_limit();
        Ok(if may_be_there && self.driver().has_more_than_it_says(bytes + self.headroom) {
            bytes
        } else {
            room
        })
    }

    /// Counts `size` bytes as held if the limit allows it and `take` succeeds.
    pub(super) fn charge<T>(&self, size: usize, take: impl FnOnce(&dyn Driver) -> Result<T>) -> Result<T> {
        let charging = self.charging.lock();
        if size > self.under_limit() {
            let (size, held, limit) = (Bytes(size), Bytes(self.held()), Bytes(self.limit()));
            let message = format!("out of memory: {size} on top of {held} would pass the limit of {limit}");
            return Err(Error::new(Status::OutOfMemory, message));
        }
        let before = self.held.fetch_add(size, Relaxed);
        drop(charging);
        let taken = take(self.counted()).inspect_err(|_| self.refund(size))?;
        self.peak.fetch_max(before + size, Relaxed);
        Ok(taken)
    }

    pub(super) fn refund(&self, size: usize) {
        self.held.fetch_sub(size, Relaxed);
    }
}
