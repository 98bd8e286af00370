"""preload_compare.py SCENARIO: runs programs on a GPU with and without the preload.

It fails on a different result or on calls that were not pooled. Times are only reported.
"""

import ctypes
import glob
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SKIPPED = 77
SUMMARY = re.compile(r"pooled (\d+) allocations and (\d+) frees; passed on (\d+) allocations and (\d+) frees.*")
POOLED, WHOLE = [], ["--whole-blocks"]


class Program:
    """Speaks the lines of programs/report.hpp. With `flags`, even none, it runs under the preload."""

    def __init__(self, command, flags=None):
        self.command = command if flags is None else ["gpuarena", "run", "--summary", *flags, "--", *command]
        self.errors = tempfile.TemporaryFile("w+")
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, stderr=self.errors, text=True, bufsize=1)
        self.lines = {"time": {}, "result": {}, "bytes": {}}
        self.message = None

    def wait(self):
        """The program's message once it waits, or None once it has ended."""
        while self.message is None and (line := self.process.stdout.readline()):
            kind, name, value = (line.rstrip("\n").split("\t") + ["", ""])[:3]
            if kind == "waiting":
                self.message = value
            self.lines.get(kind, {})[name] = value
        return self.message

    def reply(self, text=""):
        self.message = None
        self.process.stdin.write(text + "\n")

    def finish(self, status=0):
        """Lets it run to its end, and gives what it wrote to standard error."""
        while self.wait() is not None:
            self.reply()
        found = self.process.wait()
        self.errors.seek(0)
        errors = self.errors.read()
        assert found == status, f"{' '.join(self.command)} ended with {found}:\n{errors[-3000:]}"
        return errors

    def summary(self, all_pooled=False):
        errors = self.finish()
        match = SUMMARY.search(errors)
        assert match and int(match[1]) > 0, f"{' '.join(self.command)} pooled nothing:\n{errors[-3000:]}"
        assert not all_pooled or match.group(3, 4) == ("0", "0"), match[0]
        return match[0]


def compare_one(title, plain, preloaded, all_pooled):
    plain.finish()
    summary = preloaded.summary(all_pooled)
    print(f"{title}: {summary}")
    for name, result in plain.lines["result"].items():
        times = [float(program.lines["time"][name]) for program in (plain, preloaded)]
        ours = preloaded.lines["result"][name]
        print(f"  {name}: {times[0]:.2f} us without, {times[1]:.2f} us with, {times[0] / times[1]:.1f}x", end="; ")
        print(f"result {result} without, {ours} with")
    for name in plain.lines["bytes"]:
        theirs, ours = (int(program.lines["bytes"][name]) / 2**20 for program in (plain, preloaded))
        print(f"  {name}: {theirs:.2f} MiB without, {ours:.2f} MiB with")
    assert plain.lines["result"] and plain.lines["result"] == preloaded.lines["result"], "the results differ"


def compare(rows, all_pooled=False):
    """Programs start and warm up together, and then run one at a time."""
    pairs = {title: (Program(command), Program(command, flags)) for title, (command, flags) in rows.items()}
    for pair in pairs.values():
        for program in pair:
            program.wait()
    failed = []
    for title, pair in pairs.items():
        try:
            compare_one(title, *pair, all_pooled)
        except AssertionError as error:
            print(f"{title} FAILED: {error}")
            failed.append(title)
    assert not failed, failed
    return pairs


def loops():
    rows = {
        "static runtime": (["preload_loop_static"], POOLED),
        "shared runtime": (["preload_loop_shared"], POOLED),
        "-lcuda": (["preload_loop_driver"], POOLED),
        "static runtime, whole blocks": (["preload_loop_static"], WHOLE),
        "Thrust sort and reduce": (["preload_sort"], POOLED),
        "Thrust sort and reduce, whole blocks": (["preload_sort"], WHOLE),
        "pinned staging": (["preload_memory", "staging"], POOLED),
    }
    compare(rows, all_pooled=True)


