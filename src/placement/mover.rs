//! A mover takes the move guard, waits for the GPU, and then transfers units one after another.

use std::sync::atomic::Ordering::Release;

use super::backing::Backing;
use super::capacity::Room;
use super::transfer::Transfer;
use super::units::MigrationUnit;
use super::{Cause, Moved, Moves};
use crate::base::{Address, Error, Kind, Location, Result, Span, Status, Stream};
use crate::driver::AccessFlags;
use crate::pages::PAGE;

/// Where to take the unit at `start`. With no location, its contents are discarded.
#[derive(Clone, Copy)]
pub struct Order {
    pub start: Address,
    pub to: Option<Location>,
    pub cause: Cause,
}

/// It exists only while its thread has the move guard alone.
pub struct Mover<'a> {
    moves: &'a Moves,
    has_waited: bool,
    moved: Vec<Moved>,
    /// The error of an undo that has failed. It is reported in place of the failure that led to the undo.
    stranded: Option<Error>,
    /// The bytes of the pages that have moved.
    pub bytes: usize,
}

/// A move that has started.
struct Move {
    order: Order,
    staging: Span,
    transfer: Transfer,
}

impl Moves {
    /// Runs `work` under the move guard. Afterwards it reports what has moved, whether or not `work` failed.
    pub(super) fn moving<T>(&self, work: impl FnOnce(&mut Mover) -> Result<T>) -> Result<T> {
        self.spaces.check_open()?;
        self.spaces.fences.require_driver()?;
        let alone = self.guard.exclude()?;
        let mut mover = Mover { moves: self, has_waited: false, moved: Vec::new(), stranded: None, bytes: 0 };
        let result = mover.mend().and_then(|()| work(&mut mover));
        self.movable.cap_idle();
        drop(alone);
        self.reporter.tell(&mover.moved);
        mover.stranded.map_or(result, Err)
    }
}

