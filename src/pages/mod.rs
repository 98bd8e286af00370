//! Physical memory: the limit, the page table, and slabs for drivers that cannot map pages.
//!
//! This layer knows nothing of blocks or streams. Its callers must make sure that no GPU work uses what they give up.

mod addresses;
mod budget;
mod layout;
mod page;
mod reservation;
mod slab;
mod survivor;
mod table;

pub use addresses::AddressPool;
pub use budget::{Budget, LARGEST_LIMIT};
pub use layout::{BIG_PAGE, populate};
pub use page::{Page, bytes_of};
pub use reservation::Reservation;
pub use slab::{ForeignSlab, Slab};
pub use survivor::Survivor;
pub use table::PageTable;

pub use crate::driver::PAGE;
