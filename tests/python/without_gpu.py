"""The package on the host backend, and `install` with stand-ins for the frameworks."""

import ctypes
import gc
import os
import signal
import sys
import tempfile
import textwrap
import threading
import unittest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gpuarena
import numpy
from gpuarena import _torch_build
from support import HERE, MIB, check_planted_leaks, gpuarena_command, run, snippet


def fill(array, byte):
    """In NumPy 2.0, the last for Python 3.9, an array from DLPack is read-only."""
    ctypes.memset(array.ctypes.data, byte, array.size)


class InFolder(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)
        self.folder = Path(folder.name)


class Pools(InFolder):
    def setUp(self):
        super().setUp()
        self.pool = gpuarena.Pool("backend=host", limit="64MiB")

    def live(self):
        return self.pool.stats().live_bytes

    def test_the_snippets_of_the_page_run(self):
        for heading in "Pools and buffers", "Labels, traces and call stacks":
            printed = []
            exec(snippet(heading), {"gpuarena": gpuarena, "numpy": numpy, "print": printed.append})
        self.assertTrue(printed[0].startswith("<module> (<string>:3)"), printed)

    def test_the_readme_has_the_snippet_that_is_run_below(self):
        self.assertIn(f"```python\n{snippet('Python')}```", (HERE.parents[1] / "README.md").read_text())

    def test_a_buffer_frees_itself(self):
        buffer = self.pool.allocate(1000, alignment=4096)
        self.assertEqual((self.live(), len(buffer), buffer.address % 4096), (1000, 1000, 0))
        interface = buffer.__cuda_array_interface__
        self.assertEqual((interface["data"], interface["shape"]), ((buffer.address, False), (1000,)))
        del buffer
        self.assertEqual((self.live(), self.pool.stats().peak_live_bytes), (0, 1000))
        self.pool.reset_peaks()
        self.assertEqual(self.pool.stats().peak_live_bytes, 0)
        self.assertEqual(numpy.from_dlpack(self.pool.allocate(0)).size, 0)
        pinned = self.pool.allocate(300, pinned=True)
        self.assertEqual((self.live(), self.pool.stats(pinned=True).live_bytes), (0, pinned.size))

    def test_an_array_keeps_its_buffer_and_its_pool(self):
        array = numpy.from_dlpack(gpuarena.Pool("backend=host").allocate(MIB))
        gc.collect()
        fill(array, 3)
        self.assertEqual(array.sum(), 3 * MIB)

    @unittest.skipIf(numpy.__version__.startswith("2.0."), "this NumPy takes only the old form")
    def test_both_forms_of_dlpack_free_the_block_whether_consumed_or_not(self):
        for version in None, (1, 0):
            capsule = self.pool.allocate(MIB).__dlpack__(max_version=version)
            self.assertEqual(self.live(), MIB)
            del capsule
            self.assertEqual(self.live(), 0)
            buffer = self.pool.allocate(MIB)
            capsules = [buffer.__dlpack__(max_version=version)]
            array = numpy.from_dlpack(SimpleNamespace(__dlpack__=lambda held=capsules, **_: held.pop()))
            self.assertEqual((array.ctypes.data, array.shape, array.dtype), (buffer.address, (MIB,), numpy.uint8))
            del buffer
            self.assertEqual(self.live(), MIB)
            del array
            self.assertEqual(self.live(), 0)
        self.assertRaises(BufferError, self.pool.allocate(1).__dlpack__, copy=True)

    def test_streams_are_taken_in_each_library_s_form(self):
        forms = 64, SimpleNamespace(__cuda_stream__=lambda: (0, 64)), SimpleNamespace(cuda_stream=64)
        buffers = [self.pool.allocate(512, stream=form) for form in (*forms, SimpleNamespace(ptr=64))]
        self.assertEqual(self.pool.holders("stream"), [("stream 0x40", 2048, 4)])
        self.assertEqual(buffers[0].__cuda_array_interface__["stream"], 64)
        self.assertRaises(TypeError, self.pool.allocate, 1, stream="main")

    def test_failures_name_their_cause_and_the_next_call_works(self):
        with gpuarena.label("weights"):
            kept = self.pool.allocate(40 * MIB)
        self.assertRaisesRegex(MemoryError, '(?s)limit is 64 MiB.*"weights" 40 MiB', self.pool.allocate, 40 * MIB)
        self.assertRaises(gpuarena.OutOfMemoryError, self.pool.allocate, 1 << 70)
        self.assertRaisesRegex(TypeError, "integer", self.pool.allocate, 1e6)
        self.assertRaisesRegex(ValueError, "negative", self.pool.allocate, -1)
        self.assertRaisesRegex(gpuarena.Error, "power of two", self.pool.allocate, 1, alignment=3)
        self.assertRaisesRegex(ValueError, "call_stack", self.pool.holders, "size")
        self.pool.set_limit(128 * MIB)
        self.assertEqual(len(self.pool.allocate(40 * MIB)), len(kept))

    def test_a_value_stays_one_option(self):
        self.assertRaisesRegex(gpuarena.OptionError, 'nearest is "limit"', gpuarena.Pool, backend="host", limt=1)
        self.assertRaisesRegex(ValueError, "not a size", gpuarena.Pool, backend="host", limit="1G,device=0")
        self.assertRaisesRegex(ValueError, "null", gpuarena.Pool, "backend=host\0,limit=1")
        path = self.folder / 'a, "b".csv'
        pool = gpuarena.Pool("limit=1G", backend="host", limit=8 * MIB, trace=path, poison=False, max_idle=None)
        self.assertEqual((pool.stats().limit_bytes, pool.info().backend, path.exists()), (8 * MIB, "host", True))

    def test_labels_nest_and_belong_to_their_thread(self):
        kept = []
        with gpuarena.label("outer"):
            with gpuarena.label("größe"):
                kept.append(self.pool.allocate(4000))
            kept.append(self.pool.allocate(2000))
            thread = threading.Thread(target=lambda: kept.append(self.pool.allocate(600)))
            thread.start()
            thread.join()
        kept.append(self.pool.allocate(400))
        self.assertEqual(self.pool.holders(), [("größe", 4000, 1), ("outer", 2000, 1), (None, 1000, 2)])
        self.assertEqual(len(self.pool.snapshot()["device_memory"]["live_blocks"]), 4)

    def test_a_trace_has_the_calls_of_its_block_alone(self):
        earlier = self.pool.allocate(100, stream=0)
        for size in 200, 300:
            with self.pool.trace("t.csv"):
                self.pool.allocate(size, stream=0)
                self.assertRaisesRegex(gpuarena.Error, "traced already", self.pool.trace("u.csv").__enter__)
            self.pool.allocate(400, stream=0)
            rows = [row.split(",") for row in Path("t.csv").read_text().splitlines()[1:]]
            self.assertEqual([(row[2], int(row[4])) for row in rows], [("allocate", size), ("free", size)])
        with self.pool.trace("t.csv"):
            del earlier
            self.pool.allocate(MIB)
        self.assertEqual(gpuarena_command("replay", "t.csv", "--backend", "host").returncode, 0)
        self.assertRaisesRegex(gpuarena.Error, "cannot write", self.pool.trace("no/folder.csv").__enter__)

    def test_offloading_by_label_keeps_addresses_and_contents(self):
        with gpuarena.label("weights", movable=True):
            weights = numpy.from_dlpack(self.pool.allocate(16 * MIB))
        fill(weights, 7)
        self.pool.allocate(8 * MIB)
        with self.pool.offloaded("weights"):
            self.assertEqual(self.pool.stats().held_bytes, 0)
        self.assertEqual((self.live(), weights.min(), weights.max()), (16 * MIB, 7, 7))

    def test_reports_name_the_lines_of_a_script(self):
        check_planted_leaks(self.folder, "gpuarena", "gpuarena.default_pool().allocate", "--backend", "host")

    def test_threads_and_arrays_may_outlive_the_script(self):
        code = """if True:
            import gpuarena, numpy, threading
            pool = gpuarena.Pool("backend=host,call_stacks")
            kept = numpy.from_dlpack(pool.allocate(99))
            threading.Thread(target=lambda: any(not pool.allocate(9) for _ in iter(int, 1)), daemon=True).start()"""
        result = run(sys.executable, "-c", code)
        self.assertEqual((result.returncode, result.stderr), (0, ""))


