//! Shares a page as a place in the memory file that holds it.

use super::files::Extent;
use super::{Host, fresh_id, unknown_page};
use crate::base::{Address, Error, Location, Result, Status};
use crate::driver::{PageHandle, SharedPage, SharedSlab, Sharing};

impl Sharing for Host {
    fn exports_pages(&self, _: Location) -> bool {
        true
    }

    fn export_page(&self, page: PageHandle) -> Result<SharedPage> {
        match &self.pages.lock().get(&page).ok_or_else(unknown_page)?.0[..] {
            [extent] => extent.export(),
            _ => Err(Error::new(Status::Unsupported, "a page is larger than a file may be; raise ulimit -f")),
        }
    }

    /// The page counts as host memory, because it takes nothing from this process's device.
    fn import_page(&self, shared: SharedPage, size: usize) -> Result<PageHandle> {
        let (extent, page) = (Extent::import(shared, size)?, PageHandle(fresh_id()));
        self.pages.lock().insert(page, (vec![extent], Location::Host));
        Ok(page)
    }

    fn export_slab(&self, _: Address) -> Result<(SharedSlab, usize)> {
        Err(slabs_are_private())
    }

    fn open_slab(&self, _: SharedSlab) -> Result<Address> {
        Err(slabs_are_private())
    }

    unsafe fn close_slab(&self, _: Address) -> Result<()> {
        Err(slabs_are_private())
    }
}

fn slabs_are_private() -> Error {
    Error::new(Status::Unsupported, "the host backend's slabs are private to a process; use pages=virtual")
}
