"""Pools, and labels for what is allocated from them."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from . import _native
from ._buffer import Buffer
from ._text import c_text, option_text

NO_LIMIT = 2**64 - 1
PER_THREAD_STREAM = 2


@dataclass(frozen=True)
class Stats:
    """Figures of one moment, as `gpuarena_stats` describes them."""

    live_bytes: int
    peak_live_bytes: int
    live_blocks: int
    held_bytes: int
    peak_held_bytes: int
    limit_bytes: int
    waiting_bytes: int
    idle_bytes: int
    allocations: int
    deallocations: int
    failures: int
    mapping_calls: int
    fences: int
    waits: int


class Info(NamedTuple):
    backend: str
    device: int
    device_name: str
    total_bytes: int
    free_bytes: int


class Holder(NamedTuple):
    """The live blocks that have one label, call stack, stream or tag. Those without one have no name."""

    name: str | None
    live_bytes: int
    live_blocks: int


class Pool:
    """The memory of one device. It is given back once neither the pool nor one of its buffers is left."""

    def __init__(self, options: str = "", /, **keywords: object) -> None:
        """Takes options as text, as keywords, or both: `Pool("backend=host", limit="1GiB")`."""
        self._open(_native.Handle(option_text(options, keywords), -1))

    def _open(self, handle: _native.Handle) -> None:
        self._handle = handle
        self._backend, self._device, *_ = handle.info()

    def allocate(self, size: int, *, stream: Any = None, pinned: bool = False, alignment: int = 0) -> Buffer:
        """Returns `size` bytes for work on `stream`, or with none for work on any stream.

        `stream` is one of PyTorch, CuPy, Numba or cuda.core, or a handle.
        """
        if (size := operator.index(size)) < 0:
            raise ValueError(f"the size {size} is negative")
        block = self._handle.allocate(min(size, NO_LIMIT), handle_of(stream), alignment, pinned)
        block.kept = stream
        block.stream_may_go = isinstance(stream, int) or block.stream == PER_THREAD_STREAM
        return Buffer(block, size, self._backend, self._device, pinned)

    def stats(self, *, pinned: bool = False) -> Stats:
        return Stats(**self._handle.stats(pinned))

    def info(self) -> Info:
        return Info(*self._handle.info())

    def holders(
        self, by: Literal["label", "call_stack", "stream", "tag"] = "label", *, pinned: bool = False
    ) -> list[Holder]:
        """Returns who holds the memory, largest first. Call stacks need the option `call_stacks`."""
        if by not in _native.GROUPINGS:
            raise ValueError(f"by is {by!r}; pass one of {', '.join(_native.GROUPINGS)}")
        return [Holder(*fields) for fields in self._handle.holders(_native.GROUPINGS[by], pinned)]

    def snapshot(self) -> dict[str, Any]:
        """Returns the pool's figures, holders, and live and free blocks."""
        return json.loads(self._handle.snapshot())

    def trim(self, keep: int = 0) -> None:
        """Waits for the GPU, and returns idle memory to the driver until at most `keep` bytes are left."""
        self._handle.trim(keep)

    def set_limit(self, size: int | None, *, pinned: bool = False) -> None:
        """Sets the most bytes that the pool holds. None removes the limit."""
        self._handle.set_limit(NO_LIMIT if size is None else size, pinned)

    def reset_peaks(self) -> None:
        self._handle.reset_peaks()

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes the calls that any thread makes meanwhile to a file for `gpuarena replay` and `gpuarena report`."""
        self._handle.set_trace(c_text(path))
        try:
            yield
        finally:
            self._handle.set_trace(None)

    def offload(self, label: str | None = None, *, discard: bool = False) -> int:
        """Moves the movable blocks with `label`, or all of them, to the host, and returns the bytes that left.

        Their addresses stay. With `discard` their contents are dropped, and nothing may touch them until `restore`.
        """
        return self._handle.move(None if label is None else c_text(label), False, discard)

    def restore(self, label: str | None = None) -> int:
        """Undoes `offload`, and returns the bytes that came back."""
        return self._handle.move(None if label is None else c_text(label), True, False)

    @contextmanager
    def offloaded(self, label: str | None = None, *, discard: bool = False) -> Iterator[None]:
        """Lends the GPU out: offloads and trims, and restores afterwards."""
        self.offload(label, discard=discard)
        try:
            self.trim()
            yield
        finally:
            self.restore(label)


def default_pool(device: int = -1) -> Pool:
    """Returns the pool that frameworks and native code share for `device`, by default the current one."""
    pool = Pool.__new__(Pool)
    pool._open(_native.Handle(None, device))
    return pool


@contextmanager
def label(name: str, *, movable: bool = False) -> Iterator[None]:
    """Names what this thread allocates meanwhile, from a pool or through a framework.

    Only `movable` blocks can be offloaded. They are for long-lived data, such as weights.
    """
    before = _native.swap_label(c_text(name), movable)
    try:
        yield
    finally:
        _native.swap_label(*before)


def handle_of(stream: Any) -> int:
    if stream is None or isinstance(stream, int):
        return _native.NO_STREAM if stream is None else stream
    # Releases that are older than the protocol have an attribute.
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    for name in "cuda_stream", "ptr":
        if hasattr(stream, name):
            return getattr(stream, name)
    raise TypeError(f"{stream!r} is no stream")
