//! The state of the whole process: the list of pools, the default pools, and what happens at fork and exit.

mod defaults;
mod frameworks;
mod lifecycle;
pub mod preload;
mod registry;
mod slots;

pub use defaults::{default_pool, set_default_options};
pub use frameworks::framework_pool;
pub use lifecycle::{Phase, check_running, open_driver, phase, unless_shut_down};
pub use registry::{Handle, Lease, Registered, block_of, create, destroy, pool_of};
pub use slots::{Handled, Slot};
