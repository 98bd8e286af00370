"""CuPy and Numba on gpuarena, alone and beside PyTorch. See on_gpu.py."""

import gc
import multiprocessing
import sys
import unittest

import cupy
import gpuarena
import numba.cuda
import numpy
import torch
from support import GIB, MIB, run

raises = unittest.TestCase().assertRaisesRegex


def live():
    return gpuarena.default_pool().stats().live_bytes


def case_cupy_on_several_streams(ours):
    streams = [cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.ptds, cupy.cuda.Stream.null]
    sums = []
    for step in range(120):
        with streams[step % 3]:
            ranks = cupy.arange(1000 + step * 27_777, dtype=cupy.int64)
            sums.append((cupy.sort(ranks * 2_654_435_761 % 1009) * ranks).sum())
    cupy.cuda.Device().synchronize()
    assert (cupy.get_default_memory_pool().total_bytes() == 0) == ours and cupy.empty(0).size == 0
    return {"sums": [int(total) for total in sums]}


def case_a_cupy_graph_overwrites_no_later_array():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source, result = cupy.arange(MIB), cupy.zeros(MIB, dtype=cupy.int64)
        cupy.add(source * 3, 1, out=result)
        for _ in range(50):
            result.fill(0)
            stream.begin_capture()
            cupy.add(source * 3, 1, out=result)
            graph = stream.end_capture()
            later = [cupy.full(MIB, 7) for _ in range(8)]
            graph.launch(stream)
            assert (result == source * 3 + 1).all() and all((array == 7).all() for array in later)


def case_each_framework_raises_its_own_exception_and_goes_on():
    with raises(cupy.cuda.memory.OutOfMemoryError, "limit set to: 4,294,967,296") as caught:
        cupy.ones(5 * GIB, dtype=cupy.uint8)
    assert "the limit is 4 GiB" in str(caught.exception.__cause__)
    raises(numba.cuda.cudadrv.driver.CudaAPIError, "the limit is 4 GiB", numba.cuda.device_array, 5 * GIB, "u1")
    cycle = [cupy.empty(3 * GIB, dtype=cupy.uint8)]
    cycle.append(cycle)
    del cycle
    assert cupy.ones(3 * GIB, dtype=cupy.uint8)[-1] == numba.cuda.to_device(numpy.ones(1))[0] == 1


def case_frameworks_take_turns_at_80_percent_of_one_limit():
    pool = gpuarena.default_pool()
    part = pool.stats().limit_bytes * 8 // 10 // 16
    for turn in range(20):
        tensors = [torch.full((part,), turn, dtype=torch.uint8, device="cuda") for _ in range(16)]
        assert live() >= 16 * part and all(tensor.min() == tensor.max() == turn for tensor in tensors)
        del tensors
        with cupy.cuda.Stream(non_blocking=True):
            arrays = [cupy.full(part * 4, turn + 1, dtype=cupy.uint8) for _ in range(4)]
            assert live() >= 16 * part and all(array.min() == array.max() == turn + 1 for array in arrays)
            del arrays
        assert numba.cuda.device_array(16 * part, "u1").size
    assert pool.stats().failures == 0
    return {"peak_held_mib": pool.stats().peak_held_bytes // MIB}


def case_an_output_that_outlived_its_graph_serves_the_others():
    for make in cupy.empty, numba.cuda.device_array:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = torch.ones(3 * GIB, dtype=torch.uint8, device="cuda")
        graph.replay()
        del graph, output
        assert live() >= 3 * GIB and make(2 * GIB, "u1").size == 2 * GIB


def case_numba_kernels_on_two_streams(ours):
    # The compiler of numba-cuda 0.30 needs this name, which NumPy 2.5 has dropped.
    numpy.row_stack = numpy.vstack

    @numba.cuda.jit
    def square(values, squares):
        index = numba.cuda.grid(1)
        if index < values.size:
            squares[index] = values[index] ** 2

    streams, results = [numba.cuda.stream(), numba.cuda.default_stream()], []
    for step in range(60):
        stream, size = streams[step % 2], 1000 + step * 9973
        values = numba.cuda.to_device(numpy.arange(size), stream)[5:]
        results.append(numba.cuda.device_array_like(values))
        square[size // 256 + 1, 256, stream](values, results[-1])
    numba.cuda.synchronize()
    sums = [int(result.copy_to_host().sum()) for result in results]
    assert numba.cuda.pinned_array(10).size == 10 and numba.cuda.device_array(0).size == 0
    if ours:
        assert numba.cuda.current_context().get_memory_info() == (4 * GIB - live(), 4 * GIB) and live() > 100 * MIB
        del values, results
        gc.collect()
        assert live() == 0
    return {"sums": sums}


def negate(handle):
    with handle as array:
        array.copy_to_device(-array.copy_to_host())


def case_numba_shares_an_array_with_another_process():
    array = numba.cuda.to_device(numpy.arange(MIB))
    opener = multiprocessing.get_context("spawn").Process(target=negate, args=(array[10:].get_ipc_handle(),))
    opener.daemon = True
    opener.start()
    opener.join(60)
    assert opener.exitcode == 0
    assert (array.copy_to_host() == numpy.concatenate([numpy.arange(10), -numpy.arange(10, MIB)])).all()


def case_every_framework_takes_a_buffer():
    pool = gpuarena.Pool(limit="64MiB")
    buffer = pool.allocate(MIB)
    tensor = torch.from_dlpack(buffer).fill_(3)
    others = [cupy.from_dlpack(buffer), cupy.asarray(buffer), torch.as_tensor(buffer, device="cuda")]
    assert [int(other.sum()) for other in others] == [3 * MIB] * 3 and tensor.data_ptr() == buffer.address
    assert numba.cuda.as_cuda_array(buffer)[MIB - 1] == 3
    del buffer, others
    assert pool.stats().live_bytes == MIB
    del tensor
    assert pool.stats().live_bytes == 0
    for stream in cupy.cuda.Stream(), numba.cuda.stream(), torch.cuda.Stream():
        buffer = pool.allocate(MIB, stream=stream)
        raises(BufferError, "another stream", torch.from_dlpack, buffer)
    with torch.cuda.stream(stream):
        assert torch.from_dlpack(buffer).fill_(1).sum() == MIB
    pinned = numpy.from_dlpack(pool.allocate(99, pinned=True))
    assert torch.from_numpy(pinned).is_pinned()


def case_install_is_late_only_after_an_array():
    for module, array, words in (
        ("cupy", "ones(9)", "CuPy has allocated"),
        ("numba.cuda", "device_array(9)", "Numba has"),
    ):
        late = run(sys.executable, "-c", f"import gpuarena, {module}; {module}.{array}; gpuarena.install()")
        assert f"TooLateError: gpuarena.install() came too late: {words}" in late.stderr, late
    code = """if True:
        import ctypes, cupy, gpuarena, numba.cuda
        gpuarena.install()
        NOT_INITIALIZED = 3
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED
        arrays = cupy.empty(1000, "u1"), numba.cuda.device_array(200, "u1")
        print(gpuarena.default_pool().stats().live_blocks)"""
    early = run(sys.executable, "-c", code)
    assert early.stdout == "2\n", early
