//! The options in force: the preload's defaults, overridden by `GPUARENA_OPTIONS`. The library parses them.

use std::ffi::{CString, c_int};
use std::sync::OnceLock;

use crate::pool::{self, Options};
use crate::process;

pub const VARIABLE: &str = "GPUARENA_OPTIONS";

/// Pinned blocks are slices of the driver's own pinned memory, so that every driver call recognises them.
const DEFAULTS: &str = "free_waits=true,max_idle=25%,host_pages=slabs";

/// Reads the variable once. If it is invalid, this prints why, once, and returns `None`.
fn text() -> Option<&'static str> {
    static TEXT: OnceLock<Option<String>> = OnceLock::new();
    let read = || {
        let text = format!("{DEFAULTS},{}", std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy());
        if pool::read_options(&CString::new(&*text).ok()?, 0).is_err() {
            process::say(&format!("the program runs unpooled: {}", pool::last_error()));
            return None;
        }
        Some(text)
    };
    TEXT.get_or_init(read).as_deref()
}

pub fn are_valid() -> bool {
    text().is_some()
}

pub fn for_device(total_bytes: usize) -> Option<Options> {
    pool::read_options(&CString::new(text()?).ok()?, total_bytes).ok()
}

/// Whether the variable sets `max_idle`. Release thresholds change only our default.
pub fn caps_idle() -> bool {
    pool::read_options(c"", 0).is_ok_and(|options| options.max_idle != usize::MAX)
}

/// Returns the options for a pool. The program has chosen the backend and the device, whatever the variable says.
pub fn pool_text(device: c_int) -> Option<CString> {
    CString::new(format!("{},backend=cuda,device={device}", text()?)).ok()
}
