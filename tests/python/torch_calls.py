"""PyTorch's calls about memory, on gpuarena. See on_gpu.py."""

import ctypes
import subprocess
import sys
import tempfile
import threading
import unittest

import gpuarena
import torch
from support import GIB, MIB, check_planted_leaks, run, snippet

raises = unittest.TestCase().assertRaisesRegex
# About 50 ms.
CYCLES = 100_000_000


def of_size(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def case_statistics_count_tensors(ours):
    def figures():
        stats = torch.cuda.memory_stats()
        assert stats["reserved_bytes.all.peak"] >= stats["reserved_bytes.all.current"] >= torch.cuda.memory_allocated()
        return {key: value for key, value in stats.items() if key.startswith(("allocat", "requested"))}

    kept = [of_size(size) for size in (0, 1, 1000, 20 * MIB, 64 * MIB)]
    seen = [figures()]
    del kept[2:]
    seen.append(figures())
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 4 * MIB < 84 * MIB <= torch.cuda.max_memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.max_memory_reserved() <= 4 * MIB and "Allocated memory" in torch.cuda.memory_summary()
    raw = torch.cuda.caching_allocator_alloc(5000)
    seen.append(figures())
    torch.cuda.caching_allocator_delete(raw)
    return {"seen": [*seen, figures()], "generic": torch.accelerator.memory_allocated()}


def case_history_snapshots_and_the_profiler(ours):
    torch.cuda.memory._record_memory_history(stacks="python")
    kept = of_size(3 * MIB)
    of_size(5000)
    snapshot = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(None)
    calls = [entry for entry in snapshot["device_traces"][0] if entry["action"].startswith(("alloc", "free"))]
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    (block,) = [block for block in blocks if block["address"] == kept.data_ptr()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        kept = of_size(8192)
    return {
        "calls": [(entry["action"], entry["size"], entry["frames"][0]["name"]) for entry in calls],
        "block": (block["state"], block["requested_size"], block["frames"][0]["name"]),
        "profile": [event.device_memory_usage for event in profile.events() if event.name == "aten::empty"],
    }


def case_a_recorded_stream_delays_reuse():
    side, pool = torch.cuda.Stream(), torch.cuda.MemPool()
    for number in range(12):
        with torch.cuda.use_mem_pool(pool) if number % 2 else torch.no_grad():
            source = torch.ones(4 * MIB, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(CYCLES)
            total = source.sum()
        source.record_stream(side)
        del source
        with torch.cuda.use_mem_pool(pool) if number % 2 else torch.no_grad():
            later = [torch.zeros(4 * MIB, device="cuda") for _ in range(4)]
        torch.cuda.synchronize()
        assert total.item() == 4 * MIB
        del later


def case_a_tensor_may_outlive_its_external_stream():
    import cupy

    for _ in range(200):
        handle = cupy.cuda.runtime.streamCreateWithFlags(1)
        with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
            tensor = torch.ones(MIB, device="cuda")
        cupy.cuda.runtime.streamDestroy(handle)
        del tensor
    assert gpuarena.default_pool().stats().live_bytes == 0


def case_the_fraction_lowers_the_limit_and_observers_hear_of_failures():
    total, heard = torch.cuda.get_device_properties(0).total_memory, []
    torch._C._cuda_attach_out_of_memory_observer(lambda device, size, *_: heard.append(size))
    of_size(3 * GIB)
    torch.cuda.set_per_process_memory_fraction(GIB / total)
    raises(torch.OutOfMemoryError, "the limit is 1", of_size, 2 * GIB)
    assert abs(torch.cuda.get_per_process_memory_fraction() * total - GIB) < MIB and heard == [2 * GIB]
    torch.cuda.set_per_process_memory_fraction(1.0)
    of_size(3 * GIB)
    for size in 5 * GIB, 1 << 62:
        raises(torch.OutOfMemoryError, "the limit is 4 GiB", of_size, size)


def case_private_pools_count_against_the_limit():
    def capture(size):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(side):
            graph.capture_begin()
            try:
                of_size(size).fill_(1)
            finally:
                graph.capture_end()
        return graph

    side = torch.cuda.Stream()
    for _ in range(5):
        # The capture gets what eager work has cached, and eager work then gets what a dead graph had.
        of_size(3 * GIB).fill_(2)
        graph = capture(3 * GIB)
        graph.replay()
        raises(torch.OutOfMemoryError, "PyTorch's private pools", of_size, 2 * GIB)
        del graph
    raises(torch.OutOfMemoryError, "the limit is 4 GiB", capture, 5 * GIB)
    spare = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(spare):
        address = of_size(3 * GIB).data_ptr()
    assert of_size(2 * GIB).data_ptr() == address


def case_the_pool_outlives_a_failed_capture():
    tensor = torch.ones(9, device="cuda")
    with raises(RuntimeError, "(?i)capture"), torch.cuda.stream(torch.cuda.Stream()):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        raises(RuntimeError, "(?i)captur", tensor.sum().item)
        graph.capture_end()
    assert of_size(9).fill_(1).sum() == 9
    pool = gpuarena.default_pool()
    for _ in range(3):
        pool.allocate(3 * GIB)
    torch.cuda.empty_cache()
    assert pool.stats().held_bytes < 100 * MIB


def case_the_first_tensor_makes_the_context_current(ours):
    of_size(1)
    context = ctypes.c_void_p()
    return {"status": ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)), "current": bool(context)}


def case_other_threads_allocate_during_captures():
    def churn():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.is_set():
                for size in 1000, 70 * MIB, 3 * MIB, 400 * MIB:
                    of_size(size).record_stream(other)
        finished.append(True)

    done, finished, other, side = threading.Event(), [], torch.cuda.Stream(), torch.cuda.Stream()
    counter = torch.zeros(MIB, device="cuda")
    threads = [threading.Thread(target=churn, daemon=True) for _ in range(2)]
    [thread.start() for thread in threads]
    with torch.cuda.stream(side):
        for _ in range(200):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            counter += torch.ones_like(counter)
            graph.capture_end()
            graph.replay()
        assert (counter == 200).all()
    done.set()
    [thread.join(20) for thread in threads]
    assert finished == [True, True]


def case_weights_are_offloaded_by_label():
    def run_another_program():
        assert gpuarena.default_pool().stats().held_bytes == 0
        subprocess.run(["true"], check=True)

    names = {"gpuarena": gpuarena, "torch": torch, "run_another_program": run_another_program}
    torch.manual_seed(0)
    exec(snippet("Lending the GPU out"), names)
    assert gpuarena.default_pool().holders()[0].name == "weights"
    torch.manual_seed(0)
    assert torch.equal(names["model"].weight, torch.nn.Linear(8192, 8192, device="cuda").weight)


def case_reports_name_the_lines_of_an_unchanged_script():
    with tempfile.TemporaryDirectory() as folder:
        check_planted_leaks(folder, "torch", "torch.cuda.ByteTensor")


def case_install_is_late_only_after_a_tensor():
    code = """if True:
        import gpuarena, sys, torch
        if sys.argv[1] != "first":
            torch.cuda.get_device_name()
        if sys.argv[1] == "late":
            torch.ones(1, device="cuda")
        try:
            gpuarena.install()
        except gpuarena.TooLateError as error:
            print(error)
        print(torch.ones(5, device="cuda").sum().item(), torch.cuda.get_allocator_backend())"""
    for when in "first", "early":
        early = run(sys.executable, "-c", code, when, PYTORCH_CUDA_ALLOC_CONF="backend:native,expandable_segments:True")
        assert early.stdout == "5.0 gpuarena\n", early
    late = run(sys.executable, "-c", code, "late")
    assert "PyTorch has allocated" in late.stdout and late.stdout.endswith("5.0 native\n"), late
