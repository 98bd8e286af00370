"""Numba's external memory manager. Numba names no stream, so a block may be in use on any."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

from numba import cuda

from . import _native, _received
from ._blocks import framework_block
from ._errors import OutOfMemoryError, TooLateError
from ._pool import default_pool

CUDA_ERROR_OUT_OF_MEMORY = 2


def _pointer(context: Any, address: int, size: int, owner: object) -> Any:
    return cuda.MemoryPointer(weakref.proxy(context), ctypes.c_void_p(address), size, owner=owner)


class IpcHandle(cuda.IpcHandle):
    """The process that opens it needs the package, but not `install`."""

    def open(self, context: Any) -> Any:
        if self.base is not None:
            raise ValueError("an IpcHandle cannot be opened in the process that made it")
        if self._impl is not None:  # type: ignore[has-type]
            raise ValueError("the IpcHandle is open already")
        self._impl: _native.Import | None = _native.Import(self.handle, int(context.device.id))
        return _pointer(context, self._impl.address + self.offset, self.size, self._impl)

    open_direct = open_staged = open

    def close(self) -> None:
        """The block stays mapped until the arrays that were opened from it have gone too."""
        if self._impl is None:
            raise ValueError("the IpcHandle is not open")
        self._impl = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _received.rebuild_numba_handle, (self.handle, self.size, self.source_info, self.offset)


class MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):
    interface_version = 1

    def initialize(self) -> None:
        # Numba's queue of pinned and managed frees is sized by the device.
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = self.get_memory_info().total

    def memalloc(self, size: int) -> Any:
        try:
            block = framework_block(size, int(self.context.device.id), _native.NO_STREAM)
        except OutOfMemoryError as cause:
            raise cuda.cudadrv.driver.CudaAPIError(CUDA_ERROR_OUT_OF_MEMORY, f"gpuarena: {cause}") from None
        return _pointer(self.context, block.address, size, block)

    def get_memory_info(self) -> Any:
        pool = default_pool(int(self.context.device.id))
        stats, info = pool.stats(), pool.info()
        most = min(stats.limit_bytes, stats.held_bytes + info.free_bytes)
        return cuda.MemoryInfo(free=max(most - stats.live_bytes, 0), total=min(stats.limit_bytes, info.total_bytes))

    def get_ipc_handle(self, memory: Any) -> Any:
        exported = _native.export_block(memory.device_pointer_value or 0)
        if exported is None:
            return super().get_ipc_handle(memory)
        handle, offset = exported
        return IpcHandle(memory, handle, memory.size, self.context.device.get_device_identity(), offset)


def prepare() -> Callable[[], None]:
    if any(device.primary_context is not None for device in cuda.cudadrv.driver.driver.list_devices()):
        raise TooLateError("gpuarena.install() came too late: Numba has a context; call it before Numba uses a GPU")
    return lambda: cuda.set_memory_manager(MemoryManager)
