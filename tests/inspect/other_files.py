#!/usr/bin/env python3
"""The command on gzipped traces, PyTorch's snapshots and our dumps: whole, and made to do harm."""

import gzip
import json
import os
import pickle
import resource
import subprocess
import tempfile
import unittest
from pathlib import Path

MIB, BASE = 1 << 20, 0x7F00_0000_0000
DUMP = Path(__file__).with_name("snapshot-1.json").read_bytes()
ROWS = b"Action,Pointer,Size\nallocate,0xa,1000\nallocate,0xb,24\nfree,0xa,1000\n"


def frames(*names):
    return [{"name": name, "filename": "train.py", "line": line} for line, name in enumerate(names, 1)]


def event(action, mebibyte, size, stack=()):
    return {"action": action, "addr": BASE + mebibyte * MIB, "size": size, "stream": 0, "frames": stack, "time_us": 7}


def snapshot():
    """Two blocks are live when the events begin: the weights, and one whose address is used again."""
    forward = [{"name": "torch::unwind::unwind()", "filename": "??", "line": 0}, *frames("forward", "main")]
    blocks = [
        {"size": 8 * MIB, "requested_size": 8 * MIB - 5, "state": "active_allocated", "frames": frames("weights")},
        {"size": 4 * MIB, "requested_size": MIB, "state": "active_allocated", "frames": forward},
        {"size": 16 * MIB, "requested_size": 16 * MIB, "state": "inactive", "frames": []},
        {"size": MIB, "requested_size": MIB, "state": "active_pending_free", "frames": []},
    ]
    events = [
        event("segment_alloc", 0, 64 * MIB),
        event("alloc", 12, 16 * MIB, forward),
        event("free_requested", 8, 4 * MIB, frames("backward")),
        event("free_completed", 8, 4 * MIB),
        event("alloc", 8, MIB, forward),
        {"action": "oom", "device_free": 5, "size": 1 << 40, "stream": 0},
        event("free_requested", 12, 16 * MIB),
    ]
    segments = [{"device": 1, "address": BASE, "stream": 0, "segment_pool_id": (0, 0), "blocks": blocks}]
    settings = {"threshold": 0.5, "expandable": False, "split": -1, "none": None, "huge": 1 << 300}
    return {"segments": segments, "device_traces": [[event("alloc", 0, 77)], events], "allocator_settings": settings}


