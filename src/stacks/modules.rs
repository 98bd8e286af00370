//! Finds the program or shared library that an address lies in.
//!
//! A library may be unloaded, and another loaded at its addresses. So the loader is asked every time, and a `Module`
//! stands for one file at one place.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::interned::{Interned, mix};
use super::names::is_runtime_library;
use super::registers::address_of_dl_find_object;

/// The start of a module has its program headers and its build id, which tell it from another build.
const HEAD_BYTES: usize = 1024;
const SMALLEST_PAGE: usize = 4096;

pub struct Module {
    pub layout: Layout,
    /// The loader's name for it, which is empty for the program.
    name: CString,
    pub path: PathBuf,
    /// It is the file that the kernel started.
    is_executable: bool,
    head: [u8; HEAD_BYTES],
    /// Its frames are left out of every stack.
    pub is_hidden: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Layout {
    pub addresses: Range<usize>,
    /// What the loader added to the addresses in the file.
    pub bias: usize,
    /// The address of `.eh_frame_hdr`, or zero.
    pub unwind_index: usize,
}

impl Module {
    /// # Safety
    /// If a module includes `address`, it must stay loaded during the call, as one with a frame on this stack does.
    pub unsafe fn around(address: usize) -> Option<&'static Self> {
        static MODULES: Interned<Module> = Interned::new();
        let (layout, name) = match address_of_dl_find_object() {
            0 => by_iteration(address),
            // SAFETY: that is the function's signature.
            function => by_search(unsafe { std::mem::transmute::<usize, FindObject>(function) }, address),
        }?;
        let first_page = layout.addresses.start & !(SMALLEST_PAGE - 1);
        // SAFETY: the loader keeps a loaded module's name, and its first page is mapped.
        let (name, head) = unsafe { (CStr::from_ptr(name), &*(first_page as *const [u8; HEAD_BYTES])) };
        let is_it = |known: &Self| known.layout == layout && known.head == *head && *known.name == *name;
        Some(
            MODULES.get_or_insert(mix(0, first_page as u64), is_it, || Self::new(layout.clone(), name, head)),
        )
    }

    #[cold]
    fn new(layout: Layout, name: &CStr, head: &[u8; HEAD_BYTES]) -> Self {
        // SAFETY: the auxiliary vector has the path by which the program was started, as a C string.
        let started_as = || unsafe { CStr::from_ptr(libc::getauxval(libc::AT_EXECFN) as *const c_char) };
        // SAFETY: the call only reads that vector. No loader is listed in it if the loader was itself run as a command.
        let is_executable = name.is_empty() && unsafe { libc::getauxval(libc::AT_BASE) } != 0;
        let given =
            Path::new(OsStr::from_bytes(if name.is_empty() { started_as() } else { name }.to_bytes()));
        let path = if is_executable { std::env::current_exe() } else { std::path::absolute(given) };
        let path = path.unwrap_or(given.into());
        let is_hidden = is_runtime_library(&path);
        Self { layout, name: name.into(), path, is_executable, head: *head, is_hidden }
    }

    /// Returns a path that opens the module's file. For the program it works even after the file was replaced.
    pub fn file(&self) -> &Path {
        if self.is_executable { Path::new("/proc/self/exe") } else { &self.path }
    }

    /// Returns whether `contents`, read from `file`, are what was loaded.
    pub fn was_loaded_from(&self, contents: &[u8]) -> bool {
        self.is_executable || contents.starts_with(&self.head)
    }
}

/// glibc's `struct dl_find_object`, and the public start of its `struct link_map`.
#[repr(C)]
struct FoundObject {
    flags: u64,
    start: usize,
    end: usize,
    link_map: *const LinkMap,
    unwind_index: usize,
    reserved: [u64; 7],
}

#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
}

type FindObject = unsafe extern "C" fn(address: usize, found: *mut FoundObject) -> c_int;

fn by_search(find_object: FindObject, address: usize) -> Option<(Layout, *const c_char)> {
    // SAFETY: the result is plain data, and a success leaves a loaded module's link map in it.
    unsafe {
        let mut found: FoundObject = std::mem::zeroed();
        (find_object(address, &mut found) == 0).then(|| {
            let FoundObject { start, end, link_map, unwind_index, .. } = found;
            (Layout { addresses: start..end, bias: (*link_map).bias, unwind_index }, (*link_map).name)
        })
    }
}

/// This takes the lock of the loader's list, as throwing an exception does on the same glibc. The loader holds that
/// lock only to edit the list, and not while constructors or destructors run.
fn by_iteration(address: usize) -> Option<(Layout, *const c_char)> {
    type Search = (usize, Option<(Layout, *const c_char)>);

    unsafe extern "C" fn visit(module: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader passes a module with that many headers, and the pointer that it was given below.
        let (module, (address, found), headers) = unsafe {
            let headers = std::slice::from_raw_parts((*module).dlpi_phdr, (*module).dlpi_phnum.into());
            (&*module, &mut *search.cast::<Search>(), headers)
        };
        let bias = module.dlpi_addr as usize;
        let segments = |kind| {
            let of_kind = headers.iter().filter(move |header| header.p_type == kind);
            of_kind.map(|header| (bias.wrapping_add(header.p_vaddr as usize), header.p_memsz as usize))
        };
        if *address >= bias
            && let Some((start, _)) = segments(libc::PT_LOAD).next()
            && let Some((last, size)) = segments(libc::PT_LOAD).next_back()
            && (start..last + size).contains(address)
        {
            let unwind_index = segments(libc::PT_GNU_EH_FRAME).next().map_or(0, |(start, _)| start);
            *found = Some((Layout { addresses: start..last + size, bias, unwind_index }, module.dlpi_name));
        }
        found.is_some().into()
    }

    let mut search: Search = (address, None);
    // SAFETY: `search` outlives the call, and has the type that `visit` expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_glibc_finds_the_same_modules() {
        for address in [by_iteration as *const () as usize, libc::getpid as *const () as usize] {
            // SAFETY: neither the program nor the C library is ever unloaded.
            let (module, (layout, name)) =
                (unsafe { Module::around(address) }.unwrap(), by_iteration(address).unwrap());
            assert_eq!((layout.bias, layout.unwind_index), (module.layout.bias, module.layout.unwind_index));
            // SAFETY: as above.
            assert_eq!(unsafe { CStr::from_ptr(name) }, &*module.name);
        }
        assert!(by_iteration(4096).is_none());
    }
}
