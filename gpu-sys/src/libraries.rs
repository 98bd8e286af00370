//! Recognises the loaded libraries that pass a program's device pointers to the driver's IPC and RDMA calls.

use std::ffi::{CStr, c_int, c_void};

/// Library names up to the first `.`, `-` or `_`.
const MPI_LIBRARIES: [&[u8]; 5] = [b"libmpi", b"libmpich", b"libucp", b"libuct", b"libucs"];

/// Returns whether `path` is that of an MPI or UCX library.
pub fn is_mpi_library(path: &[u8]) -> bool {
    MPI_LIBRARIES.contains(&library_name(path))
}

/// Returns a library's name without its folder, its version, its variant, and the hash that a Python wheel adds.
pub fn library_name(path: &[u8]) -> &[u8] {
    let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    file.split(|byte| b".-_".contains(byte)).next().unwrap_or_default()
}

/// Calls `is_wanted` for each loaded library until it returns true, and returns whether it did. The arguments are the
/// library's path, which is empty for the program, and the number of libraries that the process has ever loaded.
///
/// This takes no lock that a library's constructor may hold.
pub fn any_library(mut is_wanted: impl FnMut(&CStr, u64) -> bool) -> bool {
    type Visitor<'a> = &'a mut dyn FnMut(&CStr, u64) -> bool;

    unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader passes a record whose name is a string, and the pointer that it was given below.
        let (path, loads, visitor) = unsafe {
            (CStr::from_ptr((*library).dlpi_name), (*library).dlpi_adds, &mut *visitor.cast::<Visitor>())
        };
        visitor(path, loads).into()
    }

    let mut visitor: Visitor = &mut is_wanted;
    // SAFETY: `visit` takes that type, and does not keep it.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) != 0 }
}
