//! The pools that C holds handles to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::RwLock;

use super::{Handled, Slot};
use crate::base::{Address, Error, Options, Result, Status};
use crate::blocks::{Block, locate};
use crate::driver::Driver;
use crate::pool::Pool;

pub struct Registered {
    is_default: AtomicBool,
    /// The preload is using the pool, and will say when its context has ended and which blocks outlive that.
    pub(super) is_attended: AtomicBool,
    leases: AtomicUsize,
    pub pool: Pool,
}

pub type Handle = Slot<Registered>;

/// The pools that are not destroyed. Hold the lock while using one that was found here. `block_of` does not use the
/// list.
static OPEN_HANDLES: RwLock<Vec<&'static Handle>> = RwLock::new(Vec::new());

impl Handled for Registered {
    const NAME: &'static str = "pool";
    const MAGIC: u64 = u64::from_le_bytes(*b"gpuarena");
}

impl Handle {
    #[inline(always)]
    pub fn pool(&self) -> Option<&Pool> {
        self.get().map(|registered| &registered.pool)
    }
}

impl Registered {
    /// Makes `refuse_if_shared` fail for as long as the lease lives.
    pub fn lease(&'static self) -> Lease {
        self.leases.fetch_add(1, Ordering::Relaxed);
        Lease(self)
    }

    /// Refuses `call`, which frees every block, if a device heap or the rest of the process may own some of them.
    pub fn refuse_if_shared(&self, call: &str) -> Result<()> {
        if self.leases.load(Ordering::Acquire) != 0 {
            let message = format!("{call} refuses a pool that has a device heap; destroy the heap first");
            return Err(Error::new(Status::InvalidArgument, message));
        }
        if !self.is_default() {
            return Ok(());
        }
        let message = format!(
            "{call} refuses a default pool, which the whole process shares; create a pool of your own"
        );
        Err(Error::new(Status::InvalidArgument, message))
    }

    pub(super) fn is_default(&self) -> bool {
        self.is_default.load(Ordering::Relaxed)
    }

    /// Returns whether the pool's context is lost. The pool then gives its pages back, unless the preload will do that.
    pub(super) fn abandon_if_lost(&self) -> bool {
        if self.is_attended.load(Ordering::Acquire) {
            self.pool.driver().is_lost()
        } else {
            self.pool.abandon_if_lost()
        }
    }

    pub(super) fn mark_default(&self) {
        self.is_default.store(true, Ordering::Relaxed);
    }
}

pub struct Lease(&'static Registered);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.leases.fetch_sub(1, Ordering::Release);
    }
}

pub fn create(driver: Arc<dyn Driver>, options: Options) -> Result<&'static Handle> {
    // A new pool often follows a context reset, and needs the pages that the old context's pools still have.
    OPEN_HANDLES
        .read()
        .iter()
        .filter_map(|handle| handle.get())
        .for_each(|known| _ = known.abandon_if_lost());
    let pool = Pool::new(driver, options)?;
    let handle = Handle::new(Registered {
        is_default: false.into(),
        is_attended: false.into(),
        leases: 0.into(),
        pool,
    });
    OPEN_HANDLES.write().push(handle);
    handle.open()?.pool.set_owner(std::ptr::from_ref(handle).expose_provenance());
    Ok(handle)
}

/// # Safety
/// As for `Slot::destroy`.
pub unsafe fn destroy(handle: &'static Handle) -> Result<()> {
    let registered @ Registered { pool, .. } = handle.open()?;
    registered.refuse_if_shared("gpuarena_pool_destroy")?;
    pool.quiesce()?;
    // The result is ignored: findings go to the log, and a pool without checks or without a context has none.
    let _ = pool.observer.check();
    pool.reports().sign_off("before the pool was destroyed");
    pool.set_owner(0);
    OPEN_HANDLES.write().retain(|&other| !std::ptr::eq(other, handle));
    // SAFETY: as the caller promises. It has left the list, so nobody finds it there.
    unsafe { handle.destroy(|_| {}) }
}

/// Writes the final reports of the pools that are still open at exit. No pool is destroyed from then on.
pub(super) fn sign_off_all() {
    let open = OPEN_HANDLES.read().clone();
    for pool in open.iter().filter_map(|handle| handle.pool()) {
        pool.stop_trimming();
        pool.reports().sign_off("before exit");
    }
}

/// Returns the live block that includes `address`, and its pool. It takes no lock.
#[inline(always)]
pub fn block_of(address: Address) -> Option<(&'static Handle, Block)> {
    // SAFETY: `create` made the owner's word from a handle, and handles are never freed.
    locate(address).map(|(owner, block)| (unsafe { &*std::ptr::with_exposed_provenance(owner) }, block))
}

pub fn pool_of(address: Address) -> Option<&'static Handle> {
    block_of(address).map(|(handle, _)| handle)
}
