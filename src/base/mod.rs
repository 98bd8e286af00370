//! What every layer shares: plain types, errors, options and the log.

pub mod addresses;
mod background;
pub mod barrier;
mod callers;
mod error;
pub mod fallible;
pub mod log;
mod options;
mod ram;
mod request;
mod span;
mod spin;
pub(crate) mod sync;
mod thread_key;
mod types;

pub use background::{run_on_a_full_stack, spawn_background, spawn_detached};
pub use callers::find_caller;
pub use error::{Error, Result, Status};
pub use options::{Backend, OPTIONS, OPTIONS_VARIABLE, Options, PageMode, Size};
pub use ram::{available_ram, default_host_limit, ram_bytes};
pub use request::{Kind, Request};
pub use span::Span;
pub use spin::{SpinGuard, SpinLock};
pub use thread_key::ThreadKey;
pub use types::{Address, BLOCK_ALIGNMENT, Bytes, GIB, KIB, Location, MIB, Stream, spread};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
