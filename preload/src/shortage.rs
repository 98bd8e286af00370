//! Gives idle memory back to the driver when a call runs out, and makes the call again.

use gpuarena_gpu_sys::{Code, Contexts, IS_INTEGRATED, OUT_OF_MEMORY};

use crate::allocator::{Allocator, Effort};
use crate::captures::NoCapture;
use crate::pool::Memory;
use crate::{contexts, cuda, mempools, process};

/// Calls `attempt`. While it returns `shortage`, makes room with the next greater effort and calls it again, so the
/// GPU is waited for only if that is needed. `held` is the caller's `NoCapture`, if it has one.
#[inline]
pub fn with_room<T: PartialEq>(
    held: Option<&NoCapture>,
    memory: Memory,
    attempt: impl Fn() -> T,
    shortage: T,
) -> T {
    let mut result = attempt();
    if result == shortage {
        make_room_until(held, memory, &mut || {
            result = attempt();
            result != shortage
        });
    }
    result
}

#[cold]
fn make_room_until(held: Option<&NoCapture>, memory: Memory, is_enough: &mut dyn FnMut() -> bool) {
    if !process::is_running() || cuda::driver().is_in_host_function() {
        return;
    }
    // The current device comes first. The others follow, because the call may be for one of them.
    let device = cuda::driver().current_device();
    let (near, far): (Vec<_>, _) =
        contexts::allocators().partition(|allocator| Ok(allocator.device) == device);
    let shares_ram = device.is_ok_and(|device| cuda::common().attribute(IS_INTEGRATED, device) != 0);
    let pinned = (memory == Memory::Pinned || shares_ram).then_some(Effort::Pinned);
    for allocators in [near, far] {
        for effort in [Effort::Collect, Effort::Trim, Effort::Wait].into_iter().chain(pinned) {
            let make_room = |allocator: &&&Allocator| {
                let own = if held.is_none() { NoCapture::after_pauses() } else { None };
                let no_capture = held.or(own.as_ref());
                let may_have_room = allocator.make_room(effort, no_capture);
                if let (Effort::Wait, Some(no_capture)) = (effort, no_capture) {
                    mempools::trim_in_driver(allocator.device, no_capture);
                }
                may_have_room
            };
            if allocators.iter().filter(make_room).count() > 0 && is_enough() {
                return;
            }
        }
    }
}

/// Makes a driver call that may need the device memory that we keep idle.
pub fn retry(real: impl Fn() -> Code) -> Code {
    with_room(None, Memory::Device, real, OUT_OF_MEMORY)
}
