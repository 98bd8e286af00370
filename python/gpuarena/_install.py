"""Puts frameworks on the default pools: those that are loaded at once, and the others as they are imported."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType

from . import _native
from ._errors import Error, OptionError, TooLateError
from ._text import option_text

# The module that each framework allocates through. Our module `_NAME` has a function `prepare`, which raises or returns
# the function that switches the framework over.
MODULES = {"torch": "torch", "cupy": "cupy", "numba": "numba.cuda"}

_installed: set[str] = set()
_lock = threading.RLock()


def install(options: str = "", /, *, frameworks: Iterable[str] = tuple(MODULES), **keywords: object) -> list[str]:
    """Makes PyTorch, CuPy and Numba allocate from each device's default pool, and returns those that are present.

    It takes the pools' options as text or as keywords: `install(limit="80%")`. It imports no framework and touches no
    GPU. If a framework has allocated already, it raises `TooLateError` and changes nothing.
    """
    # It is imported here, because a program that only uses pools need not wait for it.
    import wrapt

    names = list(dict.fromkeys([frameworks] if isinstance(frameworks, str) else frameworks))
    if unknown := [name for name in names if name not in MODULES]:
        raise ValueError(f"{unknown[0]!r} is no framework; choose from {', '.join(MODULES)}")
    with _lock:
        new = [name for name in names if name not in _installed]
        switches = {name: _prepare(name) for name in new if sys.modules.get(MODULES[name])}
        if options or keywords:
            _set_options(option_text(options, keywords))
        for name in new:
            if name in switches:
                switches[name]()
            else:
                wrapt.register_post_import_hook(_switch_on_import, MODULES[name])
            _installed.add(name)
    return [name for name in names if sys.modules.get(name) or importlib.util.find_spec(name)]


def _prepare(name: str) -> Callable[[], None]:
    # Numba's simulator has no memory manager.
    if name == "numba" and not hasattr(sys.modules[MODULES[name]], "set_memory_manager"):
        return lambda: None
    return importlib.import_module(f"._{name}", __package__).prepare()


def _switch_on_import(module: ModuleType) -> None:
    _prepare(module.__name__.partition(".")[0])()


def _set_options(text: bytes) -> None:
    try:
        _native.set_default_options(text)
    except OptionError:
        raise
    except Error as error:
        raise TooLateError(f"gpuarena.install() came too late: {error}") from None
