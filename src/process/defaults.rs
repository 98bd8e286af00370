//! The default pools: one per device, made on first use from `GPUARENA_OPTIONS` and the program's own options.

use std::sync::atomic::{AtomicPtr, Ordering};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::{Handle, check_running, create, open_driver};
use crate::base::{Backend, Error, Options, Result, Status};
use crate::driver;

pub(super) const MOST_DEVICES: usize = 128;

static POOLS: [AtomicPtr<Handle>; MOST_DEVICES] =
    [const { AtomicPtr::new(std::ptr::null_mut()) }; MOST_DEVICES];
static CREATING: Mutex<()> = Mutex::new(());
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
    let _creating = CREATING.lock();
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
    let usable = || {
        // SAFETY: a slot is null or holds a handle, and handles are never freed.
        let handle = unsafe { slot.load(Ordering::Acquire).as_ref() }?;
        (!handle.pool()?.abandon_if_lost()).then_some(handle)
    };
    if let Some(handle) = usable() {
        return Ok(handle);
    }
    let backend = |options: &Options| BACKEND.get().copied().unwrap_or(options.backend);
    // This loads the driver before our lock is taken. Loading needs the dynamic loader's lock, and a thread that holds
    // that lock may be waiting for ours.
    driver::current_device(backend(&options()?))?;
    let _creating = CREATING.lock();
    usable().map(Ok).unwrap_or_else(|| {
        let options = options()?;
        let backend = backend(&options);
        let options = Options { device: Some(device), backend, ..options };
        let handle = create(open_driver(&options)?, options)?;
        BACKEND.get_or_init(|| backend);
        handle.open()?.mark_default();
        slot.store(std::ptr::from_ref(handle).cast_mut(), Ordering::Release);
        Ok(handle)
    })
}
