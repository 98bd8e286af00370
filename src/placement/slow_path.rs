//! Places a request. If its memory is short, it gives up idle units, then evicts, and then spills to the host.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::capacity::Room;
use super::units::Need;
use super::{Cause, Moved, Placement};
use crate::base::{Error, Kind, Location, Request, Result, Status};
use crate::blocks::Block;
use crate::pages::PAGE;
use crate::space::LEAST_UNCLEAN_CAP;

/// A request fails after it has been refused this often although the figures said that it fits. Each retry evicts one
/// more page, which covers what alignment costs. If that does not help, the driver itself is refusing.
const MOST_UNEXPECTED_REFUSALS: usize = 4;

/// Allocates from the space that the request names.
type FromSpace<'a> = &'a dyn Fn(&Request) -> Result<Block>;

impl Placement {
    /// `request.size` is not zero. An out-of-memory error from here names only the last obstacle.
    #[inline]
    pub fn allocate(&self, request: &Request, from_space: FromSpace) -> Result<Block> {
        match self.as_asked(request, from_space) {
            Err(error) if error.is_out_of_memory() && self.may_spill(request) => {
                self.spill(request, from_space)
            }
            other => other,
        }
    }

    /// Returns whether the request goes to the host if the device has no room for it.
    pub fn may_spill(&self, request: &Request) -> bool {
        self.falls_back(request) && request.kind != Kind::DeviceOnly && !request.no_spill
    }

    /// Returns whether the request alone is above every limit that applies to it, so that no free could help.
    pub fn is_beyond_limits(&self, request: &Request) -> bool {
        let is_beyond = |location| request.size > self.spaces.at(location).budget.limit();
        is_beyond(request.location) && (is_beyond(Location::Host) || !self.may_spill(request))
    }

    fn falls_back(&self, request: &Request) -> bool {
        self.fallback && request.location == Location::Device && !request.no_wait
    }

    fn needs_unit(&self, request: &Request) -> bool {
        request.kind.is_movable() && self.moves.are_possible()
    }

    /// Allocates in the memory that the request names, and evicts for it if it may.
    fn as_asked(&self, request: &Request, from_space: FromSpace) -> Result<Block> {
        let mut unexpected_refusals = 0;
        self.check_limit(request, request.location)?;
        loop {
            let device_releases = self.movable.device_releases.load(Acquire);
            let attempt = if self.needs_unit(request) {
                self.in_unit(request, Location::Device)
            } else {
                self.in_space(request, from_space)
            };
            let refusal = match attempt {
                Err(error) if error.is_out_of_memory() => error,
                other => return other,
            };
            if !self.needs_unit(request) && self.movable.give_up_idle(request.location, !request.no_wait)? {
                continue;
            }
            let bytes = request.size.next_multiple_of(PAGE) + unexpected_refusals * PAGE;
            let may_fit = self.falls_back(request) && self.moves.evict_for(request.kind, bytes)?;
            if self.movable.device_releases.load(Acquire) == device_releases {
                unexpected_refusals += 1;
                if !may_fit || unexpected_refusals > MOST_UNEXPECTED_REFUSALS {
                    return Err(refusal);
                }
            }
        }
    }

    #[cold]
    fn spill(&self, request: &Request, from_space: FromSpace) -> Result<Block> {
        self.check_limit(request, Location::Host)?;
        self.spaces.fences.require_driver()?;
        let block = if self.needs_unit(request) {
            self.in_unit(request, Location::Host)?
        } else {
            let _claim = self.capacity.claim_ram(request.size).or_else(|_| {
                self.movable.give_up_idle(Location::Host, true)?;
                self.spaces.pinned.trim(0)?;
                self.capacity.claim_ram(request.size)
            })?;
            let pinned = Request { location: Location::Host, kind: Kind::Working, ..*request };
            self.as_asked(&pinned, from_space).inspect(|block| block.mark_kind(request.kind, true))?
        };
        let (start, label) = (block.start(), request.label.map(Into::into));
        let (size, kind, to) = (request.size, request.kind, Some(Location::Host));
        self.moves.reporter.tell(&[Moved { start, size, kind, label, from: None, to, cause: Cause::Spill }]);
        Ok(block)
    }

    fn check_limit(&self, request: &Request, location: Location) -> Result<()> {
        if request.size <= self.spaces.at(location).budget.limit() {
            return Ok(());
        }
        Err(Error::new(Status::OutOfMemory, "the request alone is above the limit"))
    }

    fn in_space(&self, request: &Request, from_space: FromSpace) -> Result<Block> {
        if request.kind == Kind::Working {
            return from_space(request);
        }
        if request.kind.is_movable() && self.fallback {
            // A space applies only the working headroom. Its idle memory counts as free, since using it takes no more.
            let free = self.spaces.driver().free_bytes()? + self.spaces.device.usage().idle_bytes;
            if free.saturating_sub(self.capacity.texture_headroom) < request.size {
                return Err(Error::new(Status::OutOfMemory, "it would not leave `texture_headroom` free"));
            }
        }
        from_space(request).inspect(|block| block.mark_kind(request.kind, false))
    }

    /// Allocates a movable block at `location`. It prefers a hole, and waits for one if much is freed or room is short.
    fn in_unit(&self, request: &Request, location: Location) -> Result<Block> {
        let (movable, size, may_wait) = (&*self.movable, Need::of(request).unit_size(), !request.no_wait);
        self.spaces.fences.require_driver()?;
        let capture = movable.capture_of(request.stream)?;
        self.spaces.blocks.records.check_room()?;
        movable.in_use.store(true, Relaxed);
        let in_hole = || movable.allocate_in_hole(request, location, |_| Ok(()));
        let in_clean_hole =
            || movable.allocate_in_hole(request, location, |inner| movable.collect(inner, false));
        let mut found = in_clean_hole()?;
        if found.is_none() {
            found = movable.allocate_in_hole(request, location, |inner| movable.tidy(inner))?;
        }
        // Waiting past the cap bounds the memory of a host that runs far ahead of the GPU.
        let (cap, is_past) =
            (self.spaces.device.policy.max_unclean, |cap| movable.inner.lock().freed.bytes() > cap);
        let is_short = || self.capacity.room(location, request.kind).map(|room| room < size as Room);
        if found.is_none() && may_wait && is_past(0) && (cap.is_some_and(is_past) || is_short()?) {
            movable.settle()?;
            found = in_hole()?;
        }
        while found.is_none()
            && may_wait
            && is_past(cap.unwrap_or(LEAST_UNCLEAN_CAP))
            && movable.wait_briefly()?
        {
            found = in_clean_hole()?;
        }
        let in_new_unit = || {
            movable.end_empty_units(&mut movable.inner.lock());
            self.capacity.require_room(location, request.kind, size, may_wait)?;
            movable.allocate_in_new_unit(request, location, self.capacity.take_pages(location, size)?)
        };
        // If there is no room for a new unit, another thread may meanwhile have made one that has a hole.
        let block = found.map_or_else(|| in_new_unit().or_else(|error| in_hole()?.ok_or(error)), Ok)?;
        capture.inspect(|capture| self.spaces.blocks.notes.edit(block, |note| note.add_capture(capture)));
        Ok(block)
    }
}
