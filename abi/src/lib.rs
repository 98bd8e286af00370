//! The structs, callback types and constants of `gpuarena.h`, which the library and the preload share. Their doc
//! comments become the header's, so they are written to the C reader.
#![allow(non_camel_case_types)]

mod blocks;
mod fallback;
mod heap;
mod inspect;
mod ipc;
mod pools;
mod query;
mod status;

pub use blocks::*;
pub use fallback::*;
pub use heap::*;
pub use inspect::*;
pub use ipc::*;
pub use pools::*;
pub use query::*;
pub use status::*;

/// The version of this header. `gpuarena_version` gives that of the library, which may be later.
pub const GPUARENA_VERSION_MAJOR: u32 = 0;
pub const GPUARENA_VERSION_MINOR: u32 = 2;
pub const GPUARENA_VERSION_PATCH: u32 = 0;

/// In place of a stream: the block may be in use on any. `cbindgen.toml` has its C spelling.
/// cbindgen:ignore
pub const GPUARENA_NO_STREAM: *mut std::ffi::c_void = std::ptr::without_provenance_mut(usize::MAX);
