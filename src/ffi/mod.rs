//! The C ABI: each function checks, converts and calls down. The doc comments here become `gpuarena.h`, so
//! they are written to the C reader.
//!
//! Every function is unsafe in the same way: a pointer argument must be NULL or valid for what its type says.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod blocks;
mod boundary;
mod fallback;
mod frameworks;
mod heap;
mod inspect;
mod ipc;
mod pools;
mod preload;
mod query;
mod range;
mod status;
mod streams;
mod tags;
mod torch_error;
mod trace;

pub use blocks::*;
pub use fallback::*;
pub use frameworks::*;
pub use gpuarena_abi::*;
pub use heap::*;
pub use inspect::*;
pub use ipc::*;
pub use pools::*;
pub use preload::*;
pub use query::*;
pub use range::*;
pub use status::*;
pub use streams::*;
pub use tags::*;
pub use trace::*;
