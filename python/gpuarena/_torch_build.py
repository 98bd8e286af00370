"""Compiles PyTorch's allocator, whose base class differs from release to release, and keeps it in the user's cache."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ._errors import Error

PACKAGE = Path(__file__).parent
SOURCES = PACKAGE / "torch_allocator"
OLDEST, NEWEST = (2, 6), (2, 16)
# NVIDIA's wheels, on which PyTorch depends, lack the folder crt. Triton's wheel, on which it also depends, has it.
WHEEL_HEADERS = "nvidia/cu13/include", "nvidia/cuda_runtime/include", "triton/backends/nvidia/include"


def _release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def flags_for(version: str, has_cxx11_abi: bool) -> list[str]:
    major, minor = _release(version)
    if (major, minor) < OLDEST:
        raise Error(f"gpuarena needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, and this is {version}")
    flags = [f"-DTORCH_RELEASE={major * 100 + minor}", f"-D_GLIBCXX_USE_CXX11_ABI={int(has_cxx11_abi)}"]
    return [
        *flags,
        "-std=c++20" if (major, minor) >= (2, 12) else "-std=c++17",
        "-O2",
        "-DNDEBUG",
        "-fvisibility=hidden",
    ]


def build(torch: Path, version: str, has_cxx11_abi: bool, search_path: Iterable[str]) -> Path:
    """Returns the library for the PyTorch in the folder `torch`. It loads only after that PyTorch has."""
    flags = flags_for(version, has_cxx11_abi)
    inputs = [*sorted(SOURCES.iterdir()), PACKAGE / "include/gpuarena/gpuarena.h", torch / "version.py"]
    digest = hashlib.sha256(b"\0".join([*map(Path.read_bytes, inputs), str([flags, os.uname().machine]).encode()]))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuarena"
    library = cache / f"torch-{version}-{digest.hexdigest()[:16]}.so"
    if library.is_file():
        return library

    command = [*_compiler(), *flags, "-shared", "-fPIC", SOURCES / "allocator.cpp", "-I", PACKAGE / "include"]
    for folder in torch / "include", *_cuda_headers([torch.parent, *map(Path, search_path)]):
        command += ["-isystem", folder]
    command += ["-L", torch / "lib", "-lc10", "-lc10_cuda", PACKAGE / "lib/libgpuarena.so.0"]
    try:
        cache.mkdir(parents=True, exist_ok=True)
        work = tempfile.TemporaryDirectory(dir=cache)
    except OSError as error:
        raise Error(f"PyTorch's allocator cannot be kept in {cache} ({error}); set XDG_CACHE_HOME") from None
    # Several processes may build at once, so the file gets its name only when it is complete.
    with work as folder_name:
        output = Path(folder_name) / library.name
        result = subprocess.run([*map(str, command), "-o", output], capture_output=True, text=True, errors="replace")
        if result.returncode:
            hint = f" gpuarena knows releases up to {NEWEST[0]}.{NEWEST[1]}." if _release(version) > NEWEST else ""
            raise Error(f"the allocator for PyTorch {version} did not compile.{hint}\n{result.stderr[:4000]}")
        output.replace(library)
    return library


def load(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise Error(
            f"PyTorch's allocator does not load ({error}); if another machine compiled {library}, delete it, and if "
            "the compiler is newer than this Python's libstdc++, name an older one in CXX"
        ) from None


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise Error(
            f"PyTorch's allocator is compiled once for each release, and there is no C++ compiler {command[0]!r}; "
            "install g++, or name a compiler in CXX"
        )
    return command


def _cuda_headers(packages: list[Path]) -> list[Path]:
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    folders = [root / folder for folder in WHEEL_HEADERS for root in packages] + [toolkit / "include"]
    for header in "cuda_runtime_api.h", "crt/host_defines.h":
        if not any((folder / header).is_file() for folder in folders):
            raise Error(
                f"PyTorch's allocator is compiled once for each release, and CUDA's header {header} is missing; "
                "run `pip install triton`, or name a CUDA toolkit in CUDA_HOME"
            )
    return [folder for folder in folders if folder.is_dir()]
