"""Prints the time and the smallest limit of five whole programs: without gpuarena, with the best peer, and with it.

Usage: whole_programs.py [PROGRAM...]. Each program runs on each allocator in a process of its own. That reads a limit
in MiB from each line of its input, or 0 for none, starts with an empty allocator if the limit has changed, runs the
program, and answers `done MILLISECONDS DIGEST` or `failed REASON`. All search for their limits at once, and then they
take turns to be timed.
"""

from __future__ import annotations

import gc
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from stream_programs import WORDS, llama
from torch_allocators import MIB, SKIPPED, Gpt2, import_torch, require

LATER_RUNS = 3
# It is cudaMalloc, under `gpuarena run`.
PRELOAD = "preload"


def training(torch: Any) -> Callable[[], None]:
    model = Gpt2(torch)
    return lambda: model.train(batch=16, steps=6)


def generation(torch: Any) -> Callable[[], None]:
    torch.set_default_dtype(torch.bfloat16)
    model = llama(torch, layers=6).eval()

    def run() -> None:
        tokens, cache = torch.randint(WORDS, (32, 512), device="cuda"), None
        with torch.no_grad():
            for _ in range(32):
                output = model(tokens, past_key_values=cache, use_cache=True)
                tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        torch.cuda.synchronize()

    return run


class Program(NamedTuple):
    title: str
    # The first is what the program has without gpuarena, the last is gpuarena, and the others are the peers.
    allocators: tuple[str, ...]
    enough_mib: int
    in_torch: Callable[[Any], Callable[[], None]] | None = None


PROGRAMS = {
    "o2": Program("20 O2 frames", ("cudaMalloc", "rmm-pool", "gpuarena"), 512),
    "render": Program("loading a scene, and 100 renders", ("cudaMalloc", "rmm-pool", "gpuarena"), 1024),
    "sort": Program("100 Thrust sorts, preloaded", ("cudaMalloc", "cudaMallocAsync", "rmm-pool", PRELOAD), 1024),
    "train": Program("6 training steps of GPT-2", ("torch", "torch-expand", "gpuarena"), 12288, training),
    "generate": Program("32 tokens from a Llama", ("torch", "torch-expand", "gpuarena"), 6144, generation),
}


def serve(start: Callable[[Any], Callable[[], None]], allocator: str) -> None:
    """Makes the model anew under each limit. That is not timed."""
    torch = import_torch(allocator)
    run, last = None, None
    for limit in map(int, sys.stdin):
        try:
            if limit != last:
                run, last = None, limit
                gc.collect()
                torch.cuda.init()
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()
                torch.cuda.set_per_process_memory_fraction(limit * MIB / torch.cuda.mem_get_info()[1] or 1.0)
            run = run or start(torch)
            torch.cuda.synchronize()
            begun = time.perf_counter()
            run()
            print("done", (time.perf_counter() - begun) * 1e3, "unchecked", flush=True)
        except torch.OutOfMemoryError as error:
            print("failed", str(error).partition("\n")[0], flush=True)


