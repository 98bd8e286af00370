"""Unpickles arrays that another process shares. Each framework is imported before our module for it, which its import
may need.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ._install import install


def rebuild_cuda_tensor(*arguments: Any) -> Any:
    """A spawned process may receive a tensor before its own code runs, and only our allocator can map it."""
    import_module("torch")
    install(frameworks=["torch"])
    return import_module("._torch", __package__).rebuild_cuda_tensor(*arguments)


def rebuild_numba_handle(*arguments: Any) -> Any:
    import_module("numba.cuda")
    return import_module("._numba", __package__).IpcHandle(None, *arguments)
