//! Declarations of CUDA's driver API and of HIP, and the queries on them that need no state. The library and the
//! preload both use them.
//!
//! CUDA's constants come from cudarc, and the tests check every signature and layout against cudarc and the vendors'
//! headers. cudarc's functions are never called: they panic without a driver, and return Rust enums, which must not
//! receive a value that only a newer driver knows. Each user of this crate finds the functions in its own way, and
//! results are plain integers.
//!
//! Outside the tests, only items that cudarc has under every `cuda-*` feature are used.

#[cfg(test)]
#[macro_use]
mod checks;
#[macro_use]
mod entries;

mod common;
mod constants;
mod contexts;
mod cuda;
mod hip;
mod libraries;
mod sharing;
mod types;

pub use common::{Common, UserObjects, VirtualMemory};
pub use constants::*;
pub use contexts::{Contexts, active_primary, within};
pub use cuda::{Cuda, GetProcAddress, GetProcAddressV2};
pub use entries::{Find, Names};
pub use hip::Hip;
pub use libraries::{any_library, is_mpi_library, library_name};
pub use sharing::Sharing;
pub use types::*;
