"""A block of a pool, as other libraries can take it."""

from __future__ import annotations

from typing import Any

from . import _native

# DLPack's numbers for the device memory and the pinned memory of each backend.
CPU = 1
DEVICE_TYPES = {"host": (CPU, CPU), "cuda": (2, 3), "hip": (10, 11)}
# In both protocols, 1 is CUDA's legacy stream. DLPack's -1 asks for no ordering.
LEGACY, UNORDERED = 1, -1


class Buffer:
    """Uninitialised bytes from `Pool.allocate`. They are freed once neither this nor an array made from it is left."""

    def __init__(self, block: _native.Block, size: int, backend: str, device: int, pinned: bool) -> None:
        self._block, self._size = block, size
        self._stream = None if block.stream == _native.NO_STREAM else block.stream or LEGACY
        device_type = DEVICE_TYPES[backend][pinned]
        self._device = device_type, 0 if pinned or device_type == CPU else device

    @property
    def address(self) -> int:
        return self._block.address

    @property
    def size(self) -> int:
        return self._size

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<gpuarena.Buffer of {self._size} bytes at {self.address:#x}>"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self._lend(), False
        return {"version": 3, "shape": (self._size,), "typestr": "|u1", "data": data, "stream": self._stream}

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self._device):
            raise BufferError("a buffer is exported only where it is, without a copy")
        if self._device[0] != CPU and stream != UNORDERED and self._stream not in (None, stream or LEGACY):
            raise BufferError("the buffer belongs to another stream; allocate it on the consumer's, or with none")
        versioned = max_version is not None and max_version[0] >= 1
        return _native.dlpack_capsule(self._block, self._lend(), self._size, *self._device, versioned)

    def _lend(self) -> int:
        # A consumer may use the bytes on any stream.
        self._block.stream = _native.NO_STREAM
        return self.address
