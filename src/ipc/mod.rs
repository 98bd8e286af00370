//! Shares blocks between the processes of one user.
//!
//! A handle names an exporter's socket and holds a block's secret. The importer presents the secret, gets a *lease* on
//! the block, fetches its pages as file descriptors, and maps them. While a lease lasts, a freed block is not reused. A
//! lease ends when it is returned, or when its connection has closed and its process has ended.
//!
//! This layer knows nothing of blocks. The locks here are innermost, and that of the exports is never held during a
//! driver call, so any free may end an export.

mod departure;
mod exports;
mod handle;
mod imports;
mod link;
mod message;
mod server;
mod socket;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use exports::Export;
pub use handle::IpcHandle;
pub use imports::{Imported, Imports};
pub use server::stop_serving;

/// Returns an id for a block or an import. Ids start far above the driver's buffer ids and capture ids.
pub fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 62);
    NEXT.fetch_add(1, Relaxed)
}