impl Mover<'_> {
    /// Waits until no queued work uses a movable block, and ends the units whose blocks have all been freed.
    pub fn wait_for_gpu(&mut self) -> Result<()> {
        let (movable, fences) = (&self.moves.movable, &self.moves.spaces.fences);
        if !self.has_waited {
            fences.driver().adopt_current_context();
            // A plain wait could spoil a capture that is announced while it lasts. Waiting for a fence cannot.
            fences.wait_each(&[fences.after_all(movable.reach())?])?;
            movable.settle()?;
            movable.end_empty_units(&mut movable.inner.lock());
            self.has_waited = true;
        }
        Ok(())
    }

    /// Returns orders that evict `bytes` for a request of `kind`, and the bytes that they really evict. That is less if
    /// there are too few victims, or if the host has too little room.
    pub fn choose_victims(&self, kind: Kind, bytes: usize) -> Result<(Vec<Order>, usize)> {
        let all = self.moves.movable.inner.lock().units.victims(kind);
        let choose = |mut room: Room| {
            let (mut orders, mut found) = (Vec::new(), 0);
            for &(start, size) in &all {
                if found < bytes && size as Room <= room {
                    orders.push(Order { start, to: Some(Location::Host), cause: Cause::Evict });
                    (found, room) = (found + size, room - size as Room);
                }
            }
            (orders, found)
        };
        Ok(choose(self.moves.capacity.make_room(Location::Host, kind, choose(Room::MAX).1, true)?))
    }

    /// Carries out `orders` until one fails. Each unit's copy runs while the one before it is finished.
    pub fn run(&mut self, orders: impl IntoIterator<Item = Order>) -> Result<()> {
        let mut orders = orders.into_iter().peekable();
        if orders.peek().is_none() {
            return Ok(());
        }
        self.wait_for_gpu()?;
        let driver = self.moves.spaces.driver();
        let stream = driver.create_stream()?;
        let (mut running, mut result) = (None, Ok(()));
        while result.is_ok() && (running.is_some() || orders.peek().is_some()) {
            let next = orders.next().map_or(Ok(None), |order| self.begin(order, stream));
            let earlier = running.take().map_or(Ok(()), |started| self.complete(started, stream));
            result = earlier.and(next.map(|next| running = next));
        }
        let last = running.map_or(Ok(()), |started| self.complete(started, stream));
        driver.destroy_stream(stream);
        result.and(last)
    }

    /// Maps the units that an earlier, failed undo has left unmapped.
    fn mend(&self) -> Result<()> {
        let units = &mut self.moves.movable.inner.lock().units;
        for start in
            units.iter().filter(|unit| unit.is_stranded()).map(|unit| unit.span.start).collect::<Vec<_>>()
        {
            units.edit(start, |unit| unit.backing.as_mut().map(Backing::map)).flatten().transpose()?;
        }
        Ok(())
    }

    /// Starts a move. Returns `None` if the unit no longer needs it.
    fn begin(&mut self, order: Order, stream: Stream) -> Result<Option<Move>> {
        let Moves { spaces, movable, capacity, .. } = self.moves;
        let take = |unit: &mut MigrationUnit| {
            let is_due = unit.span.start == order.start && unit.location != order.to && !unit.is_empty();
            // The unit that was picked may have ended since, and a new one at its address must not be discarded.
            let is_due = is_due && (order.cause != Cause::Offload || !unit.offloaded.is_empty());
            is_due.then(|| Some((unit.span, unit.backing.take()?)))?
        };
        let Some((span, old)) = movable.inner.lock().units.edit(order.start, take).flatten() else {
            return Ok(None);
        };
        let table = &spaces.pages;
        let supplies =
            order.to.map_or(Ok(Vec::new()), |to| capacity.take_pages(to, span.size())).and_then(|pages| {
                Ok((pages, movable.inner.lock().units.addresses.take(table, span.size(), PAGE, false)?))
            });
        let (pages, staging) = match supplies {
            Ok(supplies) => supplies,
            Err(error) => {
                movable.inner.lock().units.edit(order.start, |unit| unit.backing = Some(old));
                return Err(error);
            }
        };
        let new = Backing::new(table, span.start, pages, AccessFlags::default());
        let mut started = Move { order, staging, transfer: Transfer::new(span, order.to, old, new) };
        match started.transfer.start(staging.start, stream, &spaces.fences) {
            Ok(()) => Ok(Some(started)),
            Err(error) => Err(self.undo(started, stream, error)),
        }
    }

    fn complete(&mut self, mut started: Move, stream: Stream) -> Result<()> {
        if let Err(error) = started.transfer.finish() {
            return Err(self.undo(started, stream, error));
        }
        let (moves, Order { to, cause, .. }) = (self.moves, started.order);
        let (new, old) = started.transfer.commit();
        let arrive = |unit: &mut MigrationUnit| {
            let from = std::mem::replace(&mut unit.location, to);
            if cause != Cause::Offload {
                unit.offloaded.clear();
            }
            self.bytes += unit.span.size();
            for &block in unit.live.values() {
                let (start, size, label) =
                    (block.start(), block.requested(), moves.spaces.blocks.notes.label(block));
                from.inspect(|&from| moves.spaces.at(from).meter.count_movable_out(size));
                to.inspect(|&to| moves.spaces.at(to).meter.count_movable_in(size));
                self.moved.push(Moved { start, size, kind: unit.class.kind, label, from, to, cause });
            }
            moves.movable.device_releases.fetch_add((from == Some(Location::Device)).into(), Release);
        };
        put_back(moves, started.order.start, started.staging, [new, old], arrive);
        Ok(())
    }

    fn undo(&mut self, started: Move, stream: Stream, error: Error) -> Error {
        let (old, new, mapped) = started.transfer.undo(stream, self.moves.spaces.driver());
        put_back(self.moves, started.order.start, started.staging, [old, new], |_| {});
        self.moves.reporter.count_failure();
        if let Err(second) = mapped {
            let message = format!(
                "a move failed ({error}), and so did mapping its pages again ({second}). The contents are kept, but \
                 touch no movable block until gpuarena_promote or gpuarena_restore has succeeded"
            );
            // The status is never out-of-memory, because a caller would then carry on and touch the unmapped block.
            self.stranded = Some(Error::new(Status::Driver, message));
        }
        error
    }
}

/// Ends a move: the unit at `start` gets the backing `kept`, and the host pages of `left` become spares.
fn put_back(
    moves: &Moves,
    start: Address,
    staging: Span,
    [kept, left]: [Backing; 2],
    note: impl FnOnce(&mut MigrationUnit),
) {
    let spares = left.into_spares();
    let mut inner = moves.movable.inner.lock();
    inner.spares.extend(spares);
    inner.units.addresses.give(staging, false);
    inner.units.edit(start, |unit| {
        unit.backing = Some(kept);
        note(unit);
    });
}
