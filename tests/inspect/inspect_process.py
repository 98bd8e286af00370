#!/usr/bin/env python3
"""What shows only from outside a process: files, exit, crashes and tools. Runs in the root of the build tree."""

import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

LIBRARY = str(Path("lib/libgpuarena.so").resolve())
PRELUDE = f"""
import ctypes, os, resource, signal, time
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
library, pool = ctypes.CDLL({LIBRARY!r}), c_void_p()
class Request(ctypes.Structure):
    _fields_ = [("struct_size", c_size_t), ("size", c_size_t), ("alignment", c_size_t), ("stream", c_void_p),
                ("flags", c_uint32), ("kind", c_uint32), ("label", c_char_p)]
HOST, STACK, TAG = 1, 2, c_uint64(int.from_bytes(b"FRAME1", "little"))
def call(name, *arguments):
    assert getattr(library, "gpuarena_" + name)(pool, *arguments) == 0, name
def allocate(size, label=None, flags=0):
    block = c_void_p()
    library.gpuarena_allocate_ex(pool, byref(Request(0, size, 0, None, flags, 0, label)), byref(block))
    return block
def free(block):
    call("deallocate", block, None)
library.gpuarena_last_error.restype = c_char_p
assert library.gpuarena_pool_create(None, byref(pool)) == 0, library.gpuarena_last_error()
"""
TOOL = str(Path("lib/libnvtx_tool.so").resolve())
FIXTURE = Path(__file__).with_name("snapshot-1.json")