class OtherFiles(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def command(self, contents, *arguments, **options):
        (self.folder / "file").write_bytes(contents)
        command = ["gpuarena", *arguments, "file"]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=30, **options)

    def replay(self, contents, *flags):
        result = self.command(contents, "replay", "--backend", "host", "--json", *flags)
        self.assertEqual(result.returncode, 0, result.stderr)
        outcome = json.loads(result.stdout)
        return outcome["calls"], outcome["peak_live_bytes"]

    def report(self, contents):
        result = self.command(contents, "report")
        self.assertEqual(result.returncode, 0, result.stderr)
        page = (self.folder / "report.html").read_text("utf-8")
        return json.loads(page.split('type="application/json">')[1].split("</script>")[0])

    def expect_refusal(self, contents, cause):
        def cap():
            resource.setrlimit(resource.RLIMIT_AS, (200 * MIB, 200 * MIB))

        result = self.command(contents, "report", preexec_fn=cap)
        self.assertEqual(result.returncode, 2, (cause, result.stderr))
        self.assertIn(cause, result.stderr)

    def test_a_gzipped_file_reads_as_the_plain_one(self):
        for plain in [ROWS, DUMP, pickle.dumps(snapshot())]:
            in_two_members = gzip.compress(plain[:30]) + gzip.compress(plain[30:])
            self.assertEqual(self.replay(in_two_members), self.replay(plain))

    def test_a_snapshot_starts_with_the_blocks_that_were_live_in_every_protocol(self):
        for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1):
            self.assertEqual(self.replay(pickle.dumps(snapshot(), protocol)), (6, 28 * MIB - 5))
        self.assertEqual(self.replay(pickle.dumps(snapshot()), "--snapshot-device", "0"), (1, 77))
        refused = self.command(pickle.dumps(snapshot()), "report", "--snapshot-device", "5")
        self.assertIn("nothing on device 5, but on: 0, 1", refused.stderr)

    def test_a_snapshot_keeps_its_call_stacks(self):
        report = self.report(pickle.dumps(snapshot()))
        stacks = [[report["frames"][frame] for frame in site["frames"]] for site in report["sites"][1:]]
        expected = [
            ["forward (train.py:1)", "main (train.py:2)"],
            ["weights (train.py:1)"],
            ["no call stack, 4 MiB to 8 MiB"],
        ]
        self.assertEqual(stacks, expected)
        self.assertIn("this is device 1", report["notes"][0])
        self.assertIn("(event 6): an allocation that failed", report["notes"][1])

    def test_native_frames_are_shortened_or_left_out_and_a_python_frame_names_the_site(self):
        mixed = [
            ("c10::cuda::CUDACachingAllocator::Native::DeviceCachingAllocator::malloc(signed char)", "", 0),
            ("??", "/opt/torch/lib/libc10_cuda.so", 273026),
            ("c10::impl::wrap<c10::Fn<at::Tensor (long), &f>, void (*)(int)>::call(c10::Kernel*)", "/src/a.cpp", 17),
            ("at::(anonymous namespace)::mul(int, void (*)(int))::{lambda()#1}::operator()() const", "", 0),
            ("cublasCreate_v2", "/usr/lib/libcublas.so.13", 5775726),
            ("_PyEval_EvalFrameDefault", "??", 0),
            ("cfunction_call", "/usr/local/src/python/Objects/methodobject.c", 537),
            ("method_vectorcall", "/usr/bin/python3.12", 6123790),
            ("PyramidNet", "python3.py", 3),
            ("__libc_start_main", "??", 0),
            ("_start", "??", 0),
            ("_start", "<eval_with_key>.1", 5),
            ("<module>", "/usr/bin/train", 0),
        ]
        stack = [{"name": name, "filename": file, "line": line} for name, file, line in mixed]
        report = self.report(pickle.dumps({"segments": [], "device_traces": [[event("alloc", 0, MIB, stack)]]}))
        expected = [
            "c10::impl::wrap<>::call (a.cpp)",
            "at::(anonymous namespace)::mul(int, void (*)(int))::{lambda()#1}::operator() (??)",
            "cublasCreate_v2 (libcublas.so.13)",
            "PyramidNet (python3.py:3)",
            "_start (<eval_with_key>.1:5)",
            "<module> (/usr/bin/train)",
        ]
        self.assertEqual(report["frames"][1:], expected)
        self.assertEqual(report["frames"][report["sites"][1]["name"]], "PyramidNet (python3.py:3)")

    def test_a_released_snapshot_opens_whole(self):
        for contents in [DUMP, DUMP.decode().encode("utf-16"), json.dumps(json.loads(DUMP), indent=8).encode()]:
            report = self.report(contents)
            self.assertEqual((report["peak_live"], report["peak_pinned"]), (4 * MIB + 1000, 64))
            self.assertEqual(report["pool"], {"failure": None, "held": 6 * MIB, "waiting": 0, "limit": 64 * MIB})
            self.assertEqual([row["name"] for row in report["by_label"]["rows"]], ["", 'a "b"\\\n\ufffd'])

    def test_nothing_in_a_pickle_runs(self):
        marker = self.folder / "ran"

        class Runs:
            def __reduce__(self):
                return os.mkdir, (str(marker),)

        for protocol in [2, 5]:
            self.expect_refusal(pickle.dumps({**snapshot(), "more": Runs()}, protocol), "would load a class")
        self.assertFalse(marker.exists())

    def test_a_cut_or_damaged_file_is_refused(self):
        whole = pickle.dumps(snapshot())
        for contents, cause in [
            (whole[:-1], "the pickle is cut short"),
            (gzip.compress(ROWS)[:-9], "the gzip data is cut short"),
            (gzip.compress(whole)[:-8] + bytes(8), "the gzip data is damaged"),
            (gzip.compress(gzip.compress(ROWS)), "compressed twice"),
            (whole.replace(b"\x04addr", b"\x04adds"), "event 2 has no `addr`"),
            (pickle.dumps([1, 2]), "no memory snapshot from PyTorch"),
            (b"\x80\x04\x8d" + (1 << 62).to_bytes(8, "little"), "cut short"),
            (b"\x80\x02]r\xff\xff\xff\xff.", "byte 3 of the pickle"),
            (DUMP[:700], "the JSON is cut short on line"),
            (b'{"a": 1}', "no snapshot from gpuarena"),
            (DUMP.replace(b'"version": 1', b'"version": 2'), "has version 2"),
        ]:
            self.expect_refusal(contents, cause)

    def test_a_deeply_nested_or_hugely_expanding_file_is_refused(self):
        blocks = snapshot()["segments"][0]["blocks"][:1] * 100_000
        for contents, cause in [
            (b"\x80\x04" + b"](" * 100_000, "nests more than 64 levels"),
            (b"\x80\x04" + b"]" * 100_000 + b"a" * 99_999 + b".", "nests more than 64 levels"),
            (gzip.compress(b"\x80\x04" + b"]" * 15 * MIB), "piles up more than 100000 values"),
            (b'{"a": ' + b"[" * 1_000_000, "cut short"),
            (b'{"device_memory": ' + b"[" * 1_000_000, "the JSON is damaged"),
            (pickle.dumps({"segments": [{"address": 1, "blocks": blocks}] * 100_000}), "have the same blocks"),
            (gzip.compress(ROWS) + gzip.compress(b"#" * 999 + b"\n" * 999 + b" " * MIB + b"\n") * 5000, "200 times"),
            (gzip.compress(b"\x80\x04") + gzip.compress(b"\x80\x04" * MIB) * 5000, "200 times its size"),
        ]:
            self.expect_refusal(contents, cause)

    def test_values_that_are_shared_or_circular_cost_nothing_more(self):
        laughs, circle = ["ha"], []
        for _ in range(40):
            laughs = [laughs] * 10
        circle.append(circle)
        self.assertEqual(self.replay(pickle.dumps({**snapshot(), "a": laughs, "b": circle})), (6, 28 * MIB - 5))


if __name__ == "__main__":
    unittest.main()
