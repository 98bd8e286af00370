//! A stream-ordered GPU memory allocator. Start with [`Pool`]; `docs/rust.md` is a short guide.

// A module uses only those declared before it. Blank lines keep rustfmt from sorting them.
mod base;

mod driver;

mod fit;

mod pages;

mod fence;

mod ipc;

mod blocks;

mod heap;

mod arena;

mod supply;

mod space;

mod stacks;

mod inspect;

mod tags;

mod placement;

mod observe;

mod pool;

mod range;

mod service;

mod process;

mod ffi;

mod api;

pub use api::{Buffer, Options, Pool, Scope, Stream};
pub use base::{Error, Result, Status};
pub use gpuarena_abi::gpuarena_stats as Stats;

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Guide;

/// What the command and the tests need. It may change at any time, and its functions trust their callers.
#[doc(hidden)]
pub mod internal {
    /// Exports the listed items of each module for the command, or with the feature `sim` all of them for the tests.
    macro_rules! expose {
        ($($module:ident $({ $($item:tt)* })?),* $(,)?) => {$(
            pub mod $module {
                #[cfg(feature = "sim")]
                pub use crate::$module::*;
                $(#[cfg(not(feature = "sim"))]
                pub use crate::$module::{$($item)*};)?
            }
        )*};
    }

    expose! {
        base { Backend, Bytes, MIB, OPTIONS, OPTIONS_VARIABLE, Options, Size, Stream, VERSION, log, ram_bytes },
        driver { Driver, PAGE, device_count, open },
        inspect { expand_path, stream_text, text_of_cell },
        stacks { frame_text, is_library_frame, without_template_arguments },
        ffi { * },
        fit, pages, fence, ipc, space, tags, placement, pool, range, process,
    }
}
