//! Makes plain copies between devices work on pooled blocks.
//!
//! Without peer access the driver stages a plain copy of its own allocations through the host, but copies mapped pages
//! only by its peer calls. So such a copy becomes the matching peer call.

use std::ffi::c_int;

use gpuarena_gpu_sys::{
    self as sys, Code, Contexts, Copy2D, Copy3D, DEVICE_MEMORY, End2D, End3D, Handle, Stream, UNIFIED_MEMORY,
};

use crate::allocator::Allocator;
use crate::memory::find_pooled;
use crate::pool::Memory;
use crate::{contexts, cuda, nesting, process};

/// Device memory at one end of a copy.
struct End {
    context: Handle,
    device: c_int,
    /// The allocator, if it is a pooled block.
    pooled: Option<&'static Allocator>,
}

impl End {
    fn pooled(address: usize) -> Option<Self> {
        let (allocator, _) = find_pooled(address, Memory::Device)?;
        Some(Self { context: allocator.context.handle, device: allocator.device, pooled: Some(allocator) })
    }

    /// Returns `None` for host and managed memory, which every device can copy.
    fn of_driver(address: usize) -> Option<Self> {
        let ask = |attribute| cuda::pointer_attribute(attribute, address).ok();
        if ask(sys::MEMORY_TYPE)? != DEVICE_MEMORY as u64 || ask(sys::IS_MANAGED)? != 0 {
            return None;
        }
        let device = ask(sys::DEVICE_ORDINAL)? as c_int;
        // Mapped and stream-ordered memory has no context.
        let own = Some(Handle(ask(sys::OWNING_CONTEXT)? as usize)).filter(|context| context.0 != 0);
        Some(Self { context: own.or_else(|| cuda::active_primary(device).ok()?)?, device, pooled: None })
    }

    fn is_open_to(&self, device: c_int) -> bool {
        let has_peer = || {
            let owner = contexts::find(self.context);
            owner.is_some_and(|owner| owner.context.others().peers.iter().any(|peer| peer.device == device))
        };
        self.pooled
            .map_or_else(|| self.device == device || has_peer(), |allocator| allocator.is_open_to(device))
    }
}

/// Returns the contexts of the two `addresses`, if only a peer call can copy between them on `stream`.
fn peer_contexts(addresses: [usize; 2], stream: Option<Stream>) -> Option<[Handle; 2]> {
    (cuda::device_count() > 1 && process::is_running()).then_some(())?;
    let current = cuda::driver().ask_current().ok()?;
    let pooled = addresses.map(End::pooled);
    pooled.iter().flatten().next()?;
    let [to, from] = pooled;
    let ends = [to.or_else(|| End::of_driver(addresses[0]))?, from.or_else(|| End::of_driver(addresses[1]))?];
    let context = contexts::resolve_green(cuda::context_of(stream.unwrap_or(Stream::LEGACY), current).ok()?);
    let device = cuda::within(context, || cuda::driver().current_device()).ok()?;
    (!ends.iter().all(|end| end.is_open_to(device))).then(|| ends.map(|end| end.context))
}

/// Makes the program's own call unless `peer_copy` has made the copy. Tools that trace copies allocate from inside them.
fn or_real(peer_copy: impl FnOnce() -> Option<Code>, real: impl FnOnce() -> Code) -> Code {
    peer_copy().unwrap_or_else(|| nesting::leave_during(real))
}

/// `stream` is `None` for a synchronous copy.
///
/// # Safety
/// Here and below, the arguments are those of the program's call.
pub unsafe fn linear(
    to: usize,
    from: usize,
    size: usize,
    stream: Option<Stream>,
    real: impl FnOnce() -> Code,
) -> Code {
    // SAFETY: the peer call reads and writes the same bytes as the program's.
    let peer_copy = || unsafe {
        let [into, out_of] = peer_contexts([to, from], stream)?;
        Some(match stream {
            None => cuda::driver().copy_peer?(to, into, from, out_of, size),
            Some(stream) => cuda::driver().copy_peer_async?(to, into, from, out_of, size, stream.0),
        })
    };
    or_real(peer_copy, real)
}

pub unsafe fn rectangle(copy: Option<&Copy2D>, stream: Option<Stream>, real: impl FnOnce() -> Code) -> Code {
    let as_3d = copy.map(|&Copy2D { ref from, ref to, width, height }| {
        let end = |&End2D { x, y, memory_type, device, pitch, .. }: &End2D| End3D {
            x,
            y,
            memory_type,
            device,
            pitch,
            height: y.saturating_add(height),
            ..End3D::default()
        };
        Copy3D { from: end(from), to: end(to), width, height, depth: 1 }
    });
    // SAFETY: the box is the program's rectangle.
    unsafe { cuboid(as_3d.as_ref(), stream, real) }
}

pub unsafe fn cuboid(copy: Option<&Copy3D>, stream: Option<Stream>, real: impl FnOnce() -> Code) -> Code {
    let address =
        |end: End3D| matches!(end.memory_type, DEVICE_MEMORY | UNIFIED_MEMORY).then_some(end.device);
    // SAFETY: the peer call reads and writes the same bytes as the program's.
    let peer_copy = || unsafe {
        let mut copy = *copy?;
        [copy.to.context, copy.from.context] =
            peer_contexts([address(copy.to)?, address(copy.from)?], stream)?;
        [copy.to.memory_type, copy.from.memory_type] = [DEVICE_MEMORY; 2];
        Some(match stream {
            None => cuda::driver().copy_3d_peer?(&copy),
            Some(stream) => cuda::driver().copy_3d_peer_async?(&copy, stream.0),
        })
    };
    or_real(peer_copy, real)
}
