"""One pool of GPU memory for PyTorch, CuPy, Numba and native code. Importing it touches no GPU."""

from pathlib import Path

from ._buffer import Buffer
from ._errors import Error, OptionError, OutOfMemoryError, TooLateError
from ._install import install
from ._native import VERSION as __version__
from ._pool import Holder, Info, Pool, Stats, default_pool, label

# The folder with bin/, lib/ and include/, for CMAKE_PREFIX_PATH.
PREFIX = Path(__file__).parent

__all__ = [
    "PREFIX",
    "Buffer",
    "Error",
    "Holder",
    "Info",
    "OptionError",
    "OutOfMemoryError",
    "Pool",
    "Stats",
    "TooLateError",
    "__version__",
    "default_pool",
    "install",
    "label",
]
