"""Blocks for the frameworks that allocate through Python."""

from __future__ import annotations

import gc
from collections.abc import Callable

from . import _native
from ._errors import OutOfMemoryError

# Each gives the pool of a device what a framework holds without need.
reclaimers: list[Callable[[int], None]] = []


def framework_block(size: int, device: int, stream: int) -> _native.Block:
    """Before a request fails, it frees the arrays that only garbage refers to, and what PyTorch can spare."""
    try:
        return _native.framework_block(size, device, stream)
    except OutOfMemoryError:
        gc.collect()
        for reclaim in reclaimers:
            reclaim(device)
    return _native.framework_block(size, device, stream)
