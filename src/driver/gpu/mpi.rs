//! Names the option that a pool needs under MPI, which takes each mapped page for an allocation of its own.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use gpuarena_gpu_sys::is_mpi_library;

use crate::base::log;

const ADVICE: &str = "MPI or UCX is loaded, and may fail or send wrong bytes when given a block of mapped pages. If the \
                      program passes device blocks to MPI, set GPUARENA_OPTIONS=pages=slabs. If it does not, \
                      pages=virtual silences this message";

/// The number of libraries that the process had loaded at the last search.
static LOADS: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
struct Search {
    loads: u64,
    has_mpi: bool,
}

/// Gives the advice once. MPI may be loaded at any time, so this is called for each new page. It takes no lock
/// that a library's constructor may hold.
pub(super) fn advise() {
    static HAS_ADVISED: AtomicBool = AtomicBool::new(false);
    let mut search = Search::default();
    // SAFETY: `visit` takes a `Search`, and does not keep it.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    LOADS.store(search.loads, Relaxed);
    if search.has_mpi && !HAS_ADVISED.swap(true, Relaxed) {
        log::warn_under_lock(ADVICE);
    }
}

/// Ends the search at once if no library has been loaded since the last.
unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader passes a record whose name is a string, and the pointer that `advise` gave it.
    let (loads, path, search) = unsafe {
        ((*library).dlpi_adds, CStr::from_ptr((*library).dlpi_name).to_bytes(), &mut *search.cast::<Search>())
    };
    let is_known = search.loads == 0 && loads == LOADS.load(Relaxed);
    search.loads = loads;
    search.has_mpi |= is_mpi_library(path);
    is_known.into()
}
