"""Runs the cases of one module on a GPU, each in a process of its own.

    on_gpu.py MODULE [CASE...]

A case is a function whose name begins with `case_`. One with a parameter runs twice, on gpuarena and on the frameworks'
own allocators, is told which, and returns what must be equal in both. Values whose key ends in "_mib" may be up to 10%
larger on gpuarena.
"""

import ast
import ctypes
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from support import HERE, SKIPPED

SECONDS = 80
# Several cases share the GPU.
LIMIT = "4GiB"


def child(module, case, side):
    if side != "native":
        importlib.import_module("gpuarena").install(limit=LIMIT)
    function = getattr(importlib.import_module(module), case)
    print(json.dumps(function() if side == "alone" else function(side == "gpuarena")))


def start(module, case, side):
    variables = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "PYTHONFAULTHANDLER": "1", "OMP_NUM_THREADS": "1"}
    command = ["timeout", "-s", "ABRT", str(SECONDS), sys.executable, __file__, "--child", module, case, side]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def differences(native, ours):
    def agree(key):
        return ours[key] <= 1.1 * native[key] if key.endswith("_mib") else ours[key] == native[key]

    return [f"{key}: {native[key]} natively, and {ours[key]} on gpuarena" for key in native if not agree(key)]


def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def main(module, *chosen):
    tree = ast.parse((HERE / f"{module}.py").read_text())
    needed = {name.name.split(".")[0] for node in tree.body if isinstance(node, ast.Import) for name in node.names}
    if missing := [name for name in needed if not importlib.util.find_spec(name)] or not has_gpu() and ["a GPU"]:
        print("skipped, for lack of", *missing)
        return SKIPPED
    # This compiles PyTorch's allocator, so that the cases do not all do so at once.
    subprocess.run([sys.executable, "-c", "import gpuarena, torch; gpuarena.install()"], check=True)
    cases = {
        node.name: ["native", "gpuarena"] if node.args.args else ["alone"]
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("case_") and node.name in (chosen or [node.name])
    }
    failures, began = 0, time.monotonic()
    with ThreadPoolExecutor(min(os.cpu_count(), 10)) as threads:
        started = {case: [threads.submit(start, module, case, side) for side in cases[case]] for case in cases}
        for case, futures in started.items():
            runs = [future.result() for future in futures]
            faults = [
                f"{run.args[-1]}: status {run.returncode}\n{run.stderr[-4000:]}" for run in runs if run.returncode
            ]
            results = [] if faults else [json.loads(run.stdout.splitlines()[-1]) for run in runs]
            faults += differences(*results) if len(results) == 2 else []
            figures = [{key: value for key, value in (each or {}).items() if key.endswith("_mib")} for each in results]
            print("FAILED" if faults else "passed", case, *filter(None, figures), f"({time.monotonic() - began:.0f} s)")
            print(*faults, sep="\n", end="\n" * bool(faults), flush=True)
            failures += bool(faults)
    return failures or not cases


if __name__ == "__main__":
    sys.exit(child(*sys.argv[2:]) if sys.argv[1] == "--child" else main(*sys.argv[1:]))
