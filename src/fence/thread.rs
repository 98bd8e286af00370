//! Tells threads apart and notices when one ends, because each has its own per-thread default stream.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::base::{Result, ThreadKey};

pub struct ThreadToken {
    serial: u64,
    ended: AtomicBool,
}

impl ThreadToken {
    pub fn current() -> Result<Arc<Self>> {
        static KEY: ThreadKey = ThreadKey::new(mark_ended);
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        // SAFETY: the key's value is null or a count of this thread's token, which only `mark_ended` drops.
        unsafe {
            let mut token = KEY.get().cast_const().cast::<Self>();
            if token.is_null() {
                token = Arc::into_raw(Arc::new(Self {
                    serial: SERIALS.fetch_add(1, Relaxed),
                    ended: false.into(),
                }));
                KEY.set(token.cast()).inspect_err(|_| drop(Arc::from_raw(token)))?;
            }
            Arc::increment_strong_count(token);
            Ok(Arc::from_raw(token))
        }
    }

    /// Returns a number that no other thread of the process ever has.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Acquire)
    }
}

/// Runs when a thread ends. It makes no driver call, because the driver may already be shutting down.
unsafe extern "C" fn mark_ended(token: *mut c_void) {
    // SAFETY: this is the count that `current` stored, and the key no longer holds it.
    unsafe { Arc::from_raw(token.cast::<ThreadToken>()) }.ended.store(true, Release);
}
