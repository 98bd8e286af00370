//! Tells UCX when an exported block is freed.
//!
//! UCX keeps a block's IPC handle with its registration until it sees the block go. It watches for that inside the
//! driver's own free, which a pooled free never reaches.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Acquire};

use crate::loader;

/// `ucm_vm_munmap`, by which a program reports memory that has gone behind UCX's back.
type Unmapped = unsafe extern "C" fn(usize, usize);

static UNMAPPED: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

/// Looks for UCX, which is loaded by the time that it exports a block.
pub fn notice() {
    loader::cached(&UNMAPPED, || loader::function_of_loaded(c"libucm.so.0", c"ucm_vm_munmap"));
}

pub fn report_free(address: usize, size: usize) {
    // SAFETY: the address is null or that of the function, whose library stays loaded and only drops registrations.
    unsafe {
        if let Some(unmapped) = std::mem::transmute::<*mut c_void, Option<Unmapped>>(UNMAPPED.load(Acquire)) {
            unmapped(address, size);
        }
    }
}
