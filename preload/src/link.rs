//! A reference that threads can read and replace without a lock.

use std::ptr::{from_ref, null_mut};
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::sync::AtomicPtr;

/// An atomic `Option<&'static T>`. The target is never freed, so a reader needs no guard.
pub struct Link<T>(AtomicPtr<T>);

impl<T: Sync> Link<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null, or `set` made it from a static reference.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    pub fn set(&self, target: Option<&'static T>) {
        self.0.store(target.map_or(null_mut(), |target| from_ref(target).cast_mut()), Release);
    }
}
