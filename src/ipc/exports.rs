//! The blocks that this process has exported, and how a lease keeps one from being reused after its free.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::handle::{IpcHandle, Token};
use super::message::Layout;
use super::{next_id, server};
use crate::base::{Error, Location, Result, Span, Status};
use crate::driver::{CaptureWatch, GoneList, GraphLife, tell_ucx_of_free};
use crate::fence::Capture;
use crate::pages::{Page, PageTable};

/// The live exported blocks, by their secrets.
static SOURCES: Mutex<BTreeMap<Token, Arc<Source>>> = Mutex::new(BTreeMap::new());

/// The memory of an exported block. The live block has one reference, and each lease has another, so the pages outlast
/// even their pool.
pub(super) struct Source {
    pub layout: Layout,
    pub pages: Vec<Page>,
    life: Arc<GraphLife>,
}

impl Source {
    pub fn find(secret: Token) -> Result<Arc<Self>> {
        let message =
            "the handle is stale: its block has been freed; keep a block until its import has returned";
        SOURCES.lock().get(&secret).cloned().ok_or_else(|| Error::new(Status::InvalidPointer, message))
    }

    fn of(table: &PageTable, span: Span, location: Location) -> Result<Self> {
        let (sharing, first_page) = (table.driver().sharing()?, table.page_at(span.start));
        let refuse =
            |why: &str| Err(Error::new(Status::Unsupported, format!("the block cannot be exported: {why}")));
        let (slab, offset) = match (first_page, location) {
            (Some(page), _) if sharing.exports_pages(location) => (None, span.start - page.start),
            (None, Location::Device) => sharing.export_slab(span.start).map(|(slab, at)| (Some(slab), at))?,
            (Some(_), Location::Device) => {
                return refuse("this device's pages are not shareable; use pages=slabs");
            }
            (_, Location::Host) => {
                return refuse(
                    "it is in pinned memory that is private to the process; copy it to a device block",
                );
            }
        };
        let pages = first_page.map_or(Vec::new(), |_| table.pages_over(span));
        Ok(Self { layout: Layout { size: span.size(), offset, location, slab }, pages, life: Arc::default() })
    }
}

impl Drop for Source {
    /// The pages go first, so that the pool can release them as soon as it has the block back.
    fn drop(&mut self) {
        self.pages.clear();
        self.life.end();
    }
}

/// Keeps a block's handle valid until it is dropped.
pub struct Export {
    handle: IpcHandle,
    span: Span,
    life: Arc<GraphLife>,
}

impl Export {
    /// Exports the bytes of `span`, whose memory is at `location` and stays there.
    pub fn new(table: &PageTable, span: Span, location: Location) -> Result<Self> {
        let source = Source::of(table, span, location)?;
        let handle = IpcHandle::new(server::start()?, table.driver().device().backend)?;
        let life = source.life.clone();
        SOURCES.lock().insert(handle.secret, Arc::new(source));
        Ok(Self { handle, span, life })
    }

    pub fn handle(&self) -> IpcHandle {
        self.handle
    }

    /// Makes the handle stale. An importer holds an address just as a graph does, so any leases that remain are returned
    /// as a capture, which is gone when the last of them has ended.
    pub fn end(self) -> Option<Arc<Capture>> {
        let leases = Leases(self.life.clone());
        drop(self);
        (!leases.is_gone()).then(|| Capture::new(next_id(), Box::new(leases)))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        tell_ucx_of_free(self.span);
        // The lock is released first, because dropping the pages may call the driver.
        let source = SOURCES.lock().remove(&self.handle.secret);
        drop(source);
    }
}

struct Leases(Arc<GraphLife>);

impl CaptureWatch for Leases {
    fn is_open(&self) -> bool {
        false
    }

    fn is_gone(&self) -> bool {
        self.0.is_over()
    }

    fn tell_when_gone(&self, list: &GoneList, id: u64) -> bool {
        self.0.tell_when_over(list, id);
        true
    }
}