class Process(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def run_program(self, options, body, status=0, **variables):
        environment = {**os.environ, "GPUARENA_OPTIONS": "backend=host," + options, **variables}
        command = [sys.executable, "-c", PRELUDE + body]
        result = subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, timeout=30)
        self.assertEqual(result.returncode, status, result.stderr)
        return result

    def rows(self, name="t.csv"):
        with (self.folder / name).open(newline="") as file:
            return list(csv.DictReader(file))

    def replay(self):
        command = ["gpuarena", "replay", self.folder / "t.csv", "--backend", "host", "--json"]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    def test_a_trace_has_one_free_for_each_block_however_it_ended_and_meets_rmms_rules(self):
        body = """
allocate(10, b'=cmd|"x",\\n'); call("push_tag", TAG)
early, late = allocate(20, flags=STACK), allocate(30, flags=STACK | HOST)
free(early); call("pop_tag", TAG); free(late)
allocate(1 << 50); assert library.gpuarena_deallocate(pool, early, None) != 0
call("release_all"); print(os.getpid())"""
        rows = self.rows(f"t-{int(self.run_program('trace=t-%p.csv', body).stdout)}.csv")
        expected = [
            ("allocate", 10, "", "", '\'=cmd|"x",\\x0a'),
            ("allocate", 20, "", "FRAME1", ""),
            ("allocate", 30, "pinned", "FRAME1", ""),
            ("free", 20, "", "", ""),
            ("free", 30, "pinned", "", ""),
            ("allocate failure", 1 << 50, "", "", ""),
            ("free", 10, "", "", ""),
        ]
        self.assertEqual([(r["Action"], int(r["Size"]), r["Memory"], r["Tag"], r["Label"]) for r in rows], expected)
        self.assertEqual(rows[0]["Pointer"], rows[-1]["Pointer"])
        for row in rows:
            rmms = ",".join(row[column] for column in ["Thread", "Time", "Pointer", "Stream"])
            self.assertRegex(rmms, r"^\d+,\d\d:\d\d:\d\d\.\d{6},0x[0-9a-f]+,0x[0-9a-f]+$")

    def test_a_free_lists_the_other_streams_that_used_its_block(self):
        body = """
block = allocate(100)
for stream in [0x40, 0x50, 0x40, 0]: call("record_stream", block, c_void_p(stream))
free(block); free(allocate(100))"""
        self.run_program("trace=t.csv", body)
        self.assertEqual([row["UsedOn"] for row in self.rows()], ["", "0x40+0x50", "", ""])
        self.assertEqual(self.replay()["calls"], 4)

    def test_a_call_stack_is_spelt_out_once_in_a_trace_and_in_a_dump_and_stays_text(self):
        body = """
library.gpuarena_intern_frame.restype = c_void_p
frames = [library.gpuarena_intern_frame(name, b"a.py", 7) for name in [b'=cmd|"x",', b"main"]]
@ctypes.CFUNCTYPE(c_size_t, ctypes.POINTER(c_void_p), c_size_t, c_void_p)
def source(to, capacity, user):
    to[0], to[1] = frames
    return 2
library.gpuarena_set_call_stack_source(source, None)
free(allocate(100)); allocate(200); allocate(1 << 30)"""
        self.run_program("call_stacks,limit=8MiB,trace=t.csv,dump=oom.json", body)
        frames = '=cmd|"x", (a.py:7)\nmain (a.py:7)'
        expected = [("1", "'" + frames.replace("\n", "\\x0a")), ("", ""), ("1", ""), ("1", "")]
        self.assertEqual([(row["CallStack"], row["Frames"]) for row in self.rows()], expected)
        memory = json.loads((self.folder / "oom.json").read_text())["device_memory"]
        self.assertEqual(memory["by_call_stack"], [{"id": 1, "name": frames, "bytes": 200, "blocks": 1}])
        self.assertEqual(memory["live_blocks"][0]["call_stack"], 1)

    def test_the_trace_of_a_killed_program_opens(self):
        body = """
for _ in range(1000): free(allocate(100))
while open("t.csv").read().count("\\n") < 2001: time.sleep(0.01)
for _ in range(9000): free(allocate(100))
os.kill(os.getpid(), signal.SIGKILL)"""
        self.run_program("trace=t.csv", body, -signal.SIGKILL)
        self.assertGreaterEqual(self.replay()["calls"], 2000)

    def test_a_full_disk_stops_the_trace_at_a_whole_row_and_not_the_program(self):
        body = """
free(allocate(100))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
for _ in range(20_000): free(allocate(100))
print("finished")"""
        result = self.run_program("trace=t.csv", body)
        self.assertEqual((result.stdout, result.stderr.count("stops here")), ("finished\n", 1))
        replayed, rows = self.replay(), self.rows()
        self.assertEqual((replayed["calls"], replayed["skipped"]["cut_rows"]["rows"]), (len(rows), 0))
        self.assertGreater(len(rows), 100)

    def test_a_forked_child_neither_hangs_nor_reports_nor_writes(self):
        body = """
block = allocate(100, b"kept")
if os.fork() == 0: free(block); raise SystemExit
assert os.wait()[1] == 0"""
        errors = self.run_program("trace=t.csv,leak_report", body).stderr
        self.assertEqual((errors.count("never freed before exit"), len(self.rows())), (1, 1))
        self.assertIn('"kept" 100 B in 1 block', errors)

    def test_a_program_is_traced_under_the_preload(self):
        program = """
import ctypes
cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
for step in range(1, 40):
    before = ctypes.c_uint64(block.value)
    assert cuda.cuMemAlloc_v2(ctypes.byref(block), step * 1_500_000) == cuda.cuMemFree_v2(before) == 0"""
        command = ["gpuarena", "run", "--summary", "--trace", self.folder / "t.csv", sys.executable, "-c", program]
        environment = {**os.environ, "LD_LIBRARY_PATH": str(Path("standin/cuda").resolve())}
        summary = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
        replayed = self.replay()
        self.assertEqual(replayed["calls"], 77)
        self.assertIn(f"MiB live, {replayed['peak_held_bytes'] / 2**20:.1f} MiB held; pinned", summary)

    def test_a_snapshot_keeps_its_stored_form(self):
        body = """
allocate(1000, b'a "b"\\\\\\n\\xff'); call("push_tag", TAG); allocate(4 << 20, flags=STACK); allocate(64, flags=HOST)
text = c_char_p(); call("get_snapshot", byref(text)); print(text.value.decode())"""
        snapshot = json.loads(self.run_program("limit=64MiB,host_limit=1GiB", body).stdout)

        def expect_within(stored, now, path):
            if isinstance(stored, dict):
                for key, value in stored.items():
                    expect_within(value, now[key], f"{path}.{key}")
            elif isinstance(stored, list):
                self.assertEqual(len(stored), len(now), path)
                for pair in zip(*(sorted(items, key=lambda item: item.get("size", 0)) for items in (stored, now))):
                    expect_within(*pair, path)
            elif path.endswith((".address", ".gpuarena", ".total_bytes", ".free_bytes")):
                self.assertIs(type(now), type(stored), path)
            else:
                self.assertEqual(now, stored, path)

        expect_within(json.loads(FIXTURE.read_text()), snapshot, "")

    def test_running_out_of_memory_dumps_the_state(self):
        body = "allocate(6 << 20, b'big'); allocate(6 << 20); print(library.gpuarena_last_error().decode())"
        message = self.run_program("limit=8MiB,dump=oom-%d.json", body).stdout
        dump = json.loads((self.folder / "oom-0.json").read_text())
        self.assertTrue(message.startswith(dump["failure"]) and message.endswith("oom-0.json\n"), message)
        self.assertEqual(dump["device_memory"]["by_label"], [{"name": "big", "bytes": 6 << 20, "blocks": 1}])
        self.assertIn("could not be written", self.run_program("limit=8MiB,dump=no/such/folder", body).stdout)

    def test_guard_pages_fault_on_an_overrun_and_on_a_use_after_free(self):
        start = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); block = allocate(4096); allocate(4096)\n"
        self.run_program("guard_pages", start + "ctypes.memset(block, 1, 4096)")
        for fault in ["ctypes.memset(block, 1, 4097)", "free(block); allocate(4096); ctypes.string_at(block, 1)"]:
            self.run_program("", start + fault)
            self.run_program("guard_pages", start + fault, -signal.SIGSEGV)

    def test_a_sanitizer_is_told_of_every_slab_and_block(self):
        body = """
block = allocate(1000, b"weights"); allocate(512); allocate(8, flags=HOST); free(block)
call("push_tag", TAG); allocate(24, flags=STACK); call("pop_tag", TAG); call("pool_destroy")"""
        told = self.run_program("nvtx,poison", body, NVTX_INJECTION64_PATH=TOOL).stdout.splitlines()
        regions = ["1000", "1000 is weights", "512", "1000 gone", "24", "24 gone", "512 gone"]
        self.assertEqual([line.removeprefix("region ") for line in told if line.startswith("region")], regions)
        self.assertEqual((told[:2], told.count("heap")), (["domain gpuarena", "heap"], told.count("heap gone")))
        self.assertEqual(self.run_program("", body, NVTX_INJECTION64_PATH=TOOL).stdout, "")


if __name__ == "__main__":
    unittest.main()
