//! Recognises the libraries that pass a program's device pointers to the driver's IPC and RDMA calls.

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
