//! Corrects the driver's answers about memory. The driver knows only pages and slabs, but the program expects
//! answers about its blocks.

use std::ffi::{c_int, c_uint, c_void};

use gpuarena_gpu_sys::{self as sys, Code, Contexts, Outcome, ask};

use crate::allocator::Allocator;
use crate::memory::{find_block, find_pooled};
use crate::pool::{Block, Memory};
use crate::{contexts, cuda, ipc, ledger, process, settings};

/// Returns the block or the import of ours that contains `address`.
fn find(address: usize) -> Option<(&'static Allocator, Block)> {
    find_block(address).or_else(|| ipc::find_import(address))
}

/// Like `find`, but only for device memory that is not an allocation of the driver's.
fn find_in_pages(address: usize) -> Option<&'static Allocator> {
    find(address).filter(|(_, block)| !block.is_whole && block.memory == Memory::Device).map(|found| found.0)
}

/// Turns the driver's free bytes into those that the program can still allocate.
pub fn correct_free_bytes(free: &mut usize, total: Option<usize>) {
    let Some(Ok(device)) = process::is_running().then(|| cuda::driver().current_device()) else { return };
    let (current, mut in_use, mut limit) = (cuda::driver().current(), 0, None);
    for allocator in contexts::allocators().filter(|allocator| allocator.device == device) {
        let (held, idle) = allocator.held_and_idle();
        *free += idle;
        if Some(allocator.context.handle) == current {
            (in_use, limit) = (held - idle, Some(allocator.options.limit));
        }
    }
    let before_first_use = || settings::for_device(total?).map(|options| options.limit);
    *free = limit.or_else(before_first_use).map_or(*free, |limit| limit.saturating_sub(in_use).min(*free));
}

pub fn address_range(base: Option<&mut usize>, size: Option<&mut usize>, address: usize) -> Option<Code> {
    let (_, block) = find(address)?;
    for (result, value) in [(base, block.base), (size, block.size)] {
        if let Some(result) = result {
            *result = value;
        }
    }
    Some(sys::SUCCESS)
}

/// Overwrites the driver's answers where it describes more or less than the block.
///
/// # Safety
/// `attributes` and `results` have `count` items, and each result is null or has room for its attribute.
pub unsafe fn correct_attributes(
    count: c_uint,
    attributes: *const c_int,
    results: *const *mut c_void,
    address: usize,
) {
    let Some((allocator, block)) = find(address) else { return };
    let is_in_pages = !block.is_whole && block.memory == Memory::Device;
    for index in 0..count as usize {
        // SAFETY: the caller's promise.
        let (attribute, result) = unsafe { (*attributes.add(index), *results.add(index)) };
        let word = match attribute {
            _ if result.is_null() => continue,
            sys::OWNING_CONTEXT if ledger::get(block.base).is_some() => 0,
            sys::OWNING_MEMPOOL => ledger::get(block.base).map_or(0, |record| record.mempool.handle as u64),
            sys::OWNING_CONTEXT => allocator.context.handle.0 as u64,
            sys::RANGE_START => block.base as u64,
            sys::RANGE_SIZE => block.size as u64,
            // A whole block keeps the driver's id, so that its cached RDMA registration stays valid.
            sys::BUFFER_ID if !block.is_whole => {
                let Some(id) = allocator.with_pool(|pool| pool.id(block.base)).flatten() else { continue };
                id
            }
            // NCCL and UCX then treat the block as one from `cudaMalloc`, and never ask for its pages.
            sys::IS_LEGACY_IPC_CAPABLE | sys::SYNC_MEMOPS if is_in_pages => {
                let is_set = attribute == sys::IS_LEGACY_IPC_CAPABLE || syncs_memops(allocator);
                // SAFETY: the driver wrote 0 or 1, so changing the low byte is right for a bool and for an int.
                unsafe { *result.cast::<u8>() |= u8::from(is_set) };
                continue;
            }
            _ => continue,
        };
        // SAFETY: each of these attributes is 64 bits wide.
        unsafe { result.cast::<u64>().write_unaligned(word) };
    }
}

/// Whether we can answer a query that the driver failed. Some drivers fail when asked for the context or the
/// mempool of a mapped page, which has neither.
pub fn knows_better(failure: Code, attribute: c_int, address: usize) -> bool {
    failure != sys::NOT_PERMITTED
        && matches!(attribute, sys::OWNING_CONTEXT | sys::OWNING_MEMPOOL)
        && find(address).is_some()
}

/// Our pinned memory is all portable, but the program is told what it asked for.
pub fn correct_host_flags(flags: &mut c_uint, address: usize) {
    if let Some((allocator, block)) = find_pooled(address, Memory::Pinned)
        && !allocator.with_notes(block.base, |notes| notes.is_portable)
    {
        *flags &= !sys::PORTABLE;
    }
}

/// Refuses as the driver does for its own blocks. The handle would be that of a page, which other blocks share.
pub fn refuse_page_handle(address: usize) -> Option<Code> {
    find_in_pages(address).map(|_| sys::INVALID_VALUE)
}

fn context_flags() -> Outcome<u32> {
    let get = cuda::driver().get_flags.ok_or(sys::NOT_SUPPORTED)?;
    ask(|flags| get(flags))
}

fn syncs_memops(allocator: &Allocator) -> bool {
    let flags = cuda::within(allocator.context.handle, context_flags);
    flags.is_ok_and(|flags| flags & sys::CONTEXT_SYNC_MEMOPS != 0)
}

/// Sets an attribute that the driver has refused for mapped pages. MPI needs `SYNC_MEMOPS`, which a context can also have
/// for all of its memory. That is only stricter, so it is never turned off. Returns `None` for any other refusal.
///
/// # Safety
/// `value` is null or points to the attribute.
pub unsafe fn set_refused_attribute(value: *const c_void, attribute: c_int, address: usize) -> Option<Code> {
    let allocator = find_in_pages(address).filter(|_| attribute == sys::SYNC_MEMOPS)?;
    // SAFETY: the caller's promise. The low byte tells a bool or an int.
    if *unsafe { value.cast::<u8>().as_ref() }? == 0 {
        return Some(sys::SUCCESS);
    }
    let set = cuda::driver().set_flags?;
    // MPI asks for every message, and setting the flags takes a lock that a blocked launch may hold.
    let turn_on = || match context_flags()? {
        flags if flags & sys::CONTEXT_SYNC_MEMOPS != 0 => Ok(()),
        // Every context maps host memory, and a primary one may refuse to be told so.
        flags => set(flags & !sys::CONTEXT_MAPS_HOST | sys::CONTEXT_SYNC_MEMOPS).outcome(),
    };
    Some(Code::of(cuda::within(allocator.context.handle, turn_on)))
}
