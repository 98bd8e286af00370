//! Recognises the libraries that pass a program's device pointers to the driver's IPC and RDMA calls.

/// Library names up to the first `.`, `-` or `_`.
const MPI_LIBRARIES: [&[u8]; 5] = [b"libmpi", b"libmpich", b"libucp", b"libuct", b"libucs"];

/// Returns whether `path` is that of an MPI or UCX library.
pub fn is_mpi_library(path: &[u8]) -> bool {
    let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    MPI_LIBRARIES.contains(&file.split(|byte| b".-_".contains(byte)).next().unwrap_or_default())
}
