//! Hooks the two ways in which a program finds the driver's functions by name: `dlsym` and `cuGetProcAddress`.
//! The CUDA runtime uses both, and links to no function of the driver.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use gpuarena_gpu_sys::{Code, GetProcAddress, GetProcAddressV2, PER_THREAD_DEFAULT_STREAM, SUCCESS};

use crate::hooks::{self, Hook, hooks};
use crate::loader::{self, Dlsym};
use crate::pool;

hooks! {
    even_if_nested, real;
    [cuGetProcAddress @ 11030] (name: *const c_char, entry: *mut *mut c_void, version: c_int, flags: u64) =>
        substitute(real(), name, entry, version, flags);
    [cuGetProcAddress_v2 @ 12000]
        (name: *const c_char, entry: *mut *mut c_void, version: c_int, flags: u64, status: *mut c_int) =>
        substitute(real(), name, entry, version, flags);
}

// `gpu-sys` compares these two types with cuda.h.
const _: (GetProcAddress, GetProcAddressV2) = (cuGetProcAddress, cuGetProcAddress_v2);

fn all_hooks() -> impl Iterator<Item = &'static Hook> {
    hooks::all().chain(TABLE.iter().copied())
}

impl Hook {
    /// `cuGetProcAddress` takes names without their suffixes.
    fn is_form_of(&self, name: &CStr) -> bool {
        matches!(self.name.to_bytes().strip_prefix(name.to_bytes()), Some([] | [b'_', ..]))
    }

    fn is_per_thread(&self) -> bool {
        [b"_ptsz", b"_ptds"].iter().any(|&suffix| self.name.to_bytes().ends_with(suffix))
    }
}

/// Substitutes our hook for the function that `cuGetProcAddress` found.
///
/// # Safety
/// The arguments are those of a call that returned `code`.
unsafe fn substitute(
    code: Code,
    name: *const c_char,
    entry: *mut *mut c_void,
    version: c_int,
    flags: u64,
) -> Code {
    if code != SUCCESS {
        return code;
    }
    // SAFETY: the driver accepted both pointers.
    let (name, entry) = unsafe { (CStr::from_ptr(name), &mut *entry) };
    let forms = || all_hooks().filter(|hook| hook.is_form_of(name));
    // The driver may answer with a function that it does not export, and then we choose the hook by version. A newer
    // driver may have a newer form, with other arguments. So we ask again with our hook's version, and compare.
    let by_version = || {
        let per_thread = flags & PER_THREAD_DEFAULT_STREAM != 0 && forms().any(Hook::is_per_thread);
        let offered = forms().filter(|hook| hook.since <= version && hook.is_per_thread() == per_thread);
        let hook = offered.max_by_key(|hook| hook.since).filter(|hook| !hook.real().is_null())?;
        let mut known = null_mut();
        // SAFETY: the address is null or that of `cuGetProcAddress`, and the pointers are valid.
        _ = unsafe {
            let get =
                std::mem::transmute::<*mut c_void, Option<GetProcAddress>>(cuGetProcAddress::HOOK.real())?;
            get(name.as_ptr(), &mut known, hook.since, flags)
        };
        (known == *entry).then_some(hook)
    };
    // A later interposer may answer with our own export, as it may in `dlsym`.
    let is_found = |hook: &&Hook| [hook.real(), (hook.ours)()].contains(entry);
    if !entry.is_null()
        && let Some(hook) = forms().find(is_found).or_else(by_version)
    {
        *entry = (hook.ours)();
    }
    code
}

/// # Safety
/// `name` is a string.
unsafe fn hook_called(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the second byte is read only if the first is not the end. No string function is called for other
    // names, because a sanitizer looks up its own string functions before they are ready.
    let name = unsafe { (*name as u8 == b'c' && *name.add(1) as u8 == b'u').then(|| CStr::from_ptr(name)) }?;
    all_hooks().find(|hook| hook.name == name)
}

/// Returns the function that our `dlsym` jumps to. `caller` is its return address.
unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char, caller: *const c_void) -> Dlsym {
    loader::note_lookup();
    // glibc answers this correctly: an interposer that comes before us finds our hook, and one after us does not.
    if handle == libc::RTLD_NEXT {
        return loader::real_dlsym();
    }
    // SAFETY: the caller of `dlsym` passes a string.
    match unsafe { hook_called(name) } {
        None => loader::next_dlsym(),
        // libgpuarena must not get our hooks, because they call it.
        Some(_) if loader::share_a_library(caller, pool::address_in_library()) => loader::look_beneath,
        // UCX patches the functions that it finds, to learn which addresses are the GPU's. In our hooks it would miss
        // the memory that pools take from the driver, and treat that as the host's.
        Some(_) if loader::is_in_ucx(caller) => loader::look_beneath,
        Some(_) => look_up_hook,
    }
}

unsafe extern "C" fn look_up_hook(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller of `dlsym` passes a string.
    let hook = unsafe { hook_called(name) };
    let real = hook.map_or(null_mut(), |hook| hook.real());
    // SAFETY: these are the arguments of `dlsym`. The program's own look-up comes last, so that `dlerror`
    // reports on that one.
    unsafe {
        // Without a driver our exports stay hidden, or the program would believe that CUDA is there.
        let Some(hook) = hook.filter(|_| !real.is_null()) else { return loader::look_beneath(handle, name) };
        let exported = loader::real_dlsym()(loader::driver(), name);
        match loader::next_dlsym()(handle, name) {
            found if !found.is_null() && (found == real || found == exported) => (hook.ours)(),
            found => found,
        }
    }
}

/// glibc finds the scope of `RTLD_NEXT` and `RTLD_DEFAULT` from its return address, so this must jump and not call.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "endbr64",
        "mov rdx, [rsp]",
        "push rdi",
        "push rsi",
        "push rax", // aligns the stack
        "call {route}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        route = sym route,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "hint #34", // bti c
        "stp x29, x30, [sp, #-32]!",
        "stp x0, x1, [sp, #16]",
        "mov x2, x30",
        "bl {route}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "br x16",
        route = sym route,
    );
}
