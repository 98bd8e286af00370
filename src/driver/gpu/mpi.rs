//! Looks for MPI and UCX among the process's libraries.

use std::ffi::{CStr, c_int, c_void};

use gpuarena_gpu_sys::is_mpi_library;

use super::lookup::OUR_INTERPOSER;

#[derive(Default)]
struct Found {
    mpi: bool,
    interposer: bool,
}

/// Returns whether MPI or UCX is loaded, and our interposer is not there to answer its questions about a block.
pub(super) fn asks_the_driver() -> bool {
    unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a record whose name is a string, and the pointer that it was given below.
        let (path, found) =
            unsafe { (CStr::from_ptr((*library).dlpi_name).to_bytes(), &mut *found.cast::<Found>()) };
        found.mpi |= is_mpi_library(path);
        found.interposer |= path.ends_with(OUR_INTERPOSER.to_bytes());
        0
    }
    let mut found = Found::default();
    // SAFETY: `visit` takes a `Found`, and does not keep it.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found.mpi && !found.interposer
}
