"""torch_releases.py CUDA FOLDER...: compiles and links PyTorch's allocator against the release in each folder."""

import os
import runpy
import shlex
import sys
import tempfile
from pathlib import Path

from gpuarena._torch_build import build

cuda, *folders = map(Path, sys.argv[1:])
strict = "-Wall -Wextra -Werror -Wl,-z,defs,--no-as-needed,--allow-shlib-undefined"
os.environ["CXX"] = f"{os.environ.get('CXX', 'c++')} {strict} {shlex.quote(str(cuda / 'lib/libcudart.so'))}"
os.environ["CUDA_HOME"] = str(cuda)
with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
    for folder in folders:
        version = runpy.run_path(folder / "torch/version.py")["__version__"]
        has_cxx11_abi = b"__cxx11" in (folder / "torch/lib/libc10_cuda.so").read_bytes()
        library = build(folder / "torch", version, has_cxx11_abi, [])
        built = library.stat().st_mtime_ns
        assert build(folder / "torch", version, has_cxx11_abi, []).stat().st_mtime_ns == built
        print(f"PyTorch {version}: compiled and linked", flush=True)
