//! Finds a library's functions in a process where something may have replaced `dlsym`.
//!
//! Clusters enforce a GPU quota that way, so we ask the replacement, as the CUDA runtime does. Our own interposer
//! replaces `dlsym` too, but its hooks call this library, so no function that we find may be one of them or lead there.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::ptr::{NonNull, null_mut};

use gpuarena_gpu_sys::GetProcAddressV2;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
type Function = NonNull<c_void>;

const OUR_INTERPOSER: &CStr = c"libgpuarena_preload.so";

/// A loaded library, which is never closed.
#[derive(Clone, Copy)]
pub(super) struct Loaded(*mut c_void);

impl Loaded {
    /// The error is the loader's message.
    pub fn open(name: &CStr) -> Result<Self, String> {
        Self::open_with(name, 0)
    }

    /// Returns the library only if the process has already loaded it.
    pub fn already(name: &CStr) -> Option<Self> {
        Self::open_with(name, libc::RTLD_NOLOAD).ok()
    }

    fn open_with(name: &CStr, flags: c_int) -> Result<Self, String> {
        // SAFETY: the name is a C string, and names a system library whose constructors are sound to run.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL | flags) };
        if handle.is_null() { Err(take_loader_error()) } else { Ok(Self(handle)) }
    }

    fn ask(self, dlsym: Dlsym, name: &CStr) -> Option<Function> {
        // SAFETY: the handle is open, and the name is a C string.
        let function = NonNull::new(unsafe { dlsym(self.0, name.as_ptr()) });
        take_loader_error();
        function
    }
}

/// Whether `libgpuarena_preload.so` is in this process. It needs the dynamic loader's lock.
pub fn is_preloaded() -> bool {
    Loaded::already(OUR_INTERPOSER).is_some()
}

pub(super) struct Lookup {
    library: Loaded,
    system: Dlsym,
    /// The file of our interposer, if that is loaded.
    ours: Option<CString>,
    /// The `dlsym` of somebody else's interposer.
    foreign: Option<Function>,
}

impl Lookup {
    pub fn new(library: Loaded) -> Self {
        let system = system_dlsym();
        let dlsym_of =
            |loaded: Loaded| loaded.ask(system, c"dlsym").filter(|found| found.as_ptr() != system as _);
        let ours = Loaded::already(OUR_INTERPOSER).and_then(dlsym_of).and_then(file_of);
        let lookup = Self { library, system, ours, foreign: None };
        let Some(first) = dlsym_of(Loaded(libc::RTLD_DEFAULT)) else { return lookup };
        // The loader cannot name the definition after the first, so the preloaded libraries are asked in turn.
        let later = preloaded().into_iter().filter_map(|name| dlsym_of(Loaded::already(&name)?));
        let mut precedes_ours = lookup.ours.is_some();
        let foreign = [first].into_iter().chain(later).find(|&dlsym| {
            precedes_ours &= !lookup.is_ours(dlsym);
            !lookup.is_ours(dlsym) && (!precedes_ours || lookup.calls_the_driver_directly(dlsym))
        });
        Self { foreign, ..lookup }
    }

    /// An interposer may offer functions that the driver lacks, so the driver decides which exist.
    pub fn find(&self, name: &CStr) -> Option<Function> {
        let own = self.library.ask(self.system, name)?;
        Some(self.foreign.and_then(|dlsym| self.ask_interposer(dlsym, name)).unwrap_or(own))
    }

    /// The interposer's `dlsym` may answer with the process's first definition. If that is our hook, this returns the
    /// interposer's own export instead.
    fn ask_interposer(&self, dlsym: Function, name: &CStr) -> Option<Function> {
        // SAFETY: the function is called `dlsym`.
        let answer = self.library.ask(unsafe { std::mem::transmute::<Function, Dlsym>(dlsym) }, name)?;
        let export = || Loaded::already(&file_of(dlsym)?)?.ask(self.system, name);
        if self.is_ours(answer) { export().filter(|&export| !self.is_ours(export)) } else { Some(answer) }
    }

    /// Whether an interposer that precedes ours bypasses our hooks, and so is safe to call. It does if its
    /// `cuGetProcAddress` returns the driver's own function for a name that we hook.
    fn calls_the_driver_directly(&self, dlsym: Function) -> bool {
        const REPLACED: &CStr = c"cuStreamEndCapture";
        const ITS_VERSION: c_int = 10000;
        let driver = self.library.ask(self.system, REPLACED).and_then(file_of);
        let is_drivers = |function| driver.is_some() && file_of(function) == driver;
        [c"cuGetProcAddress_v2", c"cuGetProcAddress"].into_iter().any(|name| {
            let hook = self.library.ask(self.system, name).and_then(|_| self.ask_interposer(dlsym, name));
            let Some(hook) = hook.filter(|&hook| !is_drivers(hook)) else { return false };
            let mut answer = null_mut();
            // SAFETY: this is the signature of the second version. The first lacks the last argument, a null pointer.
            unsafe {
                let get = std::mem::transmute::<Function, GetProcAddressV2>(hook);
                _ = get(REPLACED.as_ptr(), &mut answer, ITS_VERSION, 0, null_mut());
            }
            NonNull::new(answer).is_some_and(is_drivers)
        })
    }

    fn is_ours(&self, function: Function) -> bool {
        self.ours.is_some() && file_of(function) == self.ours
    }
}

/// The names of the preloaded libraries, in the loader's order.
fn preloaded() -> Vec<CString> {
    let from_environment = std::env::var_os("LD_PRELOAD").unwrap_or_default().into_vec();
    let lists = [from_environment, std::fs::read("/etc/ld.so.preload").unwrap_or_default()];
    let names = lists.iter().flat_map(|list| list.split(|&byte| byte == b':' || byte.is_ascii_whitespace()));
    names.filter(|name| !name.is_empty()).filter_map(|name| CString::new(name).ok()).collect()
}

fn file_of(function: Function) -> Option<CString> {
    // SAFETY: the record is plain data, and a success leaves a C string in it.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function.as_ptr(), &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname).into())
    }
}

/// Returns the loader's last error and clears it, so that the program's next `dlerror` does not report our failure.
fn take_loader_error() -> String {
    // SAFETY: dlerror gives NULL or a C string that lasts until this thread's next call to the loader.
    unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned()) }
        .unwrap_or_default()
}

/// The C library's own `dlsym`. Asking the C library's handle keeps preloaded libraries out of the search.
fn system_dlsym() -> Dlsym {
    // It moved into libc in 2.34. Before that, its version is the oldest of the architecture: x86-64, then aarch64.
    let places =
        [(c"libc.so.6", c"GLIBC_2.34"), (c"libdl.so.2", c"GLIBC_2.2.5"), (c"libdl.so.2", c"GLIBC_2.17")];
    for (library, version) in places {
        let Ok(library) = Loaded::open(library) else { continue };
        // SAFETY: the handle is open, and both names are C strings.
        let function = unsafe { libc::dlvsym(library.0, c"dlsym".as_ptr(), version.as_ptr()) };
        if !function.is_null() {
            // SAFETY: every version of dlsym has this signature.
            return unsafe { std::mem::transmute::<*mut c_void, Dlsym>(function) };
        }
        take_loader_error();
    }
    libc::dlsym
}
