"""Unpickles arrays that another process shares. Each framework is imported before our module for it, which its import
may need.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any


def rebuild_cuda_tensor(*arguments: Any) -> Any:
    import_module("torch")
    return import_module("._torch", __package__).rebuild_cuda_tensor(*arguments)


def rebuild_numba_handle(*arguments: Any) -> Any:
    import_module("numba.cuda")
    return import_module("._numba", __package__).IpcHandle(None, *arguments)
