"""CuPy's allocator."""

from __future__ import annotations

from collections.abc import Callable

import cupy
from cupy.cuda import MemoryPointer, Stream, UnownedMemory, get_current_stream, get_device_id

from ._blocks import framework_block
from ._errors import OutOfMemoryError, TooLateError
from ._pool import PER_THREAD_STREAM, default_pool


def allocate(size: int) -> MemoryPointer:
    device, stream = get_device_id(), get_current_stream()
    try:
        block = framework_block(size, device, stream.ptr)
    except OutOfMemoryError as cause:
        stats = default_pool(device).stats()
        raise cupy.cuda.memory.OutOfMemoryError(size, stats.live_bytes, stats.limit_bytes) from cause
    # An external stream may be destroyed before the array goes, and another thread has another per-thread stream.
    block.kept, block.stream_may_go = stream, not isinstance(stream, Stream) or block.stream == PER_THREAD_STREAM
    return MemoryPointer(UnownedMemory(block.address, size, block, device), 0)


def _has_context() -> bool:
    """Asks without starting the driver, after which the process could not fork."""
    try:
        return cupy.cuda.driver.ctxGetCurrent() != 0
    except RuntimeError:
        return False


def prepare() -> Callable[[], None]:
    own_pool = cupy.get_default_memory_pool()
    if cupy.cuda.get_allocator() != own_pool.malloc:
        raise TooLateError("gpuarena.install() came too late: CuPy has been given another allocator")
    if _has_context() and own_pool.total_bytes():
        raise TooLateError("gpuarena.install() came too late: CuPy has allocated; call it before the first array")
    return lambda: cupy.cuda.set_allocator(allocate)
