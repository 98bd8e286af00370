"""Finds the largest batch with which GPT-2 small trains in 10 GiB, on gpuarena and on each of PyTorch's allocators.

Usage: largest_batch.py [ALLOCATOR]. It takes all of the GPU's other memory, so run it alone.
"""

import ctypes
import subprocess
import sys

from torch_allocators import ALLOCATORS, MIB, Gpt2, import_torch, require

ROOM = 10 * 1024 * MIB


def measure(allocator: str) -> None:
    torch = import_torch(allocator)
    torch.cuda.synchronize()
    ballast, size = ctypes.c_uint64(), ctypes.c_size_t(torch.cuda.mem_get_info()[0] - ROOM)
    if ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ballast), size) != 0:
        sys.exit("the rest of the GPU's memory could not be taken")
    model = Gpt2(torch)

    def trains(batch: int) -> bool:
        # No try inherits the cache of the one before.
        model.optimizer.zero_grad()
        torch.cuda.empty_cache()
        try:
            model.train(batch, steps=3)
            return True
        except torch.OutOfMemoryError:
            return False

    # The first steps also load the kernels and make the optimizer's state.
    fits, fails = 1, 129
    if not trains(fits):
        sys.exit("not even one sequence fits")
    while fails - fits > 1:
        batch = (fits + fails) // 2
        fits, fails = (batch, fails) if trains(batch) else (fits, batch)
    print(f"{allocator}: a batch of {fits}")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(sys.argv[1])
    else:
        require("torch")
        sys.exit(any([subprocess.run([sys.executable, *sys.argv, name]).returncode for name in ALLOCATORS]))
