//! Reports of who holds the memory, call stacks, the checks, and the log.

use std::ffi::{CString, c_char, c_void};
use std::ptr::{null, null_mut};

use gpuarena_abi::*;

use super::boundary::{self, UserData, invalid, open_pool, output, querying, text, with_pool};
use super::query::location_of;
use crate::base::fallible::{out_of_host_memory, try_to_string};
use crate::base::log;
use crate::inspect::{Grouping, Owner};
use crate::stacks;

/// Calls `visitor` for each holder, largest first. `flags` is 0 for device memory or `GPUARENA_HOST`, and `by`
/// is one of `GPUARENA_BY_*`. Other calls on the pool wait while its live blocks are counted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_visit_holders(
    pool: *mut gpuarena_pool,
    flags: u32,
    by: u32,
    visitor: gpuarena_holder_visitor,
    user: *mut c_void,
) -> gpuarena_status {
    querying(|| {
        let grouping = match by {
            GPUARENA_BY_TAG => Grouping::Tag,
            GPUARENA_BY_LABEL => Grouping::Label,
            GPUARENA_BY_STREAM => Grouping::Stream,
            GPUARENA_BY_CALL_STACK => Grouping::CallStack,
            _ => {
                return Err(invalid(format!(
                    "by is {by}; pass GPUARENA_BY_TAG, _LABEL, _STREAM or _CALL_STACK"
                )));
            }
        };
        let visitor = visitor.ok_or_else(|| boundary::null("visitor"))?;
        // SAFETY: the caller's handle.
        let pool = unsafe { open_pool(pool) }?;
        for holder in grouping.holders(&pool.reports().live_blocks(location_of(flags)?)?)? {
            let name = holder.owner.name().map(|name| c_text(&name));
            let holder = gpuarena_holder {
                struct_size: size_of::<gpuarena_holder>(),
                name: name.as_ref().map_or(null(), |name| name.as_ptr()),
                tag: if let Owner::Tag(Some(tag)) = holder.owner { tag } else { 0 },
                stream: if let Owner::Stream(handle) = holder.owner {
                    handle as *mut c_void
                } else {
                    null_mut()
                },
                live_bytes: holder.bytes as u64,
                live_blocks: holder.blocks as u64,
            };
            // SAFETY: the caller's function, with the caller's pointer.
            unsafe { visitor(&holder, user) };
        }
        Ok(())
    })
}

/// Describes the pool's figures, holders, and live and free blocks, as JSON. The caller releases `*json` with
/// `free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_get_snapshot(
    pool: *mut gpuarena_pool,
    json: *mut *mut c_char,
) -> gpuarena_status {
    // SAFETY: the caller's handle and result. `strndup` gets a text and its length.
    unsafe {
        let json = output(json, "json", null_mut());
        with_pool(pool, |pool| {
            let json = json?;
            let text = try_to_string(&pool.reports().snapshot(None)?)?;
            *json = libc::strndup(text.as_ptr().cast(), text.len());
            if json.is_null() { Err(out_of_host_memory()) } else { Ok(()) }
        })
    }
}

/// Returns the frame that reads `function (file:line)`, for a `gpuarena_call_stack_source`. The texts are copied,
/// and equal arguments give the same frame. It is NULL if a text is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_intern_frame(
    function: *const c_char,
    file: *const c_char,
    line: u32,
) -> *const gpuarena_frame {
    // SAFETY: the caller's texts.
    let texts = unsafe { text(function).zip(text(file)) };
    texts.map_or(null(), |(function, file)| {
        std::ptr::from_ref(stacks::intern_frame(&function, &file, line)).cast()
    })
}

/// Lets a language runtime supply the call stacks of the process's allocations. Only pools with the option
/// `call_stacks` call `source`, on the thread that allocates. NULL removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_set_call_stack_source(
    source: gpuarena_call_stack_source,
    user: *mut c_void,
) {
    let user = UserData::new(user);
    stacks::set_source(source.map(|call| {
        // SAFETY: the caller's function, with the caller's pointer. It writes only NULL and interned frames.
        Box::new(move |frames: &mut [Option<&stacks::Frame>]| unsafe {
            call(frames.as_mut_ptr().cast(), frames.len(), user.get())
        }) as stacks::Source
    }));
}

/// Waits for the GPU, verifies the guard bytes of live blocks and the poison of freed ones, and logs what it
/// finds. `*faults` becomes the count of faults found in the pool's life, here or at frees. The pool needs one of
/// the options `guard_bytes`, `poison` and `guard_pages`, or this is `GPUARENA_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_check(pool: *mut gpuarena_pool, faults: *mut u64) -> gpuarena_status {
    // SAFETY: the caller's handle and result.
    unsafe {
        let faults = output(faults, "faults", 0);
        with_pool(pool, |pool| faults.and_then(|faults| pool.observer.check().map(|count| *faults = count)))
    }
}

/// Sends the process's messages, such as leak reports and the findings of checks, to `callback`. NULL sends them
/// to standard error again. The callback may call gpuarena.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuarena_set_log_callback(callback: gpuarena_log_callback, user: *mut c_void) {
    let user = UserData::new(user);
    log::set_callback(callback.map(|call| {
        // SAFETY: the caller's function, with the caller's pointer.
        Box::new(move |message: &str| unsafe { call(c_text(message).as_ptr(), user.get()) }) as log::Callback
    }));
}

fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}
