//! A two-level table with one word for each 2 MiB region of the address space.

use std::alloc::Layout;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::base::sync::zeroed::{AtomicPtr, AtomicUsize, alloc_zeroed};
use crate::base::{Address, Error, Result, Status};
use crate::pages::PAGE;

const ADDRESS_BITS: u32 = 48;
const TABLE_REGIONS: usize = 1 << 13;
const TABLE_BYTES: usize = TABLE_REGIONS * PAGE;
const TABLES: usize = (1 << ADDRESS_BITS) / TABLE_BYTES;
/// The alignment of what `leak_zeroed` returns, which leaves the low bits of its address free for flags.
pub const ALIGNMENT: usize = 128;

type Table = [AtomicUsize; TABLE_REGIONS];

/// The second-level tables are never freed, so a reader needs no lock. Zeroed memory is a valid, empty `Regions`.
pub struct Regions([AtomicPtr<Table>; TABLES]);

impl Regions {
    pub const fn new() -> Self {
        Self([const { AtomicPtr::new(null_mut()) }; TABLES])
    }

    #[inline(always)]
    pub fn get(&self, address: Address) -> Option<&AtomicUsize> {
        let table = self.0.get(address.0 / TABLE_BYTES)?.load(Acquire);
        // SAFETY: a table is zeroed before it is published, and is never freed.
        Some(&unsafe { table.as_ref() }?[address.0 / PAGE % TABLE_REGIONS])
    }

    /// Returns zero for a region that was never written.
    #[inline(always)]
    pub fn word(&self, address: Address) -> usize {
        self.get(address).map_or(0, |word| word.load(Acquire))
    }

    /// Makes the region's table if it has none. One thread at a time may call this.
    pub fn get_or_make(&self, address: Address) -> Result<&AtomicUsize> {
        let table = self.0.get(address.0 / TABLE_BYTES).ok_or_else(|| {
            Error::new(
                Status::Unsupported,
                format!("the address {address} has more than {ADDRESS_BITS} bits"),
            )
        })?;
        if table.load(Acquire).is_null() {
            table.store(leak_zeroed(size_of::<Table>())?.cast(), Release);
        }
        Ok(self.get(address).expect("the table is there"))
    }
}

/// Allocates `size` bytes, which is not zero, for the life of the process.
pub fn leak_zeroed(size: usize) -> Result<*mut u8> {
    // SAFETY: the size is not zero.
    let memory = unsafe { alloc_zeroed(Layout::from_size_align(size, ALIGNMENT).expect("a small size")) };
    if memory.is_null() {
        return Err(Error::new(Status::OutOfMemory, "out of host memory for the address index"));
    }
    Ok(memory)
}
