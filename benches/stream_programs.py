"""Runs three PyTorch programs that use several streams, on gpuarena and on each of PyTorch's allocators.

Usage: stream_programs.py [PROGRAM ALLOCATOR]. It prints the most bytes that each allocator held, and the time
of the later steps. With several streams both depend on the GPU's timing, so a trace cannot stand in for the program.
"""

import importlib
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch_allocators import ALLOCATORS, MIB, import_torch, require

DEVICE = "cuda"
WORDS = 32000

# Makes the step with this number.
Step = Callable[[int], None]


def llama(torch: Any, layers: int) -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.LlamaConfig(
        vocab_size=WORDS, hidden_size=2048, intermediate_size=5504, num_hidden_layers=layers, num_attention_heads=16
    )
    with torch.device(DEVICE):
        return transformers.LlamaForCausalLM(config)


def sharded_training(torch: Any) -> Step:
    """Trains as one rank of eight under FSDP. The process group is PyTorch's fake one, which sends nothing."""
    fsdp = importlib.import_module("torch.distributed.fsdp")
    store = importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    torch.distributed.init_process_group("fake", store=store, rank=0, world_size=8)
    model = llama(torch, layers=8)
    precision = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for module in *model.model.layers, model:
        fsdp.fully_shard(module, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(number: int) -> None:
        tokens = torch.randint(WORDS, (4, 256 + number % 4 * 192), device=DEVICE)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def prefetched_training(torch: Any) -> Step:
    """Trains ResNet-18 on batches of varying size, which a side stream prepares."""
    model = importlib.import_module("torchvision").models.resnet18().to(DEVICE)
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), torch.cuda.Stream()

    def step(number: int) -> None:
        with torch.cuda.stream(loader):
            images = torch.rand(32 + number % 4 * 11, 3, 256, 256, device=DEVICE)
            images = (images[:, :, 16:240, 16:240] - 0.45) / 0.22
        torch.cuda.current_stream().wait_stream(loader)
        images.record_stream(torch.cuda.current_stream())
        model(images).logsumexp(1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def threaded_generation(torch: Any) -> Step:
    """Four threads generate text from one model, each on a stream of its own."""
    model = llama(torch, layers=6).to(torch.bfloat16).eval()
    streams, threads = [torch.cuda.Stream() for _ in range(4)], ThreadPoolExecutor(4)
    torch.cuda.synchronize()

    def generate(stream: Any, length: int) -> None:
        with torch.cuda.stream(stream), torch.no_grad():
            tokens, cache = torch.randint(WORDS, (8, length), device=DEVICE), None
            for _ in range(4):
                output = model(tokens, past_key_values=cache, use_cache=True)
                tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values

    def step(number: int) -> None:
        list(threads.map(generate, streams, [128 + (number + index) % 4 * 200 for index in range(4)]))

    return step


PROGRAMS = {program.__name__: program for program in (sharded_training, prefetched_training, threaded_generation)}


def measure(program: str, allocator: str) -> None:
    torch = import_torch(allocator)
    step = PROGRAMS[program](torch)

    def milliseconds_each(steps: int) -> float:
        start = time.perf_counter()
        for number in range(steps):
            step(number)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / steps

    # The sizes repeat after four steps, so the later steps meet no new one.
    first, later = milliseconds_each(8), milliseconds_each(24)
    held = torch.cuda.max_memory_reserved()
    print(f"{program}, {allocator}: {held // MIB} MiB held; {first:.1f} ms a step at first, then {later:.1f}")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(*sys.argv[1:])
    else:
        require("torch", "torchvision", "transformers")
        runs = [[sys.executable, *sys.argv, program, allocator] for program in PROGRAMS for allocator in ALLOCATORS]
        sys.exit(any([subprocess.run(run).returncode for run in runs]))
