#!/usr/bin/env python3
"""Runs a PyTorch training loop and a CuPy job at once: on the C entry points, and on their own allocators.

torch_and_cupy.py LIBRARY compares the two. Each runs in a child, since PyTorch's allocator cannot be changed later.
"""

import ctypes
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import time

SKIPPED = 77
STEPS = 40


def plug_in(path, torch, cupy):
    library = ctypes.CDLL(path)

    def address(name):
        return ctypes.cast(library[name], ctypes.c_void_p).value

    allocator = torch.cuda.memory.CUDAPluggableAllocator(path, "gpuarena_torch_allocate", "gpuarena_torch_deallocate")
    allocator.allocator().set_record_stream_fn(address("gpuarena_torch_record_stream"))
    torch.cuda.memory.change_current_allocator(allocator)
    functions = address("gpuarena_cupy_allocate"), address("gpuarena_cupy_deallocate")
    cupy.cuda.set_allocator(cupy.cuda.memory.CFunctionAllocator(0, *functions, library).malloc)
    return library


def raised(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def check_exhaustion(library, torch, cupy):
    """PyTorch raises its own exception, and the next array works."""
    for size in 5 << 30, 1 << 50:
        error = raised(torch.OutOfMemoryError, lambda size=size: torch.ones(size, dtype=torch.uint8, device="cuda"))
        assert str(error).startswith("CUDA out of memory. gpuarena: out of GPU memory"), error
        assert torch.ones(9, device="cuda").sum().item() == cupy.ones(9).sum().item() == 9
    assert cupy.empty(0).size == 0
    library.gpuarena_torch_allocate.restype = ctypes.c_void_p
    assert library.gpuarena_torch_allocate(ctypes.c_size_t(1 << 50), 0, None) is None, "only PyTorch gets an exception"


def train(torch):
    """Batches of changing size, made on a side stream, as a prefetching loader makes them."""
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(256, 1024), nn.LayerNorm(1024), nn.GELU(), nn.Linear(1024, 16)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loader = torch.cuda.Stream()
    losses = []
    for step in range(STEPS):
        with torch.cuda.stream(loader):
            batch = torch.randn(512 + step * 997 % 4096, 256, device="cuda")
        torch.cuda.current_stream().wait_stream(loader)
        batch.record_stream(torch.cuda.current_stream())
        loss = nn.functional.mse_loss(model(batch), batch[:, :16])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        yield None
    losses = torch.stack(losses).tolist()
    assert losses[-1] < losses[0], losses
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    yield {"losses": losses, "weights": hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()}


def analyse(cupy):
    """In integers, so that the order of a sum does not matter."""
    stream = cupy.cuda.Stream(non_blocking=True)
    sums = []
    for step in range(STEPS):
        with stream:
            ranks = cupy.arange(1000 + step * 77_777, dtype=cupy.int64)
            sums.append((cupy.sort(ranks * 2_654_435_761 % 1009) * ranks).sum())
        yield None
    stream.synchronize()
    yield [int(total) for total in sums]


def child(path):
    import cupy
    import torch

    if not torch.cuda.is_available():
        sys.exit(SKIPPED)
    library = plug_in(path, torch, cupy) if path else None
    start = time.perf_counter()
    *_, results = zip(train(torch), analyse(cupy))
    print(f"{'gpuarena' if path else 'own allocators'}: {time.perf_counter() - start:.1f} s", file=sys.stderr)

    if library:
        shared, owner = ctypes.c_void_p(), ctypes.c_void_p()
        assert library.gpuarena_default_pool(-1, ctypes.byref(shared)) == 0
        tensor, array = torch.empty(8, device="cuda"), cupy.empty(8)
        for pointer in tensor.data_ptr(), array.data.ptr:
            assert library.gpuarena_pool_of(ctypes.c_void_p(pointer), ctypes.byref(owner)) == 0
            assert owner.value == shared.value
        assert cupy.get_default_memory_pool().total_bytes() == 0
        check_exhaustion(library, torch, cupy)
    print(json.dumps(results))


def main(path):
    if missing := [name for name in ("torch", "cupy") if not importlib.util.find_spec(name)]:
        print("not installed:", *missing)
        return SKIPPED
    environment = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "PYTHONFAULTHANDLER": "1"}
    environment["GPUARENA_OPTIONS"] = "limit=4GiB"
    children = [
        subprocess.Popen([sys.executable, __file__, "--child", library], stdout=subprocess.PIPE, env=environment)
        for library in ("", os.path.abspath(path))
    ]
    outputs = [process.communicate()[0] for process in children]
    statuses = [process.returncode for process in children]
    if statuses == [SKIPPED, SKIPPED]:
        return SKIPPED
    assert statuses == [0, 0], f"exit statuses with their own allocators and with gpuarena: {statuses}"
    own, ours = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert own == ours, f"\ntheir own allocators: {own}\ngpuarena: {ours}"
    print(f"{STEPS} losses, the final weights and {STEPS} CuPy sums are the same, bit for bit")
    return 0


if __name__ == "__main__":
    sys.exit(child(sys.argv[2]) if sys.argv[1] == "--child" else main(sys.argv[1]))
