//! The pools that the preload uses, from a context's first allocation to its end, and the blocks that outlive them.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Release;

use parking_lot::Mutex;

use super::defaults::{OFFERED, existing};
use super::{Handle, create, destroy, open_driver, pool_of};
use crate::base::{Address, Options, Result};
use crate::pages::Survivor;
use crate::pool::Pool;
use crate::space::not_live;

static SURVIVORS: Mutex<BTreeMap<Address, Survivor>> = Mutex::new(BTreeMap::new());

/// Returns a pool for the current context. That of a primary context is shared with linked code, whichever asks first.
pub fn open(options: Options, is_primary: bool) -> Result<&'static Handle> {
    // The driver is loaded before our lock is taken, as for a default pool.
    let driver = open_driver(&options)?;
    let (backend, device) = (driver.device().backend, driver.device().ordinal);
    let is_fit =
        |pool: &Pool| pool.driver().device().backend == backend && !pool.driver().is_other_context_current();
    let mut offered = is_primary.then(|| OFFERED.lock());
    let default = existing(device).filter(|handle| is_primary && handle.pool().is_some_and(is_fit));
    default.and_then(Handle::pool).map_or(&*driver, Pool::driver).leave_mpi_to_the_preload();
    let handle = default.map_or_else(|| create(driver, options), Ok)?;
    handle.open()?.is_attended.store(true, Release);
    offered.iter_mut().for_each(|offered| offered.push(handle));
    Ok(handle)
}

/// Returns the device of the live block at `address`, if that is in a default pool on CUDA.
pub fn default_device(address: Address) -> Option<i32> {
    let owner = pool_of(address)?.get().filter(|owner| owner.is_default())?;
    let device = owner.pool.driver().device();
    (device.backend == "cuda").then_some(device.ordinal)
}

/// Changes `max_idle` for device memory, unless linked code shares the pool and so has chosen it.
pub fn set_max_idle(handle: &'static Handle, cap: usize) -> Result<()> {
    let (registered, _offered) = (handle.open()?, OFFERED.lock());
    if !registered.is_default() {
        registered.pool.set_max_idle(cap);
    }
    Ok(())
}

/// Undoes `open`. If the context has ended, the pool's memory goes, except for the pages under the blocks at `survivors`.
///
/// # Safety
/// No call of the preload's on the pool is in progress.
pub unsafe fn close(handle: &'static Handle, survivors: &[Address]) -> Result<()> {
    let registered = handle.open()?;
    OFFERED.lock().retain(|&other| !std::ptr::eq(other, handle));
    let mut survivors = registered.pool.take_survivors(survivors).into_iter().collect();
    SURVIVORS.lock().append(&mut survivors);
    registered.is_attended.store(false, Release);
    if registered.is_default() {
        registered.abandon_if_lost();
        return Ok(());
    }
    // SAFETY: the caller's promise, and linked code has not been given the pool.
    unsafe { destroy(handle) }
}

/// Releases the pages that only the survivor at `start` was using.
pub fn free_survivor(start: Address) -> Result<()> {
    let survivor = SURVIVORS.lock().remove(&start);
    survivor.map(drop).ok_or_else(|| not_live(start))
}
