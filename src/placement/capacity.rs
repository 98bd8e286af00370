//! Works out how much more each kind of memory can take, and gets more by giving up what is idle.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::movable::MovableBlocks;
use crate::base::{Bytes, Error, Kind, Location, Options, Result, Status};
use crate::pages::{BIG_PAGE, Budget, Page, bytes_of};
use crate::space::{Spaces, headroom};

/// Bytes that may still be taken. It is negative if less than a headroom is free.
pub type Room = i128;

/// RAM that a thread is about to pin. Other threads count it as taken until this is dropped.
pub struct Claim<'a>(&'a AtomicUsize, usize);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

pub(super) struct Capacity {
    spaces: Spaces,
    movable: Arc<MovableBlocks>,
    /// What must stay free on the device after a movable block.
    pub texture_headroom: usize,
    ram_headroom: usize,
}

impl Capacity {
    pub fn new(movable: Arc<MovableBlocks>, options: &Options, ram: usize) -> Self {
        let spaces = movable.spaces.clone();
        let texture_headroom =
            headroom(options, options.texture_headroom, spaces.driver().device().total_bytes);
        Self { spaces, movable, texture_headroom, ram_headroom: options.ram_headroom.of(ram) }
    }

    /// Returns the room for blocks of `kind` at `location`. Spare host pages count as room.
    pub fn room(&self, location: Location, kind: Kind) -> Result<Room> {
        let budget = &self.spaces.at(location).budget;
        let under_limit = budget.under_limit() as Room;
        if location == Location::Host {
            return Ok(under_limit.min(self.ram_room()) + self.spare_bytes() as Room);
        }
        match self.headroom(kind) {
            0 => Ok(under_limit),
            headroom => Ok(under_limit.min(budget.driver().free_bytes()? as Room - headroom as Room)),
        }
    }

    /// Gives up idle memory until there is room for `bytes` of `kind`, or none is left, and returns the room.
    pub fn make_room(&self, location: Location, kind: Kind, bytes: usize, may_wait: bool) -> Result<Room> {
        let (space, wanted) = (self.spaces.at(location), bytes as Room);
        let mut room = self.room(location, kind)?;
        if room < wanted {
            self.movable.end_idle_units(may_wait)?;
            room = self.room(location, kind)?;
        }
        while room < wanted {
            let (held, short) = (space.budget.held(), usize::try_from(wanted - room).unwrap_or(usize::MAX));
            space.make_room(space.budget.room()?.saturating_add(short), may_wait)?;
            room = self.room(location, kind)?;
            if space.budget.held() >= held {
                break;
            }
        }
        Ok(room)
    }

    /// Like `make_room`, but it fails unless `bytes` fit.
    pub fn require_room(&self, location: Location, kind: Kind, bytes: usize, may_wait: bool) -> Result<()> {
        let room = if bytes == 0 { 0 } else { self.make_room(location, kind, bytes, may_wait)? };
        let budget = &self.spaces.at(location).budget;
        let is_past_limit = budget.under_limit() < bytes;
        // Some drivers understate their free memory. See `Budget::room_for`.
        let fits_anyway =
            || !is_past_limit && budget.driver().has_more_than_it_says(bytes + self.headroom(kind));
        if room >= bytes as Room || (location == Location::Device && fits_anyway()) {
            return Ok(());
        }
        if location == Location::Host && self.ram_room() < bytes as Room {
            self.claim_ram(bytes.saturating_sub(self.spare_bytes()))?;
        }
        let obstacle = match location {
            Location::Host => "`host_limit` leaves",
            Location::Device if is_past_limit => "`limit` leaves",
            Location::Device => "the device has, beyond its headroom,",
        };
        let message =
            format!("{} of pages are needed, and {obstacle} {}", Bytes(bytes), Bytes(room.max(0) as usize));
        Err(Error::new(Status::OutOfMemory, message))
    }

    /// Fails if pinning `bytes` would leave less RAM than `ram_headroom`. Pinned memory cannot be swapped out, so
    /// taking the last of the RAM would push every other program out.
    pub fn claim_ram(&self, bytes: usize) -> Result<Claim<'_>> {
        // Pinning is slow, so without a claim several threads would all see the same free RAM.
        let pinning = self.spaces.driver().pinning();
        let (ahead, claim) = (pinning.fetch_add(bytes, SeqCst), Claim(pinning, bytes));
        if self.ram_room() >= ahead as Room + bytes as Room {
            return Ok(claim);
        }
        let [bytes, headroom] = [bytes, self.ram_headroom].map(Bytes);
        let message =
            format!("pinning {bytes} would leave the system less RAM than `ram_headroom`, {headroom}");
        Err(Error::new(Status::OutOfMemory, message))
    }

    /// Returns unmapped pages that add up to `size`. It uses the spare pages that fit, and creates the rest.
    pub fn take_pages(&self, location: Location, size: usize) -> Result<Vec<Page>> {
        let budget = &self.spaces.at(location).budget;
        if location == Location::Device {
            return create_pages(budget, size);
        }
        let (mut inner, mut left) = (self.movable.inner.lock(), size);
        inner.spares.sort_by_key(|page| Reverse(page.size()));
        let fits = |page: &mut Page| left.checked_sub(page.size()).inspect(|&rest| left = rest).is_some();
        let mut pages: Vec<Page> = inner.spares.extract_if(.., fits).collect();
        drop(inner);
        if left > 0 {
            let create = || self.claim_ram(left).and_then(|_claim| create_pages(budget, left));
            pages.extend(create().or_else(|error| {
                // The remaining spares are too large to use. They were counted as room, so they must go.
                let spares = std::mem::take(&mut self.movable.inner.lock().spares);
                drop(spares);
                if error.is_out_of_memory() { create() } else { Err(error) }
            })?);
        }
        Ok(pages)
    }

    fn headroom(&self, kind: Kind) -> usize {
        if kind.is_movable() { self.texture_headroom } else { self.spaces.device.budget.headroom() }
    }

    fn ram_room(&self) -> Room {
        self.spaces.driver().free_host_bytes().unwrap_or(usize::MAX).saturating_sub(self.ram_headroom) as Room
    }

    fn spare_bytes(&self) -> usize {
        bytes_of(&self.movable.inner.lock().spares)
    }
}

/// Creates pages that add up to `size`. Their sizes are powers of two, so that idle ones fit other blocks.
fn create_pages(budget: &Arc<Budget>, size: usize) -> Result<Vec<Page>> {
    let rest = (0..BIG_PAGE.ilog2()).rev().map(|bit| size & 1 << bit).filter(|&part| part != 0);
    Page::create(budget, &std::iter::repeat_n(BIG_PAGE, size / BIG_PAGE).chain(rest).collect::<Vec<_>>())
}
