//! `libgpuarena_preload.so` intercepts a program's calls to `libcuda.so.1`, and serves its allocations from gpuarena,
//! which it uses only through the C ABI.
//!
//! A *hook* is our replacement for a function of the driver. Many functions here take a closure named `real`, which
//! makes the program's original call to the driver. A *pool* is gpuarena's, and a *mempool* is a `CUmemoryPool`.
//!
//! A module uses only those declared before it. The blank lines keep rustfmt from sorting them.

mod process;

mod link;

mod loader;

mod cuda;

mod nesting;

mod pool;

mod settings;

mod summary;
mod sync;

mod captures;

mod context;

mod fence;

mod idle_stream;

mod postponed;

mod whole;

mod allocator;

mod contexts;

mod streams;

mod mempools;

mod mempool_stats;

mod ledger;

mod waits;

mod shortage;

mod peers;

mod lifecycle;

mod primaries;

mod memory;

mod stream_ordered;

mod frees;

mod copies;

mod ipc;

mod queries;

mod hooks;

mod lookup;
