//! The default pools: one per device, made on first use from `GPUARENA_OPTIONS` and the program's own options. In a
//! preloaded process, the default pool is also the one that serves the device's primary context.

use std::sync::atomic::{AtomicPtr, Ordering};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::{Handle, check_running, create, open_driver};
use crate::base::{Backend, Error, Options, PageMode, Result, Status, ram_bytes};
use crate::driver;
use crate::pool::Pool;

pub(super) const MOST_DEVICES: usize = 128;

static POOLS: [AtomicPtr<Handle>; MOST_DEVICES] =
    [const { AtomicPtr::new(std::ptr::null_mut()) }; MOST_DEVICES];
/// Held while a pool is created. It lists the preload's pools that become default pools if linked code asks for one.
pub(super) static OFFERED: Mutex<Vec<&'static Handle>> = Mutex::new(Vec::new());
/// The backend of the first default pool, which all later ones also use.
static BACKEND: OnceCell<Option<Backend>> = OnceCell::new();
/// The options that the program has set for them, which override the variable.
static OPTIONS: Mutex<String> = Mutex::new(String::new());

fn options() -> Result<Options> {
    Options::resolve(&OPTIONS.lock())
}

/// Sets the options of the default pools. Once one exists, it refuses any that would differ.
pub fn set_default_options(text: &str) -> Result<()> {
    check_running()?;
    let wanted = Options::resolve(text)?;
    let _creating = OFFERED.lock();
    if BACKEND.get().is_some() && wanted.to_string() != options()?.to_string() {
        let message = "a default pool exists already; set its options before the first allocation";
        return Err(Error::new(Status::InvalidArgument, message));
    }
    *OPTIONS.lock() = text.into();
    Ok(())
}

/// Returns the calling thread's device, on the backend of the default pools.
pub(super) fn current_device() -> Result<i32> {
    check_running()?;
    match BACKEND.get() {
        Some(&backend) => driver::current_device(backend),
        None => driver::current_device(options()?.backend),
    }
}

/// Returns the default pool of `device`, which may be -1 for the current one. A pool whose context was lost is
/// replaced.
pub fn default_pool(device: i32) -> Result<&'static Handle> {
    check_running()?;
    let device = if device == -1 { current_device()? } else { device };
    let slot = usize::try_from(device).ok().and_then(|device| POOLS.get(device)).ok_or_else(|| {
        Error::new(
            Status::NoDevice,
            format!("there is no device {device}; pass an ordinal, or -1 for the current one"),
        )
    })?;
    if let Some(handle) = existing(device) {
        return Ok(handle);
    }
    let backend = |options: &Options| BACKEND.get().copied().unwrap_or(options.backend);
    // These two calls come before our lock is taken. They need the dynamic loader's lock, and a thread that holds that
    // lock may be waiting for ours.
    driver::current_device(backend(&options()?))?;
    let is_preloaded = driver::is_preloaded();
    let offered = OFFERED.lock();
    existing(device).map(Ok).unwrap_or_else(|| {
        let mut options = options()?;
        let backend = backend(&options);
        // The preload's pool was made from the variable alone.
        let may_share = matches!(backend, None | Some(Backend::Cuda))
            && Options { backend: None, ..options.clone() }
                == Options { backend: None, ..Options::resolve("")? };
        let is_fit =
            |pool: &Pool| may_share && pool.driver().device().ordinal == device && !pool.driver().is_lost();
        let handle = if let Some(&handle) = offered.iter().find(|handle| handle.pool().is_some_and(is_fit)) {
            handle.open()?.pool.drop_preload_defaults(&options, ram_bytes().unwrap_or(0));
            handle
        } else {
            // The preload may serve `cudaMallocHost` from this pool, and only slabs pass every query for pinned memory.
            if is_preloaded && options.host_pages == PageMode::Auto {
                options.host_pages = PageMode::Slabs;
            }
            let options = Options { device: Some(device), backend, ..options };
            create(open_driver(&options)?, options)?
        };
        BACKEND.get_or_init(|| backend);
        handle.open()?.mark_default();
        slot.store(std::ptr::from_ref(handle).cast_mut(), Ordering::Release);
        Ok(handle)
    })
}

/// Returns the default pool of `device` if it has been made, and its context is not lost.
pub(super) fn existing(device: i32) -> Option<&'static Handle> {
    // SAFETY: a slot is null or holds a handle, and handles are never freed.
    let handle = unsafe { POOLS.get(device as usize)?.load(Ordering::Acquire).as_ref() }?;
    (!handle.get()?.abandon_if_lost()).then_some(handle)
}
