//! Serves `cuMemAllocAsync` and `cuMemAllocFromPoolAsync` from the pool of the stream's context.

use gpuarena_gpu_sys::{Code, Contexts, OUT_OF_MEMORY, SUCCESS, Stream};

use crate::allocator::Allocator;
use crate::captures::NoCapture;
use crate::ledger::{self, Record};
use crate::pool::Memory;
use crate::{contexts, cuda, lifecycle, memory, mempools, process, streams};

/// `named` is the mempool, if the call has one. Returns `None` to leave the call to the driver. It gets every call
/// during a capture, where an allocation may become a node whose memory the graph owns.
#[inline]
pub fn allocate(
    address: Option<&mut usize>,
    size: usize,
    named: Option<usize>,
    stream: Stream,
) -> Option<Code> {
    let address = address.filter(|_| size > 0 && process::is_running())?;
    let no_capture = NoCapture::get()?;
    let current = cuda::driver().ask_current().ok()?;
    let known = streams::recall(stream);
    let context =
        known.map(|known| known.context.handle).or_else(|| cuda::context_of(stream, current).ok())?;
    let mut serve = || {
        let find = || {
            lifecycle::allocator_of(context, &no_capture).inspect(|found| streams::remember(stream, found))
        };
        let allocator = known.or_else(find).filter(|allocator| allocator.serves_in_stream_order(size))?;
        serve(allocator, address, size, named, stream, &no_capture)
    };
    if current == Some(context) {
        serve()
    } else if contexts::resolve_green(context) == context {
        cuda::within(context, || Ok(serve())).ok()?
    } else {
        None
    }
}

/// The allocator is that of the stream's context, which is current.
#[inline]
fn serve(
    allocator: &'static Allocator,
    address: &mut usize,
    size: usize,
    named: Option<usize>,
    stream: Stream,
    no_capture: &NoCapture,
) -> Option<Code> {
    let mempool = mempools::of_request(named, allocator.device)?;
    if !mempool.has_room_for(size) {
        return Some(OUT_OF_MEMORY);
    }
    let attempt = || allocator.allocate_on(size, stream, no_capture);
    *address = match memory::take_from(allocator, Memory::Device, attempt, no_capture)? {
        Ok(address) => address,
        Err(code) => return Some(code),
    };
    ledger::insert(*address, Record { allocator: Some(allocator), mempool, size });
    mempool.count_allocation(size);
    Some(SUCCESS)
}
