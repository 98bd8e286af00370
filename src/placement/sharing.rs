//! Opens a block that is on the host to the CPU and to other devices, and counts the references of a shared block. It
//! also keeps an exported block from moving.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::backing::Backing;
use super::guard::MoveGuard;
use super::movable::MovableBlocks;
use super::units::MigrationUnit;
use crate::base::{Address, Error, Location, Result, Status};
use crate::blocks::Block;
use crate::space::not_live;

pub struct Sharing {
    movable: Arc<MovableBlocks>,
    guard: Arc<MoveGuard>,
    /// Each shared block's references beyond the first. This lock is innermost, so a host function may take it.
    shares: Mutex<HashMap<Address, u32>>,
}

impl Sharing {
    pub(super) fn new(movable: Arc<MovableBlocks>, guard: Arc<MoveGuard>) -> Self {
        Self { movable, guard, shares: Mutex::default() }
    }

    /// Returns where the live `block` starts for the CPU, if it is on the host.
    pub fn host_address(&self, block: Block) -> Result<Option<Address>> {
        self.expose(block, |backing, _| backing.open_to_the_cpu())
    }

    /// Returns the address that others use for the live `block`, if it is on the host. `open` opens the block's unit,
    /// and turns the unit's start into such an address. A block that cannot move is open to everyone already.
    fn expose(
        &self,
        block: Block,
        open: impl FnOnce(&mut Backing, Address) -> Result<Address>,
    ) -> Result<Option<Address>> {
        let start = block.start();
        if !block.state().is_movable() {
            return Ok((block.state().location() == Location::Host).then_some(start));
        }
        let _no_moves = self.guard.hold()?;
        let exposed = self.movable.inner.lock().units.edit(start, |unit| {
            let backing = unit.backing.as_mut().filter(|_| unit.location == Some(Location::Host))?;
            self.movable.has_exposed.store(true, Relaxed);
            Some(open(backing, unit.span.start).map(|first| first + (start - unit.span.start)))
        });
        exposed.flatten().transpose()
    }

    /// Adds a reference to a block on the host, which from then on stays there.
    pub fn share(&self, block: Block, start: Address) -> Result<()> {
        let refuse =
            |why: &str| Err(Error::new(Status::InvalidArgument, format!("the block at {start} {why}")));
        if block.state().is_stack() {
            return refuse("belongs to a tag, whose pop would free it; share a block without GPUARENA_STACK");
        }
        let _no_moves = self.guard.hold()?;
        if self.expose(block, |backing, first| backing.open_to_all_devices().map(|()| first))?.is_none() {
            return refuse("is not on the host; give each device a block of its own");
        }
        self.movable.spaces.driver().adopt_current_context();
        let mut inner = self.movable.inner.lock();
        if !block.is_live_at(start) {
            return Err(not_live(start));
        }
        block.mark_shared();
        inner.units.edit(start, |unit| unit.shared.insert(start));
        *self.shares.lock().entry(start).or_default() += 1;
        Ok(())
    }

    /// Calls `export` with the place of the live `block`'s bytes. If that succeeds, they stay there.
    pub fn export<T>(&self, block: Block, export: impl FnOnce(Location) -> Result<T>) -> Result<T> {
        if !block.state().is_movable() {
            return export(block.state().location());
        }
        let (_no_moves, start) = (self.guard.hold()?, block.start());
        let mapped = |unit: &MigrationUnit| unit.location.filter(|_| !unit.is_stranded());
        let Some(location) = self.movable.inner.lock().units.around(start).and_then(mapped) else {
            let message = format!("the block at {start} has no memory now; restore it before you export it");
            return Err(Error::new(Status::InvalidArgument, message));
        };
        let fix = |unit: &mut MigrationUnit| block.is_live_at(start) && unit.exported.insert(start);
        export(location).inspect(|_| _ = self.movable.inner.lock().units.edit(start, fix))
    }

    /// Drops a reference to a shared block, unless it is the last one. Returns whether it did.
    pub fn unshare(&self, start: Address) -> bool {
        let shares = &mut self.shares.lock();
        let Some(others) = shares.remove(&start) else { return false };
        shares.extend((others > 1).then_some((start, others - 1)));
        true
    }

    /// Forgets all references, because every block is being freed.
    pub fn clear(&self) {
        self.shares.lock().clear();
    }

    pub fn references(&self, block: Block) -> u32 {
        let others = block.state().is_shared().then(|| self.shares.lock().get(&block.start()).copied());
        1 + others.flatten().unwrap_or(0)
    }
}