class Entrant:
    """One program on one allocator."""

    def __init__(self, program: str, allocator: str) -> None:
        self.program, self.allocator = program, allocator
        self.errors = tempfile.TemporaryFile("w+")
        self.process: subprocess.Popen[str] | None = None
        self.limit = 0
        self.times: list[float] = []
        self.digests: set[str] = set()
        self.refusal = self.failure = ""

    def command(self, limit: int) -> list[str]:
        if PROGRAMS[self.program].in_torch:
            return [sys.executable, __file__, "--serve", self.program, self.allocator]
        if self.allocator != PRELOAD:
            return ["whole_program", self.program, self.allocator]
        flags = ["--limit", f"{limit}MiB"] if limit else []
        return ["gpuarena", "run", *flags, "--", "whole_program", self.program, "cudaMalloc"]

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None

    def run(self, limit: int) -> float | None:
        """Returns the milliseconds, or None if the program was refused memory."""
        if not self.process:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(self.command(limit), stdin=pipe, stdout=pipe, stderr=self.errors, text=True)
        assert self.process.stdin and self.process.stdout
        print(0 if self.allocator == PRELOAD else limit, file=self.process.stdin, flush=True)
        answer = next((line for line in self.process.stdout if line.startswith(("done ", "failed "))), None)
        if answer is None:
            self.errors.seek(0)
            raise OSError(f"ended with status {self.process.wait()} at {limit} MiB:\n{self.errors.read()[-2000:]}")
        # The preload takes its limit when the process starts.
        if self.allocator == PRELOAD and limit:
            self.stop()
        if answer.startswith("failed"):
            self.refusal = answer.strip()
            return None
        _, milliseconds, digest = answer.split()
        self.digests.add(digest)
        return float(milliseconds)

    def search(self) -> None:
        """Bisects to within 2 MiB or half a percent."""
        fails, fits = 0, PROGRAMS[self.program].enough_mib
        while fits - fails > max(2, fits // 200):
            limit = (fails + fits) // 4 * 2
            fails, fits = (limit, fits) if self.run(limit) is None else (fails, limit)
        if fits == PROGRAMS[self.program].enough_mib:
            raise OSError(f"did not complete in {fails} MiB: {self.refusal}")
        self.limit = fits
        sys.stdout.write(f"{self.program}, {self.allocator}: completes in {fits} MiB\n")
        if self.allocator == PRELOAD:
            # Like the others, this process must have loaded its kernels before it is timed. So it has no cold run.
            self.run(0)

    def measure(self) -> None:
        if (milliseconds := self.run(0)) is None:
            raise OSError(self.refusal)
        self.times.append(milliseconds)

    def attempt(self, step: Callable[[Entrant], None]) -> None:
        """A failure costs only this entrant's figures."""
        try:
            if not self.failure:
                step(self)
        except OSError as error:
            self.failure = str(error)
            self.stop()

    def later(self) -> float:
        return statistics.median(self.times[1:])


def cells(entrants: list[Entrant], figure: Callable[[Entrant], float]) -> str:
    without, *peers, ours = entrants
    best = min(peers, key=figure)
    return f"{figure(without):.0f} | {figure(best):.0f}, {best.allocator} | {figure(ours):.0f}"


def compare(names: list[str]) -> bool:
    rows = {name: [Entrant(name, allocator) for allocator in PROGRAMS[name].allocators] for name in names}
    everyone = [entrant for row in rows.values() for entrant in row]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(everyone)) as threads:
        list(threads.map(lambda entrant: entrant.attempt(Entrant.search), everyone))
    print(f"The searches took {time.perf_counter() - start:.0f} s.")
    for name, row in list(rows.items()):
        for entrant in row * (1 + LATER_RUNS):
            entrant.attempt(Entrant.measure)
        for entrant in row:
            entrant.stop()
            times = " ".join(f"{milliseconds:.1f}" for milliseconds in entrant.times)
            print(f"{name}, {entrant.allocator}:", entrant.failure or f"ms a run: {times}")
        if len(digests := {digest for entrant in row for digest in entrant.digests}) > 1:
            print(f"{name}: the results differ:", *digests)
        if len(digests) > 1 or any(entrant.failure for entrant in row):
            del rows[name]
    print("\n| program | ms a warm run: without | best peer | gpuarena | smallest limit in MiB: without ", end="")
    print("| best peer | gpuarena |\n" + "|---" * 7 + "|")
    for name, row in rows.items():
        print(f"| {PROGRAMS[name].title} | {cells(row, Entrant.later)} | {cells(row, lambda each: each.limit)} |")
    return len(rows) == len(names)


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--serve"] and (start := PROGRAMS[arguments[1]].in_torch):
        return serve(start, arguments[2])
    names = list(dict.fromkeys(arguments or PROGRAMS))
    if unknown := [name for name in names if name not in PROGRAMS]:
        sys.exit(f"{unknown[0]!r} is no program; choose from {', '.join(PROGRAMS)}")
    if any(PROGRAMS[name].in_torch for name in names):
        require("torch", "transformers")
    if subprocess.run(["whole_program", "o2", "cudaMalloc"], stdin=subprocess.DEVNULL).returncode == SKIPPED:
        sys.exit(SKIPPED)
    sys.exit(not compare(names))


if __name__ == "__main__":
    main(sys.argv[1:])
