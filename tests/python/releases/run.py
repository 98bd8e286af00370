"""run.py BUILD CUDA FOLDER...: compiles PyTorch's allocator for each folder's release, and runs calls.cpp on it."""

import os
import runpy
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import gpuarena
from gpuarena._torch_build import build, flags_for

HERE = Path(__file__).parent
tests, cuda, *folders = (Path(argument).resolve() for argument in sys.argv[1:])
# The programs link against it, and then run on the stand-in, which has fewer functions.
real_runtime = cuda / "lib/libcudart.so"
compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-Wall", "-Wextra", "-Werror", "-isystem", cuda / "include"]


def make_runtime(work):
    """One stand-in serves as both generations of the runtime, and as NVML."""
    runtime = work / "libcudart.so.13"
    (work / "versions").write_text("libcudart.so.12 {}; libcudart.so.13 {};")
    flags = ["-shared", "-fPIC", f"-Wl,--version-script={work / 'versions'}", tests / "standin/cuda/libcuda.so.1"]
    subprocess.run([*compiler, HERE / "runtime.cpp", *flags, "-o", runtime], check=True)
    for name in "libcudart.so.12", "libnvidia-ml.so.1":
        (work / name).symlink_to(runtime)


def check(torch, work):
    version = runpy.run_path(torch / "version.py")["__version__"]
    has_cxx11_abi = b"__cxx11" in (torch / "lib/libc10_cuda.so").read_bytes()
    library = build(torch, version, has_cxx11_abi, [])
    built = library.stat().st_mtime_ns
    assert build(torch, version, has_cxx11_abi, []).stat().st_mtime_ns == built
    command = [*compiler, *flags_for(version, has_cxx11_abi), "-O0", HERE / "calls.cpp", "-o", work / "calls"]
    command += ["-isystem", torch / "include", "-I", gpuarena.PREFIX / "include", "-Wl,--allow-shlib-undefined"]
    command += [library, real_runtime, "-L", torch / "lib", "-lc10", "-lc10_cuda", tests / "lib/libgpuarena.so"]
    subprocess.run(command, check=True)
    path = ":".join(map(str, [work, torch / "lib", tests / "lib", tests / "standin/cuda"]))
    settings = "backend:native" + ",expandable_segments:True" * (int(version.split(".")[1]) >= 11)
    variables = {"LD_LIBRARY_PATH": path, "PYTORCH_CUDA_ALLOC_CONF": settings}
    status = subprocess.run([work / "calls"], env=variables, timeout=60).returncode
    print(f"PyTorch {version}:", f"FAILED with status {status}" if status else "passed", flush=True)
    return status == 0


with tempfile.TemporaryDirectory() as name:
    make_runtime(Path(name))
    strict = "-Wl,-z,defs,--no-as-needed,--allow-shlib-undefined", real_runtime
    os.environ.update(XDG_CACHE_HOME=name, CUDA_HOME=str(cuda), CXX=shlex.join(map(str, [*compiler, *strict])))
    sys.exit(not all([check(folder / "torch", Path(name)) for folder in folders]))