CUPY = """
from types import SimpleNamespace as Names
import sys
pool = Names(malloc=object(), bytes=0, total_bytes=lambda: pool.bytes)
get_default_memory_pool = lambda: pool
class Stream: ptr = 0
cuda = sys.modules["cupy.cuda"] = Names(
    allocator=pool.malloc, get_allocator=lambda: cuda.allocator, set_allocator=lambda f: setattr(cuda, "allocator", f),
    driver=Names(ctxGetCurrent=lambda: 1), Stream=Stream, get_current_stream=Stream, get_device_id=lambda: 0,
    UnownedMemory=lambda *arguments: arguments, MemoryPointer=lambda memory, offset: memory)
"""


class Install(InFolder):
    def setUp(self):
        super().setUp()
        Path("cupy.py").write_text(CUPY)

    def check(self, code, *before, **variables):
        """Runs `code` in a process of its own, in which the module `cupy` is the stand-in."""
        command = *before, sys.executable, "-c", textwrap.dedent(code)
        result = run(*command, GPUARENA_OPTIONS="backend=host", **variables)
        self.assertEqual((result.returncode, result.stderr), (0, ""))

    def test_it_loads_no_framework_and_no_driver_and_switches_one_as_it_is_imported(self):
        self.check(
            snippet("Python")
            + textwrap.dedent("""
            import sys
            assert "cupy" in gpuarena.install() and "cupy" not in sys.modules
            assert "libcuda" not in open("/proc/self/maps").read()
            import cupy
            with gpuarena.label("array"):
                memory = cupy.cuda.allocator(1000)
            pool = gpuarena.default_pool()
            assert pool.holders() == [("array", 1000, 1)]
            assert abs(pool.stats().limit_bytes / pool.info().total_bytes - 0.8) < 0.01
            del memory
            assert pool.stats().live_bytes == 0
            gpuarena.install(limit="80%")""")
        )

    def test_a_late_or_bad_call_changes_nothing(self):
        self.check("""
            import cupy, gpuarena, unittest
            refuses = unittest.TestCase().assertRaisesRegex
            refuses(gpuarena.OptionError, "limt", gpuarena.install, limt=1)
            refuses(ValueError, "jax", gpuarena.install, frameworks=["jax"])
            cupy.pool.bytes = 512
            refuses(gpuarena.TooLateError, "CuPy has allocated", gpuarena.install, limit="8MiB")
            assert gpuarena.default_pool().stats().limit_bytes > 8 << 20
            cupy.pool.bytes = 0
            refuses(gpuarena.TooLateError, "pool exists", gpuarena.install, limit="8MiB")
            assert cupy.cuda.allocator is cupy.pool.malloc
            gpuarena.install()
            assert cupy.cuda.allocator is not cupy.pool.malloc""")

    def test_run_installs_it_in_an_unchanged_script_and_keeps_the_site_s_own_module(self):
        Path("site").mkdir()
        Path("site/sitecustomize.py").write_text("is_own = True")
        code = """
            import cupy, os, sitecustomize
            memory = cupy.cuda.allocator(1000)
            import gpuarena
            stats = gpuarena.default_pool().stats()
            assert (stats.live_bytes, stats.limit_bytes) == (1000, 8 << 20)
            assert sitecustomize.is_own and "libgpuarena_preload" not in os.environ.get("LD_PRELOAD", "")"""
        path = os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))
        flags = "--python-frameworks", "--limit", "8MiB"
        self.check(code, sys.executable, "-m", "gpuarena", "run", *flags, "--", PYTHONPATH=path)

    def test_the_command_leaves_a_broken_pipe_fatal(self):
        result = gpuarena_command("run", "--python-frameworks", "--", "sh", "-c", "kill -PIPE $$")
        self.assertEqual(result.returncode, -signal.SIGPIPE)

    def test_a_failed_build_for_pytorch_says_what_is_missing(self):
        Path("torch").mkdir()
        Path("torch/version.py").touch()

        def fails(words, version="2.11.0+cu130", **variables):
            usual = {"XDG_CACHE_HOME": str(self.folder), "CUDA_HOME": str(self.folder), "CXX": "false"}
            with mock.patch.dict(os.environ, usual | variables), self.assertRaisesRegex(gpuarena.Error, words):
                _torch_build.build(self.folder / "torch", version, True, [])

        fails("2.6 or later", "2.5.1")
        fails("no C.. compiler 'absent'", CXX="absent")
        fails("cuda_runtime_api.h is missing")
        Path("include/crt").mkdir(parents=True)
        for header in "cuda_runtime_api.h", "crt/host_defines.h":
            Path("include", header).touch()
        fails("XDG_CACHE_HOME", XDG_CACHE_HOME="/dev/null")
        fails("did not compile. gpuarena knows releases up to", "3.0.0a0+git1")
        self.assertEqual(list(Path("gpuarena").iterdir()), [])
        self.assertRaisesRegex(gpuarena.Error, "does not load.*delete it", _torch_build.load, Path("torch/version.py"))


if __name__ == "__main__":
    unittest.main()
