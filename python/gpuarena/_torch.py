"""Replaces PyTorch's CUDA allocator with the one in torch_allocator/."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing import reductions

from . import _blocks, _native, _received
from ._errors import Error, TooLateError
from ._torch_build import build, load

_rebuild = reductions.rebuild_cuda_tensor


@functools.cache
def _library() -> ctypes.CDLL:
    return load(build(Path(torch.__file__).parent, torch.__version__, torch.compiled_with_cxx11_abi(), sys.path))


def _call(name: str, *arguments: object) -> None:
    function = getattr(_library(), f"gpuarena_{name}")
    function.restype = ctypes.c_char_p
    if cause := function(*arguments):
        raise Error(f"PyTorch's allocator failed: {cause.decode(errors='replace')}")


def rebuild_cuda_tensor(*arguments: Any) -> Any:
    _call("accept_tensors")
    return _rebuild(*arguments)


def _has_allocated() -> bool:
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return any(torch.cuda.memory_stats(device)["allocation.all.allocated"] for device in devices)


def prepare() -> Callable[[], None]:
    if torch.version.hip:
        raise Error("gpuarena has no allocator for PyTorch on ROCm; leave it out: install(frameworks=['cupy'])")
    if not torch.version.cuda:
        return lambda: None
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise TooLateError(
            f"gpuarena.install() came too late: PyTorch has the allocator {backend!r}; remove `backend` from "
            "PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, and any call of change_current_allocator"
        )
    if _has_allocated():
        raise TooLateError("gpuarena.install() came too late: PyTorch has allocated; call it before the first tensor")
    _library()

    def switch() -> None:
        _call("replace_allocator", ctypes.c_void_p(_native.ALLOCATE_FOR_FRAMEWORK))
        _blocks.reclaimers.append(functools.partial(_call, "reclaim"))
        reductions.rebuild_cuda_tensor = _received.rebuild_cuda_tensor

    return switch
