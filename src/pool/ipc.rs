//! Routes exports and imports.

use super::Pool;
use crate::base::{Address, Error, Result, Span, Status};
use crate::blocks::{Block, Note};
use crate::driver::look_for_ucx;
use crate::ipc::{Export, Imported, IpcHandle, next_id};
use crate::space::not_live;

impl Pool {
    /// Returns the handle of the live block at `start`, which is exported unless it has been already.
    pub fn export(&self, start: Address) -> Result<IpcHandle> {
        self.spaces.check_open()?;
        let block = self.live_at(start)?;
        if let Some(handle) = self.spaces.blocks.notes.export_of(block) {
            return Ok(handle);
        }
        self.spaces.fences.require_driver()?;
        look_for_ucx();
        self.placement.sharing.export(block, |location| {
            let export = Export::new(&self.spaces.pages, Span::at(start, block.requested()), location)?;
            self.edit_note(block, start, |note| note.export.get_or_insert(Box::new(export)).handle())
        })
    }

    /// Returns a number that the live block at `start` keeps, and that no other block ever has.
    pub fn block_id(&self, start: Address) -> Result<u64> {
        self.edit_note(self.live_at(start)?, start, |note| *note.id.get_or_insert_with(next_id))
    }

    pub fn import(&self, handle: IpcHandle, weak: bool) -> Result<Imported> {
        self.spaces.check_open().and_then(|()| self.imports.open(handle, weak))
    }

    /// If the context is lost, the import is gone already.
    pub fn close_import(&self, start: Address) -> Result<()> {
        if start == Address::NULL || self.spaces.check_open().is_err() {
            return Ok(());
        }
        self.imports.close(start)
    }

    pub fn find_import(&self, address: Address) -> Result<Imported> {
        let missing =
            || Error::new(Status::InvalidPointer, format!("{address} lies in no open import of this pool"));
        self.imports.around(address).ok_or_else(missing)
    }

    /// Fails if another thread has freed the block meanwhile.
    fn edit_note<T>(&self, block: Block, start: Address, change: impl FnOnce(&mut Note) -> T) -> Result<T> {
        let mut result = None;
        self.spaces.blocks.notes.edit(block, |note| result = block.is_live_at(start).then(|| change(note)));
        result.ok_or_else(|| not_live(start))
    }
}
