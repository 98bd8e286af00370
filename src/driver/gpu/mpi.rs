//! Names the option that a pool needs under MPI, which takes each mapped page for an allocation of its own.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use gpuarena_gpu_sys::{any_library, is_mpi_library};

use crate::base::log;

const ADVICE: &str = "MPI or UCX is loaded, and may fail or send wrong bytes when given a block of mapped pages. If the \
                      program passes device blocks to MPI, set GPUARENA_OPTIONS=pages=slabs. If it does not, \
                      pages=virtual silences this message";

/// Gives the advice once. MPI may be loaded at any time, so this is called for each new page.
pub(super) fn advise() {
    static HAS_ADVISED: AtomicBool = AtomicBool::new(false);
    static LOADS_AT_LAST_SEARCH: AtomicU64 = AtomicU64::new(0);
    let (before, mut loads, mut has_mpi) = (LOADS_AT_LAST_SEARCH.load(Relaxed), 0, false);
    // The search ends at once if no library has been loaded since the last.
    any_library(|path, loads_now| {
        (loads, has_mpi) = (loads_now, is_mpi_library(path.to_bytes()));
        has_mpi || loads == before
    });
    LOADS_AT_LAST_SEARCH.store(loads, Relaxed);
    if has_mpi && !HAS_ADVISED.swap(true, Relaxed) {
        log::warn_under_lock(ADVICE);
    }
}
