//! Names the option that a pool needs under MPI, which takes each mapped page for an allocation of its own.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::base::{PageMode, log};
use crate::space::Space;

const ADVICE: &str = "MPI or UCX is loaded, and may fail or send wrong bytes when given a block of mapped pages. If the \
                      program passes device blocks to MPI, set GPUARENA_OPTIONS=pages=slabs. If it does not, \
                      pages=virtual silences this message";

/// MPI may be loaded at any time, so this looks again whenever the pool has mapped more. It holds the count of mapping
/// calls at which to look next.
pub(super) struct MpiWatch(AtomicU64);

impl MpiWatch {
    pub fn new(device: &Space, mode: PageMode) -> Self {
        Self(if mode == PageMode::Auto && device.policy.virtual_memory { 0 } else { u64::MAX }.into())
    }

    /// It may log, so the caller holds no lock.
    #[inline]
    pub fn check(&self, device: &Space) {
        if device.budget.mapping_calls() >= self.0.load(Relaxed) {
            self.look(device);
        }
    }

    #[cold]
    fn look(&self, device: &Space) {
        static HAS_ADVISED: AtomicBool = AtomicBool::new(false);
        self.0.store(device.budget.mapping_calls() + 1, Relaxed);
        if !HAS_ADVISED.load(Relaxed)
            && device.budget.driver().has_mpi_that_needs_slabs()
            && !HAS_ADVISED.swap(true, Relaxed)
        {
            log::warn(ADVICE);
        }
    }
}
