//! What a backend offers for sharing memory with another process.

use std::os::fd::OwnedFd;

use super::PageHandle;
use crate::base::{Address, Location, Result};

/// A page on its way to another process: a file, and the page's place in it. The memory lasts as long as the file.
pub struct SharedPage {
    pub file: OwnedFd,
    pub offset: u64,
}

/// The driver's own name for a slab, which any process can open.
#[derive(Clone, Copy)]
pub struct SharedSlab(pub [u8; 64]);

/// The rules of `Driver` apply.
pub trait Sharing {
    /// Whether the pages at `location` were created so that they can be exported.
    fn exports_pages(&self, location: Location) -> bool;
    /// It does not need the context, which the program may be destroying on another thread.
    fn export_page(&self, page: PageHandle) -> Result<SharedPage>;
    /// The result is mapped and released like a page from `create_page`.
    fn import_page(&self, shared: SharedPage, size: usize) -> Result<PageHandle>;

    /// Returns the device slab that includes `address`, and how far into it that lies.
    fn export_slab(&self, address: Address) -> Result<(SharedSlab, usize)>;
    /// Returns the slab's start in this process. Each call needs a `close_slab`.
    fn open_slab(&self, shared: SharedSlab) -> Result<Address>;
    /// # Safety
    /// `start` came from `open_slab`, and nothing uses that opening afterwards.
    unsafe fn close_slab(&self, start: Address) -> Result<()>;
}
