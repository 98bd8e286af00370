//! Calls the dynamic loader without going through our own `dlsym`.
//!
//! Nothing here takes a lock or needs a constructor, because `dlsym` is called before constructors run, under the
//! loader's lock, and from inside other interposers' `malloc`.

use std::ffi::{CStr, c_char, c_void};
use std::hint::black_box;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use gpuarena_gpu_sys::{any_library, is_mpi_library, library_name};

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The oldest symbol version of `dlsym` on each architecture, which every later glibc keeps.
const DLSYM_VERSION: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// Counts the calls to `dlsym`.
static LOOKUPS: AtomicU64 = AtomicU64::new(1);

/// Calls `find` until it returns an address, and keeps that in `slot`. Threads that race find the same address.
/// The slot is ordered, so that a thread that reads it also sees what the loader wrote into that library.
pub fn cached(slot: &AtomicPtr<c_void>, find: impl FnOnce() -> *mut c_void) -> *mut c_void {
    let mut found = slot.load(Acquire);
    if found.is_null() {
        found = find();
        slot.store(found, Release);
    }
    found
}

/// Returns glibc's own `dlsym`.
pub fn real_dlsym() -> Dlsym {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: both strings end in NUL.
    let find = || unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), DLSYM_VERSION.as_ptr()) };
    // SAFETY: the address is null or that of glibc's `dlsym`.
    unsafe { std::mem::transmute::<*mut c_void, Option<Dlsym>>(cached(&REAL, find)) }
        .unwrap_or_else(|| std::process::abort())
}

/// Returns the `dlsym` that the program would call without us: that of a later interposer, or else glibc's.
pub fn next_dlsym() -> Dlsym {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: the name ends in NUL.
    let find = || unsafe { look_past_us(c"dlsym".as_ptr()) };
    // SAFETY: the address is null or that of a `dlsym`.
    unsafe { std::mem::transmute::<*mut c_void, Option<Dlsym>>(cached(&NEXT, find)) }
        .unwrap_or_else(real_dlsym)
}

/// # Safety
/// `name` is a string.
unsafe fn look_past_us(name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise. `black_box` keeps the call from becoming a jump, after which glibc would look
    // past our caller and not past us.
    black_box(unsafe { real_dlsym()(libc::RTLD_NEXT, name) })
}

/// Answers a look-up as if we were not loaded. A later interposer may answer with our hook, because the loader binds
/// the address of its own function to the first definition. We then return the definition after ours.
///
/// # Safety
/// The arguments are those of `dlsym`.
pub unsafe extern "C" fn look_beneath(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    unsafe {
        let found = next_dlsym()(handle, name);
        if share_a_library(found, look_beneath as *const c_void) { look_past_us(name) } else { found }
    }
}

fn library_of(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: zeros are a valid record, and `dladdr` takes any address.
    unsafe {
        let mut library = std::mem::zeroed::<libc::Dl_info>();
        (libc::dladdr(address, &mut library) != 0).then_some(library)
    }
}

pub fn share_a_library(first: *const c_void, second: *const c_void) -> bool {
    let base = |address| library_of(address).map(|library| library.dli_fbase);
    base(first).is_some_and(|first| Some(first) == base(second))
}

/// Whether `address` is in `libucm`, where UCX watches memory, or in one of its modules.
pub fn is_in_ucx(address: *const c_void) -> bool {
    // SAFETY: the loader's record names its library with a string.
    let path = library_of(address).map(|library| unsafe { CStr::from_ptr(library.dli_fname) });
    path.is_some_and(|path| library_name(path.to_bytes()) == b"libucm")
}

/// Returns the driver's handle, or null if the program has not loaded it. We never load it and never close it.
pub fn driver() -> *mut c_void {
    static DRIVER: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: the name ends in NUL, and `RTLD_NOLOAD` runs no constructor.
    cached(&DRIVER, || unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })
}

/// Returns the function of the loaded driver, or of a later interposer, that has this name. Returns null if none has.
pub fn driver_function(name: &CStr) -> *mut c_void {
    // SAFETY: the handle stays open, and the name ends in NUL.
    let function = unsafe { look_beneath(driver(), name.as_ptr()) };
    if function.is_null() {
        // SAFETY: it has no precondition. This clears our failure, so that the program's next `dlerror` is its own.
        unsafe { libc::dlerror() };
    }
    function
}

/// Makes `has_mpi` search again. A program that loads a library also looks something up in it.
pub fn note_lookup() {
    LOOKUPS.fetch_add(1, Relaxed);
}

/// Whether an MPI or UCX library is loaded, or once was.
pub fn has_mpi() -> bool {
    static FOUND: AtomicBool = AtomicBool::new(false);
    static SEARCHED_AT: AtomicU64 = AtomicU64::new(0);
    let lookups = LOOKUPS.load(Relaxed);
    if SEARCHED_AT.load(Acquire) != lookups {
        FOUND.fetch_or(any_library(|path, _| is_mpi_library(path.to_bytes())), Relaxed);
        SEARCHED_AT.store(lookups, Release);
    }
    FOUND.load(Relaxed)
}
