//! Decides which of the program's frees are of our blocks, and what each of those must wait for.

use gpuarena_gpu_sys::{
    Code, Contexts, Handle, INVALID_VALUE, NOT_PERMITTED, OUT_OF_MEMORY, Outcome, Stream,
};

use crate::allocator::Allocator;
use crate::captures::NoCapture;
use crate::fence::Fence;
use crate::memory::find_block;
use crate::pool::{Memory, Order};
use crate::summary::{PASSED_ON, POOLED};
use crate::{contexts, cuda, ledger, process, streams, waits};

/// Where a block of ours came from.
#[derive(Clone, Copy)]
enum Origin {
    Plain(&'static Allocator),
    Whole(&'static Allocator),
    StreamOrdered(&'static Allocator),
    /// It is stream-ordered, and its context has ended.
    Survivor,
}

/// If `address` is a block of ours, calls `ours` with its origin and the current context. Refuses any other free of our
/// memory, and passes the rest on to the driver.
#[inline]
fn route(
    address: usize,
    memory: Memory,
    real: impl Fn() -> Code,
    ours: impl FnOnce(Origin, Option<Handle>) -> Outcome,
) -> Code {
    if address == 0 {
        return real();
    }
    // In a host function the search could deadlock, and without the search the address is not safe to pass on.
    let current = cuda::driver().ask_current();
    if current == Err(NOT_PERMITTED) {
        return NOT_PERMITTED;
    }
    let record = if memory == Memory::Device { ledger::take(address) } else { None };
    let origin = match record {
        Some(record) => record.allocator.map_or(Origin::Survivor, Origin::StreamOrdered),
        None => match find_origin(address, memory, current.ok().flatten()) {
            Ok(Some(origin)) => origin,
            Ok(None) => {
                PASSED_ON.frees.count();
                return real();
            }
            Err(code) => return code,
        },
    };
    let freed = current.and_then(|current| ours(origin, current));
    match record {
        Some(record) if freed.is_ok() => record.mempool.count_free(record.size),
        Some(record) => ledger::insert(address, record),
        None => {}
    }
    let is_counted = match origin {
        Origin::Plain(of) | Origin::Whole(of) | Origin::StreamOrdered(of) => of.options.summary != 0,
        Origin::Survivor => true,
    };
    POOLED.frees.count_if(freed.is_ok() && is_counted);
    Code::of(freed)
}

/// Looks for a block that is not stream-ordered. Fails if `address` is in our memory but starts no such block.
fn find_origin(address: usize, memory: Memory, current: Option<Handle>) -> Outcome<Option<Origin>> {
    // Most blocks are freed in their own context, so that one is asked first.
    let likely = contexts::allocators().find(|allocator| Some(allocator.context.handle) == current);
    match likely
        .and_then(|likely| Some((likely, likely.block(address, true)?)))
        .or_else(|| find_block(address))
    {
        Some((allocator, block)) if (block.base, block.memory) == (address, memory) => {
            Ok(Some(if block.is_whole { Origin::Whole(allocator) } else { Origin::Plain(allocator) }))
        }
        Some(_) => Err(INVALID_VALUE),
        // Given a double free, the driver would release the slab or cached block that starts at that address.
        None if contexts::allocators().any(|allocator| allocator.holds(address)) => Err(INVALID_VALUE),
        None => Ok(None),
    }
}

pub fn free(address: usize, memory: Memory, real: impl Fn() -> Code) -> Code {
    route(address, memory, &real, |origin, current| {
        let is_current = |allocator: &Allocator| current == Some(allocator.context.handle);
        match (origin, NoCapture::get()) {
            (Origin::Plain(allocator), Some(no_capture)) if process::is_running() => {
                waits::wait_beside_pool(allocator.context, current)?;
                allocator.free_plain(address, is_current(allocator), &no_capture)?;
                allocator.relieve_if_full(&no_capture);
                Ok(())
            }
            // At exit the pool is closed, but a static destructor may still rely on the wait.
            (Origin::Plain(allocator), Some(_)) => allocator.synchronize(),
            (Origin::Plain(allocator), None) => match cuda::wait_as_a_free(allocator.context.handle) {
                // If there is no memory for that wait, the host goes on without it. The postponed block is still safe.
                Ok(()) | Err(OUT_OF_MEMORY) => waits::postpone_free(allocator, address, current, None, None),
                refused => refused,
            },
            (Origin::Whole(allocator), Some(no_capture)) if process::is_running() => {
                allocator.whole.free(address, || waits::wait_for_all(allocator, current))?;
                allocator.relieve_if_full(&no_capture);
                Ok(())
            }
            (Origin::Whole(allocator), _) => allocator.whole.hand_over(address, &real),
            // The program must have waited for the block's uses itself, so the host goes on. In case it has not, the
            // block is still fenced.
            (Origin::StreamOrdered(allocator), Some(no_capture)) => {
                allocator.free(address, Order::Fence, is_current(allocator), &no_capture)
            }
            (Origin::StreamOrdered(allocator), None) => {
                waits::postpone_free(allocator, address, current, None, None)
            }
            // There is no pool left to fence it, and unmapping it under a kernel would be fatal.
            (Origin::Survivor, no_capture) => {
                current.zip(no_capture.as_ref()).map_or(Ok(()), |(current, _)| cuda::synchronize(current))?;
                ledger::free_survivor(address);
                Ok(())
            }
        }
    })
}

#[inline]
pub fn free_on_stream(address: usize, stream: Stream, real: impl Fn() -> Code) -> Code {
    route(address, Memory::Device, &real, |origin, current| {
        let allocator = match origin {
            Origin::Whole(allocator) => return allocator.whole.hand_over(address, &real),
            Origin::Plain(allocator) | Origin::StreamOrdered(allocator) => Some(allocator),
            Origin::Survivor => None,
        };
        let no_capture = NoCapture::get().filter(|_| process::is_running());
        // A graph can free only what a graph allocated.
        if no_capture.is_none() && cuda::common().is_capturing(stream.0)? {
            return Err(INVALID_VALUE);
        }
        let known = streams::recall(stream).map(|known| known.context.handle);
        let user = known.map_or_else(|| cuda::context_of(stream, current), Ok)?;
        match (allocator, no_capture) {
            (Some(allocator), Some(no_capture)) if user == allocator.context.handle => {
                allocator.free(address, Order::Stream(stream), current == Some(user), &no_capture)
            }
            (Some(allocator), no_capture) => {
                let fence =
                    || Fence::after(stream, &contexts::find_or_add(contexts::resolve_green(user)).context);
                let fence = process::is_running().then(fence).flatten();
                waits::postpone_free(allocator, address, Some(user), fence, no_capture.as_ref())
            }
            (None, no_capture) => {
                drop(no_capture);
                cuda::common().relaxed(|| (cuda::common().wait_for_stream)(stream.0).outcome())?;
                ledger::free_survivor(address);
                Ok(())
            }
        }
    })
}