def find_library(name):
    """In the toolkit, or in NVIDIA's Python packages."""
    packages = importlib.util.find_spec("nvidia")
    folders = [f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/lib64", "/usr/lib/*-linux-gnu"]
    folders += [f"{folder}/*/lib" for folder in (packages.submodule_search_locations if packages else [])]
    return next((path for folder in folders for path in sorted(glob.glob(f"{folder}/lib{name}.so.*"))), None)


def framework(name):
    return [sys.executable, str(Path(__file__).with_name("preload_framework.py")), name]


def libraries():
    rows = {}
    for name in ("cublas", "cufft", "torch", "cupy", "jax", "numba"):
        if path := find_library(name):
            rows[name] = (["preload_libraries", name, path], POOLED)
        elif importlib.util.find_spec(name):
            rows[name] = (framework(name), POOLED)
        else:
            print(f"{name}: skipped, not installed")
    if not rows:
        sys.exit(SKIPPED)
    compare(rows)


def async_clients():
    rows = {"RMM": (["preload_rmm"], POOLED)}
    for name in filter(importlib.util.find_spec, ("torch", "jax")):
        rows[name] = (framework(f"{name}_async"), POOLED)
    pairs = compare(rows)
    figures = {
        title: [{name: int(value) for name, value in program.lines["bytes"].items()} for program in pair]
        for title, pair in pairs.items()
        if title != "jax"
    }
    for title, (theirs, ours) in figures.items():
        assert int(SUMMARY.search(pairs[title][1].finish())[1]) > 1000, "its own requests were not pooled"
        for name in ("used", "peak used", "used after a trim"):
            assert abs(ours[name] - theirs[name]) <= theirs[name] / 50, (title, name)
        assert ours["used"] <= ours["reserved"] <= ours["peak reserved"] <= 1.5 * theirs["peak reserved"], title
        assert ours["used after a trim"] <= ours["reserved after a trim"] < ours["reserved"], title


def shared_tensors():
    if not importlib.util.find_spec("torch"):
        sys.exit(SKIPPED)
    command = framework("torch_shared")
    compare({"torch.multiprocessing": (command, POOLED), "torch.multiprocessing, whole blocks": (command, WHOLE)})


def replay():
    """One program runs at a time. Counting the calls for a summary takes time, so that has a run of its own."""
    print("trace, stream: ns a call without and with; MiB live, and held without and with")
    traces = sorted(Path("traces").glob("*.csv"))
    for trace in traces:
        for stream in ("default", "created"):
            command = ["preload_replay", str(trace), stream]
            figures = []
            for start in ([], ["gpuarena", "run", "--"]):
                program = Program([*start, *command])
                program.finish()
                figures.append((float(program.lines["time"]["call"]), int(program.lines["bytes"]["reserved"]) / 2**20))
            (before, theirs), (after, ours) = figures
            live = int(program.lines["bytes"]["live"]) / 2**20
            print(f"{trace.stem}, {stream}: {before:.0f} and {after:.0f}, {before / after:.1f}x", end="; ")
            print(f"{live:.0f}, {theirs:.0f} and {ours:.0f}", flush=True)
            assert live <= ours < theirs
    # What the program is told that it holds must be what the pool holds.
    counted = Program(["preload_replay", str(traces[0]), "default"], POOLED)
    held = float(re.search(r"([\d.]+) MiB held", counted.summary(all_pooled=True))[1])
    assert abs(int(counted.lines["bytes"]["reserved"]) / 2**20 - held) < 1, counted.lines


def fill():
    plain = Program(["preload_memory", "fill"])
    plain.finish()
    for flags in (POOLED, WHOLE):
        preloaded = Program(["preload_memory", "fill"], flags)
        print(*flags, preloaded.summary())
        shares = []
        for name in ("at first", "again"):
            theirs, ours = (int(program.lines["bytes"][name]) for program in (plain, preloaded))
            shares.append(ours / theirs)
            print(f"  {name}: {theirs >> 20} MiB without, {ours >> 20} MiB with, {shares[-1]:.2%}")
        assert min(shares) >= 0.99


def turns():
    programs = [Program(["preload_memory", "turns", str(seed)], POOLED) for seed in (1, 2)]
    for program in programs:
        assert program.wait() is not None, program.finish()
    for program in programs * 2:
        program.reply("go")
        assert program.wait() is not None, program.finish()
    for program in programs:
        program.reply("stop")
        print("two turns at 60% of the device:", program.summary(all_pooled=True))


def exchange():
    modes = {"pooled": POOLED, "whole": WHOLE, "plain": None}
    pairs = [("pooled", "pooled"), ("whole", "whole"), ("pooled", "whole"), ("whole", "plain"), ("pooled", "plain")]
    for names in pairs:
        programs = [Program(["preload_memory", "exchange", str(seed)], modes[names[seed]]) for seed in (0, 1)]
        while None not in (messages := [program.wait() for program in programs]):
            for program, message in zip(programs, reversed(messages)):
                program.reply(message)
        if names == ("pooled", "plain"):
            errors = programs[1].finish(status=1)
            programs[0].process.kill()
            print("an importer without the preload:", errors)
            assert "cudaIpcOpenMemHandle" in errors
            continue
        # One that ended early has the cause.
        for program in sorted(programs, key=lambda program: program.message is not None):
            program.finish()
        print(" and ".join(names) + ": right bytes both ways")


def case_commands(*modes):
    """The driver's cases and the runtime's, in each of `modes`, which are as the flags of a Program."""
    starts = [[] if flags is None else ["gpuarena", "run", *flags, "--"] for flags in modes]
    programs = ["preload_cases", "preload_runtime_cases"]
    return [[*start, program, "--timeout=10", "--per-process=99"] for start in starts for program in programs]


def run_cases(command, pattern):
    done = subprocess.run([*command, pattern], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print("$", *command, pattern, f"\n{done.stdout}", flush=True)
    return done.returncode


def contract():
    """The same cases without the preload and in both of its modes. Those that count free memory run alone."""
    commands = case_commands(None, POOLED, WHOLE)
    with ThreadPoolExecutor(len(commands)) as threads:
        statuses = list(threads.map(run_cases, commands, ["contract*"] * len(commands)))
    statuses += [run_cases(command, "alone*") for command in commands]
    assert not any(statuses)


def host_functions():
    """The run without the preload shows that the refusals are the driver's own."""
    statuses = [run_cases(command, "host_function_calls*") for command in case_commands(None)]
    statuses += [run_cases(command, "host_function*") for command in case_commands(POOLED, WHOLE)]
    assert not any(statuses)


def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


if __name__ == "__main__":
    if not has_gpu():
        print("skipped: no GPU")
        sys.exit(SKIPPED)
    scenarios = (
        loops,
        libraries,
        fill,
        turns,
        exchange,
        contract,
        host_functions,
        replay,
        async_clients,
        shared_tensors,
    )
    {scenario.__name__: scenario for scenario in scenarios}[sys.argv[1]]()
