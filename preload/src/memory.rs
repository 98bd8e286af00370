//! Decides which of the program's allocations we serve, and which go on to the driver.

use std::ffi::{c_int, c_uint};

use gpuarena_gpu_sys::{
    Code, Contexts, MAPPED, MAX_PITCH, OUT_OF_MEMORY, Outcome, PORTABLE, SUCCESS, TEXTURE_ALIGNMENT,
};

use crate::allocator::Allocator;
use crate::captures::NoCapture;
use crate::pool::{self, Block, Failure, Memory};
use crate::summary::{PASSED_ON, POOLED};
use crate::{contexts, cuda, lifecycle, process, shortage};

/// Has the driver make an allocation.
pub fn pass_on(real: impl Fn() -> Code) -> Code {
    counted(shortage::retry(real))
}

pub fn pass_on_pinned(real: impl Fn() -> Code) -> Code {
    counted(shortage::with_room(None, Memory::Pinned, real, OUT_OF_MEMORY))
}

/// A refusal is no allocation. The runtime makes its context only after the driver has refused a call for lack of one.
fn counted(code: Code) -> Code {
    PASSED_ON.allocations.count_if(code == SUCCESS);
    code
}

/// Calls `attempt`, and makes room while it runs out of memory. Returns `None` to leave the call to the driver, as do
/// the functions below. Every error thus comes from the driver, except that of exceeding a limit.
#[inline]
pub fn take_from(
    allocator: &Allocator,
    memory: Memory,
    attempt: impl Fn() -> Result<usize, Failure>,
    no_capture: &NoCapture,
) -> Option<Outcome<usize>> {
    match shortage::with_room(Some(no_capture), memory, attempt, Err(Failure::OutOfMemory)) {
        Ok(address) => {
            POOLED.allocations.count_if(allocator.options.summary != 0);
            Some(Ok(address))
        }
        Err(Failure::OutOfMemory) if allocator.has_limit(memory) => Some(Err(OUT_OF_MEMORY)),
        // The driver may still have the memory that the pool leaves as headroom.
        Err(_) => None,
    }
}

/// Allocates from the current context's allocator.
fn serve(address: &mut usize, size: usize, memory: Memory, is_portable: bool) -> Option<Code> {
    if size == 0 || !process::is_running() {
        return None;
    }
    let no_capture = NoCapture::get()?;
    let allocator = lifecycle::current_allocator(&no_capture).filter(|allocator| allocator.serves(size))?;
    let taken = take_from(allocator, memory, || allocator.allocate(size, memory, &no_capture), &no_capture)?;
    Some(Code::of(taken.map(|start| {
        *address = start;
        if is_portable {
            allocator.with_notes(start, |notes| notes.is_portable = true);
        }
    })))
}

pub fn allocate(address: Option<&mut usize>, size: usize) -> Option<Code> {
    serve(address?, size, Memory::Device, false)
}

/// A pool's pinned memory is portable and mapped, which also suits a request for less than that.
pub fn allocate_pinned(address: Option<&mut usize>, size: usize, flags: c_uint) -> Option<Code> {
    serve(address.filter(|_| flags & !(PORTABLE | MAPPED) == 0)?, size, Memory::Pinned, flags & PORTABLE != 0)
}

pub fn allocate_pitched(
    address: Option<&mut usize>,
    pitch: Option<&mut usize>,
    (width, height): (usize, usize),
    element_size: c_uint,
) -> Option<Code> {
    let pitch = pitch.filter(|_| matches!(element_size, 4 | 8 | 16) && process::is_running())?;
    let device = cuda::driver().current_device().ok()?;
    let attribute =
        |name| usize::try_from(cuda::common().attribute(name, device)).ok().filter(|&value| value > 0);
    let row = width.checked_next_multiple_of(attribute(TEXTURE_ALIGNMENT)?)?;
    if attribute(MAX_PITCH).is_some_and(|max| row > max) {
        return None;
    }
    allocate(address, row.checked_mul(height)?).inspect(|&code| {
        if code == SUCCESS {
            *pitch = row;
        }
    })
}

/// Returns our live block that contains `address`, and its allocator.
pub fn find_block(address: usize) -> Option<(&'static Allocator, Block)> {
    ask_allocators(address).or_else(|| {
        open_default_pool(pool::default_device(address).filter(|_| process::is_running())?);
        ask_allocators(address)
    })
}

fn ask_allocators(address: usize) -> Option<(&'static Allocator, Block)> {
    contexts::allocators().next()?;
    // One query can rule out every pool. But the pool that it finds may be the program's own, with its slabs in our
    // blocks, so each allocator is still asked.
    let may_be_pooled = pool::any_has_block(address);
    contexts::allocators().find_map(|allocator| Some((allocator, allocator.block(address, may_be_pooled)?)))
}

/// A program that links the library may never call `cudaMalloc`, and we answer for its default pool all the same.
/// If another thread is opening it, this waits for that one.
#[cold]
fn open_default_pool(device: c_int) -> Option<&'static Allocator> {
    let (no_capture, primary) = (NoCapture::get()?, cuda::active_primary(device).ok()??);
    cuda::within(primary, || Ok(lifecycle::allocator_of(primary, &no_capture))).ok()?
}

/// Like `find_block`, but only for a block of this kind in a pool.
pub fn find_pooled(address: usize, memory: Memory) -> Option<(&'static Allocator, Block)> {
    find_block(address).filter(|(_, block)| !block.is_whole && block.memory == memory)
}
