//! Reads the signatures out of the preload's tables of hooks, because the preload cannot be linked into a test.

use std::ffi::{c_int, c_uint, c_void};

use super::{Shape, Signature};
use crate::{
    AccessDescriptor, CUipcMemHandle, Code, Copy2D, Copy3D, Handle, MemPoolProperties, Stream, Word,
};

pub struct Hook {
    pub signature: Signature,
    /// The CUDA version that introduced this form of the function.
    pub since: i32,
}

/// This and `hooks` take the rows that the preload's macros of the same names take.
macro_rules! retried {
    ($([$($name:ident @ $since:literal),+] $arguments:tt;)*) => {
        pub const TABLE: &[Hook] = &[$($(retried!(@one $name $since $arguments),)+)*];
    };
    (@one $name:ident $since:literal ($($argument:ident: $type:ty),*)) => {
        Hook {
            signature: Signature { names: &[stringify!($name)], shapes: &[Code::CODE, $(<$type>::CODE),*] },
            since: $since,
        }
    };
}

macro_rules! hooks {
    ($enter:ident, $real:ident; $($names:tt $arguments:tt => $body:expr;)*) => {
        retried!($($names $arguments;)*);
    };
}

#[path = "../../../preload/src/hooks/handled.rs"]
mod handled;
#[path = "../../../preload/src/hooks/retried.rs"]
mod retried;

pub fn all() -> impl Iterator<Item = &'static Hook> {
    handled::TABLE.iter().chain(retried::TABLE)
}
