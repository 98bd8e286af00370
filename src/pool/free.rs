//! Routes frees, of single blocks and of whole scopes.

use std::sync::atomic::Ordering::Relaxed;

use super::Pool;
use crate::base::{Address, Bytes, Error, Location, Result, Status, Stream};
use crate::blocks::{Batch, Block, State};
use crate::fence::FenceStatus;
use crate::space::not_live;
use crate::tags::{Claim, Tag};

impl Pool {
    /// The warm path of a plain block. `deallocate` serves whatever this declines.
    #[inline(always)]
    pub fn deallocate_warm(&self, start: Address, stream: Stream) -> bool {
        self.spaces.blocks.index.candidate(start).is_some_and(|block| self.free_warm(block, start, stream))
    }

    /// Like `deallocate_warm`, for a caller that has looked the block up already.
    #[inline(always)]
    pub fn free_warm(&self, block: Block, start: Address, stream: Stream) -> bool {
        self.slow_path_flags.load(Relaxed) == 0
            && block.state() == State::PLAIN
            && self.spaces.device.free_warm(block, start, stream, State::PLAIN)
    }

    pub fn deallocate(&self, start: Address, stream: Stream) -> Result<()> {
        if start == Address::NULL || self.spaces.check_open().is_err() {
            return Ok(());
        }
        let stream = self.resolve(stream);
        let freed = match self.spaces.blocks.index.live_at(start).filter(|block| !block.state().is_stack()) {
            Some(block) if block.state().is_shared() => self.free_shared(block, start),
            Some(block) => self.free_block(block, start, stream),
            None => self.free_counted(start, stream),
        };
        // If the context is lost, the block is gone already.
        freed.or_else(|error| if error.status() == Status::ContextLost { Ok(()) } else { Err(error) })
    }

    /// Frees a block in the order of the stream that it was allocated on. Where the pool no longer knows that stream, or
    /// other owners have a say, it frees the block with no stream, which covers that one too.
    pub fn deallocate_on_own_stream(&self, start: Address) -> Result<()> {
        let is_plain = |block: &Block| {
            let state = block.state();
            state.location() == Location::Device
                && !(state.is_stack() || state.is_movable() || state.is_shared())
        };
        // A check would wait for the stream by its handle.
        let is_usable = self.spaces.check_open().is_ok() && !self.observer.has_checks();
        let Some(block) =
            self.spaces.blocks.index.live_at(start).filter(|block| is_usable && is_plain(block))
        else {
            return self.deallocate(start, Stream::NONE);
        };
        if self.observer.is_on() {
            self.observer.takes_free(block, self.spaces.device.stream_of(block));
        }
        if matches!(self.spaces.device.free_on_own_stream(block, start), Ok(true)) {
            return Ok(());
        }
        self.hand_back(block, start, Stream::NONE, false)
    }

    /// Frees a block that no work can touch any more. It calls no driver, and never waits for the GPU.
    pub fn deallocate_idle(&self, start: Address) -> Result<()> {
        if start == Address::NULL || self.spaces.check_open().is_err() {
            return Ok(());
        }
        // The caller vouches only for its own work. A shared block has other users, and an ambiguous free may be meant
        // for an earlier block at this address, so neither counts as clean.
        let (block, clean) =
            match self.spaces.blocks.index.live_at(start).filter(|block| !block.state().is_stack()) {
                Some(block) if block.state().is_shared() && self.placement.sharing.unshare(start) => {
                    return Ok(());
                }
                Some(block) => (block, !block.state().is_shared()),
                None => match self.tags.claim(start) {
                    Claim::Unknown => return Err(self.misuse(start)),
                    Claim::Counted => return Ok(()),
                    Claim::Release { block, ambiguous } => (block, !ambiguous),
                },
            };
        let space = self.spaces.at(block.state().location());
        if self.observer.takes_idle_free(block) {
            Ok(())
        } else if block.state().is_movable() {
            self.placement.movable.free_soon(
                block,
                start,
                if clean { FenceStatus::Clean } else { FenceStatus::Unfenced },
            )
        } else if clean {
            space.free_idle(block, start)
        } else {
            space.free_quietly(block, start, false).map(drop)
        }
    }

    /// Applies `max_idle`, which `deallocate_idle` cannot. It does not block for the GPU.
    pub fn cap_idle(&self, location: Location) {
        if self.spaces.check_open().is_ok() {
            self.spaces.at(location).tend_heap(false);
        }
    }

