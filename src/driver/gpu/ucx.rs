//! Tells UCX when an exported block is freed.
//!
//! UCX keeps a block's IPC handle with its registration until it sees the block go. It watches for that inside the
//! driver's own free, which a pool's free never reaches.

use std::ffi::CString;

use gpuarena_gpu_sys::{any_library, library_name};
use once_cell::sync::OnceCell;

use super::lookup::{Loaded, Lookup};
use crate::base::Span;

/// `ucm_vm_munmap`, by which a program reports memory that has gone behind UCX's back. It is made to be called from
/// inside an allocator.
type Unmapped = extern "C" fn(usize, usize);

static UNMAPPED: OnceCell<Unmapped> = OnceCell::new();

/// Looks for UCX, which is loaded by the time that it has a block exported. It needs the dynamic loader's lock.
pub fn look_for_ucx() {
    if UNMAPPED.get().is_none()
        && let Some(library) = path_of_ucm().and_then(|path| Loaded::already(&path))
        && let Some(function) = Lookup::new(library).find(c"ucm_vm_munmap")
    {
        // SAFETY: this is the function's signature. It takes any range, and its library stays loaded.
        _ = UNMAPPED.set(unsafe { std::mem::transmute::<std::ptr::NonNull<_>, Unmapped>(function) });
    }
}

/// A Python wheel renames its copy, so the library cannot be opened by name. A module of it will do as well.
fn path_of_ucm() -> Option<CString> {
    let mut found = None;
    any_library(|path, _| {
        found = (library_name(path.to_bytes()) == b"libucm").then(|| path.into());
        found.is_some()
    });
    found
}

pub fn tell_ucx_of_free(block: Span) {
    UNMAPPED.get().inspect(|unmapped| unmapped(block.start.0, block.size()));
}
