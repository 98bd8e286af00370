//! The device space and the pinned space of a pool, with the records, fences and page table that they share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Policy, Space, context_lost};
use crate::base::{Error, Location, Options, PageMode, Result, Size, Status, Stream, default_host_limit};
use crate::blocks::{Batch, Blocks};
use crate::driver::Driver;
use crate::driver::nvtx::Marks;
use crate::fence::{FenceStatus, Fences};
use crate::pages::{Budget, PageTable};

/// A clone refers to the same spaces.
#[derive(Clone)]
pub struct Spaces {
    pub blocks: Arc<Blocks>,
    pub device: Space,
    pub pinned: Space,
    pub fences: Arc<Fences>,
    pub pages: Arc<PageTable>,
    pub free_waits: Arc<AtomicBool>,
    is_abandoned: Arc<AtomicBool>,
}

impl Spaces {
    /// The machine has `ram` bytes. `marks` is set if a sanitizer is attached.
    pub fn new(
        driver: Arc<dyn Driver>,
        options: &Options,
        ram: usize,
        marks: Option<&'static Marks>,
    ) -> Result<Self> {
        let (blocks, fences, pages) = (Blocks::new()?, Fences::new(driver.clone()), PageTable::new(driver));
        let space = |location| {
            let (budget, policy) = plan(&pages, options, location, ram)?;
            budget.mark_slabs(marks);
            Space::new(budget, blocks.clone(), fences.clone(), policy)
        };
        let (pinned, device) = (space(Location::Host)?, space(Location::Device)?);
        Ok(Self {
            blocks,
            device,
            pinned,
            fences,
            pages,
            free_waits: Arc::new(options.free_waits.into()),
            is_abandoned: Arc::default(),
        })
    }

    pub fn driver(&self) -> &dyn Driver {
        self.fences.driver()
    }

    pub fn at(&self, location: Location) -> &Space {
        match location {
            Location::Device => &self.device,
            Location::Host => &self.pinned,
        }
    }

    /// Fails once the spaces have been abandoned.
    pub fn check_open(&self) -> Result<()> {
        if self.is_abandoned.load(Relaxed) { Err(context_lost()) } else { Ok(()) }
    }

    /// Gives all memory back after the context was lost, because pages would outlive it.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
        self.device.lock().abandon();
        self.pinned.lock().abandon();
    }

    /// Waits for the GPU, after which the spaces may be dropped. It fails where it cannot wait, as during a capture.
    pub fn quiesce(&self) -> Result<()> {
        self.fences.require_driver()?;
        // More contexts reach pinned memory than device memory, so a wait for the first covers both.
        let reach = [Location::Host, Location::Device].into_iter().find(|&at| self.at(at).budget.held() > 0);
        reach.map_or(Ok(()), |reach| self.fences.quiesce(reach))
    }

    /// Waits as `cudaFree` does if the option `free_waits` is on and there is no stream, and returns whether it waited.
    /// It never waits in a host function, or during a capture that the pool knows of.
    pub fn wait_like_free(&self, reach: Location, stream: Stream) -> Result<bool> {
        if stream != Stream::NONE || !self.free_waits.load(Relaxed) {
            return Ok(false);
        }
        self.wait_if_possible(reach)
    }

    /// Like `wait_like_free`, whatever the option says.
    pub fn wait_if_possible(&self, reach: Location) -> Result<bool> {
        self.driver().adopt_current_context();
        match self.fences.synchronize(reach) {
            Err(error) if matches!(error.status(), Status::Capturing | Status::NotPermitted) => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// Frees the batches that `Space::end_lives` returned, under one wait or one fence for both. If neither is
    /// possible, a later request takes the fence.
    pub fn free_together(&self, [device, pinned]: [Batch; 2]) {
        let reach = if pinned.is_empty() { Location::Device } else { Location::Host };
        self.driver().adopt_current_context();
        let status = match self.wait_like_free(reach, Stream::NONE) {
            Ok(true) => FenceStatus::Clean,
            _ if device.is_empty() && pinned.is_empty() => return,
            _ if !self.fences.context_fence_is_cheap() || self.fences.require_driver().is_err() => {
                FenceStatus::Unfenced
            }
            _ => self.fences.after_all(reach).map_or(FenceStatus::Unfenced, FenceStatus::Fenced),
        };
        self.device.accept(device, status.clone());
        self.pinned.accept(pinned, status);
    }
}

/// Returns what must stay free on a device of `total` bytes after a block whose kind has the headroom `of_kind`.
pub fn headroom(options: &Options, of_kind: Size, total: usize) -> usize {
    options.headroom_of(total).saturating_add(if options.fallback { of_kind.of(total) } else { 0 })
}

/// Works out the budget and the policy of the space at `location`.
fn plan(
    pages: &Arc<PageTable>,
    options: &Options,
    location: Location,
    ram: usize,
) -> Result<(Arc<Budget>, Policy)> {
    let device = pages.driver().device();
    let (total, limit, headroom, reserve, key, mode, can_map) = match location {
        Location::Device => {
            let total = device.total_bytes;
            let limit = options.limit.map_or(total, |limit| limit.of(total));
            let (headroom, reserve) =
                (headroom(options, options.working_headroom, total), options.reserve.of(total));
            (total, limit, headroom, reserve, "pages", options.pages, device.capabilities.virtual_memory)
        }
        Location::Host => {
            let limit = options.host_limit.map_or(default_host_limit(ram), |limit| limit.of(ram));
            (ram, limit, 0, 0, "host_pages", options.host_pages, device.capabilities.host_pages)
        }
    };
    if mode == PageMode::Virtual && !can_map {
        let message = format!("{key}=virtual: {} cannot map such pages; use {key}=slabs", device.name);
        return Err(Error::new(Status::Unsupported, message));
    }
    let policy = Policy {
        virtual_memory: can_map && mode != PageMode::Slabs,
        total_bytes: total,
        reserve,
        max_idle: options.max_idle.map(|cap| cap.of(total)),
        max_unclean: options.max_unclean.map(|cap| cap.of(total)),
        max_arenas: options.max_arenas,
        trims_when_quiet: options.trim_after.is_some(),
        max_page: options.max_page.map(|size| size.of(total)),
    };
    Ok((Budget::new(pages.clone(), location, limit, headroom), policy))
}
