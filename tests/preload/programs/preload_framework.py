"""preload_framework.py NAME: array work with the framework's own cache turned off, or on cudaMallocAsync."""

import hashlib
import os
import sys
import time

import numpy

ITEMS = 1 << 20
ROUNDS = 100


def torch_step():
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512)]
    model = torch.nn.Sequential(*layers).cuda()
    batch = torch.randn(256, 512).cuda()

    def step(_):
        model.zero_grad()
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        return loss.item()

    return step


def torch_async_step():
    """A Transformer trained on batches of changing lengths from a side stream, beside a captured graph."""
    os.environ.update(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    import torch

    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(256, 4, dropout=0.0) for _ in range(2))).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    side, graph, factor = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.ones(1024, device="cuda")
    (factor * 2 + 1).sum()
    with torch.cuda.graph(graph):
        captured = (factor * 2 + 1).sum()

    def step(number):
        with torch.cuda.stream(side):
            batch = torch.randn(32 + number * 37 % 200, 32, 256, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        optimizer.zero_grad()
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        factor.fill_(number)
        graph.replay()
        return loss.item(), captured.item()

    def statistics():
        cuda = torch.cuda
        cuda.synchronize()
        figures = {"used": cuda.memory_allocated(), "peak used": cuda.max_memory_allocated()}
        figures |= {"reserved": cuda.memory_reserved(), "peak reserved": cuda.max_memory_reserved()}
        cuda.empty_cache()
        return figures | {"used after a trim": cuda.memory_allocated(), "reserved after a trim": cuda.memory_reserved()}

    step.statistics = statistics
    return step


def double_tensors(tensors, replies):
    while True:
        tensor = tensors.get()
        total = tensor.mul_(2).sum().item()
        del tensor
        replies.put(total)


def torch_shared_step():
    """A child doubles each tensor in place. Emptying the cache gives the next one a new block at an old address."""
    import torch

    context = torch.multiprocessing.get_context("spawn")
    tensors, replies = context.SimpleQueue(), context.Queue()
    context.Process(target=double_tensors, args=(tensors, replies), daemon=True).start()

    def step(number):
        tensor = torch.full((1 + number * 104729 % 5_000_000,), number, device="cuda")
        tensors.put(tensor)
        total = replies.get(timeout=60)
        assert total == tensor.sum().item() == 2 * number * len(tensor)
        del tensor
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        return total

    return step


def jax_async_step():
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    return jax_step("cuda_async")


def cupy_step():
    import cupy

    cupy.cuda.set_allocator(None)
    cupy.cuda.set_pinned_memory_allocator(None)
    items = cupy.asarray(numpy.arange(ITEMS) * 7919 % 10007)
    return lambda number: cupy.sort(items * number + items)[::1000].get().sum()


def jax_step(allocator="platform"):
    os.environ.update(XLA_PYTHON_CLIENT_ALLOCATOR=allocator, JAX_PLATFORMS="cuda")
    import jax

    items = jax.device_put(numpy.arange(ITEMS, dtype=numpy.int32))
    return lambda number: int(((items * number + items) % 1009).sum())


def numba_step():
    # NumPy 2.5 dropped this alias, which Numba's CUDA target still names as it loads.
    vars(numpy).setdefault("row_stack", numpy.vstack)
    from numba import cuda

    @cuda.jit
    def scale(source, factor, target):
        index = cuda.grid(1)
        target[index] = source[index] * factor + 1

    items = numpy.arange(ITEMS // 8)

    def step(number):
        target = cuda.device_array_like(items)
        scale[len(items) // 128, 128](cuda.to_device(items), number, target)
        return target.copy_to_host().sum()

    return step


def measure(name, step, numbers, untimed):
    """The digest also covers `untimed`, the results of the steps before."""
    start = time.perf_counter()
    results = untimed + [step(number) for number in numbers]
    print(f"time\t{name}\t{(time.perf_counter() - start) / len(numbers) * 1e6}")
    print(f"result\t{name}\t{hashlib.sha256(repr(results).encode()).hexdigest()[:16]}", flush=True)


def main():
    step = globals()[f"{sys.argv[1]}_step"]()
    untimed = [step(0), step(1)]
    print("waiting\t\t", flush=True)
    input()
    measure("step", step, range(ROUNDS), untimed)
    # The first steps of a program that pools its memory pay for the pool's growth.
    if sys.argv[1].endswith("_async"):
        untimed = [step(number) for number in range(ROUNDS, 4 * ROUNDS)]
        measure("later step", step, range(4 * ROUNDS, 5 * ROUNDS), untimed)
    for name, value in getattr(step, "statistics", dict)().items():
        print(f"bytes\t{name}\t{value}", flush=True)


if __name__ == "__main__":
    main()
