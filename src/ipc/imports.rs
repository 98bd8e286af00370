//! The blocks of other processes that a pool has mapped. They have their own page table, and count against no limit.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::handle::IpcHandle;
use super::link::{Lease, Links};
use super::message::Layout;
use super::next_id;
use crate::base::{Address, Error, Location, Result, Span, Status};
use crate::driver::Driver;
use crate::fence::Fences;
use crate::pages::{Budget, ForeignSlab, Page, PageTable, Reservation};

/// An import as its user sees it.
#[derive(Clone, Copy)]
pub struct Imported {
    pub span: Span,
    pub id: u64,
}

/// Dropping it unmaps the memory without waiting for the GPU, and then returns the lease.
struct Import {
    _memory: Box<dyn Send + Sync>,
    lease: Option<Lease>,
    imported: Imported,
    location: Location,
    opens: u64,
}

#[derive(Default)]
struct State {
    open: HashMap<IpcHandle, Import>,
    /// The open imports by start and id. Two weak ones have the same start if a slab's bytes were reused.
    by_start: BTreeMap<(Address, u64), IpcHandle>,
    /// Queued work may still use these.
    closed: Vec<Import>,
}

/// Its lock is never held during a driver call or a wait for an exporter.
pub struct Imports {
    table: Arc<PageTable>,
    fences: Arc<Fences>,
    links: Links,
    state: Mutex<State>,
}

impl Imports {
    pub fn new(driver: Arc<dyn Driver>, fences: Arc<Fences>) -> Self {
        Self { table: PageTable::new(driver), fences, links: Links::default(), state: Mutex::default() }
    }

    /// Maps the block of `handle`, or counts one more opening of it. Unless it is `weak`, the import keeps its lease.
    pub fn open(&self, handle: IpcHandle, weak: bool) -> Result<Imported> {
        handle.require_backend(self.table.driver().device().backend)?;
        if let Some(import) = self.state.lock().open.get_mut(&handle).filter(|import| import.lease.is_some())
        {
            import.opens += 1;
            return Ok(import.imported);
        }
        self.fences.require_driver()?;
        // A weak import takes a lease too, which proves that the block is live, and keeps it so while it is mapped.
        let (lease, layout) = self.links.lease(handle)?;
        let mut mapped = None;
        let mut state = self.state.lock();
        if !state.open.contains_key(&handle) {
            drop(state);
            mapped = Some(self.map(&lease, layout)?);
            state = self.state.lock();
        }
        // Another thread may have mapped the block meanwhile. What is not needed is dropped after the lock.
        let State { open, by_start, .. } = &mut *state;
        let import = open.entry(handle).or_insert_with(|| mapped.take().expect("a new import was mapped"));
        by_start.insert((import.imported.span.start, import.imported.id), handle);
        import.opens += 1;
        if !weak && import.lease.is_none() {
            import.lease = Some(lease);
        }
        Ok(import.imported)
    }

    /// Undoes one `open`. The last waits for the GPU if it may, and otherwise leaves the unmapping to `settle`.
    pub fn close(&self, start: Address) -> Result<()> {
        let mut state = self.state.lock();
        let Some((&key, &handle)) = state.by_start.range((start, 0)..=(start, u64::MAX)).next() else {
            let message =
                format!("{start} is not an open import of this pool; pass what gpuarena_import gave");
            return Err(Error::new(Status::InvalidPointer, message));
        };
        let import = state.open.get_mut(&handle).expect("both maps have every open import");
        import.opens -= 1;
        if import.opens == 0 {
            state.by_start.remove(&key);
            let import = state.open.remove(&handle);
            state.closed.extend(import);
            drop(state);
            let _ = self.settle();
        }
        Ok(())
    }

    /// Waits for the GPU and unmaps the closed imports, if there are any.
    pub fn settle(&self) -> Result<()> {
        // The list is taken first, because the wait does not cover a later close.
        let closed = std::mem::take(&mut self.state.lock().closed);
        self.wait_for(reach_of(&closed)).inspect_err(|_| self.state.lock().closed.extend(closed))
    }

    /// Waits for the GPU if anything is mapped, after which the imports may be dropped.
    pub fn quiesce(&self) -> Result<()> {
        let state = self.state.lock();
        let reach = reach_of(state.open.values().chain(&state.closed));
        drop(state);
        self.wait_for(reach)
    }

    /// Unmaps everything after the context was lost.
    pub fn abandon(&self) {
        let state = std::mem::take(&mut *self.state.lock());
        drop(state);
    }

    /// Returns the open import that includes `address`.
    pub fn around(&self, address: Address) -> Option<Imported> {
        let state = self.state.lock();
        let (_, handle) = state.by_start.range(..=(address, u64::MAX)).next_back()?;
        Some(state.open[handle].imported).filter(|imported| address < imported.span.end)
    }

    /// See `PageTable::refresh_access`.
    pub fn refresh_access(&self) -> Result<()> {
        self.table.refresh_access()
    }

    /// A plain wait could spoil a capture that is announced while it lasts, so that is made only if a fence
    /// fails, as it does after a fault.
    fn wait_for(&self, reach: Option<Location>) -> Result<()> {
        let (Some(reach), fences) = (reach, &self.fences) else { return Ok(()) };
        fences.require_driver()?;
        fences.driver().adopt_current_context_unless_lost();
        match fences.after_all(reach).and_then(|fence| fences.wait_each(&[fence])) {
            Err(error) if error.status() != Status::Capturing => fences.quiesce(reach),
            other => other,
        }
    }

    fn map(&self, lease: &Lease, Layout { size, offset, location, slab }: Layout) -> Result<Import> {
        let (start, _memory): (_, Box<dyn Send + Sync>) = match slab {
            Some(slab) => {
                ForeignSlab::open(&self.table, slab).map(|slab| (slab.start(), Box::new(slab) as _))?
            }
            None => {
                let addresses = self.map_pages(lease, offset + size, location)?;
                (addresses.span().start, Box::new(addresses))
            }
        };
        let imported = Imported { span: Span::at(start + offset, size), id: next_id() };
        Ok(Import { _memory, lease: None, imported, location, opens: 0 })
    }

    /// Fetches pages until they cover `size` bytes, and maps them at new addresses.
    fn map_pages(&self, lease: &Lease, size: usize, location: Location) -> Result<Reservation> {
        let budget = Budget::new(self.table.clone(), location, usize::MAX, 0);
        let mut pages = Vec::new();
        while budget.held() < size {
            for (shared, size) in lease.pages_from(pages.len())? {
                pages.push(Page::import(&budget, shared, size)?);
            }
        }
        let addresses = Reservation::new(&self.table, 0, budget.held())?;
        self.table.map(addresses.span().start, &pages, budget.access()).map(|()| addresses)
    }
}

/// Returns the memory whose users a wait must cover. More contexts reach host memory than device memory.
fn reach_of<'a>(imports: impl IntoIterator<Item = &'a Import>) -> Option<Location> {
    imports.into_iter().map(|import| import.location).max_by_key(|&location| location == Location::Host)
}