    /// Adds a reference to the block at `start`, which must be on the host.
    pub fn share(&self, start: Address) -> Result<()> {
        self.spaces.check_open().and_then(|()| self.placement.sharing.share(self.live_at(start)?, start))
    }

    pub fn push_tag(&self, tag: Tag) -> Result<()> {
        self.spaces.check_open().map(|()| self.tags.push(tag))
    }

    pub fn pop_tag(&self, tag: Tag) -> Result<()> {
        let blocks = self.placement.movable.free_scope(self.observer.free_scope(self.tags.pop(tag)?), false);
        self.free_together([self.spaces.device.end_lives(&blocks), self.spaces.pinned.end_lives(&blocks)]);
        Ok(())
    }

    pub fn release_all(&self) -> Result<()> {
        self.spaces.fences.require_driver()?;
        let blocks = self.placement.movable.free_scope(self.observer.free_all(self.tags.clear()), true);
        self.placement.sharing.clear();
        self.free_together([&self.spaces.device, &self.spaces.pinned].map(|space| {
            let mut batch = space.end_plain_lives();
            batch.append(space.end_lives(&blocks));
            batch
        }));
        Ok(())
    }

    /// Returns the live block that starts at `start`.
    pub(super) fn live_at(&self, start: Address) -> Result<Block> {
        self.spaces.blocks.index.live_at(start).ok_or_else(|| self.misuse(start))
    }

    fn free_block(&self, block: Block, start: Address, stream: Stream) -> Result<()> {
        let location = block.state().location();
        if self.observer.takes_free(block, stream) {
            return Ok(());
        }
        let reach = if block.state().is_movable() { self.placement.movable.reach() } else { location };
        self.hand_back(block, start, stream, self.spaces.wait_like_free(reach, stream)?)
    }

    /// Gives a block back to its owner. It is `clean` if the caller has waited for every stream.
    pub(super) fn hand_back(&self, block: Block, start: Address, stream: Stream, clean: bool) -> Result<()> {
        let state = block.state();
        if state.is_movable() {
            self.placement.movable.free(block, start, stream, clean)
        } else if clean {
            self.spaces.at(state.location()).free_without_stream(block, start, true)
        } else {
            self.spaces.at(state.location()).free(block, start, stream)
        }?;
        // The pinned space shares `max_idle` with the spare host pages of the movable blocks.
        if state.location() == Location::Host {
            self.placement.movable.cap_idle();
        }
        Ok(())
    }

    /// Drops a reference. Each may have been used on another device, so the last frees the block with no stream.
    fn free_shared(&self, block: Block, start: Address) -> Result<()> {
        self.driver().adopt_current_context();
        if self.placement.sharing.unshare(start) {
            Ok(())
        } else {
            self.free_block(block, start, Stream::NONE)
        }
    }

    /// Frees a stack address, whose block may have been popped already.
    fn free_counted(&self, start: Address, stream: Stream) -> Result<()> {
        let (block, stream) = match self.tags.claim(start) {
            Claim::Unknown => return Err(self.misuse(start)),
            Claim::Counted => return self.spaces.wait_like_free(Location::Host, stream).map(drop).or(Ok(())),
            Claim::Release { block, ambiguous } => (block, if ambiguous { Stream::NONE } else { stream }),
        };
        self.free_anyway(block, start, stream)
    }

    /// Frees a block that nobody could free again, even if its stream is refused or the wait fails.
    pub(super) fn free_anyway(&self, block: Block, start: Address, stream: Stream) -> Result<()> {
        self.free_block(block, start, stream).or_else(|_| self.hand_back(block, start, Stream::NONE, false))
    }

    fn free_together(&self, batches: [Batch; 2]) {
        if self.spaces.check_open().is_ok() {
            self.spaces.free_together(batches);
            self.placement.movable.cap_idle();
        }
    }

    /// Returns the error for an address at which no live block starts.
    fn misuse(&self, address: Address) -> Error {
        match self.block_info(address) {
            Some(block) if block.start != address => {
                let (offset, size, start) = (address - block.start, Bytes(block.size), block.start);
                let message = format!(
                    "{address} lies {offset} bytes into the block of {size} at {start}; pass its start"
                );
                Error::new(Status::InvalidPointer, message)
            }
            _ if !self.options.late_frees => {
                let message = format!(
                    "{}. If a pop freed it, remove the option late_frees=false",
                    not_live(address).message()
                );
                Error::new(Status::InvalidPointer, message)
            }
            _ => not_live(address),
        }
    }
}
