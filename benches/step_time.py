"""Times a training step of GPT-2 small on gpuarena and on PyTorch's allocator.

With a large batch the GPU sets the pace, and with one sequence the host does. Two processes for each allocator take
turns, so that a drift of the clocks meets all alike, and the difference within a pair shows the noise.
"""

import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

from torch_allocators import Gpt2, import_torch, require

BATCHES, ROUNDS, STEPS = (32, 1), 15, 4
ORDER = "torch", "gpuarena", "gpuarena", "torch"


def serve(allocator: str, pipe: Connection) -> None:
    model = Gpt2(import_torch(allocator))
    while batch := pipe.recv():
        model.train(batch, steps=1)
        start = time.perf_counter()
        model.train(batch, STEPS)
        pipe.send((time.perf_counter() - start) * 1e3 / STEPS)


def main() -> None:
    require("torch")
    pipes = []
    for allocator in ORDER:
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve, args=(allocator, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for batch in BATCHES:
        times: list[list[float]] = [[] for _ in ORDER]
        for _ in range(ROUNDS):
            for pipe, own in zip(pipes, times):
                pipe.send(batch)
                own.append(pipe.recv())
        native_1, ours_1, ours_2, native_2 = map(statistics.median, times)
        print(
            f"a batch of {batch}: {native_1:.2f} and {native_2:.2f} ms a step on torch, {ours_1:.2f} and {ours_2:.2f} "
            f"on gpuarena; a ratio of {(ours_1 + ours_2) / (native_1 + native_2):.3f}"
        )


if __name__ == "__main__":
    main()
