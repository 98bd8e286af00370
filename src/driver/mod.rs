//! The contract with a GPU library, and the only code that calls one.

mod contract;
mod gone;
mod gpu;
mod host;
pub mod nvtx;
mod select;
mod sharing;
#[cfg(feature = "sim")]
pub mod sim;
mod upstream;

pub use contract::{
    AccessFlags, Capabilities, CaptureWatch, Device, Driver, Event, Identity, PAGE, PageHandle,
    in_host_function,
};
pub use gone::{GoneList, GraphLife};
pub use gpu::{is_preloaded, look_for_ucx, tell_ucx_of_free};
pub use select::{current_device, device_count, open};
pub use sharing::{SharedPage, SharedSlab, Sharing};
pub use upstream::Upstream;
